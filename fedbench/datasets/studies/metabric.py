"""`metabric`: breast cancer survival in five cohorts."""

import pandas as pd

from fedbench.datasets.base import Card
from fedbench.datasets.fetch import fetch
from fedbench.datasets.studies.assembly import OWN_COLUMNS, by_site, coded, number, survival, titled
from fedbench.datasets.studies.sources import on_github
from fedbench.datasets.tabular import TabularDataset

FILE = on_github(
    "metabric",
    "s-vivci/BRCASurvivalAnalysis",
    "4b5e95dd8843027298fcb7ee5232218b918a9a5f",
    "brca_metabric_clinical_data.tsv",
    "bfa894af00c08907c19f1ab549c89d625981a31b4dd737a313e0a32caff237ee",
)
REMOTES = (FILE,)
_SUBTYPES = {name: name for name in ("LumA", "LumB", "Her2", "Basal", "Normal", "claudin-low")}

CARD = Card(
    name="metabric",
    title="Breast cancer survival in 5 cohorts",
    summary="1,980 real patients of METABRIC. The outcome is the time to death, in months.",
    source="Curtis et al. 2012, Nature 486:346. The file is a third party's export from cBioPortal.",
    terms="The Open Database License (ODbL). Credit METABRIC and cBioPortal. No further terms were seen.",
    silos=titled(f"Cohort {cohort}" for cohort in range(1, 6)),
    notes=(
        OWN_COLUMNS,
        "Cohort 4 has no stage, and cohort 5 has it for 26 of 170 patients. A stage of 0 is kept as it is.",
        "Left out: 528 patients with no follow-up, one with no molecular profile, and the columns of relapse and "
        "vital status, which are outcomes.",
    ),
)


def load() -> TabularDataset:
    from fedbench.outcomes.survival import Survival

    table = pd.read_csv(fetch(FILE), sep="\t").dropna(subset=["Overall Survival Status", "PR Status"])
    status = {"Negative": "negative", "Positive": "positive"}
    features = [
        number("age", table["Age at Diagnosis"], "years"),
        *(coded(marker.lower(), table[f"{marker} Status"], status) for marker in ("ER", "PR", "HER2")),
        number("grade", table["Neoplasm Histologic Grade"], "1 to 3"),
        number("positive_nodes", table["Lymph nodes examined positive"]),
        number("size", table["Tumor Size"], "mm"),
        number("stage", table["Tumor Stage"], "0 to 4"),
        coded("subtype", table["Pam50 + Claudin-low subtype"], _SUBTYPES | {"NC": None}),
    ]
    targets = survival(table["Overall Survival (Months)"], table["Overall Survival Status"] == "1:DECEASED")
    return by_site(CARD, "cohort-" + table.Cohort.astype(int).astype(str), features, targets, Survival())
