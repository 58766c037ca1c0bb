"""The two ends of a study, on any transport: the server's whole run, and a site's answer to one message."""

import dataclasses
import functools
import logging
import os
import shutil
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from fedbench.data.torch_datasets import TorchDatasets
from fedbench.deployment import joining, tables
from fedbench.deployment.gate import SiteGate
from fedbench.deployment.study import STATE, Study
from fedbench.engine.curves import read_curves, write_curves
from fedbench.engine.evaluation import SHORTFALL, Scored
from fedbench.engine.scores import Scores
from fedbench.engine.timing import timing_of_exchanges
from fedbench.engine.trials import Cost
from fedbench.final.fit import Final
from fedbench.runtimes import places, wire
from fedbench.runtimes.hub import Hub
from fedbench.runtimes.node import Node
from fedbench.runtimes.processes import last_lines
from fedbench.runtimes.refusal import Refusal, kept_at_site
from fedbench.runtimes.transport import Transport
from fedbench.utils.errors import FedbenchError, listed
from fedbench.utils.files import read_json, write_json
from fedbench.utils.outputs import output_folder
from fedbench.utils.progress import log

FORMAT_VERSION = 1
JOURNAL, RESULTS, ENDED, NOTICES = "journal", "results", "ended.json", "notices.log"


WriteFinal = Callable[[Path, Final], None]
"""Writes a final model with its report. Reports lie above this layer, so the app hands it in."""


def serve(folder: Path, transport: Transport, write_final: WriteFinal | None = None) -> None:
    """Run the study in a server's folder."""
    serve_in(folder, folder / STATE, transport, write_final)


def serve_in(folder: Path, state: Path, transport: Transport, write_final: WriteFinal | None = None) -> None:
    """Run a study inside a framework's process. `ended.json` says how it went, as frameworks' statuses can mislead."""
    state.mkdir(parents=True, exist_ok=True)
    notices = logging.FileHandler(state / NOTICES, encoding="utf-8")
    log.addHandler(notices)
    log.setLevel(logging.INFO)
    try:
        study = Study.read(folder)
        study.require_current(folder)
        conduct(study, state, transport, write_final)
        if not study.address:
            forget_replies(state)
        write_json(state / ENDED, {"error": None})
    except Exception as error:
        ours = isinstance(error, FedbenchError | OSError)
        write_json(state / ENDED, {"error": str(error) if ours else traceback.format_exc()})
        raise
    finally:
        log.removeHandler(notices)
        notices.close()


def conduct(study: Study, state: Path, transport: Transport, write_final: WriteFinal | None) -> None:
    """Run a study to its end, and write `results/METHOD` in the state folder."""
    hub = Hub(transport, study.silos, state / JOURNAL, study.patience, study.options.quorum)
    hub.greet(study.terms, study.admit)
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
    if study.final:
        assert write_final
        with output_folder(state / RESULTS / study.methods[0].name, overwrite=True) as results:
            write_final(results, tables.conduct_final(study, hub))
    for position, method in enumerate(() if study.final else study.methods):
        first = len(hub.timings)
        scored = study.track.conduct(study, position, hub)
        _write_scored(state / RESULTS / method.name, study, scored, hub, first)
    if study.address:
        hub.dismiss()


def _write_scored(folder: Path, study: Study, scored: Scored, hub: Hub, first: int) -> None:
    scores, details = scored.scores, {**scored.details, "timing": timing_of_exchanges(hub.timings[first:])}
    if study.options.quorum is not None:
        details["quorum"] = study.options.quorum
    if hub.lost:
        details[SHORTFALL] = hub.lost
        reasons = {name: " or ".join(filter(None, ["a silo was lost", why])) for name, why in scores.reasons.items()}
        scores = dataclasses.replace(scores, reasons=reasons)
    scores.write(folder / "scores.parquet", synthetic=study.benchmark.synthetic)
    if scored.curves is not None:
        write_curves(folder, scored.curves, study.benchmark.synthetic)
    sites = {silo: {key: facts[key] for key in ("patients", "hashes", "data")} for silo, facts in hub.facts.items()}
    notes = {"cost": vars(scored.cost), "details": details, "sites": sites, "reasons": dict(scores.reasons)}
    data = "synthetic" if study.benchmark.synthetic else "real"
    write_json(folder / "outcome.json", {"format_version": FORMAT_VERSION, "data": data, **notes})


def read_scored(state: Path, method: str) -> tuple[Scored, dict[str, Any]]:
    """The scores, and each site's number of patients, its hashes, and whether its data is real."""
    folder = state / RESULTS / method
    notes = read_json(folder / "outcome.json")
    scores = dataclasses.replace(Scores.read(folder / "scores.parquet"), reasons=notes["reasons"])
    return Scored(scores, Cost(**notes["cost"]), notes["details"], read_curves(folder)), notes["sites"]


@contextmanager
def claimed(state: Path) -> Iterator[None]:
    """Keep other processes out of a state folder, and clear what the last attempt said of itself."""
    state.mkdir(parents=True, exist_ok=True)
    try:
        held = FileLock(state / "lock").acquire(timeout=0)
    except Timeout as error:
        raise FedbenchError(f"Another fedbench is using {state}. Stop it first, or let it finish.") from error
    with held:
        for name in (ENDED, NOTICES):
            (state / name).unlink(missing_ok=True)
        yield


def await_end(state: Path, alive: Callable[[], bool], output: Path) -> None:
    """Pass on the server's notices until its study ends. Raises unless it ended well."""
    (state / NOTICES).touch()
    with (state / NOTICES).open(encoding="utf-8", errors="replace") as notices:
        while True:
            over = (state / ENDED).exists() or not alive()
            for line in notices.readlines():
                log.info("%s", line.rstrip())
            if over:
                break
            time.sleep(0.1)
    if not (state / ENDED).exists():
        raise FedbenchError(
            f"The server stopped before the study had ended. Run the same command again to carry on. "
            f"Its log, {output}, ends:\n{last_lines(output)}"
        )
    if error := read_json(state / ENDED)["error"]:
        raise FedbenchError(error)


def forget_replies(state: Path) -> None:
    shutil.rmtree(state / JOURNAL, ignore_errors=True)


def open_node(folder: Path, study: Study | None = None) -> Node:
    """Return the node of a site's folder, which is named after its silo."""
    study = study or Study.read(folder)
    # The file that defines a federation of datasets also says what they are.
    of_file = isinstance(study.benchmark.data, TorchDatasets)
    synthetic = study.benchmark.synthetic if of_file else study.track.holds_synthetic(folder)
    study = study.with_data(synthetic)
    hospital = study.track.open_hospital(study, folder.name, folder)
    gate = None if study.simulated else SiteGate(study, folder, hospital)
    return Node(hospital, study.state_in(folder), "synthetic" if synthetic else "real", gate)


@functools.cache
def _kept_node(folder: Path) -> Node:
    if places.SIMULATION in os.environ:
        return open_node(folder)
    if not joining.has_joined(folder):
        raise Refusal("This site has not joined the study. There, run `fedbench site` on its folder first.")
    return open_node(folder, joining.read_study(folder))


def answer(folder: Path, message: bytes) -> bytes:
    """Return a site's answer to one message, in a process that a framework started."""
    try:
        return _kept_node(folder).handle(message)
    except Exception as error:
        simulated = places.SIMULATION in os.environ
        if simulated and not isinstance(error, FedbenchError | OSError):
            raise
        return wire.answer_to(wire.digest(message), {"error": str(error) if simulated else kept_at_site(error, folder)})
