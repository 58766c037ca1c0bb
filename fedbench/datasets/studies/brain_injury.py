"""`brain-injury`: traumatic brain injury in the studies of IMPACT."""

from fedbench.datasets.base import Card
from fedbench.datasets.studies.assembly import binary, by_site, coded, number, slug, titled, yes_or_no
from fedbench.datasets.studies.sources import NO_DATA_TERMS, on_github, r_object
from fedbench.datasets.tabular import TabularDataset

FILE = on_github(
    "brain-injury",
    "cran/metamisc",
    "d0bb31976b9999e2b326d2ff5f23619c91b6108a",
    "data/impact.rda",
    "8f2e15a1ffe4fe0090148ec21631043e95c526a40da3581511f276abe8de3dcd",
)
REMOTES = (FILE,)
_TRIALS = ("TINT", "TIUS", "SLIN", "SAP", "PEG", "HIT I", "HIT II", "SKB", "CSTAT", "PHARMOS", "NABIS")
_SURVEYS = ("UK4", "TCDB", "EBIC", "APOE")

CARD = Card(
    name="brain-injury",
    title="Traumatic brain injury in 15 studies",
    summary="11,022 real patients of IMPACT. Each site is a study, and the label is death within six months.",
    source="Steyerberg et al. 2019, Statistics in Medicine 38:4290. The file is from a co-author's package, metamisc.",
    terms=f"The package is under GPL-3. {NO_DATA_TERMS}",
    silos=titled((*_TRIALS, *_SURVEYS)),
    notes=("The authors imputed gaps across all studies, so the sites' columns share a little information.",),
)


def load() -> TabularDataset:
    table = r_object(FILE, "impact")
    features = [
        number("age", table.age, "years"),
        coded("motor_score", table.motor_score, ("5/6", "4", "3", "1/2"), "ordinal"),
        coded("reacting_pupils", table.pupil, {"Both": "both", "One": "one", "None": "neither"}, "ordinal"),
        coded("ct_class", table.ct, ("I/II", "III", "IV/V")),
        yes_or_no("hypoxia", table.hypox),
        yes_or_no("hypotension", table.hypots),
        yes_or_no("subarachnoid_haemorrhage", table.tsah),
        yes_or_no("epidural_haematoma", table.edh),
    ]
    return by_site(CARD, table["name"].astype(str).map(slug), features, binary(table.mort))
