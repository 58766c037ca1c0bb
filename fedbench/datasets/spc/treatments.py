"""Surgery, radiation and chemotherapy in a Taiwan file: the registry's own codes, or a plain yes or no.

The two disagree. In the registry's RT Status 00 is treated, 01 is not and 09 is treated elsewhere, where a column of
0, 1 and 9 means no, yes and unknown. Since spreadsheets drop leading zeros, a column is judged as a whole.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace

import pandas as pd

from fedbench.datasets.spc import codes
from fedbench.datasets.spc.columns import NO_YES
from fedbench.reading.cells import Notation, Unreadable, Value, each, key_of, whole_number
from fedbench.reading.ledger import KeptRows
from fedbench.reading.mapping import FileMapping
from fedbench.reading.report import quoted
from fedbench.reading.schema import Field, Step

_FLAGS = {"0": "no", "1": "yes", "9": None}
# Treatment that is planned but not yet given is unknown, as SEER's "Recommended, unknown if administered" is.
_RT_STATUS = (
    each("yes", "00", "04", "09", "10") | each("no", "01", "02", "03", "05", "06", "07") | each(None, "08", "99")
)
_CHEMOTHERAPY = (
    each("yes", *(f"{code:02}" for code in (*range(1, 14), 20, 21, 30, 31)))
    | each("no", "00", "82", "83", "85", "87")
    | each(None, "86", "88", "99")  # 86 is either not given, or given at another hospital.
)
_RT_STATUS_HEADERS = ("RT Status", "放射治療執行狀態")
_RT_INSTITUTE_HEADERS = ("Institute of RT", "放射治療機構")
_CHEMOTHERAPY_HERE = ("Chemotherapy at This Facility", "申報醫院化學治療")
_CHEMOTHERAPY_ELSEWHERE = ("Chemotherapy at Other Facility", "外院化學治療")
_SURGERY_HERE = ("Surgical Procedure of Primary Site at This Facility", "申報醫院原發部位手術方式")
_SURGERY_ELSEWHERE = ("Surgical Procedure of Primary Site at Other Facility", "外院原發部位手術方式")


def with_flags_as_words(mapping: FileMapping) -> FileMapping:
    """What a mapping file turns into 0, 1 or 9 means no, yes or unknown, whatever else the column holds."""
    words = {digit: meaning or "unknown" for digit, meaning in _FLAGS.items()}
    values = dict(mapping.values)
    for name in values.keys() & {"radiation", "chemotherapy", "chemotherapy_elsewhere"}:
        values[name] = {cell: words.get(meant, meant) for cell, meant in values[name].items()}
    return replace(mapping, values=values)


def _as_written(name: str, registry: Mapping[str, Value], *headers: str) -> Field:
    """A field that keeps `1` and `01` apart, for a later step to say what they mean."""
    spellings = (*NO_YES, *registry, *"0123456789")

    def read(text: str, notation: Notation) -> Value:
        number = whole_number(text)
        width = 2 if re.match(r"0\d", text) else 1
        spelling = codes.YES_OR_NO.get(text) if number is None else str(number).zfill(width)
        if spelling not in spellings:
            raise Unreadable(f"is not a known code ({', '.join(sorted(registry))}; or yes or no)")
        return spelling

    return Field(name, read, headers, levels=spellings)


def _written(ledger: KeptRows, name: str) -> set[str]:
    return set(ledger.frame[name].dropna()) - set(NO_YES)


def _has_header(ledger: KeptRows, name: str, headers: tuple[str, ...]) -> bool:
    return any(key_of(header) in map(key_of, headers) for header in ledger.columns.get(name, ()))


def _zeros_were_lost(ledger: KeptRows) -> bool:
    return any(finding.reason == codes.ZEROS_RESTORED for finding in ledger.findings)


def _refuse_a_private_two(ledger: KeptRows, name: str, registry_headers: tuple[str, ...]) -> None:
    """A hospital's own coding, such as 1 for yes and 2 for no, would pass for the registry's without its zeros."""
    if _written(ledger, name) <= {*_FLAGS, "2", "99"} and not _has_header(ledger, name, registry_headers):
        ledger.refuse(
            ledger.frame[name] == "2",
            f"'2' in column {quoted(ledger.columns.get(name, ()))} may be the registry's 02, or a code of your own. "
            f'Say what each digit means below [values.{name}] in a mapping file, as "2" = "no" or "2" = "02".',
        )


def _decode(ledger: KeptRows, name: str, registry: Mapping[str, Value], as_flags: bool) -> None:
    column = ledger.frame[name]
    one_digit = column.isin(list("0123456789"))
    if as_flags:
        reason = "0, 1 and 9 were read as no, yes and unknown, and not as the registry's 00, 01 and 09"
        disputed = [digit for digit, meaning in _FLAGS.items() if meaning != registry[f"0{digit}"]]
        ledger.record("changed", column.isin(disputed), reason, name)
    else:
        ledger.record("changed", one_digit, codes.ZEROS_RESTORED, name)
    digits = _FLAGS if as_flags else {code[1]: meaning for code, meaning in registry.items() if code[0] == "0"}
    meanings = {"no": "no", "yes": "yes", **registry, **digits}
    ledger.frame[name] = pd.Categorical(column.astype(object).map(meanings), NO_YES)


def _decode_radiation(ledger: KeptRows) -> None:
    written, column = _written(ledger, "radiation"), ledger.frame.radiation

    def refuse(spellings: str, cause: str, remedy: str) -> None:
        header = quoted(ledger.columns.get("radiation", ()))
        ledger.refuse(
            column.isin(list(spellings)),
            f"column {header} {cause}. Below [values.radiation] in a mapping file, write {remedy}.",
        )

    _refuse_a_private_two(ledger, "radiation", _RT_STATUS_HEADERS)
    is_status = _has_header(ledger, "radiation", _RT_STATUS_HEADERS)
    has_zeros = any(re.fullmatch(r"0\d", code) for code in written)
    as_flags = not is_status and written <= {*_FLAGS, "99"}
    if as_flags:
        doubtful = not _has_header(ledger, "radiation", ("radiation",)) and _zeros_were_lost(ledger)
    elif is_status:
        doubtful = written <= _FLAGS.keys() and not _zeros_were_lost(ledger)
    else:
        is_institute = _has_header(ledger, "radiation", _RT_INSTITUTE_HEADERS)
        doubtful = has_zeros or is_institute or not _zeros_were_lost(ledger)
    if doubtful:
        refuse(
            "01",
            "may have 1 for treated, or be the registry's RT Status without its leading zeros, where 01 is not treated",
            '"0" = "no", "1" = "yes" and "9" = "unknown" for the first, or "0" = "yes", "1" = "no" and "9" = "yes" for '
            "the second, each on a line of its own",
        )
    # An older edition of RT Status has one digit, and lacks these codes. Beside `00`, a `9` has lost no zero.
    two_digits = written & {"3", "4", "10", "99"} and not has_zeros
    if not as_flags and not two_digits:
        refuse(
            "9",
            "has a 9, which is unknown where RT Status has one digit, and treated elsewhere if it was 09",
            '"9" = "unknown" or "9" = "yes"',
        )
    _decode(ledger, "radiation", _RT_STATUS, as_flags)


@dataclass(frozen=True)
class _DecodeChemotherapy:
    """A step that decodes the chemotherapy column.

    Both readings agree on 0 and 1, so only a 9 depends on the choice.
    """

    name: str

    def __call__(self, ledger: KeptRows) -> None:
        headers = _CHEMOTHERAPY_HERE + _CHEMOTHERAPY_ELSEWHERE
        _refuse_a_private_two(ledger, self.name, headers)
        is_registry = _has_header(ledger, self.name, headers)
        _decode(ledger, self.name, _CHEMOTHERAPY, not is_registry and _written(ledger, self.name) <= {*_FLAGS, "99"})


@dataclass(frozen=True)
class _AtAnyHospital:
    """The registry has a second column for treatment at other hospitals. SEER counts treatment anywhere."""

    name: str

    def __call__(self, ledger: KeptRows) -> None:
        here, elsewhere = ledger.frame[self.name], ledger.frame[f"{self.name}_elsewhere"]
        if elsewhere.isna().all():
            return
        given = (elsewhere == "yes") & (here != "yes")
        unknown = elsewhere.isna() & (here == "no")
        ledger.record("changed", given, "given at another hospital", self.name)
        ledger.record("changed", unknown, "not given here, and unknown at other hospitals", self.name)
        ledger.frame[self.name] = here.mask(given, "yes").mask(unknown)


TREATMENTS: tuple[Field | Step, ...] = (
    codes.feature("surgery", codes.surgery, *_SURGERY_HERE),
    Field("surgery_elsewhere", codes.surgery, _SURGERY_ELSEWHERE, levels=NO_YES),
    _AtAnyHospital("surgery"),
    _as_written("radiation", _RT_STATUS, *_RT_STATUS_HEADERS, "Radiotherapy", "放射治療"),
    _decode_radiation,
    _as_written("chemotherapy", _CHEMOTHERAPY, *_CHEMOTHERAPY_HERE, "Chemo", "化學治療"),
    _DecodeChemotherapy("chemotherapy"),
    _as_written("chemotherapy_elsewhere", _CHEMOTHERAPY, *_CHEMOTHERAPY_ELSEWHERE),
    _DecodeChemotherapy("chemotherapy_elsewhere"),
    _AtAnyHospital("chemotherapy"),
)
