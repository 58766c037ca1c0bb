"""The programs in each release's manual still work. One that today's manual has unchanged is run by its tests."""

import re
import runpy
import shlex
from dataclasses import replace
from pathlib import Path

import pytest

import fedbench
from fedbench.benchmarks import studies
from fedbench.cli import build_parser
from tests.imaging.conftest import narrow_networks, no_mirroring  # noqa: F401
from tests.stored.support import read_json
from tests.test_docs import ROOT, RUNNABLE_PAGES, blocks

MANUALS = {path.parent.name: read_json(path) for path in sorted(Path(__file__).parent.glob("v*/manual.json"))}


def changed(language, pages):
    """Each text once, under the last release that had it."""
    found = {
        text: pytest.param(release, language, text, id=f"{release}-{Path(page).stem}")
        for release, manual in MANUALS.items()
        for page, text in manual[language].items()
        if pages(page) and not ((ROOT / page).exists() and "\n".join(blocks(ROOT / page, language)) == text)
    }
    return list(found.values())


@pytest.fixture
def clone(release, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    # The tutorial's commands are the same with a few repeats as with the board's, which take minutes.
    monkeypatch.setattr(studies, "IMMUNOTHERAPY", replace(studies.IMMUNOTHERAPY, repeats=3, free_riders=1))
    Path("examples").mkdir()
    for name, text in MANUALS[release]["examples"].items():
        Path(name).write_text(text, "utf-8")


@pytest.mark.parametrize("release", MANUALS)
def test_its_commands_names_and_imports_exist(release):
    manual, parser = MANUALS[release], build_parser()
    lines = "\n".join(manual["sh"].values()).replace("\\\n", " ").splitlines()
    commands = [re.split(r" [>|&]", line)[0] for line in lines if line.startswith("fedbench ")]
    assert len(commands) > 50 and all(parser.parse_args(shlex.split(one, comments=True)[1:]).main for one in commands)
    assert set(manual["names"]) <= set(fedbench.__all__)
    for text in (*manual["python"].values(), *manual["examples"].values()):
        for statement in re.findall(r"^from fedbench.*", text, re.MULTILINE):
            exec(statement, {})


@pytest.mark.slow
@pytest.mark.parametrize(
    ("release", "language", "text"),
    [*changed("python", RUNNABLE_PAGES.__contains__), *changed("sh", lambda page: "tutorial" in page)],
)
def test_its_programs_and_tutorials_run(language, text, mirror, clone, command, capsys, request):
    if "make_scans" in text:
        request.getfixturevalue("narrow_networks")
        request.getfixturevalue("no_mirroring")
    if language == "python":
        Path("page.py").write_text(text, "utf-8")
        runpy.run_path("page.py")
        assert capsys.readouterr().out
        return
    for program, *arguments in map(shlex.split, filter(None, text.splitlines())):
        if program == "python":
            runpy.run_path(*arguments, run_name="__main__")
        else:
            done = command(*arguments)
            assert done.returncode == 0, f"{arguments}\n{done.stderr}"
