"""A link for large networks, whose memory does not grow with the silos: only the one at work is in RAM."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryFile
from typing import IO, Any

from fedbench.runtimes import wire
from fedbench.runtimes.link import Replies, Reply, Request, as_reply
from fedbench.runtimes.local import LocalLink
from fedbench.runtimes.site import Memory, Site
from fedbench.runtimes.store import saving


class _Spilled:
    """A record in a file with no name, which goes when the record does, or when the process is killed."""

    def __init__(self, record: Mapping[str, Any], folder: Path) -> None:
        with saving(folder):
            self._file: IO[bytes] = TemporaryFile(dir=folder)  # noqa: SIM115
            self._file.write(wire.encode(record))

    def __del__(self) -> None:
        if hasattr(self, "_file"):
            self._file.close()

    def read(self) -> dict[str, Any]:
        self._file.seek(0)
        return wire.decode(self._file.read())


class SpillingLink(LocalLink):
    def __init__(self, sites: Iterable[Site], folder: Path) -> None:
        super().__init__(sites)
        folder.mkdir(parents=True, exist_ok=True)
        self._folder, self._memories = folder, dict[str, _Spilled]()

    def call(self, silos: Sequence[str], request: Request) -> Mapping[str, Reply]:
        replies = {}
        for silo in silos:
            self.at_work = silo
            with self.site(silo) as site:
                replies[silo] = _Spilled({"reply": site.handle(request)}, self._folder)
                self._memories[silo] = _Spilled(vars(site.memory.saveable()), self._folder)
        return Replies(replies, lambda silo: as_reply(replies[silo].read()["reply"]))

    @contextmanager
    def site(self, silo: str) -> Iterator[Site]:
        site = self.sites[silo]
        site.memory = Memory(**self._memories[silo].read()) if silo in self._memories else Memory()
        try:
            yield site
        finally:
            site.memory = Memory()
