"""The addresses of the studies' files, and a reader for R's."""

import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any
from urllib.parse import quote

import pandas as pd
import pyarrow as pa

from fedbench.datasets.fetch import Remote, fetch
from fedbench.utils.files import atomic_file

CACHE_VERSION = 1
NO_DATA_TERMS = "No separate terms for the data were seen."
TCGA_TERMS = "The Genomic Data Commons' open access: make no attempt to identify anyone. No further terms were seen."


def on_github(dataset: str, repository: str, commit: str, path: str, sha256: str, name: str = "") -> Remote:
    url = f"https://raw.githubusercontent.com/{repository}/{commit}/{quote(path)}"
    return Remote(dataset, name or Path(path).name, (url,), sha256)


def r_object(remote: Remote, name: str) -> Any:
    import rdata

    with warnings.catch_warnings():
        # It warns of R classes that it has no type for, such as Hmisc's labels, and returns their plain values.
        warnings.filterwarnings("ignore", "Missing constructor|Unknown encoding")
        return rdata.read_rda(fetch(remote))[name]


def converted_once(remote: Remote, convert: Callable[[], pd.DataFrame], name: str = "") -> pd.DataFrame:
    """Return the table of a file that is slow to read. It is kept beside the file as Parquet, under `name` if given."""
    path = fetch(remote).with_suffix(f".{remote.sha256[:12]}.v{CACHE_VERSION}.parquet")
    path = path.with_name(name or path.name)
    try:
        return pd.read_parquet(path, page_checksum_verification=True)
    except (OSError, ValueError, pa.ArrowException):
        table = convert()
    with atomic_file(path) as scratch:
        table.to_parquet(scratch, write_page_checksum=True)
    return pd.read_parquet(path)
