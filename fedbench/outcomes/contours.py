"""Labels to outline in a whole scan, scored by overlap and by the distance between surfaces."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np

from fedbench.metrics.averages import mean_of_defined
from fedbench.metrics.metric import Metric
from fedbench.metrics.surfaces import surface_distances
from fedbench.outcomes.masks import Masks
from fedbench.outcomes.segmentation import dice_of

_DISTANCES = {"hd95": "95% Hausdorff distance", "surface_distance": "mean surface distance"}
_ABSENT = "no scored image shows it"


@dataclass(frozen=True)
class Contours(Masks):
    name = "segmentation"
    criterion = "dice"

    @cached_property
    def metrics(self) -> Mapping[str, Metric]:
        titles = {"dice": "Dice"} | {f"dice_{name}": f"Dice of {name}" for name in self.classes[1:]}
        found = {
            name: Metric(partial(self._in_voxels, name), title, undefined_when=_ABSENT)
            for name, title in titles.items()
        }
        return found | {
            name: Metric(partial(self._in_voxels, name), title, "lower", "plain", _ABSENT)
            for name, title in _DISTANCES.items()
        }

    def overlaps(self, marked: np.ndarray, labels: np.ndarray) -> np.ndarray:
        """Each label's Dice, or NaN if this image does not have it."""
        return np.array([dice_of(marked == code, labels == code) for code in range(1, len(self.classes))])

    def of_image(self, marked: np.ndarray, labels: np.ndarray, spacing: tuple[float, ...]) -> dict[str, float]:
        """Every metric. Those over labels are means over the labels that the image has."""
        dice = self.overlaps(marked, labels)
        present = np.flatnonzero(~np.isnan(dice)) + 1
        distances = [surface_distances(marked == code, labels == code, spacing) for code in present]
        values = [mean_of_defined(dice), *dice, *(np.mean(distances, 0) if distances else (np.nan, np.nan))]
        return dict(zip(self.metrics, map(float, values), strict=True))

    def _in_voxels(self, name: str, outputs: np.ndarray, targets: np.ndarray) -> np.ndarray:
        def of(logits: np.ndarray, labels: np.ndarray) -> float:
            return self.of_image(logits.argmax(0), labels, (1.0,) * labels.ndim)[name]

        return mean_of_defined(np.array([list(map(of, *pair)) for pair in zip(outputs, targets, strict=True)]))
