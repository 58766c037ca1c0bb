"""Each kind of report, in Chromium: at a desk, on a phone and on paper."""

import dataclasses
import html
import re

import pytest

import fedbench
from perf.advise import ALIKE, hospital
from tests.final.test_kept_network import federation
from tests.lesion.test_command import write
from tests.outcomes.support import benchmark_of, dataset_of
from tests.pages.checks import assert_usable
from tests.runtimes.support import small

MARKUP = "<img src=x onerror=alert(1)>$x$\\_&"


@pytest.fixture(scope="module")
def reports(tmp_path_factory):
    folder, benchmark = tmp_path_factory.mktemp("reports"), small(silos=4)
    fedbench.run(benchmark, "fedavg", repeats=3, curves=True, free_riders=2, out=folder / "run")
    fedbench.run(benchmark, "glore", repeats=3, references=False, out=folder / "other")
    fedbench.compare([folder / "run", folder / "other"], folder / "compare")
    fedbench.train(benchmark_of("survival"), out=folder / "study")
    fedbench.train(federation(folder, "binary")[0], out=folder / "network")
    (folder / "cases.csv").write_text("case,centre\na,X\nb,X\nc,Y\nd,Y\ne,X\n")
    fedbench.score_lesions(*write(folder), case_table=folder / "cases.csv", draws=20, out=folder / "lesions")
    fedbench.reproduce("prostate-synthetic", folder / "reproduction", repeats=2)
    hospital(60, ALIKE, 0)[0].to_csv(folder / "ours.csv", index=False)
    fedbench.advise(folder / "ours.csv", folder / "advice", cohorts="prostate-synthetic", hospital=MARKUP)
    return folder


@pytest.mark.slow
@pytest.mark.parametrize("name", ["run", "compare", "study", "network", "lesions", "reproduction", "advice"])
def test_reports_are_usable(page, reports, name):
    assert_usable(page, reports / name / "report.html", axe=name in ("study", "advice"))


@pytest.mark.slow
@pytest.mark.parametrize(("name", "sites"), [("study", {"site0", "site1", "site2"}), ("lesions", {"X", "Y"})])
def test_sorting_mixes_no_summary_among_the_sites(page, reports, name, sites):
    page.goto((reports / name / "report.html").as_uri())
    tables = page.locator("table", has=page.locator("th:first-child", has_text=re.compile("^(site|centre)"))).all()
    for table in tables:
        table.locator("th button").last.click()
        assert set(table.locator("tbody td:first-child").all_inner_texts()) == sites
    assert page.locator("tfoot").count() >= len(tables) / 2 > 0


@pytest.mark.slow
def test_a_runs_report_says_what_ran_and_its_command_gives_the_same_run(command, tmp_path):
    given = [
        "--method",
        "fedprox",
        "--repeats",
        "1",
        "--seed",
        "3",
        "--free-riders",
        "1",
        "--set",
        "mu=0.1",
        "--set",
        "rounds=2",
    ]
    command("run", "prostate-synthetic", *given, "--out", tmp_path / "run")
    text = html.unescape((tmp_path / "run/report.html").read_text("utf-8"))
    assert f"<pre>fedbench run prostate-synthetic {' '.join(given)}</pre>" in text
    assert ("departs from the board's protocol" in text, "95% intervals: blue" in text) == (True, False)


@pytest.mark.slow
def test_markup_stays_text_in_pages_and_in_latex(page, command, tmp_path):
    frames = dict(zip((MARKUP, "北京医院", "c"), benchmark_of("binary").dataset.values(), strict=True))
    benchmark = fedbench.federation(dataset_of(frames, None))
    benchmark = dataclasses.replace(benchmark, title=MARKUP).with_budget(rounds=3)
    (tmp_path / "mine.py").write_text(
        f"from fedbench.strategies import Glore\nclass Mine(Glore):\n    calculator = {MARKUP!r}\n"
    )
    fedbench.run(benchmark, tmp_path / "mine.py", repeats=2, out=tmp_path / "run")
    fedbench.train(benchmark, "glore", out=tmp_path / "study")
    for name in ("run", "study"):
        page.goto((tmp_path / name / "report.html").as_uri())
        assert MARKUP in page.locator("main").inner_text()
        assert page.locator('img[src="x"]').count() == 0
    assert "北京医院</text>" in (tmp_path / "study/validation.svg").read_text("utf-8")

    for name in (odd := "a_b&$c%", "plain"):
        fedbench.run("prostate-synthetic", "one-shot", repeats=2, references=False, out=tmp_path / name)
    assert r"a\_b\&\$c\% &" in command("compare", tmp_path / odd, tmp_path / "plain", "--format", "latex").stdout
