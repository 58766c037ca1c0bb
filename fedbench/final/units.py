"""The check that a study's sites measure each column in one unit, which no site can tell from its own table."""

import math
from collections.abc import Mapping, Sequence

from fedbench.benchmarks import own
from fedbench.final.column_profile import ColumnProfile
from fedbench.final.plan import FinalPlan
from fedbench.final.plausible import is_indicator
from fedbench.importing.tables.files import is_among
from fedbench.importing.tables.review import UNIT_RATIO
from fedbench.utils.errors import FedbenchError, listed

_FEWEST_VALUES = 10
# In standard deviations: the normal quantile of 90%.
_REACH = 1.28


def require_one_unit(plan: FinalPlan, profiles: Mapping[str, Sequence[ColumnProfile]]) -> None:
    """Refuse a column of a user's own study in which the middle 80% of one site's values lie apart from the others'."""
    if not (reading := own.reading_of(plan.benchmark)):
        return
    outcome = reading.get("time") or reading.get("label")
    for position, column in enumerate(plan.described):
        name = outcome if outcome and position == len(plan.columns) else column.name
        shown = {site: one[position] for site, one in profiles.items() if _has_a_spread(one[position])}
        if column.levels or len(shown) < 2 or is_among(name, reading.get("keep", ())):
            continue
        typical = sorted(shown.values(), key=lambda one: one.means[0])[len(shown) // 2]
        if any(_lie_apart(one, typical) for one in shown.values()):
            means = listed([f"{one.means[0]:.4g} at {site!r}" for site, one in shown.items()], len(shown))
            raise FedbenchError(
                f"{name!r} may be in different units: its mean is {means}. If so, convert it to one unit at the site, "
                "give that site --data again, and delete the server's state folder. If it is right as it is, name it "
                "with --keep in new-benchmark, and deploy again."
            )


def _has_a_spread(profile: ColumnProfile) -> bool:
    known = profile.patients if math.isnan(profile.known) else profile.known
    return known >= _FEWEST_VALUES and profile.means[0] > 0 and profile.variance > 0 and not is_indicator(profile)


def _lie_apart(*pair: ColumnProfile) -> bool:
    """Return whether two log-normal columns with these means and variances hardly overlap."""
    squares = [math.log1p(one.variance / one.means[0] ** 2) for one in pair]
    first, second = (math.log(one.means[0]) - square / 2 for one, square in zip(pair, squares, strict=True))
    return abs(first - second) > max(math.log(UNIT_RATIO), _REACH * sum(map(math.sqrt, squares)))
