"""Training a model to keep: a table's final model, or an imaging benchmark's, piece by piece."""

import dataclasses
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import pandas as pd

from fedbench import benchmarks
from fedbench.api.final import chosen, train_table
from fedbench.api.run import default_method_for, with_model, with_traffic
from fedbench.data.tables import Tables
from fedbench.datasets.scans.studies import FOLDS, check_folds
from fedbench.engine.benchmark import Benchmark
from fedbench.engine.methods import MethodLike, resolve
from fedbench.engine.options import Options
from fedbench.imaging.benchmark import ImagingBenchmark
from fedbench.imaging.saving import save_model
from fedbench.learners.imaging import PAPER_PLAN, SMALL_PLAN, MonaiUNet, NnUNet
from fedbench.models.choice import ModelLike
from fedbench.report.imaging import ensembles_table
from fedbench.running.perform import perform
from fedbench.running.run import MANIFEST, OPTIONAL_FILES, SCORES
from fedbench.utils.errors import FedbenchError, unknown_name
from fedbench.utils.outputs import check_output, output_folder
from fedbench.utils.progress import log
from fedbench.utils.scalars import whole

_UNLISTED = (*OPTIONAL_FILES, MANIFEST, SCORES, "models/*/fold_?/checkpoint_final.pth", "models/*/*.json")
PLANS = {"paper": PAPER_PLAN, "small": SMALL_PLAN, "planned": None}


def train(
    benchmark: str | Benchmark,
    method: MethodLike | None = None,
    *,
    arm: str = "federated",
    folds: Sequence[int] | None = None,
    settings: Mapping[str, Any] | None = None,
    network: str | None = None,
    schedule: str | None = None,
    seed: int | None = None,
    jobs: int = 1,
    ray_address: str | None = None,
    out: str | Path | None = None,
    overwrite: bool = False,
    model: ModelLike | None = None,
    penalty: float | None = None,
    channel: str | None = None,
    free_riders: int | None = None,
    incomplete: str | None = None,
) -> pd.DataFrame:
    """Train a model to keep, and save it in `out` for `predict`.

    On tables, it is fitted on all rows, and `out` also gets the study's report. The result is a linear model's
    coefficients, or else the validation. With no `method`, it is the exact regression with an intercept for each site
    and errors clustered by patient. `incomplete` says what that does with gaps: `impute`, which is the default, `drop`
    or `indicator`. `penalty` is a ridge penalty.
    `free_riders` is the most sites that are left out in turn to validate it. `model` and `channel` are `run`'s.

    On images, an arm's folds are trained into the cache, where `run` and `reproduce` find them, and the result says
    how far each arm is. `network` is `paper`, `small`, `planned` or `monai`. `out` gets
    each arm's model in nnU-Net's format. For `federated` or `references` on the benchmark's own network and schedule,
    it is also a run for `submit`.
    """
    standard = with_model(benchmark, model, None)
    standard = standard.with_budget(with_traffic(standard.budget, None, channel))
    standard, method, incomplete = chosen(standard, method, model, incomplete, settings)
    if isinstance(standard.data, Tables):
        _refuse("tables", arm=None if arm == "federated" else arm, fold=folds, network=network, schedule=schedule)
        _refuse("tables", ray=ray_address)
        method, folder = default_method_for(method, standard), None if out is None else Path(out)
        return train_table(standard, method, settings or {}, penalty, incomplete, seed, free_riders, folder, overwrite)
    if not isinstance(standard, ImagingBenchmark):
        raise FedbenchError(f"train takes tables, or images for nnU-Net. {standard.name} is neither.")
    _refuse("images", penalty=penalty)
    if standard.grid is None:
        _refuse("images that nnU-Net plans for", network=network)
    wanted = standard.design.named(arm)
    folds = sorted({whole("A fold", fold) for fold in (() if folds is None else folds)} or range(FOLDS))
    check_folds(folds)
    resolved, budget = resolve(method, settings or {}, standard.budget)
    found = dataclasses.replace(standard, budget=budget, learner=_learner(standard.learner, network, schedule))
    if reason := found.unsuited(resolved):
        raise FedbenchError(reason)
    options = Options(range(found.repeats), found.seed if seed is None else seed, jobs, ray_address=ray_address)
    options = dataclasses.replace(options, free_riders=found.free_riders if free_riders is None else free_riders)
    if resolved.sha256 is None:
        raise FedbenchError("A method must be built in, or come from a file, for its training to be found again.")
    if out is not None:
        check_output(Path(out), overwrite)
        if len(folds) < FOLDS or not isinstance(found.learner, NnUNet):
            raise FedbenchError("--out saves all five folds of an nnU-Net. Leave it out with --fold or MONAI's U-Net.")
    with found.workspace(resolved, options) as root:
        ensembles = found.train(wanted, resolved, options, root, folds)
    table = ensembles_table(found, ensembles, options)
    if out is not None:
        with output_folder(Path(out), overwrite, _UNLISTED) as folder, tempfile.TemporaryDirectory() as predictions:
            for ensemble in ensembles:
                chosen_folds = (job.load(ensemble.chosen_round) for job in ensemble.jobs)
                save_model(
                    folder / "models" / ensemble.arm.name, found, ensemble.arm, ensemble.chosen_round, chosen_folds
                )
            if wanted in ((found.design.federated,), found.design.references) and found.learner == standard.learner:
                scored = None if wanted == found.design.references else resolved
                found.write_predictions(scored, options, Path(predictions))
                run = perform(found, scored, options, references=False)
                dataclasses.replace(run, predictions=Path(predictions)).write(folder)
            else:
                log.info("Only the models are saved: the board has no place for this arm, network or schedule.")
    return table


def _refuse(kind: str, **given: object) -> None:
    if names := [f"--{name.replace('_', '-')}" for name, value in given.items() if value is not None]:
        raise FedbenchError(f"{', '.join(names)} does not apply to {kind}. Leave it out.")


def imaging_benchmark(benchmark: str | Benchmark) -> ImagingBenchmark:
    if not isinstance(found := benchmarks.get(benchmark), ImagingBenchmark):
        raise FedbenchError(f"{found.name} has no images for nnU-Net, as picai and its phantoms do.")
    return found


def _learner(own: NnUNet | MonaiUNet, network: str | None, schedule: str | None) -> NnUNet | MonaiUNet:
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
