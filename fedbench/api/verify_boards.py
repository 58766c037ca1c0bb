"""Verifying every entry of a board, or of all boards. Nothing is written."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Literal

from fedbench import benchmarks
from fedbench.benchmarks import suites
from fedbench.engine.benchmark import Benchmark
from fedbench.leaderboard.entries import Entry, Verification, entry_folders
from fedbench.leaderboard.protocol import Rejected, require_place
from fedbench.leaderboard.rerun import Identity
from fedbench.leaderboard.verification import check_request, verify_run
from fedbench.running.rescoring import up_to_date
from fedbench.running.run import MANIFEST, SCORES
from fedbench.running.stated import benchmark_of
from fedbench.running.suite_folder import holds_a_suite, runs_in
from fedbench.utils.errors import DataUnavailable, FedbenchError, MissingExtra

Outcome = Literal["passed", "rejected", "not checked"]


@dataclass(frozen=True)
class Verdict:
    entry: Path
    outcome: Outcome
    reason: str


def is_run(folder: Path) -> bool:
    """A run that has lost one of its files is still one, to be rejected."""
    return (folder / MANIFEST).exists() or (folder / SCORES).exists()


def verify_entries(folder: Path, *, repeats: int | None = None, jobs: int = 1) -> Iterator[Verdict]:
    """A verdict on each entry of a board, or of a folder of boards. Submitted code runs in a child process."""
    # Checked here, or every entry would be rejected for them.
    check_request(repeats, jobs)
    # The entries of a board share its data, which is read and hashed once.
    named = lru_cache(maxsize=1)(_with_identity)
    for entry in _entries_under(folder):
        try:
            verification = _verify(entry, named, repeats, jobs)
        except DataUnavailable as error:
            yield Verdict(
                entry,
                "not checked",
                str(error) if isinstance(error, MissingExtra) else f"its data is unavailable. {error}",
            )
        except (FedbenchError, OSError) as error:
            yield Verdict(entry, "rejected", str(error))
        else:
            count = verification.repeats_checked
            compared = f"the scores of {count} {'repeat' if count == 1 else 'repeats'} agree"
            compared += " loosely" if verification.status == "approximate" else ""
            yield Verdict(
                entry, "passed", f"{verification.status}, and {compared if count else 'no score was checked'}."
            )


def _entries_under(folder: Path) -> list[Path]:
    if holds_a_suite(folder):
        return runs_in(folder)
    children = entry_folders(folder)
    if not children and (suite := suites.named(folder.name)):
        children = [folder.parent / name for name in suite.boards]
    if any(map(is_run, children)):
        return children
    entries = [entry for board in children for entry in entry_folders(board)]
    if not any(map(is_run, entries)):
        raise FedbenchError(
            f"{folder} is not a run, a board or a folder of boards: no {MANIFEST} was found there. "
            "`fedbench run --out DIR` writes a run, and the filed entries are in a clone of fedbench."
        )
    return entries


def _with_identity(name: str) -> tuple[Benchmark, Identity]:
    return (benchmark := benchmarks.get(name)), Identity.of(benchmark)


def _verify(
    folder: Path, named: Callable[[str], tuple[Benchmark, Identity]], repeats: int | None, jobs: int
) -> Verification:
    entry, board = Entry.read(folder), folder.resolve().parent.name
    manifest = entry.run.manifest
    if board in benchmarks.summaries() and board != manifest.benchmark:
        raise Rejected(f"It was run on {manifest.benchmark}, and is filed under {board}.")
    require_place(manifest, folder.resolve().parent)
    benchmark, identity = named(manifest.benchmark) if manifest.protocol is None else (benchmark_of(entry.run), None)
    run = up_to_date(entry.run, benchmark)
    return verify_run(
        run, benchmark, repeats=repeats, jobs=jobs, stated_repeats=entry.repeats_checked, identity=identity
    )
