"""The little that fedbench asks of a framework: to carry bytes to a silo and back."""

from collections.abc import Iterable
from typing import NamedTuple, Protocol

LONGEST_WAIT = 7 * 24 * 3600.0
"""The most seconds that a study can give a silo for one reply."""


class Undelivered(NamedTuple):
    """A message that will get no answer, and should be sent again."""

    reason: str
    crashed: bool = False
    """The silo was there, but the process that had the message failed."""


class Transport(Protocol):
    def send(self, silo: str, message: bytes) -> bool:
        """Start a delivery, or return False if the silo is not connected."""

    def receive(self) -> Iterable[tuple[str, bytes | Undelivered]]:
        """What has come back since the last call, by silo. It may wait a moment, but not for a silo to finish."""
