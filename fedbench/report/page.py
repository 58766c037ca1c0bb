"""Self-contained HTML pages, built from text, tables and pictures. All text is escaped."""

import base64
import functools
import mimetypes
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import jinja2
import numpy as np
import pandas as pd
from PIL import Image

from fedbench.report.glossary import TERMS
from fedbench.utils.files import write_text

DOTS_PER_INCH = 110
# A plot's text of 9 points is then at least 10 pixels high.
_LEAST_PIXELS_PER_INCH = 80
_LABELS = ("method", "run", "entry")


@dataclass(frozen=True)
class Heading:
    text: str


@dataclass(frozen=True)
class Table:
    """Cells are shown as `str` gives them, so format numbers first. A click on a header sorts by that column."""

    frame: pd.DataFrame
    caption: str = ""
    links: Mapping[str, str] = field(default_factory=dict)
    """The relative address to which a cell with this text leads."""
    higher: Collection[str] = ()
    """The columns in which more is better, and so comes first."""
    meanings: Mapping[str, str] = field(default_factory=dict)
    """Of names in it that the glossary does not have."""
    explained: bool = True

    @property
    def label(self) -> int:
        """The position of the column that names a row, and stays in view."""
        return next((place for place, name in enumerate(self.frame.columns) if name in _LABELS), 0)

    @property
    def terms(self) -> dict[str, str]:
        """Those in its headers and cells."""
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
        """In pixels. On a narrower screen it scrolls."""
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
        """In the template's box, which runs from (64, 28) to (340, 178)."""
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


Block = str | Heading | Table | Picture | Line | Code | Links


@functools.cache
def _template() -> jinja2.Template:
    templates = jinja2.Environment(loader=jinja2.PackageLoader("fedbench.report"), autoescape=True, trim_blocks=True)
    return templates.get_template("page.html")


def write_page(path: Path, title: str, blocks: Sequence[Block], *, synthetic: bool) -> None:
    """Write a page that works from `file://`. A plain string is a paragraph."""
    parts = [(type(block).__name__, block) for block in blocks]
    write_text(path, _template().render(title=title, parts=parts, synthetic=synthetic))
