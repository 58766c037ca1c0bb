"""A program written against a release keeps working. `public_surface.json` lists what such a program may use.

It may only grow. After adding to the API, record it with `python -m tests.test_public_surface`.
"""

import importlib
import inspect
import json
from pathlib import Path

from fedbench.cli import build_parser

RECORD = Path(__file__).with_name("public_surface.json")
MODULES = ["fedbench", *(f"fedbench.{name}" for name in ("strategies", "adapters", "metrics.lesion", "datasets.picai"))]


def arguments_of(value):
    if not callable(value) or (isinstance(value, type) and issubclass(value, Exception)):
        return []
    return [name for name in inspect.signature(value).parameters if not name.startswith("_")]


def surface():
    found = {}
    for module in map(importlib.import_module, MODULES):
        found |= {f"{module.__name__}.{name}": arguments_of(getattr(module, name)) for name in module.__all__}
    for name, command in build_parser()._subparsers._group_actions[0].choices.items():
        found[f"fedbench {name}"] = [flag for flag in command._option_string_actions if flag not in ("-h", "--help")]
    return found


def test_no_name_argument_or_flag_is_lost():
    now = surface()
    for name, arguments in json.loads(RECORD.read_text()).items():
        assert set(arguments) <= set(now[name]), name


if __name__ == "__main__":
    lines = (f"{json.dumps(name)}: {json.dumps(arguments)}" for name, arguments in surface().items())
    RECORD.write_text("{\n" + ",\n".join(lines) + "\n}\n")
