"""Runs many federations side by side, so that one message to a silo carries a round of all of them.

A message costs seconds on a network, and a benchmark has thousands of federations: repeats, arms and candidates.
"""

import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

from torch import Tensor

from fedbench.core import Budget, Learner, Strategy
from fedbench.errors import FedbenchError
from fedbench.randomness import Random
from fedbench.runtimes import wire
from fedbench.runtimes.hub import Call, Hub
from fedbench.runtimes.link import Reply, Request, Setup
from fedbench.runtimes.server import Server, odd_shapes

Result = TypeVar("Result")
Ask = Callable[[Sequence[str], Call], Mapping[str, Reply]]


def in_lockstep(hub: Hub, programs: Sequence[Callable[[Ask], Result]]) -> list[Result]:
    """Run each program up to its next request, send all those requests together, and repeat until all have ended."""
    turns = [_Turn(program) for program in programs]
    try:
        for turn in turns:
            turn.resume({})
        while asking := [turn for turn in turns if turn.call is not None]:
            calls: dict[str, list[Call]] = {}
            for turn in asking:
                for silo in turn.silos:
                    calls.setdefault(silo, []).append(turn.call or {})
            replies = {silo: iter(answer) for silo, answer in hub.call(calls).items()}
            for turn in asking:
                turn.resume({silo: next(replies[silo]) for silo in turn.silos if silo in replies})
        return [turn.result for turn in turns]
    finally:
        for turn in turns:
            turn.cancel()


class _Cancelled(BaseException):
    """Unwinds a program. A strategy's own `except Exception` does not catch it."""


class _Turn(Generic[Result]):
    """A thread used as a coroutine, since a strategy calls `fed.ask` from deep in its own stack. One runs at a time."""

    result: Result

    def __init__(self, program: Callable[[Ask], Result]) -> None:
        self.silos: Sequence[str] = ()
        self.call: Call | None = None
        self._replies: Mapping[str, Reply] | None = None
        self._error: BaseException | None = None
        self._go, self._paused = threading.Semaphore(0), threading.Semaphore(0)
        threading.Thread(target=self._run, args=(program,), daemon=True).start()

    def resume(self, replies: Mapping[str, Reply]) -> None:
        self._replies, self.call = replies, None
        self._go.release()
        self._paused.acquire()
        if self._error:
            raise self._error

    def cancel(self) -> None:
        self._replies = None
        self._go.release()

    def _run(self, program: Callable[[Ask], Result]) -> None:
        try:
            self._wait()
            self.result = program(self._ask)
        except BaseException as error:
            self._error = error
        self._paused.release()

    def _ask(self, silos: Sequence[str], call: Call) -> Mapping[str, Reply]:
        self.silos, self.call = silos, call
        self._paused.release()
        return self._wait()

    def _wait(self) -> Mapping[str, Reply]:
        self._go.acquire()
        if self._replies is None:
            raise _Cancelled
        return self._replies


class Deserted(FedbenchError):
    """Every silo that a federation asked has been lost."""


class Finished(NamedTuple):
    scores: Mapping[str, Tensor]
    rounds: int
    bytes: int
    trainings: int


class RemoteLink:
    """Implements `Link` for one federation among those in lockstep.

    `finite` refuses replies with NaN or infinity. It is off in tuning, where a candidate may diverge and just lose.
    """

    def __init__(self, ask: Ask, federation: Mapping[str, Any], sizes: Mapping[str, int], finite: bool = True) -> None:
        self.sizes = sizes
        self._ask, self._federation, self._finite = ask, federation, finite
        self._last: tuple[Sequence[str], Mapping[str, Reply]] = ((), {})

    def call(self, silos: Sequence[str], request: Request) -> Mapping[str, Reply]:
        self._last = (silos, self._send(silos, request, self._finite))
        if silos and not self._last[1]:
            raise Deserted(f"The method cannot go on without {', '.join(map(repr, silos))}, even with a quorum.")
        return self._last[1]

    def run(
        self,
        strategy: Strategy,
        learner: Learner,
        budget: Budget,
        random: Random,
        scored: Sequence[str],
        each_round: Callable[[Tensor, Setup], None] | None = None,
    ) -> Finished:
        """Federate, and then have each silo in `scored` score the result."""
        server = Server(strategy, learner, budget, self, random)
        try:
            for weights in server.checkpoints():
                if each_round:
                    each_round(weights, server.setup)
        except FedbenchError:
            raise
        except Exception as error:
            asked, replies = self._last
            if gone := [repr(silo) for silo in asked if silo not in replies]:
                raise FedbenchError(f"{strategy.name} cannot go on without silo {', '.join(gone)}.") from error
            if odd := odd_shapes(replies):
                raise FedbenchError(odd) from error
            raise
        # Members that are not scored are told too, so that they can drop their memory of this federation.
        answers = self.score(sorted({*self.sizes, *scored}), wire.FINISH, (weights,), server.setup)
        scores = {silo: answers[silo][0] for silo in scored if silo in answers}
        trainings = max((int(answer[1]) for answer in answers.values()), default=0)
        return Finished(scores, server.rounds_used, server.bytes_sent, trainings)

    def score(self, silos: Sequence[str], step: str, tensors: tuple[Tensor, ...], setup: Setup) -> Mapping[str, Any]:
        """Scores may be NaN, where they are undefined."""
        return self._send(silos, Request(-1, step, tensors, setup), finite=False)

    def _send(self, silos: Sequence[str], request: Request, finite: bool) -> Mapping[str, Reply]:
        call = {"federation": self._federation, "number": request.number, "step": request.step, "finite": finite}
        setup = request.setup
        return self._ask(silos, call | {"tensors": request.tensors, "patients": setup.patients, "survey": setup.survey})
