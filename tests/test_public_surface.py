"""A program written against a release keeps working. `public_surface.json` lists what such a program may use.

`surface.py` made it by running the release. Today's code may offer more, and nothing less.
"""

import argparse
import json
from pathlib import Path

import pytest

from tests.surface import command_surface, python_surface, surface

RECORD = json.loads(Path(__file__).with_name("public_surface.json").read_text())
POSITIONAL = ("positional_only", "positional_or_keyword")
WIDER_ARITY = {0: ["?", "*"], 1: ["?", "+", "*"], "?": ["*"], "+": ["*"]}
WIDER_TYPE = {"int": ["float", "text"], "float": ["text"]}


def breaks(then, now):
    """Each way in which a program that is written against `then` could fail on `now`."""
    found = [f"{name}: is gone" for name in then if name not in now]
    for name, facts in now.items():
        command = name.rpartition(" ")[0]
        if name not in then:
            faults = ["is new, and required"] if facts.get("required") and command in then else []
        elif "arity" in facts:
            faults = argument_breaks(
                then[name], facts, [flag for flag in facts["excludes"] if f"{command} {flag}" in then]
            )
        else:
            faults = value_breaks(then[name], facts)
        found += [f"{name}: {fault}" for fault in faults]
    return found


def value_breaks(then, now):
    for key in then.keys() & {"value", "dataclass", "unpacks"}:
        if now.get(key) != then[key]:
            yield f"{key} was {then[key]}, and is {now.get(key)}"
    for base in set(then.get("bases", ())) - set(now.get("bases", ())):
        yield f"does not extend {base}"
    if "parameters" in then and "parameters" in now:
        yield from parameter_breaks(then["parameters"], now["parameters"])
    elif "parameters" in then or "parameters" in now:
        yield "is called, where it was read, or the other way round"


def parameter_breaks(then, now):
    def by_name(parameters):
        return {one["kind"] if one["kind"].startswith("var") else one["name"]: one for one in parameters}

    old, new = by_name(then), by_name(now)
    old_order, new_order = ([one["name"] for one in each if one["kind"] in POSITIONAL] for each in (then, now))
    if new_order[: None if "var_positional" in old else len(old_order)] != old_order:
        yield f"took {old_order} by position, and takes {new_order}"
    for name, one in old.items():
        if name not in new:
            yield f"lost {name}"
        elif new[name]["kind"] not in (one["kind"], "positional_or_keyword"):
            yield f"{name} has become {new[name]['kind']}"
        elif "default" in one and new[name].get("default", ...) != one["default"]:
            yield f"the default of {name} is not {one['default']}"
    for name in new.keys() - old.keys() - {"var_positional", "var_keyword"}:
        if "default" not in new[name]:
            yield f"{name} is new, and required"


def argument_breaks(then, now, old_flags_excluded):
    for key, wider in {
        "arity": WIDER_ARITY,
        "type": WIDER_TYPE,
        "repeatable": {False: [True]},
        "positional": {},
    }.items():
        if key in then and now[key] not in (then[key], *wider.get(then[key], ())):
            yield f"{key} was {then[key]}, and is {now[key]}"
    if now["choices"] is not None and (then["choices"] is None or set(then["choices"]) - set(now["choices"])):
        yield f"takes only {now['choices']}"
    if now["required"] and not then["required"]:
        yield "has become required"
    if not then["required"] and now["default"] != then["default"]:
        yield f"the default is not {then['default']}"
    for flag in set(old_flags_excluded) - set(then["excludes"]):
        yield f"cannot be given with {flag}"


def test_todays_code_offers_all_that_the_release_did():
    assert breaks(RECORD, surface()) == []


def test_the_record_reaches_down_to_members_and_flags():
    assert RECORD.keys() >= {
        *("fedbench.Silo.state", "fedbench.Federation.ask", "fedbench.Model.head", "Alone.train", "Random.normal"),
        *("fedbench.Result.save", "fedbench.Advice.remaining", "Verification.status", "Harmonized.report"),
        *("fedbench.adapters.SiloDataset.columns", "fedbench.strategies.FedProx.candidates"),
        *("$ fedbench --version", "$ fedbench run --set", "$ fedbench verify <1>", "environment FEDBENCH_DATA"),
    }


MODULE = """
from dataclasses import dataclass
from typing import NamedTuple

class Pair(NamedTuple):
    low: float

class Base:
    pass

@dataclass(frozen=True)
class Thing(Base):
    first: int
    second: int = 2
    limit = 6

    @property
    def size(self): ...
    def save(self, out, *, overwrite=False) -> Pair: ...

def run(name, method="a", *, seed=None, jobs=1, **rest): ...
"""
COMMAND = """
parser = argparse.ArgumentParser()
command = parser.add_subparsers().add_parser("run")
add, either = command.add_argument, command.add_mutually_exclusive_group().add_argument
add("name"); add("method")
add("--format", "-f", choices=["csv", "json"], default="csv")
add("--set", action="append")
add("--shape", type=float, nargs=3)
add("--out")
either("--check", action="store_true")
"""


def example(old="", new=""):
    assert old in MODULE + COMMAND
    names = {"__name__": "fedbench", "argparse": argparse}
    exec((MODULE + COMMAND).replace(old, new), names)
    exported = {name: names[name] for name in ("Base", "Thing", "run") if name in names}
    return python_surface(exported) | command_surface(names["parser"])


@pytest.mark.parametrize(
    ("old", "new", "fault"),
    [
        ("def run(", "def start(", "run: is gone"),
        ("seed=None, ", "", "lost seed"),
        (", **rest", "", "lost var_keyword"),
        ('name, method="a"', 'name, out=None, method="a"', "by position"),
        ('name, method="a", *', 'name, *, method="a"', "method has become keyword_only"),
        ("(name, ", "(name, /, ", "name has become positional_only"),
        ("jobs=1", "jobs=2", "the default of jobs"),
        ("seed=None", "seed", "the default of seed"),
        ("jobs=1", "jobs=1, key", "key is new, and required"),
        ("overwrite=False", "overwrite=True", "Thing.save: the default of overwrite"),
        ("first: int\n    second: int = 2", "second: int = 2\n    first: int = 1", "by position"),
        ("limit = 6", "limit = 5", "Thing.limit: value was 6"),
        ("def size", "def length", "Thing.size: is gone"),
        ("@property", "", "Thing.size: is called"),
        ("Thing(Base)", "Thing", "does not extend Base"),
        ("frozen=True", "", "dataclass was frozen"),
        ("low: float", "lowest: float", "Pair.low: is gone"),
        ("low: float", "low: float\n    high: float = 1", "Pair: unpacks"),
        ('add_parser("run")', 'add_parser("go")', "$ fedbench run: is gone"),
        ('"-f", ', "", "-f: is gone"),
        ('add("name"); add("method")', 'add("method"); add("name")', "positional was name"),
        ('add("method")', 'add("method"); add("third")', "<3>: is new, and required"),
        ('add("--out")', 'add("--out"); add("--key", required=True)', "--key: is new, and required"),
        ('"--out"', '"--out", required=True', "has become required"),
        ('"--out"', '"--out", choices=["here"]', "takes only"),
        (', "json"', "", "takes only"),
        ('default="csv"', 'default="json"', "the default is not csv"),
        (', action="append"', "", "repeatable was True"),
        ("nargs=3", "nargs=2", "arity was 3"),
        ("type=float", "type=int", "type was float"),
        ('add("--out")', 'either("--out")', "cannot be given with --check"),
    ],
)
def test_a_loss_is_found(old, new, fault):
    assert fault in "\n".join(breaks(example(), example(old, new)))


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("seed=None", "key=None, seed=None"),
        ('method="a"', 'method="a", out=None'),
        ("(name, ", '(name="x", '),
        ("second: int = 2", "second: int = 2\n    third: int = 3"),
        ("@property\n    def size(self): ...", "size: int = 0"),
        ("limit = 6", "limit = 6\n    def load(self, path): ..."),
        ('"json"', '"json", "latex"'),
        ('add("method")', 'add("method", nargs="?", default="a"); add("third", nargs="?")'),
        ('add("--out")', 'add("--out", "-o"); either("--update")'),
    ],
)
def test_growth_is_allowed(old, new):
    assert example() != example(old, new)
    assert breaks(example(), example(old, new)) == []
