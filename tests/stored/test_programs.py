"""A script and a method that were written against the first release give what they gave there."""

import json
import runpy

import pytest

from tests.stored import internals
from tests.stored.support import read_json


def leaves(value, path=""):
    """A dictionary may gain keys, so it is compared key by key. A list may not grow."""
    if isinstance(value, dict):
        return {key: leaf for name, part in value.items() for key, leaf in leaves(part, f"{path}/{name}").items()}
    if isinstance(value, list):
        return leaves({"length": len(value), **dict(enumerate(value))}, path)
    return {path: value}


def test_a_script_prints_what_it_printed(v1, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    internals.share_the_orders_of_silos(monkeypatch)
    runpy.run_path(str(v1 / "programs" / "script.py"))
    found, expected = leaves(json.loads(capsys.readouterr().out)), leaves(read_json(v1 / "printed" / "script.json"))
    assert {key: found.get(key, "missing") for key in expected} == pytest.approx(expected, abs=1e-6)
