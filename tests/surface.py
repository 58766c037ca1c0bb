"""Describes what a program may use of the fedbench on the path. Run against a release, it prints that release's record.

PYTHONPATH=RELEASE python tests/surface.py > tests/public_surface.json
"""

import argparse
import ast
import dataclasses
import functools
import importlib
import inspect
import itertools
import json
import re
import sys
import textwrap
from collections.abc import Mapping
from pathlib import Path

import fedbench
from fedbench import datasets
from fedbench.cli import build_parser

MODULES = ["fedbench", *(f"fedbench.{name}" for name in ("strategies", "adapters", "metrics.lesion", "datasets.picai"))]
SPECIAL_METHODS = {"__call__", "__contains__", "__getitem__", "__iter__", "__len__", "_repr_html_"}
# A program only hands a benchmark on, draws from a source of randomness, and reads a page once it is written.
NOT_PROMISED = {
    *("Benchmark", "TabularBenchmark", "Comparison.outcomes", "Reproduction.blocks"),
    *("Random.key", "Random.repeat", "Random.stream"),
}
# fedbench sets this one for its own child processes.
PRIVATE_VARIABLES = {"FEDBENCH_RELAY"}


def surface():
    exported = {
        f"{module.__name__}.{name}": getattr(module, name)
        for module in map(importlib.import_module, MODULES)
        for name in module.__all__
    }
    # `load` hands its options to each dataset's own function.
    loaders = {
        f"fedbench.load({name})": {"parameters": parameters_of(datasets._module(name).load)}
        for name in datasets._MODULES
    }
    return python_surface(exported) | loaders | command_surface(build_parser()) | environment_surface()


def python_surface(exported):
    """A type that is not exported but is handed to programs goes by its bare name, so that its module may change."""
    public = {value: path for path, value in exported.items() if isinstance(value, type)}
    found, pending, seen = {}, list(exported.items()), set(public)
    for path, value in pending:
        if isinstance(value, type):
            assert path not in found, f"two types are called {path}"
            found[path] = describe_class(value, public)
            members = {name: member for name, member in members_of(value) if f"{path}.{name}" not in NOT_PROMISED}
            found |= {f"{path}.{name}": member.facts for name, member in members.items()}
            given = [kind for member in members.values() for kind in member.gives]
        elif callable(value):
            found[path], given = {"parameters": parameters_of(value)}, returned_by(value)
        else:
            found[path], given = {} if path.endswith("__version__") else {"value": plain(value)}, []
        for kind in given:
            if kind not in seen and kind.__name__ not in NOT_PROMISED:
                seen.add(kind)
                pending.append((kind.__name__, kind))
    return found


def is_ours(kind):
    return isinstance(kind, type) and kind.__module__.partition(".")[0] == "fedbench"


def plain(value):
    """As JSON. A dataclass shows only what departs from its defaults, so that it may gain fields."""
    if dataclasses.is_dataclass(value):
        fields = [field for field in dataclasses.fields(value) if getattr(value, field.name) != field.default]
        return {type(value).__name__: {field.name: plain(getattr(value, field.name)) for field in fields}}
    if isinstance(value, Mapping):
        return {key: plain(part) for key, part in value.items()}
    if isinstance(value, list | tuple | set | frozenset):
        return [plain(part) for part in (value if isinstance(value, list | tuple) else sorted(value))]
    return value if isinstance(value, bool | int | float | str | None) else str(value)


def parameters_of(function, bound=False):
    return [
        {"name": one.name, "kind": one.kind.name.lower()}
        | ({} if one.default is one.empty else {"default": plain(one.default)})
        for one in list(inspect.signature(function).parameters.values())[bound:]
        if not one.name.startswith("_")
    ]


def describe_class(kind, public):
    bases = [base for base in kind.__mro__[1:-1] if base in public or not is_ours(base)]
    names = [public.get(base, base.__name__) for base in bases]
    facts = {"bases": [name for name in names if not name.startswith("_") and name not in ("Generic", "Protocol")]}
    if dataclasses.is_dataclass(kind):
        facts["dataclass"] = "frozen" if kind.__dataclass_params__.frozen else "mutable"
    if issubclass(kind, tuple):
        # Programs unpack it, so it cannot even grow.
        facts["unpacks"] = list(kind._fields)
    if kind in public and not issubclass(kind, BaseException) and not getattr(kind, "_is_protocol", False):
        facts["parameters"] = parameters_of(kind)
    return facts


@dataclasses.dataclass
class Member:
    facts: dict
    gives: list


def members_of(kind):
    """Fields, properties and attributes of an instance are all read alike, so one may turn into another."""
    members = {}
    fields = {field.name for field in dataclasses.fields(kind)} if dataclasses.is_dataclass(kind) else set()
    for owner in filter(is_ours, reversed(kind.__mro__)):
        members |= {name: Member({}, []) for name in assigned_by(vars(owner).get("__init__"))}
        annotations = inspect.get_annotations(owner)
        members |= {name: Member({}, types_in(annotation, owner)) for name, annotation in annotations.items()}
        for name, value in vars(owner).items():
            if name in fields or name in getattr(kind, "_fields", ()) or not is_public(name):
                continue
            if isinstance(value, property | functools.cached_property):
                members[name] = Member({}, returned_by(getattr(value, "fget", None) or value.func))
            elif inspect.isroutine(value):
                method = getattr(kind, name)
                members[name] = Member(
                    {"parameters": parameters_of(method, inspect.isfunction(value))}, returned_by(method)
                )
            else:
                members[name] = Member({"value": plain(value)}, [])
    return [(name, member) for name, member in members.items() if is_public(name)]


def is_public(name):
    return not name.startswith("_") or name in SPECIAL_METHODS


def assigned_by(initializer):
    if not inspect.isfunction(initializer) or not Path(initializer.__code__.co_filename).is_file():
        return []
    nodes = ast.walk(ast.parse(textwrap.dedent(inspect.getsource(initializer))))
    stored = [node for node in nodes if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store)]
    return [node.attr for node in stored if getattr(node.value, "id", None) == "self"]


def returned_by(function):
    return types_in(inspect.get_annotations(function).get("return"), function)


def types_in(annotation, owner):
    """Our classes in an annotation. Text is not evaluated, as it may name what only a type checker imports."""
    if isinstance(annotation, str):
        names = vars(sys.modules[owner.__module__])
        return [names[word] for word in re.findall(r"\w+", annotation) if is_ours(names.get(word))]
    if is_ours(annotation):
        return [annotation]
    return [kind for part in getattr(annotation, "__args__", ()) for kind in types_in(part, owner)]


def command_surface(parser, path="fedbench"):
    """A positional goes by its place, and each spelling of a flag by itself."""
    found, places = {}, itertools.count(1)
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for name, command in action.choices.items():
                found |= command_surface(command, f"{path} {name}")
        elif not isinstance(action, argparse._HelpAction):
            for name in action.option_strings or [f"<{next(places)}>"]:
                found[f"{path} {name}"] = describe_argument(action, parser)
    return {f"$ {path}": {}} | {name if name.startswith("$") else f"$ {name}": facts for name, facts in found.items()}


def describe_argument(action, parser):
    groups = [group for group in parser._mutually_exclusive_groups if action in group._group_actions]
    rivals = [other for group in groups for other in group._group_actions if other is not action]
    return {
        **({} if action.option_strings else {"positional": action.dest}),
        "arity": 1 if action.nargs is None else action.nargs,
        "repeatable": isinstance(action, argparse._AppendAction),
        "type": action.type.__name__ if action.type in (int, float) else "text",
        "choices": plain(action.choices),
        "required": action.required or any(group.required for group in groups),
        "default": plain(action.default),
        "excludes": [flag for other in rivals for flag in other.option_strings],
    }


def environment_surface():
    """A variable counts where code spells it as a string of its own, and not where a message mentions it."""
    sources = (path.read_text("utf-8") for path in Path(fedbench.__file__).parent.rglob("*.py"))
    names = {name for source in sources for name in re.findall(r'"(FEDBENCH_[A-Z_]+)"', source)}
    return {f"environment {name}": {} for name in sorted(names - PRIVATE_VARIABLES)}


if __name__ == "__main__":
    lines = (f"{json.dumps(name)}: {json.dumps(facts)}" for name, facts in surface().items())
    print("{", ",\n".join(lines), "}", sep="\n")
