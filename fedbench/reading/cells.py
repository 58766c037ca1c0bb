"""Reading one cell. A reader turns tidy text into a number, a level's name, or None for unknown."""

import math
import re
import unicodedata
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np

MISSING = frozenset({"", "na", "n/a", "n.a.", "nan", "null", "?", "-", "--", "–", "—", ".", "missing", "unknown"}) | {
    "blank(s)",
    *("#n/a", "#div/0!", "#value!", "#ref!", "#name?", "#num!", "#null!"),
}

_PLAIN = re.compile(r"[+-]?(?:\d+(?:[.,]\d*)?|[.,]\d+)(?:e[+-]?\d+)?")
_GROUPED = re.compile(r"[+-]?[1-9]\d{0,2}([.,' ])\d{3}(?:\1\d{3})*(?:(?!\1)[.,]\d+)?")
_EITHER_WAY = re.compile(r"[+-]?[1-9]\d{0,2}([.,])\d{3}")
_MEASUREMENT = re.compile(r"([<>]=?|[≤≥])? ?([+-]?[\d.,][\d.,' ]*(?:e[+-]?\d+)?) ?([^\W\d].*)?")
_DATE = re.compile(r"\d{4}-\d\d-\d\d.*|\d\d?[-./ ] ?(?:jan|feb|m[aä]r|apr|ma[yi]|ju[nl]|aug|sep|o[ck]t|nov|de[cz]).*")


class Labelled(NamedTuple):
    """A code together with the label that an SPSS, Stata or R file gives it."""

    code: str | float
    label: str


Cell = str | float | Labelled
Value = float | str | None


class ColumnCells(NamedTuple):
    """One column: its distinct cells, and for each row the position of its own among them."""

    distinct: list[Cell]
    codes: np.ndarray

    def of_rows(self, kept: np.ndarray) -> "ColumnCells":
        present, codes = np.unique(self.codes[kept], return_inverse=True)
        return ColumnCells([self.distinct[code] for code in present], codes)


class Changed(NamedTuple):
    """A value that is not simply what the cell said, and so is reported."""

    value: Value
    reason: str


class Unreadable(ValueError):
    """The cell holds nothing that its column may hold. The message follows the cell's text in a sentence."""


class Ambiguous(Unreadable):
    """The cell can be read in two ways, which stops the whole file."""


class UnclearMark(Ambiguous):
    """The cell's point or comma may mark thousands or decimals."""


@dataclass(frozen=True)
class Notation:
    """How one column writes its numbers."""

    decimal: str | None = None
    """The decimal mark, where it is known."""
    stated: bool = False
    """Whether the user gave the mark. Only then is the other mark in `1,234` taken to separate thousands."""
    factor: float = 1.0
    """Converts the header's unit to the schema's."""
    units: Mapping[str, float] = field(default_factory=dict)


Reader = Callable[[str, Notation], Value | Changed]


def text_of(cell: Cell) -> str:
    """The cell as a spreadsheet shows it."""
    if isinstance(cell, Labelled):
        return text_of(cell.code)
    return cell.strip() if isinstance(cell, str) else repr(cell).removesuffix(".0")


def tidy(text: str) -> str:
    """Lower case, single spaces, and ordinary forms of full-width digits and the like."""
    return " ".join(unicodedata.normalize("NFKC", text).casefold().replace("\0", "").replace("−", "-").split())


def key_of(name: str) -> str:
    """What is left of a header or unit when case, spaces and punctuation are set aside."""
    # The percent sign stays, because %PSA is another measurement than PSA.
    return re.sub(r"[^\w%]|_", "", tidy(name).replace("μ", "u"))


def decimal_marks(cells: Iterable[Cell]) -> set[str]:
    """The marks that some cell uses in a way that can only be decimal."""
    marks = set()
    for cell in cells:
        if isinstance(cell, str) and (("." in cell and "." not in marks) or ("," in cell and "," not in marks)):
            text = cell.strip()
            if _PLAIN.fullmatch(text) and not _EITHER_WAY.fullmatch(text):
                marks.add("." if "." in text else ",")
    return marks


def parse_number(text: str, notation: Notation) -> float:
    if either := _EITHER_WAY.fullmatch(text):
        mark = either[1]
        if mark == notation.decimal:
            return float(text.replace(",", "."))
        if notation.stated:
            return float(text.replace(mark, ""))
        raise UnclearMark(
            f"may be {text.replace(mark, '')} or {text.replace(',', '.')}: its {mark!r} may mark thousands or decimals"
        )
    if _PLAIN.fullmatch(text):
        if math.isinf(number := float(text.replace(",", "."))):
            raise Unreadable("is too large for a number")
        return number
    if grouped := _GROUPED.fullmatch(text):
        return float(text.replace(grouped[1], "").replace(",", "."))
    raise unreadable(text, "is not a number")


def whole_number(text: str) -> int | None:
    """3 for `3`, `03`, `3.0` or `3,0`; otherwise None."""
    if not _PLAIN.fullmatch(text):
        return None
    number = float(text.replace(",", "."))
    return int(number) if number.is_integer() else None


def unreadable(text: str, reason: str) -> Unreadable:
    return Unreadable(
        "is a date, perhaps made by a spreadsheet from what was typed" if _DATE.fullmatch(text) else reason
    )


def identifier(text: str, notation: Notation) -> str:
    return text


@dataclass(frozen=True)
class NumberReader:
    """A measurement from `low` to `high`, perhaps with a unit after it or a limit of detection (`<0.1`)."""

    low: float
    high: float
    unknown: tuple[float, ...] = ()
    """Numbers that stand for no measurement."""

    def __call__(self, text: str, notation: Notation) -> Value | Changed:
        parts = _MEASUREMENT.fullmatch(text)
        if not parts:
            raise unreadable(text, "is not a number")
        bound, digits, unit = parts.groups()
        factor = notation.units.get(key_of(unit)) if unit else notation.factor
        if factor is None:
            raise unreadable(text, "is not a number in a known unit")
        number = parse_number(digits.strip(), notation)
        if number in self.unknown:
            return Changed(None, f"{number:g} stands for unknown")
        if factor != 1:
            number = float(f"{number * factor:.12g}")
        if not self.low <= number <= self.high:
            raise Unreadable(f"is outside the range {self.low:g} to {self.high:g}")
        if bound:
            return Changed(number, "a limit was taken as the value")
        return Changed(number, "converted from the unit in the cell") if unit and factor != 1 else number


@dataclass(frozen=True)
class Codes:
    """A list of codes or words with their meanings. One that ends in `*` stands for all that begin so."""

    meanings: Mapping[str, Value]

    @cached_property
    def _tidy(self) -> dict[str, Value]:
        return {tidy(code): meaning for code, meaning in self.meanings.items()}

    def __call__(self, text: str, notation: Notation) -> Value | Changed:
        number = whole_number(text)
        for spelling in (text,) if number is None else (text, str(number)):
            if spelling in self._tidy:
                return self._tidy[spelling]
        for code, meaning in self._tidy.items():
            if code.endswith("*") and text.startswith(code[:-1]):
                return meaning
            if code.isdigit() and int(code) == number:
                return Changed(meaning, "leading zeros were restored")
        raise unreadable(text, f"is not a known code ({', '.join(self.meanings)})")


def each(meaning: Value, *codes: str) -> dict[str, Value]:
    """Codes with one meaning, for building `Codes`."""
    return dict.fromkeys(codes, meaning)


def yes_or_no(yes: Value = 1.0, no: Value = 0.0) -> dict[str, Value]:
    return each(no, "0", "no", "n", "false") | each(yes, "1", "yes", "y", "true")
