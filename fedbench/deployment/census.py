"""The counts that a study takes before it trains, and what follows from them.

Under masks the rules hold for the pooled counts, so a small site is no obstacle. Without masks the server reads each
site's own sums, so each site takes a census of itself alone.
"""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, cast

import numpy as np
import pandas as pd
import torch

from fedbench.columns import Column, as_numbers
from fedbench.data.features import Features, apply_features, model_columns
from fedbench.data.indicators import Indicators
from fedbench.data.tables import Tables
from fedbench.deployment.coarsening import Coarsened, Coarsening
from fedbench.deployment.disclosure import Refused, without_isolated
from fedbench.deployment.outcome_cells import OutcomeCells, outcome_cells, scan_cells
from fedbench.deployment.row_sets import CellCounts, Counting, RowSets
from fedbench.deployment.study import DeployedStudy
from fedbench.deployment.table_files import frame_of
from fedbench.designs.fixed_test import FixedTest
from fedbench.engine.benchmark import Benchmark
from fedbench.runtimes import wire
from fedbench.small_cells import Rules, patients_in_both
from fedbench.strategies.fed3r import Fed3R
from fedbench.strategies.fedgamm import FedGamm
from fedbench.strategies.fedpool import FedPool
from fedbench.strategies.fedproto import FedProto
from fedbench.strategies.fedrod import FedRod
from fedbench.strategies.ifca import Ifca
from fedbench.utils.errors import listed

MOST_REPEATS = 20
"""The differences between splits grow with the square of their number."""
KEY = "census"
"""In a federation's description: true for the census itself, and afterwards the digest of its sums."""
ALLOWS_FACT = "allows"
# All sites get these methods' pooled sums or shares by class, and each can subtract its own.
_BY_CLASS = (Fed3R, FedPool, FedProto, FedRod)


@dataclass(frozen=True)
class Allowance:
    """What the rules let a study run."""

    repeats: int
    tuning: bool
    notes: Sequence[str] = ()
    digest: str | None = None
    """The digest of the pooled counts, if there were any."""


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
    """The rows, if the data is a table."""


def is_census(federation: Mapping[str, Any]) -> bool:
    return federation.get(KEY) is True


def _is_tuned(study: DeployedStudy) -> bool:
    return any(len(method.candidates(study.benchmark.budget.trials)) > 1 for method in study.methods)


def is_pooled(study: DeployedStudy) -> bool:
    """Return whether the server gets only sums over all sites. An `ifca` cluster may hold one site alone."""
    return study.masked and not any(isinstance(method.strategy, Ifca) for method in study.methods)


def beyond_counting(study: DeployedStudy, rows: Callable[[], CensusRows], rules: Rules) -> str | None:
    """Return why a study has cells at this site that no census covers, with a remedy, if it has."""
    if "trees" in study.benchmark.offers:
        return (
            "The histograms of trees have cells of one patient even when all sites' are summed, and those spell out "
            "that patient's record. Ask for a study of another model"
        )
    if not is_pooled(study) and any(isinstance(method.strategy, FedGamm) for method in study.methods):
        return "The knots of fedgamm suit all sites together, and can set one patient here apart. Ask for masks"
    in_batches = study.benchmark.budget.batch_size is not None or study.kind == "scans"
    if in_batches and any(isinstance(method.strategy, FedProto) for method in study.methods):
        return (
            "fedproto sums each class's features over a round's batches, where one patient can be alone in a class. "
            "Ask for another method"
        )
    if by_class := [method.name for method in study.methods if isinstance(method.strategy, _BY_CLASS)]:
        cells, sets, _ = rows()
        if (small := rules.is_small(patients_in_both(sets.members.T, cells.members, cells.patients)).any(0)).any():
            return (
                f"It would train on too few patients with {listed(np.compress(small, cells.names).tolist())}, whom the "
                f"sums by class of {listed(by_class)} would give away even under masks. Ask for another method"
            )
    return None


def _counted_repeats(study: DeployedStudy) -> Sequence[int]:
    """Return the repeats whose splits are counted. With a fixed test set, one stands for all."""
    return study.options.repeats[: 1 if isinstance(study.benchmark.design, FixedTest) else MOST_REPEATS]


def rows_of(study: DeployedStudy, benchmark: Benchmark, silo: str | None) -> CensusRows:
    """Return a silo's rows in `benchmark`, which has its data. The server names no silo."""
    if study.kind == "scans":
        cells, folds = scan_cells(benchmark, silo)
        names = tuple(f"the training cases of fold {fold + 1}" for fold in range(len(folds)))
        return CensusRows(cells, RowSets(names, folds, cells.patients), None)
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
    if study.kind == "scans":
        return (yield from _every_fold(study, cells, sets, rules))
    allowance, kept, patients = yield from _bearable(study, cells, sets, rules)
    if frame is None:
        return Protected(allowance)
    columns, features = study.columns, [study.benchmark.schema_for(method).features for method in study.methods]
    takes_gaps = [all(_takes_gaps(one, column) for one in features) for column in columns]
    values = without_isolated(as_numbers(frame, columns), columns, rules, sets.patients)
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
    raise _too_few(study, np.compress(exposed, cells.names).tolist(), rules)


def _every_fold(study: DeployedStudy, cells: OutcomeCells, sets: RowSets, rules: Rules) -> Counting[Protected]:
    """Refuse scans with a small cell in some fold's training cases. The ensemble needs all of its folds."""
    own = patients_in_both(sets.members.T, cells.members, cells.patients)
    counts = yield CellCounts("patients with each label", own, sets.names, cells.names)
    if (small := rules.is_small(counts).any(0)).any():
        raise _too_few(study, np.compress(small, cells.names).tolist(), rules)
    return Protected(Allowance(len(study.options.repeats), False))


def _too_few(study: DeployedStudy, cells: Sequence[str], rules: Rules) -> Refused:
    few = listed(cells)
    return Refused(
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


def finished(counting: Counting[Protected], total: Callable[[CellCounts], np.ndarray]) -> Protected:
    """Return the result of a census, for which `total` gives the sum of each of its counts."""
    try:
        counts = next(counting)
        while True:
            counts = counting.send(total(counts))
    except StopIteration as end:
        return cast(Protected, end.value)


def digest_of(rules: Rules, sums: Sequence[np.ndarray]) -> str:
    return wire.digest(wire.encode({"rules": vars(rules), "sums": [torch.from_numpy(one) for one in sums]}))[:16]
