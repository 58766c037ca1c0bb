"""A file of the Taiwan Cancer Registry's long form, with a row for each tumour."""

import re
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd

from fedbench.columns import LABEL
from fedbench.datasets.spc import codes
from fedbench.datasets.spc.codes import feature
from fedbench.datasets.spc.columns import BMI_EDGES, BY_NAME, COLUMNS, SIZE_EDGES
from fedbench.datasets.spc.patients import forget_false_ids, patient_id
from fedbench.datasets.spc.treatments import TREATMENTS, with_flags_as_words
from fedbench.reading.cells import (
    Changed,
    Codes,
    Notation,
    NumberReader,
    Unreadable,
    Value,
    each,
    whole_number,
    yes_or_no,
)
from fedbench.reading.engine import Harmonized, apply_schema
from fedbench.reading.ledger import PATIENT, KeptRows
from fedbench.reading.mapping import MappingSource, read_mapping
from fedbench.reading.schema import Field, Schema, Step
from fedbench.reading.steps import Derive, Exclude, Require
from fedbench.utils.errors import FedbenchError

_PRESENT = each("no", "000") | each("yes", "010", "020", "030", "040")
_SEXES = Codes(each("male", "1", "M", "male", "男") | each("female", "2", "F", "female", "女") | each(None, *"349"))
_MARGINS = Codes({"0": "clear", "5": "close", "8": "no surgery"} | each("residual", *"1234AB") | each(None, "7", "9"))
_DYSPLASIA_AT_MARGIN = {
    "c": Changed("residual", "carcinoma in situ or high-grade dysplasia at the margin counts as residual"),
    **dict.fromkeys("de", Changed("clear", "mild or unspecified dysplasia at the margin counts as clear")),
}
_GRADES = Codes(dict(zip("1234ABCD", BY_NAME["differentiation"].levels * 2, strict=True)) | each(None, "8", "9"))


@codes.coded("a sequence number", 1, 99)
def _order(code: int) -> Value:
    return None if code == 99 else code


def _sequence(text: str, notation: Notation) -> Value | Changed:
    """Nearly every row has 01, so this column shows whether the file has lost its leading zeros."""
    order = _order(text, notation)
    return Changed(order, codes.ZEROS_RESTORED) if isinstance(order, int) and order < 10 and text[0] != "0" else order


def _size(text: str, notation: Notation) -> Value | Changed:
    """Return the band of a tumour's size.

    The registry's codes are in mm. In another unit a cell is a plain measurement.
    """
    if notation.factor == 1:
        return codes.size(text, notation)
    read = NumberReader(0, 887, unknown=(999,))(text, notation)
    millimetres = read.value if isinstance(read, Changed) else read
    band = codes.band("size", SIZE_EDGES, millimetres) if isinstance(millimetres, float) else None
    return Changed(band, read.reason) if isinstance(read, Changed) else band


def _margin(text: str, notation: Notation) -> Value | Changed:
    return _DYSPLASIA_AT_MARGIN.get(text) or _MARGINS(text, notation)


def _grade(text: str, notation: Notation) -> Value | Changed:
    if text in tuple("5ehlmsx"):
        return Changed(None, "the grade is on another scale than well to undifferentiated")
    return _GRADES(text, notation)


def _factor(number: int) -> tuple[str, ...]:
    return f"SSF{number}", f"Site-specific factor {number}", f"癌症部位特定因子{number}"


def _egfr(text: str, notation: Notation) -> Value:
    if text == "zzz" or whole_number(text) == 999:
        return None
    if text == "xxx":
        return "wild type"
    if text == "vvv" or (len(text) == 3 and re.fullmatch("[a-hu]+x*", text)):
        return "mutated"
    raise Unreadable("is not a known code (three letters from A to H and U padded with X, VVV, XXX, ZZZ, 999)")


def _habit(text: str, notation: Notation) -> Value | Changed:
    """Two digits each for the amount a day, the years of use and the years since quitting."""
    code = whole_number(text)
    # With no amount there can be no years. This also refuses a 0/1 column, which would else pass as lost zeros.
    if code is None or not (code in (0, 88) or 10_000 <= code <= 999_999):
        raise Unreadable("is not a known code (six digits: amount a day, years, years since quitting)")
    amount, since = code // 10_000, code % 100
    habit = "never" if amount == 0 else None if amount == 99 or since in (88, 99) else "former" if since else "current"
    return habit if re.fullmatch(r"\d{6}", text) or code >= 100_000 else Changed(habit, codes.ZEROS_RESTORED)


def _require_ids(ledger: KeptRows) -> None:
    # An empty cell may stand for the patient above, whose label would then be wrong.
    if not ledger.columns.get(LABEL):
        ledger.refuse(
            ledger.frame[PATIENT].isna(),
            "it has no patient ID, by which a patient's tumours are linked. Fill it in, with 9999999999 for unknown.",
        )


def _link_tumours(ledger: KeptRows) -> None:
    """Sequence 01 does not say whether another cancer followed. A later row of the same patient does."""
    if ledger.columns.get(LABEL):
        return
    frame = ledger.frame
    if not (frame.sequence > 1).any():
        raise FedbenchError(
            f"{ledger.source} has no row with a sequence number above 01, so it cannot tell who had a second cancer. "
            "Export all tumours of these patients, at every site, or add a 0/1 column named SPC."
        )
    followed = frame.groupby(PATIENT).sequence.transform("max") > 1
    unordered = frame[PATIENT].isin(frame[PATIENT][frame.sequence.isna()])
    frame[LABEL] = followed.astype(float).where(followed | (frame[PATIENT].notna() & ~unordered))


def _require_other_organs(ledger: KeptRows) -> None:
    """Refuse an export of the lung alone, in which a second cancer elsewhere would count as none."""
    later = ledger.frame.site[ledger.frame.sequence > 1].dropna()
    # Even if half of all second cancers were in the lung, ten in a row would be a chance of one in a thousand.
    if not ledger.columns.get(LABEL) and len(later) >= 10 and not (ledger.frame.site == 0).any():
        raise FedbenchError(
            f"{ledger.source} has only lung tumours, so it cannot tell who had a second cancer elsewhere. "
            "Export all tumours of these patients, at every site, or add a 0/1 column named SPC."
        )


def _drop_unlinked(ledger: KeptRows) -> None:
    if not ledger.columns.get(LABEL):
        ledger.record("dropped", ledger.frame[PATIENT].isna(), "no ID of its own, so a second cancer is unknown")
        ledger.record("dropped", ledger.frame[LABEL].isna(), "another tumour of the patient has no sequence number")


def _bmi_band(frame: pd.DataFrame) -> pd.Series:
    bmi = frame.bmi.fillna(frame.weight / (frame.height / 100) ** 2)
    return pd.cut(bmi, [0, *BMI_EDGES, np.inf], right=False, labels=BY_NAME["bmi"].levels)


_FEATURES = (
    feature(
        "laterality",
        Codes({"1": "right", "2": "left", "4": "both"} | each("central", "0", "5") | each(None, "3", "9")),
        "側性",
    ),
    replace(feature("size", _size, "Tumor size", "Tumour size", "腫瘤大小"), units={"mm": 1.0, "cm": 10.0}),
    feature(
        "nodes",
        codes.nodes,
        "Positive nodes",
        "Nodes positive",
        "Regional nodes positive",
        "Regional lymph nodes positive",
        "區域淋巴結侵犯數目",
    ),
    feature(
        "stage",
        codes.stage,
        "AJCC stage",
        *(
            "Pathologic stage",
            "Pathologic stage group",
            "Pathological stage",
            "Pathological stage group",
            "病理期別組合",
        ),
        *("Clinical stage", "Clinical stage group", "臨床期別組合"),
        several="first",
    ),
    feature("nodules", Codes(_PRESENT | each(None, "999")), *_factor(1)),
    feature("pleural_invasion", Codes(_PRESENT | each(None, "988", "999")), *_factor(2)),
    feature("histology", codes.histology, "Morphology", "組織型態", "組織類型"),
    feature("egfr", _egfr, *_factor(6)),
    feature("alk", Codes({"010": "positive", "020": "negative"} | each(None, "030", "999")), *_factor(7)),
    feature(
        "effusion",
        # 988 is a patient without metastases, which rules out a malignant effusion.
        Codes(each("no", "000", "014", "015", "988") | each("yes", "011", "012", "013") | each(None, "999")),
        *(*_factor(4), "Pleural effusion"),
    ),
    feature(
        "margin",
        _margin,
        *("Surgical margin", "Surgical margins", "Surgical margins of the primary site", "原發部位手術邊緣"),
    ),
    feature(
        "differentiation",
        _grade,
        *(
            "differentiation",
            "Grade",
            "分級/分化",
            "Grade pathological",
            "病理分級/分化",
            "Grade clinical",
            "臨床分級/分化",
        ),
        several="first",
    ),
    Field("height", NumberReader(50, 250, unknown=(0, 999)), ("身高",), {"cm": 1.0, "m": 100.0}),
    Field("weight", NumberReader(10, 400, unknown=(0, 999)), ("體重",), {"kg": 1.0}),
    Field("bmi", NumberReader(8, 90, unknown=(0, 999)), units={"kg/m2": 1.0}),
    feature("smoking", _habit, "Smoking behavior", "吸菸行為"),
    feature("betel_nut", _habit, "Betel", "Betel nut chewing behavior", "嚼檳榔行為"),
    feature(
        "alcohol",
        Codes(
            {"000": "never", "001": "former", "002": "occasional", "999": None} | each("habitual", "003", "004", "009")
        ),
        *("Drinking", "Drinking behavior", "喝酒行為"),
    ),
)


def _schema(min_survival: int) -> Schema:
    plan: tuple[Field | Step, ...] = (
        Field(PATIENT, patient_id, ("Patient ID", "ID", "病歷號碼")),
        Field("sequence", _sequence, ("Sequence number", "癌症發生順序號碼")),
        Field(LABEL, Codes(yes_or_no()), ("SPC", "Second primary")),
        feature("sex", _SEXES, "Sex", "Gender", "性別"),
        Field("age", NumberReader(0, 120, unknown=(999,)), ("Age", "Age at diagnosis", "診斷年齡"), {"years": 1.0}),
        _require_ids,
        forget_false_ids,
        _link_tumours,
        Field("site", codes.is_lung, ("Primary site", "原發部位")),
        _require_other_organs,
        codes.keep_lung,
        Exclude("not the patient's first primary", lambda f: f.sequence > 1),
        Require(("sequence",), optional=True),
        Exclude("the patient is listed again", lambda f: f[PATIENT].notna() & f[PATIENT].duplicated()),
        _drop_unlinked,
        Field("survival", codes.months, ("Survival months",)),
        *codes.survival_rule(min_survival),
        Require(("age", LABEL)),
        *_FEATURES,
        *TREATMENTS,
        Derive("age", lambda f: f.age.map(codes.middle_of_age_band)),
        Derive("bmi", _bmi_band),
    )
    needs = (("age",), ("sex",), (PATIENT, LABEL), ("sequence", LABEL), *([("survival",)] if min_survival else []))
    output = (*(column.name for column in COLUMNS["taiwan"]), LABEL)
    return Schema("Taiwan registry", plan, needs, output, whole_numbers=(LABEL,))


def read_taiwan(path: str | Path, mapping: MappingSource = None, *, min_survival: int = 0) -> Harmonized:
    """Read a registry file, and keep each patient's first primary if it is a lung cancer.

    `mapping` names the hospital's own headers and codes. `min_survival` is in months.
    """
    return apply_schema(Path(path), _schema(min_survival), with_flags_as_words(read_mapping(mapping)))
