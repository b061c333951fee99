"""A site's own key, with which it signs its masks' keys, and its checks of the other sites'.

The site makes it, and it never leaves the kit. The key that the organiser made for TLS only vouches for it,
which keeps the coordinator from standing in for a site. Fingerprints keep the organiser from doing so too.
"""

import hashlib
import json
import re
from collections.abc import Collection, Mapping, Sequence
from functools import cached_property
from typing import Any

from cryptography import x509
from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import padding
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey
from cryptography.hazmat.primitives.hashes import SHA256
from flax.serialization import msgpack_restore, msgpack_serialize

from octjax.common.files import write_whole
from octjax.errors import BadOption, InputError
from octjax.federation.core.messages import Refusal
from octjax.federation.network.flare import ROOT
from octjax.federation.network.kits import Kit

OWN, SEEN = "own.key", "seen.json"
DIGITS = 32
_RSA = padding.PSS(padding.MGF1(SHA256()), padding.PSS.DIGEST_LENGTH), SHA256()
_VOUCHED = b"octjax own key:"


class Identity:
    """A `Signer`. Without `fingerprints`, it holds each site to the first key that it was shown of it."""

    def __init__(self, kit: Kit, fingerprints: Mapping[str, str], sites: Collection[str]) -> None:
        self.kit, self.name, self.checked = kit, kit.name, bool(fingerprints)
        self._given = parse_fingerprints(fingerprints, kit) | {kit.name: make_key(kit)}
        if self.checked and (unknown := sorted(set(sites) - set(self._given))):
            raise Refusal(f"it has no fingerprint of {', '.join(unknown)}. Add that to its --fingerprints")
        self._key, self._keys = _own_key(kit), dict[tuple[str, bytes], Ed25519PublicKey]()

    @cached_property
    def certificate(self) -> bytes:
        """Its public key, signed with the key of its certificate for TLS."""
        tls: Any = serialization.load_pem_private_key((self.kit.keys / "client.key").read_bytes(), None)
        public = self._key.public_key().public_bytes_raw()
        parts = [(self.kit.keys / "client.crt").read_bytes(), public, tls.sign(_VOUCHED + public, *_RSA)]
        return msgpack_serialize(parts)

    def sign(self, message: bytes) -> bytes:
        return self._key.sign(message)

    def check(self, site: str, certificate: bytes, signature: bytes, message: bytes) -> None:
        try:
            if (site, certificate) not in self._keys:
                self._keys[site, certificate] = self._public_key(site, certificate)
            self._keys[site, certificate].verify(signature, message)
        except InputError:
            raise
        except (InvalidSignature, ValueError, TypeError, IndexError):
            raise Refusal(f"what came in the name of {site} was not signed by that site", "bad-key") from None

    def _public_key(self, site: str, certificate: bytes) -> Ed25519PublicKey:
        text, public, signature = msgpack_restore(certificate)
        tls: Any = x509.load_pem_x509_certificate(text)
        tls.verify_directly_issued_by(x509.load_pem_x509_certificate((self.kit.keys / ROOT).read_bytes()))
        tls.public_key().verify(signature, _VOUCHED + public, *_RSA)
        if tls.subject.get_attributes_for_oid(x509.NameOID.COMMON_NAME)[0].value != site:
            raise InvalidSignature
        seen, shown = _seen(self.kit), _fingerprint(public)
        if shown != (expected := (seen | self._given).get(site, shown)):
            raise Refusal(
                f"the key shown for {site} has the fingerprint {shown}, and not {expected}. If the people at "
                f"{site} confirm the new one, give it with --fingerprints",
                "bad-key",
            )
        if seen.get(site) != shown:
            write_whole(self.kit.keys / SEEN, json.dumps(seen | {site: shown}, indent=2).encode())
        return Ed25519PublicKey.from_public_bytes(public)


def make_key(kit: Kit) -> str:
    """Makes the site's own key unless it has one, and returns its fingerprint."""
    if not (path := kit.keys / OWN).exists():
        form = serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
        kit.keys.chmod(0o700)
        write_whole(path, Ed25519PrivateKey.generate().private_bytes(*form))
        path.chmod(0o600)
    return _fingerprint(_own_key(kit).public_key().public_bytes_raw())


def known_fingerprints(kit: Kit) -> dict[str, str]:
    """Makes no key, as whoever asks may not be the site."""
    own = {kit.name: make_key(kit)} if (kit.keys / OWN).exists() else {}
    return dict(sorted((_seen(kit) | own).items()))


def parse_fingerprints(given: Mapping[str, str] | Sequence[str], kit: Kit) -> dict[str, str]:
    """Reads a mapping, or texts of the form SITE=FINGERPRINT. Capitals, spaces and dashes do not matter."""
    texts = [f"{site}={x}" for site, x in given.items()] if isinstance(given, Mapping) else given
    found: dict[str, str] = {}
    for text in [texts] if isinstance(texts, str) else texts:
        site, _, digits = text.partition("=")
        if site not in kit.sites:
            raise BadOption(f"--fingerprints {text}: name a site first, of {', '.join(kit.sites)}.")
        if not re.fullmatch(f"[0-9a-f]{{{DIGITS}}}", digits := re.sub(r"[\s:-]", "", digits.lower())):
            raise BadOption(f"--fingerprints {text}: give the {DIGITS} digits that `join` prints at {site}.")
        if found.setdefault(site, _grouped(digits)) != _grouped(digits):
            raise BadOption(f"--fingerprints gives {site} two fingerprints.")
    return found


def _own_key(kit: Kit) -> Any:
    try:
        return serialization.load_pem_private_key((kit.keys / OWN).read_bytes(), None)
    except ValueError:
        raise InputError(
            f"{kit.keys / OWN} is damaged. Restore it, or delete it and tell the other sites the new "
            "fingerprint.",
            "damaged-kit",
        ) from None


def _seen(kit: Kit) -> dict[str, str]:
    try:
        return dict(json.loads(path.read_bytes())) if (path := kit.keys / SEEN).exists() else {}
    except (ValueError, TypeError):
        raise InputError(
            f"{kit.keys / SEEN} is damaged. Delete it, and check the sites' keys with --fingerprints.",
            "damaged-kit",
        ) from None


def _fingerprint(public: bytes) -> str:
    return _grouped(hashlib.sha256(public).hexdigest()[:DIGITS])


def _grouped(digits: str) -> str:
    return "-".join(re.findall("....", digits))
