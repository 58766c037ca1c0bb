"""Figures 4 and 5 of Kazlouski et al. 2025. Values are AUC × 100."""

from pathlib import Path

from fedbench.reproductions.base import Reproduction, ReproductionRequest
from fedbench.reproductions.prostate import figure4, figure5
from fedbench.utils.errors import FedbenchError


def reproduce(request: ReproductionRequest, folder: Path) -> Reproduction:
    if request.figure not in (None, 4, 5):
        raise FedbenchError(f"There is no figure {request.figure} to reproduce. Choose 4 or 5.")
    return (figure5 if request.figure == 5 else figure4).reproduce(request, folder)
