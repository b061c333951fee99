"""Keys and certificates for TLS, as `octjax consortium init` makes them, for tests that run without FLARE."""

from datetime import UTC, datetime, timedelta
from functools import cache

from cryptography import x509
from cryptography.hazmat.primitives.asymmetric import rsa
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat


@cache
def _key(name):
    return rsa.generate_private_key(65_537, 1_024)  # quick to make and to load


def _certificate(name, root):
    subject, issuer = (x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, x)]) for x in (name, root))
    days = (now := datetime.now(UTC)), now + timedelta(days=1)
    builder = x509.CertificateBuilder(issuer, subject, _key(name).public_key(), 1, *days)
    return builder.sign(_key(root), SHA256()).public_bytes(Encoding.PEM)


def give_keys(kit, name, root="octjax"):
    (keys := kit / "keys").mkdir(parents=True)
    (keys / "rootCA.pem").write_bytes(_certificate(root, root))
    (keys / "client.crt").write_bytes(_certificate(name, root))
    (keys / "client.key").write_bytes(
        _key(name).private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption())
    )
    return kit
