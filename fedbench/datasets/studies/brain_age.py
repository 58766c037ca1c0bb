"""`brain-age`: age from the thickness of the cortex, at the sites of the 1000 Functional Connectomes."""

import pandas as pd

from fedbench.columns import LABEL
from fedbench.datasets.base import Card
from fedbench.datasets.fetch import fetch
from fedbench.datasets.studies.assembly import by_site, number, slug, titled
from fedbench.datasets.studies.sources import NO_DATA_TERMS, on_github
from fedbench.datasets.tabular import TabularDataset

FILE = on_github(
    "brain-age",
    "predictive-clinical-neuroscience/PCNtoolkit-demo",
    "81967c1e158feeaa3651aed6decee80f3018a563",
    "data/fcon1000.csv",
    "6cff2415da82466f5b3cac197947fd30ab2891a2427adedc590fb403844c73fc",
)
REMOTES = (FILE,)
_SITES = (
    *("AnnArbor_a", "AnnArbor_b", "Atlanta", "Baltimore", "Bangor", "Beijing_Zang", "Berlin_Margulies"),
    *("Cambridge_Buckner", "Cleveland", "ICBM", "Milwaukee_b", "NewYork_a", "NewYork_a_ADHD", "Oulu", "Oxford"),
    "SaintLouis",
)

CARD = Card(
    name="brain-age",
    title="Age from brain scans at 16 sites",
    summary="974 real people, with 150 thicknesses of the cortex. The label is their age, in years.",
    source=(
        "The 1000 Functional Connectomes Project (Biswal et al. 2010, PNAS 107:4734). The file is a third party's "
        "table of FreeSurfer measures, from the PCNtoolkit's demonstrations."
    ),
    terms=f"That repository is under GPL-3. {NO_DATA_TERMS}",
    silos=titled(_SITES),
    notes=(
        "Left out: seven sites with fewer than 20 people, and the volumes. A thickness of 0 is unknown.",
        "The volumes do predict age: with them, a pooled ridge model's mean error over sites is 5.7 years, not 7.0.",
        "Most sites recruited a narrow range of ages, which favours training alone.",
    ),
)


def load() -> TabularDataset:
    from fedbench.outcomes.number import Number

    table = pd.read_csv(fetch(FILE))
    thickness = table.filter(regex="_thickness$")
    features = [number(name.removesuffix("_thickness"), own.where(own > 0), "mm") for name, own in thickness.items()]
    return by_site(CARD, table.site.map(slug), features, table.age.to_frame(LABEL), Number())
