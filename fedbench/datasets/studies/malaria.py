"""`malaria`: severe falciparum malaria, by country."""

from fedbench.datasets.base import Card
from fedbench.datasets.studies.assembly import OWN_COLUMNS, binary, by_site, number, slug, titled, yes_or_no
from fedbench.datasets.studies.sources import NO_DATA_TERMS, on_github, r_object
from fedbench.datasets.tabular import TabularDataset

FILE = on_github(
    "malaria",
    "Stije/SevereMalariaAnalysis",
    "0b018099580758d6a00bc7782676987dade6a7da",
    "RData/Data.RData",
    "2745efdee1d7f982c38b81cb350db059ac530e25cec9ba936dbf269508a429d0",
)
REMOTES = (FILE,)
AFRICA = ("Congo", "Ghana", "Kenya", "Mozambique", "Nigeria", "Rwanda", "Tanzania", "The Gambia", "Uganda")
ASIA = ("Bangladesh", "India", "Indonesia", "Myanmar", "Thailand", "Vietnam")

CARD = Card(
    name="malaria",
    title="Severe malaria in 15 countries",
    summary="9,040 real patients of six studies, of whom 1,190 died. The label is death. The laboratory tests differ.",
    source="Leopold et al. 2019, PLoS Medicine 16:e1002858. The file is the authors' own.",
    terms=f"Their repository is under GPL-3. {NO_DATA_TERMS}",
    silos=titled((*AFRICA, *ASIA)),
    notes=(
        OWN_COLUMNS,
        "Only Bangladesh, Thailand and Vietnam have lactate and creatinine, and four countries lack bicarbonate.",
        "The file has no pulmonary oedema in Africa. As in the paper, it is taken as not recorded there.",
        "The time to death and transfusion are left out, because they come after admission.",
    ),
)


def load() -> TabularDataset:
    table = r_object(FILE, "m")
    features = [
        number("age", table.AgeInYear, "years"),
        yes_or_no("coma", table.coma),
        yes_or_no("shock", table.shock, "0", "1"),
        yes_or_no("seizures", table.convulsions, "0", "1"),
        yes_or_no("pulmonary_oedema", table.poedema.where(table.continent == "Asia"), "0", "1"),
        number("haematocrit", table.HCT, "%"),
        number("parasitaemia", table.LPAR_pct, "log10 of %"),
        number("base_deficit", table.BD, "mEq/L"),
        number("bicarbonate", table.bicarbonate, "mmol/L"),
        number("respiratory_rate", table.rr, "breaths a minute"),
        number("lactate", table.lactate, "mmol/L"),
        number("urea_nitrogen", table.BUN, "mg/dL"),
        number("creatinine", table.creatinine, "µmol/L"),
        yes_or_no("hypoglycaemia", table.hypoglycaemia),
        yes_or_no("artemisinin", table.drug_AS),
    ]
    return by_site(CARD, table.country.astype(str).map(slug), features, binary(table.outcome))
