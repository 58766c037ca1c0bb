"""Formats, layouts, damage and limits. All rows here are invented."""

import datetime
import gzip
import zipfile

import numpy as np
import pandas as pd
import pytest
import rdata
from hypothesis import given
from hypothesis import strategies as st

from fedbench.importing.biopsies import harmonize
from fedbench.reading import sources
from fedbench.reading.table import read_table
from fedbench.utils.errors import FedbenchError

HEADER = ["Age", "PSA", "Volume", "PI-RADS", "csPCa"]
ROWS = [[50, 4.1, 30, 2, 0], [61, 1.234, 41.5, 4, 1]]
FRAME = pd.DataFrame(ROWS, columns=HEADER)
PLAIN = FRAME.rename(columns={"PI-RADS": "PIRADS"})
LINES = FRAME.to_csv(index=False).splitlines()


def rows_of(path, **options):
    return harmonize(path, **options).frame.to_numpy().tolist()


WRITERS = {
    "a.csv": lambda path: FRAME.to_csv(path, sep=";", decimal=",", encoding="utf-8-sig", lineterminator="\r\n"),
    "a.TSV": lambda path: FRAME.to_csv(path, sep="\t", quoting=1),
    "a.csv.gz": FRAME.to_csv,
    "a.xlsx": lambda path: FRAME.to_excel(path, startrow=2, startcol=1),
    "a.parquet": FRAME.astype({"PSA": "float32", "csPCa": bool}).to_parquet,
    "a.sav": lambda path: pytest.importorskip("pyreadstat").write_sav(PLAIN, path),
    "a.dta": lambda path: pytest.importorskip("pyreadstat") and PLAIN.astype({"PSA": "float32"}).to_stata(path),
    "a.xpt": lambda path: pytest.importorskip("pyreadstat").write_xport(PLAIN, path),
    "a.rds": lambda path: rdata.write_rds(path, PLAIN),
}


@pytest.mark.parametrize("name", WRITERS)
def test_every_format_gives_the_same_rows_and_names_its_damage(tmp_path, name):
    path = tmp_path / name
    WRITERS[name](path)
    assert rows_of(path) == ROWS
    path.write_bytes(path.read_bytes()[:25])
    with pytest.raises(FedbenchError, match=r"truncated|cannot be read as|no column for|stray quote"):
        harmonize(path)


def test_spss_codes_are_read_by_their_labels_where_those_mean_something(tmp_path):
    frame = PLAIN.assign(csPCa=[2, 1])
    labels = {"csPCa": {1: "Yes", 2: "No"}, "PIRADS": {2: "unlikely", 4: "likely"}}
    pytest.importorskip("pyreadstat").write_sav(frame, tmp_path / "a.sav", variable_value_labels=labels)
    assert rows_of(tmp_path / "a.sav") == ROWS
    assert read_table(tmp_path / "a.sav").frame().csPCa.tolist() == ["No", "Yes"]


@pytest.mark.parametrize(("writer", "name"), [("write_sav", "a.sav"), ("write_dta", "a.dta")])
def test_a_scale_that_is_labelled_at_some_points_is_a_number(tmp_path, writer, name):
    cycle = {"pain": range(11), "mood": [1, 2, 3], "age": [*range(50, 60), 97], "race": range(1, 6)}
    frame = pd.DataFrame({column: np.resize(list(values), 33) for column, values in cycle.items()})
    labels = {
        "pain": {0: "no pain", 10: "worst pain"},
        "mood": {1: "low", 3: "high"},
        "age": {97: "refused"},
        "race": {1: "white", 2: "black", 3: "asian", 4: "other"},
    }
    getattr(pytest.importorskip("pyreadstat"), writer)(frame, tmp_path / name, variable_value_labels=labels)
    table = read_table(tmp_path / name)
    assert [table.column(place).tolist() for place in (0, 1)] == [frame.pain.tolist(), frame.mood.tolist()]
    assert table.column(3).tolist()[:5] == ["white", "black", "asian", "other", "5"]
    with pytest.raises(FedbenchError, match="'refused' is not a number"):
        table.column(2)


def test_the_factors_and_gaps_of_an_r_data_frame(tmp_path):
    columns = {"stage": pd.Categorical(["II", "III", "I"]), "nodes": pd.array([1, 2, None]), "ill": [True, False, True]}
    rdata.write_rds(tmp_path / "a.rds", pd.DataFrame(columns))
    found = read_table(tmp_path / "a.rds").frame().fillna({"nodes": -1})
    assert found.to_numpy().tolist() == [["II", 1, "true"], ["III", 2, "false"], ["I", -1, "true"]]
    rdata.write_rds(tmp_path / "b.rds", np.arange(3.0))
    with pytest.raises(FedbenchError, match="holds no data frame"):
        read_table(tmp_path / "b.rds")


@pytest.mark.parametrize("separator", [",", ";"])
@pytest.mark.parametrize(("opening", "closing"), [((1, 2), (7, 2)), ((3, 0), (4, 0)), ((2, 2), (5, 0))])
def test_two_stray_quotes_do_not_swallow_the_rows_between(text_file, separator, opening, closing):
    rows = [["north", str(age), "ok"] for age in range(50, 60)]
    rows[opening[0]][opening[1]] = '"big'
    rows[closing[0]][closing[1]] = 'about 2"'
    path = text_file(*(separator.join(row) for row in [["site", "age", "remark"], *rows]))
    with pytest.raises(FedbenchError, match=f"stray.*lines {opening[0] + 2} and {closing[0] + 2}"):
        read_table(path)


def test_a_remark_of_several_lines_is_one_cell(text_file):
    path = text_file("site,age,sex,remark", 'a,50,f,"seen twice,', "then moved", 'away, to Rome"', "b,60,m,ok")
    assert read_table(path).frame().age.tolist() == [50, 60]


def test_what_surrounds_the_table_is_set_aside_and_reported(text_file):
    below = ["", LINES[0], "Total,5.3,71.5,6,1", "* PSA before biopsy,,,,", ",,,,"]
    path = text_file("Biopsies of 2024", "Exported by,someone", "", LINES[0], ",-,-,,", LINES[1], " ", LINES[2], *below)
    frame, report = harmonize(path)
    assert frame.to_numpy().tolist() == ROWS
    assert frame.index.tolist() == [6, 8]
    assert report.frame().row.tolist() == [5, 10, 11, 12]
    assert read_table(path).frame().to_numpy().tolist() == ROWS


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        ([*LINES, "70,5,6,30,3,1"], "row 4, has 6 cells for 5 columns"),
        ([*LINES, '70,"5,30,3,1', *LINES[1:]], "row 4, has a stray or unclosed quote"),
        ([LINES[0], ",free,by MRI,,", *LINES[1:]], "second row of headers"),
        (LINES[:1], "no rows of data"),
        (LINES[1:], "no column for age"),
        ([""], "holds no table"),
    ],
)
def test_broken_text_is_refused(text_file, lines, message):
    with pytest.raises(FedbenchError, match=message):
        harmonize(text_file(*lines))


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_another_encoding_must_be_named(text_file, encoding):
    path = text_file(LINES[0].replace("Volume", "Volume (cm³)"), *LINES[1:], encoding=encoding)
    with pytest.raises(FedbenchError, match="--encoding"):
        harmonize(path)
    assert rows_of(path, encoding=encoding) == ROWS


def test_the_sheet_is_found_but_never_guessed(workbook):
    assert rows_of(workbook(Notes=[["Age", "in years"]], Empty=[], Data=[HEADER, *ROWS])) == ROWS
    path = workbook(First=[HEADER, *ROWS], Second=[[*HEADER, "ISUP"], ROWS[1]])
    for read, message in ((harmonize, "`--sheet Second`"), (read_table, "a table in each of the sheets")):
        with pytest.raises(FedbenchError, match=message):
            read(path)
    assert rows_of(path, sheet="Second") == ROWS[1:]


def test_merged_cells_and_dates_in_a_workbook(workbook):
    def merge(sheet):
        for column in "BCDE":
            sheet.merge_cells(f"{column}3:{column}4")

    rows = [["ID", *HEADER], [7, 50, 4.1, 30, 2, 0], [None] * 4 + [5, 1], [8, 60, datetime.date(2024, 5, 4), 30, 2, 0]]
    frame, report = harmonize(workbook(merge, Data=[[], *([None, *row] for row in rows)]))
    assert frame.to_numpy().tolist() == [[50, 4.1, 30, 5, 1]]
    assert "is a date, perhaps made by a spreadsheet from what was typed): row 5" in str(report)


def test_files_past_the_limits_are_refused_unread(tmp_path, workbook, monkeypatch):
    with (tmp_path / "huge.csv").open("wb") as file:
        file.truncate(sources.MAX_BYTES + 1)
    with pytest.raises(FedbenchError, match="is more than the limit of 1,024 MiB"):
        harmonize(tmp_path / "huge.csv")
    with pytest.raises(FedbenchError, match="100,000 rows of 600 columns"):
        harmonize(workbook(lambda sheet: (sheet.cell(2, 600, "x"), sheet.cell(100_000, 1, "x")), Data=[HEADER, *ROWS]))

    monkeypatch.setattr(sources, "MAX_BYTES", 100_000)
    with zipfile.ZipFile(workbook(Data=[HEADER, *ROWS]), "a", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("xl/padding.xml", " " * 200_000)
    (tmp_path / "a.csv.gz").write_bytes(gzip.compress(b" " * 200_000))
    for name in ("hospital.xlsx", "a.csv.gz"):
        with pytest.raises(FedbenchError, match="unpacks to more than the limit"):
            harmonize(tmp_path / name)

    monkeypatch.setattr(sources, "MAX_ROWS", 1)
    for name in ("a.csv", "a.parquet"):
        WRITERS[name](tmp_path / name)
        with pytest.raises(FedbenchError, match="the limit is 1 rows"):
            harmonize(tmp_path / name)


def test_formatting_far_from_the_table_does_not_count_against_the_limit(workbook):
    def paint(sheet):
        sheet["XFD1048576"].number_format = "0.00"

    assert rows_of(workbook(paint, Data=[HEADER, *ROWS])) == ROWS


def test_any_table_keeps_text_and_reads_numbers(text_file):
    path = text_file("My study", "", "site;dose;note;code", "007;1,5;=1+1;NA", "NA;n/a;<b>;2", "7;1,234;;3")
    frame = read_table(path).frame(text=["site"])
    assert frame.index.tolist() == [4, 5, 6]
    assert frame.site.tolist() == ["007", "NA", "7"]
    assert frame.note.dropna().tolist() == ["=1+1", "<b>"]
    np.testing.assert_array_equal(frame[["dose", "code"]], [[1.5, np.nan], [np.nan, 2], [1.234, 3]])


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        (["a;b", "1;1,234", "2;5"], "row 2, column 'b'.*may be 1234 or 1.234"),
        (["a;b", "1;2", "2;3", "3;about 4"], "row 4, column 'b': 'about 4' is not a number"),
        (["a;a", "1;2"], "two columns named 'a'"),
        (["1;2", "3;4"], "no header"),
    ],
)
def test_any_table_refuses_what_is_unclear(text_file, lines, message):
    with pytest.raises(FedbenchError, match=message):
        read_table(text_file(*lines)).frame()


@given(
    st.lists(st.floats(0.001, 5000), min_size=1, max_size=8),
    st.sampled_from([(",", "."), (";", ","), ("\t", ","), ("\t", "."), (",", ",")]),
)
def test_numbers_come_back_exactly_in_every_notation(tmp_path_factory, values, notation):
    path = tmp_path_factory.mktemp("numbers") / "a.csv"
    frame = pd.DataFrame({"age": 60, "psa": values, "volume": 30.5, "pirads": 3, "label": 1})
    frame.to_csv(path, sep=notation[0], decimal=notation[1], index=False)
    assert harmonize(path).frame.psa.tolist() == values
    assert read_table(path).frame().psa.tolist() == values
