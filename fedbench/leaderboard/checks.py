"""The contract that every method must keep, as checks that anyone can run on a few synthetic patients."""

import dataclasses
import gc
import sys
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import cloudpickle
import numpy as np
import torch
from joblib.externals.loky import ProcessPoolExecutor

from fedbench import benchmarks
from fedbench.core import Strategy
from fedbench.engine import arms
from fedbench.engine.arms import Member, Target
from fedbench.engine.benchmark import Benchmark
from fedbench.engine.experiment import Draw, Experiment
from fedbench.engine.local import LocalEngine
from fedbench.engine.methods import Method, MethodLike, resolve
from fedbench.engine.trials import ByTarget, Finished, Trial, run_trial
from fedbench.leaderboard.exchange import data_of, require_fixed_replies, trial_of
from fedbench.models.choice import ModelChoice
from fedbench.runtimes import wire
from fedbench.runtimes.link import Reply, Request, as_reply, parts_of
from fedbench.runtimes.site import Memory, Site
from fedbench.user_code.blame import blamed_on_user
from fedbench.utils.batching import one_thread
from fedbench.utils.errors import FedbenchError

PATIENTS, ROUNDS = (300, 200), 3

Dispatch = Callable[..., Any]
"""Takes a silo's name, a function and its arguments, and calls the function somewhere on that silo's behalf."""


class CheckFailed(FedbenchError):
    """A method breaks the contract."""


def check(method: MethodLike, *, settings: Mapping[str, Any] | None = None) -> list[str]:
    """Raise `CheckFailed` if a method breaks the contract. Otherwise, return what was checked. Call it from pytest."""
    found, whole = _small_experiment(method, settings or {})
    strategy, silos, budget = found.strategy, list(whole.silos), whole.budget
    experiment = dataclasses.replace(whole, budget=dataclasses.replace(budget, rounds=ROUNDS))
    pristine = _pickled_by_value(strategy)

    def here(silo: str, function: Callable[..., Any], *arguments: Any) -> Any:
        return function(strategy, *arguments)

    with _failing("does not run cleanly"):
        first = _federate(strategy, experiment, here)
        found.candidates(budget.trials)
        for candidate in found.strategy.candidates:
            resolve(found, candidate, experiment.budget)
    with _failing("goes over the budget, so it cannot be submitted"):
        # A method that takes a fixed number of rounds may need more than the few that the other checks give it.
        spent = _federate(strategy, whole, here).cost
        if faults := spent.overruns(budget):
            raise FedbenchError(f"{' and '.join(faults).capitalize()}.")
    with _failing("cannot be submitted"), one_thread():
        require_fixed_replies(strategy, whole)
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
    with _failing("gives another result when repeats are batched"), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "There is a performance drop")
        together, *_ = LocalEngine(experiment, None).run([Trial(strategy, arms.federated(silos), np.arange(3))])
        _require_close(first, together, 1e-4)
    speed = (
        "repeats can be batched"
        if together.looped_because is None
        else f"repeats are looped, which is slower ({together.looped_because})"
    )
    return [
        "replies and predictions are finite, and have the right shapes",
        "it stays within the budget",
        "its replies do not grow with the patients",
        "it is deterministic",
        "it keeps its state in its silos, and gives the same result with each silo in its own process",
        speed,
    ]


def _small_network(inputs: int, outputs: int) -> torch.nn.Module:
    nn = torch.nn
    return nn.Sequential(nn.Linear(inputs, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Dropout(0.1), nn.Linear(8, outputs))


class _AdaptedNetwork(torch.nn.Module):
    """A frozen layer with an adapter, whose factors have `peft`'s names, and a head."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        linear = torch.nn.Linear
        self.base = linear(inputs, 8).requires_grad_(False)
        self.lora_A, self.lora_B, self.head = linear(inputs, 2, False), linear(2, 8, False), linear(8, outputs)
        torch.nn.init.zeros_(self.lora_B.weight)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.head((self.base(x) + self.lora_B(self.lora_A(x))).relu())


def _benchmarks() -> Iterator[Benchmark]:
    """Yield the benchmarks to check on. A method gets the first that suits it."""
    yield (prostate := benchmarks.get("prostate-synthetic"))
    yield benchmarks.get("spc-synthetic")
    yield from (prostate.with_model(ModelChoice.of(model)) for model in ("trees", _small_network))
    adapted = prostate.with_model(ModelChoice.of(_AdaptedNetwork))
    yield dataclasses.replace(adapted, model=dataclasses.replace(adapted.model, offers=adapted.offers | {"adapters"}))


def _small_experiment(method: MethodLike, settings: Mapping[str, Any]) -> tuple[Method, Experiment]:
    """Return the method, and a few patients under the budget that a run has."""
    reasons = []
    for benchmark in _benchmarks():
        found, budget = resolve(method, settings, benchmark.budget)
        if reason := benchmark.with_budget(budget).unsuited(found):
            reasons.append(reason)
            continue
        sizes = dict(zip(benchmark.silos, PATIENTS, strict=False))
        whole = benchmark.dataset.select(*sizes)
        small = dataclasses.replace(whole, frames={silo: whole[silo][:size] for silo, size in sizes.items()})
        return found, benchmark.with_dataset(small).with_budget(budget).experiment(benchmark.seed, found)
    raise FedbenchError(f"This method cannot be checked: {reasons[0]}")


@contextmanager
def _failing(fault: str) -> Iterator[None]:
    try:
        with blamed_on_user():
            yield
    except FedbenchError as error:
        raise CheckFailed(f"The method {fault}.\n  {error}") from error


def _require_close(expected: Finished, found: Finished, tolerance: float) -> None:
    difference = max(float(np.abs(own[0] - found.scores[target][0]).max()) for target, own in expected.scores.items())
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
        # A worker's time goes into importing torch, so it neither collects garbage nor unloads anything at its end.
        workers = {silo: ProcessPoolExecutor(max_workers=1, initializer=gc.disable) for silo in silos}
        for worker in workers.values():
            stack.callback(worker.shutdown, kill_workers=True)
        yield lambda silo, *call: workers[silo].submit(_on_fresh_copy, pristine, *call).result()


def _on_fresh_copy(pristine: bytes, function: Callable[..., Any], *arguments: Any) -> Any:
    with blamed_on_user(), one_thread():
        return function(cloudpickle.loads(pristine), *arguments)


def _site(strategy: Strategy, experiment: Experiment, silo: str, kept: bytes | None) -> Site:
    rows, memory = data_of(experiment, 0).training(Member((silo,))), wire.decode(kept)["memory"] if kept else {}
    random = experiment.conditions.random(torch.tensor(0))
    return Site(silo, rows, strategy, experiment.learner, experiment.budget, random, Memory(**memory))


def _step(strategy: Strategy, experiment: Experiment, silo: str, kept: bytes | None, request: Request) -> bytes:
    site = _site(strategy, experiment, silo, kept)
    return wire.encode({"reply": site.handle(request), "memory": vars(site.memory.saveable())})


def _finish(
    strategy: Strategy, experiment: Experiment, silo: str, kept: bytes | None, request: Request
) -> tuple[np.ndarray, int]:
    site = _site(strategy, experiment, silo, kept)
    return data_of(experiment, 0).score(Target(silo), site.scored_model(request), True), site.memory.trainings


class _StrictSilos:
    """Rebuilds a site from its saved memory for every request, and refuses a reply that is not finite."""

    def __init__(self, experiment: Experiment, dispatch: Dispatch) -> None:
        draw = Draw(experiment, np.arange(1))
        self.sizes, self.trainings = {silo: draw.split(silo).train.shape[1] for silo in experiment.silos}, 0
        self._experiment, self._dispatch, self._kept = experiment, dispatch, dict[str, bytes]()

    def call(self, silos: Sequence[str], request: Request) -> Mapping[str, Reply]:
        replies = {}
        for silo in silos:
            self._kept[silo] = self._at(silo, _step, request)
            replies[silo] = as_reply(wire.decode(self._kept[silo])["reply"])
            if not all(part.isfinite().all() for part in parts_of(replies[silo])):
                raise FedbenchError(f"{request.step} at silo {silo!r} returned NaN or infinity.")
        return replies

    def score(self, request: Request) -> ByTarget:
        ended = {Target(silo): self._at(silo, _finish, request) for silo in self.sizes}
        self.trainings = max(trainings for _, trainings in ended.values())
        return {target: outputs for target, (outputs, _) in ended.items()}

    def _at(self, silo: str, function: Callable[..., Any], request: Request) -> Any:
        return self._dispatch(silo, function, self._experiment, silo, self._kept.get(silo), request)


def _federate(strategy: Strategy, experiment: Experiment, dispatch: Dispatch) -> Finished:
    """Return repeat 0, with each silo's outputs as its scores."""
    data, silos = data_of(experiment, 0), _StrictSilos(experiment, dispatch)
    with one_thread():
        finished = run_trial(trial_of(strategy, data), experiment.conditions, data.repeat, silos)
    if not all(np.isfinite(outputs).all() for outputs in finished.scores.values()):
        raise FedbenchError("Its predictions hold NaN or infinity.")
    return finished
