"""Training a benchmark of scans piece by piece, and saving its ensembles."""

import dataclasses
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import pandas as pd

from fedbench.datasets.scans.studies import FOLDS, check_folds
from fedbench.engine.benchmark import Benchmark
from fedbench.engine.methods import MethodLike, resolve
from fedbench.engine.options import Options
from fedbench.imaging.benchmark import with_learner
from fedbench.imaging.protocol import ScanEvaluator
from fedbench.imaging.saving import save_model
from fedbench.learners.imaging import PAPER_PLAN, SMALL_PLAN, MonaiUNet, NnUNet
from fedbench.report.imaging import ensembles_table
from fedbench.running.perform import perform
from fedbench.running.run import MANIFEST, OPTIONAL_FILES, SCORES
from fedbench.utils.errors import FedbenchError, unknown_name
from fedbench.utils.outputs import check_output, output_folder
from fedbench.utils.progress import log
from fedbench.utils.scalars import whole

_UNLISTED = (*OPTIONAL_FILES, MANIFEST, SCORES, "models/*/fold_?/checkpoint_final.pth", "models/*/*.json")
PLANS = {"paper": PAPER_PLAN, "small": SMALL_PLAN, "planned": None}


def train_scans(
    benchmark: Benchmark,
    method: MethodLike,
    settings: Mapping[str, Any] | None,
    arm: str,
    folds: Sequence[int] | None,
    network: str | None,
    schedule: str | None,
    seed: int | None,
    jobs: int,
    ray_address: str | None,
    free_riders: int | None,
    out: Path | None,
    overwrite: bool,
) -> pd.DataFrame:
    """Train an arm's folds into the cache, and return how far each arm is. The arguments are `train`'s."""
    standard = ScanEvaluator(benchmark)
    if standard.data.grid is None and network is not None:
        raise FedbenchError("--network does not apply to images that nnU-Net plans for. Leave it out.")
    design, wanted = standard.design, standard.design.named(arm)
    folds = sorted({whole("A fold", fold) for fold in (() if folds is None else folds)} or range(FOLDS))
    check_folds(folds)
    resolved, budget = resolve(method, settings or {}, benchmark.budget)
    learner = chosen_learner(standard.learner, network, schedule)
    found = with_learner(benchmark.with_budget(budget), learner)
    if reason := found.unsuited(resolved):
        raise FedbenchError(reason)
    options = Options(range(found.repeats), found.seed if seed is None else seed, jobs, ray_address=ray_address)
    options = dataclasses.replace(options, free_riders=found.free_riders if free_riders is None else free_riders)
    if resolved.sha256 is None:
        raise FedbenchError("A method must be built in, or come from a file, for its training to be found again.")
    if out is not None:
        check_output(out, overwrite)
        if len(folds) < FOLDS or not isinstance(learner, NnUNet):
            raise FedbenchError("--out saves all five folds of an nnU-Net. Leave it out with --fold or MONAI's U-Net.")
    evaluator = ScanEvaluator(found)
    with evaluator.workspace(resolved, options) as root:
        ensembles = evaluator.train(wanted, resolved, options, root, folds)
    table = ensembles_table(evaluator, ensembles, options)
    if out is None:
        return table
    with output_folder(out, overwrite, _UNLISTED) as folder, tempfile.TemporaryDirectory() as predictions:
        for own in ensembles:
            chosen = (job.load(own.chosen_round) for job in own.jobs)
            save_model(folder / "models" / own.arm.name, found, own.arm, own.chosen_round, chosen)
        if wanted in ((design.federated,), design.references) and learner == standard.learner:
            scored = None if wanted == design.references else resolved
            evaluator.write_predictions(scored, options, Path(predictions))
            run = perform(found, scored, options, references=False)
            dataclasses.replace(run, predictions=Path(predictions)).write(folder)
        else:
            log.info("Only the models are saved: the board has no place for this arm, network or schedule.")
    return table


def chosen_learner(own: NnUNet | MonaiUNet, network: str | None, schedule: str | None) -> NnUNet | MonaiUNet:
    """Return a benchmark's learner with another network or schedule, where one is named."""
    if schedule is not None:
        own = dataclasses.replace(own, recipe=dataclasses.replace(own.recipe, schedule=schedule))
    if network is None:
        return own
    if network == "monai":
        return MonaiUNet(own.plan or SMALL_PLAN, own.recipe)
    if network not in PLANS:
        raise unknown_name("network", network, [*PLANS, "monai"])
    own = own if isinstance(own, NnUNet) else NnUNet(recipe=own.recipe)
    return dataclasses.replace(own, plan=PLANS[network], batch_dice=None if network == "planned" else own.batch_dice)
