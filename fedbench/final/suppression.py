"""Complementary suppression, by which a site's withheld count is not the total less the other sites' counts.

Beside the sites that withhold a figure, the smallest sites that have enough such patients withhold it too. If no site
has enough, all withhold it. The sites do so before they send anything of their own, so this holds for the server too.
"""

import numpy as np

from fedbench.final.counts import Counts, SiteRows
from fedbench.final.entries import GAP, Entries
from fedbench.final.plan import FinalPlan
from fedbench.final.steps import Sites, summed_step

# Each is about a fifth above the one before. The last stands for all sites.
_SIZES = 2 ** (np.arange(128) / 4)


def _by_size(rows: SiteRows, flags: np.ndarray) -> np.ndarray:
    """Return (sizes, flags), with the flags in the row of this site's size."""
    return np.outer(np.arange(len(_SIZES)) == np.searchsorted(_SIZES, len(rows.frame)), flags)


def _smallest(enough: np.ndarray) -> np.ndarray:
    """Return, from the sum of `_by_size`, the size of the smallest site with each flag."""
    return _SIZES[np.where(enough.any(0), (enough > 0).argmax(0), -1)]


def _patients(rows: SiteRows) -> np.ndarray:
    """Return (2, outputs): the patients with each event, and without it."""
    observed, known = rows.likelihood.observed, rows.likelihood.known & (not rows.plan.outcome.in_units)
    return np.array([rows.patients_in(known & (observed != 0)), rows.patients_in(known & (observed == 0))])


@summed_step(
    "flags, by which the server finds the sites that withhold their events",
    "1 for each outcome that too few patients here have or lack",
    "1 for each that enough have and enough lack, in the row of this site's size",
)
def few_events(rows: SiteRows) -> tuple[np.ndarray, np.ndarray]:
    patients = _patients(rows)
    enough = np.all(patients >= rows.rules.min_count, axis=0)
    return np.any(rows.rules.is_small(patients), axis=0), _by_size(rows, enough)


def hiding_size(sites: Sites) -> float:
    """Return the rows up to which a site withholds its events, so that one with enough does wherever one has few."""
    few, enough = sites.total(few_events)
    return float(_smallest(enough)[few > 0].max(initial=0.0))


def hides_events(rows: SiteRows, size: float) -> bool:
    return len(rows.frame) <= size or bool(rows.rules.is_small(_patients(rows)).any())


def _groups(entries: Entries, needed: np.ndarray) -> np.ndarray:
    """Return the group of each needed entry. A column's shares add up to 1, so one site must withhold them together."""
    return np.unique((2 * entries.column + (entries.level == GAP))[needed], return_inverse=True)[1]


def _can_cover(rows: SiteRows, needed: np.ndarray) -> np.ndarray:
    """Return the groups for which this site has enough patients on both sides of every entry."""
    return np.bincount(_groups(rows.plan.counted, needed), (rows.undescribed | rows.constant)[needed]) == 0


@summed_step(
    "flags, by which the server finds the sites that withhold a share or a count of gaps beside those that must",
    "1 for each such figure that enough patients here have and lack, in the row of this site's size",
)
def can_cover(rows: SiteRows, needed: np.ndarray) -> tuple[np.ndarray]:
    return (_by_size(rows, _can_cover(rows, needed)),)


def covering_sizes(sites: Sites, plan: FinalPlan, counts: Counts) -> np.ndarray:
    """Return, for each counted entry, the rows up to which a site that can cover it withholds it, or else 0."""
    entries, sizes = plan.counted, np.zeros(len(plan.counted.column))
    needed = (counts.withholding > 0) & (counts.many == 0) & (entries.column < len(plan.described))
    needed &= (entries.level < 0) | (counts.ones > 0)
    if needed.any():
        sizes[needed] = _smallest(*sites.total(can_cover, needed))[_groups(entries, needed)]
    return sizes


def withheld_entries(rows: SiteRows, sizes: np.ndarray) -> np.ndarray:
    """Return the entries that a site leaves out of its description, given the `covering_sizes`."""
    hidden, needed = rows.undescribed.copy(), sizes > 0
    if needed.any():
        covers = _can_cover(rows, needed)[_groups(rows.plan.counted, needed)] & (len(rows.frame) <= sizes[needed])
        hidden[needed] |= covers | (sizes[needed] == _SIZES[-1])
    return hidden
