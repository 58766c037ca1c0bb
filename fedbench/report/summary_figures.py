"""A dataset's summary, for reading."""

import pandas as pd


def rounded(summary: pd.DataFrame) -> pd.DataFrame:
    """Means and medians to five digits, whatever their unit. Counts stay whole."""
    return summary.assign(
        **{str(name): values.map("{:.5g}".format) for name, values in summary.select_dtypes(float).items()}
    )
