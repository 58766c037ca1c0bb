"""A table of text in the five output formats. Names that users chose stay plain text in each."""

import json
import math
import re
from collections.abc import Mapping

import pandas as pd

from fedbench.utils.errors import unknown_name

_LATEX = {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "[": "{[}",
    "]": "{]}",
    "ε": r"$\varepsilon$",
    "δ": r"$\delta$",
    "±": r"$\pm$",
    "×": r"$\times$",
    "–": "--",
} | {character: "\\" + character for character in "&%$#_{}"}


def render(frame: pd.DataFrame, format: str = "table") -> str:
    """`frame` without its index, as `table`, `markdown`, `csv`, `json` or `latex`."""
    writers = {"table": _aligned, "markdown": _markdown, "csv": _csv, "json": _json, "latex": _latex}
    if format not in writers:
        raise unknown_name("format", format, writers)
    return writers[format](frame)


def by_benchmark(frames: Mapping[str, pd.DataFrame]) -> pd.DataFrame:
    """Several benchmarks' frames as one, with their names in its first column."""
    return pd.concat(frames, names=["benchmark"]).reset_index("benchmark").reset_index(drop=True)


def _lines(frame: pd.DataFrame) -> list[list[str]]:
    rows = [frame.columns, *frame.itertuples(index=False)]
    return [["" if pd.isna(cell) else re.sub(r"[\x00-\x1f\x7f]", " ", str(cell)) for cell in row] for row in rows]


def _aligned(frame: pd.DataFrame) -> str:
    lines = _lines(frame)
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    lines.insert(1, ["-" * width for width in widths])
    return "".join("  ".join(map(str.ljust, line, widths)).rstrip() + "\n" for line in lines)


def _markdown(frame: pd.DataFrame) -> str:
    lines = [[re.sub(r"([\\`*_<>|&$~]|\](?=[(\[]))", r"\\\1", cell) for cell in line] for line in _lines(frame)]
    lines.insert(1, ["---"] * len(frame.columns))
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def _inert(cell: object) -> object:
    """Spreadsheets run a cell that starts like a formula; a leading apostrophe makes it text."""
    return f"'{cell}" if isinstance(cell, str) and cell.startswith(("=", "+", "-", "@", "\t", "\r")) else cell


def _csv(frame: pd.DataFrame) -> str:
    return frame.astype(object).map(_inert).rename(columns=_inert).to_csv(index=False, lineterminator="\n")


def _json(frame: pd.DataFrame) -> str:
    records = frame.astype(object).where(frame.notna() & ~frame.isin([math.inf, -math.inf]), None).to_dict("records")
    return json.dumps(records, indent=2, allow_nan=False, ensure_ascii=False) + "\n"


def _latex(frame: pd.DataFrame) -> str:
    head, *body = (
        " & ".join(cell.translate(str.maketrans(_LATEX)) for cell in line) + r" \\" for line in _lines(frame)
    )
    lines = [rf"\begin{{tabular}}{{{'l' * len(frame.columns)}}}", r"\hline", head, r"\hline", *body, r"\hline"]
    return "\n".join([*lines, r"\end{tabular}", ""])
