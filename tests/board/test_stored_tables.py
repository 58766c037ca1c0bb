"""Outside a clone, the boards' stored tables stand in for their entries."""

import dataclasses
import shutil

import pandas as pd
import pytest

import fedbench
from fedbench import benchmarks
from fedbench.benchmarks import suites
from fedbench.cli import main
from fedbench.leaderboard import stored
from fedbench.leaderboard.board import Board
from fedbench.leaderboard.entries import Entry
from fedbench.leaderboard.stored import StoredTables
from fedbench.leaderboard.suite import SuiteBoard
from fedbench.references.filed import BOARDS
from fedbench.report import would_rank


@pytest.fixture(scope="module")
def entries(tmp_path_factory):
    folder = tmp_path_factory.mktemp("boards")
    for board in ("metabric", "immunotherapy"):
        for entry in ("references", "fedavg"):
            shutil.copytree(BOARDS / board / entry, folder / board / entry)
    assert main(["leaderboard", "suite", "--update", "--boards", str(folder)]) == 0
    return folder


@pytest.fixture
def outside_a_clone(entries, tmp_path, monkeypatch):
    shutil.copytree(entries, tmp_path / "shipped", ignore=shutil.ignore_patterns("references", "fedavg"))
    monkeypatch.setattr(stored, "BOARDS", tmp_path / "shipped")
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(
    "line",
    [
        *("metabric", "metabric --format latex", "metabric --by-silo", "metabric --format markdown", "--format json"),
        *("suite", "suite --format json", "suite --by-silo --format csv"),
    ],
)
def test_stored_tables_print_what_the_entries_do(line, entries, outside_a_clone, command):
    shipped, computed = (command("leaderboard", *line.split(), *more) for more in ([], ["--boards", entries]))
    assert "fedavg" in shipped.stdout and shipped.stdout == computed.stdout


def test_stored_standings_are_the_computed_ones(entries, outside_a_clone):
    columns = ["rank", "tied", "method", "mean", "vs_local_low", "bytes"]
    shipped, computed = fedbench.standings("metabric"), fedbench.standings("metabric", boards=entries)
    pd.testing.assert_frame_equal(shipped[columns], computed[columns], atol=1e-6)


def board_with(name, method, **changes):
    """The board of a run that is the filed entry of `method`."""
    references, own = (Entry.read(BOARDS / name / entry) for entry in ("references", method))
    run = dataclasses.replace(own.run, manifest=dataclasses.replace(own.run.manifest, **changes))
    return Board(benchmarks.get(name), [references, dataclasses.replace(own, run=run)])


@pytest.mark.parametrize(("name", "method"), [("gusto", "fedavg"), ("brain-age", "median"), ("heart", "fedavg")])
def test_a_run_would_rank_where_its_entry_does(name, method):
    filed = StoredTables.shipped(name).standings().query("division == 'standard'").set_index("method")["rank"]
    (sentence,) = would_rank.on_its_board(board_with(name, method))
    assert f"would rank {filed[method]} of {filed.count()} in the standard division" in sentence


@pytest.mark.parametrize("changes", [{"seed": 1}, {"hashes": {"data": "other"}}])
def test_a_run_on_other_splits_or_data_is_given_no_rank(changes):
    assert would_rank.on_its_board(board_with("heart", "fedavg", **changes)) == []


def test_a_suites_run_would_rank_where_its_entries_do():
    filed = StoredTables.shipped("deep-suite").standings().set_index("method")
    boards = {name: board_with(name, "fedavg") for name in suites.DEEP.boards}
    (sentence,) = would_rank.on_the_suite(SuiteBoard(suites.DEEP, boards))
    mean, rank = filed["mean_rank"]["fedavg"], filed["rank"]["fedavg"]
    assert f"of {mean:.1f} among the filed rows, fedavg would rank {rank} of {filed['rank'].count()}." in sentence
    del boards["skin"]
    assert would_rank.on_the_suite(SuiteBoard(suites.DEEP, boards)) == []
