"""`tcga-pancancer`: survival with 33 kinds of cancer, by the institution that gave the tissue."""

import pandas as pd

from fedbench.datasets.base import Card, SiloCard
from fedbench.datasets.fetch import fetch
from fedbench.datasets.studies.assembly import OWN_COLUMNS, by_site, coded, number, survival
from fedbench.datasets.studies.sources import TCGA_TERMS, on_github
from fedbench.datasets.tabular import TabularDataset

FILE = on_github(
    "tcga-pancancer",
    "ai4pm/FeatureEngineering",
    "6470a5cd14e3d9044bbcdaa97a3bf43f0ac832fa",
    "TCGA-CDR-SupplementalTableS1.xlsx",
    "4c9f5c814c330a5c6fcc89c8f51c4e38cd175c9bd2dcd9251d8d8c3db6b096eb",
)
REMOTES = (FILE,)
# Every source with 100 patients and 30 deaths under one spelling, and then its other spellings.
SOURCES = {
    "asterand": ("Asterand",),
    "barretos": ("Barretos Cancer Hospital",),
    "cedars-sinai": ("Cedars Sinai",),
    "christiana": ("Christiana Healthcare", "Christiana Care"),
    "duke": ("Duke", "Duke University"),
    "gog": ("Gynecologic Oncology Group",),
    "henry-ford": ("Henry Ford Hospital",),
    "igc": ("International Genomics Consortium", "International Genomics Conosrtium"),
    "ilsbio": ("ILSBio", "ILSBIO", "ILSbio"),
    "indivumed": ("Indivumed",),
    "johns-hopkins": ("Johns Hopkins",),
    "mayo": ("Mayo Clinic - Rochester", "Mayo Clinic Rochester"),
    "md-anderson": ("MD Anderson Cancer Center", "MD Anderson", "University of Texas MD Anderson Cancer Center"),
    "michigan": ("University of Michigan", "University Of Michigan", "Michigan University"),
    "mskcc": ("Memorial Sloan Kettering", "MSKCC", "Memorial Sloan Kettering Cancer Center"),
    "pittsburgh": ("University of Pittsburgh",),
    "roswell-park": ("Roswell Park", "Roswell"),
    "unc": ("University of North Carolina", "UNC"),
    "washington": ("Washington University", "Washington University - St. Louis", "Washington University St. Louis"),
}
_GRADES = {"G1": "low", "G2": "low", "Low Grade": "low", "GB": "low", "G3": "high", "G4": "high", "High Grade": "high"}
_NO_GRADE = dict.fromkeys(("GX", "[Not Available]", "[Unknown]", "[Discrepancy]"))

CARD = Card(
    name="tcga-pancancer",
    title="Cancer survival at 19 institutions",
    summary="6,729 real patients of The Cancer Genome Atlas. The outcome is the time to death, in days.",
    source="Liu et al. 2018, Cell 173:400, table S1. The file is a third party's copy.",
    terms=TCGA_TERMS,
    silos={silo: SiloCard(spellings[0]) for silo, spellings in SOURCES.items()},
    notes=(
        OWN_COLUMNS,
        "21 spellings of a source have 100 patients and 30 deaths, with 6,330 patients in all. MD Anderson and MSKCC "
        "are among them twice. Each institution's spellings are merged, so that no site is in a federation twice.",
        "Left out: redacted patients, those without a day of follow-up, and all columns recorded in follow-up.",
        "The stage is the pathological one, or else the clinical one. Grades 1 and 2 are low, and 3 and 4 high.",
        "Most institutions gave only some kinds of cancer, so site and kind are confounded.",
    ),
)


def followed_up() -> pd.DataFrame:
    """The patients of all sources, each with the `source` as the file spells it."""
    with pd.ExcelFile(fetch(FILE), engine="calamine") as book:
        table = pd.read_excel(book, "TCGA-CDR")
        # One source has the code NA.
        sources = pd.read_excel(book, "TSS_Info", header=2, dtype=str, keep_default_na=False)
    names = dict(zip(sources["TSS Code"], sources["Source Site"], strict=True))
    table = table[table.Redaction.isna() & table.OS.notna() & (table["OS.time"] > 0)]
    return table.assign(source=table.bcr_patient_barcode.str[5:7].map(names))


def _stage(spelled: pd.Series) -> pd.Series:
    return spelled.str.extract(r"^(?:Stage )?(IV|I{1,3})(?:[A-Ca-cS]\d?)?$", expand=False)


def load() -> TabularDataset:
    from fedbench.outcomes.survival import Survival

    table = followed_up()
    sites = table.source.map({spelling: silo for silo, spellings in SOURCES.items() for spelling in spellings})
    table, sites = table[sites.notna()], sites.dropna()
    stage = _stage(table.ajcc_pathologic_tumor_stage).fillna(_stage(table.clinical_stage))
    features = [
        # The commonest kind comes first, because the others are measured from it.
        coded("cancer", table["type"], ["BRCA", *sorted(set(table["type"]) - {"BRCA"})]),
        number("age", table.age_at_initial_pathologic_diagnosis, "years"),
        coded("sex", table.gender, {"FEMALE": "female", "MALE": "male"}),
        coded("stage", stage, ("I", "II", "III", "IV"), "ordinal"),
        coded("grade", table.histological_grade, _GRADES | _NO_GRADE, "ordinal"),
    ]
    return by_site(CARD, sites, features, survival(table["OS.time"], table.OS), Survival())
