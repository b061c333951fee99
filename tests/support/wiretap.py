"""What a coordinator could try with the masked messages that it has recorded."""

import numpy as np
from scipy import stats

from octjax.federation.core import masks


def assert_is_noise(words, hidden):
    """Tests the bytes, each bit, and any likeness to the next word or to the `hidden` message.

    Each test would fail once in a million times for true noise.
    """
    assert stats.chisquare(np.bincount(words.view(np.uint8), minlength=256)).pvalue > 1e-6
    ones = np.unpackbits(words.view(np.uint8)).reshape(-1, 32).mean(axis=0)
    assert np.abs(ones - 0.5).max() < 5.6 * 0.5 / np.sqrt(len(words))
    for pair in (words[1:], words[:-1]), (words, hidden):
        assert stats.pearsonr(*(x.view(np.int32).astype(float) for x in pair)).pvalue > 1e-6


def without_pairs_masks(late, site, keys, given):
    """Takes off the masks that the others' `given` shares reveal, once the last site has dropped out."""
    key = masks.join({place: reply.shares[site] for place, reply in enumerate(given, 1)})
    assert masks._public(key) == keys[site].pairing
    late = {name: x.copy() for name, x in late.items()}
    masks._apply(late, [(seed, not less) for seed, less in masks._pairs_masks(site, key, keys, keys)])
    return late
