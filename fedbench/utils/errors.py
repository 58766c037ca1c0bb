"""Errors that a user can mend. The command line prints them without a traceback."""

import difflib
import importlib
from collections.abc import Iterable, Sequence
from types import ModuleType


class FedbenchError(Exception):
    """A mistake in the input or the set-up. The message gives the cause and the remedy."""


class DataUnavailable(FedbenchError):
    """A dataset's files could not be had from the cache, the mirror or their sources."""


class MissingExtra(DataUnavailable):
    """An optional dependency is not installed. Like missing data, that stops one benchmark and faults no entry."""


def unknown_name(kind: str, name: str, known: Iterable[str]) -> FedbenchError:
    """The error for a name that is not among `known`, with the nearest one as a hint."""
    choices = list(known)
    near = difflib.get_close_matches(name.lower(), choices, n=1)
    hint = f" Did you mean {near[0]!r}?" if near else ""
    return FedbenchError(f"Unknown {kind} {name!r}.{hint} Choose from: {', '.join(choices)}.")


def listed(names: Sequence[str], most: int = 10) -> str:
    """Return the first few of many names, for a message."""
    return ", ".join(names[:most]) + (f" and {len(names) - most:,} more" if len(names) > most else "")


def check_jobs(jobs: int) -> None:
    if jobs < 1 and jobs != -1:
        raise FedbenchError(f"jobs must be at least 1, or -1 for every core, not {jobs}.")


def raise_if_interrupted(error: BaseException | None) -> None:
    """Ctrl-C during a compiled kernel comes out of numba wrapped in SystemErrors. This raises it as itself."""
    while error is not None:
        if isinstance(error, KeyboardInterrupt):
            raise error
        error = error.__cause__


def require(module: str, extra: str) -> ModuleType:
    """Import an optional dependency, or name the extra that provides it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise MissingExtra(
            f"This needs {error.name}, which comes with the {extra!r} extra. "
            f'In a clone of fedbench, run: pip install ".[{extra}]"'
        ) from error
