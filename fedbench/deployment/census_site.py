"""A site's part in the census: its counts, and the tables that the pooled ones let it train on."""

import dataclasses
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from fedbench.deployment.census import (
    ALLOWS_FACT,
    KEY,
    CensusRows,
    Protected,
    beyond_counting,
    digest_of,
    finished,
    is_pooled,
    take,
)
from fedbench.deployment.coarsening import Coarsened
from fedbench.deployment.disclosure import Refused
from fedbench.deployment.row_sets import CellCounts, Counting
from fedbench.deployment.sent_log import ReplyLabels, ReplyPart
from fedbench.deployment.study import DeployedStudy
from fedbench.runtimes.link import CENSUS, Reply, Request
from fedbench.runtimes.site import Site
from fedbench.runtimes.store import Store
from fedbench.small_cells import Rules
from fedbench.utils.errors import FedbenchError
from fedbench.utils.progress import log
from fedbench.utils.randomness import Random

UNCOUNTED = "It was asked to train without the census that it took part in."


class SiteCensus:
    """A site's part in the census. Pooled sums are kept on disk, so that a restarted site gets the same table."""

    def __init__(self, study: DeployedStudy, rows: Callable[[], CensusRows], rules: Rules | None, folder: Path) -> None:
        self._study, self._rows, self._least, self._store = study, rows, rules, Store(folder)
        self._results: dict[str | None, Protected] = {}
        self._sums: list[np.ndarray] = []
        self._counting: Counting[Protected] | None = None
        self.latest: CellCounts | Protected | None = None
        """The counts that are due, or the result."""

    def begin(self) -> dict[str, Any]:
        """Return the facts for the greeting of a site that trains. Where its own sums leave, it counts itself now."""
        strict = self._least if self._least and self._least.min_count > 1 else None
        if strict and (reason := beyond_counting(self._study, self._rows, strict)):
            raise Refused(f"This site allows {self._least}. {reason}, or give --min-count 1.")
        if not self._least or is_pooled(self._study):
            return {}
        alone = finished(take(self._study, self._rows(), self._least), lambda counts: counts.values)
        self._adopt(None, alone)
        return {ALLOWS_FACT: dataclasses.asdict(alone.allowance)}

    def site(self, silo: str) -> Site:
        """Return the member that only counts. It has no rows, since its replies are not weighted, and no learner."""
        strategy, budget, nothing = self._study.methods[0].strategy, self._study.benchmark.budget, cast(Any, ())
        return _CensusSite(silo, nothing, strategy, nothing, budget, Random(torch.tensor(0), (0,)), census=self)

    def labels(self) -> ReplyLabels:
        if isinstance(counts := self.latest, CellCounts):
            part = ReplyPart(counts.meaning, counts.columns, counts.rows)
            return ReplyLabels("counts of patients, for the disclosure rules", [part])
        return ReplyLabels("the end of the counting", [ReplyPart("a zero")])

    def answer(self, terms: Tensor, *last: Tensor) -> Tensor:
        """Return the next counts, given how many sums there have been, the rules, and the last sum."""
        done, min_count, max_terms = terms.tolist()
        rules = Rules(int(min_count), max_terms)
        if self._least and Rules.strictest(rules, self._least) != rules:
            raise Refused(f"The census asks for {rules}, and this site allows only {self._least}.")
        self._store.put(KEY, {"rules": vars(rules), "sums": int(done)})
        if last:
            self._store.put(f"{KEY}-{int(done)}", {"sum": last[0]})
        if len(self._sums) != done - 1:
            self._counting = None
        return _sent(latest.values) if isinstance(latest := self._caught_up(), CellCounts) else torch.zeros(1)

    def table_for(self, digest: str | None, repeat: int, tuning: bool) -> Coarsened | None:
        """Return a split's changed table, if the data is one. Refuses a split that the census does not cover."""
        if digest not in self._results:
            found = self._caught_up() if digest and is_pooled(self._study) else None
            if not isinstance(found, Protected) or digest_of(self._rules, self._sums) != digest:
                raise Refused(UNCOUNTED)
            self._adopt(digest, found)
        result = self._results[digest]
        if tuning > result.allowance.tuning or repeat not in self._study.options.repeats[: result.allowance.repeats]:
            raise Refused("It was asked to train on a split that its census does not cover.")
        return result.tuning if tuning else result.final

    def _adopt(self, digest: str | None, result: Protected) -> None:
        for note in result.allowance.notes:
            log.warning("%s", note)
        self._results[digest] = result

    def _kept(self, name: str) -> Mapping[str, Any]:
        if (record := self._store.get(name)) is None:
            raise FedbenchError(
                f"Its census is missing from {self._store.folder}. Restore that folder, or start the run afresh by "
                "deleting the server's state folder."
            )
        return record

    def _caught_up(self) -> CellCounts | Protected | None:
        record = self._kept(KEY)
        if self._counting is None:
            self._rules, self._sums = Rules(**record["rules"]), []
            self._counting = take(self._study, self._rows(), self._rules)
            self.latest = next(self._counting)
        try:
            while len(self._sums) < record["sums"]:
                self._sums.append(self._kept(f"{KEY}-{len(self._sums) + 1}")["sum"].numpy())
                self.latest = self._counting.send(self._sums[-1])
        except StopIteration as end:
            self.latest = end.value
        return self.latest


def _sent(values: np.ndarray) -> Tensor:
    """Counts go as float32, which holds them exactly, and whose masks are shorter."""
    return torch.from_numpy(values.astype(np.float64 if values.dtype.kind == "f" else np.float32))


@dataclass(kw_only=True)
class _CensusSite(Site):
    census: SiteCensus

    def _step(self, request: Request) -> Reply:
        if request.step != CENSUS:
            raise Refused(UNCOUNTED)
        return self.census.answer(*request.tensors)
