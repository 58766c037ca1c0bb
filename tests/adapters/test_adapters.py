import dataclasses

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.linear_model import LinearRegression, LogisticRegression, RidgeClassifier
from sklearn.model_selection import LeaveOneGroupOut, cross_val_score
from sklearn.tree import ExtraTreeClassifier
from torch.utils.data import DataLoader

import fedbench
from fedbench import FedbenchError, benchmarks
from fedbench.adapters import LeaveSiloOut, SiloDataset, score_classifier, to_frame
from fedbench.report.notebook import board_html
from fedbench.reproductions.base import Reproduction
from tests.synthetic import small_benchmark


def with_frames(benchmark, frames):
    dataset = dataclasses.replace(benchmark.dataset, frames={**benchmark.dataset.frames, **frames})
    return benchmark.with_dataset(dataset)


def test_the_frame_holds_every_patient_with_the_split_of_the_repeat(odd):
    first, second = to_frame(odd), to_frame(odd, 1)
    assert (first.attrs["data"], first["stage"].dtype) == ("synthetic", "category")
    assert (first["split"] != second["split"]).any()
    for silo, source in odd.dataset.items():
        pd.testing.assert_frame_equal(first[first["silo"] == silo][list(source)].reset_index(drop=True), source)


def test_torch_datasets_agree_in_width_and_add_up_to_the_pool(odd):
    silos = [SiloDataset(odd, center=number, normalize=False) for number in range(len(odd.silos))]
    pooled = SiloDataset(odd, pooled=True, normalize=False)
    assert {silo.columns for silo in silos} == {pooled.columns}
    assert torch.equal(torch.cat([silo.y for silo in silos]), pooled.y)
    x, y = next(iter(DataLoader(SiloDataset(odd, center="=1+1", train=False), batch_size=4)))
    assert (x.shape, y.shape, x.dtype, bool(x.isfinite().all())) == ((4, 6), (4, 1), torch.float32, True)
    assert "marker" in SiloDataset(odd, own_columns=True).columns
    assert "marker unknown" in SiloDataset(odd, pooled=True, own_columns=True).columns


def test_test_rows_do_not_shape_the_training_rows(odd):
    tested = to_frame(odd).query("silo == '=1+1' and split == 'test'")["row"]
    changed = odd.dataset["=1+1"].copy()
    changed.loc[tested, "dose"] += 1000
    before, after = (SiloDataset(one, center="=1+1") for one in (odd, with_frames(odd, {"=1+1": changed})))
    assert torch.equal(before.x, after.x)


def test_heart_is_standardized_as_in_its_benchmark(mirror):
    table = benchmarks.get("heart").experiment(0).silos["cleveland"].values
    tested = to_frame("heart").query("silo == 'cleveland' and split == 'test'")["row"]
    np.testing.assert_allclose(SiloDataset("heart", center=0, train=False).x, table[tested], atol=1e-5)


def test_leave_silo_out_equals_leave_one_group_out():
    frame = to_frame(small_benchmark())
    x, y, splitter = frame[["age", "pirads"]], frame["label"], LeaveSiloOut(frame["silo"])
    ours = dict(zip(splitter.names, cross_val_score(LogisticRegression(), x, y, cv=splitter), strict=True))
    theirs = cross_val_score(LogisticRegression(), x, y, groups=frame["silo"], cv=LeaveOneGroupOut())
    assert ours == dict(zip(sorted(splitter.names), theirs, strict=True))


def test_scikit_learns_logistic_regression_gives_the_built_in_references():
    benchmark, keys = small_benchmark(), ["arm", "repeat", "silo", "metric"]
    ours = score_classifier(benchmark, LogisticRegression(solver="newton-cholesky", tol=1e-12), repeats=2)
    built_in = fedbench.run(benchmark, "one-shot", repeats=2).scores.query("method in ('local', 'centralized')")
    paired = ours.merge(built_in, on=keys)
    assert len(paired) == len(ours) == len(built_in)
    np.testing.assert_allclose(paired["value_x"], paired["value_y"], atol=1e-5)


def test_any_classifier_runs_on_unknowns_and_one_class(odd):
    benchmark = with_frames(odd, {"007": odd.dataset["007"].assign(label=1)})
    first, second = (score_classifier(benchmark, ExtraTreeClassifier(), repeats=1) for _ in range(2))
    pd.testing.assert_frame_equal(first, second)
    assert set(first[first["value"].isna() & (first["metric"] == "auc")]["silo"]) == {"007"}
    ranks_only = score_classifier(odd, RidgeClassifier(), repeats=1).set_index("metric")
    assert ranks_only.loc["auc", "value"].notna().all()
    assert set(ranks_only.loc["brier", "reason"]) == {"the classifier has no predict_proba"}


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: SiloDataset("prostate-synthetic", center=11), "from 0 to 10"),
        (lambda: SiloDataset("prostate-synthetic", center="fr"), "Unknown silo"),
        (lambda: to_frame("prostate-synthetic", -1), "repeat must be"),
        (lambda: score_classifier("prostate-synthetic", LinearRegression()), "not a scikit-learn classifier"),
        (lambda: score_classifier("prostate-synthetic", LogisticRegression), "not a scikit-learn classifier"),
        (lambda: LeaveSiloOut(["a", "a"]), "at least two"),
        (lambda: LeaveSiloOut("prostate"), "silo of every row"),
        (lambda: list(LeaveSiloOut(["a", "b"]).split(np.zeros((3, 1)))), "X has 3 rows"),
    ],
)
def test_mistakes_name_their_cause(mistake, message):
    with pytest.raises(FedbenchError, match=message):
        mistake()


def test_notebook_output_is_escaped(odd):
    script = odd.silos[0]
    board = fedbench.run(dataclasses.replace(small_benchmark(), title=script), "one-shot", repeats=2)._board()
    reproduction = Reproduction(script, pd.DataFrame(), pd.DataFrame({script: [script]}), None, script)
    for html in (odd.dataset._repr_html_(), reproduction._repr_html_(), board_html(board)):
        assert ("<script>" in html, "&lt;script&gt;" in html, "<table" in html) == (False, True, True)
    assert "synthetic" in odd.dataset._repr_html_()
    assert all(text in board_html(board) for text in ("synthetic", "<td>one-shot</td>"))
