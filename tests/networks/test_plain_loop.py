"""A user's network and dataset behave as they do in a plain torch loop, or are refused with the cause."""

import dataclasses
import random

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn
from torch.nn.functional import binary_cross_entropy_with_logits
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.data import ConcatDataset, Dataset, Subset, TensorDataset, default_collate

import fedbench
from fedbench import FedbenchError, benchmarks
from fedbench.adapters import SiloDataset
from fedbench.learners.networks.architecture import Architecture
from fedbench.learners.networks.on_samples import network_for
from fedbench.outcomes import Binary, Classes, Masks
from fedbench.outcomes.of_datasets import DatasetOutcome
from tests.networks.support import datasets, mean_by_arm, tensors
from tests.networks.test_federations import QUICK, pixelwise, quick, squares
from tests.outcomes.support import benchmark_of


def scores_of(benchmark, method="fedavg", **options):
    return fedbench.run(benchmark, method, **{"repeats": 1, "references": False, "free_riders": 0} | options).scores


def encoder():
    layers = nn.Sequential(nn.Linear(3, 8), nn.BatchNorm1d(8), nn.Dropout(0.5))
    layers[1].running_mean.normal_()
    return layers


class Overriding(nn.Sequential):
    def train(self, mode=True):
        super().train(mode)
        self[0].eval()
        return self


FROZEN = {
    "a part": lambda: nn.Sequential(encoder().requires_grad_(False).eval(), nn.Linear(8, 1)),
    "all loaded in eval": lambda: nn.Sequential(encoder().requires_grad_(False), nn.Linear(8, 1)).eval(),
    "train overridden": lambda: Overriding(encoder().requires_grad_(False), nn.Linear(8, 1)),
    "beside a lazy layer": lambda: nn.Sequential(encoder().requires_grad_(False).eval(), nn.LazyLinear(1)),
}


@pytest.mark.parametrize("kind", FROZEN)
def test_a_frozen_encoder_gives_the_result_of_its_outputs_and_is_never_sent(kind):
    fixed = FROZEN[kind]()[0].eval()

    def probe():
        network = FROZEN[kind]()
        network[0].load_state_dict(fixed.state_dict())
        torch.manual_seed(0)
        if "lazy" in kind:
            return network
        network[1].load_state_dict(nn.Linear(8, 1).state_dict())
        return network

    def head():
        torch.manual_seed(0)
        return nn.Linear(8, 1)

    silos = datasets((40, 30))
    encoded = {
        name: [TensorDataset(fixed(one.tensors[0]), one.tensors[1]) for one in sets] for name, sets in silos.items()
    }
    whole, alone = (
        fedbench.run(quick(data, model=model), "fedavg", repeats=1, references=False, free_riders=0)
        for data, model in ((silos, probe), (encoded, head))
    )
    np.testing.assert_allclose(whole.scores["value"], alone.scores["value"], atol=1e-5)
    assert whole.manifest["bytes"] == alone.manifest["bytes"]


def test_a_pretrained_part_that_trains_is_in_training_mode_and_a_single_layer_keeps_its_mode():
    def modes(make):
        network, seen = network_for(Architecture.of(make), torch.zeros(2, 3), 1), {}
        for name, layer in network._layers.items():
            layer.register_forward_hook(lambda layer, *_, name=name: seen.update({name: layer.training}))
        network.run(network.initial_weights(0), torch.randn(4, 3), network.notes())
        return seen["0.1"], seen["0.2"], network.size - network.trainable

    def with_fixed_statistics():
        (layers := encoder())[1].eval()
        return nn.Sequential(layers, nn.Linear(8, 1))

    assert modes(lambda: nn.Sequential(encoder().eval(), nn.Linear(8, 1))) == (True, True, 16)
    assert modes(with_fixed_statistics) == (False, True, 0)


def test_fedbn_leaves_a_frozen_encoders_statistics_alone():
    network = network_for(
        Architecture.of(lambda: nn.Sequential(FROZEN["a part"](), nn.BatchNorm1d(1))), torch.zeros(2, 3), 1
    )
    weights, x = network.initial_weights(0), torch.randn(6, 3)
    plain, measured = (network.run(weights, x, layer="0", measuring=count).activation for count in (0, 1))
    torch.testing.assert_close(measured, plain)


def masks(count, transform=None):
    import monai

    generator = torch.Generator().manual_seed(count)
    truth = torch.rand(count, 1, 8, 8, generator=generator) > 0.7
    items = [{"image": one + 0.2 * torch.randn(one.shape, generator=generator), "label": one.long()} for one in truth]
    return monai.data.Dataset(items, transform)


def on_masks(training, test=lambda: None, **options):
    silos = {name: (masks(8, training()), masks(4, test())) for name in ("north", "south")}
    budget = dataclasses.replace(QUICK, rounds=3, rate=0.2, batch_size=4)
    model = lambda inputs, outputs: nn.Conv2d(inputs, outputs, 1)  # noqa: E731
    return quick(silos, **{"model": model, "outcome": "segmentation", "budget": budget} | options)


@pytest.mark.parametrize("composed", [True, False])
def test_monais_random_transforms_give_equal_runs(composed):
    transforms = pytest.importorskip("monai").transforms

    def noise():
        one = transforms.RandGaussianNoised("image", prob=1, std=1.0)
        return transforms.Compose([one]) if composed else one

    first, second = (fedbench.run(on_masks(noise), "fedavg", repeats=1, references=False) for _ in range(2))
    pd.testing.assert_frame_equal(first.scores, second.scores, check_exact=True)
    assert first.manifest["hashes"]["data"] == second.manifest["hashes"]["data"]


def test_a_random_flip_of_a_test_image_meets_the_same_flip_of_its_mask():
    transforms = pytest.importorskip("monai").transforms
    benchmark = on_masks(lambda: None, lambda: transforms.Compose([transforms.RandFlipd(["image", "label"], 0.5)]))
    flipped, plain = (scores_of(one)["value"] for one in (benchmark, on_masks(lambda: None)))
    np.testing.assert_allclose(flipped, plain, atol=1e-6)


SHARED = np.random.default_rng()


class Noisy(Dataset):
    def __init__(self, draw):
        self.clean, self.draw = tensors(24, 0), draw

    def __len__(self):
        return len(self.clean)

    def __getitem__(self, index):
        x, y = self.clean[index]
        return x + float(self.draw()), y


def own_torch_generator():
    (generator := torch.Generator()).seed()
    return lambda: torch.rand((), generator=generator)


@pytest.mark.parametrize(
    "make",
    [
        lambda: random.Random().random,
        lambda: np.random.default_rng().random,
        own_torch_generator,
        lambda: lambda: SHARED.random(),
    ],
    ids=["python", "numpy", "torch", "global"],
)
def test_so_does_a_datasets_own_generator_which_still_varies_the_items(make):
    first, second = (quick({"north": (Subset(Noisy(make()), range(20)), tensors(20, 1))}) for _ in range(2))
    pd.testing.assert_frame_equal(scores_of(first), scores_of(second), check_exact=True)
    x, _ = first.data.samples("north").read(torch.zeros(3, dtype=torch.long))
    assert len(x[:, 0].unique()) == 3


def test_noise_that_no_seed_reaches_is_refused():
    with pytest.raises(FedbenchError, match="training set of silo 'north' gives other values each time"):
        scores_of(quick({"north": (Noisy(lambda: np.random.default_rng().random()), tensors(20, 1))}))


def folder(*names, numbers=None):
    """In the shape of torchvision's ImageFolder."""
    numbers = numbers or range(len(names))
    dataset = TensorDataset(torch.randn(12, 3), torch.tensor(list(numbers)).repeat(12)[:12])
    dataset.class_to_idx = dict(zip(names, numbers, strict=True))
    return dataset


def with_classes(*names):
    del (dataset := folder(*names)).class_to_idx
    dataset.classes = list(names)
    return dataset


ALL = ("benign", "cyst", "tumour")


@pytest.mark.parametrize(
    "lacking",
    [
        (folder("benign", "tumour"), folder("benign", "tumour")),
        (folder(*ALL), Subset(ConcatDataset([folder(*ALL), folder("benign", "tumour")]), range(20))),
        (with_classes("benign", "tumour"), folder(*ALL)),
    ],
)
def test_datasets_that_number_their_classes_differently_are_refused(lacking):
    benchmark = quick({"north": (folder(*ALL), folder(*ALL)), "south": lacking}, outcome="classes")
    for data in (benchmark.data, benchmark.data.only("south")):
        with pytest.raises(FedbenchError, match=r"'tumour' as class \d.*class_to_idx"):
            data.open(data.form, benchmark.outcome)


def test_a_site_may_lack_a_class_under_the_shared_numbers_and_the_outcome_must_agree():
    silos = {"north": (folder(*ALL), folder(*ALL)), "south": (folder("benign", "tumour", numbers=(0, 2)), folder(*ALL))}
    assert scores_of(quick(silos, outcome=Classes(ALL)))["value"].notna().any()
    with pytest.raises(FedbenchError, match="The outcome has 'tumour' as class 0"):
        scores_of(quick(silos, outcome=Classes(ALL[::-1])))


@pytest.mark.parametrize("extra", [1, 2])
def test_items_of_more_than_two_values_are_refused_until_the_user_says_which(extra):
    def widened(dataset):
        x, y = dataset.tensors
        return TensorDataset(x, *[x[:, 0] > 0] * extra, y)

    plain = datasets((40, 30))
    silos = {name: list(map(widened, sets)) for name, sets in plain.items()}
    with pytest.raises(FedbenchError, match=f"gives {2 + extra} values for an item") as refusal:
        quick(silos)
    remedy = eval(str(refusal.value).partition("collate=")[2].rstrip("."))
    pd.testing.assert_frame_equal(scores_of(quick(silos, collate=remedy)), scores_of(quick(plain)))


def test_survival_targets_may_have_the_event_first_as_in_silo_dataset():
    table = benchmark_of("survival")
    silos = {silo: [SiloDataset(table, silo, train) for train in (True, False)] for silo in table.silos}
    turned = {silo: [TensorDataset(one.x, one.y.flip(1)) for one in sets] for silo, sets in silos.items()}
    budget = dataclasses.replace(QUICK, rounds=4)
    found, expected = (scores_of(quick(data, outcome="survival", budget=budget)) for data in (silos, turned))
    pd.testing.assert_frame_equal(found, expected)
    assert found.query("metric == 'c_index'")["value"].mean() > 0.6
    with pytest.raises(FedbenchError, match="in one order at every silo"):
        scores_of(quick(silos | {"other": turned[table.silos[0]]}, outcome="survival"))


@pytest.mark.parametrize(
    ("values", "outcome", "cause"),
    [
        ((0, 255), "segmentation", "hold 0, 255, and classes are numbered"),
        ((0, 128, 255), "segmentation", "hold 0, 128, 255, and classes are numbered"),
        ((0, 255), Masks(("none", "cell")), "A batch holds 0, 255"),
    ],
)
def test_masks_of_grey_levels_are_refused_with_their_values(values, outcome, cause):
    dataset = TensorDataset(
        torch.randn(4, 1, 6, 6), torch.tensor(values).to(torch.uint8).repeat(144)[:144].view(4, 6, 6)
    )
    with pytest.raises(FedbenchError, match=cause):
        scores_of(quick({"north": (dataset, dataset)}, model=pixelwise, outcome=outcome))


@pytest.mark.slow
@pytest.mark.parametrize(("method", "trials", "own_collate"), [("fedavg", 2, True), ("ifca", 1, False)])
def test_an_item_may_give_several_patches_to_train_on(method, trials, own_collate):
    monai = pytest.importorskip("monai")

    def patches():
        return monai.transforms.RandSpatialCropSamplesd(["image", "label"], (4, 4), num_samples=2)

    options = {"collate": monai.data.list_data_collate if own_collate else None}
    budget = dataclasses.replace(QUICK, rounds=4, steps=8, rate=0.2, batch_size=4, trials=trials)
    result = fedbench.run(on_masks(patches, budget=budget, **options), method, repeats=1, references=False)
    assert mean_by_arm(result, "dice").min() > 0.9
    with pytest.raises(FedbenchError, match="test set of silo 'north' gives several patches"):
        on_masks(patches, patches, **options)


def test_a_silos_loss_is_the_mean_over_its_patches():
    x, y = tensors(10, 0).tensors
    twice = lambda items: default_collate(2 * items)  # noqa: E731
    benchmark = quick({"north": (TensorDataset(x, y),) * 2}, model=nn.Linear(3, 1), collate=twice)
    model, weights = benchmark.learner_for().model(None, None, 10), torch.tensor([0.3, -1.0, 0.5, 0.1])
    expected = binary_cross_entropy_with_logits(x @ weights[:3] + weights[3], y.float())
    assert model.loss(weights, benchmark.data.samples("north").take(torch.arange(10))).item() == pytest.approx(
        expected.item()
    )


def test_a_change_in_any_item_of_a_large_set_changes_its_hash():
    def digest(changed):
        x = np.zeros((20_040, 1), np.float32)
        x[changed] = 1
        silos = {"north": (list(zip(x, range(len(x)), strict=True)), [(x[0], 0)])}
        return quick(silos, model=nn.Linear(1, 1), outcome="number").data.digest()

    # Evenly spaced samples of 20,000 pass over these two.
    assert len({digest(changed) for changed in ([], [500], [1001])}) == 3


def test_networks_take_the_device_that_was_asked_for_and_else_the_cpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    mlp = benchmarks.get("spc-synthetic")
    assert [one.learner_for().device for one in (mlp, *map(mlp.on_device, ("cpu", "cuda:1")))] == [
        None,
        None,
        "cuda:1",
    ]
    small = fedbench.federation(benchmark_of("binary").dataset, model="mlp")
    assert scores_of(small, settings={"rounds": 1})["value"].notna().any()
    assert quick(squares("mask"), model=pixelwise, outcome="segmentation").learner_for().device == "cpu"
    with pytest.raises(FedbenchError, match="cannot run on mps"):
        mlp.on_device("mps")


@pytest.mark.parametrize(
    ("base", "squashing", "outputs", "targets"),
    [(Binary(), "sigmoid", (4, 1), (4,)), (Masks(("a", "b")), "softmax", (4, 2, 3, 3), (4, 3, 3))],
)
def test_no_float64_is_made_on_a_device(base, squashing, outputs, targets):
    class Types(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, arguments=(), options=None):
            seen.add(getattr(result := function(*arguments, **(options or {})), "dtype", None))
            return result

    seen = set()
    with Types():
        DatasetOutcome(base, squashing=squashing).loss(*(torch.ones(one, device="meta") for one in (outputs, targets)))
    assert torch.float32 in seen and torch.float64 not in seen
