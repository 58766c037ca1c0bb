"""Remedies in the words of the command at hand, which may take a setting as an option or from a TOML file."""

import shlex
from collections.abc import Callable

import tomli_w

from fedbench.utils.errors import FedbenchError

Remedy = Callable[[str, str], str]
"""The clause that tells a user how to give a setting, from its name and value."""


class Unsettled(FedbenchError):
    """A fault in a file that a setting would settle. Only a caller that takes the setting may offer it."""

    def __init__(self, message: str, condition: str, name: str, value: str) -> None:
        super().__init__(message, condition, name, value)
        self.message, self.condition, self.name, self.value = message, condition, name, value

    def __str__(self) -> str:
        return self.message

    def with_remedy(self, remedy: Remedy) -> str:
        return f"{self.message} {self.condition}, {remedy(self.name, self.value)}."


def unclear_mark(message: str) -> Unsettled:
    return Unsettled(message, "State the file's decimal mark, a point or a comma: for a point", "decimal", ".")


def as_option(name: str, value: str) -> str:
    # A cell's control characters must not reach the terminal. The shell's $'...' spells them out.
    spelled = "$'" + value.encode("unicode_escape").decode().replace("'", r"\'") + "'"
    return f"pass `--{name} {shlex.quote(value) if value.isprintable() else spelled}`"


def as_entry(name: str, value: str, file: str = "a mapping file") -> str:
    return f"write `{toml_line(name, value)}` at the top of {file}"


def toml_line(key: str, value: str) -> str:
    return tomli_w.dumps({key: value}).strip()


def toml_key(name: str) -> str:
    """The name in quotes, if TOML needs them."""
    return toml_line(name, "").removesuffix(' = ""')
