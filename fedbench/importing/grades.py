"""PI-RADS scores, ISUP grades and Gleason scores, as radiologists and pathologists write them."""

import re
from dataclasses import dataclass

from fedbench.reading.cells import (
    MISSING,
    Ambiguous,
    Changed,
    Notation,
    Reader,
    Unreadable,
    Value,
    each,
    unreadable,
    whole_number,
    yes_or_no,
)

_NO_CANCER = ("benign", "negative", "neg", "no cancer", "no pca", "no tumor", "no tumour", "none", "bph", "prostatitis")
_OUTCOMES = yes_or_no() | each(0.0, *_NO_CANCER) | each(1.0, "positive", "pos", "cspca")
_PATTERNS = r"(?P<first>[1-5]) ?\+ ?(?P<second>[1-5])"
_TOTAL = r"(?P<total>\d\d?)(?P<letter>[ab])?"
_GLEASON_FORMS = [
    re.compile(rf"(?:(?:gleason|gs)(?: score)?:? ?)?{form}")
    for form in (
        rf"\(?{_PATTERNS}\)?",
        rf"{_PATTERNS} ?[=(] ?{_TOTAL}\)?",
        rf"{_TOTAL} ?[=(] ?{_PATTERNS}\)?",
        r"(?P<total>7)(?P<letter>[ab])",
        r"(?P<total>\d\d?)(?:[.,]0+)?",
    )
]
_SEVERAL = "the highest of several lesions was taken"
_SOME_UNKNOWN = "the highest of several lesions was taken, of which some have no value"
_NOT_APPLICABLE = re.compile(r"#?\bn ?/ ?a\b")
# `6/10` is how pathologists write a Gleason sum. `3/5` is not as clear, since a lesion may well score 5.
_SCALES = {
    5: re.compile(r"\b(\d) (?:out )?of 5\b"),
    10: re.compile(r"(\d[ab]?\)?) ?(?:/|(?:out )?of) ?10\b"),
}
_OVER_FIVE = re.compile(r"([^/]+?) ?/ ?5(?: ?\(?[ptc]z\)?)?")
_ROMAN = {"i": 1, "ii": 2, "iii": 3, "iv": 4, "v": 5}


def _score(text: str, prefix: str) -> int | None:
    text = re.sub(rf"^(?:{prefix})[ :-]*", "", text)
    score = _ROMAN.get(text, whole_number(text))
    return score if score is not None and 0 <= score <= 5 else None


def pirads(text: str, notation: Notation) -> Value | Changed:
    """1 to 5, or 0 for no lesion, perhaps followed by the zone."""
    # `3+1` is left out: it is one lesion that contrast enhancement has raised to 4.
    if re.fullmatch(r"[2-5](?: ?\+ ?[2-5])+", text):
        return Changed(int(max(re.findall(r"\d", text))), _SEVERAL)
    if (score := _score(re.sub(r" ?\(?[ptc]z\)?$", "", text), "pi[- ]?rads")) is None:
        raise unreadable(text, "is not a PI-RADS score from 0 to 5")
    return score


def significant_by_isup(text: str, notation: Notation) -> float:
    if text in _NO_CANCER:
        return 0
    if (grade := _score(text, "isup(?: grade)?|ggg?|grade group|grade")) is None:
        raise unreadable(text, "is not an ISUP grade from 0 to 5")
    return grade >= 2


def significant_by_gleason(text: str, notation: Notation) -> float:
    """A sum of 7 or more is grade group 2 or more."""
    if text in _NO_CANCER or text in ("0+0", "0+0=0") or whole_number(text) == 0:
        return 0
    parts = next((found.groupdict() for form in _GLEASON_FORMS if (found := form.fullmatch(text))), None)
    if parts is None:
        raise unreadable(text, "is not a Gleason score such as 3+4, 7 (4+3) or 3+4=7")
    if "first" in parts:
        total = int(parts["first"]) + int(parts["second"])
        if int(parts.get("total", total)) != total:
            raise Unreadable("has Gleason patterns that do not add up to its sum")
        return total >= 7
    total = int(parts["total"])
    if total <= 5:
        raise Ambiguous(
            "may be a Gleason sum or an ISUP grade. If the column holds grades, name it as isup below [columns] in a "
            "mapping file; if it holds sums, write the patterns, such as 2+3"
        )
    if total > 10:
        raise Unreadable("is not a Gleason sum from 6 to 10")
    return total >= 7


def significant(text: str, notation: Notation) -> Value:
    """From a column that says only that it is the outcome: yes or no, 0 or 1, or what names its own scale."""
    number = whole_number(text)
    if (spelling := text if number is None else str(number)) in _OUTCOMES:
        return _OUTCOMES[spelling]
    if number is not None:
        raise Ambiguous(
            "is neither 0 nor 1, so the column may hold ISUP grades, Gleason sums or other codes. In a mapping file, "
            "name it as isup or gleason below [columns], or give its codes below [values.label]"
        )
    if text.startswith(("isup", "gg", "grade")):
        return significant_by_isup(text, notation)
    if "+" in text[1:] or text.startswith(("gleason", "gs", "7a", "7b")):
        return significant_by_gleason(text, notation)
    raise unreadable(text, "is not 0 or 1, yes or no, or a Gleason score")


@dataclass(frozen=True)
class WorstLesion:
    """A cell that may list several lesions, such as `3, 5` or `5, N/A`. The highest counts."""

    read: Reader
    scale: int = 5
    """The highest score, which a cell may add to its own, as in `6/10`."""

    def __call__(self, text: str, notation: Notation) -> Value | Changed:
        if re.fullmatch(r"\d+/\d+/\d\d+", text):
            raise Unreadable("is a date, perhaps made by a spreadsheet from what was typed")
        bare = _SCALES[self.scale].sub(r"\1", text)
        try:
            score = self.read(bare, notation)
        except Unreadable:
            lesions = self._lesions(_NOT_APPLICABLE.sub("na", bare), notation)
            if len(lesions) == 1:
                raise
        else:
            return score if bare == text else Changed(_plain(score), f"read as one score out of {self.scale}")
        scores = [None if lesion in MISSING else _plain(self.read(lesion, notation)) for lesion in lesions]
        known = [score for score in scores if score is not None]
        return Changed(max(known, default=None), _SEVERAL if known == scores else _SOME_UNKNOWN)

    def _lesions(self, text: str, notation: Notation) -> list[str]:
        items = re.split(r" ?(?:[;,|&]| and ) ?", text)
        for item in items:
            if (over := _OVER_FIVE.fullmatch(item)) and self._five_matters(over[1], notation):
                raise Ambiguous(
                    "may be two lesions, or one score out of 5. Write two lesions with a semicolon between, and one "
                    "score alone"
                )
        lesions = [lesion for item in items for lesion in re.split(r" ?/ ?", item)]
        return lesions if len(lesions) > 1 else re.split(r"(?:(?<=[\d)])|(?<=\bna)) (?=\d|na\b)", text)

    def _five_matters(self, score: str, notation: Notation) -> bool:
        """Whether a second lesion of 5 would change the result. On a scale of 10, a bare 5 has no clear meaning."""
        if score in MISSING:
            return False
        first = _plain(self.read(score, notation))
        return self.scale != 5 or first != _plain(self.read("5", notation))


def _plain(score: Value | Changed) -> Value:
    return score.value if isinstance(score, Changed) else score
