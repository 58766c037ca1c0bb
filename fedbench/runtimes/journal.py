"""A link that writes every reply to disk, so that a federation can be killed at any moment and started again.

A restarted strategy runs from its first line. It gets the stored replies at once, which rebuilds whatever the server
held, and the silos work again only from the first reply that is missing.
"""

import hashlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

import torch
from safetensors import SafetensorError

from fedbench.errors import FedbenchError
from fedbench.runtimes.link import Reply, Request
from fedbench.runtimes.site import Memory, Site
from fedbench.runtimes.storage import StoredReplies, load_memory, save_step


class JournalLink:
    """Runs `sites` in this process. Only the site at work has its reply and its memory in RAM."""

    def __init__(self, sites: Iterable[Site], folder: Path) -> None:
        self._sites = {site.name: site for site in sites}
        self._folder = folder
        self._latest: dict[str, Path] = {}

    @property
    def sizes(self) -> Mapping[str, int]:
        return {name: len(site.rows) for name, site in self._sites.items()}

    def call(self, silos: Sequence[str], request: Request) -> Mapping[str, Reply]:
        digest, paths = _digest(request), {}
        for silo in silos:
            stem = f"{request.number:05}-{hashlib.sha256(silo.encode()).hexdigest()[:12]}"
            path = paths[silo] = self._folder / f"{stem}-{digest}.safetensors"
            if not path.exists():
                if any(self._folder.glob(f"{stem}-*")):
                    raise FedbenchError(
                        f"The run cannot resume: request {request.number} to {silo} differs from the stored one. "
                        f"A method may draw random numbers only from fed.random. Delete {self._folder.parent} "
                        "to start again."
                    )
                with self.site(silo) as site:
                    reply = site.handle(request)
                    with saving(path):
                        save_step(path, reply, site.memory)
                    del reply
            self._latest[silo] = path
        return StoredReplies(paths)

    @contextmanager
    def site(self, silo: str) -> Iterator[Site]:
        """The site, with the memory that its last request left."""
        site = self._sites[silo]
        site.memory = load_memory(self._latest[silo]) if silo in self._latest else Memory()
        try:
            yield site
        finally:
            site.memory = Memory()


@contextmanager
def saving(path: Path) -> Iterator[None]:
    """Explain a failed atomic write of a run's state."""
    try:
        yield
    except (OSError, SafetensorError) as error:
        raise FedbenchError(
            f"{path} could not be written: {error}. All that was saved before is intact. "
            "Make room on that disk, and run the command again to go on."
        ) from error


def _digest(request: Request) -> str:
    digest = hashlib.sha256(request.step.encode())
    for tensor in request.tensors:
        digest.update(tensor.detach().cpu().reshape(-1).contiguous().view(torch.uint8).numpy().data)
    return digest.hexdigest()[:16]
