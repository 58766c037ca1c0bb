"""Arms are memberships: who trains together, and on whose patients the result is scored."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from fedbench.utils import keys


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
    name: str = ""
    """For an arm whose work is kept in a folder of its own."""

    @property
    def hospitals(self) -> tuple[str, ...]:
        """The hospitals that train."""
        return tuple(hospital for member in self.members for hospital in member.hospitals)


keys.freeze(Arm, "Arm", "members", "targets")
keys.freeze(Member, "Member", "hospitals", "size")
keys.freeze(Target, "Target", "hospital", "all_rows")


def _each(hospitals: Sequence[str]) -> tuple[Member, ...]:
    return tuple(Member((hospital,)) for hospital in hospitals)


def tests_of(hospitals: Sequence[str]) -> tuple[Target, ...]:
    return tuple(map(Target, hospitals))


def federated(hospitals: Sequence[str], tested: Sequence[str] | None = None) -> Arm:
    return Arm(_each(hospitals), tests_of(hospitals if tested is None else tested))


def centralized(hospitals: Sequence[str]) -> Arm:
    return Arm((Member(tuple(sorted(hospitals))),), tests_of(hospitals))


def local(hospital: str, size: int | None = None) -> Arm:
    return Arm((Member((hospital,), size),), (Target(hospital),))


def free_riding(hospital: str, hospitals: Sequence[str]) -> Arm:
    return Arm(_each([other for other in hospitals if other != hospital]), (Target(hospital),))


def free_riders(hospitals: Sequence[str], most: int, seed: int) -> list[str]:
    """Return the hospitals that are left out in turn. The seed picks them, and a larger number only adds to them."""
    picked = set(sorted(hospitals, key=lambda hospital: keys.digest("free-rider", seed, hospital))[:most])
    return [hospital for hospital in hospitals if hospital in picked and len(hospitals) > 1]


def joining(hospital: str, hospitals: Sequence[str], size: int) -> Arm:
    """`hospital` federates with only `size` of its training rows."""
    return Arm((Member((hospital,), size), *free_riding(hospital, hospitals).members), (Target(hospital),))
