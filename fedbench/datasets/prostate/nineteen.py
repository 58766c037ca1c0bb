"""The prostate cohorts as their authors published them later, with Spain as eight hospitals."""

from fedbench.datasets.base import Card, SiloCard
from fedbench.datasets.fetch import Remote
from fedbench.datasets.prostate.cards import COHORTS
from fedbench.datasets.prostate.release import as_dataset, read_release
from fedbench.datasets.tabular import TabularDataset

RELEASE = Remote(
    "prostate-19",
    "data.pkl",
    (
        "https://raw.githubusercontent.com/phaseivai/Hospital-Participation-in-FL/"
        "063d402c900c011430868ccaff7a2fd38169d24e/data/data.pkl",
    ),
    "bd4b7df9d513094dde52115378f65c292d5c7ee1cd0b8b3672285afcd26e22e8",
)
REMOTES = (RELEASE,)

CARD = Card(
    name="prostate-19",
    title="Prostate biopsy cohorts, as 19 hospitals",
    summary="Nearly the same patients as `prostate`, with Spain as es1 to es8, and kr1 and kr2 apart.",
    source="The repository phaseivai/Hospital-Participation-in-FL, by the group of Kazlouski et al. 2025",
    terms="The authors' repository is MIT-licensed. Each cohort keeps the terms of its source.",
    silos={f"es{number}": SiloCard(f"Spain{number}", COHORTS["es"].facts) for number in range(1, 9)}
    | {silo: SiloCard(card.title, card.facts) for silo, card in COHORTS.items() if silo not in ("es", "fi", "tk")},
    notes=(
        "Against `prostate`, it lacks fi, tk, 11 rows of de1 and 3 of kr2. That card's quirks apply here too.",
        "es2 has 16 patients, so its scores are very noisy. Their median PSA is 277 ng/ml, and volumes reach 528 ml, "
        "which may be a fault in the source. The same rows are in es of `prostate`.",
    ),
)


def load() -> TabularDataset:
    return as_dataset(CARD, read_release(RELEASE))
