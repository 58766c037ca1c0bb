"""Who trains together. A member is one silo, made of one centre or of several pooled."""

from typing import NamedTuple

from fedbench.errors import unknown_name

CLIENTS = ("RUMC", "ZGT")
EXTERNAL = "PCNN"
CENTRES = (*CLIENTS, EXTERNAL)


class Arm(NamedTuple):
    name: str
    members: tuple[tuple[str, ...], ...]

    @property
    def centres(self) -> tuple[str, ...]:
        return tuple(centre for member in self.members for centre in member)

    @property
    def alone(self) -> bool:
        return len(self.members) == 1


def _federation(name: str, *centres: str) -> Arm:
    return Arm(name, tuple((centre,) for centre in centres))


FEDERATED = _federation("federated", *CLIENTS)
LOCALS = tuple(_federation(f"local-{centre.lower()}", centre) for centre in CLIENTS)
REFERENCES = (*LOCALS, Arm("centralized", (CLIENTS,)))
ALL_CENTRES = _federation("all-centres", *CENTRES)
WITHOUT = {
    **{left: _federation(f"without-{left.lower()}", *(c for c in CENTRES if c != left)) for left in CLIENTS},
    EXTERNAL: FEDERATED,
}
LEAVE_CENTRE_OUT = (*WITHOUT.values(), ALL_CENTRES)


def named(name: str) -> tuple[Arm, ...]:
    """One arm, or the group `references` or `leave-centre-out`."""
    choices: dict[str, tuple[Arm, ...]] = {arm.name: (arm,) for arm in (FEDERATED, *REFERENCES, *LEAVE_CENTRE_OUT)}
    choices |= {"references": REFERENCES, "leave-centre-out": LEAVE_CENTRE_OUT}
    if name not in choices:
        raise unknown_name("arm", name, choices)
    return choices[name]
