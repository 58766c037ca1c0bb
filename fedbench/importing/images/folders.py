"""Finding the cases in a folder: nnU-Net's raw layout, or plain pictures in `images` with theirs in `masks`."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from pathlib import Path

from fedbench.importing.images import raw
from fedbench.importing.images.formats import PICTURES, ending_of, stem_of
from fedbench.importing.images.raw import DESCRIPTION, Description
from fedbench.utils.errors import FedbenchError, listed
from fedbench.utils.progress import log

LAYOUTS = (
    "Give each site a folder. For pictures with one label, it holds images/CASE.png and masks/CASE.png, in any "
    f"picture format. Otherwise it holds nnU-Net's {DESCRIPTION}, imagesTr/CASE_0000.nii.gz and labelsTr/CASE.nii.gz."
)
_IMAGES, _MASKS = re.compile(r"(image|img)s?", re.I), re.compile(r"(mask|label|annotation|segmentation)s?|gt", re.I)
_MARK = re.compile(r"^mask[_-]|[_-](mask|seg|segmentation|label|gt)$", re.I)
_NOTES = re.compile(r"(readme|licen[cs]e).*|.*\.(json|md|pdf|db|ini)", re.I)

Files = tuple[tuple[Path, ...], Path]
"""A case's images and its labels."""


def holds_images(folder: Path) -> bool:
    """Return whether the folder is meant as images, even if they are not laid out as a dataset."""
    if datasets_in(folder):
        return True
    tables = (path for path in _files(folder) if not ending_of(path) and not _NOTES.fullmatch(path.name))
    return not any(tables) and any(
        ending_of(path) for depth in (1, 2, 3) for path in folder.glob("/".join("*" * depth))
    )


def datasets_in(folder: Path) -> list[Path]:
    """Return the folder if it is a dataset, or else those in it that are. nnU-Net's come before plain ones."""
    places = sorted(path for path in folder.glob("[!.]*") if path.is_dir())
    for is_one in (lambda place: (place / DESCRIPTION).is_file(), _plain_folders):
        if found := [folder] if is_one(folder) else list(filter(is_one, places)):
            return found
    return []


def require_every_site(folder: Path, datasets: list[Path]) -> None:
    """Refuse a folder beside the datasets that seems to be a site too, which would otherwise vanish."""
    for place in () if datasets == [folder] else sorted(set(folder.glob("[!.]*")) - set(datasets)):
        if any(inner.name == "imagesTr" or _IMAGES.fullmatch(inner.name) for inner in place.glob("*")):
            raise FedbenchError(f"{place} holds images, but not laid out as in {datasets[0]}. {LAYOUTS}")


def description_of(dataset: Path) -> Description:
    return (
        raw.PLAIN if _plain_folders(dataset) and not (dataset / DESCRIPTION).exists() else raw.read_description(dataset)
    )


def find_cases(dataset: Path, description: Description) -> Mapping[str, Files]:
    """Return each case's images and its labels."""
    scans, masks = _plain_folders(dataset) if description.plain else (dataset / "imagesTr", dataset / "labelsTr")
    preferred = None if description.plain else description.file_ending.lower()
    paths, labels = (_by_stem(_image_files(one), preferred) for one in (scans, masks))
    if description.plain:
        if volumes := [path for path in (*paths.values(), *labels.values()) if ending_of(path) not in PICTURES]:
            raise FedbenchError(f"{volumes[0]} is no picture. {LAYOUTS}")
        named = {stem: stem if stem in paths else _MARK.sub("", stem) for stem in labels}
        labels = _only_one((named[stem], path) for stem, path in labels.items())
    else:
        # The description names the cases' ending, so a file with another counts only as part of a whole case.
        whole = {stem: case for stem in paths if (case := re.sub(r"_\d{4}$", "", stem)) in labels and case != stem}
        paths, labels = _counted(paths, whole, preferred), _counted(labels, set(whole.values()), preferred)
    images = _cases(paths, description, scans)
    if odd := sorted(images.keys() ^ labels.keys()):
        raise FedbenchError(f"In {dataset}, these cases have only images or only labels: {listed(odd)}.")
    return {case: (images[case], labels[case]) for case in images}


def find_images(folder: Path, description: Description) -> dict[str, tuple[Path, ...]]:
    """Return each case's images, in any format. What else the folder holds is named."""
    paths = _image_files(folder)
    if others := [path for path in sorted(folder.glob("[!.]*")) if path not in paths and path.suffix != ".json"]:
        log.warning("Left out, because they are not images: %s.", _names(others))
    return _cases(_by_stem(paths, None), description, folder)


def _cases(paths: Mapping[str, Path], description: Description, folder: Path) -> dict[str, tuple[Path, ...]]:
    example = f"CASE{'' if description.plain else '_0000'}{description.file_ending}"
    if not paths:
        raise FedbenchError(f"{folder} holds no images named as {example}.")
    if description.plain:
        return {stem: (path,) for stem, path in paths.items()}
    if unnumbered := [path for stem, path in paths.items() if not re.fullmatch(r".+_\d{4}", stem)]:
        raise FedbenchError(f"In {folder}, {_names(unnumbered)} must have a channel in the name, as {example} has.")
    cases: dict[str, list[Path]] = defaultdict(list)
    for stem, path in paths.items():
        case, channel = stem[:-5], int(stem[-4:])
        if channel != len(cases[case]):
            raise FedbenchError(f"{folder} has {path.name}, and no {case}_{len(cases[case]):04} before it.")
        cases[case].append(path)
    return {case: tuple(own) for case, own in cases.items()}


def _counted(paths: Mapping[str, Path], whole: Iterable[str], ending: str | None) -> dict[str, Path]:
    kept = {stem: path for stem, path in paths.items() if stem in whole or ending_of(path) == ending}
    if strays := [path for stem, path in paths.items() if stem not in kept]:
        log.warning("Left out of %s, because they are part of no case: %s.", strays[0].parent, _names(strays))
    return kept


def _by_stem(paths: list[Path], preferred: str | None) -> dict[str, Path]:
    """Return the files by their names without the ending. One with the `preferred` ending hides its conversions."""
    there = {stem_of(path) for path in paths if ending_of(path) == preferred}
    return _only_one(
        (stem_of(path), path) for path in paths if ending_of(path) == preferred or stem_of(path) not in there
    )


def _only_one(named: Iterable[tuple[str, Path]]) -> dict[str, Path]:
    found: dict[str, Path] = {}
    for name, path in named:
        if found.setdefault(name, path) != path:
            raise FedbenchError(f"{name} is there twice: {found[name]} and {path}. Keep one.")
    return found


def _plain_folders(dataset: Path) -> tuple[Path, ...]:
    """Return the folder of the pictures and that of the masks, or nothing."""
    inside = [path for path in dataset.glob("*") if path.is_dir()]
    images, masks = ([path for path in inside if names.fullmatch(path.name)] for names in (_IMAGES, _MASKS))
    return (*images, *masks) if len(images) == len(masks) == 1 else ()


def _files(folder: Path) -> list[Path]:
    return sorted(path for path in folder.glob("[!.]*") if not path.is_dir())


def _image_files(folder: Path) -> list[Path]:
    return [path for path in _files(folder) if ending_of(path)]


def _names(paths: Iterable[Path]) -> str:
    return listed([path.name for path in paths])
