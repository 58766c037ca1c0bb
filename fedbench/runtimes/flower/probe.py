"""Checks of a deployment's server: its certificate, its clock, and that it is closed to strangers."""

import dataclasses
import ssl
from datetime import UTC, datetime
from email.utils import parsedate_to_datetime
from pathlib import Path

import httpx

from fedbench.runtimes.flower.address import Address
from fedbench.utils.errors import FedbenchError

# How far a node's signed time may lie from the SuperLink's, in seconds.
MOST_FAST, MOST_SLOW = 5, 305
# OpenSSL's codes.
_NOT_YET_VALID, _EXPIRED, _WRONG_NAMES = 9, 10, (62, 64)
_RENEW = "Write new folders with `fedbench deploy`."
# Flower's APIs, and the status with which each must turn a stranger away.
_CLOSED = {"/v1/control/start-run": 404, "/v1/runtime/acquire-task": 404, "/v1/fleet/pull-messages": 401}


def now() -> datetime:
    return datetime.now(UTC)


def client(address: Address, certificate: Path) -> httpx.Client:
    """Return an HTTP client that trusts only this study's certificate. A proxy cannot reach loopback."""
    try:
        trust = ssl.create_default_context(cafile=certificate) if address.secure else False
    except OSError as error:
        raise FedbenchError(f"{certificate} is missing or damaged. Put back the one from `fedbench deploy`.") from error
    url = f"{'https' if address.secure else 'http'}://{address.host}:{address.port}"
    return httpx.Client(base_url=url, verify=trust, trust_env=not address.loopback, timeout=120)


def check_guard(address: Address, certificate: Path) -> None:
    """Raise unless our own server has a valid certificate, and turns away a caller who has no key."""
    check_server(address := dataclasses.replace(address, host="127.0.0.1"), certificate)
    with client(address, certificate) as http:
        for path, expected in _CLOSED.items():
            try:
                status = http.post(path, headers={"content-type": "application/protobuf"}).status_code
            except httpx.HTTPError as error:
                raise FedbenchError(f"The server did not start: {error}. {_RENEW}") from error
            if status != expected:
                raise FedbenchError(
                    f"The server answered {path} with status {status} for a caller who has no key, where {expected} is "
                    "right, so it has stopped. Install the version of flwr that fedbench's `flower` extra names."
                )


def check_server(address: Address, certificate: Path) -> None:
    """Raise for a fault of the certificate or of the clock. A server that is not up yet is no fault."""
    if not address.secure:
        return
    where = f"{address.host}:{address.port}"
    try:
        with client(address, certificate) as http:
            before, answer, after = now(), http.get("/v1/fleet/", timeout=10), now()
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
        f"is not this study's ({error.verify_message}). The folders may be of two deployments, or a "
        "proxy may be opening the connection."
    )
