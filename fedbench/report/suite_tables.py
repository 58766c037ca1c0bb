"""A suite's board as tables of text."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import pandas as pd

from fedbench.benchmarks.suites import Suite
from fedbench.leaderboard.suite import THRIFTY, Placing, SuiteBoard
from fedbench.metrics.intervals import Interval
from fedbench.report.answer import headline
from fedbench.report.numbers import fixed, with_interval
from fedbench.report.standings import metric_texts, rounded, status_text, wrapped
from fedbench.report.tables import render
from fedbench.utils.errors import listed

STANDINGS, BYTES, BEST = "Standings", "Rank against bytes", "The best federated method on each benchmark"
_SHOWN_RIVALS = ("local", "pooled", "centralized", "fedavg")
GAINS = "A gain is in percent of the other's score, with its paired 95% interval. Above 0 is better."
_COUNTS = (
    '"vs" counts wins, ties and losses: a win or a loss has a paired 95% interval wholly on one side of 0, and a row '
    "that diverged loses. Pooled is the pooled reference with the best mean on each benchmark."
)
_BYTES = (
    "Beside FedAvg, the table has the methods that no cheaper one outranks. A ratio is of the bytes of one federation "
    "to FedAvg's on the same benchmark."
)
_BEST = (
    "Each is the best method of its board, under its name there, and may be one that was filed on that board alone. "
    "Local and pooled are the references that its board compares it with."
)
_PAYS = "Pooling is centralized against local, and personalizing is centralized-mixed against centralized."
_DIFFERENCES = (
    "The first two percentages are the shares of variance that lie between sites: of the outcome, and of the mean "
    "column. The third is the share of columns that some site lacks. "
)


def explanation(board: SuiteBoard) -> str:
    suite = board.suite
    text = (
        f"Measured on real data, on {len(board.boards)} of the suite's {len(suite.boards)} benchmarks. Each is scored "
        f"as on its own board. The model is {suite.model or 'that of each benchmark'}, unless a name ends in another."
    ) + unequal_references(board)
    if lacking := [name for name in suite.boards if name not in board.boards]:
        return f"{text} This is a partial suite, so it has no overall rank. It lacks {listed(lacking, len(lacking))}."
    return f"{text} Only a row that is on every benchmark is ranked."


@functools.lru_cache(maxsize=1)
def text_tables(board: SuiteBoard) -> dict[str, tuple[pd.DataFrame, str]]:
    """Each table with its caption, by its title. Tables and columns that are empty are left out."""
    several = sum(map(board.is_method, board.placings)) > 1
    tables = {STANDINGS: (_standings(board, several), _standings_caption(board.suite))}
    if several:
        tables["The two groups apart"] = _groups(board), f"{_groups_caption(board.suite)} {_COUNTS}"
        tables[BYTES] = _frontier(board), f"{thrifty_text(board)} {_BYTES}"
    if (apart := board.with_encoders) and apart.whole:
        caption = f"The same, on {', '.join(apart.boards)} alone, which have a pretrained encoder."
        tables["The boards with an encoder"] = _standings(apart, several), caption
    leaders = [_best(board, name) for name in board.boards]
    tables |= {BEST: (leaders, f"{_BEST} {GAINS}")} if several else {"Each benchmark": (leaders, GAINS)}
    tables["When federating and personalizing pay"] = (
        [_sites(board, name) for name in by_difference(board)],
        f"{_DIFFERENCES * any(board.differences.values())}{_PAYS} {GAINS}",
    )
    frames = {title: (pd.DataFrame(rows).fillna(""), caption) for title, (rows, caption) in tables.items() if rows}
    return {title: (frame.loc[:, (frame != "").any()], caption) for title, (frame, caption) in frames.items()}


def by_difference(board: SuiteBoard) -> list[str]:
    """The benchmarks, from that whose sites differ least in outcome."""
    return sorted(board.boards, key=lambda name: board.differences[name].get("outcome", math.inf))


def thrifty_text(board: SuiteBoard) -> str:
    return f"Within {THRIFTY}× FedAvg's bytes on every benchmark, the best method is {board.best_thrifty()}."


def unequal_references(board: SuiteBoard) -> str:
    """A sentence on the pooled references that only some boards have, since "vs pooled" is weaker on the others."""
    names = [
        name for name in board.placings if not board.is_method(name) and len(board.placings[name]) < len(board.boards)
    ]
    lacking = [one for one in board.boards if any(one not in board.placings[name] for name in names)]
    return f" There are no scores of {' or '.join(names)} on {listed(lacking, len(lacking))}." if names else ""


def frontier(board: SuiteBoard) -> list[str]:
    """The methods that no cheaper one outranks, with FedAvg and the best thrifty one. Empty if FedAvg has no rank."""
    methods = board.ranked_methods()
    if "fedavg" not in set(methods["method"]):
        return []
    ratios = methods["median_bytes_ratio"].round(2)
    cheapest = ratios < ratios.cummin().shift(fill_value=math.inf)
    return list(methods["method"][cheapest | methods["method"].isin(["fedavg", board.best_thrifty()])])


def tally(results: Sequence[int]) -> str:
    """Wins, ties and losses, as in `4/1/0`."""
    return "/".join(str(results.count(sign)) for sign in (1, 0, -1)) if results else ""


def ratio_text(ratio: float) -> str:
    return "" if math.isnan(ratio) else f"{ratio:,.0f}×" if ratio >= 10 else f"{ratio:.2f}×"


def suite_text(board: SuiteBoard, format: str = "table") -> str:
    if format in ("csv", "json"):
        return render(rounded(board.standings()), format)
    tables = text_tables(board)
    if format == "latex":
        return "\n".join(f"% {title} (real data)\n{render(table, format)}" for title, (table, _) in tables.items())
    marks = ("# ", "## ") if format == "markdown" else ("", "")
    parts = [f"{marks[0]}{board.suite.title}\n", *map(wrapped, [*headline(board).values(), explanation(board)])]
    for title, (table, caption) in tables.items():
        parts += [f"{marks[1]}{title}\n", wrapped(caption), render(table, format)]
    return "\n".join(parts)


def _standings_caption(suite: Suite) -> str:
    return (
        "The mean rank has a 95% t interval over the benchmarks. The next two columns split it into the "
        f"{len(suite.development)} benchmarks for development and the {len(suite.held_back)} that are held back. "
        f"{_COUNTS} Rounds are the most on any benchmark, and bytes are those of one federation. The status is that "
        "of the least checked entry."
    )


def _groups_caption(suite: Suite) -> str:
    return f"The five best methods, on {', '.join(suite.development)} for development, and on those held back."


def _standings(board: SuiteBoard, with_status: bool) -> list[dict[str, str]]:
    return [_standing(board, record, with_status) for record in board.standings().to_dict("records")]


def _standing(board: SuiteBoard, record: dict[str, Any], with_status: bool) -> dict[str, str]:
    known = {key: value for key, value in record.items() if pd.notna(value)}
    mean, low, high = (fixed(known.get(f"mean_rank{end}"), 1) for end in ("", "_low", "_high"))
    cells = {
        "rank": str(known.get("rank", "")),
        "method": known["method"],
        "mean rank": f"{mean} [{low}, {high}]" if mean else f"on {known['boards']} of {len(board.suite.boards)}",
        "development": fixed(known.get("development_rank"), 1),
        "held back": fixed(known.get("held_back_rank"), 1),
    }
    for rival in _SHOWN_RIVALS:
        counts = [known.get(f"{word}_vs_{rival}") for word in ("wins", "ties", "losses")]
        cells[f"vs {rival}"] = "" if None in counts else "/".join(map(str, counts))
    for key in ("rounds", "median_bytes", "most_bytes"):
        cells[key.replace("_", " ")] = f"{known[key]:,}" if key in known else ""
    return cells | {
        "diverged": f"on {known['diverged']}" if known["diverged"] else "",
        "status": status_text(known["status"], known.get("repeats_rerun"), known["repeats"]) * with_status,
    }


def _groups(board: SuiteBoard) -> list[dict[str, str]]:
    best, rows = board.ranked_methods().head(5).set_index("method"), []
    results = {(name, rival): board.results(name, rival) for name in best.index for rival in _SHOWN_RIVALS}
    for group, boards in {"development": board.suite.development, "held back": board.suite.held_back}.items():
        for name, rank in best[f"{group.replace(' ', '_')}_rank"].sort_values(kind="stable").items():
            counts = {
                f"vs {rival}": tally([sign for own, sign in results[name, rival].items() if own in boards])
                for rival in _SHOWN_RIVALS
            }
            rows.append({"group": group, "method": name, "mean rank": fixed(rank, 1)} | counts)
    return rows


def _frontier(board: SuiteBoard) -> list[dict[str, str]]:
    return [
        {
            "rank": str(row.rank),
            "method": row.method,
            "mean rank": fixed(row.mean_rank, 1),
            "median bytes ratio": ratio_text(row.median_bytes_ratio),
            "most bytes ratio": ratio_text(row.most_bytes_ratio),
        }
        for row in board.ranked_methods().itertuples()
        if row.method in frontier(board)
    ]


def percent(gain: Interval) -> str:
    return with_interval(gain, 100, 1)


def score_text(placing: Placing) -> str:
    (score,) = metric_texts(placing.board, placing.board.metric, [placing.score])
    return f"{placing.board.ranking.title} {score}"


def _best(board: SuiteBoard, name: str) -> dict[str, str]:
    own = board.boards[name]
    cells = {"benchmark": name, "group": "development" if name in board.suite.development else "held back"}
    if (row := own.leading_method) is None:
        return cells
    leader, pooled = Placing(own, row, row.series), own.pooled(row)
    cells |= {"method": row.name, "score": score_text(leader)}
    rivals = {rival: board.placing(rival, name) for rival in _SHOWN_RIVALS}
    rivals["local"] = Placing(own, row, own.alone(row))
    rivals["pooled"] = Placing(own, pooled, pooled.series) if pooled else None
    for rival, other in rivals.items():
        cells[f"vs {rival}"] = (
            "" if other and other.row is row and rival == "fedavg" else percent(leader.gain_over(other))
        )
    return cells | {"best pooled": pooled.name if pooled else ""}


def _sites(board: SuiteBoard, name: str) -> dict[str, str]:
    own = board.boards[name]
    sizes = own.rows[0].entry.run.manifest.patients
    shares = {key: f"{100 * share:.1f}%" for key, share in board.differences[name].items()}
    return {
        "benchmark": name,
        "sites": str(len(sizes)),
        "patients" if own.benchmark.data.kind == "tables" else "examples": f"{sum(sizes.values()):,}",
        "outcome differs": shares.get("outcome", ""),
        "columns differ": shares.get("columns", ""),
        "columns unshared": shares.get("unshared", ""),
        "pooling gains": percent(board.gain("centralized", "local", name)),
        "personalizing gains": percent(board.gain("centralized-mixed", "centralized", name)),
    }
