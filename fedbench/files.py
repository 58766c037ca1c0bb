"""Writing files so that an interruption never leaves part of one."""

import hashlib
import json
import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from fedbench.errors import FedbenchError

# Marks a folder as ours, so that `overwrite` can never remove a folder of the user's own files.
OUTPUT_MARK = ".fedbench"


def _scratch_beside(path: Path) -> Path:
    # The name keeps its ending, because many writers choose the format by it.
    return path.with_name(f".partial-{uuid.uuid4().hex[:8]}-{path.name}")


@contextmanager
def atomic_file(path: Path) -> Iterator[Path]:
    """Yield a scratch path that replaces `path` once the block has ended without error."""
    path.parent.mkdir(parents=True, exist_ok=True)
    scratch = _scratch_beside(path)
    try:
        yield scratch
        with scratch.open("r+b") as written:
            os.fsync(written.fileno())
        scratch.replace(path)
    finally:
        scratch.unlink(missing_ok=True)


def check_output(path: Path, overwrite: bool = False) -> None:
    """Refuse an output folder that holds something, unless fedbench wrote it and `overwrite` is set."""
    if not path.exists():
        return
    if not path.is_dir():
        raise FedbenchError(f"{path} is a file. Name a new folder for the output.")
    # The finished output takes the folder's place, which a mount does not allow and a shell inside it would not see.
    if os.path.ismount(path.resolve()) or Path.cwd().is_relative_to(path.resolve()):
        raise FedbenchError(f"{path} is a mount point, or you are in it. Name a new folder, such as {path / 'output'}.")
    if not any(path.iterdir()):
        return
    if not (path / OUTPUT_MARK).exists():
        raise FedbenchError(f"{path} already exists and holds files that fedbench did not write. Name a new folder.")
    if not overwrite:
        raise FedbenchError(f"{path} already exists. Name a new folder, or pass --overwrite to replace it.")


@contextmanager
def output_folder(path: Path, overwrite: bool = False) -> Iterator[Path]:
    """Yield a scratch folder that becomes `path`, whole, once the block has ended without error."""
    check_output(path, overwrite)
    path = path.resolve()
    scratch, replaced = _scratch_beside(path), _scratch_beside(path)
    scratch.mkdir(parents=True)
    try:
        (scratch / OUTPUT_MARK).touch()
        yield scratch
        check_output(path, overwrite)
        if path.exists():
            path.rename(replaced)
        scratch.rename(path)
        shutil.rmtree(replaced, ignore_errors=True)
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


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
