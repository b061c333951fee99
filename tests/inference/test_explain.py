"""Heat maps add up to the logit and lie over what caused it. The pages show errors and similar scans."""

from dataclasses import replace

import jax
import numpy as np
import pandas as pd
import pytest
from causes import refused
from scipy.special import expit
from sklearn.metrics.pairwise import cosine_similarity

import octjax
from octjax.augment import Preprocessing
from octjax.evaluation.explain.activation_maps import activation_maps
from octjax.evaluation.explain.explanations import worst_errors
from octjax.inference.encoder import Encoder
from octjax.inference.labels import Probe
from octjax.inference.load import load_model
from octjax.networks.architectures import build_network
from octjax.networks.backbone import Backbone

pytestmark = pytest.mark.filterwarnings("ignore::octjax.errors.OctjaxWarning")
RENAMES = {"NORMAL": "healthy", "CNV": "wet"}


@pytest.fixture(scope="module")
def explained(model, home, away, tmp_path_factory):
    out = tmp_path_factory.mktemp("explained") / "pages"
    return out, octjax.explain(model, away, out, rename_class=RENAMES, similar_from=home)


def rebuilt(model, architecture, preprocessing, low):
    """The model with another network, whose weights and head are drawn from `low` to 0.5."""
    network, rng = build_network(architecture), np.random.default_rng(0)
    shapes = jax.eval_shape(network.init, jax.random.key(0), np.zeros((1, *preprocessing.size, 1), "float32"))

    def fill(path, x):
        return (rng.uniform(low, 0.5, x.shape) + (path[-1].key in ("scale", "var"))).astype(x.dtype)

    encoder = Encoder(network, preprocessing, 1, {"encoder": jax.tree.map_with_path(fill, shapes)})
    probe = Probe(rng.uniform(low, 0.5, (encoder.feature_count, 1)), np.array([0.3]))
    model = load_model(model)
    return replace(model, encoder=encoder, head=replace(model.head, probe=probe), statistics=None)


def test_each_saved_map_adds_up_to_the_logit_behind_the_risk_that_predict_gives(explained, model, away):
    saved, calibration = (
        np.load(explained[0] / "maps.npz"),
        load_model(model).head.calibration,
    )
    logits, predicted = saved["maps"].sum(axis=(1, 2)) + saved["constant"], octjax.predict(model, away)
    risks = expit(calibration.slope * logits + calibration.offset)
    np.testing.assert_allclose(risks, predicted["disease=:healthy risk"], atol=1e-4)
    assert list(saved["path"]) == list(predicted["path"]) and np.ptp(saved["constant"]) == 0


def test_the_maps_of_a_vit_with_a_class_token_add_up_to_its_logits(model, home):
    model, images = rebuilt(model, "vit_tiny", Preprocessing((16, 24)), low=-0.5), home.images[:3]
    found = activation_maps(model, images)
    logits = model.head.probe(model.encoder.embed(images))[:, 0]
    np.testing.assert_allclose(found.maps.sum(axis=(1, 2)) + found.constant, logits, atol=1e-5)


def test_a_map_lies_over_its_cause_after_a_crop_and_a_resize(model):
    model = rebuilt(model, "resnet_tiny", Preprocessing((64, 64), crop=(0.5, 0.8)), low=0.0)
    image = np.zeros((1, 96, 160, 1), np.uint8)
    image[0, 38:43, 98:103] = 255
    found = activation_maps(model, np.concatenate([image, 0 * image]))
    heat = found.on_scan(0) - found.on_scan(1)
    centre = [(places * heat).sum() / heat.sum() for places in np.indices(heat.shape)]
    assert centre == pytest.approx([40, 100], abs=1)
    assert found.rows.seen == range(24, 72) and not found.on_scan(0)[:, :16].any()


def test_a_backbone_whose_parts_do_not_add_up_gets_no_map(model, home, monkeypatch):
    model = rebuilt(model, "vit_tiny", Preprocessing((8, 16)), low=-0.5)
    monkeypatch.setattr(type(model.encoder.network), "pooled_parts", Backbone.pooled_parts)
    with refused("untrue-map"):
        activation_maps(model, home.images[:1])


def test_of_several_classes_it_maps_the_predicted_one_and_ranks_errors_by_the_true_ones_risk(
    evaluation, home, tmp_path
):
    table = octjax.explain(evaluation, home, tmp_path / "pages", task="disease")
    assert table["map_of"].equals(table["predicted"]) and table["map_of"].nunique() == 3
    np.testing.assert_allclose(table["map_sum"] + table["constant"], table["output"], atol=1e-4)
    errors = table.dropna(subset="error_rank").sort_values("error_rank")
    assert set(errors.index) == set(np.flatnonzero(table["predicted"] != home.scans["disease"]))
    risks = [row[f"risk of {row['truth']}"] for _, row in errors.iterrows()]
    assert len(risks) > 3 and risks == sorted(risks)
    patients = home.scans.set_index("path")["patient_id"]
    for rank in 1, 2, 3:
        assert (patients[table[f"similar {rank} path"]].to_numpy() != table["patient_id"]).all()


def test_a_few_misses_are_shown_among_many_false_alarms():
    table = pd.DataFrame({"truth": ["healthy"] * 99 + ["ill", "ill"], "error_rank": [*range(1, 101), None]})
    assert list(worst_errors(table, by_class=True)) == [0, 99, *range(1, 23)]


def test_similar_scans_are_the_nearest_by_cosine_and_keep_their_own_labels(explained, model, home, away):
    known, features = (load_model(model).encoder.embed(one.images) for one in (home, away))
    cosines = cosine_similarity(features - known.mean(axis=0), known - known.mean(axis=0))
    table, rows = explained[1], pd.Index(home.scans["path"]).get_indexer(explained[1]["similar 2 path"])
    np.testing.assert_allclose(cosines[np.arange(len(away)), rows], np.sort(cosines)[:, -2], atol=1e-5)
    assert list(table["similar 2 label"]) == list(home.scans["disease"][rows])
    assert set(zip(table["label"], table["truth"], strict=True)) == {
        ("NORMAL", "healthy"),
        ("dry", "dry, wet"),
        ("CNV", "dry, wet"),
    }


def test_every_page_says_that_it_shows_scans_and_every_picture_is_there(explained):
    pages = [page.read_text("utf-8") for page in explained[0].glob("*.html")]
    pictures = {part.partition('"')[0] for page in pages for part in page.split('<img src="')[1:]}
    assert len(pages) == 5 and all("show scans and name patients" in page for page in pages)
    assert pictures == {path.relative_to(explained[0]).as_posix() for path in explained[0].rglob("*.png")}


def test_it_takes_a_bare_picture_keeps_its_name_as_text_and_spares_other_files(model, away, cli, tmp_path):
    (picture := tmp_path / "=<b>.png").write_bytes((away.path.parent / away.scans["path"][0]).read_bytes())
    command = f"explain --model {model} --data {picture} --out {tmp_path}/pages"
    assert cli(command).code == 0
    assert "=&lt;b&gt;.png" in (tmp_path / "pages" / "page-1.html").read_text("utf-8")
    assert pd.read_csv(tmp_path / "pages" / "explanations.csv")["path"][0] == "'=<b>.png"
    assert "--overwrite" in cli(command).err and cli(f"{command} --overwrite").code == 0
    (notes := tmp_path / "pages" / "notes.txt").touch()
    assert cli(f"{command} --overwrite").code == 2 and notes.exists()


def test_classes_that_the_model_does_not_know_are_counted(model, away, tmp_path):
    few = replace(away, scans=away.scans.head(6), images=away.images[:6])
    with pytest.warns(octjax.errors.OctjaxWarning, match=r"4 of 6 labelled.*CNV \(2\), NORMAL \(2\)"):
        assert octjax.explain(model, few, tmp_path / "pages")["truth"].count() == 2
