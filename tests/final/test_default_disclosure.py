"""The server of a default study, with all that it received, tries to work out one patient. The data is generated.

Each attack runs on sites with the default rules, and on sites that allow cells of one patient.
"""

from collections import defaultdict
from itertools import combinations
from typing import NamedTuple

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from scipy.optimize import brentq
from scipy.special import expit, logit

import fedbench
from fedbench.final import description, performance
from fedbench.final.coding import Coding
from fedbench.final.counts import Counts, Sums
from fedbench.final.fit import Final
from fedbench.runtimes import link
from fedbench.small_cells import Rules
from tests.final.deployed import conducted, deployed
from tests.final.tables import federation_of, patients, with_site_terms
from tests.runtimes.conftest import ticking_clock  # noqa: F401

pytestmark = pytest.mark.usefixtures("ticking_clock")
RULES = pytest.mark.parametrize("min_count", [None, 1], ids=["default", "off"])


class Server(NamedTuple):
    sums: dict
    """By step: each request's last tensor, with the sum of the replies."""
    profiles: dict
    coding: Coding
    final: Final


@pytest.fixture
def server_of(tmp_path, monkeypatch):
    finals = []
    monkeypatch.setattr(performance, "RESAMPLES", 10)
    monkeypatch.setattr("fedbench.report.study_page.write_study", lambda folder, final, _: finals.append(final))

    def server_of(frame, min_count):
        folders = deployed(federation_of(frame), tmp_path, None, train=True)
        for site in frame["site"].unique():
            fedbench.site(folders[site], min_count=min_count)
        received, sums, profiles = list(conducted(tmp_path).received()), defaultdict(list), {}
        plan = finals[0].plan
        for call, silo, reply in received:
            if silo is None:
                assert call["masking"]["silos"] is None
                sums[call["step"]].append((call["tensors"][-1].numpy(), [part.numpy() for part in reply]))
            elif call["step"] == link.DESCRIBE:
                own = description.unpacked(reply[1], plan.described)
                profiles[silo] = {column.name: one for column, one in zip(plan.described, own, strict=True)}
            else:
                assert call["step"] in (link.KEYS, link.EVALUATE, link.KEEP)
        pooled = Counts(*sums["<count>"][0][1]), Sums(*sums["<sum>"][0][1])
        return Server(sums, profiles, Coding(plan, Rules(min_count or 3), *pooled), finals[0])

    return server_of


def recovered(guesses, truth):
    return any(np.allclose(guess, truth, rtol=1e-3, atol=0) for guess in guesses)


@pytest.mark.slow
@RULES
@pytest.mark.parametrize("men", [0.3, 0.7], ids=["in the entry", "implied by the margins"])
def test_hessians_do_not_solve_for_the_one_man_with_hiv(server_of, min_count, men):
    """The attacker is even told each site's intercepts and margins, which no real server gets."""
    frame = patients().drop(columns="treated")
    frame["sex"] = np.where(np.random.default_rng(1).random(len(frame)) < men, "male", "female")
    frame["hiv"] = np.where((frame["sex"] == "female") & (frame.index % 5 == 0), "yes", "no")
    frame.loc[7, ["sex", "hiv"]] = "male", "yes"
    server = server_of(frame, min_count)
    coding, rarer = server.coding, server.coding.names[2].removeprefix("sex = ")
    values = np.column_stack([frame["age"], frame["sodium"], frame["sex"] == rarer, frame["hiv"] == "yes"])
    x, equations, outputs = (values - coding.centres) / coding.scales, [], []
    for slopes, (_, _, hessian) in server.sums["<newton>"][1:]:
        slopes, both, margin, intercepts = slopes[0, 0], hessian[0, 2, 3], 0.0, {}
        for site, rows in frame.groupby("site").indices.items():
            offsets, events = x[rows] @ slopes, frame["label"][rows].sum()
            intercepts[site] = brentq(lambda at, o=offsets, e=events: expit(at + o).sum() - e, -9, 9, xtol=1e-14)
            weights = expit(intercepts[site] + offsets) * expit(-intercepts[site] - offsets)
            sex, hiv = weights @ values[rows, 2:]
            both, margin = both + sex * hiv / weights.sum(), margin + hiv
        weight = np.clip(both if rarer == "male" else margin - both, 1e-12, 0.25)
        outputs.append((logit(0.5 - np.sqrt(0.25 - weight)), intercepts["site0"] + x[7, 2:] @ slopes[2:]))
        equations.append(slopes[:2])
    size, known = np.transpose(outputs)
    solved = (np.linalg.lstsq(equations, sign * size - known, rcond=None)[0] for sign in (1, -1))
    guesses = [coding.centres[:2] + coding.scales[:2] * one for one in solved]
    assert len(equations) >= 3
    assert recovered(guesses, values[7, :2]) == (min_count == 1)


@RULES
def test_a_site_cannot_subtract_its_own_sums_to_get_the_one_patient_with_hiv_elsewhere(server_of, min_count):
    """What the pooled products have beyond those of the first site is read as the age of the patient at the last."""
    frame = patients()
    frame["hiv"] = np.where((frame["site"] == "site0") & (frame.index % 5 == 0) | (frame.index == 449), "yes", "no")
    server = server_of(frame, min_count)
    first, last = (frame[frame["site"] == site] for site in ("site0", "site2"))
    age, hiv = map(server.coding.names.index, ("age", "hiv = yes"))
    pooled = server.sums["<moments>"][0][1][0][0, age, hiv] * server.coding.scales[age]
    others = pooled - (first["age"] - first["age"].mean())[first["hiv"] == "yes"].sum()
    assert others == pytest.approx((frame["age"][449] - last["age"].mean()) * (min_count == 1), abs=1e-4)
    assert abs(frame["age"][449] - last["age"].mean()) > 0.1
    assert any("Outside one site" in one for one in server.final.cautions) == (min_count is None)
    if min_count is None:
        frame.loc[449, "hiv"] = "no"
    terms = with_site_terms(frame.assign(hiv=frame["hiv"] == "yes"), ["age", "sodium", "treated", "hiv"])
    expected = sm.Logit(frame["label"], terms).fit(disp=0).params["hiv"]
    assert server.final.coefficients[0, 1 + server.final.terms.index("hiv = yes")] == pytest.approx(expected, rel=1e-5)


@RULES
def test_no_difference_of_sums_or_replies_is_one_patients(server_of, min_count):
    frame, random = patients(), np.random.default_rng(1)
    elsewhere, last = frame["site"] != "site2", frame.index == 449
    frame["creatinine"] = np.where(elsewhere | last, random.normal(90, 15, 450), np.nan)
    frame["packs"] = np.where((elsewhere & (frame.index % 3 == 0)) | last, random.uniform(5, 50, 450), 0.0)
    frame["stage"] = np.where(frame.index == 3, "IV", np.resize(["I", "I", "II"], 450))
    frame["given"] = frame["treated"].mask(frame.index == 9, 1 - frame["treated"])
    frame["centre"] = (frame["site"] == "site1") * 1 + (frame.index == 12)
    frame["a"], frame["b"] = (frame.index % 7 == 0) * 1, (frame.index % 7 == 1) * 1
    frame["either"] = frame["a"] + frame["b"] + (frame.index == 16)
    server = server_of(frame, min_count)
    coding, products = server.coding, server.sums["<moments>"][0][1][0][0]
    shown = [server.profiles[site] for site in ("site0", "site1")]

    # The pooled sums, less the replies of the two other sites.
    found = {}
    for name in ("creatinine", "packs"):
        total = coding.sums.values[coding.plan.counted.names.index(name)]
        found[name] = [total - sum(one[name].known * one[name].means[0] for one in shown)]
    at = coding.names.index("packs")
    scatter = products[at, at] * coding.scales[at] ** 2 - sum(
        one["packs"].known * one["packs"].variance for one in shown
    )
    found["packs by its variance"] = [np.sqrt(abs(scatter) / 0.99)]
    for name, guesses in found.items():
        own = server.profiles["site2"][name.split()[0]]
        guesses.append(own.means[0] * own.known)
        assert recovered(guesses, frame[name.split()[0]][449]) == (min_count == 1), name

    # The products of age with a term, or with a difference of terms, that is 0 for all but one patient.
    with_age = dict(zip(coding.names, products[0, :-1] * coding.scales[0] * coding.scales, strict=True))
    sums = [*with_age.values(), *(one - other for one, other in combinations(with_age.values(), 2))]
    sums.append(with_age["either"] - with_age["a"] - with_age["b"])
    for patient in (3, 9, 12, 16):
        distance = abs(frame["age"][patient] - shown[0]["age"].means[0])
        assert recovered(np.abs(sums), distance) == (min_count == 1), patient


@RULES
def test_crossed_counts_and_products_spell_out_no_patient_whom_several_columns_set_apart(server_of, min_count):
    frame, random = patients(), np.random.default_rng(1)
    frame["given"] = frame["treated"].mask(frame.index == 9, 1 - frame["treated"])
    frame["left"], frame["right"] = random.normal(50, 10, (2, 450))
    frame["total"] = (frame["left"] + frame["right"]).round(2) + 400 * (frame.index == 21)
    frame["hiv"] = (frame.index % 9 == 0) * 1
    server = server_of(frame, min_count)
    at, scales = {name: place for place, name in enumerate(server.coding.names)}, server.coding.scales
    presence = server.sums["<cross>"][0][1][3][1:, 1 + at["hiv"]]
    # With both twins crossed, the one patient in whom they differ turns out to have HIV.
    assert (abs(presence[at["given"]] - presence[at["treated"]]) == 1) == (min_count == 1)
    with_age = server.sums["<moments>"][0][1][0][0, 0, :-1] * scales[0] * scales
    distance = (with_age[at["total"]] - with_age[at["left"]] - with_age[at["right"]]) / 400
    assert recovered([server.profiles["site0"]["age"].means[0] + distance], frame["age"][21]) == (min_count == 1)
    if min_count is None:
        kept = ["age", "sodium", "treated", "left", "right", "hiv"]
        expected = sm.Logit(frame["label"], with_site_terms(frame, kept)).fit(disp=0).params[kept]
        found = pd.Series(server.final.coefficients[0, 1:], server.final.terms).dropna()
        pd.testing.assert_series_equal(found, expected, rtol=1e-6)


@pytest.mark.slow
@RULES
@pytest.mark.parametrize("column", ["sodium", "sex"])
def test_two_imputed_tables_do_not_differ_by_one_patient(server_of, min_count, column):
    frame, random = patients(), np.random.default_rng(1)
    frame["sex"] = random.choice(["female", "female", "male"], 450)
    frame["crp"] = np.where((random.random(450) < 0.3) & (frame.index != 5), np.nan, random.normal(5, 1, 450))
    frame.loc[5, column] = None
    server = server_of(frame, min_count)
    coding, site = server.coding, server.profiles["site0"]
    at = next(at for at, name in enumerate(coding.names) if name.startswith(column))
    tables = np.concatenate([products for _, (products, _) in server.sums["<moments>"]])
    assert len(tables) > 20 and np.ptp(tables[:, coding.names.index("crp"), 0]) > 1
    differences = [one for one in tables[1:, at] - tables[0, at] if abs(one[-1]) > 1e-9]
    guesses = [
        (site["age"].means[0] + coding.scales[0] * one[0] / one[-1] * (event - site["label"].means[0]), event)
        for one in differences
        for event in (0, 1)
    ]
    assert recovered(guesses, frame.loc[5, ["age", "label"]].astype(float)) == bool(guesses) == (min_count == 1)


def test_the_one_patient_of_a_category_among_many_gaps_is_filled_alike_in_all_tables(server_of, monkeypatch):
    from fedbench.final.regression_site import _Table

    frame, seen, completed = patients(), [], _Table.completed
    frame["hiv"] = (frame.index % 20 == 0) * 1
    frame.loc[(frame.index % 4 == 1) | (frame.index == 20), "sodium"] = np.nan
    monkeypatch.setattr(_Table, "completed", lambda *given: [seen.append(one) or one for one in completed(*given)])
    server_of(frame, None)
    sodium = np.concatenate([tables[:, :, 1] for _, tables in seen if tables.shape[1] == 200])
    assert np.ptp(sodium[:, 20]) == 0 < np.ptp(sodium[:, 21])


@pytest.mark.slow
def test_small_sites_a_rare_category_two_events_and_stray_gaps_give_the_in_process_model(tmp_path):
    frame = patients((200, 90, 40, 20))
    frame["stage"] = np.resize(["I", "I", "II", "III", "I"], 350)
    frame.loc[[4, 215], "stage"], frame.loc[[10, 11, 12, 220, 221, 300], "stage"] = "V", "IV"
    frame.loc[[10, 11], "label"] = 0, 1
    frame.loc[330:, "label"] = [1, 1, *[0] * 18]
    frame.loc[[3, 340], "age"], frame.loc[295, "stage"], frame.loc[frame.index % 6 == 2, "sodium"] = (
        np.nan,
        None,
        np.nan,
    )
    benchmark = federation_of(frame)
    folders = deployed(benchmark, tmp_path, None, train=True)
    transport = conducted(tmp_path, lambda silo, number: "node restarted" * (number % 7 == 3))
    fedbench.train(benchmark, out=tmp_path / "here")
    (there,) = (tmp_path / "state" / "results").iterdir()
    for name in ("coefficients", "validation", "sites", "sample_size"):
        pd.testing.assert_frame_equal(
            *(pd.read_csv(one / f"{name}.csv") for one in (there, tmp_path / "here")), rtol=1e-6
        )
    errors = pd.read_csv(there / "coefficients.csv").set_index("term")["se"]
    assert list(errors.index[errors.isna()]) == ["stage = V"]
    sites, validation = (pd.read_csv(there / name).set_index("site") for name in ("sites.csv", "validation.csv"))
    assert validation.loc["site3", "estimate"].isna().all() and validation.loc["site1", "estimate"].notna().all()
    assert sites.loc["site3"].iloc[-1][["mean", "sd"]].isna().all()
    frame[frame["site"] == "site1"].to_csv(tmp_path / "new.csv", index=False)
    own, here = (
        fedbench.predict(model, tmp_path / "new.csv", tmp_path / "out.csv", site="site1", overwrite=True)
        for model in (folders["site1"] / "model", tmp_path / "here")
    )
    pd.testing.assert_frame_equal(own, here, rtol=1e-6)
    assert len(transport.exchanges) <= 25
    assert "Newton's method, without this site's intercept" in (folders["site1"] / "sent.log").read_text()


def test_a_site_refuses_the_default_fit_without_masks_or_with_a_lower_minimum(tmp_path, monkeypatch):
    benchmark = federation_of(patients())
    plain = deployed(benchmark, tmp_path / "plain", None, train=True, channel="plain")
    with pytest.raises(fedbench.FedbenchError, match="needs masks"):
        fedbench.site(plain["site0"], unmasked=True)
    deployed(benchmark, tmp_path, None, train=True)
    monkeypatch.setattr(Rules, "strictest", lambda *_: Rules(1))
    with pytest.raises(fedbench.FedbenchError, match="smaller cells than its rules"):
        conducted(tmp_path)
