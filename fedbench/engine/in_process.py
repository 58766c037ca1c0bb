"""A trial's silos in this process, and the engine that runs many repeats of them at once."""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from fedbench.batching import in_every_repeat, one_thread
from fedbench.engine.arms import Target
from fedbench.engine.methods import blamed_on_method
from fedbench.engine.trials import ByTarget, Conditions, Finished, Holding, Trial, run_trial
from fedbench.errors import FedbenchError, raise_if_interrupted
from fedbench.learners.networks.network import NetworkError
from fedbench.runtimes.link import FINISH, VALIDATE, Reply, Request, parts_of
from fedbench.runtimes.local import LocalLink
from fedbench.runtimes.site import Site, global_predictor


class LocalSilos:
    """Implements `Silos`."""

    def __init__(
        self,
        trial: Trial,
        conditions: Conditions,
        repeat: Tensor,
        holding: Holding,
        link: Callable[[list[Site]], LocalLink] = LocalLink,
    ) -> None:
        shared = (trial.strategy, conditions.learner, conditions.budget, conditions.random(repeat))
        sites = [Site(member.name, holding.training(member), *shared) for member in trial.arm.members]
        self.link = link(sites)
        self.trainings = 0
        self._trial, self._learner, self._holding = trial, conditions.learner, holding

    @property
    def sizes(self) -> Mapping[str, int]:
        return self.link.sizes

    def call(self, silos: Sequence[str], request: Request) -> Mapping[str, Reply]:
        try:
            replies = self.link.call(silos, request)
        except NetworkError as error:
            raise NetworkError(f"{error} That was at silo {self.link.at_work!r}.") from error
        # In tuning, a candidate may diverge and just lose.
        if getattr(self._learner, "may_diverge", False) and not self._trial.tuning:
            for silo in silos:
                if not all(in_every_repeat(part.isfinite().all()) for part in parts_of(replies[silo])):
                    raise FedbenchError(
                        f"Training at silo {silo!r} gave NaN or infinity. Look for such values in its data or in the "
                        "loss, or take a lower rate, as in --set rate=0.001."
                    )
        return replies

    def score(self, request: Request) -> ByTarget:
        """A member scores its own model, and a hospital that took no part the global one. Only members validate."""
        strategy, arm, final = self._trial.strategy, self._trial.arm, request.step == FINISH
        waiting: dict[str, list[Target]] = {}
        for target in arm.targets:
            waiting.setdefault(target.hospital, []).append(target)
        scores: dict[Target, np.ndarray] = {}
        for member in arm.members:
            own = [target for hospital in member.hospitals for target in waiting.pop(hospital, ())]
            with self.link.site(member.name) as site:
                predict = site.scored_model(request) if own else None
                self.trainings = max(self.trainings, site.memory.trainings)
            scores |= {target: self._holding.score(target, predict, final) for target in own if predict}
        if waiting and request.step != VALIDATE:
            shared = global_predictor(strategy, request.setup.model(self._learner, strategy), *request.tensors)
            scores |= {target: self._holding.score(target, shared, final) for own in waiting.values() for target in own}
        return scores


Holdings = Callable[[Trial, np.ndarray, Tensor], Holding]
"""The holding for a trial in the repeats with these numbers, which come as an array and as a batched tensor."""


@dataclass(frozen=True)
class BatchedEngine:
    """All repeats at once under vmap or, if the strategy branches on data, one by one with the same result."""

    conditions: Conditions
    holdings: Holdings

    def run(self, trials: Sequence[Trial]) -> Iterator[Finished]:
        # Neighbours that differ only in their arm share a holding, and so what a silo computes once.
        for _, alike in itertools.groupby(trials, lambda one: (id(one.strategy), one.tuning, one.repeats.tobytes())):
            with one_thread():
                finished = self._run_alike(list(alike))
            yield from finished

    def _run_alike(self, trials: Sequence[Trial]) -> list[Finished]:
        repeats, finished, looped_because = trials[0].repeats, [], None

        def run(numbers: np.ndarray, repeat: Tensor) -> Tensor:
            holding = self.holdings(trials[0], numbers, repeat)
            for trial in trials:
                silos = LocalSilos(trial, self.conditions, repeat, holding)
                ended = run_trial(trial, self.conditions, repeat, silos)
                finished.append(ended._replace(repeats=numbers, looped_because=looped_because))
            return repeat

        # Under sampling, each repeat asks other silos.
        if len(repeats) > 1 and self.conditions.budget.participation == 1:
            try:
                torch.func.vmap(lambda repeat: run(repeats, repeat))(torch.tensor(repeats, dtype=torch.int64))
                return finished
            except (Exception, SystemExit) as error:
                raise_if_interrupted(error)
                # A real fault comes up again in the loop, where its message is plainer.
                looped_because = f"{type(error).__name__}: {str(error).partition('. ')[0]}"
                finished.clear()
        with blamed_on_method():
            for position, number in enumerate(repeats):
                run(repeats[position : position + 1], torch.tensor(int(number)))
        return finished
