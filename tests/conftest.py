"""What all tests share: four CPU devices, a small cohort, and the real scans where present."""

import gc
import itertools
import logging
import multiprocessing
import os
from dataclasses import dataclass, replace
from importlib.metadata import version
from pathlib import Path

import pytest

# Set before JAX starts, and inherited by the processes that tests start.
os.environ["JAX_PLATFORMS"] = "cpu"
os.environ["JAX_NUM_CPU_DEVICES"] = "4"
os.environ["JAX_DISABLE_MOST_OPTIMIZATIONS"] = "1"  # test models are tiny, so their time goes on compiling
# An older code generator, which compiles twice as fast. Later versions lack it, and would abort.
if version("jaxlib").startswith("0.10."):
    os.environ["XLA_FLAGS"] = "--xla_cpu_use_fusion_emitters=false --xla_cpu_parallel_codegen_split_count=1"
os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
os.environ["OMP_NUM_THREADS"] = "1"  # each core has a worker of its own
gc.set_threshold(1_000_000)  # tracing makes many small objects, which are swept after each test

QUICK_FOLDERS = ("tests/evaluation/", "tests/ingest/", "tests/simulation/", "tests/storage/", "tests/data/")


def pytest_addoption(parser):
    parser.addoption("--hub", action="store_true", help="also run the tests that download weights")
    parser.addoption("--slow", action="store_true", help="also run the slowest tests")


def pytest_configure(config):
    config.option.loadscopereorder = False  # xdist would start with the files that have the most tests


def pytest_collection_modifyitems(items):
    """Puts the quick files last, so that the workers end together."""
    items.sort(key=lambda item: item.nodeid.startswith(QUICK_FOLDERS))


def pytest_runtest_logfinish():
    """Sweeps what a test made, and spares what is left, such as libraries, from all later sweeps."""
    gc.collect()
    gc.freeze()


def pytest_runtest_setup(item):
    if item.get_closest_marker("hub") and not item.config.getoption("--hub"):
        pytest.skip("it downloads weights from Hugging Face: pass --hub")
    if item.get_closest_marker("slow") and not item.config.getoption("--slow"):
        pytest.skip("it is one of the slowest: pass --slow")


@pytest.fixture(scope="session")
def real_data():
    """The folder of public scans, which is not part of the repository."""
    folder = Path(os.environ.get("OCTJAX_TEST_DATA", Path(__file__).parents[2] / "shared" / "data"))
    if not folder.is_dir():
        pytest.skip("the public scans are absent: set OCTJAX_TEST_DATA to their folder")
    return folder


@pytest.fixture(scope="session", autouse=True)
def _own_cache(tmp_path_factory, pytestconfig):
    """Leaves the user's cache alone. All workers share one cache of compilations, which pytest keeps."""
    os.environ["XDG_CACHE_HOME"] = str(home := tmp_path_factory.mktemp("cache"))
    (home / "octjax").mkdir()
    (home / "octjax" / "xla").symlink_to(pytestconfig.cache.mkdir("xla"))
    from octjax.runtime.compilations import keep_compilations

    keep_compilations()


@pytest.fixture(scope="session")
def store(tmp_path_factory):
    """Forty simulated patients at 32×40."""
    import octjax

    folder = tmp_path_factory.mktemp("cohort")
    manifest = octjax.simulate("oct", folder / "scans", patients=40, size=(32, 40))
    return octjax.prepare(manifest, folder / "store", size=(32, 40), split="50/20/30", stratify="stage")


@pytest.fixture(scope="session")
def tc_run(store, tmp_path_factory):
    import octjax

    return octjax.pretrain("tc:smoke", store, tmp_path_factory.mktemp("tc"))


@pytest.fixture(scope="session")
def supervised_run(store, tmp_path_factory):
    """A classifier of the store's stages. Copy it before you change it."""
    import octjax

    return octjax.train("supervised:smoke", store, tmp_path_factory.mktemp("supervised"), label="stage")


@pytest.fixture(
    params=["simclr", "byol", "simclr_me", "byol_me", "tc", "vicreg", "tinc", "augself", "essl", "equimod"]
)
def method(request):
    """Each bundled pretraining config. A new one added here gets every check of the step."""
    return request.param


@pytest.fixture(scope="session")
def build_model(store):
    """Builds a pretraining config's model, in any precision."""
    import numpy as np

    from octjax.training.config.reading import read_spec
    from octjax.training.tasks.pretraining import PretrainingTask

    def build(config, dtype="float32"):
        model = PretrainingTask.plan(read_spec(config, "pretrain"), store).model
        return replace(
            model, encoder=model.encoder.clone(dtype=np.dtype(dtype)).with_variants(config.variants)
        )

    return build


@pytest.fixture(scope="session")
def set_up(store, build_model):
    """Builds a config's trainer, a batch from the store, and a state filled in without compiling `init`."""
    import jax
    import numpy as np

    import octjax
    from octjax.runtime.devices import DataMesh
    from octjax.training.config.reading import read_spec
    from octjax.training.step import Trainer
    from octjax.training.tasks.pretraining import PretrainingTask

    def build(name, dtype="float32", overrides=None):
        config = octjax.load_config(name, {"batch_size": 8, **(overrides or {})})
        task = PretrainingTask.plan(read_spec(config, "pretrain"), store)
        trainer = Trainer(build_model(config, dtype), task.spec.optimizer, steps=10)
        raw = jax.device_get(task.loader("train", DataMesh()).batch(0))
        state = jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), jax.eval_shape(trainer.init, 0, raw))
        rng = np.random.default_rng(0)

        def fill(path, x):
            centre = 1.0 if path[-1].key in ("scale", "var") else 0.0
            return rng.uniform(centre - 0.4, centre + 0.4, x.shape).astype(x.dtype)

        return trainer, state.replace(weights=jax.tree.map_with_path(fill, state.weights)), raw

    return build


@pytest.fixture(scope="session")
def start_process():
    """Starts code in a process of its own, forked from one that has done the slow imports."""
    processes = multiprocessing.get_context("forkserver")
    processes.set_forkserver_preload(["octjax.commands.federate"])

    def start(code, arguments):
        process = processes.Process(
            target=exec, args=(code, {"arguments": list(map(str, arguments))}), daemon=True
        )
        process.start()
        return process

    return start


@pytest.fixture
def cropped_views(monkeypatch):
    """Makes each view a bare random crop. The real ones are a third of what a step takes to compile."""
    import jax

    from octjax.augment import Views

    def crop(views, key, scan):
        image = scan.astype(float) / 255
        down, right = jax.random.key_data(key) % 8
        return jax.lax.dynamic_slice(image, (down, right, 0 * down), (*views.size, scan.shape[2]))

    monkeypatch.setattr(Views, "__call__", crop)


@pytest.fixture(scope="module")
def blank_figures():
    """For tests that read only a page's words. Figures are still made, but neither laid out nor drawn."""
    numbers = itertools.count()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("octjax.common.drawing.address", lambda *_, **__: f"data:,{next(numbers):08}")
        yield


@dataclass
class Outcome:
    code: int
    out: str
    err: str


@pytest.fixture
def cli(capsys):
    """Runs a command line, given as one string of words."""
    from octjax.__main__ import main

    logger = logging.getLogger("octjax")
    before = logger.handlers, logger.propagate

    def run(line):
        capsys.readouterr()
        return Outcome(main(line.split()), *capsys.readouterr())

    yield run
    logger.handlers, logger.propagate = before
