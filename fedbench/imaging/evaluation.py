"""The evaluator that suits a benchmark."""

from fedbench.engine.benchmark import Benchmark
from fedbench.engine.evaluation import Evaluator


def evaluator_of(benchmark: Benchmark) -> Evaluator:
    if benchmark.data.kind != "scans":
        return Evaluator(benchmark)
    # Imported late, so that a run on tables starts without the imaging code.
    from fedbench.imaging.protocol import ScanEvaluator

    return ScanEvaluator(benchmark)
