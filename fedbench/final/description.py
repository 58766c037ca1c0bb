"""A site's patients as counts, means and variances. There is no median or extreme, which would be one patient's."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from fedbench.columns import Column
from fedbench.final.column_profile import ColumnProfile
from fedbench.final.counts import Counts, SiteRows, Sums
from fedbench.final.plan import FinalPlan
from fedbench.final.plausible import is_indicator
from fedbench.small_cells import Rules


def describe(rows: SiteRows, withheld: np.ndarray) -> list[ColumnProfile]:
    """Return a site's profile of each described column, without the figures of these counted entries."""
    entries, profiles = rows.plan.counted, []
    for position, column in enumerate(rows.plan.described):
        at = entries.of_column(position)
        values = rows.values[:, at]
        known = ~np.isnan(values[:, 0])
        if not known.any():
            nothing = math.nan if column.name in rows.emptied else 0
            profiles.append(ColumnProfile(len(values), nothing, (1.0 * nothing,) * len(at), 1.0 * nothing))
            continue
        # The mean of a survival time gives no count.
        is_time = rows.plan.outcome.name == "survival" and position == len(rows.plan.columns)
        hidden = withheld[at] | (rows.hides_events and position >= len(rows.plan.columns) and not is_time)
        means = tuple(np.where(hidden, np.nan, values[known].mean(0)).tolist())
        variance = np.nan if hidden.any() else float(values[known].var(0).sum())
        found = ColumnProfile(len(values), int(known.sum()), means, variance)
        profiles.append(_without_count(found, rows.flags[at].all()) if withheld[entries.gap[at[0]]] else found)
    return profiles


def _without_count(profile: ColumnProfile, is_share: bool) -> ColumnProfile:
    """Return the profile without its count, and rounded, since an exact mean is a fraction with that denominator."""
    digits, means = int(math.log10(max(profile.patients - 2, 1))), np.array(profile.means)
    if is_share:
        means = means.round(digits) if digits else np.full_like(means, np.nan)
        variance = float(means @ (1 - means))
    else:
        means = means.round(digits - math.floor(math.log10(profile.variance) / 2)) if profile.variance > 0 else means
        variance = float(f"{profile.variance:.2g}")
    return replace(profile, known=math.nan, means=tuple(means.tolist()), variance=variance)


def pooled_profiles(plan: FinalPlan, counts: Counts, sums: Sums) -> list[ColumnProfile]:
    """Return the profile of each described column in all sites' rows. A number whose mean is withheld has NaN."""
    profiles = []
    for position, column in enumerate(plan.described):
        at = plan.counted.of_column(position)
        known, means, variance = int(counts.known[at[0]]), sums.means[at], float(sums.variances[at].sum())
        if known and not column.levels and not sums.rows[at[0]]:
            means, variance = np.array([np.nan]), np.nan
        signed = bool(counts.negative[at].any())
        profiles.append(ColumnProfile(int(counts.rows), known, tuple(means.tolist()), variance, signed))
    return profiles


def for_a_saved_model(profile: ColumnProfile, rules: Rules) -> ColumnProfile:
    """Return the profile without NaN or small counts.

    A column whose mean is withheld counts as unknown. A small count becomes half the minimum, so that its level is
    still known, and the commonest level takes up the difference.
    """
    if np.isnan(profile.variance):
        return ColumnProfile(profile.patients, 0, (0.0,), 0.0, profile.signed)
    shares = np.array(profile.means)
    shares = np.append(shares, 1 - shares) if len(shares) == 1 and is_indicator(profile) else shares
    if len(shares) == 1 or not (small := rules.is_small((shares * profile.known).round())).any():
        return profile
    commonest = shares.argmax()
    shares[small] = min(rules.min_count / 2 / profile.known, 1 / len(shares))
    shares[commonest] += 1 - shares.sum()
    shares = shares[: len(profile.means)].round(12)
    return replace(profile, means=tuple(shares.tolist()), variance=float(shares @ (1 - shares)))


def packed(profiles: Sequence[ColumnProfile]) -> Tensor:
    numbers = [number for one in profiles for number in (one.patients, one.known, one.variance, *one.means)]
    return torch.tensor(numbers, dtype=torch.float64)


def unpacked(numbers: Tensor, columns: Sequence[Column]) -> list[ColumnProfile]:
    parts = (part.tolist() for part in numbers.split([3 + max(len(column.levels), 1) for column in columns]))
    return [ColumnProfile(int(patients), known, tuple(means), variance) for patients, known, variance, *means in parts]


def labels(columns: Sequence[Column]) -> list[str]:
    """Return the name of each number in `packed`."""
    return [
        f"{column.name}: {figure}"
        for column in columns
        for figure in ("rows", "known", "variance", *([f"share of {one}" for one in column.levels] or ["mean"]))
    ]


def share_between(sites: Sequence[ColumnProfile]) -> float:
    """Return Hays's ω², the share of a column's variance that lies between the sites that show it, if two do."""
    shown = [site for site in sites if site.known != 0 and not np.isnan(site.variance)]
    # A site withholds the count if only one or two values are missing.
    known = np.array([site.patients if np.isnan(site.known) else site.known for site in shown])
    if not 1 < len(shown) < known.sum():
        return np.nan
    means, within = np.array([site.means for site in shown]), known @ [site.variance for site in shown]
    between = known @ np.square(means - known @ means / known.sum()).sum(1)
    noise = within / (known.sum() - len(shown))
    return max((between - (len(shown) - 1) * noise) / (between + within + noise), 0.0) if between + within else np.nan
