"""Finished work on disk, from which every engine resumes. A record that is missing or damaged is computed again."""

import shutil
import uuid
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from types import TracebackType
from typing import Any, Self

from filelock import FileLock
from safetensors import SafetensorError

from fedbench.migrations.records import version_1_record
from fedbench.runtimes import wire
from fedbench.utils.errors import FedbenchError
from fedbench.utils.files import is_held, writable
from fedbench.utils.progress import log

Record = dict[str, Any]


class Store:
    """A folder with a file for each record, which is JSON with tensors in it."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def names(self, pattern: str = "[!.]*") -> list[str]:
        return [path.stem for path in self.folder.glob(f"{pattern}.safetensors")]

    def get(self, name: str) -> Record | None:
        path = self._path(name)
        try:
            return (version_1_record(path) or wire.decode(path)) if path.exists() else None
        except wire.Damaged as error:
            log.warning("%s It is computed again.", error)
            return None

    def put(self, name: str, record: Mapping[str, Any] | bytes) -> None:
        with saving(path := self._path(name)):
            wire.keep(path, record if isinstance(record, bytes) else wire.encode(record))

    def once(self, name: str, work: Callable[[], Mapping[str, Any] | bytes]) -> Record:
        """The record, which `work` makes unless it is there already."""
        if (record := self.get(name)) is None:
            self.put(name, work())
            return wire.decode(self._path(name))
        return record

    def drop(self, name: str) -> None:
        self._path(name).unlink(missing_ok=True)

    def _path(self, name: str) -> Path:
        return self.folder / f"{name}.safetensors"


@contextmanager
def saving(path: Path) -> Iterator[None]:
    """Explain a failed atomic write of a run's state."""
    try:
        yield
    except (OSError, SafetensorError) as error:
        raise FedbenchError(
            f"{path} could not be written: {error}. All that was saved before is intact. "
            "Make room on that disk, and run the command again to go on."
        ) from error


class Progress:
    """The stores that one command uses. They are removed when it has ended well, unless another is using them."""

    def __init__(self) -> None:
        self._leases: dict[Path, FileLock] = {}

    def store(self, folder: Path) -> Store:
        """The store in this folder of the cache. Where that is read-only, it is a temporary one."""
        folder = writable(folder.parent) / folder.name
        if folder not in self._leases:
            with _guard(folder):
                folder.mkdir(parents=True, exist_ok=True)
                lease = self._leases[folder] = FileLock(folder / f"{uuid.uuid4().hex}.lease")
                lease.acquire()
        return Store(folder)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, traceback: TracebackType | None) -> None:
        for folder, lease in self._leases.items():
            with _guard(folder):
                lease.release()
                Path(lease.lock_file).unlink(missing_ok=True)
                if error is None and not any(map(is_held, folder.glob("*.lease"))):
                    shutil.rmtree(folder, ignore_errors=True)


def _guard(folder: Path) -> FileLock:
    return FileLock(folder.with_name(".lock"))
