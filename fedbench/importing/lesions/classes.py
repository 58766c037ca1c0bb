"""Telling the lesion from the other classes of a prediction or a mask, such as the gland."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from scipy import ndimage

from fedbench.metrics.lesion.matching import SCALING_ERROR
from fedbench.utils.errors import FedbenchError


@dataclass(frozen=True)
class LesionClass:
    """The lesion's place among the classes of one run's files, as the user named it."""

    number: int | None = None
    """In predictions. Of two classes, it is the second."""
    labels: Sequence[int] | None = None
    """In masks. By default every label above 0."""
    _used_for: set[Path] = field(default_factory=set)

    def of_probabilities(self, path: Path, stored: Mapping[str, np.ndarray]) -> np.ndarray:
        """The lesion's map in an `.npz` file."""
        key = next((key for key in ("softmax", "probabilities") if key in stored), None)
        if key is None or (classes := stored[key]).ndim != 4:
            raise FedbenchError(
                f"{path} must hold `probabilities` or `softmax` of shape (classes, z, y, x), as nnU-Net's do."
            )
        if self.number is None and len(classes) > 2:
            raise FedbenchError(
                f"Each file in {path.parent} holds {len(classes)} classes, which count from 0. "
                "Name the lesion's with --lesion-class."
            )
        number = 1 if self.number is None else self.number
        if not 0 <= number < len(classes):
            raise FedbenchError(
                f"{path} has no class {number}, as it holds {len(classes)} and they count from 0. "
                "Name the lesion's with --lesion-class."
            )
        self._used_for.add(path)
        return classes[number].astype(np.float32)

    def of_prediction(self, path: Path, prediction: np.ndarray) -> np.ndarray:
        """The prediction itself, or the lesion's class if it is a map of labels."""
        if self.number is not None and (prediction == np.rint(prediction)).all():
            if prediction.any():
                self._used_for.add(path)
            return (prediction == self.number).view(np.uint8)
        if _has_nested_labels(prediction):
            raise FedbenchError(f"{path} holds several classes. Name the lesion's with --lesion-class.")
        return prediction

    def of_mask(self, path: Path, mask: np.ndarray) -> np.ndarray:
        """The mask itself, or its lesions' labels if they were named."""
        if self.labels:
            return np.isin(mask if mask.dtype.kind in "biu" else np.rint(mask), self.labels).view(np.uint8)
        if _has_nested_labels(mask):
            raise FedbenchError(
                f"In {path}, label 1 borders on another, as a gland does on a lesion. "
                "Name each label that marks a lesion with --lesion-label."
            )
        return mask

    def check_used(self) -> None:
        if self.number is not None and not self._used_for:
            raise FedbenchError(
                "--lesion-class chooses among the classes of .npz files or of label maps, and none was read."
            )


def _has_nested_labels(volume: np.ndarray) -> bool:
    """Whether label 1 borders on a higher one. PI-CAI's grades start at 2, and numbered lesions lie apart."""
    if volume.dtype.kind not in "iuf" or not volume.size or not volume.max() > 1.5:
        return False
    first = volume == 1 if volume.dtype.kind != "f" else abs(volume - 1) <= SCALING_ERROR
    if not first.any():
        return False
    box = tuple(slice(max(axis.start - 1, 0), axis.stop + 1) for axis in ndimage.find_objects(first.view(np.uint8))[0])
    around = volume[box][ndimage.binary_dilation(first[box])]
    return bool(around.max() > 1.5 and (abs(around - np.rint(around)) <= SCALING_ERROR).all())
