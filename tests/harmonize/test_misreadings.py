"""Cells and rows that look like something else. All rows here are invented, except PI-CAI's from the mirror."""

import re
import zipfile

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fedbench.importing.biopsies import harmonize
from fedbench.reading.cells import Codes, NumberReader
from fedbench.reading.engine import apply_schema
from fedbench.reading.mapping import read_mapping
from fedbench.reading.schema import Field, Schema
from fedbench.reading.table import read_table
from fedbench.utils.errors import FedbenchError


@pytest.fixture
def one_patient(text_file):
    def read(pirads="3", outcome="0", header="Gleason"):
        frame, _ = harmonize(text_file(f"Age;PSA;Volume;PI-RADS;{header}", f"60;5;30;{pirads};{outcome}"))
        return frame.iloc[0]

    return read


@pytest.mark.parametrize(
    ("cell", "label"),
    [
        *((cell, 0) for cell in ("3+3=6/10", "6/10", "Gleason 6 / 10", "6/10 (3+3)", "3+3 (6/10)", "6 out of 10")),
        *((cell, 0) for cell in ("6 (3+3)/10", "6/10, 6/10", "3+3,N/A", "N/A / 3+3")),
        *((cell, 1) for cell in ("3+4=7/10", "10/10", "6/10, 7/10", "6, 10", "6/7", "3+4,N/A", "#N/A, 3+3/5+4")),
    ],
)
def test_gleason_scales_and_gaps(one_patient, cell, label):
    assert one_patient(outcome=cell).label == label


def test_a_scale_in_other_columns(one_patient):
    assert one_patient(outcome="3+3=6/10", header="csPCa").label == 0
    assert one_patient(outcome="ISUP 1 of 5", header="ISUP").label == 0
    assert one_patient(outcome="3/5", header="ISUP").label == 1
    assert one_patient(pirads="3 out of 5").pirads == 3
    assert one_patient(pirads="2/3/5").pirads == 5


@pytest.mark.parametrize(
    "cells",
    [
        {"pirads": "PI-RADS 3/5"},
        {"pirads": "3/5 (PZ)"},
        {"pirads": "2/5, 3/5"},
        {"outcome": "ISUP 1/5", "header": "ISUP"},
        {"outcome": "GG 1/5", "header": "csPCa"},
    ],
)
def test_a_five_that_may_be_the_scale_is_refused(one_patient, cells):
    with pytest.raises(FedbenchError, match="two lesions, or one score out of 5"):
        one_patient(**cells)


@given(
    st.lists(st.sampled_from(["2", "3", "4", "5", "N/A", "n/a", "NA", "#N/A"]), min_size=1, max_size=4),
    st.sampled_from([",", ", ", " | ", " and ", " "]),
)
def test_a_list_gives_its_highest_known_lesion(tmp_path_factory, lesions, separator):
    path = tmp_path_factory.mktemp("lists") / "a.csv"
    path.write_text(f"Age;PSA;Volume;PI-RADS;ISUP\n50;4;30;1;0\n60;5;30;{separator.join(lesions)};2\n")
    known = [int(lesion) for lesion in lesions if lesion.isdigit()]
    assert harmonize(path).frame.pirads.tolist() == [1, *sorted(known)[-1:]]


@pytest.mark.parametrize("outcome", [{"label": "case_csPCa"}, {"gleason": "lesion_GS"}])
def test_the_picai_marksheet_loses_no_study_to_a_gap_in_a_list(mirror, tmp_path, outcome):
    with zipfile.ZipFile(mirror / "picai/picai_labels.zip") as archive:
        path = archive.extract(next(name for name in archive.namelist() if name.endswith("marksheet.csv")), tmp_path)
    frame, report = harmonize(path, mapping={"columns": {"patient": "study_id", "pirads": "lesion_PIRADS", **outcome}})
    sheet = pd.read_csv(path).rename(index=lambda position: position + 2)
    sheet["pirads"] = sheet.lesion_PIRADS.str.extractall(r"(\d)")[0].astype(int).groupby(level=0).max()
    usable = sheet[sheet.psa.notna() & sheet.prostate_volume.between(3, 700) & sheet.pirads.notna()]
    if "gleason" in outcome:
        usable = usable[usable.lesion_GS.str.contains(r"\d", na=False)]
    assert usable.lesion_PIRADS.str.contains("N/A").sum() > 30
    assert frame.index.tolist() == usable.index.tolist()
    assert frame.pirads.tolist() == usable.pirads.tolist()
    assert frame.label.tolist() == (usable.case_csPCa == "YES").tolist()
    assert any("some have no value" in reason for reason in report.counts("changed"))


def biopsies(count=60):
    random = np.random.default_rng(0)
    return pd.DataFrame(
        {
            "Age": random.integers(45, 85, count),
            "PSA": random.uniform(1, 20, count).round(2),
            "Volume": random.uniform(20, 90, count).round(1),
            "PI-RADS": random.integers(1, 6, count),
            "csPCa": random.integers(0, 2, count),
        }
    )


@pytest.mark.parametrize(
    "words",
    [
        ["total", "subtotal", "partial"] * 20,
        ["partial"] * 30 + ["Total"] * 30,
        ["total", "subtotal"] * 30,
        ["low"] * 59 + ["average"],
        ["median", "2/3", ""] * 20,
    ],
)
def test_a_category_named_like_a_total_is_kept(tmp_path, words):
    table = biopsies()
    table.insert(0, "Kind", words)
    table.to_csv(tmp_path / "a.csv", index=False)
    assert len(harmonize(tmp_path / "a.csv").frame) == 60
    assert read_table(tmp_path / "a.csv").frame().Kind.fillna("").tolist() == words
    table.assign(Smoker=0)[["Kind", "Smoker", "csPCa"]].to_csv(tmp_path / "flags.csv", index=False)
    assert len(read_table(tmp_path / "flags.csv").rows) == 60


@pytest.mark.parametrize("words", [["north", "south"], ["partial", "total"]])
def test_true_totals_among_categories_are_dropped(tmp_path, words):
    halves = [biopsies()[:30], biopsies()[30:]]
    parts = [
        *(halves[0].assign(Kind="partial"), halves[0].agg(["sum"]).assign(Kind="Subtotal")),
        *(halves[1].assign(Kind=words * 15), halves[1].agg(["sum"]).assign(Kind="Subtotal")),
        biopsies().agg(["mean"]).round(1).assign(Kind="Mean"),
        biopsies().agg(["median"]).assign(Kind="Median"),
        pd.DataFrame({"Kind": ["Grand total"], "csPCa": [7]}),
    ]
    pd.concat(parts).set_index("Kind").to_csv(tmp_path / "a.csv")
    frame, report = harmonize(tmp_path / "a.csv")
    np.testing.assert_array_equal(frame, biopsies())
    assert report.frame().row.tolist() == [32, 63, 64, 65, 66]
    np.testing.assert_array_equal(read_table(tmp_path / "a.csv").frame().drop(columns="Kind"), biopsies())


@pytest.mark.parametrize(
    ("header", "unit", "cell"),
    [
        ("Volume (ml)", "ml", 30),
        ("Volume (ml)", "cc", 30),
        ("volume_mm3", "[mm³]", 30000),
        ("Volume in ml", "(mL)", 30),
    ],
)
def test_a_unit_in_the_header_and_below_it(text_file, header, unit, cell):
    path = text_file(f"Age,PSA (ng/ml),{header},PI-RADS,ISUP", f"-,ng/ml,{unit},-,", f"60,5,{cell},3,2")
    assert harmonize(path).frame.to_numpy().tolist() == [[60, 5, 30, 3, 1]]
    assert harmonize(path, mapping={"columns": {"volume": header}}).frame.volume.tolist() == [30]


def test_units_that_disagree_are_refused(text_file):
    with pytest.raises(FedbenchError, match=r"no column for volume.*'Volume \(ml\) \(mm3\)'"):
        harmonize(text_file("Age,PSA,Volume (ml),PI-RADS,ISUP", ",,mm3,,", "60,5,30,3,2"))


@pytest.mark.parametrize("unit", ["$", "U/L", "10^9/L", "°C"])
def test_any_table_may_have_a_row_of_units(text_file, unit):
    assert read_table(text_file("site,x", f",{unit}", "a,1", "b,2")).frame()[f"x ({unit})"].tolist() == [1, 2]


def test_a_first_patient_is_not_taken_for_units(text_file):
    assert read_table(text_file("genotype,dead", "CC,no", "CT,yes", "TT,no")).rows.tolist() == [2, 3, 4]


def test_the_remedy_for_equal_headers_works(text_file):
    path = text_file("Age,PSA,Volume,PI-RADS,ISUP,PSA", "60,5,30,3,2,7")
    with pytest.raises(FedbenchError, match=r"'PSA' \(column 2\), 'PSA' \(column 6\)") as refusal:
        harmonize(path)
    line = re.search(r'psa = "[^"]*"', str(refusal.value))[0]
    assert harmonize(path, mapping=text_file("[columns]", line, name="a.toml")).frame.psa.tolist() == [5]
    assert harmonize(path, mapping={"columns": {"psa": "column 6"}}).frame.psa.tolist() == [7]
    with pytest.raises(FedbenchError, match='Write "column 2" or "column 6" instead'):
        harmonize(path, mapping={"columns": {"psa": "PSA"}})


def test_columns_named_by_position_keep_their_units_and_may_be_lesions(text_file):
    path = text_file("Age,PSA,Volume (mm3),Volume (mm3),PI-RADS,PI-RADS,ISUP", "60,5,30000,40000,3,5,2")
    columns = {"volume": "column 4", "pirads": ["column 5", "column 6"]}
    assert harmonize(path, mapping={"columns": columns}).frame.to_numpy().tolist() == [[60, 5, 40, 5, 1]]


def test_the_advice_on_bad_toml_names_no_field_of_one_schema(text_file):
    with pytest.raises(FedbenchError, match=r'not TOML.*\[columns\].* field = "My header", with straight quotes'):
        read_mapping(text_file("[columns]", "stage = “Stadium”", name="a.toml"))


def patients_of(path, mapping=None, **levels):
    """As a saved model reads them: by a schema, and with no option but a mapping file."""
    fields = [Field(name, Codes(dict(zip(own, own, strict=True))), levels=own) for name, own in levels.items()]
    names = (*levels, "crp (mg/l)")
    fields.append(Field("crp (mg/l)", NumberReader(0, 10_000)))
    schema = Schema("model", tuple(fields), tuple((name,) for name in names), names, every_row=True)
    return apply_schema(path, schema, read_mapping(mapping))


@pytest.mark.parametrize(
    "lines",
    [
        ["Distal,2", "Total,3.1", "Subtotal,1.2", "Proximal,4.4"],
        ["Distal,2", "Proximal,4", "Total,6"],
        ["Total,"],
    ],
)
def test_a_level_that_is_named_like_a_total_is_a_patient(text_file, lines):
    path = text_file("gastrectomy,crp (mg/l)", *lines)
    frame, _ = patients_of(path, gastrectomy=("Distal", "Proximal", "Subtotal", "Total"))
    assert frame.gastrectomy.tolist() == [line.split(",")[0] for line in lines]


def test_a_short_table_of_words_that_all_differ_has_no_total(text_file):
    path = text_file("gastrectomy,age", "Distal,61", "Total,70", "Subtotal,55", "Proximal,66")
    assert read_table(path).rows.tolist() == [2, 3, 4, 5]


def test_a_row_of_empty_cells_is_accounted_for_and_a_blank_line_is_no_row(text_file):
    _, report = patients_of(text_file("sex,crp (mg/l)", "f,1", ",", "", "m,2", ","), sex=("f", "m"))
    assert report.frame()[["row", "reason"]].to_numpy().tolist() == [[row, "every cell is empty"] for row in (3, 6)]


@pytest.mark.parametrize(
    ("lines", "encoding", "pattern", "template", "crp"),
    [
        (["crp (mg/l);Größe", "5;170"], "cp1252", r"write `(.*)` at the top", "{}", 5),
        (["crp (mg/l);x", "1.234;2"], "utf-8", r"write `(.*)` at the top", "{}", 1.234),
        (["protein;x", "5;2"], "utf-8", r', as (.*) = "\.\.\." below', '[columns]\n{} = "protein"', 5),
        (["crp (mg/l);crp (mg/l)", "5;2"], "utf-8", r", as (.*) below", "[columns]\n{}", 5),
        (["crp (mg/l);x", "low;2"], "utf-8", r"below (\[.*\]) in", "{}\nlow = 1", 1),
    ],
)
def test_each_remedy_for_a_command_without_options_works(text_file, lines, encoding, pattern, template, crp):
    path = text_file(*lines, encoding=encoding)
    with pytest.raises(FedbenchError) as refusal:
        patients_of(path)
    assert " --" not in str(refusal.value).replace("`", "")
    mapping = text_file(template.format(re.search(pattern, str(refusal.value))[1]), name="a.toml")
    assert patients_of(path, mapping).frame["crp (mg/l)"].tolist() == [crp]


def test_a_psa_of_999_is_refused_until_it_is_settled(text_file):
    path = text_file("Age,PSA,Volume,PI-RADS,ISUP", "60,5,30,3,2", "70,999,40,5,4")
    with pytest.raises(FedbenchError, match="row 3: a PSA of 999 may be a code"):
        harmonize(path)
    for meant, psa in (("", [5]), (999, [5, 999])):
        assert harmonize(path, mapping={"values": {"psa": {"999": meant}}}).frame.psa.tolist() == psa
