"""Deployments that earlier releases wrote. They open, do not go on, and leave a site all that is its own."""

import re
import shlex
import shutil

import pandas as pd
import pytest

import fedbench
from fedbench.api.final import serve_in
from fedbench.deployment import serving
from fedbench.deployment.study import DeployedStudy
from fedbench.runtimes import wire
from fedbench.utils.errors import FedbenchError
from tests.runtimes.handover import Handover
from tests.stored.support import read_json

SAMPLES = [("v1", "gaps"), ("v1", "mixed"), ("v1", "nvflare"), ("v2", "finished"), ("v2", "begun"), ("v2", "private")]


def contents(folder):
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize(("release", "name"), SAMPLES)
def test_an_old_study_opens_and_says_what_to_do_instead_of_going_on(release, name, request, command, monkeypatch):
    deployed = request.getfixturevalue(release) / "deployments" / name
    monkeypatch.delenv("FEDBENCH_BENCHMARKS")
    before = contents(deployed)
    for path in deployed.rglob("study.json"):
        study, stored = DeployedStudy.read(path.parent), read_json(path)
        assert (study.benchmark.name, list(study.silos)) == (stored["benchmark"]["name"], stored["silos"])
        assert (study.schema, study.options.seed) == (stored["schema"], stored["options"]["seed"])
        assert stored["budget"].items() <= vars(study.benchmark.budget).items()
        done = command("site" if path.parents[1].name == "sites" else "serve", path.parent)
        assert done.returncode == 2
        assert f"Begin a new study, as with `fedbench deploy {study.benchmark.name} --" in done.stderr
    assert contents(deployed) == before

    site = next((deployed / "sites").iterdir())
    assert "facts" not in wire.decode(serving.answer(site, wire.encode({"kind": "greeting"})))
    server = next(path.parent for path in deployed.rglob("study.json") if path.parents[1].name != "sites")
    with pytest.raises(FedbenchError, match="It does not go on"):
        serve_in(server, deployed / "server" / "state", Handover(deployed / "sites"))


@pytest.mark.slow
@pytest.mark.parametrize(("name", "how"), [("finished", "unpacked"), ("private", "unpacked"), ("private", "replaced")])
def test_the_new_study_that_the_message_names_keeps_a_sites_table_log_and_ledger(name, how, v2, command):
    old = v2 / "deployments" / name
    sites = sorted((old / "sites").iterdir())
    own = {site: contents(site) for site in sites}
    again = shlex.split(re.search(r"`fedbench (deploy .*?)`", command("site", sites[0]).stderr)[1])
    if name == "private":
        pytest.importorskip("opacus")
        again += ["--set", "epsilon=3", "--set", "rounds=2"]
    new = old if how == "replaced" else v2 / "new"
    done = command(*again, "--runtime", "nvflare", "--out", new, "--overwrite")
    assert done.returncode == 0, done.stderr
    for site in sites:
        if how == "unpacked":
            shutil.copytree(new / "sites" / site.name, site, dirs_exist_ok=True)
        if name == "private":
            rows = fedbench.load("prostate-synthetic")[site.name]
        else:
            rows = (
                pd.read_csv(v2 / "own" / "synthetic-patients.csv")
                .query("hospital == @site.name")
                .drop(columns="patient")
            )
        rows.to_csv(v2 / "ours.csv", index=False)
        joined = command("site", site, "--data", v2 / "ours.csv", "--synthetic")
        assert joined.returncode == 0, joined.stderr
        assert ("adds to that of the earlier studies in ledger.safetensors" in joined.stderr) == (name == "private")
    serve_in(new / "job/app/config/study", v2 / "state", Handover(old / "sites"))

    for site, files in own.items():
        now = contents(site)
        assert len(now["sent.log"]) > len(files["sent.log"]) and now["sent.log"].startswith(files["sent.log"])
        assert now["earlier-1-table.parquet"] == files["table.parquet"]
        assert now.get("ledger.safetensors") == files.get("ledger.safetensors")
        if name == "finished":
            assert now["earlier-1-model/model.json"] == files["model/model.json"] != now["model/model.json"]
    if name == "finished":
        assert read_json(old / "sites/north/disclosure.json")["min_count"] == 4


def test_a_finished_studys_models_still_predict(v2):
    deployed, patients = v2 / "deployments" / "finished", v2 / "own" / "synthetic-new.csv"
    risks = []
    for number, model in enumerate((deployed / "server/state/results/glore", deployed / "sites/north/model")):
        fedbench.predict(model, patients, v2 / f"{number}.csv")
        risks.append(pd.read_csv(v2 / f"{number}.csv")["prediction"].dropna())
    assert len(risks[0]) and risks[0].between(0, 1).all()
    pd.testing.assert_series_equal(*risks)
