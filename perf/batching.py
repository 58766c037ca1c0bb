"""A 20-round method with all 11 leave-one-out federations: repeats batched, against one by one.

    python perf/batching.py

It needs the real cohorts.
"""

import statistics
import time

from fedbench import benchmarks
from fedbench.engine.evaluation import Evaluator
from fedbench.engine.methods import resolve
from fedbench.engine.options import Options

BENCHMARK = benchmarks.get("prostate")
LOOPED_REPEATS = 20
TURNS = 5


def seconds_per_repeat(method: str, settings: dict[str, float], repeats: int, chunk: int | None) -> float:
    found, started = resolve(method, settings, BENCHMARK.budget)[0], time.process_time()
    Evaluator(BENCHMARK).run_method(found, Options(range(repeats), BENCHMARK.seed, chunk=chunk, resume=False))
    return (time.process_time() - started) / repeats


def compare(method: str, settings: dict[str, float]) -> str:
    """The two take turns, so that a change in the machine's speed reaches both."""
    batched, looped = [], []
    for _ in range(TURNS):
        batched.append(seconds_per_repeat(method, settings, BENCHMARK.repeats, None))
        looped.append(seconds_per_repeat(method, settings, LOOPED_REPEATS, 1))
    ratios = [slow / fast for slow, fast in zip(looped, batched, strict=True)]
    return (
        f"{1000 * statistics.median(batched):.0f} ms a repeat batched, {1000 * statistics.median(looped):.0f} ms "
        f"looped: {statistics.median(ratios):.1f} times ({min(ratios):.1f} to {max(ratios):.1f})"
    )


if __name__ == "__main__":
    seconds_per_repeat("fedavg", {}, 2, None)  # Loads the data and the kernels.
    print(f"fedavg, at a fixed rate: {compare('fedavg', {'pace': 1.0})}")
    for name in ("fedavg", "scaffold"):
        print(f"{name}, with tuning: {compare(name, {})}")
