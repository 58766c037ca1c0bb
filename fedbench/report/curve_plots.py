"""A run's scores by round and by bytes sent."""

from pathlib import Path

import pandas as pd
from matplotlib.ticker import EngFormatter, MaxNLocator

from fedbench.engine.scores import CENTRALIZED, FEDERATED, FREE_RIDING
from fedbench.leaderboard.board import Board
from fedbench.reading.report import counted
from fedbench.report.explanation import scaled
from fedbench.report.figures import COLOURS, figure
from fedbench.report.page import Picture


def draw_curves(path: Path, board: Board, curves: pd.DataFrame) -> Picture:
    """The references are drawn only where the curves are of the silos that they were scored at."""
    own, metric = curves[curves["metric"] == board.metric], board.ranking
    tested = set(own["silo"]) <= set(board.rows[0].scores.silos)
    if tested:
        own = own[~own["silo"].isin(list(board.thin_silos))]
    own = own.assign(value=metric.factor * own["value"], bytes=own["bytes_up"] + own["bytes_down"])
    own = with_joining(own)
    patients = board.rows[0].entry.run.manifest.patients if board.benchmark.by_patients else {}
    weights = own["value"].notna() * own["silo"].astype(str).map(lambda silo: patients.get(silo, 1))
    groups = own.assign(value=own["value"] * weights, weight=weights).groupby(["arm", "round", "repeat"], observed=True)
    by_repeat = groups[["bytes"]].mean().assign(value=groups["value"].sum() / groups["weight"].sum())
    means = by_repeat.groupby(["arm", "round"], observed=True).mean().reset_index("round")
    row = next(row for row in board.rows if row.method)
    references = [series for series in (board.alone(row), CENTRALIZED) if tested and series in row.scores.values]
    title = f"{row.name}: {'test' if tested else 'validation'} {metric.title}{scaled(metric)}"
    with figure(path, title, (9, 3.8), synthetic=board.benchmark.synthetic) as canvas:
        by_round, by_bytes = canvas.subplots(1, 2, sharey=True)
        for plot, axis in ((by_round, "round"), (by_bytes, "bytes")):
            for arm, points in means.groupby("arm", observed=True):
                plot.plot(points[axis], points["value"], ".-" if arm == FEDERATED else ".:", label=arm)
            for series, colour in zip(references, COLOURS[3:], strict=False):
                level = metric.factor * board.interval(board.counted(row, series)).estimate
                plot.axhline(level, color=colour, linestyle="--", linewidth=1, label=series.method)
        by_round.set(xlabel="round", ylabel=metric.title + scaled(metric))
        by_round.xaxis.set_major_locator(MaxNLocator(integer=True))
        by_bytes.set(xlabel="bytes sent both ways in one federation")
        by_bytes.xaxis.set_major_formatter(EngFormatter("B"))
        canvas.legend(*by_round.get_legend_handles_labels(), loc="outside lower center", ncols=5)
    if not tested:
        return Picture(path, "Means over folds and centres, of the global model on each fold's validation studies.")
    return Picture(
        path,
        "Means over silos and repeats, as if the federation had ended after that round. Settings were chosen for the "
        "full run, on training rows, and no test score had a say in anything.",
    )


def with_joining(curves: pd.DataFrame) -> pd.DataFrame:
    """Return the curves with a federated one of just the free-riders, where those are only some of the silos."""
    arms, scored = curves["arm"].astype(str), curves["value"].notna()
    riders = set(curves["silo"][scored & (arms == FREE_RIDING)])
    if not riders or riders >= set(curves["silo"][scored & (arms == FEDERATED)]):
        return curves
    joining = curves[(arms == FEDERATED) & curves["silo"].isin(riders)].assign(arm="joining, at those silos")
    named = arms.replace(FREE_RIDING, f"{FREE_RIDING}, at {counted(len(riders), 'silo')}")
    return pd.concat([curves.assign(arm=named), joining], ignore_index=True)
