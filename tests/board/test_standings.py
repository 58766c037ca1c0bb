"""The order of a board, its ties, and what its means leave out, on scores that are laid down here."""

import dataclasses

import numpy as np
import pandas as pd
import pytest

import fedbench
from fedbench.benchmarks.suites import DEEP, TABLES
from fedbench.engine.scores import (
    CENTRALIZED,
    CENTRALIZED_BOOSTED,
    CENTRALIZED_SMOOTH,
    LOCAL,
    LOCAL_TUNED,
    Scores,
    Series,
)
from fedbench.leaderboard.board import Board
from fedbench.leaderboard.entries import Entry
from fedbench.leaderboard.suite import SuiteBoard
from fedbench.report.answer import headline, results_text, verdict
from fedbench.report.standings import board_text
from fedbench.report.suite_tables import BYTES, STANDINGS, text_tables
from fedbench.running.run import Run

PATIENTS = {"large": 1000, "small": 100, "lopsided": 50}
REPEATS = 12
WAVE = np.resize([1.0, -1.0], REPEATS)[:, None]
SWELL = np.resize([1.0, 1.0, -1.0, -1.0], REPEATS)[:, None]


@pytest.fixture
def board_of(honest_run, quick_protocol):
    manifest = Run.read(honest_run).manifest

    def build(aucs, prevalence=(0.4, 0.4, 0.4), metric="auc", sent=None):
        entries = []
        for series, auc in aucs.items():
            values = np.stack(np.broadcast_arrays(np.ones((REPEATS, 3)) * auc, np.array(prevalence)), -1)
            values[np.isnan(values[..., 0])] = np.nan
            scores = Scores(tuple(PATIENTS), (metric, "prevalence"), {series: values}, {})
            stated = {"method": series.method, "patients": PATIENTS, "bytes": (sent or {}).get(series.method, 100)}
            run = Run(dataclasses.replace(manifest, built_in=True, **stated), scores)
            entries.append(Entry(series.method, run))
        return Board(dataclasses.replace(quick_protocol, metrics=(metric, "prevalence")), entries)

    return build


def method(name):
    return Series(name, "federated")


@pytest.mark.parametrize(
    ("aucs", "tied"),
    [
        ({"near": 0.799 + 0.02 * WAVE, "noisy": 0.70 + 0.25 * WAVE}, ["best", "near"]),
        ({"steady": 0.795 + 0.05 * SWELL, "noisy": 0.79 + 0.2 * WAVE}, []),
        ({"noisy": 0.70 + 0.25 * WAVE}, []),
    ],
)
def test_rows_follow_their_means_and_noise_earns_no_tie(board_of, aucs, tied):
    aucs = {"best": 0.80 + 0.05 * SWELL, **aucs}
    table = board_of({method(name): auc for name, auc in reversed(aucs.items())} | {LOCAL: 0.6}).standings()
    assert list(table["method"]) == [*aucs, "local"]
    assert list(table["rank"]) == list(range(1, len(table) + 1))
    assert table.set_index("method").loc["noisy", "vs_leader_high"] > 0
    assert list(table.query("tied")["method"]) == tied


@pytest.mark.parametrize(("blow_up", "references"), [(450.0, {LOCAL: 0.6}), (np.inf, {LOCAL: 0.6}), (450.0, {})])
def test_a_row_that_diverged_once_is_marked_and_loses(board_of, blow_up, references):
    wild = np.where(np.arange(REPEATS)[:, None] == 3, blow_up, 0.45)
    losses = {method("fedavg"): 0.5 + 0.05 * SWELL, method("wild"): wild, method("poor"): 2.0} | references
    with np.errstate(invalid="ignore"):
        board = board_of(losses, metric="log_loss")
        table, suite = board.standings().set_index("method"), SuiteBoard(TABLES, {"stroke": board, "gusto": board})
        across = suite.standings().set_index("method").loc["wild"]
        shown = next(line for line in board_text(board).splitlines() if " wild " in line and "self-" in line)
    assert dict(table["diverged"][table["diverged"] > 0]) == {"wild": 1}
    assert "diverged" in shown and not table.loc["wild", "tied"]
    assert list(across[["wins_vs_fedavg", "ties_vs_fedavg", "losses_vs_fedavg", "diverged"]]) == [0, 0, 2, 2]


def test_one_rows_win_is_the_others_loss(board_of):
    random = np.random.default_rng(0)
    losses = {
        method(f"m{number}"): random.normal(random.normal(0.5, 0.03), spread, (REPEATS, 1))
        for number, spread in enumerate((0.001, 0.003, 0.01, 0.03, 0.1) * 2)
    }
    wild = np.where(np.arange(REPEATS)[:, None] == 3, 450.0, 0.3)
    board = board_of(losses | {method("wild"): wild, method("wilder"): 2 * wild}, metric="log_loss")
    found = np.array([[board.standing(a, a.series, b, b.series) for b in board.rows] for a in board.rows])
    assert np.array_equal(found, -found.T) and {*found[np.triu_indices(10, 1)]} == {0, 1}


def test_vs_pooled_is_against_each_boards_best_pooled_reference(board_of):
    def board(smooth, boosted):
        pooled = {CENTRALIZED: 0.7, CENTRALIZED_SMOOTH: smooth, CENTRALIZED_BOOSTED: boosted}
        return board_of({method("mine"): 0.8, LOCAL: 0.6} | pooled)

    boards = {"stroke": board(0.75, 0.85), "gusto": board(0.78, 0.72)}
    mine = pd.DataFrame([own.standings().set_index("method").loc["mine"] for own in boards.values()])
    assert list(mine["pooled_reference"]) == ["centralized-boosted", "centralized-smooth"]
    assert list(mine["vs_pooled"]) == pytest.approx([-0.05, 0.02])
    assert SuiteBoard(TABLES, boards).results("mine", "pooled") == {"stroke": -1, "gusto": 1}


def test_every_table_has_the_same_leader_and_it_did_not_diverge(board_of):
    wild = np.where(np.arange(REPEATS)[:, None] == 3, 7.5, 0.01)
    board = board_of({method("wild"): wild, method("steady"): 0.68, LOCAL: 0.69}, metric="log_loss")
    table = board.standings().set_index("method")
    assert list(table.index[:2]) == ["wild", "steady"] and table.loc["steady", "vs_leader"] == 0
    shown, _ = text_tables(SuiteBoard(TABLES, dict.fromkeys(TABLES.boards, board)))[
        "The best federated method on each benchmark"
    ]
    assert {*shown["method"]} == {"steady"} and "The best federated method is `steady`." in board_text(board)


@pytest.mark.parametrize(
    ("second", "local", "said"),
    [
        (0.7, 0.6, "It is clearly ahead of every other method. It beats training alone."),
        (0.799 + 0.02 * WAVE, 0.9, "within the noise: `second` is not clearly behind. It loses to training alone."),
    ],
)
def test_a_board_says_whether_its_lead_is_real_and_whether_federating_pays(board_of, second, local, said):
    assert verdict(board_of({method("best"): 0.8, method("second"): second, LOCAL: local})).endswith(said)
    assert verdict(board_of({method("best"): 0.8, LOCAL: local})) == ""


def test_a_suites_headline_owns_up_to_ties_losses_and_a_lead_within_the_noise(board_of):
    def suite(mine, local):
        boards = {
            name: board_of(
                {method("fedpool"): ours, method("fedavg"): 0.75, LOCAL: alone, CENTRALIZED: ours}, sent=sent
            )
            for name, ours, alone in zip(DEEP.boards, mine, local, strict=True)
        }
        return SuiteBoard(DEEP, boards)

    sent = {"fedpool": 300}
    steady, shaky = suite([0.8] * 7, [0.7] * 7), suite([0.8] * 4 + [0.72] * 3, [0.9, 0.8, *[0.7] * 5])
    assert headline(steady)["how sure"].startswith("It clearly outranks every other method.")
    said = headline(shaky)
    assert said["which"].startswith("`fedpool`, one of fedbench's own, has the best mean rank of 2 federated methods")
    assert "It only ties with the best pooled reference, on all 7." in said["which"]
    assert results_text(shaky, "fedpool", "local") == "beats training alone on 5, ties on 1 and loses on 1 (`skin`)"
    for words in ("within the noise: `fedavg` is not", "it is behind `fedavg`", "so are 7 of this method's 7"):
        assert words in said["how sure"]
    assert "3.0 times FedAvg's bytes" in said["cost"] and said["cost"].endswith("the best is `fedavg`.")


def test_the_best_method_within_twice_fedavgs_bytes_is_so_on_every_board(board_of):
    aucs = {"heavy": 0.9, "once-heavy": 0.85, "double": 0.8, "fedavg": 0.75, "dear": 0.7, "light": 0.65}
    scores, sent = (
        {method(name): auc for name, auc in aucs.items()},
        {"heavy": 2000, "double": 200, "dear": 300, "light": 10},
    )
    boards = dict.fromkeys(DEEP.boards, board_of(scores, sent=sent))
    suite = SuiteBoard(DEEP, boards | {"sepsis": board_of(scores, sent=sent | {"once-heavy": 201})})
    table, caption = text_tables(suite)[BYTES]
    assert "the best method is double." in caption
    assert list(table["method"]) == ["heavy", "once-heavy", "double", "fedavg", "light"]
    assert list(table["median bytes ratio"]) == ["20×", "1.00×", "2.00×", "1.00×", "0.10×"]


def test_a_method_that_suits_only_the_encoder_boards_is_ranked_on_those(board_of):
    scores = {method("fedavg"): 0.8, LOCAL: 0.7}
    boards = dict.fromkeys(DEEP.boards, board_of(scores))
    boards |= {
        name: board_of(scores | {method("closed"): 0.75 if name == "mitoses" else 0.9}) for name in DEEP.with_encoders
    }
    tables = text_tables(suite := SuiteBoard(DEEP, boards))
    assert tables[STANDINGS][0].set_index("method")["mean rank"]["closed"] == "on 3 of 7"
    first = tables["The boards with an encoder"][0].iloc[0]
    assert list(first[["rank", "method", "development", "held back"]]) == ["1", "closed", "1.0", "2.0"]
    ranks = suite.standings().set_index("method")[["rank", "encoder_rank"]]
    assert list(ranks.loc["fedavg"]) == [1, 2]


@pytest.mark.parametrize(("local", "tuned", "stronger"), [(0.70, 0.78, "local-tuned"), (0.78, 0.70, "local")])
def test_methods_are_compared_with_the_stronger_local_reference(board_of, local, tuned, stronger):
    aucs = {method("mine"): np.array([0.84, 0.75, 0.75]), LOCAL: local, LOCAL_TUNED: tuned}
    mine = board_of(aucs).standings().set_index("method").loc["mine"]
    assert (mine["local_reference"], mine["better_than_alone"]) == (stronger, 1)
    assert mine["vs_local"] == pytest.approx(0.0)
    assert mine["weighted_vs_local"] == pytest.approx((1000 * 0.06 - 150 * 0.03) / 1150)


@pytest.mark.parametrize("share", [0.1, 0.9])
def test_a_silo_with_one_test_patient_of_a_class_is_left_out_and_named(board_of, share):
    board = board_of({method("mine"): np.array([0.8, 0.7, 0.1]), LOCAL: 0.7}, prevalence=(0.4, 0.4, share))
    assert board.standings().set_index("method").loc["mine", "mean"] == pytest.approx(0.75)
    assert "That leaves out lopsided (1.0)" in " ".join(board_text(board).split())


def test_a_silo_that_only_tests_is_left_out_of_the_means_and_named(board_of):
    """With its easy patients in the method's mean alone, the method would seem to beat training alone."""
    aucs = {method("mine"): np.array([0.7, 0.7, 0.99]), LOCAL: np.array([0.75, 0.75, np.nan])}
    board = board_of(aucs)
    assert list(board.standings()["mean"]) == pytest.approx([0.75, 0.7])
    assert list(board.by_silo().query("method == 'mine'")["auc"]) == pytest.approx([0.7, 0.7, 0.99])
    assert "mine has 99 at lopsided" in " ".join(board_text(board).split())


@pytest.mark.slow
def test_three_bootstrap_draws_give_no_interval_and_no_verdict(mirror):
    result = fedbench.run("heart", "glore", repeats=3)
    assert result.standings.filter(regex="_(low|high)$").isna().all(axis=None)
    assert not result.standings["tied"].any()
    assert "No interval is shown" in " ".join(repr(result).split())
