"""`heart`: FLamby's ten columns, its 740 complete rows, and its fixed split."""

import numpy as np

from fedbench.datasets.base import Card, SiloCard
from fedbench.datasets.heart import source
from fedbench.datasets.tabular import TabularDataset
from fedbench.reading.steps import Require

TRAIN_SHARE = 0.66
SPLIT_SEED = 43
COLUMNS = tuple(column for column in source.COLUMNS if column.name not in ("slope", "ca", "thal"))
_NOTES = {
    "cleveland": ("All 303 patients are complete.",),
    "hungary": ("33 of 294 patients are left out as incomplete.",),
    "switzerland": (
        "77 of 123 patients are left out as incomplete.",
        "One patient is negative, and falls among the test rows, so training sees positives only.",
        "Cholesterol is 0 throughout.",
    ),
    "long-beach": ("70 of 200 patients are left out as incomplete.",),
}

CARD = Card(
    name="heart",
    title="Heart disease in four hospitals, as FLamby prepares it",
    summary="740 real patients with ten columns in common. The label is any narrowing of a major vessel (num > 0).",
    source=source.SOURCE,
    terms=source.TERMS,
    silos={silo: SiloCard(title, notes=_NOTES[silo]) for silo, title in source.HOSPITALS.items()},
    notes=(
        "slope, ca and thal are dropped, and then every incomplete row.",
        "A cholesterol of 0 means that it was not measured. It stays a number here, as in FLamby.",
    ),
)
REMOTES = tuple(source.FILES.values())


def load() -> TabularDataset:
    complete = Require(tuple(column.name for column in COLUMNS))
    frames = {silo: source.read(silo, COLUMNS, complete) for silo in source.FILES}
    return TabularDataset(CARD, frames, dict.fromkeys(frames, COLUMNS))


def flamby_split(silo: str, labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The positions of a hospital's training rows and test rows, both in file order."""
    from sklearn.model_selection import train_test_split

    train, test = train_test_split(
        np.arange(len(labels), dtype=np.int32),
        train_size=TRAIN_SHARE,
        test_size=1.0 - TRAIN_SHARE,
        random_state=SPLIT_SEED,
        # A single negative patient cannot be stratified.
        stratify=None if silo == "switzerland" else labels,
    )
    return np.sort(train), np.sort(test)
