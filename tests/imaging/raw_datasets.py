"""nnU-Net's raw layout, written from arrays."""

import json

import numpy as np
from PIL import Image

from fedbench.datasets.picai import Grid, write_volume


def write_raw(folder, cases, channels, labels, spacings=None):
    """`cases` are (image, labels) pairs: flat RGB ones in uint8, or volumes with their `spacings`."""
    ending = ".png" if spacings is None else ".nii.gz"
    for name in ("imagesTr", "labelsTr"):
        (folder / name).mkdir(parents=True)
    for number, (image, mask) in enumerate(cases):
        case = f"case_{number:03}"
        if spacings is None:
            Image.fromarray(image.transpose(1, 2, 0)).save(folder / "imagesTr" / f"{case}_0000.png")
            Image.fromarray(mask).save(folder / "labelsTr" / f"{case}.png")
            continue
        grid = Grid(mask.shape, tuple(spacings[number]))
        for channel, values in enumerate(image):
            write_volume(folder / "imagesTr" / f"{case}_{channel:04}{ending}", values, grid)
        write_volume(folder / "labelsTr" / f"{case}{ending}", mask, grid)
    description = {
        "channel_names": {str(number): name for number, name in enumerate(channels)},
        "labels": {name: number for number, name in enumerate(("background", *labels))},
        "numTraining": len(cases),
        "file_ending": ending,
    }
    (folder / "dataset.json").write_text(json.dumps(description))
    return folder


def write_blood_cells(folder, step=1, most=None):
    """Real images, with every `step`-th pixel."""
    from fedbench.datasets import blood_cells

    for number, (site, own) in enumerate(blood_cells.load().items(), 1):
        cases = list(zip(own.pixels[:most, :, ::step, ::step], own.masks[:most, ::step, ::step], strict=True))
        write_raw(folder / f"Dataset{number:03}_{site}", cases, "RGB", blood_cells.CLASSES[1:])
    return folder


def write_balls(folder, count, seed=0, labels=("ball",)):
    """Generated volumes of two channels, with an empty border and several sizes and spacings."""
    random, cases, spacings = np.random.default_rng(seed), [], []
    for number in range(count):
        shape = (random.integers(18, 24), random.integers(20, 26), random.integers(9, 12))
        distance = np.linalg.norm(np.indices(shape).T - np.multiply(shape, random.uniform(0.4, 0.6, 3)), axis=-1).T
        mask = sum(distance < radius for radius in (4, 2)[: len(labels)]).astype(np.uint8) * (number % 4 > 0)
        image = (random.normal(100, 10, (2, *shape)) + 60 * mask).astype(np.float32)
        image[:, :2] = 0
        cases.append((image, mask.astype(np.uint8)))
        spacings.append((random.choice([3.5, 4.0]), *[random.choice([0.9, 1.0, 1.171875])] * 2))
    return write_raw(folder, cases, ("CT", "T1"), labels, spacings)


def write_in_orientation(path, values, grid, orientation):
    """The same thing in space, with its axes stored in another order. SimpleITK does the turning."""
    import SimpleITK

    SimpleITK.WriteImage(SimpleITK.DICOMOrient(grid.image(values), orientation), str(path))


def untrained_model(name, folder):
    """A benchmark's network with its first weights, saved as `train` would save it."""
    import torch

    from fedbench import benchmarks, strategies
    from fedbench.imaging.protocol import ScanEvaluator
    from fedbench.imaging.saving import save_model
    from fedbench.utils.randomness import Random

    benchmark = benchmarks.get(name)
    model = ScanEvaluator(benchmark).learner_of(arm := benchmark.design.federated).model(strategies.FedAvg(), None, 1)
    save_model(folder, benchmark, arm, 1, [(model, model.initial_weights(Random(torch.tensor(0), (0,))))])
    return folder
