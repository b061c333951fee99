import json
import math
import shutil

import numpy as np
import pytest
from causes import refused

import octjax
from octjax.data.pairs import SameScan
from octjax.training.config.reading import read_spec


@pytest.mark.parametrize("size", ["", ":small", ":smoke"])
def test_every_config_builds_in_three_sizes(method, size):
    config = octjax.load_config(method + size)
    assert {"steps", "batch_size", "checkpoint_every", "seed"} <= set(config.keys())
    assert type(read_spec(config, "pretrain").objective).__name__.lower() == method.removesuffix("_me")


def test_a_misspelt_key_is_an_error_in_python_too():
    with pytest.raises(AttributeError, match="batch_size"):
        octjax.load_config("tc").bach_size = 3


@pytest.mark.parametrize(
    ("key", "text", "value"),
    [
        ("steps", "1e3", 1000),
        ("optimizer.learning_rate", "1", 1.0),
        ("pairs.max_gap_days", "None", None),
        ("pairs.max_gap_days", "inf", math.inf),
        ("start_from", "None", None),
        ("pairs.rule", "none", "none"),
        ("sampler.drop_unpaired", "true", True),
        ("federation.sites", "1, 1.10,None", ("1", "1.10", "None")),
        ("federation.sites", "['Leeds, UK']", ("Leeds, UK",)),
        ("views.size", "64,96", (64, 96)),
        ("objective.predictor", "512", (512,)),
    ],
)
def test_text_is_read_as_the_fields_type(key, text, value):
    found = octjax.load_config("byol_me", {key: text})[key]
    assert found == value and type(found) is type(value)


def test_a_users_file_takes_a_size(tmp_path):
    (tmp_path / "mine.py").write_text(
        "import octjax\n"
        "def get_config(size='paper'):\n"
        "    return octjax.load_config(f'byol:{size}', {'seed': 7})\n"
    )
    paper, smoke = octjax.load_config(tmp_path / "mine.py"), octjax.load_config(f"{tmp_path}/mine.py:smoke")
    assert (paper.seed, paper.batch_size, smoke.batch_size) == (7, 384, 8)


def test_an_incomplete_file_is_explained(store, tmp_path):
    (tmp_path / "mine.py").write_text(
        "import ml_collections\nget_config = lambda: ml_collections.ConfigDict({'kind': 'pretraining'})"
    )
    with refused("unknown-size"):
        octjax.load_config(f"{tmp_path}/mine.py:small")
    with refused("missing-key", "batch_size"):
        octjax.pretrain(tmp_path / "mine.py", store, tmp_path / "run")


@pytest.mark.parametrize(
    ("name", "key"),
    [
        ("conversion", "cache"),
        ("conversion", "baseline"),
        ("conversion", "outcome.at_risk_label"),
        ("rop_study", "study.clinical_label"),
        ("rop_study", "federation.skew_label"),
        ("tc", "monitor.label"),
    ],
)
def test_none_unsets_optional_text(name, key):
    assert not octjax.load_config(name, {key: "None"})[key]


def with_key(name, key, value=1):
    config = octjax.load_config(name).unlock()
    section, _, field = key.rpartition(".")
    (config[section] if section else config)[field] = value
    return config


@pytest.mark.parametrize(
    ("name", "command", "key", "nearest"),
    [
        ("simclr", "pretrain", "batchsize", "batch_size"),
        ("simclr", "pretrain", "learning_rate", "optimizer.learning_rate"),
        ("simclr", "pretrain", "optimizer.learningrate", "optimizer.learning_rate"),
        ("simclr", "pretrain", "objective.temprature", "objective.temperature"),
        ("simclr_me", "pretrain", "pairs.max_gap", "pairs.max_gap_days"),
        ("simclr", "pretrain", "views.sise", "views.size"),
        ("simclr", "pretrain", "sampler.drop_unpared", "sampler.drop_unpaired"),
        ("simclr", "pretrain", "label_count", "log_every"),
        ("simclr", "federate", "federation.algoritm", "federation.algorithm"),
        ("supervised", "train", "task.lable", "task.label"),
        ("supervised", "train", "pairs", "patience"),
        ("vessel_unet", "train", "views.swell", "views.size"),
        ("rop_study", "federate", "study.seed", "study.seeds"),
        ("label_efficiency", "evaluate", "probes.paper.epoch", "probes.paper.epochs"),
        ("amd_tasks", "evaluate", "tasks.age.knd", "tasks.age.kind"),
        ("conversion", "evaluate", "rounds", "outcome"),
    ],
)
def test_an_unknown_key_is_refused_with_the_nearest_valid_one(name, command, key, nearest, store, tmp_path):
    with pytest.raises(octjax.InputError, match=rf"key '{key}' .*\b{nearest}\b"):
        getattr(octjax, command)(with_key(f"{name}:smoke", key), store, tmp_path / "run")
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(("name", "command"), [("simclr", "pretrain"), ("supervised", "train")])
def test_central_training_ignores_the_federations_keys(name, command):
    changed = octjax.load_config(name, {"rounds": 3, "federation.algorithm": "fedbn"})
    assert read_spec(changed, command).record() == read_spec(name, command).record()


def test_with_a_users_rule_the_sampler_passes_through_but_no_other_unknown_key():
    config = with_key("simclr", "sampler.mine", 3)
    assert read_spec(config, "pretrain", pairs=SameScan()).sampler["mine"] == 3
    config.margin = 0.2
    with refused("unknown-key", "'margin'", "config.custom"):
        read_spec(config, "pretrain", pairs=SameScan())


def with_value(name, key, value):
    """Sets a value of any type, as a config that is written from scratch can."""
    config = octjax.load_config(name)
    with config.ignore_type():
        config.update_from_flattened_dict({key: value})
    return config


@pytest.mark.parametrize(
    ("name", "key", "value", "message"),
    [
        ("tc", "remat", "false", "must be True or False"),
        ("tc", "objective.displace", 0, "must be True or False"),
        ("tc", "seed", 1.5, "must be from 0 to 2³¹ - 1 and a whole number"),
        ("tc", "batch_size", True, "must be at least 2 and a whole number"),
        ("tc", "optimizer.learning_rate", "0.1", "must be above 0"),
        ("tc", "optimizer.name", "lion", "is one of 'adamw' or 'sgd'"),
        ("tc", "views.size", (16, 16.5), "must be a height and a width in pixels"),
        ("tc", "views.mean", "grey", "must be a number"),
        ("tc", "variants", (1,), "must be a list in which each item is text"),
        ("tc", "pairs.max_gap_days", "year", "must be a number"),
        ("tc", "sampler.pairs_per_patient", 0, "must be at least 1 and a whole number"),
        ("tc", "encoder", "resnet18", "must be a section with keys"),
        ("tc", "pairs", "same_eye", "must be a section with keys"),
        ("tc", "readout.scans", 99, "must be at least 100 and a whole number"),
        ("supervised", "sampler.balanced", "no", "must be True or False"),
        ("conversion", "probes.paper.cosine", "false", "must be True or False"),
    ],
)
def test_a_value_of_the_wrong_type_is_refused_by_its_key(name, key, value, message):
    command = {"tc": "pretrain", "supervised": "train", "conversion": "evaluate"}[name]
    with pytest.raises(octjax.InputError) as refusal:
        read_spec(with_value(name, key, value), command)
    assert str(refusal.value) == f"config.{key} {message}, not {value!r}."


def test_numpys_numbers_lists_paths_and_infinity_are_taken(tmp_path):
    config = octjax.load_config("simclr_me")
    with config.ignore_type():
        config.update(seed=np.int64(3), start_from=tmp_path, cache=None)
        config.views.size, config.pairs.max_gap_days = [32, 48], math.inf
    spec = read_spec(config, "pretrain")
    assert (spec.seed, spec.start_from, spec.cache, spec.views.size) == (3, str(tmp_path), "", (32, 48))
    assert spec.pairs.max_gap_days == math.inf


def test_a_config_must_name_its_kind():
    config = octjax.load_config("tc").unlock()
    del config["kind"]
    with pytest.raises(octjax.InputError, match=r"Set config\.kind to one of pretraining, "):
        read_spec(config, "pretrain")


def test_a_users_key_is_recorded_in_custom_and_may_move_there(tc_run, store, tmp_path):
    record = shutil.copytree(tc_run.path, tmp_path / "run") / "config.json"
    record.write_text(json.dumps(json.loads(record.read_text()) | {"note": 1}))
    run = octjax.pretrain(with_key("tc:smoke", "custom", {"note": 1}), store, tmp_path / "run")
    assert run.record["custom"] == {"note": 1}
    with refused("changed-run", "custom.note: 1 → 2"):
        octjax.pretrain(with_key("tc:smoke", "custom", {"note": 2}), store, tmp_path / "run")


def test_what_the_release_accepted_in_sections_that_it_did_not_use_is_accepted():
    partial = octjax.load_config("simclr").unlock()
    del partial["federation"]
    partial.federation = {"algorithm": "anything"}
    assert "federation" not in read_spec(partial, "pretrain").record()
    partial.objective = partial.method = None
    assert read_spec(partial, "pretrain", mine := octjax.Objective()).objective is mine
    unset = octjax.load_config("supervised", {"task.follow_up_label": "None"})
    assert read_spec(unset, "train").task.follow_up_label is None
