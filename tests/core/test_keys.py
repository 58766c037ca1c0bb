"""The literals are what version 0.1.0 computes. A change orphans users' work, so it needs a migration instead."""

import dataclasses
import inspect
import shutil
from dataclasses import dataclass, field
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from fedbench import Budget, FedbenchError, benchmarks, strategies
from fedbench.benchmarks.picai import DESIGN, PICAI, PICAI_PHANTOM
from fedbench.engine import arms as memberships
from fedbench.engine import executor as chunks
from fedbench.engine.methods import resolve
from fedbench.engine.options import Options
from fedbench.engine.tasks import Task
from fedbench.imaging.benchmark import with_learner
from fedbench.imaging.protocol import ScanEvaluator
from fedbench.learners.imaging import MonaiUNet, NnUNet, TrainerSettings
from fedbench.migrations import checkpoints
from fedbench.running.manifest import Manifest, budget_differences
from fedbench.runtimes.store import Store
from fedbench.runtimes.wire import digest_of_facts
from fedbench.utils import keys

ENTRIES = sorted((Path(__file__).parents[2] / "leaderboards").glob("**/manifest.json"))
# The first release's key of its training on picai-phantom.
METHODS = {
    "one-shot": "9d64a9237bfe5eaf",
    "fedavg": "26e79b161f7f9deb",
    "fedprox": "6903317a35eae0cb",
    "scaffold": "95de542117f5bbcf",
    "fedadam": "31f3b22de7976c28",
    "fedyogi": "92e58198ecafd70d",
    "fedadagrad": "63e8d40ef4b78c81",
    "cyclic": "645693913948eca0",
    "fedavg-finetune": "66574f6dd03fd284",
    "fednova": "d7e7d1b8d6ddee4a",
    "ditto": "fd7baef47e32d978",
    "fedper": "b5de4cd5089d3c9a",
    "ensemble": "715a42b66a5bcbfb",
    "median": "0e56d648a3cd6d6c",
    "glore": "f36215bf70e48c0b",
    "shrinkage": "93f15fa37311b1af",
    "lf2l": "46d53e4ad759d68b",
    "lf2l-literal": "bea3116e823c7361",
    "lf2l-distill": "e669ae26acab2977",
}
OWN = b"""import dataclasses
import numpy, torch
from fedbench.strategies import FedProx

@dataclasses.dataclass(frozen=True)
class Mine(FedProx):
    pull: float = 1
    layers: tuple = (3,)
    note: str = dataclasses.field(default="", repr=False)
"""


def set_up(method="fedavg", settings=None, on=PICAI_PHANTOM, arm=DESIGN.federated, root=Path("absent"), **parts):
    method, budget = resolve(method, settings or {}, on.budget)
    studies = SimpleNamespace(digest=lambda: "data")
    data = dataclasses.replace(on.data, load=lambda: studies, grid=parts.pop("grid", on.data.grid))
    benchmark = with_learner(on, parts.pop("learner", on.learner_for()))
    benchmark = dataclasses.replace(benchmark, data=data, chosen_budget=parts.pop("budget", budget), **parts)
    return ScanEvaluator(benchmark)._set_up(arm, method, 1234, root)


def training_key(*arguments, **options):
    return set_up(*arguments, **options)[2].name.rpartition("-")[2]


@pytest.fixture
def adopts(tmp_path):
    """Whether training that an earlier release kept under this key is moved to today's folder."""

    def adopted(key, *arguments, arm=DESIGN.federated, **options):
        (old := tmp_path / checkpoints.OLD_ROOT / f"{arm.name}-{key}").mkdir(parents=True)
        (old / "work").touch()
        folder = set_up(*arguments, arm=arm, root=tmp_path / "today", **options)[2]
        found = (folder / "work").exists() and not old.parent.exists()
        shutil.rmtree(folder if found else old.parent)
        return found

    return adopted


def term(method, settings=None):
    return digest_of_facts({"methods": [resolve(method, settings or {}, PICAI.budget)[0].terms]})


def later(kind, monkeypatch):
    """`kind` as a later version might have it: renamed, moved, and with one more field."""
    successor = dataclasses.make_dataclass("Renamed", [("extra", int, 0)], bases=(kind,), frozen=True)
    successor.__module__ = "fedbench.elsewhere"
    if kind in keys._FORMS:
        monkeypatch.setitem(keys._FORMS, successor, keys._FORMS[kind])
    else:
        successor.name = kind.name
        monkeypatch.setattr(inspect.getmodule(kind), kind.__name__, successor)
        monkeypatch.setattr(inspect, "getfile", lambda _: __file__)
    return successor


@pytest.mark.parametrize("name", METHODS)
def test_built_in_methods_keep_their_keys_when_their_files_are_edited(name, monkeypatch, adopts):
    known, before = (training_key(name), term(name)), resolve(name, {}, PICAI.budget)[0].sha256
    monkeypatch.setattr(inspect, "getfile", lambda _: __file__)
    assert resolve(name, {}, PICAI.budget)[0].sha256 != before
    assert (training_key(name), term(name)) == known
    assert adopts(METHODS[name], name)


def test_todays_keys_stay_and_hold_no_version():
    assert training_key() == training_key(version=9) == "dfecbfac53a2ca53"


def test_old_training_of_other_networks_budgets_and_arms_is_adopted(adopts):
    assert adopts("95f0e204ae51d225", on=PICAI)
    assert adopts("514e7bb8dfb0ae0d", on=PICAI, arm=DESIGN.locals[0])
    assert adopts("e180629b44ee3af3", learner=MonaiUNet())
    assert adopts("07c1ff11c766a99d", learner=NnUNet(recipe=TrainerSettings(workers=3)))
    assert adopts("bd19a0b156279b24", "fedprox", {"mu": "1", "rounds": "2", "epochs": "1"})
    assert not adopts("07c1ff11c766a99d", learner=NnUNet(flips=False))


def test_old_training_is_moved_once_with_its_other_arithmetics_and_its_loss(tmp_path, monkeypatch):
    old, planned = tmp_path / checkpoints.OLD_ROOT, {"learner": NnUNet(batch_dice=None), "root": tmp_path / "today"}
    for name in ("federated-07c1ff11c766a99d", "federated-07c1ff11c766a99d-0123abcd"):
        (old / name).mkdir(parents=True)
    folder = set_up(**planned)[2]
    assert sorted(path.name for path in folder.parent.glob("fed*")) == [folder.name, f"{folder.name}-0123abcd"]
    monkeypatch.delattr(checkpoints, "_old_keys")
    assert set_up(**planned)[1:] == (NnUNet(batch_dice=True), folder)


def test_a_file_with_no_helper_keeps_its_training_and_a_hidden_setting_does_not(tmp_path, adopts):
    (path := tmp_path / "mine.py").write_bytes(OWN)
    assert adopts("8a3c2336d1369f93", path)
    assert training_key(path, {"note": "other"}) != training_key(path)


@pytest.mark.parametrize(
    ("settings", "older"),
    [({"mu": 1}, "b42389655c94712d"), ({"mu": np.float64(0.1), "rate": np.float64(0.2)}, "8d49d22420385c27")],
)
def test_equal_numbers_share_a_key_and_training_under_another_spelling_is_adopted(settings, older, adopts):
    assert training_key("fedprox", settings) == training_key(
        "fedprox", {key: str(one) for key, one in settings.items()}
    )
    assert adopts(older, "fedprox", settings)


def test_table_chunks_of_other_metrics_never_meet(monkeypatch):
    folders = []
    monkeypatch.setattr(Store, "put", lambda store, name, record: folders.append(store.folder.name))
    experiment = benchmarks.get("prostate-synthetic").experiment(7)
    task = Task((strategies.OneShot(),), (memberships.joining("nl", ["nl", "gb"], 50),))
    for metrics in (["auc"], ["auc"], ["auc", "log_loss"]):
        chunks.run_tasks(experiment, [task], metrics, Options(range(2), 7), 2, ("toy", 1, "data", None))
    assert folders[0] == folders[1] != folders[2]


@pytest.mark.parametrize("part", ["budget", "learner", "grid"])
def test_a_renamed_class_with_a_new_field_keeps_the_key_until_the_field_is_set(part, monkeypatch):
    value = {"budget": PICAI_PHANTOM.budget, "learner": PICAI_PHANTOM.learner_for(), "grid": PICAI_PHANTOM.data.grid}[
        part
    ]
    successor = later(type(value), monkeypatch)
    assert training_key(**{part: successor(**vars(value))}) == training_key()
    assert training_key(**{part: successor(**vars(value), extra=1)}) != training_key()


def test_so_does_a_built_in_method(monkeypatch):
    before = training_key("fedprox")
    later(strategies.FedProx, monkeypatch)
    assert training_key("fedprox") == training_key("fedprox", {"extra": 0}) == before
    assert training_key("fedprox", {"extra": 1}) != before


def test_a_users_classes_are_spelled_as_python_prints_them():
    @dataclass(frozen=True)
    class Other(strategies.FedProx):
        depth: int = 2
        sizes: list = field(default_factory=lambda: [(1,), ()])

    @dataclass(frozen=True)
    class Terse(strategies.FedProx):
        def __repr__(self):
            return "terse"

    assert keys.spell(Other()) == repr(Other())
    assert keys.spell(Terse()) == "terse" != keys.spell(Terse(mu=2.0))


def test_new_fields_reject_no_entry(monkeypatch, tmp_path):
    @dataclass(frozen=True, kw_only=True)
    class LaterManifest(Manifest):
        channel: str = "plain"
        notes: dict = field(default_factory=dict)

    later_budget = later(Budget, monkeypatch)
    assert ENTRIES
    for path in ENTRIES:
        manifest = LaterManifest.read(path)
        assert (manifest.channel, manifest.notes) == ("plain", {})
        assert budget_differences(manifest.budget, later_budget(**manifest.budget)) == {}
        assert budget_differences(manifest.budget, later_budget(**manifest.budget, extra=1)) == {"extra": (0, 1)}
    assert budget_differences({"steps": 2, "rate": 1}, Budget(3, 1, 1.0)) == {"rounds": (None, 3), "steps": (2, 1)}

    damaged = Path(shutil.copy(ENTRIES[0], tmp_path))
    damaged.write_text(damaged.read_text().replace('"seed"', '"sown"'))
    with pytest.raises(FedbenchError, match="seed"):
        LaterManifest.read(damaged)
