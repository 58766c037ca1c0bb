"""Checks on what a method hands to a silo, where torch would otherwise broadcast it in silence.

A model checks the number of its own weights, since its kernels depend on that.
"""

from numbers import Real

from torch import Tensor

from fedbench.core import Adjust, Teacher
from fedbench.utils.errors import FedbenchError


def _described(value: object) -> str:
    return f"shape {tuple(value.shape)}" if isinstance(value, Tensor) else type(value).__name__


def flat(weights: Tensor, taker: str) -> Tensor:
    if not isinstance(weights, Tensor) or weights.ndim != 1:
        raise FedbenchError(f"{taker} takes the weights as one flat tensor, of shape (n,), not {_described(weights)}.")
    return weights


def checked_adjust(adjust: Adjust) -> Adjust:
    def checked(weights: Tensor, gradient: Tensor) -> Tensor:
        direction = adjust(weights, gradient)
        if not isinstance(direction, Tensor) or direction.shape != weights.shape:
            raise FedbenchError(
                f"adjust must return a tensor of the gradient's shape, {tuple(weights.shape)}, "
                f"not {_described(direction)}."
            )
        return direction

    return checked


def check_prior(mean: Tensor | None, precision: Tensor | None) -> None:
    if mean is None:
        return
    shape = (len(flat(mean, "The mean of silo.solve")),) * 2
    if not isinstance(precision, Tensor) or precision.shape != shape:
        raise FedbenchError(f"A prior with this mean needs a precision of shape {shape}, not {_described(precision)}.")


def check_teacher(teacher: Teacher, rows: int) -> None:
    logits, weight = teacher.logits, teacher.weight
    if not isinstance(logits, Tensor) or logits.shape != (rows,):
        raise FedbenchError(
            f"A Teacher needs one logit for each row that is trained on, of shape ({rows},), not {_described(logits)}."
        )
    if not (weight.shape in ((), (1,)) if isinstance(weight, Tensor) else isinstance(weight, Real)):
        raise FedbenchError(f"A Teacher's weight must be one number, of shape (), not {_described(weight)}.")
