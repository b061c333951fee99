"""Measures what the input check rejects, of real scans and of junk, and whether it shows who it learnt from.

    python benchmarks/experiments/junk.py --scans STORE STORE --photographs STORE... --split test --json FILE

A check is fitted to each store of B-scans, and to the first store of photographs. It is also fitted to 30 of
those patients alone. All stores need one --size. Photographs are fundus photographs, and `everyday` has the
pictures that come with scikit-image. Documents, blinks and noise are simulated; a blink is a dim trace of a
real scan, under noise.

Membership is the AUROC with which a scan's textures tell the check's own patients from the store's other
patients. `span` is the federation's test, of how much lies within the stored directions. `mean` is a stronger
one, by someone who has the other patients' scans and so knows how textures vary.
"""

import argparse
import json
from pathlib import Path

import numpy as np
import pandas as pd
import skimage.data
from PIL import Image, ImageDraw, ImageFont
from sklearn.covariance import LedoitWolf
from sklearn.metrics import roc_auc_score

import octjax
from octjax.inference.input_check import InputCheck, batches_of_textures, thumbnail
from octjax.storage.store import Store
from octjax.training.tasks.input_fitting import fit_input_check

FEW = 30


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--scans", nargs=2, required=True, metavar="STORE", help="of two makers")
    parser.add_argument("--photographs", nargs="+", required=True, metavar="STORE")
    parser.add_argument("--split", choices=("val", "test"), default="val")
    parser.add_argument("--json", type=Path, metavar="FILE")
    arguments, rng = parser.parse_args(), np.random.default_rng(1)
    stores = {Path(x).name: octjax.open_store(x) for x in [*arguments.scans, *arguments.photographs]}
    pictures = {name: x.images[rows_of(x, arguments.split)] for name, x in stores.items()}
    for name in list(stores)[:2]:
        scans = pictures[name]
        pictures |= {f"{name} mirrored": scans[:, :, ::-1], f"{name} upside down": scans[:, ::-1]}
        pictures |= {f"{name} turned": np.rot90(scans, axes=(1, 2)), f"{name} negative": 255 - scans}
        noise = rng.normal(rng.uniform(3, 40, (len(scans), 1, 1, 1)), 8, scans.shape)
        pictures[f"{name} blinks"] = (0.05 * scans + noise).clip(0, 255).astype(np.uint8)
    files = sorted(Path(skimage.data.data_dir).glob("*.[pj][np]g"))
    pictures["everyday"] = [np.asarray(Image.open(file).convert("RGB")) for file in files]
    pictures["documents"] = [document(rng) for _ in range(50)]
    pictures["noise"] = [rng.integers(top, size=scans.shape[1:], dtype=np.uint8) for top in range(60, 256, 4)]

    rejected, unfamiliar, membership = {}, {}, {}
    for name, store in list(stores.items())[:3]:
        train, patients = rows_of(store, "train"), store.scans["patient_id"]
        few = train[patients[train].isin(rng.permutation(patients[train].unique())[:FEW])]
        for title, rows in {name: (train, rows_of(store, "val")), f"{FEW} of {name}": (few, few[:0])}.items():
            check = fit_input_check(store, *rows)
            assert check
            found = {kind: check(scans) for kind, scans in pictures.items()}
            rejected[title] = {kind: round(np.mean(x > 1), 3) for kind, x in found.items()}
            unfamiliar[title] = {kind: round(np.mean(found[kind] == 1), 3) for kind in stores}
            members, others = (
                rows[0],
                np.setdiff1d(rows_of(store, "train", "val", "test"), np.concatenate(rows)),
            )
            membership[title] = told_apart(check, store, members, others)
    counts = {kind: len(scans) for kind, scans in pictures.items()}
    report = {"rejected": rejected, "unfamiliar": unfamiliar, "membership": membership}
    print(*(f"{title}\n{pd.DataFrame(table).to_string()}" for title, table in report.items()), sep="\n\n")
    if arguments.json:
        report = {"split": arguments.split, "pictures": counts} | report
        arguments.json.write_text(json.dumps(report, indent=2) + "\n")


def rows_of(store: Store, *splits: str) -> np.ndarray:
    return np.flatnonzero(store.scans["split"].isin(splits))


def document(rng: np.random.Generator) -> np.ndarray:
    page, size = Image.new("L", (850, 1100), int(rng.integers(200, 256))), int(rng.integers(12, 30))
    for top in range(60, rng.integers(300, 1050), 2 * size):
        words = ("".join(rng.choice(list("aeioudlmnrst"), rng.integers(2, 9))) for _ in range(12))
        ImageDraw.Draw(page).text((60, top), " ".join(words), 20, ImageFont.load_default(size))
    return np.asarray(page)


def told_apart(check: InputCheck, store: Store, members: np.ndarray, others: np.ndarray) -> dict[str, float]:
    """Half of the other patients are what the attacker knows, and the rest are told from the members."""
    known = store.scans["patient_id"][others].factorize()[0] % 2 == 0
    tested = np.r_[members, others[~known]]
    reference, textures = (
        np.concatenate([*batches_of_textures(map(thumbnail, store.images[x]))])
        for x in (others[known], tested)
    )
    z, usual = (textures - check.mean) / check.std, LedoitWolf().fit((reference - check.mean) / check.std)
    scores = {
        "span": np.square(z @ np.linalg.qr(check.directions)[0]).sum(axis=1) / np.square(z).sum(axis=1),
        "distance": -check.distances(textures),
        "mean": -z @ usual.precision_ @ usual.location_,
    }
    return {name: round(roc_auc_score(np.isin(tested, members), x), 3) for name, x in scores.items()}


if __name__ == "__main__":
    main()
