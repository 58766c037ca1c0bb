import dataclasses
import io
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest

import fedbench
from fedbench.benchmarks import prostate
from fedbench.utils.files import sha256_of

ROOT = Path(__file__).parents[2]


def edit_manifest(folder, **changes):
    manifest = json.loads((folder / "manifest.json").read_text())
    for key, value in changes.items():
        manifest[key] = manifest[key] | value if isinstance(value, dict) else value
    (folder / "manifest.json").write_text(json.dumps(manifest))


def edit_scores(folder, change, rehash=True):
    change(pd.read_parquet(folder / "scores.parquet")).to_parquet(folder / "scores.parquet")
    if rehash:
        edit_manifest(folder, hashes={"scores": sha256_of(folder / "scores.parquet")})


def edit_method(folder, rehash):
    (folder / "method.py").write_text((folder / "method.py").read_text().replace("float = 0.5", "float = 0.1"))
    if rehash:
        edit_manifest(folder, hashes={"method": sha256_of(folder / "method.py")})


def nudge(arm):
    def change(scores):
        scores.loc[
            scores.query("arm == @arm and metric == 'auc' and repeat == 7", local_dict={"arm": arm}).index[0], "value"
        ] += 1e-4
        return scores

    return change


@pytest.mark.slow
def test_four_commands_give_a_ranked_verified_entry(command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert command("new-method", "My Method.py").returncode == 0
    assert "Passed" in command("check", "My Method.py").stdout
    ran = command("run", "prostate-synthetic", "--method", "My Method.py", "--out", "runs/mine")
    assert all(name in ran.stdout for name in ("my-method", "local", "centralized", "ettala", "synthetic"))
    assert "rerun (12 of 12)" in command("submit", "runs/mine").stdout
    board = pd.read_csv("leaderboards/prostate-synthetic/results.csv").set_index("method")
    assert (board.loc["my-method", "status"], board.loc["my-method", "rank"] >= 1) == ("rerun", True)
    scores = pd.read_parquet("runs/mine/scores.parquet").query("metric == 'auc'")
    assert board.loc["my-method", "mean"] == pytest.approx(scores.query("arm == 'federated'")["value"].mean(), abs=1e-6)
    assert command("verify", "leaderboards/prostate-synthetic/my-method").returncode == 0
    assert command("leaderboard", "--check").returncode == 0
    assert command("run", "prostate-synthetic", "--method", "glore", "--out", "runs/other").returncode == 0
    assert "already exists" in command("submit", "runs/other", "--name", "my-method").stderr


@pytest.mark.slow
@pytest.mark.parametrize(
    ("tamper", "message"),
    [
        (lambda run: edit_scores(run, nudge("federated"), rehash=False), "scores.parquet is missing or was changed"),
        (lambda run: edit_scores(run, nudge("federated")), "auc of mine federated at us2 in repeat 7"),
        (lambda run: edit_method(run, rehash=False), "method.py is missing or was changed"),
        (lambda run: edit_method(run, rehash=True), "differs when computed again"),
        (lambda run: edit_scores(run, lambda s: s[s["repeat"] != 4]), "incomplete"),
        (lambda run: edit_scores(run, lambda s: s[s["repeat"] < 11]), "11 repeats, not 12"),
        (lambda run: edit_scores(run, lambda s: pd.concat([s[:1], s[:-1]])), "incomplete"),
        (lambda run: edit_scores(run, lambda s: s[s["silo"] != "gb"]), "do not cover"),
        (lambda run: edit_scores(run, lambda s: s[s["arm"] != "free-riding"]), "mine free-riding"),
        (lambda run: edit_manifest(run, hashes={"splits": "0" * 64}), "other splits"),
        (lambda run: edit_manifest(run, hashes={"data": "0" * 64}), "other data"),
        (lambda run: edit_manifest(run, runtime="imported"), "takes only methods"),
        (lambda run: edit_manifest(run, benchmark_version=99), "version 99, not version"),
        (lambda run: edit_manifest(run, bytes=1), "gives bytes as 1"),
        (lambda run: edit_manifest(run, epsilon=1, delta=1e-5), "gives epsilon as 1"),
        (lambda run: edit_manifest(run, rounds="few"), "Expected `int`, got `str` - at `$.rounds`"),
        (lambda run: edit_manifest(run, format_version=99), "upgrade"),
    ],
)
def test_tampering_is_rejected(tamper, message, run_folder, command):
    tamper(run_folder)
    done = command("verify", run_folder)
    assert (done.returncode, message in done.stderr) == (1, True), done.stderr
    assert command("submit", run_folder, "--boards", run_folder.parent / "boards").returncode == 2
    assert not (run_folder.parent / "boards").exists()


def test_a_runs_references_are_verified_too(run_folder):
    edit_scores(run_folder, nudge("local"))
    with pytest.raises(fedbench.Rejected, match="auc of local local"):
        fedbench.verify(run_folder)


@pytest.mark.slow
def test_other_splits_are_rejected_even_under_an_honest_manifest(honest_run, tmp_path):
    fedbench.run("prostate-synthetic", honest_run / "method.py", seed=5, out=tmp_path)
    with pytest.raises(fedbench.Rejected, match="other splits: seed 5"):
        fedbench.verify(tmp_path)
    edit_manifest(
        tmp_path,
        seed=1234,
        hashes={"splits": json.loads((honest_run / "manifest.json").read_text())["hashes"]["splits"]},
    )
    with pytest.raises(fedbench.Rejected, match="differs when computed again"):
        fedbench.verify(tmp_path, repeats=2)


@pytest.mark.slow
def test_runs_off_the_budget_cannot_be_submitted(tmp_path):
    fedbench.run("prostate-synthetic", "fedavg", settings={"rounds": 5}, out=tmp_path / "longer")
    with pytest.raises(fedbench.Rejected, match="rounds=5, not 4"):
        fedbench.submit(tmp_path / "longer", boards=tmp_path)
    greedy = fedbench.new_method(tmp_path / "greedy.py")
    greedy.write_text(greedy.read_text().replace("range(fed.rounds)", "range(9)"))
    fedbench.run("prostate-synthetic", greedy, out=tmp_path / "greedy")
    with pytest.raises(fedbench.Rejected, match="took 9 rounds"):
        fedbench.submit(tmp_path / "greedy", boards=tmp_path)


LONG = """
import fedbench
from fedbench.strategies import FedAvg

class Long(FedAvg):
    candidates = ()

    def federate(self, fed):
        weights = fed.initial_weights
        for _ in range(fed.rounds):
            for silo in fed.sizes:
                weights = fed.ask(self.local, weights, silos=[silo])[silo]
                yield weights
"""


@pytest.mark.parametrize("rule", [{"revision": 1}, {}])
def test_a_manifest_cannot_choose_how_rounds_are_counted(rule, tmp_path):
    """Each silo is asked 4 times, in 12 rounds."""
    (tmp_path / "long.py").write_text(LONG)
    fedbench.run("prostate-synthetic", tmp_path / "long.py", references=False, out=tmp_path / "run")
    edit_manifest(tmp_path / "run", rounds=4, **rule)
    with pytest.raises(fedbench.Rejected, match="gives rounds as 4, and the rerun has 12"):
        fedbench.verify(tmp_path / "run", repeats=1)


@pytest.mark.slow
@pytest.mark.parametrize("lost", ["tables", "tables and references", "the swap of a replaced entry"])
def test_a_submission_that_was_killed_is_finished_by_the_same_command(lost, honest_run, tmp_path, command):
    entry = fedbench.submit(honest_run, boards=tmp_path, rerun=False)
    expected = (entry.parent / "results.csv").read_text()
    (entry.parent / "results.csv").write_text("stale")
    (entry.parent / "README.md").unlink()
    if lost == "tables and references":
        shutil.rmtree(entry.with_name("references"))
    elif lost != "tables":
        entry.rename(entry.with_name(f".replaced-{entry.name}"))
    assert command("submit", honest_run, "--boards", tmp_path, "--no-rerun").returncode == 0
    assert (entry.parent / "results.csv").read_text() == expected
    assert command("leaderboard", "--check", "--boards", tmp_path).returncode == 0


def test_filing_a_run_again_keeps_its_status_and_never_takes_other_scores(run_folder, tmp_path):
    entry = fedbench.submit(run_folder, boards=tmp_path)
    fedbench.submit(run_folder, boards=tmp_path, rerun=False)
    assert json.loads((entry / "verification.json").read_text())["status"] == "rerun"
    edit_scores(run_folder, nudge("federated"))
    with pytest.raises(fedbench.FedbenchError, match="already exists"):
        fedbench.submit(run_folder, boards=tmp_path, rerun=False)


def test_a_board_shows_an_earlier_version_and_mixes_only_comparable_ones(run_folder, quick_protocol, monkeypatch):
    boards = run_folder.parent / "boards"
    entry = fedbench.submit(run_folder, boards=boards, rerun=False)
    later = dataclasses.replace(quick_protocol, version=quick_protocol.version + 1)
    monkeypatch.setattr(prostate, "PROSTATE_SYNTHETIC", later)
    assert "mine" in set(fedbench.standings("prostate-synthetic", boards=boards)["method"])
    assert fedbench.verify(entry, repeats=0).status == "self-reported"
    with pytest.raises(fedbench.Rejected, match="Run it again"):
        fedbench.verify(entry)
    fedbench.run("prostate-synthetic", "glore", references=False, out=run_folder.parent / "new")
    with pytest.raises(fedbench.Rejected, match=r"cannot mix .* mine, references"):
        fedbench.submit(run_folder.parent / "new", boards=boards, rerun=False)
    monkeypatch.setattr(prostate, "PROSTATE_SYNTHETIC", dataclasses.replace(later, comparable_since=later.version - 1))
    assert fedbench.submit(run_folder.parent / "new", boards=boards, rerun=False).name == "glore"


@pytest.mark.slow
def test_an_entry_is_self_reported_until_it_is_rerun(tmp_path, command):
    method, trace = fedbench.new_method(tmp_path / "traced.py"), tmp_path / "executed"
    method.write_text(f"{method.read_text()}\nopen({str(trace)!r}, 'w').close()\n")
    fedbench.run("prostate-synthetic", method, out=tmp_path / "run")
    trace.unlink()
    entry = fedbench.submit(tmp_path / "run", boards=tmp_path, rerun=False)

    def status():
        return fedbench.standings("prostate-synthetic", boards=tmp_path).set_index("method")["status"]["traced"]

    assert (fedbench.verify(entry, repeats=0).status, status(), trace.exists()) == ("self-reported",) * 2 + (False,)
    assert (fedbench.verify(entry, repeats=2).repeats_checked, status()) == (2, "self-reported")
    assert (fedbench.verify(entry).status, status(), trace.exists()) == ("rerun", "rerun", True)
    edit_scores(entry, nudge("federated"))
    assert status() == "self-reported"
    assert command("leaderboard", "--check", "--boards", tmp_path).returncode == 1


@pytest.mark.parametrize("name", ["../x", "A b", "references", "references_mlp", "", "x" * 81])
def test_entry_names_stay_inside_the_board(name, honest_run, tmp_path):
    with pytest.raises(fedbench.FedbenchError, match="cannot name an entry"):
        fedbench.submit(honest_run, boards=tmp_path, name=name)


@pytest.mark.slow
def test_a_built_in_models_references_are_filed_once_and_serve_all_its_entries(tmp_path):
    boards, whole = tmp_path / "boards", fedbench.run("prostate-synthetic", "fedper", model="mlp", out=tmp_path / "a")
    fedbench.run("prostate-synthetic", "fedavg", model="mlp", references=False, out=tmp_path / "b")
    fedbench.submit(tmp_path / "b", boards=boards)
    references = boards / "prostate-synthetic" / "references_mlp"
    filed = (references / "manifest.json").stat().st_mtime_ns
    entry = fedbench.submit(tmp_path / "a", boards=boards)
    assert (references / "manifest.json").stat().st_mtime_ns == filed
    assert set(pd.read_parquet(entry / "scores.parquet")["method"]) == {"fedper"}

    board, own = fedbench.standings("prostate-synthetic", boards=boards), whole.standings.set_index("method")
    rows = board.query("division == 'open'").set_index("method")
    assert rows.index.is_unique
    for column in ("mean", "vs_local", "vs_centralized"):
        assert rows.loc["fedper-mlp", column] == pytest.approx(own.loc["fedper", column], abs=1e-6)
    gap = rows.loc["fedavg-mlp", "mean"] - own.loc["centralized", "mean"]
    assert rows.loc["fedavg-mlp", "vs_centralized"] == pytest.approx(gap, abs=1e-6)
    edit_scores(references, nudge("local"))
    with pytest.raises(fedbench.Rejected, match="auc of local local"):
        fedbench.verify(references, repeats=12)


@pytest.fixture(scope="module")
def boards(quick_protocol, tmp_path_factory):
    folder = tmp_path_factory.mktemp("boards")
    crawl = fedbench.new_method(folder / "crawl.py")
    crawl.write_text(crawl.read_text().replace("return weights\n", "return 0 * weights\n"))
    for name, method in {"glore": "glore", "open": ROOT / "examples/log_shrinkage.py", "crawl": crawl}.items():
        settings = {"epsilon": 0.2} if method == crawl else {}
        fedbench.run("prostate-synthetic", method, settings=settings, out=folder / "runs" / name)
        fedbench.submit(folder / "runs" / name, boards=folder, name=name)
    return folder


@pytest.mark.slow
def test_ties_share_a_rank_and_divisions_are_apart(boards):
    board = fedbench.standings("prostate-synthetic", boards=boards).set_index("method")
    assert board.loc["glore", "rank"] == board.loc["centralized", "rank"] < board.loc["crawl", "rank"]
    assert board.loc["glore", "tied"]
    assert board.loc["crawl", "vs_leader_high"] < 0
    assert board.loc["crawl", ["epsilon", "delta"]].tolist() == [0.2, 1e-5]
    opened = board[board["division"] == "open"]
    assert opened.loc["open", "vs_local"] == pytest.approx(
        opened["mean"]["open"] - opened["mean"]["local (features of open)"]
    )


def test_the_figures_follow_from_the_scores(boards):
    scores = pd.read_parquet(boards / "runs/glore/scores.parquet").query("metric == 'auc'")
    aucs = scores.pivot_table("value", ["method", "arm"], "silo", observed=True)
    own, patients = aucs.loc["glore", "federated"], pd.Series({"us2": 310, "nl": 266, "gb": 133})
    expected = {
        "mean": own.mean(),
        "weighted_mean": (own * patients).sum() / patients.sum(),
        "worst_silo": own.min(),
        "lso_gap": (own - aucs.loc["glore", "free-riding"]).mean(),
        "better_than_alone": (own > aucs.loc["local", "local"]).sum(),
    }
    row = fedbench.standings("prostate-synthetic", boards=boards).set_index("method").loc["glore"]
    assert row[list(expected)].to_dict() == pytest.approx(expected, abs=1e-6)


def test_five_formats(boards, command):
    formats = ("table", "markdown", "csv", "json", "latex")
    text = {format: command("leaderboard", "--boards", boards, "--format", format).stdout for format in formats}
    assert all("glore" in table and "synthetic" in table for table in text.values())
    assert pd.read_csv(io.StringIO(text["csv"]))["mean"].tolist() == [row["mean"] for row in json.loads(text["json"])]
    assert text["latex"].count(r"\begin{tabular}") == 2
    by_silo = pd.read_csv(
        io.StringIO(command("leaderboard", "--boards", boards, "--by-silo", "--format", "csv").stdout)
    )
    assert {"silo", "auc", "brier", "calibration_slope", "net_benefit_10", "missed_10"} <= set(by_silo)


@pytest.mark.parametrize(
    ("verify", "status", "last"),
    [
        ("true", 0, "verify|leaderboards/b/new one"),
        ("false", 1, "verify|leaderboards/b/new one"),
        ("""echo '{"status": "approximate"}' > "$2/verification.json" """, 1, "marked rerun, and is approximate"),
    ],
)
def test_the_pull_request_script_holds_changed_entries_to_their_status(verify, status, last, tmp_path):
    def git(*arguments):
        subprocess.run(
            ["git", "-c", "user.name=t", "-c", "user.email=t@example.org", *arguments], cwd=tmp_path, check=True
        )

    git("init", "-q")
    for entry in ("old", "new one"):
        (tmp_path / "leaderboards/b" / entry).mkdir(parents=True)
        (tmp_path / "leaderboards/b" / entry / "verification.json").write_text('{"status": "rerun"}')
        git("add", ".")
        git("commit", "-qm", entry)
    # Stands in for the command, which the tests above cover.
    (tmp_path / "fedbench").write_text(f'#!/bin/sh\necho "$1|$2"\nif [ "$1" = verify ]; then {verify}; fi\n')
    (tmp_path / "fedbench").chmod(0o755)
    environment = os.environ | {"PATH": f"{tmp_path}:{Path(sys.executable).parent}:{os.environ['PATH']}"}
    script = ["bash", ROOT / "leaderboards/verify_changed.sh", "HEAD~1"]
    done = subprocess.run(script, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert done.stdout.startswith("leaderboard|--check\nverify|leaderboards/b/new one\n")
    assert (done.returncode, last in done.stdout.splitlines()[-1]) == (status, True)


def test_a_run_that_lost_a_silo_cannot_be_submitted(run_folder, tmp_path):
    edit_manifest(run_folder, details={"quorum_shortfall": {"gb": 3}})
    with pytest.raises(fedbench.Rejected, match="went on without gb"):
        fedbench.submit(run_folder, boards=tmp_path, rerun=False)


def test_generated_data_under_a_real_benchmark_is_labelled(quick_protocol):
    result = fedbench.run(dataclasses.replace(quick_protocol, synthetic=False, title="Ours"), "one-shot", repeats=2)
    assert (result.manifest["synthetic"], set(result.standings["data"])) == (True, {"synthetic"})
    assert repr(result).startswith("Ours (synthetic)")
