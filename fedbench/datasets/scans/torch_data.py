"""Preprocessed studies as a torch dataset."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from fedbench.datasets.scans.preprocessing import Volume


@dataclass(eq=False)
class VolumeDataset(torch.utils.data.Dataset):
    """Items hold `image`, (3, z, y, x) float32, `label`, (1, z, y, x) uint8, and the `case` name."""

    volumes: Mapping[str, Volume]
    cases: tuple[str, ...]
    transform: Callable[[dict], Any] | None = None

    def __len__(self) -> int:
        return len(self.cases)

    def __getitem__(self, index: int) -> Any:
        case = self.cases[index]
        volume = self.volumes[case]
        item = {"image": torch.from_numpy(volume.image), "label": torch.from_numpy(volume.mask[None]), "case": case}
        return self.transform(item) if self.transform else item
