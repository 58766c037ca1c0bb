import gzip
import shlex
import shutil
import struct
from pathlib import Path

import numpy as np
import pytest

import fedbench
from fedbench import FedbenchError
from fedbench.datasets.picai import Grid, find_scans, read_volume, write_volume
from fedbench.datasets.scans.preprocessing import least_share_inside
from fedbench.importing import dicom, new_studies

pydicom = pytest.importorskip("pydicom")
from tests.picai.dicom_files import IDENTIFYING, edit, make_enhanced, write_study  # noqa: E402


@pytest.fixture
def exported(tmp_path):
    random, turn = np.random.default_rng(0), (1, 0, 0, 0, 0.96, 0.28, 0, -0.28, 0.96)
    grid = Grid((6, 20, 24), (0.5, 0.7, 3.0), (-5.0, 8.0, 40.0), turn)
    scans = [(random.integers(0, 999, grid.shape).astype(np.uint16), grid) for _ in range(3)]
    return tmp_path / "study", scans, write_study(tmp_path / "study", *scans)


def test_the_three_series_are_found_ordered_and_rescaled_and_no_tag_reaches_the_output(exported, command, tmp_path):
    folder, scans, files = exported
    shutil.copy(files[4][0], folder / "copy.dcm")
    done = command("preprocess", folder, "--out", tmp_path / "out", "--shape", 4, 16, 16)
    assert done.returncode == 0, done.stderr
    for path, (voxels, grid) in zip(find_scans(tmp_path / "out")["study"], scans, strict=True):
        found, own = read_volume(path)
        assert ((found == voxels).all(), own.differences(grid)) == (True, [])
    written = b"".join(path.read_bytes() for path in (tmp_path / "out").rglob("*") if path.is_file())
    for tag in IDENTIFYING.values():
        assert tag.encode() not in written + (done.stdout + done.stderr).encode()


def chosen(folder, series=None):
    """The number and b-value of each channel's series, for the one study in `folder`."""
    found = new_studies.find(folder, series)
    assert found.doubts == {}
    return [(int(one.contrast.number), one.contrast.b_value) for one in found.scans[folder.name]]


USUAL = [(4, None), (7, None), (6, 1400)]


def unlink(paths):
    for path in paths:
        path.unlink()


def without_preamble(files, *, keep_meta, implicit=True):
    for path in (path for own in files.values() for path in own):
        header = pydicom.dcmread(path)
        if keep_meta:
            path.write_bytes(path.read_bytes()[132:])
        else:
            pydicom.dcmwrite(path, pydicom.Dataset(dict(header.items())), implicit_vr=implicit, little_endian=True)


def compress(paths):
    for path in paths:
        (header := pydicom.dcmread(path)).compress(pydicom.uid.RLELossless)
        header.save_as(path)


WAYS_TO_STORE = {
    "no preamble": lambda files: without_preamble(files, keep_meta=True),
    "no file header": lambda files: without_preamble(files, keep_meta=False),
    "no file header, explicit": lambda files: without_preamble(files, keep_meta=False, implicit=False),
    "enhanced": lambda files: [make_enhanced(own) for own in files.values()],
    "enhanced, a file for each b-value": lambda files: [make_enhanced(files[6][n : n + 6]) for n in (0, 6, 12)],
    "enhanced, with the ADC among the diffusion frames": lambda files: make_enhanced(files[6] + files[7]),
    "enhanced, no file header": lambda files: without_preamble({4: [make_enhanced(files[4])]}, keep_meta=False),
    "compressed": lambda files: compress([*files[4], make_enhanced(files[6])]),
    "one UID for all files": lambda files: edit(files[4], SOPInstanceUID="1.2.3"),
    "an unused series without geometry": lambda files: edit(files[5], PixelSpacing=None),
    "a fat-suppressed T2 as well": lambda files: edit(files[5], SeriesDescription="t2_tse_tra", ScanOptions="FS"),
    "a T2 that says it is not": lambda files: edit(files[4], SeriesDescription="Ax T2 frFSE non-FS FA 140"),
}


@pytest.mark.slow
@pytest.mark.parametrize("way", WAYS_TO_STORE)
def test_the_way_a_study_is_stored_changes_no_voxel(exported, way):
    folder, scans, files = exported
    WAYS_TO_STORE[way](files)
    for series, (voxels, grid) in zip(new_studies.find(folder).scans["study"], scans, strict=True):
        found, own = series.read()
        assert ((found == voxels).all(), own.differences(grid)) == (True, [])


def private(group, creator, element, kind, spell, maker=""):
    def store(header, b_value):
        header.private_block(group, creator or "lost", create=True).add_new(element, kind, spell(b_value))
        header.Manufacturer = maker
        if creator is None:
            del header[group, 0x10]

    return store


B_VALUES = {
    "Siemens, as bytes": private(0x19, "SIEMENS MR HEADER", 0x0C, "OB", lambda b: f"{b:<4}".encode()),
    "Siemens, without the creator": private(0x19, None, 0x0C, "UN", lambda b: f"{b:<4}".encode(), "Siemens"),
    "GE": private(0x43, "GEMS_PARM_01", 0x39, "IS", lambda b: [10**9 + b, 8, 0, 0]),
    "GE, as bytes": private(0x43, "GEMS_PARM_01", 0x39, "OB", lambda b: f"{10**9 + b}\\8\\0\\0".encode()),
    "Philips": private(0x2001, "Philips Imaging DD 001", 0x03, "FL", float),
    "Philips, as bytes": private(0x2001, "PHILIPS IMAGING DD 001", 0x03, "OB", lambda b: struct.pack("<f", b)),
    "Canon": lambda header, b: header.update({"ImageComments": f"b={b}(0.445,0.000,0.895)"}),
    "the standard": lambda header, b: header.update({"DiffusionBValue": float(b)}),
}


@pytest.mark.slow
@pytest.mark.parametrize("maker", B_VALUES)
def test_each_makers_b_value_is_read(exported, maker):
    for path in exported[2][6]:
        header = pydicom.dcmread(path)
        b_value = int(header[0x19, 0x100C].value)
        header.remove_private_tags()
        B_VALUES[maker](header, b_value)
        # Siemens names a calculated image after the b-values that it was made from.
        header.SequenceName = "*ep_b50_800"
        header.file_meta.TransferSyntaxUID = pydicom.uid.ExplicitVRLittleEndian
        header.save_as(path)
    assert chosen(exported[0]) == USUAL


def test_the_trace_is_taken_from_among_the_directions(exported):
    folder, _, files = exported
    for direction in "xy":
        copies = [shutil.copy(path, f"{path}{direction}") for path in files[6][12:]]
        edit(copies, SOPInstanceUID=pydicom.uid.generate_uid(), DiffusionDirectionality="DIRECTIONAL")
    edit(files[6], DiffusionDirectionality="ISOTROPIC")
    assert [one.path for one in new_studies.find(folder).scans["study"][2].ordered()[0]] == files[6][12:]


def test_a_real_enhanced_file_lies_where_nibabel_puts_it(tmp_path):
    nibabel = pytest.importorskip("nibabel")
    packed = Path(nibabel.__file__).parent / "nicom" / "tests" / "data" / "philips_mprage.dcm.gz"
    (tmp_path / "scan").write_bytes(gzip.decompress(packed.read_bytes()))
    affine = pytest.importorskip("nibabel.nicom.dicomwrappers").wrapper_from_file(tmp_path / "scan").affine
    (series,) = dicom.find_exams(tmp_path)[tmp_path.name].series
    frames, gap = series.ordered()
    ends = sorted(tuple((affine @ [0, 0, index, 1])[:3]) for index in (0, 175))
    np.testing.assert_allclose(sorted(tuple(frames[index].position) for index in (0, -1)), ends, atol=0.01)
    assert (len(frames), gap) == (176, pytest.approx(1, abs=1e-3))


FAT = "series 4 .* is a fat-suppressed"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda files: files[7][2].unlink(), "series 7 .* has a missing slice: after 2"),
        (lambda files: files[7][0].unlink(), "series 7 .* has 5 slices, and lacks some"),
        (lambda files: files[6][-1].unlink(), r"b=1400\) has 5 slices, and lacks some"),
        (lambda files: unlink(files[7][2:] + files[6][2:6] + files[6][8:12] + files[6][14:]), "covers only 33%"),
        (lambda files: unlink(files[4][3:]), "series 4 .* covers only 50%"),
        (lambda files: (unlink(files[4][::2]), edit(files[4][1::2], SliceThickness=3)), "series 4 .* missing slice"),
        (lambda files: unlink(files[6][12:]), r"b=800\) is below the b-value of 1,000"),
        (lambda files: [edit(files[n], FrameOfReferenceUID=f"1.{n}") for n in (4, 7)], "different frames of reference"),
        (lambda files: edit(files[4], ScanOptions=["SAT1", "FS"]), FAT),
        (lambda files: edit(files[4], ScanOptions="SFS"), FAT),
        (lambda files: edit(files[4], ScanningSequence=["SE", "IR"]), FAT),
        (lambda files: edit(files[4], SeriesDescription="t2_tirm_tra"), FAT),
        (lambda files: edit(files[4], SeriesDescription="T2W_mDIXON"), FAT),
        (lambda files: edit(files[4], ImageType=["DERIVED", "PRIMARY", "M", "WATER"]), FAT),
        (lambda files: edit([make_enhanced(files[4])], SpectrallySelectedSuppression="FAT"), FAT),
        (lambda files: edit(files[5], SeriesDescription="T2 repeat"), "series 4 .*, series 5 .* --series t2w=NUMBER"),
        (lambda files: unlink(files[7] + files[6][12:]), "no series of ADC.*\n.*below the b-value"),
        (lambda files: edit(files[4][:1], PixelSpacing=None), "IM[0-9]+ lacks a slice's position or spacing"),
        (lambda files: files[4][1].write_bytes(files[4][1].read_bytes()[:-500]), "IM[0-9]+ is damaged"),
        (lambda files: files[4][0].write_bytes(files[4][0].read_bytes()[:400]), "IM[0-9]+ is a damaged"),
        (lambda files: (path := make_enhanced(files[4])).write_bytes(path.read_bytes()[:-500]), "IM[0-9]+ is damaged"),
        (lambda files: edit(files[2], StudyInstanceUID="1.2.3"), "several studies"),
    ],
)
def test_what_is_wrong_is_named(exported, tmp_path, spoil, message):
    spoil(exported[2])
    with pytest.raises(FedbenchError, match=message):
        fedbench.preprocess(exported[0], out=tmp_path / "out", shape=(2, 16, 16))
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("name", ["4", "TSE_TRA"])
def test_the_remedy_for_an_ambiguous_series_works(exported, name):
    edit(exported[2][5], SeriesDescription="T2 repeat")
    assert chosen(exported[0], {"t2w": name}) == USUAL


def test_only_a_number_overrules_the_header(exported):
    folder, _, files = exported
    edit(files[4], SeriesDescription="t2_dixon_in")
    files[7][0].unlink()
    assert "Dixon" in new_studies.find(folder, {"t2w": "dixon"}).doubts["study"][0]
    assert chosen(folder, {"t2w": "4", "adc": "7"}) == USUAL


@pytest.fixture
def export(exported, tmp_path):
    """A sound study, one with a repeated T2, and one as volumes. Series 5 is a T1 in the first."""
    folder, scans = tmp_path / "export", exported[1]
    write_study(folder / "one", *scans)
    files = write_study(folder / "study two", *scans)
    edit(files[4], SeriesNumber=5)
    edit(files[5], SeriesNumber=3, SeriesDescription="t2_tse_tra")
    for channel, scan in zip(("T2W", "ADC", "HBV"), scans, strict=True):
        write_volume(folder / f"three_{channel}.nii.gz", *scan)
    return folder


@pytest.mark.parametrize("verb", ["preprocess", "predict"])
def test_sound_studies_are_done_and_a_doubtful_one_is_settled_by_its_name(export, command, request, tmp_path, verb):
    start = ["--shape", 4, 16, 16] if verb == "preprocess" else [request.getfixturevalue("saved_model")]
    arguments = [verb, *start, export, "--out", tmp_path / "out"]

    def done():
        return sorted({path.name.split("_")[0] for path in (tmp_path / "out").glob("*.mha")})

    refused = command(*arguments)
    assert (refused.returncode, done()) == (2, ["one", "three"])
    remedy = refused.stderr.partition("Name one with ")[2].partition(",")[0].replace("NUMBER", "5")
    assert command(*arguments, *shlex.split(remedy), "--overwrite").returncode == 0
    assert done() == ["one", "study two", "three"]


def test_a_number_for_all_studies_takes_no_series_of_another_kind(export):
    found = new_studies.find(export, {"t2w": "5"})
    assert [found.scans[case][0].contrast.number for case in ("one", "study two")] == ["4", "5"]
    for series, message in [({"on:t2w": "4"}, "Did you mean 'one'"), ({"t2w": "55"}, "No study has")]:
        with pytest.raises(FedbenchError, match=message):
            new_studies.find(export, series)


def test_faulty_studies_can_be_skipped(export, tmp_path, caplog):
    (export / "three_HBV.nii.gz").unlink()
    assert fedbench.preprocess(export, out=tmp_path / "out", shape=(4, 16, 16), skip_faulty=True) == ["one"]
    assert "three: there is no three_hbv.nii.gz" in caplog.text


@pytest.mark.slow
def test_real_studies_give_the_same_prediction_as_dicom(samples, saved_model, tmp_path):
    for case, scans in (studies := find_scans(samples / "bpmri")).items():
        files = write_study(tmp_path / "export" / case, *map(read_volume, scans))
    make_enhanced(files[6])
    for source, out in ((samples / "bpmri", "theirs"), (tmp_path / "export", "ours")):
        fedbench.predict(saved_model, source, tmp_path / out, probabilities=True)
    for case in studies:
        ours, theirs = (read_volume(tmp_path / out / "probabilities" / f"{case}.mha") for out in ("ours", "theirs"))
        assert (np.ptp(theirs[0]) > 0.5, ours[1].differences(theirs[1])) == (True, [])
        # In bfloat16, the headers' last digits can round an activation the other way.
        np.testing.assert_allclose(ours[0], theirs[0], atol=0.02)


def test_the_share_of_a_lesion_that_a_crop_keeps():
    mask, grid = np.zeros((4, 20, 20), np.uint8), Grid((4, 20, 20), (1.0, 1.0, 3.0))
    mask[1, 8:12, 8:12] = mask[2, 9:11, 2:6] = 1
    assert least_share_inside(mask, grid, Grid((4, 5, 5), (2.0, 2.0, 3.0), (5.5, 5.5, 0.0))) == 0.25
