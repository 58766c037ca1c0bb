"""Verifying runs, and filing them on a board."""

import dataclasses
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path

import numpy as np

from fedbench.api.leaderboard import suite_with_tables, write_suite_tables, write_tables
from fedbench.benchmarks import suites
from fedbench.engine.benchmark import Benchmark
from fedbench.engine.methods import NAME_PATTERN, RESERVED_NAMES
from fedbench.engine.options import Options
from fedbench.engine.scores import FILED
from fedbench.leaderboard.board import Board
from fedbench.leaderboard.entries import RECORD, Entry, Verification, entry_folders
from fedbench.leaderboard.protocol import Rejected, require_place
from fedbench.leaderboard.rows import model_name
from fedbench.leaderboard.stored import SUITE_TABLES, TABLES
from fedbench.leaderboard.verification import fewest_repeats, verify_run
from fedbench.models.choice import ModelChoice
from fedbench.references.filed import without_the_filed
from fedbench.running.manifest import REFERENCES, Manifest
from fedbench.running.perform import perform
from fedbench.running.rescoring import up_to_date
from fedbench.running.run import MANIFEST, OPTIONAL_FILES, Run
from fedbench.running.stated import as_it_ran, benchmark_of
from fedbench.running.suite_folder import holds_a_suite, runs_in
from fedbench.runtimes.store import Progress
from fedbench.utils.errors import FedbenchError
from fedbench.utils.files import remove
from fedbench.utils.outputs import check_output, output_folder
from fedbench.utils.progress import log

MAX_NAME_LENGTH = 80


def verify(folder: str | Path, *, repeats: int | None = None, jobs: int = 1) -> Verification:
    """Check a run or an entry, and raise `Rejected` if it fails. Submitted code runs in a child, which is no sandbox.

    `repeats` repeats, picked at random, are rerun: by default, as many as fit into two minutes, and at least as many as
    an entry's status says. 0 executes nothing. An entry's board shows the result, unless the check was a lesser one.
    """
    folder = Path(folder).resolve()
    if holds_a_suite(folder):
        checks = [verify(run, repeats=repeats, jobs=jobs) for run in runs_in(folder)]
        return min(checks, key=lambda check: (check.status != "approximate", check.repeats_checked))
    entry = _read(folder)
    run, benchmark, stated = entry.run, benchmark_of(entry.run), entry.repeats_checked
    require_place(run.manifest, folder.parent)
    fuller = repeats is None or repeats >= max(fewest_repeats(as_it_ran(benchmark, run)), stated + 1)
    to_record = fuller and (folder / RECORD).exists()
    verification = verify_run(run, benchmark, repeats=repeats, jobs=jobs, stated_repeats=stated, to_record=to_record)
    if to_record:
        verification.record(folder, run.manifest.hashes)
        if folder.parent.name == benchmark.name:
            write_tables(benchmark, folder.parent)
            if suite := suite_with_tables(benchmark.name, folder.parents[1]):
                write_suite_tables(suite, folder.parents[1])
    return verification


def submit(
    folder: str | Path,
    *,
    boards: str | Path = "leaderboards",
    name: str | None = None,
    rerun: bool = True,
    jobs: int = 1,
    overwrite: bool = False,
) -> Path:
    """Verify a run, file it as an entry under `boards`, rewrite that board's tables, and return the entry's folder.

    Without `rerun`, nothing is executed, and the entry is marked self-reported. If any step fails, the board stays
    as it was. A suite's runs are filed on their own boards, all or none, and the suite's folder is returned. A run
    that is filed already stays, so the same call finishes one that was killed.
    """
    folder, boards = Path(folder), Path(boards)
    whole = holds_a_suite(folder)
    runs = [_read(path).run for path in (runs_in(folder) if whole else [folder])]
    entries = [_entry_for(run, boards, name, whole, overwrite) for run in runs]
    with ExitStack() as undo:
        for run, entry in zip(runs, entries, strict=True):
            if whole:
                log.info("Verifying %s.", run.manifest.benchmark)
                references = run.manifest.references_entry or entry.name
                undo.enter_context(_undone_on_failure(entry.parent, [entry.name, REFERENCES, references, *TABLES]))
            _submit(run, entry, rerun, jobs, overwrite)
        first = entries[0].parent.name
        if suite := suites.holding(first) if whole else suite_with_tables(first, boards):
            undo.enter_context(_undone_on_failure(boards / suite.name, SUITE_TABLES))
            write_suite_tables(suite, boards)
    return boards / suite.name if whole and suite else entries[0]


def _entry_for(run: Run, boards: Path, name: str | None, of_a_suite: bool, overwrite: bool) -> Path:
    manifest, board = run.manifest, boards / benchmark_of(run).name
    require_place(manifest, board)
    if name is not None and of_a_suite and manifest.model:
        name = f"{name.removesuffix(f'-{model_name(manifest.model)}')}-{model_name(manifest.model)}"
    if name is None:
        name = f"{manifest.label}-{model_name(manifest.model)}" if manifest.model else manifest.label
    reserved = name in RESERVED_NAMES and name != manifest.method
    if not NAME_PATTERN.fullmatch(name) or len(name) > MAX_NAME_LENGTH or reserved:
        raise FedbenchError(f"{name!r} cannot name an entry. Give --name in lower-case letters, digits and hyphens.")
    check_output(board / name, True)
    if (board / name).exists() and not overwrite and not _is_filed(run, board / name):
        raise FedbenchError(f"{board / name} already exists. Give another --name, or pass --overwrite to replace it.")
    return board / name


def _is_filed(run: Run, entry: Path) -> bool:
    """Whether the entry is this very run. A manifest holds its run's timing, and an entry has fewer digits."""
    try:
        filed = _read(entry).run
    except FedbenchError:
        return False
    ours, theirs = (
        dataclasses.replace(one.manifest, hashes=one.manifest.hashes | {"scores": ""}) for one in (run, filed)
    )
    return ours == theirs and all(
        series in run.scores.values and np.allclose(run.scores.values[series], part, 1e-6, 0, equal_nan=True)
        for series, part in filed.scores.arranged(run.scores.silos, run.scores.metrics).values.items()
    )


def _submit(run: Run, entry: Path, rerun: bool, jobs: int, overwrite: bool) -> None:
    manifest, benchmark, board, name = run.manifest, benchmark_of(run), entry.parent, entry.name
    # The references are stored once per board and model, unless only the run's files could compute them.
    references = None if manifest.protocol else manifest.references_entry
    if own := [series for series in run.scores.values if not series.is_reference]:
        kept = own if references else [series for series in run.scores.values if series not in FILED]
        run = dataclasses.replace(run, scores=run.scores.only(kept))
    # A run's curves are not verified, so they stay with it. The verifier draws the entry's.
    filings = {name: dataclasses.replace(run, curves=None)}
    if entry.exists() and not overwrite and (not rerun or Entry.read(entry).status != "self-reported"):
        log.info("This run is filed as %s already, so only the board's tables are written.", entry)
        filings = {}
    check = partial(verify_run, benchmark=benchmark, repeats=None if rerun else 0, jobs=jobs, to_record=True)
    verified = {title: check(filed) for title, filed in filings.items()}
    others = [Entry.read(path) for path in entry_folders(board) if path.name != name]
    Board.of_checked(benchmark, [*others, Entry(name, run)], board)
    with Progress() as progress:
        for title, modelled in _references_due(run, benchmark).items():
            if title != name and _lacks_references(board / title, benchmark):
                log.info("This board lacks some of its references, so they are run now.")
                options = Options(range(benchmark.repeats), benchmark.seed, jobs, progress=progress)
                filings = {title: perform(without_the_filed(modelled), None, options)} | filings
                verified[title] = check(filings[title])
        with _undone_on_failure(board, [*filings, *TABLES]):
            for title, filed in filings.items():
                file_entry(filed, verified[title], board / title)
            write_tables(benchmark, board)


@contextmanager
def _undone_on_failure(board: Path, names: Iterable[str]) -> Iterator[None]:
    """Puts back these entries and tables of a board."""
    paths = [board / name for name in dict.fromkeys(names)] if board.exists() else [board]
    with tempfile.TemporaryDirectory() as scratch:
        copies = {path: Path(scratch, path.name) for path in paths if path.exists()}
        for path, copy in copies.items():
            (shutil.copytree if path.is_dir() else shutil.copy2)(path, copy)
        try:
            yield
        except BaseException:
            for path in paths:
                remove(path)
                if path in copies:
                    shutil.move(copies[path], path)
            raise


def _references_due(run: Run, benchmark: Benchmark) -> dict[str, Benchmark]:
    """The entries of references that a board needs for this run, each with the benchmark under its model."""
    manifest = run.manifest
    if run.predictions is not None or manifest.protocol or not benchmark.is_comparable_with(manifest.benchmark_version):
        return {}
    if manifest.model and manifest.references_entry:
        modelled = benchmark.with_model(ModelChoice.of(manifest.model.kind))
        return {REFERENCES: benchmark, manifest.references_entry: modelled}
    return {REFERENCES: benchmark}


def _lacks_references(entry: Path, benchmark: Benchmark) -> bool:
    if not entry.exists():
        return True
    filed = Run.read(entry)
    return filed.manifest.benchmark_version < benchmark.version or set(filed.scores.metrics) < set(benchmark.metrics)


def _read(folder: Path) -> Entry:
    try:
        entry = Entry.read(folder)
    except FedbenchError as error:
        if (folder / MANIFEST).exists():
            raise Rejected(str(error)) from error
        raise
    return dataclasses.replace(entry, run=up_to_date(entry.run, benchmark_of(entry.run)))


def file_entry(run: Run, verification: Verification, entry: Path) -> None:
    with output_folder(entry, True, OPTIONAL_FILES) as scratch:
        run.write(scratch, compact=True)
        verification.record(scratch, Manifest.read(scratch / MANIFEST).hashes)
