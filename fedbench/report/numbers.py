"""Numbers as table text. What is undefined is left blank."""

import math

import pandas as pd

from fedbench.metrics.intervals import Interval


def fixed(value: float | None, decimals: int = 2, *, signed: bool = False) -> str:
    if value is None or math.isnan(value):
        return ""
    # A small difference gets up to three more digits, because its sign says whether an interval holds 0.
    if signed:
        decimals = next((more for more in range(decimals, decimals + 4) if round(value, more)), decimals)
    rounded = round(value, decimals) + 0.0
    return f"{rounded:{'+' if signed and rounded else ''}.{decimals}f}"


def digits(value: float, count: int = 4) -> str:
    """`count` significant ones, for figures of any size."""
    return (
        "" if math.isnan(value) else f"{value:,.0f}" if 10**count <= abs(value) < 1e12 else f"{value + 0.0:.{count}g}"
    )


def significant(frame: pd.DataFrame) -> pd.DataFrame:
    return frame.apply(lambda column: column.map(digits) if column.dtype.kind == "f" else column)


def with_interval(interval: Interval, scale: float = 1.0, decimals: int = 2) -> str:
    """A difference, such as `+0.31 [-0.10, +0.72]`."""
    estimate, low, high = (fixed(scale * value, decimals, signed=True) for value in vars(interval).values())
    return f"{estimate} [{low}, {high}]" if low else estimate


def size_text(count: float) -> str:
    """Bytes to two or three digits, such as `1.1 MB`."""
    for unit, size in {"GB": 1e9, "MB": 1e6, "kB": 1e3}.items():
        if count >= size:
            return f"{count / size:.{int(count < 10 * size)}f} {unit}"
    return f"{count:.0f} bytes"
