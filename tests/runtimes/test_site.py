"""A hospital is in charge of its machine: its code, its data, its consent and its errors. No framework is started."""

import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import fedbench
from fedbench.api.final import write_final
from fedbench.api.serve import result_of
from fedbench.deployment import serving
from fedbench.deployment.study import DeployedStudy
from fedbench.runtimes import wire
from fedbench.runtimes.refusal import ERRORS, FAILED
from fedbench.utils.errors import FedbenchError
from tests.runtimes.handover import Handover, Killed

pytestmark = pytest.mark.usefixtures("ticking_clock")
SILOS = ("north", "south")
METHOD = """
from fedbench.strategies.fedavg import FedAvg

class Ours(FedAvg):
    def local(self, silo, weights):
        return silo.train(weights)
"""
TRACE = "\nopen('it-ran', 'w').close()\n"


@pytest.fixture(autouse=True)
def ours(tmp_path, monkeypatch):
    """A benchmark that is defined on made-up tables, and a method's file."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("FEDBENCH_BENCHMARKS", str(tmp_path / "benchmarks"))
    random = np.random.default_rng(0)
    Path("tables").mkdir()
    for silo in SILOS:
        age, crp = random.normal(60, 10, 150).round(1), random.normal(20, 4, 150).round(1)
        died = (random.logistic(size=150) < (age - 60) / 10).astype(int)
        pd.DataFrame({"age": age, "crp": crp, "died": died}).to_csv(f"tables/{silo}.csv", index=False)
    fedbench.new_benchmark("ours", "tables", label="died", synthetic=True)
    Path("mine.py").write_text(METHOD)


def deploy(out="study", method="mine.py", **options):
    """The NVFlare export needs no framework, and its sites are those of any deployment."""
    plan = {"runtime": "nvflare", "repeats": 1, "settings": {"rounds": 2, "trials": 1}} | options
    return fedbench.deploy("ours", method, out, **plan)


def join(folders, made_up=(), **options):
    for silo in SILOS:
        fedbench.site(folders[silo], data=f"tables/{silo}.csv", synthetic=silo in made_up, **options)


def carry_out(folders, transport=None):
    study, state = folders["server"] / "app/config/study", Path("state")
    serving.serve_in(study, state, transport or Handover(folders["north"].parent), write_final)
    found = DeployedStudy.read(study)
    return state / "results" / found.methods[0].name if found.final else result_of(found, found.methods[0], state)


def report_in(folder):
    return (folder / "report.html").read_text("utf-8").partition("</style>")[2].lower()


def greet(site):
    """As NVFlare's executor would."""
    return wire.decode(serving.answer(site.resolve(), wire.encode({"kind": "greeting"})))


def test_no_rows_are_shipped_unless_asked(command):
    done = command("deploy", "ours", "--method", "fedavg", "--runtime", "nvflare", "--out", "study")
    assert done.stdout.splitlines()[-1].endswith("study/sites/south --data FILE")
    assert not list(Path("study").rglob("*.parquet"))
    refused = command("site", "study/sites/north")
    assert (refused.returncode, "--data FILE" in refused.stderr) == (2, True)
    assert len(pd.read_parquet(deploy("asked", with_rows=True)["north"] / "table.parquet")) == 150


@pytest.mark.parametrize(("made_up", "word"), [((), "real"), (SILOS, "synthetic")])
def test_a_run_is_marked_as_the_sites_say(made_up, word):
    join(folders := deploy(), made_up)
    carry_out(folders).save("run")
    assert json.loads(Path("run/manifest.json").read_text())["synthetic"] == (word == "synthetic")
    assert ("synthetic" in report_in(Path("run"))) == (word == "synthetic")


@pytest.mark.slow
def test_a_model_of_real_tables_is_marked_real(command):
    join(folders := deploy(method=None, train=True, settings={}))
    transport = Handover(folders["north"].parent, lambda silo, number: "node restarted")
    for model in (shared := carry_out(folders, transport), folders["north"] / "model"):
        done = command("predict", model, "tables/north.csv", "--out", "risks.csv", "--overwrite")
        assert done.returncode == 0, done.stderr
        assert "synthetic" not in done.stderr + Path("risks.csv").read_text()
    assert "synthetic" not in report_in(shared)


@pytest.mark.parametrize("shipped", [False, True])
def test_a_mixture_of_real_and_synthetic_data_is_refused_until_it_is_mended(shipped):
    folders = deploy(with_rows=shipped)
    fedbench.site(folders["north"], data="tables/north.csv")
    fedbench.site(folders["south"], **({} if shipped else {"data": "tables/south.csv", "synthetic": True}))
    with pytest.raises(FedbenchError, match="synthetic at south, and real at north"):
        carry_out(folders, transport := Handover(folders["north"].parent))
    assert len(transport.replies) == 2
    fedbench.site(folders["south"], data="tables/south.csv")
    assert not carry_out(folders).manifest["synthetic"]


def test_masks_are_on_by_default_and_going_without_takes_each_sites_word():
    assert DeployedStudy.read(deploy("masked")["north"]).masked
    for channel in ("plain", "int8"):
        site = deploy(channel, channel=channel, with_rows=True)["north"]
        with pytest.raises(FedbenchError, match="--unmasked"):
            fedbench.site(site)
        assert "has not joined" in greet(site)["error"]
        fedbench.site(site, unmasked=True)
        fedbench.site(site)
        assert greet(site)["facts"]["silo"] == "north"


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"method": "median"}, "median reads each site's own reply"),
        ({"silos": ["north"]}, "two sites"),
        ({"quorum": 1}, "--quorum"),
        ({"participation": 0.5}, "--participation"),
        ({"free_riders": 1}, "--free-riders"),
    ],
)
def test_what_masks_cannot_do_is_refused_with_a_remedy_that_works(options, cause):
    with pytest.raises(FedbenchError, match=f"{cause}.*--channel plain"):
        deploy(**options)
    assert not DeployedStudy.read(deploy(**options, channel="plain")["north"]).masked


@pytest.mark.parametrize("change", ["before joining", "after joining", "with its study", "the study alone"])
def test_a_site_given_a_changed_method_runs_none_of_it(change, command):
    site = deploy(with_rows=True)["north"]
    if change != "before joining":
        fedbench.site(site)
    Path("mine.py").write_text(METHOD + TRACE)
    if change == "with its study":
        shutil.copytree(deploy("other")["north"], site, dirs_exist_ok=True)
        Path("it-ran").unlink()
    elif change == "the study alone":
        (site / "study.json").write_text((site / "study.json").read_text().replace('"masked"', '"plain"'))
    else:
        shutil.copy("mine.py", site / "ours.py")
    done = command("site", site)
    assert (done.returncode, "none of it" in done.stderr) == (2, True), done.stderr
    assert "facts" not in greet(site)
    assert not Path("it-ran").exists()


def test_a_site_given_a_changed_network_runs_none_of_it():
    Path("net.py").write_text(
        "import torch\n\ndef network(inputs, outputs):\n    return torch.nn.Linear(inputs, outputs)\n"
    )
    site = deploy(model="net.py")["north"]
    (site / "study_model.py").write_text(Path("net.py").read_text() + TRACE)
    with pytest.raises(FedbenchError, match=r"study_model\.py is not the file"):
        fedbench.site(site)
    assert not Path("it-ran").exists()


@pytest.mark.parametrize("term", ["the method", "the deployment"])
def test_a_site_tells_a_server_with_another_study_nothing(term):
    join(folders := deploy())
    Path("mine.py").write_text(METHOD + "# edited\n" * (term == "the method"))
    transport = Handover(folders["north"].parent)
    with pytest.raises(FedbenchError, match=f"different versions of {term}, so the site has run nothing"):
        carry_out(deploy("other"), transport)
    assert not any("facts" in wire.decode(reply) for reply in transport.replies)
    assert term in str(transport.nodes["north"].objection)
    assert term in (folders["north"] / ERRORS).read_text()


@pytest.mark.parametrize("step", ["personalize", "__repr__"])
def test_a_server_can_call_only_the_methods_steps(step):
    node = serving.open_node(deploy(with_rows=True, channel="plain")["north"])
    facts = wire.decode(node.handle(wire.encode({"kind": "greeting"})))["facts"]
    heading = {"kind": "calls", "number": 1, "facts": wire.digest_of_facts(facts), "after": None}
    assert "no step" in wire.decode(node.handle(wire.encode(heading | {"calls": [{"step": step}]})))["error"]


@pytest.mark.parametrize(
    "fault", ["open('scans/Ada_Lovelace.nii')", "int('Ada_Lovelace')", "__import__('sys').exit('Ada_Lovelace')"]
)
def test_an_error_reaches_the_server_as_a_fixed_sentence(fault):
    Path("mine.py").write_text(METHOD.replace("silo.train(weights)", fault))
    join(folders := deploy())
    with pytest.raises(FedbenchError) as raised:
        carry_out(folders, transport := Handover(folders["north"].parent))
    assert str(raised.value) == f"Silo 'north': {FAILED}"
    assert b"Ada" not in b"".join(transport.replies) + (folders["north"] / "sent.log").read_bytes()
    assert "Ada_Lovelace" in (folders["north"] / ERRORS).read_text()


def test_the_reason_that_a_folder_cannot_be_opened_stays_at_the_site():
    join(folders := deploy())
    (folders["north"] / "table.parquet").write_text("Ada")
    assert greet(folders["north"])["error"] == FAILED
    assert "table.parquet is damaged" in (folders["north"] / ERRORS).read_text()


def test_the_version_is_checked_with_each_answer_and_is_not_stored(monkeypatch):
    join(folders := deploy())
    sites = folders["north"].parent
    with pytest.raises(Killed):
        carry_out(folders, Handover(sites, lambda silo, number: "server killed" if number == 5 else None))
    stored = [path for folder in ("state/journal", "study") for path in Path(folder).rglob("*.*") if path.is_file()]
    assert not [path for path in stored if f'"{fedbench.__version__}"'.encode() in path.read_bytes()]

    with monkeypatch.context() as patch:
        patch.setattr(wire, "answer_to", lambda to, answer: wire.encode({"to": to, "fedbench": "9.0", **answer}))
        with pytest.raises(FedbenchError, match=r"It has fedbench '9\.0', and the server has"):
            carry_out(folders)
    monkeypatch.setattr(wire, "__version__", "9.0")
    assert carry_out(folders).manifest["trainings"] == 2


@pytest.mark.parametrize("shipped", [False, True])
def test_a_new_study_in_the_same_place_keeps_each_sites_table_and_log(shipped):
    join(folders := deploy(with_rows=shipped))
    carry_out(folders)
    kept = {name: (folders["north"] / name).read_bytes() for name in ("table.parquet", "sent.log", "disclosure.json")}
    deploy(overwrite=True)
    assert {name: (folders["north"] / name).read_bytes() for name in kept} == kept
    assert "has not joined" in greet(folders["north"])["error"]
    # The new study may have another outcome, under the same column's name.
    with pytest.raises(FedbenchError, match="--data FILE"):
        fedbench.site(folders["north"])
    join(folders)
    assert (folders["north"] / "earlier-1-table.parquet").read_bytes() == kept["table.parquet"]
    assert not carry_out(folders).manifest["synthetic"]
