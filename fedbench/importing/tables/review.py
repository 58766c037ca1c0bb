"""The checks of a user's rows for what is legal, and yet more likely a mistake."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from itertools import combinations

import numpy as np
import pandas as pd
from scipy.special import binom

from fedbench.datasets.tabular import TabularDataset
from fedbench.importing.tables import dates, leaks, unknowns
from fedbench.importing.tables.definition import Definition
from fedbench.importing.tables.files import BySite, Frames, is_among, is_numeric, unpunctuated, without_gaps
from fedbench.reading.remedies import Remedy
from fedbench.reading.report import quoted
from fedbench.utils.errors import listed

MOMENT = "<time>"
"""The column of the frames that holds what the benchmark is split by."""
_FEWEST_VALUES = 5
UNIT_RATIO = 1.5
"""Below any common change of unit: haemoglobin in g/dl is 1.6 times that in mmol/l."""
_SPAN = np.array([0.1, 0.5, 0.9])
_FAR_OUT = 100
"""In widths of the range that holds nine in ten of a column's values."""
_CHANCE = 1e-4
_DAY_NUMBERS = (25_569, 54_789)
"""What a spreadsheet stores for the first days of 1970 and of 2050."""


def doubtful_columns(definition: Definition, frames: Frames, remedy: Remedy) -> Iterator[str]:
    """The doubts about the features, and about the outcome's number or time."""
    target, pooled = definition.target, pd.concat(frames)
    features = [column.name for column in definition.columns if column.name in pooled]
    ends = np.cumsum([len(frame) for frame in frames.values()])
    checked = target.measured | dict(zip(features, features, strict=True))
    if definition.split_at and not dates.cut_of(definition.split_at)[1]:
        checked[MOMENT] = str(definition.split_column)
    for name, header in checked.items():
        values = pooled[name].to_numpy()
        if is_numeric(values) and unknowns.NONE not in definition.missing:
            codes = unknowns.codes_in(without_gaps(values))
            yield from (_code(pooled[name], header, code, codes, remedy) for code in codes)
            if codes:
                # So that the other checks see what the user will have once these are declared.
                pooled[name] = values = np.where(np.isin(values, codes), np.nan, values)
        if name != MOMENT and not is_among(header, definition.keep):
            by_site = dict(zip(frames, map(without_gaps, np.split(values, ends[:-1])), strict=True))
            is_time = target.kind == "survival" and target.start is None and name in target.measured
            for doubt in (*_doubts(header, pooled[name], by_site), *(_day_numbers(header, values) if is_time else ())):
                yield f"{doubt} If it is right as it is, {remedy('keep', header)}."
    yield from leaks.giving_away(
        pooled, [one for one in features if not is_among(one, definition.keep)], target, remedy
    )


def _code(values: pd.Series, header: str, code: float, codes: list[float], remedy: Remedy) -> str:
    others, (site, row) = values[~values.isin(codes)], values.index[values == code][0]
    return (
        f"{header!r} is {code:g} in {(values == code).sum():,} of the rows, such as row {row} of {site!r}, and "
        f"otherwise lies from {others.min():g} to {others.max():g}. If {code:g} stands for unknown, "
        f"{remedy('missing', f'{header}={code:g}')}. If no such number does, {remedy('missing', unknowns.NONE)}."
    )


def _doubts(name: str, column: pd.Series, by_site: BySite) -> Iterator[str]:
    values = without_gaps(column.to_numpy())
    by_site = {site: own for site, own in by_site.items() if len(own) >= _FEWEST_VALUES}
    if not is_numeric(values):
        yield from list(_respelled(name, values)) or list(_other_codes(name, by_site)) or _other_word(name, by_site)
        return
    yield from _far_values(name, column)
    if len(by_site) > 1:
        yield from (_other_units if len(np.unique(values)) > _FEWEST_VALUES else _other_codes)(name, by_site)


def _day_numbers(name: str, times: np.ndarray) -> Iterator[str]:
    known, (first, last) = without_gaps(times), _DAY_NUMBERS
    if len(known) and first <= known.min() and known.max() <= last:
        yield (
            f"{name!r} lies from {known.min():g} to {known.max():g}, as dates do that a spreadsheet shows as numbers. "
            "If it holds dates, format it as dates, and name the start of follow-up."
        )


def _respelled(name: str, values: np.ndarray) -> Iterator[str]:
    alike: dict[str, list[str]] = defaultdict(list)
    for level in sorted(set(values)):
        alike[unpunctuated(level)].append(level)
    for levels in alike.values():
        if len(levels) > 1:
            yield f"{name!r} has {quoted(levels)} as different categories. If they are one, spell it one way."


def _other_word(name: str, by_site: BySite) -> Iterator[str]:
    """Two words of which every site has just one, though by chance some would have both."""
    counts = pd.DataFrame({site: pd.Series(own).value_counts() for site, own in by_site.items()}).fillna(0)
    held, patients, totals = counts.to_numpy() > 0, counts.sum().to_numpy(), counts.sum(axis=1).to_numpy()
    # With one word at a site, the column describes the site, as a country does.
    if not held.all(1).any():
        return
    reach = held @ patients / patients.sum()
    for one, other in combinations(range(len(counts)), 2):
        by_chance = max(reach[one] ** totals[one], reach[other] ** totals[other])
        if (held[one] != held[other]).all() and by_chance < _CHANCE:
            first, second = (
                f"{quoted([counts.index[word]])} at {quoted(list(counts.columns[held[word]]), 10)}"
                for word in (one, other)
            )
            yield f"{name!r} has {first}, and {second}, and no site has both. If they are one, spell it one way."


def _other_units(name: str, by_site: BySite) -> Iterator[str]:
    spans = {site: np.sort(own)[np.rint((len(own) - 1) * _SPAN).astype(int)] for site, own in by_site.items()}
    typical = sorted(spans, key=lambda site: spans[site][1])[len(spans) // 2]

    def lies_apart(site: str) -> bool:
        (start, median, end), (low, middle, high) = spans[site], spans[typical]
        own, theirs = (round(0.8 * len(by_site[one])) for one in (site, typical))
        # No change of unit makes a value 0, or turns its sign.
        scaled = median * np.sign(middle) > 0 and max(abs(median), abs(middle)) >= UNIT_RATIO * min(
            abs(median), abs(middle)
        )
        return (end < low or start > high) and scaled and len(spans) / binom(own + theirs, own) < _CHANCE

    apart = list(filter(lies_apart, spans))
    if apart:
        odd, usual = (
            listed([f"{spans[site][1]:.4g} at {quoted([site])}" for site in spans if (site in apart) == side])
            for side in (True, False)
        )
        yield f"{name!r} may be in different units: its median is {odd}, and {usual}. If so, convert it to one unit."


def _other_codes(name: str, by_site: BySite) -> Iterator[str]:
    """Sites with a list of words of their own, as long as the others' list, or with 0/1 where others have 1/2."""
    first_with: dict[frozenset, str] = {}
    for site, values in by_site.items():
        if len(codes := frozenset(values.tolist())) > 1:
            first_with.setdefault(codes, site)
    if not all(is_numeric(by_site[site]) and len(codes) == 2 for codes, site in first_with.items()):
        first_with = _joined(first_with)
    for (its, one), (theirs, other) in combinations(first_with.items(), 2):
        if max(len(its), len(theirs)) <= 2 * min(len(its), len(theirs)):
            first, second = (quoted(sorted(map(str, set(by_site[site].tolist()))), 10) for site in (one, other))
            yield (
                f"{name!r} may be coded differently: {one!r} has {first}, and {other!r} has {second}. If so, code it "
                "alike."
            )
            return


def _joined(sites: Mapping[frozenset, str]) -> dict[frozenset, str]:
    """The sets of words that remain when those with a word in common are united, each with its first site."""
    groups: dict[frozenset, str] = {}
    for words, site in sites.items():
        linked = [group for group in groups if group & words]
        first = [groups.pop(group) for group in linked]
        groups[words.union(*linked)] = first[0] if first else site
    return groups


def _far_values(name: str, values: pd.Series) -> Iterator[str]:
    # Over distinct values, so that a slip stands out however often it was made.
    numbers = values.to_numpy()
    distinct = np.unique(without_gaps(numbers))
    if len(distinct) < 3:
        return
    trimmed = max(1, len(distinct) // 20)
    inner = distinct[trimmed:-trimmed] if len(distinct) > 3 else np.sort(sorted(distinct, key=abs)[:2])
    reach = _FAR_OUT * (inner[-1] - inner[0])
    # The user has been asked about a usual code already.
    far = ((numbers < inner[0] - reach) | (numbers > inner[-1] + reach)) & ~np.isin(numbers, unknowns.USUAL)
    if far.any():
        cells = listed([f"{value:g} in row {row} of {site!r}" for (site, row), value in _items(values[far])])
        yield (
            f"{name!r} lies mostly from {inner[0]:g} to {inner[-1]:g}, but is {cells}. If that is a slip or a code "
            "for unknown, correct or empty the cell."
        )


def _items(values: pd.Series) -> Iterator[tuple[tuple[str, int], float]]:
    return zip(values.index, values, strict=True)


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


def twins(numbers: pd.DataFrame) -> Iterator[str]:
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
