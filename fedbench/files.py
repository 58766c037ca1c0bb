"""Writing files so that an interruption never leaves part of one."""

import contextlib
import functools
import hashlib
import json
import os
import shutil
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from fedbench.errors import FedbenchError

_PARTIAL = ".partial-"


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
                yield scratch
            finally:
                remove(scratch)
    finally:
        lock.unlink(missing_ok=True)


@contextlib.contextmanager
def atomic_file(path: Path) -> Iterator[Path]:
    """Yield a scratch path that replaces `path` once the block has ended without error."""
    path.parent.mkdir(parents=True, exist_ok=True)
    _sweep_once(path.parent.absolute())
    with scratch_beside(path) as scratch:
        yield scratch
        with scratch.open("r+b") as written:
            os.fsync(written.fileno())
        scratch.replace(path)


def write_text(path: Path, text: str) -> None:
    with atomic_file(path) as scratch:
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
