"""A centre's detection maps or labels in one small Parquet file: a row for each run of equal voxels, in C order.

Its metadata lists every case with the shape of its map, so that a case without candidates is not a missing one.
"""

import json
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from fedbench.datasets.scans.studies import Study
from fedbench.datasets.scans.volumes import Grid
from fedbench.metrics.lesion import Cohort, score_cases
from fedbench.utils.errors import FedbenchError, listed
from fedbench.utils.files import atomic_file

FORMAT = "1"
MAX_RUNS = 20_000_000
_SCHEMA = pa.schema({"case": pa.int32(), "start": pa.int32(), "length": pa.int32(), "confidence": pa.float32()})


def write_detections(path: Path, maps: Iterable[tuple[str, np.ndarray]], *, synthetic: bool) -> None:
    """Write detection maps as Parquet. `case` is a position in the metadata's list. One map is in memory at a time."""
    shapes: dict[str, tuple[int, ...]] = {}
    tables = []
    for name, detections in maps:
        flat = detections.astype(np.float32).ravel()
        starts = np.r_[0, np.flatnonzero(flat[1:] != flat[:-1]) + 1]
        lengths, filled = np.diff(starts, append=flat.size), flat[starts] != 0
        columns = [np.full(filled.sum(), len(shapes)), starts[filled], lengths[filled], flat[starts[filled]]]
        tables.append(pa.table(columns, schema=_SCHEMA))
        shapes[name] = detections.shape
        if sum(map(len, tables)) > MAX_RUNS:
            raise FedbenchError(f"The detection maps hold over {MAX_RUNS:,} runs of equal voxels, the limit.")
    notes = {"format": FORMAT, "data": "synthetic" if synthetic else "real", "shapes": json.dumps(shapes)}
    table = pa.concat_tables(tables).replace_schema_metadata(notes)
    with atomic_file(path) as scratch:
        encoding = {"start": "DELTA_BINARY_PACKED"}
        pq.write_table(table, scratch, compression="zstd", use_dictionary=False, column_encoding=encoding)


class Detections:
    """A file that `write_detections` wrote. It may come from a stranger, so nothing in it is taken on trust."""

    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            with pq.ParquetFile(path) as file:
                notes = file.schema_arrow.metadata or {}
                if notes.get(b"format") != FORMAT.encode() or not file.schema_arrow.equals(_SCHEMA):
                    raise FedbenchError(f"{path} does not hold detection maps of format {FORMAT}.")
                if file.metadata.num_rows > MAX_RUNS:
                    raise FedbenchError(f"{path} has more than {MAX_RUNS:,} rows, the limit.")
                self._runs = [column.to_numpy() for column in file.read().columns]
            self.shapes: Mapping[str, tuple[int, ...]] = {
                name: tuple(shape) for name, shape in json.loads(notes[b"shapes"]).items()
            }
        except (pa.ArrowException, OSError, KeyError, ValueError, TypeError, AttributeError) as error:
            raise FedbenchError(f"{path} is missing or damaged. `fedbench import-maps` writes it: {error}") from error
        if (
            any(run.dtype.kind != "i" for run in self._runs[:3])
            or not np.isin(self._runs[0], range(len(self.shapes))).all()
        ):
            raise FedbenchError(f"{path} is damaged: some rows have gaps, or belong to no case.")

    def of(self, case: str, shape: tuple[int, ...]) -> np.ndarray:
        """The case's map, which must have its mask's `shape`."""
        if self.shapes[case] != shape:
            raise FedbenchError(f"{self.path}: {case} has shape {self.shapes[case]}, and its mask {shape}.")
        own = self._runs[0] == list(self.shapes).index(case)
        starts, lengths, confidences = (column[own] for column in self._runs[1:])
        edges = np.c_[starts, starts.astype(np.int64) + lengths].ravel()
        if ((spans := np.diff(edges, prepend=0, append=math.prod(shape))) < 0).any():
            raise FedbenchError(f"{self.path} is damaged: the runs of {case} overlap, or lie outside its volume.")
        values = np.zeros(len(spans), np.float32)
        values[1::2] = confidences
        return values.repeat(spans).reshape(shape)

    def with_masks(self, studies: Sequence[Study]) -> Iterator[tuple[str, np.ndarray, np.ndarray, Grid]]:
        """Yield each study's name, map, mask and grid. The file must cover exactly these studies."""
        if odd := sorted(self.shapes.keys() ^ {study.case for study in studies}):
            raise FedbenchError(f"{self.path} must cover the test studies, and lacks or adds {listed(odd)}.")
        for study in studies:
            mask, grid = study.read_mask()
            yield study.case, self.of(study.case, mask.shape), mask, grid

    def score(self, studies: Sequence[Study]) -> Cohort:
        """Return the lesions' results. This needs the masks, but no images."""
        return score_cases(found[:3] for found in self.with_masks(studies))
