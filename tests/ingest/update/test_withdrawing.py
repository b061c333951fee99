"""`prepare STORE --withdraw` and `--splits-from`, and what follows for the feature cache and for runs."""

import hashlib
import json
import shlex
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from causes import refused, warned

import octjax
from octjax import InputError
from octjax.errors import OctjaxWarning
from octjax.inference.feature_cache import FeatureCache
from octjax.ingest.update import blocklist
from octjax.storage.learnt_from import identities
from octjax.storage.resume import claim

ENCODER = SimpleNamespace(
    fingerprint="means", network=SimpleNamespace(variants=()), embed=lambda images: images.mean(axis=(1, 2))
)
CACHE = Path("cache/octjax/features")


def withdraw(*patients, path="store"):
    return octjax.prepare(path, withdraw=patients)


def test_nothing_of_a_patient_stays_in_any_file(visits, files):
    table = visits("zelda-1", "zelda-1", "zora", "zita", group_id=["", "", "zelda-1", ""])
    bad = pd.DataFrame(
        {"path": ["accession-77.png", "other.png", "zelda-1.png"], "patient_id": ["zelda-1", "zita", ""]}
    )
    pd.concat([table, bad]).to_csv("with zelda-1.csv", index=False)
    before = octjax.prepare("with zelda-1.csv", "store", (8, 8), skip_bad=True)
    traces = [b"zelda", b"accession", before.images[0].tobytes(), before.scans["pixel_hash"][0].encode()]
    Path("store/.scans.parquet.partial").write_text("zelda-1")

    store = withdraw("zelda-1")
    kept = b"".join([*files().values(), store.scans.to_csv().encode()])
    assert [trace for trace in traces if trace in kept] == []
    assert store.scans["patient_id"].tolist() == ["zora", "zita"]
    assert store.history[0]["change"] == "Withdrew 1 patients, with 2 scans."
    np.testing.assert_array_equal(store.images, before.images[2:])
    twin = octjax.prepare("store", add=visits("zoe", group_id="zelda-1")).scans
    assert twin["group_id"][2] == twin["group_id"][0] != "zelda-1"


def test_the_skipped_rows_of_others_stay(visits):
    table = visits("anna", "bert", "cleo", "dora")
    Path("0.png").unlink()
    Path("1.png").unlink()
    octjax.prepare(table, "store", (8, 8), skip_bad=True)
    (line,) = withdraw("anna").record["skipped"]
    assert "'1.png' is missing" in line


def test_an_unknown_id_withdraws_nobody(visits, files):
    octjax.prepare(visits("007", "8"), "store", (8, 8))
    before = files()
    with refused("unknown-patient", "patient '7'", "'007'"):
        withdraw("8", 7)
    with refused("empty-store"):
        withdraw("8", "007")
    assert files() == before
    assert len(withdraw(8)) == len(withdraw(8).history) == 1


@pytest.mark.parametrize("carried", [False, True])
def test_a_withdrawn_patient_is_kept_out_under_any_id(carried, visits, prepare):
    table = visits("007", "a", "b")
    octjax.prepare(table, "store", (8, 8))
    withdraw("007")

    def patients(source, **options):
        source = pd.concat([table[1:], source])
        if carried:
            store = prepare(source, splits_from="store", size=(4, 4), **options)
        else:
            store = octjax.prepare("store", add=source, **options)
        assert len(store.images) == len(store)
        return store.scans["patient_id"].tolist()

    Path("0.png").rename("renamed.png")
    with warned("withdrawn", "2 scans of 1 patients"):
        assert patients(pd.concat([table[:1], visits("007")])) == ["a", "b"]
    with refused("similar-ids", "withdrawn patients: '7'", "--similar-ids"):
        patients(visits("7"))
    assert patients(visits("7"), similar_ids="same") == ["a", "b"]
    returning = pd.concat([table[:1].assign(path="renamed.png", patient_id="x"), visits("x", "c")])
    with pytest.warns(OctjaxWarning, match=r"Left out 2 scans, as 1 .*'renamed.png' \(patient 'x'\)"):
        assert patients(returning) == ["a", "b", "c"]
    assert patients(visits("7"), similar_ids="different")[-1] == "7"


def test_withdrawals_pass_to_a_new_store(trio, prepare):
    withdraw("anna")
    carried = prepare(trio, splits_from="store")
    assert len(octjax.prepare(carried, add=trio)) == 2
    assert len(octjax.prepare(trio, "store", (4, 4), splits_from="store", overwrite=True)) == 2


@pytest.mark.parametrize("damaged", [None, "images.npy", "scans.parquet"])
def test_overwriting_a_store_keeps_its_withdrawals(damaged, trio, visits, files):
    withdraw("anna")
    if damaged:
        Path("store", damaged).write_bytes(b"")
    again = pd.concat([trio, visits("anna", "dora", group_id="anna"), trio[:1].assign(patient_id="x")])
    for size in (4, 4), (8, 8):
        with warned("withdrawn", "2 scans of 1 patients"):
            store = octjax.prepare(again, "store", size, overwrite=True, split="1/0/0")
        assert store.scans["patient_id"].tolist() == ["bert", "cleo", "dora"] and len(store.images[:]) == 3
        assert b"anna" not in b"".join([*files().values(), store.scans.to_csv().encode()])
    assert len(octjax.prepare("store", add=visits("anna"))) == 3


def test_a_store_whose_withdrawals_cannot_be_read_is_not_overwritten(trio, files):
    withdraw("anna")
    Path("store/store.json").write_bytes(Path("store/store.json").read_bytes()[:-10])
    before = files()
    with refused("damaged-blocklist", "--out"):
        octjax.prepare(trio, "store", (8, 8), overwrite=True)
    assert files() == before


def test_the_withdrawals_of_a_replaced_store_join_those_of_the_carried_one(trio, visits):
    shutil.copytree("store", "other")
    withdraw("anna")
    withdraw("bert", path="other")
    octjax.prepare(trio, "store", (8, 8), overwrite=True, splits_from="other")
    store = octjax.prepare("store", add=visits("anna", "bert", "dora"))
    assert store.scans["patient_id"].tolist() == ["cleo", "dora"]


@pytest.mark.parametrize(("first", "then"), [(None, "per-site"), ("per-site", None)])
def test_a_withdrawal_holds_when_patients_are_numbered_otherwise(first, then, visits):
    octjax.prepare(visits("1", "2", site="north"), "store", (8, 8), patient_ids=first)
    withdraw("north/2" if first else "2")
    octjax.prepare(visits("1", "2", site="north"), "store", (8, 8), patient_ids=then, overwrite=True)
    assert len(octjax.prepare("store", add=visits("2", site="north"))) == 1


def traces_of(patient, folder, source):
    """Returns which of an id's, a file's and a folder's quick digests a store has, even in part."""
    texts = [f"withdrawn {patient}", f"withdrawn {patient}-0.png", str(source.resolve())]
    store = octjax.open_store(folder)
    held = json.dumps([store.record, store.history]) + store.scans.to_csv()
    return [hashlib.sha256(text.encode()).hexdigest()[:12] in held for text in texts]


def test_a_withdrawn_id_is_slow_to_try_and_a_copy_still_keeps_it_out(visits, picture):
    octjax.prepare(visits("4100008", group_id="4100007", like="4100007-0.png"), "store", (8, 8))
    picture("4100007/4100007-0.png")
    own = pd.DataFrame({"path": ["4100007-0.png"], "patient_id": "4100007"})
    octjax.prepare("store", add=own, root="4100007")
    assert traces_of("4100007", "store", Path("4100007")) == [False, False, True]
    [digest] = withdraw("4100007").record["withdrawn"]["ids"]
    assert not any(traces_of("4100007", "store", Path("4100007")))
    salt, quick = digest.partition(":")[0], hashlib.sha256(b"withdrawn 4100007").hexdigest()[:32]
    slow = hashlib.scrypt(quick.encode(), salt=salt.encode(), n=2**14, r=8, p=1, dklen=16)
    assert digest == f"{salt}:{slow.hex()}"
    assert len(octjax.prepare(shutil.copytree("store", "copy"), add=visits("4100007"))) == 1


def test_only_ids_that_the_store_lacks_are_tried(trio, visits):
    octjax.prepare("store", add=(many := visits(*map(str, range(30)))))
    withdraw("anna")
    blocklist._scrypt.cache_clear()
    octjax.prepare("store", add=pd.concat([many, visits("dora")]))
    assert blocklist._scrypt.cache_info().misses < 10


@pytest.mark.parametrize("change", ["withdraw", "labels", "add", "overwrite", "splits_from"])
def test_any_change_makes_the_digests_of_format_1_slow_and_they_still_hold(change, visits, picture):
    shutil.copytree(Path(__file__).parents[2] / "fixtures" / "second_release" / "store", "store")
    assert traces_of("4100007", "store", Path())[:2] == [True, True]
    Path("ehr.csv").write_text("patient_id,note\n4100001,seen")
    new = visits("4100007", "4100008", site="A", group_id="4100007", like="4100007-0.png")
    if change in ("overwrite", "splits_from"):
        carried = "store" if change == "splits_from" else None
        octjax.prepare(new, "store", (16, 16), overwrite=True, splits_from=carried)
    else:
        octjax.prepare("store", **{change: {"withdraw": "4100007", "labels": "ehr.csv", "add": new}[change]})
    assert not any(traces_of("4100007", "store", Path()))
    store = octjax.prepare(
        "store", add=visits("4100007", "twin", site="A", group_id="4100007", like="4100007-0.png")
    )
    twins = store.scans[store.scans["patient_id"].isin(["4100007", "4100008", "twin"])]
    assert set(twins["patient_id"]) == {"4100008", "twin"} and twins["group_id"].nunique() == 1
    assert store.record["format_version"] == 2 and "4100007" not in store.scans.to_csv()


def test_pixels_that_stay_under_another_id_are_pointed_out(trio, visits):
    octjax.prepare("store", add=visits("dora", twin="anna").assign(path="0.png"))
    with (
        warned("identical-pixels", "'dora'"),
        pytest.warns(OctjaxWarning, match=r'a withdrawn id in their "twin" \(1 scans'),
    ):
        assert withdraw("anna").scans["group_id"].tolist() == ["bert", "cleo", "dora"]


def test_splits_are_carried_to_another_size_by_id_or_by_pixels(visits, cli, prepare):
    table = visits(*"abcdefghij")
    first = octjax.prepare(table, "store", (8, 8), split="40/30/30", seed=3, cohort="macula")
    pd.concat([table, visits(*"klmnopqrst")]).to_csv("all.csv", index=False)
    assert cli("prepare all.csv --out small --size 4x4 --splits-from store").code == 0
    small = octjax.open_store("small")
    assert small.scans["split"][:10].equals(first.scans["split"]) and small.cohort == "macula"
    assert small.scans["split"].value_counts().to_dict() == {"train": 8, "val": 6, "test": 6}
    renamed = prepare(table.assign(patient_id=range(10)), size=(4, 4), splits_from=first)
    assert renamed.scans["split"].equals(first.scans["split"])
    with warned("ignored-splits"):
        assert prepare(table.assign(split="train"), splits_from=first).fingerprint == first.fingerprint
    with pytest.raises(InputError, match="No patient of the source was recognised"):
        prepare(visits("z"), splits_from=first)
    assert len(prepare(visits("z"), splits_from=first, accept="new-patients")) == 1


def test_splits_are_carried_to_ids_per_site(visits, prepare):
    octjax.prepare(visits("1", "2", "3", site="north", split=["test", "val", "train"]), "store", (8, 8))
    withdraw("3")
    scans = prepare(visits("1", "2", "3", site="north"), splits_from="store", patient_ids="per-site").scans
    assert scans[["patient_id", "split"]].to_numpy().tolist() == [["north/1", "test"], ["north/2", "val"]]


def test_cached_features_go_too_even_from_before_the_store_grew_and_moved(trio, visits, prepare):
    FeatureCache(prepare(visits("other")), None).plain(ENCODER)
    (CACHE / f"{'0' * 32}.npy").write_bytes(b"of the first release")
    others = set(CACHE.iterdir())
    FeatureCache(octjax.open_store("store"), None).plain(ENCODER)
    (ours,) = set(CACHE.iterdir()) - others
    shutil.copy(ours, CACHE / f".{ours.name}.0a1b2c3d.partial")
    FeatureCache(octjax.prepare("store", add=visits("dora")), None).plain(ENCODER)
    FeatureCache(octjax.prepare(trio, "store", (4, 4), overwrite=True), None).plain(ENCODER)
    assert len(set(CACHE.iterdir()) - others) == 4
    with pytest.warns(
        OctjaxWarning, match=rf"left 1 files in .*--config\.cache.*start with {ours.name[:12]}"
    ):
        withdraw("anna", path=Path("store").rename("moved"))
    assert set(CACHE.iterdir()) == others


def test_a_job_that_was_running_caches_nothing_of_the_withdrawn(trio):
    cache = FeatureCache(octjax.open_store("store"), None)
    withdraw("anna")
    assert len(cache.plain(ENCODER)) == 3 and not list(CACHE.iterdir())


def test_a_cache_that_cannot_be_written_only_warns(trio):
    store = octjax.open_store("store")
    with warned("no-cache", "0.png/features"):
        features = FeatureCache(store, "0.png/features").plain(ENCODER)
    np.testing.assert_array_equal(features, store.images.mean(axis=(1, 2)))


def start(name, rows, **config):
    store = octjax.open_store("store")
    with claim(Path(name), {"kind": "pretraining", **config}, store, identities(store, rows), {}) as run:
        (run.path / run.RESULTS).touch()


def test_the_command_that_it_gives_finds_the_runs(visits, cli):
    patient = "o'brien;$x"
    octjax.prepare(visits(patient, "bert"), "store", (8, 8))
    start("runs/with", [0, 1])
    start("runs/without", [1])
    start("runs/tested", [1])
    Path("runs/tested/predictions.csv").write_text(f"risk,patient_id\n0.5,{patient}")
    Path("runs/without/predictions.csv").write_text("risk,patient_id\n0.5,bert")
    (command,) = [
        line for line in cli(f"prepare store --withdraw {patient}").err.splitlines() if "python" in line[:9]
    ]
    found = subprocess.run([sys.executable, *shlex.split(command)[1:]], capture_output=True, text=True)
    assert sorted(found.stdout.split()) == ["runs/tested", "runs/with"]


def test_a_run_resumes_from_the_same_weights_in_another_place(trio):
    start("run", [0], start_from="/old/encoder", start_digest="same")
    start("run", [0], start_from="/new/encoder", start_digest="same")
    with pytest.raises(InputError, match=r"config\.start_from"):
        start("run", [0], start_from="/another/encoder", start_digest="other")


def test_a_run_that_cannot_resume_says_what_changed(trio, visits):
    Path("ehr.csv").write_text("patient_id,grade\nanna,5")
    octjax.prepare("store", add=visits("dora"))
    start("run", slice(None), labels_digest="then")
    octjax.prepare("store", labels="ehr.csv", overwrite=True)
    with pytest.raises(
        InputError, match=r'run began\.\n  [\d-]+: Changed the labels "grade" \(1 corrected\)\.\nUndo'
    ):
        start("run", slice(None), labels_digest="now")
    octjax.prepare("store", add=visits("emil", "emil"))
    withdraw("anna")
    with pytest.raises(InputError, match=r"(?s)Added 2 scans.*Withdrew 1 .*4 patients \(1 now gone, 1 new\)"):
        start("run", slice(None), labels_digest="then")
