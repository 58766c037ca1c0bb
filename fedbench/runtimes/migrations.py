"""Records in the two formats of their own that the first release had, as today's store gives them."""

import json
import zipfile
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import SafetensorError, safe_open

from fedbench.runtimes.wire import Damaged


def first_release_record(path: Path) -> dict[str, Any] | None:
    """`path` is where today's record would be. None if there is no older one."""
    try:
        if path.exists():
            return _step(path)
        return _chunk(older) if (older := path.with_suffix(".npz")).exists() else None
    except (SafetensorError, zipfile.BadZipFile, EOFError, KeyError, ValueError) as error:
        raise Damaged(path) from error


def _step(path: Path) -> dict[str, Any] | None:
    """A site's reply, with the memory that it left."""
    with safe_open(path, "pt") as file:
        if (notes := file.metadata() or {}).get("version") != "1":
            return None
        names = file.keys()
        reply, state, model = (
            {name.removeprefix(prefix): file.get_tensor(name) for name in names if name.startswith(prefix)}
            for prefix in ("reply/", "state/", "model/")
        )
    return {
        "reply": reply["0"] if notes["parts"] == "tensor" else [reply[str(part)] for part in range(len(reply))],
        "memory": {"state": state, "model": model} | {count: int(notes[count]) for count in ("rounds", "trainings")},
    }


def _chunk(path: Path) -> dict[str, Any]:
    """Each task's evaluation in some repeats."""
    with path.open("rb") as file, np.load(file) as arrays:
        tensors = {name: torch.from_numpy(arrays[name]) for name in arrays if name != "notes"}
        notes = json.loads(str(arrays["notes"]))
    return {
        "tasks": [
            {"values": tensors[f"values{task}"], "choices": tensors.get(f"choices{task}")}
            | {"cost": cost, "looped_because": looped_because}
            for task, (cost, looped_because) in enumerate(notes)
        ]
    }
