"""`picai` and its phantoms."""

import dataclasses

from fedbench.core import Budget
from fedbench.data.scans import Scans
from fedbench.datasets.picai import phantom, phantom_hard, public
from fedbench.datasets.scans.studies import Preprocessing
from fedbench.imaging.benchmark import of_scans
from fedbench.imaging.design import Folds
from fedbench.learners.imaging import PAPER_PLAN, SMALL_PLAN, NnUNet, TrainerSettings
from fedbench.metrics.intervals import Interval
from fedbench.outcomes.segmentation import Segmentation

# Moradi et al. (2025), at the external centre: AUROC, AP and score with their 95% intervals, and the chosen round.
# The paper gives its single sites' choices in epochs, of which a round has 25.
_TABLE = {
    "local C1": ((0.71, 0.65, 0.76), (0.31, 0.23, 0.41), (0.51, 0.44, 0.58), 4),
    "local C2": ((0.71, 0.65, 0.77), (0.29, 0.20, 0.39), (0.50, 0.43, 0.57), 3),
    "centralized": ((0.75, 0.69, 0.80), (0.36, 0.28, 0.47), (0.56, 0.49, 0.63), 6),
    "FedAvg on Flower": ((0.72, 0.66, 0.77), (0.34, 0.24, 0.43), (0.53, 0.46, 0.59), 6),
    "FedAvg on NVFlare": ((0.73, 0.67, 0.79), (0.35, 0.27, 0.46), (0.54, 0.47, 0.62), 5),
    "FedAvg on Rhino": ((0.72, 0.66, 0.77), (0.33, 0.25, 0.44), (0.52, 0.46, 0.60), 5),
}
PUBLISHED = {
    name: {"auroc": Interval(*auroc), "ap": Interval(*ap), "score": Interval(*score)}
    for name, (auroc, ap, score, _) in _TABLE.items()
}
PUBLISHED_ROUNDS = {name: row[3] for name, row in _TABLE.items()}

DESIGN = Folds(clients=("RUMC", "ZGT"), external="PCNN")
_HARD = Folds(clients=("A", "B"), external="C", seeds=3)
_PHANTOM_GRID = Preprocessing((16, 32, 32), (3.0, 2.0, 2.0))

PICAI = of_scans(
    name="picai",
    version=2,
    title="Prostate cancer detection in MRI: PI-CAI's external centre",
    outcome=Segmentation(),
    data=Scans(public.load, DESIGN.testers, Preprocessing()),
    design=DESIGN,
    learner=NnUNet(PAPER_PLAN, TrainerSettings(schedule="restart"), loss="ce"),
    budget=Budget(rounds=20, steps=25 * 250, rate=0.01, batch_size=3, trials=1),
    published={f"{name} (Moradi et al. 2025)": figures for name, figures in PUBLISHED.items()},
)

PICAI_PHANTOM = of_scans(
    name="picai-phantom",
    version=2,
    title="Lesion detection in synthetic MRI: the external centre",
    synthetic=True,
    outcome=Segmentation(),
    data=Scans(phantom.load, DESIGN.testers, _PHANTOM_GRID),
    design=DESIGN,
    learner=NnUNet(SMALL_PLAN, TrainerSettings(epoch_steps=10, momentum=0.9, positive_share=0.8), mirror=False),
    budget=Budget(rounds=5, steps=60, rate=0.05, batch_size=2, server_rate=0.1, trials=1),
)

PHANTOM_HARD = dataclasses.replace(
    PICAI_PHANTOM,
    name="picai-phantom-hard",
    title="Lesion detection in hard synthetic MRI: the external centre",
    data=Scans(phantom_hard.load, _HARD.testers, _PHANTOM_GRID),
    design=_HARD,
)
