"""Self-contained HTML pages, built from text, tables and pictures. All text is escaped."""

import base64
import functools
import mimetypes
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import quote

import jinja2
import numpy as np
import pandas as pd
from markupsafe import Markup, escape
from PIL import Image

from fedbench.report.glossary import TERMS
from fedbench.utils.files import write_text

DOTS_PER_INCH = 110
# A plot's text of 9 points is then at least 10 pixels high.
_LEAST_PIXELS_PER_INCH = 80
_LABELS = ("method", "run", "entry")
_LONGEST_WORD = 24
"""A table's cell may break a longer one, which is a hash or an address."""
_NUMBER = re.compile(r"[-+−<]?\d[\d,.]*(e[-+]\d+)?[%×]?|")
_CODE = re.compile(r"`([^`]+)`")
# Browsers may end a line at a dash that follows a letter or a digit.
_BREAKABLE_NUMBER = re.compile(r"\d[\d.]*e-\d+")


@dataclass(frozen=True)
class Heading:
    text: str
    anchor: str = ""
    """What an address names after `#` to lead here."""
    level: int = 2


@dataclass(frozen=True)
class Text:
    """A paragraph with links. As in any text of a page, what stands between backticks is shown as code."""

    text: str
    links: Mapping[str, str] = field(default_factory=dict)
    """The address to which each such span leads."""
    lead: bool = False
    """Whether it is the page's answer, which stands out."""


@dataclass(frozen=True)
class Link:
    """A table's cell that leads to an address."""

    text: str
    target: str

    def __str__(self) -> str:
        return self.text


@dataclass(frozen=True)
class Table:
    """Cells are shown as `str` gives them, so format numbers first. A click on a header sorts by that column."""

    frame: pd.DataFrame
    caption: str = ""
    higher: Collection[str] = ()
    """The columns in which more is better, and so comes first."""
    meanings: Mapping[str, str] = field(default_factory=dict)
    """The meanings of names in the table that the glossary does not have."""
    explained: bool = True
    footer: int = 0
    """The number of last rows that sum up the others, and so are neither sorted nor filtered."""
    marked: Collection[int] = ()
    """The positions of the rows that stand out."""

    @functools.cached_property
    def texts(self) -> list[set[str]]:
        """The distinct texts of each column."""
        return [set(map(str, column)) for column in self.frame.to_numpy(object).T]

    @property
    def numeric(self) -> list[bool]:
        """Whether each column holds plain numbers, which line up at the right."""
        return [all(map(_NUMBER.fullmatch, texts)) for texts in self.texts]

    @property
    def least_ems(self) -> int:
        """The table's width if lines end only at spaces, in units of the font size.

        Print shrinks the type to fit that.
        """
        columns = zip(self.frame.columns, self.texts, strict=True)
        longest = (max(map(len, " ".join([str(name), *texts]).split()), default=0) for name, texts in columns)
        return round(sum(0.65 * min(letters, _LONGEST_WORD) + 0.8 for letters in longest))

    @property
    def label(self) -> int:
        """The position of the column that names a row, and stays in view."""
        return next((place for place, name in enumerate(self.frame.columns) if name in _LABELS), 0)

    @property
    def terms(self) -> dict[str, str]:
        """The meanings of the terms in the table's headers and cells."""
        known = {**TERMS, **self.meanings} if self.explained else {}
        words = dict.fromkeys(map(str, (*self.frame.columns, *self.frame.to_numpy().ravel())))
        # Such as `net benefit at 10%` and `local (mlp)`.
        stems = (word if word in known else re.sub(r"( at|,)? \d+%$| \(.*\)$", "", word) for word in words)
        return {stem: known[stem] for stem in stems if stem in known}


@dataclass(frozen=True)
class Picture:
    """A PNG or SVG file, which is embedded in the page."""

    path: Path
    caption: str

    @property
    def data_uri(self) -> str:
        return f"data:{mimetypes.guess_type(self.path)[0]};base64,{base64.b64encode(self.path.read_bytes()).decode()}"

    @property
    def least_width(self) -> int:
        """The least width in pixels. On a narrower screen it scrolls."""
        if self.path.suffix == ".svg":
            points = re.search(rb'width="([\d.]+)pt"', self.path.read_bytes())
            return round(float(points[1]) / 72 * _LEAST_PIXELS_PER_INCH) if points else 0
        with Image.open(self.path) as image:
            return round(image.width / DOTS_PER_INCH * _LEAST_PIXELS_PER_INCH)


@dataclass(frozen=True)
class Line:
    """A small plot of one series, which takes no time to draw. A site has hundreds."""

    x: Sequence[float]
    y: Sequence[float]
    x_label: str
    y_label: str
    caption: str

    @property
    def ranges(self) -> list[tuple[float, float]]:
        return [(min(own), max(own)) for own in (self.x, self.y)]

    @property
    def points(self) -> str:
        """The curve's points in the template's box, which runs from (64, 28) to (340, 178)."""
        (left, right), (low, high) = self.ranges
        x, y = np.interp(self.x, (left, right), (64, 340)), np.interp(self.y, (low, high), (178, 28))
        return " ".join(f"{across:.1f},{down:.1f}" for across, down in zip(x, y, strict=True))


@dataclass(frozen=True)
class Code:
    text: str


@dataclass(frozen=True)
class Links:
    """Link texts, each with the relative address that it leads to."""

    targets: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Beside:
    """Blocks with a narrow picture to their right, or below them on a narrow screen."""

    blocks: Sequence["Block"]
    picture: Picture


Block = str | Text | Heading | Table | Picture | Line | Code | Links | Beside


def _address(target: str) -> str:
    """Return a relative address with its odd characters quoted, or a web address as it is."""
    path, mark, anchor = target.partition("#")
    return target if target.startswith(("https://", "http://")) else quote(path) + mark + quote(anchor)


def _prose(text: object, links: Mapping[str, str] | None = None) -> Markup:
    """Return escaped text, in which spans between backticks are code, and links if `links` has them."""
    parts = []
    for position, part in enumerate(_CODE.split(str(text))):
        shown = _BREAKABLE_NUMBER.sub(r'<span class="whole">\g<0></span>', str(escape(part)))
        if position % 2:
            shown = f"<code>{shown}</code>"
            shown = f'<a href="{escape(_address(links[part]))}">{shown}</a>' if links and part in links else shown
        parts.append(shown)
    return Markup("".join(parts))


@functools.cache
def _templates() -> jinja2.Environment:
    templates = jinja2.Environment(loader=jinja2.PackageLoader("fedbench.report"), autoescape=True, trim_blocks=True)
    templates.filters |= {"prose": _prose, "address": _address, "kind": lambda block: type(block).__name__}
    templates.tests["unbroken"] = re.compile(rf"\S{{{_LONGEST_WORD + 1}}}").search
    return templates


def menu_bar(menu: Mapping[str, str], current: str = "") -> str:
    """Return the bar at the top of every page of the site, from each item's text and address."""
    return _templates().get_template("bar.html").render(menu=menu, current=current)


def write_page(
    path: Path, title: str, blocks: Sequence[Block], *, synthetic: bool, menu: Mapping[str, str] | None = None
) -> None:
    """Write a page that works from `file://`. A plain string is a paragraph. A page of the site has a `menu`."""
    current = next((text for text, target in (menu or {}).items() if target == path.name), "")
    bar = Markup(menu_bar(menu, current)) if menu else ""
    page = _templates().get_template("page.html")
    write_text(path, page.render(title=title, blocks=blocks, synthetic=synthetic, bar=bar))
