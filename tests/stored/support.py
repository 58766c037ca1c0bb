import json

import numpy as np
import pandas as pd

CELL = ["method", "arm", "repeat", "silo", "metric"]


def read_json(path):
    return json.loads(path.read_text("utf-8"))


def assert_has_scores(found, stored):
    """Every score in the file `stored` is among `found`, which may have more series and metrics."""
    expected = pd.read_parquet(stored).set_index(CELL)["value"]
    assert expected.notna().any()
    np.testing.assert_allclose(found.set_index(CELL)["value"].loc[expected.index], expected, rtol=1e-6, atol=1e-6)


def times_of_change(folder, pattern):
    found = {path: path.stat().st_mtime_ns for path in folder.rglob(pattern)}
    assert found
    return found
