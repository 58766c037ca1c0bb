"""`download picai` against a loopback server whose archives hold phantoms in the real layout."""

import hashlib
import io
import shlex
import shutil
import subprocess
import sys
import zipfile
from dataclasses import replace

import pytest

from fedbench import datasets
from fedbench.datasets import archives, fetch
from fedbench.datasets.picai import preprocess, public
from fedbench.utils.errors import FedbenchError
from tests.picai.file_server import file_server


def zipped(members, compression=zipfile.ZIP_STORED):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", compression) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return buffer.getvalue()


@pytest.fixture
def zenodo(phantoms, no_data, monkeypatch, tmp_path):
    root = phantoms.studies[0].scans[0].parents[2]
    labels = {
        f"picai_labels-abc/{p.relative_to(root / 'picai_labels')}": p.read_bytes()
        for p in root.glob("picai_labels/**/*.*")
    }
    with file_server() as server:

        def serve(remote, content):
            server.files[f"/{remote.name}"] = content
            (tmp_path / "served").write_bytes(content)
            return replace(remote, urls=(f"{server.url}/{remote.name}",), sha256=remote.digest(tmp_path / "served"))

        def images(fold):
            scans = [path for study in phantoms.select(fold=fold) for path in study.scans]
            members = {f"{path.parent.name}/{path.name}": path.read_bytes() for path in scans}
            return zipped(members | {name.replace("t2w", "cor"): b"coronal" for name in members if "t2w" in name})

        monkeypatch.setattr(public, "SPLITS", serve(public.SPLITS, (root / "splits.json").read_bytes()))
        monkeypatch.setattr(public, "LABELS", serve(public.LABELS, zipped(labels)))
        monkeypatch.setattr(
            public, "IMAGES", [serve(remote, images(fold)) for fold, remote in enumerate(public.IMAGES)]
        )
        # GitHub packs its archive anew, and with more files than are used.
        server.files["/picai_labels.zip"] = zipped(
            labels | {"picai_labels-abc/README.md": b"new"}, zipfile.ZIP_DEFLATED
        )
        monkeypatch.setattr(fetch, "RETRY_PAUSE_SECONDS", 0)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.delenv("FEDBENCH_OFFLINE")
        yield server


def with_images():
    return [study.case for study in datasets.load("picai").studies if study.scans]


def test_labels_then_one_fold_then_the_rest(zenodo, phantoms, command):
    assert "CC BY-NC 4.0" in command("download", "picai", "--labels-only").stderr
    assert (len(zenodo.requests), with_images()) == (2, [])
    assert "fedbench download picai" in command("preprocess", "picai").stderr

    zenodo.faults = ["cut"]
    assert command("download", "picai", "--fold", 3).returncode == 0
    assert zenodo.requests[-1][1] is not None
    assert with_images() == [study.case for study in phantoms.select(fold=3)]
    assert len(preprocess(datasets.load("picai", folds=[3]), phantoms.preprocessing)) == len(with_images())

    assert command("download", "picai").returncode == 0
    assert datasets.load("picai").summary().equals(phantoms.summary())
    assert len(zenodo.requests) == 2 + 2 + 4
    assert not [*fetch.cache_folder().rglob("*_cor.mha"), *fetch.cache_folder().rglob("*fold*.zip")]


def test_a_deleted_scan_or_mask_is_noticed_and_mended(zenodo, command):
    command("download", "picai", "--fold", 0)
    study = datasets.load("picai", folds=[0]).studies[0]
    study.scans[1].unlink()
    study.mask.unlink()
    assert command("download", "picai", "--fold", 0).returncode == 0
    assert study.scans[1].exists()
    assert study.mask.exists()


def test_the_remedy_for_a_wrong_image_checksum_works(zenodo, phantoms, command, monkeypatch, tmp_path):
    monkeypatch.setattr(public, "IMAGES", [replace(remote, sha256="0" * 64) for remote in public.IMAGES])
    (tmp_path / "my archives").mkdir()
    (tmp_path / "my archives" / public.IMAGES[1].name).write_bytes(zenodo.files[f"/{public.IMAGES[1].name}"])
    for fold, arguments in enumerate([("--fold", 0), ("--from", tmp_path / "my archives")]):
        refused = command("download", "picai", *arguments)
        assert refused.returncode == 2
        assert hashlib.md5(zenodo.files[f"/{public.IMAGES[fold].name}"]).hexdigest() in refused.stderr
        unzip, adopt = map(shlex.split, refused.stderr.splitlines()[-2:])
        subprocess.run([sys.executable, *unzip[1:]], check=True)
        assert command(*adopt[1:]).returncode == 0
    assert with_images() == [study.case for study in phantoms.studies if study.fold in (0, 1)]


def test_a_changed_mask_fails_the_label_digest(zenodo, command):
    with zipfile.ZipFile(io.BytesIO(zenodo.files["/picai_labels.zip"])) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    mask = next(name for name in members if name.endswith(".nii.gz"))
    zenodo.files["/picai_labels.zip"] = zipped(members | {mask: b"changed"})
    assert "wrong checksum" in command("download", "picai", "--labels-only").stderr


def test_the_users_own_scans_are_used_in_place(zenodo, phantoms, command, tmp_path):
    assert "holds neither" in command("download", "picai", "--from", tmp_path).stderr
    study = phantoms.studies[0]
    shutil.copytree(study.scans[0].parent, tmp_path / "mine" / "fold0" / study.patient)
    assert command("download", "picai", "--from", tmp_path / "mine").returncode == 0
    assert with_images() == [study.case]
    assert len(zenodo.requests) == 2


def test_the_users_own_archives_are_verified_and_kept(zenodo, phantoms, command, tmp_path):
    archive = tmp_path / "mine" / "picai_public_images_fold2.zip"
    archive.parent.mkdir()
    archive.write_bytes(b"cut")
    assert "wrong checksum" in command("download", "picai", "--from", archive.parent).stderr
    archive.write_bytes(zenodo.files[f"/{archive.name}"])
    unzipped = phantoms.select(fold=0)[0]
    for scan in unzipped.scans:
        shutil.copy(scan, archive.parent)
    assert command("download", "picai", "--from", archive.parent).returncode == 0
    assert with_images() == sorted(study.case for study in (unzipped, *phantoms.select(fold=2)))
    assert hashlib.sha256(archive.read_bytes()).hexdigest() == public.IMAGES[2].sha256


@pytest.mark.parametrize("member", ["../outside.mha", "a/../../outside.mha", "{tmp}/outside.mha", "..\\outside.mha"])
def test_a_member_that_leads_outside_is_refused_by_name(tmp_path, member):
    (tmp_path / "a.zip").write_bytes(zipped({"fine.mha": b"1", member.format(tmp=tmp_path): b"2"}))
    with pytest.raises(FedbenchError, match=r"outside\.mha"):
        archives.unpack(lambda: tmp_path / "a.zip", tmp_path / "cache" / "out", str)
    assert not list(tmp_path.rglob("*.mha"))


def test_a_failed_extraction_is_never_taken_for_the_whole(tmp_path):
    whole = zipped({"first": b"1" * 50, "second": b"2" * 50})
    (tmp_path / "a.zip").write_bytes(whole.replace(b"2" * 50, b"3" * 50))
    with pytest.raises(FedbenchError, match="damaged"):
        archives.unpack(lambda: tmp_path / "a.zip", tmp_path / "out", str)
    assert not (tmp_path / "out").exists()
    (tmp_path / "a.zip").write_bytes(whole)
    assert (archives.unpack(lambda: tmp_path / "a.zip", tmp_path / "out", str) / "second").read_bytes() == b"2" * 50
