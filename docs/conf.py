"""Sphinx builds the manual from the repository's root, so that its links also work in the files themselves."""

import os
import re
from pathlib import Path
from typing import Any

import fedbench
from fedbench.benchmarks.suites import SUITES
from fedbench.report.addresses import Addresses
from fedbench.report.glossary import TERMS
from fedbench.report.page import menu_bar

REPOSITORY = os.environ.get("FEDBENCH_REPOSITORY", "").rstrip("/") or None
"""The repository's web address. This is the one place that knows it."""
MANUAL = "manual"
"""The manual's folder in the site."""

project, html_title = "fedbench", "fedbench manual"
extensions = ["myst_parser", "sphinx.ext.autodoc"]
root_doc = "README"
include_patterns = ["*.md", "docs/*.md", "download/*.md"]
exclude_patterns = [".*", "build", "site", "runs"]
default_role = "literal"
myst_heading_anchors, myst_enable_extensions = 3, ["attrs_inline"]
autodoc_member_order, autodoc_typehints = "bysource", "none"
html_theme = "furo"
html_static_path = ["manual.css", "manual.js", str(Path(fedbench.__file__).parent / "report" / "templates" / "bar.css")]
html_css_files, html_js_files = ["bar.css", "manual.css"], ["manual.js"]
html_theme_options = {"source_edit_link": f"{REPOSITORY}/edit/main/{{filename}}"} if REPOSITORY else {}
html_copy_source = html_show_copyright = html_use_index = False

CHAPTERS = {
    "Start": "install tutorial-researcher tutorial-consortium tutorial-imaging",
    "For researchers": "suite methods encoders networks outcomes robustness submitting reproducing metrics",
    "For hospitals": "harmonize advise study deployment disclosure",
    "Imaging and data": "imaging datasets mixed-features adapters ../download/README",
    "Reference": "figures glossary api reference architecture ../CONTRIBUTING ../CHANGELOG",
}
_BOARD_LINK = re.compile(r"\]\((?:\.\./)?leaderboards/([\w-]+)/README\.md\)")


def _directive(name: str, *lines: str) -> str:
    return "\n".join([f"\n```{{{name}}}", *lines, "```\n"])


def _contents() -> str:
    return "".join(
        _directive("toctree", f":caption: {title}", ":hidden:", *(f"docs/{page}" for page in pages.split()))
        for title, pages in CHAPTERS.items()
    )


def _glossary() -> str:
    return "".join(f"\n**{term}.** {TERMS[term]}\n" for term in sorted(TERMS, key=str.lower))


def _reference() -> str:
    names = [name for name in fedbench.__all__ if name != "__version__"]
    kinds = {name: "class" if isinstance(getattr(fedbench, name), type) else "function" for name in names}
    return "".join(
        _directive("eval-rst", f".. auto{kind}:: fedbench.{name}", *["   :members:"] * (kind == "class"))
        for name, kind in kinds.items()
    )


def _site(page: str) -> Addresses:
    return Addresses(list(SUITES.values()), MANUAL, REPOSITORY).seen_from(f"{MANUAL}/{page}")


def _board_link(page: str, name: str) -> str:
    """In the repository a board is a Markdown file, and on the site it is a page outside the manual."""
    site = _site(page)
    return f"]({site.suite(SUITES[name]) if name in SUITES else site.board(name)}){{.external}}"


def _complete(app: Any, page: str, source: list[str]) -> None:
    text = _BOARD_LINK.sub(lambda link: _board_link(page, link[1]), source[0])
    text = text.replace("REPOSITORY_URL", REPOSITORY) if REPOSITORY else text
    if generate := {"README": _contents, "docs/glossary": _glossary, "docs/reference": _reference}.get(page):
        text += generate()
    source[0] = "---\norphan: true\n---\n" + text if page.startswith("download/") else text


def _add_menu(app: Any, page: str, template: str, context: dict[str, Any], doctree: Any) -> None:
    bar = menu_bar(_site(page).menu, "Glossary" if page == "docs/glossary" else "Manual")
    # The boards' plots are drawn on white, so the site has no dark theme.
    context["theme_announcement"] = f'{bar}<script>document.body.dataset.theme = "light"</script>'


def setup(app: Any) -> None:
    app.connect("source-read", _complete)
    app.connect("html-page-context", _add_menu)
