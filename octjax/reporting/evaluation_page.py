"""Builds the parts of the report of `evaluate` or `validate`, in the order of the page."""

from collections.abc import Mapping, Sequence
from typing import Any

import pandas as pd

from octjax.common.drawing import Styles, styles
from octjax.evaluation.scoring.comparison import CLINICAL
from octjax.evaluation.scoring.subgroups import FEWEST_IN_A_CLASS, FEWEST_PATIENTS, FEWEST_TO_SHOW
from octjax.reporting import comparisons, figures, model_tables, outside, patients, tables, tripod
from octjax.reporting.answer import answers
from octjax.reporting.forecasts import describe_forecasts
from octjax.reporting.gallery import FOLDER_WITH_SCANS, SCANS_ARE_APART, Gallery
from octjax.reporting.methods import methods
from octjax.reporting.model_figures import KINDS
from octjax.reporting.results import Evaluation, Results, distinct_repeats
from octjax.reporting.training import training_figure
from octjax.targets.kinds import target_class

_SHIFT = (
    "How far each scan's features lie from the training scans'. Without a shift the two lines would meet, "
    "and only 5% of the outside scans would lie beyond the dotted line."
)
_OF_FEATURES = {
    "distances": (
        figures.distances,
        "The distance between the features of two visits of a test eye: median and quartiles. "
        "A line at 0 would mean that each eye has collapsed to a point.",
    ),
    "displacements": (
        figures.displacements,
        "How far the forecast moves a scan's features, a line a test patient.",
    ),
}


def describe_evaluation(evaluation: Evaluation, gallery: Gallery) -> dict[str, Any]:
    summary, looks = evaluation.summary, styles(evaluation.tables["results"]["encoder"].unique())
    sections = [_task(cohorts, looks, gallery) for cohorts in evaluation.tasks]
    of_encoders = []
    for kind, (draw, caption) in _OF_FEATURES.items():
        if present := {name: data for name, data in summary["figures"].get(kind, {}).items() if data}:
            of_encoders.append(gallery.show(draw(present, looks), caption, kind))
    logs = [(one["name"], one["log"]) for one in summary["encoders"]]
    of_encoders.append(training_figure(logs, looks, gallery))
    return summary | {
        "config": evaluation.record,
        "fixed": evaluation.validation,
        "answers": answers(evaluation),
        "notes": summary.get("notes", []),
        "sections": sections,
        "fewest_in_a_group": FEWEST_PATIENTS,
        "fewest_in_a_class": FEWEST_IN_A_CLASS,
        "fewest_to_show": FEWEST_TO_SHOW,
        "methods": methods(evaluation),
        "described": _encoders(summary),
        "forecasts": describe_forecasts(logs),
        "checklist": tripod.checklist(evaluation),
        "for_the_authors": tripod.FOR_THE_AUTHORS,
        "of_encoders": list(filter(None, of_encoders)),
    }


def _task(cohorts: Sequence[Results], looks: Styles, gallery: Gallery) -> dict[str, Any]:
    first, task = cohorts[0], cohorts[0].task
    return {
        "name": task["name"],
        "positive": tables.positive_class(task),
        "note": target_class(task["kind"]).note,
        "characteristics": patients.characteristics(cohorts),
        "main": first,
        "has_rivals": len(first.by_validation) > 1,
        "is_mean": distinct_repeats(first.rows) > 1,
        "threshold": model_tables.threshold(first),
        "refitted": model_tables.refitted(cohorts),
        "scores": model_tables.scores(cohorts),
        "figures": _model_figures({results.title: results for results in cohorts}, None, gallery),
        "cohorts": [_cohort(results, first, looks, gallery) for results in cohorts],
    }


def _cohort(results: Results, inside: Results, looks: Styles, gallery: Gallery) -> dict[str, Any]:
    rows, words = results.table("results"), (results.task["name"], results.title)
    by_encoder = {name: results.of(name) for name in rows["encoder"].unique()}
    images = rows[~rows["training"].isin(CLINICAL)]
    compared = images["encoder"].nunique() > 1 or images["labels"].nunique() > 1
    curve = images["labels"].nunique() > 1 and images["value"].notna().any()
    caption = "The test score by the number of labels, with 95% bands."
    caption += " Lower is better." * (not results.metric.greater_is_better)
    shift = results.evaluation.validation.get("shift")
    return {
        "results": results,
        "flow": patients.flow(results),
        "pooling": patients.pooling(results),
        "their_classes": outside.their_classes(results),
        "verdicts": outside.verdicts(results, inside) if results.is_outside else [],
        "confusion": model_tables.confusion(results),
        "shift": shift and gallery.show(figures.shift(shift), _SHIFT, *words, "shift"),
        "layers": _layers(results, gallery),
        "classes": model_tables.classes(results),
        "subgroups": model_tables.subgroups(results),
        "covariates": comparisons.covariate_table(results),
        "covariate_words": comparisons.with_covariates(results),
        "starts": comparisons.start_table(results),
        "start_words": " ".join(comparisons.with_start(results).values()),
        "compared": compared,
        "headline": tables.headline(images),
        "efficiency": curve
        and gallery.show(figures.label_efficiency(images, looks), caption, *words, "labels"),
        "baseline": rows["baseline"].iloc[0],
        "against_baseline": tables.against_baseline(images, results.table("labels_needed")),
        "decisions": outside.decisions_by_encoder(results, inside)
        if results.is_outside and len(by_encoder) > 1
        else pd.DataFrame(),
        "curves": _model_figures(by_encoder, looks, gallery) if len(by_encoder) > 1 else [],
        "cautions": {
            name: one.model["caution"] for name, one in by_encoder.items() if one.model.get("caution")
        },
        "points": tables.points(rows),
    }


def _model_figures(by_name: Mapping[str, Results], looks: Styles | None, gallery: Gallery) -> list[Any]:
    """Draws every kind for one model's cohorts or, given their `looks`, the curves of a cohort's encoders."""
    first, shown = next(iter(by_name.values())), []
    for kind in ["curves"] if looks else KINDS:
        present = {
            name: data | {"scores": results.scores, "unit": results.tested["unit"]}
            for name, results in by_name.items()
            if (data := results.figure_data(kind).get(results.encoder))
        }
        if present:
            words = first.task["name"], *([first.title, "encoders"] if looks else []), kind
            draw, caption = KINDS[kind]
            if kind == "curves" and "sensitivity" in first.scores:
                caption += " A large dot is the model at its threshold."
            if kind == "curves" and first.evaluation.folds and not first.is_outside:
                caption += " In cross-validation, the ROC curve is a mean over the folds."
            shown.append(gallery.show(draw(present, looks or styles(by_name)), caption, *words))
    return shown


def _layers(results: Results, gallery: Gallery) -> dict[str, str] | None:
    """The page shows no scan, so the same surfaces over their scans are only saved as a file."""
    examples = results.evaluation.summary["figures"].get("layers", {}).get(results.task["name"])
    if results.is_outside or not examples:
        return None
    task, names = results.task["name"], list(examples["predicted"])
    gallery.add(figures.layers(examples, names, True), task, "surfaces", folder=FOLDER_WITH_SCANS)
    caption = f"True (blue) and predicted (orange) surfaces of evenly spaced test scans. {SCANS_ARE_APART}"
    return gallery.show(figures.layers(examples, [results.encoder], False), caption, task, "surfaces")


def _encoders(summary: dict[str, Any]) -> pd.DataFrame:
    described = pd.DataFrame(summary["encoders"]).set_index("name")
    overlap = described["overlap"]
    if "leakage" not in summary:  # the first release said "checked" even where nothing could have matched
        overlap = overlap.str.replace("^checked", "compared as said above", regex=True)
    checked = {"test patients in training": overlap.str.replace("overlap unchecked", "not checked")}
    return described[["kind", "network"]].assign(**checked)
