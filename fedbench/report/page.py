"""Self-contained HTML pages, built from text, tables and pictures. All text is escaped."""

import base64
import mimetypes
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import jinja2
import pandas as pd

from fedbench.files import write_text


@dataclass(frozen=True)
class Heading:
    text: str


@dataclass(frozen=True)
class Table:
    """Cells are shown as `str` gives them, so format numbers first. A click on a header sorts by that column."""

    frame: pd.DataFrame
    caption: str = ""


@dataclass(frozen=True)
class Picture:
    """A PNG or SVG file, which is embedded in the page."""

    path: Path
    caption: str

    @property
    def data_uri(self) -> str:
        return f"data:{mimetypes.guess_type(self.path)[0]};base64,{base64.b64encode(self.path.read_bytes()).decode()}"


@dataclass(frozen=True)
class Links:
    """Link texts, each with the relative address that it leads to."""

    targets: Mapping[str, str] = field(default_factory=dict)


Block = str | Heading | Table | Picture | Links


def write_page(path: Path, title: str, blocks: Sequence[Block], *, synthetic: bool) -> None:
    """Write a page that works from `file://`. A plain string is a paragraph."""
    templates = jinja2.Environment(loader=jinja2.PackageLoader("fedbench.report"), autoescape=True, trim_blocks=True)
    parts = [(type(block).__name__, block) for block in blocks]
    write_text(path, templates.get_template("page.html").render(title=title, parts=parts, synthetic=synthetic))
