"""A hospital's end of a network. It answers messages, and keeps what it needs to carry on after a crash."""

import json
import time
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from functools import partial
from pathlib import Path
from typing import Any, Protocol

import torch
from torch import Tensor

from fedbench.core import Strategy
from fedbench.runtimes import wire
from fedbench.runtimes.ledger import Ledger
from fedbench.runtimes.link import FINISH, SCORING, Masking, Reply, Request, Setup
from fedbench.runtimes.refusal import Refusal, kept_at_site
from fedbench.runtimes.site import Memory, Site
from fedbench.runtimes.store import Store
from fedbench.utils.errors import FedbenchError

SAVED = "[0-9]*"
"""The records that hold a node's replies and memory."""


class Hospital(Protocol):
    """One silo's data and its part in a study. A `federation` is a description in JSON that both ends understand."""

    @property
    def ledger(self) -> Ledger | None:
        """The ledger of a deployed site in a study with an epsilon."""

    @property
    def facts(self) -> Mapping[str, Any]:
        """What the server checks and needs before it starts: the study's terms, sizes and a digest of the data."""

    def working(self) -> AbstractContextManager[None]:
        """Wraps all work on a message."""

    def site(self, federation: Mapping[str, Any]) -> Site: ...

    def score(self, federation: Mapping[str, Any], site: Site, request: Request) -> Tensor:
        """A model's scores on this silo's held-out patients, in one of the `SCORING` steps."""


class Gate(Protocol):
    """What every message of a deployed site passes."""

    @property
    def folder(self) -> Path:
        """The site's, where its logs lie."""

    def admit(self, request: Mapping[str, Any]) -> None:
        """Raise to refuse a request."""

    def record(
        self, request: Mapping[str, Any], answer: Mapping[str, Any], unmasked: Sequence[Reply | None] = ()
    ) -> None:
        """Log an answer. `unmasked` has each masked reply as it was before."""


class Node:
    """Each request names the one before it, whose file holds the memory to start from.

    So a request that comes twice is answered from disk, and one that was cut short starts again from the same memory.
    """

    def __init__(self, hospital: Hospital, folder: Path, data: str, gate: Gate | None = None) -> None:
        """`data` says whether the hospital's is "real" or "synthetic". Only a simulation has no `gate`."""
        self.dismissed = False
        """Whether the server has said that the study is over."""
        self.objection: Refusal | None = None
        """Why this site takes no part in the study that the server runs."""
        self._hospital, self._store, self._gate = hospital, Store(folder), gate
        self.data, self._facts = data, {**hospital.facts, "data": data}
        self._sites: dict[str, Site] = {}
        self._setups: dict[str, Setup] = {}

    def handle(self, data: bytes) -> bytes:
        started, digest = time.perf_counter(), wire.digest(data)
        request: Mapping[str, Any] = {}
        try:
            request = wire.decode(data)
            if self._gate:
                self._gate.admit(request)
            answer = self._answer(request, digest)
        except Exception as error:
            if not (self._gate or isinstance(error, FedbenchError | OSError)):
                raise
            answer = {"error": kept_at_site(error, self._gate.folder) if self._gate else str(error)}
        if self._gate and "replies" not in answer:
            self._gate.record(request, answer)
        # The time that the work took can depend on the patients.
        seconds = 0.0 if self._hospital.ledger else time.perf_counter() - started
        return wire.answer_to(digest, {"seconds": seconds, **answer})

    def _answer(self, request: Mapping[str, Any], digest: str) -> dict[str, Any]:
        if request["kind"] == "greeting":
            self._compare(request.get("terms", {}))
            return {"facts": self._facts}
        if request["facts"] != wire.digest_of_facts(self._facts):
            raise Refusal(
                "This site's study or data has changed since the run began. Put back what it had, or start the run "
                "afresh by deleting the server's state folder."
            )
        if request["kind"] == "farewell":
            self.dismissed = True
            self._prune(before=request["number"], but=None)
            return {}
        ledger, work = self._hospital.ledger, partial(self._work, request)
        record = self._store.once(
            f"{request['number']}-{digest}", partial(ledger.once, digest, work) if ledger else work
        )
        self._prune(before=request["number"], but=request["after"])
        return {"replies": record["replies"]}

    def _compare(self, terms: Mapping[str, str]) -> None:
        if differing := [term for term, ours in self._facts["terms"].items() if terms.get(term, ours) != ours]:
            self.objection = Refusal(
                f"The server and this site have different versions of {differing[0]}, so the site has run nothing. "
                "They need folders from the same `fedbench deploy`."
            )
            raise self.objection

    def _work(self, request: Mapping[str, Any]) -> bytes:
        """The replies, with the memory that they leave."""
        memories = self._recall(request["after"])
        replies, unmasked = [], []
        with self._hospital.working():
            for call in request["calls"]:
                replies.append(self._step(call, memories))
                unmasked.append(self._sites[json.dumps(call["federation"])].unmasked if "masking" in call else None)
            # Before the replies are saved, from where they can leave.
            if self._gate:
                self._gate.record(request, {"replies": replies}, unmasked)
        for cache in (self._sites, self._setups):
            for key in cache.keys() - memories.keys():
                del cache[key]
        return wire.encode({"replies": replies, "memories": {key: vars(kept) for key, kept in memories.items()}})

    def _recall(self, after: str | None) -> dict[str, Memory]:
        if after is None:
            return {}
        if after in self._store.names(SAVED) and (record := self._store.get(after)):
            return {key: Memory(**kept) for key, kept in record["memories"].items()}
        raise Refusal(
            "This site's saved state is missing. Restore its state folder, or start the run afresh by deleting the "
            "server's."
        )

    def _step(self, call: Mapping[str, Any], memories: dict[str, Memory]) -> Reply:
        if hasattr(Strategy, call["step"]):
            # Such as `personalize`, whose result must stay here.
            raise Refusal("This site was asked for something that is no step of the method, and refused.")
        federation = call["federation"]
        key = json.dumps(federation)
        if key not in self._sites:
            self._sites[key] = self._hospital.site(federation)
        # A set-up holds its model, which can be slow to build.
        if key not in self._setups or (self._setups[key].survey is None and call["survey"] is not None):
            self._setups[key] = Setup(call["patients"], call["survey"])
        site = self._sites[key]
        site.memory = memories.setdefault(key, Memory())
        masking = Masking(**call["masking"]) if "masking" in call else None
        parts = (call["number"], call["step"], tuple(call["tensors"]), self._setups[key], call.get("round"), masking)
        request = Request(*parts)
        if request.step not in SCORING:
            return site.handle(request)
        scores = self._hospital.score(federation, site, request)
        return (scores, torch.tensor(memories.pop(key).trainings)) if request.step == FINISH else scores

    def _prune(self, before: int, but: str | None) -> None:
        for name in self._store.names(SAVED):
            if int(name.partition("-")[0]) < before and name != but:
                self._store.drop(name)
