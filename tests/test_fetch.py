"""Fetching, against loopback servers."""

import errno
import hashlib
import os
import runpy
import shutil
import signal
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from fedbench.datasets import fetch as fetching
from fedbench.datasets.fetch import Remote, cache_folder, fetch
from fedbench.datasets.picai import public
from fedbench.utils.errors import DataUnavailable
from tests.picai.file_server import file_server

CONTENT = np.random.default_rng(0).bytes(2**22)
SHA256 = hashlib.sha256(CONTENT).hexdigest()


@pytest.fixture
def server(no_data, monkeypatch):
    monkeypatch.delenv("FEDBENCH_OFFLINE")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(fetching, "RETRY_PAUSE_SECONDS", 0)
    with file_server() as running:
        running.files["/data.bin"] = CONTENT
        yield running


@pytest.fixture
def remote(server):
    return Remote("toy", "data.bin", (f"{server.url}/data.bin",), SHA256)


def left_in_cache():
    return sorted(path.name for path in (cache_folder() / "toy").iterdir() if path.suffix != ".lock")


def fetch_in_a_process(remote):
    call = f"fetch(Remote('toy', 'data.bin', {remote.urls}, {SHA256!r}))"
    command = [sys.executable, "-c", f"from fedbench.datasets.fetch import *; {call}"]
    return subprocess.Popen(command, stderr=subprocess.DEVNULL)


def test_a_file_is_fetched_once_and_found_from_any_folder(server, remote, monkeypatch, tmp_path, capfd):
    path = fetch(remote)
    monkeypatch.chdir(tmp_path)
    assert fetch(remote) == path
    assert path.read_bytes() == CONTENT
    assert len(server.requests) == 1
    assert left_in_cache() == ["data.bin"]
    assert capfd.readouterr() == ("", "")


def test_a_fetched_file_can_be_shared_like_any_other(remote, tmp_path):
    (tmp_path / "plain").touch()
    assert fetch(remote).stat().st_mode == (tmp_path / "plain").stat().st_mode


@pytest.mark.parametrize("harm", [Path.unlink, lambda path: path.write_bytes(b"damaged")])
@pytest.mark.parametrize("own_digest", [False, True])
def test_a_lost_or_damaged_file_is_mended(remote, harm, own_digest):
    if own_digest:
        remote = replace(remote, sha256=str(len(CONTENT)), digest=lambda path: str(path.stat().st_size))
    harm(fetch(remote))
    assert fetch(remote).read_bytes() == CONTENT


def test_a_404_is_not_retried_and_the_next_source_is(server, remote):
    fetch(replace(remote, urls=(f"{server.url}/gone", *remote.urls)))
    assert [path for path, _ in server.requests] == ["/gone", "/data.bin"]


def test_when_all_fail_the_message_says_what_to_put_where(server, remote):
    server.files.clear()
    with pytest.raises(DataUnavailable, match="404") as failure:
        fetch(remote)
    assert f"Download {remote.urls[0]} and save it as {remote.cached}" in str(failure.value)
    remote.cached.write_bytes(CONTENT)
    assert fetch(remote) == remote.cached


def test_passing_errors_are_retried_and_lasting_ones_given_up(server, remote):
    server.faults = [503] * 5
    with pytest.raises(DataUnavailable, match="503"):
        fetch(remote)
    assert len(server.requests) == fetching.ATTEMPTS
    assert fetch(remote).read_bytes() == CONTENT


def test_a_wrong_checksum_leaves_nothing(server, remote):
    server.files["/data.bin"] = b"<html>Please log in</html>"
    with pytest.raises(DataUnavailable, match=f"wrong checksum: expected sha256 {SHA256}"):
        fetch(remote)
    assert left_in_cache() == []


def test_a_file_that_fails_a_doubtful_checksum_is_kept_until_the_right_one_comes(server, remote):
    server.files["/data.bin"], remote = b"other", replace(remote, if_wrong=lambda path: f"It holds {path.read_text()}.")
    with pytest.raises(DataUnavailable, match=r"It holds other\.$"):
        fetch(remote)
    server.files["/data.bin"] = CONTENT
    assert fetch(remote).read_bytes() == CONTENT
    assert left_in_cache() == ["data.bin"]


def test_a_cut_download_resumes_for_as_long_as_it_advances(server, remote):
    server.faults = ["cut"] * 4
    assert fetch(remote).read_bytes() == CONTENT
    assert [start for _, start in server.requests] == [None, *(f"bytes={2**22 - 2**n}-" for n in (21, 20, 19, 18))]


def test_a_server_that_always_cuts_off_gives_a_clear_message_and_no_file(server, remote):
    server.ranges, server.faults = False, ["cut"] * 4
    with pytest.raises(DataUnavailable, match="cut off"):
        fetch(remote)
    assert not remote.cached.exists()
    assert fetch(remote).read_bytes() == CONTENT


def test_a_silent_server_times_out(server, remote, monkeypatch):
    monkeypatch.setattr(fetching, "TIMEOUT_SECONDS", 0.5)
    server.faults = ["stall"]
    assert fetch(remote).read_bytes() == CONTENT


@pytest.mark.parametrize("part", [b"stale", CONTENT, CONTENT + b"more"], ids=["stale", "whole", "too long"])
def test_a_leftover_part_never_spoils_the_file(remote, part):
    remote.cached.parent.mkdir(parents=True)
    remote.cached.with_name(".data.bin.partial").write_bytes(part)
    assert fetch(remote).read_bytes() == CONTENT


@pytest.mark.parametrize("how", [signal.SIGTERM, signal.SIGKILL])
def test_a_stopped_process_leaves_no_file_and_the_next_resumes(server, remote, how):
    server.faults = ["stall"]
    part = remote.cached.with_name(".data.bin.partial")
    with fetch_in_a_process(remote) as process:
        while process.poll() is None and not (part.exists() and part.stat().st_size):
            time.sleep(0.02)
        process.send_signal(how)
    assert not remote.cached.exists()
    assert fetch(remote).read_bytes() == CONTENT
    assert server.requests[-1][1] is not None
    assert left_in_cache() == ["data.bin"]


def test_ctrl_c_keeps_only_the_hidden_part(remote, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("tqdm.tqdm.update", interrupt)
        fetch(remote)
    assert left_in_cache() == [".data.bin.partial"]
    assert fetch(remote).read_bytes() == CONTENT


def test_four_processes_make_one_copy_from_one_request(server, remote):
    processes = [fetch_in_a_process(remote) for _ in range(4)]
    assert [process.wait() for process in processes] == [0] * 4
    assert remote.cached.read_bytes() == CONTENT
    assert (left_in_cache(), len(server.requests)) == (["data.bin"], 1)


@pytest.mark.parametrize("kind", ["folder", "file URL", "http URL"])
def test_a_mirror_serves_even_offline(server, remote, monkeypatch, tmp_path, kind):
    folder = tmp_path / "my mirror"
    (folder / "toy").mkdir(parents=True)
    (folder / "toy" / "data.bin").write_bytes(CONTENT)
    server.files = {"/mirror/toy/data.bin": CONTENT}
    places = {"folder": str(folder), "file URL": folder.as_uri(), "http URL": f"{server.url}/mirror/"}
    monkeypatch.setenv("FEDBENCH_MIRROR", places[kind])
    monkeypatch.setenv("FEDBENCH_OFFLINE", "1")
    assert fetch(remote).read_bytes() == CONTENT


def test_a_bad_mirror_is_checked_like_a_source(server, remote, monkeypatch):
    server.files["/toy/data.bin"] = b"tampered"
    monkeypatch.setenv("FEDBENCH_MIRROR", server.url)
    assert fetch(remote).read_bytes() == CONTENT
    assert [path for path, _ in server.requests] == ["/toy/data.bin", "/data.bin"]


def test_offline_contacts_no_source_and_messages_hide_passwords(server, remote, monkeypatch):
    monkeypatch.setenv("FEDBENCH_OFFLINE", "1")
    monkeypatch.setenv("FEDBENCH_MIRROR", server.url.replace("//", "//me:secret@"))
    with pytest.raises(DataUnavailable, match="FEDBENCH_OFFLINE") as failure:
        fetch(remote)
    assert [path for path, _ in server.requests] == ["/toy/data.bin"]
    assert "secret" not in str(failure.value)


def test_a_small_disk_is_refused_before_writing(remote, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=10**6))
    with pytest.raises(DataUnavailable, match="needs 4 MB, and its disk has 1 MB free"):
        fetch(remote)
    assert left_in_cache() == []


def test_a_read_only_cache_serves_what_it_has_and_names_the_remedy(remote, monkeypatch):
    def refuse(*_, **__):
        raise OSError(errno.EROFS, "Read-only file system")

    fetch(remote)
    monkeypatch.setattr(Path, "mkdir", refuse)
    assert fetch(remote).read_bytes() == CONTENT
    with pytest.raises(DataUnavailable, match="Set FEDBENCH_DATA"):
        fetch(replace(remote, dataset="other"))


def test_importing_writes_nothing_and_loads_no_extra(tmp_path):
    code = (
        "import sys; from fedbench import datasets; datasets.card('picai'); datasets.card('picai-phantom');"
        "assert not {'SimpleITK', 'monai', 'torch'} & set(sys.modules)"
    )
    home = {"HOME": str(tmp_path), "XDG_CACHE_HOME": str(tmp_path), "FEDBENCH_DATA": ""}
    subprocess.run([sys.executable, "-c", code], env=os.environ | home, cwd=tmp_path, check=True)
    assert list(tmp_path.iterdir()) == []


def test_a_built_mirror_serves_a_machine_with_no_network(server, remote, monkeypatch, tmp_path):
    remotes = (remote, replace(remote, name="large.bin", large=True))
    monkeypatch.setattr(public, "REMOTES", remotes)
    build_mirror = runpy.run_path(str(Path(__file__).parents[1] / "download" / "build_mirror.py"))["build_mirror"]
    assert build_mirror(tmp_path / "mirror", ["picai", "picai-phantom"]) == []
    assert [path.name for path in (tmp_path / "mirror" / "toy").glob("*.bin")] == ["data.bin"]
    monkeypatch.setenv("FEDBENCH_MIRROR", str(tmp_path / "mirror"))
    monkeypatch.setenv("FEDBENCH_OFFLINE", "1")
    assert fetch(remote).read_bytes() == CONTENT
    assert len(server.requests) == 1


def test_download_prints_a_summary_or_a_clear_error(command, no_data):
    assert "synthetic" in command("download", "spc-synthetic").stdout
    for arguments, words in [
        (["heart"], "save it as"),
        (["hart"], "Did you mean 'heart'"),
        (["heart", "--fold", "0"], "for picai"),
        (["picai", "--fold", "5"], "no fold 5"),
    ]:
        result = command("download", *arguments)
        assert (result.returncode, result.stdout) == (2, "")
        assert words in result.stderr
