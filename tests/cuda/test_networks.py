"""`--device cuda` on tables, torch datasets and encoders. The data is generated, and the encoders are untrained."""

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.metrics import log_loss
from torch import nn
from torch.utils.data import TensorDataset

import fedbench
from fedbench import strategies
from fedbench.benchmarks.deep_networks import MaskNetwork
from tests.cuda.support import GPU, allocations, assert_as_on_the_cpu, command_without_gpu, losses, needs_gpu
from tests.encoders import support as encoders
from tests.networks import support as networks
from tests.outcomes.support import OUTCOMES, benchmark_of, generated

pytestmark = needs_gpu
SHORT = {"rounds": 3, "steps": 4, "batch_size": 16, "trials": 1}
BUDGET = fedbench.Budget(rate=0.01, **SHORT)
SIZES = (90, 70, 60, 50, 50)
METHODS = [name for name in strategies.summaries() if strategies.built_in(name).needs <= {"network", "classification"}]
ADAPTED = """
import fedbench
from tests.encoders.support import images, silos

budget = fedbench.Budget(rounds=2, steps=3, rate=0.02, batch_size=8, trials=1)
fedbench.federation(silos(images), encoder={encoder!r}, model="lora", budget=budget, seeds=1, synthetic=True)
"""


def federation(inputs, target, model, **options):
    def items(count, seed):
        x = inputs(count, torch.Generator().manual_seed(seed))
        return TensorDataset(x, target(x))

    silos = {"north": (items(64, 0), items(32, 1)), "south": (items(48, 2), items(32, 3))}
    return fedbench.federation(silos, model=model, seeds=1, **{"budget": BUDGET} | options)


def normal(*shape):
    return lambda count, generator: torch.randn(count, *shape, generator=generator)


def sign(x):
    return (x.flatten(1)[:, :4].sum(1) > 0).float()


def plain(inputs, outputs):
    return nn.Sequential(nn.Linear(inputs, 16, bias=False), nn.BatchNorm1d(16), nn.Tanh(), nn.Linear(16, outputs))


def convolutional(inputs, outputs, dropout=0.2):
    first = nn.Conv2d(inputs, 32, 3, bias=False), nn.BatchNorm2d(32), nn.ReLU(), nn.MaxPool2d(2), nn.Conv2d(32, 32, 3)
    return nn.Sequential(*first, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Dropout(dropout), nn.Linear(32, outputs))


class Recurrent(nn.Module):
    def __init__(self, inputs, outputs, dropout=0.0):
        super().__init__()
        self.body, self.head = nn.LSTM(4, 8, 2, batch_first=True, dropout=dropout), nn.Linear(8, outputs)

    def forward(self, x):
        return self.head(self.body(x)[0][:, -1])


class Attending(nn.Module):
    def __init__(self, inputs, outputs, dropout=0.0):
        super().__init__()
        self.words, self.head = nn.Embedding(9, 16), nn.Linear(16, outputs)
        self.body = nn.TransformerEncoderLayer(16, 2, 32, dropout, batch_first=True)

    def forward(self, x):
        return self.head(self.body(self.words(x)).mean(1))


KINDS = {
    "convolutional": (normal(3, 32, 32), sign, convolutional),
    "recurrent": (normal(6, 4), sign, Recurrent),
    "attending": (lambda count, own: torch.randint(9, (count, 300), generator=own), lambda x: sign(x - 4), Attending),
}


@pytest.mark.parametrize("method", METHODS)
def test_every_method_on_tables(method):
    table = networks.table(SIZES)
    assert_as_on_the_cpu(fedbench.federation(table, model="mlp").with_budget(**SHORT), 1e-6, method, repeats=2)
    assert_as_on_the_cpu(networks.on_table(dataset=table, **SHORT), 1e-6, method, repeats=2)


@pytest.mark.parametrize("method", METHODS)
def test_every_method_on_datasets(method):
    benchmark = fedbench.federation(networks.datasets(SIZES), model=plain, budget=BUDGET, seeds=1)
    assert_as_on_the_cpu(benchmark, 1e-4, method)


@pytest.mark.parametrize("kind", OUTCOMES)
def test_every_outcome_of_tables(kind):
    assert_as_on_the_cpu(benchmark_of(kind, network=True, **SHORT), 1e-6, repeats=2)
    assert_as_on_the_cpu(networks.on_table(dataset=generated(kind)[0], **SHORT), 1e-6, repeats=2)


@pytest.mark.parametrize(
    ("target", "options"),
    [
        (lambda x: x.argmax(1), {"outcome": "classes"}),
        (lambda x: (x > 0).float(), {"outcome": "labels"}),
        (lambda x: x.sum(1), {"outcome": "number"}),
        (lambda x: torch.stack([x[:, 0].exp().ceil(), sign(x)], 1), {"outcome": "survival"}),
        (lambda x: x.argmax(1), {"outcome": "classes", "loss": nn.CrossEntropyLoss(torch.tensor([1.0, 2, 3]))}),
    ],
    ids=["classes", "labels", "number", "survival", "own loss"],
)
def test_every_outcome_of_datasets_with_tuning_and_references(target, options):
    benchmark = federation(normal(3), target, plain, **options).with_budget(trials=2)
    assert_as_on_the_cpu(benchmark, 1e-4, references=True, free_riders=1)


@pytest.mark.parametrize("method", ["fedavg", "fedala", "moon"])
@pytest.mark.parametrize("kind", KINDS)
def test_layers_with_kernels_of_their_own(kind, method):
    assert_as_on_the_cpu(federation(*KINDS[kind]), 5e-3, method)


@pytest.mark.parametrize("method", ["fedavg", "fedproto", "fedpool"])
def test_a_u_net(method):
    benchmark = federation(normal(3, 48, 48), lambda x: (x[:, 0] > 0).long(), MaskNetwork, outcome="segmentation")
    assert_as_on_the_cpu(benchmark, 5e-3, method)


@pytest.mark.parametrize("kind", KINDS)
def test_dropout_follows_the_seed_and_torch_is_left_as_it_was(kind):
    inputs, target, model = KINDS[kind]
    benchmark = federation(inputs, target, lambda inputs, outputs: model(inputs, outputs, 0.3))
    first, state = losses(benchmark, GPU), (torch.rand(3, device=GPU), torch.cuda.get_rng_state())[1]
    np.testing.assert_array_equal(losses(benchmark, GPU), first)
    assert (losses(benchmark, GPU, seed=1) != first).all()
    assert torch.equal(torch.cuda.get_rng_state(), state) and not torch.are_deterministic_algorithms_enabled()


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return encoders.save_encoders(tmp_path_factory.mktemp("encoders"))


@pytest.mark.parametrize(
    ("name", "model", "method"),
    [
        *((name, "head", "fedavg") for name in ("dinov2", "vit", "resnet", "bert")),
        *((name, "lora", "fedavg") for name in ("dinov2", "vit", "bert")),
        *(("bert", "lora", method) for method in ("ffa-lora", "fedsa-lora")),
    ],
)
def test_encoders(folder, name, model, method, monkeypatch, tmp_path_factory):
    def with_own_encodings(device):
        monkeypatch.setenv("FEDBENCH_DATA", str(tmp_path_factory.mktemp("cache")))
        silos = encoders.silos(encoders.texts if name == "bert" else encoders.images)
        benchmark = fedbench.federation(silos, encoder=folder / name, model=model, budget=BUDGET, seeds=1)
        return losses(benchmark, device, method)

    expected, found, again = map(with_own_encodings, ("cpu", GPU, GPU))
    print(f"gaps: {np.abs(found - expected).max():.1e} to the CPU, {np.abs(found - again).max():.1e} to a rerun")
    # The cache keeps one set of encodings for all devices, and a head's entry is verified to 1e-4.
    np.testing.assert_allclose(found, expected, atol=1e-5)
    np.testing.assert_array_equal(found, again)


@pytest.mark.parametrize("method", ["fedbn", "fedpool"])
def test_a_network_that_was_trained_on_the_gpu_predicts_without_one(method, tmp_path):
    (tmp_path / "mine.py").write_text(networks.FEDERATION)
    before = allocations()
    scores = fedbench.train(tmp_path / "mine.py", method, device=GPU, out=tmp_path / "model").set_index("site")
    assert allocations() > before
    np.save(tmp_path / "x.npy", x := torch.randn(30, 2, generator=torch.Generator().manual_seed(3)))
    out = tmp_path / "out.csv"
    command_without_gpu("predict", tmp_path / "model", tmp_path / "x.npy", "--site", "south", "--out", out)
    found = log_loss(x.prod(1) > 0, pd.read_csv(out)["prediction"])
    assert found == pytest.approx(scores.loc["south", "log_loss"], abs=1e-4)


def test_adapters_that_were_trained_on_the_gpu_predict_on_the_cpu(folder, tmp_path):
    (tmp_path / "mine.py").write_text(ADAPTED.format(encoder=str(folder / "vit")))
    scores = fedbench.train(tmp_path / "mine.py", device=GPU, out=tmp_path / "model")
    test = encoders.silos(encoders.images)["north"][1]
    risks = fedbench.predict(tmp_path / "model", test, tmp_path / "out.csv")["prediction"]
    assert log_loss([y for _, y in test], risks) == pytest.approx(scores["log_loss"][0], abs=1e-4)


def test_a_run_with_dropout_is_verified_without_a_gpu(tmp_path):
    (tmp_path / "mine.py").write_text(
        networks.FEDERATION.replace("0.1", "0.5").replace("(inputs, 16)", "(inputs, 16, False)")
    )
    fedbench.run(tmp_path / "mine.py", "fedavg", device=GPU, out=tmp_path / "run")
    command_without_gpu("submit", tmp_path / "run", "--boards", tmp_path / "boards")


@pytest.mark.parametrize(
    "options",
    [{"channel": "masked"}, {"channel": "int8"}, {"stress": "label-noise:0.3"}, {"participation": 0.5, "curves": True}],
    ids=str,
)
def test_a_runs_other_options(options):
    benchmark = fedbench.federation(networks.datasets(SIZES), model=plain, budget=BUDGET, seeds=1)
    assert_as_on_the_cpu(benchmark, 1e-3, **options)
