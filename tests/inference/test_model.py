"""Every kind of trained thing is one `Model`, which the commands take without asking what it is."""

import inspect
import runpy
import shutil
from contextlib import nullcontext
from dataclasses import replace
from importlib import import_module
from pathlib import Path

import jax
import numpy as np
import pandas as pd
import pytest
from causes import refused
from PIL import Image

import octjax
from octjax.common.registry import implementations
from octjax.inference.files import read_models, save_models
from octjax.inference.labels import Probe
from octjax.inference.load import load_model, load_models
from octjax.inference.model import Model
from octjax.networks.architectures import build_network
from octjax.targets.segmentation.base import Segmented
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


@pytest.mark.parametrize("run", ["second_release/surfaces", "release_v1/unet"])
def test_a_traced_segmentation_gives_what_predict_writes(run, released, tmp_path):
    model, store = load_model(released / run), octjax.open_store((released / run).parent / "store")
    few = replace(store, scans=store.scans[:4], images=store.images[:4])
    traced = jax.device_get(jax.jit(model.apply)(model.variables, few.images))
    manifest, size = octjax.predict(released / run, few, tmp_path / "out"), few.images.shape[1:3]
    assert len(manifest) == 4
    for row, files in manifest.iterrows():
        answer = Segmented(traced[model.target.array][row], traced["confidence"][row])
        found = model.target.finish(answer, size, size)
        if run.endswith("surfaces"):
            written = np.load(tmp_path / "out" / files[model.target.role])
            np.testing.assert_allclose(found.values, written, atol=1e-3)
        else:  # A map has 256 levels, and a probability may be rounded to either neighbour.
            written = np.asarray(Image.open(tmp_path / "out" / files["path"]), float)
            np.testing.assert_allclose(found.confidence, written, atol=1)


def test_a_runs_heads_are_not_taken_for_a_model_file(released, tmp_path):
    heads = released / "second_release" / "time" / "predictors.safetensors"
    of_features = replace(read_models(heads)[0], source="features.npz", digest=None)
    save_models([of_features], tmp_path / heads.name)
    for file in heads, tmp_path / heads.name:
        with refused("heads-alone"):
            load_model(file)


KINDS = {  # a run, the task that is chosen from it, and what `explain` says if it has no maps
    "classes": ("release_v1/supervised", None, ""),
    "federated": ("release_v1/federated", None, ""),
    "probe of a measurement": ("release_v1/evaluation", "age", ""),
    "window": ("second_release/window", None, ""),
    "time to an event": ("second_release/time", None, "a map explains one"),
    "surfaces": ("second_release/surfaces", None, "has no heat maps"),
    "vessels": ("release_v1/unet", None, "has no heat maps"),
}


@pytest.mark.parametrize(("run", "task", "refusal"), KINDS.values(), ids=KINDS)
def test_the_four_commands_take_every_kind_of_model(run, task, refusal, released, tmp_path):
    run, store = released / run, octjax.open_store((released / run).parent / "store")
    file = octjax.export(run, tmp_path / "model.safetensors", model=True, task=task)
    assert "research only" in file.with_suffix(".md").read_text("utf-8")
    model = load_model(file)
    assert model.fingerprint == load_model(run, task=task).fingerprint
    answers = jax.eval_shape(model.apply, model.variables, store.images[:3])
    assert {len(answer) for answer in answers.values()} == {3}

    few = replace(store, scans=store.scans[:4], images=store.images[:4])
    name = "out" if "has no" in refusal else "out.csv"
    found, expected = (octjax.predict(x, few, tmp_path / y / name) for x, y in [(file, "a"), (run, "b")])
    assert len(found) == 4
    pd.testing.assert_frame_equal(found, expected[found.columns], check_exact=True)

    results = octjax.validate(file, store, tmp_path / "validated", resamples=20).results
    assert np.isfinite(results.query("metric == @model.score.metric")["value"].iloc[0])

    with pytest.raises(octjax.InputError, match=refusal) if refusal else nullcontext():
        assert len(octjax.explain(file, few, tmp_path / "explained")) == 4


@pytest.mark.parametrize("command", ["predict", "validate", "explain", "export"])
def test_no_command_knows_of_any_kind_of_model(command):
    kinds = implementations("octjax.inference", Model)
    assert {kind.kind for kind in kinds} == {"labels", "segmentation"}
    source = inspect.getsource(import_module(f"octjax.commands.{command}"))
    words = [".kind", *(word for kind in kinds for word in (kind.__name__, kind.__module__))]
    assert [word for word in words if word in source] == []


def test_a_released_model_keeps_the_fingerprint_that_its_validations_recorded():
    found = [model.fingerprint for model in load_models(FIXTURES / "second_release" / "model.safetensors")]
    assert found == [
        "572175303d3e9006c9b35a4516c59745",
        "2e8d20962beda1bb11acdc05287d5565",
    ]  # by that release


def test_applying_a_network_to_numpys_arrays_leaves_them_as_they_were():
    network, images = build_network("dinov2_small"), np.zeros((1, 28, 28, 3), np.float32)
    variables = jax.tree.map(
        lambda x: np.broadcast_to(np.float32(1), x.shape),
        jax.eval_shape(network.init, jax.random.key(0), images),
    )
    # These arrays are read-only, so adding to one in place would raise.
    assert jax.eval_shape(lambda x: network.apply(variables, x), images).shape == (1, 384)
