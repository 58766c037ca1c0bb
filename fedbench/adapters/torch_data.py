"""A silo as a torch dataset, with the arguments of FLamby's datasets."""

import numpy as np
import torch
from torch import Tensor

from fedbench.adapters.frames import data_kind, is_training, table_benchmark
from fedbench.columns import as_numbers
from fedbench.data.matrices import filled, model_inputs
from fedbench.engine.benchmark import Benchmark
from fedbench.utils.errors import FedbenchError


class SiloDataset(torch.utils.data.Dataset):
    """Items are `(x, y)` in float32, of shapes (len(columns),) and (len(targets),), in the order of the silo's rows.

    As in FLamby, a class is instead one integer, its position, and survival is (event, time). An unknown label is NaN.

    `center` is a silo's name or number. `pooled` takes every silo instead. `normalize` standardizes by the training
    rows of that silo, or of the pool. `repeat` chooses among the benchmark's splits. Where silos differ in their
    columns, each has those common to all, unless `own_columns` is set.
    """

    def __init__(
        self,
        benchmark: str | Benchmark,
        center: int | str = 0,
        train: bool = True,
        pooled: bool = False,
        *,
        normalize: bool = True,
        repeat: int = 0,
        own_columns: bool = False,
    ) -> None:
        found = table_benchmark(benchmark)
        dataset = found.dataset
        if not isinstance(center, str):
            if not 0 <= center < len(dataset):
                raise FedbenchError(f"center must be a silo's name, or from 0 to {len(dataset) - 1}, not {center}.")
            center = found.silos[center]
        self.silos = found.silos if pooled else tuple(dataset.select(center))
        columns = dataset.select(*self.silos).all_columns if own_columns else dataset.common_columns
        if not columns:
            raise FedbenchError(f"The silos of {found.name} have no column in common. Pass own_columns=True.")
        training = np.concatenate([is_training(found, silo, repeat) for silo in self.silos])
        inputs = filled(model_inputs(found.tables, self.silos, columns), training)
        if normalize:
            known = inputs[training]
            inputs = (inputs - known.mean()) / known.std().where(known.max() > known.min(), 1.0)
        targets = found.outcome.columns[:: -1 if found.outcome.name == "survival" else 1]
        values = np.concatenate([as_numbers(dataset[silo], targets) for silo in self.silos])
        taken = training if train else ~training
        self.columns = tuple(inputs.columns)
        self.targets = tuple(column.name for column in targets)
        self.synthetic = data_kind(found) == "synthetic"
        self.x = torch.tensor(inputs.to_numpy()[taken], dtype=torch.float32)
        self.y = torch.tensor(values[taken], dtype=torch.float32)
        if found.outcome.name == "classes":
            self.y = self.y[:, 0].long()

    def __len__(self) -> int:
        return len(self.y)

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        return self.x[index], self.y[index]
