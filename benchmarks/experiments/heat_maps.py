"""Do the heat maps of `explain` lie on lesions? The share of each map inside outlines that others drew.

    python benchmarks/experiments/heat_maps.py --data STORE --label LABEL --lesions FOLDER \
        --workdir DIR --json FILE --encoder NAME=ENCODER,UNTRAINED...

A probe is fitted to each encoder, and to its untrained twin, on the store. The folder has a manifest.csv with
`path`, `mask_path` and `group_id`; none of its patients may be in the store. The share is that of a map's
positive part, which speaks for disease. It is set against a flat map (the outlines' share of the scan), the
same map on the outlines of other patients (which rewards only knowing where lesions tend to be), and the
untrained twin's map. Intervals are from a bootstrap over patients, and differences are paired. The
folder's patients are split as `prepare` splits them, and those in `val` are scored only with --tuning.
"""

import argparse
import json
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from PIL import Image
from scipy.interpolate import make_interp_spline

import octjax
from octjax.statistics import estimate, patient_weights
from octjax.storage.store import Store

RESAMPLES = 2_000


def heat_on_masks(folder: Path, stored: tuple[int, ...], shape: tuple[int, ...]) -> np.ndarray:
    """Returns the positive part of each map at the masks' size, with a sum of 1. Without one, it is flat."""
    with np.load(folder / "maps.npz") as saved:
        heat = saved["maps"]
        for axis, centres in enumerate([saved["row_centres"], saved["column_centres"]]):
            places = (np.arange(shape[axis]) + 0.5) * stored[axis] / shape[axis]
            heat = make_interp_spline(centres, heat, k=1, axis=axis + 1)(places.clip(*centres[[0, -1]]))
    heat = heat.clip(0).reshape(len(heat), -1) + 1e-30
    return (heat / heat.sum(axis=1, keepdims=True)).astype(np.float32)


def shares(heat: np.ndarray, masks: np.ndarray, patients: np.ndarray) -> pd.DataFrame:
    inside, others = heat @ masks.T.astype(np.float32), patients[:, None] != patients
    return pd.DataFrame(
        {
            "inside": inside.diagonal(),
            "flat": masks.mean(axis=1),
            "on_other_patients": (inside * others).sum(axis=1) / others.sum(axis=1),
            "peak_inside": masks[np.arange(len(masks)), heat.argmax(axis=1)],
        }
    )


def summarise(table: pd.DataFrame, patients: np.ndarray) -> dict[str, Any]:
    weights = patient_weights(patients, RESAMPLES, seed=0)
    baselines = "flat", "on_other_patients", "untrained"
    table = table.assign(**{f"gain_over_{name}": table["inside"] - table[name] for name in baselines})
    means = {name: estimate(x.to_numpy(float) @ weights / weights.sum(axis=0)) for name, x in table.items()}
    return {"scans": len(table), "patients": len(set(patients))} | {k: v._asdict() for k, v in means.items()}


def explained(name: str, encoder: str, lesions: Store, args: argparse.Namespace) -> tuple[Path, pd.DataFrame]:
    """Returns the folder of an encoder's maps, and their table. A folder that is there already is reused."""
    run, out = args.workdir / f"{name}-probe", args.workdir / f"{name}-maps"
    if not out.exists():
        config = octjax.load_config("label_efficiency:small", {"subsets.sizes": (), "subsets.seeds": 1})
        octjax.evaluate(config, args.data, run, encoders={name: encoder}, label=args.label)
        octjax.explain(run, lesions, out, encoder=name)
    return out, pd.read_csv(out / "explanations.csv")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--data", required=True, metavar="STORE", help="on which the probes are fitted")
    parser.add_argument("--label", required=True, help="with disease as the positive class")
    parser.add_argument("--lesions", required=True, type=Path, metavar="FOLDER")
    parser.add_argument("--encoder", required=True, nargs="+", metavar="NAME=ENCODER,UNTRAINED")
    parser.add_argument("--workdir", required=True, type=Path)
    parser.add_argument("--tuning", action="store_true", help="score the patients that are set aside for it")
    parser.add_argument("--json", type=Path)
    args = parser.parse_args()

    manifest = pd.read_csv(args.lesions / "manifest.csv", dtype="str")
    size = octjax.open_store(args.data).images.shape[1:3]
    scans, out = manifest[["path", "patient_id", "group_id"]], args.workdir / "lesions"
    lesions = octjax.prepare(scans, out, root=args.lesions, size=size, overwrite=True)
    manifest = manifest.set_index("path").loc[lesions.scans["path"]]
    masks = np.stack([np.asarray(Image.open(args.lesions / path)) > 0 for path in manifest["mask_path"]])
    shape, masks, patients = masks.shape[1:], masks.reshape(len(masks), -1), manifest["group_id"].to_numpy()
    outlined = masks.any(axis=1) & (lesions.scans["split"].eq("val").to_numpy() == args.tuning)

    rows = []
    for name, _, sources in (text.partition("=") for text in args.encoder):
        found = []
        for twin, source in zip([name, f"{name}-untrained"], sources.split(","), strict=True):
            folder, table = explained(twin, source, lesions, args)
            scores = shares(heat_on_masks(folder, size, shape)[outlined], masks[outlined], patients[outlined])
            found.append(
                scores.assign(called_diseased=table["predicted"].eq(table["map_of"])[outlined].array)
            )
        table = found[0].assign(untrained=found[1]["inside"], untrained_peak_inside=found[1]["peak_inside"])
        for label in "all", *sorted(set(manifest["label"])):
            chosen = (manifest["label"].to_numpy()[outlined] == label) | (label == "all")
            row = summarise(table[chosen], patients[outlined][chosen])
            rows.append({"encoder": name, "label": label, **row})
            print(f"{name}, {label}:", *(f"{k} {v['value']:.3f}" for k, v in row.items() if k in table))
    if args.json:
        result = {"label": args.label, "without_an_outline": int((~masks.any(axis=1)).sum()), "rows": rows}
        args.json.write_text(json.dumps(result, indent=2) + "\n")


if __name__ == "__main__":
    main()
