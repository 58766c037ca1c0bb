"""Finding a label's positive values, given that sites may not write them alike."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from itertools import combinations

from fedbench.importing.tables import files
from fedbench.importing.tables.definition import MAX_LEVELS
from fedbench.importing.tables.target import FlagWords, code_of
from fedbench.reading.cells import tidy, whole_number
from fedbench.reading.report import quoted
from fedbench.utils.errors import FedbenchError, unknown_name

_YES = {"1", "yes", "y", "true", "positive"}
_NO = {"0", "no", "n", "false", "negative"}
_OTHER_OUTCOMES = " To predict each value, pass --outcome classes, or for a measurement --outcome number."


def coding_of(
    cells: files.BySite, label: str, positive: Collection[str], negative: Collection[str], kind: str
) -> FlagWords:
    """Return the words that are positive and negative.

    `cells` holds each site's labels or events, as text. `kind` is the outcome's.
    A value that is named neither way is left out, so that reading its rows asks about it.
    """
    words = files.words_in(cells.values())
    hint = _OTHER_OUTCOMES if kind == "binary" and len(set(map(code_of, words))) > 2 else ""
    if not words:
        raise FedbenchError(f"{label!r} is unknown in every row, so there is nothing to predict.")
    if len(words) > MAX_LEVELS:
        raise FedbenchError(f"{label!r} has {len(words):,} values, and must tell two classes apart.{hint}")
    keys = set(map(code_of, words))
    for word in (*positive, *negative):
        if code_of(word) not in keys:
            raise unknown_name(f"value of {label}", word, words)
    yes = set(map(code_of, positive)) or _YES
    no = set(map(code_of, negative))
    if both := yes & no:
        raise FedbenchError(f"{min(both)!r} is given as negative, and is positive. Name each class's values once.")
    if (
        not positive
        and not keys <= _YES | _NO | no
        and not (keys & _YES and keys & _NO and _are_gaps(keys - _YES - _NO))
    ):
        meaning = "mean that the event happened" if kind == "survival" else "are positive"
        raise FedbenchError(f"{label!r} holds {words}. Say which {meaning}, with --positive VALUE.{hint}")
    by_site = {frozenset(files.counted(part, code_of).keys() & keys) for part in cells.values()}
    found = FlagWords(*(tuple(word for word in words if (code_of(word) in yes) == side) for side in (True, False)))
    if kind == "survival" and not found.positive:
        raise FedbenchError(f"By {label!r}, no patient had the event, so there is nothing to predict.")
    if kind != "survival" and not (found.positive and found.negative):
        raise FedbenchError(f"Every patient is in the same class of {label!r}, so there is nothing to predict.")
    if positive and (doubtful := _doubtful(by_site, yes) - no):
        raise FedbenchError(
            f"{label!r} is not coded alike throughout, so {quoted(sorted(doubtful))} may not be negative. Recode it, "
            "or give each such value with --positive or --negative.\n"
            + counts_by_site(cells, label, sides_of(found, kind))
        )
    # One word beside the positive ones is the other answer. Of several, any may mean "lost to follow-up".
    others = keys - yes - no - _NO
    if no or len(others) > 1 or any(own & others and own & _NO - yes for own in by_site):
        return FlagWords(found.positive, tuple(word for word in found.negative if code_of(word) not in others))
    return found


def with_usual_words(coding: FlagWords, always: bool) -> FlagWords:
    """The coding with 1/0, yes/no and the like, if its words are such. With `always`, unless one contradicts them."""
    sides = [(word, usual) for words, usual in ((coding.positive, _YES), (coding.negative, _NO)) for word in words]
    odd = [code_of(word) for word, usual in sides if code_of(word) not in usual]
    if odd and (not always or any(key in _YES | _NO or _is_code(key) for key in odd)):
        return coding
    positive, negative = (
        (*words, *sorted(usual - set(map(code_of, words))))
        for words, usual in ((coding.positive, _YES), (coding.negative, _NO))
    )
    return FlagWords(positive, negative)


def _doubtful(by_site: Collection[frozenset[str]], yes: set[str]) -> set[str]:
    """The values that are not named as positive, and yet may be."""
    everywhere = set[str]().union(*by_site)
    beside_positives = set[str]().union(*(keys for keys in by_site if keys & yes))
    doubtful = everywhere - beside_positives
    doubtful |= {key for key in everywhere if files.unpunctuated(key) in map(files.unpunctuated, yes)}
    if not yes & _NO:
        # Where a number is positive, 1 is one more code, as in 1 = alive and 2 = dead.
        doubtful |= everywhere & (_YES - {"1"} if any(map(_is_code, yes)) else _YES)
    for one, other in combinations(by_site, 2):
        # Beside 0 at one site and beside 2 at another, 1 may mean opposite things.
        if all(map(_is_code, one | other)) and one & other and one & other <= yes and one - yes and other - yes:
            doubtful |= one | other
    return doubtful - yes


def _are_gaps(keys: set[str]) -> bool:
    """Whether values beside yes and no are more likely ways of not knowing than further classes, as 2 would be."""
    return len(keys) <= 2 and "2" not in keys


def _is_code(key: str) -> bool:
    return whole_number(key) is not None


def sides_of(coding: FlagWords, kind: str) -> dict[str, Sequence[str]]:
    titles = ("event ", "censored ") if kind == "survival" else ("positive ", "negative ")
    return dict(zip(titles, (coding.positive, coding.negative), strict=True))


def counts_by_site(
    cells: Mapping[str, Iterable[object]],
    label: str,
    groups: Mapping[str, Sequence[str]],
    key: Callable[[str], str] = tidy,
) -> str:
    """Return a line for each site, with its rows for each word of each titled group."""
    lines = [f"{label!r} by site:"]
    for site, part in cells.items():
        counts = files.counted(part, key)
        listed = (
            title
            + (
                ", ".join(f"{quoted([word])} ({counts[key(word)]:,})" for word in words if key(word) in counts)
                or "none"
            )
            for title, words in groups.items()
        )
        lines.append(f"  {quoted([site])}: {'; '.join(listed)}")
    return "\n".join(lines)
