"""`immunotherapy`: response to immune checkpoint blockade, in the cohorts of LORIS."""

import pandas as pd

from fedbench.datasets.base import Card
from fedbench.datasets.fetch import fetch
from fedbench.datasets.studies.assembly import OWN_COLUMNS, binary, by_site, coded, number, slug, titled, yes_or_no
from fedbench.datasets.studies.sources import NO_DATA_TERMS, on_github
from fedbench.datasets.tabular import TabularDataset

FILE = on_github(
    "immunotherapy",
    "rootchang/LORIS",
    "eb87300f2dc6287bdf0e4404e662db0dbd421c4b",
    "02.Input/AllData.xlsx",
    "d7ad5c4aeb1033d9b36e520d63acfd8efdc5f6e3f5d52ae0f9abf0d6fe922218",
)
REMOTES = (FILE,)
_SHEETS = {
    "Chowell_train": "Chowell",
    "Chowell_test": "Chowell",
    "MSK1": "MSK1",
    "MSK2": "MSK2",
    "Shim_NSCLC": "Shim",
    "Vanguri_NSCLC": "Vanguri",
    "Ravi_NSCLC": "Ravi",
    "Pradat_panCancer": "Pradat",
}

CARD = Card(
    name="immunotherapy",
    title="Response to immunotherapy in 7 cohorts",
    summary="2,846 real patients with 18 kinds of cancer. The label is a response to immune checkpoint blockade.",
    source="Chang et al. 2024, Nature Cancer 5:1158. The file is the authors' own.",
    terms=f"Their repository is under GPL-3. {NO_DATA_TERMS}",
    silos=titled(_SHEETS.values()),
    notes=(
        OWN_COLUMNS,
        "In Ravi, albumin and the neutrophil-lymphocyte ratio are one filled-in value each, so it lacks both.",
        "Left out: Kato, which has only 35 patients, the untreated cohort, and the columns of survival.",
        "Several cohorts come from one hospital, and whether they share patients cannot be checked.",
    ),
)


def load() -> TabularDataset:
    sheets = pd.read_excel(fetch(FILE), list(_SHEETS), engine="calamine")
    table = pd.concat([sheets[name].assign(site=slug(site)) for name, site in _SHEETS.items()], ignore_index=True)
    measured = table.site != "ravi"
    features = [
        number("mutational_burden", table.TMB, "mutations a megabase"),
        yes_or_no("previous_therapy", table.Systemic_therapy_history),
        number("albumin", table.Albumin.where(measured), "g/dL"),
        number("neutrophil_lymphocyte_ratio", table.NLR.where(measured)),
        number("age", table.Age, "years"),
        coded("cancer", table.CancerType, ["NSCLC", *sorted(set(table.CancerType) - {"NSCLC"})]),
        number("pd_l1", table["PDL1_TPS(%)"], "% of tumour cells"),
    ]
    return by_site(CARD, table.site, features, binary(table.Response))
