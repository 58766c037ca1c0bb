"""Patients as matrices of numbers, for models that fedbench does not train."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from fedbench.columns import Column, as_numbers
from fedbench.data.features import apply_features
from fedbench.data.tables import Tables


def model_inputs(tables: Tables, silos: Sequence[str], columns: Sequence[Column]) -> pd.DataFrame:
    """The silos' patients, end to end, in the benchmark's model columns if it has any, and otherwise in `columns`.

    There, each level has an indicator, and a column that is ever unknown has a flag. Unknown values stay NaN.
    """
    dataset = tables.dataset
    patients = pd.concat([dataset[silo] for silo in silos], ignore_index=True)
    if tables.features is not None:
        return apply_features(tables.features, patients, dataset.all_columns)
    names, parts = [], []
    for column, values in zip(columns, as_numbers(patients, tuple(columns)).T, strict=True):
        unknown = np.isnan(values)
        if column.kind == "numeric":
            names.append(column.name)
            parts.append(values)
        else:
            names += [f"{column.name}={level}" for level in column.levels]
            parts += [np.where(unknown, np.nan, values == code) for code in range(len(column.levels))]
        # Judged over all silos that have the column, so that each of them gets the same width.
        holders = [frame[column.name] for frame in dataset.values() if column.name in frame]
        if unknown.any() or any(held.isna().any() for held in holders):
            names.append(f"{column.name} unknown")
            parts.append(unknown)
    return pd.DataFrame(np.array(parts, float).reshape(len(parts), len(patients)).T, columns=names)


def filled(inputs: pd.DataFrame, training: np.ndarray) -> pd.DataFrame:
    """Unknown values take the mean of the training rows, given as positions or as a mask."""
    return inputs.fillna(inputs.iloc[training].mean().fillna(0.0))
