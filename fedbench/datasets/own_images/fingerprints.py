"""What nnU-Net's planner must know of a site's images. A fingerprint is JSON, and holds no name and no single voxel."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np

from fedbench import keys
from fedbench.datasets.fetch import cache_folder
from fedbench.datasets.own_images.raw import Description
from fedbench.errors import FedbenchError
from fedbench.files import read_json, sha256_of, write_json

FORMAT_VERSION = 1
_LEVELS = (np.arange(1000) + 0.5) / 1000


@dataclass(frozen=True)
class CaseFacts:
    sha256: str
    shape: list[int]
    """After the empty border is cropped."""
    spacing: list[float]
    kept: float
    """The share of its voxels that this leaves."""
    quantiles: list[list[float]]
    """Of each channel within the labels. There are none if it has no label."""


def facts_of(scans: Sequence[Path], mask: Path, description: Description) -> CaseFacts:
    """Checks the case. The cache keeps the result until a file changes."""
    files = [(str(path.resolve()), path.stat().st_size, path.stat().st_mtime_ns) for path in (*scans, mask)]
    key = keys.digest(files, repr(description))
    path = cache_folder() / f"own-images-v{FORMAT_VERSION}" / "cases" / f"{key[:32]}.json"
    try:
        return CaseFacts(**read_json(path))
    except (FileNotFoundError, FedbenchError, TypeError):
        write_json(path, asdict(facts := _inspected(scans, mask, description)))
        return facts


def _inspected(scans: Sequence[Path], mask: Path, description: Description) -> CaseFacts:
    (image, geometry), (labels, theirs) = description.read_images(scans), description.read_labels(mask)
    from nnunetv2.preprocessing.cropping.cropping import crop_to_nonzero

    if image.shape[1:] != labels.shape or not np.allclose(geometry["spacing"], theirs["spacing"], rtol=1e-3):
        raise FedbenchError(f"{mask} has another size or spacing than its images.")
    for name in ("origin", "direction") if "sitk_stuff" in geometry else ():
        if not np.allclose(geometry["sitk_stuff"][name], theirs["sitk_stuff"][name], atol=0.01):
            raise FedbenchError(f"{mask} has another {name} than its images, so they would not line up.")
    if not image.any():
        raise FedbenchError(f"{scans[0]} is blank.")
    cropped = crop_to_nonzero(image)[0]
    inside = image[:, labels > 0]
    return CaseFacts(
        keys.digest([sha256_of(path) for path in (*scans, mask)]),
        list(map(int, cropped.shape[1:])),
        list(map(float, geometry["spacing"])),
        cropped.size / image.size,
        np.quantile(inside, _LEVELS, axis=1).T.astype(np.float32).tolist() if inside.size else [],
    )


def of_site(cases: Iterable[CaseFacts]) -> dict[str, Any]:
    """Each case with a label counts equally in the intensities, as in nnU-Net."""
    sizes, quantiles = [], []
    for case in cases:
        sizes.append([case.shape, case.spacing, case.kept])
        quantiles += [np.array(case.quantiles, np.float32)] if case.quantiles else []
    pooled = np.quantile(np.concatenate(quantiles, 1), _LEVELS, axis=1).T.tolist() if quantiles else []
    return {"sizes": sorted(sizes), "labelled": len(quantiles), "quantiles": pooled}


def merged(sites: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """As nnU-Net's `dataset_fingerprint.json`."""
    shapes, spacings, kept = zip(*sorted(size for site in sites for size in site["sizes"]), strict=True)
    if not (labelled := [site for site in sites if site["labelled"]]):
        raise FedbenchError("No training case has a label, so there is nothing to learn.")
    values = np.concatenate([site["quantiles"] for site in labelled], 1)
    weights = np.repeat([site["labelled"] for site in labelled], len(_LEVELS))
    return {
        "spacings": list(spacings),
        "shapes_after_crop": list(shapes),
        "median_relative_size_after_cropping": float(np.median(kept)),
        "foreground_intensity_properties_per_channel": {
            str(channel): _intensities(own, weights) for channel, own in enumerate(values)
        },
    }


def _intensities(values: np.ndarray, weights: np.ndarray) -> dict[str, float]:
    mean, shares = np.average(values, weights=weights), [0, 0.005, 0.5, 0.995, 1]
    names = ("min", "percentile_00_5", "median", "percentile_99_5", "max")
    found = dict(zip(names, np.quantile(values, shares, weights=weights, method="inverted_cdf").tolist(), strict=True))
    return found | {"mean": float(mean), "std": float(np.average((values - mean) ** 2, weights=weights) ** 0.5)}
