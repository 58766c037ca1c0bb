"""A site's reply with the memory that it left, as version 1 of the checkpoints holds it."""

from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open


def version_1_record(path: Path) -> dict[str, Any] | None:
    """Return the file as a store's record, or None if it is not a whole file of that version."""
    try:
        with safe_open(path, "pt") as file:
            if (notes := file.metadata() or {}).get("version") != "1":
                return None
            names = file.keys()
            reply, state, model = (
                {name.removeprefix(prefix): file.get_tensor(name) for name in names if name.startswith(prefix)}
                for prefix in ("reply/", "state/", "model/")
            )
        counts = {count: int(notes[count]) for count in ("rounds", "trainings")}
        return {
            "reply": reply["0"] if notes["parts"] == "tensor" else [reply[str(part)] for part in range(len(reply))],
            "memory": {"state": state, "model": model} | counts,
        }
    except (SafetensorError, KeyError, ValueError):
        return None
