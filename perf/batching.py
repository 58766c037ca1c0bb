"""20-round FedAvg with all 11 leave-one-out federations: repeats batched, against one by one.

python perf/batching.py
"""

import time

from fedbench import benchmarks
from fedbench.benchmarks.base import Options
from fedbench.benchmarks.methods import resolve

BENCHMARK = benchmarks.get("prostate")


def seconds_per_repeat(method: str, repeats: int, chunk: int | None) -> float:
    found, started = resolve(method, {}, BENCHMARK.budget)[0], time.process_time()
    BENCHMARK.run_method(found, Options(range(repeats), BENCHMARK.seed, chunk=chunk, resume=False))
    return (time.process_time() - started) / repeats


if __name__ == "__main__":
    seconds_per_repeat("fedavg", 2, None)  # Loads the data and the kernels.
    for name in ("fedavg", "scaffold"):
        batched, looped = seconds_per_repeat(name, BENCHMARK.repeats, None), seconds_per_repeat(name, 6, 1)
        times = f"{1000 * batched:.0f} ms a repeat batched, {1000 * looped:.0f} ms looped"
        print(f"{name}, with tuning: {times}: {looped / batched:.1f} times")
