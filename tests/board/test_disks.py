"""A read-only cache costs only the resuming, and a full disk is reported with its path."""

import errno
import os
import shutil
from pathlib import Path

import pandas as pd
import pyarrow.parquet as pq
import pytest

import fedbench
from fedbench.engine import spill
from fedbench.utils import files


@pytest.mark.slow
@pytest.mark.parametrize("code", [errno.EROFS, errno.EACCES])
def test_a_run_with_a_read_only_cache_gives_the_same_scores(code, tmp_path, monkeypatch, command):
    expected = fedbench.run("prostate-synthetic", "glore", repeats=3).scores
    (cache := tmp_path / "cache").mkdir()
    monkeypatch.setenv("FEDBENCH_DATA", str(cache))
    monkeypatch.setattr(spill, "_LARGEST_IN_MEMORY", 0)

    def refusing(call):
        def refuse(path, *arguments, **options):
            if Path(path).is_relative_to(cache):
                raise OSError(code, os.strerror(code), str(path))
            return call(path, *arguments, **options)

        return refuse

    # Permissions do not bind root, as whom tests may run.
    for name in ("mkdir", "open"):
        monkeypatch.setattr(os, name, refusing(getattr(os, name)))
    done = command("run", "prostate-synthetic", "--method", "glore", "--repeats", 3, "--out", tmp_path / "run")
    assert (done.returncode, "cannot resume" in done.stderr, list(cache.iterdir())) == (0, True, []), done.stderr
    assert pd.read_parquet(tmp_path / "run/scores.parquet")["value"].equals(expected["value"])


def no_room(*arguments, **options):
    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


def test_a_full_disk_is_reported_with_the_file_that_the_user_would_have_got(tmp_path, monkeypatch, command):
    monkeypatch.setattr(pq, "ParquetWriter", no_room)
    done = command("run", "prostate-synthetic", "--method", "glore", "--repeats", 2, "--out", tmp_path / "run")
    assert (done.returncode, list(tmp_path.iterdir())) == (2, [])
    assert f"{tmp_path / 'run/scores.parquet'}: No space left on device. Make room" in done.stderr


def test_a_librarys_own_error_is_called_a_full_disk_only_if_it_is_one(tmp_path, monkeypatch):
    def save():
        with files.atomic_file(tmp_path / "weights.pth"):
            raise RuntimeError("unexpected pos 64 vs 0")

    with pytest.raises(RuntimeError):
        save()
    usage = shutil.disk_usage(tmp_path)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage._replace(free=0))
    with pytest.raises(OSError, match="No space left") as caught:
        save()
    assert caught.value.filename == str(tmp_path / "weights.pth")


def test_of_two_exclusive_writers_the_first_to_finish_wins(tmp_path):
    with pytest.raises(FileExistsError), files.atomic_file(tmp_path / "name.toml", exclusive=True) as slower:
        slower.write_text("slower")
        files.write_text(tmp_path / "name.toml", "faster", exclusive=True)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["faster"]
