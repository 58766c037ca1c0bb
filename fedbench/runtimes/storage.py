"""Replies and a site's memory on disk, as safetensors. Nothing is pickled."""

from collections.abc import Iterator, Mapping
from pathlib import Path

from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor

from fedbench.errors import FedbenchError
from fedbench.files import atomic_file
from fedbench.runtimes.link import Reply, parts_of
from fedbench.runtimes.site import Memory

FORMAT_VERSION = "1"


def save_step(path: Path, reply: Reply, memory: Memory) -> None:
    """One file holds a reply and the memory that the step left, so that neither can be saved without the other."""
    tensors = {f"reply/{position}": part for position, part in enumerate(parts_of(reply))}
    tensors |= {f"state/{key}": value for key, value in memory.state.items()}
    tensors |= {f"model/{key}": value for key, value in memory.model.items()}
    if strays := [key for key, value in tensors.items() if not isinstance(value, Tensor)]:
        raise FedbenchError(f"silo.state may hold only tensors, so that it can be saved. Not tensors: {strays}.")
    notes = {"version": FORMAT_VERSION, "rounds": str(memory.rounds), "trainings": str(memory.trainings)}
    notes["parts"] = str(len(reply)) if isinstance(reply, tuple) else "tensor"
    with atomic_file(path) as scratch:
        # safetensors refuses tensors that share memory, as a reply and the state often do.
        save_file({key: value.detach().cpu().contiguous().clone() for key, value in tensors.items()}, scratch, notes)


def load_reply(path: Path) -> Reply:
    with safe_open(path, "pt") as file:
        parts = _notes(path, file.metadata())["parts"]
        if parts == "tensor":
            return file.get_tensor("reply/0")
        return tuple(file.get_tensor(f"reply/{position}") for position in range(int(parts)))


def load_memory(path: Path) -> Memory:
    with safe_open(path, "pt") as file:
        notes, keys = _notes(path, file.metadata()), file.keys()
        state, model = (
            {key.removeprefix(prefix): file.get_tensor(key) for key in keys if key.startswith(prefix)}
            for prefix in ("state/", "model/")
        )
    return Memory(state, model, int(notes["rounds"]), int(notes["trainings"]))


def _notes(path: Path, notes: Mapping[str, str] | None) -> Mapping[str, str]:
    if not notes or notes.get("version") != FORMAT_VERSION:
        raise FedbenchError(f"{path} was not written by this version of fedbench. Upgrade fedbench to open it.")
    return notes


class StoredReplies(Mapping[str, Reply]):
    """Replies that are read from disk each time, so that the server holds one at a time."""

    def __init__(self, paths: Mapping[str, Path]) -> None:
        self._paths = paths

    def __getitem__(self, silo: str) -> Reply:
        return load_reply(self._paths[silo])

    def __iter__(self) -> Iterator[str]:
        return iter(self._paths)

    def __len__(self) -> int:
        return len(self._paths)
