import numpy as np
import pandas as pd
import pytest
from scipy.stats import chi2_contingency
from sklearn.metrics import roc_auc_score

from fedbench import datasets
from fedbench.utils.errors import FedbenchError


@pytest.fixture(scope="module")
def full():
    return datasets.load("spc-synthetic")


def test_it_has_the_published_shape(full):
    assert full.summary().to_numpy().tolist() == [[10_545, 527, 21], [85_290, 5_066, 15]]
    assert (full["taiwan"].sex == "male").sum() == 5_606
    assert len(full.common_columns) == 12
    assert full.card.synthetic


@pytest.mark.parametrize("silo", ["taiwan", "seer"])
def test_the_true_risk_is_calibrated_with_an_auroc_near_three_quarters(full, silo):
    risk, labels = full.true_risk[silo], full[silo].label.to_numpy()
    assert roc_auc_score(labels, risk) == pytest.approx(0.75, abs=0.02)
    for tenth in np.array_split(np.argsort(risk), 10):
        assert abs(labels[tenth].sum() - risk[tenth].sum()) < 3.5 * np.sqrt(risk[tenth].sum())


def test_the_true_risk_depends_only_on_recorded_columns(full):
    frame = full["seer"].drop(columns="label")
    alike = pd.Series(full.true_risk["seer"]).groupby(pd.util.hash_pandas_object(frame, index=False))
    assert alike.size().max() > 1
    assert (alike.max() == alike.min()).all()


def test_columns_depend_on_each_other(full):
    taiwan = full["taiwan"]
    assert (taiwan.surgery == "yes").groupby(taiwan.stage, observed=True).mean().is_monotonic_decreasing
    assert ((taiwan.margin == "no surgery") == (taiwan.surgery == "no")).all()
    assert (taiwan.stage[taiwan.effusion == "yes"].dropna() == "IV").all()
    assert taiwan.nodes.isna().groupby(taiwan.surgery, observed=True).mean().diff().iloc[-1] < -0.5


def test_the_seed_decides_the_data():
    first, again, other = (datasets.load("spc-synthetic", size=0.02, seed=seed).digest() for seed in (1, 1, 2))
    assert first == again != other


@pytest.mark.parametrize(("overlap", "common"), [(0, 0), (0.5, 6)])
def test_overlap_deals_out_columns_and_changes_nothing_else(overlap, common):
    whole, dealt = (datasets.load("spc-synthetic", size=0.02, overlap=share) for share in (1, overlap))
    assert len(dealt.common_columns) == common
    assert {*dealt["taiwan"], *dealt["seer"]} == {*whole["taiwan"], *whole["seer"]}
    for silo, frame in dealt.items():
        pd.testing.assert_frame_equal(frame, whole[silo][frame.columns])


def test_without_shift_the_common_columns_have_one_distribution(full):
    def least_p(dataset):
        both = pd.concat(dict(dataset), names=["silo", "row"]).reset_index()
        tables = (pd.crosstab(both.silo, both[column.name]) for column in dataset.common_columns)
        return min(chi2_contingency(table).pvalue for table in tables)

    assert least_p(datasets.load("spc-synthetic", shift=0)) > 0.001
    assert least_p(full) < 1e-20


@pytest.mark.parametrize("options", [{"size": 0}, {"size": 1e9}, {"overlap": 2}, {"shift": "x"}, {"seed": -1}])
def test_options_out_of_range(options):
    with pytest.raises(FedbenchError, match=next(iter(options))):
        datasets.load("spc-synthetic", **options)
