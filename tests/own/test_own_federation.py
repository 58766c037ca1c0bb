import csv
import io
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import train_test_split

import fedbench
from fedbench import benchmarks

ONE_TABLE = {"label": "outcome", "site": "hospital", "positive": ["died"], "synthetic": True}


def as_folder(patients, change=lambda name, frame: frame):
    Path("sites").mkdir()
    for name, (_, frame) in zip("abcd", patients.groupby("Hospital", sort=False), strict=True):
        change(name, frame.drop(columns="Hospital")).to_csv(f"sites/{name}.csv", index=False)
    return "sites"


def test_local_scores_of_version_1_equal_sklearn(patients):
    patients.to_csv("all.csv", index=False)
    fedbench.new_benchmark("mine", "all.csv", **ONE_TABLE)
    released = benchmarks.get("mine").at_version(1)
    scores = fedbench.run(released, "glore", repeats=1).scores.query("arm == 'local' and metric == 'auc'")
    number = np.random.RandomState(1234).randint(0, 10_000_000)
    for site, found in zip(scores["silo"], scores["value"], strict=True):
        rows = patients[patients["Hospital"] == site]
        x = np.c_[rows[["Age", "Lactate"]], rows["Ward"] == "ICU", rows["Ward"] == "surgery"]
        y = rows["Outcome"] == "died"
        x_train, x_test, y_train, y_test = train_test_split(x, y, test_size=0.2, stratify=y, random_state=number)
        fit = LogisticRegression(solver="newton-cholesky", tol=1e-12).fit(x_train, y_train)
        assert found == pytest.approx(roc_auc_score(y_test, fit.decision_function(x_test)))


def test_every_command_works_and_site_names_stay_text(patients, command, tmp_path):
    patients.to_csv("all.csv", index=False)
    lines = [
        "new-benchmark mine all.csv --label outcome --site hospital --positive died --synthetic",
        "list",
        "download mine",
        "info mine --plot silos.svg",
        "run mine --method shrinkage --out run",
        "verify run --repeats 2",
        "submit run --no-rerun",
        "leaderboard --site site",
        "reproduce mine --repeats 3 --out four",
        "reproduce mine --repeats 3 --figure 5 --out five",
        "export mine --out exported",
    ]
    for line in lines:
        done = command(*line.split())
        assert done.returncode == 0, (line, done.stderr)
    assert [path.name for path in tmp_path.iterdir()] == ["work"]
    assert not [path for path in Path().rglob("*") if path.stem == "x" or set(path.name) & set("<>=")]
    for path in [*Path().rglob("*.html"), *Path().rglob("*.md"), Path("silos.svg")]:
        assert "<script>alert" not in path.read_text("utf-8"), path
    assert "&lt;script&gt;alert(1)&lt;/script&gt;" in Path("site/mine.html").read_text("utf-8")
    by_silo = {kind: command("leaderboard", "--by-silo", "--format", kind).stdout for kind in ("csv", "latex")}
    for text in (by_silo["csv"], Path("four/comparison.csv").read_text(), Path("five/comparison.csv").read_text()):
        cells = {cell for row in csv.reader(io.StringIO(text)) for cell in row}
        assert ("'=1+1" in cells, "=1+1" in cells) == (True, False)
    assert r"a\_b\%" in by_silo["latex"]


def test_a_folder_of_files_as_people_save_them(patients, caplog):
    fedbench.new_benchmark("clean", as_folder(patients), label="Outcome", positive=["died"])
    expected = fedbench.load("clean").digest()
    b, c = (pd.read_csv(f"sites/{name}.csv") for name in "bc")
    b.rename(columns=str.upper).assign(WARD=b["Ward"].str.upper()).to_csv(
        "sites/b.csv", sep=";", decimal=",", index=False
    )
    c.to_excel("sites/c.xlsx", index=False, startrow=2)
    Path("sites/c.csv").unlink()
    with Path("sites/d.csv").open("a") as file:
        file.write("\n50,1.0,ICU,\n")
    assert fedbench.load("clean").digest() == expected
    assert "dropped 1 of the rows (no Outcome): 123" in caplog.text


def test_sites_with_different_columns_get_the_network(patients):
    folder = as_folder(patients, lambda name, frame: frame.drop(columns="Lactate") if name == "a" else frame)
    with pytest.raises(fedbench.FedbenchError, match="Site 'a' has no 'Lactate'"):
        fedbench.new_benchmark("mine", folder, label="Outcome", positive=["died"], model="logistic")
    fedbench.new_benchmark("mine", folder, label="Outcome", positive=["died"])
    means = fedbench.run("mine", "fedavg", repeats=3).standings.set_index("method")["mean"]
    assert means["centralized"] > means["fedavg"] > means["base-rate"] + 0.1


def test_unknown_values_are_kept(patients):
    patients.loc[::5, "Lactate"], patients.loc[::7, "Ward"] = np.nan, "?"
    patients.to_csv("all.csv", index=False)
    fedbench.new_benchmark("mine", "all.csv", **ONE_TABLE)
    assert fedbench.load("mine").summary()["patients"].sum() == len(patients)
    assert fedbench.run("mine", "glore", repeats=3, references=False).standings["mean"][0] > 0.75


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        (lambda frame: frame, {"positive": []}, "Say which are positive"),
        (lambda frame: frame, {"positive": ["dead"]}, "Unknown value of outcome 'dead'"),
        (lambda frame: frame, {"label": "outcomes"}, "Unknown column of all.csv 'outcomes'"),
        (lambda frame: frame, {"site": None}, "with --site"),
        (lambda frame: frame.assign(patient_id=frame.index), {}, "may identify patients"),
        (lambda frame: frame.assign(Note="note " + frame.index.astype(str)), {}, "leave it out with --ignore"),
        (lambda frame: frame.assign(Hospital="one"), {}, "at least 2 sites"),
        (lambda frame: frame.head(123), {}, "at least 5 patients"),
        (lambda frame: frame.assign(Outcome="died"), {}, "same class"),
    ],
)
def test_what_is_unclear_is_refused(change, options, message, patients):
    change(patients).to_csv("all.csv", index=False)
    with pytest.raises(fedbench.FedbenchError, match=message):
        fedbench.new_benchmark("mine", "all.csv", **ONE_TABLE | options)
    assert not Path("benchmarks").exists()


@pytest.mark.parametrize(
    ("column", "value", "message"),
    [("Ward", "home", "row 5, column 'Ward'"), ("Outcome", "moved", "row 5, column 'Outcome'"), ("Age", None, "Row 5")],
)
def test_data_that_no_longer_fits_is_named_by_row(column, value, message, patients):
    patients.to_csv("all.csv", index=False)
    fedbench.new_benchmark("mine", "all.csv", **ONE_TABLE)
    patients.loc[3, column] = value
    patients.to_csv("all.csv", index=False)
    with pytest.raises(fedbench.FedbenchError, match=message):
        fedbench.load("mine")


def test_a_definition_moves_with_its_data_and_is_checked(patients, tmp_path, monkeypatch):
    patients.to_csv("all.csv", index=False)
    fedbench.new_benchmark("mine", "all.csv", **ONE_TABLE)
    moved = shutil.copytree(Path.cwd(), tmp_path / "moved") / "benchmarks/mine.toml"
    Path("all.csv").unlink()
    monkeypatch.setenv("FEDBENCH_BENCHMARKS", str(moved.parent))
    assert len(fedbench.load("mine")) == 4
    moved.write_text(moved.read_text().replace('"numeric"', '"number"'))
    with pytest.raises(fedbench.FedbenchError, match=r"column 'Age' .*Invalid enum value 'number'"):
        fedbench.load("mine")


PLUGIN = """
import numpy as np, pandas as pd
from fedbench import Card, Column, SiloCard, TabularDataset
from fedbench.strategies import FedAvg

class Borrowed(FedAvg):
    pass

def load():
    x = np.linspace(-2, 2, 60)
    frames = {site: pd.DataFrame({"x": x, "label": (x > 0).astype(int)}) for site in "ab"}
    card = Card("toy", "Toy", "Made up.", "Here", "None", {site: SiloCard(site) for site in frames}, synthetic=True)
    return TabularDataset(card, frames, dict.fromkeys(frames, (Column("x"),)))
"""


def test_other_packages_register_through_entry_points(command, monkeypatch):
    Path("toy_plugin.py").write_text(PLUGIN)
    record = Path("toy_plugin-1.0.dist-info")
    record.mkdir()
    (record / "METADATA").write_text("Metadata-Version: 2.1\nName: toy-plugin\nVersion: 1.0\n")
    (record / "entry_points.txt").write_text(
        "[fedbench.datasets]\ntoy = toy_plugin:load\n"
        "[fedbench.strategies]\nborrowed = toy_plugin:Borrowed\nbroken = toy_plugin:Absent\n"
    )
    monkeypatch.syspath_prepend(Path.cwd())
    assert command("list").stdout.count("From the package toy-plugin") == 3
    result = fedbench.run("toy", "borrowed", out="run")
    assert (result.standings["mean"][0], result.manifest["synthetic"]) == (1, True)
    assert fedbench.verify("run", repeats=2).status == "rerun"
    assert "could not be loaded" in command("run", "toy", "--method", "broken").stderr
