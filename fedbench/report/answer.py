"""The sentences that say which method is best on a board or a suite, how sure that is, and what it costs.

Names stand between backticks, which Markdown and the pages both show as code.
"""

from collections.abc import Iterator, Sequence

from fedbench.engine.scores import LOCAL
from fedbench.leaderboard.board import Board
from fedbench.leaderboard.rows import Row
from fedbench.leaderboard.suite import THRIFTY, SuiteBoard
from fedbench.report.names import DIVISION_TITLES
from fedbench.report.numbers import size_text

OWN_METHODS = ("fedgamm", "fedpool")
"""The methods that were designed for fedbench, and on its own benchmarks."""
HOW_DECIDED = "A win or a loss has a paired 95% interval wholly on one side of 0, and all else is a tie."
RIVALS = {"local": "training alone", "fedavg": "FedAvg", "pooled": "the best pooled reference"}
_MOST_NAMED = 3
_VERBS = {1: "beats", 0: "ties with", -1: "loses to"}


def verdict(board: Board) -> str:
    """Return the best method of a board with its standing, or nothing if there are not two to choose from."""
    if len(board.contenders) < 2:
        return ""
    if (leader := board.leading_method) is None:
        return "No method is named the best, as this board is not ranked."
    return " ".join(_verdict(board, leader))


def _verdict(board: Board, leader: Row) -> Iterator[str]:
    yield f"The best federated method is {_named(leader.name, leader).rstrip(',')}."
    if leader.division != (first := board.rows[0].division):
        usual = board.leader(row for row in board.contenders if row.division == first)
        yield f'It is in the division "{DIVISION_TITLES[leader.division]}", further down.'
        yield from [f"The first division's methods, led by `{usual.name}`, do no better."] if usual else []
    close = [row.name for row in board.close_rivals(leader)]
    said = {
        "unknown": "There are too few repeats or training seeds to say whether its lead is real.",
        "within the noise": f"Its lead is within the noise: {_not_behind(close)}.",
        "clear": "It is clearly ahead of every other method.",
    }
    yield from [said[how]] if (how := lead(board, leader)) else []
    if results := [f"{_VERBS[sign]} {RIVALS[rival]}" for rival, sign in against_references(board, leader).items()]:
        yield f"It {', and '.join(results)}."


def lead(board: Board, leader: Row) -> str:
    """Return whether the leader is ahead of every other method: `clear`, `within the noise` or `unknown`.

    It is empty if the other rows are all of the leader's own method.
    """
    if all(row.family == leader.family for row in board.contenders):
        return ""
    if not _has_intervals(board):
        return "unknown"
    return "within the noise" if board.close_rivals(leader) else "clear"


def against_references(board: Board, row: Row) -> dict[str, int]:
    """Return a row's win (1), tie (0) or loss (-1) against `local` and `pooled`, where that is known."""
    rivals = {"local": (row, board.alone(row))} if LOCAL in row.scores.values else {}
    rivals |= {"pooled": (pooled, pooled.series)} if (pooled := board.pooled(row)) else {}
    signs = {name: board.standing(row, row.series, *rival) for name, rival in rivals.items()}
    return {name: sign for name, sign in signs.items() if sign is not None and _has_intervals(board)}


def _has_intervals(board: Board) -> bool:
    """One seed's intervals cover the patients alone, so they cannot tell two methods from two seeds."""
    uncertainty = board.benchmark.uncertainty
    return board.rows[0].scores.repeats >= uncertainty.fewest_repeats and getattr(uncertainty, "n_seeds", 0) != 1


def divisions_text(board: Board) -> str:
    return f"The rows are in {len(board.divisions)} divisions, each ranked by itself." * (len(board.divisions) > 1)


def headline(board: SuiteBoard) -> dict[str, str]:
    """Return the answers to `which`, `how sure` and `cost`, or none if there are not two ranked methods."""
    if (name := board.leading_method) is None or len(methods := board.distinct_methods()) < 2:
        return {}
    which = (
        f"{_named(name, board.any_row(name))} has the best mean rank of {len(methods)} federated methods, on "
        f"{len(board.boards)} benchmarks of real data."
    )
    results = [f"It {text}." for rival in RIVALS if (text := results_text(board, name, rival))]
    close = board.close_rivals(name)
    sure = (
        f"Its lead is within the noise: {_not_behind(close)}." if close else "It clearly outranks every other method."
    )
    return {
        "which": " ".join([which, *results]),
        "how sure": " ".join([sure, _single_boards(board, name), _held_back(board, name), _checked(board, name)]),
        "cost": " ".join(_cost(board, name)),
    }


def results_text(board: SuiteBoard, name: str, rival: str) -> str:
    """Return words such as `beats FedAvg on 5, ties on 1 and loses on 1 (skin)`."""
    results = board.results(name, rival)
    counts = {sign: count for sign in _VERBS if (count := list(results.values()).count(sign))}
    if set(counts) == {0}:
        return f"only ties with {RIVALS[rival]}, on all {len(results)}"
    parts = [
        f"{_VERBS[sign].split()[0] if place else f'{_VERBS[sign]} {RIVALS[rival]}'} on {count}"
        for place, (sign, count) in enumerate(counts.items())
    ]
    lost = [f"`{benchmark}`" for benchmark, sign in results.items() if sign < 0]
    return _joined(parts) + (f" ({', '.join(lost)})" if 0 < len(lost) <= _MOST_NAMED else "")


def is_own(row: Row) -> bool:
    return bool(row.method and row.method.built_in and row.method.method in OWN_METHODS)


def self_reported(board: SuiteBoard, name: str) -> int:
    """Return on how many benchmarks the row's entry was not run again."""
    return sum(one.row.entry.repeats_rerun is None for one in board.placings[name].values())


def _single_boards(board: SuiteBoard, name: str) -> str:
    led = [one for one in board.placings[name].values() if one.row is one.board.leading_method]
    clear = sum(lead(one.board, one.row) == "clear" for one in led)
    beyond = f", and beyond the noise on {clear or 'none'} of those" if led else ""
    return f"It is the best method on {len(led) or 'none'} of the {len(board.boards)} boards{beyond}."


def _held_back(board: SuiteBoard, name: str) -> str:
    ranks = board.ranked_methods().set_index("method")["held_back_rank"][board.distinct_methods()]
    ahead = [f"`{one}`" for one, rank in ranks.items() if rank < ranks[name]]
    level = [f"`{one}`" for one, rank in ranks.items() if rank == ranks[name] and one != name]
    place = f"behind {_joined(ahead)}" if ahead else f"level with {_joined(level)}" if level else "first too"
    held_back = f"On the {len(board.suite.held_back)} benchmarks that are held back from development"
    seen = " Results on those were known when it was designed." * (name in board.suite.seen_by)
    return f"{held_back}, it is {place}, among federated methods.{seen}"


def _checked(board: SuiteBoard, name: str) -> str:
    entries = {id(one.row.entry): one.row.entry for own in board.placings.values() for one in own.values()}.values()
    if unchecked := sum(entry.repeats_rerun is None for entry in entries):
        return (
            f"Of the suite's {len(entries)} entries, {unchecked} are self-reported, and so are "
            f"{self_reported(board, name) or 'none'} of this method's {len(board.boards)}."
        )
    return f"None of the suite's {len(entries)} entries is self-reported: each was run again in some of its repeats."


def _cost(board: SuiteBoard, name: str) -> Iterator[str]:
    own = board.ranked_methods().set_index("method").loc[name]
    compared = "fedavg" in board.whole and name != "fedavg"
    ratio = f", {own['median_bytes_ratio']:.1f} times FedAvg's bytes" if compared else ""
    yield (
        f"One federation sends {size_text(own['median_bytes'])} on the median benchmark{ratio}, and takes at most "
        f"{own['rounds']} rounds."
    )
    if (thrifty := board.best_thrifty()) not in (None, name):
        yield f"Within {THRIFTY} times FedAvg's bytes on every benchmark, the best is `{thrifty}`."


def _named(name: str, row: Row) -> str:
    return f"`{name}`, one of fedbench's own," if is_own(row) else f"`{name}`"


def _not_behind(names: Sequence[str]) -> str:
    shown = [f"`{name}`" for name in (names if len(names) <= _MOST_NAMED else names[: _MOST_NAMED - 1])]
    more = [f"{len(names) - len(shown)} more"] if len(shown) < len(names) else []
    return f"{_joined([*shown, *more])} {'is' if len(names) == 1 else 'are'} not clearly behind"


def _joined(parts: Sequence[str]) -> str:
    return " and ".join(filter(None, [", ".join(parts[:-1]), *parts[-1:]]))
