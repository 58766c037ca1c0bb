"""Turning a probability map into a detection map, by the rules of Bosma et al.'s Report-Guided-Annotation."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from fedbench.metrics.lesion.regions import Regions, as_volume, connect
from fedbench.utils.errors import FedbenchError, unknown_name

MODES = ("dynamic-fast", "dynamic", "dynamic-v2")
# `dynamic` and `dynamic-v2` look for no candidate whose peak is lower.
LOWEST_PEAK = 0.01


@dataclass(frozen=True)
class Extraction:
    """Call it on a probability map to get a detection map, in which each candidate is filled with its peak."""

    mode: str | float = "dynamic-fast"
    """One of `MODES`, or a number for a static threshold."""
    min_voxels: int = 10
    """A candidate must have more voxels than this."""
    max_candidates: int = 5
    """For `dynamic` and `dynamic-v2`, like `remove_adjacent`."""
    factor: float = 2.5
    """A dynamic threshold is the peak divided by this."""
    decimals: int | None = None
    remove_adjacent: bool = True

    def __post_init__(self) -> None:
        if isinstance(self.mode, str):
            if self.mode not in MODES:
                raise unknown_name("extraction mode", self.mode, [*MODES, "a threshold such as 0.5"])
        elif not 0 <= self.mode < math.inf:
            raise FedbenchError(f"A static threshold must be a number from 0 up, not {self.mode}.")
        if not 1 <= self.factor < math.inf or self.min_voxels < 0 or self.max_candidates < 1:
            raise FedbenchError("Extraction needs factor >= 1, min_voxels >= 0 and max_candidates >= 1.")

    def __call__(self, probabilities: ArrayLike) -> np.ndarray:
        volume = as_volume(probabilities, "probability map")
        if volume.dtype != np.float64:
            volume = volume.astype(np.float64 if volume.dtype == np.longdouble else np.float32, copy=False)
        peak = volume.max()
        if not np.isfinite(peak):
            raise FedbenchError("The probability map holds NaN or infinite values.")
        detections = np.zeros(volume.shape, volume.dtype)
        if self.mode == "dynamic-fast":
            self._fill_above(detections, volume, peak / self.factor)
        elif isinstance(self.mode, str):
            self._fill_peak_by_peak(detections, volume)
        else:
            self._fill_above(detections, volume, float(self.mode))
        return detections

    def _confidences(self, regions: Regions, values: np.ndarray) -> np.ndarray:
        """Each region's peak, or 0 if the region is too small."""
        peaks = regions.peaks(values)
        if self.decimals is not None:
            peaks = np.round(peaks.astype(np.float64), self.decimals).astype(values.dtype)
        return peaks * (regions.sizes > self.min_voxels)

    def _fill_above(self, detections: np.ndarray, volume: np.ndarray, threshold: float) -> None:
        voxels = np.flatnonzero(volume >= threshold if threshold > 0 else volume > 0)
        regions = connect(voxels, volume.shape)
        detections.ravel()[voxels] = self._confidences(regions, volume.ravel()[voxels])[regions.numbers]

    def _fill_peak_by_peak(self, detections: np.ndarray, volume: np.ndarray) -> None:
        # No threshold can fall below this, even after rounding.
        voxels = np.flatnonzero(volume >= 0.999 * LOWEST_PEAK / self.factor)
        remaining = volume.ravel()[voxels]
        accepted, count = np.zeros(len(voxels), bool), 0
        while count < self.max_candidates and (peak := remaining.max(initial=0)) >= LOWEST_PEAK:
            threshold = peak / self.factor
            above = remaining >= threshold
            regions = connect(voxels[above], volume.shape)
            confidences = self._confidences(regions, remaining[above])
            best = confidences.argmax()
            if confidences[best] == 0:
                # A bright speck ends `dynamic`, and weaker lesions are lost. Published scores depend on that.
                if self.mode == "dynamic":
                    return
                remaining[(remaining > threshold) | (remaining == peak)] = 0
                continue
            # An untrained network's candidate fills the volume, so no more lists of indices are held than must be.
            chosen = above.copy()
            chosen[above] = regions.numbers == best
            del regions
            remaining[chosen] = 0
            together = accepted | chosen
            if not self.remove_adjacent or len(connect(voxels[together], volume.shape)) == count + 1:
                detections.ravel()[voxels[chosen]] = confidences[best]
                accepted, count = together, count + 1
