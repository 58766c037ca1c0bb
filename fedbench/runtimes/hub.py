"""The server's end of a network: it waits for lost silos, checks replies, and keeps them to resume from."""

import time
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any

from torch import Tensor

from fedbench.runtimes import wire
from fedbench.runtimes.link import Reply, as_reply
from fedbench.runtimes.store import Record, Store
from fedbench.runtimes.transport import Transport, Undelivered
from fedbench.utils.errors import FedbenchError
from fedbench.utils.files import read_json, write_json
from fedbench.utils.progress import log

MAX_CRASHES = 5
_RETRY_SECONDS = 1.0
_FAREWELL_SECONDS = 30.0
_RECORD = "record.json"

Call = Mapping[str, Any]
"""One federation's request to one silo."""

Check = Callable[[str, Mapping[str, Any]], None]


@dataclass(frozen=True)
class Timing:
    """One exchange, in seconds. The parts are means over the silos that answered, and add up to its length."""

    steps: str
    computing: float
    """At the silo, with saving its state."""
    transfer: float
    """There and back, with the framework's polling and start of processes."""
    waiting: float
    """For slower or lost silos, and for the server's own work."""
    bytes: int


class Hub:
    """Exchanges are numbered. Those that `folder` already holds are read back, so a restarted server catches up."""

    def __init__(
        self, transport: Transport, silos: Sequence[str], folder: Path, patience: float, quorum: int | None = None
    ) -> None:
        self.facts: dict[str, Mapping[str, Any]] = {}
        self.lost: dict[str, int] = {}
        """Silos that a quorum allowed the run to go on without, each with the first exchange that it missed."""
        self.timings: list[Timing] = []
        self.folder = folder
        self._transport, self._silos = transport, silos
        self._patience, self._quorum = patience, quorum
        self._after: dict[str, str] = {}
        self._idle_since = time.perf_counter()

    def greet(self, terms: Mapping[str, str]) -> None:
        """Learn each silo's facts. A silo refuses other `terms` than its own."""
        requests = {silo: {"kind": "greeting", "silo": silo, "terms": terms} for silo in self._silos}
        answers = self._exchange("<greeting>", requests, _check_name)
        self.facts = {silo: answer["facts"] for silo, answer in answers.items()}

    def call(self, calls: Mapping[str, Sequence[Call]]) -> dict[str, list[Reply]]:
        """Each silo's replies to its calls, in order. Only a quorum lets a silo be missing."""
        requests = {
            silo: {**self._heading("calls", silo), "after": self._after.get(silo), "calls": calls[silo]}
            for silo in sorted(calls.keys() - self.lost.keys())
        }
        steps = ", ".join(sorted({call["step"] for each in calls.values() for call in each}))
        answers = self._exchange(steps, requests, lambda silo, answer: _check(calls[silo], answer["replies"]))
        self._after |= {silo: f"{len(self.timings) - 1}-{answer['to']}" for silo, answer in answers.items()}
        return {silo: list(map(as_reply, answer["replies"])) for silo, answer in answers.items()}

    def dismiss(self) -> None:
        """Tell the silos that they may stop. The results are in, so one that does not answer is no fault."""
        staying = self.facts.keys() - self.lost.keys()
        messages = {silo: wire.encode(self._heading("farewell", silo)) for silo in staying}
        self._deliver(messages, lambda silo, data: True, _FAREWELL_SECONDS)

    def _heading(self, kind: str, silo: str) -> dict[str, Any]:
        return {"kind": kind, "number": len(self.timings), "facts": wire.digest_of_facts(self.facts[silo])}

    def _exchange(self, steps: str, requests: Mapping[str, Mapping], check: Check) -> dict[str, dict[str, Any]]:
        number = len(self.timings)
        store = Store(self.folder / str(number))
        messages = {silo: wire.encode(request) for silo, request in requests.items()}
        digests = {silo: wire.digest(message) for silo, message in messages.items()}
        while (kept := _kept_exchange(store)) is None:
            self._collect(steps, messages, digests, check, store)
        record, answers = kept
        if record["requests"] != digests:
            raise FedbenchError(
                f"Exchange {number} differs from the one kept in {self.folder}, so the run cannot carry on. Either "
                "the method draws random numbers other than from fed.random, or the study changed. Delete that folder."
            )
        self.lost |= dict.fromkeys(record["lost"], number)
        self.timings.append(Timing(**record["timing"]))
        self._idle_since = time.perf_counter()
        return answers

    def _collect(
        self, steps: str, messages: Mapping[str, bytes], digests: Mapping[str, str], check: Check, store: Store
    ) -> None:
        started = time.perf_counter()
        computing: dict[str, float] = {}
        away: dict[str, float] = {}
        sizes = [len(message) for message in messages.values()]

        def accept(silo: str, data: bytes) -> bool:
            arrived = time.perf_counter() - started
            try:
                answer = wire.read_answer(data)
                if answer["to"] != digests[silo]:
                    return False
                if "error" in answer:
                    raise FedbenchError(answer["error"])
                seconds = float(answer["seconds"])
                check(silo, answer)
            except (KeyError, TypeError, ValueError, AttributeError) as error:
                raise FedbenchError(f"Silo {silo!r} sent a reply that is not laid out as fedbench's are.") from error
            except FedbenchError as error:
                raise FedbenchError(f"Silo {silo!r}: {error}") from error
            store.put(silo, answer)
            computing[silo], away[silo] = min(seconds, arrived), arrived
            sizes.append(len(data))
            return True

        missing = self._deliver(messages, accept, self._patience)
        if missing:
            self._go_on_without(missing)
        worked, travelled = (fmean(part.values()) if part else 0.0 for part in (computing, away))
        waited = time.perf_counter() - self._idle_since - travelled
        timing = Timing(steps, round(worked, 5), round(travelled - worked, 5), round(waited, 5), sum(sizes))
        write_json(store.folder / _RECORD, {"requests": digests, "lost": sorted(missing), "timing": vars(timing)})

    def _deliver(
        self, messages: Mapping[str, bytes], accept: Callable[[str, bytes], bool], patience: float
    ) -> dict[str, str]:
        """Send each message until it is answered or the time is up. Returns why each silent silo was silent."""
        deadline = time.monotonic() + patience
        silent = dict.fromkeys(messages, "it has not connected")
        due = dict.fromkeys(messages, 0.0)
        crashes: Counter[str] = Counter()
        while silent and time.monotonic() < deadline:
            for silo in [silo for silo, when in due.items() if when <= time.monotonic()]:
                due[silo] = time.monotonic() + _RETRY_SECONDS
                if self._transport.send(silo, messages[silo]):
                    silent[silo] = "it was sent the request, and is slow or gone"
                    del due[silo]
            for silo, arrival in self._transport.receive():
                if silo not in silent:
                    continue
                if isinstance(arrival, Undelivered):
                    crashes[silo] += arrival.crashed
                    if crashes[silo] == MAX_CRASHES:
                        raise FedbenchError(f"Silo {silo!r} failed {MAX_CRASHES} times in a row: {arrival.reason}")
                    log.info("Waiting for silo %r: %s.", silo, arrival.reason)
                    silent[silo], due[silo] = arrival.reason, time.monotonic() + _RETRY_SECONDS
                elif accept(silo, arrival):
                    del silent[silo]
                    due.pop(silo, None)
        return silent

    def _go_on_without(self, missing: Mapping[str, str]) -> None:
        text = " ".join(
            f"Silo {silo!r} did not answer in {self._patience:g} s: {why}." for silo, why in missing.items()
        )
        left = len(self._silos) - len(self.lost) - len(missing)
        if self._quorum is None:
            raise FedbenchError(f"{text} Nothing was averaged without it. Run the same command again to carry on.")
        if left < self._quorum:
            raise FedbenchError(f"{text} That leaves {left}, below the quorum of {self._quorum}.")
        log.warning("%s Going on with %d of %d silos, as the quorum allows.", text, left, len(self._silos))


def _kept_exchange(store: Store) -> tuple[Record, dict[str, Record]] | None:
    """Return a stored exchange's record and each silo's answer, if all are there and whole."""
    try:
        record = read_json(store.folder / _RECORD)
    except (FileNotFoundError, FedbenchError):
        return None
    asked = [silo for silo in record["requests"] if silo not in record["lost"]]
    answers = {silo: answer for silo in asked if (answer := store.get(silo)) is not None}
    return (record, answers) if len(answers) == len(asked) else None


def _check_name(silo: str, answer: Mapping[str, Any]) -> None:
    if answer["facts"]["silo"] != silo:
        raise FedbenchError(f"Its node opened the folder of silo {answer['facts']['silo']!r}, and was refused.")


def _check(calls: Sequence[Call], replies: Sequence[Any]) -> None:
    for call, reply in zip(calls, replies, strict=True):
        parts = reply if isinstance(reply, list) else [reply]
        if not all(isinstance(part, Tensor) for part in parts):
            raise FedbenchError(f"Its reply to {call['step']} holds something other than tensors.")
        if call["finite"] and not all(part.isfinite().all() for part in parts):
            raise FedbenchError(f"Its reply to {call['step']} holds NaN or infinity, and was refused.")
