"""What every page does by itself, and that each of the browser's checks finds its fault."""

import numpy as np
import pandas as pd
import pytest

from fedbench.report.figures import figure, heat_map
from fedbench.report.page import Link, Picture, Table, Text, write_page
from tests.pages import checks

SITES = [f"Hospital of town {number}" for number in range(14)]


def opened(page, path, *blocks):
    write_page(path, "A page", blocks, synthetic=False)
    page.goto(path.as_uri())
    return page


def column(page, number=1):
    return page.locator(f"tr:visible td:nth-child({number})").all_inner_texts()


@pytest.fixture
def crowded(page, tmp_path):
    """A page with a wide table, a long one and a plot of long names."""
    with figure(tmp_path / "plot.svg", "Gains", (7, 3), synthetic=False) as canvas:
        heat_map(canvas.subplots(), np.ones((2, len(SITES))), ["a", "b"], SITES, (0, 2))
    wide = pd.DataFrame([["+15.51 [-1.5e-07, +1,234.5]"] * 14])
    blocks = Table(wide), Table(pd.DataFrame({"row": range(70)})), Picture(tmp_path / "plot.svg", "Of `fedavg`.")
    return opened(page, tmp_path / "page.html", *blocks)


def test_each_check_finds_its_fault_and_the_template_has_none(crowded):
    assert checks.faults_of(crowded) == {}
    crowded.add_style_tag(
        content=".cue { display: none } thead { break-inside: auto } table { font-size: 6px } "
        "td { overflow-wrap: anywhere; white-space: normal; width: 1em } .scroll { max-height: 5em }"
    )
    crowded.evaluate("""() => {
      const [image] = document.images, upright = atob(image.src.split(",")[1]).replaceAll("rotate(-45", "rotate(-0");
      image.src = `data:image/svg+xml;base64,${btoa(upright)}`;
      document.querySelector("h1").append("`");
    }""")
    assert set(checks.faults_of(crowded)) >= {
        *("cut off at 390", "hidden rows at 1280", "broken numbers at 718", "small text at 718", "headers at 718"),
        *("overprinted", "raw backticks"),
    }


def test_a_filter_says_what_it_hides_on_paper_too_and_back_does_not_part_it_from_its_rows(page, tmp_path):
    (tmp_path / "other.html").write_text("<title>Other</title>")
    names = [Link("first", "other.html"), *(f"row {number}" for number in range(20)), "total"]
    opened(page, tmp_path / "page.html", Table(pd.DataFrame({"name": names}), footer=1))
    words = page.get_by_label("Filter the rows")
    words.fill("nothing")
    assert (column(page), page.get_by_role("status").inner_text()) == (
        ["total"],
        "None of the 21 rows matches “nothing”.",
    )
    words.fill("first")
    checks.show(page, checks.A4, "print")
    assert "1 of 21 rows" in page.locator("main").inner_text() and page.evaluate(checks.HIDDEN_ROWS) == []
    page.get_by_role("link").click()
    page.wait_for_url("**/other.html")
    page.go_back()
    assert (words.input_value(), len(column(page))) in (("", 22), ("first", 2))


def test_tallies_and_results_sort_by_their_worth_and_a_footer_stays_last(page, tmp_path):
    tallies, results = ["3/8/2", "10/3/0", "", "3/10/0", "0/2/11", "99/0/0"], ["tie", "loss", "", "win", "tie", "win"]
    frame = pd.DataFrame({"vs local": tallies, "vs pooled": results})
    opened(page, tmp_path / "page.html", Table(frame, higher=list(frame), footer=1))
    page.get_by_role("button", name="vs local").click()
    assert column(page) == ["10/3/0", "3/10/0", "3/8/2", "0/2/11", "", "99/0/0"]
    page.get_by_role("button", name="vs pooled").click()
    assert column(page, 2) == ["win", "tie", "tie", "loss", "", "win"]


def test_markup_stays_text_in_code_and_in_links(page, tmp_path):
    name = '<b>"1e-07"</b>'
    cells = pd.DataFrame({"name": [Link(name, f"{name}.html"), f"`{name}`"]})
    opened(page, tmp_path / "page.html", Text(f"`{name}` {name}", {name: f"{name}.html"}), Table(cells))
    assert page.locator("b").count() == 0 and page.locator("a").all_inner_texts() == [name] * 2
    assert (page.locator("p").inner_text(), column(page)) == (f"{name} {name}", [name] * 2)
