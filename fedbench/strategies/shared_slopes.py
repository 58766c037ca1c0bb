"""One slope for each column, shared by the silos that have it, and an intercept for each silo.

This is the one-stage model of an individual participant meta-analysis (Debray et al. 2013). Each silo profiles its
own intercept out, which leaves GLORE's sums, so the federation gets the pooled fit exactly.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from fedbench.core import Silo
from fedbench.strategies.glore import Glore
from fedbench.utils.errors import FedbenchError

# A precision that holds the slopes still, to rounding.
_FIXED = 1e15


@dataclass(frozen=True)
class SharedSlopes(Glore):
    standardized = True

    pull: float = 1.0
    """The precision of a silo's intercept around the shared one, which a free-rider gets."""

    def __post_init__(self) -> None:
        if not self.pull > 0:
            raise FedbenchError("pull must be above 0.")

    def personalize(self, silo: Silo, weights: Tensor) -> Tensor:
        head = silo.model.head
        fit = silo.solve(
            weights, torch.diag(torch.full_like(head, _FIXED, dtype=torch.float64).masked_fill(head, self.pull))
        )
        return torch.where(head, fit, weights)

    def local(self, silo: Silo, weights: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        own, head, pull = self.personalize(silo, weights), silo.model.head, self.pull / silo.size
        loss, gradient, hessian = silo.derivatives(own)
        intercepts = hessian[head]
        curvature = intercepts[:, head] + pull * torch.eye(len(intercepts), dtype=hessian.dtype)
        absorbed = intercepts.mT @ torch.linalg.solve_ex(curvature, intercepts).result
        return loss + pull * (own - weights).square().sum() / 2, gradient, hessian - absorbed
