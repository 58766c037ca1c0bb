"""torchvision's ResNet-18 on your own images, which lie in IMAGES/SILO/train/CLASS/ and IMAGES/SILO/test/CLASS/.

IMAGES=path/to/images fedbench run examples/resnet_folder.py --method fedavg --curves
"""

import os
from pathlib import Path

from torch import nn
from torchvision import models, transforms
from torchvision.datasets import ImageFolder

import fedbench
from fedbench.outcomes import Classes

ROOT, SIDE = Path(os.environ.get("IMAGES", "images")), int(os.environ.get("SIDE", 64))
# A silo may lack a class, so classes are numbered over all silos.
CLASSES = sorted({folder.name for folder in ROOT.glob("*/*/*") if folder.is_dir()})
PLAIN = transforms.Compose([transforms.Resize((SIDE, SIDE)), transforms.ToTensor()])
AUGMENTED = transforms.Compose([transforms.RandomHorizontalFlip(), PLAIN])


class Images(ImageFolder):
    def find_classes(self, directory: str | Path) -> tuple[list[str], dict[str, int]]:
        return CLASSES, {name: number for number, name in enumerate(CLASSES) if Path(directory, name).is_dir()}


def model(inputs: int, outputs: int) -> nn.Module:
    return models.resnet18(num_classes=outputs)


if not CLASSES:
    raise fedbench.FedbenchError(f"{ROOT} holds no SILO/train/CLASS folders. Name your folder in the variable IMAGES.")
fedbench.federation(
    {
        silo.name: (Images(silo / "train", AUGMENTED), Images(silo / "test", PLAIN))
        for silo in sorted(ROOT.iterdir())
        if silo.is_dir()
    },
    model=model,
    outcome=Classes(CLASSES),
)
