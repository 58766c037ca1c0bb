"""Single codes, headers and IDs, in rows that each test invents. The meanings are typed from the code lists."""

import shutil
from pathlib import Path

import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fedbench import datasets
from fedbench.datasets.spc.seer import read_seer
from fedbench.datasets.spc.taiwan import read_taiwan
from fedbench.utils.errors import FedbenchError

TREATMENT_CODES = {
    "radiation": {"yes": "00 04 09 10", "no": "01 02 03 05 06 07", "?": "08 99"},
    "chemotherapy": {
        "yes": "01 02 03 04 05 06 07 08 09 10 11 12 13 20 21 30 31",
        "no": "00 82 83 85 87",
        "?": "86 88 99",
    },
    "surgery": {"yes": "12 33 80 90 330 900", "no": "00 000", "?": "98 99 980 990"},
}


def known(column):
    return " ".join(column.astype(object).fillna("?"))


@pytest.fixture
def taiwan(tmp_path):
    def read(columns, mapping=None, sequence="01"):
        rows = pd.DataFrame({header: cells.split() for header, cells in columns.items()})
        rows.assign(SPC=0, Age=60, Sex=1, Sequence=sequence).to_csv(tmp_path / "taiwan.csv", index=False)
        return read_taiwan(tmp_path / "taiwan.csv", mapping)

    return read


@pytest.fixture
def seer(tmp_path):
    def read(columns, table="export.txt", dictionary="export.dic"):
        rows = pd.DataFrame(columns)
        needed = {"Year of diagnosis": 2016, "Sequence number": "One primary only", "Sex": "Male"}
        needed["Age recode with <1 year olds"] = "60-64 years"
        rows = rows.assign(**{header: cell for header, cell in needed.items() if header not in rows})
        rows.to_csv(tmp_path / table, index=False)
        names = "".join(f"Var{number}Name={header}\n" for number, header in enumerate(rows, 1))
        options = "[Export Options]\nField delimiter=comma\nVariable names included=true\n"
        (tmp_path / dictionary).write_text(f"{options}[Variables]\n{names}")
        return read_seer(tmp_path / dictionary)

    return read


def tumours(folder, rows):
    (folder / "taiwan.csv").write_text("\n".join(["病歷號碼,Sequence,Site,Age,Sex", *rows]), encoding="utf-8")
    return read_taiwan(folder / "taiwan.csv")


@pytest.mark.parametrize("keep_zeros", [True, False])
@pytest.mark.parametrize(
    ("name", "header"),
    [
        *(("radiation", header) for header in ("Radiotherapy", "Radiation", "RT Status", "放射治療執行狀態")),
        *(("chemotherapy", header) for header in ("Chemo", "申報醫院化學治療")),
        *(("surgery", header) for header in ("Surgery", "申報醫院原發部位手術方式")),
    ],
)
def test_every_treatment_code(taiwan, name, header, keep_zeros):
    meanings = {code: meaning for meaning, codes in TREATMENT_CODES[name].items() for code in codes.split()}
    cells = " ".join(code if keep_zeros else str(int(code)) for code in meanings)
    assert known(taiwan({header: cells}, sequence="01" if keep_zeros else "1").frame[name]) == " ".join(
        meanings.values()
    )


@pytest.mark.parametrize(
    ("header", "cells", "sequence", "name", "expected"),
    [
        ("Radiotherapy", "00 01 09", "01", "radiation", "yes no yes"),
        ("Radiotherapy", "0 1 7", "1", "radiation", "yes no no"),
        ("RT Status", "0 1", "1", "radiation", "yes no"),
        ("Radiotherapy", "0 1 9", "01", "radiation", "no yes ?"),
        ("Radiation", "0 1 9", "1", "radiation", "no yes ?"),
        ("Radiotherapy", "Y no 是", "1", "radiation", "yes no yes"),
        ("Chemotherapy", "00 01 09", "01", "chemotherapy", "no yes yes"),
        ("Chemotherapy", "0 1 9", "01", "chemotherapy", "no yes ?"),
        ("申報醫院化學治療", "0 1 9", "1", "chemotherapy", "no yes yes"),
    ],
)
def test_registry_codes_are_told_from_zero_and_one(taiwan, header, cells, sequence, name, expected):
    assert known(taiwan({header: cells}, sequence=sequence).frame[name]) == expected


def test_reading_zero_and_one_as_no_and_yes_is_reported(taiwan):
    assert any("were read as no, yes" in reason for reason in taiwan({"Radiation": "0 1"}).report.counts("changed"))


@pytest.mark.parametrize(
    ("header", "cells", "sequence", "values", "expected"),
    [
        ("Radiotherapy", "0 1 9", "1", {"0": "yes", "1": "no", "9": "yes"}, "yes no yes"),
        ("Radiotherapy", "0 1 9", "1", {"0": "no", "1": "yes", "9": "unknown"}, "no yes ?"),
        ("Radiotherapy", "02 1", "01", {"1": "yes"}, "no yes"),
        ("RT Status", "0 1", "01", {"0": "no", "1": "yes"}, "no yes"),
        ("RT Status", "0 1 2 9", "01", {"9": "unknown"}, "yes no no ?"),
    ],
)
def test_radiation_with_two_readings_stops_until_it_is_mapped(taiwan, header, cells, sequence, values, expected):
    with pytest.raises(FedbenchError, match=rf"column '{header}'.*\[values.radiation\]"):
        taiwan({header: cells}, sequence=sequence)
    assert known(taiwan({header: cells}, {"values": {"radiation": values}}, sequence).frame.radiation) == expected


@pytest.mark.parametrize("name", ["radiation", "chemotherapy"])
def test_a_hospitals_own_one_and_two_are_not_the_registrys(taiwan, name):
    with pytest.raises(FedbenchError, match=rf"row 3: '2' in column '{name}'.*\[values.{name}\]"):
        taiwan({name: "1 2"}, sequence="1")
    assert known(taiwan({name: "1 2"}, {"values": {name: {"1": "yes", "2": "no"}}}).frame[name]) == "yes no"


def test_codes_mapped_to_zero_and_one_mean_no_and_yes(taiwan):
    frame, _ = taiwan({"RT Status": "00 01 02"}, {"values": {"radiation": {"00": 1, "01": 0}}})
    assert known(frame.radiation) == "yes no no"


def test_treatment_at_another_hospital_counts(taiwan):
    chemotherapy = {"申報醫院化學治療": "00 86 00 01 00", "外院化學治療": "01 03 00 99 99"}
    frame, report = taiwan(chemotherapy | {"Surgery": "00 00 33 99 99", "外院原發部位手術方式": "00 33 00 00 90"})
    assert known(frame.chemotherapy) == "yes yes no yes ?"
    assert known(frame.surgery) == "no yes yes ? yes"
    assert report.counts("changed")["chemotherapy: given at another hospital"] == 2


@pytest.mark.parametrize(
    ("header", "cells", "name", "expected"),
    [
        ("原發部位手術邊緣", "0 B C D E", "margin", "clear residual residual clear clear"),
        ("Grade", "A B C D 8", "differentiation", "well moderate poor undifferentiated ?"),
        ("病理分級/分化", "2 H X", "differentiation", "moderate ? ?"),
        ("Tumor size (cm)", "2.5 6 15 999", "size", "<50 50-99 >=150 ?"),
        ("Tumor size (mm)", "6 150", "size", "<50 >=150"),
        ("病理期別組合", "1A2 0IS BBB", "stage", "I 0 ?"),
        ("Pathologic Stage Group", "3B OC", "stage", "III 0"),
        ("臨床期別組合", "4A 888", "stage", "IV ?"),
        ("癌症部位特定因子 6", "AXX 999", "egfr", "mutated ?"),
        ("癌症部位特定因子7", "010 020", "alk", "positive negative"),
        ("Site-Specific Factor 1", "000 020", "nodules", "no yes"),
    ],
)
def test_the_registrys_headers_and_codes(taiwan, header, cells, name, expected):
    assert known(taiwan({header: cells}).frame[name]) == expected


def test_a_stated_unit_is_used_or_refused(taiwan):
    assert known(taiwan({"T (cm)": "6"}, {"columns": {"size": "T (cm)"}}).frame["size"]) == "50-99"
    with pytest.raises(FedbenchError, match="takes no other unit"):
        taiwan({"Survival months": "2"}, {"units": {"survival": 12}})


def test_sites_that_a_spreadsheet_made_numbers(taiwan):
    assert taiwan({"Site": "34 34.1 34,3 341 19 50.9"}).frame.index.tolist() == [2, 3, 4, 5]


def test_pathology_comes_before_the_clinic(taiwan):
    stages = {"臨床期別組合": "1A 4", "病理期別組合": "2B 888"}
    frame, _ = taiwan(stages | {"臨床分級/分化": "1 3", "病理分級/分化": "2 9"})
    assert (known(frame.stage), known(frame.differentiation)) == ("II IV", "moderate poor")


@pytest.mark.parametrize("unknown", ["9999999999", "9999999999.0", "0000000000", "0", "99999", "-1", "XXXX", "不詳"])
def test_a_placeholder_links_no_rows(tmp_path, unknown):
    strangers = [f"{unknown},01,C341,60,1", f"{unknown},01,C343,61,1", f"{unknown},02,C187,66,1"]
    frame, report = tumours(tmp_path, ["501,01,C341,50,1", "501,02,C187,55,1", "502,01,C341,70,2", *strangers])
    assert frame.label.to_dict() == {2: 1, 4: 0}
    assert report.counts() == {"not a lung cancer": 2, "no ID of its own, so a second cancer is unknown": 2}


def test_placeholders_lose_no_row_where_the_label_is_given(taiwan, seer):
    assert taiwan({"Patient ID": "9999999999 9999999999 7 7"}).frame.index.tolist() == [2, 3, 4]
    ids = ["99999999", "99999999", "00000000", "00000000", "00000009", "00000009"]
    assert seer({"Patient ID": ids}).frame.index.tolist() == [2, 3, 4, 5, 6]


def test_serial_numbers_are_patients_with_or_without_their_zeros(tmp_path):
    rows = [f"{number},01,C341,60,1" for number in (0, 1, 9, 9998, 9999, "0012")]
    frame, _ = tumours(tmp_path, [*rows, "9999,02,C187,66,1", "12,02,C187,66,1"])
    assert frame.label.tolist() == [0, 0, 0, 0, 1, 1]


def test_one_id_for_different_people_links_no_rows(tmp_path, seer):
    strangers = ["A,01,C341,60,1", "A,02,C509,66,2", "B,01,C341,40,1", "B,01,C341,70,1"]
    frame, _ = tumours(tmp_path, [*strangers, "C,01,C341,60,1"])
    assert frame.label.to_dict() == {6: 0}
    assert len(seer({"Patient ID": [5, 5, 6], "Sex": ["Male", "Female", "Male"]}).frame) == 3
    with pytest.raises(FedbenchError, match="joins several hospitals"):
        tumours(tmp_path, [f"P{number},01,C341,60,{sex}" for number in range(9) for sex in (1, 2)])


def test_ids_rounded_by_a_spreadsheet_are_refused(tmp_path):
    with pytest.raises(FedbenchError, match=r"row 2.*spreadsheet rounded"):
        tumours(tmp_path, ["1.23457E+11,01,C341,60,1", "1.23457E+11,02,C187,66,1"])


def test_a_tumour_of_unknown_order_leaves_the_label_unknown(tmp_path):
    frame, report = tumours(tmp_path, ["A,01,C341,60,1", "A,99,C187,66,1", "B,01,C341,60,1", "B,02,C187,66,1"])
    assert frame.label.to_dict() == {4: 1}
    assert report.counts()["another tumour of the patient has no sequence number"] == 1


@settings(max_examples=15, deadline=None, derandomize=True)
@given(st.lists(st.booleans(), min_size=1, max_size=6), st.lists(st.sampled_from(["01,C341", "02,C187"])), st.randoms())
def test_rows_of_unknown_patients_change_no_other_patient(tmp_path_factory, labels, strangers, random):
    labels = [True, *labels]
    rows = [f"P{number},01,C341,{5 * number},1" for number in range(len(labels))]
    rows += [f"P{number},02,C187,80,1" for number, label in enumerate(labels) if label]
    rows += [f"9999999999,{tumour},60,1" for tumour in strangers]
    random.shuffle(rows)
    assert tumours(tmp_path_factory.mktemp("rows"), rows).frame.sort_values("age").label.tolist() == labels


@pytest.mark.parametrize(
    ("header", "cells", "name", "expected"),
    [
        ("Derived EOD 2018 Stage Group Recode (2018+)", ["DMS code 90 (invalid inputs)", "4A"], "stage", "? IV"),
        ("7th Edition Stage Group Recode (2016-2017)", ["IIIA", "OCCULT", "Blank(s)"], "stage", "III 0 ?"),
        (
            "Tumor Size Over Time Recode (1988+)",
            [
                *("072", "990 (microscopic focus)", "000 (no evidence of primary tumor)", "998 (site-specific code)"),
                "Unknown or size unreasonable (includes any tumor sizes 401-989)",
            ],
            "size",
            "50-99 <50 <50 ? ?",
        ),
        (
            "Race recode (W, B, AI, API)",
            ["White", "Black", "American Indian/Alaska Native", "Asian or Pacific Islander", "Unknown"],
            "race",
            "white black other other ?",
        ),
    ],
)
def test_seer_variables_of_newer_releases(seer, header, cells, name, expected):
    assert known(seer({header: cells}).frame[name]) == expected


def test_seer_with_both_race_recodes(seer):
    frame, _ = seer({"Race recode (W, B, AI, API)": ["Black"], "Race recode (White, Black, Other)": ["Black"]})
    assert known(frame.race) == "black"


@pytest.mark.parametrize(
    ("table", "dictionary"),
    [
        *(
            ("export.csv", "export.csv.dic"),
            ("export.txt.gz", "export.txt.gz.dic"),
            ("export.csv.gz", "export.csv.dic"),
        ),
        *(("Lung.v2.TXT", "lung.v2.txt.DIC"), ("lung.v2.txt", "lung.v2.dic")),
    ],
)
def test_a_table_and_its_dictionary_find_each_other(seer, tmp_path, table, dictionary):
    (tmp_path / "lung.v1.txt").touch()
    assert known(seer({"Sex": ["Female"]}, table, dictionary).frame.sex) == "female"
    assert known(read_seer(tmp_path / table).frame.sex) == "female"


def test_a_dictionary_that_names_its_table_passes_over_others(seer, tmp_path):
    (tmp_path / "export.txt").touch()
    assert len(seer({"Sex": ["Female"]}, "export.csv", "export.csv.dic").frame) == 1


def test_a_changed_export_is_read_again_and_changes_the_digest(tmp_path):
    folder = shutil.copytree(Path(__file__).parent / "fixtures", tmp_path / "exports")
    before, table = datasets.load("spc", folder=folder), folder / "taiwan-synthetic.csv"
    rows = pd.read_csv(table, dtype=str)
    rows.assign(Radiation="0" + rows.Radiation).to_csv(table, index=False)
    after = datasets.load("spc", folder=folder)
    assert (known(before["taiwan"].radiation), known(after["taiwan"].radiation)) == ("no yes no", "yes no yes")
    assert before.digest() != after.digest()
