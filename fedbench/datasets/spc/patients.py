"""Finding the rows of a registry that are one patient's. A placeholder in the ID column joins no rows."""

import re

import pandas as pd

from fedbench.reading.cells import Notation, Unreadable, Value
from fedbench.reading.ledger import PATIENT, KeptRows, is_widespread

# IDs that are words get numbers from 0 up when they are read. Those that are numbers are stored below 0.
_PLACEHOLDER = -0.5
_MOST_EXACT_DIGITS = 15
_PLACEHOLDERS = re.compile(r"9{8,}|0{8,}|-\d+|x+|[\W_]+|none|unk|不詳|不明|未知|無")
_SERIAL_OR_PLACEHOLDER = (0, 9_999, 99_999, 999_999, 9_999_999)
# Two hospitals may date one diagnosis on either side of a birthday, and so in neighbouring five-year bands.
_MOST_YEARS_APART = 5


def _stored(number: int) -> float:
    return -1.0 - number


def patient_id(text: str, notation: Notation) -> Value:
    """`0012`, `12` and `12.0` are one patient, because a spreadsheet turns them into each other."""
    if re.fullmatch(r"\d(?:[.,]\d+)?e\+\d+", text):
        raise Unreadable("is a number that a spreadsheet rounded, which joins different patients. Export IDs as text")
    text = re.sub(r"^(\d+)[.,]00?$", r"\1", text)
    if _PLACEHOLDERS.fullmatch(text):
        return _PLACEHOLDER
    return _stored(int(text)) if text.isdecimal() and len(text) <= _MOST_EXACT_DIGITS else text


def forget_false_ids(ledger: KeptRows) -> None:
    """Make an ID unknown if it is a placeholder, or if its rows cannot be one person's."""
    ids = ledger.frame[PATIENT]
    # 9999 is a patient where the IDs are serial numbers, which a neighbour shows.
    lone = [
        _stored(number)
        for number in _SERIAL_OR_PLACEHOLDER
        if not ids.isin([_stored(abs(number - 1)), _stored(number + 1)]).any()
    ]
    _forget(ledger, ids.isin([_PLACEHOLDER, *lone]), "a placeholder, so the row was linked to no other")

    frame = ledger.frame
    sexes = frame.groupby(PATIENT).sex.transform("nunique")
    ages = frame.groupby([PATIENT, "sequence"]).age
    clash = (sexes > 1) | (ages.transform("max") - ages.transform("min") > _MOST_YEARS_APART)
    strangers = frame[PATIENT].isin(frame[PATIENT][clash].dropna())
    if is_widespread(strangers):
        ledger.refuse(
            strangers,
            "rows with one patient ID differ in sex, or in the age at one tumour. If the file joins several hospitals, "
            "put the hospital before each ID. If an ID stands for unknown, give it below [values.patient] in a "
            'mapping file, as "12345" = "9999999999".',
        )
    _forget(ledger, strangers, "one ID for people of different sex or age, so the row was linked to no other")


def _forget(ledger: KeptRows, where: pd.Series, reason: str) -> None:
    ledger.record("changed", where, reason, PATIENT)
    ledger.frame[PATIENT] = ledger.frame[PATIENT].mask(where)
