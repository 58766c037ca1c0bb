import os
import shutil
from importlib.metadata import entry_points
from unittest.mock import Mock

from fedbench.utils import plugins


def test_packages_are_read_once_and_again_after_one_is_installed_or_removed(tmp_path, monkeypatch):
    record, site = tmp_path / "late-1.0.dist-info", tmp_path / "site"
    record.mkdir()
    (record / "METADATA").write_text("Name: late\nVersion: 1.0\n")
    (record / "entry_points.txt").write_text("[fedbench.strategies]\nlate = late:Late\n")
    site.mkdir()
    # Two changes within one tick of the file system's clock would have the same time.
    os.utime(site, (0, 0))
    monkeypatch.syspath_prepend(site)
    monkeypatch.setattr(plugins, "entry_points", scans := Mock(wraps=entry_points))
    assert ["late" in plugins.registered("strategies") for _ in range(3)] == [False] * 3
    assert scans.call_count == 1

    record = record.rename(site / record.name)
    assert plugins.registered("strategies")["late"].value == "late:Late"
    shutil.rmtree(record)
    os.utime(site, (1, 1))
    assert "late" not in plugins.registered("strategies")
