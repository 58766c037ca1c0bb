"""Reads a built site as a visitor's browser would, from its index."""

from dataclasses import dataclass, field
from html.parser import HTMLParser
from pathlib import Path
from urllib.parse import unquote, urlsplit


@dataclass
class Line:
    """A table's row: the text and the link of each cell by its column's name."""

    heading: str
    marked: bool
    texts: dict = field(default_factory=dict)
    links: dict = field(default_factory=dict)


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.path, self.links, self.anchors, self.lines, self.leads = path, [], set(), [], []
        self._heading, self._columns, self._text, self._link, self._is_lead = "", [], "", None, False
        self.source = path.read_text("utf-8")
        self.feed(self.source)

    def handle_starttag(self, tag, attributes):
        given = dict(attributes)
        self.anchors |= {given.get("id")}
        if tag in ("h2", "th", "td", "p"):
            self._text, self._link, self._is_lead = "", None, given.get("class") == "lead"
        if (address := given.get("href") or given.get("src")) and not urlsplit(address[:20]).scheme:
            file, _, anchor = address.partition("#")
            path = (self.path.parent / unquote(file.partition("?")[0])).resolve() if file else self.path
            self._link = (path, unquote(anchor))
            self.links.append(self._link)
        if tag == "thead":
            self._columns = []
        elif tag == "tr" and self._columns:
            self.lines.append(Line(self._heading, given.get("class") == "marked"))
        elif tag == "code":
            self._text += "`"

    def handle_data(self, data):
        self._text += data

    def handle_endtag(self, tag):
        if tag == "code":
            self._text += "`"
        elif tag == "h2":
            self._heading = self._text
        elif tag == "p" and self._is_lead:
            self.leads.append(self._text)
        elif tag == "th":
            self._columns.append(self._text)
        elif tag == "td" and "manual" not in self.path.parts[-3:]:
            column = self._columns[len(self.lines[-1].texts)]
            self.lines[-1].texts[column], self.lines[-1].links[column] = self._text.strip(), self._link


def crawl(index: Path):
    """Return every page that links lead to from `index`, by its path."""
    pages, waiting = {}, [index.resolve()]
    while waiting:
        if (path := waiting.pop()) not in pages and path.suffix == ".html" and path.is_file():
            pages[path] = Page(path)
            waiting += {target for target, _ in pages[path].links}
    return pages


def broken_links(pages):
    """Return the missing files and anchors, each with a page that links to it."""
    targets = {link: path for path, page in pages.items() for link in page.links}
    return {
        (target, anchor): path
        for (target, anchor), path in targets.items()
        if not target.is_file() or (anchor and target in pages and anchor not in pages[target].anchors)
    }


def misleading_rows(pages):
    """Return the rows whose link opens an entry that lacks their figures, and how many rows were followed."""
    rows = [
        (path, line, pages[link[0]])
        for path, page in pages.items()
        for line in page.lines
        if "mean" in line.texts and (link := line.links["method"])
    ]
    wrong = [(path.name, line.texts) for path, line, entry in rows if not any(_agree(line, one) for one in entry.lines)]
    return wrong, len(rows)


def _agree(line, other):
    shared = line.texts.keys() & other.texts.keys()
    return {"method", "mean"} <= shared and all(line.texts[column] == other.texts[column] for column in shared)
