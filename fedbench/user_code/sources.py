"""A user's Python file that defines a model or a benchmark."""

import hashlib
import sys
import types
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import cloudpickle

from fedbench.learners.seeding import seeded
from fedbench.user_code import helpers
from fedbench.user_code.blame import blamed_on_user
from fedbench.utils import keys
from fedbench.utils.errors import FedbenchError

MAX_SOURCE_BYTES = 1_000_000


def is_python_file(name: object) -> bool:
    return isinstance(name, Path) or (isinstance(name, str) and name.lower().endswith(".py"))


@dataclass(frozen=True)
class Source:
    text: bytes
    path: str
    """As the user gave it. It is the file's `__file__`, and modules beside it can be imported."""

    @staticmethod
    def read(path: str | Path) -> "Source":
        if not Path(path).is_file():
            raise FedbenchError(f"There is no file {path}.")
        if Path(path).stat().st_size > MAX_SOURCE_BYTES:
            raise FedbenchError(f"{path} is larger than the {MAX_SOURCE_BYTES:,} bytes that such a file may have.")
        return Source(Path(path).read_bytes(), str(path))

    @property
    def sha256(self) -> str:
        return hashlib.sha256(self.text).hexdigest()

    @cached_property
    def code_key(self) -> str:
        """A key that changes with the file, and with any helper module that it imports."""
        with self._importing():
            found = helpers.find(helpers.imports_in(self.text))
        return keys.digest(self.sha256, sorted((name, helper.sha256) for name, helper in found.items()))

    def execute(self) -> dict[str, Any]:
        """Execute the file, and return its global names.

        What it draws without a seed of its own is the same in every process.
        """
        module = types.ModuleType(f"fedbench_file_{self.sha256[:16]}")
        module.__file__ = str(Path(self.path).resolve())
        sys.modules[module.__name__] = module
        with self._importing(), blamed_on_user(), seeded(0):
            found = helpers.find(helpers.imports_in(self.text))
            helpers.refresh(found)
            exec(compile(self.text, self.path, "exec"), vars(module))
        # Workers cannot import these modules, so they are sent their code.
        for own in (module, *(sys.modules[name] for name in found if name in sys.modules)):
            if Path(own.__file__ or "").is_relative_to(Path(module.__file__).parent):
                cloudpickle.register_pickle_by_value(own)
        return vars(module)

    @contextmanager
    def _importing(self) -> Iterator[None]:
        sys.path.append(folder := str(Path(self.path).resolve().parent))
        try:
            yield
        finally:
            sys.path.remove(folder)
