"""A SEER*Stat case listing: a table of labels, described by the `.dic` file beside it."""

import configparser
import csv
import re
from contextlib import suppress
from itertools import islice
from pathlib import Path

from fedbench.columns import LABEL
from fedbench.datasets.spc import codes
from fedbench.datasets.spc.codes import feature
from fedbench.datasets.spc.columns import COLUMNS, INCOME_EDGES, PLACES
from fedbench.datasets.spc.patients import forget_false_ids, patient_id
from fedbench.reading.cells import Changed, Codes, Notation, Unreadable, Value, each, key_of, text_of, whole_number
from fedbench.reading.engine import Harmonized, apply_schema
from fedbench.reading.layout import HEAD_ROWS, Layout
from fedbench.reading.ledger import PATIENT
from fedbench.reading.mapping import MappingSource, read_mapping
from fedbench.reading.schema import Field, Schema, Step
from fedbench.reading.sources import TEXTS, grids_of
from fedbench.reading.steps import Derive, Exclude, Require
from fedbench.utils.errors import FedbenchError

FIRST_YEAR = 2010
"""Separate nodules and pleural invasion are recorded from this year on."""
_ONLY, _FIRST_OF_SEVERAL, _OTHER = range(3)
_DELIMITERS = {"tab": "\t", "comma": ",", "semicolon": ";"}


def _sequence(text: str, notation: Notation) -> Value:
    if text == "one primary only":
        return _ONLY
    if text == "1st of 2 or more primaries":
        return _FIRST_OF_SEVERAL
    if re.fullmatch(r"\d+(?:nd|rd|th|st) of \d+ or more primaries|unknown seq.*|.*state registry-defined.*", text):
        return _OTHER
    raise Unreadable("is not a known code (One primary only, 1st of 2 or more primaries, 2nd of ...)")


def _age(text: str, notation: Notation) -> Value:
    found = re.fullmatch(r"(\d+)(?:-(\d+)|\+)? years", text)
    if not found or (found[2] and int(found[1]) // 5 != int(found[2]) // 5):
        raise Unreadable("is not a known code (a five-year band, such as 65-69 years)")
    return codes.middle_of_age_band(int(found[1]))


def _year(text: str, notation: Notation) -> Value:
    if not 1973 <= (year := whole_number(text) or 0) <= 2100:
        raise Unreadable("is not a known code (a year)")
    return year


def _size(text: str, notation: Notation) -> Value | Changed:
    """The recode over time explains its special codes, as in `990 (microscopic focus)`."""
    if text.startswith("unknown"):
        return None
    return codes.size(re.sub(r"^(\d{3}) \([a-z][^()]+ [^()]+\)$", r"\1", text), notation)


def _income(text: str, notation: Notation) -> Value:
    """Releases cut income at different points. Ours are among the cuts of all."""
    if text.startswith("unknown"):
        return None
    amounts = [int(amount.replace(",", "")) for amount in re.findall(r"\$(\d+,?\d{3})", text)]
    amounts = [0, amounts[0] - 1] if amounts and text.startswith("<") else amounts
    bands = {codes.band("income", INCOME_EDGES, amount) for amount in amounts + [10**9] * text.endswith("+")}
    if not amounts or len(bands) != 1:
        raise Unreadable("is not a known code (a range of incomes, such as $35,000 - $39,999)")
    return bands.pop()


_METRO = "Counties in metropolitan areas"
_SIDES = {"Right - origin of primary": "right", "Left - origin of primary": "left", "Bilateral, single primary": "both"}
_RADIATION = ("Beam radiation", "Radiation, NOS*", "Radioactive implants*", "Radioisotopes*", "Combination of*")
_PLACES = (
    *(f"{_METRO} ge 1 million*", f"{_METRO} of 250,000*", f"{_METRO} of lt 250*"),
    *("Nonmetropolitan counties adjacent*", "Nonmetropolitan counties not adjacent*"),
)
_FEATURES = (
    feature(
        "laterality",
        Codes(
            _SIDES
            | each("central", "Not a paired site", "Paired site: midline tumor")
            | each(None, "Only one side - side unspecified", "Paired site, but no information*")
        ),
    ),
    feature("size", _size, "Tumor Size Summary*", "CS tumor size*", "Tumor Size Over Time Recode*", several="first"),
    feature("nodes", codes.nodes, "Regional nodes positive*"),
    feature(
        "stage",
        codes.stage,
        "Derived EOD 2018 Stage Group*",
        "Derived SEER Cmb Stg Grp*",
        "7th Edition Stage Group Recode*",
        "Derived AJCC Stage Group, 7th*",
        "Derived AJCC Stage Group, 6th*",
        several="first",
    ),
    feature(
        "nodules",
        Codes({"None;*": "no", "Separate *": "yes"} | each(None, "Not documented*", "Not applicable*")),
        "Separate Tumor Nodules Ipsilateral Lung*",
    ),
    feature(
        "pleural_invasion",
        Codes(
            {"PL0;*": "no"}
            | each("yes", "PL1*", "PL2*", "PL3*", "Tumor extends to pleura*")
            | each(None, "Not documented*", "Not applicable*")
        ),
        "Visceral and Parietal Pleural Invasion*",
    ),
    feature("histology", codes.histology, "Histologic Type ICD-O-3"),
    feature("surgery", codes.surgery, "RX Summ--Surg Prim Site*", several="first"),
    feature(
        "radiation",
        Codes(
            each("no", "None/Unknown", "Refused*")
            | each("yes", *_RADIATION, "Other than beam radiation*")
            | each(None, "Recommended, unknown if administered")
        ),
        "Radiation recode",
    ),
    feature("chemotherapy", Codes({"Yes": "yes", "No/Unknown": "no"}), "Chemotherapy recode*"),
    feature(
        "race",
        Codes(
            {"White": "white", "Black": "black", "Other unspecified*": None}
            | each("other", "Other (*", "American Indian/*", "Asian or Pacific Islander")
        ),
        "Race recode (White, Black, Other)",
        "Race recode (W, B, AI, API)",
        several="first",
    ),
    feature("income", _income, "Median household income*", several="first"),
    feature(
        "rural_urban",
        Codes(dict(zip(_PLACES, PLACES, strict=True)) | each(None, "Unknown*")),
        "Rural-Urban Continuum Code*",
    ),
)


def _schema(first_primaries_only: bool, min_survival: int, first_year: int) -> Schema:
    first_only = (
        Exclude("not the patient's first primary", lambda f: f.sequence == _OTHER),
        forget_false_ids,
        Exclude("the patient is listed again", lambda f: f[PATIENT].notna() & f[PATIENT].duplicated()),
    )
    plan: tuple[Field | Step, ...] = (
        Field("site", codes.is_lung, ("Primary Site - labeled", "Primary Site"), several="first"),
        codes.keep_lung,
        Field("year", _year, ("Year of diagnosis",)),
        Field("sequence", _sequence, ("Sequence number",)),
        Require(("year", "sequence")),
        Exclude(f"diagnosed before {first_year}", lambda f: f.year < first_year),
        Field(PATIENT, patient_id, ("Patient ID",)),
        feature("sex", Codes({"Male": "male", "Female": "female"}), "Sex"),
        feature("age", _age, "Age recode with <1 year olds*", "Age recode with single ages*", several="first"),
        *(first_only if first_primaries_only else ()),
        Field("survival", codes.months, ("Survival months",)),
        *codes.survival_rule(min_survival),
        Require(("age",)),
        *_FEATURES,
        Derive(LABEL, lambda f: f.sequence == _FIRST_OF_SEVERAL),
    )
    needs = ("year", "sequence", "age", "sex", *(["survival"] if min_survival else []))
    output = (*(column.name for column in COLUMNS["seer"]), LABEL)
    return Schema("SEER", plan, tuple((name,) for name in needs), output, whole_numbers=(LABEL,))


def read_seer(
    path: str | Path,
    mapping: MappingSource = None,
    *,
    first_primaries_only: bool = True,
    min_survival: int = 0,
    first_year: int = FIRST_YEAR,
) -> Harmonized:
    """Read a case listing, given its `.dic` or its table. The label is that another primary followed this one.

    Without `first_primaries_only`, later primaries stay, as negatives. `min_survival` is in months. `mapping`
    names headers and labels that are not known.
    """
    path = Path(path)
    if not path.is_file():
        raise FedbenchError(f"{path} is not a file. Give the .dic file of a SEER*Stat export.")
    is_dictionary = path.suffix.lower() == ".dic"
    dictionary = path if is_dictionary else _beside(path, (".dic",), "dictionary")
    table = _beside(path, TEXTS, "table") if is_dictionary else path
    stated = read_mapping(mapping)
    schema = _schema(first_primaries_only, min_survival, first_year)
    return apply_schema(table, schema, stated, _layout(dictionary, table, stated.encoding), whole_rows=True)


def _beside(path: Path, suffixes: tuple[str, ...], what: str) -> Path:
    def stem(file: Path) -> str:
        name = Path(file.name.lower().removesuffix(".gz")).stem
        return re.sub(r"(?:\.(?:csv|tsv|txt|gz))+$", "", name)

    files = sorted(file for file in path.parent.iterdir() if file.suffix.lower() in suffixes)
    # `export.csv.dic` names its table, whatever else is called `export`.
    named = [file for file in files if path.name.lower() == file.stem.lower() or path.stem.lower() == file.name.lower()]
    found = named or [file for file in files if stem(file) == stem(path)]
    if len(found) > 1:
        raise FedbenchError(f"{path} may go with {' or '.join(file.name for file in found)}. Keep only one beside it.")
    if not found:
        raise FedbenchError(
            f"{path} has no {what} beside it. SEER*Stat writes one of the same name, ending in {' or '.join(suffixes)}."
        )
    return found[0]


def _layout(dictionary: Path, table: Path, encoding: str | None) -> Layout | None:
    """The layout that the dictionary gives, or None for a table that has a header of its own."""
    parser = configparser.ConfigParser(delimiters="=", interpolation=None, strict=False, allow_no_value=True)
    try:
        parser.read_string(dictionary.read_text(encoding="utf-8-sig", errors="replace"))
        sections = {name.lower(): parser[name] for name in parser.sections()}
        options, variables = sections["export options"], sections["variables"]
        count = sum(bool(re.fullmatch(r"var\d+name", key)) for key in variables)
        headers = tuple(variables[f"var{number}name"] or "" for number in range(1, max(count, 1) + 1))
        delimiter = (options["field delimiter"] or "").strip('"').lower()
        has_header = parser.BOOLEAN_STATES[(options["variable names included"] or "").lower()]
    except (configparser.Error, KeyError) as error:
        cause = f"it lacks or misspells {error}" if isinstance(error, KeyError) else str(error).splitlines()[0]
        raise FedbenchError(f"{dictionary} is not a whole SEER*Stat dictionary: {cause}. Export it again.") from error
    if delimiter not in _DELIMITERS:
        raise FedbenchError(f"{dictionary} gives the field delimiter {delimiter!r}. Export with tab or comma.")
    if "numeric" in (options.get("variable format") or "").lower():
        raise FedbenchError(f"{dictionary} describes numeric codes. Export again, with variables as labels.")

    layout = Layout(grids_of(table, encoding=encoding, separators=_DELIMITERS[delimiter])[0], headers, skip=0)
    head: list[list[str]] = []
    with suppress(csv.Error):
        for row in islice(layout.grid.rows(), HEAD_ROWS):
            head.append([key_of(text_of(cell)) for cell in row])
    first = next(filter(any, head), [])
    whole = len(first) >= len(headers) and not any(first[len(headers) :])
    named = any(key_of(headers[0]) in row for row in head)
    if has_header and (named or not whole):
        return None
    if has_header or named or not whole:
        raise FedbenchError(
            f"{table} does not begin as {dictionary.name} says: with {'the names' if has_header else 'values'} of "
            f"{len(headers)} variables, separated by {delimiter}. Use both files of one export, as they were written."
        )
    return layout
