"""The paper's figures, to one decimal.

Figure 4 is as printed. Figure 5 prints curves, so its values are rounded from the authors' released results, which
cover eight of the eleven hospitals.
"""

import json
from collections.abc import Iterable
from importlib.resources import files

import pandas as pd

from fedbench.datasets.prostate import cohorts
from fedbench.report.numbers import fixed
from fedbench.report.page import Block, Heading, Table
from fedbench.reproductions.base import COMPARISON_COLUMNS, ReproductionRequest, judge

Key = tuple[str, str | int, str]
"""A figure's table, row and column."""

PAPER = (
    "The paper is Kazlouski et al. 2025, Towards practical federated learning and evaluation for medical prediction "
    "models."
)
_MEANINGS = {"lso": "Leave-silo-out: all hospitals but one train together."} | {
    silo: own.title for silo, own in cohorts.CARD.silos.items()
}
HEADLINES = {
    "centralized": 84.7,
    "federated (one-shot)": 84.2,
    "local": 84.0,
    "free-riding": 83.9,
    "free-riding minus local, at other hospitals": 4.1,
}


def _figures(number: int) -> dict[Key, float]:
    stored = json.loads(files(__package__).joinpath("published.json").read_bytes())
    if number == 4:
        return {
            (table, row, column): value
            for table, rows in stored["figure4"].items()
            for row, values in rows.items()
            for column, value in zip(stored["hospitals"], values, strict=True)
        }
    return {
        (arm, 10 + 20 * step, silo): value
        for silo, curves in stored["figure5"].items()
        for arm, values in curves.items()
        for step, value in enumerate(values if isinstance(values, list) else [values] * len(curves["local"]))
    }


def is_published(request: ReproductionRequest) -> bool:
    return request.benchmark.name == "prostate"


def compare(request: ReproductionRequest, figure: int, obtained: Iterable[tuple[Key, float]]) -> pd.DataFrame:
    published = _figures(figure) if is_published(request) else {}
    rows = [(*key, published.get(key, float("nan")), value) for key, value in obtained]
    return pd.DataFrame(rows, columns=COMPARISON_COLUMNS)


def opening(request: ReproductionRequest) -> list[Block]:
    return [PAPER if is_published(request) else f"{PAPER} Here its design is applied to other data."]


def beside(comparison: pd.DataFrame, tolerance: float, judged: pd.DataFrame | None) -> list[Block]:
    """Every published figure, with ours and the difference. `judged` has the rows of the verdict, if there is one."""
    if (rows := comparison.dropna(subset="published")).empty:
        return []
    shown = rows.assign(
        published=[fixed(value, 1) for value in rows["published"]],
        obtained=rows["obtained"].map(fixed),
        difference=[fixed(value, 3, signed=True) for value in rows["obtained"] - rows["published"]],
    )
    if judged is None:
        caption = "Other splits than the paper's give other figures by chance, so none is held to a tolerance."
    else:
        within = (judged["obtained"] - judged["published"]).abs() <= tolerance
        shown["within tolerance"] = within.map({True: "yes", False: "no"}).reindex(rows.index, fill_value="not judged")
        caption = f"The tolerance is {tolerance}."
    caption = f"AUC × 100. {caption} `comparison.csv` has every digit."
    names = {"table": "trained", "row": "on, without, or size", "column": "tested at"}
    return [Heading("Every published figure"), Table(shown.rename(columns=names), caption, meanings=_MEANINGS)]


def verdict(
    request: ReproductionRequest, comparison: pd.DataFrame, repeats: int, tolerance: float
) -> tuple[bool | None, str]:
    if not is_published(request):
        return None, f"Nothing is published for {request.benchmark.name}. No verdict."
    if reason := request.why_no_verdict(repeats):
        return None, reason
    return judge(comparison, tolerance)
