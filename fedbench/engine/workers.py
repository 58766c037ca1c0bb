"""Spreads independent calls over worker processes, or over a Ray cluster."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TypeVar

from fedbench.engine.options import Options
from fedbench.runtimes.store import Record, Store
from fedbench.utils.progress import log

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


def map_kept(
    function: Callable[..., Record],
    calls: Mapping[str, tuple],
    options: Options,
    store: Store | None,
    units: str,
    gpus: float = 0,
) -> Iterator[tuple[str, Record]]:
    """Yield each call's name and record: first those that `store` has, and then the others, which it then keeps."""
    due = []
    for name in calls:
        if record := store and store.get(name):
            yield name, record
        else:
            due.append(name)
    if len(due) < len(calls):
        log.info("Resuming: %d of %d %s were already done.", len(calls) - len(due), len(calls), units)
    # Records are kept by this process, because a cluster's workers do not share its disk.
    for name, record in zip(due, map_calls(function, [calls[name] for name in due], options, gpus), strict=True):
        if store:
            store.put(name, record)
        yield name, record
