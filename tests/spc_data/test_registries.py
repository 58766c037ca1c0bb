"""The fixtures are invented rows, typed from the registries' documented codes."""

import csv
import gzip
import re
import shutil
from pathlib import Path

import pandas as pd
import pytest

from fedbench import datasets
from fedbench.datasets.spc.seer import read_seer
from fedbench.datasets.spc.taiwan import read_taiwan
from fedbench.utils.errors import DataUnavailable, FedbenchError

SEER, DICTIONARY, TAIWAN = "seer-synthetic.txt", "seer-synthetic.dic", "taiwan-synthetic.csv"


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(Path(__file__).parent / "fixtures", tmp_path / "exports")


def edit(path, old, new):
    text = path.read_text()
    assert old in text
    path.write_text(text.replace(old, new, 1))


def lines_of(frame):
    return frame.to_csv(header=False, index=False).splitlines()


def test_seer_fixture(folder):
    frame, report = read_seer(folder / DICTIONARY)
    assert lines_of(frame) == [
        "67.5,female,right,<50,0,I,no,no,adenocarcinoma,yes,no,no,white,>=75000,large metro,1",
        "87.5,male,,100-149,,IV,yes,,small cell,no,yes,yes,black,<40000,remote,0",
        "57.5,male,both,,7-15,III,,yes,squamous,,,yes,other,50000-59999,medium metro,0",
        "82.5,male,central,<50,>=16,,no,yes,unspecified,no,no,no,,,,0",
    ]
    assert report.counts() == {"not a lung cancer": 1, "diagnosed before 2010": 1, "not the patient's first primary": 1}


def test_taiwan_fixture(folder):
    frame, report = read_taiwan(folder / TAIWAN, folder / "taiwan.toml")
    assert lines_of(frame.iloc[:, :12]) == [
        "62.5,male,right,<50,0,I,no,yes,adenocarcinoma,yes,no,no",
        "72.5,female,left,>=150,,IV,yes,,small cell,no,yes,yes",
        "87.5,male,,<50,>=16,III,,no,squamous,yes,no,no",
    ]
    assert lines_of(frame.iloc[:, 12:]) == [
        "mutated,negative,no,clear,moderate,24-26.9,former,current,habitual,1",
        ",,yes,no surgery,,<18.5,never,never,never,0",
        "wild type,positive,no,residual,poor,,,,former,0",
    ]
    assert list(report.counts().items()) == [
        *(("not a lung cancer", 2), ("not the patient's first primary", 1), ("the patient is listed again", 1))
    ]


def test_seer_cohort_options(folder):
    assert read_seer(folder / SEER, first_primaries_only=False).frame.label.tolist() == [1, 0, 0, 0, 0]
    assert len(read_seer(folder / SEER, first_year=2004).frame) == 5
    frame, report = read_seer(folder / SEER, min_survival=6)
    assert frame.index.tolist() == [2, 5]
    assert report.counts()["survival unknown"] == report.counts()["survived under 6 months"] == 1


def test_seer_resaved_by_a_spreadsheet_without_the_site(folder):
    rows = pd.read_csv(folder / SEER).drop(columns="Primary Site - labeled")
    rows.iloc[:, ::-1].to_csv(folder / SEER, sep=";", index=False)
    frame, report = read_seer(folder / DICTIONARY)
    assert frame.age.tolist() == [67.5, 87.5, 57.5, 47.5, 82.5]
    assert "taken to be a lung cancer" in str(report)


def test_seer_with_a_title_above_its_header(folder):
    expected = lines_of(read_seer(folder / SEER).frame)
    (folder / SEER).write_text(f"Lung cases{',' * 22}\n\n{(folder / SEER).read_text()}")
    assert lines_of(read_seer(folder / DICTIONARY).frame) == expected


def test_a_mapping_file_is_found_in_capitals(folder):
    (folder / "taiwan.toml").rename(folder / "Taiwan.TOML")
    assert len(datasets.load("spc", folder=folder)["taiwan"]) == 3


def test_seer_gzipped_with_tabs_and_no_header_and_then_truncated(folder):
    expected = lines_of(read_seer(folder / SEER).frame)
    _, *rows = csv.reader((folder / SEER).read_text().splitlines())
    (folder / SEER).unlink()
    packed = gzip.compress("".join("\t".join(row) + "\r\n" for row in rows).encode())
    (folder / "seer-synthetic.txt.gz").write_bytes(packed)
    edit(folder / DICTIONARY, "included=true", "included=false")
    edit(folder / DICTIONARY, "=comma", "=tab")
    assert lines_of(read_seer(folder / DICTIONARY).frame) == expected
    (folder / "seer-synthetic.txt.gz").write_bytes(packed[:-20])
    with pytest.raises(FedbenchError, match="truncated"):
        read_seer(folder / DICTIONARY)


def test_leading_zeros_lost_in_a_spreadsheet_are_restored(folder):
    expected = read_taiwan(folder / TAIWAN, folder / "taiwan.toml").frame
    pd.read_csv(folder / TAIWAN).to_excel(folder / "taiwan.xlsx", index=False)
    frame, report = read_taiwan(folder / "taiwan.xlsx", folder / "taiwan.toml")
    pd.testing.assert_frame_equal(frame, expected)
    assert report.counts("changed")["betel_nut: leading zeros were restored"] == 2


@pytest.mark.parametrize(
    ("name", "old", "new", "message"),
    [
        (SEER, "Not a paired site", "Middle", "row 8: 'Middle' in column 'Laterality' is not a known code"),
        (SEER, "$55,000 - $59,999", "$55,000 - $64,999", "row 5.*Median household income"),
        (SEER, ",07,", ",93,", "row 5: '93' in column 'Regional nodes positive"),
        (SEER, "Entire State),Unknown", "Entire", "row 8, has 22 cells for 23 columns.*truncated"),
        (DICTIONARY, "included=true", "included=false", "does not begin as"),
        (DICTIONARY, "[Variables]", "[Other]", "not a whole SEER.Stat dictionary"),
        (DICTIONARY, "=quotedlabels", "=numeric", "as labels"),
        (TAIWAN, ",AXX,", ",QXX,", "row 2: 'QXX' in column 'SSF6' is not a known code"),
        (TAIWAN, ",020,988,012,", ",2,988,012,", "row 3: '2' in column 'SSF1'"),
        (TAIWAN, "203005", "1", "row 2: '1' in column 'Smoking'"),
        (TAIWAN, "A03,", ",", "row 5: it has no patient ID"),
    ],
)
def test_a_fault_is_named(folder, name, old, new, message):
    edit(folder / name, old, new)
    with pytest.raises(FedbenchError, match=message):
        datasets.load("spc", folder=folder)


def test_an_unknown_seer_label_can_be_mapped(folder):
    edit(folder / SEER, "Not a paired site", "Middle")
    (folder / "seer.toml").write_text('[values.laterality]\nMiddle = "Not a paired site"')
    assert datasets.load("spc", folder=folder)["seer"].laterality.iloc[-1] == "central"


def test_taiwan_needs_later_tumours_or_a_label(folder):
    rows = pd.read_csv(folder / TAIWAN, dtype=str).iloc[[0, 1, 3]]
    rows.to_csv(folder / TAIWAN, index=False)
    with pytest.raises(FedbenchError, match="cannot tell who had a second cancer"):
        datasets.load("spc", folder=folder)
    rows.drop(columns=["Sequence number", "SSF6"]).assign(SPC=[0, 1, 0]).to_csv(folder / TAIWAN, index=False)
    loaded = datasets.load("spc", folder=folder)
    assert loaded["taiwan"].label.tolist() == [0, 1, 0]
    assert "egfr" not in loaded["taiwan"]
    assert "no values for egfr" in loaded.card.silos["taiwan"].notes[-1]


def test_taiwan_needs_the_tumours_of_other_organs(tmp_path):
    first = pd.DataFrame({"ID": range(101, 121), "Sequence number": "01", "Primary site": "C341", "Age": 60, "Sex": 1})
    rows = pd.concat([first, first[:12].assign(**{"Sequence number": "02"})], ignore_index=True)
    rows.to_csv(path := tmp_path / "taiwan.csv", index=False)
    with pytest.raises(FedbenchError, match="only lung tumours"):
        read_taiwan(path)
    rows.loc[25:, "Primary site"] = "C187"
    rows.to_csv(path, index=False)
    assert read_taiwan(path)[0].label.sum() == 12


@pytest.mark.slow
def test_generated_exports_load_back_equal_with_no_arguments(command, tmp_path, monkeypatch):
    assert command("write-registries", "--out", tmp_path / "out", "--size", 0.2, "--seed", 3).returncode == 0
    monkeypatch.setenv("FEDBENCH_SPC", str(tmp_path / "out"))
    loaded, generated = datasets.load("spc"), datasets.load("spc-synthetic", size=0.2, seed=3)
    for silo, frame in generated.items():
        pd.testing.assert_frame_equal(loaded[silo], frame)
    assert loaded.card.synthetic
    assert "Excluded 1,013 (not the patient's first primary)." in loaded.card.silos["seer"].notes


def test_exports_are_found_in_the_cache_or_asked_for(no_data, folder, tmp_path, monkeypatch):
    monkeypatch.delenv("FEDBENCH_SPC", raising=False)
    expected = tmp_path / "empty-cache" / "spc"
    with pytest.raises(DataUnavailable, match=re.escape(str(expected))):
        datasets.load("spc")
    shutil.copytree(folder, expected)
    assert datasets.load("spc").summary().patients.tolist() == [3, 4]
