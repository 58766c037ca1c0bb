import tempfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays

from fedbench.imaging.detections import Detections, write_detections
from fedbench.utils.errors import FedbenchError

MAPS = arrays(np.float32, array_shapes(min_dims=3, max_dims=3), elements=st.sampled_from([0, 0, 0.25, 1]))


@given(st.lists(MAPS, min_size=1, max_size=3))
def test_maps_come_back_as_they_were(maps):
    with tempfile.TemporaryDirectory() as folder:
        write_detections(
            path := Path(folder, "maps.parquet"), ((str(n), m) for n, m in enumerate(maps)), synthetic=True
        )
        stored = Detections(path)
    for number, original in enumerate(maps):
        np.testing.assert_array_equal(stored.of(str(number), original.shape), original)


@pytest.fixture
def stored(tmp_path):
    write_detections(path := tmp_path / "maps.parquet", [("a", np.eye(3)[None])], synthetic=True)
    return path


@pytest.mark.parametrize(
    ("column", "values"),
    [
        ("start", [0, 0, 8]),
        ("start", [-1, 4, 8]),
        ("length", [1, 1, 2**31 - 1]),
        ("length", [1, None, 1]),
        ("case", [0, 0, 1]),
    ],
)
def test_impossible_runs_are_refused(stored, column, values):
    table = pq.read_table(stored)
    pq.write_table(table.set_column(table.column_names.index(column), column, pa.array(values, pa.int32())), stored)
    with pytest.raises(FedbenchError, match="damaged"):
        Detections(stored).of("a", (1, 3, 3))


def test_other_shapes_formats_and_cut_files_are_refused(stored):
    with pytest.raises(FedbenchError, match="its mask"):
        Detections(stored).of("a", (3, 3, 1))
    pq.write_table(pq.read_table(stored).replace_schema_metadata({"format": "2"}), stored)
    with pytest.raises(FedbenchError, match="format 1"):
        Detections(stored)
    stored.write_bytes(stored.read_bytes()[:50])
    with pytest.raises(FedbenchError, match="damaged"):
        Detections(stored)
