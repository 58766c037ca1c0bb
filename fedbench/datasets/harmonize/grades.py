"""PI-RADS scores, ISUP grades and Gleason scores, as radiologists and pathologists write them."""

import re
from dataclasses import dataclass

from fedbench.datasets.harmonize.cells import (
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
    """A cell that may list several lesions, such as `3, 5`. The highest counts."""

    read: Reader

    def __call__(self, text: str, notation: Notation) -> Value | Changed:
        try:
            return self.read(text, notation)
        except Unreadable:
            parts = re.split(r" ?(?:[;,|/&]| and ) ?", text)
            if len(parts) == 1:
                parts = re.split(r"(?<=[\d)]) (?=\d)", text)
            if len(parts) == 1:
                raise
        if re.fullmatch(r"[0-4] ?/ ?5", text):
            raise Ambiguous("may be two lesions, or one score out of 5. Write two lesions with a semicolon between")
        if len(parts) == 3 and re.fullmatch(r"\d+/\d+/\d\d+", text):
            raise Unreadable("is a date, perhaps made by a spreadsheet from what was typed")
        scores = [self.read(part, notation) for part in parts if part not in MISSING]
        values = [score.value if isinstance(score, Changed) else score for score in scores]
        return Changed(max((value for value in values if value is not None), default=None), _SEVERAL)
