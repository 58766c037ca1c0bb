"""Getting a pinned file into the cache: from the mirror first, then from its sources."""

import os
import shutil
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock

from fedbench.errors import DataUnavailable
from fedbench.files import sha256_of
from fedbench.progress import log, progress_bar

ATTEMPTS = 3
RETRY_PAUSE_SECONDS = 0.5
TIMEOUT_SECONDS = 30


@dataclass(frozen=True)
class Remote:
    """A file that fedbench downloads. The cache and a mirror both hold it as `<dataset>/<name>`."""

    dataset: str
    name: str
    urls: tuple[str, ...]
    sha256: str
    digest: Callable[[Path], str] = sha256_of
    """Computes what `sha256` is compared with; replaced for archives whose bytes are not stable."""


def cache_folder() -> Path:
    import pooch

    return Path(os.environ.get("FEDBENCH_DATA") or pooch.os_cache("fedbench")).expanduser().resolve()


def fetch(remote: Remote) -> Path:
    """The verified copy of `remote` in the cache, fetched if it is absent or damaged."""
    target = cache_folder() / remote.dataset / remote.name
    if _is_intact(remote, target):
        return target
    target.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(target.with_name(f".{remote.name}.lock")):
        if _is_intact(remote, target):
            return target
        failures = []
        for place in _places(remote):
            try:
                _retrieve(remote, place, target)
                return target
            except (OSError, ValueError) as error:
                failures.append(f"  {place}: {error}")
    if _is_offline():
        failures.append("  FEDBENCH_OFFLINE is set, so no source was contacted.")
    raise DataUnavailable(
        "\n".join([f"Could not get {remote.dataset}/{remote.name}.", *failures])
        + f"\nDownload {remote.urls[0]} and save it as {target}, or point FEDBENCH_MIRROR at a mirror."
    )


def _is_intact(remote: Remote, path: Path) -> bool:
    return path.is_file() and remote.digest(path) == remote.sha256


def _is_offline() -> bool:
    return os.environ.get("FEDBENCH_OFFLINE", "").lower() not in ("", "0", "false", "no")


def _places(remote: Remote) -> Iterator[str]:
    if mirror := os.environ.get("FEDBENCH_MIRROR"):
        yield f"{mirror.rstrip('/')}/{remote.dataset}/{remote.name}"
    if not _is_offline():
        yield from remote.urls


def _retrieve(remote: Remote, place: str, target: Path) -> None:
    partial = target.with_name(f".{remote.name}.partial")
    if place.startswith(("http://", "https://")):
        _download(place, partial)
    else:
        shutil.copyfile(Path(place).expanduser(), partial)
    found = remote.digest(partial)
    if found != remote.sha256:
        partial.unlink()
        raise ValueError(f"wrong checksum: expected sha256 {remote.sha256}, found {found}")
    partial.replace(target)


def _download(url: str, partial: Path) -> None:
    import pooch
    import requests

    for attempt in range(1, ATTEMPTS + 1):
        try:
            with progress_bar(url.rsplit("/", 1)[-1], None, "B", unit_scale=True) as bar:
                pooch.HTTPDownloader(progressbar=bar, timeout=TIMEOUT_SECONDS)(url, str(partial), None)
            return
        except requests.RequestException as error:
            if attempt == ATTEMPTS:
                raise
            log.warning("Retrying %s: %s", url, error)
            time.sleep(RETRY_PAUSE_SECONDS * attempt)
