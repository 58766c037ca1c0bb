"""A hospital's prostate biopsies, in the columns of the public cohorts: `age, psa, volume, pirads, label`."""

from dataclasses import replace
from pathlib import Path

from fedbench.importing import grades
from fedbench.reading.cells import Codes, NumberReader, each, identifier, yes_or_no
from fedbench.reading.engine import Harmonized, apply_schema
from fedbench.reading.ledger import PATIENT, KeptRows
from fedbench.reading.mapping import MappingSource, read_mapping
from fedbench.reading.schema import Field, Schema, Step
from fedbench.reading.steps import Adjust, Agree, OneRowPerPatient, Require
from fedbench.utils.errors import unknown_name

COLUMNS = ("age", "psa", "volume", "pirads", "label")
MEASUREMENTS = ["age", "psa", "volume"]
LABEL_SOURCES = ("label", "isup", "gleason")
MOST_LOOKALIKE_SHARE = 0.05

_YES_NO = dict.fromkeys(("0/1", "1/0", "yes/no", "no/yes", "y/n", "1=yes", "0=no, 1=yes", "1=yes, 0=no"), 1.0)
_PATIENT_HEADERS = ("ID", "Patient ID", "Patient no", "Patient nr", "Patient number", "Pat ID", "PID", "MRN")
_READ = (
    Field(PATIENT, identifier, (*_PATIENT_HEADERS, "Subject", "Subject ID", "Case", "Case ID", "Case no")),
    Field(
        "age",
        NumberReader(18, 110),
        ("Age", "Age at biopsy", "Age at MRI", "Patient age"),
        dict.fromkeys(("years", "year", "yrs", "yr", "y"), 1.0) | {"months": 1 / 12},
        lenient=True,
    ),
    Field(
        "psa",
        NumberReader(0.001, 5000),
        ("PSA", "tPSA", "Total PSA", "PSA total", "Serum PSA", "PSA level", "PSA value", "iPSA", "Initial PSA"),
        {"ng/ml": 1.0, "µg/l": 1.0, "ng/dl": 0.01, "ng/l": 0.001, "mcg/l": 1.0, "pg/ml": 0.001},
        lenient=True,
    ),
    Field(
        "volume",
        NumberReader(3, 700),
        ("Volume", "PV", "Prostate volume", "Prostate vol", "Prostatic volume", "Gland volume", "Vol", "TPV"),
        {"ml": 1.0, "cc": 1.0, "cm3": 1.0, "mm3": 0.001, "ccm": 1.0, "l": 1000.0},
        lenient=True,
    ),
    Field(
        "pirads",
        grades.WorstLesion(grades.pirads),
        ("PI-RADS", "PI-RADS score", "PI-RADS category", "Max PI-RADS", "PI-RADS max", "Highest PI-RADS"),
        dict.fromkeys(("1-5", "0-5", "v2", "v2.1", "v2.0", "v2 score", "v2.1 score"), 1.0),
        several="highest",
        lenient=True,
    ),
    # An unreadable outcome stops the file: dropping every `atypia` or `ASAP` would change the prevalence.
    Field(
        "label",
        grades.WorstLesion(grades.significant, scale=10),
        ("csPCa", "sig_cancer", "Significant cancer", "Clinically significant cancer", "sPCa"),
        _YES_NO,
        several="highest",
    ),
    Field(
        "isup",
        grades.WorstLesion(grades.significant_by_isup),
        ("ISUP", "GGG", "Grade group", "GG", "Gleason grade group", "ISUP grade", "ISUP grade group", "ISUP GG"),
        dict.fromkeys(("0-5", "1-5"), 1.0),
        several="highest",
    ),
    Field(
        "gleason",
        grades.WorstLesion(grades.significant_by_gleason, scale=10),
        ("Gleason", "Gleason score", "Gleason sum", "GS", "Biopsy Gleason", "Biopsy Gleason score"),
        several="highest",
    ),
    Field(
        "ari",
        Codes(yes_or_no() | each(0.0, "none") | each(1.0, "finasteride", "dutasteride")),
        ("5-ARI", "5-ARI use", "On 5-ARI", "5-ARIs", "5α-RI", "5*reductase inhibitor*", "Finasteride", "Dutasteride"),
        _YES_NO,
        several="highest",
    ),
)
# 5-alpha reductase inhibitors halve PSA and shrink the gland by about 30%.
_FOR_ARI = (
    Adjust("psa", "doubled, for 5-ARI use", lambda f: f.ari == 1, lambda f: f.psa * 2),
    Adjust("volume", "divided by 0.7, for 5-ARI use", lambda f: f.ari == 1, lambda f: f.volume / 0.7),
)


def before_biopsy() -> Schema:
    """Return the schema for patients to predict. No row is dropped or merged, so an unreadable cell stops the file."""
    known = COLUMNS[:-1]
    fields = (replace(field, lenient=False) for field in _READ if field.name in (*known, "ari"))
    return Schema(
        "prostate", (*fields, _refuse_code, _note_unknown_ari, *_FOR_ARI), tuple((name,) for name in known), known
    )


def after_biopsy(fill_median: bool = False) -> Schema:
    """Return the schema for patients whose outcome is known.

    With `fill_median`, a missing volume becomes the median of all known, as in the public cohorts.
    """
    fill = Adjust("volume", "filled with the median", lambda f: f.volume.isna(), lambda f: f.volume.median())
    plan: tuple[Field | Step, ...] = (
        *_READ,
        _refuse_code,
        Agree("label", LABEL_SOURCES),
        OneRowPerPatient(same=(*MEASUREMENTS, "ari"), highest=("pirads", "label")),
        _check_lookalikes,
        _note_unknown_ari,
        *_FOR_ARI,
        *([fill] if fill_median else []),
        Require(COLUMNS),
        _note_one_class,
    )
    needs = (("age",), ("psa",), ("volume",), ("pirads",), LABEL_SOURCES)
    return Schema("prostate", plan, needs, COLUMNS, whole_numbers=("pirads", "label"), alternatives=LABEL_SOURCES)


def _refuse_code(ledger: KeptRows) -> None:
    """A PSA can be that high, so the range does not catch this code."""
    settled = [row for one in ledger.findings if one.column == "psa" for row in one.rows]
    ledger.refuse(
        (ledger.frame["psa"] == 999) & ~ledger.frame.index.isin(settled),
        'a PSA of 999 may be a code. Below [values.psa] in a mapping file, write 999 = "" if it stands for unknown, '
        "or 999 = 999 if it was measured.",
    )


def _check_lookalikes(ledger: KeptRows) -> None:
    """Equal measurements occur by chance, so such rows stay, unless they look like lesions listed without an ID."""
    frame = ledger.frame
    if PATIENT not in ledger.columns:
        as_above = frame == frame.shift()
        lesions = as_above[MEASUREMENTS].all(axis=1) & ~as_above[["pirads", "label"]].all(axis=1)
        if lesions.mean() > MOST_LOOKALIKE_SHARE:
            ledger.refuse(
                lesions,
                "it has the age, PSA and volume of the row above, and may be another lesion or another patient. "
                'In a mapping file, below [columns], name the ID column as patient = "...", '
                "or write patient = [] if every row is a patient.",
            )
    repeated = frame.duplicated(MEASUREMENTS) & frame[MEASUREMENTS].notna().all(axis=1)
    ledger.record("kept", repeated, "possible duplicate, with the age, PSA and volume of an earlier row")


def _note_unknown_ari(ledger: KeptRows) -> None:
    if ledger.columns.get("ari"):
        ledger.record("changed", ledger.frame.ari.isna(), "5-ARI use is missing, and was taken as no")


def _note_one_class(ledger: KeptRows) -> None:
    if ledger.frame.label.nunique() == 1:
        ledger.notes.append(f"Every patient kept has label {ledger.frame.label.iloc[0]:.0f}.")


def harmonize(
    path: str | Path,
    schema: str = "prostate",
    *,
    mapping: MappingSource = None,
    fill_median: bool = False,
    sheet: str | None = None,
    encoding: str | None = None,
    decimal: str | None = None,
) -> Harmonized:
    """Read a hospital's table, and return a frame with a row for each patient and a report of what was done.

    `mapping` is a TOML file, or a dictionary like one, for headers, units and words that are not known.
    `fill_median` fills missing volumes, whose rows are otherwise dropped. What can be read in two ways raises
    `FedbenchError`.
    """
    if schema != "prostate":
        raise unknown_name("schema", schema, ["prostate"])
    stated = read_mapping(mapping, sheet=sheet, encoding=encoding, decimal=decimal)
    return apply_schema(Path(path), after_biopsy(fill_median), stated)
