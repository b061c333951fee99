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
    *(
        "__main__",
        "__init__",
        "consortium",
        "commands",
        "reporting",
    ),
    *(
        "federation.network",
        "federation.study",
        "federation",
        "evaluation",
        "training.tasks",
        "training.config",
        "configs",
    ),
    *("training", "training.objectives", "inference", "targets", "networks", "simulation", "ingest", "data"),
    "privacy",
    *("storage", "survival", "statistics", "metrics", "losses", "augment", "runtime", "common", "errors"),
]


def part_of(name):
    """The longest entry of the order that a module lies in. `__init__` is the package itself."""
    return max((part for part in ORDER if f"{name}.".startswith(f"octjax.{part}.")), key=len, default=None)


def imports(module, source):
    """The line and the part of each import of ours, also inside functions."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            names = [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            base = resolve_name("." * node.level + (node.module or ""), module.rpartition(".")[0])
            names = [f"{base}.{alias.name}" for alias in node.names]
        else:
            continue
        for name in names:
            if name.partition(".")[0] == "octjax" and name != "octjax.__version__":
                yield node.lineno, part_of(name) or "__init__"


def faults(module, source):
    if (own := part_of(module)) is None:
        return [f"{module} has no place in the order"]
    allowed = ORDER[ORDER.index(own) :]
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
    assert "octjax.federation.core.messages" in graph["octjax.federation.core.server"]
    assert len(list(TopologicalSorter(graph).static_order())) == len(files)  # it raises on a circle


def test_the_server_cannot_reach_a_store():
    code = "import sys, octjax.federation.core.server; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert "octjax.federation.core.strategy" in loaded.split()
    assert not re.findall(
        r"octjax\.(?:storage\.(?:store|run)\b|data\.loader|ingest|training\.tasks|\S+\.client)\S*", loaded
    )


@pytest.mark.parametrize(
    ("module", "source", "fault"),
    [
        ("octjax.storage.store", "from octjax.data.pairs import PairRule", ":1 imports data"),
        (
            "octjax.storage.store",
            "def show():\n    import octjax.reporting.page as page",
            ":2 imports reporting",
        ),
        ("octjax.ingest.tables.read", "from ...networks import vit", ":1 imports networks"),
        ("octjax.networks.__init__", "from .. import losses, training", ":1 imports training"),
        ("octjax.training.loop", "from octjax import load_encoder", ":1 imports __init__"),
        ("octjax.training.loop", "import octjax", ":1 imports __init__"),
        ("octjax.losses", "from octjax.metrics import Metric", ":1 imports metrics"),
        ("octjax.utils", "", " has no place in the order"),
    ],
)
def test_an_import_against_the_order_is_found(module, source, fault):
    assert faults(module, source) == [module + fault]


def test_only_the_modules_of_an_extra_need_it():
    """The suite runs with every extra installed, so here they are hidden."""
    code = """
import importlib, pkgutil, sys
extras = "eyepy h5py nvflare oct_converter onnx onnxruntime pydicom tensorflow_datasets torch"
class Hidden:
    def find_spec(self, name, *others):
        if name in extras.split():
            raise ModuleNotFoundError(name, name=name)
sys.meta_path.insert(0, Hidden())
import octjax
for module in pkgutil.walk_packages(octjax.__path__, "octjax."):
    try:
        module.name.endswith("__main__") or importlib.import_module(module.name)
    except ModuleNotFoundError:
        print(module.name)
from octjax.common.registry import implementations
from octjax.inference.model import Model
assert implementations("octjax.inference", Model)
"""
    needy = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert needy.split() == ["octjax.inference.exports.onnx_file", "octjax.inference.exports.onnx_graph"]
