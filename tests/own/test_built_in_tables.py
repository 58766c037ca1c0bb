"""Refusals are rare on sound data: the built-in tables, saved as one file each, pass `new-benchmark`."""

import numpy as np
import pandas as pd
import pytest

import fedbench
from fedbench.plugins import STUDIES

QUESTIONS = {
    "malaria": ("'age' may be in different units", {"keep": ["age"]}),
    "prostate-19": ("'psa' may be in different units", {"keep": ["psa"]}),
    "lymph-nodes": ("'age' is -1 in 1 of the rows", {"missing": ["none"]}),
}


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["prostate", "prostate-19", "prostate-synthetic", "heart", "heart-mixed", "spc-synthetic", *STUDIES]
)
def test_only_three_built_in_tables_raise_a_question(mirror, name):
    dataset = fedbench.load(name)
    rows = pd.concat(dict(dataset), names=["silo"]).reset_index("silo")
    rows.to_csv("all.csv", index=False)
    kind, names = dataset.outcome.name if dataset.outcome else "binary", [one.name for one in dataset.outcome_columns]
    options = {"time": names[0], "event": names[1]} if kind == "survival" else {"label": names, "outcome": kind}
    question, answer = QUESTIONS.get(name, (None, {}))
    if question:
        with pytest.raises(fedbench.FedbenchError, match=f"^{question}"):
            fedbench.new_benchmark("mine", "all.csv", site="silo", **options)
    fedbench.new_benchmark("mine", "all.csv", site="silo", **options, **answer)
    if len(rows) < 10_000:
        numbers = [column.name for column in dataset.all_columns if column.kind == "numeric"]
        np.testing.assert_allclose(pd.concat(dict(fedbench.load("mine")))[numbers], rows[numbers].astype(float))
