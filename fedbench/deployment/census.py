"""The counts that a table study takes before it trains, and what follows from them at the server and at each site.

Under masks the rules hold for the pooled counts, so a small site is no obstacle. Without masks the server reads each
site's own sums, so each site takes a census of itself alone.
"""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from fedbench.columns import Column, as_numbers
from fedbench.data.features import Features, apply_features, model_columns
from fedbench.data.indicators import Indicators
from fedbench.deployment.coarsening import Coarsened, Coarsening
from fedbench.deployment.disclosure import RULES_FACT, Refused, outcome_cells, without_isolated
from fedbench.deployment.row_sets import Counting, Counts, RowSets
from fedbench.deployment.study import Study
from fedbench.deployment.table_files import PATIENT, all_columns, frame_of
from fedbench.engine.remote import call_of
from fedbench.runtimes import wire
from fedbench.runtimes.hub import Hub
from fedbench.runtimes.link import CENSUS, Reply, Request
from fedbench.runtimes.server import Server
from fedbench.runtimes.site import Site
from fedbench.runtimes.store import Store
from fedbench.small_cells import Rules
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
    """A site's table as it is trained on, in the final fits and in tuning."""

    allowance: Allowance
    final: Coarsened
    tuning: Coarsened | None


def is_tuned(study: Study) -> bool:
    return any(len(method.candidates(study.benchmark.budget.trials)) > 1 for method in study.methods)


def is_pooled(study: Study) -> bool:
    """Return whether the server gets only sums over all sites. An `ifca` cluster may hold one site alone."""
    return study.masked and not any(isinstance(method.strategy, Ifca) for method in study.methods)


def row_sets(study: Study, frame: pd.DataFrame, training: Callable[[int, bool], np.ndarray]) -> RowSets:
    """Return each repeat's training rows, and then those of its tuning. `training(repeat, tuning)` gives positions."""
    splits = [(one, side) for side in range(1 + is_tuned(study)) for one in study.options.repeats[:MOST_REPEATS]]
    members = np.zeros((len(splits), len(frame)), bool)
    for rows, (repeat, tuning) in zip(members, splits, strict=True):
        rows[training(repeat, bool(tuning))] = True
    names = tuple(f"the {'tuning' if tuning else 'training'} rows of repeat {one + 1}" for one, tuning in splits)
    return RowSets(names, members, frame[PATIENT].to_numpy() if PATIENT in frame else None)


def take(study: Study, frame: pd.DataFrame, sets: RowSets, rules: Rules) -> Counting[Protected]:
    """Count, and change the table as the counts demand. The server runs this too, with a `frame` of no rows."""
    columns, outcome = all_columns(study), study.benchmark.outcome
    allowance, kept, patients = yield from _bearable(study, frame, sets, rules)
    features = [study.benchmark.features_for(method, columns) for method in study.methods]
    takes_gaps = [all(_takes_gaps(one, column) for one in features) for column in columns]
    values = without_isolated(as_numbers(frame, columns), columns, rules)
    coarsening, tables = Coarsening(values, columns, takes_gaps, rules), list[Coarsened]()
    finals = kept & (np.arange(len(kept)) < allowance.repeats)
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


def _masks_would_help(study: Study) -> str:
    return "" if study.masked else " In a study with masks, all sites' patients count together."


def _bearable(
    study: Study, frame: pd.DataFrame, sets: RowSets, rules: Rules
) -> Counting[tuple[Allowance, np.ndarray, int]]:
    """Return the most repeats that expose no outcome, their sets, and the patients of the smallest.

    An outcome cannot be merged with another, as a level can.
    """
    cells = outcome_cells(study.benchmark.outcome, frame)
    own = sets.tally(np.column_stack(list(cells.values())))
    tally = yield Counts("patients with each outcome", own, sets.tallied, list(cells))
    asked, tuned = len(study.options.repeats), is_tuned(study)
    tunes, repeat = np.divmod(np.arange(len(sets.names)), min(asked, MOST_REPEATS))
    for tuning in (True, False)[not tuned :]:
        for repeats in range(min(asked, MOST_REPEATS), 0, -1):
            kept = (repeat < repeats) & (tunes <= tuning)
            some, part = sets.only(kept), sets.tally_within(tally, kept)
            if not (exposed := some.exposed(part, rules)).any():
                why = "as more sums over nearly the same patients could be subtracted to give one patient's record."
                notes = [f"Only {repeats} of the {asked} repeats were run, {why}"] * (repeats < asked)
                notes += [f"Settings were not tuned, {why}"] * (tuned and not tuning)
                return Allowance(repeats, tuning, notes), kept, int(some.sizes(part)[:, 0].min())
    few = listed(np.compress(exposed, list(cells)).tolist())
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
    tally = yield Counts("patients whom each term sets apart", sets.tally(unusual), sets.tallied, names)
    if (exposed := sets.exposed(tally, rules)).any():
        few = listed(np.compress(exposed, names).tolist())
        raise Refused(f"The term {few} sets few patients apart, and would give their records away. Leave it out.")
    return len(names)


def _finished(counting: Counting[Protected], total: Callable[[Counts], np.ndarray]) -> Protected:
    try:
        counts = next(counting)
        while True:
            counts = counting.send(total(counts))
    except StopIteration as end:
        return cast(Protected, end.value)


def alone(study: Study, frame: pd.DataFrame, sets: RowSets, rules: Rules) -> Protected:
    """Return a site's table under the rules, where its own sums leave without masks."""
    return _finished(take(study, frame, sets, rules), lambda counts: counts.values)


def _digest(rules: Rules, sums: Sequence[np.ndarray]) -> str:
    return wire.digest(wire.encode({"rules": vars(rules), "sums": [torch.from_numpy(one) for one in sums]}))[:16]


class SiteCensus:
    """A site's part in a pooled census. The sums are kept on disk, so that a restarted site gets the same table."""

    def __init__(self, start: Callable[[Rules], Counting[Protected]], rules: Rules | None, folder: Path) -> None:
        self._start, self._least, self._store = start, rules, Store(folder)
        self._sums: list[np.ndarray] = []
        self._counting: Counting[Protected] | None = None
        self.latest: Counts | Protected | None = None
        """The counts that are due, or the result."""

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
        return _sent(latest.values) if isinstance(latest := self._caught_up(), Counts) else torch.zeros(1)

    def result(self, digest: str) -> Protected:
        found = self._caught_up()
        if not isinstance(found, Protected) or _digest(self._rules, self._sums) != digest:
            raise Refused(UNCOUNTED)
        return found

    def _kept(self, name: str) -> Mapping[str, Any]:
        if (record := self._store.get(name)) is None:
            raise FedbenchError(
                f"Its census is missing from {self._store.folder}. Restore that folder, or start the run afresh by "
                "deleting the server's state folder."
            )
        return record

    def _caught_up(self) -> Counts | Protected | None:
        record = self._kept(KEY)
        if self._counting is None:
            self._rules, self._sums = Rules(**record["rules"]), []
            self._counting = self._start(self._rules)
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
class CensusSite(Site):
    """A member of the federation that only counts."""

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
def conduct(study: Study, hub: Hub) -> Allowance:
    """Return what the sites' rules allow. All of a study's methods share one census."""
    rules = [Rules(**facts[RULES_FACT]) for facts in hub.facts.values() if RULES_FACT in facts]
    if not rules:
        return Allowance(len(study.options.repeats), True)
    allowance = _pooled(study, hub, Rules.strictest(*rules)) if is_pooled(study) else _least_allowed(study, hub)
    for note in allowance.notes:
        log.warning("%s", note)
    return allowance


def _pooled(study: Study, hub: Hub, rules: Rules) -> Allowance:
    strategy, sums = study.methods[0].strategy, list[np.ndarray]()
    server = Server(strategy, cast(Any, None), study.benchmark.budget, _Everyone(hub), Random(torch.tensor(0), (0,)))

    def ask() -> np.ndarray:
        terms = torch.tensor([len(sums), rules.min_count, rules.max_terms], dtype=torch.float64)
        return cast(np.ndarray, server.total(CENSUS, terms, *map(torch.from_numpy, sums[-1:])).numpy())

    def total(counts: Counts) -> np.ndarray:
        if (summed := ask()).shape != counts.values.shape or not np.isfinite(summed).all():
            raise FedbenchError("The census has no sum. A column may hold values above 1e36: rescale it.")
        sums.append(summed)
        return summed

    nobody = pd.DataFrame()
    found = _finished(take(study, nobody, row_sets(study, nobody, lambda *_: np.zeros(0, int)), rules), total)
    # This only hands out the last sum.
    ask()
    return dataclasses.replace(found.allowance, digest=_digest(rules, sums))


def _least_allowed(study: Study, hub: Hub) -> Allowance:
    allowed = {silo: facts[ALLOWS_FACT] for silo, facts in hub.facts.items() if ALLOWS_FACT in facts}
    notes = [f"At {silo}: {note}" for silo, own in allowed.items() for note in own["notes"]]
    repeats = min((own["repeats"] for own in allowed.values()), default=len(study.options.repeats))
    return Allowance(repeats, all(own["tuning"] for own in allowed.values()), notes)
