"""One hospital's table is read just as `new-benchmark` reads it. All rows here are generated."""

import re
import tomllib
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import fedbench
from fedbench import FedbenchError, benchmarks
from fedbench.benchmarks.own import reading_of
from fedbench.importing.tables.one_site import read_site


def brought_in(table, mapping=None, defined=True, **options):
    mine = benchmarks.get("mine")
    table.to_csv("own.csv", index=False)
    reading = reading_of(mine) if defined else None
    return read_site(Path("own.csv"), mine.definition.columns, mine.outcome, reading, mapping, **options)


@pytest.mark.parametrize(
    ("kind", "label"),
    [("binary", "stroke"), ("classes", "grade"), ("labels", ""), ("number", "dose"), ("survival", "")],
)
def test_a_site_reads_its_table_as_the_benchmark_does(cohort, make, kind, label):
    expected, as_label = make(cohort, kind), cohort.rename(columns={label: "label"})
    for found in (brought_in(cohort), brought_in(as_label), brought_in(as_label, defined=False)):
        pd.testing.assert_frame_equal(found.frame.reset_index(drop=True), expected)


def test_a_site_keeps_the_definitions_words_codes_and_patients_and_its_own_gaps(cohort, make):
    table = cohort.assign(stroke=np.where(cohort.stroke, "bad", "good"), pid=cohort.index // 2)
    make(table, "binary", positive=["bad"], patient="pid", missing=["age=999", "stroke=lost"])
    table.loc[[80, 81], "stroke"], table.loc[82, "age"], table.loc[83, "marker"] = ["lost", None], 999, None
    found = brought_in(table, silo="b")
    assert (found.report.rows_read, found.report.counts()) == (240, {"site is not b": 160, "no stroke": 2})
    assert found.frame.label.tolist() == cohort.stroke[82:160].tolist()
    assert found.frame[["age", "marker"]].isna().sum().tolist() == [1, 1]
    assert found.patient_ids.tolist() == [row // 2 for row in range(78)]
    with pytest.raises(FedbenchError, match="'1' is not among 'good', 'bad'"):
        brought_in(table.assign(stroke=cohort.stroke))


def test_a_sites_doubts_come_at_once_and_a_mapping_file_settles_them(cohort, make):
    make(cohort, "binary", missing=["none"])
    rare = cohort.index % 40 == 0
    table = cohort[["age", "marker", "stroke"]].assign(patient_id=cohort.index // 2)
    table = table.assign(age=table.age.mask(rare, 999), stroke=table.stroke.astype(str).mask(rare[::-1], "TIA"))
    with pytest.raises(FedbenchError, match="There are 3 doubts") as refusal:
        brought_in(table)
    assert "--" not in str(refusal.value)
    lines = [re.search("`(.*?)`", doubt)[1] for doubt in str(refusal.value).splitlines()[1:]]
    found = brought_in(table, tomllib.loads("\n".join([*lines[:2], "[columns]", lines[2]])))
    assert (found.frame.age.isna().sum(), len(set(found.patient_ids))) == (6, 120)
    assert found.frame.label.tolist() == cohort.stroke.mask(rare[::-1], 1).tolist()
    assert (
        brought_in(table.assign(age=cohort.age, stroke=cohort.stroke), {"columns": {"patient": []}}).patient_ids is None
    )


def test_a_mapping_file_gives_headers_units_and_words(cohort, make):
    expected = make(cohort, "binary", columns=["age", "grade"])
    table = cohort.assign(Monate=cohort.age * 12, Schlag=np.where(cohort.stroke, "ja", "nein"))
    table = table.assign(grade=cohort.grade.replace("mild", "leicht"))[["Monate", "Schlag", "grade"]]
    with pytest.raises(FedbenchError, match=r'no column for age, stroke.*age = "\.\.\." below \[columns\]'):
        brought_in(table)
    mapping = {
        "columns": {"age": "Monate", "stroke": "Schlag"},
        "units": {"age": 1 / 12},
        "values": {"stroke": {"ja": "yes", "nein": 0}, "grade": {"leicht": "mild"}},
    }
    pd.testing.assert_frame_equal(brought_in(table, mapping).frame.reset_index(drop=True), expected)


def test_a_feature_in_another_stated_unit_is_not_taken(cohort, make):
    make(cohort, "binary")
    with pytest.raises(FedbenchError, match=r"no column for age.*'age \(months\)'"):
        brought_in(cohort.rename(columns={"age": "age (months)"}))


def test_a_site_may_lack_a_label(cohort, make):
    make(cohort, "labels")
    found, _, report, _ = brought_in(cohort.drop(columns="stroke"))
    assert (found.bleed.tolist(), found.stroke.count()) == (cohort.bleed.dropna().tolist(), 0)
    assert "No column for stroke" in str(report)


@pytest.mark.parametrize(("cell", "message"), [("-1", "is negative"), (">60", "is a limit")])
def test_a_site_refuses_what_is_no_time(cohort, make, cell, message):
    make(cohort, "survival")
    with pytest.raises(FedbenchError, match=message):
        brought_in(cohort.assign(months=[cell, *cohort.months[1:]]))


def test_advise_takes_a_hospitals_table_with_the_outcome_under_its_own_name(cohort, make):
    table = cohort.assign(readmitted=np.where(cohort.stroke, "yes", "no"), pid=cohort.index)
    make(table, "binary", label="readmitted", patient="pid")
    table[:80].assign(pid=table.pid // 2).to_csv("a.csv", index=False)
    with pytest.raises(FedbenchError, match="40 patients have several"):
        fedbench.advise("a.csv", cohorts="mine")
    table[:80][["age", "marker", "readmitted"]].to_csv("a.csv", index=False)
    advice = fedbench.advise("a.csv", cohorts="mine")
    assert (advice.left_out, set(advice.coefficients["term"])) == (("a",), {"intercept", "age", "marker"})
