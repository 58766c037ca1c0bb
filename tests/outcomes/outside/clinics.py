"""A further dataset, as another package would offer it under the entry point `fedbench.datasets`."""

import numpy as np
import pandas as pd

import fedbench


def load():
    random, frames = np.random.default_rng(0), {}
    for clinic in ("north", "south"):
        a, b = random.normal(size=(2, 250))
        frames[clinic] = pd.DataFrame(
            {"a": a, "b": b, "label": (3 * a * b + a > random.logistic(size=250)).astype(int)}
        )
    card = fedbench.Card(
        "clinics", "Two clinics", "", "", "", {one: fedbench.SiloCard(one) for one in frames}, (), True
    )
    return fedbench.TabularDataset(card, frames, dict.fromkeys(frames, (fedbench.Column("a"), fedbench.Column("b"))))
