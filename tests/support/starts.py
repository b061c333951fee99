import os
from functools import cache
from pathlib import Path

import octjax
from octjax.inference.files import save_encoder


@cache
def small_start():
    """Returns the file of an untrained encoder that takes scans at 16×16, and so embeds a store at once."""
    encoder = octjax.load_encoder("random:resnet_tiny").at_size((16, 16))
    save_encoder(encoder, file := Path(os.environ["XDG_CACHE_HOME"]) / "small-start.safetensors", 0, 0)
    return str(file)
