"""What `new_benchmark` refuses and warns of. All rows here are generated."""

import logging
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import fedbench

COUNT = 300


def draw(seed=1):
    return np.random.default_rng(seed)


@pytest.fixture
def table():
    random = draw(0)
    return pd.DataFrame(
        {
            "site": np.repeat(["a", "b", "c"], COUNT // 3),
            "age": random.integers(30, 90, COUNT),
            "chol": random.normal(245, 40, COUNT).round(1),
            "y": np.tile(np.repeat([0, 1], COUNT // 6), 3),
        }
    )


@pytest.fixture
def define(caplog):
    """Makes a benchmark of a table, and returns its dataset and the warnings besides the label's mapping."""

    def make(table, **options):
        table.to_csv("all.csv", index=False)
        Path("benchmarks/mine.toml").unlink(missing_ok=True)
        caplog.clear()
        with caplog.at_level(logging.WARNING):
            fedbench.new_benchmark("mine", "all.csv", **{"label": "y", "site": "site"} | options)
        warnings = "\n".join(message for message in caplog.messages if " by site:" not in message)
        return fedbench.load("mine"), warnings

    return make


def names(dataset):
    return [column.name for column in dataset.all_columns]


def recoded(table, **codes):
    return table.assign(y=[codes[site][label] for site, label in zip(table.site, table.y, strict=True)])


def test_a_first_column_of_resections_keeps_every_patient(table, define):
    table.insert(0, "resection", draw().choice(["total", "subtotal", "partial"], COUNT))
    dataset, warnings = define(table)
    assert (pd.concat(dict(dataset)).resection.tolist(), warnings) == (table.resection.tolist(), "")


def test_a_true_total_below_total_resections_is_dropped(table, define):
    table.insert(0, "resection", draw().choice(["total", "subtotal", "partial"], COUNT))
    sums = table[["age", "chol", "y"]].agg(["sum"]).round(1).assign(resection="Total")
    dataset, warnings = define(pd.concat([table, sums]))
    assert pd.concat(dict(dataset)).resection.tolist() == table.resection.tolist()
    assert warnings.startswith("all.csv: dropped 1 of the rows (a total or an average, not a patient): 302")


def test_categories_that_differ_only_in_punctuation_are_named(table, define):
    with pytest.raises(fedbench.FedbenchError, match=r"^'smoker' has 'ex smoker\.', 'ex-smoker' as different"):
        define(table.assign(smoker=["never", "ex-smoker", "ex smoker."] * 100))
    assert define(table.assign(group=["A+", "A-", "A", "T1.5", "T15"] * 60))[1] == ""


WORDS = ("alive", "dead")


@pytest.mark.parametrize(
    ("usual", "odd", "positive", "remedy"),
    [
        (WORDS, ("0", "1"), ["dead"], {"positive": ["dead", "1"]}),
        (WORDS, ("alive", "deceased"), ["dead"], {"positive": ["dead", "deceased"]}),
        (("0", "1"), ("no", "yes"), ["1"], {"positive": []}),
        (("0", "1"), ("2", "1"), ["1"], {"negative": ["0", "2"]}),
    ],
)
def test_a_label_coded_differently_is_refused_until_it_is_explained(table, define, usual, odd, positive, remedy):
    coded = recoded(table, a=usual, b=odd, c=usual)
    with pytest.raises(fedbench.FedbenchError, match=r"(?s)not coded alike.*'b': positive"):
        define(coded, positive=positive)
    dataset, _ = define(coded, **{"positive": positive} | remedy)
    assert pd.concat(dict(dataset)).label.tolist() == table.y.tolist()


@pytest.mark.parametrize("odd", ["1", "dead."])
def test_a_label_coded_two_ways_within_a_site_is_refused(table, define, odd):
    coded = recoded(table, a=WORDS, b=WORDS, c=WORDS)
    coded.loc[60, "y"] = odd
    with pytest.raises(fedbench.FedbenchError, match=f"'{odd}' may not be negative"):
        define(coded, positive=["dead"])


@pytest.mark.parametrize(
    ("codes", "positive", "counts"),
    [
        ([WORDS, ("alive", "alive"), WORDS], "dead", [50, 0, 50]),
        ([("0", "1"), ("0.0", "1.0"), ("0", "1")], "1", [50, 50, 50]),
        ([("1", "2")] * 3, "2", [50, 50, 50]),
        ([("-", "+")] * 3, "+", [50, 50, 50]),
    ],
)
def test_labels_that_leave_no_doubt(table, define, codes, positive, counts):
    dataset, _ = define(recoded(table, **dict(zip("abc", codes, strict=True))), positive=[positive])
    assert dataset.summary()[["patients", "positive"]].to_numpy().tolist() == [[100, count] for count in counts]


def test_the_labels_mapping_is_printed_by_site(table, command):
    recoded(table, a=("no", "yes"), b=(0, 1), c=(0, 0)).to_csv("all.csv", index=False)
    printed = command("new-benchmark", "mine", "all.csv", "--site", "site", "--label", "y").stderr
    assert "'a': positive 'yes' (50); negative 'no' (50)" in printed
    assert "'c': positive none; negative '0' (100)" in printed


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("Unnamed: 0", np.arange(COUNT)),
        ("pid", draw().choice(10**6, COUNT, replace=False)),
        ("PatientID", np.arange(COUNT) // 10),
        ("Hospital no.", draw().choice(10**7, COUNT, replace=False)),
        ("x", draw().permutation(COUNT * 3)[:COUNT]),
        ("lfd", np.tile(np.arange(COUNT // 3), 3)),
        ("lfd", [0, *range(COUNT - 1)]),
        ("Fall", 1000 + np.arange(COUNT) // 2),
        ("X", np.tile(np.arange(COUNT // 2), 2)),
        ("No.", draw().choice(10**6, COUNT, replace=False)),
        ("encounterid", draw().choice(10**6, COUNT, replace=False)),
        ("ticket", np.cumsum(draw().integers(1, 10**4, COUNT))),
    ],
)
def test_identifiers_are_refused(table, define, name, values):
    table[name] = values
    with pytest.raises(fedbench.FedbenchError, match=f"'{name}' may identify patients"):
        define(table)
    assert names(define(table, ignore=[name], patient="none")[0]) == ["age", "chol"]
    assert names(define(table, keep=[name])[0]) == ["age", "chol", name]


def test_a_column_that_is_named_as_a_feature_is_not_taken_for_an_identifier(table, define):
    table["pid"] = draw().permutation(COUNT)
    assert names(define(table, columns=["age", "pid"])[0]) == ["age", "pid"]


def test_measurements_are_features_whatever_their_names(table, define):
    random = draw()
    features = {
        "age_at_index": random.integers(20, 90, COUNT),
        "Body mass index": random.normal(26, 4, COUNT).round(1),
        "Charlson index": random.integers(0, 12, COUNT),
        "Index": random.integers(0, 12, COUNT),
        "NO": random.integers(5, 100, COUNT),
        "day": random.integers(1, 150, COUNT),
        "ward_id": random.integers(1, 5, COUNT),
        "platelets": random.choice(np.arange(150_000, 400_000), COUNT, replace=False),
        "exported": 20251130,
    }
    dataset, _ = define(table.assign(**features))
    assert [column.name for column in dataset.all_columns if column.kind == "numeric"] == ["age", "chol", *features]


def test_a_column_without_a_header_is_left_out_aloud(table, define):
    dataset, warnings = define(table.reset_index(names=""))
    assert (names(dataset), warnings) == (["age", "chol"], "all.csv: column 1 has no header, and was left out.")


@pytest.mark.parametrize("form", ["{} kg", "{}%", "${}"])
def test_numbers_with_units_do_not_become_categories(table, define, form):
    with pytest.raises(fedbench.FedbenchError, match="'x' holds numbers with a unit"):
        define(table.assign(x=[form.format(number) for number in draw().integers(50, 90, COUNT)]))


def test_repeated_rows_are_refused_unless_chance_explains_them(table, define):
    with pytest.raises(fedbench.FedbenchError, match="600 of 900 rows repeat an earlier row"):
        define(pd.concat([table] * 3))
    twice = pd.concat([table, table[:30].assign(site="d")])
    with pytest.raises(fedbench.FedbenchError, match=r"row 302 of 'd'.*`--patient none`"):
        define(twice)
    assert len(define(twice, patient="none")[0]["d"]) == 30
    assert define(table.drop(columns="chol"))[1] == ""


@pytest.mark.parametrize(("name", "form"), [("patient_id", "{}"), ("Kennung", "P{:04}"), ("Fall", "{}")])
def test_repeated_ids_under_ignore_are_refused(table, define, name, form):
    table[name] = [form.format(row // 2) for row in range(COUNT)]
    with pytest.raises(fedbench.FedbenchError, match=f"^'{name}' looks like an ID.*`--patient {name}`"):
        define(table, ignore=[name])
    assert define(table, ignore=[name], patient="none")[0].patient_ids is None
    assert define(table[::2], ignore=[name, "age"])[1] == ""


def test_a_patients_rows_share_a_code(table, define):
    table["Who"] = [f"{row // 2:03}" if row % 2 else f"{row // 2}.0" for row in range(COUNT)]
    dataset, warnings = define(table, patient="who")
    assert (names(dataset), warnings) == (["age", "chol"], "")
    for site in "abc":
        assert dataset.patient_ids[site].tolist() == [row // 2 for row in range(100)]
    assert list(dataset.select("b").patient_ids) == ["b"]
    ungrouped, _ = define(table, ignore=["who"], patient="none")
    assert ungrouped.patient_ids is None
    assert ungrouped.digest() != dataset.digest()
    assert ungrouped.digest() == define(table.drop(columns="Who"))[0].digest()


def test_rows_without_an_id_and_ids_at_two_sites(table, define):
    table["pid"] = ["", "NA", "2", "2", *(f"p{row}" for row in range(4, COUNT - 1)), "P4"]
    table.loc[5, "y"] = np.nan
    with pytest.raises(fedbench.FedbenchError, match=r"1 of the values of 'pid' occur at .* the sites 'a', 'c'"):
        define(table, patient="pid")
    assert define(table.assign(pid=np.arange(COUNT) % 100), patient="pid")[0].patient_ids["c"].max() == 99
    dataset, warnings = define(table, patient="pid", keep=["pid"])
    assert dataset.patient_ids["a"].tolist() == [0, 1, 2, *range(2, 98)]
    assert "kept 2 of the rows (no pid, so each is a patient of its own): 2, 3" in warnings


@pytest.mark.parametrize(
    ("patient", "message"), [("site", "a column of their own"), ("nobody", "Unknown column"), ("few", "at least 5")]
)
def test_a_patient_column_that_cannot_be_one(table, define, patient, message):
    with pytest.raises(fedbench.FedbenchError, match=message):
        define(table.assign(few=np.arange(COUNT) % 4), patient=patient)


@pytest.mark.parametrize(
    ("name", "usual", "odd", "warning"),
    [
        ("chol", draw().normal(245, 40, COUNT), lambda x: x / 38.67, r"units: its median is 6\.\d+ at 'b', and 2"),
        ("weight", draw().normal(80, 12, COUNT), lambda x: x * 2.2, r"units: its median is 1\d\d.* at 'b'"),
        ("sex", draw().choice(["male", "female"], COUNT), lambda x: x.str[0], "'b' has 'f', 'm'"),
        ("sex", draw().integers(0, 2, COUNT), lambda x: x + 1, "coded differently"),
    ],
)
def test_a_site_with_its_own_unit_or_codes_is_refused(table, define, name, usual, odd, warning):
    table[name] = usual
    assert define(table)[1] == ""
    table[name] = table[name].mask(table.site == "b", odd(table[name]))
    with pytest.raises(fedbench.FedbenchError, match=f"^'{name}' may be .*{warning}.*`--keep {name}`"):
        define(table)
    assert define(table, keep=[name])[1] == ""


def test_one_column_under_two_names_is_named(table, define):
    rate = pd.Series(draw().integers(90, 200, COUNT))
    _, warnings = define(table.assign(max_hr=rate.where(table.site == "b"), thalach=rate.mask(table.site == "b")))
    assert "Recorded at 'b' and not at 'a', 'c': 'max_hr'." in warnings
    assert "If 'thalach' and 'max_hr' hold the same measurements" in warnings
    _, warnings = define(table.assign(chol=table.chol.mask(table.site == "c")))
    assert ("not at 'c': 'chol'" in warnings, "same measurements" in warnings) == (True, False)


@pytest.mark.parametrize("copy", [lambda x: x, lambda x: x * 1e7, lambda x: 32 - x * 1.8])
def test_a_repeated_column_is_named(table, define, copy):
    assert define(table.assign(again=copy(table.chol)))[1].startswith("'again' repeats 'chol'")


@pytest.mark.parametrize(("name", "value"), [("chol", 1e200), ("age", -65000), ("smoker", 555)])
def test_a_far_value_is_named_by_row(table, define, name, value):
    table["smoker"] = draw().integers(0, 2, COUNT)
    table.loc[105, name] = value
    with pytest.raises(fedbench.FedbenchError, match=f"^'{name}' lies mostly from") as refusal:
        define(table)
    assert f"but is {value:g} in row 107 of 'b'." in str(refusal.value)
    assert define(table, keep=[name])[0]["b"][name][5] == value


def test_a_number_beyond_floats_is_refused(table, define):
    with pytest.raises(fedbench.FedbenchError, match="row 2, column 'age': '1e999' is too large"):
        define(table.assign(age=["1e999", *table.age[1:]]))


def test_a_row_of_units_does_not_hide_columns_or_break_a_definition(table, define):
    table = table.rename(columns={"chol": "chol (mg/dl)"})
    units = pd.DataFrame({"site": [""], "age": "years", "chol (mg/dl)": "mg/dl", "y": "0/1"})
    with_units = pd.concat([units, table.astype(str)])
    assert names(define(with_units, ignore=["age"])[0]) == ["chol (mg/dl)"]
    assert names(define(with_units, columns=["Age"])[0]) == ["age (years)"]
    dataset, _ = define(with_units)
    assert names(dataset) == ["age (years)", "chol (mg/dl)"]
    definition = Path("benchmarks/mine.toml")
    definition.write_text(definition.read_text().replace("(mg/dl)", "(mg/dl) (mg/dl)"))
    assert fedbench.load("mine")["a"]["chol (mg/dl) (mg/dl)"].tolist() == table["chol (mg/dl)"][:100].tolist()


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("may_be_unknown = false", 'may_be_unknown = "false"', "column 'age' .*Expected `bool`, got `str`"),
        ('"0",', '"0", "1",', "both positive and negative"),
        ('site = "site"', 'site = "site"\npatient = "AGE"', "'age' cannot be a feature"),
    ],
)
def test_a_definition_that_contradicts_itself(table, define, old, new, message):
    define(table)
    definition = Path("benchmarks/mine.toml")
    definition.write_text(definition.read_text().replace(old, new))
    with pytest.raises(fedbench.FedbenchError, match=message):
        fedbench.load("mine")
