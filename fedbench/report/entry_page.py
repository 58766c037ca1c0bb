"""Each entry of a board as a web page."""

import inspect
import shlex
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from urllib.parse import quote

import pandas as pd

from fedbench import strategies
from fedbench.engine.evaluation import CALCULATOR
from fedbench.engine.scores import FREE_RIDING, Series
from fedbench.leaderboard.board import Board
from fedbench.leaderboard.entries import Entry
from fedbench.leaderboard.rerun import CURVE_REPEATS
from fedbench.leaderboard.rows import Row
from fedbench.report import standings
from fedbench.report.addresses import REFERENCES_ANCHOR, Addresses
from fedbench.report.answer import is_own
from fedbench.report.board_page import table_of
from fedbench.report.explanation import scaled
from fedbench.report.glossary import TERMS
from fedbench.report.names import DIVISION_TITLES, card_of, meaning_of, silo_names
from fedbench.report.numbers import with_interval
from fedbench.report.page import Block, Code, Heading, Line, Links, Table, Text, write_page
from fedbench.report.provenance import what_ran

_SUMMARY = ("rank", "method", "mean", "tie", "vs local", "vs pooled", "rounds", "bytes", "ε, δ")


def write_entry_pages(folder: Path, board: Board, site: Addresses) -> None:
    """Write the page of each entry to which a row of the board leads."""
    entries: dict[str, list[Row]] = defaultdict(list)
    for row in board.rows:
        entries[board.filed_row(row).entry.name].append(row)
    tables = standings.text_tables(board, _SUMMARY)
    for name, rows in entries.items():
        page = site.entry(board.benchmark.name, name)
        here = site.seen_from(page)
        blocks = _blocks(board, board.filed_row(rows[0]).entry, rows, tables, here)
        title = f"{name} on {board.benchmark.name}"
        write_page(folder / page, title, list(blocks), synthetic=board.benchmark.synthetic, menu=here.menu)


def _blocks(
    board: Board, entry: Entry, rows: Sequence[Row], tables: Mapping[str, pd.DataFrame], site: Addresses
) -> Iterator[Block]:
    name = board.benchmark.name
    folder = f"leaderboards/{name}/{entry.name}"
    links = {f"Its board: {board.benchmark.title}": site.board(name)}
    links |= {"Its dataset": site.dataset(name)} if card_of(board) else {}
    yield Links(links | ({"Its files": f"{site.repository}/tree/main/{quote(folder)}"} if site.repository else {}))
    method, references = next((row for row in rows if row.method), None), [row for row in rows if not row.method]
    if method:
        yield Text(meaning_of(method) + " It is one of fedbench's own methods." * is_own(method), lead=True)
        yield from _standing(board, [method], tables)
        yield from (Heading("By hospital"), _by_hospital(board, method), Heading("Curves"), *_curves(board, entry))
        yield from [Heading("The references that were run with it", REFERENCES_ANCHOR)] * bool(references)
    else:
        yield Text("These are the references that the board's methods are compared with.", lead=True)
    yield from _standing(board, references, tables)
    yield from (Heading("Verification"), _checks(entry), Code(shlex.join(["fedbench", "verify", folder])))
    yield from (Heading("Settings"), *what_ran(entry.run, board.benchmark, f"{folder}/"), *_sources(entry))


def _standing(board: Board, rows: Sequence[Row], tables: Mapping[str, pd.DataFrame]) -> Iterator[Block]:
    """Yield the lines that these rows have on the board, under the name of their division."""
    for division, own in board.divisions.items():
        if places := [place for place, row in enumerate(own) if row in rows]:
            shown, title = tables[DIVISION_TITLES[division]].iloc[places], DIVISION_TITLES[division]
            among = f" The rank is among the {sum(row.ranked for row in own)} ranked rows of "
            caption = (
                f"The mean {board.ranking.title}{scaled(board.ranking)}, measured on "
                f"{'synthetic' if board.benchmark.synthetic else 'real'} data. Differences have paired 95% intervals."
            ) + (f"{among}{'this division' if len(board.divisions) > 1 else 'the board'}." if "rank" in shown else "")
            yield from [Heading(f'In the division "{title}"', level=3)] * (len(board.divisions) > 1)
            yield table_of(board, shown.loc[:, (shown != "").any()], caption)


def _checks(entry: Entry) -> str:
    status = standings.status_text(entry.status, entry.repeats_rerun, entry.run.scores.repeats)
    text = f"It is marked {status}{TERMS[entry.status].removeprefix('A status')}"
    if CALCULATOR in entry.run.manifest.details:
        return f"{text} As a declared formula, it may know what it did not learn here."
    if entry.leak_checks:
        return f"{text} On data that it cannot have seen, it behaved as an honest learner."
    return text if entry.run.manifest.method == "references" else f"{text} It was not checked for leaks."


def _by_hospital(board: Board, row: Row) -> Table:
    patients, metric = row.entry.run.manifest.patients, board.metric
    table = pd.DataFrame({"silo": silo_names(board, row.scores.silos)})
    table["patients"] = [f"{patients[silo]:,}" for silo in row.scores.silos]
    alone = board.alone(row)
    arms = {"federated": row.series, FREE_RIDING: Series(row.series.method, FREE_RIDING), alone.method: alone}
    for name, series in arms.items():
        table[name] = standings.metric_texts(board, metric, board.per_silo(row.of(metric, series)))
    gaps = map(board.benchmark.uncertainty.interval, (row.of(metric) - row.of(metric, alone)).T)
    table["vs local"] = [with_interval(gap, board.ranking.factor, standings.decimals_of(board, metric)) for gap in gaps]
    return table_of(
        board, table.loc[:, (table != "").any()], f"The {board.ranking.title}{scaled(board.ranking)} at each."
    )


def _curves(board: Board, entry: Entry) -> Iterator[Block]:
    metric, validated = board.ranking, entry.run.manifest.details.get("validation_by_round")
    points = [(round, sent / 1e6, value) for round, (sent, value) in enumerate(entry.curve, 1) if value is not None]
    caption = f"On the test rows of the first {CURVE_REPEATS} repeats, at the settings that tuning chose most often."
    if not points and isinstance(validated, list):
        points = [(round, 0.0, value) for round, value in enumerate(validated, 1) if isinstance(value, float)]
        caption = "On each fold's validation studies, as the entry states it."
    if len(points) < 2:
        yield (
            "It takes one round, so it has no curve." if points else "It has none. `fedbench run --curves` draws them."
        )
        return
    rounds, megabytes, values = zip(*points, strict=True)
    scores, label = [metric.factor * value for value in values], metric.title + scaled(metric)
    yield Line(rounds, scores, "round", label, caption)
    if megabytes[-1] > megabytes[0]:
        yield Line(megabytes, scores, "MB sent in one federation", label, "The same, by what was sent both ways.")


def _sources(entry: Entry) -> Iterator[Block]:
    run, files = entry.run, {f"{key}.py": text for key, text in entry.run.sources.items()}
    if run.source is not None:
        files["method.py"] = run.source
    elif run.manifest.built_in and strategies.is_shipped(run.manifest.method):
        path = Path(inspect.getfile(strategies.built_in(run.manifest.method)))
        files[f"fedbench/strategies/{path.name}"] = path.read_bytes()
    for name, text in files.items():
        yield from (Heading(f"Source: {name}"), Code(text.decode("utf-8", "replace")))
