"""A first look in one call: a comparison on the prostate cohorts, both suites' standings, and a fitted model."""

import itertools
import shlex
from pathlib import Path

import pandas as pd

from fedbench import benchmarks
from fedbench.api.train import train
from fedbench.benchmarks.suites import SUITES, Suite
from fedbench.engine.benchmark import Benchmark
from fedbench.engine.methods import resolve
from fedbench.engine.options import Options
from fedbench.leaderboard.board import Board
from fedbench.leaderboard.entries import Entry
from fedbench.leaderboard.stored import StoredTables
from fedbench.report.board_page import write_board_page
from fedbench.report.numbers import fixed, significant
from fedbench.report.page import Links
from fedbench.report.standings import board_text, wrapped
from fedbench.report.tables import render
from fedbench.running.perform import perform
from fedbench.utils.errors import DataUnavailable
from fedbench.utils.outputs import check_output, output_folder
from fedbench.utils.progress import log

METHODS = ("fedgamm", "fedavg")
MADE_UP_PATIENTS = "age,psa,volume,pirads\n58,4.6,55,2\n66,7.5,42,4\n73,14.0,33,5\n"
_ROWS = (
    "Only two methods were run, fedgamm and fedavg. They are federated, so no patient's row leaves a hospital. A local "
    "model is one hospital's own, and a centralized one pools all rows. ettala and noh are published risk calculators."
)
_FILED = " The scores of centralized-boosted and centralized-smooth on these splits are read from the filed board."
_MODEL = (
    "A logistic regression with an intercept for each hospital, fitted from the hospitals' sums, with 95% intervals. "
    "Its report validates it with each hospital left out in turn."
)


def demo(out: str | Path, *, repeats: int | None = None, jobs: int = 1, overwrite: bool = False) -> str:
    """Write a run per method, a final `model` and `report.html` into `out`, and return the results as text.

    If the real data cannot be had, it says so and uses synthetic data.
    """
    check_output(Path(out), overwrite)
    benchmark = _prostate()
    options = Options(range(benchmark.repeats if repeats is None else repeats), benchmark.seed, jobs, free_riders=0)
    log.info("Running %s on %s. The first run also compiles its kernels.", " and ".join(METHODS), benchmark.name)
    methods = [None, *(resolve(name, {}, benchmark.budget)[0] for name in METHODS)]
    runs = [perform(benchmark, method, options, references=False) for method in methods]
    board = Board(benchmark, [Entry(run.manifest.label, run) for run in runs])
    with output_folder(Path(out), overwrite) as folder:
        for run in runs:
            run.write(folder / run.manifest.label)
        log.info("Fitting a model on all patients, and writing the reports.")
        coefficients = train(benchmark, out=folder / "model")[["term", "estimate", "low", "high"]]
        (folder / "patients.csv").write_text(MADE_UP_PATIENTS, "utf-8")
        study = Links({"The final model, with each hospital left out in turn": "model/report.html"})
        write_board_page(folder / "report.html", board, [study], status=False)
    source, rows = ("synthetic", _ROWS) if benchmark.synthetic else ("real", _ROWS + _FILED)
    sections = {
        "A comparison, run just now": [board_text(board, status=False), wrapped(rows)],
        "Which method to use, from the filed boards": list(map(_standings, SUITES.values())),
        f"A model for hospitals, fitted just now on {source} data": [
            wrapped(_MODEL),
            render(significant(coefficients)),
        ],
        "What to open and try next": [_next_steps(Path(out), benchmark.name)],
    }
    return "\n".join(text for title, parts in sections.items() for text in (f"== {title} ==\n", *parts))


def _prostate() -> Benchmark:
    try:
        (benchmark := benchmarks.get("prostate")).patients()
    except DataUnavailable as error:
        log.warning("%s\nThe real cohorts cannot be had, so the demo uses prostate-synthetic.", error)
        return benchmarks.get("prostate-synthetic")
    return benchmark


def _standings(suite: Suite) -> str:
    """Return the sentences that open the suite's board, and its first three rows with FedAvg's."""
    stored = StoredTables.shipped(suite.name)
    paragraphs = stored.text("markdown").split("\n\n")[1:]
    answers = itertools.takewhile(lambda text: not text.startswith("Measured"), paragraphs)
    rows = stored.standings()
    rows = rows[(rows.index < 3) | (rows["method"] == "fedavg")]
    table = rows[["rank", "method"]].assign(**{"mean rank": [fixed(rank, 1) for rank in rows["mean_rank"]]})
    for rival in ("local", "fedavg", "pooled"):
        counts = rows[[f"{word}_vs_{rival}" for word in ("wins", "ties", "losses")]].dropna().astype(str)
        table[f"vs {rival}"] = pd.Series(map("/".join, counts.to_numpy()), counts.index)
    return wrapped(" ".join([f"{suite.data}:", *answers, '"vs" counts wins/ties/losses.'])) + "\n" + render(table)


def _next_steps(out: Path, benchmark: str) -> str:
    model, patients = (shlex.quote(str(out / name)) for name in ("model", "patients.csv"))
    steps = {
        "The comparison, with plots": out / "report.html",
        "The model's report": out / "model" / "report.html",
        "Risks for made-up patients": f"fedbench predict {model} {patients}",
        "The whole standings": "fedbench leaderboard suite (or deep-suite)",
        "Start a method of your own": "fedbench new-method mine.py",
        "Run it": f"fedbench run {benchmark} --method mine.py",
        "All datasets and methods": "fedbench list",
    }
    return "".join(f"{purpose + ':':<29}{step}\n" for purpose, step in steps.items())
