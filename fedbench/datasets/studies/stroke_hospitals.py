"""`stroke-hospitals`: the International Stroke Trial, by hospital."""

from dataclasses import replace

from fedbench.datasets.base import SiloCard
from fedbench.datasets.studies import stroke
from fedbench.datasets.studies.assembly import binary, by_site
from fedbench.datasets.tabular import TabularDataset

_HOSPITALS = {
    "UK": (1, 4, 6, 11, 32, 33, 34, 39, 72, 73, 74, 78, 81, 83, 85, 89, 119, 134, 406),
    "ITAL": (2, 3, 10, 18, 35, 46, 48, 60),
    "NETH": (96, 98, 102, 105),
    "AUSL": (25, 113, 408),
    "POLA": (290, 344, 487),
    "PORT": (93, 123),
    "SWIT": (234, 245),
    "AUST": (294,),
    "CZEC": (118,),
    "GREE": (264,),
    "INDI": (468,),
    "NEW": (121,),
    "SING": (554,),
    "SWED": (312,),
    "TURK": (265,),
}
REMOTES = stroke.REMOTES
CARD = replace(
    stroke.CARD,
    name="stroke-hospitals",
    title="Acute stroke in 49 hospitals",
    summary="8,149 real patients of the International Stroke Trial. The label is death or dependence at six months.",
    silos={
        f"h{number}": SiloCard(f"Hospital {number}", {"country": stroke.COUNTRIES[country]})
        for country, numbers in _HOSPITALS.items()
        for number in numbers
    },
)


def load() -> TabularDataset:
    table = stroke.followed_up()
    return by_site(CARD, "h" + table.HOSPNUM.astype(str), stroke.features(table), binary(table.OCCODE <= 2))
