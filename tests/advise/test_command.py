import json
import os
import re
from pathlib import Path

import pandas as pd
import pytest

from fedbench.advice.rule import TITLES
from fedbench.api.advise import advise
from perf.advise import ALIKE, hospital
from tests.outcomes.support import benchmark_of, generated

SYNTHETIC = ("--cohorts", "prostate-synthetic")


def test_the_page_stands_alone_and_holds_nothing_of_a_patient(command, tmp_path):
    patients = hospital(40, ALIKE, 0)[0].astype(object).assign(ID=[f"Patient-{row}-Q" for row in range(40)])
    patients.loc[3, "psa"], patients.loc[4, "volume"] = 1234.56, "call Mr Smith"
    file = tmp_path / "<script>alert(1).csv"
    patients.to_csv(file, index=False)
    cached = set(Path(os.environ["FEDBENCH_DATA"]).rglob("*"))
    done = command("advise", file, *SYNTHETIC, "--out", tmp_path / "out")
    assert (done.returncode, "(synthetic data)" in done.stdout, "Mr Smith" in done.stderr) == (0, True, True)
    assert set(Path(os.environ["FEDBENCH_DATA"]).rglob("*")) == cached
    texts = {path.name: path.read_text() for path in (tmp_path / "out").glob("[!.]*") if path.suffix != ".png"}
    page, pictures = re.subn(r'src="data:image/png;base64,[^"]+"', "", texts.pop("report.html"))
    assert (pictures, re.findall(r'(?:src|href)="(?!data:)', page)) == (4, [])
    for text in (page, *texts.values()):
        assert "synthetic" in text
        assert not re.search(r"Smith|Patient-\d|1,?234\.[56]|alert\(", text)
    assert all(words in page for words in ("not a medical device", "at stake", "the chance is", "fewer than 5"))
    assert json.loads(texts["advice.json"])["recommendation"] in TITLES
    assert "already exists" in command("advise", file, *SYNTHETIC, "--out", tmp_path / "out").stderr


def test_the_example_hospital_gets_a_recommendation_with_its_model():
    advice = advise(Path(__file__).parents[2] / "examples/hospital.csv", cohorts="prostate-synthetic")
    assert advice.recommendation in ("alone", "borrow", "personalize")
    assert set(advice.coefficients["option"]) == {advice.recommendation}
    alone = advice.learning_curve.query("option == 'alone'")
    assert alone["brier"].is_monotonic_decreasing
    assert "(synthetic data)</h4>" in advice._repr_html_()


@pytest.mark.parametrize("kind", ["binary", "classes", "labels", "number", "survival"])
def test_any_table_benchmark_can_be_the_others(kind, tmp_path):
    cohorts, new = benchmark_of(kind, (300, 200, 60)), generated(kind, (40,), seed=1)[0]["site0"]
    pd.concat([new, cohorts.dataset["site2"][:20]]).drop(columns="dose").to_csv(tmp_path / "ours.csv", index=False)
    advice = advise(tmp_path / "ours.csv", tmp_path / "out" if kind == "survival" else None, cohorts=cohorts)
    assert (advice.left_out, advice.recommendation != "alone") == (("site2",), True)
    assert set(advice.coefficients["term"]) == {"intercept", "age", "sodium", "marker"}


def test_without_the_real_cohorts_it_fails_with_the_remedy(command, no_data, tmp_path):
    hospital(40, ALIKE, 0)[0].to_csv(tmp_path / "ours.csv", index=False)
    done = command("advise", tmp_path / "ours.csv", "--out", tmp_path / "out")
    assert (done.returncode, done.stdout, (tmp_path / "out").exists()) == (2, "", False)
    assert "Could not get prostate/data.pkl" in done.stderr
    assert "Did you mean 'prostate-19'" in command("advise", tmp_path / "ours.csv", "--cohorts", "prostate19").stderr


def test_a_public_cohorts_own_file_is_not_set_beside_itself(samples, command, tmp_path):
    done = command("advise", samples / "germany1_raw.xlsx", "--fill-median", "--out", tmp_path / "out")
    found = json.loads((tmp_path / "out/advice.json").read_text())
    assert (done.returncode, found["left_out"], found["patients"], found["data"]) == (0, ["de1"], 774, "real")
    assert "10 public cohorts with 4,850 patients" in done.stdout
    assert len(pd.read_csv(tmp_path / "out/coefficients.csv")) >= 4
