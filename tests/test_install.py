"""fedbench as a user installs it: outside the checkout, and without its extras."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from fedbench.references.filed import ENTRY

ROOT = Path(__file__).parents[1]
# The libraries of the extras are in this environment, so the installed copy is told that they are not.
WITHOUT_EXTRAS = """
import sys
for name in "SimpleITK monai nnunetv2 flwr nvflare ray datasets opacus pyreadstat pydicom".split():
    sys.modules[name] = None
import fedbench
assert fedbench.__file__.startswith(sys.argv.pop(1)), fedbench.__file__
from fedbench.cli import main
assert all(fedbench.standings(name)["rank"].min() == 1 for name in ("gusto", "suite", "deep-suite"))
for line in sys.argv[1:]:
    print("EXITED", main(line.split()), line)
"""


def pip(*arguments):
    offline = ["--quiet", "--no-deps", "--no-index", "--no-build-isolation"]
    subprocess.run([sys.executable, "-m", "pip", *map(str, arguments), *offline], check=True)


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """A repository with what the package is built from."""
    folder = tmp_path_factory.mktemp("source")
    for name in ("fedbench", "leaderboards"):
        shutil.copytree(ROOT / name, folder / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, folder)
    for arguments in (["init", "-q"], ["add", "."], ["commit", "-qm", "All"]):
        settings = ["-c", "user.name=t", "-c", "user.email=t@example.org", "-c", "core.compression=0"]
        subprocess.run(["git", *settings, *arguments], cwd=folder, check=True)
    return folder


@pytest.fixture(scope="module")
def from_wheel(source, tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    pip("wheel", source, "--wheel-dir", folder)
    pip("install", *folder.glob("*.whl"), "--target", folder / "installed")
    return folder / "installed"


@pytest.mark.slow
def test_the_wheel_is_small_and_has_the_references_that_runs_read(from_wheel):
    (wheel,) = from_wheel.parent.glob("*.whl")
    assert wheel.stat().st_size < 10_000_000

    def scored(root):
        return {path.relative_to(root).parent for path in root.glob("leaderboards/*/*/scores.parquet")}

    assert scored(from_wheel / "fedbench") == {path for path in scored(ROOT) if path.name == ENTRY} != set()


@pytest.mark.slow
def test_the_wheel_runs_and_names_each_missing_extra(from_wheel, tmp_path):
    working = [
        "demo --repeats 2",
        "new-method mine.py",
        "run prostate-synthetic --method mine.py --repeats 2 --set rounds=2",
        "reproduce prostate-synthetic --repeats 2",
        "list",
        "leaderboard heart",
        "leaderboard suite",
        "leaderboard deep-suite --format latex",
        "leaderboard --by-silo --format csv",
        "info picai",
    ]
    needing = {
        "run prostate-synthetic --method fedavg --set epsilon=1 --repeats 2": "privacy",
        "download picai-phantom": "imaging",
    }
    call = [sys.executable, "-c", WITHOUT_EXTRAS, str(from_wheel), *working, *needing]
    environment = os.environ | {"PYTHONPATH": str(from_wheel)}
    done = subprocess.run(call, cwd=tmp_path, env=environment, capture_output=True, text=True)
    statuses = [line.split()[1] for line in done.stdout.splitlines() if line.startswith("EXITED ")]
    assert statuses == ["0"] * len(working) + ["2"] * len(needing), done.stderr
    assert all(f'pip install ".[{extra}]"' in done.stderr for extra in needing.values())
    assert (tmp_path / "fedbench-demo/report.html").exists()


@pytest.mark.slow
def test_a_git_url_installs_the_same_files(source, from_wheel, tmp_path):
    pip("install", f"git+{source.as_uri()}", "--target", tmp_path)

    def files(root):
        paths = (path for path in (root / "fedbench").rglob("*.*") if "__pycache__" not in path.parts)
        return {path.relative_to(root): path.read_bytes() for path in paths}

    assert files(tmp_path) == files(from_wheel) and files(source).items() < files(tmp_path).items()
    environment = os.environ | {"PYTHONPATH": str(tmp_path)}
    listing = subprocess.run(
        [tmp_path / "bin/fedbench", "leaderboard"], cwd=tmp_path, env=environment, capture_output=True
    )
    assert b"fedavg" in listing.stdout
