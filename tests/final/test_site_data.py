"""A hospital's own data, brought into a study that was defined on made-up tables."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import fedbench
from fedbench import FedbenchError
from fedbench.deployment import coordinator, images, serving, table_files
from fedbench.deployment.study import DeployedStudy
from tests.final.deployed import conducted, deployed
from tests.final.reports import without_plots
from tests.imaging.raw_datasets import write_balls
from tests.runtimes.conftest import ticking_clock  # noqa: F401


def visits(seed, patients=40):
    """Three rows for each patient."""
    random, rows = np.random.default_rng(seed), 3 * patients
    table = {
        "pid": np.repeat([f"P{seed}-{number}" for number in range(patients)], 3),
        "age": random.normal(60, 9, patients).round(1).repeat(3),
        "crp": random.lognormal(2, 0.5, rows).round(2),
        "smoker": random.choice(["never", "former"], patients).repeat(3),
        "readmitted": random.choice(["yes", "no"], rows),
    }
    return pd.DataFrame(table)


@pytest.fixture
def sites(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("made-up").mkdir()
    for seed, site in enumerate(("north", "south")):
        visits(seed).to_csv(f"made-up/{site}.csv", index=False)
    fedbench.new_benchmark("visits", "made-up", label="readmitted", patient="pid", synthetic=True)
    return deployed("visits", tmp_path, with_rows=False, repeats=2, settings={"rounds": 3})


@pytest.mark.usefixtures("ticking_clock")
def test_patients_and_rows_with_gaps_are_kept(sites, tmp_path):
    for seed, site in enumerate(("north", "south"), 5):
        ours = visits(seed).sample(frac=1, random_state=0, ignore_index=True)
        ours.loc[:29, "crp"] = ours.loc[40, "smoker"] = None
        ours.to_csv("ours.csv", index=False)
        fedbench.site(sites[site], data="ours.csv")
    study = DeployedStudy.read(sites["south"])
    kept = table_files.read_table(sites["south"], study, "south")
    assert (len(kept), kept["crp"].isna().sum(), table_files.holds_synthetic(sites["south"])) == (120, 30, False)
    assert kept["label"].tolist() == (ours["readmitted"] == "yes").tolist()
    assert kept[table_files.PATIENT].tolist() == pd.factorize(ours["pid"])[0].tolist()

    received = [one.call["federation"] for one in conducted(tmp_path).received() if one.call["step"] == "local"]
    rows = serving.open_hospital(study, "south", sites["south"]).site(received[0]).rows
    trained = ours.index.isin(rows.index.tolist())
    assert not set(ours["pid"][trained]) & set(ours["pid"][~trained])
    # The made-up table gave the model no term for gaps, and without one a gap would count as 0.
    assert rows.table[:30, 1].numpy() == pytest.approx(ours["crp"].mean(), rel=0.15)
    changes = coordinator.read_scored(tmp_path / "state", "glore")[0].details["disclosure_changes"]
    assert any(note.startswith("Gaps in crp were filled with its mean") for note in changes)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda rows: rows.assign(age=rows["age"].mask(rows.index < 9, 999)), "999"),
        (lambda rows: rows.drop(columns="pid"), "no column for pid"),
        (lambda rows: rows.assign(readmitted=rows["readmitted"].mask(rows.index < 4, "lost")), "lost"),
    ],
)
def test_a_table_that_new_benchmark_would_refuse_is_refused(sites, spoil, message):
    spoil(visits(5)).to_csv("ours.csv", index=False)
    with pytest.raises(FedbenchError, match=message):
        fedbench.site(sites["north"], data="ours.csv")
    assert not (sites["north"] / table_files.TABLE).exists()


def test_the_cases_of_a_patient_stay_together_and_no_cases_own_size_is_sent(tmp_path, monkeypatch):
    pytest.importorskip("nnunetv2")
    monkeypatch.chdir(tmp_path)
    write_balls(Path("raw"), 24)
    cases = [f"case_{number:03}" for number in range(24)]
    listing = pd.DataFrame({"case": cases, "site": "north", "patient": [f"p{number // 2}" for number in range(24)]})
    listing.to_csv("cases.csv", index=False)
    fedbench.new_benchmark("balls", "raw", sites="cases.csv", synthetic=True)
    site = deployed("balls", tmp_path, "fedavg", with_rows=False, channel="plain")["north"]
    with pytest.raises(FedbenchError, match="columns case and patient"):
        fedbench.site(site, data="raw", unmasked=True)
    listing[1:].to_csv("some.csv", index=False)
    with pytest.raises(FedbenchError, match="no patient, or more than one, for case_000"):
        fedbench.site(site, data="raw", mapping="some.csv", unmasked=True)
    fedbench.site(site, data="raw", mapping="cases.csv", unmasked=True)
    found = pd.DataFrame(pd.read_json(site / images.CASES)["cases"].tolist())
    assert found.groupby("patient")["fold"].agg(["size", "nunique"]).to_numpy().tolist() == [[2, 1]] * 12

    sizes = images.open_hospital(DeployedStudy.read(site), "north", site).facts["fingerprint"]["sizes"]
    assert (len(sizes), pd.Series(map(str, sizes)).value_counts().min() >= 5) == ((found["fold"] >= 0).sum(), True)


@pytest.mark.usefixtures("ticking_clock")
def test_a_site_in_other_units_is_refused_unless_the_study_keeps_the_column(sites, tmp_path, monkeypatch):
    def fitted(name):
        folders = deployed(name, tmp_path / name, None, with_rows=False, train=True)
        for seed, site in enumerate(("north", "south"), 5):
            ours = visits(seed)
            ours.assign(crp=ours["crp"] / 10 ** (seed - 5)).to_csv("ours.csv", index=False)
            fedbench.site(folders[site], data="ours.csv")
        conducted(tmp_path / name)

    with pytest.raises(FedbenchError, match=r"'crp' may be in different units: its mean is [6-9].* at 'north'"):
        fitted("visits")
    assert not list(tmp_path.rglob("model.json"))
    without_plots(monkeypatch)
    fedbench.new_benchmark("kept", "made-up", label="readmitted", patient="pid", synthetic=True, keep=["crp"])
    fitted("kept")
    assert len(list(tmp_path.rglob("model.json"))) == 3
