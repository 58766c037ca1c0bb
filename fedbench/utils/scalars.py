"""Numbers as people pass them, made plain, so that equal numbers give the same draws, keys and files."""

from typing import Any

from fedbench.utils.errors import FedbenchError


def plain(value: Any) -> Any:
    """NumPy scalars and tensors with no axes become Python's own values, in tuples and lists too."""
    if type(value) in (str, int):
        return value
    if type(value) in (tuple, list):
        return type(value)(map(plain, value))
    return value.item() if getattr(value, "ndim", None) == 0 else value


def whole(name: str, value: Any) -> int:
    """7, `np.int64(7)` and 7.0 are all 7. `name` is for the message that refuses anything else."""
    value = plain(value)
    if isinstance(value, bool) or not (isinstance(value, int) or (isinstance(value, float) and value.is_integer())):
        raise FedbenchError(f"{name} must be a whole number, not {value!r}.")
    return int(value)


def number(name: str, value: Any) -> float:
    value = plain(value)
    if isinstance(value, bool) or not isinstance(value, int | float):
        raise FedbenchError(f"{name} must be a number, not {value!r}.")
    return value
