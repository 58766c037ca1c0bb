"""`gusto`: myocardial infarction in the regions of GUSTO-I."""

from fedbench.datasets.base import Card
from fedbench.datasets.studies.assembly import binary, by_site, coded, number, titled, yes_or_no
from fedbench.datasets.studies.sources import NO_DATA_TERMS, on_github, r_object
from fedbench.datasets.tabular import TabularDataset

FILE = on_github(
    "gusto",
    "cran/predtools",
    "ea0e17d8db0a4d201406aa0f13fb26b7853e4789",
    "data/gusto.rda",
    "e12bc58730894fa26f31b5b4ea963a878e855d7f2d53e47991cf8bb80b84d8e1",
)
REMOTES = (FILE,)
_ONE_OR_TWO = {
    "htn": "hypertension",
    "pan": "previous_angina",
    "fam": "family_history",
    "prevcvd": "previous_cvd",
    "prevcabg": "previous_bypass",
}

CARD = Card(
    name="gusto",
    title="Myocardial infarction in 16 regions",
    summary="40,830 real patients of the trial GUSTO-I, of whom 2,851 died. The label is death within 30 days.",
    source="The GUSTO Investigators 1993, NEJM 329:673. The file is a third party's, from the R package predtools.",
    terms=f"The package is under the GPL. {NO_DATA_TERMS}",
    silos=titled(f"Region {region}" for region in range(1, 17)),
    notes=(
        "The regions are alike, so this is the control in which personalizing should gain nothing.",
        "Left out: finer codes of place, the time to relief of pain, which comes after treatment, and the columns "
        "that only repeat the Killip class, the infarct's location or the treatment.",
        "Smoking has the file's labels. Its never-smokers are the youngest group, so never and current may be swapped.",
    ),
)


def load() -> TabularDataset:
    table = r_object(FILE, "gusto")
    features = [
        number("age", table.age, "years"),
        coded("sex", table.sex, ("female", "male")),
        number("height", table.height, "cm"),
        number("weight", table.weight, "kg"),
        number("pulse", table.pulse, "beats a minute"),
        number("systolic_pressure", table.sysbp, "mm Hg"),
        number("st_elevation", table.ste, "leads"),
        coded("killip_class", table.Killip, ("I", "II", "III", "IV"), "ordinal"),
        coded("location", table.miloc, {"Inferior": "inferior", "Anterior": "anterior", "Other": "other"}),
        yes_or_no("diabetes", table.dia),
        yes_or_no("high_risk", table.hig),
        yes_or_no("hypotension", table.hyp),
        yes_or_no("tachycardia", table.hrt),
        yes_or_no("previous_infarction", table.pmi, "no", "yes"),
        *(yes_or_no(name, table[code], 1, 2) for code, name in _ONE_OR_TWO.items()),
        coded("smoking", table.smk, ("never", "quit", "current")),
        coded("treatment", table.tx, ("SK", "tPA", "SK+tPA")),
    ]
    return by_site(CARD, "region-" + table.regl.astype(str), features, binary(table.day30))
