"""Reading each kind of outcome from a user's tables. All rows here are generated."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import fedbench
from fedbench import FedbenchError


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flags", "unused", "metric", "bounds"),
    [
        ("--label stroke --model linear", "grade bleed dose months died", "auc", (0.7, 0.9)),
        ("--label grade --outcome classes", "stroke bleed dose months died", "auc", (0.7, 0.95)),
        ("--label stroke --label bleed --outcome labels", "grade dose months died", "auc", (0.7, 0.95)),
        ("--label dose --outcome number", "grade stroke bleed months died", "rmse", (1.5, 2.6)),
        ("--time months --event died", "grade stroke bleed dose", "c_index", (0.7, 0.9)),
    ],
)
def test_from_a_file_to_scores(cohort, command, flags, unused, metric, bounds):
    cohort.drop(columns=unused.split()).to_csv("all.csv", index=False)
    for line in (f"new-benchmark mine all.csv --site site {flags}", "run mine --method glore --repeats 2 --out run"):
        done = command(*line.split())
        assert done.returncode == 0, done.stderr
    assert [column.name for column in fedbench.load("mine").all_columns] == ["age", "marker"]
    scores = pd.read_parquet("run/scores.parquet").query("method == 'glore' and arm == 'federated'")
    assert bounds[0] < scores[scores.metric == metric].value.mean() < bounds[1]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "Name the outcome's column"),
        ({"time": "months"}, "needs both"),
        ({"outcome": "survival"}, "needs both"),
        ({"time": "months", "event": "died", "label": "stroke"}, "Give either"),
        ({"time": "months", "event": "died", "outcome": "number"}, "Give either"),
        ({"time": "months", "event": "Months"}, "a column of their own"),
        ({"label": ["stroke", "bleed"]}, "need --outcome labels"),
        ({"label": "stroke", "outcome": "labels"}, "each of several columns"),
        ({"label": ["stroke", "bled"], "outcome": "labels"}, "Did you mean 'bleed'"),
        ({"label": "dose", "outcome": "numeric"}, "Did you mean 'number'"),
        ({"label": "dose", "outcome": "number", "positive": ["1"]}, "do not go with"),
        ({"label": "stroke", "classes": ["0", "1"]}, "needs --outcome classes"),
        ({"label": "grade"}, "pass --outcome classes"),
        ({"label": "dose"}, "--outcome number"),
        ({"label": "dose", "outcome": "classes"}, "pass --outcome number"),
        ({"label": "grade", "outcome": "number"}, "pass --outcome classes"),
    ],
)
def test_options_that_do_not_fit(cohort, options, message):
    cohort.to_csv("all.csv", index=False)
    with pytest.raises(FedbenchError, match=message):
        fedbench.new_benchmark("mine", "all.csv", site="site", **options)


@pytest.mark.parametrize(
    ("header", "censored", "event", "positive"),
    [
        ("died", "no", "Yes", []),
        ("Relapse Free Status", "0:Not Recurred", "1:Recurred", []),
        ("died", "0:LIVING", "1:DECEASED", []),
        ("died", "alive", "dead", ["dead"]),
        ("died", "1", "2", ["2"]),
        ("censored", "1", "0", ["0"]),
        ("status", "1:alive", "0:dead", ["0:dead"]),
    ],
)
def test_events_as_people_spell_them(cohort, make, caplog, header, censored, event, positive):
    table = cohort.assign(**{header: np.where(cohort.died, event, censored)})
    if positive:
        with pytest.raises(FedbenchError, match="with --positive"):
            make(table, "survival", event=header)
    assert make(table, "survival", event=header, positive=positive)[header].tolist() == cohort.died.tolist()
    assert f"'a': event '{event}' ({cohort.died[:80].sum()}); censored '{censored}'" in caplog.text


def test_survival_drops_unknown_rows_and_needs_no_censoring(cohort, make, caplog):
    table = cohort.assign(months=[0, "NA", *cohort.months[2:]], died=[1, 1, "", *[1] * 237])
    assert make(table, "survival").months.tolist() == [0, *cohort.months[3:]]
    assert "dropped 2 of the rows (no months or no died): 3, 4" in caplog.text
    with pytest.raises(FedbenchError, match="no patient had the event"):
        make(cohort.assign(died=0), "survival")


@pytest.mark.parametrize("form", ["%Y-%m-%d", "%d.%m.%Y", "%m/%d/%y", "%Y%m%d", "%d %b %Y", "%Y-%m-%d %H:%M"])
def test_dates_are_no_times(cohort, make, form):
    with pytest.raises(FedbenchError, match=r"date.*Give the time from the start"):
        make(cohort.assign(months=pd.date_range("2020-01-01", periods=240).strftime(form)), "survival")


@pytest.mark.parametrize(
    ("kind", "cell", "message"),
    [
        ("survival", "-3", "-3 is negative"),
        ("survival", "60+", "mark the row as censored"),
        ("number", "<5", "is a limit"),
        ("number", "35 mg", "all in one unit"),
        ("number", "pending", "is not a number"),
        ("number", "1,250", "--decimal"),
    ],
)
def test_a_cell_that_is_no_plain_number_is_named(cohort, make, kind, cell, message):
    name = "months" if kind == "survival" else "dose"
    with pytest.raises(FedbenchError, match=f"row 3, column '{name}': .*{message}"):
        make(cohort.assign(**{name: [1.5, cell, *cohort[name][2:]]}), kind)


def test_a_number_with_decimal_commas_and_gaps(cohort, make, caplog):
    written = ["?", *cohort.dose[1:].astype(str).str.replace(".", ",")]
    assert make(cohort.assign(dose=written), "number", ";").label.tolist() == cohort.dose[1:].tolist()
    assert "dropped 1 of the rows (no dose): 2" in caplog.text
    with pytest.raises(FedbenchError, match="the same 'dose'"):
        make(cohort.assign(dose=5), "number")


def test_a_number_in_another_unit_or_among_the_features_is_refused(cohort, make):
    dose = cohort.dose.mask(cohort.site == "b", cohort.dose / 7)
    with pytest.raises(FedbenchError, match=r"(?s)'dose' may be in different units.*'marker' gives 'dose' away"):
        make(cohort.assign(dose=dose, marker=dose * 1000), "number")


def test_classes_are_merged_aloud_and_counted_by_site(cohort, make, caplog):
    table = cohort.assign(grade=cohort.grade.mask(cohort.site == "b", cohort.grade.str.upper()))
    assert make(table, "classes").label.tolist() == cohort.grade.tolist()
    assert "'mild', 'MILD', which are taken as one class" in caplog.text
    assert f"'b': 'mild' ({(table.grade == 'MILD').sum()}), 'moderate'" in caplog.text
    codes = cohort.grade.map({"mild": 2, "moderate": 9, "severe": 10})
    found = make(cohort.assign(grade=codes.astype(str).mask(cohort.site == "c", codes.map("{}.0".format))), "classes")
    assert (found.label.tolist(), list(found.label.cat.categories)) == (codes.astype(str).tolist(), ["2", "9", "10"])


@pytest.mark.parametrize(
    ("usual", "odd"),
    [("0 1 2", "1 2 3"), ("low mid high", "1 2 3"), ("low mid high", "low medium high"), ("a b c", "a b c.")],
)
def test_classes_coded_differently_are_refused_until_confirmed(cohort, make, usual, odd):
    ranks = pd.Categorical(cohort.grade).codes
    table = cohort.assign(
        grade=np.where(cohort.site == "b", np.take(odd.split(), ranks), np.take(usual.split(), ranks))
    )
    with pytest.raises(FedbenchError, match=r"(?s)not be coded alike.*--class.*'b': "):
        make(table, "classes")
    every = sorted(set(table.grade), reverse=True)
    with pytest.raises(FedbenchError, match="also holds"):
        make(table, "classes", classes=every[1:])
    assert list(make(table, "classes", classes=every).label.cat.categories) == every


def test_a_class_that_is_rare_or_absent_at_a_site_is_no_doubt(cohort, make, caplog):
    cohort.loc[(cohort.site == "a") & (cohort.grade == "severe"), "grade"] = "mild"
    cohort.loc[[100, 200], "grade"] = ["fatal", "none"]
    assert make(cohort, "classes").label.tolist() == cohort.grade.tolist()
    assert "under 5 rows of 'fatal', 'none'." in caplog.text


def test_labels_have_their_own_words_and_a_site_may_lack_one(cohort, caplog):
    table = cohort[["age", "marker", "bleed"]].assign(stroke=cohort.stroke + 1)
    Path("sites").mkdir()
    table[:120].to_csv("sites/a.csv", index=False)
    table[120:].drop(columns="stroke").to_csv("sites/b.csv", index=False)
    fedbench.new_benchmark("mine", "sites", label=["stroke", "bleed"], outcome="labels", positive=["2"])
    dataset = fedbench.load("mine")
    np.testing.assert_array_equal(dataset["a"][["stroke", "bleed"]], cohort[["stroke", "bleed"]][:120])
    assert dataset["b"].bleed.tolist() == cohort.bleed[120:].dropna().tolist()
    assert dataset["b"].stroke.isna().all()
    assert f"dropped {cohort.bleed[120:].isna().sum()} of the rows (no label)" in caplog.text


def test_features_with_the_outcomes_usual_names(cohort, make):
    table = cohort.assign(time=cohort.age, event=cohort.stroke, label=cohort.marker)
    found = make(table, "survival", columns=["time", "event", "months"])
    pd.testing.assert_frame_equal(found, table[["time", "event", "months", "died"]], check_dtype=False)
    assert [column.name for column in fedbench.load("mine").all_columns] == ["time", "event"]
    with pytest.raises(FedbenchError, match=r"'label' cannot be a feature.*--ignore"):
        make(table, "number", columns=["age", "label"])


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("format_version = 3", "format_version = 4", "upgrade"),
        ("synthetic", "synthetik", "unknown field `synthetik`"),
        ('"classes"', '"number"', "takes no `classes`"),
        ('label = "grade"', "", "does not name the outcome's columns"),
        ("chunk = 100", "chunk = 0", ">= 1"),
        ('"mild",', '"mild", "MILD",', "name one twice"),
        ('"mild",', "", "'mild' is not among"),
    ],
)
def test_an_edited_definition_is_checked(cohort, make, old, new, message):
    make(cohort, "classes")
    path = Path("benchmarks/mine.toml")
    path.write_text(path.read_text().replace(old, new))
    with pytest.raises(FedbenchError, match=message):
        fedbench.load("mine")
