"""Counts, an outcome that is one file from outside the package, through `train`, `predict` and a deployment."""

import shutil
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm

import fedbench
from fedbench.deployment import coordinator
from tests.final.deployed import conducted, deployed
from tests.final.tables import federation_of, with_site_terms
from tests.final.test_default_fit import COLUMNS, counted
from tests.outcomes.outside import counts
from tests.runtimes.conftest import ticking_clock  # noqa: F401

pytestmark = pytest.mark.usefixtures("ticking_clock")
STUDY = """
import pandas as pd
import fedbench
from own_counts import Counts

frames = {{site: rows.drop(columns="site") for site, rows in pd.read_csv({table!r}).groupby("site")}}
card = fedbench.Card("admissions", "", "", "", "", {{site: fedbench.SiloCard(site) for site in frames}}, (), True)
columns = dict.fromkeys(frames, tuple(map(fedbench.Column, ["age", "sodium", "treated"])))
fedbench.federation(fedbench.TabularDataset(card, frames, columns, outcome=Counts()))
"""


def test_the_commands_fit_counts_and_the_saved_model_needs_no_other_file(tmp_path, command, monkeypatch):
    frame, own = counted()[:450], tmp_path / "own"
    own.mkdir()
    frame.to_csv(own / "table.csv", index=False)
    frame[frame["site"] == "site1"][COLUMNS].to_csv(tmp_path / "new.csv", index=False)
    shutil.copy(counts.__file__, own / "own_counts.py")
    (own / "study.py").write_text(STUDY.format(table=str(own / "table.csv")))
    done = command("train", own / "study.py", "--out", tmp_path / "model")
    assert done.returncode == 0, done.stderr
    assert "deviance" in Path(tmp_path, "model", "report.html").read_text()
    shutil.rmtree(own)
    monkeypatch.delitem(sys.modules, "own_counts")
    found = fedbench.predict(tmp_path / "model", tmp_path / "new.csv", tmp_path / "out.csv", site="site1")
    theirs = sm.Poisson(frame["label"], with_site_terms(frame, COLUMNS)).fit(disp=0).predict()
    np.testing.assert_allclose(found["prediction"], theirs[frame["site"] == "site1"], rtol=1e-6)


def test_a_deployment_gives_the_model_and_the_scores_of_one_process(tmp_path, monkeypatch):
    finals, benchmark = [], federation_of(counted()[:450], counts.Counts())
    monkeypatch.setattr("fedbench.report.study_page.write_study", lambda folder, final, _: finals.append(final))
    folders = deployed(benchmark, tmp_path / "fit", None, train=True)
    assert Path(counts.__file__).read_bytes() in [path.read_bytes() for path in folders["site0"].glob("*.py")]
    conducted(tmp_path / "fit")
    here = fedbench.train(benchmark, free_riders=0)
    np.testing.assert_allclose([finals[0].coefficients[0], finals[0].errors.se[0]], here[["estimate", "se"]].T)
    options = {"repeats": 1, "settings": {"rounds": 6}}
    deployed(benchmark, tmp_path / "run", **options)
    conducted(tmp_path / "run")
    there = coordinator.read_scored(tmp_path / "run" / "state", "glore")[0].scores.of(
        ("glore", "federated"), "deviance"
    )
    scores = fedbench.run(benchmark, "glore", references=False, free_riders=0, **options).scores
    np.testing.assert_allclose(there[0], scores.query("arm == 'federated'")["value"], rtol=1e-6)


def test_an_outcome_without_a_file_of_its_own_is_fitted_but_not_saved(tmp_path):
    class Local(counts.Counts):
        pass

    benchmark = federation_of(counted(), Local())
    assert pd.notna(fedbench.train(benchmark, "glore", free_riders=0)["se"]).all()
    with pytest.raises(fedbench.FedbenchError, match=r"\.py file"):
        fedbench.train(benchmark, out=tmp_path / "model")
