"""Scans of any shapes go through a network in batches, and come back in order."""

import numpy as np

from octjax.inference.batches import InBatches


def test_each_scan_gets_its_own_result_and_each_shape_one_compilation():
    traced = []

    def function(gain, scans):
        traced.append(scans.shape[1:])
        return gain * scans, scans.sum(axis=(1, 2))

    # On four devices: a full batch and a rest of one, a shape that comes once, and a short batch.
    shapes = [(2, 3)] * 5 + [(4, 1)] + [(2, 3)] * 2
    scans = [np.full(shape, number, np.float32) for number, shape in enumerate(shapes)]
    results = InBatches(function, np.float32(3), frozenset())(iter(scans))
    for scan, (scaled, total) in zip(scans, results, strict=True):
        np.testing.assert_array_equal(scaled, 3 * scan, strict=True)
        assert total == scan.sum()
    assert traced == [(2, 3), (4, 1)]


def test_a_long_stream_is_read_only_one_batch_ahead():
    scans = iter(np.zeros((100, 2, 2), np.float32))
    next(InBatches(lambda gain, scans: gain * scans, np.float32(3), frozenset())(scans))
    assert len(list(scans)) == 100 - 2 * 4
