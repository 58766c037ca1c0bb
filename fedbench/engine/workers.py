"""Spreads independent calls over worker processes, or over a Ray cluster."""

from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

from fedbench.engine.options import Options

Result = TypeVar("Result")


def map_calls(
    function: Callable[..., Result], calls: Sequence[tuple], options: Options, gpus: float = 0
) -> Iterator[Result]:
    """`function(*call)` for each call, in order, on the workers that `options` asks for.

    A call may run twice if its worker dies, so it must be safe to repeat. `gpus` is what each asks of a cluster.
    """
    if options.ray_address is not None and calls:
        from fedbench.runtimes.cluster import map_on_ray

        return map_on_ray(function, calls, options.ray_address, gpus)
    if options.jobs == 1 or len(calls) <= 1:
        return (function(*call) for call in calls)
    import joblib

    workers = joblib.Parallel(n_jobs=options.jobs, return_as="generator", batch_size=1, max_nbytes=None)
    return workers(joblib.delayed(function)(*call) for call in calls)
