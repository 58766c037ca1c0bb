"""Turning a table's raw values into the columns of a model."""

from collections.abc import Callable, Mapping

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from fedbench.columns import Column, as_numbers
from fedbench.user_code.blame import blamed_on_user
from fedbench.utils.errors import FedbenchError

Features = Callable[[Mapping[str, Tensor]], Mapping[str, Tensor]]
"""One patient's model columns, from that patient's raw values."""

Encoder = Callable[[tuple[Column, ...]], Features]
"""The features that turn any table with these columns into numbers."""


def model_columns(features: Features | None, raw: tuple[Column, ...]) -> tuple[Column, ...]:
    """Return the columns that the model gets. No patient is read, so a server can know them."""
    return raw if features is None else tuple(map(Column, _applied(features, np.ones((1, len(raw))), raw)))


def apply_features(features: Features, frame: pd.DataFrame, raw: tuple[Column, ...]) -> pd.DataFrame:
    columns = _applied(features, as_numbers(frame, raw), raw)
    values = torch.stack([part.double() for part in columns.values()], 1).numpy()
    if broken := [name for name, finite in zip(columns, np.isfinite(values).all(0), strict=True) if not finite]:
        raise FedbenchError(f"features gave NaN or infinity in {', '.join(broken)}.")
    return pd.DataFrame(values, columns=list(columns))


def _applied(features: Features, values: np.ndarray, raw: tuple[Column, ...]) -> Mapping[str, Tensor]:
    """vmap shows `features` one patient at a time, so that it cannot learn from test rows or from other silos."""
    patients = dict(zip((column.name for column in raw), torch.from_numpy(values).T, strict=True))
    with blamed_on_user():
        # vmap takes the repr of a nameless callable once for each output, which is quadratic in a table's width.
        columns = torch.func.vmap(lambda patient: features(patient))(patients)
    if not isinstance(columns, Mapping) or not columns or any(part.ndim != 1 for part in columns.values()):
        raise FedbenchError("features must return a dict with one number for each of its columns.")
    return columns
