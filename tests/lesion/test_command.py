"""`fedbench score-lesions`, as a user runs it."""

import json
import tracemalloc
from dataclasses import replace

import numpy as np
import pytest

from fedbench import datasets
from fedbench.api.score_lesions import score_lesions
from fedbench.datasets.picai import Grid, write_volume
from fedbench.importing.lesions.case_table import read_case_table
from fedbench.utils.errors import FedbenchError

pytest.importorskip("SimpleITK")

GRID = Grid((4, 24, 24), (0.5, 0.5, 3.0), (10.0, 20.0, 30.0))
LEFT, RIGHT, NOTHING = np.zeros((3, *GRID.shape), np.float32)
LEFT[1:3, 4:10, 2:8] = RIGHT[1:3, 12:18, 14:20] = 1
# A hit at .9, a false positive at .7, a hit at .5 and a miss: AP is (1 + 2/3) / 3, and AUROC is 3.5 / 6.
CASES = {
    "a": (0.9 * LEFT, LEFT),
    "b": (0.7 * RIGHT, NOTHING),
    "c": (0.5 * RIGHT, RIGHT),
    "d": (NOTHING, LEFT),
    "e": (NOTHING, NOTHING),
}
EXPECTED = {"ap": 5 / 9, "auroc": 3.5 / 6, "score": (5 / 9 + 3.5 / 6) / 2}


def save(path, array, grid=GRID):
    path.parent.mkdir(exist_ok=True)
    if path.suffix == ".npy":
        np.save(path, array)
    elif path.suffix == ".npz":
        np.savez_compressed(path, probabilities=np.stack([1 - array, array]))
    else:
        write_volume(path, array, grid)


def write(folder, prediction="p/{}.mha", label="l/{}.nii.gz"):
    for case, (detections, mask) in CASES.items():
        save(folder / prediction.format(case), detections)
        save(folder / label.format(case), mask.astype(np.uint8))
    return (folder / prediction).parent, (folder / label).parent


def figures(result):
    assert result.returncode == 0, result.stderr
    printed = json.loads(result.stdout, parse_constant=pytest.fail)
    return pytest.approx({key: printed[key] for key in EXPECTED})


@pytest.mark.parametrize(
    ("prediction", "label"),
    [
        ("p/{}.mha", "l/{}.nii.gz"),
        ("p/{}_detection_map.nii.gz", "l/{}_label.mha"),
        ("mhd.nii/{}.npz", "l/{}.npy"),
        ("both/{}_detection_map.npy", "both/{}_label.nii"),
    ],
)
def test_formats_and_names(command, tmp_path, prediction, label):
    predictions, labels = write(tmp_path, prediction, label)
    (predictions / "._a.mha").write_text("macOS")
    assert figures(command("score-lesions", *dict.fromkeys([predictions, labels]), "--json", "--jobs", 2)) == EXPECTED


def test_an_nnunet_output_folder_needs_a_choice(command, tmp_path):
    folders = write(tmp_path, "p/{}.nii.gz")
    for case, (detections, _) in CASES.items():
        save(tmp_path / "p" / f"{case}.npz", detections + np.linspace(0, 0.001, 24) * (detections == 0))
    assert "a has two predictions" in command("score-lesions", *folders).stderr
    chosen = ("--prediction-extension", ".npz", "--extract", "dynamic", "--json")
    assert figures(command("score-lesions", *folders, *chosen)) == EXPECTED


def write_classes(folder, count, lesion):
    """Every other class finds the same wrong place."""
    folders = write(folder, "p/{}.npz")
    for case, (detections, _) in CASES.items():
        classes = [detections if number == lesion else 0.1 * np.roll(LEFT, 12, 1) for number in range(count)]
        np.savez(folder / "p" / f"{case}.npz", probabilities=np.stack(classes))
    return folders


@pytest.mark.parametrize(("count", "lesion"), [(3, 2), (4, 3), (3, 0)])
def test_the_lesion_is_named_among_more_than_two_classes(command, tmp_path, count, lesion):
    folders = write_classes(tmp_path, count, lesion)
    unnamed = command("score-lesions", *folders, "--json", "--jobs", 2)
    assert (unnamed.returncode, unnamed.stdout) == (2, "")
    assert unnamed.stderr.count(f"holds {count} classes") == unnamed.stderr.count("--lesion-class") == 1
    named = command("score-lesions", *folders, "--json", "--lesion-class", lesion)
    assert (figures(named), named.stderr) == (EXPECTED, "")
    assert json.loads(named.stdout)["settings"]["lesion_class"] == lesion


@pytest.mark.parametrize("kind", [np.uint8, np.float32])
def test_a_gland_is_not_taken_for_a_lesion(command, tmp_path, kind):
    folders, gland = write(tmp_path), np.ones(GRID.shape)
    for case, (_, mask) in CASES.items():
        save(tmp_path / "l" / f"{case}.nii.gz", (gland + mask).astype(kind))
    assert "--lesion-label" in command("score-lesions", *folders).stderr
    assert figures(command("score-lesions", *folders, "--lesion-label", 2, "--json")) == EXPECTED
    assert "No mask has the label 3" in command("score-lesions", *folders, "--lesion-label", 3).stderr

    for case, (detections, _) in CASES.items():
        save(tmp_path / "p" / f"{case}.mha", (gland + (detections > 0)).astype(kind))
    assert "--lesion-class" in command("score-lesions", *folders, "--lesion-label", 2, "--extract", "dynamic").stderr
    # All three candidates tie, and two of them are hits.
    named = command("score-lesions", *folders, "--lesion-label", 2, "--lesion-class", 2, "--json")
    assert json.loads(named.stdout)["ap"] == pytest.approx(2 / 3 * 2 / 3)


def test_numbered_lesions_and_grades_need_no_choice(command, tmp_path):
    folders = write(tmp_path)
    save(tmp_path / "l" / "a.nii.gz", (LEFT * np.where(np.arange(24) < 5, 2, 3)).astype(np.uint8))
    save(tmp_path / "l" / "d.nii.gz", (LEFT + 2 * RIGHT).astype(np.uint8))
    assert json.loads(command("score-lesions", *folders, "--json").stdout)["ap"] == pytest.approx((1 + 2 / 3) / 4)


def test_a_prediction_in_another_axis_order_needs_no_alignment(command, tmp_path):
    sitk, folders = pytest.importorskip("SimpleITK"), write(tmp_path)
    for path, code in zip(sorted(folders[0].iterdir()), ["RAS", "PIR", "SLA", "LPI", "ARS"], strict=True):
        sitk.WriteImage(sitk.DICOMOrient(sitk.ReadImage(path), code), path)
    assert figures(command("score-lesions", *folders, "--json")) == EXPECTED


def test_two_classes_need_no_choice(command, tmp_path):
    result = command("score-lesions", *write_classes(tmp_path, 2, 1), "--json")
    assert (figures(result), result.stderr) == (EXPECTED, "")


@pytest.mark.parametrize(
    ("prediction", "number", "words"),
    [("p/{}.npz", 2, "has no class 2"), ("p/{}.npz", -1, "has no class -1"), ("p/{}.mha", 2, "none was read")],
)
def test_a_class_that_is_not_there_is_refused(command, tmp_path, prediction, number, words):
    result = command("score-lesions", *write(tmp_path, prediction), "--lesion-class", number)
    assert (result.returncode, words in result.stderr) == (2, True)


FAULTS = {
    "no prediction for c": lambda path: path.unlink(),
    "no label for f": lambda path: save(path.with_name("f.mha"), LEFT),
    "c has two predictions": lambda path: save(path.with_name("c_detection_map.npy"), LEFT),
    "c.mha is not on the grid of its mask: origin": lambda path: save(path, LEFT, replace(GRID, origin=(14, 20, 30))),
    "c.mha is not on the grid of its mask: shape": lambda path: save(path, LEFT[:2], replace(GRID, shape=(2, 24, 24))),
    "c.mha is not on the grid of its mask: direction": lambda path: save(
        path, LEFT, replace(GRID, direction=(-1, 0, 0, 0, -1, 0, 0, 0, 1))
    ),
    "c: The prediction holds NaN": lambda path: save(path, np.where(LEFT, np.nan, 0)),
    "c: The prediction is a probability map": lambda path: save(path, LEFT * np.linspace(0, 1, 24)),
    "c.mha is damaged": lambda path: path.write_bytes(path.read_bytes()[:-30]),
    "c.npz is damaged": lambda path: path.rename(path.with_suffix(".npz")),
    "c.npy is damaged": lambda path: np.save(path.rename(path.with_suffix(".npy")), np.array([{}])),
}


@pytest.mark.parametrize("words", FAULTS)
def test_faults_are_refused_by_name(command, tmp_path, words):
    folders = write(tmp_path)
    FAULTS[words](tmp_path / "p" / "c.mha")
    result = command("score-lesions", *folders, "--out", tmp_path / "out")
    assert (result.returncode, result.stdout) == (2, "")
    assert words in result.stderr
    assert not (tmp_path / "out").exists()


def test_a_cropped_prediction_is_restored_by_position(command, tmp_path):
    folders = write(tmp_path)
    save(tmp_path / "p" / "c.mha", 0.5 * RIGHT[1:, 10:, 12:], Grid((3, 14, 12), GRID.spacing, (16, 25, 33)))
    assert figures(command("score-lesions", *folders, "--json", "--align", "position")) == EXPECTED


def test_a_lost_header_is_not_aligned_by_position(command, tmp_path):
    folders = write(tmp_path)
    save(tmp_path / "p" / "c.mha", 0.5 * RIGHT, Grid(GRID.shape, (1, 1, 1)))
    assert "c.mha lies far from its mask" in command("score-lesions", *folders, "--align", "position").stderr
    assert figures(command("score-lesions", *folders, "--json", "--align", "index")) == EXPECTED


def test_report_by_centre_and_its_metrics_file(command, tmp_path):
    folders, out, table = write(tmp_path), tmp_path / "out", tmp_path / "cases.csv"
    table.write_text("case,centre\na,<b>X\nb,<b>X\nc,Y\nd,Y\ne,<b>X\n")
    result = command("score-lesions", *folders, "--case-table", table, "--out", out)
    assert "Y: AUROC and score are undefined, because every case has a lesion" in result.stdout
    assert json.loads((out / "summary.json").read_text())["centres"]["<b>X"]["score"] == 1
    page = (out / "report.html").read_text()
    assert page.count("<img") == 4
    assert "<b>X" not in page
    assert "already exists" in command("score-lesions", *folders, "--out", out).stderr
    assert figures(command("score-lesions", out / "metrics.json", "--json")) == EXPECTED
    against = score_lesions(folders[1], write(tmp_path, label="copy/{}.mha")[1], baseline=out / "metrics.json")
    assert against.differences["ap"].value == pytest.approx(1 - EXPECTED["ap"])


def test_phantom_results_say_synthetic(tmp_path):
    phantoms = datasets.load("picai-phantom", cases=30, size=32)
    phantoms = phantoms.only(phantoms.studies[4:7])
    for study in phantoms.studies:
        write_volume(tmp_path / "p" / study.mask.name, *study.read_mask())
    scores = score_lesions(tmp_path / "p", phantoms, out=tmp_path / "out")
    assert scores.cohort.score == 1
    assert "synthetic" in str(scores)
    assert all("synthetic" in (tmp_path / "out" / name).read_text() for name in ("cases.csv", "report.html"))
    assert score_lesions(tmp_path / "out" / "metrics.json").synthetic


@pytest.mark.parametrize(
    "text",
    [
        "case,centre,weight\na,X,1.5\nb,Y,2\n",
        '\ufeffOur cases\r\n\r\nCase ID;Center;Weight\r\n"a"; X ;1,5\r\n;;\r\nb;Y;2',
    ],
)
def test_case_tables_as_people_save_them(tmp_path, text):
    (tmp_path / "t.csv").write_bytes(text.encode())
    table = read_case_table(tmp_path / "t.csv")
    assert (table.centres, table.weights) == ({"a": "X", "b": "Y"}, {"a": 1.5, "b": 2})


def test_a_marksheet_that_went_through_pandas_and_macos(tmp_path):
    text = "patient_id,study_id,center\n7.0,70.0,Z\u00fcrich\n7,71.0,Zu\u0308rich\n7.05,72,Oslo\n"
    (tmp_path / "t.csv").write_bytes(text.encode())
    table = read_case_table(tmp_path / "t.csv")
    assert table.centres == {"7_70": "Zürich", "7_71": "Zürich", "7.05_72": "Oslo"}
    assert table.patients == {"7_70": "7", "7_71": "7", "7.05_72": "7.05"}


def test_a_thousands_point_does_not_join_two_patients(tmp_path):
    (tmp_path / "t.csv").write_text("case;patient\na;10\nb;10.000\nc;10.00\n")
    assert read_case_table(tmp_path / "t.csv").patients == {"a": "10", "b": "10.000", "c": "10"}


@pytest.mark.parametrize("unknown", ["N/A", "nan", "-"])
def test_unknown_patients_are_not_one_person(tmp_path, unknown):
    (tmp_path / "t.csv").write_text(f"case,patient\na,{unknown}\nb,7\nc,{unknown}\n")
    with pytest.raises(FedbenchError, match="2 cases have the patient"):
        read_case_table(tmp_path / "t.csv")


def test_a_case_table_in_a_code_page_is_told_how_to_be_saved(tmp_path):
    (tmp_path / "t.csv").write_bytes("case,centre\na,Zürich\n".encode("cp1252"))
    with pytest.raises(FedbenchError, match="Save it as CSV UTF-8, or as a workbook"):
        read_case_table(tmp_path / "t.csv")


@pytest.mark.parametrize(
    ("rows", "words"),
    [
        ("a;X;1,234", "weight of a"),
        ("a;;1", "centre is empty"),
        ("", "no cases"),
        ("a;X;1\na;Y;1", "twice"),
        ("a;X;1\nb;x;1", "one way"),
    ],
)
def test_unclear_case_tables_are_refused(tmp_path, rows, words):
    (tmp_path / "t.csv").write_text(f"case;centre;weight\n{rows}\n")
    with pytest.raises(FedbenchError, match=words):
        read_case_table(tmp_path / "t.csv")


def test_volumes_are_not_kept(tmp_path):
    volume = np.pad(LEFT, ((0, 4), (0, 104), (0, 104)))
    for number in range(40):
        save(tmp_path / "p" / f"{number}.npy", volume)
        save(tmp_path / "l" / f"{number}.npy", volume)
    score_lesions(tmp_path / "p", tmp_path / "l", cases=["0"])
    tracemalloc.start()
    score_lesions(tmp_path / "p", tmp_path / "l")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 5 * volume.nbytes
