"""`microbiome`: colorectal cancer from the species in a stool sample, in five studies."""

import functools
from decimal import Context, Decimal

from fedbench.datasets.base import Card, SiloCard
from fedbench.datasets.studies.assembly import binary, by_site, number
from fedbench.datasets.studies.sources import NO_DATA_TERMS, on_github, r_object
from fedbench.datasets.tabular import TabularDataset

_PLACE = ("microbiome", "biobakery/MMUPHin", "2c6cd74813ed574d4883dcf30eb72ceb2cd83a48")
SPECIES = on_github(*_PLACE, "data/CRC_abd.RData", "c53afa466a19c58a8e682d3fc8e7f67dc79e4e425e1faab0fc2c11ffd8891124")
PEOPLE = on_github(*_PLACE, "data/CRC_meta.RData", "6f98c83ee3cec23616b82f497fe4e06bcb57ab5a107ea9df86f8929f007ad0ee")
REMOTES = (SPECIES, PEOPLE)
_STUDIES = {
    "FengQ_2015": "feng",
    "HanniganGD_2017": "hannigan",
    "VogtmannE_2016": "vogtmann",
    "YuJ_2015": "yu",
    "ZellerG_2014": "zeller",
}

CARD = Card(
    name="microbiome",
    title="Colorectal cancer from the gut microbiome, in 5 studies",
    summary="551 real people, with the abundances of 484 species. The label is colorectal cancer.",
    source="Thomas et al. 2019, Nature Medicine 25:667. The files are those of the R package MMUPHin.",
    terms=f"The package is under the MIT licence. {NO_DATA_TERMS}",
    silos={silo: SiloCard(f"{silo.title()} et al. {study[-4:]}") for study, silo in _STUDIES.items()},
    notes=(
        "The other facts about each person are left out, because they describe the disease.",
        "The package chose its species on all the data, test rows included.",
        "Each study has far fewer people than species, so training alone is weak: at hannigan it is no better than "
        "chance. A mean over the five studies moves by points with the splits and the penalty.",
    ),
)


@functools.lru_cache(maxsize=64)
def _log10(value: float) -> float:
    """NumPy's last digit depends on the processor, and would change the data's hash."""
    return float(Decimal(value).log10(Context(prec=20)))


def load() -> TabularDataset:
    people = r_object(PEOPLE, "CRC_meta")
    shares = r_object(SPECIES, "CRC_abd").to_pandas().T.loc[people.index]
    logs = (shares + 1e-5).map(_log10)
    features = [number(str(species).removeprefix("s__"), logs[species], "log10(share + 1e-5)") for species in logs]
    sites = people.studyID.astype(str).str.split(".").str[0].map(_STUDIES)
    return by_site(CARD, sites, features, binary(people.study_condition == "CRC"))
