"""The main job in one call: the main methods on the prostate cohorts, and a final model, each with its report."""

import shlex
from pathlib import Path

from fedbench import benchmarks
from fedbench.api.train import train
from fedbench.engine.methods import resolve
from fedbench.engine.options import Options
from fedbench.leaderboard.board import Board
from fedbench.leaderboard.entries import Entry
from fedbench.report.board_page import write_board_page
from fedbench.report.page import Links
from fedbench.report.standings import board_text
from fedbench.running.perform import perform
from fedbench.utils.errors import DataUnavailable
from fedbench.utils.outputs import check_output, output_folder
from fedbench.utils.progress import log

METHODS = ("one-shot", "fedavg", "fedavg-finetune", "glore", "shrinkage", "fedgamm")
NEXT = """Next:
  fedbench leaderboard suite        the methods on 13 real benchmarks
  fedbench new-method mine.py       a method of your own, to run and submit
  fedbench predict {model} FILE     risks for a table of age, PSA, volume and PI-RADS
"""


def demo(out: str | Path, *, repeats: int | None = None, jobs: int = 1, overwrite: bool = False) -> str:
    """Write a run per method, a final `model` and `report.html` into `out`, and return the table as text.

    If the real data cannot be had, it says so and uses synthetic data.
    """
    check_output(Path(out), overwrite)
    benchmark = benchmarks.get("prostate")
    try:
        benchmark.patients()
    except DataUnavailable as error:
        log.warning("%s\nThe real cohorts cannot be had, so the demo uses prostate-synthetic.", error)
        benchmark = benchmarks.get("prostate-synthetic")
    options = Options(range(benchmark.repeats if repeats is None else repeats), benchmark.seed, jobs)
    log.info("Running %s on %s. The first run also compiles its kernels.", ", ".join(METHODS), benchmark.name)
    methods = [None, *(resolve(name, {}, benchmark.budget)[0] for name in METHODS)]
    runs = [perform(benchmark, method, options, references=False) for method in methods]
    board = Board(benchmark, [Entry(run.manifest.label, run) for run in runs])
    with output_folder(Path(out), overwrite) as folder:
        for run in runs:
            run.write(folder / run.manifest.label)
        train(benchmark, out=folder / "model")
        study = Links({"The final model, with each hospital left out in turn": "model/report.html"})
        write_board_page(folder / "report.html", board, [study], status=False)
    return f"{board_text(board, status=False)}\n{NEXT.format(model=shlex.quote(str(Path(out, 'model'))))}"
