"""The limits on sites and model columns. All rows here are generated."""

import numpy as np
import pandas as pd
import pytest

import fedbench
from fedbench import FedbenchError


def define(features, sites=2, classes=2, **options):
    rows = np.arange(len(features))
    features.add_prefix("x").assign(site=rows % sites, y=rows // sites % classes).to_csv("all.csv", index=False)
    fedbench.new_benchmark("mine", "all.csv", site="site", label="y", **options)


def numbers(rows, columns):
    return pd.DataFrame(np.random.default_rng(0).normal(size=(rows, columns)).round(4))


@pytest.mark.slow
def test_a_thousand_columns_are_read():
    table = numbers(20, 1000)
    define(table)
    np.testing.assert_array_equal(fedbench.load("mine")["0"].drop(columns="label"), table[::2])


def test_a_thousand_sites_are_read_and_no_more():
    with pytest.raises(FedbenchError, match="1,001 sites"):
        define(numbers(5005, 1), sites=1001)
    define(numbers(5000, 1), sites=1000)
    assert fedbench.load("mine").summary()["patients"].tolist() == [5] * 1000


def test_a_wide_header_is_refused_before_its_rows_are_read(tmp_path):
    header = ",".join(["site", "y", *(f"x{number}" for number in range(3000))])
    (tmp_path / "wide.csv").write_text(header + "\n" + ("1," * 3001 + "1\n") * 2 + '"unclosed')
    with pytest.raises(FedbenchError, match="3,000 columns, and the limit is 2,000"):
        fedbench.new_benchmark("mine", tmp_path / "wide.csv", site="site", label="y")


def test_levels_unknowns_and_outputs_count():
    levels = pd.DataFrame(np.tile(np.arange(100) // 2, (41, 1)).T).map("level {}".format)
    with pytest.raises(FedbenchError, match="2,009 columns"):
        define(levels)
    gaps = numbers(40, 101)
    gaps.iloc[0] = np.nan
    with pytest.raises(FedbenchError, match=r"2,020 columns \(202 for each of 10 outputs\)"):
        define(gaps, classes=10, outcome="classes")
