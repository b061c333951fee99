"""A model as an ONNX file, which runs without JAX. Each is checked before it is kept."""

import json
from dataclasses import replace
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import onnx
import onnxruntime
from scipy.ndimage import gaussian_filter

from octjax import __version__
from octjax.common.files import write_whole
from octjax.errors import InputError
from octjax.inference.exports.onnx_graph import IR_VERSION, OPSET, Graph, describe, integers
from octjax.inference.model import Model, Portable
from octjax.ingest.decoding import GREY_WITHIN, grey_if_nearly
from octjax.ingest.resizing import Resizing

PRODUCER, INPUT, COVARIATES = "octjax", "scans", "covariates"
TOLERANCE, LEAST_AGREEMENT = 1e-3, 0.999
"""That share of each output must agree so closely. A pixel may lie on the edge between two classes."""
CHANNELS = 3
"""A grey scan is repeated in each."""
MOST_SLICES = 2_048
MOST_BYTES = 2**31 - 2**24


def check_replaceable(out: Path) -> None:
    if out.exists() and not (out.is_file() and PRODUCER.encode() in out.read_bytes()[:16]):
        raise InputError(
            f"{out} exists and was not written by `octjax export`. Choose another --out.", "out-taken"
        )


def write_onnx(model: Model, out: Path) -> None:
    """The input check rejects the pictures that are compared, so the model is first compared without it."""
    with jax.enable_x64(False):
        for version in [replace(model, check=None)] * bool(model.check) + [model]:
            content = _translate(portable := version.portable()).SerializeToString()
            _compare(portable, content)
    write_whole(out, content)


def _translate(portable: Portable) -> onnx.ModelProto:
    """One scan's steps are traced, and become a loop, so that a batch may have any length."""
    graph, inputs, rows, sources = Graph(), [], {}, {}
    if portable.size:
        (height, width), sides = portable.size, ("height", "width") if portable.resizes else portable.size
        scans = _resized(graph, height, width) if portable.resizes else INPUT
        sources[INPUT] = graph("Expand", scans, integers([1, 1, 1, CHANNELS]))
        rows[INPUT] = jax.ShapeDtypeStruct((height, width, CHANNELS), np.uint8)
        inputs.append(describe(INPUT, np.uint8, ("batch", *sides, "channels")))
    if portable.covariates is not None:
        sources[COVARIATES], rows[COVARIATES] = COVARIATES, portable.covariates[0]
        inputs.append(describe(COVARIATES, np.float32, ("batch", portable.covariates.shape[1])))

    def of_one(*row: jax.Array) -> dict[str, jax.Array]:
        batch = {name: x[None] for name, x in zip(rows, row, strict=True)}
        batch |= {INPUT: _grey_if_nearly(batch[INPUT], portable.grey)} if portable.resizes else {}
        return jax.tree.map(lambda x: x[0], portable.each(**batch))

    traced, shapes = jax.make_jaxpr(of_one, return_shape=True)(*rows.values())
    found: list[Any] = graph.loop(traced, [], 0, list(sources.values()))
    forms: dict[str, Any] = {name: (x.dtype, ("batch", *x.shape)) for name, x in shapes.items()}
    if portable.together:
        # A unit's slices are padded to a fixed number, and the pooling is told how many are real.
        slices, padded = graph("Shape", inputs[0].name, end=1), []
        # Pad would silently drop any further slices. This step fails instead, and the error has its name.
        limit = f"A unit may have at most {MOST_SLICES} slices"
        room = graph("ConstantOfShape", graph("Sub", integers([MOST_SLICES]), slices), name=limit)
        for values, name in zip(found, sorted(shapes), strict=True):
            rank, missing = shapes[name].ndim, graph("Shape", room)
            ends = graph("Concat", integers([0] * (rank + 1)), missing, integers([0] * rank), axis=0)
            padded.append(graph("Pad", values, ends))
        given = {name: np.zeros((MOST_SLICES, *x.shape), x.dtype) for name, x in shapes.items()}
        traced, shapes = jax.make_jaxpr(portable.together, return_shape=True)(given, np.zeros((), np.int32))
        found = graph.call(traced, [*padded, graph.reshape(graph.cast(slices, np.int32), [])])
        forms = {name: (x.dtype, x.shape) for name, x in shapes.items()}

    outputs = [(x, describe(name, *forms[name])) for x, name in zip(found, sorted(forms), strict=True)]
    whole = graph.finish(inputs, outputs)
    if sum(array.nbytes for array, _ in graph.constants.values()) > MOST_BYTES:
        raise InputError("One ONNX file holds at most 2 GB. Export it as .safetensors.", "no-onnx")
    whole.initializer.extend(tensor for _, tensor in graph.constants.values())
    model = onnx.helper.make_model(whole, producer_name=PRODUCER, producer_version=__version__)
    model.ir_version, model.opset_import[0].version = IR_VERSION, OPSET
    onnx.helper.set_model_props(model, {name: json.dumps(value) for name, value in portable.about.items()})
    return model


def _grey_if_nearly(scan: jax.Array, always: bool) -> jax.Array:
    """Does what `prepare` does, with Pillow's weights. Float32 holds these sums exactly."""
    red, green, blue = (scan[..., n : n + 1].astype(jnp.float32) for n in range(CHANNELS))
    grey = jnp.floor((19_595 * red + 38_470 * green + 7_471 * blue) / 2**16 + 0.5).astype(jnp.uint8)
    nearly = (abs(red - green) + abs(green - blue) + abs(blue - red)).mean() / 2 <= GREY_WITHIN
    return jnp.where(nearly | always, grey, scan)


def _resized(graph: Graph, height: int, width: int) -> str:
    """Resizes the input as Pillow does. That rounds after each axis, so their order matters."""

    def in_turn(graph: Graph, *axes: int) -> str:
        scans = INPUT
        for axis in axes:
            scans = _resized_along(graph, scans, axis, (height, width)[axis - 1])
        return scans

    def branch(*axes: int) -> onnx.GraphProto:
        inner, form = replace(graph, nodes=[]), ("batch", height, width, "channels")
        return inner.finish([], [(in_turn(inner, *axes), describe(graph.fresh(), np.uint8, form))])

    def resized(pixels: np.ndarray, *size: Any) -> np.ndarray:
        return Resizing(size, size, size).image(pixels)

    tall = np.random.default_rng(0).integers(256, size=(40, 9), dtype=np.uint8)
    if np.array_equal(resized(tall, 8, 8), resized(resized(tall, 40, 8), 8, 8)):
        return in_turn(graph, 2, 1)
    # Newer Pillow starts with the height, if that shrinks by over twice as many pixels as the width does.
    rows, columns = (
        graph("Sub", graph("Shape", INPUT, start=axis, end=axis + 1), integers([length]))
        for axis, length in ((1, height), (2, width))
    )
    is_tall = graph("Greater", rows, graph("Max", graph("Add", columns, columns), integers([0])))
    return graph("If", is_tall, then_branch=branch(1, 2), else_branch=branch(2, 1))


def _resized_along(graph: Graph, scans: str, axis: int, length: int) -> str:
    """Resizes one axis. ONNX's own rounding would move a risk by up to 0.01."""
    zero, half, one, unit = map(np.array, (0.0, 0.5, 1.0, 2.0**22))
    given = graph.reshape(graph.cast(graph("Shape", scans, start=axis, end=axis + 1), float), [])
    scale, sources = (
        graph("Div", given, np.array(float(length))),
        graph.reshape(graph("Range", half, given, one), [-1, 1]),
    )
    apart = graph("Abs", graph("Sub", sources, graph("Mul", np.arange(length) + 0.5, scale)))
    weights = graph("Max", graph("Sub", one, graph("Div", apart, graph("Max", scale, one))), zero)
    weights = graph("Div", weights, graph("ReduceSum", weights, integers([0])))
    weights = graph("Div", graph("Floor", graph("Add", graph("Mul", weights, unit), half)), unit)
    order = [other for other in range(4) if other != axis] + [axis]
    sums = graph("MatMul", graph.cast(graph.transpose(scans, order), float), weights)
    return graph.cast(
        graph.transpose(graph("Floor", graph("Add", sums, half)), np.argsort(order).tolist()), np.uint8
    )


def _compare(portable: Portable, content: bytes) -> None:
    given = {} if portable.covariates is None else {COVARIATES: portable.covariates}
    prepared = dict(given)
    size: Any = portable.size
    if size:
        shape = (2 * size[0] + 9, size[1] + 3) if portable.resizes else size
        noise = np.random.default_rng(0).normal(size=(3, *shape, CHANNELS))
        blotches = gaussian_filter(noise, (0, 2, 8, 0))
        scans = (90 + 50 * blotches / blotches.std() + 10 * noise).clip(0, 255).astype(np.uint8)
        scans[0, ..., 1:] = scans[0, ..., :1]
        scans[0, 0, :, 0] = 255  # a grey scan with a red line
        given[INPUT] = prepared[INPUT] = scans
        if portable.resizes:
            each = (
                np.atleast_3d(grey_if_nearly(Resizing(shape, size, size).image(x), portable.grey))
                for x in scans
            )
            prepared[INPUT] = np.array([np.broadcast_to(scan, (*size, CHANNELS)) for scan in each])
    session = onnxruntime.InferenceSession(content, providers=["CPUExecutionProvider"])
    expected = jax.device_get(portable.reference(**prepared))
    for output, found in zip(session.get_outputs(), session.run(None, given), strict=True):
        wanted = expected[output.name].astype(float)
        bound = TOLERANCE * max(np.nan_to_num(abs(wanted)).mean(), 1)
        if found.shape != wanted.shape or np.isclose(found, wanted, 0, bound, True).mean() < LEAST_AGREEMENT:
            raise InputError(
                f"In onnxruntime, the model's {output.name} differs from octjax's, so no file was written. "
                "Export it as .safetensors.",
                "onnx-differs",
            )
