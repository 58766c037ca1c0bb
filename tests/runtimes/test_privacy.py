"""A deployment with an epsilon: whose noise it is, and that the epsilon covers all that a site sends."""

import json
import math
import shutil

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import special, stats
from sklearn.metrics import roc_auc_score

import fedbench
from fedbench.api.serve import result_of
from fedbench.deployment import private, risk_counts, serving, table_files
from fedbench.deployment.simulation import write_sites
from fedbench.deployment.study import DeployedStudy
from fedbench.engine.options import Options
from fedbench.runtimes import node, wire
from fedbench.runtimes.ledger import ledger_of
from fedbench.runtimes.link import FINISH, SURVEY, VALIDATE
from fedbench.runtimes.privacy import noise_for
from fedbench.runtimes.refusal import ERRORS, FAILED
from fedbench.runtimes.secret_site import SECRET, SecretSite
from fedbench.strategies.fedavg import FedAvg
from fedbench.strategies.scaffold import Scaffold
from fedbench.utils.errors import FedbenchError
from tests.runtimes.handover import Handover, Killed
from tests.runtimes.support import method_of, small

pytest.importorskip("opacus")
ZERO = torch.zeros(9, dtype=torch.float64)


def deploy(folder, methods="fedavg", repeats=2, channel="plain", **settings):
    """The NVFlare export needs no framework, and its sites are those of any deployment."""
    settings = {"epsilon": 3} | settings
    options = {"repeats": repeats, "settings": settings, "channel": channel, "with_rows": True}
    fedbench.deploy(small(), methods, folder, runtime="nvflare", **options)
    DeployedStudy.read(folder / "sites" / "gb").write(folder / "server")
    return folder / "sites" / "gb"


def carry_out(folder, fault=lambda silo, number: None):
    serving.serve(folder / "server", transport := Handover(folder / "sites", fault))
    study = DeployedStudy.read(folder / "server")
    return result_of(study, study.methods[0], folder / "server" / "state"), transport


def ask(site, step="local", weights=ZERO, number=1, survey=None, **federation):
    """One call to a site that has just been started."""
    started = serving.open_node(site)
    facts = wire.decode(started.handle(wire.encode({"kind": "greeting"})))["facts"]
    federation = {"method": 0, "candidate": 0, "repeat": 0, "tuning": False, "without": None} | federation
    call = {"federation": federation, "number": 0, "step": step, "tensors": [weights], "patients": 900}
    heading = {"kind": "calls", "number": number, "facts": wire.digest_of_facts(facts), "after": None}
    answer = wire.decode(started.handle(wire.encode(heading | {"calls": [call | {"survey": survey}]})))
    return answer.get("error") or answer["replies"][0]


def test_no_copy_of_a_sites_files_gives_its_noise(tmp_path):
    site = deploy(tmp_path)
    serving.open_node(site)
    twin = shutil.copytree(site, tmp_path / "copy" / "gb")
    assert (ask(site) - ask(twin)).abs().min() > 1e-9


@pytest.mark.slow
@pytest.mark.parametrize("batch_size", ["none", 32])
def test_every_draw_is_new_and_is_accounted_for(tmp_path, monkeypatch, batch_size):
    from opacus.accountants import RDPAccountant

    trainings, draws = [], []
    noised, uniform = SecretSite.noised, type(SECRET).uniform

    def record(site, *arguments):
        training = noised(site, *arguments)
        trainings.extend([training] * (site.name == "gb"))
        return training

    monkeypatch.setattr(SecretSite, "noised", record)
    monkeypatch.setattr(type(SECRET), "uniform", lambda *arguments: draws.append(uniform(*arguments)) or draws[-1])
    deploy(tmp_path, ["fedavg", "cyclic"], batch_size=batch_size)
    result, _ = carry_out(tmp_path)

    # 3 silos × 2 methods × 2 repeats, with 3 federations of 3 × 5 steps, and 2 sets of counts.
    assert len(draws) == 12 * (45 * (1 if batch_size == "none" else 2) + 2)
    assert len({float(draw.ravel()[0]) for draw in draws}) == len(draws)
    plan = result.manifest["details"]["privacy"]["sites"]["gb"]
    steps = [(one.noise.multiplier, one.noise.sample_rate, one.steps) for one in trainings]
    assert sum(count for *_, count in steps) == plan["steps"] == 180
    for tested in range(3):
        accountant = RDPAccountant()
        # A changed row moves a sum of gradients by two norms, and a set of counts by √2.
        accountant.history = [(multiplier / 2, rate, count) for multiplier, rate, count in steps[: 18 * (2 - tested)]]
        accountant.history += [(plan["count_deviation"] / math.sqrt(2), 1.0, 4)] * tested
        assert 2.8 < accountant.get_epsilon(1e-5) <= 3 + 1e-9


def test_full_batches_meet_epsilon_for_a_changed_row_by_the_exact_gaussian_formula(tmp_path):
    """Balle and Wang 2018, theorem 8."""
    plan = private.NoisePlan.of(DeployedStudy.read(deploy(tmp_path, repeats=5)), 400)
    for mu in (2 * math.sqrt(5 * 3 * 15) / plan.noise_multiplier, math.sqrt(2 * 5 * 2) / plan.count_deviation):
        assert 1e-7 < stats.norm.cdf(mu / 2 - 3 / mu) - math.exp(3) * stats.norm.cdf(-mu / 2 - 3 / mu) <= 1e-5


@pytest.mark.slow
@pytest.mark.parametrize(("epsilon", "rate", "steps"), [(3, 0.08, 100), (1, 0.5, 15), (8, 0.01, 1000), (3, 1.0, 100)])
def test_sampled_batches_meet_epsilon_for_a_changed_row_by_integration(epsilon, rate, steps):
    """At worst, the row's gradient turns from +1 to −1. This integrates the Rényi divergence of those two mixtures."""
    sigma = noise_for(FedAvg(epsilon=epsilon), rate, steps).multiplier
    x, width = np.linspace(-20 * sigma - 130, 20 * sigma + 130, 20_001, retstep=True)
    one, other = (
        special.logsumexp([stats.norm.logpdf(x, mean, sigma) for mean in (0, side)], 0, [[1 - rate], [rate]])
        for side in (1, -1)
    )
    orders = np.arange(1.5, 64, 0.25)
    costs = steps * special.logsumexp(orders[:, None] * (one - other) + other, 1, width) / (orders - 1)
    # Canonne, Kamath and Steinke 2020, proposition 12.
    spent = (costs + np.log1p(-1 / orders) - np.log(1e-5 * orders) / (orders - 1)).min()
    assert (0.98 if rate == 1 else 0.2) * epsilon < spent <= epsilon + 0.01


def test_masks_are_on_with_an_epsilon_too(tmp_path):
    site = deploy(tmp_path, channel=None)
    assert carry_out(tmp_path)[0].manifest["details"]["privacy"]["sites"]["gb"]["federations"] == 2
    assert DeployedStudy.read(site).masked and "masked" in (site / "sent.log").read_text()


def test_the_secret_draws_have_the_right_distributions():
    assert stats.kstest(SECRET.about("noise").normal(50_000), "norm").pvalue > 1e-9
    assert stats.kstest(SECRET.about("sample").uniform(50_000), "uniform").pvalue > 1e-9


def test_the_counts_carry_the_stated_noise(tmp_path):
    site = deploy(tmp_path, repeats=12)
    counts = torch.stack([ask(site, FINISH, repeat=repeat)[0] for repeat in range(12)])
    # Zero weights put every patient at a risk of one half, which leaves the other bands empty.
    noise = (
        counts[:, :, [0, 1, 2, 3, 4, 6, 7]].ravel()
        / private.NoisePlan.of(DeployedStudy.read(site), 400).count_deviation
    )
    assert 0.65 < noise.std() < 1.4


def test_only_counts_and_noised_tensors_leave_and_exact_scores_stay(tmp_path):
    site = deploy(tmp_path, "ditto")
    result, transport = carry_out(tmp_path)
    answers = [wire.decode(data) for data in transport.replies]
    assert [answer["facts"]["hashes"] for answer in answers[:3]] == [{}] * 3
    assert {answer["seconds"] for answer in answers} == {0}
    replies = [reply for answer in answers for reply in answer.get("replies", [])]
    assert {tuple(reply.shape) for reply in replies if not isinstance(reply, list)} == {(9,)}
    # Personalization trains three more times, which the server is not told.
    finishes = {(tuple(reply[0].shape), int(reply[1])) for reply in replies if isinstance(reply, list)}
    assert finishes == {(risk_counts.SHAPE, 3), (risk_counts.SHAPE, 0), ((0,), 3)}
    exact = pd.read_csv(site / private.EXACT_SCORES)
    assert sorted(zip(exact["arm"], exact["repeat"], strict=True)) == [
        (arm, repeat) for arm in ("federated", "free-riding") for repeat in (0, 1)
    ]
    assert exact["auc"].between(0, 1).all()
    result.save(tmp_path / "run")
    assert json.loads((tmp_path / "run" / "manifest.json").read_text())["details"]["privacy"]["methods"] == ["ditto"]


def test_with_little_noise_the_servers_scores_are_near_the_sites(tmp_path):
    site = deploy(tmp_path, repeats=1, epsilon=500)
    scores = carry_out(tmp_path)[0].scores.query("silo == 'gb' and arm == 'federated'").set_index("metric")["value"]
    exact = pd.read_csv(site / private.EXACT_SCORES).iloc[0]
    for name in ("auc", "brier", "prevalence", "net_benefit_20"):
        assert scores[name] == pytest.approx(exact[name], abs=0.08)


@given(st.integers(0, 1000), st.integers(1, 200))
def test_estimates_count_every_patient_and_are_exact_without_noise(seed, patients):
    random = np.random.default_rng(seed)
    risks = random.choice([0.025, 0.15, 0.5, 0.9], patients + 2)
    labels = np.append(random.random(patients) < risks[:patients], [0, 1]).astype(np.uint8)
    counts = risk_counts.count(np.log(risks / (1 - risks)), labels)
    expected = [roc_auc_score(labels, risks), np.mean((risks - labels) ** 2)]
    assert risk_counts.estimate(counts, len(risks), ["auc", "brier"]) == pytest.approx(expected)
    (prevalence,) = risk_counts.estimate(counts + random.normal(0, 9, counts.shape), len(risks), ["prevalence"])
    assert prevalence * len(risks) == pytest.approx(round(prevalence * len(risks)))


def test_labels_have_no_say_in_the_split(tmp_path):
    site = deploy(tmp_path)
    study, federation = DeployedStudy.read(site), {"method": 0, "candidate": 0, "repeat": 1}
    frame = pd.read_parquet(site / table_files.TABLE)
    positions = []
    for labels in (frame["label"], frame["label"].mask(frame.index < 9, 1 - frame["label"])):
        hospital = private.PrivateHospital(study, "gb", frame.assign(label=labels), site)
        positions.append(hospital.site(federation).rows.index)
    assert torch.equal(*positions)


@pytest.mark.parametrize("step", ["local", FINISH])
def test_a_restarted_site_repeats_its_answer_and_gives_no_second(tmp_path, step):
    site = deploy(tmp_path)
    first = ask(site, step)
    shutil.rmtree(site / "state")
    torch.testing.assert_close(ask(site, step), first, rtol=0, atol=0)
    for change in ({"weights": ZERO + 1}, {"number": 2}):
        assert "second answer would exceed epsilon" in ask(site, step, **change)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        ({"step": SURVEY}, "no survey"),
        ({"survey": torch.eye(9)}, "no survey"),
        ({"step": VALIDATE}, "only a federation's last model"),
        ({"repeat": 2}, "does not cover"),
        ({"method": -1}, "does not cover"),
        ({"repeat": 0.0}, "does not cover"),
        ({"method": False}, "does not cover"),
        ({"candidate": -1}, "does not cover"),
        ({"tuning": True}, "does not cover"),
        ({"without": "nobody"}, "does not cover"),
        ({"without": "gb"}, "free-rider does not train"),
        ({"weights": ZERO + math.inf}, "must be numbers below"),
    ],
)
def test_a_site_refuses_what_its_plan_does_not_hold(tmp_path, call, message):
    assert message in ask(deploy(tmp_path), **call)


def test_an_error_is_paid_for_or_kept_at_the_site(tmp_path):
    (tmp_path / "telling.py").write_text(
        "from fedbench.strategies.fedavg import FedAvg\n"
        "class Telling(FedAvg):\n"
        "    def local(self, silo, weights):\n"
        "        raise ValueError(silo.train(weights))\n"
        "    def personalize(self, silo, weights):\n"
        "        raise ValueError(f'first row {silo.rows.x[0]}')\n"
    )
    site = deploy(tmp_path / "study", tmp_path / "telling.py")
    assert ask(site) == FAILED
    assert "second answer" in ask(site)
    assert ask(site, FINISH)[0].shape == risk_counts.SHAPE
    assert not (site / private.EXACT_SCORES).exists()


def test_the_reason_that_a_table_cannot_be_used_stays_at_the_site(tmp_path):
    site = deploy(tmp_path)
    table_files.write_table(site, pd.read_parquet(site / table_files.TABLE).assign(psa=math.inf), True)
    with pytest.raises(FedbenchError, match="psa"):
        fedbench.site(site, unmasked=True)
    assert wire.decode(serving.answer(site, wire.encode({"kind": "greeting"})))["error"] == FAILED
    assert "psa" in (site / ERRORS).read_text()


def test_crashes_cost_no_epsilon(tmp_path, monkeypatch):
    deploy(tmp_path)
    keep, crashes = wire.keep, [True, False, False, True]

    def keep_or_crash(path, data):
        if path.match(f"gb/state/*/{node.SAVED}") and crashes and crashes.pop():
            raise Killed
        keep(path, data)

    monkeypatch.setattr(wire, "keep", keep_or_crash)
    for _ in range(2):
        with pytest.raises(Killed):
            carry_out(tmp_path)
    result, _ = carry_out(tmp_path, lambda silo, number: ["node restarted", "doubled"][number % 2])
    assert result.manifest["trainings"] == 3
    with pytest.raises(FedbenchError, match="second answer would exceed epsilon"):
        carry_out(tmp_path)


@pytest.mark.parametrize(
    ("change", "message"), [("data", "has changed"), ("study", "has changed"), ("ledger", "no ledger")]
)
def test_nothing_resets_what_was_spent(tmp_path, change, message):
    ask(site := deploy(tmp_path))
    if change == "data":
        shutil.copy(site.parent / "it" / table_files.TABLE, site)
    elif change == "study":
        (site / "study.json").write_text((site / "study.json").read_text().replace('"rounds": 3', '"rounds": 9'))
    else:
        ledger_of(site, DeployedStudy.read(site).id).unlink()
    with pytest.raises(FedbenchError, match=message):
        fedbench.site(site, unmasked=True)


def test_a_folder_cannot_switch_a_site_to_seeded_noise(tmp_path):
    study = DeployedStudy.plan(
        small(), [method_of(small(), "fedavg", epsilon=3.0)], Options(range(1), 7, runtime="flower")
    )
    site = write_sites(study, tmp_path)["gb"]
    with pytest.raises(FedbenchError, match="follows from the seed"):
        fedbench.site(site)
    assert "has not joined" in wire.decode(serving.answer(site, wire.encode({"kind": "greeting"})))["error"]


@pytest.mark.parametrize("other", [Scaffold(), Scaffold(epsilon=8), Scaffold(epsilon=3, delta=1e-3)], ids=str)
def test_all_methods_share_one_epsilon(tmp_path, other):
    with pytest.raises(FedbenchError, match="same epsilon and delta"):
        fedbench.deploy(small(), [FedAvg(epsilon=3), other], tmp_path, runtime="nvflare")


def test_a_patient_may_not_have_several_rows(tmp_path):
    frame = pd.read_parquet((site := deploy(tmp_path)) / table_files.TABLE)
    table_files.write_table(site, frame.assign(**{table_files.PATIENT: frame.index // 2}), True)
    with pytest.raises(FedbenchError, match="Epsilon covers one row"):
        fedbench.site(site, unmasked=True)


def test_a_private_study_has_one_repeat_by_default(tmp_path):
    assert list(DeployedStudy.read(deploy(tmp_path, repeats=None)).options.repeats) == [0]
