"""A table's saved model, as format 1 of `model.json` holds it."""

import math
from typing import Any


def from_format_1(found: dict[str, Any]) -> dict[str, Any]:
    """Return the file's content in format 2, less the checksum. What is malformed is left for the schema to name."""
    profiles = found.get("profiles")
    profiles = list(map(_with_sign, profiles)) if isinstance(profiles, list) else profiles
    return found | {"profiles": profiles, "all_buffers": True}


def _with_sign(profile: Any) -> Any:
    """Format 1 does not say whether a column had negative values. One far above 0 is taken to have had none."""
    match profile:
        case {"means": [float(mean)], "variance": float(variance)} if variance >= 0:
            return profile | {"signed": mean < 3 * math.sqrt(variance)}
    return profile
