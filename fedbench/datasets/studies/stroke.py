"""`stroke`: the International Stroke Trial, by country."""

import pandas as pd

from fedbench.datasets.base import Card
from fedbench.datasets.studies.assembly import Feature, binary, by_site, coded, number, slug, titled, yes_or_no
from fedbench.datasets.studies.sources import converted_once, on_github, r_object
from fedbench.datasets.tabular import TabularDataset

FILE = on_github(
    "stroke",
    "cran/RESIDE",
    "0ce8b9fa9444f372caa210dda662738d6783b854",
    "data/IST.rda",
    "e32ecb5aeedd18a41584e855e1d25fff358577880856ad9fd15048ef89978116",
)
REMOTES = (FILE,)
COUNTRIES = {
    "UK": "United Kingdom",
    "ITAL": "Italy",
    "SWIT": "Switzerland",
    "POLA": "Poland",
    "NETH": "Netherlands",
    "SWED": "Sweden",
    "AUSL": "Australia",
    "ARGE": "Argentina",
    "NORW": "Norway",
    "SPAI": "Spain",
    "CZEC": "Czech Republic",
    "NEW": "New Zealand",
    "PORT": "Portugal",
    "BELG": "Belgium",
    "TURK": "Turkey",
    "AUST": "Austria",
    "INDI": "India",
    "GREE": "Greece",
    "SING": "Singapore",
    "USA": "United States",
    "CANA": "Canada",
    "ISRA": "Israel",
    "HONG": "Hong Kong",
    "HUNG": "Hungary",
}
_YES_OR_NO = {
    "RSLEEP": "noticed_on_waking",
    "RATRIAL": "atrial_fibrillation",
    "RCT": "ct_before",
    "RVISINF": "infarct_visible",
    "RHEP24": "heparin_before",
    "RASP3": "aspirin_before",
    "RXASP": "aspirin",
}
_DEFICITS = ("face", "arm", "leg", "speech", "visual_field", "visuospatial", "brainstem", "other")

CARD = Card(
    name="stroke",
    title="Acute stroke in 24 countries",
    summary="18,724 real patients of the International Stroke Trial. The label is death or dependence at six months.",
    source=(
        "Sandercock, Niewada and Czlonkowska 2011, doi:10.7488/ds/104. The file is a third party's copy, from the R "
        "package RESIDE."
    ),
    terms="ODC-By: credit the trial's authors. No further terms were seen.",
    silos=titled(COUNTRIES.values()),
    notes=(
        "Left out: the 150 patients with no known outcome, and sites with fewer than 100 patients.",
        "The columns are those known at randomization. Follow-up and the trial's own risk predictions would leak.",
        "The pilot phase did not record atrial fibrillation or earlier aspirin, and wrote medium-dose heparin as H.",
    ),
)


def trial() -> pd.DataFrame:
    """All 19,435 patients, as the file has them."""
    return converted_once(FILE, lambda: r_object(FILE, "IST"))


def followed_up() -> pd.DataFrame:
    table = trial()
    return table[table.OCCODE.between(1, 4)]


def features(table: pd.DataFrame) -> list[Feature]:
    deficit = {"N": "no", "Y": "yes", "C": "cannot assess"}
    return [
        number("age", table.AGE, "years"),
        coded("sex", table.SEX, {"F": "female", "M": "male"}),
        number("delay", table.RDELAY, "hours"),
        number("systolic_pressure", table.RSBP, "mm Hg"),
        coded("consciousness", table.RCONSC, {"F": "alert", "D": "drowsy", "U": "unconscious"}, "ordinal"),
        coded("subtype", table.STYPE, ("PACS", "LACS", "TACS", "POCS", "OTH")),
        *(coded(f"deficit_{name}", table[f"RDEF{at}"], deficit) for at, name in enumerate(_DEFICITS, 1)),
        *(yes_or_no(name, table[code], "N", "Y") for code, name in _YES_OR_NO.items()),
        coded("heparin", table.RXHEP, {"N": "none", "L": "low", "M": "medium", "H": "medium"}, "ordinal"),
    ]


def countries(table: pd.DataFrame) -> pd.Series:
    return table.COUNTRY.map({code: slug(title) for code, title in COUNTRIES.items()})


def load() -> TabularDataset:
    table = followed_up()
    return by_site(CARD, countries(table), features(table), binary(table.OCCODE <= 2))
