"""Reading the authors' releases, which are pickled pandas frames."""

import pickle
from pathlib import Path
from typing import Any

import pandas as pd

from fedbench.columns import LABEL, Column
from fedbench.datasets.base import Card
from fedbench.datasets.fetch import Remote, fetch
from fedbench.datasets.studies.sources import converted_once
from fedbench.datasets.tabular import TabularDataset
from fedbench.utils.errors import FedbenchError

COLUMNS = (Column("age", unit="years"), Column("psa", unit="ng/ml"), Column("volume", unit="ml"), Column("pirads"))
CACHE_VERSION = 1

_RENAMED = {"age": "age", "PSA": "psa", "PV": "volume", "PIRADS": "pirads", "sig_cancer": LABEL}
_ALLOWED = {
    ("builtins", "slice"),
    ("numpy", "dtype"),
    ("numpy", "ndarray"),
    ("numpy._core.multiarray", "_reconstruct"),
    ("pandas._libs.internals", "_unpickle_block"),
    ("pandas.core.frame", "DataFrame"),
    ("pandas.core.indexes.base", "Index"),
    ("pandas.core.indexes.base", "_new_Index"),
    ("pandas.core.indexes.range", "RangeIndex"),
    ("pandas.core.internals.managers", "BlockManager"),
}


class _FramesOnly(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        # NumPy 2 renamed the module, and one release predates that.
        module = module.replace("numpy.core.", "numpy._core.")
        if (module, name) not in _ALLOWED:
            raise FedbenchError(f"The pickle asks for {module}.{name}, which is no part of a table. It was not run.")
        return super().find_class(module, name)


def read_pickle(path: Path) -> pd.DataFrame:
    """All patients in the release's row order, which the splits depend on, with their cohort's `key`."""
    with path.open("rb") as file:
        frames = _FramesOnly(file).load()
    table = pd.concat([frame.assign(key=key) for key, frame in frames.items()], ignore_index=True)
    return table.rename(columns=_RENAMED)[["key", *_RENAMED.values()]].astype({"pirads": "int64", LABEL: "int64"})


def read_release(remote: Remote) -> dict[str, pd.DataFrame]:
    """The release's cohorts by key. The verified pickle is converted once, and read as Parquet from then on."""
    name = f"cohorts-{remote.sha256[:12]}-v{CACHE_VERSION}.parquet"
    table = converted_once(remote, lambda: read_pickle(fetch(remote)), name)
    return {str(key): rows.drop(columns="key").reset_index(drop=True) for key, rows in table.groupby("key", sort=False)}


def as_dataset(card: Card, frames: dict[str, pd.DataFrame]) -> TabularDataset:
    return TabularDataset(card, {silo: frames[silo] for silo in card.silos}, dict.fromkeys(card.silos, COLUMNS))
