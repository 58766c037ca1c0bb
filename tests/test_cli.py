import os
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest

import fedbench
from fedbench import benchmarks, datasets, strategies
from fedbench.report.page import Heading, Table, write_page
from fedbench.report.tables import render
from fedbench.utils.errors import FedbenchError
from fedbench.utils.outputs import check_output

QUICK = ["--method", "one-shot", "--repeats", "2"]


@pytest.mark.parametrize("arguments", [["--help"], ["list"], ["run", "--help"]])
def test_listing_loads_nothing_heavy_and_writes_nothing(arguments, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("FEDBENCH_DATA", str(tmp_path / "cache"))
    call = [sys.executable, "-X", "importtime", "-m", "fedbench", *arguments]
    done = subprocess.run(call, capture_output=True, text=True, check=True, cwd=tmp_path)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "fedbench.cli" in imported
    assert not imported & {"torch", "numba", "pandas", "matplotlib"}
    assert not list(tmp_path.iterdir())


def test_every_listed_name_exists():
    assert all(benchmarks.get(name).name == name for name in benchmarks.summaries())
    assert all(strategies.built_in(name).name == name for name in strategies.summaries())
    assert all(datasets.card(name).name == name for name in datasets.names())
    assert all(getattr(fedbench, name) for name in fedbench.__all__)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["run", "prostat", *QUICK], "Did you mean 'prostate'?"),
        (["run", "prostate-synthetic", "--method", "FedAvg"], "Did you mean 'fedavg'?"),
        (["run", "prostate-synthetic", "--method", "absent.py"], "fedbench new-method absent.py"),
        (["run", "prostate-synthetic", "--method", "fedprox", "--set", "nu=1"], "Unknown setting of fedprox 'nu'"),
        (["run", "prostate-synthetic", "--method", "fedprox", "--set", "mu=0,1"], "mu must be a number"),
        (["run", "prostate-synthetic", *QUICK, "--set", "rounds=0"], "rounds must be above 0"),
        (["run", "prostate-synthetic", *QUICK, "--set", "rounds"], "KEY=VALUE"),
        (["run", "prostate-synthetic", *QUICK, "--seed", "-1"], "seed must be from 0"),
        (["run", "prostate-synthetic", *QUICK, "--jobs", "0"], "jobs must be at least 1"),
        (["run", "prostate-synthetic", "--method", "glore", "--repeats", "1000000000"], "from 1 to 100,000"),
        (["run", "prostate", *QUICK], "Could not get prostate/data.pkl"),
        (["reproduce", "prostate"], "Could not get prostate/data.pkl"),
        (["reproduce", "prostate-synthetic", "--figure", "3"], "Choose 4 or 5"),
        (["info", "prostate", "--silo", "fr"], "Unknown silo of prostate 'fr'"),
        (["info", "prostate-synthetic", "--plot", "plot.txt"], "must end in .png"),
        (["leaderboard", "--site", "site"], "no entries in leaderboards. Run this in a clone"),
        (["verify", "."], "not a run"),
        (["new-method", "method.txt"], "ends in .py"),
    ],
)
def test_mistakes_give_the_cause_and_leave_nothing(arguments, message, command, no_data, tmp_path, monkeypatch):
    (tmp_path / "work").mkdir()
    monkeypatch.chdir(tmp_path / "work")
    done = command(*arguments)
    assert (done.returncode, done.stdout, message in done.stderr) == (2, "", True), done.stderr
    assert not [path for path in (tmp_path / "work").rglob("*") if path.is_file()]


def test_an_existing_folder_is_replaced_only_when_asked_and_only_if_ours(command, tmp_path):
    run = ["run", "prostate-synthetic", *QUICK, "--no-references", "--out"]
    assert command(*run, tmp_path / "ours").returncode == 0
    before = (tmp_path / "ours/scores.parquet").read_bytes()
    assert "--overwrite" in command(*run, tmp_path / "ours", "--seed", 1).stderr
    assert command(*run, tmp_path / "ours", "--overwrite", "--set", "no=1").returncode == 2
    assert (tmp_path / "ours/scores.parquet").read_bytes() == before
    assert command(*run, tmp_path / "ours", "--seed", 1, "--overwrite").returncode == 0
    assert (tmp_path / "ours/scores.parquet").read_bytes() != before
    assert "did not write" in command(*run, tmp_path, "--overwrite").stderr


def test_info_shows_the_card_without_the_data(no_data, command):
    done = command("info", "prostate", "--silo", "fi")
    assert (done.returncode, "active surveillance" in done.stdout, "Spain" in done.stdout) == (0, True, False)
    assert "mu=0.01" in command("info", "fedprox").stdout


def test_info_plots_each_silo(command, tmp_path):
    assert command("info", "prostate-synthetic", "--plot", tmp_path / "silos.svg").returncode == 0
    assert all(
        text in (tmp_path / "silos.svg").read_text() for text in ("synthetic data", "gb (n = 133)", "psa (ng/ml)")
    )
    assert "already exists" in command("info", "prostate-synthetic", "--plot", tmp_path / "silos.svg").stderr


def test_users_text_stays_text(tmp_path):
    frame = pd.DataFrame({"=name": ["<script>alert(1)</script>", "=1+1", "a_b%|"], "score": [-1.5, 2, 3]})
    assert render(frame, "csv").splitlines() == [
        "'=name,score",
        "<script>alert(1)</script>,-1.5",
        "'=1+1,2.0",
        "a_b%|,3.0",
    ]
    assert r"a\_b\%\textbar{} & 3.0" in render(frame, "latex")
    assert r"| \<script\>alert(1)\</script\> |" in render(frame, "markdown")
    write_page(tmp_path / "page.html", "<script>alert(2)", [Heading("<script>alert(3)"), Table(frame)], synthetic=False)
    assert "<script>alert" not in (tmp_path / "page.html").read_text()


def test_the_working_folder_is_not_replaced_by_an_output(command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    refused = command("run", "prostate-synthetic", "--method", "one-shot", "--repeats", 2, "--out", ".")
    assert refused.returncode == 2 and "you are in it" in refused.stderr
    assert Path.cwd() == tmp_path.resolve() and not any(tmp_path.iterdir())


def test_output_folders_are_checked_where_pathlib_knows_no_mounts(tmp_path, monkeypatch):
    # Python 3.11's Path.is_mount raises on Windows.
    monkeypatch.delattr(Path, "is_mount")
    check_output(tmp_path)
    monkeypatch.setattr(os.path, "ismount", lambda path: path == tmp_path.resolve())
    with pytest.raises(FedbenchError, match="mount point"):
        check_output(tmp_path)


def printed(encoding, *arguments, folder):
    environment = os.environ | {"PYTHONIOENCODING": encoding}
    call = [sys.executable, "-m", "fedbench", *arguments]
    done = subprocess.run(call, cwd=folder, env=environment, capture_output=True, encoding="utf-8")
    return done.returncode, done.stdout + done.stderr


@pytest.mark.slow
def test_a_board_is_printed_whole_under_a_windows_code_page(command):
    boards = Path(__file__).parents[1] / "leaderboards"
    board = command("leaderboard", "prostate", "--boards", boards)
    with pytest.raises(UnicodeEncodeError):
        board.stdout.encode("cp1252")
    assert printed("cp1252", "leaderboard", "prostate", folder=boards.parent) == (0, board.stdout + board.stderr)


@pytest.mark.parametrize("encoding", ["cp1252", "ascii"])
def test_results_and_messages_keep_the_users_script(encoding, tmp_path):
    status, text = printed(encoding, "new-method", "臺大/method.py", folder=tmp_path)
    assert (status, "臺大" in text) == (0, True)
    status, text = printed(encoding, "new-method", "臺大/method.py", folder=tmp_path)
    assert (status, "臺大" in text) == (2, True)
