"""Unpacking zip archives so that a part is never taken for the whole, and nothing lands outside its folder."""

import hashlib
import shutil
import stat
import zipfile
import zlib
from collections.abc import Callable
from pathlib import Path, PureWindowsPath

from filelock import FileLock

from fedbench.datasets.fetch import check_free_space
from fedbench.utils.errors import FedbenchError
from fedbench.utils.files import read_json, write_json
from fedbench.utils.progress import progress_bar

# Written last. It lists each file with its size, so that a lost or shortened file is noticed.
RECEIPT = ".unpacked.json"
FORMAT = 1
DAMAGE = (zipfile.BadZipFile, zlib.error, EOFError)

Chooser = Callable[[str], str | None]
"""From a member's name to its path in the unpacked folder, or None to leave it out."""


def digest_members(archive: Path, choose: Chooser) -> str:
    """A sha256 over the chosen members' paths and contents, whatever their order and compression."""
    digest = hashlib.sha256()
    try:
        with zipfile.ZipFile(archive) as opened:
            for path, name in sorted((path, name) for name in opened.namelist() if (path := choose(name))):
                digest.update(f"{path}\0".encode() + hashlib.sha256(opened.read(name)).digest())
    except DAMAGE:
        return "none, as it is not a whole zip archive"
    return digest.hexdigest()


def is_unpacked(folder: Path) -> bool:
    try:
        receipt = read_json(folder / RECEIPT)
        sizes = receipt["sizes"].items()
        return receipt["format"] == FORMAT and all((folder / path).stat().st_size == size for path, size in sizes)
    except (FileNotFoundError, FedbenchError, KeyError):
        return False


def unpack(get_archive: Callable[[], Path], folder: Path, choose: Chooser) -> Path:
    """Make `folder` hold the archive's chosen members. The archive is asked for only if some are not there."""
    if is_unpacked(folder):
        return folder
    folder.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(folder.with_name(f".{folder.name}.unpack.lock")):
        if is_unpacked(folder):
            return folder
        archive, scratch = get_archive(), folder.with_name(f".{folder.name}.unpacking")
        shutil.rmtree(scratch, ignore_errors=True)
        try:
            write_json(scratch / RECEIPT, {"format": FORMAT, "sizes": _extract(archive, scratch, choose)})
            shutil.rmtree(folder, ignore_errors=True)
            scratch.rename(folder)
        except DAMAGE as error:
            raise FedbenchError(f"{archive} is damaged: {error}. Delete it and download it again.") from error
        finally:
            shutil.rmtree(scratch, ignore_errors=True)
    return folder


def _extract(archive: Path, folder: Path, choose: Chooser) -> dict[str, int]:
    with zipfile.ZipFile(archive) as opened:
        for member in opened.infolist():
            # Windows' rules know both separators and drive letters, so they are the stricter test.
            name = PureWindowsPath(member.filename)
            if name.anchor or ".." in name.parts or stat.S_ISLNK(member.external_attr >> 16):
                raise FedbenchError(
                    f"{archive} is refused: its member {member.filename!r} may lead outside its folder."
                )
        members = {path: member for member in opened.infolist() if (path := choose(member.filename))}
        if not members:
            raise FedbenchError(f"{archive} holds none of the files that it should.")
        sizes = {path: member.file_size for path, member in members.items()}
        check_free_space(folder, sum(sizes.values()))
        for path in progress_bar(f"unpacking {archive.name}", len(members), "file", iterable=members):
            (folder / path).parent.mkdir(parents=True, exist_ok=True)
            with opened.open(members[path]) as source, (folder / path).open("wb") as copy:
                shutil.copyfileobj(source, copy)
    return sizes
