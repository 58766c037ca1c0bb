"""For MkDocs: adds the README, the files that pages link to outside `docs/`, the glossary and the API reference."""

import posixpath
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from mkdocs.structure.files import File, Files, InclusionLevel

import fedbench
from fedbench.report.glossary import TERMS

ROOT = Path(__file__).parents[1]
_LINK = re.compile(r"(?<=\]\()(?!https?:|#)([^)#]+)")
_ORIGINS: dict[str, str] = {}


def _place(origin: str) -> str:
    """Of a file of the repository, in the manual."""
    return re.sub(r"(^|/)README\.md$", r"\1index.md", origin.removeprefix("docs/"))


def _linked(origin: str, text: str) -> Iterator[str]:
    return (posixpath.normpath(posixpath.join(posixpath.dirname(origin), link)) for link in _LINK.findall(text))


def _generated() -> dict[str, str]:
    terms = sorted(TERMS.items(), key=lambda pair: pair[0].lower())
    names = [name for name in fedbench.__all__ if name != "__version__"]
    return {
        "glossary.md": "# Glossary\n\n" + "".join(f"**{term}.** {meaning}\n\n" for term, meaning in terms),
        "reference.md": "# API reference\n\n" + "".join(f"::: fedbench.{name}\n\n" for name in names),
    }


def on_files(files: Files, config: Any) -> Files:
    _ORIGINS.update({file.src_uri: f"docs/{file.src_uri}" for file in files if file.is_documentation_page()})
    waiting, seen = ["README.md", *_ORIGINS.values()], set[str]()
    while waiting:
        if (origin := waiting.pop()) in seen or not (path := ROOT / origin).is_file():
            continue
        seen.add(origin)
        if _place(origin) not in files.src_uris:
            given = {"abs_src_path": str(path), "inclusion": InclusionLevel.NOT_IN_NAV}
            files.append(File.generated(config, _place(origin), **given))
        if origin.endswith(".md"):
            _ORIGINS[_place(origin)] = origin
            waiting += _linked(origin, path.read_text("utf-8"))
    for name, text in _generated().items():
        files.append(File.generated(config, name, content=text))
    return files


def on_page_markdown(markdown: str, page: Any, **unused: Any) -> str:
    """Links are written for the repository, where the pages are also read."""
    place = page.file.src_uri
    targets = _linked(_ORIGINS.get(place, place), markdown)
    return _LINK.sub(lambda _: posixpath.relpath(_place(next(targets)), posixpath.dirname(place) or "."), markdown)
