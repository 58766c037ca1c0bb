"""The whole site, built once from some of the committed entries: crawled from its index, and opened in Chromium."""

import re
import shutil
from pathlib import Path

import pytest

import fedbench
from fedbench import datasets
from fedbench.api.leaderboard import read_boards
from fedbench.benchmarks import suites
from fedbench.report.addresses import Addresses
from fedbench.report.dataset_page import write_dataset_page
from fedbench.report.suite_tables import BEST
from tests.pages import crawling
from tests.pages.checks import assert_usable

pytestmark = pytest.mark.slow

BOARDS = Path(__file__).parents[2] / "leaderboards"
REPOSITORY = "https://example.org/someone/fedbench"
KEPT = {
    # Its best method is in the second division, where references have the names of the first's.
    "prostate": "references references_trees boosting-trees fedavg fedgamm fedrep log-shrinkage",
    # The suite's rows have other names here.
    "heart-mixed": "references references_linear fedavg fedavg-linear fedgamm-linear fedrep-linear",
    # Its sites have long names.
    "brain-age": "references fedavg fedgamm fedrep",
    "heart-sounds": "references fedavg fedpool",
    "sepsis": "references fedavg fedpool",
    "tcga-brca": "references fedavg fedavgm",
    "picai-phantom": "references fedavg",
    "picai": "",
}


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    """The folder of the boards and their site, with Sphinx's status."""
    pytest.importorskip("sphinx")
    folder = tmp_path_factory.mktemp("built").resolve()
    for board, entries in KEPT.items():
        (folder / "boards" / board).mkdir(parents=True)
        for entry in entries.split():
            shutil.copytree(BOARDS / board / entry, folder / "boards" / board / entry)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FEDBENCH_REPOSITORY", REPOSITORY)
        patch.setenv("FEDBENCH_DATA", str(folder / "empty-cache"))
        for name, suite in suites.SUITES.items():
            patch.setitem(suites.SUITES, name, suite.only(tuple(KEPT)))
        from docs.build_site import build

        return folder, build(folder / "site", folder / "boards", folder / "doctrees")


@pytest.fixture(scope="module")
def site(built):
    return built[0] / "site"


@pytest.fixture(scope="module")
def pages(site):
    return crawling.crawl(site / "index.html")


def test_every_page_is_reached_and_no_link_or_anchor_is_broken(site, pages):
    # A form leads to the search page, and the manual's index is a copy of its first page.
    assert set(site.rglob("*.html")) - set(pages) <= {site / "manual" / "search.html", site / "manual" / "index.html"}
    assert {site / "manual" / "docs" / f"{page.stem}.html" for page in (BOARDS.parent / "docs").glob("*.md")} < {*pages}
    left_out = {(site / f"{board.name}.html", "") for board in BOARDS.iterdir() if board.name not in KEPT}
    broken = crawling.broken_links(pages)
    assert {link: page for link, page in broken.items() if link not in left_out or "manual" not in page.parts} == {}


def test_every_page_leads_to_the_boards_the_manual_and_the_repository(site, pages):
    for path, page in pages.items():
        assert {site / "index.html", site / "suite.html", site / "manual/README.html"} <= dict(page.links).keys(), path
        assert f'href="{REPOSITORY}"' in page.source and "REPOSITORY_URL" not in page.source, path


def test_the_manual_builds_with_no_warning_and_nothing_is_downloaded(built, site):
    folder, status = built
    assert status == 0 and not (folder / "empty-cache").exists()
    assert "paired difference from the first" in (site / "manual/docs/reference.html").read_text("utf-8")
    assert "free-riding" in (site / "manual/docs/glossary.html").read_text("utf-8")
    assert '"docs/submitting"' in (site / "manual/searchindex.js").read_text("utf-8")


def test_each_rows_link_opens_the_entry_with_its_figures(site, pages):
    wrong, followed = crawling.misleading_rows(pages)
    assert wrong == [] and followed > 60
    formulas = [line.links["method"] for line in pages[site / "prostate.html"].lines if line.texts["method"] == "noh"]
    assert set(formulas) == {(site / "entries/prostate/references.html", "")}
    for path in site.glob("methods/*/*.html"):
        for line in (line for line in pages[path].lines if "filed as" in line.texts):
            shown = [(one.texts.get("method"), one.texts.get("mean")) for one in pages[line.links["filed as"][0]].lines]
            assert (line.texts["filed as"], line.texts["score"].split()[-1]) in shown, path


def test_the_crawl_finds_a_wrong_link(site, pages):
    (path := site / "wrong.html").write_text(
        pages[site / "prostate.html"].source.replace("/fedavg.html", "/fedrep.html").replace('id="open"', ""), "utf-8"
    )
    edited = {path: crawling.Page(path)}
    found = crawling.broken_links(edited)
    path.unlink()
    assert found.keys() == {(path, "open")}
    assert [texts["method"] for _, texts in crawling.misleading_rows(pages | edited)[0]] == ["fedavg"]


def test_the_index_the_suites_and_the_boards_agree_on_every_leader(site, pages):
    index = pages[site / "index.html"]
    leaders = {line.texts["board"]: (line.texts["best method"], line.links["best method"]) for line in index.lines}
    assert leaders["prostate"][0] == "log-shrinkage" and leaders["heart-mixed"][0] == "fedrep-linear"
    assert (leaders.pop("tcga-brca"), leaders.pop("picai")) == (("not ranked", None), ("no entry", None))
    assert not any(line.marked for line in pages[site / "tcga-brca.html"].lines)
    # With one method there is nothing to say of a lead.
    assert leaders.pop("picai-phantom")[0] == "fedavg" and not pages[site / "picai-phantom.html"].leads
    for name, leader in leaders.items():
        board = pages[site / f"{name}.html"]
        assert re.findall(r"best federated method is `(.*?)`", board.leads[0]) == [leader[0]]
        assert [(line.texts["method"], line.links["method"]) for line in board.lines if line.marked] == [leader]
    on_suites = {}
    for name, said in zip(suites.SUITES, index.leads, strict=True):
        suite = pages[site / f"{name}.html"]
        first = next(line for line in suite.lines if line.texts["rounds"])
        assert suite.leads == [said] and first.marked and said.startswith(f"`{first.texts['method']}`")
        best = (line for line in suite.lines if line.heading == BEST)
        on_suites |= {line.texts["benchmark"]: (line.texts["method"], line.links["method"]) for line in best}
    assert on_suites == leaders


def test_pages_name_their_data_their_divisions_and_their_silos(site, pages):
    def text(name):
        return pages[site / f"{name}.html"].source.partition("<main>")[2]

    for name in ("prostate", "picai", "datasets/prostate", "datasets/picai", "entries/prostate/fedavg"):
        assert " real " in text(name), name
    assert "2 divisions" in text("prostate").partition("<table")[0]
    assert "Open features and models" in text("entries/prostate/log-shrinkage").partition("<table")[0]
    assert "kr (South Korea)" in text("entries/prostate/fedavg") and ">kr<" in text("datasets/prostate")
    for words in ("worst silo", "better than alone", "Each silo weighted by its patients", "What each hospital gains"):
        assert (words in text("prostate"), words in text("picai-phantom")) == (True, False), words
    assert "Every tensor that was sent" in text("picai-phantom") and "was not at hand" in text("datasets/prostate")


@pytest.mark.parametrize(("name", "shown"), [("heart-mixed", True), ("prostate", False)])
def test_patients_rows_are_shown_only_where_the_terms_allow(site, mirror, tmp_path, name, shown):
    silo, frame = next(iter(fedbench.load(name).items()))
    write_dataset_page(tmp_path, *read_boards(name, site.parent / "boards"), datasets.card(name), Addresses([]))
    page = crawling.Page(tmp_path / "datasets" / f"{name}.html")
    (age,) = (line.texts for line in page.lines if line.texts.get("column") == "age")
    assert age.get(f"a patient at {silo}") == (f"{frame['age'].iloc[0]:g}" if shown else None)
    assert page.source.count(datasets.card(name).source) == 1 + shown


@pytest.mark.parametrize(
    ("name", "axe"),
    [
        *((name, True) for name in ("index", "suite", "entries/prostate/log-shrinkage")),
        *((name, False) for name in ("prostate", "brain-age", "picai", "methods/suite/fedrep", "datasets/prostate")),
    ],
)
def test_the_sites_pages_are_usable(page, site, name, axe):
    assert_usable(page, site / f"{name}.html", axe=axe)


def test_a_board_is_sorted_filtered_and_left_by_keyboard(page, site):
    page.goto((site / "index.html").as_uri())
    page.locator("table").get_by_role("link", name="prostate", exact=True).press("Enter")
    page.wait_for_url("**/prostate.html")
    table = page.locator("table").first

    def column(name):
        return table.locator(
            f"td:nth-child({table.locator('th').all_text_contents().index(name) + 1})"
        ).all_inner_texts()

    ranked = sorted(column("mean"), key=float, reverse=True)
    for expected in (ranked, ranked[::-1]):
        table.get_by_role("button", name="mean").press("Enter")
        assert column("mean") == expected
    table.get_by_role("button", name="vs local").press("Space")
    gaps = [0.0 if text == "same" else float(text.split()[0]) for text in column("vs local")]
    assert 0 in gaps and gaps == sorted(gaps, reverse=True)

    every_silo = page.locator("figure").last
    every_silo.get_by_label("Filter the rows").fill("noh china")
    silos = every_silo.locator("tbody tr:visible td:nth-child(2)").all_inner_texts()
    assert [text.split()[0] for text in silos] == ["ch2", "ch1"]
    page.locator("summary").first.press("Enter")
    assert "risk calculator" in page.locator("dl").first.inner_text()

    page.set_viewport_size({"width": 390, "height": 800})
    page.evaluate("dispatchEvent(new Event('resize'))")
    page.locator(".scroll").first.evaluate("box => box.scrollTo(900, 0)")
    assert 0 <= table.get_by_role("link", name="fedavg", exact=True).bounding_box()["x"] < 100
    table.get_by_role("link", name="fedavg", exact=True).press("Enter")
    page.wait_for_url("**/fedavg.html")
    text = page.locator("main").inner_text()
    for words in ("fedbench run prostate --method fedavg", "class FedAvg", "By hospital", "pace=", "honest learner"):
        assert words in text
    assert page.locator("polyline").count() == 2
