"""Files the built-in methods on the table boards. Entries that are already there are left alone.

    python leaderboards/build.py linear|mlp|trees [BENCHMARK ...]

Several of these can run at once on different benchmarks. Run `make boards` afterwards.
"""

import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import fedbench
from fedbench import strategies
from fedbench.api.run import with_model
from fedbench.benchmarks import suite
from fedbench.engine.methods import Method, resolve
from fedbench.utils import plugins

BOARDS = Path(__file__).parent
EXTRA_ENTRIES = {
    "prostate": {
        "log-shrinkage": (BOARDS.parent / "examples" / "log_shrinkage.py", {}),
        **{f"fedavg-epsilon-{epsilon}": ("fedavg", {"epsilon": epsilon}) for epsilon in (1, 3, 8)},
    },
    "prostate-19": {"fedavg-epsilon-3": ("fedavg", {"epsilon": 3})},
}


def boards_of(model: str) -> list[str]:
    return list(dict.fromkeys((*suite.BOARDS, *plugins.STUDIES, *(["prostate-19"] if model == "linear" else []))))


def due(name: str, model: str) -> Iterator[tuple[str, Method]]:
    benchmark = with_model(name, model, None)
    extra = EXTRA_ENTRIES.get(name, {}) if model == "linear" else {}
    for entry, (method, settings) in ({method: (method, {}) for method in strategies.summaries()} | extra).items():
        found, entry = (
            resolve(method, settings, benchmark.budget)[0],
            f"{entry}-{model}" if benchmark.chosen_model else entry,
        )
        # The methods for networks also run on the MLP, but are not filed.
        if (
            "network" not in found.strategy.needs
            and not benchmark.unsuited(found)
            and not (BOARDS / name / entry).exists()
        ):
            yield entry, found


if __name__ == "__main__":
    model, *names = sys.argv[1:]
    for name in names or boards_of(model):
        benchmark = with_model(name, model, None)
        for entry, method in due(name, model):
            with tempfile.TemporaryDirectory() as out:
                riders = 0 if benchmark.chosen_model and model != "linear" else None
                fedbench.run(benchmark, method, out=out, references=method.brings_features, free_riders=riders)
                print(fedbench.submit(out, boards=BOARDS, name=entry), flush=True)
