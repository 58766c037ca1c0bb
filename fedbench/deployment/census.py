"""The counts that a study takes before it trains, and what follows from them at the server and at each site.

Under masks the rules hold for the pooled counts, so a small site is no obstacle. Without masks the server reads each
site's own sums, so each site takes a census of itself alone.
"""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, cast

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from fedbench.columns import Column, as_numbers
from fedbench.data.features import Features, apply_features, model_columns
from fedbench.data.indicators import Indicators
from fedbench.data.tables import Tables
from fedbench.deployment.coarsening import Coarsened, Coarsening
from fedbench.deployment.disclosure import RULES_FACT, Refused, without_isolated
from fedbench.deployment.outcome_cells import OutcomeCells, outcome_cells
from fedbench.deployment.row_sets import CellCounts, Counting, RowSets
from fedbench.deployment.sent_log import ReplyLabels, ReplyPart
from fedbench.deployment.study import DeployedStudy
from fedbench.deployment.table_files import frame_of
from fedbench.designs.fixed_test import FixedTest
from fedbench.engine.benchmark import Benchmark
from fedbench.engine.remote import call_of
from fedbench.runtimes import wire
from fedbench.runtimes.hub import Hub
from fedbench.runtimes.link import CENSUS, Reply, Request
from fedbench.runtimes.server import Server
from fedbench.runtimes.site import Site
from fedbench.runtimes.store import Store
from fedbench.small_cells import Rules
from fedbench.strategies.fedgamm import FedGamm
from fedbench.strategies.ifca import Ifca
from fedbench.utils.errors import FedbenchError, listed
from fedbench.utils.progress import log
from fedbench.utils.randomness import Random

MOST_REPEATS = 20
"""The differences between splits grow with the square of their number."""
KEY = "census"
"""In a federation's description: true for the census itself, and afterwards the digest of its sums."""
ALLOWS_FACT = "allows"
UNCOUNTED = "It was asked to train without the census that it took part in."


@dataclass(frozen=True)
class Allowance:
    """What the rules let a study run."""

    repeats: int
    tuning: bool
    notes: Sequence[str] = ()
    digest: str | None = None
    """Of the pooled counts, if there were any."""


@dataclass(frozen=True)
class Protected:
    """What a site may train on. Only tables are changed, for the final fits and for tuning."""

    allowance: Allowance
    final: Coarsened | None = None
    tuning: Coarsened | None = None


class CensusRows(NamedTuple):
    """All that a census counts in. The server's have no rows."""

    cells: OutcomeCells
    sets: RowSets
    """The training rows of each split, and then those of its tuning."""
    frame: pd.DataFrame | None
    """Of a table."""


def is_census(federation: Mapping[str, Any]) -> bool:
    return federation.get(KEY) is True


def _is_tuned(study: DeployedStudy) -> bool:
    return any(len(method.candidates(study.benchmark.budget.trials)) > 1 for method in study.methods)


def _is_pooled(study: DeployedStudy) -> bool:
    """Return whether the server gets only sums over all sites. An `ifca` cluster may hold one site alone."""
    return study.masked and not any(isinstance(method.strategy, Ifca) for method in study.methods)


def _beyond_counting(study: DeployedStudy) -> str | None:
    """Return why a study has cells that no census covers, with a remedy, if it has."""
    if "trees" in study.benchmark.offers:
        return (
            "The histograms of trees have cells of one patient even when all sites' are summed, and those spell out "
            "that patient's record. Ask for a study of another model"
        )
    if not _is_pooled(study) and any(isinstance(method.strategy, FedGamm) for method in study.methods):
        return "The knots of fedgamm suit all sites together, and can set one patient here apart. Ask for masks"
    return None


def _counted_repeats(study: DeployedStudy) -> Sequence[int]:
    """Return the repeats whose splits are counted. With a fixed test set, one stands for all."""
    return study.options.repeats[: 1 if isinstance(study.benchmark.design, FixedTest) else MOST_REPEATS]


def rows_of(study: DeployedStudy, benchmark: Benchmark, silo: str | None) -> CensusRows:
    """Return a silo's rows in `benchmark`, which has its data. The server names no silo."""
    cells, repeats, design = outcome_cells(benchmark, silo), np.asarray(_counted_repeats(study)), benchmark.design
    sides = {"training": design.split} | ({"tuning": design.tuning_split} if _is_tuned(study) else {})
    names = tuple(f"the {side} rows of repeat {one + 1}" for side in sides for one in repeats)
    members, frame = np.zeros((len(names), len(cells.members)), bool), None
    if silo:
        given = (silo, benchmark.data.index(silo, benchmark.outcome), study.options.seed, repeats)
        for own, rows in zip(members, (rows for split in sides.values() for rows in split(*given).train), strict=True):
            own[rows] = True
    if isinstance(benchmark.data, Tables):
        frame = benchmark.dataset[silo] if silo else pd.DataFrame()
    return CensusRows(cells, RowSets(names, members, cells.patients), frame)


def take(study: DeployedStudy, rows: CensusRows, rules: Rules) -> Counting[Protected]:
    """Count, and change a table as the counts demand. The server runs this too."""
    (cells, sets, frame), outcome = rows, study.benchmark.outcome
    allowance, kept, patients = yield from _bearable(study, cells, sets, rules)
    if frame is None:
        return Protected(allowance)
    columns, features = study.columns, [study.benchmark.schema_for(method).features for method in study.methods]
    takes_gaps = [all(_takes_gaps(one, column) for one in features) for column in columns]
    values = without_isolated(as_numbers(frame, columns), columns, rules)
    coarsening, tables = Coarsening(values, columns, takes_gaps, rules), list[Coarsened]()
    finals = kept & (np.arange(len(kept)) < len(_counted_repeats(study)))
    # Tuning doubles the sums that can be subtracted. What that costs is taken from tuning alone, not from the model.
    for own in map(sets.only, (finals, kept)[: 1 + allowance.tuning]):
        tables.append((yield from coarsening.protect(own)))
        terms = tables[-1].terms
        for one in dict.fromkeys(one for one in features if one and not isinstance(one, Indicators)):
            terms = max(terms, (yield from _own_terms(one, tables[-1].values, columns, own, rules)))
        if (terms := (1 + terms) * outcome.outputs) > (most := int(rules.max_terms * patients)):
            raise Refused(
                f"The model has {terms} terms, and the rules allow {most} for the patients in a sum. Leave columns out "
                f"of the study, or raise --max-terms.{_masks_would_help(study)}"
            )
    notes = [*allowance.notes, *tables[0].notes, *(f"In tuning: {note}" for one in tables[1:] for note in one.notes)]
    if study.final and tables[0].any_averaged and "convex" in study.benchmark.offers and not outcome.in_units:
        notes.append(
            "Patients who are nearly alone in a pair of levels were weighted as their site's average patient. That "
            "changes no estimate, and can move a standard error by several percent."
        )
    return Protected(dataclasses.replace(allowance, notes=notes), tables[0], tables[1] if allowance.tuning else None)


def _takes_gaps(features: Features | None, column: Column) -> bool:
    if isinstance(features, Indicators):
        return next((one.may_be_unknown for one in features.columns if one.name == column.name), True)
    return features is None or column.may_be_unknown


def _masks_would_help(study: DeployedStudy) -> str:
    return "" if study.masked else " In a study with masks, all sites' patients count together."


def _bearable(
    study: DeployedStudy, cells: OutcomeCells, sets: RowSets, rules: Rules
) -> Counting[tuple[Allowance, np.ndarray, int]]:
    """Return the most repeats that expose no outcome, their sets, and the patients of the smallest.

    An outcome cannot be merged with another, as a level can.
    """
    tally = yield CellCounts("patients with each outcome", sets.tally(cells.members), sets.tallied, cells.names)
    asked, tuned, counted = len(study.options.repeats), _is_tuned(study), len(_counted_repeats(study))
    tunes, repeat = np.divmod(np.arange(len(sets.names)), counted)
    for tuning in (True, False)[not tuned :]:
        for splits in range(counted, 0, -1):
            kept = (repeat < splits) & (tunes <= tuning)
            some, part = sets.only(kept), sets.tally_within(tally, kept)
            if not (exposed := some.exposed(part, rules)).any():
                repeats = asked if isinstance(study.benchmark.design, FixedTest) else splits
                why = "as more sums over nearly the same patients could be subtracted to give one patient's record."
                notes = [f"Only {repeats} of the {asked} repeats were run, {why}"] * (repeats < asked)
                notes += [f"Settings were not tuned, {why}"] * (tuned and not tuning)
                return Allowance(repeats, tuning, notes), kept, int(some.sizes(part)[:, 0].min())
    few = listed(np.compress(exposed, cells.names).tolist())
    raise Refused(
        f"A sum would have fewer than {rules.min_count} patients with {few}, and would give their records away. The "
        f"study needs more such patients.{_masks_would_help(study)}"
    )


def _own_terms(
    features: Features, values: np.ndarray, columns: tuple[Column, ...], sets: RowSets, rules: Rules
) -> Counting[int]:
    """Return how many terms a method's or a benchmark's own features have. Refuses one that sets few patients apart."""
    names = [column.name for column in model_columns(features, columns)]
    unusual = np.zeros((len(values), len(names)), bool)
    if len(values):
        design = apply_features(features, frame_of(values, columns), columns)
        unusual = (design != design.mode().iloc[0]).to_numpy()
    tally = yield CellCounts("patients whom each term sets apart", sets.tally(unusual), sets.tallied, names)
    if (exposed := sets.exposed(tally, rules)).any():
        few = listed(np.compress(exposed, names).tolist())
        raise Refused(f"The term {few} sets few patients apart, and would give their records away. Leave it out.")
    return len(names)


def _finished(counting: Counting[Protected], total: Callable[[CellCounts], np.ndarray]) -> Protected:
    try:
        counts = next(counting)
        while True:
            counts = counting.send(total(counts))
    except StopIteration as end:
        return cast(Protected, end.value)


def _digest(rules: Rules, sums: Sequence[np.ndarray]) -> str:
    return wire.digest(wire.encode({"rules": vars(rules), "sums": [torch.from_numpy(one) for one in sums]}))[:16]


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
        if self._least and self._least.min_count > 1 and (reason := _beyond_counting(self._study)):
            raise Refused(f"This site allows {self._least}. {reason}, or give --min-count 1.")
        if not self._least or _is_pooled(self._study):
            return {}
        alone = _finished(take(self._study, self._rows(), self._least), lambda counts: counts.values)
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
            found = self._caught_up() if digest and _is_pooled(self._study) else None
            if not isinstance(found, Protected) or _digest(self._rules, self._sums) != digest:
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


@dataclass(frozen=True)
class _Everyone:
    """Implements `Link`, for the census."""

    hub: Hub

    @property
    def sizes(self) -> Mapping[str, int]:
        return dict.fromkeys(self.hub.facts, 1)

    def call(self, silos: Sequence[str], request: Request) -> Mapping[str, Reply]:
        answers = self.hub.call(dict.fromkeys(silos, (call_of({KEY: True}, request),)))
        return {silo: replies[0] for silo, replies in answers.items()}


@functools.lru_cache(maxsize=1)
def conduct(study: DeployedStudy, hub: Hub) -> Allowance:
    """Return what the sites' rules allow. All of a study's methods share one census."""
    rules = [Rules(**facts[RULES_FACT]) for facts in hub.facts.values() if RULES_FACT in facts]
    if not rules:
        return Allowance(len(study.options.repeats), True)
    allowance = _pooled(study, hub, Rules.strictest(*rules)) if _is_pooled(study) else _least_allowed(study, hub)
    for note in allowance.notes:
        log.warning("%s", note)
    return allowance


def _pooled(study: DeployedStudy, hub: Hub, rules: Rules) -> Allowance:
    strategy, sums = study.methods[0].strategy, list[np.ndarray]()
    server = Server(strategy, cast(Any, None), study.benchmark.budget, _Everyone(hub), Random(torch.tensor(0), (0,)))

    def ask() -> np.ndarray:
        terms = torch.tensor([len(sums), rules.min_count, rules.max_terms], dtype=torch.float64)
        return cast(np.ndarray, server.total(CENSUS, terms, *map(torch.from_numpy, sums[-1:])).numpy())

    def total(counts: CellCounts) -> np.ndarray:
        if (summed := ask()).shape != counts.values.shape or not np.isfinite(summed).all():
            raise FedbenchError("The census has no sum. A column may hold values above 1e36: rescale it.")
        sums.append(summed)
        return summed

    found = _finished(take(study, rows_of(study, study.benchmark, None), rules), total)
    # This only hands out the last sum.
    ask()
    return dataclasses.replace(found.allowance, digest=_digest(rules, sums))


def _least_allowed(study: DeployedStudy, hub: Hub) -> Allowance:
    allowed = {silo: Allowance(**facts[ALLOWS_FACT]) for silo, facts in hub.facts.items() if ALLOWS_FACT in facts}
    notes = [f"At {silo}: {note}" for silo, own in allowed.items() for note in own.notes]
    repeats = min((own.repeats for own in allowed.values()), default=len(study.options.repeats))
    return Allowance(repeats, all(own.tuning for own in allowed.values()), notes)
