"""`tcga-brca`: FLamby's survival task, with its 39 columns, six regions and one split."""

import numpy as np
import pandas as pd

from fedbench.datasets.base import Card
from fedbench.datasets.fetch import fetch
from fedbench.datasets.studies.assembly import by_site, number, slug, survival, titled
from fedbench.datasets.studies.sources import TCGA_TERMS, on_github
from fedbench.datasets.tabular import TabularDataset

_PLACE = ("tcga-brca", "owkin/FLamby", "edacf54d5211520583b0133d55ac39b6fda8324b")
_FOLDER = "flamby/datasets/fed_tcga_brca"
TABLE = on_github(*_PLACE, f"{_FOLDER}/brca.csv", "07cb53423f7d579d33cfdbf2cba57b2aee75318b85866c68ce39a75b1f1ba020")
SPLIT = on_github(
    *_PLACE,
    f"{_FOLDER}/dataset_creation_scripts/train_test_split.csv",
    "1249c6543a4060ff0fdaf8510fc37017755836db6c9fc5e6af96057c36510990",
)
REMOTES = (TABLE, SPLIT)
_REGIONS = [f"Region {region}" for region in range(6)]

CARD = Card(
    name="tcga-brca",
    title="Breast cancer survival in 6 regions, as FLamby has it",
    summary="1,088 real patients of The Cancer Genome Atlas. The outcome is the time to death, in days.",
    source="Liu et al. 2018, Cell 173:400. The files are FLamby's (Ogier du Terrail et al. 2022).",
    terms=TCGA_TERMS,
    silos=titled(_REGIONS),
    notes=(
        "The regions have FLamby's numbers. Eight patients that it gives no region are left out.",
        "Its test sets hold 14, 4, 8, 3, 2 and 1 deaths. That serves to reproduce its figures, and is too few to rank.",
        "The last region's one death gives it a C-index of 1. So means on this split are higher than on random ones.",
    ),
)


def _table() -> pd.DataFrame:
    """Each region's training rows come before its test rows."""
    table = pd.read_csv(fetch(TABLE)).merge(pd.read_csv(fetch(SPLIT)), on="pid", validate="one_to_one")
    table = table.sort_values("fold", ascending=False, kind="stable")
    return table.assign(site=table.fold2.str[-1].astype(int).map(lambda region: slug(_REGIONS[region])))


def is_tested(silo: str) -> np.ndarray:
    """Return a mask of the region's rows that FLamby tests on."""
    table = _table()
    return (table.fold[table.site == silo] == "test").to_numpy()


def load() -> TabularDataset:
    from fedbench.outcomes.survival import Survival

    table = _table()
    features = [number(name, table[name]) for name in table.columns[1:40]]
    return by_site(CARD, table.site, features, survival(table["T"], table["E"]), Survival())
