"""Every kind of trained thing is one `Model`, which the commands take without asking what it is."""

import runpy
import shutil
from dataclasses import replace
from pathlib import Path

import jax
import numpy as np
import pytest

import octjax
from octjax.inference.labels import Probe
from octjax.inference.load import load_model, load_models
from octjax.targets.survival.hazards import OUTPUTS

pytestmark = pytest.mark.filterwarnings("ignore::octjax.errors.OctjaxWarning")
FIXTURES = Path(__file__).parents[1] / "fixtures"


@pytest.fixture(scope="module")
def released(tmp_path_factory):
    """Both releases' runs, so that no kind has to be trained here."""
    writer, folder = runpy.run_path(str(FIXTURES / "write_runs.py")), tmp_path_factory.mktemp("released")
    for name in "release_v1", "second_release":
        shutil.copytree(FIXTURES / name, folder / name, ignore=shutil.ignore_patterns("*_half", "kits"))
        writer["relocate"](folder / name / "evaluation", writer["PLACEHOLDER"], str(folder / name))
    return folder


def assert_traced_as_predicted(model, store):
    traced = jax.jit(model.apply)(model.variables, store.images[:4])
    outputs, calibration = model.outputs(store, np.arange(4)), model.head.calibration
    np.testing.assert_allclose(traced["outputs"], outputs, rtol=1e-4, atol=1e-4)
    assert ("risks" in traced) == bool(calibration)
    if calibration:
        np.testing.assert_allclose(traced["risks"], calibration.risks(outputs), atol=1e-4)
        np.testing.assert_array_equal(traced["decisions"], calibration.decide(outputs))


@pytest.mark.parametrize("release", ["release_v1", "second_release"])
def test_a_traced_model_gives_what_predict_does_for_each_kind_of_label(release, released):
    models = load_models(released / release / "evaluation")
    assert len({model.task.kind for model in models}) > 1
    for model in models:
        assert_traced_as_predicted(model, octjax.open_store(released / release / "store"))


def test_a_forecaster_a_span_and_a_competing_event_are_traced_too(released):
    store = octjax.open_store(released / "release_v1" / "store")
    model = load_model(released / "release_v1" / "evaluation", "tc", "age")
    head = replace(
        model.head, probe=replace(model.head.probe, weights=model.head.probe.weights / 99, span=(1, 9))
    )
    assert_traced_as_predicted(replace(model, synthesis_days=120.0, head=head), store)

    model = load_model(released / "second_release" / "time")
    weights = np.random.default_rng(0).normal(size=(model.encoder.feature_count, 2 * OUTPUTS))
    calibration = replace(model.head.calibration, slope=1.5, offset=-1.0, competing=[0.5, -2.0])
    head = replace(model.head, probe=Probe(weights, np.zeros(2 * OUTPUTS)), calibration=calibration)
    assert_traced_as_predicted(replace(model, head=head), store)


def test_a_runs_heads_are_not_taken_for_a_model_file(released):
    with pytest.raises(octjax.InputError, match="without their encoders"):
        load_model(released / "second_release" / "time" / "predictors.safetensors")
