"""A deployment's `study.json` of format 1, which fedbench 0.1.0 wrote."""

from typing import Any


def from_format_1(found: dict[str, Any]) -> dict[str, Any]:
    """Return it with today's fields. A file that lacks one of the older fields meant the value given here."""
    options = found.get("options")
    if isinstance(options, dict):
        options = {"free_riders": 100, "curves": False} | options
    absent = {"benchmark_version": 1, "simulated": False}
    return absent | found | {"options": options, "outdated": True}
