"""Files in others' layouts. All but the two from the Hub have random weights."""

import argparse
import json

import jax
import numpy as np
import pytest
import safetensors.numpy
from causes import refused, warned

import octjax
from octjax.augment import Preprocessing
from octjax.errors import InputError
from octjax.evaluation.candidates import Candidate
from octjax.inference.encoder import Encoder
from octjax.networks import vit
from octjax.networks.architectures import build_network
from octjax.networks.pretrained.family import family_of
from octjax.networks.pretrained.shapes import expected_variables

torch = pytest.importorskip("torch", reason="PyTorch is not installed (the `peers` extra)")
timm, torchvision = (pytest.importorskip(name) for name in ("timm", "torchvision"))

SCANS = np.random.default_rng(0).integers(256, size=(2, 224, 224, 3), dtype=np.uint8)
IMAGENET = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


def randomised(model):
    """Fresh norms and biases are ones and zeros, which would hide a mix-up among them."""
    torch.manual_seed(0)
    for name, tensor in model.state_dict().items():
        if tensor.ndim == 1 or name == "cls_token":
            tensor.uniform_(0.5, 1) if name.endswith(("weight", "var")) else tensor.uniform_(-0.2, 0.2)
    return model.eval()


def features_of(model, scans, mean, std):
    with torch.no_grad():
        return model(torch.tensor((scans / 255 - mean) / std).float().permute(0, 3, 1, 2)).numpy()


def assert_same(found, expected):
    assert np.linalg.norm(found - expected) / np.linalg.norm(expected) < 1e-4


def headless(architecture):
    model = getattr(torchvision.models, architecture)()
    model.fc = torch.nn.Identity()
    return randomised(model)


@pytest.mark.hub
@pytest.mark.parametrize("name", ["resnet18.a1_in1k", "resnet50.a1_in1k"])
def test_imagenet_resnets_from_the_hub_give_timms_features(name):
    peer = timm.create_model(name, pretrained=True, num_classes=0).eval()
    encoder = octjax.load_encoder(f"hf:timm/{name}")
    assert_same(encoder.embed(SCANS), features_of(peer, SCANS, *IMAGENET))
    assert_same(encoder.embed(SCANS[..., :1]), features_of(peer, SCANS[..., :1], *IMAGENET))


@pytest.mark.slow
def test_vit_base_gives_timms_features(tmp_path, monkeypatch):
    monkeypatch.setitem(vit.LAYOUTS, "vit_base", vit.Layout(2, 48, 12))  # The next test has the true shapes.
    peer = randomised(timm.create_model("vit_base_patch16_224", embed_dim=48, depth=2, num_classes=0))
    torch.save(peer.state_dict(), tmp_path / "vit.pth")
    with refused("pixel-scaling"):
        octjax.load_encoder(tmp_path / "vit.pth")
    found = octjax.load_encoder(f"inception:{tmp_path}/vit.pth").embed(SCANS)
    assert_same(found, features_of(peer, SCANS, 0.5, 0.5))


@pytest.mark.parametrize("architecture", ["vit_base", "vit_large"])
def test_a_vit_has_timms_shapes(architecture):
    network = vit.ViT(architecture)
    shapes = expected_variables(network, (224, 224, 3))["encoder"]
    blank = jax.tree.map(lambda leaf: np.broadcast_to(np.float32(0), leaf.shape), shapes)
    with torch.device("meta"):
        peer = timm.create_model(f"{architecture}_patch16_224", num_classes=0)
    assert {name: array.shape for name, array in family_of(network).to_pytorch(blank).items()} == {
        name: tuple(tensor.shape) for name, tensor in peer.state_dict().items()
    }
    assert network.layout.heads == peer.blocks[0].attn.num_heads


@pytest.mark.slow
def test_retfounds_layout_gives_the_pooled_patch_tokens_through_a_fresh_norm(tmp_path, monkeypatch):
    monkeypatch.setitem(vit.LAYOUTS, "vit_large", vit.Layout(24, 32, 16))  # as deep, but narrow
    peer = randomised(timm.models.VisionTransformer(embed_dim=32, depth=24, num_heads=16, num_classes=0))
    decoder = {"mask_token": torch.zeros(1, 1, 8), "decoder_blocks.0.norm1.weight": torch.ones(8)}
    saved = {"model": peer.state_dict() | decoder, "args": argparse.Namespace(lr=0.1), "epoch": 799}
    torch.save(saved, tmp_path / "oct_weights.pth")

    def pooled(images):
        peer.norm = torch.nn.Identity()
        tokens = peer.forward_features(images)[:, 1:]
        return torch.nn.functional.layer_norm(tokens.mean(dim=1), [32], eps=1e-6)

    encoder = octjax.load_encoder(f"retfound:{tmp_path}/oct_weights.pth")
    assert_same(encoder.embed(SCANS), features_of(pooled, SCANS, *IMAGENET))
    assert encoder.origin.startswith("retfound layout, SHA-256 ") and str(tmp_path) not in encoder.origin


@pytest.mark.slow
def test_radimagenets_and_simclrs_layouts_scale_pixels_their_own_way(tmp_path):
    peer = headless("resnet50")
    backbone = torch.nn.Sequential(*list(peer.children())[:-1])
    torch.save(torch.nn.ModuleDict({"backbone": backbone}).state_dict(), tmp_path / "ResNet50.pt")
    with warned("pixel-scaling", "layout radimagenet"):
        found = octjax.load_encoder(tmp_path / "ResNet50.pt").embed(SCANS)
    assert_same(found, features_of(peer, SCANS, 0.5, 0.5))

    torch.save({"state_dict": peer.state_dict() | {"fc.bias": torch.zeros(9)}}, tmp_path / "resnet50-1x.pth")
    found = octjax.load_encoder(f"simclr:{tmp_path}/resnet50-1x.pth").embed(SCANS)
    assert_same(found, features_of(peer, SCANS, 0, 1))


def test_a_missing_extra_or_misshapen_weight_is_named(tmp_path):
    weights = headless("resnet18").state_dict()
    del weights["layer2.1.bn1.running_var"]
    weights |= {"layer1.0.gate": torch.ones(2), "bn1.bias": torch.ones(3)}
    torch.save(weights, tmp_path / "resnet.pth")
    with pytest.raises(InputError) as caught:
        octjax.load_encoder(f"imagenet:{tmp_path}/resnet.pth")
    assert str(caught.value).splitlines()[1:] == [
        "  missing: layer2.1.bn1.running_var",
        "  extra: layer1.0.gate",
        "  misshapen: bn1.bias is (3,), not (64,)",
    ]


def test_a_folder_of_timms_is_outside_weights_with_its_own_preprocessing(tmp_path):
    torch.save(headless("resnet18").state_dict(), tmp_path / "pytorch_model.bin")
    trained = {"input_size": [3, 160, 160], "mean": [0.1] * 3, "std": [0.2] * 3}
    (tmp_path / "config.json").write_text(json.dumps({"architecture": "resnet18", "pretrained_cfg": trained}))
    candidate = Candidate.load("timm", tmp_path)
    assert candidate.source.run is None and candidate.source.has_unknown_past(candidate.encoder)
    assert candidate.encoder.preprocessing == Preprocessing((160, 160), mean=(0.1,) * 3, std=(0.2,) * 3)


def test_a_pickle_runs_no_code(tmp_path):
    class Touch:
        def __reduce__(self):
            return open, (str(tmp_path / "touched"), "w")

    torch.save({"model": Touch()}, tmp_path / "weights.pth")
    with pytest.raises(InputError, match="could run code"):
        octjax.load_encoder(tmp_path / "weights.pth")
    assert not (tmp_path / "touched").exists()


@pytest.mark.parametrize("architecture", ["resnet18", "vit_tiny"])
def test_an_export_gives_our_features_in_pytorch_and_in_octjax(architecture, store, tmp_path):
    network, rng = build_network(architecture), np.random.default_rng(0)

    def fill(path, leaf):
        centre, spread = path[-1].key in ("scale", "var"), np.prod(leaf.shape[:-1], initial=4) ** -0.5
        return (centre + spread * rng.uniform(-1, 1, leaf.shape)).astype(np.float32)

    variables = jax.tree.map_with_path(fill, expected_variables(network, (32, 40, 1)))
    encoder = Encoder(network, Preprocessing((32, 40), mean=0.2, std=0.1), 1, variables)
    out, scans = octjax.export(encoder, tmp_path / "encoder.safetensors"), store.images[:4]
    with safetensors.safe_open(out, "pt") as file:
        metadata, weights = file.metadata(), {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    peer = headless("resnet18") if architecture == "resnet18" else eval(metadata["model"]).eval()
    peer.load_state_dict(weights, strict=True)

    preprocessing, ours = json.loads(metadata["preprocessing"]), encoder.embed(scans)
    assert preprocessing["size"] == [32, 40]
    assert_same(features_of(peer, scans, preprocessing["mean"], preprocessing["std"]), ours)
    assert_same(octjax.load_encoder(out).embed(scans), ours)


def test_a_runs_export_names_no_patient_and_no_path(tc_run, store, tmp_path):
    with warned("no-pytorch-twin"):
        written = octjax.export(tc_run, tmp_path / "encoder.safetensors").read_bytes()
    assert not any(text.encode() in written for text in (str(tc_run.path.parent), *store.scans["patient_id"]))
