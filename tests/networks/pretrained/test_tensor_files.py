"""Files of named arrays."""

import numpy as np

from octjax.networks.pretrained.tensor_files import read_tensors, write_tensors


def test_the_same_weights_give_the_same_file(tmp_path):
    files, metadata = [tmp_path / f"{n}.safetensors" for n in range(8)], {"octjax": "é", "format": "pt"}
    for file in files:
        write_tensors(file, {"b": np.arange(3.0), "a": np.ones(2, np.float32)}, metadata)
    assert len({file.read_bytes() for file in files}) == 1
    read = read_tensors(files[0])
    assert list(read.tensors["b"]) == [0, 1, 2] and read.metadata["octjax"] == "é"
