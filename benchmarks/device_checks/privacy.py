"""Takes out of a log what would identify the user or the machine, as the results are meant to be shared."""

import getpass
import os
import platform
import re
from contextlib import suppress
from pathlib import Path

from throughput import CHECKOUT

# The folders of an absolute path, or of one that an earlier replacement has shortened to "~".
_FOLDERS = re.compile(r"(?<![\w.>])~?(?:/+[^/\s'\":,;()]+)+/")


def anonymous(text: str) -> str:
    """Paths keep only what lies within the checkout or a package, or else their last name."""
    for folder, short in ((CHECKOUT, "<checkout>"), (Path(os.path.expanduser("~")), "~")):  # noqa: PTH111
        if len(folder.parts) > 1:
            text = re.sub(rf"{re.escape(str(folder))}(?![\w-])", short, text)
    text = re.sub(r"[^\s'\"]*/(?:site|dist)-packages/", "<packages>/", text)
    text = _FOLDERS.sub("<folder>/", text)
    if host := platform.node().partition(".")[0]:
        text = re.sub(rf"{_word(host)}(?:\.[\w-]+)*", "<host>", text, flags=re.IGNORECASE)
    with suppress(KeyError, OSError):  # a container's user may have no name
        text = re.sub(_word(getpass.getuser()), "<user>", text, flags=re.IGNORECASE)
    return text


def _word(name: str) -> str:
    """An underscore also ends a word, as in PyTorch's folder torchinductor_NAME."""
    return rf"(?<![^\W_]){re.escape(name)}(?![^\W_])"
