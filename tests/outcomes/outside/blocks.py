"""A further design, as a user would write it: each repeat tests one block of neighbouring rows."""

from dataclasses import dataclass

import numpy as np

import fedbench


@dataclass(frozen=True)
class Blocks(fedbench.Design):
    count: int = 5

    @property
    def uncertainty(self):
        return fedbench.ResampledT(1 / self.count)

    def split(self, silo, index, seed, repeats):
        size = index.size // self.count
        turned = np.stack([np.roll(np.arange(index.size, dtype=np.int32), -size * repeat) for repeat in repeats])
        return fedbench.Split(train=turned[:, size:], test=turned[:, :size])
