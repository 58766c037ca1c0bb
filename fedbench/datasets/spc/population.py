"""Generated lung cancer patients: who they are, what they have, how they were treated, and what was recorded.

The figures are invented. They follow the directions that clinicians would expect, and are fitted to no registry.
"""

from dataclasses import dataclass

import numpy as np
from scipy.special import expit

from fedbench.datasets.spc.columns import BMI_EDGES, INCOME_EDGES, NODE_EDGES, OLDEST_BAND, SIZE_EDGES

UNKNOWN = -1
SEER_MEN = 0.51
TAIWAN_MEN = 5_606 / 10_545

Patients = dict[str, np.ndarray]
"""Age in years, and for every other column the position of the patient's level, or `UNKNOWN`."""


@dataclass(frozen=True)
class _Draws:
    random: np.random.Generator
    count: int

    def chance(self, log_odds: np.ndarray | float) -> np.ndarray:
        return self.random.random(self.count) < expit(log_odds)

    def normal(self, mean: np.ndarray | float, spread: float) -> np.ndarray:
        return mean + spread * self.random.standard_normal(self.count)

    def grade(self, tendency: np.ndarray | float, *cuts: float) -> np.ndarray:
        """An ordered level, by proportional odds."""
        return np.digitize(tendency + self.random.logistic(size=self.count), cuts)

    def choice(self, *log_weights: np.ndarray | float) -> np.ndarray:
        return np.argmax([weight + self.random.gumbel(size=self.count) for weight in log_weights], axis=0)


def draw_patients(random: np.random.Generator, count: int, east: float) -> Patients:
    """Return patients with every column of both registries. `east` is 0 for the United States and 1 for Taiwan."""
    draw = _Draws(random, count)
    patients = _people(draw, east)
    patients |= _tumours(draw, patients, east)
    patients |= _treatments(draw, patients, east)
    return _as_recorded(draw, patients, east)


def _people(draw: _Draws, east: float) -> Patients:
    male = draw.random.permutation(draw.count) < round(draw.count * (SEER_MEN + east * (TAIWAN_MEN - SEER_MEN)))
    age = np.clip(draw.normal(68.5 - 4.5 * east + 1.5 * male, 10.5 + east), 20, OLDEST_BAND)
    place = draw.grade(0.0, 0.25, 1.2, 1.7, 2.7)
    race = draw.choice(0.0, -1.8 - 0.2 * place, -2.0 - 0.6 * place)
    wealth = draw.normal(11.2 - 0.11 * place - 0.08 * (race == 1) + 0.12 * (race == 2), 0.2)
    smoked = draw.chance(1.5 + 0.6 * male - east * (4.0 - 2.8 * male) - 1.2 * (wealth - 11.1) - 0.8 * (race == 2))
    has_quit = draw.chance(0.04 * (age - 66))
    chewed = draw.chance(-4.6 + 1.4 * male + 2.5 * smoked - 0.03 * (age - 65))
    drinks = -2.9 + 1.2 * male + 1.1 * smoked + 0.9 * chewed
    return {
        "age": age // 5 * 5 + 2.5,
        "sex": male,
        "race": race,
        "income": np.digitize(np.exp(wealth), INCOME_EDGES),
        "rural_urban": place,
        "smoking": smoked * (2 - has_quit),
        "betel_nut": chewed * (2 - draw.chance(0.2 + has_quit)),
        "alcohol": draw.choice(0.0, drinks - 0.9 + 0.6 * has_quit, drinks, drinks - 0.5),
    }


def _tumours(draw: _Draws, people: Patients, east: float) -> Patients:
    smoked, age = people["smoking"] > 0, people["age"]
    histology = draw.choice(
        0.4 * east, -2.3 + 1.6 * smoked + 0.3 * people["sex"], -3.4 + 2.3 * smoked, -3.6 + 0.5 * smoked, -2.2, -1.7
    )
    adeno, small_cell = histology == 0, histology == 2
    lateness = 0.3 * smoked + 1.3 * small_cell + 0.5 * (histology == 5) + 0.06 * people["rural_urban"] - 0.2 * east
    stage = draw.grade(lateness, -5.5 + 1.5 * east, -0.5, -0.1, 0.8)
    size = np.exp(draw.normal(np.array([2.2, 3.0, 3.6, 3.75, 3.85])[stage] + 0.15 * (histology == 1), 0.5))
    nodes = draw.chance(np.array([-20, -20, 0.0, 1.4, 1.0])[stage]) * np.ceil(np.exp(draw.normal(0.25 * stage, 0.9)))
    egfr = draw.chance(-2.6 + 3.2 * adeno - 0.9 * smoked)
    return {
        "histology": histology,
        "stage": stage,
        "laterality": draw.choice(0.0, -0.35, np.where(stage == 4, -3.0, -7.0), -5.5),
        "size": np.digitize(size, SIZE_EDGES),
        "nodes": np.digitize(nodes, NODE_EDGES),
        "nodules": draw.chance(np.array([-20, -20, -1.9, -1.3, -0.5])[stage]),
        "pleural_invasion": draw.chance(np.array([-20, -1.9, -0.8, -0.4, 0.0])[stage] + 0.2 * adeno),
        "effusion": (stage == 4) & draw.chance(-0.7 + 0.4 * adeno),
        "differentiation": draw.grade(0.45 * stage + 0.5 * smoked + 3.0 * small_cell, -0.5, 1.8, 5.2),
        "egfr": egfr,
        "alk": ~egfr & draw.chance(-3.9 + 1.8 * adeno - 0.6 * smoked - 0.04 * (age - 65)),
        "bmi": np.digitize(draw.normal(24.6 - 0.3 * stage - 0.5 * (people["smoking"] == 2), 3.6), BMI_EDGES),
    }


def _treatments(draw: _Draws, patients: Patients, east: float) -> Patients:
    stage, small_cell = patients["stage"], patients["histology"] == 2
    frailty = 0.06 * np.maximum(patients["age"] - 65, 0)
    access = 0.1 * (patients["income"] - 2) + 0.9 * east
    surgery = draw.chance(np.array([2.2, 1.4, 0.7, -1.2, -3.2])[stage] - frailty - 1.8 * small_cell + access)
    margin = np.where(surgery, draw.grade(0.6 * stage, 3.6, 4.2), 3)
    radiation = np.array([-1.5, 0.4, 0.4, 0.6, -0.2])[stage] - 2.6 * surgery + 1.5 * (margin == 2) - 0.6 * east
    drugs = np.array([-4.0, -2.0, 0.1, 0.9, 0.5])[stage] - frailty + small_cell - 0.7 * east * patients["egfr"]
    return {
        "surgery": surgery,
        "margin": margin,
        "radiation": draw.chance(radiation),
        "chemotherapy": draw.chance(drugs),
    }


def _as_recorded(draw: _Draws, patients: Patients, east: float) -> Patients:
    """Gaps are not random: pathology needs surgery, genes are tested in late adenocarcinoma, some records are thin."""
    unresected = ~patients["surgery"]
    thin = draw.normal(0.0, 0.8)
    untested = 1.6 - 1.9 * (patients["histology"] == 0) - 1.2 * (patients["stage"] >= 3)
    no_history = draw.chance(thin - 2.9)
    gaps = {
        "laterality": draw.chance(thin - 4.4 + 1.2 * unresected),
        "size": draw.chance(thin - 3.9 + 2.2 * unresected - 0.4 * east),
        "nodes": draw.chance(thin - 2.2 + 4.2 * unresected),
        "stage": draw.chance(thin - 3.9 + 0.8 * unresected - 0.6 * east),
        "nodules": draw.chance(thin - 3.2 + unresected),
        "pleural_invasion": draw.chance(thin - 2.3 + 5.0 * unresected),
        "radiation": draw.chance(thin - 5.0),
        "race": draw.chance(thin - 5.8),
        "egfr": draw.chance(untested),
        "alk": draw.chance(untested + 1.5),
        "effusion": (patients["stage"] == 4) & draw.chance(thin - 2.0),
        "margin": ~unresected & draw.chance(thin - 3.5),
        "differentiation": draw.chance(thin - 2.4 + 2.8 * unresected),
        "bmi": draw.chance(thin - 2.6),
        "smoking": no_history,
        "betel_nut": no_history,
        "alcohol": no_history,
    }
    levels = {
        name: np.where(gaps.get(name, False), UNKNOWN, values).astype(np.int8)
        for name, values in patients.items()
        if name != "age"
    }
    return {"age": patients["age"], **levels}
