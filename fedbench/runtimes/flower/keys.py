"""A deployment's keys: the server's certificate, each site's invitation, and the key that a site makes itself.

A site shows its invitation with its public key. The server keeps the first key that it is shown for each silo, and
admits no other.
"""

import datetime
import hashlib
import ipaddress
import secrets
from collections.abc import Iterable, Mapping
from http import HTTPStatus
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.asymmetric.types import PublicKeyTypes
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat, PublicFormat

from fedbench.utils.errors import FedbenchError
from fedbench.utils.files import atomic_file, write_text
from fedbench.utils.progress import log

CERTIFICATE, SERVER_KEY, NODES = "server.crt", "server.key", "nodes"
SITE_KEY, INVITATION = "site.key", "invitation"
JOIN_PATH = "/fedbench/join"
VALID_DAYS = 365


class NotAdmitted(FedbenchError):
    def __init__(self, silo: str, status: int) -> None:
        self.status = status
        if status == HTTPStatus.CONFLICT:
            why = (
                "another key has joined under that name. Tell whoever runs the server. If this site has lost its key, "
                f"they can delete {NODES}/{silo}.pub there."
            )
        else:
            why = "it does not know this invitation. Take the folder that was written with that server's."
        super().__init__(f"The server refused silo {silo!r}: {why}")


def write_certificate(server: Path, sites: Iterable[Path], host: str) -> None:
    """Write the server's key, and its self-signed certificate, which is the only one that the sites trust."""
    key, now = ec.generate_private_key(ec.SECP384R1()), datetime.datetime.now(datetime.UTC)
    # A name of its own, so that no other study's certificate is taken for its issuer.
    name = x509.Name.from_rfc4514_string(f"CN=fedbench server {secrets.token_hex(8)}")
    hosts = x509.SubjectAlternativeName(map(_alternative_name, dict.fromkeys([host, "127.0.0.1"])))
    certificate = (
        x509.CertificateBuilder(name, name, key.public_key(), x509.random_serial_number())
        .not_valid_before(now - datetime.timedelta(days=1))
        .not_valid_after(now + datetime.timedelta(days=VALID_DAYS))
        .add_extension(hosts, critical=False)
        .sign(key, hashes.SHA384())
    )
    _write_secret(server / SERVER_KEY, _private_bytes(key))
    for folder in (server, *sites):
        (folder / CERTIFICATE).write_bytes(certificate.public_bytes(Encoding.PEM))


def invite(server: Path, sites: Mapping[str, Path]) -> None:
    """Give each site a random invitation, and the server its hash."""
    for silo, folder in sites.items():
        _write_secret(folder / INVITATION, secrets.token_hex(32).encode() + b"\n")
        write_text(server / NODES / f"{silo}.{INVITATION}", _sha256(invitation(folder)) + "\n")


def invitation(site: Path) -> str:
    return (site / INVITATION).read_text("utf-8-sig", errors="replace").strip()


def own_key(site: Path) -> ec.EllipticCurvePrivateKey:
    """Return a site's private key, which is made here when it is first needed."""
    if not (path := site / SITE_KEY).exists():
        _write_secret(path, _private_bytes(made := ec.generate_private_key(ec.SECP384R1())))
        log.info("This site made its key, whose fingerprint is %s.", _fingerprint(public_bytes(made.public_key())))
    try:
        key = serialization.load_pem_private_key(path.read_bytes(), None)
    except (ValueError, TypeError):
        key = None
    if not isinstance(key, ec.EllipticCurvePrivateKey):
        raise FedbenchError(f"{path} is damaged. Restore it, or delete it to make a new one.")
    return key


def admit(server: Path, silo: str, shown: str, key: str) -> bytes:
    """Return an invited silo's public key, which is kept the first time. All three arguments come from the network."""
    invited = {path.stem: path.read_text("utf-8").strip() for path in (server / NODES).glob(f"*.{INVITATION}")}
    if not secrets.compare_digest(invited.get(silo, ""), _sha256(shown)):
        raise NotAdmitted(silo, HTTPStatus.FORBIDDEN)
    try:
        public_key = public_bytes(serialization.load_pem_public_key(key.encode()))
    except ValueError as error:
        raise NotAdmitted(silo, HTTPStatus.BAD_REQUEST) from error
    if not (path := server / NODES / f"{silo}.pub").exists():
        write_text(path, public_key.decode())
        log.info("Silo %r joined with the key whose fingerprint is %s.", silo, _fingerprint(public_key))
    if path.read_text("utf-8") != public_key.decode():
        log.warning("A second key was shown for silo %r, and refused.", silo)
        raise NotAdmitted(silo, HTTPStatus.CONFLICT)
    return public_key


def public_bytes(key: PublicKeyTypes) -> bytes:
    """Return a public key in the form by which Flower knows a node."""
    return key.public_bytes(Encoding.PEM, PublicFormat.SubjectPublicKeyInfo)


def _fingerprint(public_key: bytes) -> str:
    return hashlib.sha256(public_key).digest()[:12].hex(" ", 2)


def _sha256(text: str) -> str:
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()


def _alternative_name(host: str) -> x509.GeneralName:
    try:
        return x509.IPAddress(ipaddress.ip_address(host))
    except ValueError:
        return x509.DNSName(host)


def _private_bytes(key: ec.EllipticCurvePrivateKey) -> bytes:
    return key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption())


def _write_secret(path: Path, secret: bytes) -> None:
    with atomic_file(path) as scratch:
        scratch.touch(mode=0o600)
        scratch.write_bytes(secret)
