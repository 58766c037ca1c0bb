"""A table from a pickle of pandas 0.25, read without running any of pandas or of the file's own choosing."""

import pickle
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from fedbench.utils.errors import FedbenchError


class _Inert:
    """A stand-in for a class or a function, which only keeps what it is given."""

    def __init__(self, *arguments: Any) -> None:
        self.arguments = arguments

    def __setstate__(self, state: Any) -> None:
        self.state = state


_ALLOWED = {
    "numpy.core.multiarray._reconstruct": np.empty(0).__reduce__()[0],
    "numpy.ndarray": np.ndarray,
    "numpy.dtype": np.dtype,
} | dict.fromkeys(
    (
        "builtins.slice",
        "pandas.core.frame.DataFrame",
        "pandas.core.indexes.base.Index",
        "pandas.core.indexes.base._new_Index",
        "pandas.core.indexes.range.RangeIndex",
        "pandas.core.internals.managers.BlockManager",
    ),
    _Inert,
)


class _Restricted(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if (wanted := f"{module}.{name}") not in _ALLOWED:
            raise FedbenchError(f"The pickle asks for {wanted}, which a plain table does not need. It was not loaded.")
        return _ALLOWED[wanted]


def read_pickled_frame(path: Path) -> pd.DataFrame:
    with path.open("rb") as file:
        _, blocks, headers, _ = _Restricted(file).load().state["_data"].state
    columns: dict[str, np.ndarray] = {}
    for block, header in zip(blocks, headers, strict=True):
        columns |= dict(zip(header.arguments[1]["data"], block, strict=True))
    return pd.DataFrame(columns)
