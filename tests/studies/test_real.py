"""The published studies, on the real files. All are in one module and one stage, so each is converted once."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss
from sklearn.preprocessing import StandardScaler

import fedbench
from fedbench import adapters, benchmarks
from fedbench.benchmarks import suites
from fedbench.benchmarks.studies import iwpc
from fedbench.datasets.studies import stroke, tcga_brca, tcga_pancancer
from fedbench.engine.options import Options
from fedbench.engine.scores import FILED
from fedbench.importing.tables.definition import read_definition
from fedbench.references.filed import Filed
from fedbench.reproductions import malaria
from fedbench.reproductions import tcga_brca as flamby
from fedbench.utils import plugins

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("mirror")]
BOARDS = Path(__file__).parents[2] / "leaderboards"
SIZES = {
    "stroke": (24, 18_724),
    "stroke-outcome": (24, 18_724),
    "stroke-hospitals": (49, 8_149),
    "malaria": (15, 9_040),
    "warfarin": (22, 5_919),
    "brain-injury": (15, 11_022),
    "gusto": (16, 40_830),
    "tcga-brca": (6, 1_088),
    "tcga-pancancer": (19, 6_729),
    "metabric": (5, 1_980),
    "immunotherapy": (7, 2_846),
    "lymph-nodes": (6, 2_822),
    "microbiome": (5, 551),
    "brain-age": (16, 974),
}


def lacking(name, column):
    return {silo for silo, frame in fedbench.load(name).items() if column not in frame}


@pytest.mark.parametrize("name", plugins.STUDIES)
def test_sites_patients_card_export_and_adapters(name, tmp_path):
    benchmark = benchmarks.get(name)
    dataset, (sites, patients) = benchmark.dataset, SIZES[name]
    assert (len(dataset), sum(map(len, dataset.values()))) == (sites, patients)
    assert f"{patients:,}" in dataset.card.summary and "Terms:" in fedbench.info(name)
    assert not any(map(benchmark.outcome.fault_in, dataset.values()))
    table = adapters.to_frame(benchmark)
    assert len(table) == patients and (table["split"] == "test").mean() == pytest.approx(0.25, abs=0.06)
    fedbench.export(benchmark, tmp_path / "out", repeats=1)
    assert len(pd.read_parquet(tmp_path / "out" / "splits.parquet")) >= patients


def test_the_trials_published_deaths_by_day_14():
    deaths = stroke.trial().groupby("RXASP")["ID14"].agg(["sum", "size"])
    assert deaths.loc[["Y", "N"]].to_numpy().tolist() == [[872, 9720], [909, 9715]]


@pytest.mark.parametrize(("name", "low", "high"), [("stroke", 32, 79), ("brain-injury", 15, 45)])
def test_the_range_of_the_label_over_sites(name, low, high):
    shares = [100 * frame["label"].mean() for frame in fedbench.load(name).values()]
    assert (round(min(shares)), round(max(shares))) == (low, high)


def test_deaths():
    assert [fedbench.load(name).summary()["positive"].sum() for name in ("malaria", "gusto")] == [1190, 2851]
    regions = fedbench.load("tcga-brca")
    assert [frame["event"][tcga_brca.is_tested(silo)].sum() for silo, frame in regions.items()] == [14, 4, 8, 3, 2, 1]


def test_columns_that_sites_lack_stay_absent():
    countries = set(fedbench.load("malaria"))
    for column in ("lactate", "creatinine"):
        assert countries - lacking("malaria", column) == {"bangladesh", "thailand", "vietnam"}
    assert len(lacking("malaria", "bicarbonate")) == 4 and len(lacking("malaria", "pulmonary_oedema")) == 9
    assert lacking("warfarin", "height") == {f"site-{site}" for site in (9, 10, 13, 18)}
    assert lacking("warfarin", "amiodarone") == {f"site-{site}" for site in (3, 6, 18)}
    assert lacking("metabric", "stage") == {"cohort-4"}
    assert lacking("immunotherapy", "albumin") == {"ravi"}


def test_every_large_source_of_tcga_is_at_a_site():
    sources = tcga_pancancer.followed_up().groupby("source")["OS"].agg(["size", "sum"])
    large = sources[(sources["size"] >= 100) & (sources["sum"] >= 30)]
    assert (len(large), large["size"].sum()) == (21, 6330)
    spellings = {spelling for own in tcga_pancancer.SOURCES.values() for spelling in own}
    assert set(large.index) <= spellings <= set(sources.index)


def test_the_warfarin_formula_has_about_its_published_error():
    dataset = fedbench.load("warfarin")
    errors = np.concatenate([iwpc(dataset, silo) ** 2 - frame["label"] ** 2 for silo, frame in dataset.items()])
    assert 8 < np.abs(errors).mean() < 9.5 and abs(np.median(errors)) < 1


def test_glore_is_scikit_learns_fit_on_splits_that_are_not_stratified():
    benchmark = benchmarks.get("brain-injury")
    table = adapters.to_frame(benchmark, 1)
    x = pd.get_dummies(table[[column.name for column in benchmark.dataset.all_columns]], drop_first=True).astype(float)
    train, test = table["split"] == "train", (table["split"] == "test") & (table["silo"] == "tint")
    x = StandardScaler().fit(x[train]).transform(x)
    model = LogisticRegression(C=4 / x.shape[1], tol=1e-10, solver="newton-cholesky").fit(
        x[train], table["label"][train]
    )
    scores = fedbench.run(benchmark, "glore", repeats=4, references=False, free_riders=0).scores.query("silo == 'tint'")
    found = scores.query("metric == 'log_loss' and repeat == 1")["value"].item()
    assert found == pytest.approx(log_loss(table["label"][test], model.predict_proba(x[test])), rel=1e-7)
    assert scores.query("metric == 'prevalence'")["value"].std() > 0.005


def test_malaria_is_reproduced_and_its_complete_cases_equal_statsmodels(tmp_path):
    assert fedbench.reproduce("malaria", tmp_path / "out").matches
    terms = malaria.terms_of(fedbench.load("malaria")).dropna()
    x = np.column_stack([terms.drop(columns="label"), pd.get_dummies(terms.index)]).astype(float)
    fit = sm.Logit(terms["label"].to_numpy(), x).fit(disp=0)
    assert len(terms) == 6352
    np.testing.assert_allclose(np.exp(fit.params[:7]), [2.08, 1.75, 3.70, 1.48, 0.90, 1.49, 1.08], atol=0.011)
    # The federation's intercepts are shrunk a little.
    np.testing.assert_allclose(malaria.odds_ratios(terms), np.exp(np.c_[fit.params, fit.conf_int()][:7]), rtol=0.02)


def test_tcga_brca_is_near_flambys_released_results(reference, tmp_path):
    released = pd.read_csv(reference / "tcga-brca" / "flamby.csv")
    names = released["method"].str.lower().str.removesuffix("100").str.replace("local ", "local region-")
    names = names.replace({"pooled training": "pooled", "cyclic": "flamby-cyclic"})
    columns = np.where(released["test"] == "Pooled Test", "pooled test set", "mean over regions")
    figures = released.groupby([names, columns, "seed"])["c_index"].mean().groupby(level=[0, 1]).agg(["mean", "std"])
    np.testing.assert_allclose(list(flamby.PUBLISHED.values()), figures.loc[list(flamby.PUBLISHED)], atol=5.1e-4)
    found = fedbench.reproduce("tcga-brca", tmp_path / "out").comparison.set_index("row")
    # The other settings are chaotic, and so differ between processors.
    steady = found.loc[["fedadam", "fedyogi", "fedadagrad", "local region-5"]]
    np.testing.assert_allclose(steady["obtained"], steady["published"], atol=0.04)


def test_the_suites_board_ranks_only_whole_rows():
    """Another test holds this table to the entries."""
    table = pd.read_csv(BOARDS / "suite" / "results.csv")
    assert (table["rank"].notna() == (table["boards"] == 13)).all()
    assert table["mean_rank"].mean() == pytest.approx((table["rank"].count() + 1) / 2)


@pytest.mark.parametrize("name", suites.TABLES.boards)
def test_a_run_on_the_boards_splits_gets_both_filed_references(name):
    benchmark = benchmarks.get(name)
    options = Options([0], benchmark.seed)
    found = [one.evaluate(benchmark, None, options, {}) for one in benchmark.references if isinstance(one, Filed)]
    assert [series for values in found for series in values] == list(FILED)


QUESTIONS = {
    "malaria": "'age' may be in different units",
    "prostate-19": "'psa' may be in different units",
    "lymph-nodes": "'age' is -1 in 1 of the rows",
}


@pytest.mark.parametrize(
    "name", ["prostate", "prostate-19", "prostate-synthetic", "heart", "heart-mixed", "spc-synthetic", *plugins.STUDIES]
)
def test_only_three_built_in_tables_raise_a_doubt_as_a_users_own(name, tmp_path, monkeypatch):
    monkeypatch.setenv("FEDBENCH_BENCHMARKS", str(tmp_path))
    dataset, file = fedbench.load(name), tmp_path / "all.csv"
    pd.concat(dict(dataset), names=["silo"]).reset_index("silo").to_csv(file, index=False)
    kind, names = dataset.outcome.name if dataset.outcome else "binary", [one.name for one in dataset.outcome_columns]
    options = {"time": names[0], "event": names[1]} if kind == "survival" else {"label": names, "outcome": kind}
    if name in QUESTIONS:
        with pytest.raises(fedbench.FedbenchError, match=f"^{QUESTIONS[name]}"):
            fedbench.new_benchmark("mine", file, site="silo", **options)
    else:
        columns = read_definition(fedbench.new_benchmark("mine", file, site="silo", **options)).columns
        assert {one.name for one in columns} == {one.name for one in dataset.all_columns}
