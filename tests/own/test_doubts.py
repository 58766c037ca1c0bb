"""What cannot be read in only one way is refused, with an option that settles it. All rows here are generated."""

import re
import shlex
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import fedbench
from fedbench import FedbenchError
from fedbench.importing.tables.unknowns import codes_in

BINARY, NUMBER, SURVIVAL = "--label stroke", "--label dose --outcome number", "--time months --event died"
SOME = np.arange(240) % 15 == 0


def draw(seed=1):
    return np.random.default_rng(seed)


@pytest.fixture
def table(cohort):
    return cohort[["site", "age", "marker"]].assign(smoker=draw().choice(["never", "former", "current"], 240))


@pytest.fixture
def define(cohort, command):
    """Runs `new-benchmark` on a table with the outcome that `flags` name. Returns its rows, or its refusal."""

    def define(table, flags):
        words = shlex.split(flags)
        outcome = {name: cohort[name] for name in cohort.columns[3:] if name in words and name not in table}
        table.assign(**outcome).to_csv("all.csv", index=False)
        Path("benchmarks/mine.toml").unlink(missing_ok=True)
        done = command("new-benchmark", "mine", "all.csv", "--site", "site", *words)
        assert done.returncode in (0, 2)
        return done.stderr if done.returncode else pd.concat(dict(fedbench.load("mine")), ignore_index=True)

    return define


def remedies(refusal):
    return re.findall(r"pass `(.*?)`", refusal)


@pytest.mark.parametrize(
    ("name", "code", "flags"),
    [
        *(("age", code, BINARY) for code in (999, -99, -1, 999.9, 8888)),
        ("marker", 9, BINARY),
        ("dose", 999, NUMBER),
        ("months", 999, SURVIVAL),
        ("months", -9, SURVIVAL),
    ],
)
def test_a_code_for_unknown_is_refused_until_it_is_declared(cohort, table, define, name, code, flags):
    coded = table.assign(**{name: cohort[name].mask(SOME, code)})
    declare = remedies(define(coded, flags))[0]
    assert float(declare.removeprefix(f"--missing {name}=")) == code
    found = define(coded, f"{flags} {declare}")
    pd.testing.assert_frame_equal(found, define(table.assign(**{name: cohort[name].mask(SOME)}), flags))
    assert len(found) == (240 if name in table else 224)


def test_a_number_that_looks_like_a_code_is_confirmed_with_none(table, define):
    table.loc[7, "marker"] = 9999
    assert remedies(define(table, BINARY)) == ["--missing marker=9999", "--missing none"]
    assert define(table, f"{BINARY} --missing none").marker[7] == 9999
    assert "Did you mean 'marker'" in define(table, f"{BINARY} --missing markr=9999")


@pytest.mark.parametrize(
    ("values", "codes"),
    [
        ([*draw().integers(30, 3000, 400), *[999] * 20], [999]),
        ([*draw().normal(80, 15, 400).round(1), *[99] * 40], [99]),
        ([*draw().integers(30, 90, 300), *[99] * 8], [99]),
        ([*draw().integers(1, 6, 300), 9], [9]),
        ([*draw().integers(0, 11, 300), 997, 998, 999], [997, 998, 999]),
        ([*draw().integers(0, 11, 300), -1, -1], [-1]),
        ([*draw().integers(-1, 2, 300)], []),
        ([6, 7, 7, 7, 9] * 40, []),
        ([90, 92, 95, 96, 97, 98, 98, 99, 99, 99] * 30, []),
    ],
)
def test_codes_stand_apart_by_a_gap_a_sign_or_a_pile(values, codes):
    assert codes_in(np.array(values, float)) == codes


@given(st.integers(0, 10_000), st.sampled_from([60, 300, 3000]))
def test_sound_measurements_hold_no_code(seed, count):
    random = draw(seed)
    saturation = (100 - random.gamma(2, 1.8, count)).round().clip(max=99)
    base_excess = np.append(random.normal(-1, 3, count).round(), -9)
    others = (random.normal(78, 15, count).round(), random.lognormal(2, 1, count).round(1), random.poisson(4, count))
    assert [codes_in(values.astype(float)) for values in (saturation, base_excess, *others)] == [[]] * 5


@pytest.mark.slow
@pytest.mark.parametrize(
    ("words", "third", "flags"),
    [
        (["0", "1"], "9", "--positive 1 --negative 0"),
        (["0", "1"], "9", ""),
        (["1", "2"], "3", "--positive 2 --negative 1"),
        (["alive", "dead"], "lost to follow-up", "--positive dead"),
        (["no", "yes"], "pending", "--positive yes"),
    ],
)
@pytest.mark.parametrize("role", ["--label", "--time months --event"])
def test_an_outcome_that_is_named_neither_way_is_refused(cohort, table, define, words, third, flags, role):
    table["status"], flags = np.where(SOME, third, np.take(words, cohort.died)), f"{role} status {flags}"
    name = "label" if role == "--label" else "status"
    offered = remedies(define(table, flags))
    unknown, negative = f"--missing {shlex.quote(f'status={third}')}", f"--negative {shlex.quote(third)}"
    assert {unknown, negative} <= set(offered)
    assert define(table, f"{flags} {unknown}")[name].tolist() == cohort.died[~SOME].tolist()
    assert sum(sum(counts.values()) for counts in fedbench.load("mine").left_out.values()) == SOME.sum()
    named = define(table, f"{flags} {negative} --negative {words[0]}")
    assert named[name].tolist() == cohort.died.mask(SOME, 0).tolist()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("leak", "flags"),
    [
        (lambda rows: rows.stroke, BINARY),
        (lambda rows: np.where(rows.stroke ^ (rows.index % 80 == 0), "hospice", "home"), BINARY),
        (lambda rows: rows.stroke * 40 + draw().uniform(0, 30, 240).round(1), BINARY),
        (lambda rows: pd.Series(draw().choice(["heart", "cancer"], 240)).where(rows.died == 1), SURVIVAL),
        (lambda rows: (rows.months * 30.4).round(), SURVIVAL),
        (lambda rows: np.log(rows.dose), NUMBER),
        (lambda rows: rows.grade == "severe", "--label grade --outcome classes"),
        (lambda rows: 1 - rows.bleed, "--label stroke --label bleed --outcome labels"),
    ],
)
def test_a_column_that_gives_the_outcome_away_is_refused(cohort, table, define, leak, flags):
    table["later"] = leak(cohort)
    refusal = define(table, flags)
    assert ("'later' gives" in refusal, remedies(refusal)) == (True, ["--ignore later", "--keep later"])
    assert ["later" in define(table, f"{flags} {remedy}") for remedy in remedies(refusal)] == [False, True]


def test_a_strong_marker_or_a_level_without_events_gives_nothing_away(cohort, table, define):
    table["troponin"] = (cohort.stroke * 2.5 + draw().normal(size=240)).round(2)
    table.loc[(cohort.stroke == 0) & (table.index % 3 == 0), "smoker"] = "pipe"
    assert len(define(table, BINARY)) == 240


@pytest.mark.parametrize("name", ["start", "visit"])
def test_several_survival_rows_for_a_patient_are_refused(cohort, table, define, name):
    table = table.assign(pid=table.index + 1000, months=cohort.months, died=cohort.died)
    earlier = table[::2].assign(months=table.months / 2, died=0)
    rows = pd.concat([earlier.assign(**{name: 0}), table.assign(**{name: earlier.months if name == "start" else 1})])
    assert "Patients have several rows by 'pid'" in define(rows.fillna(0), f"{SURVIVAL} --patient pid")
    assert len(define(table, f"{SURVIVAL} --patient pid")) == 240


@pytest.mark.parametrize("entry", [lambda rows: draw().uniform(0, 20, 240).round(1), lambda rows: rows.age * 1.5])
def test_a_time_of_entry_is_refused_and_can_start_the_clock(cohort, table, define, entry):
    table = table.assign(entry=entry(cohort)).drop(columns="age")
    table["months"] = table.entry + cohort.months
    refusal = define(table, SURVIVAL)
    assert ("'entry' never exceeds" in refusal, remedies(refusal)[0]) == (True, "--start entry")
    found = define(table, f"{SURVIVAL} --start entry")
    assert ("entry" in found, found.months.tolist()) == (False, cohort.months.tolist())


def test_a_column_that_is_just_smaller_than_any_time_is_no_entry(cohort, table, define):
    assert len(define(table.assign(months=cohort.months * 30 + 200), SURVIVAL)) == 240


@pytest.mark.parametrize(("usual", "own"), [("former", "ex-smoker"), ("never", "nie")])
def test_one_sites_word_for_a_level_is_named(table, define, usual, own):
    table.loc[(table.site == "c") & (table.smoker == usual), "smoker"] = own
    refusal = define(table, BINARY)
    assert (f"'{own}' at 'c'" in refusal, f"'{usual}' at 'a', 'b'" in refusal) == (True, True)
    assert define(table, f"{BINARY} {remedies(refusal)[0]}").smoker.nunique() == 4


def test_a_level_that_one_site_lacks_or_a_sites_own_trait_is_no_doubt(table, define):
    table.loc[(table.site == "c") & (table.smoker == "former"), "smoker"] = "never"
    assert len(define(table.assign(country=np.where(table.site == "a", "NL", "DE")), BINARY)) == 240


def days(count=240):
    return pd.Series(pd.Timestamp("2018-01-01") + pd.to_timedelta(draw().integers(0, 1100, count), "D"))


@pytest.mark.parametrize("form", ["%m.%Y", "%d.%m.%Y", "%Y.%m", "%Y%m%d", "%Y%m", "%m/%Y", "%b-%y", "%Y-%m-%d %H:%M"])
def test_a_date_is_called_a_date(table, define, form):
    table["admitted"] = days().dt.strftime(form)
    refusal = define(table, BINARY)
    assert ("'admitted' holds dates" in refusal, remedies(refusal)) == (True, ["--ignore admitted"])


def test_a_spreadsheets_day_number_is_not_taken_for_a_length_of_follow_up(table, define):
    table["seen"] = (days() - pd.Timestamp("1899-12-30")).dt.days
    refusal = define(table, "--time seen --event died")
    assert ("as dates do" in refusal, remedies(refusal)) == (True, ["--keep seen"])
    assert len(define(table, "--time seen --event died --keep seen")) == 240
    assert len(define(table.assign(began=43000), "--start began --time seen --event died")) == 240


def test_a_month_that_a_spreadsheet_made_a_number_is_a_date_and_a_year_is_not(table, define):
    assert "holds dates" in define(table.assign(admitted=days().dt.strftime("%m.%Y").astype(float)), BINARY)
    years = {"year": days().dt.year, "when": (2018 + draw(2).uniform(0, 3, 240)).round(2)}
    assert define(table.assign(**years, ratio=draw(3).uniform(1, 12, 240).round(4)), BINARY).year.max() == 2021


@pytest.mark.slow
@pytest.mark.parametrize(
    "form", ["%Y-%m-%d", "%d.%m.%Y", "%m/%d/%Y", "%d/%m/%y", "%Y%m%d", "%d %b %Y", "%Y-%m-%d %H:%M"]
)
def test_survival_as_two_dates(cohort, table, define, form):
    lengths = (cohort.months * 30).round()
    table["diagnosed"], table["seen"] = (
        days().dt.strftime(form),
        (days() + pd.to_timedelta(lengths, "D")).dt.strftime(form),
    )
    table.loc[0, "diagnosed"] = None
    assert remedies(define(table, "--time seen --event died --ignore diagnosed")) == ["--start COLUMN"]
    found = define(table, "--start diagnosed --time seen --event died")
    assert (found.seen.tolist(), "diagnosed" in found) == (lengths[1:].tolist(), False)


@pytest.mark.parametrize(
    ("starts", "ends", "message"),
    [
        (["01/02/2019", "03/01/2019"], ["05/06/2020", "07/08/2020"], "its day or its month first"),
        (["2019-01-01", "2019-03"], ["2020-01-01", "2020-02-01"], "row 3, column 'diagnosed'.*not a whole date"),
        (["2019-01-01", "2021-03-01"], ["2020-01-01", "2020-02-01"], "row 3.*since 'diagnosed' -394 is negative"),
    ],
)
def test_two_dates_that_leave_a_doubt(table, define, starts, ends, message):
    table = table.assign(diagnosed=starts * 120, seen=ends * 120)
    assert re.search(message, define(table, "--start diagnosed --time seen --event died"))


def test_all_doubts_come_at_once_and_their_first_remedies_settle_them(cohort, table, define):
    table = table.assign(
        age=table.age.mask(SOME, 999),
        copy=cohort.stroke,
        admitted=days().dt.strftime("%m.%Y"),
        crp=["not done", *draw().gamma(2, 3, 239).round(1)],
        weight=draw(4).normal(80, 10, 240).round() * np.where(table.site == "b", 2.2, 1),
        stroke=cohort.stroke.mask(table.index % 50 == 1, 9),
        site=table.site.mask(table.index > 236, "tiny"),
    )
    head, *doubts = define(table, BINARY).strip().split("\n- ")
    assert (head, len(doubts)) == ("fedbench: There are 7 doubts to settle.", 7)
    answers = [remedies(doubt)[-1 if "is not among" in doubt else 0] for doubt in doubts]
    found = define(table, " ".join([BINARY, *answers]))
    assert (list(found), len(found)) == (["age", "marker", "smoker", "crp", "weight", "label"], 232)
    assert fedbench.load("mine").left_out[""] == {"no site": 3}


def test_a_remedy_spells_out_a_cells_control_characters(table, define):
    table.loc[0, "site"] = "\x1b[32ma"
    assert remedies(define(table, BINARY)) == [r"--missing $'site=\x1b[32ma'"]


def test_features_are_checked_even_if_the_outcome_cannot_be_read(cohort, table, define):
    table = table.assign(age=table.age.mask(SOME, 999), stroke=np.where(cohort.stroke, "bad", "good"))
    assert re.search(r"(?s)2 doubts.*Say which are positive.*'age' is 999", define(table, BINARY))


def test_data_that_changes_after_its_definition_is_checked_again(cohort, table, define):
    define(table.assign(age=table.age.mask(table.index == 1)), BINARY)
    table.assign(age=table.age.mask(SOME, 999), stroke=cohort.stroke).to_csv("all.csv", index=False)
    with pytest.raises(FedbenchError, match=r"'age' is 999.*in mine\.toml") as refusal:
        fedbench.load("mine")
    path = Path("benchmarks/mine.toml")
    path.write_text(path.read_text().replace("missing = []", re.search("`(.*?)`", str(refusal.value))[1]))
    assert sum(frame.age.isna().sum() for frame in fedbench.load("mine").values()) == SOME.sum()


def test_a_workbook_with_a_sheet_for_each_site(cohort, table, define, caplog):
    expected = define(table, BINARY)
    table["stroke"] = cohort.stroke

    def save(change=lambda site, rows: rows):
        with pd.ExcelWriter("all.xlsx") as book:
            pd.DataFrame({"column": ["age"], "meaning": ["in years"]}).to_excel(book, sheet_name="Notes", index=False)
            for site, rows in table.groupby("site"):
                change(site, rows.drop(columns="site")).to_excel(book, sheet_name=site, index=False)

    save()
    fedbench.new_benchmark("book", "all.xlsx", label="stroke")
    assert list(fedbench.load("book")) == ["a", "b", "c"]
    pd.testing.assert_frame_equal(pd.concat(dict(fedbench.load("book")), ignore_index=True), expected)
    assert "not read: 'Notes'" in caplog.text
    with pytest.raises(FedbenchError, match="If each is a site, leave out --site"):
        fedbench.new_benchmark("other", "all.xlsx", label="stroke", site="site")
    for change, message in [
        (lambda site, rows: rows.rename(columns={"stroke": "strok"}) if site == "c" else rows, "sheet 'c' 'stroke'"),
        (lambda site, rows: rows[:3] if site == "c" else rows, r"'c' has 3\..*remove all.xlsx, sheet 'c'"),
    ]:
        save(change)
        with pytest.raises(FedbenchError, match=message):
            fedbench.new_benchmark("other", "all.xlsx", label="stroke")


def test_a_few_bands_among_numbers_are_categories(table, define):
    nodes = draw().choice(["0", "0", "0", "1", "2-3", "4+"], 240)
    assert define(table.assign(nodes=nodes), BINARY).nodes.tolist() == nodes.tolist()
