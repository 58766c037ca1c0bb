"""Which of a label's values are positive, given that sites may not write them alike."""

from collections.abc import Collection, Mapping
from itertools import combinations

import pandas as pd

from fedbench.datasets.harmonize.cells import tidy, whole_number
from fedbench.datasets.harmonize.mapping import value_key
from fedbench.datasets.harmonize.report import quoted
from fedbench.datasets.own import files
from fedbench.datasets.own.definition import MAX_LEVELS
from fedbench.errors import FedbenchError, unknown_name

_YES = {"1", "yes", "y", "true", "positive"}
_NO = {"0", "no", "n", "false", "negative"}


def _key(word: str) -> str:
    return value_key(tidy(word))


def classes(
    cells: Mapping[str, pd.Series], label: str, positive: Collection[str], negative: Collection[str]
) -> tuple[tuple[str, ...], ...]:
    """The label's positive values and its negative ones. `cells` holds each site's labels, as text."""
    words = files.words_in(cells.values())
    if len(words) > MAX_LEVELS:
        raise FedbenchError(f"{label!r} has {len(words):,} values, and a label must tell two classes apart.")
    keys = set(map(_key, words))
    for word in (*positive, *negative):
        if _key(word) not in keys:
            raise unknown_name(f"value of {label}", word, words)
    yes = set(map(_key, positive)) or _YES
    no = set(map(_key, negative))
    if both := yes & no:
        raise FedbenchError(f"{min(both)!r} is given as negative, and is positive. Name each class's values once.")
    if not positive and not keys <= _YES | _NO | no:
        raise FedbenchError(f"{label!r} holds {words}. Say which are positive, with --positive VALUE.")
    found = tuple(tuple(word for word in words if (_key(word) in yes) == side) for side in (True, False))
    if not all(found):
        raise FedbenchError(f"Every patient is in the same class of {label!r}, so there is nothing to predict.")
    by_site = {site: set(map(_key, part.dropna().unique())) & keys for site, part in cells.items()}
    if positive and (doubtful := _doubtful(by_site, yes) - no):
        raise FedbenchError(
            f"{label!r} is not coded alike throughout, so {quoted(sorted(doubtful))} may not be negative. Recode it, "
            "or give each such value with --positive or --negative.\n" + mapping_by_site(cells, label, *found)
        )
    return found


def _doubtful(by_site: Mapping[str, set[str]], yes: set[str]) -> set[str]:
    """The values that are not named as positive, and yet may be."""
    everywhere = set().union(*by_site.values())
    beside_positives = set().union(*(keys for keys in by_site.values() if keys & yes))
    doubtful = everywhere - beside_positives
    doubtful |= {key for key in everywhere if files.unpunctuated(key) in map(files.unpunctuated, yes)}
    if not yes & _NO:
        # Where a number is positive, 1 is one more code, as in 1 = alive and 2 = dead.
        doubtful |= everywhere & (_YES - {"1"} if any(map(_is_code, yes)) else _YES)
    for one, other in combinations(by_site.values(), 2):
        # Beside 0 at one site and beside 2 at another, 1 may mean opposite things.
        if all(map(_is_code, one | other)) and one & other and one & other <= yes and one - yes and other - yes:
            doubtful |= one | other
    return doubtful - yes


def _is_code(key: str) -> bool:
    return whole_number(key) is not None


def mapping_by_site(
    cells: Mapping[str, pd.Series], label: str, positive: Collection[str], negative: Collection[str]
) -> str:
    """A line for each site, with its rows for each value of each class."""
    lines = [f"{label!r} by site:"]
    for site, part in cells.items():
        counts = part.value_counts().groupby(tidy).sum()
        described = [
            ", ".join(f"{quoted([word])} ({counts[tidy(word)]:,})" for word in words if tidy(word) in counts) or "none"
            for words in (positive, negative)
        ]
        lines.append(f"  {quoted([site])}: positive {described[0]}; negative {described[1]}")
    return "\n".join(lines)
