"""Finding a method by name or in a file, and applying settings to it and to the budget."""

import dataclasses
import hashlib
import inspect
import re
import reprlib
import sys
import types
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import cloudpickle
import numpy as np

from fedbench import strategies
from fedbench.core import Budget, Strategy, privacy_of
from fedbench.engine.settings import convert, field_types
from fedbench.strategies import flower
from fedbench.user_code import helpers
from fedbench.user_code.blame import blamed_on_user
from fedbench.user_code.sources import MAX_SOURCE_BYTES, is_python_file
from fedbench.utils import keys, plugins
from fedbench.utils.errors import FedbenchError, unknown_name
from fedbench.utils.passed import passed_to
from fedbench.utils.scalars import plain

NAME_PATTERN = re.compile(r"[a-z0-9]+([.-][a-z0-9]+)*")
RESERVED_NAMES = ("local", "centralized", "references")


@dataclass(frozen=True)
class Method:
    """A strategy, with where it came from and the settings that the user fixed."""

    strategy: Strategy
    settings: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    source: bytes | None = None
    """The file that it was loaded from. Built-in methods and Python objects have none."""
    as_given: Mapping[str, Any] = dataclasses.field(default_factory=dict, compare=False)
    """Settings as they were passed, where that was another type of number. `migrations.checkpoints` needs them."""

    @property
    def name(self) -> str:
        return self.strategy.name

    @property
    def built_in(self) -> bool:
        """Whether its name finds it, in fedbench or in a plugin."""
        return self.name in strategies.summaries() and type(self.strategy) is strategies.built_in(self.name)

    @property
    def ships_with_fedbench(self) -> bool:
        return strategies.is_shipped(self.name) and self.built_in

    @property
    def brings_features(self) -> bool:
        return type(self.strategy).features is not Strategy.features

    @property
    def sha256(self) -> str | None:
        """The hash of the file that defines the method, if there is one."""
        source = Path(inspect.getfile(type(self.strategy))).read_bytes() if self.built_in else self.source
        return None if source is None else hashlib.sha256(source).hexdigest()

    @cached_property
    def code_key(self) -> str | None:
        """A key that changes with its file, and with any helper module that it imports. Without helpers, `sha256`."""
        if self.sha256 is None or self.ships_with_fedbench:
            return self.sha256
        kind = type(self.strategy)
        found = _helpers_of(kind, self.source)
        hashes = sorted((name, helper.sha256) for name, helper in found.items() if name != kind.__module__)
        return keys.digest(self.sha256, hashes) if hashes else self.sha256

    @property
    def terms(self) -> tuple[str, str | None, dict[str, Any]]:
        """What a deployment's parties must agree on. Editing one of fedbench's own files leaves it as it is."""
        code = None if self.ships_with_fedbench else self.code_key
        return self.name, code, {key: plain(value) for key, value in self.settings.items()}

    def settings_of(self, chosen: Strategy) -> dict[str, Any]:
        """Return the settings that make one of its candidates, with what the user fixed."""
        tuned = {key for candidate in self.strategy.candidates for key in candidate}
        return {key: plain(getattr(chosen, key)) for key in sorted({*tuned, *self.settings})}

    def candidates(self, trials: int) -> tuple[Strategy, ...]:
        """The strategies to choose among. What the user fixed stays fixed.

        A budget below the usual takes the first ones, which is how tuning is cut short. Any other excess is refused.
        """
        # A choice made on training rows would spend privacy that the accountant does not know of.
        if trials == 1 or privacy_of(self.strategy):
            return (self.strategy,)
        free = [{**_without_numpy(candidate), **self.settings} for candidate in self.strategy.candidates]
        distinct = [settings for position, settings in enumerate(free) if settings not in free[:position]]
        if len(distinct) > max(trials, Budget.trials):
            raise FedbenchError(
                f"{self.name} has {len(distinct)} candidates, and the budget tries {trials}. Keep {trials} of them, or "
                f"pass --set trials={len(distinct)} for a run that is not for a board."
            )
        with blamed_on_user():
            chosen = tuple(dataclasses.replace(self.strategy, **settings) for settings in distinct[:trials])
        return chosen or (self.strategy,)


MethodLike = str | Path | Strategy | type[Strategy] | Method


def resolve(method: MethodLike, settings: Mapping[str, Any], budget: Budget) -> tuple[Method, Budget]:
    """The method and the budget, with each setting converted to its field's type and applied to the one that has it."""
    found = method if isinstance(method, Method) else _find(method)
    own, shared = field_types(found.strategy), dict(field_types(budget))
    # It has an option of its own, which only `run` takes.
    del shared["stress"]
    for key in settings:
        if key not in own and key not in shared:
            raise unknown_name(f"setting of {found.name}", key, [*own, *shared])
    strict = found.ships_with_fedbench
    # Text that a user's own constructor took is meant as text.
    given = {key: value for key, value in found.settings.items() if strict or not isinstance(value, str)} | {**settings}
    fixed = {key: convert(key, value, own[key], strict=strict) for key, value in given.items() if key in own}
    changes = {key: convert(key, value, shared[key], strict=True) for key, value in given.items() if key not in own}
    converted = {key for key, value in (fixed | changes).items() if repr(value) != repr(given[key])}
    updates = {key: value for key, value in fixed.items() if key in settings or key in converted}
    with blamed_on_user():
        strategy = dataclasses.replace(found.strategy, **updates) if updates else found.strategy
    as_given = {key: value for key, value in found.as_given.items() if key not in settings}
    as_given |= {key: given[key] for key in converted if not isinstance(given[key], str)}
    resolved = Method(strategy, {**found.settings, **fixed}, found.source, as_given)
    # Taken here, so that it is the key of the code that was loaded, whatever is edited later.
    vars(resolved)["code_key"] = found.code_key
    return resolved, dataclasses.replace(budget, **changes)


def _find(method: str | Path | Strategy | type[Strategy]) -> Method:
    source = None
    if isinstance(method, str | Path) and is_python_file(method):
        source = _read_source(Path(method))
        method = load_class(source, str(method))
    elif isinstance(method, str):
        _refresh_plugin(method)
        method = strategies.built_in(method)
    elif flower.is_flowers(method):
        method = flower.method_class(method)
    elif isinstance(name := getattr(method, "name", None), str):
        _refresh_plugin(name)
    with blamed_on_user():
        strategy = method() if isinstance(method, type) else method
    if not isinstance(strategy, Strategy):
        raise FedbenchError(f"A method is a name, a .py file or a Strategy, not {strategy!r}.")
    found = Method(strategy, {} if isinstance(method, type) else _fixed_in(strategy), source)
    if not NAME_PATTERN.fullmatch(found.name) or found.name in RESERVED_NAMES:
        raise FedbenchError(
            f"{found.name!r} cannot name a method. Set `name` in the class to lower-case letters, digits and hyphens, "
            f"other than {', '.join(RESERVED_NAMES)}."
        )
    _check_candidates(strategy)
    return found


def _check_candidates(strategy: Strategy) -> None:
    candidates, fields = strategy.candidates, [field.name for field in dataclasses.fields(strategy) if field.init]
    if not isinstance(candidates, Sequence) or not all(isinstance(settings, Mapping) for settings in candidates):
        example = fields[-1] if fields else "momentum"
        raise FedbenchError(
            f"The candidates of {strategy.name} must be a list with a dict of settings for each, as in "
            f'candidates = [{{"{example}": 0.1}}, {{"{example}": 0.5}}]. They are {reprlib.repr(candidates)}.'
        )
    if unknown := [key for settings in candidates for key in settings if key not in fields]:
        raise unknown_name(f"setting in the candidates of {strategy.name}", str(unknown[0]), fields)


def _fixed_in(strategy: Strategy) -> dict[str, Any]:
    """The fields that were passed, and any that a constructor of the user's own moved from their defaults."""
    defaults, passed = keys.defaults(strategy), passed_to(strategy)
    values = {field.name: getattr(strategy, field.name) for field in dataclasses.fields(strategy) if field.init}
    return {
        name: value
        for name, value in values.items()
        if name in passed or name not in defaults or repr(value) != repr(defaults[name])
    }


def _without_numpy(settings: Mapping[str, Any]) -> dict[str, Any]:
    return {key: plain(value) if isinstance(value, np.generic) else value for key, value in settings.items()}


def _helpers_of(kind: type[Strategy], source: bytes | None) -> dict[str, helpers.Helper]:
    """Return a method's helpers. The modules of its class and parents count even if installed, as a plugin's are."""
    homes = [name for parent in kind.__mro__ for name in helpers.with_parents(parent.__module__)]
    packages = {*homes, *plugins.packages_of("strategies", kind.name)}
    return helpers.find([*helpers.imports_in(source or b""), *homes], packages)


def _refresh_plugin(name: str) -> None:
    if name in strategies.summaries() and not strategies.is_shipped(name):
        kind = strategies.built_in(name)
        with blamed_on_user():
            helpers.refresh(_helpers_of(kind, None))


def _read_source(path: Path) -> bytes:
    if not path.is_file():
        raise FedbenchError(f"There is no file {path}. `fedbench new-method {path}` writes one to start from.")
    if path.stat().st_size > MAX_SOURCE_BYTES:
        raise FedbenchError(f"{path} is larger than the {MAX_SOURCE_BYTES:,} bytes that a method may have.")
    return path.read_bytes()


def load_class(source: bytes, filename: str) -> type[Strategy]:
    """Execute a method's file, and return the one strategy in it that no other there extends."""
    with blamed_on_user():
        helpers.refresh(helpers.find(helpers.imports_in(source)))
    kind = _execute(source, filename)
    # Some helpers are known only now: the file may extend sys.path, or subclass a plugin's method.
    with blamed_on_user():
        reloaded = helpers.refresh(_helpers_of(kind, source))
    return _execute(source, filename) if reloaded else kind


def _execute(source: bytes, filename: str) -> type[Strategy]:
    module = types.ModuleType(f"fedbench_method_{hashlib.sha256(source).hexdigest()[:16]}")
    module.__file__ = filename
    sys.modules[module.__name__] = module
    # Workers cannot import this module, so they are sent its code.
    cloudpickle.register_pickle_by_value(module)
    with blamed_on_user():
        exec(compile(source, filename, "exec"), vars(module))
        own = any(isinstance(value, type) and issubclass(value, Strategy) for value in vars(module).values())
        if not own and (stock := flower.defined_in(vars(module), filename)):
            kind = flower.method_class(stock, module.__name__)
            setattr(module, kind.__name__, kind)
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
