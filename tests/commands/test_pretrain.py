import json
from dataclasses import replace

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from causes import warned
from PIL import Image

import octjax
from octjax.__main__ import main
from octjax.errors import InputError, TrainingError
from octjax.storage.run import Run
from octjax.training import loop


class FellowEyes(octjax.PairRule):
    def positive(self, a, b):
        return (a["eye"] >= 0) & (b["eye"] >= 0) & (a["eye"] != b["eye"])


class Head(nn.Module):
    @nn.compact
    def __call__(self, features):
        return nn.Dense(4)(features)


class Agree(octjax.Objective):
    def heads(self, encoder, rule):
        return {"projector": Head()}

    def loss(self, net, batch):
        z1, z2 = (net.projector(net.encoder(view)) for view in batch.views)
        fellows = (batch.columns["eye"][:, 0] != batch.columns["eye"][:, 1]).mean()
        return octjax.losses.vicreg(z1, z2, variance=25.0), {"fellows": fellows}


def pretrain_command(store, workdir, *flags):
    return main(["pretrain", "--data", str(store.path), "--workdir", str(workdir), *flags])


def test_the_command_writes_a_whole_run_and_compiles_its_step_once(store, tmp_path, capsys, caplog):
    with jax.log_compiles():
        assert (
            pretrain_command(store, tmp_path, "--config", "byol_me:smoke", "--config.validate_every=4") == 0
        )
    assert caplog.text.count("Compiling jit(_step)") == 1

    printed = capsys.readouterr()
    assert printed.out == f"{tmp_path}\n" and "images/s" in printed.err and "have a partner" in printed.err
    metrics = Run(tmp_path).metrics
    assert metrics["step"].tolist() == [2, 4, 6]
    assert metrics["validation_score"].notna().tolist() == [False, True, True]
    assert (metrics[["loss", "feature_spread", "effective_rank", "images_per_second"]] > 0).all(axis=None)
    assert (metrics["positives_per_anchor"] >= 1).all()
    assert Image.open(tmp_path / "pairs.png").size == (8 * 20, 2 * 20)
    assert b"effective_rank" in next((tmp_path / "tensorboard").iterdir()).read_bytes()

    record = json.loads((tmp_path / "config.json").read_text())
    assert record["pairs"]["rule"] == "same_eye" and record["octjax"]["versions"]["jax"] == jax.__version__
    assert record["octjax"]["store"]["fingerprint"] == store.fingerprint
    train = store.scans[store.scans["split"] == "train"]
    assert (
        pd.read_parquet(tmp_path / "trained_on.parquet")["pixel_hash"].tolist()
        == train["pixel_hash"].tolist()
    )


def test_only_the_train_split_is_seen_and_the_host_waits_only_at_logs(store, tmp_path, monkeypatch):
    config = octjax.load_config("simclr_me:smoke", {"log_every": 6, "checkpoint_every": 6})
    seen = octjax.pretrain(config, store, tmp_path / "seen")

    events = []
    compile_, fetch = jax.stages.Lowered.compile, type(jnp.zeros(()))._value

    def counted(lowered, *args, **kwargs):
        step = compile_(lowered, *args, **kwargs)
        return lambda *inputs: (events.append("step"), step(*inputs))[1]

    monkeypatch.setattr(loop.jax.stages.Lowered, "compile", counted)
    monkeypatch.setattr(loop, "describe_memory", str)
    monkeypatch.setattr(
        type(jnp.zeros(())), "_value", property(lambda x: (events.append("wait"), fetch.fget(x))[1])
    )
    hidden = np.where((store.scans["split"] == "train").to_numpy()[:, None, None, None], store.images, 0)
    unseen = octjax.pretrain(config, replace(store, images=hidden), tmp_path / "unseen")

    assert events[events.index("step") :][:7] == 6 * ["step"] + ["wait"]
    assert (unseen.path / Run.ENCODER).read_bytes() == (seen.path / Run.ENCODER).read_bytes()


@pytest.mark.usefixtures("cropped_views")
def test_a_users_objective_and_rule_train_and_an_edit_is_refused(store, tmp_path, monkeypatch):
    config = octjax.load_config("simclr:smoke", {"sampler.drop_unpaired": True})
    run = octjax.pretrain(config, store, tmp_path, objective=Agree(), pairs=FellowEyes())
    assert (run.metrics["fellows"] == 1).all()
    assert octjax.load_encoder(run).embed(store.images[:3]).shape == (3, 8)
    octjax.pretrain(config, store, tmp_path, objective=Agree(), pairs=FellowEyes())

    def edited(self, *arguments):
        return "an edit"

    for owner, name in ((Agree, "loss"), (FellowEyes, "negative"), (Head, "__call__")):
        with (
            monkeypatch.context() as patch,
            pytest.raises(InputError, match=r"(?s)different run.*\+ .*an edit"),
        ):
            patch.setattr(owner, name, edited)
            octjax.pretrain(config, store, tmp_path, objective=Agree(), pairs=FellowEyes())


@pytest.mark.usefixtures("cropped_views")
def test_repeated_non_finite_steps_stop_the_run_and_name_the_step(store, tmp_path):
    # The first step is finite, and throws the weights beyond what the next can square.
    config = octjax.load_config("simclr:smoke", {"optimizer.learning_rate": 1e30, "max_skipped_in_a_row": 3})
    with (
        warned("not-finite", "step 2"),
        pytest.raises(TrainingError, match="3 times in a row, from step 2 to step 4"),
    ):
        octjax.pretrain(config, store, tmp_path)
    assert Run(tmp_path).metrics[["step", "skipped"]].to_numpy().tolist() == [[2, 1]]
    assert not Run(tmp_path).has_results()


def test_epochs_are_25_pairs_a_patient(store, tmp_path, monkeypatch):
    monkeypatch.setattr(loop.Loop, "fit", lambda self, run: None)
    config = octjax.load_config("tc:smoke", {"epochs": 4})
    patients = 0
    for _, scans in store.scans[store.scans["split"] == "train"].groupby("patient_id"):
        gaps = np.concatenate(
            [np.subtract.outer(*[eye.to_numpy()] * 2).ravel() for _, eye in scans.groupby("eye")["day"]]
        )
        patients += ((gaps >= 30) & (gaps <= 360)).any()
    assert octjax.pretrain(config, store, tmp_path).record["steps"] == 4 * 25 * patients / config.batch_size
    assert config.steps is None


def test_metadata_enhanced_training_without_eye_or_time_names_the_rule(store, tmp_path):
    bare = replace(store, scans=store.scans.assign(eye=None, day=np.nan))
    with pytest.raises(InputError, match=r"an eye .* or a time .*--config.pairs.rule=same_patient"):
        octjax.pretrain("byol_me:smoke", bare, tmp_path / "run")
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--config=simclr:smoke", "--config.bach_size=8"], "Did you mean batch_size?"),
        (["--config=simclr:smoke", "--config.learning_rate=1"], "Did you mean optimizer.learning_rate?"),
        (["--config=simclr:smoke", "--config.steps=many"], "config.steps takes"),
        (["--config=simclr:smoke", "--config.batch_size=6"], "4 devices cannot share"),
        (["--config=simclr:smoke", "--config.batch_size=none"], "batch_size must be at least 2"),
        (["--config=simclr:smoke", "--config.objective.temperature=0"], "temperature must be above 0"),
        (["--config=simclr:smoke", "--config.views.size=16"], "a height and a width"),
        (["--config=simclr:smoke", "--config.encoder.architecture=resnet7"], "resnet18"),
        (["--config=simclr:smoke", "--config.pairs.rule=same"], "Unknown pairing rule"),
        (["--config=simclr:smoke", "--steps=3"], "--config.KEY=VALUE"),
        (["--config=tc:smoke", "--config.batch_size=128"], "one pair per patient"),
        (["--config=simclr:smoke", "--config.method=byol"], "does not suit the method byol"),
        (["--config=simclr:tiny"], "Unknown size"),
        (["--config=simcl"], "simclr_me"),
    ],
)
def test_bad_input_exits_2_with_a_remedy_and_writes_nothing(flags, message, store, tmp_path, capsys):
    assert pretrain_command(store, tmp_path / "run", *flags) == 2
    assert message in capsys.readouterr().err and not (tmp_path / "run").exists()
