"""The 14 public cohorts of Kazlouski et al. 2025."""

import dataclasses

import pandas as pd

from fedbench.datasets.base import Card, SiloCard
from fedbench.datasets.fetch import Remote
from fedbench.datasets.prostate.cards import COHORTS
from fedbench.datasets.prostate.release import as_dataset, read_release
from fedbench.datasets.tabular import TabularDataset

RELEASE = Remote(
    "prostate",
    "data.pkl",
    (
        "https://raw.githubusercontent.com/phaseivai/Towards-Practical-FL/"
        "fbf825ba48e12e4c40c299d65ee6b9268c276d14/data/data.pkl",
    ),
    "4188abeebd77484bd5b6ace48cef224bfc355998fcd3a28c40012688af52030e",
)
REMOTES = (RELEASE,)

CARD = Card(
    name="prostate",
    title="Prostate biopsy cohorts",
    summary=(
        "Age, PSA, prostate volume and PI-RADS of men in 14 public cohorts from 10 countries. The label is clinically "
        "significant cancer on biopsy: ISUP grade 2 or more."
    ),
    source="Gathered and harmonized by Kazlouski et al. 2025, doi:10.1016/j.ijmedinf.2025.106046",
    terms="The authors' repository is MIT-licensed. Each cohort keeps the terms of its source.",
    silos=COHORTS,
    notes=(
        "The benchmark has 11 hospitals: it joins kr1 and kr2 as kr, and leaves out fi and tk.",
        "PSA reaches 1891 ng/ml.",
        "The release's column for 5-ARI use is 0 throughout, and is left out.",
    ),
    joined={"kr": SiloCard("Korea", {"country": "South Korea"}, ("kr1, then kr2.",))},
)

HOSPITALS = ("es", "kr", "de1", "ch2", "ch1", "us2", "us1", "nl", "it", "de2", "gb")
_KOREA1_ROWS = 406


def load() -> TabularDataset:
    release = read_release(RELEASE)
    release["Korea1"] = release["Korea"].iloc[:_KOREA1_ROWS]
    release["Korea2"] = release["Korea"].iloc[_KOREA1_ROWS:].reset_index(drop=True)
    release["Türkiye"] = release["Turkey"]
    return as_dataset(CARD, {silo: release[card.title] for silo, card in COHORTS.items()})


def load_hospitals() -> TabularDataset:
    """The benchmark's 11 hospitals, largest first."""
    cohorts = load()
    cards = {**COHORTS, **CARD.joined}
    frames = {**cohorts, "kr": pd.concat([cohorts["kr1"], cohorts["kr2"]], ignore_index=True)}
    return as_dataset(dataclasses.replace(CARD, silos={silo: cards[silo] for silo in HOSPITALS}, joined={}), frames)
