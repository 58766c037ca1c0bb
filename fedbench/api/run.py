"""Running a method on a benchmark."""

import dataclasses
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd

from fedbench import benchmarks
from fedbench.core import Budget
from fedbench.engine.benchmark import Benchmark
from fedbench.engine.methods import MethodLike, resolve
from fedbench.engine.models import ModelChoice, ModelLike, checked_device
from fedbench.engine.options import FREE_RIDERS, Options
from fedbench.engine.overruns import overrun_notice
from fedbench.leaderboard.board import Board
from fedbench.leaderboard.entries import Entry
from fedbench.outputs import check_output, output_folder
from fedbench.progress import log
from fedbench.report.notebook import board_html
from fedbench.report.standings import board_text
from fedbench.running.perform import perform
from fedbench.running.run import OPTIONAL_FILES, Run
from fedbench.runtimes.store import Progress
from fedbench.scalars import whole


@dataclass(frozen=True, repr=False)
class Result:
    """A method's scores, beside those of the references."""

    _run: Run
    _benchmark: Benchmark

    @property
    def scores(self) -> pd.DataFrame:
        """One row per score, as in `scores.parquet`."""
        return self._run.scores.frame()

    @property
    def manifest(self) -> dict[str, Any]:
        return dataclasses.asdict(self._run.manifest)

    @property
    def standings(self) -> pd.DataFrame:
        """The means, paired intervals and costs that a board would show."""
        return self._board().standings()

    @property
    def curves(self) -> pd.DataFrame | None:
        """One row per score and round, as in `curves.parquet`, if the run was asked for them."""
        return self._run.curves

    def save(self, out: str | Path, *, overwrite: bool = False) -> None:
        """Write `scores.parquet`, `manifest.json` and `report.html` into the new folder `out`."""
        from fedbench.report.board_page import write_board_page
        from fedbench.report.curve_plots import draw_curves
        from fedbench.report.page import Block, Heading

        with output_folder(Path(out), overwrite, OPTIONAL_FILES) as folder:
            self._run.write(folder)
            board, curves = self._board(), list[Block]()
            if self.curves is not None:
                curves = [Heading("By round and by bytes"), draw_curves(folder / "curves.png", board, self.curves)]
            write_board_page(folder / "report.html", board, self._warnings(), status=False, closing=curves)

    def __repr__(self) -> str:
        return "\n".join([board_text(self._board(), status=False), *self._warnings()])

    def _repr_html_(self) -> str:
        return board_html(self._board())

    def _warnings(self) -> list[str]:
        manifest, lost = self._run.manifest, self._run.manifest.lost_silos
        shortfall = f"Under a quorum, this run went on without: {', '.join(lost)}." if lost else None
        return list(filter(None, [shortfall, overrun_notice(manifest.method, manifest.cost, self._benchmark.budget)]))

    def _board(self) -> Board:
        run = self._run
        if lost := run.manifest.lost_silos:
            # The references leave out a lost silo too, so that all means are over the same hospitals.
            remaining = tuple(silo for silo in run.scores.silos if silo not in lost)
            run = dataclasses.replace(run, scores=run.scores.arranged(remaining, run.scores.metrics))
        return Board(self._benchmark, [Entry(run.manifest.label, run)])


def run(
    benchmark: str | Path | Benchmark,
    method: MethodLike,
    *,
    out: str | Path | None = None,
    settings: Mapping[str, Any] | None = None,
    repeats: int | None = None,
    seed: int | None = None,
    jobs: int = 1,
    runtime: str = "local",
    ray_address: str | None = None,
    quorum: int | None = None,
    patience: float | None = None,
    references: bool = True,
    overwrite: bool = False,
    curves: bool = False,
    participation: float | None = None,
    channel: str | None = None,
    free_riders: int = FREE_RIDERS,
    model: ModelLike | None = None,
    device: str | None = None,
) -> Result:
    """Run a method, given by name, as a .py file or as a Strategy, and save it in `out` if that is given.

    `settings` fix the method's fields or change the budget. With the defaults, the run can be submitted.
    `references=False` skips local and centralized training. `runtime` "flower" or "nvflare" runs the method in that
    framework's simulator, where `quorum` and `patience` apply. `ray_address` spreads an in-process run over a cluster.

    `curves` also scores every round. `participation` is the share of silos that each round asks, `channel` what their
    replies become (`plain`, `int8` or `topk:0.1`), and `free_riders` the most silos that are left out in turn.

    `model` replaces the benchmark's own in every arm: `linear`, `mlp`, `trees`, a function `model(inputs, outputs)`
    that returns a `torch.nn.Module`, or a .py file that defines one. `device` is where a torch network runs.
    """
    if out is not None:
        check_output(Path(out), overwrite)
    found = with_model(benchmark, model, device)
    numbers = range(found.repeats if repeats is None else whole("repeats", repeats))
    seed, progress = found.seed if seed is None else seed, Progress()
    options = Options(numbers, seed, jobs, runtime=runtime, ray_address=ray_address, quorum=quorum, patience=patience)
    options = dataclasses.replace(options, free_riders=free_riders, curves=curves, progress=progress)
    resolved, budget = resolve(
        as_meant(method, found), settings or {}, with_traffic(found.budget, participation, channel)
    )
    if budget != found.budget:
        found = dataclasses.replace(found, budget=budget)
    with progress:
        result = Result(perform(found, resolved, options, references=references), found)
        if out is not None:
            with tempfile.TemporaryDirectory() as scratch:
                # Only training that was kept in the cache can be asked for its predictions.
                if runtime == "local" and resolved.sha256:
                    for scored in (resolved, None) if references else (resolved,):
                        found.write_predictions(scored, options, Path(scratch))
                predictions = Path(scratch) if any(Path(scratch).iterdir()) else None
                Result(dataclasses.replace(result._run, predictions=predictions), found).save(out, overwrite=overwrite)
    return result


def with_model(benchmark: str | Path | Benchmark, model: ModelLike | None, device: str | None) -> Benchmark:
    device = None if device is None else checked_device(device)
    found = benchmarks.get(benchmark)
    found = found if model is None else found.with_model(ModelChoice.of(model))
    return found if device is None else found.on_device(device)


def as_meant(method: MethodLike, benchmark: Benchmark) -> MethodLike:
    if isinstance(method, str) and method == "fedavg" and "trees" in benchmark.offers:
        log.warning("Trees have no weights to average. The method is boosting, which averages their histograms.")
        return "boosting"
    return method


def with_traffic(budget: Budget, participation: float | None, channel: str | None) -> Budget:
    return dataclasses.replace(
        budget,
        participation=budget.participation if participation is None else participation,
        channel=budget.channel if channel is None else channel,
    )
