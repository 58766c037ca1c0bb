"""Finding a method by name or in a file, and applying settings to it and to the budget."""

import dataclasses
import hashlib
import inspect
import re
import sys
import traceback
import types
import typing
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import cloudpickle

from fedbench import strategies
from fedbench.core import Budget, Strategy, privacy_of
from fedbench.errors import FedbenchError, raise_if_interrupted, unknown_name

MAX_SOURCE_BYTES = 1_000_000
NAME_PATTERN = re.compile(r"[a-z0-9]+([.-][a-z0-9]+)*")
RESERVED_NAMES = ("local", "centralized", "references")
_PACKAGE = Path(__file__).parents[1]


class MethodError(FedbenchError):
    """A method's own code raised an exception."""


@dataclass(frozen=True)
class Method:
    """A strategy, with where it came from and the settings that the user fixed."""

    strategy: Strategy
    settings: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    source: bytes | None = None
    """The file that it was loaded from. Built-in methods and Python objects have none."""

    @property
    def name(self) -> str:
        return self.strategy.name

    @property
    def built_in(self) -> bool:
        return self.name in strategies.summaries() and type(self.strategy) is strategies.built_in(self.name)

    @property
    def brings_features(self) -> bool:
        return type(self.strategy).features is not Strategy.features

    @property
    def sha256(self) -> str | None:
        """Of the file that defines it, if there is one."""
        source = Path(inspect.getfile(type(self.strategy))).read_bytes() if self.built_in else self.source
        return None if source is None else hashlib.sha256(source).hexdigest()

    @property
    def code_key(self) -> str | None:
        return self.sha256

    def candidates(self, trials: int) -> tuple[Strategy, ...]:
        """The strategies to choose among. What the user fixed stays fixed."""
        # A choice made on training rows would spend privacy that the accountant does not know of.
        if trials == 1 or privacy_of(self.strategy):
            return (self.strategy,)
        free = [{**candidate, **self.settings} for candidate in self.strategy.candidates[:trials]]
        distinct = [settings for position, settings in enumerate(free) if settings not in free[:position]]
        with blamed_on_method():
            return tuple(dataclasses.replace(self.strategy, **settings) for settings in distinct) or (self.strategy,)


MethodLike = str | Path | Strategy | type[Strategy] | Method


def resolve(method: MethodLike, settings: Mapping[str, Any], budget: Budget) -> tuple[Method, Budget]:
    """The method and the budget, with each setting applied to the one that has it. Text values are converted."""
    found = method if isinstance(method, Method) else _find(method)
    own, shared = _field_types(found.strategy), _field_types(budget)
    for key in settings:
        if key not in own and key not in shared:
            raise unknown_name(f"setting of {found.name}", key, [*own, *shared])
    fixed = {key: _convert(key, value, own[key]) for key, value in settings.items() if key in own}
    changes = {key: _convert(key, value, shared[key]) for key, value in settings.items() if key not in own}
    with blamed_on_method():
        strategy = dataclasses.replace(found.strategy, **fixed) if fixed else found.strategy
    return Method(strategy, {**found.settings, **fixed}, found.source), dataclasses.replace(budget, **changes)


def _find(method: str | Path | Strategy | type[Strategy]) -> Method:
    source = None
    if isinstance(method, Path) or (isinstance(method, str) and method.lower().endswith(".py")):
        source = _read_source(Path(method))
        method = load_class(source, str(method))
    elif isinstance(method, str):
        method = strategies.built_in(method)
    with blamed_on_method():
        strategy = method() if isinstance(method, type) else method
    if not isinstance(strategy, Strategy):
        raise FedbenchError(f"A method is a name, a .py file or a Strategy, not {strategy!r}.")
    values = {field: getattr(strategy, field.name) for field in dataclasses.fields(strategy)}
    changed = {field.name: value for field, value in values.items() if value != field.default}
    found = Method(strategy, {} if isinstance(method, type) else changed, source)
    if not NAME_PATTERN.fullmatch(found.name) or found.name in RESERVED_NAMES:
        raise FedbenchError(
            f"{found.name!r} cannot name a method. Set `name` in the class to lower-case letters, digits and hyphens, "
            f"other than {', '.join(RESERVED_NAMES)}."
        )
    return found


def _read_source(path: Path) -> bytes:
    if not path.is_file():
        raise FedbenchError(f"There is no file {path}. `fedbench new-method {path}` writes one to start from.")
    if path.stat().st_size > MAX_SOURCE_BYTES:
        raise FedbenchError(f"{path} is larger than the {MAX_SOURCE_BYTES:,} bytes that a method may have.")
    return path.read_bytes()


def load_class(source: bytes, filename: str) -> type[Strategy]:
    """Execute a method's file, and return the one strategy in it that no other there extends."""
    module = types.ModuleType(f"fedbench_method_{hashlib.sha256(source).hexdigest()[:16]}")
    module.__file__ = filename
    sys.modules[module.__name__] = module
    # Workers cannot import this module, so they are sent its code.
    cloudpickle.register_pickle_by_value(module)
    with blamed_on_method():
        exec(compile(source, filename, "exec"), vars(module))
    defined = {
        value
        for value in vars(module).values()
        if isinstance(value, type) and issubclass(value, Strategy) and value.__module__ == module.__name__
    }
    leaves = [value for value in defined if not any(value in other.__mro__[1:] for other in defined)]
    if len(leaves) != 1:
        names = ", ".join(sorted(leaf.__name__ for leaf in leaves)) or "none"
        raise FedbenchError(f"{filename} must define one subclass of fedbench.Strategy. It has: {names}.")
    return leaves[0]


def _field_types(instance: Any) -> dict[str, Any]:
    hints = typing.get_type_hints(type(instance))
    return {field.name: hints[field.name] for field in dataclasses.fields(instance)}


def _convert(key: str, value: Any, annotation: Any) -> Any:
    kinds = typing.get_args(annotation) if isinstance(annotation, types.UnionType) else (annotation,)
    if not isinstance(value, str) or str in kinds:
        return value
    words = {"none": None, "true": True, "false": False}
    if value.lower() in words and type(words[value.lower()]) in kinds:
        return words[value.lower()]
    for kind, pattern in ((int, r"[+-]?\d+"), (float, r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d{1,2})?")):
        if kind in kinds and re.fullmatch(pattern, value):
            return kind(value)
    expected = {int: "a whole number", float: "a number", bool: "true or false", type(None): "none"}
    choices = " or ".join(expected[kind] for kind in kinds if kind in expected) or "set from Python"
    raise FedbenchError(f"{key} must be {choices}, not {value!r}.")


@contextmanager
def blamed_on_method() -> Iterator[None]:
    """Report an exception that passed through a user's code with that file and line, in place of a traceback."""
    try:
        yield
    except MethodError:
        raise
    except SyntaxError as error:
        raise MethodError(f"{error.filename}, line {error.lineno}: SyntaxError: {error.msg}") from error
    except Exception as error:
        raise_if_interrupted(error)
        frames = [frame for frame in traceback.extract_tb(error.__traceback__) if _is_users(frame.filename)]
        text = str(error) if isinstance(error, FedbenchError) else f"{type(error).__name__}: {error}"
        if frames:
            frame = frames[-1]
            raise MethodError(f"{frame.filename}, line {frame.lineno}, in {frame.name}: {text}") from error
        if isinstance(error, FedbenchError | OSError):
            raise
        raise MethodError(f"The method could not be run: {text}") from error


def _is_users(filename: str) -> bool:
    roots = (_PACKAGE, Path(sys.prefix), Path(sys.base_prefix))
    return not filename.startswith(("<string>", "<frozen")) and not any(map(Path(filename).is_relative_to, roots))
