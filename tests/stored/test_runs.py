"""Runs, entries, boards and own benchmarks, as the releases stored them."""

import pandas as pd
import pytest

import fedbench
from tests.stored import internals
from tests.stored.support import read_json


@pytest.mark.slow
@pytest.mark.parametrize("name", ["built-in", "method-file", "gaps", "mixed"])
def test_a_run_is_checked_filed_and_shown(name, v1, monkeypatch):
    internals.change_prostate_synthetic(monkeypatch, repeats=2)
    run, boards = v1 / "runs" / name, v1 / "new-boards"
    manifest = read_json(run / "manifest.json")
    entry = fedbench.submit(run, boards=boards, rerun=False)
    if name == "method-file":
        # It draws silos by `fed.shuffled`, to which the first release gave the first repeat's order in all repeats.
        with pytest.raises(fedbench.Rejected, match="in repeat 1 is given as"):
            fedbench.verify(entry)
    elif manifest["benchmark"] == "prostate-synthetic":
        verification = fedbench.verify(entry)
        assert (verification.status, verification.repeats_checked) == ("rerun", manifest["repeats"])
    else:
        # Own tables have had another protocol since.
        with pytest.raises(fedbench.Rejected, match="Run it again"):
            fedbench.verify(entry)
    scores = pd.read_parquet(run / "scores.parquet").query("arm == 'federated' and metric == 'auc'")
    shown = fedbench.standings(manifest["benchmark"], boards=boards).set_index("method")
    assert shown.loc[entry.name, "mean"] == pytest.approx(scores["value"].mean(), abs=1e-6)


def test_a_board_shows_its_figures_and_takes_another_entry(v1):
    boards, figures = v1 / "boards", ["mean", "mean_low", "mean_high", "brier", "bytes"]
    stored = pd.read_csv(boards / "gaps" / "results.csv").set_index("method")
    assert set(stored.index) == {"fedavg", "counted", "local", "centralized", "base-rate"}

    def assert_shown(rows, figures):
        shown = fedbench.standings("gaps", boards=boards).set_index("method")
        found, expected = (frame.loc[rows, figures].astype(float) for frame in (shown, stored))
        pd.testing.assert_frame_equal(found, expected, atol=1e-5, check_index_type=False)
        assert set(shown.loc[rows, "status"]) == {"rerun"}
        return shown

    assert_shown(stored.index, [*figures, "vs_centralized"])
    for entry in ("fedavg", "counted", "references"):
        assert fedbench.verify(boards / "gaps" / entry, repeats=0).status == "self-reported"
    fedbench.submit(v1 / "runs" / "gaps", boards=boards, rerun=False)
    # Filing may bring the references up to date, but it must leave the entries as they were.
    assert {"glore", *stored.index} <= set(assert_shown(["fedavg", "counted"], figures).index)


@pytest.mark.parametrize("name", ["gaps", "mixed"])
def test_an_own_benchmark_gives_the_same_patients(name, v1):
    manifest, dataset = read_json(v1 / "runs" / name / "manifest.json"), fedbench.load(name)
    assert {silo: len(frame) for silo, frame in dataset.items()} == manifest["patients"] == {"north": 60, "south": 45}
    assert dataset.digest() == manifest["hashes"]["data"]
    result = fedbench.run(name, "fedavg", settings={"trials": 1}, repeats=2, references=False)
    assert result.scores.query("metric == 'auc'")["value"].mean() > 0.6
