"""Labels to outline in a whole scan, scored by overlap and by the distance between surfaces."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np

from fedbench.metrics.metric import Metric
from fedbench.metrics.overlap import UNDEFINED_WHEN, dice_of, mean_over_labels
from fedbench.metrics.surfaces import surface_distances
from fedbench.outcomes.masks import Masks

_DISTANCES = {"hd95": "95% Hausdorff distance", "surface_distance": "mean surface distance"}


@dataclass(frozen=True)
class Contours(Masks):
    name = "segmentation"
    criterion = "dice"

    @cached_property
    def metrics(self) -> Mapping[str, Metric]:
        titles = {"dice": "Dice"} | {f"dice_{name}": f"Dice of {name}" for name in self.classes[1:]}
        found = {
            name: Metric(partial(self._in_voxels, name), title, undefined_when=UNDEFINED_WHEN)
            for name, title in titles.items()
        }
        return found | {
            name: Metric(partial(self._in_voxels, name), title, "lower", "plain", UNDEFINED_WHEN)
            for name, title in _DISTANCES.items()
        }

    def overlaps(self, marked: np.ndarray, labels: np.ndarray) -> np.ndarray:
        """Return each label's Dice, or NaN if it is neither in this image nor marked in it."""
        return np.array([dice_of(marked == code, labels == code) for code in range(1, len(self.classes))])

    def of_image(self, marked: np.ndarray, labels: np.ndarray, spacing: tuple[float, ...]) -> dict[str, np.ndarray]:
        """Return each metric's values by label, for `mean_over_labels`."""
        dice = self.overlaps(marked, labels)
        distances = np.full((len(_DISTANCES), len(dice)), np.nan)
        for code in np.flatnonzero(~np.isnan(dice)) + 1:
            distances[:, code - 1] = surface_distances(marked == code, labels == code, spacing)
        return dict(zip(self.metrics, (dice, *dice[:, None], *distances), strict=True))

    def _in_voxels(self, name: str, outputs: np.ndarray, targets: np.ndarray) -> np.ndarray:
        def of(logits: np.ndarray, labels: np.ndarray) -> np.ndarray:
            return self.of_image(logits.argmax(0), labels, (1.0,) * labels.ndim)[name]

        return np.array(
            [mean_over_labels(np.array(list(map(of, *pair)))) for pair in zip(outputs, targets, strict=True)]
        )
