"""Interruptions, damage and runaway methods: nothing finished is lost, and nothing is left half done."""

import dataclasses
import json
import logging
import signal
import subprocess
import sys
import threading

import pandas as pd
import pytest

import fedbench
from fedbench.benchmarks import prostate
from fedbench.datasets.fetch import cache_folder
from fedbench.engine.evaluation import Evaluator
from fedbench.references.trained import LinearModels, SameModel
from fedbench.runtimes.store import Store

NAME = "prostate-synthetic"
METHOD = """
import itertools
import sys

from fedbench.strategies import FedAvg


class Mine(FedAvg):
    candidates = ()

    def federate(self, fed):
        weights = fed.initial_weights
        {body}
"""


@pytest.fixture(autouse=True)
def in_chunks_of_four(quick_protocol, monkeypatch, tmp_path):
    monkeypatch.setenv("FEDBENCH_DATA", str(tmp_path / "cache"))
    monkeypatch.setattr(prostate, "PROSTATE_SYNTHETIC", dataclasses.replace(quick_protocol, chunk=4))


def interrupting(*arguments, **options):
    raise KeyboardInterrupt


def interrupt_in_the_references(monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(LinearModels, "evaluate", interrupting)
        fedbench.run(NAME, "one-shot")


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.slow
@pytest.mark.parametrize("first_release", [False, True])
def test_overwriting_keeps_a_users_files_and_drops_our_stale_ones(run_folder, first_release):
    (run_folder / "notes").mkdir()
    (run_folder / "notes" / "draft.txt").write_text("mine")
    (run_folder / "figure.png").write_text("mine too")
    if first_release:
        (run_folder / ".fedbench").write_text("")
    fedbench.run(NAME, "one-shot", out=run_folder, overwrite=True)
    assert [(run_folder / name).read_text() for name in ("notes/draft.txt", "figure.png")] == ["mine", "mine too"]
    assert not (run_folder / "method.py").exists()
    assert fedbench.verify(run_folder).status == "rerun"


def test_a_users_file_survives_where_a_new_output_takes_its_name(run_folder):
    (run_folder / "curves.png").write_text("mine")
    fedbench.run(NAME, "one-shot", out=run_folder, overwrite=True, curves=True)
    assert (run_folder / "yours-curves.png").read_text() == "mine"


def test_an_interruption_in_the_references_loses_no_chunk(monkeypatch, caplog):
    interrupt_in_the_references(monkeypatch)
    monkeypatch.setattr(SameModel, "evaluate", lambda *_: pytest.fail("A finished reference was run again."))
    with caplog.at_level(logging.INFO):
        fedbench.run(NAME, "one-shot")
    assert caplog.text.count("Resuming: 3 of 3 chunks") == 1
    assert not list(cache_folder().glob("progress-*/[!.]*"))


def test_a_disk_that_fills_at_the_end_loses_no_chunk(monkeypatch, tmp_path, command):
    def full(*arguments, **options):
        raise OSError(28, "No space left on device")

    arguments = "run", NAME, "--method", "one-shot", "--out", tmp_path / "out"
    with monkeypatch.context() as patch:
        patch.setattr("fedbench.running.run.Run.write", full)
        assert command(*arguments).returncode == 2
    for reference in (SameModel, LinearModels):
        monkeypatch.setattr(reference, "evaluate", lambda *_: pytest.fail("A finished reference was run again."))
    assert command(*arguments).stderr.count("Resuming: 3 of 3 chunks") == 1


def test_the_output_is_checked_before_any_work(monkeypatch, tmp_path):
    monkeypatch.setattr(Evaluator, "run_method", interrupting)
    (tmp_path / "file").touch()
    with pytest.raises(fedbench.FedbenchError, match="cannot be written"):
        fedbench.run(NAME, "fedavg", out=tmp_path / "file" / "out")


@pytest.mark.slow
@pytest.mark.parametrize("kept", [0, 0.02, 0.9])
def test_a_truncated_chunk_is_computed_again(monkeypatch, kept):
    interrupt_in_the_references(monkeypatch)
    chunks = list(cache_folder().glob("progress-*/*/4.*"))
    assert len(chunks) == 1
    for path in chunks:
        path.write_bytes(path.read_bytes()[: int(kept * path.stat().st_size)])
    pd.testing.assert_frame_equal(fedbench.run(NAME, "one-shot").scores, fedbench.run(NAME, "one-shot").scores)


@pytest.mark.slow
def test_an_equal_run_that_ends_first_leaves_the_others_progress(monkeypatch, tmp_path):
    put, kept = Store.put, []

    def run_another_meanwhile(store, name, record):
        put(store, name, record)
        if name == "0" and not kept:
            kept.append(None)
            other = threading.Thread(target=lambda: fedbench.run(NAME, "one-shot", out=tmp_path / "other"))
            other.start()
            other.join()
            kept.extend(store.names())

    monkeypatch.setattr(Store, "put", run_another_meanwhile)
    fedbench.run(NAME, "one-shot", out=tmp_path / "one")
    assert "0" in kept
    pd.testing.assert_frame_equal(*(pd.read_parquet(tmp_path / name / "scores.parquet") for name in ("one", "other")))
    assert not list(cache_folder().glob("progress-*/[!.]*"))


@pytest.mark.slow
def test_what_a_killed_export_left_is_swept(tmp_path):
    code = "import os, sys, fedbench, pyarrow.parquet as pq\nwrite = pq.write_table\n"
    code += "pq.write_table = lambda *given, **options: (write(*given, **options), os.kill(os.getpid(), 9))\n"
    code += f"fedbench.export({NAME!r}, sys.argv[1])"
    out = tmp_path / "exports" / "out"
    assert subprocess.run([sys.executable, "-c", code, out], check=False).returncode == -signal.SIGKILL
    assert list(out.parent.glob(".partial-*/**/*.parquet"))
    fedbench.export(NAME, out)
    assert list(out.parent.iterdir()) == [out]


@pytest.mark.slow
@pytest.mark.parametrize("where", ["fedbench.api.submit.perform", "fedbench.api.submit.write_tables"])
def test_an_interrupted_first_submission_files_nothing(run_folder, tmp_path, monkeypatch, where):
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(where, interrupting)
        fedbench.submit(run_folder, boards=tmp_path / "boards")
    assert not contents(tmp_path / "boards")
    fedbench.submit(run_folder, boards=tmp_path / "boards")
    assert {"mine", "local"} <= set(fedbench.standings(NAME, boards=tmp_path / "boards")["method"])


@pytest.mark.slow
def test_a_run_on_changed_data_leaves_the_board_as_it_was(run_folder, tmp_path, monkeypatch, quick_protocol):
    fedbench.submit(run_folder, boards=tmp_path / "boards")
    before, dataset = contents(tmp_path / "boards"), quick_protocol.dataset
    changed = dataclasses.replace(dataset, frames={**dataset, "nl": dataset["nl"].iloc[1:]})
    monkeypatch.setattr(prostate, "PROSTATE_SYNTHETIC", quick_protocol.with_dataset(changed))
    fedbench.run(NAME, "one-shot", out=tmp_path / "later")
    with pytest.raises(fedbench.FedbenchError, match="data"):
        fedbench.submit(tmp_path / "later", boards=tmp_path / "boards")
    assert contents(tmp_path / "boards") == before


@pytest.mark.slow
@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("yield from itertools.repeat(weights)", "so it was stopped"),
        ("while True: weights = fed.mean(fed.ask(self.local, weights))\n        yield", "so it was stopped"),
        ("yield sys.exit(0)", "tried to end the process"),
    ],
)
def test_a_method_that_never_ends_or_exits_is_an_error(body, message, tmp_path, command):
    (tmp_path / "mine.py").write_text(METHOD.format(body=body))
    ran = command("run", NAME, "--method", tmp_path / "mine.py", "--out", tmp_path / "out")
    checked = command("check", tmp_path / "mine.py")
    assert (ran.returncode, checked.returncode) == (2, 1)
    assert message in ran.stderr and message in checked.stdout + checked.stderr


def test_check_and_run_both_say_that_a_method_goes_over_the_budget(tmp_path, command):
    body = "for _ in range(fed.rounds + 1):\n            yield fed.mean(fed.ask(self.local, weights))"
    (tmp_path / "mine.py").write_text(METHOD.format(body=body))
    with pytest.raises(fedbench.CheckFailed, match="took 5 rounds, where the budget allows 4"):
        fedbench.check(tmp_path / "mine.py")
    ran = command("run", NAME, "--method", tmp_path / "mine.py", "--out", tmp_path / "out")
    assert all("took 5 rounds, where the budget allows 4" in text for text in (ran.stdout, ran.stderr))


@pytest.mark.parametrize(
    "start",
    [["run", NAME, "--method", "fedavg"], ["deploy", NAME, "--method", "fedavg"], ["reproduce", "heart"], ["demo"]],
)
def test_a_huge_number_of_repeats_takes_one_line(start, command, tmp_path):
    done = command(*start, "--repeats", 10**23, "--out", tmp_path / "out")
    assert (done.returncode, done.stderr) == (2, "fedbench: repeats must be from 1 to 100,000.\n")


@pytest.mark.parametrize(
    "change",
    [{"details": {"quorum_shortfall": 3}}, {"details": []}, {"patients": {"nl": "many"}}, {"rounds": None}],
    ids=str,
)
def test_a_manifest_of_the_wrong_shape_takes_one_line(change, run_folder, command):
    path = run_folder / "manifest.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    done = command("verify", run_folder)
    assert done.returncode and len((done.stdout + done.stderr).splitlines()) == 1
    assert "damaged" in done.stdout + done.stderr
