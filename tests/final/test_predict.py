"""`predict` with a saved table model, against statsmodels and identities. The data is generated."""

import dataclasses
import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from safetensors.numpy import load_file
from scipy.special import expit, logit, softmax

import fedbench
from fedbench import Column, FedbenchError
from fedbench.final import performance
from fedbench.final.description import ColumnProfile
from fedbench.final.plausible import plausible_range
from fedbench.final.site import FinalSite
from fedbench.learners.rows import TableRows
from tests.outcomes.support import FEATURES, OUTCOMES, benchmark_of

NETWORK = Path(__file__).parents[2] / "examples" / "tabular_network.py"
STAGES = ("I", "II", "III", "IV")


@pytest.fixture(autouse=True, scope="module")
def no_report():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("fedbench.report.study_page.write_study", lambda *given: None)
        yield


def staged(gaps):
    """Two sites of unlike risk. Sodium follows age, and nobody has the last stage."""
    random, frames = np.random.default_rng(0), {}
    columns = (Column("age"), Column("sodium", may_be_unknown=True), Column("stage", "categorical", STAGES))
    for site, level in (("a", -1.5), ("b", -0.5)):
        age, stage = random.normal(60, 9, 300), pd.Categorical(random.choice(["I", "II", "II", "III"], 300), STAGES)
        sodium = 139 + (age - 60) / 3 + random.normal(0, 2, 300)
        label = random.random(300) < expit(level + (age - 60) / 15 + (sodium - 139) / 4 + stage.codes)
        sodium[random.random(300) < gaps] = np.nan
        frames[site] = pd.DataFrame({"age": age, "sodium": sodium, "stage": stage, "label": label * 1})
    card = fedbench.Card("made-up", "Made up", "", "", "", {site: fedbench.SiloCard(site) for site in frames}, (), True)
    return fedbench.federation(fedbench.TabularDataset(card, frames, dict.fromkeys(frames, columns)))


def pooled(benchmark):
    rows = pd.concat(dict(benchmark.dataset), names=["site"]).reset_index("site").reset_index(drop=True)
    return rows.astype({"stage": str})


@pytest.fixture(scope="module")
def default(tmp_path_factory):
    fedbench.train(benchmark := staged(0), out=(folder := tmp_path_factory.mktemp("default") / "out"), free_riders=0)
    return folder, pooled(benchmark)


@pytest.fixture(scope="module")
def glore(tmp_path_factory):
    folder = tmp_path_factory.mktemp("glore") / "out"
    fedbench.train(benchmark := staged(0.2), "glore", out=folder, free_riders=0)
    return folder, pooled(benchmark)


@pytest.fixture
def predict(tmp_path):
    def run(folder, patients, **options):
        text = patients if isinstance(patients, str) else patients.to_csv(index=False)
        (tmp_path / "new.csv").write_text(text)
        return fedbench.predict(folder, tmp_path / "new.csv", tmp_path / "out.csv", overwrite=True, **options)

    return run


def test_a_site_gets_its_own_intercept_and_anyone_else_their_average(default, predict):
    folder, rows = default
    fit, new = smf.logit("label ~ site + age + sodium + stage", rows).fit(disp=0), rows[:5].drop(columns="site")
    logits = {site: logit(fit.predict(new.assign(site=site))) for site in "ab"}
    for site, expected in logits.items():
        np.testing.assert_allclose(logit(predict(folder, new, site=site)["prediction"]), expected, atol=1e-4)
    np.testing.assert_allclose(logit(predict(folder, new)["prediction"]), (logits["a"] + logits["b"]) / 2, atol=1e-4)


def test_a_gap_is_filled_from_the_rows_other_values_and_never_from_its_outcome(default, predict):
    folder, rows = default
    new = pd.DataFrame({"age": [45, 45, 75], "sodium": np.nan, "stage": "II", "label": [0, 1, 1]})
    found = predict(folder, new)
    filled = new.assign(sodium=smf.ols("sodium ~ age + stage", rows).fit().predict(new))
    assert found["prediction"][0] == found["prediction"][1]
    np.testing.assert_allclose(logit(found["prediction"]), logit(predict(folder, filled)["prediction"]), atol=0.02)
    assert all("sodium: missing, and filled in" in note for note in found["note"])


@pytest.mark.parametrize("model", ["default", "glore"])
def test_every_row_gets_a_line_and_none_a_number_without_ground(model, request, predict):
    reasons = {
        "007,60,140,I": "",
        "=a,60,140,iii": "",
        "c,60,140,IV": "not a level that training saw ('IV')",
        "d,60,140,IIIA": "('IIIA')",
        "e,150,140,I": "age: 150 is outside",
        "f,-9,140,I": "age: -9 is outside",
        "g,60,14,I": "sodium: 14 is outside",
        "h,60,1e200,V": "('V'); sodium: 1e+200",
        "i,,,": "every value that the model reads is missing",
        ",,,": "every cell is empty",
    }
    found = predict(request.getfixturevalue(model)[0], "\n".join(["pid,age,sodium,stage", *reasons, ""]), id="pid")
    assert list(found.columns[:4]) == ["row", "pid", "prediction", "note"]
    assert list(found["row"]) == list(range(2, 12))
    assert list(found["pid"].fillna("")) == [line.split(",")[0] for line in reasons]
    for reason, row in zip(reasons.values(), found.itertuples(), strict=True):
        assert (np.isnan(row.prediction), bool(row.note)) == (bool(reason),) * 2
        assert reason in row.note


def test_a_mapping_cannot_turn_an_unseen_level_into_a_gap(default, predict):
    mapping = {"values": {"stage": {"3a": "III", "4": "IV"}}}
    found = predict(default[0], "age,sodium,stage\n60,140,3a\n60,140,4\n", mapping=mapping)
    assert list(found["prediction"].notna()) == [True, False]


def test_a_level_named_total_is_a_patient_and_a_declared_code_is_a_gap(tmp_path, predict, monkeypatch):
    monkeypatch.setenv("FEDBENCH_BENCHMARKS", str(tmp_path / "own"))
    random = np.random.default_rng(1)
    table = pd.DataFrame({"site": ["a", "b"] * 100, "gastrectomy": random.choice(["Distal", "Total"], 200)})
    table = table.assign(crp=random.lognormal(1, 0.7, 200).round(2), died=random.integers(2, size=200))
    table.loc[:19, "crp"] = 999
    table.to_csv(tmp_path / "all.csv", index=False)
    fedbench.new_benchmark("stomach", tmp_path / "all.csv", site="site", label="died", missing=["crp=999"])
    fedbench.train("stomach", out=tmp_path / "model", free_riders=0)
    found = predict(tmp_path / "model", "gastrectomy,crp\nDistal,2\nTotal,\nTotal,999\nTotal,-1\nTotal,40\n")
    assert list(found["prediction"].notna()) == [True, True, True, False, True]
    assert found["prediction"][1] == found["prediction"][2]


@pytest.mark.parametrize("seed", range(3))
def test_the_plausible_range_holds_sound_values_and_no_slips(seed):
    random = np.random.default_rng(seed)
    columns = {
        "age": (random.normal(60, 15, 2000).clip(18, 105), [150, -9]),
        "age in days": (random.uniform(0, 28, 2000), [-1, 999]),
        "psa": (random.lognormal(2, 1, 2000), [-1, 99999]),
        "height": (random.normal(170, 10, 2000), [1.75, 999]),
        "saturation": (100 - random.exponential(3, 2000), [0.97, 999]),
        "base excess": (random.normal(0.3, 4, 2000), [-99, 99]),
        "rare": (random.random(2000) < 0.003, [2, 9, -1]),
        "constant": (np.full(2000, 0.1), [0.2]),
    }
    for name, (values, slips) in columns.items():
        profile = ColumnProfile(2000, 2000, (values.mean(),), values.var(), bool((values < 0).any()))
        low, high = plausible_range(Column(name), profile)
        assert low <= values.min() <= values.max() <= high, name
        assert not any(low <= slip <= high for slip in slips), name


def test_a_wide_table_of_rare_values_refuses_none_of_its_own_patients():
    values = np.where(np.random.default_rng(0).random((300, 400)) < 0.01, -2.0, -6.0)
    for own in values:
        low, high = plausible_range(Column("species"), ColumnProfile(400, 400, (own.mean(),), own.var()), len(values))
        assert -99 < low <= own.min() <= own.max() <= high < 99


def test_the_prostate_model_gives_no_risk_for_an_impossible_man(tmp_path, predict):
    fedbench.train("prostate-synthetic", out=tmp_path / "model", free_riders=0)
    found = predict(tmp_path / "model", "age,psa,volume,pirads\n65,7,50,4\n150,7,50,4\n65,7,50,7\n65,,50,4\n")
    assert list(found["prediction"].notna()) == [True, False, False, False]
    assert [note.split(":")[0] for note in found["note"]] == ["", "age", "pirads", "psa"]


@pytest.mark.parametrize("method", [None, "glore"])
def test_a_level_in_which_nobody_had_the_event_gets_no_risk(method, tmp_path, predict):
    benchmark = staged(0)
    for frame in benchmark.dataset.values():
        frame.loc[:14, ["stage", "label"]] = "IV", 0
    fedbench.train(benchmark, method, out=tmp_path / "model", free_riders=0)
    found = predict(tmp_path / "model", "age,sodium,stage\n60,140,II\n60,140,IV\n")
    assert list(found["prediction"].notna()) == [True, False]
    assert "no estimate for 'IV'" in found["note"][1]


def test_a_methods_model_reads_a_file_as_saved_and_says_what_it_filled(glore, tmp_path, command):
    folder, rows = glore
    lines = ["New patients", "", "Stage;Name;AGE;Sodium", "iii;x;70,5;140", "", ";x;50;", "II;x;;135"]
    (tmp_path / "new.csv").write_text("\r\n".join(lines), "utf-8-sig")
    done = command("predict", folder, tmp_path / "new.csv", "--out", tmp_path / "out.csv", "--id", "Name")
    assert done.returncode == 0, done.stderr
    x = rows.assign(unknown=rows["sodium"].isna(), two=rows["stage"] == "II", three=rows["stage"] == "III", one=1)
    x = x[["one", "age", "sodium", "unknown", "two", "three"]].astype(float).fillna(sodium := rows["sodium"].mean())
    new = [[1, 70.5, 140, 0, 0, 1], [1, 50, sodium, 1, 1, 0], [1, rows["age"].mean(), 135, 0, 1, 0]]
    found = pd.read_csv(tmp_path / "out.csv").fillna("")
    np.testing.assert_allclose(found["prediction"], sm.Logit(rows["label"], x).fit(disp=0).predict(new), rtol=1e-5)
    assert (list(found["row"]), found["note"][0], set(found["Name"])) == ([4, 6, 7], "", {"x"})
    for row, words in [(1, "'II'"), (1, "sodium: taken as unknown"), (2, "training mean")]:
        assert words in found["note"][row]
    assert "already exists" in command("predict", folder, tmp_path / "new.csv", "--out", tmp_path / "out.csv").stderr


@pytest.mark.parametrize(
    ("text", "more", "message"),
    [
        ("sodium,stage\n140,I\n", (), "no column for age"),
        ("age,sodium,stage\nold,140,I\n", (), "row 2: 'old'"),
        ("age,sodium,stage\n50,140,I\n", ("--site", "c"), "'c'"),
        ("age,sodium,stage\n50,140,I\n", ("--id", "pid"), "no column for pid"),
        ("age,sodium,stage\n50,140,I\n", ("--id", "age"), "cannot be the --id"),
        ("age,sodium,stage,note\n50,140,I,x\n", ("--id", "note"), "Rename"),
    ],
)
def test_predict_names_what_is_wrong(default, tmp_path, command, text, more, message):
    (tmp_path / "new.csv").write_text(text)
    done = command("predict", default[0], tmp_path / "new.csv", "--out", tmp_path / "out.csv", *more)
    assert (done.returncode, message in done.stderr, (tmp_path / "out.csv").exists()) == (2, True, False), done.stderr


def test_any_edit_of_a_model_is_called_damaged_and_another_layout_is_not(default, tmp_path, predict):
    folder, new = shutil.copytree(default[0], tmp_path / "model"), "age,sodium,stage\n50,140,I\n"
    saved = json.loads((folder / "model.json").read_text())
    edits = [{key: value for key, value in saved.items() if key != gone} for gone in saved]
    edits += [saved | {"intercepts": {"a": [0.0], "b": [0.0]}}, saved | {"format_version": 1}, []]
    for text in (*map(json.dumps, edits), json.dumps(saved)[:-20]):
        (folder / "model.json").write_text(text)
        with pytest.raises(FedbenchError, match="damaged"):
            predict(folder, new)
    (folder / "model.json").write_text(json.dumps(saved | {"format_version": 3}))
    with pytest.raises(FedbenchError, match="upgrade"):
        predict(folder, new)
    (folder / "model.json").write_text(json.dumps(saved, indent=8, sort_keys=True), "utf-8-sig", newline="\r\n")
    assert predict(folder, new).equals(predict(default[0], new))


def as_outputs(kind, found):
    if kind in ("classes", "labels"):
        return found.filter(like="p_").to_numpy()
    return found["prediction"].to_numpy()


def assert_predicts(kind, found, outputs):
    """Survival's outputs are equal up to their origin."""
    links = {"binary": expit, "labels": expit, "classes": lambda logits: softmax(logits, 1)}
    expected, found = links.get(kind, np.asarray)(outputs), as_outputs(kind, found)
    shift = (found - expected).mean() if kind == "survival" else 0
    np.testing.assert_allclose(found - shift, expected, 1e-6, 1e-8)


@pytest.mark.slow
@pytest.mark.parametrize("kind", OUTCOMES)
@pytest.mark.parametrize(
    ("method", "model"), [("shrinkage", None), ("fedgamm", None), ("fedavg", "mlp"), ("boosting", "trees")]
)
def test_a_saved_model_predicts_as_it_did_in_training(kind, method, model, tmp_path, monkeypatch, predict):
    seen, evaluate = [], performance.evaluate
    monkeypatch.setattr(performance, "evaluate", lambda *given: seen.append(given[1]) or evaluate(*given))
    benchmark = benchmark_of(kind, (80, 60))
    settings = {"rounds": 6, "trials": 2 if kind == "binary" else 1}
    fedbench.train(benchmark, method, model=model, settings=settings, free_riders=0, out=tmp_path / "model")
    new = benchmark.dataset["site0"][FEATURES[::-1]]
    assert_predicts(kind, found := predict(tmp_path / "model", new), seen[0])
    assert predict(tmp_path / "model", new, site="site0").equals(found) == (method in ("fedavg", "boosting"))
    assert {path.suffix for path in (tmp_path / "model").glob("[!.]*")} <= {".json", ".safetensors"}
    if kind == "survival":
        average = pd.concat(benchmark.dataset.values())[FEATURES].mean().to_frame().T
        for site in (None, "site1"):
            assert predict(tmp_path / "model", average, site=site)["hazard_ratio"][0] == pytest.approx(1)


def test_the_default_fits_average_patient_has_a_hazard_ratio_of_1(tmp_path, predict):
    fedbench.train(benchmark := benchmark_of("survival"), out=tmp_path / "model", free_riders=0)
    average = pd.concat(benchmark.dataset.values())[FEATURES].mean().to_frame().T
    for site in (None, "site1"):
        assert predict(tmp_path / "model", average, site=site)["hazard_ratio"][0] == pytest.approx(1)


@pytest.mark.parametrize(
    ("method", "model", "kind"),
    [
        ("fedbn", NETWORK, "binary"),
        ("fenda", NETWORK, "survival"),
        ("lf2l", "mlp", "binary"),
        ("lf2l", "mlp", "number"),
        ("lf2l-literal", "mlp", "binary"),
        ("lf2l-distill", "mlp", "binary"),
    ],
)
def test_a_sites_own_network_is_saved_and_reads_each_row_alone(method, model, kind, tmp_path, monkeypatch, predict):
    own, personalized = {}, FinalSite.personalized

    def noted(site, *arguments):
        found = personalized(site, *arguments)
        own[site.name] = found(TableRows(site.rows.table, site.rows.index)).double().numpy()
        return found

    monkeypatch.setattr(FinalSite, "personalized", noted)
    benchmark, folder = benchmark_of(kind, (80, 60)), tmp_path / "model"
    fedbench.train(benchmark, method, model=model, settings={"rounds": 2, "trials": 1}, free_riders=0, out=folder)
    new = benchmark.dataset["site1"][FEATURES]
    assert_predicts(kind, at_site := predict(folder, new, site="site1"), own["site1"])
    shared = predict(folder, new)
    assert not np.allclose(shared["prediction"], at_site["prediction"])
    for site, among_all in ((None, shared), ("site1", at_site)):
        assert predict(folder, new[:1], site=site)["prediction"][0] == pytest.approx(among_all["prediction"][0])


def test_a_network_that_always_normalizes_by_its_batch_predicts_for_nobody(tmp_path, predict):
    (tmp_path / "net.py").write_text(NETWORK.read_text().replace("1d(32)", "1d(32, track_running_stats=False)"))
    benchmark, settings = benchmark_of("binary", (80, 60)), {"rounds": 1, "trials": 1}
    fedbench.train(benchmark, "fedavg", model=tmp_path / "net.py", settings=settings, free_riders=0, out=tmp_path / "m")
    with pytest.raises(FedbenchError, match="depends on the other rows"):
        predict(tmp_path / "m", benchmark.dataset["site0"])


def test_a_saved_model_does_not_hold_the_products_that_tell_of_a_lone_patient(tmp_path):
    benchmark = staged(0.2)
    frames = {site: frame.copy() for site, frame in benchmark.dataset.items()}
    frames["a"].loc[0, "stage"] = "IV"
    lone = benchmark.with_dataset(dataclasses.replace(benchmark.dataset, frames=frames))
    fedbench.train(lone, "fedgamm", out=tmp_path / "model", free_riders=0, settings={"rounds": 3})
    moments = load_file(tmp_path / "model" / "weights.safetensors")["survey"][-49:].reshape(7, 7)[1:, 1:]
    assert moments.diagonal().all()
    assert not (moments - np.diag(moments.diagonal())).any()
