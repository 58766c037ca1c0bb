"""A final model against statsmodels, and as a saved folder. The data is generated."""

import dataclasses
import json

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from safetensors.numpy import load_file
from scipy.special import expit, logit
from sklearn.metrics import roc_auc_score
from statsmodels.stats.meta_analysis import combine_effects

import fedbench
from fedbench import FedbenchError
from fedbench.metrics import sample_size
from fedbench.metrics.meta_analysis import random_effects
from tests.outcomes.support import FEATURES, OUTCOMES, benchmark_of


def pooled(benchmark):
    return pd.concat(dict(benchmark.dataset), names=["site"]).reset_index("site").reset_index(drop=True)


def library_fit(kind, rows):
    """Estimates and standard errors, in the order of coefficients.csv."""
    x = sm.add_constant(rows[FEATURES])
    if kind == "survival":
        fits = [sm.PHReg(rows["time"], rows[FEATURES], rows["event"], strata=rows["site"], ties="efron").fit()]
    elif kind == "number":
        fits = [sm.OLS(rows["label"], x).fit()]
    elif kind == "binary":
        fits = [sm.Logit(rows["label"], x).fit(disp=0)]
    elif kind == "classes":
        fits = [sm.MNLogit(rows["label"].cat.codes, x).fit(disp=0)]
    else:
        fits = [sm.Logit(rows[name], x, missing="drop").fit(disp=0) for name in OUTCOMES[kind].labels]
    return [np.concatenate([np.asarray(getattr(fit, name)).T.ravel() for fit in fits]) for name in ("params", "bse")]


@pytest.mark.parametrize("kind", OUTCOMES)
def test_glore_equals_the_pooled_fit_of_statsmodels(kind):
    benchmark = benchmark_of(kind)
    found, (estimates, errors) = fedbench.train(benchmark, "glore", free_riders=0), library_fit(kind, pooled(benchmark))
    np.testing.assert_allclose(found["estimate"], estimates, rtol=1e-5, atol=1e-6 * errors.min())
    np.testing.assert_allclose(found["se"], errors, rtol=1e-5)
    assert ("intercept" in set(found["term"])) == (kind != "survival")


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    folder, benchmark = tmp_path_factory.mktemp("study") / "out", benchmark_of("binary", (150, 120, 100, 90))
    fedbench.train(benchmark, "glore", out=folder)
    return folder, pooled(benchmark)


def test_each_left_out_site_and_their_summary_equal_independent_fits(study):
    folder, rows = study
    found = pd.read_csv(folder / "validation.csv")
    by_site = found[found["of"] == "site"].set_index(["site", "measure"])
    for site, own in rows.groupby("site"):
        others = rows[rows["site"] != site]
        fit = sm.Logit(others["label"], sm.add_constant(others[FEATURES])).fit(disp=0)
        logits = logit(fit.predict(sm.add_constant(own[FEATURES])))
        slope = sm.Logit(own["label"], sm.add_constant(logits)).fit(disp=0)
        level = sm.GLM(own["label"], np.ones(len(own)), sm.families.Binomial(), offset=logits).fit()
        assert by_site.loc[(site, "auc"), "estimate"] == pytest.approx(roc_auc_score(own["label"], logits))
        for measure, line in (("calibration_slope", slope), ("calibration_intercept", level)):
            expected = [line.params.iloc[-1], line.bse.iloc[-1]]
            assert list(by_site.loc[(site, measure), ["estimate", "se"]]) == pytest.approx(expected, abs=1e-4)
    aucs = by_site.xs("auc", level="measure")
    errors = aucs["se"] / (aucs["estimate"] * (1 - aucs["estimate"]))
    theirs = combine_effects(logit(aucs["estimate"]).to_numpy(), errors.to_numpy() ** 2, method_re="iterated")
    summary = found[(found["of"] == "summary") & (found["measure"] == "auc")].iloc[0]
    assert [summary["estimate"], summary["tau2"]] == pytest.approx(
        [expit(theirs.mean_effect_re), theirs.tau2], abs=1e-4
    )


def test_the_report_has_what_a_paper_needs(study):
    folder, rows = study
    page, sites = (folder / "report.html").read_text(), pd.read_csv(folder / "sites.csv").set_index(["site", "column"])
    for words in ("odds ratio", "τ²", "new site", "Riley", "missing values", "between sites", "sha256", "synthetic"):
        assert words in page
    assert page.count("<img") == 3
    own = rows[rows["site"] == "site1"]["age"]
    assert list(sites.loc[("site1", "age"), ["patients", "mean", "sd"]]) == pytest.approx([120, own.mean(), own.std()])


@pytest.mark.parametrize("seed", range(5))
def test_the_random_effects_summary_equals_that_of_statsmodels(seed):
    random = np.random.default_rng(seed)
    errors = random.uniform(0.05, 0.3, 9)
    estimates = random.normal(1, np.hypot(errors, 0.4))
    ours, theirs = random_effects(estimates, errors), combine_effects(estimates, errors**2, "iterated", use_t=True)
    expected = [theirs.mean_effect_re, theirs.tau2, theirs.i2, *theirs.conf_int(use_t=True)[3]]
    assert [ours.estimate, ours.tau2, ours.i2, ours.low, ours.high] == pytest.approx(expected, abs=1e-4)
    assert ours.new_low < ours.low < ours.high < ours.new_high


def test_sample_sizes_meet_their_criteria_exactly():
    needs = sample_size.for_binary(24, 0.288, 0.174)
    patients = needs[sample_size.LITTLE_SHRINKAGE]
    shrinkage = [1 + 24 / (count * np.log(1 - 0.288 / 0.9)) for count in (patients - 1, patients)]
    assert shrinkage[0] < 0.9 <= shrinkage[1]
    assert list(needs.values()) == [623, 662, 221]
    assert list(sample_size.for_number(25, 0.2).values()) == [918, 401, 259]


@pytest.mark.parametrize("kind", OUTCOMES)
@pytest.mark.parametrize(
    ("method", "model"), [("shrinkage", None), ("fedgamm", None), ("fedavg", "mlp"), ("boosting", "trees")]
)
def test_a_saved_model_predicts_as_it_did_in_training(kind, method, model, tmp_path, monkeypatch):
    from fedbench.engine.final import performance

    seen, evaluate = [], performance.evaluate
    monkeypatch.setattr(performance, "evaluate", lambda *given: seen.append(given[1]) or evaluate(*given))
    monkeypatch.setattr("fedbench.report.study_page.write_study", lambda *given: None)
    benchmark = benchmark_of(kind, (80, 60))
    settings = {"rounds": 6, "trials": 2 if kind == "binary" else 1}
    fedbench.train(benchmark, method, model=model, settings=settings, free_riders=0, out=tmp_path / "model")
    benchmark.dataset["site0"][FEATURES[::-1]].to_csv(tmp_path / "new.csv", index=False)
    found = fedbench.predict(tmp_path / "model", tmp_path / "new.csv", tmp_path / "shared.csv")
    if kind in ("classes", "labels"):
        risks = expit(seen[0]) if kind == "labels" else np.exp(seen[0]) / np.exp(seen[0]).sum(1, keepdims=True)
        np.testing.assert_allclose(found.filter(like="p_"), risks, rtol=1e-7)
    else:
        np.testing.assert_allclose(found["prediction"], expit(seen[0]) if kind == "binary" else seen[0], 1e-7, 1e-9)
    own = fedbench.predict(tmp_path / "model", tmp_path / "new.csv", tmp_path / "own.csv", site="site0")
    assert own.equals(found) == (method in ("fedavg", "boosting"))
    assert {path.suffix for path in (tmp_path / "model").glob("[!.]*")} <= {".json", ".safetensors"}


@pytest.fixture(scope="module")
def with_levels(tmp_path_factory):
    """A model of age, sodium that is often unknown, and a stage of which nobody has the last."""
    random, frames = np.random.default_rng(0), {}
    columns = (
        fedbench.Column("age"),
        fedbench.Column("sodium", may_be_unknown=True),
        fedbench.Column("stage", "categorical", ("I", "II", "III", "IV")),
    )
    for site in ("a", "b"):
        stage = pd.Categorical(random.choice(["I", "II", "II", "III"], 200), columns[2].levels)
        sodium = np.where(random.random(200) < 0.2, np.nan, random.normal(139, 3, 200))
        frame = pd.DataFrame({"age": random.normal(60, 9, 200), "sodium": sodium, "stage": stage})
        frames[site] = frame.assign(label=(random.random(200) < expit((frame["age"] - 60) / 9 + stage.codes - 1)) * 1)
    card = fedbench.Card("made-up", "Made up", "", "", "", {site: fedbench.SiloCard(site) for site in frames}, (), True)
    benchmark = fedbench.federation(fedbench.TabularDataset(card, frames, dict.fromkeys(frames, columns)))
    fedbench.train(benchmark, "glore", out=(folder := tmp_path_factory.mktemp("levels") / "out"), free_riders=0)
    return folder, pooled(benchmark), benchmark


def test_predict_reads_a_file_as_saved_keeps_its_order_and_says_what_it_filled(with_levels, tmp_path, command):
    folder, rows, _ = with_levels
    lines = ["New patients", "", "Stage;Name;AGE;Sodium", "iii;x;70,5;140", "", "IV;x;50;", "V;x;;135", "I;x;7000;135"]
    (tmp_path / "new.csv").write_text("\r\n".join(lines), "utf-8-sig")
    done = command("predict", folder, tmp_path / "new.csv", "--out", tmp_path / "out.csv")
    assert done.returncode == 0, done.stderr
    x = rows.assign(unknown=rows["sodium"].isna(), two=rows["stage"] == "II", three=rows["stage"] == "III", one=1)
    x = x[["one", "age", "sodium", "unknown", "two", "three"]].astype(float).fillna(sodium := rows["sodium"].mean())
    new = [
        [1, 70.5, 140, 0, 0, 1],
        [1, 50, sodium, 1, 1, 0],
        [1, rows["age"].mean(), 135, 0, 1, 0],
        [1, 7e3, 135, 0, 0, 0],
    ]
    found = pd.read_csv(tmp_path / "out.csv").fillna("")
    np.testing.assert_allclose(found["prediction"], sm.Logit(rows["label"], x).fit(disp=0).predict(new), rtol=1e-5)
    assert (list(found["row"]), found["note"][0]) == ([4, 6, 7, 8], "")
    for row, words in [(1, "('IV')"), (1, "sodium: taken as unknown"), (2, "training mean"), (2, "'II'"), (3, "unit")]:
        assert words in found["note"][row]
    assert "already exists" in command("predict", folder, tmp_path / "new.csv", "--out", tmp_path / "out.csv").stderr


@pytest.mark.parametrize(
    ("text", "more", "message"),
    [
        ("sodium,stage\n140,I\n", (), "no column for age"),
        ("age,sodium,stage\nold,140,I\n", (), "row 2: 'old'"),
        ("age,sodium,stage\n50,140,I\n", ("--site", "c"), "'c'"),
    ],
)
def test_predict_names_what_is_wrong(with_levels, tmp_path, command, text, more, message):
    (tmp_path / "new.csv").write_text(text)
    done = command("predict", with_levels[0], tmp_path / "new.csv", "--out", tmp_path / "out.csv", *more)
    assert (done.returncode, message in done.stderr, (tmp_path / "out.csv").exists()) == (2, True, False), done.stderr


def test_a_later_or_damaged_model_is_refused(with_levels, tmp_path):
    saved = json.loads((with_levels[0] / "model.json").read_text())
    (tmp_path / "new.csv").write_text("age,sodium,stage\n50,140,I\n")
    for change, message in (({"format_version": 2}, "upgrade"), ({"coefficients": {"shared": [[1.0]]}}, "damaged")):
        (tmp_path / "model.json").write_text(json.dumps(saved | change))
        with pytest.raises(FedbenchError, match=message):
            fedbench.predict(tmp_path, tmp_path / "new.csv", tmp_path / "out.csv")


def test_a_saved_model_does_not_hold_the_products_that_tell_of_a_lone_patient(with_levels, tmp_path):
    _, _, benchmark = with_levels
    frames = {site: frame.copy() for site, frame in benchmark.dataset.items()}
    frames["a"].loc[0, "stage"] = "IV"
    lone = dataclasses.replace(benchmark, load=lambda: dataclasses.replace(benchmark.dataset, frames=frames))
    fedbench.train(lone, "fedgamm", out=tmp_path / "model", free_riders=0, settings={"rounds": 3})
    moments = load_file(tmp_path / "model" / "weights.safetensors")["survey"][-49:].reshape(7, 7)[1:, 1:]
    assert moments.diagonal().all()
    assert not (moments - np.diag(moments.diagonal())).any()
