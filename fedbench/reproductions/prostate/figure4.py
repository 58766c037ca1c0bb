"""Figure 4: every hospital's model, and every federation without one hospital, tested on every hospital."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.patches import Rectangle

from fedbench.engine import arms
from fedbench.engine.arms import Arm, Target
from fedbench.engine.benchmark import Benchmark
from fedbench.engine.evaluation import Evaluator
from fedbench.engine.executor import run_tasks
from fedbench.engine.options import Options
from fedbench.engine.tasks import Task
from fedbench.metrics.averages import av_diag, av_h, av_off_diagonal, av_w, lso_gap, mean_of_defined
from fedbench.report.figures import figure, heat_map
from fedbench.report.numbers import fixed, with_interval
from fedbench.report.page import Picture
from fedbench.reproductions.base import Reproduction, ReproductionRequest
from fedbench.reproductions.prostate import published
from fedbench.strategies.one_shot import OneShot

REPEATS = 10_000
# Half a unit of the printed decimal, and 0.01 for the authors' L-BFGS stopping short of the optimum.
TOLERANCE = 0.06


@dataclass(frozen=True)
class Matrices:
    """Mean AUC × 100. The last axis is the hospital tested."""

    local: np.ndarray
    lso: np.ndarray
    centralized: np.ndarray
    federated: np.ndarray
    paired_gaps: np.ndarray
    """Each repeat's federated minus free-riding, on the same test patients."""


def memberships(silos: Sequence[str]) -> list[Arm]:
    tests = arms.tests_of(silos)
    local = [Arm(arms.local(silo).members, tests) for silo in silos]
    # The paper scores the hospital that was left out on all its rows. Its test rows follow, for the paired gap.
    left_out = [
        Arm(arms.free_riding(silo, silos).members, (*(Target(name, name == silo) for name in silos), Target(silo)))
        for silo in silos
    ]
    return [arms.federated(silos), arms.centralized(silos), *local, *left_out]


def compute(benchmark: Benchmark, options: Options) -> Matrices:
    count = len(benchmark.silos)
    task = Task((OneShot(),), tuple(memberships(benchmark.silos)))
    (result,) = run_tasks(
        benchmark.experiment(options.seed),
        [task],
        ["auc"],
        options,
        4 * benchmark.chunk,
        Evaluator(benchmark).identity(),
    )
    aucs = result.values[:, :, 0]
    means = 100 * np.array([mean_of_defined(cell) for cell in aucs.T])
    federated, centralized, local, left_out = np.split(means, np.cumsum([count, count, count * count]))
    free_riding = aucs[:, -len(left_out) :][:, count :: count + 1]
    gaps = 100 * lso_gap(aucs[:, :count], free_riding)
    return Matrices(local.reshape(count, count), left_out.reshape(count, -1)[:, :count], centralized, federated, gaps)


def reproduce(request: ReproductionRequest, folder: Path) -> Reproduction:
    benchmark, options = request.benchmark, request.options(REPEATS)
    silos, result = benchmark.silos, compute(benchmark, options)
    tables = {
        "local": (silos, result.local),
        "lso": (silos, result.lso),
        "centralized": (["all"], result.centralized[None]),
        "federated": (["all"], result.federated[None]),
    }
    cells = (
        ((table, row, column), value)
        for table, (rows, matrix) in tables.items()
        for row, values in zip(rows, matrix, strict=True)
        for column, value in zip(silos, values, strict=True)
    )
    comparison = published.compare(request, 4, cells)
    title = f"{benchmark.title}: figure 4, mean AUC × 100 over {len(options.repeats):,} repeats"
    _draw(folder / "figure4.png", title, benchmark, result)
    caption = (
        "Columns are the hospital tested. AV-H is a row's mean, and AV-W its mean weighted by patients. Boxes mark the "
        "diagonal, whose mean is AV-DIAG. A hospital that was left out is scored on all its patients."
    )
    matches, verdict = published.verdict(request, comparison, REPEATS, TOLERANCE)
    summary = _summary(request, result)
    blocks = [
        *published.opening(request),
        Picture(folder / "figure4.png", caption),
        *published.beside(comparison, TOLERANCE, None if matches is None else comparison),
    ]
    return Reproduction(title, comparison, summary, matches, verdict, blocks)


def _summary(request: ReproductionRequest, result: Matrices) -> pd.DataFrame:
    obtained: dict[str, float | np.ndarray] = {
        "centralized": av_h(result.centralized),
        "federated (one-shot)": av_h(result.federated),
        "local": av_diag(result.local),
        "free-riding": av_diag(result.lso),
        "free-riding minus local, at other hospitals": av_off_diagonal(result.lso - result.local),
        "LSO gap, as the paper has it": lso_gap(result.federated, np.diagonal(result.lso)),
    }
    known = published.HEADLINES if published.is_published(request) else {}
    rows = [(name, fixed(known.get(name), 1), fixed(float(value))) for name, value in obtained.items()]
    gap = with_interval(request.benchmark.uncertainty.interval(result.paired_gaps))
    rows.append(("LSO gap, paired, with its 95% interval", "", gap))
    return pd.DataFrame(rows, columns=["mean over hospitals", "published", "obtained"])


def _draw(path: Path, title: str, benchmark: Benchmark, result: Matrices) -> None:
    silos, patients = benchmark.silos, np.array(list(benchmark.patients().values()))
    together = np.vstack([result.centralized, result.federated, result.lso])
    panels = [
        (f"Trained alone: AV-DIAG {av_diag(result.local):.1f}", result.local, list(silos)),
        (
            f"Trained together: AV-DIAG {av_diag(result.lso):.1f} (free-riding)",
            together,
            ["centralized", "federated", *(f"without {silo}" for silo in silos)],
        ),
    ]
    limits = np.nanpercentile(np.vstack([result.local, together]), [2, 100]).tolist()
    size = (2.5 + 0.5 * len(silos), 3.2 + 0.56 * len(silos))
    with figure(path, title, size, synthetic=benchmark.synthetic, auto_layout=False) as canvas:
        margins = {"left": 1.1 / size[0], "right": 0.98, "top": 1 - 0.95 / size[1], "bottom": 0.04, "hspace": 0.2}
        plots = canvas.subplots(2, height_ratios=[len(silos), len(silos) + 2], gridspec_kw=margins)
        for plot, (heading, matrix, rows) in zip(plots, panels, strict=True):
            widened = np.column_stack([matrix, av_h(matrix), av_w(matrix, patients)])
            heat_map(plot, widened, rows, [*silos, "AV-H", "AV-W"], limits)
            _mark(plot, len(silos), len(rows) - len(silos))
            plot.set_title(heading)


def _mark(plot: Axes, hospitals: int, first_row: int) -> None:
    plot.axvline(hospitals - 0.5, color="white", linewidth=4)
    for position in range(hospitals):
        corner = (position - 0.5, position + first_row - 0.5)
        plot.add_artist(Rectangle(corner, 1, 1, fill=False, edgecolor="#D55E00", linewidth=2, zorder=3))
