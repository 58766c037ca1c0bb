"""Errors in a user's code, reported by their file and line."""

import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from fedbench.utils.errors import FedbenchError, raise_if_interrupted

_PACKAGE = Path(__file__).parents[1]


class MethodError(FedbenchError):
    """A method's own code raised an exception."""


@contextmanager
def blamed_on_user() -> Iterator[None]:
    """Report an exception that passed through a user's code with that file and line, in place of a traceback."""
    try:
        yield
    except MethodError:
        raise
    except SyntaxError as error:
        raise MethodError(f"{error.filename}, line {error.lineno}: SyntaxError: {error.msg}") from error
    except (Exception, SystemExit) as error:
        raise_if_interrupted(error)
        frames = [frame for frame in traceback.extract_tb(error.__traceback__) if _is_users(frame.filename)]
        text = str(error) if isinstance(error, FedbenchError) else f"{type(error).__name__}: {error}"
        if isinstance(error, SystemExit):
            text = f"it tried to end the process, with sys.exit({error.code!r}). A method must return."
        if frames:
            frame = frames[-1]
            raise MethodError(f"{frame.filename}, line {frame.lineno}, in {frame.name}: {text}") from error
        if isinstance(error, FedbenchError | OSError):
            raise
        raise MethodError(f"The method could not be run: {text}") from error


def _is_users(filename: str) -> bool:
    roots = (_PACKAGE, Path(sys.prefix), Path(sys.base_prefix))
    return not filename.startswith(("<string>", "<frozen")) and not any(map(Path(filename).is_relative_to, roots))
