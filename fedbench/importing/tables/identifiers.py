"""Recognizing a column that numbers rows or names patients. As a feature, it can give the outcome away."""

import re
from collections.abc import Sequence

import numpy as np
import pandas as pd

from fedbench.importing.tables.definition import MAX_LEVELS
from fedbench.importing.tables.files import is_numeric, without_gaps
from fedbench.reading.cells import tidy

_PERSON = r"(?:patient|pat|pt|participant|person|subject|subj|record|case|study|sample|row)"
_ID_NAME = re.compile(
    rf"(?:.* )?(?:id|pid|uid|uuid|mrn|eid|identifier)|id .*|{_PERSON}(?: ?(?:id|no|nr|num|number|code|key))?"
    r"|(?:encounter|admission|hadm|visit|stay|episode)id|idx|unnamed \d+|column \d+|level 0|index level 0|"
)
_COUNTER_NAMES = ("index", "no", "nr")
"""These may also be a score, or nitric oxide."""
_HINTING_NAME = re.compile(r".*\b(?:index|no|nr|num|number|code|key|serial|accession)")
_MOST_CODES = 10
"""A column such as `ward_id` with no more values than this is a category."""
_FEWEST_ROWS = 20
_EXPECTED_TIES = 8
"""Where chance would give a measurement this many ties, it has none in one table of 3,000."""
_EXPECTED_GAPS = 8


def is_identifier(name: str, by_site: Sequence[np.ndarray]) -> bool:
    """Return whether a column holds IDs.

    `by_site` holds the column at each site, in the order of the file: floats if it holds numbers, or else text.
    """
    parts = list(map(without_gaps, by_site))
    values = np.concatenate(parts)
    numeric = all(map(is_numeric, parts))
    if not len(values) or (numeric and (values % 1 != 0).any()):
        return False
    if _is_named_as_id(name, parts):
        return True
    all_differ = len(values) >= _FEWEST_ROWS and _distinct(values) >= 0.98 * len(values)
    if not numeric:
        return all_differ and _distinct(values) <= MAX_LEVELS
    hinted = all_differ and bool(_HINTING_NAME.fullmatch(_words_of(name)))
    return hinted or any(_are_serial(each) or _fill_their_range(each) for each in ([values], parts))


def names_patients(name: str, by_site: Sequence[np.ndarray]) -> bool:
    """Whether a column of text holds IDs, which may recur: by its name, or as codes such as `P017` of equal length."""
    parts = list(map(without_gaps, by_site))
    values = pd.Series(np.concatenate(parts), dtype=object).drop_duplicates()
    are_codes = values.str.fullmatch(r"[^\W\d]+[-_ ]?\d{3,}").all() and values.str.len().nunique() == 1
    hinted = _HINTING_NAME.fullmatch(_words_of(name)) and not values.str.contains(r"[.,]").any()
    many = len(values) > max(MAX_LEVELS, sum(map(len, parts)) / 5)
    if values.str.fullmatch(r"[0-9]{1,15}").all() and _fill_their_range([part.astype(float) for part in parts]):
        return True
    return _is_named_as_id(name, parts) or bool((are_codes or hinted) and many)


def _is_named_as_id(name: str, parts: Sequence[np.ndarray]) -> bool:
    many = _distinct(np.concatenate(parts)) > min(_MOST_CODES, max(2, max(map(len, parts)) / 2))
    if _words_of(name) in _COUNTER_NAMES:
        return many and sum(_distinct(part) for part in parts) >= 0.9 * sum(map(len, parts))
    return many and bool(_ID_NAME.fullmatch(_words_of(name)))


def _distinct(values: np.ndarray) -> int:
    return len(set(values.tolist()))


def _words_of(name: str) -> str:
    return re.sub(r"[\W_]+", " ", tidy(re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name))).strip()


def _are_serial(parts: Sequence[np.ndarray]) -> bool:
    """Whether whole numbers never recur, and either only rise or fall, or lie too close for that to be chance."""
    parts = [part for part in parts if len(part)]
    if not all(_distinct(part) == len(part) for part in parts):
        return False
    in_order = all(abs(np.sign(np.diff(part)).sum()) == len(part) - 1 for part in parts)
    ties = sum(len(part) * (len(part) - 1) / 2 / (np.ptp(part) + 1) for part in parts)
    return (in_order and sum(len(part) - 1 for part in parts) >= _FEWEST_ROWS) or ties >= _EXPECTED_TIES


def _fill_their_range(parts: Sequence[np.ndarray]) -> bool:
    """Whether whole numbers skip far fewer values than even uniform draws would. Such a count may well recur."""
    spans = [(part, np.ptp(part) + 1) for part in parts if _distinct(part) >= _FEWEST_ROWS]
    by_chance = sum((span - 2) * np.exp(-len(part) / span) for part, span in spans)
    return by_chance >= _EXPECTED_GAPS and sum(span - _distinct(part) for part, span in spans) <= by_chance / 10
