import dataclasses
import json
import multiprocessing
import pickle
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from fedbench import strategies
from fedbench.core import Budget, Training
from fedbench.learners.imaging import PAPER_PLAN, SMALL_PLAN, Cases, MonaiUNet, NnUNet, Plan, TrainerSettings
from fedbench.learners.imaging.model import flatten
from fedbench.learners.seeding import seed_globals
from fedbench.runtimes.local import LocalLink
from fedbench.runtimes.server import Server
from fedbench.runtimes.site import Site
from fedbench.strategies import FedAvg, FedProx, Scaffold
from fedbench.utils.errors import FedbenchError
from fedbench.utils.randomness import Random
from tests.imaging.shrinking import training_rows

RANDOM = Random(torch.tensor(0), (1,))
PLAN = dataclasses.replace(SMALL_PLAN, patch=(8, 16, 16), features=(8, 8, 16))
EXACT = TrainerSettings(epoch_steps=1, mixed_precision=False)
LEARNER = NnUNet(PLAN, EXACT, mirror=False)
BUDGET = Budget(rounds=2, steps=2, rate=0.01, batch_size=2, trials=1)


@pytest.fixture(scope="module")
def rows(tiny):
    return {centre: training_rows(tiny, centre) for centre in ("RUMC", "ZGT")}


def federation(rows, strategy, learner=LEARNER, budget=BUDGET):
    link = LocalLink(Site(name, own, strategy, learner, budget, RANDOM) for name, own in rows.items())
    return Server(strategy, learner, budget, link, RANDOM), link


def final(rows, strategy, learner=LEARNER, budget=BUDGET):
    return federation(rows, strategy, learner, budget)[0].run()


def blank(count, shape, spacing):
    volume = SimpleNamespace(image=np.broadcast_to(np.float32(0), (3, *shape)), mask=np.broadcast_to(0, shape))
    names = tuple(map(str, range(count)))
    return Cases(lambda name: volume, names, spacing)


def test_the_papers_plan_has_the_papers_parameters():
    with torch.device("meta"):
        network = NnUNet(PAPER_PLAN).model(FedAvg(), None, 1).parts.network()
    assert sum(parameter.numel() for parameter in network.parameters()) == 44_577_932
    assert not list(network.buffers())


def test_merged_fingerprints_of_picai_give_the_papers_plan():
    silos = {name: blank(count, (20, 256, 256), (3.0, 0.5, 0.5)) for name, count in {"a": 640, "b": 280}.items()}
    learner = NnUNet()
    assert learner.model(FedAvg(), sum(map(learner.survey, silos.values())), 920).parts.plan == PAPER_PLAN


def test_silos_of_different_sizes_get_one_network():
    silos = {"a": blank(5, (8, 16, 16), (3, 2, 2)), "b": blank(2, (16, 64, 64), (3, 2, 2))}
    server, _ = federation(silos, FedAvg(), NnUNet(recipe=EXACT), dataclasses.replace(BUDGET, rounds=1, steps=1))
    server.run()
    assert server.setup.model(None, None).parts.plan.patch == (8, 16, 16)


def test_silos_of_different_spacings_are_refused():
    silos = {"a": blank(2, (8, 16, 16), (3, 2, 2)), "b": blank(2, (8, 16, 16), (3, 1, 1))}
    with pytest.raises(FedbenchError, match="same Preprocessing"):
        final(silos, FedAvg(), NnUNet())


def test_the_planner_has_the_stock_planners_settings(tmp_path, monkeypatch):
    from nnunetv2.experiment_planning.experiment_planners.default_experiment_planner import ExperimentPlanner

    from fedbench.learners.imaging.nnunet_plans import DATASET, _Planner

    folder = tmp_path / "Dataset500_test"
    folder.mkdir()
    (folder / "dataset.json").write_text(json.dumps({**DATASET, "dataset": {}}))
    (folder / "dataset_fingerprint.json").write_text("{}")
    for name in ("nnUNet_raw", "nnUNet_preprocessed"):
        monkeypatch.setenv(name, str(tmp_path))
    stock = vars(ExperimentPlanner(folder.name))
    for key, value in vars(_Planner()).items():
        if not key.startswith(("dataset", "_", "raw_", "plans_")):
            assert value[:13] == stock[key][:13] if isinstance(value, tuple) else value == stock[key], key


@pytest.mark.parametrize(("schedule", "loss"), [("continuous", "dice+ce"), ("restart", "ce")])
def test_federating_one_silo_is_the_stock_trainer_alone(rows, schedule, loss, tmp_path, monkeypatch):
    from fedbench.learners.imaging.nnunet_parts import TRAINERS
    from fedbench.learners.imaging.nnunet_plans import DATASET, plans_json

    learner = NnUNet(PLAN, dataclasses.replace(EXACT, schedule=schedule), loss)
    budget = dataclasses.replace(BUDGET, rounds=3, steps=3)
    server, _ = federation({"RUMC": rows["RUMC"]}, FedAvg(), learner, budget)
    federated, model = server.run(), learner.model(FedAvg(), None, 1)

    monkeypatch.setenv("nnUNet_results", str(tmp_path))
    plans = {**plans_json(PLAN), "continue_training": False}
    trainer = TRAINERS[loss](plans, "3d_fullres", 0, DATASET, torch.device("cpu"))
    trainer.num_epochs = 9 if schedule == "continuous" else 3
    trainer.network, trainer.loss = model.network_with(server.initial_weights), trainer._build_loss()
    loader = model.parts.sampler(rows["RUMC"], 2).loader
    for epoch in range(9):
        round, step = divmod(epoch, 3)
        if epoch % trainer.num_epochs == 0:
            trainer.optimizer, trainer.lr_scheduler = trainer.configure_optimizers()
        trainer.lr_scheduler.step(epoch % trainer.num_epochs)
        seed_globals(RANDOM.about("silo", "RUMC", round, "training", round).seed(), step)
        trainer.train_step(loader.generate_train_batch())
    assert torch.equal(federated, flatten(list(trainer.network.parameters())))
    assert not torch.equal(federated, server.initial_weights)


@pytest.mark.parametrize("learner", [LEARNER, MonaiUNet(PLAN, EXACT)], ids=["nnunet", "monai"])
def test_heads_are_averaged_by_cases(rows, learner):
    budget = dataclasses.replace(BUDGET, rounds=1)
    together = final(rows, FedAvg(), learner, budget)
    first, second = (final({name: own}, FedAvg(), learner, budget) for name, own in rows.items())
    head, share = learner.model(FedAvg(), None, 1).head, len(rows["RUMC"]) / sum(map(len, rows.values()))
    assert 0 < head.sum() < len(head) / 5
    assert not torch.allclose(first[head], second[head], atol=1e-5, rtol=0)
    torch.testing.assert_close(together, share * first + (1 - share) * second, atol=1e-6, rtol=0)


def test_the_gradient_hook_keeps_its_identities(rows):
    learner, alone = NnUNet(PLAN), {"RUMC": rows["RUMC"]}
    plain = final(alone, FedAvg(), learner)
    assert torch.equal(final(alone, FedProx(mu=0), learner), plain)
    # One silo's control variate is the global one.
    assert torch.equal(final(alone, Scaffold(), learner), plain)
    start = federation(alone, FedAvg(), learner)[0].initial_weights
    assert (final(alone, FedProx(mu=20), learner) - start).norm() < (plain - start).norm()


@pytest.fixture(scope="module")
def averaged(rows):
    return final(rows, FedAvg())


@pytest.mark.parametrize("name", ["fedprox", "scaffold", "fedadam", "cyclic", "median", "fedper"])
def test_strategies_run_from_their_own_files(rows, averaged, name):
    weights = final(rows, strategies.built_in(name)())
    assert weights.isfinite().all()
    assert not torch.equal(weights, averaged)


def test_fine_tuning_moves_on_after_the_schedule_has_ended(rows):
    server, link = federation(rows, strategies.FedAvgFineTune())
    weights, case = server.run(), Cases.unlabelled(next(iter(rows["ZGT"])).image, (3, 2, 2))
    shared = server.setup.model(None, None).predict(weights, case)
    assert shared.shape == (1, 16, 32, 32)
    assert not torch.equal(link.sites["ZGT"].predictor(server.setup, weights)(case), shared)


@given(st.integers(1, 30), st.integers(1, 30), st.integers(1, 40), st.sampled_from(["restart", "continuous"]))
def test_rates_start_whole_then_fall_and_stay_positive(rounds, steps, epoch_steps, schedule):
    recipe = TrainerSettings(schedule, epoch_steps)
    trainings = [Training(steps, 2, 0.01, round, rounds, RANDOM, {}) for round in range(rounds + 1)]
    rates = np.array([[recipe.rate(training, step) for step in range(steps)] for training in trainings])
    assert rates.dtype == float
    assert (rates > 0).all()
    assert rates[0, 0] == rates[-1, 0] == 0.01
    assert (np.diff(rates[:-1].ravel() if schedule == "continuous" else rates) <= 0).all()


@pytest.mark.slow
def test_workers_change_nothing_and_none_is_left(rows):
    alone, learner = {"ZGT": rows["ZGT"]}, NnUNet(PLAN, dataclasses.replace(EXACT, workers=2))
    before = set(multiprocessing.active_children())
    assert torch.equal(final(alone, FedAvg(), learner), final(alone, FedAvg()))

    def fail(weights, gradient):
        assert len(set(multiprocessing.active_children()) - before) == 2
        raise KeyboardInterrupt

    model = learner.model(FedAvg(), None, 1)
    with pytest.raises(KeyboardInterrupt) as traceback_still_held:
        model.train(model.initial_weights(RANDOM), rows["ZGT"], Training(9, 2, 0.01, 0, 1, RANDOM, {}, fail))
    assert traceback_still_held and set(multiprocessing.active_children()) <= before


def test_training_neither_reads_nor_moves_the_global_generators(rows):
    seed_globals(1)
    expected = torch.rand(1), np.random.random()
    seed_globals(1)
    first = final(rows, FedAvg())
    assert (torch.rand(1), np.random.random()) == expected
    assert torch.equal(final(rows, FedAvg(), pickle.loads(pickle.dumps(LEARNER))), first)


@pytest.mark.parametrize("strides", [(1, 2, 2), (2, 2, 2)], ids=["4 slices deep", "2 slices deep"])
def test_mixed_precision_steps_like_single_precision(rows, strides):
    plan = dataclasses.replace(SMALL_PLAN, strides=((1, 1, 1), strides, (2, 2, 2)))
    alone, budget = {"RUMC": rows["RUMC"]}, dataclasses.replace(BUDGET, rounds=1)
    start = federation(alone, FedAvg(), NnUNet(plan))[0].initial_weights
    mixed, exact = (
        final(alone, FedAvg(), NnUNet(plan, TrainerSettings(mixed_precision=on)), budget) for on in (True, False)
    )
    assert (mixed - exact).norm() < 0.15 * (exact - start).norm()


@pytest.mark.slow
def test_the_monai_unet_learns(rows):
    learner = MonaiUNet(PLAN, TrainerSettings(momentum=0.9, positive_share=0.8))
    server, _ = federation(rows, FedAvg(), learner, Budget(rounds=2, steps=40, rate=0.1, batch_size=4))
    weights, model = server.run(), server.setup.model(None, None)
    assert model.loss(weights, rows["ZGT"]) < 0.7 * model.loss(server.initial_weights, rows["ZGT"])
    logits, masks = model.predict(weights, rows["ZGT"]).numpy(), np.stack([volume.mask for volume in rows["ZGT"]])
    assert np.median(logits[masks == 1]) > np.quantile(logits[masks == 0], 0.95)


def test_mistakes_are_named(rows):
    with pytest.raises(FedbenchError, match="multiple of all strides"):
        Plan((7, 32, 32), 2, SMALL_PLAN.features, SMALL_PLAN.kernels, SMALL_PLAN.strides)
    with pytest.raises(FedbenchError, match="diverged in round 1"):
        final(rows, FedAvg(pace=1e38))
    with pytest.raises(FedbenchError, match="This network has"):
        LEARNER.model(FedAvg(), None, 1).predict(torch.zeros(3), rows["ZGT"])


def test_the_loss_has_its_true_gradient_and_training_refuses_to_give_one(rows, monkeypatch):
    monkeypatch.setattr("fedbench.learners.imaging.model.LOSS_BATCHES", 2)
    model, cases = MonaiUNet(PLAN, EXACT).model(FedAvg(), None, 1), rows["ZGT"]
    weights = model.initial_weights(RANDOM).requires_grad_()
    model.loss(weights, cases).backward()
    start, step = weights.detach(), 1e-2 * weights.grad / weights.grad.norm()
    change = (model.loss(start + step, cases) - model.loss(start - step, cases)) / 2
    assert float(weights.grad @ step) == pytest.approx(float(change), rel=0.05)
    torch.testing.assert_close(torch.func.grad(lambda at: model.loss(at, cases))(start), weights.grad)
    with pytest.raises(FedbenchError, match="cannot take a gradient through"):
        model.train(weights, cases, Training(1, 2, 0.01, 0, 1, RANDOM, {})).sum().backward()
