"""The scans of biparametric MRI, found by their names: `CASE_t2w`, `CASE_adc` and `CASE_hbv`."""

import itertools
from collections.abc import Iterator
from pathlib import Path

from fedbench.utils.errors import FedbenchError
from fedbench.utils.progress import log

CHANNELS = ("t2w", "adc", "hbv")
# In order of preference, for a folder that holds a scan beside its conversion.
SCAN_EXTENSIONS = (".mha", ".nii.gz", ".nii", ".mhd", ".nrrd")
SCAN_NAMES = f"CASE_t2w, CASE_adc and CASE_hbv, ending in {', '.join(SCAN_EXTENSIONS)}"


def find_scans(*folders: Path) -> dict[str, tuple[Path, ...]]:
    """Each case's `<case>_{t2w,adc,hbv}` scans, at any depth. If several folders hold a case, the first one's."""
    found: dict[str, tuple[Path, ...]] = {}
    for folder in reversed(folders):
        whole, incomplete = sort_scans(folder)
        if incomplete:
            raise FedbenchError("\n".join(f"{case}: {fault}" for case, fault in incomplete.items()))
        found |= whole
    return dict(sorted(found.items()))


def sort_scans(folder: Path) -> tuple[dict[str, tuple[Path, ...]], dict[str, str]]:
    """The scans of each case that has all `CHANNELS`, and a message about each case that lacks one."""
    files, incomplete = _scans_by_channel(folder), {}
    whole = {case: tuple(own[name] for name in CHANNELS) for case, own in files.items() if len(own) == len(CHANNELS)}
    for case in sorted(files.keys() - whole.keys()):
        first, absent = min(files[case].values()), next(name for name in CHANNELS if name not in files[case])
        # Masks are often NIfTI files named after the scan that they were drawn on, such as CASE_gland_t2w.
        if first.suffix != ".mha" and any(f"_{other}_" in f"_{case}_" for other in whole):
            log.warning("%s is left out, because there is no %s_%s with it.", first, case, absent)
        else:
            name = f"{case}_{absent}{first.name[len(f'{case}_{absent}') :]}"
            incomplete[case] = f"there is no {name} under {folder}. Add it, or move {first.name} out."
    return whole, incomplete


def _scans_by_channel(folder: Path) -> dict[str, dict[str, Path]]:
    files: dict[str, dict[str, Path]] = {}
    paths = list(visible_files(folder))
    for extension, path in itertools.product(SCAN_EXTENSIONS, paths):
        case, _, channel = path.name[: -len(extension)].rpartition("_")
        if path.name.lower().endswith(extension) and channel.lower() in CHANNELS:
            first = files.setdefault(case, {}).setdefault(channel.lower(), path)
            if first != path and first.name.lower() == path.name.lower():
                raise FedbenchError(f"{case} is there twice: {first} and {path}. Keep one.")
    return files


def visible_files(folder: Path) -> Iterator[Path]:
    """The files at any depth, without hidden ones: unfinished extractions, or the `._` companions of macOS."""
    for path in sorted(folder.glob("[!.]*")):
        yield from visible_files(path) if path.is_dir() else [path]
