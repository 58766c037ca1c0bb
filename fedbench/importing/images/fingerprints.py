"""What nnU-Net's planner must know of a site's images. A fingerprint is JSON, and holds no name and no single voxel."""

import hashlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np

from fedbench.datasets.fetch import cache_folder
from fedbench.importing.images import doubts
from fedbench.importing.images.doubts import Geometry
from fedbench.importing.images.formats import spacing_file
from fedbench.importing.images.raw import Description
from fedbench.utils import keys, schema
from fedbench.utils.errors import FedbenchError
from fedbench.utils.files import read_json, sha256_of, writable, write_json

FORMAT_VERSION = 1
_LEVELS = (np.arange(1000) + 0.5) / 1000


@dataclass(frozen=True)
class CaseFacts:
    sha256: str
    """The hash of the case's files."""
    voxels: str
    """A hash of its image, whatever the format."""
    geometry: Geometry
    shape: list[int]
    """After the empty border is cropped."""
    kept: float
    """The share of its voxels that this leaves."""
    quantiles: list[list[float]]
    """The quantiles of each channel within the labels. There are none if it has no label."""


def facts_of(scans: Sequence[Path], mask: Path, description: Description) -> CaseFacts:
    """Check the case, and return its facts. The cache keeps them until a file changes."""
    paths = [*scans, mask, *filter(None, map(spacing_file, (*scans, mask)))]
    files = [(str(path.resolve()), path.stat().st_size, path.stat().st_mtime_ns) for path in paths]
    key = keys.digest(files, repr(description))
    path = writable(cache_folder() / f"own-images-v{FORMAT_VERSION}" / "cases") / f"{key[:32]}.json"
    try:
        return schema.parse(read_json(path), CaseFacts, path)
    except (FileNotFoundError, FedbenchError):
        write_json(path, asdict(facts := _inspected(scans, mask, description)))
        return facts


def _inspected(scans: Sequence[Path], mask: Path, description: Description) -> CaseFacts:
    from nnunetv2.preprocessing.cropping.cropping import crop_to_nonzero

    case = description.read_case(scans, mask)
    assert case.labels is not None
    cropped, inside = crop_to_nonzero(case.image)[0], case.image[:, case.labels > 0]
    return CaseFacts(
        keys.digest([sha256_of(path) for path in (*scans, mask)]),
        keys.digest(case.image.shape, hashlib.sha256(case.image.data).hexdigest()),
        case.geometry,
        list(map(int, cropped.shape[1:])),
        cropped.size / case.image.size,
        np.quantile(inside, _LEVELS, axis=1).T.astype(np.float32).tolist() if inside.size else [],
    )


def of_site(cases: Iterable[CaseFacts]) -> dict[str, Any]:
    """Each case with a label counts equally in the intensities, as in nnU-Net."""
    sizes, quantiles = [], []
    for case in cases:
        sizes.append([case.shape, list(case.geometry.spacing), case.kept])
        quantiles += [np.array(case.quantiles, np.float32)] if case.quantiles else []
    pooled = np.quantile(np.concatenate(quantiles, 1), _LEVELS, axis=1).T.tolist() if quantiles else []
    return {"sizes": sorted(sizes), "labelled": len(quantiles), "quantiles": pooled}


def merged(sites: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """Return the sites' fingerprints merged into one, as nnU-Net's `dataset_fingerprint.json`."""
    _require_one_unit(sites)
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


def _require_one_unit(sites: Sequence[Mapping[str, Any]]) -> None:
    """Refuse sites whose spacings are in different units.

    In a deployment, nothing else sees the sites' spacings side by side.
    """
    cases = ([Geometry(shape, spacing, shape[0] == 1, True) for shape, spacing, _ in site["sizes"]] for site in sites)
    usual = doubts.typical(each := list(map(doubts.typical, cases)))
    if odd := [one for one in each if doubts.in_another_unit(one, usual)]:
        raise FedbenchError(
            f"One site's images have a spacing of {odd[0]}, and another's {usual}. Give both in one unit."
        )


def _intensities(values: np.ndarray, weights: np.ndarray) -> dict[str, float]:
    mean, shares = np.average(values, weights=weights), [0, 0.005, 0.5, 0.995, 1]
    names = ("min", "percentile_00_5", "median", "percentile_99_5", "max")
    found = dict(zip(names, np.quantile(values, shares, weights=weights, method="inverted_cdf").tolist(), strict=True))
    return found | {"mean": float(mean), "std": float(np.average((values - mean) ** 2, weights=weights) ** 0.5)}
