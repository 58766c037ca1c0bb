"""An export's README.md. Whatever a dataset says of itself goes into tables, which keep it plain text."""

import json

import pandas as pd

from fedbench.adapters.frames import data_kind
from fedbench.adapters.parquet import EVERYONE, FORMAT, SPLITS, SPLITS_FILE, configurations
from fedbench.engine.benchmark import Benchmark
from fedbench.report.summary_figures import rounded
from fedbench.report.tables import render
from fedbench.version import __version__

_USAGE = """```python
from datasets import load_dataset

everyone = load_dataset(FOLDER)
one_silo = load_dataset(FOLDER, CONFIGURATION)
```

Each row is a patient. `silo` names the silo, `row` is the position within it, and {outcome}. Unknown values
are null. A silo's files have its own columns, and the pooled files have every column.
"""
_OUTCOMES = {
    "binary": "`label` is 0 or 1",
    "classes": "`label` is the name of a class",
    "labels": "each of the outcome's columns is 0 or 1",
    "number": "`label` is a number",
    "survival": "the outcome's columns are the time and the event, which is 1, or 0 if the time is censored",
}


def card_text(benchmark: Benchmark, repeats: int) -> str:
    card, kind = benchmark.dataset.card, data_kind(benchmark)
    facts = {
        "benchmark": f"{benchmark.name}, version {benchmark.version}",
        "title": benchmark.title,
        "data": kind,
        "outcome": f"{benchmark.outcome.name}, in {', '.join(column.name for column in benchmark.outcome.columns)}",
        "dataset": card.summary,
        "source": card.source,
        "terms": card.terms,
        "sha256 of the content": benchmark.dataset.digest(),
        "written by": f"fedbench {__version__}, export format {FORMAT}",
    }
    about = pd.DataFrame([*facts.items(), *(("note", note) for note in card.notes)], columns=["fact", "value"])
    splits = (
        f"`train` and `test` are the benchmark's repeat 0, with seed {benchmark.seed}. `{SPLITS_FILE}` has "
        f"`silo, repeat, split, row` for {repeats:,} repeats. Where the benchmark scores a bootstrap resample, a test "
        "row is listed as often as it was drawn.\n"
    )
    parts = [
        _front_matter(benchmark),
        f"# Dataset card{' (synthetic data)' * (kind == 'synthetic')}\n",
        render(about, "markdown"),
        *("## Use\n", _USAGE.format(outcome=_OUTCOMES.get(benchmark.outcome.name, "the outcome comes last")), splits),
        *("## Silos\n", render(_silos(benchmark), "markdown")),
        *("## Columns\n", render(_columns(benchmark), "markdown")),
    ]
    return "\n".join(parts)


def _front_matter(benchmark: Benchmark) -> str:
    """A JSON string is a YAML string too."""
    tags = ["medical", "federated-learning", *(["synthetic"] if data_kind(benchmark) == "synthetic" else [])]
    task = "regression" if benchmark.outcome.name in ("number", "survival") else "classification"
    lines = ["---", f"task_categories: [tabular-{task}]", f"tags: [{', '.join(tags)}]", "configs:"]
    for configuration in (EVERYONE, *configurations(benchmark.silos).values()):
        lines += [f"- config_name: {json.dumps(configuration.name, ensure_ascii=False)}", "  data_files:"]
        lines += [f"  - {{split: {split}, path: {configuration.file(split)}}}" for split in SPLITS]
    return "\n".join([*lines, "---", ""])


def _silos(benchmark: Benchmark) -> pd.DataFrame:
    cards = [benchmark.dataset.card.silos[silo] for silo in benchmark.silos]
    table = rounded(benchmark.dataset.summary()).reset_index()
    table.insert(1, "configuration", [one.name for one in configurations(benchmark.silos).values()])
    facts = ["; ".join([card.title, *(f"{key}: {value}" for key, value in card.facts.items())]) for card in cards]
    return table.assign(about=facts, notes=[" ".join(card.notes) for card in cards])


def _columns(benchmark: Benchmark) -> pd.DataFrame:
    dataset, rows = benchmark.dataset, []
    held = {silo: set(own) for silo, own in dataset.columns.items()}
    for column in dataset.all_columns:
        holders = [silo for silo in dataset if column in held[silo]]
        where = "all" if len(holders) == len(dataset) else ", ".join(holders)
        rows.append((column.name, column.kind, column.unit or ", ".join(column.levels), where))
    return pd.DataFrame(rows, columns=["column", "kind", "unit or levels", "silos"])
