"""The labels that a mask's file stands for, in the ways that drawing programs save one."""

from pathlib import Path

import numpy as np

from fedbench.importing.images.formats import LOSSY, Scan, ending_of
from fedbench.utils.errors import FedbenchError, listed

WHITE = 255
_MOST_GREY = 0.02
"""The share of a JPEG mask's pixels that may be neither near black nor near white."""


def labels_in(scan: Scan, path: Path, classes: int) -> np.ndarray:
    """Return each voxel's label, as (z, y, x). With one label, white is that label."""
    values = without_alpha(scan.values) if scan.palette is None else _through_palette(scan, path, classes)
    if len(values) > 1 and (values != values[0]).any():
        raise FedbenchError(
            f"{path} has colours or several channels. Save it with one, which holds each label's number."
        )
    values = values[0].astype(np.float32)
    if ending_of(path) in LOSSY and values.any():
        if classes > 2 or values.max() < WHITE / 2 or (abs(values - WHITE / 2) < WHITE / 4).mean() > _MOST_GREY:
            raise FedbenchError(f"{path} is a JPEG, which blurs labels that are not black and white. Save it as PNG.")
        return (values > WHITE / 2).astype(np.uint8)
    if (labels := _as_labels(values, classes)) is None:
        found = listed([f"{value:g}" for value in np.unique(values)], 8)
        raise FedbenchError(
            f"{path} holds {found}, and the labels run from 0 to {classes - 1}. "
            "Number its labels from 1, and name each in nnU-Net's dataset.json."
        )
    return labels


def without_alpha(channels: np.ndarray) -> np.ndarray:
    """Return grey or colour channels without a last one that is opaque throughout."""
    return channels[:-1] if len(channels) in (2, 4) and (channels[-1] == WHITE).all() else channels


def _as_labels(values: np.ndarray, classes: int) -> np.ndarray | None:
    whole = np.rint(values)
    if abs(values - whole).max() > 0.01:
        return None
    if classes == 2 and ((whole == 0) | (whole == WHITE)).all():
        return (whole > 0).astype(np.uint8)
    return whole.astype(np.uint8) if 0 <= whole.min() <= whole.max() < classes else None


def _through_palette(scan: Scan, path: Path, classes: int) -> np.ndarray:
    """Return the positions in the palette, or the greys where a grey mask was merely packed into one."""
    assert scan.palette is not None
    used = np.unique(scan.values)
    colours = scan.palette[used]
    if (colours == colours[:, :1]).all() and _as_labels(colours[:, 0].astype(np.float32), classes) is not None:
        return scan.palette[scan.values, 0]
    if (black := used[~colours.any(1)]).size and 0 not in black:
        raise FedbenchError(
            f"{path} has black as entry {black[0]} of its palette, so the entries are not its labels. "
            "Save it in grey, with each label's number."
        )
    return scan.values
