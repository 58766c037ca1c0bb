"""A command's output folder. It appears whole or not at all, and replaces only what fedbench wrote."""

import json
import os
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from fedbench.utils.errors import FedbenchError
from fedbench.utils.files import scratch_beside, sweep
from fedbench.utils.progress import log

OUTPUT_MARK = ".fedbench"
"""The list of the files that fedbench wrote. It may be empty."""
FORMAT_VERSION = 1
_LEAST_FREE_BYTES = 1_000_000


def check_output(path: Path, overwrite: bool = False) -> None:
    """Refuse a folder that cannot be written, or that holds something, unless it is ours and `overwrite` is set."""
    _finish_replacing(path.resolve())
    if path.exists():
        _check_existing(path, overwrite)
    parent = next(folder for folder in path.resolve().parents if folder.exists())
    try:
        with tempfile.TemporaryFile(dir=parent) as probe:
            probe.write(bytes(_LEAST_FREE_BYTES))
    except OSError as error:
        raise FedbenchError(f"{path} cannot be written: {error.strerror}. Name another folder.") from error


def _check_existing(path: Path, overwrite: bool) -> None:
    if not path.is_dir():
        raise FedbenchError(f"{path} is a file. Name a new folder for the output.")
    # The finished output takes the folder's place, which a mount does not allow and a shell inside it would not see.
    if os.path.ismount(path.resolve()) or Path.cwd().is_relative_to(path.resolve()):
        raise FedbenchError(f"{path} is a mount point, or you are in it. Name a new folder, such as {path / 'output'}.")
    if not os.access(path, os.W_OK):
        raise FedbenchError(f"{path} cannot be written: it is read-only. Name another folder.")
    if not any(path.iterdir()):
        return
    if not (path / OUTPUT_MARK).exists():
        raise FedbenchError(f"{path} already exists and holds files that fedbench did not write. Name a new folder.")
    if not overwrite:
        raise FedbenchError(f"{path} already exists. Name a new folder, or pass --overwrite to replace it.")


@contextmanager
def output_folder(
    path: Path, overwrite: bool = False, ours: Sequence[str] = (), kept: Sequence[str] = ()
) -> Iterator[Path]:
    """Yield a scratch folder that becomes `path` once the block has ended without error.

    `ours` has the patterns of files and folders in it that fedbench may have written without listing them. `kept` names
    files that have become the user's since fedbench wrote them.
    """
    check_output(path, overwrite)
    path = path.resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    sweep(path.parent)
    with scratch_beside(path) as scratch:
        scratch.mkdir()
        yield scratch
        mark = {"format_version": FORMAT_VERSION, "files": sorted(_files_in(scratch)), "patterns": list(ours)}
        mark |= {"kept": list(kept)} if kept else {}
        (scratch / OUTPUT_MARK).write_text(json.dumps(mark, indent=2) + "\n", "utf-8")
        check_output(path, overwrite)
        if path.exists():
            path.rename(_replaced(path))
        scratch.rename(path)
    _finish_replacing(path)


def _replaced(path: Path) -> Path:
    return path.with_name(f".replaced-{path.name}")


def _finish_replacing(path: Path) -> None:
    """Bring the user's files over from the folder that was replaced. After a kill, the next command does it."""
    if not (old := _replaced(path)).is_dir():
        return
    if not path.exists():
        old.rename(path)
        return
    new = _mark_of(path)
    written = {OUTPUT_MARK, *_mark_of(old).get("files", new.get("files", ()))} - set(new.get("kept", ()))
    ours = [match for pattern in new.get("patterns", ()) for match in old.glob(pattern)]
    for name in sorted(_files_in(old) - written):
        if not any(map((old / name).is_relative_to, ours)):
            _bring_over(old / name, path / name)
    with scratch_beside(path) as doomed:
        old.rename(doomed)


def _bring_over(source: Path, target: Path) -> None:
    if os.path.lexists(target):
        taken = target
        while os.path.lexists(target):
            target = target.with_name(f"yours-{target.name}")
        log.warning("fedbench now writes %s, so your file of that name was kept as %s.", taken, target.name)
    target.parent.mkdir(parents=True, exist_ok=True)
    shutil.move(source, target)


def _mark_of(folder: Path) -> dict:
    try:
        return dict(json.loads((folder / OUTPUT_MARK).read_bytes()))
    except (OSError, ValueError, TypeError):
        return {}


def _files_in(folder: Path) -> set[str]:
    found = (path for path in folder.rglob("*") if path.is_symlink() or not path.is_dir())
    return {path.relative_to(folder).as_posix() for path in found}
