"""Figure 5: how training alone, joining and free-riding compare as a hospital's training set grows."""

import math
from pathlib import Path

import pandas as pd
from matplotlib.axes import Axes

from fedbench.engine import arms
from fedbench.engine.benchmark import Benchmark
from fedbench.engine.evaluation import Evaluator
from fedbench.engine.executor import run_tasks
from fedbench.engine.options import Options
from fedbench.engine.tasks import Task
from fedbench.metrics.averages import mean_of_defined
from fedbench.references.fixed import calculators_of
from fedbench.report.figures import COLOURS, figure
from fedbench.report.numbers import fixed
from fedbench.report.page import Block, Picture, Table
from fedbench.reproductions.base import Reproduction, ReproductionRequest
from fedbench.reproductions.prostate import published
from fedbench.strategies.one_shot import OneShot
from fedbench.utils.errors import FedbenchError

REPEATS = 1_000
# 0.3, and half a unit of the stored decimal. Ten rows are often separable, where the authors' solver stops early.
TOLERANCE, JUDGED_FROM = 0.35, 30
# The paper's limit: beyond it, too few hospitals are left to average.
AVERAGED_UP_TO = 400
DRAWN_UP_TO = 1500
UNPAIRED = "federated − free-riding, as published (unpaired)"


def compute(benchmark: Benchmark, options: Options) -> pd.DataFrame:
    """Mean AUC × 100, with a row for each silo and training size, and a column for each arm."""
    silos, design = benchmark.silos, benchmark.design
    most = {
        silo: min(count - (design.test_size(count) or 0), DRAWN_UP_TO) for silo, count in benchmark.patients().items()
    }
    points = [(silo, size) for silo in silos for size in range(10, most[silo], 20)]
    if not points:
        raise FedbenchError("Learning curves need a silo with more than 10 training patients.")
    memberships = (
        *(arms.local(silo, size) for silo, size in points),
        *(arms.joining(silo, silos, size) for silo, size in points),
        *(arms.free_riding(silo, silos) for silo in silos),
    )
    experiment, task = benchmark.experiment(options.seed), Task((OneShot(),), memberships)
    (result,) = run_tasks(experiment, [task], ["auc"], options, 2 * benchmark.chunk, Evaluator(benchmark).identity())
    means = 100 * mean_of_defined(result.values[:, :, 0], axis=0)
    index = pd.MultiIndex.from_tuples(points, names=["silo", "size"])
    curves = pd.DataFrame({"local": means[: len(points)], "federated": means[len(points) : -len(silos)]}, index)
    levels = pd.DataFrame({"free-riding": means[-len(silos) :]}, pd.Index(silos, name="silo"))
    if ettala := calculators_of(benchmark).get("ettala"):
        aucs = ettala.scores(benchmark.dataset, experiment, options.repeats, ["auc"])[:, :, 0]
        levels["ettala"] = 100 * mean_of_defined(aucs, axis=0)
    return curves.join(levels)


def differences(curves: pd.DataFrame) -> pd.DataFrame:
    """Return the differences by training size, over the hospitals that have so many rows."""
    means = curves.groupby("size").mean().loc[:AVERAGED_UP_TO]
    return pd.DataFrame(
        {
            "local − federated": means["local"] - means["federated"],
            "local − free-riding": means["local"] - means["free-riding"],
            "federated − free-riding": means["federated"] - means["free-riding"],
            UNPAIRED: means["federated"] - curves["free-riding"].groupby("silo").first().mean(),
        }
    )


def overtaking(lead: pd.Series) -> tuple[str, str]:
    """The first size at which `lead` is above 0, and the size from which it stays there."""
    ahead = lead > 0
    stays = ahead[::-1].cummin()[::-1]
    never = f"not by {lead.index[-1]}"
    return str(ahead.idxmax()) if ahead.any() else never, str(stays.idxmax()) if stays.any() else never


def reproduce(request: ReproductionRequest, folder: Path) -> Reproduction:
    benchmark, options = request.benchmark, request.options(REPEATS)
    curves = compute(benchmark, options)
    cells = (((arm, size, silo), value) for arm in curves for (silo, size), value in curves[arm].items())
    comparison, gaps = published.compare(request, 5, cells), differences(curves)
    leads = {"mean over hospitals": gaps["local − federated"]}
    leads |= dict((curves["local"] - curves["federated"]).unstack("silo", sort=False).items())
    summary = pd.DataFrame(
        [(name, *overtaking(lead.dropna().sort_index())) for name, lead in leads.items() if lead.notna().any()],
        columns=["hospital", "training alone first beats joining at size", "and stays ahead from"],
    )
    title = f"{benchmark.title}: figure 5, mean AUC × 100 over {len(options.repeats):,} repeats"
    _draw_curves(folder / "figure5.png", title, curves, comparison, benchmark.synthetic)
    with figure(
        folder / "figure5-differences.png", "Mean differences", (11, 4), synthetic=benchmark.synthetic
    ) as canvas:
        alone, joining = canvas.subplots(1, 2)
        _draw_differences(alone, joining, gaps)
    hospitals = curves.groupby("size").size().rename("hospitals")
    judged = comparison[comparison["row"] >= JUDGED_FROM]
    matches, verdict = published.verdict(request, judged, REPEATS, TOLERANCE)
    blocks: list[Block] = [
        *published.opening(request),
        Picture(folder / "figure5.png", "One hospital trains on fewer rows, while the others keep all of theirs."),
        Picture(
            folder / "figure5-differences.png",
            "Solid curves compare the same hospitals on the same test patients. The published curve holds free-riding "
            "at its mean over all hospitals, while its federated mean covers only those with enough patients.",
        ),
        Table(
            gaps.map(fixed).join(hospitals).reset_index().rename(columns={"size": "training patients"}),
            "The mean differences, in AUC × 100, and the hospitals that have so many patients.",
        ),
        *published.beside(comparison, TOLERANCE, None if matches is None else judged),
    ]
    return Reproduction(title, comparison, summary, matches, verdict, blocks)


def _draw_curves(path: Path, title: str, curves: pd.DataFrame, comparison: pd.DataFrame, synthetic: bool) -> None:
    silos = curves.index.unique("silo")
    rows = math.ceil(len(silos) / 4)
    with figure(path, title, (12, 2.6 * rows + 0.6), synthetic=synthetic) as canvas:
        for position, silo in enumerate(silos):
            plot = canvas.add_subplot(rows, 4, position + 1, title=silo, xlabel="training patients")
            for arm, style in zip(curves, (".-", ".-", "--", ":"), strict=False):
                plot.plot(curves.loc[silo, arm], style, markersize=3, label=arm)
            if len(theirs := comparison[comparison["column"] == silo].dropna(subset="published")):
                plot.plot(
                    theirs["row"], theirs["published"], "x", color="black", markersize=3, mew=0.5, label="published"
                )
        legends = max((one.get_legend_handles_labels() for one in canvas.axes), key=lambda pair: len(pair[0]))
        canvas.legend(*legends, loc="outside lower center", ncols=5)


def _draw_differences(alone: Axes, joining: Axes, gaps: pd.DataFrame) -> None:
    for name, colour in zip(gaps, COLOURS, strict=False):
        plot = alone if name.startswith("local") else joining
        plot.plot(gaps[name], "--" if name == UNPAIRED else ".-", color=colour, label=name)
    if (first := overtaking(gaps["local − federated"])[0]).isdecimal():
        alone.axvline(int(first), color="grey", linestyle=":", label=f"alone first beats joining at {first}")
    for plot, title in ((alone, "Train alone?"), (joining, "Join, or free-ride?")):
        plot.axhline(0, color="black", linewidth=0.6)
        plot.set(title=title, xlabel="training patients", ylabel="AUC points")
        plot.legend(loc="upper center", bbox_to_anchor=(0.5, -0.16))
