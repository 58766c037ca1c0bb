"""Finding each case's prediction and mask, and reading the two onto one grid."""

import math
import zipfile
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Literal, get_args

import numpy as np

from fedbench.datasets.scans.volumes import MAX_VOXELS, Grid, read_volume, reorder, resample
from fedbench.importing.lesions.classes import LesionClass
from fedbench.utils.errors import FedbenchError, listed, unknown_name
from fedbench.utils.files import read_json

EXTENSIONS = (".nii.gz", ".nii", ".mha", ".mhd", ".nrrd", ".npy", ".npz")
SUFFIXES = {"prediction": "_detection_map", "label": "_label"}
# Room for four classes of the largest volume, in single precision.
MAX_ARRAY_BYTES = 16 * MAX_VOXELS

Alignment = Literal["position", "index"]


def check_alignment(align: str | None) -> None:
    if align not in (None, *get_args(Alignment)):
        raise unknown_name("alignment", str(align), get_args(Alignment))


def find_volumes(folder: Path, kind: str, extension: str | None = None, *, shared: bool = False) -> dict[str, Path]:
    """The `prediction` or `label` of each case, named `<case>[suffix]<extension>`.

    The suffix is required if the folder is `shared` by both kinds. Subfolders count if the folder itself has no volume.
    """
    if not folder.is_dir():
        raise FedbenchError(f"{folder} is not a folder. Name the folder that holds the {kind}s.")
    extensions = EXTENSIONS if extension is None else ("." + extension.lower().lstrip("."),)
    found: dict[str, Path] = {}
    for pattern in ("*", "**/*"):
        for path in sorted(folder.glob(pattern)):
            hidden = any(part.startswith(".") for part in path.relative_to(folder).parts)
            ending = next((ending for ending in extensions if path.name.lower().endswith(ending)), None)
            if ending is None or hidden or path.is_dir():
                continue
            stem = path.name[: -len(ending)]
            case = stem.removesuffix(SUFFIXES[kind])
            if case == stem and (shared or stem.endswith(tuple(SUFFIXES.values()))):
                continue
            if (first := found.setdefault(case, path)) != path:
                raise FedbenchError(
                    f"{case} has two {kind}s: {first} and {path}. Remove one, or choose a file type with "
                    f"--{kind}-extension."
                )
        if found:
            return found
    example = f"CASE{SUFFIXES[kind] if shared else ''}"
    raise FedbenchError(f"{folder} holds no {kind}s. They are named {example} and end in {', '.join(extensions)}.")


def check_pairs(predictions: Mapping[str, object], labels: Mapping[str, object], cases: Sequence[str]) -> None:
    for kind, present in (("prediction", predictions), ("label", labels)):
        if absent := [case for case in cases if case not in present]:
            raise FedbenchError(
                f"There is no {kind} for {listed(absent)}. Add what is missing, or list those to score with --cases."
            )


def read_case_list(path: Path) -> list[str]:
    """picai_eval's subject list: a JSON list of names, or an object with one under `subject_list`."""
    content = read_json(path)
    cases = content.get("subject_list") if isinstance(content, dict) else content
    if not isinstance(cases, list) or not all(isinstance(case, str | int) for case in cases):
        raise FedbenchError(f'{path} must hold a list of case names, such as ["10000_1000000", "10001_1000001"].')
    return [str(case) for case in cases]


def read_any(path: Path, lesion_class: LesionClass) -> tuple[np.ndarray, Grid | None]:
    """A volume, with its grid if the format has one. Of nnU-Net's class probabilities, the lesion's."""
    if path.suffix.lower() not in (".npy", ".npz"):
        return read_volume(path)
    try:
        with path.open("rb") as file:
            stored = np.load(file)
            if isinstance(stored, np.ndarray):
                array = stored
            else:
                if sum(member.file_size for member in stored.zip.infolist()) > MAX_ARRAY_BYTES:
                    raise FedbenchError(f"{path} unpacks to more than {MAX_ARRAY_BYTES:,} bytes, the limit.")
                array = lesion_class.of_probabilities(path, stored)
    except (ValueError, EOFError, MemoryError, zipfile.BadZipFile, zlib.error) as error:
        raise FedbenchError(f"{path} is damaged, or is not a NumPy array of numbers.") from error
    if array.size > MAX_VOXELS:
        raise FedbenchError(f"{path} has more than {MAX_VOXELS:,} voxels, the limit.")
    return array, None


def read_pair(
    prediction_path: Path,
    label_path: Path,
    align: Alignment | None,
    *,
    is_probability: bool,
    lesion_class: LesionClass,
) -> tuple[np.ndarray, np.ndarray, Grid | None]:
    """The prediction and the mask, on the mask's grid, and that grid."""
    prediction, source = read_any(prediction_path, lesion_class)
    mask, grid = read_any(label_path, lesion_class)
    if prediction_path.suffix.lower() != ".npz":
        prediction = lesion_class.of_prediction(prediction_path, prediction)
    mask = lesion_class.of_mask(label_path, mask)
    if source is None or grid is None or align == "index" or not (differences := grid.differences(source)):
        return prediction, mask, grid or source
    if not grid.upright().differences(source.upright()):
        return reorder(prediction, source, grid), mask, grid
    # Some of PI-CAI's empty masks have a tilt in their header that their other masks lack. It cannot alter a result.
    if differences == ["direction"] and not mask.any():
        return prediction, mask, grid
    if align is None:
        details = "; ".join(f"{name} {_rounded(source, name)} against {_rounded(grid, name)}" for name in differences)
        raise FedbenchError(
            f"{prediction_path} is not on the grid of its mask: {details}. Pass --align position to resample it, "
            "or --align index if its header is wrong and its voxels are the mask's."
        )
    if not np.isfinite(prediction).all():
        raise FedbenchError(f"{prediction_path} holds NaN or infinite values.")
    if math.dist(_middle(source), _middle(grid)) > max(np.multiply(grid.shape[::-1], grid.spacing)) / 2:
        raise FedbenchError(f"{prediction_path} lies far from its mask, so it cannot be aligned. Check its origin.")
    return resample(prediction, source, grid, nearest=not is_probability), mask, grid


def _middle(grid: Grid) -> list[float]:
    return grid.positions((np.array(grid.shape[::-1]) - 1) / 2).tolist()


def _rounded(grid: Grid, name: str) -> tuple[float, ...]:
    return tuple(round(number, 3) for number in getattr(grid, name))
