"""The import order of docs/architecture.md: a part of octjax imports only from those below it."""

import ast
import re
import subprocess
import sys
from graphlib import TopologicalSorter
from importlib.util import resolve_name
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
ORDER = [
    *("__main__", "cli", "__init__", "consortium", "workflows", "reporting", "studies", "federation"),
    *("evaluation",),
    *("tasks", "config", "configs", "encoders", "training", "runs", "objectives", "outlines"),
    *("targets", "models"),
    *("simulation", "ingest", "data", "hosts", "locks", "threads", "extras", "registry", "display"),
    *("drawing", "spreadsheets", "progress", "files", "errors"),
]
PURE = [
    "losses",
    "augment",
    "metrics",
    "statistics",
    "survival",
    "compiler",
    "accelerators",
    "ranges",
]  # any part may import these


def imports(module, source):
    """The line and the part of each import of ours, also inside functions. `__init__` is the package."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            names = [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            base = resolve_name("." * node.level + (node.module or ""), module.rpartition(".")[0])
            names = [f"{base}.{alias.name}" for alias in node.names]
        else:
            continue
        for name in names:
            package, part, *_ = f"{name}.".split(".")
            if package == "octjax" and part != "__version__":
                yield node.lineno, part if part in ORDER + PURE else "__init__"


def faults(module, source):
    own = module.split(".")[1]
    if own not in ORDER + PURE:
        return [f"{module} has no place in the order"]
    allowed = (
        ORDER[ORDER.index(own) :] + PURE
        if own in ORDER
        else ["compiler", "ranges", *["metrics"] * (own == "survival")]
    )
    return [
        f"{module}:{line} imports {part}" for line, part in imports(module, source) if part not in allowed
    ]


def test_each_part_imports_only_from_those_below_it():
    files = {
        ".".join([package, *file.relative_to(ROOT / folder).with_suffix("").parts]): file
        for package, folder in {"octjax": "octjax", "octjax.configs": "configs"}.items()
        for file in (ROOT / folder).rglob("*.py")
    }
    assert {"octjax.ingest.formats.dicom", "octjax.configs.tc"} <= files.keys()
    assert [fault for name, file in files.items() for fault in faults(name, file.read_text("utf-8"))] == []


def test_no_modules_import_each_other_in_a_circle():
    files = {
        ".".join(file.relative_to(ROOT).with_suffix("").parts): file for file in ROOT.glob("octjax/**/*.py")
    }
    files = {name.removesuffix(".__init__"): file for name, file in files.items()}
    graph = {name: set() for name in files}
    for name, file in files.items():
        for node in ast.walk(ast.parse(file.read_text("utf-8"))):
            if isinstance(node, ast.ImportFrom) and node.module in files:
                inner = (f"{node.module}.{alias.name}" for alias in node.names)
                graph[name] |= {module if module in files else node.module for module in inner}
    assert "octjax.federation.messages" in graph["octjax.federation.server"]
    assert len(list(TopologicalSorter(graph).static_order())) == len(files)  # it raises on a circle


def test_the_server_cannot_reach_a_store():
    code = "import sys, octjax.federation.server; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert "octjax.federation.strategy" in loaded.split()
    assert not re.findall(
        r"octjax\.(?:data\.(?:store|loader)|ingest|tasks|runs|federation\.client)\S*", loaded
    )


@pytest.mark.parametrize(
    ("module", "source", "fault"),
    [
        ("octjax.data.store", "from octjax.runs.run import Run", ":1 imports runs"),
        (
            "octjax.data.store",
            "def show():\n    import octjax.reporting.page as page",
            ":2 imports reporting",
        ),
        ("octjax.ingest.sources.read", "from ...models import vit", ":1 imports models"),
        ("octjax.models.__init__", "from .. import losses, objectives", ":1 imports objectives"),
        ("octjax.training.loop", "from octjax import load_encoder", ":1 imports __init__"),
        ("octjax.training.loop", "import octjax", ":1 imports __init__"),
        ("octjax.losses", "from octjax.errors import InputError", ":1 imports errors"),
        ("octjax.utils", "", " has no place in the order"),
    ],
)
def test_an_import_against_the_order_is_found(module, source, fault):
    assert faults(module, source) == [module + fault]
