"""Changes to a table, by which no sum over its training rows, and no difference of two, rests on a small cell.

The table is changed, not the replies, so the rules hold whatever a method sums. Every choice follows from pooled
counts, so all sites make the same one, and the server makes it too, on a table of no rows.

| too few patients have | so |
|---|---|
| a level | it counts as the commonest level, or as the nearest if the levels have an order |
| a gap in a column | they get its mean, or its commonest level |
| a value in a column, or any but the usual one | the column is constant |
| one of two levels without the other | the rarer level counts as the commonest |
| both a level and a value in another column | their value is the column's mean |
| two levels together | they count in a Hessian at their site's mean prediction |
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from fedbench.columns import Column
from fedbench.deployment.row_sets import CellCounts, Counting, RowSets
from fedbench.small_cells import Rules, patients_in_both
from fedbench.utils.errors import listed

# A column of numbers that holds only two of these is an indicator.
_CODES = (0.0, 1.0, 2.0)
_CAPPED = ", counted only up to the minimum"


@dataclass(frozen=True, eq=False)
class Coarsened:
    """A site's table as it may be trained on."""

    values: np.ndarray
    """(rows, columns), as `as_numbers` lays them out."""
    averaged: np.ndarray | None
    """(rows,): those whose own prediction a Hessian would give away. None where the rules set no minimum."""
    any_averaged: bool
    """Whether some site has such rows."""
    terms: int
    """The slopes that a linear model still has."""
    notes: list[str]
    """What was changed. They hold no count, so they may be shown to all."""


@dataclass(eq=False)
class _Feature:
    """One column, while it is changed."""

    column: Column
    values: np.ndarray
    takes_gaps: bool
    """Whether the model has a term for its unknown values."""
    replaced: np.ndarray
    """Rows of a measurement that get its mean."""
    measured: bool = False
    mean: float | None = None
    sizes: dict[float | None, float] = field(default_factory=dict)
    """The pooled patients of each cell. None stands for the gaps, and infinity for a measurement's known values."""

    @property
    def own(self) -> np.ndarray:
        return ~np.isnan(self.values) & ~self.replaced

    @property
    def usual(self) -> float:
        return max((cell for cell in self.sizes if cell is not None), key=self.sizes.__getitem__, default=0.0)

    def rows(self, cell: float | None) -> np.ndarray:
        gaps = np.isnan(self.values) & ~self.replaced
        return gaps if cell is None else ~gaps if cell == np.inf else self.values == cell

    def name(self, cell: float | None) -> str:
        state = "unknown" if cell is None else "known" if cell == np.inf else f"= {self.word(cell)}"
        return f"{self.column.name} {state}"

    def word(self, code: float) -> str:
        return repr(self.column.levels[int(code)]) if self.column.levels else f"{code:g}"

    @property
    def codes(self) -> Sequence[float]:
        return [float(code) for code in range(len(self.column.levels))] or _CODES

    def first_cells(self, rules: Rules) -> dict[str, np.ndarray]:
        """The cells from whose counts all is decided for this column alone: its codes, its gaps, and a number's own."""
        name, own = self.column.name, self.own
        cells = {self.name(code): own & (self.values == code) for code in self.codes}
        cells[self.name(None)] = self.rows(None)
        if not self.column.levels:
            cells[f"{name} is another number"] = own & ~np.isin(self.values, _CODES)
            cells[self.name(np.inf)] = own
            cells[f"{name} is not 0"] = own & (self.values != 0)
            cells[f"{name} is not the site's usual value"] = own & (self.values != _mode(self.values[own], rules))
        return cells

    def merge(self, cell: float | None, into: float) -> str:
        """Return a sentence that says what became of the cell."""
        rows = self.rows(cell)
        self.sizes[into] = self.sizes.get(into, 0) + self.sizes.pop(cell)
        if into == np.inf:
            self.replaced |= rows
            return f"Gaps in {self.column.name} were filled with its mean"
        self.values[rows] = into
        if cell is None:
            return f"Gaps in {self.column.name} were filled with {self.word(into)}"
        return f"{self.name(cell)} was counted as {self.word(into)}"

    def flatten(self) -> None:
        self.values[:], self.replaced[:], self.measured, self.sizes = 0.0, False, False, {}


def _mode(values: np.ndarray, rules: Rules) -> float:
    """Return the value that most of them have, or NaN if there is none."""
    distinct, counts = np.unique(values, return_counts=True)
    most = counts.max(initial=0)
    return distinct[counts.argmax()] if most >= rules.min_count and 2 * most > len(values) else np.nan


class Coarsening:
    """A table that `protect` changes. A second call, for more sets of rows, goes on from the first."""

    def __init__(self, values: np.ndarray, columns: Sequence[Column], takes_gaps: Sequence[bool], rules: Rules) -> None:
        self._rules, self._rows, self._notes = rules, len(values), list[str]()
        self._features = [
            _Feature(column, own.copy(), gaps, np.zeros(len(own), bool))
            for column, own, gaps in zip(columns, values.T, takes_gaps, strict=True)
        ]

    def protect(self, sets: RowSets) -> Counting[Coarsened]:
        self._notes = []
        yield from self._single_cells(sets)
        averaged, anywhere = None, False
        if self._rules.min_count > 1:
            yield from self._near_copies(sets)
            yield from self._lone_values(sets)
            averaged, anywhere = yield from self._lone_pairs(sets)
        # Taken last, since a sum from before the changes, less one from after them, would give the changed values.
        yield from self._means(sets)
        values = [np.where(one.replaced, one.mean or 0.0, one.values) for one in self._features]
        terms = sum(max(len(one.sizes) - 1, 0) + one.measured for one in self._features)
        return Coarsened(np.column_stack(values), averaged, anywhere, terms, self._notes)

    def _single_cells(self, sets: RowSets) -> Counting[None]:
        cells = [one.first_cells(self._rules) for one in self._features]
        own = sets.tally(np.column_stack([rows for each in cells for rows in each.values()]))
        names = [name for each in cells for name in each]
        tally = yield CellCounts("patients with each level, and with a gap", own, sets.tallied, names)
        parts = np.split(tally, np.cumsum([len(each) for each in cells])[:-1], axis=1)
        for feature, part in zip(self._features, parts, strict=True):
            self._settle(feature, sets.sizes(part).max(0), sets.exposed(part, self._rules))

    def _settle(self, feature: _Feature, sizes: np.ndarray, exposed: np.ndarray) -> None:
        """Apply the rules to one column, by the pooled counts of its `first_cells`."""
        cells, name = [*feature.codes, None], feature.column.name
        if not feature.column.levels and (feature.measured or sizes[4] or sizes[:3].all()):
            feature.measured, cells = True, [np.inf, None]
            sizes, exposed = sizes[[5, 3]], np.array([exposed[5:].any(), exposed[3]])
        feature.sizes = {cell: size for cell, size in zip(cells, sizes, strict=False) if size}
        small = [cell for cell, flag in zip(cells, exposed, strict=False) if flag]
        safe = [cell for cell in feature.sizes if cell is not None and cell not in small]
        if not safe:
            if small or not feature.takes_gaps:
                feature.flatten()
                self._notes.append(f"{name} was left out, as too few patients have a value of their own in it.")
            return
        commonest = max(safe, key=feature.sizes.__getitem__)
        for cell in small:
            ordered = feature.column.kind == "ordinal" and cell is not None
            into = safe[np.abs(np.subtract(safe, cell or 0.0)).argmin()] if ordered else commonest
            self._notes.append(f"{feature.merge(cell, into)}, as too few patients have that.")
        if not feature.takes_gaps:
            # A gap in a test row alone is in no count.
            counted = None in feature.sizes
            feature.sizes.setdefault(None, 0)
            change = feature.merge(None, commonest)
            self._notes += [f"{change}, as the study's model has no term for them."] * counted

    def _cells(self) -> list[tuple[_Feature, float | None]]:
        return [(one, cell) for one in self._features if len(one.sizes) > 1 for cell in one.sizes]

    def _rows_of(self, cells: Sequence[tuple[_Feature, float | None]]) -> np.ndarray:
        return np.array([one.rows(cell) for one, cell in cells], bool).reshape(len(cells), self._rows).T

    def _capped(self, counts: np.ndarray) -> np.ndarray:
        """A capped sum is small just if the whole one is, and cannot be subtracted to spell out a patient."""
        return np.minimum(counts, self._rules.min_count)

    def _near_copies(self, sets: RowSets) -> Counting[None]:
        """The sums over two levels that nearly the same patients have differ by the others' records."""
        cells = self._cells()
        rare = sorted((pair for pair in cells if pair[1] != pair[0].usual), key=lambda pair: pair[0].sizes[pair[1]])
        if not rare:
            return
        rows = self._rows_of(cells)
        own = np.hstack([self._capped(sets.tally(one.rows(cell)[:, None] ^ rows)) for one, cell in rare])
        names = [f"only one of {one.name(a)} and {other.name(b)}" for one, a in rare for other, b in cells]
        tally = yield CellCounts(f"patients with one of two levels{_CAPPED}", own, sets.tallied, names)
        small = self._rules.is_small(tally).any(0).reshape(len(rare), -1)
        for (feature, cell), flags in zip(rare, small, strict=True):
            twins = (pair for pair, flag in zip(cells, flags, strict=True) if flag and pair[0] is not feature)
            if twin := next((other.name(b) for other, b in twins if b in other.sizes and len(other.sizes) > 1), None):
                change = feature.merge(cell, feature.usual)
                self._notes.append(f"{change}, as nearly the same patients have {twin}.")

    def _lone_values(self, sets: RowSets) -> Counting[None]:
        """A measurement's sum within a level is a patient's value, if only that patient has both."""
        cells, due = self._cells(), [one for one in self._features if one.measured]
        names = [*(one.name(cell) for one, cell in cells), "any"]
        rows, changed = np.column_stack([self._rows_of(cells), np.ones(self._rows, bool)]), dict[_Feature, list[str]]()
        # Replacing some values can leave others alone in their cell.
        while due:
            both = [(one.own & (one.values != 0))[:, None] & rows for one in due]
            own = np.hstack([self._capped(sets.tally(each)) for each in both])
            crossed = [f"a value in {one.column.name}, and {name}" for one in due for name in names]
            tally = yield CellCounts(f"patients with a level and a value{_CAPPED}", own, sets.tallied, crossed)
            small = self._rules.is_small(tally).any(0).reshape(len(due), -1)
            for feature, each, flags in zip(due, both, small, strict=True):
                feature.replaced |= each[:, flags].any(1)
                changed.setdefault(feature, []).extend(np.compress(flags, names).tolist())
            due = [one for one, flags in zip(due, small, strict=True) if flags.any()]
        for feature, where in changed.items():
            if where:
                self._notes.append(
                    f"{feature.column.name} was replaced by its mean for patients with {listed(where, 4)}, as too few "
                    "of them have a value in it."
                )

    def _lone_pairs(self, sets: RowSets) -> Counting[tuple[np.ndarray, bool]]:
        """Return the rows in a small crossed cell, and whether any site has some. A Hessian holds their predictions."""
        cells = self._cells()
        rows, averaged = self._rows_of(cells), np.zeros(self._rows, bool)
        if not cells:
            return averaged, False
        own = np.array([self._capped(counts) for counts in self._crossed(sets, rows)])
        names = [f"{one.name(a)} and {other.name(b)}" for one, a in cells for other, b in cells]
        pooled = yield CellCounts(f"patients with two levels{_CAPPED}", own.reshape(len(own), -1), sets.names, names)
        elsewhere = pooled.reshape(own.shape) - own
        # An averaged patient hides nobody, since the server can work out and subtract the mean.
        while True:
            left = rows & ~averaged[:, None]
            small = self._rules.is_small(elsewhere + np.array(list(self._crossed(sets, left)))).any(0)
            if not (exposed := ((left @ small) & left).any(1)).any():
                return averaged, bool(self._rules.is_small(pooled).any())
            averaged |= exposed

    @staticmethod
    def _crossed(sets: RowSets, rows: np.ndarray) -> Iterator[np.ndarray]:
        for members in sets.members:
            yield patients_in_both(rows & members[:, None], rows, sets.patients)

    def _means(self, sets: RowSets) -> Counting[None]:
        if due := [one for one in self._features if one.measured and one.mean is None]:
            known = [one.values[one.own & sets.members[0]] for one in due]
            own = np.array([list(map(len, known)), list(map(np.sum, known))], float)
            meaning = f"sums over {sets.names[0]}, for the means that fill gaps"
            counts, sums = yield CellCounts(
                meaning, own, ("known values", "their sum"), [one.column.name for one in due]
            )
            for feature, mean in zip(due, sums / np.maximum(counts, 1), strict=True):
                feature.mean = float(mean)
