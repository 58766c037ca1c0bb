"""Files the built-in methods on the prostate boards. Entries that are already there are left alone.

python leaderboards/build_prostate.py
"""

import tempfile
from pathlib import Path

import fedbench
from fedbench import benchmarks, strategies
from fedbench.engine.methods import resolve

BOARDS = Path(__file__).parent
EXTRA_ENTRIES = {
    "prostate": {
        "log-shrinkage": (BOARDS.parent / "examples" / "log_shrinkage.py", {}),
        **{f"fedavg-epsilon-{epsilon}": ("fedavg", {"epsilon": epsilon}) for epsilon in (1, 3, 8)},
    },
    "prostate-19": {"fedavg-epsilon-3": ("fedavg", {"epsilon": 3})},
}

for name, extra in EXTRA_ENTRIES.items():
    benchmark = benchmarks.get(name)
    for entry, (method, settings) in ({method: (method, {}) for method in strategies.summaries()} | extra).items():
        found = resolve(method, settings, benchmark.budget)[0]
        if reason := benchmark.unsuited(found):
            print(f"Skipped: {reason}", flush=True)
        elif not (BOARDS / name / entry).exists():
            with tempfile.TemporaryDirectory() as out:
                fedbench.run(benchmark, found, out=out, references=found.brings_features)
                print(fedbench.submit(out, boards=BOARDS, name=entry), flush=True)
