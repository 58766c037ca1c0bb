"""The part of a study's report that describes its patients: their flow, and a first table by site and by outcome."""

import math
import textwrap
from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np
import pandas as pd

from fedbench import benchmarks
from fedbench.benchmarks.own import reading_of
from fedbench.final import description
from fedbench.final.column_profile import ColumnProfile
from fedbench.final.fit import Final
from fedbench.final.performance import output_names
from fedbench.final.plausible import is_indicator
from fedbench.reading.report import counted
from fedbench.report import study_tables, study_words
from fedbench.report.figures import figure
from fedbench.report.page import Block, Picture, Table
from fedbench.report.study_words import WITHHELD, count, mean_and_deviation, percent

_MOST_SITES_ACROSS = 12
_READ, _LEFT_OUT, _FITTED, _OUTCOME = "read", "left out", "fitted", "outcome"


def tables(final: Final) -> dict[str, pd.DataFrame]:
    return {"flow": _flow_table(final), "by_outcome": _by_outcome_table(final)}


def blocks(folder: Path, final: Final, tables: Mapping[str, pd.DataFrame]) -> Iterator[Block]:
    yield from (*_flow(folder, final, tables["flow"]), _sites(final), _columns(final))
    if "by_outcome" in tables:
        yield _by_outcome(final, tables["by_outcome"])


def _classes(final: Final) -> dict[str, float]:
    """Return the rows of each class of the outcome, in the order of `subgroups.classes_of`. Some outcomes have none."""
    outcome, events = final.plan.outcome, [one.events for one in final.totals]
    if outcome.name == "classes":
        return dict(zip(output_names(outcome), events, strict=True))
    names = {"binary": ("without the outcome", "with the outcome"), "survival": ("censored", "with the event")}
    return dict(zip(names.get(outcome.name, ()), (final.rows - events[0], events[0]), strict=False))


def _flow_table(final: Final) -> pd.DataFrame:
    rows = [(_READ, f"at {counted(len(final.profiles), 'site')}", final.rows + sum(final.dropped.values()))]
    rows += [(_LEFT_OUT, reason, number) for reason, number in final.dropped.items()]
    rows += [
        (_FITTED, "in the model", final.rows),
        *((_OUTCOME, name, int(size)) for name, size in _classes(final).items()),
    ]
    return pd.DataFrame(rows, columns=["step", "which", "rows"])


def _draw_flow(path: Path, final: Final, flow: pd.DataFrame) -> None:
    """Positions are in inches from the top left."""

    def texts(step: str, lead: str) -> list[str]:
        own = flow[flow["step"] == step].itertuples()
        return [textwrap.fill(f"{one.rows:,} {lead}{one.which}", 44) for one in own]

    word, classes = f"{study_words.rows_word(final)} ", texts(_OUTCOME, "")
    reasons = "\n".join(texts(_LEFT_OUT, "left out: ")) or "none left out"
    classes = classes if len(classes) < 3 else ["\n".join(classes)]
    gap, below = 0.95 + 0.17 * reasons.count("\n"), 0.7 + 0.17 * classes[0].count("\n") if classes else 0.0
    top, fork, fitted = (2.1, 0.6), (2.1, 0.6 + gap / 2), (2.1, 0.6 + gap)
    size, synthetic = (6.6, 0.9 + gap + below), final.plan.benchmark.synthetic
    with figure(path, "The flow of patients", size, synthetic=synthetic, auto_layout=False) as canvas:
        plot = canvas.add_axes((0, 0, 1, 1), xlim=(0, size[0]), ylim=(size[1], 0))
        plot.set_axis_off()

        def box(words: str, at: tuple[float, float], source: tuple[float, float], align: str = "center") -> None:
            frame = {"boxstyle": "square,pad=0.5", "facecolor": "white", "linewidth": 0.7}
            plot.text(*at, words, ha=align, va="center", bbox=frame)
            plot.plot(*zip(source, at, strict=True), color="black", linewidth=0.7)

        box(texts(_READ, word)[0], top, top)
        box(reasons, (3.3, fork[1]), fork, "left")
        box(texts(_FITTED, word)[0], fitted, top)
        for place, words in enumerate(classes):
            box(words, (fitted[0] + 2.1 * (place - (len(classes) - 1) / 2), fitted[1] + 0.3 + below / 2), fitted)


def _by_outcome_table(final: Final) -> pd.DataFrame:
    """Return a row for each class of the outcome and each measurement or level. What is withheld is blank."""
    classes, summaries, rows = _classes(final), final.summaries, []
    for position, column in enumerate(final.plan.columns if classes else ()):
        common = [{"outcome": name, "column": column.name} for name in classes]
        groups = [group for group in summaries.subgroups if group.column == position]
        if (moments := summaries.moments.get(position)) is not None:
            hides_gaps = any(group.name == "unknown" and np.isnan(group.by_outcome).any() for group in groups)
            for own, (known, mean, variance) in zip(common, moments, strict=True):
                deviation = math.sqrt(max(variance, 0) * known / (known - 1)) if known > 1 else math.nan
                if hides_gaps and final.options.runtime == "local":
                    # The rows, or all digits of a mean over them, would tell the outcome of those few with a gap.
                    known, mean, deviation = math.nan, float(f"{mean:.3g}"), float(f"{deviation:.3g}")
                rows.append(own | {"level": "", "rows": known, "mean": mean, "sd": deviation, "mixed": False})
        for group in groups:
            if column.levels or group.name in ("1", "unknown"):
                for own, found, total in zip(common, group.by_outcome, classes.values(), strict=True):
                    share = found / total if total else math.nan
                    rows.append(own | {"level": group.name, "rows": found, "mean": share, "mixed": group.is_mixed})
    table = pd.DataFrame(rows, columns=["outcome", "column", "level", "rows", "mean", "sd", "mixed"])
    return table.astype({"rows": "Int64"})


def _by_outcome(final: Final, table: pd.DataFrame) -> Table:
    classes, rows = _classes(final), []
    for (column, level), own in table.groupby(["column", "level"], sort=False):
        name = study_words.subgroup_name(final, str(column), str(level), own["mixed"].any())
        cells = [
            WITHHELD
            if np.isnan(one.mean)
            else f"{one.rows:,} ({one.mean:.1%})"
            if level
            else mean_and_deviation(one.mean, one.sd)
            for one in own.itertuples()
        ]
        rows.append([name, *cells])
    caption = (
        "The patients by outcome: means with standard deviations, or counts with their shares of the outcome's rows."
    )
    if final.options.runtime != "local":
        caption += " A mean is over the sites with enough values for each outcome. `by_outcome.csv` has its rows."
    titles = ["column", *(f"{name} ({number:,.0f})" for name, number in classes.items())]
    return Table(pd.DataFrame(rows, columns=titles), caption + study_words.MIXED * bool(table["mixed"].any()))


def _flow(folder: Path, final: Final, flow: pd.DataFrame) -> Iterator[Block]:
    rows = counted(sum(final.dropped.values()), "row") if final.dropped else "no row"
    text, name = (
        f"The model was fitted to {study_words.fitted_to(final)}, and left out {rows}.",
        final.plan.benchmark.name,
    )
    if final.options.runtime != "local":
        text += (
            " Each site counts for itself the rows of its table that it could not use, such as those with no outcome."
        )
    elif name in benchmarks.summaries() and not reading_of(final.plan.benchmark):
        text += f" `fedbench info {name}` tells whom the dataset itself excludes."
    yield text
    _draw_flow(path := folder / "flow.svg", final, flow)
    yield Picture(path, "The flow of patients. `flow.csv` has the figures.")
    if not final.dropped:
        return
    reasons = pd.DataFrame({"reason": list(final.dropped), "rows": list(map(count, final.dropped.values()))})
    yield Table(reasons, "The rows that were left out, in all sites together.")


def _sites(final: Final) -> Table:
    plan, outcome = final.plan, final.plan.benchmark.outcome
    sites = pd.DataFrame({"site": list(final.profiles)})
    sites["patients"] = [count(final.site_patients[site]) for site in final.profiles]
    if final.rows != final.patients:
        sites["rows"] = [count(own[0].patients) for own in final.profiles.values()]
    for position, name in enumerate(output_names(outcome) if outcome.name in study_tables.WITH_EVENTS else ()):
        events = [count(final.apparent[site][position].events) for site in final.profiles]
        sites[f"events: {name}" if name else "events"] = events
    features = [own[: len(plan.columns)] for own in final.profiles.values()]
    sites["missing values"] = [count(sum(one.patients - one.known for one in own)) for own in features]
    sites["columns it lacks"] = [sum(one.known == 0 for one in own) for own in features]
    caption = "Each site's patients. A column that a site lacks counts as missing there."
    return Table(sites, f"{caption} A figure that would tell of a few patients is withheld, here and below.")


def _columns(final: Final) -> Table:
    rows, across = [], len(final.profiles) <= _MOST_SITES_ACROSS
    columns = (*final.plan.columns, *study_words.outcome_columns(final.plan.benchmark))
    for position, (column, whole) in enumerate(zip(columns, final.pooled, strict=True)):
        own = [profiles[position] for profiles in final.profiles.values()]
        between = percent(description.share_between(own), 0)
        for number, level in enumerate(column.levels or ("",)):
            name = f"{column.name} = {level}" if level else study_words.titled(column)
            texts = [_described(one, number, bool(level)) for one in (whole, *(own if across else ()))]
            rows.append([name, count(whole.patients - whole.known), between, *texts])
    titles = ["column", "missing", "between sites", "all sites", *(final.profiles if across else ())]
    return Table(
        pd.DataFrame(rows, columns=titles),
        "Means with standard deviations, or shares. Between sites is ω², the share of a column's variance that lies "
        "between the sites. `sites.csv` has each site's figures, with its missing values.",
    )


def _described(profile: ColumnProfile, level: int, is_share: bool) -> str:
    if profile.known == 0:
        return ""
    if np.isnan(mean := profile.means[level]):
        return WITHHELD
    if is_share or is_indicator(profile):
        return percent(mean, 1)
    return mean_and_deviation(mean, study_tables.standard_deviation(profile))
