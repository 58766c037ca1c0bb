"""Verifying every entry of a board, or of all boards. Nothing is written."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from fedbench import benchmarks
from fedbench.benchmarks import suite
from fedbench.errors import DataUnavailable, FedbenchError, check_jobs
from fedbench.leaderboard.entries import Verification, entry_folders
from fedbench.leaderboard.protocol import Rejected
from fedbench.leaderboard.verification import verify_run
from fedbench.running.run import MANIFEST, SCORES, Run
from fedbench.running.stated import benchmark_of
from fedbench.running.suite_folder import holds_a_suite, runs_in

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
    """A verdict on each entry of a board, or of a folder of boards. This executes their methods, with no sandbox."""
    # Checked here, or every entry would be rejected for them.
    check_jobs(jobs)
    if repeats is not None and repeats < 0:
        raise FedbenchError(f"repeats must be 0 or more, not {repeats}.")
    for entry in _entries_under(folder):
        try:
            verification = _verify(entry, repeats, jobs)
        except DataUnavailable as error:
            yield Verdict(entry, "not checked", f"its data is unavailable. {error}")
        except (FedbenchError, OSError) as error:
            yield Verdict(entry, "rejected", str(error))
        except SystemExit:
            yield Verdict(entry, "rejected", "its method tried to end the process.")
        else:
            count = verification.repeats_checked
            compared = f"the scores of {count} {'repeat' if count == 1 else 'repeats'} agree"
            yield Verdict(
                entry, "passed", f"{verification.status}, and {compared if count else 'no score was checked'}."
            )


def _entries_under(folder: Path) -> list[Path]:
    if holds_a_suite(folder):
        return runs_in(folder)
    children = entry_folders(folder)
    if not children and suite.is_named(folder.name):
        children = [folder.parent / name for name in suite.BOARDS]
    if any(map(is_run, children)):
        return children
    entries = [entry for board in children for entry in entry_folders(board)]
    if not any(map(is_run, entries)):
        raise FedbenchError(
            f"{folder} is not a run, a board or a folder of boards: no {MANIFEST} was found there. "
            "`fedbench run --out DIR` writes a run."
        )
    return entries


def _verify(entry: Path, repeats: int | None, jobs: int) -> Verification:
    run, board = Run.read(entry), entry.resolve().parent.name
    if board in benchmarks.summaries() and board != run.manifest.benchmark:
        raise Rejected(f"It was run on {run.manifest.benchmark}, and is filed under {board}.")
    return verify_run(run, benchmark_of(run), repeats=repeats, jobs=jobs)
