import numpy as np
import pytest

from octjax.simulation.cohort import draw_patient


@pytest.fixture(scope="session")
def patients():
    """Enough patients for statistics, without their images."""
    rng = np.random.default_rng(0)
    return [draw_patient(rng) for _ in range(400)]


@pytest.fixture(scope="session")
def eyes(patients):
    return [eye for patient in patients for eye in patient.eyes]


@pytest.fixture(scope="session")
def fellows(patients):
    """The right and left eye of the patients who have both scanned."""
    return [patient.eyes for patient in patients if len(patient.eyes) == 2]
