import jax
import numpy as np

from octjax.data.loader import Loader
from octjax.data.pairs import SameEye
from octjax.data.sampling import PartnerSampler
from octjax.runtime.devices import DataMesh


def loader(store, seed=0, devices=4):
    rows = np.flatnonzero(store.scans["split"] == "train")
    sampler = PartnerSampler(store.scans.iloc[rows].reset_index(drop=True), SameEye(), 8, False)
    return Loader({"images": store.images}, rows, sampler, seed, DataMesh(jax.devices()[:devices]).split)


def test_a_batch_depends_on_seed_and_number_alone(store):
    with loader(store).batches(0, 5) as from_start, loader(store, devices=1).batches(3, 5) as resumed:
        whole, tail = list(from_start), list(resumed)
    assert len(whole) == 5
    jax.tree.map(np.testing.assert_array_equal, whole[3:], tail)
    assert not np.array_equal(whole[3]["images"], whole[4]["images"])
    assert not np.array_equal(whole[3]["images"], loader(store, seed=1).batch(3)["images"])


def test_pixels_stay_uint8_and_with_their_columns_and_are_split_over_devices(store):
    batch = loader(store).batch(0)
    rows = np.flatnonzero(store.scans["split"] == "train")[np.asarray(batch["columns"]["scan"])]
    np.testing.assert_array_equal(batch["images"], store.images[rows], strict=True)
    assert [shard.data.shape for shard in batch["images"].addressable_shards] == [(2, 2, 32, 40, 1)] * 4
