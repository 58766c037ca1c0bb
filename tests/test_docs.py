"""The manual names only commands, flags, files and API that exist. Its quick examples are run."""

import itertools
import re
import runpy
import shlex
from pathlib import Path

import pytest

import fedbench
from fedbench import strategies
from fedbench.cli import build_parser

ROOT = Path(__file__).parents[1]
PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), *ROOT.glob("download/*.md")]
RUNNABLE_PAGES = ["README.md", *(f"docs/{name}.md" for name in ("methods", "datasets", "api", "outcomes", "networks"))]
OPTION = re.compile(r"--[a-z][a-z-]*")


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text("utf-8"), re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_commands_parse_and_links_lead_somewhere(page):
    parser = build_parser()
    for line in "".join(blocks(page, "sh")).replace("\\\n", " ").splitlines():
        if line.startswith("fedbench "):
            words = itertools.takewhile(lambda word: word[:1] not in (">", "|", "&"), shlex.split(line, comments=True))
            assert parser.parse_args(list(words)[1:]).main
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        path = page.parent / (target or page.name)
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text("utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


def test_the_api_page_lists_exactly_the_public_names():
    rows = re.findall(r"^\| (`.*?) \|", (ROOT / "docs/api.md").read_text("utf-8").split("## Modules")[0], re.MULTILINE)
    assert sorted(re.findall(r"`(\w+)", " ".join(rows))) == sorted(fedbench.__all__)


def test_info_gives_a_methods_departures_from_its_paper():
    assert "Here they take turns by round" in " ".join(fedbench.info("apfl").split())
    assert "FedAvg(" not in fedbench.info("fedavg")


def test_the_manual_names_every_method_and_only_real_options():
    listed = (ROOT / "docs/methods.md").read_text("utf-8").split("## Built-in methods")[1]
    assert [name for name in strategies.summaries() if strategies.is_shipped(name) and f"`{name}`" not in listed] == []
    (commands,) = (action.choices for action in build_parser()._actions if action.choices)
    real = set(OPTION.findall(" ".join(command.format_help() for command in commands.values())))
    for page in ROOT.glob("docs/*.md"):
        quoted = re.findall(r"(?<![`\w])`((?:--|fedbench )[^`]*)`", page.read_text("utf-8"))
        assert set(OPTION.findall(" ".join(quoted))) - real == set(), page.name


def test_the_readme_links_every_page():
    readme = (ROOT / "README.md").read_text("utf-8")
    assert [page.name for page in ROOT.glob("docs/*.md") if f"(docs/{page.name})" not in readme] == []


@pytest.mark.slow
@pytest.mark.parametrize("page", RUNNABLE_PAGES)
def test_python_blocks_run(page, mirror, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    Path("page.py").write_text("\n".join(blocks(ROOT / page, "python")), "utf-8")
    runpy.run_path("page.py")
    assert capsys.readouterr().out
