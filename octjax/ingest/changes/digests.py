"""Digests by which a store recognises a text that it must not hold, such as a withdrawn patient's id.

Ids are short, so a quick digest gives one away to whoever tries them all. A store therefore keeps *slow*
digests, `SALT:HEX`: scrypt of the quick digest, with a salt of that store's. Format 1 kept the quick ones.
"""

import hashlib
import secrets
from collections.abc import Collection, Iterable
from functools import lru_cache, partial

import pandas as pd

from octjax.progress import progress
from octjax.threads import in_order

WORK = 2**14
"""scrypt's cost, with which a try takes 16 MB and some tens of milliseconds. Each salt starts with it."""
_SHOWN_FROM = 100  # digests, which take seconds


def quick(values: pd.Series) -> pd.Series:
    found = {
        value: hashlib.sha256(f"withdrawn {value}".encode()).hexdigest()[:32]
        for value in values.dropna().unique()
    }
    return values.map(found).astype("str")


def salts(digests: Iterable[str]) -> list[str]:
    return sorted({digest.partition(":")[0] for digest in digests if ":" in digest})


def new_salt() -> str:
    return f"{WORK}-{secrets.token_hex(16)}"


def slow(digests: Iterable[str], salt: str) -> list[str]:
    """Returns the slow digest of each quick one. One that is slow already stays as it is."""
    given, found = list(digests), []
    with progress("Checking withdrawals", len(given), quiet=len(given) < _SHOWN_FROM) as advance:
        for digest in in_order(partial(_scrypt, salt), given):
            found.append(digest)
            advance()
    return found


@lru_cache(maxsize=2**16)
def _scrypt(salt: str, digest: str) -> str:
    if ":" in digest:
        return digest
    work = int(salt.partition("-")[0])
    return f"{salt}:{hashlib.scrypt(digest.encode(), salt=salt.encode(), n=work, r=8, p=1, dklen=16).hex()}"


def find(digests: pd.Series, stored: Collection[str]) -> pd.Series:
    """Returns each of these quick digests as it is `stored`, slow or quick, or else a blank."""
    tried, stored = list(digests.dropna().unique()), set(stored)
    forms = [tried, *(slow(tried, salt) for salt in salts(stored))]
    found = {one: form for each in forms for one, form in zip(tried, each, strict=True) if form in stored}
    return digests.map(found).astype("str")
