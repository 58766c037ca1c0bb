"""The engine whose silos are other processes. It holds no rows, and gets scores in the place of predictions."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from fedbench.engine.arms import Target
from fedbench.engine.trials import ByTarget, Checkpoint, Conditions, Finished, Trial, run_trial
from fedbench.runtimes.hub import Hub
from fedbench.runtimes.link import FINISH, PREVIEW, REPORTING, SCORING, VALIDATE, Reply, Request, parts_of
from fedbench.runtimes.lockstep import Ask, in_lockstep
from fedbench.runtimes.server import odd_shapes
from fedbench.user_code.blame import blamed_on_user
from fedbench.utils.batching import one_thread
from fedbench.utils.errors import FedbenchError


class Agreement(Protocol):
    """What the server and the sites both understand, for one kind of data."""

    def described(self, trial: Trial) -> Mapping[str, Any]:
        """A trial of one repeat, in JSON."""

    def training_size(self, silo: str, trial: Trial) -> int: ...

    def scores_in(self, sent: Tensor, silo: str, trial: Trial) -> np.ndarray:
        """Return the (metrics,) scores that a silo's answer stands for, or a row of them for each resample."""


class Deserted(FedbenchError):
    """The error when every silo that a federation asked has been lost."""


@dataclasses.dataclass(frozen=True)
class RemoteEngine:
    conditions: Conditions
    hub: Hub
    agreement: Agreement
    checkpoints: Callable[[Trial, "RemoteSilos"], Checkpoint] | None = None

    def run(self, trials: Sequence[Trial]) -> Iterator[Finished]:
        """Run the trials in lockstep, so that one message to a silo carries a round of every trial and repeat."""
        each = [dataclasses.replace(one, repeats=own) for one in trials for own in one.repeats[:, None]]
        # A stored study resumes only if its requests come in the same order.
        each.sort(key=lambda one: (one.candidate if one.tuning else 0, one.repeats[0]))
        programs = [partial(self._run, trial) for trial in each if self._is_due(trial)]
        with one_thread(), blamed_on_user():
            return filter(None, in_lockstep(self.hub, programs))

    def _is_due(self, trial: Trial) -> bool:
        targets = [target.hospital for target in trial.arm.targets]
        return not any(self.hub.lost.keys() >= set(silos) for silos in (trial.arm.hospitals, targets))

    def _run(self, trial: Trial, ask: Ask) -> Finished | None:
        present = [silo for silo in trial.arm.hospitals if silo not in self.hub.lost]
        sizes = {silo: self.agreement.training_size(silo, trial) for silo in present}
        silos = RemoteSilos(ask, trial, sizes, self.agreement)
        checkpoint = self.checkpoints(trial, silos) if self.checkpoints else None
        try:
            return run_trial(trial, self.conditions, torch.tensor(int(trial.repeats[0])), silos, checkpoint)
        except Deserted:
            # A free-rider can be left with nobody to learn from, which costs only its own score.
            if any(target.hospital in sizes for target in trial.arm.targets):
                raise
            return None
        except FedbenchError:
            raise
        except Exception as error:
            if cause := silos.likely_cause():
                raise FedbenchError(cause) from error
            raise


class RemoteSilos:
    """Implements `Silos` for one trial among those in lockstep."""

    def __init__(self, ask: Ask, trial: Trial, sizes: Mapping[str, int], agreement: Agreement) -> None:
        self.sizes, self.trainings = sizes, 0
        self._ask, self._trial, self._agreement = ask, trial, agreement
        self._last: tuple[Sequence[str], Mapping[str, Reply]] = ((), {})

    def call(self, silos: Sequence[str], request: Request) -> Mapping[str, Reply]:
        self._last = (silos, self._send(silos, request))
        if silos and not self._last[1]:
            raise Deserted(f"The method cannot go on without {', '.join(map(repr, silos))}, even with a quorum.")
        return self._last[1]

    def score(self, request: Request) -> ByTarget:
        targets = {target.hospital for target in self._trial.arm.targets}
        # At the end every member is told, so that it can drop its memory of this trial.
        asked = {VALIDATE: {*self.sizes}, PREVIEW: targets, FINISH: {*self.sizes, *targets}}[request.step]
        answers = {silo: parts_of(answer) for silo, answer in self._send(sorted(asked), request).items()}
        if request.step == FINISH:
            self.trainings = max((int(answer[1]) for answer in answers.values()), default=0)
        return {
            Target(silo): np.atleast_2d(self._agreement.scores_in(answer[0], silo, self._trial))
            for silo, answer in answers.items()
            if silo in targets
        }

    def likely_cause(self) -> str | None:
        """Return the likely cause of an exception in the method, if the last replies explain it."""
        asked, replies = self._last
        if gone := [repr(silo) for silo in asked if silo not in replies]:
            return f"{self._trial.strategy.name} cannot go on without silo {', '.join(gone)}."
        return odd_shapes(replies)

    def _send(self, silos: Sequence[str], request: Request) -> Mapping[str, Reply]:
        # Scores may be undefined, and in tuning a candidate may diverge and just lose.
        finite = request.step not in (*SCORING, *REPORTING) and not self._trial.tuning
        return self._ask(silos, call_of(self._agreement.described(self._trial), request, finite))


def call_of(federation: Mapping[str, Any], request: Request, finite: bool = False) -> dict[str, Any]:
    """Return a request as it is sent. `finite` has the server refuse a reply with NaN or infinity."""
    call = {"federation": federation, "number": request.number, "step": request.step, "finite": finite}
    call |= {"tensors": request.tensors, "patients": request.setup.patients, "survey": request.setup.survey}
    if request.masking:
        call["masking"] = vars(request.masking)
    return call if request.round is None or request.step == VALIDATE else call | {"round": request.round}
