"""A deployment's certificate authority, the SuperLink's certificate, and a key for each node."""

import datetime
import ipaddress
from collections.abc import Mapping
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat, PublicFormat

AUTHORITY, CERTIFICATE, SERVER_KEY, NODE_KEY, NODES = "ca.crt", "server.crt", "server.key", "node.key", "nodes"
VALID_DAYS = 365


def write_keys(server: Path, sites: Mapping[str, Path], host: str) -> None:
    """The authority's own key is not kept, so it can never sign for another server."""
    authority_key, server_key = (ec.generate_private_key(ec.SECP384R1()) for _ in range(2))
    names = [_alternative_name(name) for name in dict.fromkeys([host, "127.0.0.1"])]
    signs = dict.fromkeys(("key_cert_sign", "crl_sign"), True)
    others = ("digital_signature", "content_commitment", "key_encipherment", "data_encipherment", "key_agreement")
    usage = x509.KeyUsage(**signs, **dict.fromkeys((*others, "encipher_only", "decipher_only"), False))
    authority = _certificate("fedbench authority", authority_key, authority_key, usage)
    certificate = _certificate("fedbench server", server_key, authority_key, x509.SubjectAlternativeName(names))
    (server / CERTIFICATE).write_bytes(certificate)
    _write_secret(server / SERVER_KEY, server_key, PrivateFormat.PKCS8)
    (server / NODES).mkdir()
    for folder in (server, *sites.values()):
        (folder / AUTHORITY).write_bytes(authority)
    for silo, folder in sites.items():
        key = ec.generate_private_key(ec.SECP384R1())
        _write_secret(folder / NODE_KEY, key, PrivateFormat.OpenSSH)
        public = key.public_key().public_bytes(Encoding.OpenSSH, PublicFormat.OpenSSH)
        (server / NODES / f"{silo}.pub").write_bytes(public + b"\n")


def registered(server: Path) -> dict[str, bytes]:
    """Each silo's public key, in the form in which Flower reports a node's."""
    keys = {path.stem: serialization.load_ssh_public_key(path.read_bytes()) for path in (server / NODES).glob("*.pub")}
    return {silo: key.public_bytes(Encoding.PEM, PublicFormat.SubjectPublicKeyInfo) for silo, key in keys.items()}


def _certificate(
    subject: str, key: ec.EllipticCurvePrivateKey, signer: ec.EllipticCurvePrivateKey, extension: x509.ExtensionType
) -> bytes:
    now = datetime.datetime.now(datetime.UTC)
    return (
        x509.CertificateBuilder()
        .subject_name(x509.Name.from_rfc4514_string(f"CN={subject}"))
        .issuer_name(x509.Name.from_rfc4514_string("CN=fedbench authority"))
        .public_key(key.public_key())
        .serial_number(x509.random_serial_number())
        .not_valid_before(now - datetime.timedelta(days=1))
        .not_valid_after(now + datetime.timedelta(days=VALID_DAYS))
        .add_extension(x509.BasicConstraints(ca=key is signer, path_length=None), critical=True)
        .add_extension(x509.SubjectKeyIdentifier.from_public_key(key.public_key()), critical=False)
        .add_extension(x509.AuthorityKeyIdentifier.from_issuer_public_key(signer.public_key()), critical=False)
        .add_extension(extension, critical=key is signer)
        .sign(signer, hashes.SHA384())
        .public_bytes(Encoding.PEM)
    )


def _alternative_name(host: str) -> x509.GeneralName:
    try:
        return x509.IPAddress(ipaddress.ip_address(host))
    except ValueError:
        return x509.DNSName(host)


def _write_secret(path: Path, key: ec.EllipticCurvePrivateKey, format: PrivateFormat) -> None:
    path.touch(mode=0o600)
    path.write_bytes(key.private_bytes(Encoding.PEM, format, NoEncryption()))
