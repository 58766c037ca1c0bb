"""The in-process runtime."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager

from fedbench.runtimes.link import Reply, Request
from fedbench.runtimes.site import Site


class LocalLink:
    def __init__(self, sites: Iterable[Site]) -> None:
        self.sites = {site.name: site for site in sites}
        self.at_work = ""
        """The silo that got the latest request."""

    @property
    def sizes(self) -> Mapping[str, int]:
        return {name: len(site.rows) for name, site in self.sites.items()}

    def call(self, silos: Sequence[str], request: Request) -> Mapping[str, Reply]:
        replies = {}
        for silo in silos:
            self.at_work = silo
            replies[silo] = self.sites[silo].handle(request)
        return replies

    @contextmanager
    def site(self, silo: str) -> Iterator[Site]:
        """The site, with the memory that its last request left."""
        yield self.sites[silo]
