"""What is legal in a user's tables, and yet more likely a mistake. Each function yields warnings."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from itertools import combinations

import numpy as np
import pandas as pd

from fedbench.datasets.harmonize.report import quoted
from fedbench.datasets.own.files import BySite, is_numeric, unpunctuated, without_gaps
from fedbench.datasets.own.target import Target
from fedbench.datasets.tabular import TabularDataset
from fedbench.errors import listed

_FEWEST_VALUES = 5
_UNIT_RATIO = 1.5
"""Below any common change of unit: haemoglobin in g/dl is 1.6 times that in mmol/l."""
_SPAN = np.array([0.1, 0.5, 0.9])
_FAR_OUT = 100
"""In widths of the range that holds nine in ten of a column's values."""
_BEYOND_CHANCE = 10

Frames = Mapping[str, pd.DataFrame]
"""Each site's patients, indexed by the numbers of the file's rows."""


def uneven_columns(dataset: TabularDataset) -> Iterator[str]:
    """Columns that some sites lack, and among them those that may be one column under two names."""
    groups: dict[tuple[str, ...], list[str]] = defaultdict(list)
    names_at = {site: {column.name for column in own} for site, own in dataset.columns.items()}
    for column in dataset.all_columns:
        sites = tuple(site for site in dataset if column.name in names_at[site])
        if len(sites) < len(dataset):
            groups[sites].append(column.name)
    for sites, names in groups.items():
        others = [site for site in dataset if site not in sites]
        yield f"Recorded at {quoted(sites, 10)} and not at {quoted(others, 10)}: {quoted(names)}."
    for one, other in combinations(groups, 2):
        if sorted((*one, *other)) == sorted(dataset):
            yield (
                f"If {quoted(groups[one])} and {quoted(groups[other])} hold the same measurements, give them the same "
                "headers. Until then they are learned apart."
            )


def doubtful_columns(frames: Frames, target: Target) -> Iterator[str]:
    """Among the features, and the outcome's number or time."""
    pooled = pd.concat(frames)
    features = pooled.columns.drop(list(target.names))
    pooled = pooled[[*target.measured, *features]].rename(columns=target.measured)
    ends = np.cumsum([len(frame) for frame in frames.values()])
    for name, column in pooled.items():
        values = column.to_numpy()
        by_site = dict(zip(frames, map(without_gaps, np.split(values, ends[:-1])), strict=True))
        by_site = {site: own for site, own in by_site.items() if len(own) >= _FEWEST_VALUES}
        if is_numeric(values):
            yield from _far_values(column)
        else:
            yield from _respelled(str(name), column.dropna())
        if len(by_site) > 1:
            measured = is_numeric(values) and len(np.unique(without_gaps(values))) > _FEWEST_VALUES
            yield from (_other_units if measured else _other_codes)(str(name), by_site)
    yield from _twins(pooled.select_dtypes(float))


def _respelled(name: str, values: pd.Series) -> Iterator[str]:
    alike: dict[str, list[str]] = defaultdict(list)
    for level in sorted(values.unique()):
        alike[unpunctuated(level)].append(level)
    for levels in alike.values():
        if len(levels) > 1:
            yield f"{name!r} has {quoted(levels)} as different categories. If they are one, spell it one way."


def _other_units(name: str, by_site: BySite) -> Iterator[str]:
    spans = {site: np.sort(own)[np.rint((len(own) - 1) * _SPAN).astype(int)] for site, own in by_site.items()}
    low, middle, high = sorted(spans.values(), key=lambda span: span[1])[len(spans) // 2]
    apart = [
        site
        for site, (start, median, end) in spans.items()
        if (end < low or start > high) and abs(median - middle) >= (_UNIT_RATIO - 1) * min(abs(median), abs(middle))
    ]
    if apart:
        odd, usual = (
            listed([f"{spans[site][1]:.4g} at {quoted([site])}" for site in spans if (site in apart) == side])
            for side in (True, False)
        )
        yield f"{name!r} may be in different units: its median is {odd}, and {usual}. If so, convert it to one unit."


def _other_codes(name: str, by_site: BySite) -> Iterator[str]:
    """Two sites that share no word, or of which each has a pair of numbers of its own, as 0/1 and 1/2."""
    first_with: dict[frozenset, str] = {}
    for site, values in by_site.items():
        if len(codes := frozenset(values.tolist())) > 1:
            first_with.setdefault(codes, site)
    pairs_of_numbers = all(is_numeric(by_site[site]) and len(codes) == 2 for codes, site in first_with.items())
    for (its, one), (theirs, other) in combinations(first_with.items(), 2):
        if pairs_of_numbers or not its & theirs:
            first, second = (quoted(sorted(map(str, each)), 10) for each in (its, theirs))
            yield f"{name!r} may be coded differently: {one!r} has {first}, and {other!r} has {second}."
            return


def _far_values(values: pd.Series) -> Iterator[str]:
    # Over distinct values, so that a code for unknown stands out however often it is used.
    numbers = values.to_numpy()
    distinct = np.unique(without_gaps(numbers))
    if len(distinct) < 3:
        return
    trimmed = max(1, len(distinct) // 20)
    inner = distinct[trimmed:-trimmed] if len(distinct) > 3 else np.sort(sorted(distinct, key=abs)[:2])
    reach = _FAR_OUT * (inner[-1] - inner[0])
    far = (numbers < inner[0] - reach) | (numbers > inner[-1] + reach)
    if far.any():
        cells = listed([f"{value:g} in row {row} of {site!r}" for (site, row), value in _items(values[far])])
        yield (
            f"{values.name!r} lies mostly from {inner[0]:g} to {inner[-1]:g}, but is {cells}. If that is a slip or a "
            "code for unknown, correct or empty the cell."
        )


def _items(values: pd.Series) -> Iterator[tuple[tuple[str, int], float]]:
    return zip(values.index, values, strict=True)


def _twins(numbers: pd.DataFrame) -> Iterator[str]:
    """Columns of which one is the other in another unit."""
    values = numbers.to_numpy()
    known = ~np.isnan(values)
    # Scaled first, as the squares of huge values overflow.
    values = np.nan_to_num(values) / np.abs(np.nan_to_num(values)).max(0, initial=np.finfo(float).tiny)
    values = (values - values.sum(0) / known.sum(0).clip(1)) * known
    # Sums over the rows that both of two columns have, as matrix products: pandas' loop takes minutes on a wide table.
    present = known.astype(float)
    counts, sums, squares = present.T @ present, values.T @ present, (values**2).T @ present
    spreads = counts * squares - sums**2
    varies = spreads > 1e-6 * counts * squares
    on_a_line = (counts * (values.T @ values) - sums * sums.T) ** 2 > (1 - 2e-9) * spreads * spreads.T
    # Few values may lie on a line by chance.
    alike = np.tril(on_a_line & varies & varies.T & (counts >= 2 * _FEWEST_VALUES), -1)
    for position in np.flatnonzero(alike.any(1)):
        name, earlier = numbers.columns[position], numbers.columns[alike[position].argmax()]
        yield f"{name!r} repeats {earlier!r}, perhaps in another unit. Leave one out with --ignore."


def repeated_rows(frames: Frames) -> Iterator[str]:
    """Rows that equal earlier ones in every column, if there are more than so few columns explain."""
    pooled = pd.concat(frames)
    again = pooled.duplicated()
    pairs = len(pooled) * (len(pooled) - 1) / 2
    if not again.any():
        return
    tied = [pooled[name].value_counts(dropna=False).to_numpy(dtype=float) for name in pooled]
    by_chance = pairs * np.prod([(counts * (counts - 1) / 2).sum() / pairs for counts in tied])
    if again.sum() > _BEYOND_CHANCE * by_chance and (again.sum() > 2 or by_chance < 0.01):
        rows = listed([f"row {row} of {site!r}" for site, row in pooled.index[again]], 5)
        yield (
            f"{again.sum():,} of {len(pooled):,} rows repeat an earlier row in every column: {rows}. A patient who is "
            "in both training and test rows makes scores too good and intervals too narrow. Delete the repeats, or "
            "name the column of patient IDs with --patient."
        )


def repeated_ids(name: str, by_site: BySite) -> Iterator[str]:
    known = {site: without_gaps(ids) for site, ids in by_site.items()}
    counts = {site: len(ids) - len(set(ids)) for site, ids in known.items()}
    if any(counts.values()):
        where = listed([f"{count:,} at {site!r}" for site, count in counts.items() if count])
        yield (
            f"{name!r} looks like an ID, and rows repeat an earlier row's ({where}). Each row counts as a patient, "
            f"which makes intervals too narrow. To keep a patient's rows on one side of every split, pass --patient "
            f"{name!r}."
        )
