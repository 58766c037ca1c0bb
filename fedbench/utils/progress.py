"""Progress and notices, on standard error, so that standard output holds only results."""

import logging
from typing import Any

from tqdm import tqdm

log = logging.getLogger("fedbench")


def progress_bar(description: str, total: float | None, unit: str, **options: Any) -> tqdm:
    """A bar that shows only when standard error is a terminal."""
    return tqdm(desc=description, total=total, unit=unit, disable=None, leave=False, **options)
