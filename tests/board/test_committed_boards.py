"""The boards in the repository, and what the README says of them."""

import dataclasses
import re
from pathlib import Path

import pytest

import fedbench
from fedbench import benchmarks
from fedbench.api.leaderboard import read_boards, stale_tables, suite_of
from fedbench.benchmarks import suites
from fedbench.engine.scores import Series
from fedbench.leaderboard.stored import SUITE_TABLES, TABLES
from fedbench.leaderboard.verification import verify_run
from fedbench.report.explanation import explanation
from fedbench.report.names import card_of
from fedbench.report.suite_tables import BEST
from fedbench.running.manifest import Manifest
from fedbench.running.run import Run
from leaderboards import build, update_readme

BOARDS = Path(__file__).parents[2] / "leaderboards"


@pytest.mark.slow
def test_the_tables_and_the_readmes_headline_follow_from_the_entries():
    boards = read_boards(None, BOARDS)
    together = [suite_of(suite, boards) for suite in suites.SUITES.values()]
    named = {board.benchmark.name: board for board in boards} | {one.suite.name: one for one in together}
    assert [path for name, board in named.items() for path in stale_tables(board, BOARDS / name)] == [], "make boards"
    assert update_readme.excerpt(together) in (BOARDS.parent / "README.md").read_text("utf-8"), "make boards"
    for board in boards:
        if card := card_of(board):
            assert {silo for row in board.rows for silo in row.scores.silos} <= {*card.silos, *card.joined}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "boards"),
    [
        ("trees", suites.TABLES.boards),
        ("mlp", suites.TABLES.boards),
        ("deep", suites.DEEP.with_encoders),
        ("lora", ["mitoses"]),
    ],
)
def test_the_suites_boards_lack_no_built_in_row(model, boards):
    assert [f"{name}/{entry}" for name in boards for entry, _ in build.due(name, model)] == []


@pytest.mark.parametrize(("name", "warning"), [("metabric", "Only 4 of the 5 silos were left out"), ("heart", None)])
def test_a_free_riding_mean_of_some_silos_says_so_beside_rows_that_have_none(name, warning):
    (board,) = read_boards(name, BOARDS)
    said = explanation(board)
    assert warning in said if warning else "left out in turn" not in said


def test_the_suites_tables_name_the_best_method_that_each_board_names():
    for suite in suites.SUITES.values():
        table = (BOARDS / suite.name / "README.md").read_text("utf-8").partition(f"## {BEST}")[2].partition("##")[0]
        for name in suite.boards:
            (leader,) = re.findall(
                r"best federated method is `(.*?)`", (BOARDS / name / "README.md").read_text("utf-8")
            )
            assert re.search(rf"^\| {name} \| [a-z ]+ \| {leader} \|", table, re.MULTILINE), name


@pytest.mark.parametrize("name", suites.TABLES.boards)
def test_fedgamm_sends_at_most_five_times_fedavgs_bytes(name):
    ending = "-linear" * (name == "heart-mixed")
    ours, theirs = (Manifest.read(BOARDS / name / f"{one}{ending}" / "manifest.json") for one in ("fedgamm", "fedavg"))
    assert ours.bytes <= 5 * theirs.bytes


def test_the_boards_are_small_and_hold_no_patients_rows_or_predictions():
    files = [path for path in BOARDS.rglob("*") if path.is_file() and "__pycache__" not in path.parts]
    assert sum(path.stat().st_size for path in files) < 60_000_000
    known = {
        ".fedbench",
        "manifest.json",
        "verification.json",
        "scores.parquet",
        *TABLES,
        *SUITE_TABLES,
    }
    for path in (path for path in files if path.name not in known and path.suffix not in (".py", ".sh")):
        # Only generated scans, whose training takes too long to repeat, are verified from their detections.
        board, entry, folder, *_ = path.relative_to(BOARDS).parts
        assert folder == "predictions" and board.startswith("picai-phantom"), path
        assert Manifest.read(BOARDS / board / entry / "manifest.json").synthetic


@pytest.mark.slow
@pytest.mark.parametrize(
    "entry",
    ["prostate/ensemble", "prostate/log-shrinkage", "prostate/references", "heart-mixed/fedavg", "malaria/fedgamm"],
)
def test_todays_code_gives_the_committed_entries(entry, mirror):
    """`make verify` reruns the others."""
    assert fedbench.verify(BOARDS / entry, repeats=1).status == "rerun"


@pytest.mark.slow
def test_repeats_that_rounding_decides_pass_by_their_mean_and_cannot_be_flattered(mirror, monkeypatch):
    """At the smallest hospitals of prostate-19, Ditto's steps are chaotic in repeat 3, and stable in repeat 1."""
    monkeypatch.setattr("random.SystemRandom.sample", lambda *_: [1, 3])
    run = Run.read(BOARDS / "prostate-19" / "ditto")

    def verify_with(repeat, silos, change):
        values = {series: own.copy() for series, own in run.scores.values.items()}
        values[Series("ditto", "federated")][repeat, silos, run.scores.metrics.index("auc")] += change
        edited = dataclasses.replace(run, scores=dataclasses.replace(run.scores, values=values))
        return verify_run(edited, benchmarks.get("prostate-19"), repeats=2)

    assert verify_with(3, 0, 0.01).status == "approximate"
    for edit in ((1, 0, 0.01), (3, slice(None), 0.1)):
        with pytest.raises(fedbench.Rejected, match="differs when computed again"):
            verify_with(*edit)
