"""Training steps a second beside the stock nnU-Net trainer, on the paper's plan and synthetic studies of PI-CAI's size.

    python perf/gpu.py [--steps 100] [--sweep] [--learn] [--networks] [--small]

Both sides include their own loading and augmentation, and neither counts its first steps. `--sweep` also turns each of
the GPU's options the other way. `--learn` trains picai-phantom on this device. `--networks` instead times networks of
tables and images on the CPU and on the GPU, and compares their scores. `--small` takes the small plan or a few
images, which a CPU can run, and only shows that this script works.
"""

import argparse
import contextlib
import dataclasses
import io
import json
import os
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import torch
from torch import nn
from torch.utils.data import TensorDataset

import fedbench
from fedbench.benchmarks.picai import PICAI, PICAI_PHANTOM
from fedbench.core import Training
from fedbench.datasets.picai import Prepared, phantom, preprocess
from fedbench.encoders import files
from fedbench.engine.benchmark import Benchmark
from fedbench.imaging.estimate import duration
from fedbench.learners.imaging import Cases, NnUNet
from fedbench.learners.imaging.hardware import Hardware
from fedbench.learners.imaging.nnunet_parts import TRAINERS
from fedbench.learners.imaging.nnunet_plans import CONFIGURATION, DATASET, plans_json
from fedbench.utils.randomness import Random

GPU, WARM_UP = torch.cuda.is_available(), 20
OPTIONS = {"channels_last": "channels_last", "compiled": "compiled", "fused": "fused", "augment_on_device": "augments"}


def measured(name: str, train: Callable[[int], object], steps: int) -> float:
    """A run of `WARM_UP` steps is subtracted, which takes the start of the workers out."""

    def seconds(count: int) -> float:
        start = time.perf_counter()
        train(count)
        if GPU:
            torch.cuda.synchronize()
        return time.perf_counter() - start

    first = seconds(WARM_UP)
    if GPU:
        torch.cuda.reset_peak_memory_stats()
    rate = steps / (seconds(WARM_UP + steps) - seconds(WARM_UP))
    peak = f", {torch.cuda.max_memory_allocated() / 1e9:.1f} GB at the peak" if GPU else ""
    print(f"{name}: {rate:.2f} steps a second{peak}, after {first:.0f} s for the first {WARM_UP}", flush=True)
    return rate


def ours(name: str, learner: NnUNet, prepared: Prepared, steps: int) -> float:
    torch.compiler.reset()
    model, random = learner.model(None, None, 1), Random(torch.tensor(0), ("perf",))
    rows, weights = Cases(prepared.__getitem__, tuple(prepared), prepared.spacing), model.initial_weights(random)
    batch = model.parts.plan.batch_size
    return measured(
        name, lambda count: model.train(weights, rows, Training(count, batch, 0.01, 0, 1, random, {})), steps
    )


def stock(learner: NnUNet, prepared: Prepared, steps: int, folder: Path) -> float:
    from nnunetv2.training.dataloading.nnunet_dataset import nnUNetDatasetBlosc2

    plans = plans_json(learner.plan, prepared.spacing) | {"continue_training": False}
    cases = folder / plans["dataset_name"] / plans["configurations"][CONFIGURATION]["data_identifier"]
    cases.mkdir(parents=True)
    (cases.parent / "dataset.json").write_text(json.dumps(DATASET))
    for name, volume in prepared.items():
        properties = {"class_locations": {1: np.argwhere(volume.mask[None])}}
        nnUNetDatasetBlosc2.save_case(volume.image, volume.mask[None].astype(np.int16), properties, str(cases / name))
    os.environ.update(nnUNet_preprocessed=str(folder), nnUNet_results=str(folder))
    torch.backends.cudnn.benchmark = True
    with contextlib.redirect_stdout(io.StringIO()):
        trainer = TRAINERS[learner.loss](plans, CONFIGURATION, "all", DATASET, Hardware.find(learner.recipe).device)
        trainer.initialize()
        loaders = trainer.get_dataloaders()
    try:
        return measured(
            "stock nnU-Net", lambda count: [trainer.train_step(next(loaders[0])) for _ in range(count)], steps
        )
    finally:
        for loader in loaders:
            getattr(loader, "_finish", lambda: None)()


def compare(benchmark: Benchmark, steps: int, sweep: bool) -> None:
    learner, hardware = benchmark.learner_for(), Hardware.find(benchmark.learner_for().recipe)
    prepared = preprocess(
        phantom.load(30, benchmark.data.grid.shape[1], jobs=-1), benchmark.data.grid, jobs=-1, skip_faulty=True
    )
    print(f"On {hardware} ({hardware.arithmetic(torch.get_num_threads())}), with synthetic studies:")
    with tempfile.TemporaryDirectory() as folder:
        theirs = stock(learner, prepared, steps, Path(folder))
    rate = ours("fedbench", learner, prepared, steps)
    for option, state in OPTIONS.items() if sweep else ():
        recipe = dataclasses.replace(learner.recipe, **{option: (other := not getattr(hardware, state))})
        ours(f"  with {option}={other}", dataclasses.replace(learner, recipe=recipe), prepared, steps)
    silos = sum(len(arm.members) for arm in (benchmark.design.federated, *benchmark.design.references))
    whole = 5 * silos * benchmark.budget.rounds * benchmark.budget.steps / rate
    print(f"The ratio is {rate / theirs:.2f}. `reproduce {benchmark.name}` would train for {duration(whole)}.")


def resnet(inputs: int, outputs: int) -> nn.Module:
    sizes = {"hidden_sizes": [64, 128, 256, 512], "depths": [2] * 4, "layer_type": "basic"}
    with files._loading("ResNet-18") as transformers:
        return transformers.ResNetForImageClassification(transformers.ResNetConfig(num_labels=outputs, **sizes))


def images(count: int, side: int, seed: int) -> TensorDataset:
    """Return noise, of which every other image is a little redder."""
    x, y = (
        torch.rand(count, 3, side, side, generator=torch.Generator().manual_seed(seed)) * 0.9,
        torch.arange(count) % 2,
    )
    x[:, 0] += 0.005 * y[:, None, None]
    return TensorDataset(x, y)


def networks(folder: Path, count: int) -> dict[str, tuple[Benchmark | str, dict[str, Any]]]:
    """Return benchmarks with their options. The encoder has the layers of DINOv2-small, and random weights."""
    torch.manual_seed(0)
    with files._loading("DINOv2") as transformers:
        config = transformers.Dinov2Config(hidden_size=384, num_attention_heads=6, patch_size=14)
        transformers.Dinov2Model(config).save_pretrained(folder)
    (folder / "preprocessor_config.json").write_text(json.dumps({"image_mean": [0.5] * 3, "image_std": [0.25] * 3}))
    silos = {name: (images(count, 64, at), images(count // 4, 64, at + 2)) for at, name in enumerate("ab")}
    encoder, budget = fedbench.ImageEncoder(folder, size=(112, 112)), fedbench.Budget(3, max(count // 50, 1), 0.001, 32)

    def small(inputs: int, outputs: int) -> nn.Module:
        return nn.Sequential(nn.Linear(inputs, 64), nn.ReLU(), nn.Linear(64, outputs))

    return {
        "the MLP on a table": ("prostate-synthetic", {"model": "mlp"}),
        "a small network on a table": ("prostate-synthetic", {"model": small}),
        "ResNet-18": (fedbench.federation(silos, model=resnet, budget=budget), {}),
        "a head, with encoding": (fedbench.federation(silos, encoder=encoder), {}),
        "adapters, with encoding": (fedbench.federation(silos, encoder=encoder, model="lora"), {}),
    }


def on_both_devices(small: bool) -> None:
    """Time FedAvg on each device, after a brief run that is not timed. Each run has an empty cache."""

    def timed(benchmark: Benchmark | str, device: str, options: dict[str, Any], **settings: int) -> tuple[float, Any]:
        with tempfile.TemporaryDirectory() as cache, mock.patch.dict(os.environ, FEDBENCH_DATA=cache):
            start, brief = time.perf_counter(), {"repeats": 1, "references": False, "free_riders": 0}
            settings |= {"trials": 1} | ({"rounds": 1} if small else {})
            scores = fedbench.run(benchmark, "fedavg", device=device, settings=settings, **brief, **options).scores
            return time.perf_counter() - start, scores[scores["metric"] == "log_loss"]["value"].to_numpy()

    print(f"Seconds on {torch.get_num_threads()} threads of the CPU and on the GPU, with generated data:")
    with tempfile.TemporaryDirectory() as folder:
        few = networks(Path(folder), 8)
        for name, (benchmark, options) in (few if small else networks(Path(folder), 500)).items():
            found = []
            for device in ("cpu", "cuda" if GPU else "cpu"):
                timed(few[name][0], device, options, rounds=1)
                found.append(timed(benchmark, device, options))
            (on_cpu, expected), (on_gpu, losses) = found
            gap = np.abs(losses - expected).max()
            print(f"{name}: {on_cpu:.2f} and {on_gpu:.2f}. Log losses differ by at most {gap:.1e}.", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=100)
    for flag in ("--sweep", "--learn", "--networks", "--small"):
        parser.add_argument(flag, action="store_true")
    arguments = parser.parse_args()
    if not (GPU or arguments.small):
        parser.error("There is no GPU here. --small tries the script on a CPU.")
    if arguments.networks:
        on_both_devices(arguments.small)
    else:
        compare(PICAI_PHANTOM if arguments.small else PICAI, arguments.steps, arguments.sweep)
    if arguments.learn:
        print(fedbench.train("picai-phantom").to_string(index=False))
