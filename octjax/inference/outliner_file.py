"""An earlier name, until its caller is ported."""

from octjax.inference.load import load_model as load_outliner

__all__ = ["load_outliner"]
