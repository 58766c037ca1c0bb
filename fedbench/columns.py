"""A table's columns, as a dataset or an outcome declares them."""

from dataclasses import dataclass
from typing import Literal

import numpy as np
import pandas as pd

LABEL = "label"


@dataclass(frozen=True)
class Column:
    """A feature. Numeric columns hold floats; the others are pandas categoricals of `levels`. Unknown is missing."""

    name: str
    kind: Literal["numeric", "ordinal", "categorical"] = "numeric"
    levels: tuple[str, ...] = ()
    unit: str = ""
    may_be_unknown: bool = False


def as_numbers(frame: pd.DataFrame, columns: tuple[Column, ...]) -> np.ndarray:
    """A (rows, columns) float array: numbers as they are, levels as their position, unknown or absent as NaN."""
    values = np.full((len(frame), len(columns)), np.nan)
    for position, column in enumerate(columns):
        if column.name not in frame:
            continue
        if column.kind == "numeric":
            values[:, position] = frame[column.name].to_numpy(dtype=float, na_value=np.nan)
        else:
            codes = pd.Index(column.levels).get_indexer(frame[column.name])
            values[:, position] = np.where(codes < 0, np.nan, codes)
    return values
