"""The paper's figures, to one decimal.

Figure 4 is as printed. Figure 5 prints curves, so its values are rounded from the authors' released results, which
cover eight of the eleven hospitals.
"""

import json
from collections.abc import Iterable
from importlib.resources import files

import pandas as pd

from fedbench.reproductions.base import COMPARISON_COLUMNS, Request, judge

Key = tuple[str, str | int, str]
"""A figure's table, row and column."""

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


def is_published(request: Request) -> bool:
    return request.benchmark.name == "prostate"


def compare(request: Request, figure: int, obtained: Iterable[tuple[Key, float]]) -> pd.DataFrame:
    published = _figures(figure) if is_published(request) else {}
    rows = [(*key, published.get(key, float("nan")), value) for key, value in obtained]
    return pd.DataFrame(rows, columns=COMPARISON_COLUMNS)


def verdict(request: Request, comparison: pd.DataFrame, repeats: int, tolerance: float) -> tuple[bool | None, str]:
    if not is_published(request):
        return None, f"Nothing is published for {request.benchmark.name}. No verdict."
    if reason := request.why_no_verdict(repeats):
        return None, reason
    return judge(comparison, tolerance)
