"""The examples of the README and the docs, taken from the Markdown and run at smoke size.

Each page runs from top to bottom in a folder of its own. What it takes for granted, such as `store` or a
reader's `visits.xlsx`, is made when an example first names it: see `GIVEN`.

Every command is parsed and its config loaded as written. That is all for those that need a cluster, for the
later turns of a loop, and for the demo and a consortium, which have tests of their own.
"""

import os
import re
import shlex
import shutil
import string
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
import pytest
from markdown_it import MarkdownIt
from PIL import Image

from octjax.__main__ import main
from octjax.commands.flags import parse
from octjax.commands.shared import overridden

ROOT = Path(__file__).parents[2]
PAGES = [
    ROOT / "README.md",
    *(x for x in sorted((ROOT / "docs").rglob("*.md")) if "generated" not in x.parts),
]
LOOP = re.compile(r"^( *)for (\w+) in ([^\n]*); do\n(.*?)^\1done\n", re.MULTILINE | re.DOTALL)
# Also behind a path or srun, or inside quotes.
COMMAND = re.compile(r"(?:^|[ /'])octjax ([a-z]+\b[^'\n]*|--\w+)")
LARGE_ENCODER = re.compile(r"=(hf|random|imagenet|inception|simclr|radimagenet|retfound):.*")
# Stands in for those, and for a benchmark's runs. It learnt from none of the patients here.
OTHER_RUN = ROOT / "tests" / "fixtures" / "run_v1"
PATIENTS = {"oct": "100", "rop": "60"}
SMALLER = {
    "rop_study": "--config.rounds=1 --config.study.seeds=1",
    "label_efficiency": "--config.subsets.seeds=1 --config.subsets.sizes=20",
    "amd_tasks": "--config.only=late_vs_early --config.subsets.seeds=1 --config.subsets.sizes=20",
    "conversion": "--config.only=within_12_months --config.outcome.at_risk=",
}
# Of commands that differ only in these, all are checked and one is run, as each would compile a step anew.
VARIANTS = ("--config.objective.", "--config.pairs.")


class Example(NamedTuple):
    text: str
    """Python, or what follows `octjax` on a command line."""
    python: bool = False
    stands_for: str | None = None
    """For a later turn of a loop, the same command in the first turn. Only that one is run."""


def commands(script):
    """Each octjax command of a shell script, with its `for` loops written out."""
    if not (loop := LOOP.search(script)):
        return [Example(found[1].strip()) for line in script.splitlines() if (found := COMMAND.search(line))]
    _, name, values, body = loop.groups()
    turns = [commands(string.Template(body).safe_substitute({name: value})) for value in values.split()]
    later = [
        own._replace(stands_for=first.stands_for or first.text)
        for turn in turns[1:]
        for first, own in zip(turns[0], turn, strict=True)
    ]
    return [*commands(script[: loop.start()]), *turns[0], *later, *commands(script[loop.end() :])]


def examples(markdown):
    found = []
    for block in MarkdownIt().parse(markdown):
        if block.type == "fence" and block.info == "python":
            found.append(Example(block.content, python=True))
        elif block.type in ("fence", "code_block"):
            found += commands(re.sub(r"\s+#.*|\\\n", "", block.content))
    return found


def split_output(text):
    """A command's words without its `--out` or `--workdir`, that flag, and its value."""
    words = shlex.split(text)
    for place, word in enumerate(words):
        if word in ("--out", "--workdir"):
            return words[:place] + words[place + 2 :], word, words[place + 1]
    return words, None, None


def with_flag(words, flag, value):
    place = words.index(flag) if flag in words else len(words)
    return [*words[:place], *words[place + 2 :], flag, value]


def at_smoke_size(words, args):
    words = [LARGE_ENCODER.sub(f"={OTHER_RUN}", word) for word in words]
    if "config" in args:
        name = args["config"].partition(":")[0]
        return with_flag(words, "--config", f"{name}:smoke") + SMALLER.get(name, "").split()
    if words[0] == "simulate":
        return with_flag(with_flag(words, "--patients", PATIENTS[args["kind"]]), "--size", "32x40")
    return with_flag(words, "--size", "32x40") if words[0] == "prepare" and "out" in args else words


class Reader:
    """Types examples into the current folder, and links to what the same command wrote for another page."""

    def __init__(self, process):
        self.process, self.written = process, {}

    def call(self, function, *arguments):
        self.process.submit(os.chdir, Path.cwd()).result()
        return self.process.submit(function, *arguments).result()

    def command(self, text):
        words, flag, out = split_output(text)
        words = at_smoke_size(words, parse(shlex.split(text))[1])
        if words[0] != "simulate":
            self.provide(" ".join(words))
        parts = [part for word in words if not word.startswith(VARIANTS) for part in word.split("=")]
        key = tuple(Path(part).resolve() if Path(part).exists() else part for part in parts)
        if out and key in self.written:
            if Path(out).resolve() != self.written[key]:  # `provide` may have been there first
                Path(out).symlink_to(self.written[key])
            return
        assert self.call(main, [*words, flag, out] if out else words) == 0, f"octjax {text}"
        if out:
            self.written[key] = Path(out).resolve(strict=True)

    def python(self, source):
        self.provide(source)
        self.call(exec, source.replace(':small"', ':smoke"'), {})

    def provide(self, text):
        for name in re.findall(r"[\w.-]+", text):
            if name in GIVEN and not Path(name).exists():
                how = GIVEN[name]
                self.command(how) if isinstance(how, str) else how(self, Path(name))

    def table(self, cohort="cohort"):
        """A simulated manifest that can be saved anywhere."""
        self.provide(cohort)
        table = pd.read_csv(f"{cohort}/manifest.csv").drop(columns="layers_path", errors="ignore")
        return table.assign(path=[Path(cohort, path).resolve() for path in table["path"]])


def visits(reader, path):
    table = reader.table().assign(diagnosis=lambda own: own["stage"])
    if path.suffix == ".xlsx":
        table.head(60).rename(columns={"eye": "Laterality"}).to_excel(path, index=False)
    else:
        table.to_csv(path, index=False)


def volumes(reader, path):
    table = reader.table().drop_duplicates(["patient_id", "eye"])
    for number, file in enumerate(table["path"]):
        np.save(f"cube{number}.npy", [np.roll(Image.open(file), rows, axis=0) for rows in range(3)])
    cubes = {"path": [f"cube{n}.npy" for n in range(len(table))], "diagnosis": table["stage"]}
    table[["patient_id", "eye", "date"]].assign(**cubes).to_csv(path, index=False)


def traced(reader, path):
    table = reader.table().head(120)
    layers = pd.read_csv("cohort/manifest.csv")["layers_path"]
    table.assign(layers_path="cohort/" + layers).to_csv(path, index=False)


def records(reader, path):
    table = reader.table().head(20).drop_duplicates(["patient_id", "eye", "date"])
    table[["patient_id", "eye", "date"]].rename(columns={"patient_id": "MRN"}).assign(pressure=15).to_csv(
        path, index=False
    )


def octdl(reader, path):
    table = reader.table()
    labels = table["stage"].replace({"healthy": "NO", "late": "AMD", "early": "DME"})
    path.mkdir()
    table[["path", "patient_id"]].assign(label=labels).to_csv(path / "manifest.csv", index=False)


def kermany(reader, path):
    table = reader.table()
    labels = table["stage"].replace(
        {"healthy": "NORMAL", "late": "CNV", "early": "DME", "intermediate": "DRUSEN"}
    )
    path.mkdir()
    table = table[["path", "patient_id"]].assign(label=labels, source=table["eye"])
    table.to_csv(path / "manifest.csv", index=False)


def other_clinic(reader, path):
    table = reader.table()
    table.assign(diagnosis=table["stage"].replace({"healthy": "normal"})).to_csv(path, index=False)


def benchmark_runs(reader, path):
    path.mkdir()
    (path / "adapted_0").symlink_to(OTHER_RUN)


def drawn_vessels(reader, path):
    table = reader.table("rop").drop_duplicates("patient_id").head(20)[["path", "patient_id"]]
    path.mkdir()
    for number, file in enumerate(table["path"]):
        Image.fromarray(np.asarray(Image.open(file)) > 50).save(path / f"{number}.png")
    table.assign(mask_path=[f"{n}.png" for n in range(len(table))]).to_csv(path / "manifest.csv", index=False)


def resnet50_as_run():
    """A smoke run's network has no twin in PyTorch, and a ResNet-50 is slow to compile."""
    torchvision = pytest.importorskip("torchvision", reason="this page's example needs the extra `peers`")
    from safetensors.torch import save_model

    Path("run").mkdir()
    save_model(torchvision.models.resnet50(), "run/model.safetensors")


GIVEN = {
    "cohort": "simulate oct --out cohort",
    "store": "prepare cohort/manifest.csv --out store",
    "run": "pretrain --config simclr_me --data store --workdir run",
    "rop": "simulate rop --out rop",
    "maps": lambda reader, path: (reader.provide("rop"), path.symlink_to("rop")),
    "exams.csv": lambda reader, path: reader.table("rop").to_csv(path, index=False),
    "new_scans.csv": lambda reader, path: reader.table().head(8).to_csv(path, index=False),
    "traced.csv": traced,
    "visits.csv": visits,
    "volumes.csv": volumes,
    **dict.fromkeys(
        ["north.csv", "south.csv"], lambda reader, path: reader.table().head(60).to_csv(path, index=False)
    ),
    "visits.xlsx": visits,
    "records.csv": records,
    "octdl": octdl,
    "kermany": kermany,
    "other_clinic.csv": other_clinic,
    "runs": benchmark_runs,
    "drawn": drawn_vessels,
}


@pytest.fixture(scope="module")
def reader():
    """All examples share one process, which has the one device of a reader's CPU."""
    with pytest.MonkeyPatch.context() as patch, ProcessPoolExecutor(1, get_context("spawn")) as process:
        patch.setenv("JAX_NUM_CPU_DEVICES", "1")
        yield Reader(process)


def pages_with_examples():
    return [pytest.param(own, id=page.stem) for page in PAGES if (own := examples(page.read_text("utf-8")))]


@pytest.mark.parametrize("page", pages_with_examples())
def test_a_pages_examples_run(page, reader, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    if any("import torch" in example.text for example in page):
        resnet50_as_run()
    if any(".onnx" in example.text for example in page):
        pytest.importorskip("onnxruntime", reason="this page's example needs the extra `onnx`")
    for example in page:
        if example.python:
            reader.python(example.text)
            continue
        _, args = parse(words := shlex.split(example.text))
        if "config" in args:
            overridden(args["config"], args["overrides"])
        if example.stands_for:
            Path(split_output(example.text)[2]).symlink_to(split_output(example.stands_for)[2])
        elif words[0] not in ("demo", "consortium") and "distributed" not in args:
            reader.command(example.text)


def test_commands_are_found_in_loops_quotes_and_continued_lines():
    page = """
    make install
    octjax inspect a.csv \\
        --json  # a remark

```sh
srun .venv/bin/octjax embed --out b
ssh POD 'cp -r /mnt/octjax ~/ && ~/bin/octjax export run'
for a in x y; do
    for b in 1 2; do
        octjax report ${a}_$b
    done
done
```
"""
    found = [(" ".join(own.text.split()), own.stands_for) for own in examples(page)]
    assert found == [
        ("inspect a.csv --json", None),
        ("embed --out b", None),
        ("export run", None),
        ("report x_1", None),
        *((f"report {name}", "report x_1") for name in ("x_2", "y_1", "y_2")),
    ]


def test_the_architectures_examples_work_once_they_are_put_in_their_places(tmp_path):
    package = shutil.copytree(ROOT / "octjax", tmp_path / "octjax", ignore=shutil.ignore_patterns("configs"))
    shutil.copytree(ROOT / "configs", package / "configs")
    page = (ROOT / "docs" / "architecture.md").read_text("utf-8")
    for path, source in re.findall(r"```py\n# (?:octjax/)?(\S+)\n(.*?)```", page, re.DOTALL):
        (package / path).write_text(source, "utf-8")
    (tmp_path / "scans").mkdir()
    for number, volume in enumerate(np.random.default_rng(0).integers(0, 256, (30, 1, 496, 512), np.uint8)):
        (volume // (1 + number % 4)).tofile(tmp_path / "scans" / f"p{number}-{number % 4}.raw")
    script = """
import octjax
from octjax.ingest.formats import _BY_SUFFIX, raw

_BY_SUFFIX[".raw"] = raw
store = octjax.prepare("scans", "store", (32, 40), pattern="{patient_id}-{lesions}")
octjax.pretrain(octjax.load_config("barlow:smoke", {"encoder.architecture": "patches8"}), store, "run")
octjax.export("run", "encoder.safetensors")
counting = {"start_from": "run", "task.kind": "count", "task.label": "lesions"}
octjax.train(octjax.load_config("supervised:smoke", counting), store, "counted")
assert (octjax.predict("counted", store)["lesions count"] > 0).sum() == 30
"""
    environment = os.environ | {"JAX_NUM_CPU_DEVICES": "1"}
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, env=environment, check=True)
