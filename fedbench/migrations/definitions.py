"""Definitions of a user's own tables in formats 1 and 2, which did not name their protocol."""

from typing import Any


def upgraded(found: dict[str, Any]) -> dict[str, Any]:
    """The entries of format 3. The definition keeps the protocol and the model that it was made with."""
    if found.get("format_version") not in (1, 2):
        return found
    return found | {"format_version": 3, "protocol": 2}
