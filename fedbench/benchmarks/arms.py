"""Arms are memberships: who trains together, and on whose patients the result is scored."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple


class Member(NamedTuple):
    """One silo of a federation: a hospital, some of its training rows, or several hospitals pooled."""

    hospitals: tuple[str, ...]
    size: int | None = None

    @property
    def name(self) -> str:
        return "+".join(self.hospitals)


class Target(NamedTuple):
    """A hospital's test rows, or all its rows."""

    hospital: str
    all_rows: bool = False


@dataclass(frozen=True)
class Arm:
    members: tuple[Member, ...]
    targets: tuple[Target, ...]


def _each(hospitals: Sequence[str]) -> tuple[Member, ...]:
    return tuple(Member((hospital,)) for hospital in hospitals)


def tests_of(hospitals: Sequence[str]) -> tuple[Target, ...]:
    return tuple(map(Target, hospitals))


def federated(hospitals: Sequence[str]) -> Arm:
    return Arm(_each(hospitals), tests_of(hospitals))


def centralized(hospitals: Sequence[str]) -> Arm:
    return Arm((Member(tuple(sorted(hospitals))),), tests_of(hospitals))


def local(hospital: str, size: int | None = None) -> Arm:
    return Arm((Member((hospital,), size),), (Target(hospital),))


def free_riding(hospital: str, hospitals: Sequence[str]) -> Arm:
    return Arm(_each([other for other in hospitals if other != hospital]), (Target(hospital),))


def joining(hospital: str, hospitals: Sequence[str], size: int) -> Arm:
    """`hospital` federates with only `size` of its training rows."""
    return Arm((Member((hospital,), size), *free_riding(hospital, hospitals).members), (Target(hospital),))
