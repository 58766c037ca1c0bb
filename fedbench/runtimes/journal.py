"""A link that writes every reply to disk, so that a federation can be killed at any moment and started again.

A restarted strategy runs from its first line. It gets the stored replies at once, which rebuilds whatever the server
held, and the silos work again only from the first reply that is missing.
"""

import hashlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial

import torch

from fedbench.runtimes.link import Replies, Reply, Request, as_reply
from fedbench.runtimes.local import LocalLink
from fedbench.runtimes.site import Memory, Site
from fedbench.runtimes.store import Record, Store
from fedbench.utils.errors import FedbenchError


class JournalLink(LocalLink):
    """A link that stores each reply, so that a run can resume.

    Only the site at work has its reply and its memory in RAM. One record holds both, so neither is saved alone.
    """

    def __init__(self, sites: Iterable[Site], store: Store) -> None:
        super().__init__(sites)
        self._store = store
        self._latest: dict[str, str] = {}

    def call(self, silos: Sequence[str], request: Request) -> Mapping[str, Reply]:
        digest, names = _digest(request), {}
        for silo in silos:
            stem = f"{request.number:05}-{hashlib.sha256(silo.encode()).hexdigest()[:12]}"
            names[silo] = f"{stem}-{digest}"
            if set(self._store.names(f"{stem}-*")) - {names[silo]}:
                raise FedbenchError(
                    f"The run cannot resume: request {request.number} to {silo} differs from the stored one. "
                    f"A method may draw random numbers only from fed.random. Delete {self._store.folder.parent} "
                    "to start again."
                )
            self._store.once(names[silo], partial(self._work, silo, request))
            self._latest[silo] = names[silo]
        return Replies(names, lambda silo: as_reply(self._record(names[silo])["reply"]))

    @contextmanager
    def site(self, silo: str) -> Iterator[Site]:
        site = self.sites[silo]
        site.memory = Memory(**self._record(self._latest[silo])["memory"]) if silo in self._latest else Memory()
        try:
            yield site
        finally:
            site.memory = Memory()

    def _work(self, silo: str, request: Request) -> Record:
        with self.site(silo) as site:
            return {"reply": site.handle(request), "memory": vars(site.memory.saveable())}

    def _record(self, name: str) -> Record:
        if (record := self._store.get(name)) is None:
            raise FedbenchError(f"{self._store.folder} was changed during the run. Run the command again to go on.")
        return record


def _digest(request: Request) -> str:
    digest = hashlib.sha256(request.step.encode())
    for tensor in request.tensors:
        digest.update(tensor.detach().cpu().reshape(-1).contiguous().view(torch.uint8).numpy().data)
    return digest.hexdigest()[:16]
