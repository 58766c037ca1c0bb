"""What a board must know of a metric, besides its values."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import numpy as np


@dataclass(frozen=True)
class Metric:
    compute: Callable[[np.ndarray, np.ndarray], np.ndarray]
    """From (repeats, patients, ...) predictions and targets to (repeats,) values, with NaN where it is undefined."""
    title: str
    better: Literal["higher", "lower"] | None = "higher"
    """None for a figure that describes, and cannot rank."""
    scale: Literal["percent", "plain", "units"] = "percent"
    """A `percent` runs from 0 to 1 and is shown × 100. `units` are the outcome's own, so they can be of any size."""
    undefined_when: str = ""
    by_median: bool = False
    """On a few test patients it is often huge, which would swamp a mean over repeats."""
    needs_both_classes: bool = False
    """A silo with too few of either class is then left out of its mean."""

    @property
    def sign(self) -> int:
        """Times this, more is better."""
        return -1 if self.better == "lower" else 1

    @property
    def factor(self) -> int:
        return 100 if self.scale == "percent" else 1
