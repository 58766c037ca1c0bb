"""The suite's board as tables of text."""

import math
import textwrap
from typing import Any

import pandas as pd

from fedbench.benchmarks import suite
from fedbench.leaderboard.suite import RIVALS, SuiteBoard
from fedbench.metrics.intervals import Interval
from fedbench.report.numbers import fixed, with_interval
from fedbench.report.standings import metric_texts, rounded, status_text
from fedbench.report.tables import render
from fedbench.utils.errors import listed

TITLE = "The suite"
_GAINS = "A gain is in percent of the other's score, with its paired 95% interval. Above 0 is better."
_STANDINGS = (
    "The mean rank has a 95% t interval over the benchmarks. The next two columns split it into the "
    f"{len(suite.DEVELOPMENT)} benchmarks for development and the {len(suite.HELD_BACK)} that are held back. "
    '"vs" counts wins, ties and losses: a win or a loss has a paired 95% interval wholly on one side of 0. A row '
    "also loses where it diverged, or where its mean is worse than all of the other's own interval. Mixed is "
    "centralized-mixed. Rounds are the most on any benchmark, and bytes are those of one federation. The status "
    "is that of the least checked entry."
)
_SITES = (
    "The first two percentages are the shares of variance that lie between sites: of the outcome, and of the mean "
    "column. The third is the share of columns that some site lacks. Pooling is centralized against local, and "
    f"personalizing is centralized-mixed against centralized. {_GAINS}"
)


def explanation(board: SuiteBoard) -> str:
    text = (
        f"Measured on real data, on {len(board.boards)} of the suite's {len(suite.BOARDS)} benchmarks. Each is scored "
        "as on its own board. The model is linear, unless a name ends in another."
    )
    if any(name.endswith("-mlp") for name in board.placings):
        text += " On the MLP, methods are not tuned, and all but LF2L see only the columns that every site has."
    if lacking := [name for name in suite.BOARDS if name not in board.boards]:
        return f"{text} This is a partial suite, so nothing is ranked. It lacks {listed(lacking, len(lacking))}."
    return f"{text} Only a row that is on every benchmark is ranked."


def text_tables(board: SuiteBoard) -> dict[str, tuple[pd.DataFrame, str]]:
    """Each table with its caption, by its title. Columns that are empty are left out."""
    methods = [name for name in board.placings if board.is_method(name)]
    tables = {
        "Standings": (
            [_standing(record, len(methods) > 1) for record in board.standings().to_dict("records")],
            _STANDINGS,
        ),
        "The best federated method on each benchmark" if len(methods) > 1 else "Each benchmark": (
            [_best(board, name) for name in board.boards],
            _GAINS,
        ),
        "When federating and personalizing pay": ([_sites(board, name) for name in by_difference(board)], _SITES),
    }
    frames = {title: (pd.DataFrame(rows).fillna(""), caption) for title, (rows, caption) in tables.items()}
    return {title: (frame.loc[:, (frame != "").any()], caption) for title, (frame, caption) in frames.items()}


def by_difference(board: SuiteBoard) -> list[str]:
    """The benchmarks, from that whose sites differ least in outcome."""
    return sorted(board.boards, key=lambda name: board.differences[name].get("outcome", math.inf))


def suite_text(board: SuiteBoard, format: str = "table") -> str:
    if format in ("csv", "json"):
        return render(rounded(board.standings()), format)
    tables = text_tables(board)
    if format == "latex":
        return "\n".join(f"% {title} (real data)\n{render(table, format)}" for title, (table, _) in tables.items())
    marks = ("# ", "## ") if format == "markdown" else ("", "")
    parts = [f"{marks[0]}{TITLE}\n", _wrapped(explanation(board))]
    for title, (table, caption) in tables.items():
        parts += [f"{marks[1]}{title}\n", _wrapped(caption), render(table, format)]
    return "\n".join(parts)


def _wrapped(text: str) -> str:
    return textwrap.fill(text, 110, break_on_hyphens=False) + "\n"


def _standing(record: dict[str, Any], with_status: bool) -> dict[str, str]:
    known = {key: value for key, value in record.items() if pd.notna(value)}
    mean, low, high = (fixed(known.get(f"mean_rank{end}"), 1) for end in ("", "_low", "_high"))
    cells = {
        "rank": str(known.get("rank", "")),
        "method": known["method"],
        "mean rank": f"{mean} [{low}, {high}]" if mean else f"on {known['boards']} of {len(suite.BOARDS)}",
        "development": fixed(known.get("development_rank"), 1),
        "held back": fixed(known.get("held_back_rank"), 1),
    }
    for ending in RIVALS:
        counts = [known.get(f"{word}_vs_{ending}") for word in ("wins", "ties", "losses")]
        cells[f"vs {ending}"] = "" if None in counts else "/".join(map(str, counts))
    costs = {
        key.replace("_", " "): f"{known[key]:,}" for key in ("rounds", "median_bytes", "most_bytes") if key in known
    }
    return (
        cells
        | dict.fromkeys(("rounds", "median bytes", "most bytes"), "")
        | costs
        | {"diverged": f"on {known['diverged']}" if known["diverged"] else ""}
        | {"status": status_text(known["status"], known.get("repeats_rerun"), known["repeats"]) * with_status}
    )


def _percent(gain: Interval) -> str:
    return with_interval(gain, 100, 1)


def _best(board: SuiteBoard, name: str) -> dict[str, str]:
    own, leader = board.boards[name], board.leader(name)
    cells = {"benchmark": name, "group": "development" if name in suite.DEVELOPMENT else "held back"}
    if leader is None:
        return cells
    (score,) = metric_texts(own, own.metric, [board.placings[leader][name].score])
    gains = {
        f"vs {ending}": _percent(board.gain(leader, rival, name)) for ending, rival in RIVALS.items() if rival != leader
    }
    return cells | {"method": leader, "score": f"{own.ranking.title} {score}"} | gains


def _sites(board: SuiteBoard, name: str) -> dict[str, str]:
    patients = board.boards[name].rows[0].entry.run.manifest.patients
    shares = {key: f"{100 * share:.1f}%" for key, share in board.differences[name].items()}
    return {
        "benchmark": name,
        "sites": str(len(patients)),
        "patients": f"{sum(patients.values()):,}",
        "outcome differs": shares.get("outcome", ""),
        "columns differ": shares.get("columns", ""),
        "columns unshared": shares.get("unshared", ""),
        "pooling gains": _percent(board.gain("centralized", "local", name)),
        "personalizing gains": _percent(board.gain("centralized-mixed", "centralized", name)),
    }
