"""A paper's paragraph of methods, from the settings that a run recorded."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

from octjax.evaluation.probes.cross_validation import VALIDATION_FOLDS
from octjax.evaluation.scoring.comparison import CLINICAL
from octjax.reporting.results import Evaluation, Results, distinct_repeats
from octjax.reporting.trust import unknown_patients
from octjax.reporting.wording import counted, listed, quoted
from octjax.targets.kinds import target_class


def methods(evaluation: Evaluation) -> str:
    parts = _fixed_model if evaluation.validation else _development
    outcomes = _by_task(evaluation, lambda results: results.task.get("definition", ""))
    return " ".join(filter(None, [*outcomes, *parts(evaluation), *_testing(evaluation)]))


def _fixed_model(evaluation: Evaluation) -> Iterator[str]:
    model, [cohort] = evaluation.validation["model"], evaluation.summary["cohorts"].values()
    yield (
        f"A fixed model ({model['training']}; {model['network']}) was tested on all included scans of an "
        f"outside cohort, prepared at {cohort['size']} pixels. It had learnt from "
        f"{counted(model['train_scans'], 'scan')} of {counted(model['train_patients'], 'patient')}, with "
        f"{model['validation_scans']:,} more for validation. Nothing was refitted or recalibrated."
    )
    yield model["threshold_rule"]


def _development(evaluation: Evaluation) -> Iterator[str]:
    summary, results = evaluation.summary, evaluation.tables["results"]
    prepared = f"Scans were prepared at {summary['cohorts']['test']['size']} pixels"
    if folds := evaluation.folds:
        dealt = "images, whose patients are unknown," if unknown_patients(summary, "test") else "patients"
        subsets = evaluation.record.subsets
        held_out = "some" if subsets["validation_share"] else f"one in {subsets['folds'] or VALIDATION_FOLDS}"
        yield (
            f"{prepared}, and {dealt} were dealt into {folds} folds for cross-validation. Each was tested "
            "once, by a model that was fitted, tuned and calibrated on the other folds alone, with "
            f"{held_out} of their patients for validation."
        )
        if subsets["seeds"] > 1 and summary.get("dealt_anew"):
            yield f"The folds were dealt {subsets['seeds']} times, once for each seed."
    else:
        by = "image, as patients are unknown," if unknown_patients(summary, "test") else "patient"
        yield f"{prepared}, and split by {by} into training, validation and test sets."
    training = results.drop_duplicates("encoder").set_index("encoder")["training"]
    networks = {one["name"]: one["network"].partition(",")[0] for one in summary["encoders"]}
    for how, names in training[~training.isin(CLINICAL)].groupby(training, sort=False):
        named = listed([quoted(x) + f" ({networks.get(x)})" * bool(networks.get(x)) for x in names.index])
        if how == "frozen":
            yield f"A linear probe was fitted on the frozen features of {named}."
            yield from _probes(evaluation)
        else:
            yield f"The whole network of {named} was {'trained ' * (how == 'from scratch')}{how}."
    if columns := summary.get("covariates"):
        yield (
            f"A clinical baseline was fitted on {listed(columns)}, alone and beside each frozen encoder's "
            "features. A blank value was marked as missing, and a blank number took the training mean."
        )
    class_counts = {len(cohorts[0].class_names) for cohorts in evaluation.tasks}
    ways = ["by Platt's scaling for two classes"] * (2 in class_counts)
    ways += ["by a temperature for more than two classes"] * (max(class_counts) > 2)
    if ways:
        yield f"Risks were calibrated on validation, {listed(ways)}."
    yield from _by_task(evaluation, lambda results: results.model.get("rule", ""))
    if (~training.isin(CLINICAL)).sum() > 1:
        yield "The main model of a task is that of the encoder that did best on validation."
        if folds:
            yield "Those validation patients were also tested, in their folds, so that choice may flatter it."
    if outside := len(summary["cohorts"]) - 1:
        refitted = ", fitted once more on all patients," * bool(folds)
        yield f"The models{refitted} were then tested unchanged on {counted(outside, 'outside cohort')}."


def _by_task(evaluation: Evaluation, sentence: Callable[[Results], str]) -> Iterator[str]:
    """Yields each different sentence once, with its tasks unless it holds for all."""
    sentences = {cohorts[0].task["name"]: sentence(cohorts[0]) for cohorts in evaluation.tasks}
    for text in filter(None, dict.fromkeys(sentences.values())):
        tasks = [quoted(name) for name in sentences if sentences[name] == text]
        yield text if len(tasks) == len(sentences) else f"For {listed(tasks)}, {text[0].lower()}{text[1:]}"


def _probes(evaluation: Evaluation) -> Iterator[str]:
    record, rows = evaluation.record, evaluation.tables["results"].query("training == 'frozen'")
    settings, subsets = record.probes[record.probe], record.subsets
    continuous = {target_class(task["kind"]).continuous for task in evaluation.summary["tasks"]}
    if settings["standardise"]:
        yield "Features were standardised."
    if solved := settings["ridge"] and True in continuous:
        yield "Measurements were fitted by ridge regression, with the penalty chosen on validation."
    if not solved or False in continuous:
        yield f"{'Classifiers' if solved else 'Probes'} were fitted {_optimiser(settings)}."
    if (
        any(len(cohorts[0].class_names) == 2 for cohorts in evaluation.tasks)
        and (weight := settings["positive_weight"]) != 1
    ):
        yield f"Of two classes, positive scans were weighted by {weight:g}."
    encoders = [one for one in evaluation.summary["encoders"] if one["name"] in set(rows["encoder"])]
    from_files = [one["kind"] == "features from a file" for one in encoders]
    if (views := record.views.get("count")) and not all(from_files):
        others = ", except with features from a file" * any(from_files)
        yield f"Training used {counted(views, 'weakly augmented view')} of each scan{others}."
    low, high = rows["labels"].min(), rows["labels"].max()
    sizes = f"{high:,}" if low == high else f"{low:,} to {high:,}"
    share = subsets["validation_share"]
    spent = f"of which {share:.0%} went to validation" if share else "besides those for validation"
    repeats = counted(subsets["seeds"], "seed")
    repeats += f" in each of {subsets['folds']} folds of training and validation" * bool(subsets["folds"])
    yield f"Probes learnt from {sizes} labelled scans, {spent}, with {repeats}."


def _optimiser(settings: Mapping[str, Any]) -> str:
    length = counted(settings["steps"], "step") if settings["steps"] else counted(settings["epochs"], "epoch")
    scaled = ", divided for the weights by the root of the number of features" * settings["standardise"]
    details = [f"learning rate {settings['learning_rate']:g}{scaled}"]
    details += [f"warm-up over {settings['warmup']:.0%} of the steps"] * bool(settings["warmup"])
    details += ["cosine decay"] * settings["cosine"] + [f"batches of up to {settings['batch_size']:,}"]
    details += [f"weight decay {settings['weight_decay']:g}"] * bool(settings["weight_decay"])
    text = f"by {'AdamW' if settings['weight_decay'] else 'Adam'} ({'; '.join(details)}) for up to {length}"
    penalties = [f"{penalty:g}" for penalty in settings["penalties"]]
    if len(penalties) == 1 and settings["penalties"][0]:
        text += f", with an L2 penalty of {penalties[0]}"
    chosen = ["the step"] * bool(settings["validate_every"])
    chosen += [f"the L2 penalty (of {listed(penalties)})"] * (len(penalties) > 1)
    return text + f", with {listed(chosen)} chosen on validation" * bool(chosen)


def _testing(evaluation: Evaluation) -> Iterator[str]:
    record, results = evaluation.record, evaluation.tables["results"]
    yield from _by_task(evaluation, lambda results: results.tested.get("scored", {}).get("pooling", ""))
    metrics = set(results["metric"])
    if evaluation.folds and "auroc" in metrics:
        yield "AUROC is a mean over the folds, and other metrics pool the folds' calibrated predictions."
    elif evaluation.folds and "c_index" not in metrics:
        yield "The metrics pool the folds."
    if "c_index" in metrics:
        yield (
            "Times to an event were scored by Harrell's C-index, over pairs of scans of different "
            "patients, and at each horizon by Uno's AUROC, Graf's Brier score and a calibration line, with "
            "inverse probability of censoring weights."
            + " The C-index and that AUROC are means over the folds."
            * bool(evaluation.folds)
        )
    yield (
        f"Intervals are 95% percentiles of {record.resamples:,} bootstrap resamples of the tested "
        "patients, each with all their scans."
    )
    if evaluation.summary.get("dealt_anew") is not None:  # an earlier release's resamples drew all patients
        yield "Each resample drew fewer patients than were tested, " + (
            "by Nadeau and Bengio's correction for refitting the folds' models."
            if evaluation.folds
            else "to allow for the size of the sample."
        )
    if metrics & {"sensitivity", "accuracy"}:
        yield (
            "For shares such as sensitivity, half a patient of each outcome was added to each resample, as "
            "in Jeffreys' interval. Each resample's calibration slope and intercept took one Newton step."
        )
    if distinct_repeats(results) > 1:
        yield "For a mean over repeats, each resample also drew the repeats anew."
    several = results[results["runs"] > 1].groupby("encoder", sort=False)["runs"].max()
    if len(several):
        named = listed([f"{name} ({runs} runs)" for name, runs in several.items()])
        yield f"Pretraining seeds were drawn anew only for {named}."
        if several.min() < 5:
            yield "With under five runs, those intervals are of these runs' mean, and not of other seeds'."
    elif not evaluation.validation:
        yield "The intervals do not cover pretraining seeds, as each encoder was trained once."
    if results["encoder"].nunique() > 1:
        yield "Differences between models are paired, on the same resamples."
    versions = record.versions
    yield "Nothing was corrected for the number of comparisons."
    yield f"The run used octjax {versions['octjax']}, JAX {versions['jax']} and the seed {record.seed}."
