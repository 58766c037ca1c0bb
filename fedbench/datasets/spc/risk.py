"""The true risk of a second primary cancer in generated patients.

It depends only on what the patient's own registry recorded, so a model could in principle reach it. A second cancer
needs time, so most of the risk follows survival: early stage and surgery. Smoking, betel nut and alcohol add to it.
"""

from collections.abc import Collection

import numpy as np

from fedbench.datasets.spc.population import Patients

# Scales every effect alike, so that the true risk has an AUROC near 0.75.
STRENGTH = 1.3
# Log odds for each level, in the order of the column's levels, and last for unknown.
EFFECTS = {
    "sex": (0.0, 0.05, 0.0),
    "laterality": (0.0, 0.03, -0.2, 0.0, -0.2),
    "size": (0.0, -0.15, -0.3, -0.4, -0.15),
    "nodes": (0.0, -0.1, -0.2, -0.35, -0.5, -0.1),
    "stage": (0.1, 0.0, -0.2, -0.5, -1.1, -0.5),
    "nodules": (0.0, 0.2, 0.0),
    "pleural_invasion": (0.0, -0.1, 0.0),
    "histology": (0.0, 0.15, -0.3, 0.0, -0.15, -0.2),
    "surgery": (0.0, 0.55),
    "radiation": (0.0, 0.1, 0.0),
    "chemotherapy": (0.0, 0.05),
    "egfr": (0.0, -0.25, 0.0),
    "alk": (0.0, -0.3, 0.0),
    "effusion": (0.0, -0.35, -0.1),
    "margin": (0.0, -0.1, -0.3, 0.0, 0.0),
    "differentiation": (0.1, 0.0, -0.15, -0.25, 0.0),
    "bmi": (-0.2, 0.0, 0.05, 0.15, 0.0),
    "smoking": (0.0, 0.25, 0.45, 0.15),
    "betel_nut": (0.0, 0.25, 0.45, 0.05),
    "alcohol": (0.0, 0.15, 0.05, 0.3, 0.05),
    "race": (0.0, 0.05, -0.25, -0.4),
    "income": (-0.1, -0.05, 0.0, 0.05, 0.1),
    "rural_urban": (0.05, 0.0, 0.0, -0.05, -0.1),
}
# What is added in Taiwan.
EASTERN_EFFECTS = {
    "sex": (0.0, 0.15, 0.0),
    "stage": (0.0, 0.0, 0.05, 0.1, 0.15, 0.1),
    "nodules": (0.0, 0.2, 0.0),
    "histology": (0.0, 0.15, 0.0, 0.0, 0.1, 0.0),
    "radiation": (0.0, -0.1, 0.0),
}


def log_odds(patients: Patients, recorded: Collection[str], east: float) -> np.ndarray:
    """Each patient's log odds, up to the constant that sets the prevalence."""
    decades = (patients["age"] - 67.5) / 10
    # Risk rises with age until other causes of death overtake it.
    total = (0.03 + 0.08 * east) * decades - 0.11 * decades**2
    for effects, weight in ((EFFECTS, 1.0), (EASTERN_EFFECTS, east)):
        for name in effects:
            if name in recorded:
                total += weight * np.array(effects[name])[patients[name]]
    irradiated, resected = patients["radiation"] == 1, patients["surgery"] == 1
    total += 0.3 * (irradiated & ~resected & (patients["stage"] == 1))  # curative radiotherapy
    total += 0.15 * (irradiated & (patients["age"] < 60))
    if "betel_nut" in recorded:
        total += 0.3 * ((patients["betel_nut"] > 0) & (patients["alcohol"] == 3))  # head, neck and oesophagus
    return STRENGTH * total
