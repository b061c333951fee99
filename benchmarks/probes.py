"""Times a grid of linear probes against a PyTorch loop that takes the same steps on the same features.

    python benchmarks/probes.py --json FILE

Seven sizes and five seeds, on generated features: 10,000 training scans × 2,048. octjax's time includes
compilation, from an empty cache. Both end with a test AUROC, to show that they did the same work.
"""

import argparse
import json
import math
import os
import time
from pathlib import Path

import jax
import numpy as np
import torch
import torch.nn.functional as F
from sklearn.metrics import roc_auc_score

import octjax
from octjax.evaluation.probes.fitting import fit_probes
from octjax.evaluation.probes.probe_training import Problem
from octjax.storage.task import Task
from octjax.targets.labels.classification import Binary
from octjax.training.config.evaluation_spec import Settings
from octjax.training.tasks.subsets import ladder, stratified_order

HELD_OUT = 2_000  # scans for validation, and as many again for the test
SEEDS = 5
FACTORS = 64


def cohort(scans: int, features: int) -> tuple[np.ndarray, np.ndarray]:
    """Like an encoder's features: positive, correlated, and telling of the label only in part."""
    rng = np.random.default_rng(0)
    factors = rng.standard_normal((scans, FACTORS), np.float32)
    mixed = factors @ rng.standard_normal((FACTORS, features), np.float32) / FACTORS**0.5
    x = np.maximum(mixed + rng.standard_normal(mixed.shape, np.float32), 0)
    return x, (factors[:, :8].sum(axis=1) + rng.logistic(size=scans) > 1).astype(np.float32)


def pytorch_grid(
    x: np.ndarray, problems: list[Problem], steps: list[int], settings: Settings
) -> list[np.ndarray]:
    """Each probe's test logits. Features move to the device, and are standardised, once."""
    device = "cuda" if torch.cuda.is_available() else "cpu"
    features, y = torch.tensor(x, device=device), torch.tensor(problems[0].targets[0], device=device)
    if settings.standardise:
        training = features[: -2 * HELD_OUT]
        features = (features - training.mean(0)) / training.std(0, correction=0)
    return [pytorch_probe(features, y, *pair, settings) for pair in zip(problems, steps, strict=True)]


def pytorch_probe(
    x: torch.Tensor, y: torch.Tensor, problem: Problem, steps: int, settings: Settings
) -> np.ndarray:
    """Rows are gathered once, so that a batch is a slice. The heads, one a penalty, share a product."""
    size, heads = len(problem.train), len(settings.penalties)
    batch, per_epoch = min(size, settings.batch_size), math.ceil(size / settings.batch_size)
    rows = np.resize(problem.train, size + batch * (size > batch))
    train_x, train_y = x[rows], y[rows].expand(-1, heads)
    validation = slice(-2 * HELD_OUT, -HELD_OUT)
    penalties = torch.tensor(settings.penalties, device=x.device)[:, None]

    positives = float(y[problem.train].sum())
    weights = x.new_zeros(heads, x.shape[1], requires_grad=True)
    bias = x.new_full((heads,), math.log((positives + 0.5) / (size - positives + 0.5)), requires_grad=True)
    groups = [{"params": [weights]}, {"params": [bias]}]
    optimizer = torch.optim.AdamW(groups, weight_decay=settings.weight_decay, fused=True)
    scales = x.shape[1] ** -0.5 if settings.standardise else 1.0, 1.0
    total = settings.steps or per_epoch * (settings.epochs or 0)
    warmup, every, best_loss, best = round(settings.warmup * total), settings.validate_every, math.inf, None

    for step in range(steps):
        cosine = (1 + math.cos(math.pi * (step - warmup) / (total - warmup))) / 2
        for group, scale in zip(optimizer.param_groups, scales, strict=True):
            group["lr"] = scale * settings.learning_rate * ((step + 1) / warmup if step < warmup else cosine)
        batch_rows = slice(start := step * batch % size, start + batch)
        loss = (
            F.binary_cross_entropy_with_logits(
                F.linear(train_x[batch_rows], weights, bias), train_y[batch_rows]
            )
            * heads
        )
        optimizer.zero_grad()
        loss.backward()
        with torch.no_grad():
            if any(settings.penalties):
                weights.grad.addcmul_(penalties, weights)
            optimizer.step()
            for first, epochs in settings.validate_epochs:
                every = epochs * per_epoch if step + 1 >= first else every
            if (step + 1) % every == 0 or step + 1 == total:
                logits, targets = F.linear(x[validation], weights, bias), y[validation].expand(-1, heads)
                lowest, head = (
                    F.binary_cross_entropy_with_logits(logits, targets, reduction="none").mean(0).min(0)
                )
                if lowest < best_loss:
                    best_loss, best = lowest, weights[head].clone()
    return (x[-HELD_OUT:] @ best).cpu().numpy()


def compare(x: np.ndarray, y: np.ndarray, name: str) -> dict[str, object]:
    settings = Settings(**octjax.load_config("label_efficiency").probes[name])
    train, targets = np.arange(len(x) - 2 * HELD_OUT), y[None, :, None]
    orders = [
        stratified_order(train, y[train].astype(int), np.random.default_rng(seed)) for seed in range(SEEDS)
    ]
    validation = len(train) + np.arange(HELD_OUT)
    problems = [
        Problem(targets, Binary(Task("label")), order[:size], validation)
        for order in orders
        for size in ladder(len(train))
    ]

    start = time.perf_counter()
    probes = fit_probes(x[None], problems, settings, train)
    ours = [probe(x[-HELD_OUT:])[:, 0] for probe in probes]
    middle = time.perf_counter()
    theirs = pytorch_grid(x, problems, [probe.steps for probe in probes], settings)
    end = time.perf_counter()

    aurocs = np.array(
        [[roc_auc_score(y[-HELD_OUT:], logits) for logits in system] for system in (ours, theirs)]
    )
    return {
        "probe": name,
        "probes": len(probes),
        "steps": sum(probe.steps for probe in probes),
        "octjax_seconds": round(middle - start, 1),
        "torch_seconds": round(end - middle, 1),
        "speedup": round((end - middle) / (middle - start), 2),
        "mean_auroc": round(aurocs[0].mean(), 4),
        "largest_auroc_difference": float(abs(aurocs[0] - aurocs[1]).max()),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--scans", type=int, default=10_000)
    parser.add_argument("--features", type=int, default=2_048)
    parser.add_argument("--probe", nargs="+", default=["standard", "paper"], choices=["standard", "paper"])
    parser.add_argument("--json", type=Path)
    args = parser.parse_args()

    jax.config.update("jax_enable_compilation_cache", False)
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # PyTorch shares the GPU
    torch.set_flush_denormal(True)  # as XLA does
    x, y = cohort(args.scans + 2 * HELD_OUT, args.features)
    report = {
        "scans": args.scans,
        "features": args.features,
        "device": jax.devices()[0].device_kind,
        "cores": os.cpu_count(),
        "versions": {"jax": jax.__version__, "torch": torch.__version__},
        "rows": [compare(x, y, name) for name in args.probe],
    }
    print(text := json.dumps(report, indent=2))
    if args.json:
        args.json.write_text(f"{text}\n")


if __name__ == "__main__":
    main()
