"""The server's part in a study, for any kind of data. It holds no rows."""

import dataclasses
import shutil
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from fedbench.deployment import census_server, final_fit, images, private, risk_counts
from fedbench.deployment.disclosure import RULES_FACT
from fedbench.deployment.hospital import FEDERATIONS_AT_ONCE, SentTrial
from fedbench.deployment.study import DeployedStudy
from fedbench.engine import evaluation
from fedbench.engine.curves import read_curves, write_curves
from fedbench.engine.evaluation import SHORTFALL, Scored
from fedbench.engine.remote import RemoteEngine
from fedbench.engine.scores import Scores
from fedbench.engine.timing import timing_of_exchanges
from fedbench.engine.trials import Checkpoint, Conditions, Cost, Finished, Trial
from fedbench.final.network import fit_network
from fedbench.runtimes.hub import Hub
from fedbench.runtimes.transport import Transport
from fedbench.utils.errors import FedbenchError, listed
from fedbench.utils.files import read_json, write_json
from fedbench.utils.outputs import output_folder
from fedbench.utils.progress import log

FORMAT_VERSION = 1
JOURNAL, RESULTS = "journal", "results"
CHANGES = "disclosure_changes"
"""The key, in a manifest's details, of what the rules made the sites change."""
WEIGHTS_AT_ONCE = 5_000_000
"""In one message, which carries a round of as many trials as that allows."""

WriteFinal = Callable[[Path, Any], None]
"""Writes a final model with its report. Reports lie above this layer, so the caller hands it in."""


def run_study(study: DeployedStudy, state: Path, transport: Transport, write_final: WriteFinal | None) -> None:
    """Run a study to its end, and write `results/METHOD` in the state folder."""
    hub = Hub(transport, study.silos, state / JOURNAL, study.patience, study.options.quorum)
    hub.greet(study.terms)
    synthetic = [silo for silo, facts in hub.facts.items() if facts["data"] == "synthetic"]
    if synthetic and (real := sorted(hub.facts.keys() - synthetic)):
        # The greetings are asked for again, once a site has changed its data.
        forget_replies(state)
        raise FedbenchError(
            f"The data is synthetic at {listed(synthetic)}, and real at {listed(real)}. A study takes one kind. Start "
            "each site again with its own --data, and with --synthetic only if that is made up."
        )
    study = study.with_data(bool(synthetic))
    log.info("%d silos have joined, with %s data.", len(hub.facts), "synthetic" if synthetic else "real")
    for position, method in enumerate(study.methods):
        folder, first = state / RESULTS / method.name, len(hub.timings)
        if study.final:
            assert write_final
            with output_folder(folder, overwrite=True) as results:
                write_final(results, _final_model(study, hub))
        else:
            run = images.run_method if study.kind == "scans" else _run_method
            _write_scored(folder, study, run(study, position, hub), hub, first)
    if study.address:
        hub.dismiss()


def forget_replies(state: Path) -> None:
    shutil.rmtree(state / JOURNAL, ignore_errors=True)


class Coordinator:
    """Implements `SplitEngine` for one method, and its remote engine's `Agreement`. Making one takes the census."""

    def __init__(self, study: DeployedStudy, position: int, hub: Hub) -> None:
        benchmark, method = study.benchmark, study.methods[position]
        of_all_rows = study.final and study.kind == "tables"
        with study.in_its_directory():
            learner = final_fit.plan_of(study).learner if of_all_rows else benchmark.learner_for(method)
        self.conditions = Conditions(learner, benchmark.budget, study.options.seed)
        self.outcome, self.metrics, self.design = benchmark.outcome, benchmark.metrics, benchmark.design
        self.trainers = [silo for silo in study.silos if silo in hub.lost or hub.facts[silo]["training"]]
        if study.masked and len(self.trainers) < 2 <= len(study.silos):
            raise FedbenchError("Masks need two sites with rows to train on. Deploy again, with --channel plain.")
        self._study, self._position, self._hub = study, position, hub
        self.allowance = census_server.allowance_of(study, hub)

    def run(self, trials: Sequence[Trial]) -> Iterator[Finished]:
        # Without losses to choose by, the first candidate is taken.
        if trials[0].tuning and not self.allowance.tuning:
            return
        each = [dataclasses.replace(trial, repeats=one) for trial in trials for one in trial.repeats[:, None]]
        size = max(self.conditions.learner.size, 1)
        at_once = min(max(WEIGHTS_AT_ONCE // size, 1), FEDERATIONS_AT_ONCE)
        doing = "trainings for tuning" if trials[0].tuning else "trainings"
        for start in range(0, len(each), at_once):
            log.info("%s: %d of %d %s done.", trials[0].strategy.name, start, len(each), doing)
            yield from RemoteEngine(self.conditions, self._hub, self).run(each[start : start + at_once])

    def held_out(self, silo: str) -> int:
        return self._hub.facts[silo]["held out"]

    def described(self, trial: Trial) -> Mapping[str, Any]:
        return SentTrial.of(trial, self._position, self._study.silos, self.trainers, self.allowance.digest).sent

    def training_size(self, silo: str, trial: Trial) -> int:
        return self._hub.facts[silo]["tuning" if trial.tuning else "training"]

    def scores_in(self, sent: Tensor, silo: str, trial: Trial) -> np.ndarray:
        facts, secret = self._hub.facts[silo], self._study.secret
        repeats, metrics = np.asarray(self._study.options.repeats), 1 if trial.tuning else len(self.metrics)
        sharing = int((self.design.trainings(repeats) == trial.repeats[0]).sum())
        if sent.shape not in ([risk_counts.SHAPE] if secret else [(1, metrics), (sharing, metrics)]):
            raise FedbenchError(f"Silo {silo!r} sent scores of shape {tuple(sent.shape)}, and was refused.")
        if secret:
            return risk_counts.estimate(sent.numpy(), facts["patients"] - facts["training"], self.metrics)
        return sent.numpy()


def _final_model(study: DeployedStudy, hub: Hub) -> Any:
    if study.kind == "tables":
        return final_fit.run_study(study, hub, lambda: Coordinator(study, 0, hub))
    engine = Coordinator(study, 0, hub)

    def run(trial: Trial, checkpoint: Checkpoint) -> Finished:
        return next(RemoteEngine(engine.conditions, hub, engine, lambda *_: checkpoint).run([trial]))

    return fit_network(study.benchmark, study.methods[0], study.options, engine, study.silos, engine.trainers, run)


def _run_method(study: DeployedStudy, position: int, hub: Hub) -> Scored:
    engine, method = Coordinator(study, position, hub), study.methods[position]
    options = dataclasses.replace(study.options, repeats=study.options.repeats[: engine.allowance.repeats])
    scored = evaluation.run_method(engine, study.benchmark, study.silos, engine.trainers, method, options, None)
    details = {
        private.PRIVACY: study.secret and private.statement(study, hub.facts),
        RULES_FACT: {silo: facts[RULES_FACT] for silo, facts in hub.facts.items() if RULES_FACT in facts},
        CHANGES: list(engine.allowance.notes),
    }
    return dataclasses.replace(scored, details={**scored.details, **{key: one for key, one in details.items() if one}})


def _write_scored(folder: Path, study: DeployedStudy, scored: Scored, hub: Hub, first: int) -> None:
    details = {**scored.details, "timing": timing_of_exchanges(hub.timings[first:])}
    if study.options.quorum is not None:
        details["quorum"] = study.options.quorum
    if hub.lost:
        details[SHORTFALL] = hub.lost
    ruled = any(RULES_FACT in facts for facts in hub.facts.values())
    causes = ["a silo was lost"] * bool(hub.lost) + ["its site withheld it, for a small cell"] * ruled
    reasons = {name: " or ".join(filter(None, [*causes, why])) for name, why in scored.scores.reasons.items()}
    synthetic = study.benchmark.synthetic
    dataclasses.replace(scored.scores, reasons=reasons).write(folder / "scores.parquet", synthetic=synthetic)
    if scored.curves is not None:
        write_curves(folder, scored.curves, synthetic)
    sites = {silo: {key: facts[key] for key in ("patients", "hashes", "data")} for silo, facts in hub.facts.items()}
    notes = {"cost": vars(scored.cost), "details": details, "sites": sites, "reasons": reasons}
    data = "synthetic" if synthetic else "real"
    write_json(folder / "outcome.json", {"format_version": FORMAT_VERSION, "data": data, **notes})


def read_scored(state: Path, method: str) -> tuple[Scored, dict[str, Any]]:
    """Return a method's scores, and each site's number of patients, its hashes, and whether its data is real."""
    folder = state / RESULTS / method
    notes = read_json(folder / "outcome.json")
    scores = dataclasses.replace(Scores.read(folder / "scores.parquet"), reasons=notes["reasons"])
    return Scored(scores, Cost(**notes["cost"]), notes["details"], read_curves(folder)), notes["sites"]
