"""The numbers that datasets give their classes, which must mean the same in all of them."""

from collections.abc import Iterator, Mapping
from typing import Any

from fedbench.learners.networks.held_objects import held_by
from fedbench.utils.errors import FedbenchError

Numbering = tuple[str, Mapping[str, int]]
"""Whose it is, for messages, and each class's number by its name."""


def numberings_in(dataset: Any, called: str) -> Iterator[Numbering]:
    """Yield the dataset's own numbering, or else those of the datasets that it wraps."""
    return ((called, numbers) for found in held_by(dataset, closed=_numbers_of) if (numbers := _numbers_of(found)))


def _numbers_of(found: Any) -> dict[str, int]:
    attributes = getattr(found, "__dict__", {})
    if isinstance(numbers := attributes.get("class_to_idx"), Mapping):
        return {str(name): int(number) for name, number in numbers.items()}
    names = attributes.get("classes") if hasattr(found, "__getitem__") else None
    return {name: number for number, name in enumerate(names)} if names is not None and _are_names(names) else {}


def _are_names(names: Any) -> bool:
    return isinstance(names, list | tuple) and all(isinstance(n, str) for n in names) and len(set(names)) == len(names)


def require_one_numbering(numberings: list[Numbering]) -> None:
    first: dict[str | int, tuple[str, str, int]] = {}
    for called, numbers in numberings:
        for name, number in numbers.items():
            for key in (name, number):
                other, their_name, their_number = first.setdefault(key, (called, name, number))
                if (their_name, their_number) != (name, number):
                    raise FedbenchError(
                        f"{called} has {name!r} as class {number}. {other} has {their_name!r} as class {their_number}. "
                        "Give every dataset the same class_to_idx: for an ImageFolder, make the folder of each class "
                        "that it lacks, and pass allow_empty=True."
                    )
