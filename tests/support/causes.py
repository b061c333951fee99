"""Expects an error or a warning by its code, and by facts that its message must hold as plain text."""

import warnings
from contextlib import contextmanager

import pytest

from octjax.errors import InputError


def _fits(said, code, facts):
    return getattr(said, "code", None) == code and all(fact in str(said) for fact in facts)


@contextmanager
def refused(code, *facts, kind=InputError):
    with pytest.raises(kind) as caught:
        yield caught
    assert _fits(caught.value, code, facts), f"Expected {code} {facts}: [{caught.value.code}] {caught.value}"


@contextmanager
def warned(code, *facts):
    """Like `pytest.warns`, it passes other warnings on, and fails even if an error ends the block."""
    try:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            yield caught
    finally:
        others = [one for one in caught if not _fits(one.message, code, facts)]
        assert len(others) < len(caught), f"Expected {code} {facts}: {[one.message for one in caught]}"
        for one in others:
            warnings.warn_explicit(one.message, one.category, one.filename, one.lineno)
