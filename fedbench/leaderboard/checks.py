"""The contract that every method must keep, as checks that anyone can run on a few synthetic patients."""

import dataclasses
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import cloudpickle
import numpy as np
import torch
from joblib.externals.loky import ProcessPoolExecutor
from torch import Tensor

from fedbench import benchmarks
from fedbench.batching import one_thread
from fedbench.benchmarks import arms
from fedbench.benchmarks.arms import Member, Target
from fedbench.benchmarks.evaluation import checked, predict
from fedbench.benchmarks.experiment import Draw, Experiment
from fedbench.benchmarks.methods import Method, MethodLike, blamed_on_method, resolve
from fedbench.benchmarks.tabular import TabularBenchmark
from fedbench.core import Strategy
from fedbench.errors import FedbenchError
from fedbench.learners.rows import TableRows
from fedbench.randomness import Random
from fedbench.runtimes.link import Reply, Request, Setup, parts_of
from fedbench.runtimes.server import Server
from fedbench.runtimes.site import Memory, Site
from fedbench.runtimes.storage import load_memory, load_reply, save_step

BENCHMARKS = ("prostate-synthetic", "spc-synthetic")
PATIENTS, ROUNDS = (300, 200), 3

Dispatch = Callable[..., Any]
"""Takes a silo's name, a function and its arguments, and calls the function somewhere on that silo's behalf."""


class CheckFailed(FedbenchError):
    """A method breaks the contract."""


def check(method: MethodLike, *, settings: Mapping[str, Any] | None = None) -> list[str]:
    """Raise `CheckFailed` if a method breaks the contract. Otherwise, return what was checked. Call it from pytest."""
    found, experiment = _small_experiment(method, settings or {})
    strategy, silos = found.strategy, list(experiment.tables)
    pristine = _pickled_by_value(strategy)

    def here(silo: str, function: Callable[..., Any], *arguments: Any) -> Any:
        return function(strategy, *arguments)

    with _failing("does not run cleanly"):
        first = _federate(strategy, experiment, here)
        for candidate in found.strategy.candidates:
            resolve(found, candidate, experiment.budget)
    with _failing(
        "gives another result when run again. Draw only from silo.random or fed.random, "
        "and keep state only in silo.state"
    ):
        _require_close(first, _federate(strategy, experiment, here), 0)
    with (
        _failing(
            "works only in one process. It may keep state outside silo.state (in a global, in the class or on self), "
            "or depend on hash(), id() or the like"
        ),
        _own_processes(silos, pristine) as elsewhere,
    ):
        _require_close(first, _federate(strategy, experiment, elsewhere), 1e-6)
    with _failing("gives another result when repeats are batched"):
        together = predict(strategy, [arms.federated(silos)], Draw(experiment, np.arange(3)))
        _require_close(first, [logits[0] for logits in together.logits], 1e-4)
    speed = (
        "repeats can be batched"
        if together.looped_because is None
        else f"repeats are looped, which is slower ({together.looped_because})"
    )
    return [
        "replies and predictions are finite, and have the right shapes",
        "it is deterministic",
        "it keeps its state in its silos, and gives the same result with each silo in its own process",
        speed,
    ]


def _small_experiment(method: MethodLike, settings: Mapping[str, Any]) -> tuple[Method, Experiment]:
    reasons = []
    for name in BENCHMARKS:
        benchmark = benchmarks.get(name)
        assert isinstance(benchmark, TabularBenchmark)
        budget = dataclasses.replace(benchmark.budget, rounds=ROUNDS)
        method, budget = resolve(method, settings, budget)
        if reason := benchmark.unsuited(method):
            reasons.append(reason)
            continue
        full = benchmark.experiment(benchmark.seed, method)
        sizes = dict(zip(full.tables, PATIENTS, strict=False))
        tables, labels = (
            {silo: part[silo][:size] for silo, size in sizes.items()} for part in (full.tables, full.labels)
        )
        return method, dataclasses.replace(full, tables=tables, labels=labels, budget=budget)
    raise FedbenchError(f"This method cannot be checked: {' '.join(reasons)}")


@contextmanager
def _failing(fault: str) -> Iterator[None]:
    try:
        with blamed_on_method():
            yield
    except FedbenchError as error:
        raise CheckFailed(f"The method {fault}.\n  {error}") from error


def _require_close(expected: Sequence[np.ndarray], found: Sequence[np.ndarray], tolerance: float) -> None:
    difference = max(float(np.abs(one - other).max()) for one, other in zip(expected, found, strict=True))
    if not difference <= tolerance:
        raise FedbenchError(f"Predicted logits differ by up to {difference:.3g}.")


def _pickled_by_value(strategy: Strategy) -> bytes:
    """Each unpickling then has the module's globals as they are now, as a newly started process would."""
    module = sys.modules.get(type(strategy).__module__)
    registered = cloudpickle.list_registry_pickle_by_value()
    with ExitStack() as stack, _failing("cannot be sent to another process"):
        if module and not module.__name__.startswith("fedbench.") and module.__name__ not in registered:
            cloudpickle.register_pickle_by_value(module)
            stack.callback(cloudpickle.unregister_pickle_by_value, module)
        return cloudpickle.dumps(strategy)


@contextmanager
def _own_processes(silos: Sequence[str], pristine: bytes) -> Iterator[Dispatch]:
    with ExitStack() as stack:
        workers = {silo: stack.enter_context(ProcessPoolExecutor(max_workers=1)) for silo in silos}
        yield lambda silo, *call: workers[silo].submit(_on_fresh_copy, pristine, *call).result()


def _on_fresh_copy(pristine: bytes, function: Callable[..., Any], *arguments: Any) -> Any:
    with blamed_on_method(), one_thread():
        return function(cloudpickle.loads(pristine), *arguments)


def _site(strategy: Strategy, experiment: Experiment, silo: str, saved: Path) -> Site:
    index, labels = (torch.from_numpy(part[0]) for part in Draw(experiment, np.arange(1)).training(Member((silo,))))
    rows = TableRows(torch.from_numpy(experiment.tables[silo]), index, labels)
    memory = load_memory(saved) if saved.exists() else Memory()
    return Site(silo, rows, strategy, experiment.learner, experiment.budget, _random(experiment), memory)


def _random(experiment: Experiment) -> Random:
    return Random(torch.tensor(0), (experiment.seed,))


def _step(strategy: Strategy, experiment: Experiment, silo: str, saved: Path, request: Request) -> None:
    site = _site(strategy, experiment, silo, saved)
    save_step(saved, site.handle(request), site.memory)


def _predict(strategy: Strategy, experiment: Experiment, silo: str, saved: Path, setup: Setup, weights: Tensor) -> Any:
    index = torch.from_numpy(Draw(experiment, np.arange(1)).scored(Target(silo))[0])
    predictor = _site(strategy, experiment, silo, saved).predictor(setup, weights)
    return checked(predictor, TableRows(torch.from_numpy(experiment.tables[silo]), index)).detach().double().numpy()


@dataclasses.dataclass
class _StrictLink:
    """Rebuilds a site from its saved memory for every request, and refuses a reply that is not finite."""

    experiment: Experiment
    dispatch: Dispatch
    saved: Mapping[str, Path]

    @property
    def sizes(self) -> Mapping[str, int]:
        return {silo: Draw(self.experiment, np.arange(1)).split(silo).train.shape[1] for silo in self.saved}

    def call(self, silos: Sequence[str], request: Request) -> Mapping[str, Reply]:
        replies = {}
        for silo in silos:
            self.dispatch(silo, _step, self.experiment, silo, self.saved[silo], request)
            replies[silo] = load_reply(self.saved[silo])
            if not all(part.isfinite().all() for part in parts_of(replies[silo])):
                raise FedbenchError(f"{request.step} at silo {silo!r} returned NaN or infinity.")
        return replies


def _federate(strategy: Strategy, experiment: Experiment, dispatch: Dispatch) -> list[np.ndarray]:
    """Each silo's logits in repeat 0."""
    with TemporaryDirectory() as folder, one_thread():
        saved = {silo: Path(folder, f"{number}.safetensors") for number, silo in enumerate(experiment.tables)}
        link = _StrictLink(experiment, dispatch, saved)
        server = Server(strategy, experiment.learner, experiment.budget, link, _random(experiment))
        weights = server.run()
        logits = [dispatch(silo, _predict, experiment, silo, saved[silo], server.setup, weights) for silo in saved]
    if not all(np.isfinite(part).all() for part in logits):
        raise FedbenchError("Its predictions hold NaN or infinity.")
    return logits
