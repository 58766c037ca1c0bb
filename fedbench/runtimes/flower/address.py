"""The address at which a SuperLink listens."""

import re
from dataclasses import dataclass

from fedbench.utils.errors import FedbenchError


@dataclass(frozen=True)
class Address:
    host: str
    port: int
    secure: bool = True
    """Whether the connection has TLS."""

    def __post_init__(self) -> None:
        if not self.secure and not self.loopback:
            raise FedbenchError(f"Plain HTTP is for loopback only, and {self.host} is not. Leave out --insecure.")

    @staticmethod
    def parse(text: str, secure: bool = True) -> "Address":
        found = re.fullmatch(r"([A-Za-z0-9][A-Za-z0-9.-]*):([0-9]{1,5})", text)
        if not found or not 0 < int(found[2]) < 2**16 or found[1] == "0.0.0.0":
            raise FedbenchError(
                f"The address must be HOST:PORT, with the name or IPv4 address at which the hospitals reach the "
                f"server, as in fl.example.org:9092. It is {text!r}."
            )
        return Address(found[1].lower(), int(found[2]), secure)

    @property
    def loopback(self) -> bool:
        return self.host in ("127.0.0.1", "localhost")
