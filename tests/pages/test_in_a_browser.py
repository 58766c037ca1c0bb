"""The site and each kind of report, in Chromium: at a desk, on a phone and on paper."""

import dataclasses
import html
import re
import shutil
from pathlib import Path
from urllib.parse import unquote

import pandas as pd
import pytest
from axe_playwright_python.sync_playwright import Axe

import fedbench
from fedbench.api.leaderboard import read_boards, write_site
from fedbench.report.page import Table, write_page
from perf.advise import ALIKE, hospital
from tests.outcomes.support import benchmark_of, dataset_of
from tests.runtimes.support import small

BOARDS = Path(__file__).parents[2] / "leaderboards"
MARKUP = "<img src=x onerror=alert(1)>$x$\\_&"
A4 = 718
"""Its printable width, in pixels."""
CUT_OFF = """() => [...document.querySelectorAll("main *")].filter(element => {
  const scrolls = getComputedStyle(element.closest(".scroll") ?? document.body).overflowX === "auto";
  const cued = scrolls && element.closest(".scroll").previousElementSibling.offsetHeight > 0;
  return !cued && element.getBoundingClientRect().right > innerWidth + 1;
}).map(element => element.outerHTML.slice(0, 80))"""
# A plot's text is 9 points, and its width in inches is what its least width was made from.
SMALLEST_TEXT = """() => Math.min(99, ...[...document.images].map(image =>
  image.naturalWidth ? image.width / (parseFloat(image.style.minWidth) / 80) * 9 / 72 : 0))"""


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder = tmp_path_factory.mktemp("site")
    kept = {
        "prostate": (
            "references",
            "fedavg",
            "glore",
            "shrinkage",
            "log-shrinkage",
            "fedavg-epsilon-3",
            "median",
            "cyclic",
        ),
        "metabric": ("references", "fedavg", "fedgamm"),
        "picai-phantom": ("references", "fedavg"),
        "picai": (),
    }
    for board, entries in kept.items():
        (folder / "boards" / board).mkdir(parents=True)
        for entry in entries:
            shutil.copytree(BOARDS / board / entry, folder / "boards" / board / entry)
    return write_site(read_boards(None, folder / "boards"), folder / "site").parent


@pytest.fixture(scope="module")
def reports(tmp_path_factory):
    folder, benchmark = tmp_path_factory.mktemp("reports"), small(silos=4)
    fedbench.run(benchmark, "fedavg", repeats=3, curves=True, out=folder / "run")
    fedbench.run(benchmark, "glore", repeats=3, out=folder / "other")
    fedbench.compare([folder / "run", folder / "other"], folder / "compare")
    fedbench.train(benchmark, "glore", out=folder / "study")
    fedbench.reproduce("prostate-synthetic", folder / "reproduction", repeats=2)
    hospital(60, ALIKE, 0)[0].to_csv(folder / "ours.csv", index=False)
    fedbench.advise(folder / "ours.csv", folder / "advice", cohorts="prostate-synthetic", hospital=MARKUP)
    return folder


def assert_usable(page, path):
    page.goto(path.as_uri())
    for width, media, least in ((1280, "screen", 10), (390, "screen", 9.9), (A4, "print", 7)):
        page.emulate_media(media=media)
        page.set_viewport_size({"width": width, "height": 800})
        page.evaluate("dispatchEvent(new Event('resize'))")
        assert page.evaluate(CUT_OFF) == [], (width, media)
        assert page.evaluate(SMALLEST_TEXT) >= least, (width, media)
    page.emulate_media(media="screen")
    page.set_viewport_size({"width": 390, "height": 800})
    found = Axe().run(page).response["violations"]
    assert [(one["id"], one["nodes"][0]["html"]) for one in found if one["impact"] in ("serious", "critical")] == []


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["index", "suite", "metabric", "picai", "glossary", "entries/prostate/log-shrinkage", "datasets/prostate"]
)
def test_the_sites_pages_are_usable(page, site, name):
    assert_usable(page, site / f"{name}.html")


@pytest.mark.slow
@pytest.mark.parametrize("name", ["run", "compare", "study", "reproduction", "advice"])
def test_reports_are_usable(page, reports, name):
    assert_usable(page, reports / name / "report.html")


def test_the_check_finds_what_is_cut_off(page, tmp_path):
    write_page(tmp_path / "wide.html", "Wide", [Table(pd.DataFrame([["word"] * 40]))], synthetic=False)
    page.goto((tmp_path / "wide.html").as_uri())
    page.set_viewport_size({"width": 390, "height": 800})
    page.add_style_tag(content=".scroll { overflow: hidden }")
    assert page.evaluate(CUT_OFF)


def test_every_link_leads_somewhere_and_every_page_is_reached(site):
    pages = set(site.rglob("*.html"))
    links = ((path, link) for path in pages for link in re.findall(r'<a href="([^"]*)"', path.read_text("utf-8")))
    assert {(path.parent / unquote(html.unescape(link))).resolve() for path, link in links} == pages


def test_a_board_is_sorted_filtered_and_left_by_keyboard(page, site):
    page.goto((site / "index.html").as_uri())
    page.get_by_role("link", name="prostate", exact=True).press("Enter")
    table = page.locator("table").first

    def column(number):
        return table.locator(f"td:nth-child({number})").all_inner_texts()

    ranked = sorted(column(3), key=float, reverse=True)
    for expected in (ranked, ranked[::-1]):
        table.get_by_role("button", name="mean").press("Enter")
        assert column(3) == expected
    table.get_by_role("button", name="vs local").press("Space")
    gaps = [0.0 if text == "same" else float(text.split()[0]) for text in column(6)]
    assert 0 in gaps and gaps == sorted(gaps, reverse=True)

    every_silo = page.locator("figure").last
    every_silo.get_by_label("Filter the rows").press_sequentially("noh china")
    assert [text.split()[0] for text in every_silo.locator("tbody tr:visible td:nth-child(2)").all_inner_texts()] == [
        "ch2",
        "ch1",
    ]
    page.locator("summary").first.press("Enter")
    assert "risk calculator" in page.locator("dl").first.inner_text()

    page.set_viewport_size({"width": 390, "height": 800})
    page.locator(".scroll").first.evaluate("box => box.scrollTo(900, 0)")
    assert 0 <= table.get_by_role("link", name="fedavg", exact=True).bounding_box()["x"] < 100
    table.get_by_role("link", name="fedavg", exact=True).press("Enter")
    page.wait_for_url("**/fedavg.html")
    text = page.locator("main").inner_text()
    for words in ("fedbench run prostate --method fedavg", "class FedAvg", "By hospital", "pace=", "honest learner"):
        assert words in text
    assert page.locator("polyline").count() == 2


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
