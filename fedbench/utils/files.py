"""Writing files so that an interruption never leaves part of one."""

import atexit
import contextlib
import errno
import functools
import hashlib
import json
import os
import shutil
import tempfile
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from fedbench.utils.errors import FedbenchError
from fedbench.utils.progress import log

_PARTIAL = ".partial-"
NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
READ_ONLY = (errno.EROFS, errno.EACCES, errno.EPERM)


@contextlib.contextmanager
def writing_to(path: Path) -> Iterator[None]:
    """Report a full disk as an `OSError` with this path. The system names none."""
    try:
        yield
    except FedbenchError:
        raise
    except Exception as error:
        if isinstance(error, OSError) and error.errno in NO_ROOM:
            error.filename = error.filename or str(path)
        # torch, NumPy and safetensors report it in their own ways, with no errno.
        elif not shutil.disk_usage(next(filter(Path.exists, (path, *path.absolute().parents)))).free:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), str(path)) from error
        raise


def writable(folder: Path) -> Path:
    """Return this folder of the cache, created, or a temporary one if it is read-only.

    That one ends with the process.
    """
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with writing_to(folder), tempfile.TemporaryFile(dir=folder):
            return folder
    except OSError as error:
        if error.errno not in READ_ONLY:
            raise
    return _stand_in_for(folder)


@functools.cache
def _stand_in_for(folder: Path) -> Path:
    log.warning("%s is read-only, so this run cannot resume if it is stopped. FEDBENCH_DATA names the cache.", folder)
    atexit.register(remove, temporary := Path(tempfile.mkdtemp(prefix="fedbench-")))
    return temporary


def remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path, ignore_errors=True)
    else:
        path.unlink(missing_ok=True)


def is_held(lock: Path) -> bool:
    """Whether a living process has it. The system frees the locks of one that was killed."""
    try:
        with FileLock(lock, timeout=0):
            return False
    except Timeout:
        return True


def sweep(folder: Path) -> None:
    """Remove what killed processes left half written there. It may hold patients' rows."""
    for scratch in folder.glob(f"{_PARTIAL}????????-*"):
        lock = scratch.with_name(f"{scratch.name[: len(_PARTIAL) + 8]}.lock")
        # Another user's leftovers are not ours to remove.
        with contextlib.suppress(PermissionError):
            if not is_held(lock):
                remove(scratch)
                lock.unlink(missing_ok=True)


# Listing a large folder for each of its files would take quadratic time.
_sweep_once = functools.lru_cache(maxsize=256)(sweep)


@contextlib.contextmanager
def scratch_beside(path: Path) -> Iterator[Path]:
    """A path that is removed at the end, or by a later `sweep` if this process is killed."""
    stem = f"{_PARTIAL}{uuid.uuid4().hex[:8]}"
    # The name keeps its ending, because many writers choose the format by it.
    scratch, lock = path.with_name(f"{stem}-{path.name}"), path.with_name(f"{stem}.lock")
    try:
        with FileLock(lock):
            try:
                with writing_to(path):
                    yield scratch
            finally:
                remove(scratch)
    except OSError as error:
        # The user knows neither the scratch name nor its lock.
        if error.filename is not None:
            error.filename = str(error.filename).replace(scratch.name, path.name).replace(lock.name, path.name)
        raise
    finally:
        # On a read-only disk, even removing a file that is not there fails.
        if lock.exists():
            lock.unlink(missing_ok=True)


@contextlib.contextmanager
def atomic_file(path: Path, *, exclusive: bool = False) -> Iterator[Path]:
    """Yield a scratch path that replaces `path` once the block has ended without error.

    With `exclusive`, a file that is there by then stays, and `FileExistsError` is raised. Of two writers, one fails.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    _sweep_once(path.parent.absolute())
    with scratch_beside(path) as scratch:
        yield scratch
        with scratch.open("r+b") as written:
            os.fsync(written.fileno())
        if exclusive:
            path.touch(exist_ok=False)
        scratch.replace(path)


def write_text(path: Path, text: str, *, exclusive: bool = False) -> None:
    with atomic_file(path, exclusive=exclusive) as scratch:
        scratch.write_text(text, encoding="utf-8", newline="\n")


def write_json(path: Path, value: Any) -> None:
    """Write strict JSON: NaN and infinity are errors, so callers turn them into null."""
    write_text(path, json.dumps(value, indent=2, allow_nan=False, ensure_ascii=False) + "\n")


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except ValueError as error:
        raise FedbenchError(f"{path} is not valid JSON: {error}.") from error


def sha256_of(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
