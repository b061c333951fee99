"""Times a model from the start of a process to its answer for one picture: by `predict`, and as ONNX.

    python benchmarks/first_answer.py --model RUN --picture FILE --json FILE

Each way is a process of its own. `predict` runs first with an empty cache of compilations, and then warm.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import throughput

# isort: split
import pandas as pd
from throughput.records import hardware, save

import octjax

WITHOUT_JAX = """
import sys, numpy, onnxruntime, PIL.Image
scan = numpy.asarray(PIL.Image.open(sys.argv[2]).convert("L"))[None, :, :, None]
print(onnxruntime.InferenceSession(sys.argv[1]).run(["risk"], {"scans": scan})[0][0])
"""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", required=True, metavar="RUN", help="of two classes")
    parser.add_argument("--picture", required=True, type=os.path.abspath, metavar="FILE", help="a grey one")
    parser.add_argument("--json", type=Path, metavar="FILE")
    arguments, seconds = parser.parse_args(), {}
    with tempfile.TemporaryDirectory() as name:
        files = [
            octjax.export(arguments.model, f"{name}/model.{x}", model=True) for x in ("safetensors", "onnx")
        ]
        predict = ["-m", "octjax", "predict", "--model", files[0], "--data", arguments.picture, "--overwrite"]
        predict += ["--out", risks := f"{name}/risks.csv"]
        ways = {
            "predict, cold": predict,
            "predict": predict,
            "onnx": ["-c", WITHOUT_JAX, files[1], arguments.picture],
        }
        for way, words in ways.items():
            start, how = (
                time.perf_counter(),
                {"cwd": throughput.CHECKOUT, "env": os.environ | {"XDG_CACHE_HOME": name}},
            )
            ended = subprocess.run([sys.executable, *words], check=True, capture_output=True, **how)
            seconds[way] = round(time.perf_counter() - start, 2)
        both = [float(pd.read_csv(risks).filter(regex=" risk$").iloc[0, 0]), float(ended.stdout)]
    print(report := {"hardware": hardware("cpu", "cpu"), "seconds": seconds, "risks": both})
    save(report, arguments.json)


if __name__ == "__main__":
    main()
