"""Checkpoints as people save them, on disk and on a Hub that these tests stand in for."""

import argparse
import collections
import datetime
import json
import os
import shutil
import warnings
from unittest.mock import Mock

import huggingface_hub
import jax
import numpy as np
import pytest
from causes import refused, warned
from huggingface_hub import errors

import octjax
from octjax.errors import InputError, OctjaxWarning
from octjax.evaluation.candidates import Candidate

torch = pytest.importorskip("torch", reason="PyTorch is not installed (the `peers` extra)")
transformers = pytest.importorskip("transformers")
safetensors_torch = pytest.importorskip("safetensors.torch")


@pytest.fixture(autouse=True)
def _no_unexpected_warning():
    warnings.simplefilter("error", OctjaxWarning)  # pytest restores the filters


@pytest.fixture(scope="module")
def model():
    torch.manual_seed(0)
    settings = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 70}
    return transformers.Dinov2Model(transformers.Dinov2Config(**settings)).eval()


@pytest.fixture(scope="module")
def saved(model, tmp_path_factory):
    model.save_pretrained(folder := tmp_path_factory.mktemp("dinov2"))
    return folder


@pytest.fixture(scope="module")
def encoder(saved):
    return octjax.load_encoder(saved)


@pytest.fixture
def folder(saved, tmp_path):
    """Holds the model's config, and no weights."""
    shutil.copy(saved / "config.json", tmp_path)
    return tmp_path


def under(prefix, model, added=0):
    return {prefix + name: tensor + added for name, tensor in model.state_dict().items()}


def load(checkpoint, folder):
    torch.save(checkpoint, folder / "checkpoint.pth")
    return octjax.load_encoder(folder / "checkpoint.pth")


@pytest.mark.parametrize(
    ("entry", "prefix"),
    [
        (None, "_orig_mod."),
        (None, "backbone."),
        (None, "module."),
        ("state_dict", "module._orig_mod.backbone."),
        ("student", "module.backbone."),
        ("teacher", "backbone._orig_mod."),
        ("model", "student.backbone."),
    ],
)
def test_weights_are_found_under_any_prefix(entry, prefix, model, encoder, folder):
    weights = under(prefix, model)
    checkpoint = {entry: weights, "optimizer": {"state": {0: {"step": torch.ones(())}}}} if entry else weights
    checkpoint |= {"param_groups": [{"lr": np.float64(0.1)}], "n_averaged": torch.ones(())}
    assert load(checkpoint, folder).fingerprint == encoder.fingerprint


@pytest.mark.parametrize(
    ("taken", "other", "said"),
    [
        ("teacher", "student", "the averaged weights under 'teacher'"),
        ("model", "model_ema", "the plain weights under 'model'"),
        ("state_dict", "state_dict_ema", "the plain weights under 'state_dict'"),
    ],
)
def test_of_plain_and_averaged_weights_it_says_which_it_took(taken, other, said, model, encoder, folder):
    with pytest.warns(OctjaxWarning, match=f"takes {said}, and leaves out .* under '{other}'"):
        found = load({other: under("", model, added=1), taken: under("", model)}, folder)
    assert found.fingerprint == encoder.fingerprint and said in found.origin


def test_a_state_dict_goes_back_under_the_names_that_it_has_in_memory(model, folder):
    settings = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 70}
    gated = transformers.Dinov2Model(transformers.Dinov2Config(use_swiglu_ffn=True, **settings))
    for number, weights in enumerate([model.state_dict(), gated.state_dict()]):
        out = octjax.export(load(weights, folder), folder / f"out{number}.pth")
        torch.testing.assert_close(torch.load(out), dict(weights), rtol=0, atol=0)
    with pytest.raises(InputError, match=r"ends in \.pth"):
        octjax.export(load(weights, folder), folder / "out.pt")


def test_an_evaluation_reads_a_link_into_the_hubs_cache_by_its_own_name(model, encoder, folder):
    (folder / "blobs").mkdir()
    torch.save(model.state_dict(), folder / "blobs" / "0a1b")
    (folder / "weights.pth").symlink_to(folder / "blobs" / "0a1b")
    assert Candidate.load("x", folder / "weights.pth").encoder.fingerprint == encoder.fingerprint


def test_another_programs_config_beside_a_file_is_passed_over_with_a_warning(folder):
    settings = {"hidden_size": 64, "num_hidden_layers": 1, "num_attention_heads": 1, "image_size": 70}
    model = transformers.Dinov2Model(transformers.Dinov2Config(**settings))  # its heads have the usual width
    (folder / "config.json").write_text("// settings")
    with pytest.warns(OctjaxWarning) as caught:
        assert load(model.state_dict(), folder).feature_count == 64
    assert "without the config.json" in str(caught[0].message)


def test_two_networks_of_equal_standing_are_refused(model, folder):
    with pytest.raises(InputError, match="under 'left' and the plain weights under 'right'"):
        load(under("left.", model) | under("right.", model), folder)


def test_a_missing_or_left_over_tensor_is_named(model, folder):
    weights = under("backbone.", model)
    with warned("unused-weights", "left over: neck.weight"):
        load(weights | {"neck.weight": torch.ones(2), "dino_head.weight": torch.ones(2)}, folder)
    with pytest.warns(OctjaxWarning) as caught:
        load(under("encoder_q.", model) | under("encoder_k.", model) | {"neck.weight": torch.ones(2)}, folder)
    assert "left over: neck.weight" in str(caught[-1].message)
    del weights["backbone.encoder.layer.0.layer_scale2.lambda1"]
    with pytest.raises(InputError) as caught:
        load(weights | {"backbone.encoder.layer.0.gate": torch.ones(2)}, folder)
    assert str(caught.value).splitlines()[1:] == [
        "  missing: encoder.layer.0.layer_scale2.lambda1",
        "  extra: encoder.layer.0.gate",
    ]


def test_shards_load_as_one_file_and_a_lost_one_is_named(model, encoder, tmp_path):
    model.save_pretrained(tmp_path, max_shard_size="10KB")
    first, *_, last = sorted(tmp_path.glob("model-*.safetensors"))
    assert {octjax.load_encoder(path).fingerprint for path in (tmp_path, first)} == {encoder.fingerprint}
    last.unlink()
    with pytest.raises(InputError, match=f"not beside it: {last.name}"):
        octjax.load_encoder(tmp_path)


def test_weights_in_half_precision_are_widened(model, encoder, folder):
    halved = {name: tensor.bfloat16() for name, tensor in model.state_dict().items()}
    safetensors_torch.save_file(halved, folder / "model.safetensors")
    rounded = jax.tree.map(lambda x: x.astype(jax.numpy.bfloat16).astype(np.float32), encoder.variables)
    jax.tree.map(np.testing.assert_array_equal, octjax.load_encoder(folder).variables, rounded)


def test_a_config_that_octjax_cannot_follow_is_refused(saved, folder):
    shutil.copy(saved / "model.safetensors", folder)
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"hidden_act": "relu"}))
    with refused("unsupported-weights", "hidden_act = 'relu'"):
        octjax.load_encoder(folder)


def test_a_cached_repository_of_one_pickle_opens_offline(tmp_path, monkeypatch):
    torchvision = pytest.importorskip("torchvision")
    weights = torchvision.models.resnet18().state_dict()
    repository, commit = tmp_path / "models--clinic--encoder", "0" * 40
    (repository / "snapshots" / commit).mkdir(parents=True)
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(commit)
    torch.save(weights, repository / "snapshots" / commit / "weights.pth")
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    found = octjax.load_encoder("imagenet:hf:clinic/encoder").variables["encoder"]["params"]["conv1"]
    np.testing.assert_array_equal(found["kernel"], weights["conv1.weight"].permute(2, 3, 1, 0))
    with refused("download"):
        octjax.load_encoder("hf:clinic/absent")


def test_every_shard_and_config_is_downloaded(model, encoder, tmp_path, monkeypatch):
    model.save_pretrained(remote := tmp_path / "hub", max_shard_size="10KB")

    def download(repository, name):
        if not (remote / name).exists():
            raise errors.EntryNotFoundError(name)
        return shutil.copy(remote / name, tmp_path)

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    monkeypatch.setattr(huggingface_hub, "list_repo_files", lambda _: [x.name for x in remote.iterdir()])
    assert octjax.load_encoder("hf:clinic/encoder").fingerprint == encoder.fingerprint


def test_a_gated_models_message_says_how_to_get_access(monkeypatch):
    refusal = errors.GatedRepoError("401", response=Mock(headers={}))
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", Mock(side_effect=refusal))
    with pytest.raises(InputError, match=r"gated\. Sign in at \S+/clinic/encoder, accept .* `hf auth login`"):
        octjax.load_encoder("hf:clinic/encoder")


@pytest.mark.parametrize(
    ("shape", "size"), [((208, 256), (210, 252)), ((5, 30), (14, 28)), ((1536, 3072), (518, 1022))]
)
def test_a_scan_keeps_its_shape_in_whole_patches_up_to_half_a_megapixel(shape, size, encoder):
    assert encoder.preprocessing_for(shape).size == size


def test_a_run_from_pretrained_weights_exports_to_their_library(saved, model, store, tmp_path):
    overrides = {"start_from": str(saved), "views.size": (28, 42), "steps": 2}
    run = octjax.pretrain(octjax.load_config("simclr:smoke", overrides), store, tmp_path / "run")
    encoder, scans = octjax.load_encoder(run), store.images[:1]
    with warned("central-crop"):
        out = octjax.export(run, tmp_path / "out")
    adapted, info = transformers.AutoModel.from_pretrained(out, output_loading_info=True)
    assert not any(info.values()) and not adapted.layernorm.weight.equal(model.layernorm.weight)
    inputs = np.array(encoder.preprocessing_for(scans.shape[1:3]).for_channels(3)(scans[0]))
    expected = adapted(torch.tensor(inputs).permute(2, 0, 1)[None]).pooler_output.detach()
    np.testing.assert_allclose(encoder.embed(scans), expected, rtol=0, atol=1e-4)


def test_a_readout_travels_beside_the_tensors(encoder, tmp_path):
    rng = np.random.default_rng(0)
    whitened = encoder.with_readout({"mean": rng.random(48, "f"), "matrix": rng.random((48, 4), "f")})
    with refused("readout-lost", "--backbone"):
        octjax.export(whitened, tmp_path / "out")
    with pytest.warns(OctjaxWarning, match="PyTorch loads the backbone alone"):
        out = octjax.export(whitened, tmp_path / "out", backbone=True)
    assert not any(transformers.AutoModel.from_pretrained(out, output_loading_info=True)[1].values())
    assert octjax.load_encoder(out).fingerprint == whitened.fingerprint
    with pytest.warns(OctjaxWarning, match="To keep the readout"):
        octjax.export(whitened, tmp_path / "out.pth", backbone=True)


class AttributeDict(dict):
    """As Lightning keeps its hyperparameters."""


@pytest.mark.parametrize("zipped", [True, False])
def test_weights_load_beside_any_object_and_none_is_run(zipped, model, encoder, folder):
    class Touch:
        def __reduce__(self):
            return open, (str(folder / "touched"), "w")

    arguments = argparse.Namespace(out=folder, began=datetime.date(2020, 1, 1), sizes=range(3))
    others = {"args": arguments, "weights": np.ones(3), "best": np.float32(1)}
    others |= {"loss": torch.nn.MSELoss()} if zipped else {}
    others |= {"hparams": AttributeDict(lr=0.1), "log": collections.defaultdict(list, a=[1]), "hook": Touch()}
    file = folder / "checkpoint.ckpt"
    saved = others | {"state_dict": AttributeDict(under("", model))}
    torch.save(saved, file, _use_new_zipfile_serialization=zipped)
    assert octjax.load_encoder(file).fingerprint == encoder.fingerprint and not (folder / "touched").exists()


def test_an_object_that_keeps_the_weights_from_loading_is_named(model, folder):
    with refused("unsafe-pickle", "Dinov2Model", "state_dict"):
        load(model, folder)
    with pytest.raises(InputError, match=r"could run code.*getcwd"):
        load({"model": model.state_dict(), "hook": os.getcwd}, folder)


def test_an_encoder_of_one_channel_is_grey_and_goes_back_as_it_came(tmp_path):
    config = transformers.ResNetConfig(num_channels=1, embedding_size=4, hidden_sizes=[16, 32], depths=[1, 1])
    (peer := transformers.ResNetModel(config).eval()).save_pretrained(tmp_path)
    encoder = octjax.load_encoder(f"inception:{tmp_path}")
    scans = np.random.default_rng(0).integers(256, size=(2, 16, 16, 1), dtype=np.uint8)
    wanted = peer(torch.tensor(scans / 127.5 - 1).float().permute(0, 3, 1, 2)).pooler_output.detach()
    for given in (scans, scans.repeat(3, axis=-1)):
        np.testing.assert_allclose(encoder.embed(given), wanted.flatten(1), atol=1e-4)
    peer.load_state_dict(torch.load(octjax.export(encoder, tmp_path / "out.pth")))
