"""Work that was kept for a method is not reused once a module that it imports has been edited."""

import importlib
import logging
import os
import sys
import time
from pathlib import Path

import pytest

from fedbench.benchmarks.picai import PICAI_PHANTOM as PHANTOM
from fedbench.engine.evaluation import Evaluator
from fedbench.engine.methods import resolve
from fedbench.engine.options import Options
from fedbench.imaging.folders import key_parts, training_key
from fedbench.runtimes.store import Store
from fedbench.user_code import helpers
from tests.synthetic import small_benchmark

METHOD = """
from fedbench.strategies import FedAvg
{top}

class Scaled(FedAvg):
    def personalize(self, silo, weights):
        {inside}
        return weights * FACTOR
"""
# What the method has at its top and inside a function, and its other files. FACTOR is defined in the last one.
LAYOUTS = {
    "direct": ("from aid import FACTOR", "", {"aid.py": ""}),
    "transitive": ("from aid import FACTOR", "", {"aid.py": "from aid_below import *", "aid_below.py": ""}),
    "in a function": ("", "from aid import FACTOR", {"aid.py": ""}),
    "by name": ("import importlib; FACTOR = importlib.import_module('aid').FACTOR", "", {"aid.py": ""}),
    "package": ("", "from aid import FACTOR", {"aid/__init__.py": "from .deep.a import FACTOR", "aid/deep/a.py": ""}),
    "no __init__": ("from aid.a import FACTOR", "", {"aid/a.py": "from . import b; FACTOR = b.FACTOR", "aid/b.py": ""}),
    "own path": ("import sys; sys.path.append('lib'); from aid import FACTOR; sys.path.pop()", "", {"lib/aid.py": ""}),
}


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("FEDBENCH_DATA", str(tmp_path / "cache"))
    monkeypatch.setattr(helpers, "_seen", {})
    yield
    for name in [name for name in sys.modules if name.startswith("aid")]:
        del sys.modules[name]


def write(files):
    for name, text in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)
    importlib.invalidate_caches()


def lay_out(layout):
    """Returns the file that defines FACTOR."""
    top, inside, files = LAYOUTS[layout]
    *_, last = files
    write({"method.py": METHOD.format(top=top, inside=inside), **files, last: "FACTOR = 1"})
    return last


def scores(method="method.py", **options):
    benchmark = small_benchmark(rounds=1, trials=1)
    found = resolve(method, {}, benchmark.budget)[0]
    (values, *_) = (
        Evaluator(benchmark).run_method(found, Options(range(2), 0, chunk=1, **options)).scores.values.values()
    )
    return values[..., benchmark.metrics.index("brier")]


def interrupt(monkeypatch):
    save = Store.put

    def save_and_stop(*arguments):
        save(*arguments)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Store, "put", save_and_stop)
        scores()


def key_of(method):
    return training_key(
        key_parts(resolve(method, {}, PHANTOM.budget)[0], None, "data", PHANTOM.data.grid, PHANTOM.budget, 0)
    )


def with_factor(factor):
    write({"whole.py": METHOD.format(top=f"FACTOR = {factor}", inside="")})
    return scores("whole.py")


@pytest.mark.slow
@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_run_resumes_only_while_its_helpers_are_unchanged(layout, monkeypatch, caplog):
    caplog.set_level(logging.INFO)
    helper = lay_out(layout)
    interrupt(monkeypatch)
    before, key = scores(), key_of("method.py")
    assert caplog.text.count("Resuming") == 1
    interrupt(monkeypatch)
    write({helper: "FACTOR = 3"})
    assert scores() == pytest.approx(with_factor(3))
    assert before == pytest.approx(with_factor(1))
    assert before != pytest.approx(with_factor(3))
    assert caplog.text.count("Resuming") == 1
    assert key_of("method.py") != key


def test_a_helper_that_was_imported_and_edited_before_the_first_run_is_reloaded():
    helper = lay_out("transitive")
    importlib.import_module("aid")
    write({helper: "FACTOR = 3"})
    os.utime(helper, (time.time() + 1,) * 2)
    assert scores() == pytest.approx(with_factor(3))


@pytest.mark.slow
def test_workers_do_not_keep_an_old_helper():
    helper = lay_out("in a function")
    scores(jobs=2)
    write({helper: "FACTOR = 3"})
    assert scores(jobs=2) == pytest.approx(with_factor(3))


def test_a_method_passed_as_a_class_keeps_no_work():
    write({"aid.py": METHOD.format(top="FACTOR = 1", inside="")})
    assert resolve(importlib.import_module("aid").Scaled, {}, PHANTOM.budget)[0].code_key is None


@pytest.mark.slow
@pytest.mark.parametrize("edited", ["aid/method.py", "aid/values.py", "aid_beside.py"])
def test_an_edited_plugin_trains_anew(edited, monkeypatch):
    record = "aid-1.0.dist-info"
    files = {
        "aid/__init__.py": "",
        "aid/method.py": METHOD.format(top="from .values import FACTOR", inside=""),
        "aid/values.py": "from aid_beside import FACTOR",
        "aid_beside.py": "FACTOR = 1",
        f"{record}/METADATA": "Metadata-Version: 2.1\nName: aid\nVersion: 1.0\n",
        f"{record}/entry_points.txt": "[fedbench.strategies]\nscaled = aid.method:Scaled\n",
    }
    files[f"{record}/RECORD"] = "".join(f"{name},,\n" for name in files)
    write({f"site-packages/{name}": text for name, text in files.items()})
    monkeypatch.syspath_prepend(Path("site-packages").resolve())
    key = key_of("scaled")
    assert key_of("scaled") == key
    write({f"site-packages/{edited}": files[edited] + "\nFACTOR = 3"})
    assert key_of("scaled") != key
    assert scores("scaled") == pytest.approx(with_factor(3))
