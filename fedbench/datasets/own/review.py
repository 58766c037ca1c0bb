"""What is legal in a user's tables, and yet more likely a mistake. Each function yields warnings."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from itertools import combinations

import numpy as np
import pandas as pd

from fedbench.columns import LABEL
from fedbench.datasets.harmonize.report import quoted
from fedbench.datasets.own.files import unpunctuated
from fedbench.datasets.tabular import TabularDataset
from fedbench.errors import listed

_FEWEST_VALUES = 5
_UNIT_RATIO = 1.5
"""Below any common change of unit: haemoglobin in g/dl is 1.6 times that in mmol/l."""
_FAR_OUT = 100
"""In widths of the range that holds nine in ten of a column's values."""
_BEYOND_CHANCE = 10

Frames = Mapping[str, pd.DataFrame]
"""Each site's patients, indexed by the numbers of the file's rows."""


def uneven_columns(dataset: TabularDataset) -> Iterator[str]:
    """Columns that some sites lack, and among them those that may be one column under two names."""
    groups: dict[tuple[str, ...], list[str]] = defaultdict(list)
    for column in dataset.all_columns:
        sites = tuple(site for site in dataset if column in dataset.columns[site])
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


def doubtful_columns(frames: Frames) -> Iterator[str]:
    pooled = pd.concat(frames)
    for name in pooled.columns.drop(LABEL):
        by_site = {site: frame[name].dropna() for site, frame in frames.items() if name in frame}
        by_site = {site: values for site, values in by_site.items() if len(values) >= _FEWEST_VALUES}
        numeric = pd.api.types.is_float_dtype(pooled[name])
        if numeric:
            yield from _far_values(pooled[name].dropna())
        else:
            yield from _respelled(str(name), pooled[name].dropna())
        if len(by_site) > 1:
            measured = numeric and pooled[name].nunique() > _FEWEST_VALUES
            yield from (_other_units if measured else _other_codes)(str(name), by_site)
    yield from _twins(pooled.select_dtypes(float))


def _respelled(name: str, values: pd.Series) -> Iterator[str]:
    alike: dict[str, list[str]] = defaultdict(list)
    for level in sorted(values.unique()):
        alike[unpunctuated(level)].append(level)
    for levels in alike.values():
        if len(levels) > 1:
            yield f"{name!r} has {quoted(levels)} as different categories. If they are one, spell it one way."


def _other_units(name: str, by_site: Mapping[str, pd.Series]) -> Iterator[str]:
    spans = {site: np.quantile(values, [0.1, 0.5, 0.9], method="nearest") for site, values in by_site.items()}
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


def _other_codes(name: str, by_site: Mapping[str, pd.Series]) -> Iterator[str]:
    """Two sites that share no word, or of which each has a pair of numbers of its own, as 0/1 and 1/2."""
    codes = {site: set(values.unique()) for site, values in by_site.items() if values.nunique() > 1}
    for (one, its), (other, theirs) in combinations(codes.items(), 2):
        numbers = pd.api.types.is_float_dtype(by_site[one])
        if not its & theirs or (numbers and its != theirs and all(len(each) == 2 for each in codes.values())):
            first, second = (quoted(sorted(map(str, each)), 10) for each in (its, theirs))
            yield f"{name!r} may be coded differently: {one!r} has {first}, and {other!r} has {second}."
            return


def _far_values(values: pd.Series) -> Iterator[str]:
    # Over distinct values, so that a code for unknown stands out however often it is used.
    distinct = np.unique(values)
    if len(distinct) < 3:
        return
    trimmed = max(1, len(distinct) // 20)
    inner = distinct[trimmed:-trimmed] if len(distinct) > 3 else np.sort(sorted(distinct, key=abs)[:2])
    reach = _FAR_OUT * (inner[-1] - inner[0])
    far = values[(values < inner[0] - reach) | (values > inner[-1] + reach)]
    if len(far):
        cells = listed([f"{value:g} in row {row} of {site!r}" for (site, row), value in _items(far)])
        yield (
            f"{values.name!r} lies mostly from {inner[0]:g} to {inner[-1]:g}, but is {cells}. If that is a slip or a "
            "code for unknown, correct or empty the cell."
        )


def _items(values: pd.Series) -> Iterator[tuple[tuple[str, int], float]]:
    return zip(values.index, values, strict=True)


def _twins(numbers: pd.DataFrame) -> Iterator[str]:
    """Columns of which one is the other in another unit."""
    # Scaled first, as the squares of huge values overflow. Two values alone always lie on a line.
    measured = numbers.loc[:, numbers.nunique() > 1]
    alike = (measured / measured.abs().max()).corr(min_periods=2 * _FEWEST_VALUES).abs() > 1 - 1e-9
    for position, name in enumerate(alike):
        if len(earlier := alike.index[:position][alike[name].to_numpy()[:position]]):
            yield f"{name!r} repeats {earlier[0]!r}, perhaps in another unit. Leave one out with --ignore."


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


def repeated_ids(name: str, by_site: Mapping[str, pd.Series]) -> Iterator[str]:
    counts = {site: int(ids.dropna().duplicated().sum()) for site, ids in by_site.items()}
    if any(counts.values()):
        where = listed([f"{count:,} at {site!r}" for site, count in counts.items() if count])
        yield (
            f"{name!r} looks like an ID, and rows repeat an earlier row's ({where}). Each row counts as a patient, "
            f"which makes intervals too narrow. To keep a patient's rows on one side of every split, pass --patient "
            f"{name!r}."
        )
