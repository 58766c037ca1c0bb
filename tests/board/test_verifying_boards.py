"""`fedbench verify` on a board, and on a folder of boards."""

import json
import shutil

import pandas as pd
import pytest

import fedbench
from fedbench.api import verify_boards
from fedbench.utils.files import sha256_of

BOARD = "prostate-synthetic"


@pytest.fixture(scope="module")
def filed(honest_run, tmp_path_factory):
    """Self-reported, so that a verification which recorded itself would show."""
    folder = tmp_path_factory.mktemp("filed")
    for name in ("first", "second"):
        fedbench.submit(honest_run, boards=folder, name=name, rerun=False)
    return folder


@pytest.fixture
def boards(filed, tmp_path):
    return shutil.copytree(filed, tmp_path / "leaderboards")


def outcomes(done):
    lines = [line.partition(": ")[0] for line in done.stdout.splitlines()[:-1]]
    return {line.rpartition("/")[2]: line[:12].strip() for line in lines}


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def edit_manifest(entry, hashes=None, **changes):
    manifest = json.loads((entry / "manifest.json").read_text())
    manifest["hashes"] |= hashes or {}
    (entry / "manifest.json").write_text(json.dumps(manifest | changes))


def raise_one_score(entry):
    scores = pd.read_parquet(entry / "scores.parquet")
    scores.loc[scores.query("metric == 'auc'").index[5], "value"] += 0.125
    scores.to_parquet(entry / "scores.parquet")
    edit_manifest(entry, {"scores": sha256_of(entry / "scores.parquet")})


def method_of(source):
    def replace(entry):
        (entry / "method.py").write_text(source)
        edit_manifest(entry, {"method": sha256_of(entry / "method.py")})

    return replace


@pytest.mark.slow
@pytest.mark.parametrize("below", ["", BOARD])
def test_every_entry_is_rerun_and_nothing_is_written(below, boards, command):
    before = contents(boards)
    done = command("verify", boards / below)
    assert done.returncode == 0, done.stderr
    assert outcomes(done) == dict.fromkeys(["first", "references", "second"], "passed")
    assert done.stdout.count("rerun, and the scores of 12 repeats agree") == 3
    assert done.stdout.endswith("3 passed, 0 rejected, 0 not checked.\n")
    assert contents(boards) == before


@pytest.mark.slow
@pytest.mark.parametrize(
    ("damage", "reason"),
    [
        (raise_one_score, "A score differs"),
        (lambda entry: (entry / "manifest.json").unlink(), "no manifest.json"),
        (lambda entry: edit_manifest(entry, seed=1, repeats=3), "off the protocol"),
        (lambda entry: edit_manifest(entry, benchmark="heart"), f"is filed under {BOARD}"),
        (method_of("1 / 0"), "ZeroDivisionError"),
        (method_of("raise SystemExit(0)"), ""),
    ],
)
def test_it_goes_on_after_a_rejection(damage, reason, boards, command):
    damage(boards / BOARD / "first")
    done = command("verify", boards)
    assert done.returncode == 1
    assert outcomes(done) == {"first": "rejected", "references": "passed", "second": "passed"}
    assert reason in done.stdout.splitlines()[0]


def test_repeats_and_jobs_reach_every_entry(boards, command, monkeypatch):
    asked, verify_run = [], verify_boards.verify_run

    def in_this_process(*arguments, jobs, **options):
        asked.append(jobs)
        return verify_run(*arguments, **options)

    monkeypatch.setattr(verify_boards, "verify_run", in_this_process)
    assert command("verify", boards, "--repeats", 1, "--jobs", 2).stdout.count("of 1 repeat agree") == 3
    assert asked == [2, 2, 2]
    method_of("1 / 0")(boards / BOARD / "first")
    assert command("verify", boards, "--repeats", 0).stdout.count("no score was checked") == 3


def test_an_entry_without_its_data_is_named_and_is_no_pass(boards, command, tmp_path, monkeypatch):
    monkeypatch.setenv("FEDBENCH_BENCHMARKS", str(tmp_path / "own"))
    table = pd.concat(dict(fedbench.load(BOARD).select("nl", "gb")), names=["site"]).reset_index("site")
    table.to_csv(tmp_path / "ours.csv", index=False)
    fedbench.new_benchmark("ours", tmp_path / "ours.csv", site="site", label="label")
    fedbench.run("ours", "one-shot", out=boards / "ours" / "one-shot", references=False)
    (tmp_path / "ours.csv").unlink()

    done = command("verify", boards, "--repeats", 1)
    assert (done.returncode, outcomes(done)["one-shot"]) == (0, "not checked")
    assert "its data is unavailable" in done.stdout
    assert done.stdout.endswith("3 passed, 0 rejected, 1 not checked.\n")
    alone = command("verify", boards / "ours")
    assert (alone.returncode, "No entry could be checked" in alone.stderr) == (2, True)


@pytest.mark.parametrize(
    ("below", "flags", "message"),
    [("nowhere", (), "is not a run"), ("", ("--repeats", -1), "repeats must be"), ("", ("--jobs", 0), "jobs must be")],
)
def test_a_mistake_in_the_command_rejects_no_entry(below, flags, message, boards, command):
    done = command("verify", boards / below, *flags)
    assert (done.returncode, done.stdout) == (2, "")
    assert message in done.stderr
