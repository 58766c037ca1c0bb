"""`lymph-nodes`: which levels of the neck a head and neck cancer has reached, in the hospitals of lyDATA."""

from collections.abc import Iterable

import pandas as pd

from fedbench.datasets.base import Card, SiloCard
from fedbench.datasets.fetch import fetch
from fedbench.datasets.studies.assembly import OWN_COLUMNS, by_site, coded, number, yes_or_no
from fedbench.datasets.studies.sources import on_github
from fedbench.datasets.tabular import TabularDataset

_FOLDERS = {
    "2021-clb-oropharynx": "23420b2edacf6a98bd74d5ae400d1893829d9dc41afc6576daf8db9913467490",
    "2021-usz-oropharynx": "7161bf36362f95dbc018dc6958b1733400d2e954cc4115e78dac630be088bf8d",
    "2023-clb-multisite": "3bcbd10b4d4e2a2b51196b30d0559f5d19dad38d012708438b5045062176b7cd",
    "2023-isb-multisite": "bdd67d511345854970d96b0a046f93d98c7fc9b3ea02adc6c83e408b399d05ae",
    "2025-hvh-oropharynx": "2eea2b74df0262dd04552273d5863fe974adcf5c94bb37f4f18a95541c681356",
    "2025-ukf-hypopharynx": "8e053155ca70239973244e1cf8e6ba8f050aacd94bda282d561ea80e7bdf6e4a",
    "2025-umcg-hypopharynx-larynx": "3dd1803ab030966f35e7e17414d5d5fbb28ada83531c9a9a04f6b4897e2a9198",
    "2025-usz-hypopharynx-larynx": "ee2f55aac902cced3b6eb84fc40e89cf8f671d7dfecdae4d41b32e9e66dee7ea",
}
_PLACE = ("lymph-nodes", "lycosystem/lydata", "0d28bbf6484f7a26737b208a28a186dd038b454d")
REMOTES = tuple(on_github(*_PLACE, f"{name}/data.csv", sha256, f"{name}.csv") for name, sha256 in _FOLDERS.items())
_HOSPITALS = {
    "barcelona": "Vall d'Hebron Barcelona Hospital",
    "bern": "Inselspital Bern",
    "freiburg": "Universitätsklinikum Freiburg",
    "groningen": "University Medical Center Groningen",
    "lyon": "Centre Léon Bérard",
    "zurich": "University Hospital Zurich",
}
LEVELS = ("I", "II", "III", "IV", "V")
LABELS = tuple(f"level_{level}" for level in LEVELS)
_IMAGING = ("CT", "MRI", "PET", "pCT", "sonography")
_SUBSITES = {
    "C32.0": "glottis",
    "C32.1": "supraglottis",
    "C09": "tonsil",
    "C01": "base of tongue",
    "C02": "tongue",
    "C04": "floor of mouth",
    "C12": "piriform sinus",
}

CARD = Card(
    name="lymph-nodes",
    title="Spread to the neck's lymph nodes in 6 hospitals",
    summary=(
        "2,822 real patients with head and neck cancer. The five labels say whether levels I to V are involved on "
        "the tumour's side, and some are unknown."
    ),
    source=(
        "lyDATA, by Roman Ludwig and the contributing hospitals. The files are the owners' own. The CITATION.cff of "
        f"each folder at github.com/lycosystem/lydata has its authors and DOI: {', '.join(_FOLDERS)}."
    ),
    terms="CC BY-SA 4.0. No further terms were seen.",
    silos={silo: SiloCard(title) for silo, title in _HOSPITALS.items()},
    notes=(
        OWN_COLUMNS,
        "A label is what pathology found, or else the diagnostic consensus, or else whether any imaging was positive. "
        "Where only a level's parts a and b are given, it is involved if either is, and free if both are.",
        "All patients are kept. Level II is known for 2,819: for 2,776 as a whole, and for the others by its parts.",
        "Left out: the dates, and the N stage, dissections and extracapsular spread, which give the labels away.",
        "Hospitals differ widely in how well level II can be predicted, from an AUC near 0.5 to over 0.8. So an "
        "unweighted mean over them lies well below the board's, which counts patients.",
    ),
)


def _finding(table: pd.DataFrame, method: str, level: str) -> pd.Series:
    whole, a, b = (table.get((method, "ipsi", level + part), pd.NA) for part in ("", "a", "b"))
    whole, a, b = (pd.Series(part, table.index, "boolean") for part in (whole, a, b))
    return whole.fillna(a | b).astype(float)


def _involvement(table: pd.DataFrame, level: str) -> pd.Series:
    def by_any(methods: Iterable[str]) -> pd.Series:
        return pd.concat([_finding(table, method, level) for method in methods], axis=1).max(axis=1)

    return by_any(["pathology"]).fillna(by_any(["diagnostic_consensus"])).fillna(by_any(_IMAGING))


def _read(table: pd.DataFrame) -> pd.DataFrame:
    labels = pd.DataFrame({label: _involvement(table, level) for label, level in zip(LABELS, LEVELS, strict=True)})
    return pd.concat([table["patient"]["core"], table["tumor"]["core"], labels], axis=1)


def load() -> TabularDataset:
    from fedbench.outcomes.labels import Labels

    parts = [_read(pd.read_csv(fetch(remote), header=[0, 1, 2])) for remote in REMOTES]
    table = pd.concat([part.dropna(axis=1, how="all") for part in parts], ignore_index=True)
    subsite = table.subsite.map(_SUBSITES).fillna(table.subsite.str[:3].map(_SUBSITES)).fillna("other")
    features = [
        number("age", table.age, "years"),
        coded("sex", table.sex, ("female", "male")),
        yes_or_no("alcohol_abuse", table.alcohol_abuse),
        yes_or_no("smoker", table.nicotine_abuse),
        number("pack_years", table.pack_years),
        yes_or_no("hpv", table.hpv_status),
        coded("location", table.location, ("oropharynx", "hypopharynx", "larynx", "oral cavity")),
        coded("subsite", subsite, ("other", *_SUBSITES.values())),
        number("t_stage", table.t_stage, "0 to 4"),
        yes_or_no("crosses_midline", table.extension),
        number("volume", table.volume),
    ]
    sites = table.institution.map({title: silo for silo, title in _HOSPITALS.items()})
    return by_site(CARD, sites, features, table[list(LABELS)], Labels(LABELS))
