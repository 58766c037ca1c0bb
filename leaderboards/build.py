"""Files the built-in methods on the suites' boards. Entries that are already there are left alone.

    python leaderboards/build.py linear|mlp|trees|deep|lora [BENCHMARK ...]

The pooled trees of `linear` need the `boosting` extra. Several of these can run at once on different benchmarks.
Run `make boards` afterwards.
"""

import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from fedbench import benchmarks, strategies
from fedbench.api.run import with_model
from fedbench.api.submit import file_entry
from fedbench.benchmarks import suites
from fedbench.engine.methods import Method, resolve
from fedbench.engine.options import Options
from fedbench.leaderboard.verification import verify_run
from fedbench.references.filed import ENTRY, fitting_the_filed, without_the_filed
from fedbench.running.manifest import REFERENCES
from fedbench.running.perform import perform

BOARDS = Path(__file__).parent
DEEP = "deep"
"""Stands for each deep board's own model."""
CHOSEN = {
    "mlp": ("fedavg", "fedavg-finetune", "fedadam", "scaffold", "fedper", "lf2l"),
    "lora": ("fedavg", "ffa-lora", "fedsa-lora"),
    DEEP: (
        *("fedavg", "fedprox", "scaffold", "fedadam", "fedavg-finetune", "ditto", "fedrep"),
        *("fedproto", "fedrod", "fedsam", "fedala", "fed3r", "fedpool"),
    ),
}
# The MLP tries three candidates. On the development boards' training rows, FedAdam does best there without momentum.
FIXED: dict[tuple[str, str], dict[str, Any]] = {("fedadam", "mlp"): {"beta1": 0.0}}
ABLATIONS = {
    "fedgamm-no-smooth": ("fedgamm", {"smooth": False}),
    "fedgamm-no-deviations": ("fedgamm", {"deviations": False}),
}
EXTRA_ENTRIES: dict[tuple[str, str], Mapping[str, tuple[str | Path, dict[str, Any]]]] = {
    ("prostate", "linear"): {
        "log-shrinkage": (BOARDS.parent / "examples" / "log_shrinkage.py", {}),
        **{f"fedavg-epsilon-{epsilon}": ("fedavg", {"epsilon": epsilon}) for epsilon in (1, 3, 8)},
    },
    ("prostate-19", "linear"): {"fedavg-epsilon-3": ("fedavg", {"epsilon": 3})},
}


def due(name: str, model: str) -> Iterator[tuple[str, Method | None]]:
    """Yield the entries that this board lacks on this model, each with its method. That of the references is None."""
    benchmark = with_model(name, None if model == DEEP else model, None)
    if not (BOARDS / name / (entry := f"{REFERENCES}_{model}" if benchmark.chosen_model else REFERENCES)).exists():
        yield entry, None
    if model == "linear" and name in suites.TABLES.boards and not (BOARDS / name / ENTRY).exists():
        yield ENTRY, None
    plain = {method: (method, FIXED.get((method, model), {})) for method in CHOSEN.get(model) or strategies.summaries()}
    for title, (method, settings) in {**plain, **ABLATIONS, **EXTRA_ENTRIES.get((name, model), {})}.items():
        entry = f"{title.removesuffix(f'-{model}')}-{model}" if benchmark.chosen_model else title
        found = resolve(method, settings, benchmark.budget)[0]
        if not benchmark.unsuited(found) and not (BOARDS / name / entry).exists():
            yield entry, found


def file(name: str, model: str, entry: str, method: Method | None) -> None:
    chosen = with_model(name, None if model == DEEP else model, None)
    benchmark = fitting_the_filed(benchmarks.get(name)) if entry == ENTRY else without_the_filed(chosen)
    riders = 0 if benchmark.chosen_model and model != "linear" else benchmark.free_riders
    options = Options(range(benchmark.repeats), benchmark.seed, free_riders=riders)
    run = perform(benchmark, method, options, references=method is None or method.brings_features)
    file_entry(run, verify_run(run, benchmarks.get(name), repeats=1, to_record=True), BOARDS / name / entry)


if __name__ == "__main__":
    model, *names = sys.argv[1:]
    for name in names or {DEEP: suites.DEEP.boards, "lora": ["mitoses"]}.get(model, suites.TABLES.boards):
        for entry, method in due(name, model):
            file(name, model, entry, method)
            print(BOARDS / name / entry, flush=True)
