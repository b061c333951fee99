"""Each family of pretrained weights against its peer: on the way in, and again on the way out.

The peers are tiny and have random weights, apart from those from the Hub. The code of DINO's authors is not a
package, so their files go through timm's reader of those files, with their own resampling of positions.
"""

import json
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import jax
import numpy as np
import pytest

import octjax

torch = pytest.importorskip("torch", reason="PyTorch is not installed (the `peers` extra)")
timm, transformers = (pytest.importorskip(name) for name in ("timm", "transformers"))
pytestmark = pytest.mark.filterwarnings(
    "error::octjax.errors.OctjaxWarning", "ignore:.*Heads of 64 features are assumed"
)

IMAGENET = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
UNUSUAL = (0.3, 0.4, 0.5), (0.2, 0.3, 0.4)  # only a config can have said so
SMALL = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}


class Peer(NamedTuple):
    source: str
    out: str  # the name to export it under
    load: Callable  # loads a file or folder strictly, and returns a function from inputs to features
    scaling: tuple
    patch: int


def randomised(model):
    """Fresh norms, biases and LayerScales are constants, which would hide a mix-up among them."""
    torch.manual_seed(0)
    for name, tensor in model.state_dict().items():
        if name.endswith("running_var") or (tensor.ndim == 1 and name.endswith("weight")):
            tensor.uniform_(0.5, 1.5)
        elif tensor.is_floating_point():
            tensor.normal_(std=1.5 * tensor[0].numel() ** -0.5 if name.endswith("weight") else 0.5)
    return model.eval()


def transformers_features(folder, strict=True, **options):
    model, info = transformers.AutoModel.from_pretrained(folder, output_loading_info=True, **options)
    assert not strict or not any(info.values()), info

    def features(inputs):
        if model.config.model_type == "vit":  # its pooler is a head
            return model(inputs, interpolate_pos_encoding=True).last_hidden_state[:, 0]
        return model(inputs).pooler_output.flatten(1)

    return features


def from_transformers(name, folder, **settings):
    model = getattr(transformers, name)
    randomised(model(model.config_class(**settings))).save_pretrained(folder)
    (folder / "preprocessor_config.json").write_text(
        json.dumps({"image_mean": UNUSUAL[0], "image_std": UNUSUAL[1], "crop_size": 16})
    )
    return Peer(str(folder), "out", transformers_features, UNUSUAL, settings.get("patch_size", 16))


def from_timm(name, folder, **arguments):
    model = randomised(timm.create_model(name, num_classes=0, **arguments))
    model.pretrained_cfg |= {"mean": UNUSUAL[0], "std": UNUSUAL[1]}
    timm.models.save_for_hf(model, folder, model_args=arguments, safe_serialization=True)

    def load(folder):
        return timm.create_model(f"local-dir:{folder}", pretrained=True).eval()

    return Peer(str(folder), "out", load, UNUSUAL, model.patch_embed.patch_size[0])


def renamed(weights, names):
    for old, new in names.items():
        weights = {name.replace(old, new): tensor for name, tensor in weights.items()}
    return weights


def from_dinov2s_authors(name, folder, *, retfound=False):
    build = partial(timm.create_model, name, embed_dim=64, depth=2, num_heads=1, num_classes=0)
    build = partial(build, mlp_ratio=3) if "giant" in name else build
    weights = renamed(randomised(build(img_size=70)).state_dict(), {"reg_token": "register_tokens"})
    weights = renamed(weights, {"fc1": "w12", "fc2": "w3"}) if "giant" in name else weights
    weights |= {"pos_embed": torch.randn(1, 26, 64), "mask_token": torch.randn(1, 64)}
    path = folder / ("RETFound_dinov2_meh.pth" if retfound else "dinov2.pth")
    chunked = {f"blocks.{block}.": f"blocks.{block}.{block}." for block in range(2)}  # as training saves them
    teacher = {f"backbone.{key}": x for key, x in renamed(weights, chunked).items()}
    torch.save({"teacher": teacher | {"dino_head.bias": torch.ones(3)}} if retfound else weights, path)

    def features(path, inputs):
        saved, (rows, columns) = torch.load(path), (side // 14 for side in inputs.shape[2:])
        if retfound:
            saved = {key: saved["teacher"][stored] for key, stored in zip(weights, teacher, strict=True)}
        assert {key: x.shape for key, x in saved.items()} == {key: x.shape for key, x in weights.items()}
        if "reg4" in name or retfound:
            how = {"size": (rows, columns), "antialias": not retfound}
        else:
            how = {"scale_factor": ((rows + 0.1) / 5, (columns + 0.1) / 5)}
        own, grid = saved["pos_embed"][:, :1], saved["pos_embed"][:, 1:].mT.reshape(1, 64, 5, 5)
        grid = torch.nn.functional.interpolate(grid, mode="bicubic", **how).flatten(2).mT
        saved["pos_embed"], model = torch.cat([own, grid], dim=1), build(img_size=inputs.shape[2:]).eval()
        model.load_state_dict(timm.models.vision_transformer.checkpoint_filter_fn(saved, model))
        return model(inputs)

    return Peer(str(path), "out.pth", lambda path: partial(features, path), IMAGENET, 14)


def from_dinov3s_authors(name, folder):
    build = partial(timm.create_model, name, embed_dim=32, depth=2, num_heads=2, global_pool="token")
    names = {"gamma_1": "ls1.gamma", "gamma_2": "ls2.gamma", "reg_token": "storage_tokens"}
    names |= {"fc1_g": "w1", "fc1_x": "w2", "fc2": "w3"} if "plus" in name else {}
    weights = {
        key: x for key, x in renamed(randomised(build()).state_dict(), names).items() if "_bias" not in key
    }
    for block in range(2):
        weights[f"blocks.{block}.attn.qkv.bias"] = torch.randn(96)
        weights[f"blocks.{block}.attn.qkv.bias_mask"] = torch.tensor([1.0, 0, 1]).repeat_interleave(32)
    weights |= {"mask_token": torch.randn(1, 32), "rope_embed.periods": build().rope.periods.bfloat16()}
    torch.save(weights, folder / "dinov3.pth")

    def load(path):
        saved, model = torch.load(path), build().eval()
        assert {key: x.shape for key, x in saved.items()} == {key: x.shape for key, x in weights.items()}
        model.load_state_dict(timm.models.eva.checkpoint_filter_fn(saved, model))
        model.rope.periods.copy_(saved["rope_embed.periods"])
        return model

    return Peer(str(folder / "dinov3.pth"), "out.pth", load, IMAGENET, 16)


DINOV2 = SMALL | {"patch_size": 14, "image_size": 70}
DINOV3 = SMALL | {"intermediate_size": 48}
RESNET = {"embedding_size": 8, "hidden_sizes": [16, 24], "depths": [1, 1]}
TIMM = {"embed_dim": 32, "depth": 2, "num_heads": 2}
LEARNT = TIMM | {"img_size": 70, "dynamic_img_size": True}
PEERS = {
    "transformers dinov2": partial(from_transformers, "Dinov2Model", **DINOV2),
    "transformers dinov2, registers and swiglu": partial(
        from_transformers, "Dinov2WithRegistersModel", use_swiglu_ffn=True, **DINOV2
    ),
    "transformers dinov3": partial(from_transformers, "DINOv3ViTModel", num_register_tokens=4, **DINOV3),
    "transformers dinov3, gated": partial(
        from_transformers, "DINOv3ViTModel", use_gated_mlp=True, hidden_act="silu", rope_theta=50.0, **DINOV3
    ),
    "transformers vit": partial(from_transformers, "ViTModel", image_size=80, intermediate_size=48, **SMALL),
    "transformers resnet": partial(from_transformers, "ResNetModel", **RESNET),
    "timm dinov2, swiglu": partial(from_timm, "vit_giant_patch14_dinov2", mlp_ratio=3, **LEARNT),
    "timm dinov2, registers": partial(from_timm, "vit_small_patch14_reg4_dinov2", **LEARNT),
    "timm dinov3": partial(from_timm, "vit_small_plus_patch16_dinov3_qkvb", **TIMM),
    "timm vit": partial(from_timm, "vit_base_patch16_224", **LEARNT | {"img_size": 80, "global_pool": "avg"}),
    "authors dinov2": partial(from_dinov2s_authors, "vit_small_patch14_dinov2"),
    "authors dinov2, registers and swiglu": partial(from_dinov2s_authors, "vit_giant_patch14_reg4_dinov2"),
    "authors retfound": partial(from_dinov2s_authors, "vit_large_patch14_dinov2", retfound=True),
    "authors dinov3": partial(from_dinov3s_authors, "vit_small_plus_patch16_dinov3_qkvb"),
}


def scans_of(height, width):
    return np.random.default_rng(0).integers(256, size=(1, height, width, 3), dtype=np.uint8)


def assert_same(encoder, features, scans, scaling):
    with torch.no_grad():
        expected = features(torch.tensor((scans / 255 - scaling[0]) / scaling[1]).float().permute(0, 3, 1, 2))
    found = encoder.embed(scans, quiet=True)
    np.testing.assert_allclose(found, expected.numpy(), rtol=0, atol=1e-4)


@pytest.mark.parametrize("name", PEERS)
def test_features_are_the_peers_before_adapting_and_after_an_export(name, tmp_path):
    (tmp_path / "in").mkdir()
    peer = PEERS[name](tmp_path / "in")
    encoder, features = octjax.load_encoder(peer.source), peer.load(peer.source)
    square, rectangle = scans_of(3 * peer.patch, 3 * peer.patch), scans_of(2 * peer.patch, 7 * peer.patch)
    assert_same(encoder, features, square, peer.scaling)
    assert_same(encoder, features, rectangle, peer.scaling)

    rng = np.random.default_rng(0)
    moved = jax.tree.map(lambda x: x * rng.uniform(0.8, 1.2, x.shape).astype(x.dtype), encoder.variables)
    adapted = replace(encoder, variables=moved)
    out = octjax.export(adapted, tmp_path / peer.out)
    assert_same(adapted, peer.load(out), rectangle, peer.scaling)
    back = octjax.load_encoder(f"retfound:{out}" if "retfound" in name else out)
    np.testing.assert_allclose(back.embed(rectangle), adapted.embed(rectangle), rtol=0, atol=1e-5)


@pytest.mark.parametrize("name", ["transformers dinov2, registers and swiglu", "transformers resnet"])
def test_maps_from_several_depths_are_transformers_hidden_states(name, tmp_path):
    encoder = octjax.load_encoder(PEERS[name](tmp_path).source)
    inputs = np.random.default_rng(0).normal(size=(1, 28, 42, 3)).astype(np.float32)
    intermediates = jax.jit(partial(encoder.network.apply, method="forward_intermediates"))
    pooled, maps = intermediates(encoder.variables["encoder"], inputs)
    model = transformers.AutoModel.from_pretrained(tmp_path).requires_grad_(False)
    outputs = model(torch.tensor(inputs).permute(0, 3, 1, 2), output_hidden_states=True)
    np.testing.assert_allclose(pooled, outputs.pooler_output.flatten(1), rtol=0, atol=1e-4)
    for found, x in zip(maps, outputs.hidden_states[1:], strict=True):
        expected = x.permute(0, 2, 3, 1) if x.ndim == 4 else model.layernorm(x)[:, 5:].reshape(1, 2, 3, -1)
        np.testing.assert_allclose(found, expected, rtol=0, atol=1e-4)


@pytest.mark.hub
@pytest.mark.parametrize(
    ("name", "rectangle"),
    [
        ("facebook/dinov2-small", (210, 252)),
        ("google/vit-base-patch16-224", (208, 256)),
        ("microsoft/resnet-50", (208, 256)),
    ],
)
def test_real_weights_give_transformers_features_and_go_back_as_they_came(name, rectangle, tmp_path):
    encoder, features = octjax.load_encoder(f"hf:{name}"), transformers_features(name, strict=False)
    processor = transformers.AutoImageProcessor.from_pretrained(name)
    scaling = processor.image_mean, processor.image_std
    assert_same(encoder, features, scans_of(224, 224), scaling)
    assert_same(encoder, features, scans_of(*rectangle), scaling)

    out = octjax.export(encoder, tmp_path / "out")
    options = {"add_pooling_layer": False} if "vit" in name else {}  # the download has no pooler either
    assert_same(encoder, transformers_features(out, **options), scans_of(*rectangle), scaling)
    inputs = transformers.AutoImageProcessor.from_pretrained(out)(scans_of(224, 224)[0])["pixel_values"][0]
    expected = encoder.preprocessing(scans_of(224, 224)[0]).transpose(2, 0, 1)
    np.testing.assert_allclose(inputs, expected, atol=1e-5)
