"""The classes of a label, given that sites may not write them alike."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain, combinations

from fedbench.importing.tables import files, labels
from fedbench.importing.tables.definition import MAX_LEVELS
from fedbench.importing.tables.target import code_of
from fedbench.reading.cells import tidy, whole_number
from fedbench.reading.report import quoted
from fedbench.utils.errors import FedbenchError, unknown_name
from fedbench.utils.progress import log

_CHANCE = 0.01
_FEWEST_ROWS = 5


def classes_in(cells: files.BySite, label: str, given: Sequence[str]) -> tuple[str, ...]:
    """`given` lists the classes in their order, and so confirms that none is another's second name."""
    codes = set(map(code_of, files.words_in(cells.values())))
    spelled = _grouped((word for word in files.distinct_words(cells.values()) if code_of(word) in codes), code_of)
    if len(spelled) > MAX_LEVELS:
        raise FedbenchError(
            f"{label!r} has {len(spelled):,} values, and there may be {MAX_LEVELS} classes. Merge rare ones, or if it "
            "is a measurement, pass --outcome number."
        )
    if not spelled:
        raise FedbenchError(f"{label!r} is unknown in every row, so there is nothing to predict.")
    if len(spelled) < 2:
        raise FedbenchError(f"Every patient is in the same class of {label!r}, so there is nothing to predict.")
    found = tuple(sorted((words[0] for words in spelled.values()), key=_in_order))
    for words in spelled.values():
        if len(words) > 1:
            log.warning("%r has %s, which are taken as one class. If they are not, recode them.", label, quoted(words))
    if given:
        return _confirmed(given, found, label)
    if doubt := next(_doubts(cells, found), None):
        raise FedbenchError(
            f"{label!r} may not be coded alike throughout: {doubt}. Recode it, or if these are different classes, "
            f"name every class with --class.\n" + labels.counts_by_site(cells, label, {"": found}, code_of)
        )
    totals = _counts(chain.from_iterable(cells.values()), found)
    if rare := [word for word in found if totals[word] < _FEWEST_ROWS]:
        log.warning("%r has under %d rows of %s. If that is a slip, correct it.", label, _FEWEST_ROWS, quoted(rare))
    return found


def _grouped(words: Iterable[str], key: Callable[[str], str]) -> dict[str, list[str]]:
    groups = defaultdict(list)
    for word in words:
        groups[key(word)].append(word)
    return groups


def _in_order(word: str) -> tuple[float, str]:
    number = whole_number(tidy(word))
    return math.inf if number is None else number, tidy(word)


def _confirmed(given: Sequence[str], found: Sequence[str], label: str) -> tuple[str, ...]:
    for word in given:
        if code_of(word) not in map(code_of, found):
            raise unknown_name(f"value of {label}", word, found)
    if others := [word for word in found if code_of(word) not in map(code_of, given)]:
        raise FedbenchError(f"{label!r} also holds {quoted(others)}. Name each with --class, or recode it.")
    return tuple(given)


def _doubts(cells: files.BySite, classes: Sequence[str]) -> Iterator[str]:
    for words in _grouped(classes, files.unpunctuated).values():
        if len(words) > 1:
            yield f"{quoted(words)} differ only in punctuation"
    counts = [_counts(part, classes) for part in cells.values()]
    holders = {word: {site for site, own in enumerate(counts) if own[word]} for word in classes}
    totals = sum(counts, Counter[str]())
    reach = {word: sum(counts[site].total() for site in holders[word]) / totals.total() for word in classes}
    # Two names for one class never meet at a site, as 0 and 3 where one site counts from 0 and another from 1.
    for one, other in combinations(classes, 2):
        by_chance = min((1 - reach[one]) ** totals[other], (1 - reach[other]) ** totals[one])
        if by_chance < _CHANCE and holders[one].isdisjoint(holders[other]):
            yield f"no site has both {quoted([one])} and {quoted([other])}"


def _counts(cells: Iterable[object], classes: Sequence[str]) -> Counter[str]:
    by_code = files.counted(cells, code_of)
    return Counter({word: by_code[code_of(word)] for word in classes})
