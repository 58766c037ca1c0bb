"""`stroke-outcome`: the patients of `stroke`, with all four outcomes."""

from dataclasses import replace

from fedbench.columns import LABEL
from fedbench.datasets.studies import stroke
from fedbench.datasets.studies.assembly import by_site, coded
from fedbench.datasets.tabular import TabularDataset

CLASSES = {1: "dead", 2: "dependent", 3: "not recovered", 4: "recovered"}
REMOTES = stroke.REMOTES
CARD = replace(
    stroke.CARD,
    name="stroke-outcome",
    title="Acute stroke in 24 countries, with four outcomes",
    summary="The 18,724 real patients of stroke. At six months each is dead, dependent, not recovered or recovered.",
)


def load() -> TabularDataset:
    from fedbench.outcomes.classes import Classes

    table = stroke.followed_up()
    targets = coded(LABEL, table.OCCODE, CLASSES)[1].to_frame(LABEL)
    return by_site(CARD, stroke.countries(table), stroke.features(table), targets, Classes(tuple(CLASSES.values())))
