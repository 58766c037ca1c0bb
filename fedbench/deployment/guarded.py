"""A hospital that trains only on its table as the disclosure rules leave it."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, cast

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from fedbench.columns import as_numbers
from fedbench.deployment import census
from fedbench.deployment.census import KEY, Protected
from fedbench.deployment.coarsening import Coarsened
from fedbench.deployment.disclosure import Refused
from fedbench.deployment.row_sets import Counts, RowSets
from fedbench.deployment.sent_log import Labels, Part
from fedbench.deployment.study import Study
from fedbench.deployment.table_files import all_columns, frame_of
from fedbench.deployment.table_hospital import TableHospital
from fedbench.learners.rows import TableRows
from fedbench.runtimes.link import Request
from fedbench.runtimes.site import Site
from fedbench.small_cells import Rules
from fedbench.utils.progress import log
from fedbench.utils.randomness import Random


class GuardedHospital:
    """Implements `Hospital`, by hospitals that `hospital_of` makes from the changed tables.

    A site with no rules of its own still takes part in the census of those that have some.
    """

    ledger = None

    def __init__(
        self,
        study: Study,
        frame: pd.DataFrame,
        rules: Rules | None,
        state: Path,
        hospital_of: Callable[[pd.DataFrame], TableHospital],
    ) -> None:
        if rules and rules.min_count > 1 and "trees" in study.benchmark.offers:
            raise Refused(
                f"This site allows {rules}. The histograms of trees have cells of one patient even when all sites' are "
                "summed, and those spell out that patient's record. Ask for a study of another model, or give "
                "--min-count 1."
            )
        self._study, self._frame, self._rules, self._hospital_of = study, frame, rules, hospital_of
        # Until the census has filled the gaps that the model has no term for, they must not stop the splits.
        columns = tuple(one for one in all_columns(study) if not one.may_be_unknown and one.name in frame)
        gappy = tuple(one for one in columns if rules and frame[one.name].isna().any())
        filled = frame_of(np.nan_to_num(as_numbers(frame, gappy)), gappy)
        self._plain = hospital_of(frame.assign(**filled))
        self.facts = dict(self._plain.facts)
        self._census = census.SiteCensus(lambda agreed: census.take(study, frame, self._sets, agreed), rules, state)
        self._protected: dict[str | None, Protected] = {}
        self._hospitals: dict[int, TableHospital] = {}
        if rules and not census.is_pooled(study):
            allowance = self._adopt(None, census.alone(study, frame, self._sets, rules)).allowance
            allowed = {"repeats": allowance.repeats, "tuning": allowance.tuning, "notes": list(allowance.notes)}
            self.facts[census.ALLOWS_FACT] = allowed

    @functools.cached_property
    def _sets(self) -> RowSets:
        return census.row_sets(self._study, self._frame, self._plain.training_rows)

    def _adopt(self, digest: str | None, protected: Protected) -> Protected:
        for note in protected.allowance.notes:
            log.warning("%s", note)
        self._protected[digest] = protected
        return protected

    def working(self) -> AbstractContextManager[None]:
        return self._plain.working()

    def site(self, federation: Mapping[str, Any]) -> Site:
        if federation.get(KEY) is True:
            # It has no rows, since its replies are not weighted, and no learner.
            name, strategy, nothing = self.facts["silo"], self._study.methods[0].strategy, cast(Any, ())
            budget, random = self._study.benchmark.budget, Random(torch.tensor(0), (0,))
            return census.CensusSite(name, nothing, strategy, nothing, budget, random, census=self._census)
        table = self._table(federation)
        site = self._hospital(table).site(_trial_in(federation))
        if table:
            rows = cast(TableRows, site.rows)
            site.rows = dataclasses.replace(rows, averaged=torch.from_numpy(table.averaged)[rows.index])
        return site

    def score(self, federation: Mapping[str, Any], site: Site, request: Request) -> Tensor:
        return self._hospital(self._table(federation)).score(_trial_in(federation), site, request)

    def labels(self, call: Mapping[str, Any], parts: Sequence[Tensor]) -> Labels:
        if call["federation"].get(KEY) is not True:
            return self._plain.labels({**call, "federation": _trial_in(call["federation"])}, parts)
        if isinstance(counts := self._census.latest, Counts):
            return Labels(
                "counts of patients, for the disclosure rules", [Part(counts.meaning, counts.columns, counts.rows)]
            )
        return Labels("the end of the counting", [Part("a zero")])

    def _table(self, federation: Mapping[str, Any]) -> Coarsened | None:
        """Return the table that this trial may train on, or None for the site's own, where no site has rules."""
        digest = federation.get(KEY)
        if digest is None and self._rules is None:
            return None
        if digest not in self._protected:
            if digest is None or not census.is_pooled(self._study):
                raise Refused(census.UNCOUNTED)
            self._adopt(digest, self._census.result(digest))
        protected = self._protected[digest]
        table = protected.tuning if federation["tuning"] else protected.final
        if table is None or federation["repeat"] not in self._study.options.repeats[: protected.allowance.repeats]:
            raise Refused("It was asked to train on a split that its census does not cover.")
        return table

    def _hospital(self, table: Coarsened | None) -> TableHospital:
        if table is None:
            return self._plain
        if id(table) not in self._hospitals:
            changed = frame_of(table.values, all_columns(self._study))
            self._hospitals[id(table)] = self._hospital_of(self._frame.assign(**changed))
        return self._hospitals[id(table)]


def _trial_in(federation: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in federation.items() if key != KEY}
