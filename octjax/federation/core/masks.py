"""Secure aggregation by double masking: figure 4 of Bonawitz et al. (2017), with its signatures.

Each pair of sites shares a mask that one adds and the other subtracts, and each site adds one of its own.
The seeds of both kinds are dealt out as Shamir's shares. Of each site, the others then give up only one kind:
its own mask's if it is in the sum, and its pairs' if it is not. So a late message stays hidden.

X25519 and HKDF make the pairs' keys, AES-256 in counter mode makes a mask of a key, and AES-GCM seals shares.
"""

import hashlib
import json
import math
import secrets
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar, Protocol

import numpy as np
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

from octjax.common.files import write_whole
from octjax.federation.core.fixed_point import add_to
from octjax.federation.core.messages import (
    Cohort,
    ConfirmIns,
    ConfirmRes,
    KeysIns,
    KeysRes,
    Refusal,
    SharesIns,
    SharesRes,
    Summand,
    UnmaskIns,
    to_bytes,
)

FEWEST_SITES = 3
"""Of two, either could subtract its own part from the sum."""
PRIME, SHARE_BYTES, SEED_BYTES, NONCE_BYTES = 2**521 - 1, 66, 32, 12
CHUNK_BYTES = 2**18
"""Of a mask at a time, which then stays in the processor's cache."""


def fewest_sites(sites: int, masked: bool, spare: int | None = None) -> int:
    """Returns the fewest of so many sites that a sum may be unmasked over, if `spare` may drop out.

    It is over half, so that no two groups of them can each give up one of a site's two secrets.
    """
    return max(FEWEST_SITES, sites // 2 + 1, 0 if spare is None else sites - spare) if masked else 1


class Signer(Protocol):
    """A site's lasting key, and what it knows of the other sites'."""

    name: str
    checked: bool
    """Whether it has been given the others' fingerprints."""

    @property
    def certificate(self) -> bytes: ...

    def sign(self, message: bytes) -> bytes: ...

    def check(self, site: str, certificate: bytes, signature: bytes, message: bytes) -> None:
        """Raises `Refusal` unless that site has signed the message."""


@dataclass(frozen=True)
class Unmasked:
    """A folder that has the sites of each sum whose unmasking has begun.

    A coordinator that resumes may need a sum again. Over any other sites, the two could be subtracted.
    """

    FOLDER: ClassVar[str] = "unmasked"
    folder: Path

    def sites(self, purpose: str) -> tuple[str, ...]:
        return tuple(json.loads(path.read_bytes())) if (path := self._path(purpose)).exists() else ()

    def add(self, purpose: str, sites: Sequence[str]) -> None:
        self.folder.mkdir(exist_ok=True)
        write_whole(self._path(purpose), json.dumps(sites).encode())

    def _path(self, purpose: str) -> Path:
        return self.folder / hashlib.sha256(purpose.encode()).hexdigest()[:32]


@dataclass
class _Secrets:
    """Of one sum. They are never stored, so a site that restarts has dropped out of it."""

    purpose: str
    sealing: bytes = field(default_factory=lambda: secrets.token_bytes(SEED_BYTES))
    pairing: bytes = field(default_factory=lambda: secrets.token_bytes(SEED_BYTES))
    own: bytes = field(default_factory=lambda: secrets.token_bytes(SEED_BYTES))
    step: str = "shares"
    """The only one that it will take next."""
    agreed: Any = None
    """The `SharesIns`."""
    held: dict[str, bytes] = field(default_factory=dict)
    """Its share of each site's `own` seed, and then of its `pairing` key."""
    survivors: tuple[str, ...] = ()


class Masks:
    """A site's side of one job's sums. Each takes these steps once, in order, and a refusal ends it."""

    def __init__(self, signer: Signer, job: str, sites: Collection[str], unmasked: Unmasked) -> None:
        self.signer, self.job, self.sites, self.unmasked = signer, job, sites, unmasked
        self._secrets: _Secrets | None = None

    def keys(self, request: KeysIns) -> KeysRes:
        self._secrets = new = _Secrets(request.purpose)
        keys = _public(new.sealing), _public(new.pairing)
        signature = self.signer.sign(self._said("keys", self.signer.name, new.purpose, *keys))
        return KeysRes(*keys, self.signer.certificate, signature)

    def shares(self, request: SharesIns) -> SharesRes:
        mine, name, (purpose, sites, fewest, *_) = self._begin("shares"), self.signer.name, request.cohort
        listed = list(sites) == sorted(request.keys) and name in sites and set(sites) <= set(self.sites)
        if not (listed and purpose == mine.purpose and request.keys[name].pairing == _public(mine.pairing)):
            raise Refusal("the sum is not among the job's sites, or is not the one that it made its keys for")
        if not fewest_sites(len(sites), masked=True) <= fewest <= len(sites):
            raise Refusal("the sum could be unmasked over too few sites")
        if (earlier := self.unmasked.sites(purpose)) and (sites, fewest) != (earlier, len(earlier)):
            raise Refusal(f"{purpose} has been unmasked already, over other sites")
        for site, theirs in request.keys.items():
            said = self._said("keys", site, purpose, theirs.sealing, theirs.pairing)
            self.signer.check(site, theirs.certificate, theirs.signature, said)
        mine.agreed, sealed = request, {}
        dealt = (split(secret, len(sites), fewest) for secret in (mine.own, mine.pairing))
        for site, own, pairing in zip(sites, *dealt, strict=True):
            nonce, context = secrets.token_bytes(NONCE_BYTES), self._context(mine, name, site)
            sealed[site] = nonce + _seal(mine, site).encrypt(nonce, own + pairing, context)
        return self._end(mine, "mask", SharesRes(sealed))

    def expect(self, purpose: str, cohort: Cohort) -> None:
        """Refuses, before any work is done for it, a sum that it could not mask."""
        mine = self._begin("mask")
        if (purpose, cohort._replace(sealed={})) != (mine.purpose, mine.agreed.cohort):
            raise Refusal("the sum is not the one that the sites agreed on")
        self._secrets = mine

    def mask(self, summand: Summand, cohort: Cohort) -> Summand:
        self.expect(cohort.purpose, cohort)
        mine, name = self._begin("mask"), self.signer.name
        for site, sealed in cohort.sealed.items():
            try:
                nonce, rest = sealed[name][:NONCE_BYTES], sealed[name][NONCE_BYTES:]
                mine.held[site] = _seal(mine, site).decrypt(nonce, rest, self._context(mine, site, name))
            except (InvalidTag, KeyError, ValueError):
                raise Refusal(f"the shares from {site} were changed, or are for another sum") from None
        if len(mine.held) < cohort.fewest:
            raise Refusal("the sum could be unmasked over too few sites")
        masked = {key: np.array(array, order="C") for key, array in summand.items()}
        pairs = _pairs_masks(name, mine.pairing, mine.held, mine.agreed.keys)
        _apply(masked, [(mine.own, False), *pairs])
        return self._end(mine, "confirm", masked)

    def confirm(self, request: ConfirmIns) -> ConfirmRes:
        """Signs the list of the sites in the sum, so that the coordinator cannot tell each site another."""
        mine, sites = self._begin("confirm"), request.sites
        if not (self.signer.name in sites and set(sites) <= set(mine.held)):
            raise Refusal("the sum is not the one that the sites agreed on")
        if len(set(sites)) < mine.agreed.cohort.fewest:
            raise Refusal("the sum would be unmasked over too few sites")
        mine.survivors = sites
        return self._end(mine, "unmask", ConfirmRes(self.signer.sign(self._confirmation(mine))))

    def unmask(self, request: UnmaskIns) -> SharesRes:
        mine = self._begin("unmask")
        signed = [site for site in request.signatures if site in mine.survivors]
        if len(signed) < mine.agreed.cohort.fewest:
            raise Refusal("too few sites have confirmed who is in the sum")
        for site in signed:
            certificate = mine.agreed.keys[site].certificate
            self.signer.check(site, certificate, request.signatures[site], self._confirmation(mine))
        self.unmasked.add(mine.purpose, mine.survivors)
        own = {site: both[:SHARE_BYTES] for site, both in mine.held.items() if site in mine.survivors}
        return SharesRes({site: both[SHARE_BYTES:] for site, both in mine.held.items()} | own)

    def _begin(self, step: str) -> _Secrets:
        mine, self._secrets = self._secrets, None
        if mine is None or mine.step != step:
            raise Refusal("it has no keys for this step of the sum, as after a restart")
        return mine

    def _end(self, mine: _Secrets, next_step: str, reply: Any) -> Any:
        mine.step, self._secrets = next_step, mine
        return reply

    def _said(self, *parts: Any) -> bytes:
        return to_bytes({"octjax masks": [self.job, *parts]})

    def _context(self, mine: _Secrets, *parts: Any) -> bytes:
        """Ties a message to the whole sum, so it is of no use to a site that was told of another."""
        purpose, sites, fewest, sizes, _ = mine.agreed.cohort
        keys = [mine.agreed.keys[site][:2] for site in sites]
        return self._said("sum", purpose, sites, fewest, sorted(sizes.items()), keys, *parts)

    def _confirmation(self, mine: _Secrets) -> bytes:
        return self._context(mine, mine.survivors)


def remove_masks(
    total: Summand,
    agreed: SharesIns,
    dealers: Collection[str],
    survivors: Collection[str],
    given: Mapping[str, SharesRes],
) -> None:
    """Unmasks, in place, the total of the `survivors`. The other `dealers` of shares have dropped out."""
    places, masks = {site: number for number, site in enumerate(agreed.cohort.sites, 1)}, []
    for site in dealers:
        secret = join({places[holder]: reply.shares[site] for holder, reply in given.items()})
        # What a missing site would have added cancels what the others added for it.
        masks += [(secret, True)] if site in survivors else _pairs_masks(site, secret, survivors, agreed.keys)
    _apply(total, masks)


def split(secret: bytes, count: int, fewest: int) -> list[bytes]:
    """Returns Shamir's shares: the values at 1, 2, … of a random polynomial that is the secret at 0."""
    terms = [int.from_bytes(secret), *(secrets.randbelow(PRIME) for _ in range(fewest - 1))]
    values = (sum(term * x**power for power, term in enumerate(terms)) % PRIME for x in range(1, count + 1))
    return [value.to_bytes(SHARE_BYTES) for value in values]


def join(shares: Mapping[int, bytes]) -> bytes:
    """Returns the secret, by Lagrange's formula. Too few or wrong shares give a number that is too large."""
    value = 0
    for x, share in shares.items():
        others = [other for other in shares if other != x]
        value += int.from_bytes(share) * math.prod(others) * pow(math.prod(o - x for o in others), -1, PRIME)
    if (value := value % PRIME) >> 8 * SEED_BYTES:
        raise Refusal("The sites' shares of a mask do not fit together.", "bad-reply")
    return value.to_bytes(SEED_BYTES)


def _public(private: bytes) -> bytes:
    return X25519PrivateKey.from_private_bytes(private).public_key().public_bytes_raw()


def _common_key(private: bytes, public: bytes) -> bytes:
    common = X25519PrivateKey.from_private_bytes(private).exchange(X25519PublicKey.from_public_bytes(public))
    return HKDF(SHA256(), SEED_BYTES, salt=None, info=b"octjax masks").derive(common)


def _seal(mine: _Secrets, site: str) -> AESGCM:
    return AESGCM(_common_key(mine.sealing, mine.agreed.keys[site].sealing))


def _pairs_masks(
    site: str, private: bytes, others: Collection[str], keys: Mapping[str, KeysRes]
) -> list[tuple[bytes, bool]]:
    """Returns the key of the site's mask with each other site, and whether it is the one to subtract it."""
    return [(_common_key(private, keys[other].pairing), site > other) for other in others if other != site]


def _apply(summand: Summand, masks: Sequence[tuple[bytes, bool]]) -> None:
    """Adds or subtracts each key's mask, in place. A key serves only one sum, so its counter starts at 0."""
    streams = [(Cipher(algorithms.AES(key), modes.CTR(bytes(16))).encryptor(), less) for key, less in masks]
    zeros, buffer = memoryview(bytes(CHUNK_BYTES)), bytearray(CHUNK_BYTES + 16)
    for _, array in sorted(summand.items()):
        pairs = array.dtype == np.uint64
        numbers, count = array.reshape(-1, *[2] * pairs), CHUNK_BYTES // (16 if pairs else 4)
        for part in (numbers[start : start + count] for start in range(0, len(numbers), count)):
            for stream, subtract in streams:
                stream.update_into(zeros[: part.nbytes], buffer)
                add_to(part, np.frombuffer(buffer, part.dtype, part.size).reshape(part.shape), subtract)
