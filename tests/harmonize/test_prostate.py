"""What the prostate schema makes of cells, headers and rows. All rows here are invented."""

import io

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fedbench import datasets
from fedbench.importing.biopsies import harmonize
from fedbench.utils.errors import FedbenchError

HEADER = "Age;PSA;Volume;PI-RADS;ISUP"
GOOD = ["50;4.5;30;2;0", "51;5.5;31;4;3"]
COLUMNS = ["age", "psa", "volume", "pirads", "label"]


def rows_of(path, **options):
    return harmonize(path, **options).frame.to_numpy().tolist()


def test_germany1_gives_the_released_rows(samples, command):
    result = command("harmonize", samples / "germany1_raw.xlsx", "--schema", "prostate", "--fill-median")
    printed = pd.read_csv(io.StringIO(result.stdout))
    assert list(printed) == COLUMNS
    assert len(printed) == 774
    np.testing.assert_array_equal(printed, datasets.load("prostate")["de1"][COLUMNS])
    assert "Changed 20 rows (volume: filled" in result.stderr
    assert "Dropped 11 rows (psa: missing)" in result.stderr


def test_the_checks_pass_every_public_patient(mirror, tmp_path):
    for frame in datasets.load("prostate").values():
        frame[COLUMNS].to_csv(tmp_path / "cohort.csv", index=False)
        np.testing.assert_array_equal(harmonize(tmp_path / "cohort.csv").frame, frame[COLUMNS])


@pytest.mark.parametrize(
    ("header", "negative", "positive"),
    [
        ("csPCa", ["0", "no", "FALSE", "0.0", "3+3", "ISUP 1"], ["1", "Yes", "true", "3+4", "GG2"]),
        ("GGG", ["0", "1", "benign", "ISUP 1", "1,0", "0, 1"], ["2", "5", "III", "1, 3", "1/2"]),
        (
            "gleason",
            ["0", "6", "3+3", "3 + 3 = 6", "6 (3+3)", "Benign", "2+3", "3+3, 3+3"],
            ["3+4", "7 (4+3)", "3+4=7", "7a", "10", "GS 4+4", "3+3, 3+4", "6 (3+3) / 7 (3+4)", "3+3 4+3", "7b (4+3)"],
        ),
    ],
)
def test_label_spellings(text_file, header, negative, positive):
    lines = [f"{40 + number};5;30;3;{cell}" for number, cell in enumerate(negative + positive)]
    frame, _ = harmonize(text_file(f"Age;PSA;PV;PIRADS;{header}", *lines))
    assert frame.label.tolist() == [0] * len(negative) + [1] * len(positive)


@pytest.mark.parametrize(
    "header",
    [
        "AGE;tpsa;prostate_volume;Pi-Rads;ggg",
        "Age (years);PSA [µg/L];Volume (cm³);PI-RADS v2.1;ISUP grade",
        "age_years;psa_ng_ml;Volume in ml;pirads_score;ISUP (0-5)",
    ],
)
def test_header_spellings(text_file, header):
    assert rows_of(text_file(header, *GOOD)) == [[50, 4.5, 30, 2, 0], [51, 5.5, 31, 4, 1]]


def test_units_are_converted_from_the_header_a_row_below_it_or_the_cell(text_file):
    expected = [[60, 4.5, 30.1, 3, 1]]
    assert rows_of(text_file("Age (months);PSA (ng/dl);Volume (mm3);PIRADS;ISUP", "720;450;30100;3;2")) == expected
    assert rows_of(text_file(HEADER, "years;ng/dl;[mm3];;", "60;450;30100;3;2")) == expected
    assert rows_of(text_file(HEADER, "60 y;450 ng/dl;30,1 cc;3;2")) == expected


@pytest.mark.parametrize(
    ("cell", "other", "options", "psa"),
    [
        ("4,5", "5", {}, 4.5),
        ("<0.1", "5", {}, 0.1),
        ("> 100", "5", {}, 100),
        ("1,234", "5,5", {}, 1.234),
        ("1.234", "5.5", {}, 1.234),
        ("0,123", "5", {}, 0.123),
        ("1.234,5", "5", {}, 1234.5),
        ("1,234", "5.5", {"decimal": "."}, 1234),
        ("1.234", "5", {"decimal": ","}, 1234),
    ],
)
def test_number_spellings(text_file, cell, other, options, psa):
    assert rows_of(text_file(HEADER, f"60;{cell};30;3;2", f"61;{other};30;3;0"), **options)[0][1] == psa


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        ([HEADER, "60;1,234;30;3;2"], "row 2.*may be 1234 or 1.234"),
        ([HEADER, *GOOD, "60;1,234;30;3;2"], "row 4.*--decimal"),
        ([HEADER, *GOOD, "60;5;30;4/5;2"], "two lesions, or one score out of 5"),
        ([HEADER, *GOOD, "60;5;30;4;ASAP"], r"row 4: 'ASAP' in column 'ISUP'.*\[values.isup\]"),
        (["Age;PSA;PV;PIRADS;Gleason", "60;5;30;4;3"], "Gleason sum or an ISUP grade"),
        (["Age;PSA;PV;PIRADS;Gleason", "60;5;30;4;3+4=6"], "do not add up"),
        (["Age;PSA;PV;PIRADS;csPCa", "60;5;30;4;1", "61;5;30;4;2"], "row 3.*neither 0 nor 1"),
        ([HEADER + ";csPCa", "60;5;30;4;1;1"], "row 2.*'csPCa', 'ISUP' disagree"),
        ([HEADER + ";tPSA", "60;5;30;4;1;6"], "several columns that may be psa"),
        ([HEADER + ";PI-RADS 2", "60;5;30;3;1;5"], "several columns that may be pirads"),
        (["Age;PSA (nmol/l);PV;PIRADS;ISUP", *GOOD], "no column for psa.*ng/ml"),
        (["Age;%PSA;PV;PIRADS;ISUP", *GOOD], "no column for psa"),
        ([HEADER, "60;5;30000;3;2", "61;5;41000;3;0"], "'Volume' is outside the range.*unit"),
        ([HEADER, "60;5;30;3;1", ";;;5;4"], "row 3.*only a lesion's findings"),
        ([HEADER, "60;5;30;3;1", "60;5;30;5;4"], "row 3.*another lesion or another patient"),
        (["ID;" + HEADER, *(f"1;{age};5;30;3;1" for age in range(50, 60))], "one ID in column 'ID' differ in age"),
        ([HEADER, "60;5;30;3;"], r"no patient left.*label: missing"),
    ],
)
def test_two_readings_are_refused_with_the_cause(text_file, command, lines, message):
    with pytest.raises(FedbenchError, match=message):
        harmonize(text_file(*lines))
    result = command("harmonize", text_file(*lines))
    assert (result.returncode, result.stdout) == (2, "")


def test_lesions_become_one_patient(text_file):
    lines = ["a;60;5;30;3;1", "b;70;8;40;2, 4;0", "a;;;;5;0", "a;60;5;30;4;2", "c;65;6;50;3;0", "c;65;9;50;3;0"]
    frame, report = harmonize(text_file("Patient ID;" + HEADER, *lines))
    assert frame.to_numpy().tolist() == [[60, 5, 30, 5, 1], [70, 8, 40, 4, 0]]
    assert report.frame()[["row", "action"]].to_numpy().tolist() == [
        *([3, "changed"], [4, "merged"], [5, "merged"], [6, "dropped"], [7, "dropped"])
    ]


def test_lesions_in_one_cell(text_file):
    cells = {"3,4": 4, "5/3": 5, "3 + 4": 4, "2 and 3": 3, "4 (PZ), 3 (TZ)": 4, "PI-RADS 4": 4, "3,0": 3}
    lines = [f"{50 + number};5;30;{cell};0" for number, cell in enumerate([*cells, "3+1", "3-4", "3.5"])]
    frame, report = harmonize(text_file(HEADER, *lines))
    assert frame.pirads.tolist() == list(cells.values())
    assert sum(report.counts().values()) == 3


def test_a_lesion_without_a_grade_is_reported(text_file):
    frame, report = harmonize(text_file("ID;" + HEADER, "a;60;5;30;3;0", "a;60;5;30;5;"))
    assert frame.to_numpy().tolist() == [[60, 5, 30, 5, 0]]
    assert report.counts("changed") == {"label: missing, so the patient's other rows decide": 1}


def test_a_patient_is_not_kept_without_an_unreadable_lesion(text_file):
    frame, report = harmonize(text_file("ID;" + HEADER, "a;60;5;30;3;0", "a;60;5;30;55;4", "b;70;8;40;2;0"))
    assert frame.index.tolist() == [4]
    assert report.counts()["another row of this patient was dropped"] == 1


def test_5ari_is_corrected_before_the_median_is_taken(text_file):
    path = text_file(HEADER + ";5-ARI", "60;4;35;3;2;yes", "61;4;20;3;0;no", "62;;90;3;0;", "63;4;;3;0;dutasteride")
    assert rows_of(path) == [[60, 8, 50, 3, 1], [61, 4, 20, 3, 0]]
    assert rows_of(path, fill_median=True)[2] == [63, 8, 50, 3, 0]


def test_the_report_names_each_row_and_keeps_cells_inert(text_file, command, tmp_path):
    path = text_file(HEADER, *GOOD, "7;5;30;3;0", "60;=1+1;30;3;0", "61;04. Mai;30;3;0", "62;<0.1;30;3;0", GOOD[0])
    result = command("harmonize", path, "--report", tmp_path / "report.csv")
    assert result.stdout == "age,psa,volume,pirads,label\n50,4.5,30,2,0\n51,5.5,31,4,1\n62,0.1,30,3,0\n50,4.5,30,2,0\n"
    for part in ("range 18 to 110): row 4 '7'", "row 5 '=1+1'", "is a date", "row 7 '<0.1'", "earlier row): row 8"):
        assert part in result.stderr
    written = pd.read_csv(tmp_path / "report.csv")
    assert written.row.tolist() == [4, 5, 6, 7, 8]
    assert written.found[1] == "'=1+1"
    assert "already exists" in command("harmonize", path, "--report", path).stderr


def test_a_mapping_file(text_file):
    mapping = text_file(
        '[columns]\nage = "Alter"\nvolume = "Größe"\npirads = ["L1", "L2"]\nlabel = "Krebs"\npatient = []',
        '[units]\nvolume = "mm3"\n[values.label]\nja = "yes"\n"" = 0\n[values.psa]\n999 = ""',
        name="mapping.toml",
    )
    lines = ["1;60;5;30000;3;5;Ja;0", "1;61;6;40000;2;;;3", "1;62;999;40000;2;;ja;3"]
    path = text_file("ID;Alter;PSA;Größe;L1;L2;Krebs;ISUP", *lines)
    assert rows_of(path, mapping=mapping) == [[60, 5, 30, 5, 1], [61, 6, 40, 2, 0]]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("psa: x", "not TOML"),
        ('psa = "x"', "Unknown entry"),
        ("columns = 3", "must be a section"),
        ('[columns]\npas = "x"', "Did you mean 'psa'"),
        ('[columns]\npsa = "x"', "has no columns of that name"),
        ("[columns]\npsa = 2", "text in quotes"),
        ('[columns]\npsa = ["PSA", "Age"]', "takes one"),
        ('[columns]\npsa = "Age"\nage = "Age"', "'Age' for both"),
        ('[units]\npsa = "kg"', "Unknown unit"),
    ],
)
def test_a_faulty_mapping_file(text_file, text, message):
    with pytest.raises(FedbenchError, match=message):
        harmonize(text_file(HEADER, *GOOD), mapping=text_file(text, name="mapping.toml"))


CELL = st.sampled_from(["", "3", "4", "40", "4,5", "<4", "x", "n/a", "1e999", "-3", "3, 5", "２", "Total", "-"])


@given(st.lists(st.tuples(st.sampled_from("abc "), CELL, CELL, CELL, CELL, st.sampled_from("012 ")), max_size=5))
def test_every_row_is_accounted_for_once(tmp_path_factory, rows):
    path = tmp_path_factory.mktemp("rows") / "hospital.csv"
    lines = [f"y;{GOOD[0]}", f"z;{GOOD[1]}", *(";".join(row) for row in rows)]
    path.write_text("\n".join([f"ID;{HEADER}", *lines]), encoding="utf-8")
    try:
        frame, report = harmonize(path)
    except FedbenchError as error:
        assert ", row " in str(error)
        return
    gone = report.frame().query("action in ('dropped', 'merged')").row
    assert sorted([*frame.index, *gone]) == [number for number, line in enumerate(lines, 2) if line.strip("; ")]
    assert report.rows_read == len(frame) + len(gone)
    assert np.isfinite(frame.to_numpy()).all()
