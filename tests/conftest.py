"""What all tests share: four CPU devices, strict rank promotion, and the real scans where present."""

import os
from pathlib import Path

import pytest

# Set before JAX starts, and inherited by the processes that tests start.
os.environ["JAX_PLATFORMS"] = "cpu"
os.environ["JAX_NUM_CPU_DEVICES"] = "4"


@pytest.fixture(scope="session")
def real_data():
    """The folder of public scans, which is not part of the repository."""
    folder = Path(os.environ.get("OCTJAX_TEST_DATA", Path(__file__).parents[2] / "shared" / "data"))
    if not folder.is_dir():
        pytest.skip("the public scans are absent: set OCTJAX_TEST_DATA to their folder")
    return folder


@pytest.fixture(scope="session", autouse=True)
def _own_cache(tmp_path_factory):
    """Tests share their compilations with each other, and leave the user's cache alone."""
    os.environ["XDG_CACHE_HOME"] = str(tmp_path_factory.mktemp("cache"))
    from octjax.training.devices import keep_compilations

    keep_compilations()


@pytest.fixture(scope="session")
def store(tmp_path_factory):
    """Forty simulated patients at 32×40."""
    import octjax

    folder = tmp_path_factory.mktemp("cohort")
    manifest = octjax.simulate("oct", folder / "scans", patients=40, size=(32, 40))
    return octjax.prepare(manifest, folder / "store", size=(32, 40))
