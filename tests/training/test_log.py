import subprocess
import sys

OPEN_A_LOG = """
from octjax.training.log import Log
from octjax.storage.run import Run

Log(Run("."), start=0).close()
print("opened")
import torch
"""


def test_a_log_does_not_import_pytorch_and_leaves_it_importable(tmp_path):
    (tmp_path / "torch.py").write_text("print('imported')")
    done = subprocess.run([sys.executable, "-c", OPEN_A_LOG], cwd=tmp_path, capture_output=True, text=True)
    assert done.stdout.split() == ["opened", "imported"], done.stderr
