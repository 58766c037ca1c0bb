"""The boards in the repository, their pages, and what the README says of them."""

import dataclasses
from pathlib import Path

import pytest

import fedbench
from fedbench import benchmarks
from fedbench.api.leaderboard import read_boards, write_site
from fedbench.engine.scores import Series
from fedbench.leaderboard.verification import verify_run
from fedbench.report.explanation import explanation
from fedbench.report.tables import render
from fedbench.running.run import Run
from leaderboards import build, update_readme

BOARDS = Path(__file__).parents[2] / "leaderboards"


@pytest.mark.slow
def test_tables_follow_from_their_entries(command):
    done = command("leaderboard", "--check", "--boards", BOARDS)
    assert done.returncode == 0, done.stderr


@pytest.mark.slow
@pytest.mark.parametrize("model", ["linear", "mlp", "trees"])
def test_every_board_has_every_built_in_method_that_applies(model):
    assert [f"{name}/{entry}" for name in build.boards_of(model) for entry, _ in build.due(name, model)] == []


@pytest.mark.parametrize(("name", "warning"), [("metabric", "Only 4 of the 5 silos were left out"), ("heart", None)])
def test_a_free_riding_mean_of_some_silos_says_so_beside_rows_that_have_none(name, warning):
    (board,) = read_boards(name, BOARDS)
    said = explanation(board)
    assert warning in said if warning else "left out in turn" not in said


@pytest.mark.slow
def test_the_readme_shows_true_rows():
    shown = update_readme.EXCERPT.search((BOARDS.parent / "README.md").read_text("utf-8"))[0].splitlines()[1:-1]
    assert len(shown) > 8
    assert set(shown) <= set(render(update_readme.rows(update_readme.read_suite()), "markdown").splitlines())


@pytest.mark.slow
@pytest.mark.parametrize(
    "entry",
    ["prostate/ensemble", "prostate/log-shrinkage", "prostate/references", "metabric/fedavg-mlp", "malaria/fedgamm"],
)
def test_todays_code_gives_the_committed_entries(entry, mirror):
    """`make verify` reruns the others."""
    assert fedbench.verify(BOARDS / entry, repeats=1).status == "rerun"


def test_the_one_blow_up_on_the_microbiome_is_marked_and_is_no_tie():
    table = fedbench.standings("microbiome", boards=BOARDS)
    assert table.loc[table["diverged"] > 0, ["method", "tied"]].to_numpy().tolist() == [["fedprox", False]]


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


@pytest.mark.slow
@pytest.mark.parametrize(("name", "several"), [("heart", True), ("picai-phantom", False)])
def test_a_page_compares_silos_only_where_there_are_several(name, several, tmp_path):
    write_site(read_boards(name, BOARDS), tmp_path / "site")
    page = (tmp_path / "site" / f"{name}.html").read_text("utf-8")
    for words in ("worst silo", "better than alone", "each silo weighted by its patients", "What each hospital gains"):
        assert (words in page) == several, words
    assert "Every tensor that was sent" in page
