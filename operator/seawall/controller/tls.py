"""The coordinator's certificate: made once, and kept in a Secret of the operator's own namespace."""

import base64
import os
import ssl
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID

from seawall.api import names
from seawall.controller.kube import Kube, core_path
from seawall.protocol.settings import COORDINATOR_SERVER_NAME

# A pod trusts the authority that it was created with for as long as it runs, so nothing is rotated.
_LIFETIME = timedelta(days=30 * 365)
_CLOCK_SKEW = timedelta(days=1)
_KEYS = ("ca.crt", "tls.crt", "tls.key")


@dataclass(frozen=True)
class Certificate:
    """PEM texts."""

    authority: str
    certificate: str
    key: str = field(repr=False)

    def server_context(self) -> ssl.SSLContext:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.minimum_version = ssl.TLSVersion.TLSv1_2
        # `ssl` loads keys only from files. This one is in memory, which suits a read-only root.
        with os.fdopen(os.memfd_create("certificate"), "w") as file:
            file.write(f"{self.certificate}\n{self.key}")
            file.flush()
            context.load_cert_chain(f"/proc/self/fd/{file.fileno()}")
        return context


async def ensure_certificate(kube: Kube, namespace: str) -> Certificate:
    """Raises OSError, also when another process created the Secret first. Trying again then finds it."""
    secret = await kube.find(core_path("secrets", namespace, names.TLS_SECRET))
    if secret is None:
        made = issue()
        body = {
            "metadata": {"name": names.TLS_SECRET},
            "type": "kubernetes.io/tls",
            "stringData": dict(zip(_KEYS, (made.authority, made.certificate, made.key), strict=True)),
        }
        secret = await kube.request("POST", core_path("secrets", namespace), body)
    if missing := [key for key in _KEYS if key not in secret.get("data", {})]:
        raise OSError(f"Secret {names.TLS_SECRET} lacks {', '.join(missing)}. Delete it to have one made.")
    return Certificate(*(base64.b64decode(secret["data"][key]).decode() for key in _KEYS))


def issue() -> Certificate:
    """The authority's key is thrown away, so it can never vouch for anything else."""
    authority_key, key = ec.generate_private_key(ec.SECP256R1()), ec.generate_private_key(ec.SECP256R1())
    authority = (
        _unsigned("Seawall", authority_key, authority_key)
        .add_extension(x509.BasicConstraints(ca=True, path_length=0), critical=True)
        .sign(authority_key, hashes.SHA256())
    )
    certificate = (
        _unsigned(COORDINATOR_SERVER_NAME, key, authority_key)
        .add_extension(x509.SubjectAlternativeName([x509.DNSName(COORDINATOR_SERVER_NAME)]), critical=False)
        .add_extension(x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH]), critical=False)
        .sign(authority_key, hashes.SHA256())
    )
    pem = serialization.Encoding.PEM
    return Certificate(
        authority.public_bytes(pem).decode(),
        certificate.public_bytes(pem).decode(),
        key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()).decode(),
    )


def _unsigned(
    subject: str, key: ec.EllipticCurvePrivateKey, signer: ec.EllipticCurvePrivateKey
) -> x509.CertificateBuilder:
    """With the extensions that strict verification, the default since Python 3.13, insists on."""
    now = datetime.now(UTC)
    usage = x509.KeyUsage(
        digital_signature=True,
        key_cert_sign=key is signer,
        content_commitment=False,
        key_encipherment=False,
        data_encipherment=False,
        key_agreement=False,
        crl_sign=False,
        encipher_only=False,
        decipher_only=False,
    )
    return (
        x509.CertificateBuilder()
        .subject_name(x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, subject)]))
        .issuer_name(x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, "Seawall")]))
        .public_key(key.public_key())
        .serial_number(x509.random_serial_number())
        .not_valid_before(now - _CLOCK_SKEW)
        .not_valid_after(now + _LIFETIME)
        .add_extension(usage, critical=True)
        .add_extension(x509.SubjectKeyIdentifier.from_public_key(key.public_key()), critical=False)
        .add_extension(
            x509.AuthorityKeyIdentifier.from_issuer_public_key(signer.public_key()), critical=False
        )
    )
