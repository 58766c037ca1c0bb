"""What runs inside a framework's processes: the server's whole study, and a site's answer to one message."""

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

from fedbench.deployment import tables
from fedbench.deployment.disclosure import Refused
from fedbench.deployment.gate import SiteGate
from fedbench.deployment.study import STATE, Study
from fedbench.engine.benchmark import SHORTFALL, Scored
from fedbench.engine.curves import read_curves, write_curves
from fedbench.engine.final.fit import Final
from fedbench.engine.scores import Scores
from fedbench.engine.timing import timing_of_exchanges
from fedbench.engine.trials import Cost
from fedbench.errors import FedbenchError
from fedbench.files import read_json, write_json
from fedbench.outputs import output_folder
from fedbench.progress import log
from fedbench.runtimes import places, wire
from fedbench.runtimes.hub import Hub
from fedbench.runtimes.node import Node
from fedbench.runtimes.processes import last_lines
from fedbench.runtimes.transport import Transport

FORMAT_VERSION = 1
JOURNAL, RESULTS, ENDED, NOTICES = "journal", "results", "ended.json", "notices.log"


WriteFinal = Callable[[Path, Final], None]
"""Writes a final model with its report. Reports lie above this layer, so the app hands it in."""


def serve(folder: Path, transport: Transport, write_final: WriteFinal | None = None) -> None:
    """Run the study in a server's folder."""
    serve_in(folder, folder / STATE, transport, write_final)


def serve_in(folder: Path, state: Path, transport: Transport, write_final: WriteFinal | None = None) -> None:
    """Writes `results/METHOD` and then `ended.json`, which says how it went. Frameworks' own statuses can mislead."""
    state.mkdir(parents=True, exist_ok=True)
    notices = logging.FileHandler(state / NOTICES, encoding="utf-8")
    log.addHandler(notices)
    log.setLevel(logging.INFO)
    try:
        study = Study.read(folder)
        hub = Hub(transport, study.silos, state / JOURNAL, study.patience, study.options.quorum)
        hub.greet(study.admit)
        log.info("%d silos have joined.", len(hub.facts))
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
        else:
            forget_replies(state)
        write_json(state / ENDED, {"error": None})
    except Exception as error:
        ours = isinstance(error, FedbenchError | OSError)
        write_json(state / ENDED, {"error": str(error) if ours else traceback.format_exc()})
        raise
    finally:
        log.removeHandler(notices)
        notices.close()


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
    sites = {silo: {key: facts[key] for key in ("patients", "hashes")} for silo, facts in hub.facts.items()}
    notes = {"cost": vars(scored.cost), "details": details, "sites": sites, "reasons": dict(scores.reasons)}
    data = "synthetic" if study.benchmark.synthetic else "real"
    write_json(folder / "outcome.json", {"format_version": FORMAT_VERSION, "data": data, **notes})


def read_scored(state: Path, method: str) -> tuple[Scored, dict[str, Any]]:
    """The scores, and each site's number of patients and hashes."""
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


def open_node(folder: Path) -> Node:
    """A site's folder is named after its silo."""
    study = Study.read(folder)
    gate = None if study.simulated else SiteGate(study, folder)
    return Node(study.track.open_hospital(study, folder.name, folder), folder / STATE, gate)


def refuse_seeded_noise(study: Study, folder: Path) -> None:
    """A site's folder may come from the server's machine, so its word that this is a simulation is not enough."""
    if study.private and study.simulated:
        raise FedbenchError(
            f"{folder} is a simulation's, whose noise follows from the seed. Take a folder from `fedbench deploy`."
        )


@functools.cache
def _kept_node(folder: Path) -> Node:
    study = Study.read(folder)
    if places.SIMULATION not in os.environ:
        refuse_seeded_noise(study, folder)
    try:
        return open_node(folder)
    except Refused as error:
        log.error("%s", error)
        raise FedbenchError(error.public) from error
    except Exception as error:
        if not study.secret:
            raise
        # The reason can tell of a patient.
        raise FedbenchError(f"It cannot open its folder. There, `fedbench site {folder}` says why.") from error


def answer(folder: Path, message: bytes) -> bytes:
    try:
        node = _kept_node(folder)
    except (FedbenchError, OSError) as error:
        return wire.encode({"to": wire.digest(message), "error": str(error)})
    return node.handle(message)
