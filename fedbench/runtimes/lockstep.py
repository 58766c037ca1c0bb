"""Runs many federations side by side, so that one message to a silo carries a round of all of them.

A message costs seconds on a network, and a benchmark has thousands of federations: repeats, arms and candidates.
"""

import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Generic, TypeVar

from fedbench.runtimes.hub import Call, Hub
from fedbench.runtimes.link import Reply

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
