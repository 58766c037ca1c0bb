"""The evaluator that suits a benchmark."""

from fedbench.engine.benchmark import Benchmark
from fedbench.engine.evaluation import Evaluator


def evaluator_of(benchmark: Benchmark) -> Evaluator:
    return Evaluator(benchmark)
