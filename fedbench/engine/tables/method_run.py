"""A method's run on tables, on any engine: all silos together, and then some left out in turn."""

from collections.abc import Sequence

from fedbench.engine import arms, curves, spill
from fedbench.engine.benchmark import Benchmark, Scored
from fedbench.engine.methods import Method
from fedbench.engine.options import Options
from fedbench.engine.overruns import OverrunWatch
from fedbench.engine.scores import FEDERATED, FREE_RIDING, Scores, Series
from fedbench.engine.tables.chunks import in_chunks
from fedbench.engine.tables.design import SplitEngine, Task


def run_method(
    engine: SplitEngine,
    benchmark: Benchmark,
    silos: Sequence[str],
    method: Method,
    options: Options,
    chunk: int,
    identity: object = None,
) -> Scored:
    budget, metrics = benchmark.budget, benchmark.metrics
    riders = arms.free_riders(silos, options.free_riders, options.seed)
    memberships = (arms.federated(silos), *(arms.free_riding(rider, silos) for rider in riders))
    task = Task(method.candidates(budget.trials), memberships, options.curves)
    if options.curves:
        curves.check_size(len(options.repeats) * budget.rounds * task.targets * len(metrics))
    (result,) = in_chunks(engine, [task], options, chunk, identity, OverrunWatch(method.name, budget)).by_task()
    values = {Series(method.name, FEDERATED): result.values[:, : len(silos)]}
    if len(riders) == len(silos):
        values[Series(method.name, FREE_RIDING)] = result.values[:, len(silos) :]
    elif riders:
        riding = values[Series(method.name, FREE_RIDING)] = spill.undefined(
            len(result.values), len(silos), len(metrics)
        )
        for column, rider in enumerate(riders, len(silos)):
            riding[:, silos.index(rider)] = result.values[:, column]
    details = {"tuning": task.tally(result.choices)} if len(task.candidates) > 1 else {}
    targets = [*((FEDERATED, silo) for silo in silos), *((FREE_RIDING, rider) for rider in riders)]
    by_round = curves.curves_of(result.points, method.name, targets, metrics) if result.points else None
    return Scored(Scores(tuple(silos), metrics, values, benchmark.undefined_when), result.cost, details, by_round)
