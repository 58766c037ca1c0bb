"""Why a node cannot join, where Flower says only that it was refused."""

import ssl
from datetime import UTC, datetime
from email.utils import parsedate_to_datetime
from pathlib import Path

import httpx
from cryptography import x509

from fedbench.errors import FedbenchError
from fedbench.runtimes.flower.address import Address

# How far a node's signed time may lie from the SuperLink's, in seconds.
MOST_FAST, MOST_SLOW = 5, 305
# OpenSSL's codes.
_NOT_YET_VALID, _EXPIRED, _WRONG_NAMES = 9, 10, (62, 64)
_RENEW = "Write new folders with `fedbench deploy`."


def now() -> datetime:
    return datetime.now(UTC)


def check_server(address: Address, authority: Path) -> None:
    """Raises for a fault of the certificate or of the clock. A server that is not up yet is no fault."""
    if not address.secure:
        return
    where, trust = f"{address.host}:{address.port}", ssl.create_default_context(cafile=authority)
    try:
        with httpx.Client(verify=trust, trust_env=not address.loopback, timeout=10) as client:
            before, answer, after = now(), client.get(f"https://{where}/v1/fleet/"), now()
    except httpx.HTTPError as error:
        cause: BaseException | None = error
        while cause and not isinstance(cause, ssl.SSLCertVerificationError):
            cause = cause.__cause__ or cause.__context__
        if isinstance(cause, ssl.SSLCertVerificationError):
            raise FedbenchError(f"The certificate of the server at {where} {_fault(cause, address)}") from error
        return
    if "date" in answer.headers:
        # The header is cut to whole seconds, and renewed once a second.
        theirs = parsedate_to_datetime(answer.headers["date"])
        fast, slow = (before - theirs).total_seconds() - 2, (theirs - after).total_seconds()
        if fast > MOST_FAST or slow > MOST_SLOW:
            gap = f"{fast + 1:,.0f} s ahead of" if fast > 0 else f"{slow:,.0f} s behind"
            raise FedbenchError(
                f"This machine's clock is about {gap} that of the server at {where}, which admits only nodes from "
                f"{MOST_SLOW} s behind to {MOST_FAST} s ahead. Set both clocks by NTP, and start again."
            )


def _fault(error: ssl.SSLCertVerificationError, address: Address) -> str:
    clock = f"by this machine's clock, which says {now():%Y-%m-%d %H:%M} UTC"
    if error.verify_code == _EXPIRED:
        return f"has expired, {clock}. {_RENEW}"
    if error.verify_code == _NOT_YET_VALID:
        return f"is not valid yet, {clock}. Set the clock."
    if error.verify_code in _WRONG_NAMES:
        return f"is for another host name than {address.host}. Deploy again, with the name that the sites use."
    return (
        f"is not from this study's authority ({error.verify_message}). The folders may be of two deployments, or a "
        "proxy may be opening the connection."
    )


def check_own_certificate(path: Path) -> None:
    certificate = x509.load_pem_x509_certificate(path.read_bytes())
    start, end = certificate.not_valid_before_utc, certificate.not_valid_after_utc
    if now() > end:
        raise FedbenchError(
            f"The server's certificate, {path}, has expired: it was valid until {end:%Y-%m-%d}. {_RENEW}"
        )
    if now() < start:
        raise FedbenchError(
            f"The server's certificate is valid from {start:%Y-%m-%d}, so this machine's clock is wrong."
        )
