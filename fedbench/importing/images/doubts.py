"""Whether cases can go through one network: a case's geometry beside the usual one."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from fedbench.utils.errors import FedbenchError

# Scanners' pixels differ by a few times. A header in the wrong unit moves them, and the whole field of view, by ten.
_OTHER_PIXELS, _OTHER_FIELD = 7, 5
_THICK = 2
_MOST_SHOWN = 20


@dataclass(frozen=True)
class Geometry:
    shape: Sequence[float]
    spacing: Sequence[float]
    flat: bool
    placed: bool
    """Whether its format says where it lies in space."""
    orientation: str | None = None
    """None if it is not known."""

    @property
    def thick_axis(self) -> int | None:
        """The axis across its slices, if those are clearly thicker than its pixels."""
        return int(np.argmax(self.spacing)) if max(self.spacing) >= _THICK * np.median(self.spacing) else None

    def __str__(self) -> str:
        return " x ".join(f"{step:.3g}" for step in self.spacing[self.flat :])


def typical(cases: Sequence[Geometry]) -> Geometry:
    """Return the case with the median pixel, among those of the commonest kind."""
    kinds = [(case.flat, case.placed, case.orientation) for case in cases]
    commonest = max(dict.fromkeys(kinds), key=kinds.count)
    alike = [case for case, kind in zip(cases, kinds, strict=True) if kind == commonest]
    return sorted(alike, key=lambda case: min(case.spacing))[len(alike) // 2]


def in_another_unit(case: Geometry, usual: Geometry) -> bool:
    def field(one: Geometry) -> float:
        return max(size * step for size, step in zip(one.shape[one.flat :], one.spacing[one.flat :], strict=True))

    pixels, fields = min(case.spacing) / min(usual.spacing), field(case) / field(usual)
    return (pixels >= _OTHER_PIXELS and fields >= _OTHER_FIELD) or (
        pixels <= 1 / _OTHER_PIXELS and fields <= 1 / _OTHER_FIELD
    )


def doubt_about(case: Geometry, usual: Geometry, others: str, settle: str) -> str | None:
    """Return why a case cannot stand beside the usual one, with the remedy.

    `others` is what to call the usual ones, and `settle` says how to give them an orientation.
    """
    if case.flat != usual.flat:
        return f"is {'flat' if case.flat else 'a volume'}, and {others} are not. Leave it out."
    if case.placed != usual.placed and not (case.flat and list(case.spacing) == list(usual.spacing)):
        said = "says" if case.placed else "does not say"
        return f"{said} how it lies in space, unlike {others}. Save it in their format."
    if in_another_unit(case, usual):
        return f"has a spacing of {case}, and {others} have {usual}. Give both in one unit."
    if case.orientation and usual.orientation:
        if case.orientation != usual.orientation:
            return f"has the orientation {case.orientation}, and {others} have {usual.orientation}. {settle}"
    elif not case.flat and len({case.thick_axis, usual.thick_axis} - {None}) > 1:
        remedy = settle if case.placed else "Save it with its axes in their order."
        return f"has a spacing of {case}, and {others} have {usual}, so its axes seem to be in another order. {remedy}"
    return None


def refuse(faults: Sequence[str], cases: int) -> None:
    if faults:
        raise FedbenchError("\n  ".join([f"{len(faults):,} of {cases:,} cases cannot be used:", *faults[:_MOST_SHOWN]]))
