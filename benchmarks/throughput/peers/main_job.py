"""The peer of `benchmarks/main_job.py`. `python -m throughput.peers.main_job FOLDER` does the job in it."""

import json
import math
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
import torch.nn.functional as F
from PIL import Image
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score
from sklearn.preprocessing import StandardScaler
from threadpoolctl import threadpool_limits
from torch import Tensor

from throughput.peers import adapting
from throughput.peers.systems import open_device
from throughput.peers.views import BatchedViews

SIZES, DRAWS = (20, 30, 70, 100, 200, 500), 5
EMBEDDED_TOGETHER = {"cpu": 8, "gpu": 256}


def run(job: dict[str, Any], table: pd.DataFrame) -> dict[str, Any]:
    clock, device = {"": time.perf_counter()}, open_device(job["platform"], "float32")
    # As octjax does, it trains in bfloat16 where the processor has it, and embeds in float32.
    half = (
        torch.cuda.is_bf16_supported(False)
        if device.type == "cuda"
        else torch.cpu._is_avx512_bf16_supported()
    )
    autocast = torch.autocast(device.type, torch.bfloat16, enabled=half)
    torch.manual_seed(job["seed"])

    def read(path: str) -> np.ndarray:
        return np.asarray(
            Image.open(path).convert("L").resize(job["scan_size"][::-1], Image.Resampling.BILINEAR)
        )

    with ThreadPoolExecutor() as threads:
        scans = torch.from_numpy(np.stack(list(threads.map(read, table["path"])))).to(device)
    clock["read"] = time.perf_counter()

    model, train = adapting.Adapted(job, device), np.flatnonzero(table["split"] == "train")
    patients = pd.factorize(table["patient_id"])[0][train]
    adapting.train(model, scans[train], patients, job, autocast)
    clock["train"] = time.perf_counter()
    with torch.no_grad():
        features = embed(model, scans, train, patients, job, autocast)
    clock["embed"] = time.perf_counter()
    with threadpool_limits(1):  # such small fits are slower on more threads
        auroc = {name: probes(x.cpu().numpy(), table) for name, x in features.items()}
    clock["probes"] = time.perf_counter()
    stages = dict(zip(list(clock)[1:], np.diff(list(clock.values())).round(1).tolist(), strict=True))
    return {"stages": stages, "auroc": auroc}


def embed(
    model: adapting.Adapted,
    scans: Tensor,
    train: np.ndarray,
    patients: np.ndarray,
    job: dict[str, Any],
    autocast: torch.autocast,
) -> dict[str, Tensor]:
    """Each scan is embedded once, for the readout and the probes, and for both encoders."""
    settings, patch, rng = job["readout"], model.start.config.patch_size, np.random.default_rng(job["seed"])
    largest, together = settings["largest_size"] or (math.inf, math.inf), EMBEDDED_TOGETHER[job["platform"]]
    size = [
        min(round(side / patch) * patch, most) for side, most in zip(scans.shape[1:], largest, strict=True)
    ]
    of_start, statistics = [], []
    for batch in scans.split(together):
        trunk = model.trunk(F.interpolate(batch[:, None] / 255, size, mode="bilinear", antialias=True))
        of_start.append(model.pooled(trunk, adapted=False))
        statistics.append(model.statistics(trunk))
    plain = torch.cat(statistics)

    anchors = rng.permutation(len(train))[: settings["scans"]]
    paired, viewed = (
        adapting.partners(patients, rng)[anchors],
        anchors[: math.ceil(settings["viewed"] * len(anchors))],
    )
    views, of_views = BatchedViews(job["views"] | {"size": size}, scans.shape[1:]).to(scans.device), []
    for batch in scans[train[viewed]].split(together):
        images = views(batch)
        with autocast:
            of_views.append(model.statistics(model.trunk(images)))
    by_view = (torch.cat(of_views) - plain[train[viewed]]) * math.sqrt(len(anchors) / len(viewed))
    differences = torch.cat([by_view, plain[train[paired]] - plain[train[anchors]]])
    adapted = adapting.whiten(plain, plain[train[anchors]], differences, settings)
    return {"adapted": adapted, "start": torch.cat(of_start)}


def probes(features: np.ndarray, table: pd.DataFrame) -> dict[int, float]:
    """Returns the test AUROC by number of labels, as a mean over classes and over draws of the labels."""
    labels, known = table["label"].to_numpy(str), table["label"].notna()
    train, test = (np.flatnonzero(known & (table["split"] == split)) for split in ("train", "test"))
    features, scores = StandardScaler().fit(features[train]).transform(features), {}
    for size in [*(size for size in SIZES if size < len(train)), len(train)]:
        found = []
        for draw in range(DRAWS if size < len(train) else 1):
            shuffled = pd.Series(labels[train], train).sample(frac=1, random_state=draw)
            rank, count = shuffled.groupby(shuffled).cumcount(), shuffled.map(shuffled.value_counts())
            rows = ((rank + 0.5) / count * (rank > 0)).sort_values(kind="stable").index[:size]
            probe = LogisticRegression(max_iter=1_000).fit(features[rows], labels[rows])
            risks = zip(probe.classes_, probe.predict_proba(features[test]).T, strict=True)
            found += [roc_auc_score(labels[test] == name, x) for name, x in risks if name in labels[test]]
        scores[size] = float(np.mean(found))
    return scores


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    answer = run(json.loads((folder / "job.json").read_text()), pd.read_csv(folder / "scans.csv", dtype=str))
    (folder / "answer.json").write_text(json.dumps(answer))
