"""An earlier test of a model's kind, until its caller is ported."""

from octjax.common.files import Location, local_path
from octjax.inference.files import read_models
from octjax.inference.load import load_model
from octjax.storage.run import Run


def draws_outlines(model: Location) -> bool:
    if (path := local_path(model)).is_dir():
        return Run(path).info.kind == "segmentation"
    return path.is_file() and read_models(path)[0].kind == "segmentation"


load_outliner = load_model
