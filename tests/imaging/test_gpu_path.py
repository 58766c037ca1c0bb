"""What can be tried of the GPU path without a GPU. torch's meta device refuses to mix with the CPU, as CUDA does."""

import contextlib
import dataclasses
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from scipy import stats

from fedbench import strategies
from fedbench.benchmarks.picai import DESIGN
from fedbench.core import Budget, Learner, Training
from fedbench.engine.methods import resolve
from fedbench.engine.options import Options
from fedbench.imaging import folders, gpus
from fedbench.imaging.protocol import ScanEvaluator
from fedbench.learners.imaging import SMALL_PLAN, NnUNet, TrainerSettings
from fedbench.learners.imaging.batches import Crops
from fedbench.learners.seeding import seed_globals
from fedbench.runtimes.link import Setup, parts_of
from fedbench.runtimes.local import LocalLink
from fedbench.runtimes.server import Server
from fedbench.runtimes.site import Site
from fedbench.utils.batching import with_threads
from fedbench.utils.randomness import Random
from tests.imaging.shrinking import training_rows

META, RANDOM = torch.device("meta"), Random(torch.tensor(0), ("test",))


class OnMeta(Learner):
    home, head = META, torch.zeros(7, dtype=torch.bool, device=META)

    def model(self, *unused):
        return self

    def initial_weights(self, random):
        return torch.zeros(7, device=META)

    def loss(self, weights, rows):
        return weights.square().sum()

    def train(self, weights, rows, training):
        assert weights.device == META
        return weights - (training.adjust(weights, 2 * weights) if training.adjust else weights)


def from_disk(tensor):
    return torch.ones(tensor.shape, dtype=tensor.dtype)


class ThroughDisk(LocalLink):
    """As a journal or a network does, it hands back every reply and every memory on the CPU."""

    def call(self, silos, request):
        replies = super().call(silos, dataclasses.replace(request, tensors=tuple(map(from_disk, request.tensors))))
        for site in self.sites.values():
            site.memory.state.update({key: from_disk(value) for key, value in site.memory.state.items()})
        return {
            silo: tuple(map(from_disk, parts_of(one))) if isinstance(one, tuple) else from_disk(one)
            for silo, one in replies.items()
        }


@pytest.mark.parametrize("name", [name for name in strategies.summaries() if not strategies.built_in(name).needs])
def test_weights_averaging_and_adjust_stay_on_the_device(name):
    strategy, learner, budget = strategies.built_in(name)(), OnMeta(), Budget(rounds=2, steps=1, rate=0.1)
    sites = [Site(silo, range(5), strategy, learner, budget, RANDOM) for silo in "ab"]
    weights = Server(strategy, learner, budget, ThroughDisk(sites), RANDOM).run()
    assert weights.device == META
    own = sites[0].personalized(Setup(10), from_disk(weights))
    assert callable(own) or own.device == META


def trained(rows, steps=3, **recipe):
    model = NnUNet(
        SMALL_PLAN, TrainerSettings(momentum=0.9, mixed_precision=False, positive_share=0.8, **recipe)
    ).model(None, None, 1)
    start = model.initial_weights(RANDOM)
    return model, start, model.train(start, rows, Training(steps, 2, 0.05, 0, 1, RANDOM, {}))


def test_the_fused_step_and_channels_last_change_only_the_rounding(tiny):
    rows = training_rows(tiny, "RUMC")
    (_, start, plain), (*_, tuned) = trained(rows), trained(rows, fused=True, channels_last=True)
    assert (tuned - plain).norm() < 0.02 * (plain - start).norm()


@pytest.mark.slow
def test_augmentation_on_the_device_resembles_the_stock_one_and_learns(tiny):
    rows = training_rows(tiny, "RUMC")
    model, start, end = trained(rows, 25, augment_on_device=True)
    figures = {True: [], False: []}
    for crops, own in figures.items():
        draw = model.parts.sampler(rows, 2, crops)
        for step in range(150):
            seed_globals(0, step)
            images, masks = model.parts.augmentation(draw(), torch.device("cpu")) if crops else draw()
            inside = images[:, 1:2][masks[0] > 0]
            own.append([images.std(), images.diff(dim=-1).abs().mean(), (masks[0] > 0).sum(), inside.mean()])
        assert [tuple(mask.shape[2:]) for mask in masks] == [(8, 32, 32), (8, 16, 16)]
    for ours, theirs in zip(*(np.array(own).T for own in figures.values()), strict=True):
        assert stats.ks_2samp(ours, theirs, nan_policy="omit").pvalue > 0.001
    assert model.loss(end, rows) < model.loss(start, rows) - 0.3


@pytest.mark.parametrize(("patch", "in_plane"), [((24, 32), False), ((8, 24, 32), True), ((24, 24, 32), False)])
def test_an_image_and_its_mask_move_together(patch, in_plane):
    from fedbench.learners.imaging.augmentation import Augmentation

    mask = torch.zeros(1, 1, *(size + 10 * (axis > 0 or not in_plane) for axis, size in enumerate(patch)))
    mask[..., 12:22, 14:30] = 1
    augment = Augmentation(patch, 0.5, in_plane, [[1] * len(patch)], [False])
    for seed in range(40):
        image, (moved,) = augment(Crops(mask, mask.short(), seed), torch.device("cpu"))
        assert image.shape[2:] == patch
        assert np.corrcoef(image.flatten(), moved.flatten())[0, 1] > 0.8


def test_jobs_take_the_gpus_in_turn(monkeypatch, tmp_path):
    taken = []
    monkeypatch.setenv("FEDBENCH_DATA", str(tmp_path))
    cuda = SimpleNamespace(is_available=lambda: True, device_count=lambda: 2)
    cuda.device = lambda index: contextlib.nullcontext(taken.append(index))
    monkeypatch.setattr(gpus, "torch", SimpleNamespace(cuda=cuda))
    with gpus.on_a_free_gpu(), gpus.on_a_free_gpu(), gpus.on_a_free_gpu():
        pass
    with gpus.on_a_free_gpu():
        assert (taken, gpus.jobs_for(Options(range(1), 0))) == ([0, 1, 0, 0], 2)


def test_work_is_not_reused_under_other_threads_and_the_first_releases_is_adopted(tiny, tmp_path):
    once = ScanEvaluator(tiny.with_budget(rounds=1))
    method = resolve("fedavg", {}, once.benchmark.budget)[0]
    (first,) = once.train([DESIGN.locals[0]], method, Options(range(1), 0), tmp_path, [0])
    assert once.ensemble(DESIGN.locals[0], method, 0, tmp_path).jobs[0].done
    with with_threads(2):
        assert not once.ensemble(DESIGN.locals[0], method, 0, tmp_path).jobs[0].done
        (first.folder / folders.ARITHMETIC).unlink()
        assert once.ensemble(DESIGN.locals[0], method, 0, tmp_path).jobs[0].done
