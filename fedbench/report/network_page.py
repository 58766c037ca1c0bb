"""The report of a network that was trained on torch datasets and kept."""

from pathlib import Path

import pandas as pd

from fedbench.final.network import TrainedNetwork
from fedbench.reading.report import counted
from fedbench.report.page import Block, Heading, Table, write_page
from fedbench.report.study_page import what_ran, write_tables
from fedbench.report.study_words import aligned


def write_report(folder: Path, trained: TrainedNetwork) -> None:
    benchmark, fitted = trained.benchmark, trained.fitted
    write_tables(folder, {"validation": trained.scores}, benchmark.synthetic)
    summary = (
        f"This is a network. The method {trained.method.name} trained it on {counted(fitted.setup.patients, 'item')}, "
        "and each site scored it on test items that no site trained on. It is for research, and is no medical device."
    )
    caption = (
        "A site that trained scores its own version, where the method has one. A blank cell is undefined, or withheld. "
        "`fedbench run` gives intervals, and compares the method with training alone."
    )
    cost = {"cost of the training": f"{trained.cost.rounds} rounds, {trained.cost.bytes:,} bytes"}
    blocks: list[Block] = [summary, Heading("How well it predicts"), Table(_scores(trained), caption)]
    blocks += [Heading("What ran"), what_ran(benchmark, trained.method, fitted, trained.options, cost)]
    write_page(folder / "report.html", f"A model for {benchmark.name}", blocks, synthetic=benchmark.synthetic)


def _scores(trained: TrainedNetwork) -> pd.DataFrame:
    """Each site's scores as text, under the metrics' titles."""
    scores, outcome = trained.scores.set_index("site"), trained.benchmark.outcome
    columns = {outcome.metric(name).title: aligned(own.to_numpy(float)) for name, own in scores.items()}
    return pd.DataFrame({"site": scores.index, **columns})
