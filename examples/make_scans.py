"""Writes two made-up sites' images into `scans/`, in nnU-Net's raw layout, for the imaging tutorial."""

import json
from pathlib import Path

import numpy as np
from PIL import Image

random = np.random.default_rng(0)


def write_case(images: Path, labels: Path, case: str, noise: float) -> None:
    """A bright disc on a noisy ground."""
    disc = np.linalg.norm(np.indices((32, 32)).T - random.uniform(10, 22, 2), axis=-1) < random.uniform(4, 8)
    pixels = random.normal(100 + 40 * disc, noise).clip(1, 255)
    for folder, name, values in ((images, f"{case}_0000", pixels), (labels, case, disc)):
        folder.mkdir(parents=True, exist_ok=True)
        Image.fromarray(values.astype(np.uint8)).save(folder / f"{name}.png")


for site, noise in (("Dataset001_north", 20), ("Dataset002_south", 35)):
    for number in range(12):
        write_case(Path("scans", site, "imagesTr"), Path("scans", site, "labelsTr"), f"case{number:02}", noise)
    description = {"channel_names": {"0": "T1"}, "labels": {"background": 0, "disc": 1}, "file_ending": ".png"}
    Path("scans", site, "dataset.json").write_text(json.dumps(description | {"numTraining": 12}))
write_case(Path("new-scans"), Path("new-labels"), "visitor", 25)
