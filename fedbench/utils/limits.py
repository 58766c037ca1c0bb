"""How large a benchmark may be. Each limit is checked before the work that grows with it."""

from fedbench.utils.errors import FedbenchError

MAX_SITES = 1_000
MAX_MODEL_COLUMNS = 2_000


def check_sites(count: int) -> None:
    if count > MAX_SITES:
        raise FedbenchError(f"There are {count:,} sites, and the limit is {MAX_SITES:,}. Merge small ones.")


def check_model_columns(columns: int, outputs: int = 1) -> None:
    """A linear model has a weight for each column and output, and its exact fit grows with the cube of their number."""
    if columns * outputs > MAX_MODEL_COLUMNS:
        each = f" ({columns:,} for each of {outputs} outputs)" if outputs > 1 else ""
        raise FedbenchError(
            f"The model would have {columns * outputs:,} columns{each}, and the limit is {MAX_MODEL_COLUMNS:,}. A "
            "number counts once, a category once for each level after its first, and a column with unknown values "
            "once more. Leave columns out, or merge rare levels."
        )
