"""A method for the open division: shrinkage, on the logarithms of PSA and volume.

fedbench run prostate --method examples/log_shrinkage.py
"""

from collections.abc import Mapping
from dataclasses import dataclass

from torch import Tensor

from fedbench.strategies import Shrinkage


@dataclass(frozen=True)
class LogShrinkage(Shrinkage):
    def features(self, patient: Mapping[str, Tensor]) -> dict[str, Tensor]:
        # The centres and scales are round figures for men referred for biopsy, so nothing is learned from any rows.
        return {
            "age": (patient["age"] - 65) / 8,
            "log_psa": (patient["psa"] / 9).log() / 0.8,
            "log_volume": (patient["volume"] / 45).log() / 0.5,
            "pirads": patient["pirads"].clamp(min=2) - 3.5,
        }
