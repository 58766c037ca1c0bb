"""White blood cells under the microscope, with experts' masks of nucleus and cytoplasm: Zheng et al. 2018."""

import hashlib
import io
import re
import zipfile
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np
import pandas as pd

from fedbench.datasets.archives import digest_members
from fedbench.datasets.base import Card, SiloCard
from fedbench.datasets.fetch import Remote, fetch
from fedbench.utils.errors import unknown_name

SIDE, TEST_SHARE = 64, 0.3
CLASSES = ("background", "cytoplasm", "nucleus")
_COMMIT = "fa9c01622f52bccb9aeb8a6f2628f564e377767d"
_FOLDERS = {"tecom": "Dataset 1", "cellavision": "Dataset 2"}


def _chosen(member: str) -> str | None:
    found = re.fullmatch(r"[^/]+/(Dataset [12]/\d+\.(?:bmp|png))", member)
    return found and found[1]


ARCHIVE = Remote(
    "blood-cells",
    "segmentation_WBC.zip",
    (f"https://github.com/zxaoyou/segmentation_WBC/archive/{_COMMIT}.zip",),
    "002d38147b89cec35159e9acd814d4a56a734520fd6030660e749707c26eb880",
    partial(digest_members, choose=_chosen),
)
REMOTES = (ARCHIVE,)
CARD = Card(
    "blood-cells",
    "White blood cells, from 2 sources",
    "400 real microscope images of one white blood cell each, with masks of its nucleus and cytoplasm that experts "
    "drew. The two silos are sources of images with very different stains. They are not hospitals.",
    "Zheng, Wang, Wang and Liu 2018, Micron 107:55, from github.com/zxaoyou/segmentation_WBC. The images are from "
    "Jiangxi Tecom Science Corporation and the CellaVision blog.",
    "The repository is under GPL-3. No separate terms for the images were seen.",
    {
        "tecom": SiloCard("Jiangxi Tecom", {"images": "300, of about 120 × 120 pixels"}),
        "cellavision": SiloCard(
            "The CellaVision blog",
            {"images": "100, of 300 × 300 pixels"},
            ("Five masks hold stray grey levels. Each takes the nearest of the three classes.",),
        ),
    },
    (
        f"Images and masks are resized to {SIDE} × {SIDE} pixels, and scored at that size.",
        f"A fixed {TEST_SHARE:.0%} of each source's images are the test set, chosen by a hash of their names.",
        "No patient or slide is named, so images of one slide may lie on both sides of the split.",
        "The source's five classes of cell were not checked by experts, and are not used.",
    ),
)


class Images(NamedTuple):
    pixels: np.ndarray
    """(images, 3, SIDE, SIDE), in uint8."""
    masks: np.ndarray
    """(images, SIDE, SIDE): each pixel's position in `CLASSES`."""
    is_test: np.ndarray


@dataclass(frozen=True, eq=False)
class BloodCells(Mapping[str, Images]):
    sources: Mapping[str, Images]
    card: Card = CARD

    def __getitem__(self, silo: str) -> Images:
        if silo not in self.sources:
            raise unknown_name("silo of blood-cells", silo, self.sources)
        return self.sources[silo]

    def __iter__(self) -> Iterator[str]:
        return iter(self.sources)

    def __len__(self) -> int:
        return len(self.sources)

    def summary(self) -> pd.DataFrame:
        counts = {silo: {"images": len(own.masks), "in the test set": own.is_test.sum()} for silo, own in self.items()}
        return pd.DataFrame.from_dict(counts, orient="index").rename_axis("silo")

    def digest(self) -> str:
        return hashlib.sha256(b"".join(part.tobytes() for silo in sorted(self) for part in self[silo])).hexdigest()


def load() -> BloodCells:
    with zipfile.ZipFile(fetch(ARCHIVE)) as archive:
        members = {path: name for name in archive.namelist() if (path := _chosen(name))}
        return BloodCells({silo: _images(archive, members, folder) for silo, folder in _FOLDERS.items()})


def _images(archive: zipfile.ZipFile, members: Mapping[str, str], folder: str) -> Images:
    from PIL import Image

    def resized(path: str, mode: str, resampling: Image.Resampling) -> np.ndarray:
        with Image.open(io.BytesIO(archive.read(members[path]))) as image:
            return np.asarray(image.convert(mode).resize((SIDE, SIDE), resampling))

    names = sorted(path.removesuffix(".bmp") for path in members if path.startswith(folder) and path.endswith(".bmp"))
    pixels = np.stack([resized(f"{name}.bmp", "RGB", Image.Resampling.BILINEAR) for name in names])
    greys = np.stack([resized(f"{name}.png", "L", Image.Resampling.NEAREST) for name in names])
    tested = sorted(names, key=lambda name: hashlib.sha256(name.encode()).digest())[: round(TEST_SHARE * len(names))]
    return Images(pixels.transpose(0, 3, 1, 2), np.rint(greys / 127.5).astype(np.uint8), np.isin(names, tested))
