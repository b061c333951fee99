"""What a paper needs of a run: a paragraph of methods from its settings, and the TRIPOD+AI checklist."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import pandas as pd

from octjax.common.wording import counted, listed, paragraph, quoted, risk_text, with_article
from octjax.evaluation.probes.exact import CLEAR_GAIN
from octjax.evaluation.probes.protocol import VALIDATION_FOLDS
from octjax.evaluation.scoring.comparison import CENTRAL, YARDSTICKS
from octjax.evaluation.scoring.options import AUTO
from octjax.reporting.results import RunResults, TaskResults, distinct_repeats
from octjax.storage.summary import INSIDE, OUTSIDE

FOR_THE_AUTHORS = {
    "1 and 2": "the title and abstract",
    "3 and 4": "the clinical background, intended use, known inequalities and aims",
    "5 and 6": "the data's source and dates, the setting, eligibility and treatments",
    "10": "why this many patients are enough",
    "17": "ethical approval and consent",
    "18": "funding, conflicts, protocol, registration, and access to data and code",
    "19": "how patients and the public took part",
    "25 to 27": "the interpretation, the limitations, and use in care",
}
"""The items of TRIPOD+AI (Collins et al., BMJ 2024;385:e078378) that no report can supply."""
_OVERLAP = {"checked": "none found", "unchecked": "could not be checked"}
_OVERLAP |= {"doubt": "in doubt", "found": "seen in training"}


def methods_paragraph(run: RunResults) -> str:
    made = _fixed_model(run, run.summary.validation.model) if run.summary.validation else _development(run)
    return paragraph([*_by_task(run, lambda results: results.task.definition), *made, *_testing(run)])


def decision_rule(cohorts: Sequence[TaskResults]) -> str:
    """Says how the main model turns risks into decisions, inside and in any outside cohort."""
    model, one = cohorts[0].model, with_article(cohorts[0].tested.scored.per).capitalize()
    sentences = [model.rule]
    if risks := [risk for risk in model.thresholds or [model.threshold] if risk is not None]:
        low, high = risk_text(min(risks)), risk_text(max(risks))
        span = f"a risk of {low}" if low == high else f"its fold's threshold, a risk of {low} to {high},"
        sentences.insert(0, f"{one} is called positive from {span} upwards.")
    if cohorts[0].run.summary.folds and len(cohorts) > 1:
        at = "" if (risk := cohorts[1].model.threshold) is None else f", whose threshold is {risk_text(risk)}"
        sentences.append(f"Outside results are of one more model, made from all these patients{at}.")
    return paragraph(sentences)


def checklist(run: RunResults) -> pd.DataFrame:
    """Returns the items of TRIPOD+AI to which a report can contribute, with what this run's does."""
    cohorts, columns = run.tasks[0], set(run.table("subgroups")["column"])
    output = "what is predicted" + ", and the rule for decisions" * any(x[0].model.rule for x in run.tasks)
    differences = "differences in setting, eligibility and labels"
    differences = differences if cohorts[-1].is_outside else "how the splits were drawn"
    numbers = "the flow, and classes by split" if cohorts[0].tested.flow else "scans left out and tested"
    items = {
        "7": ("preparation of the data", "the scans' size", "quality checks, and any other processing"),
        "8": ("the outcome", "its name and any classes", "how, when and by whom it was judged; masking"),
        "9": ("the predictors", "the encoders, and any clinical columns", "the scanner; why these; masking"),
        "11": ("missing data", "scans left out, by reason", "why labels are missing"),
        "12a to 12c": ("splits and model building", "the methods", "the reasons for them"),
        "12d, 23b": ("differences between centres", "results by site or cohort", ""),
        "12e, 12g": ("measures, and how predictions were made", "the methods and the scores", ""),
        "12f, 24": ("updating of the model", "none was done after testing", "any later updating"),
        "13": ("class imbalance", "the counts, and any weighting of probes", "any balancing elsewhere"),
        "14": ("fairness", "subgroups", "why these, and any remedy"),
        "15": ("the output and its threshold", output, "why they suit the use"),
        "16, 20c": ("development against evaluation data", "the table of patients", differences),
        "20a, 21": ("flow and numbers of patients", numbers, "exclusions before the store; follow-up"),
        "20b": ("the patients' characteristics", "the table of patients", "dates, treatments, and the rest"),
        "22": ("the full model", "nothing", "share the file of octjax export --model"),
        "23a": ("performance with intervals", "the scores and figures", "" if columns else "key subgroups"),
    }
    cite = "cite the model's development"
    lacking = {"12a to 12c": cite, "22": cite} if run.summary.validation else {}
    lacking |= {} if "site" in columns or len(cohorts) > 1 else {"12d, 23b": "run with --subgroup site"}
    lacking |= {} if columns else {"14": "run with --subgroup"}
    items |= {item: (items[item][0], "nothing", remedy) for item, remedy in lacking.items()}
    return pd.DataFrame.from_dict(items, "index", columns=["subject", "this report gives", "the authors add"])


def encoders(run: RunResults) -> pd.DataFrame:
    table = pd.DataFrame([dict(encoder) for encoder in run.summary.encoders]).set_index("name")
    overlap = table["overlap"].str.replace("overlap unchecked", "not checked")
    return table[["kind", "network"]].assign(**{"test patients in training": overlap})


def leakage(run: RunResults) -> pd.DataFrame:
    rows = [[check.whose, _OVERLAP[check.status], check.compared] for check in run.summary.leakage]
    return pd.DataFrame(rows, [check.who for check in run.summary.leakage], ["against", "overlap", "how"])


def _fixed_model(run: RunResults, model: Mapping[str, Any]) -> Iterator[str]:
    patients, units = counted(model["train_patients"], "patient"), model.get("validation_units")
    held_out = f"{model['validation_scans']:,} more" if units is None else f"{units:,} sets of scans"
    learnt = f"{counted(model['train_scans'], 'scan')} of {patients}, with {held_out} for validation."
    if "inner_folds" in model:
        learnt = f"{counted(model['train_scans'], 'scan')} of {patients}, with inner cross-validation."
    if "privacy" in model:
        learnt = f"about {patients}, with {model['privacy']}"
    yield (
        f"A fixed model ({model['training']}; {model['network']}) was tested on all included scans of an "
        f"outside cohort, prepared at {run.summary.cohorts[OUTSIDE].size} pixels. It had learnt from "
        f"{learnt} Nothing was refitted or recalibrated."
    )
    yield model["threshold_rule"]


def _development(run: RunResults) -> Iterator[str]:
    summary, results = run.summary, run.table("results")
    prepared = f"Scans were prepared at {summary.cohorts[INSIDE].size} pixels"
    if folds := run.summary.folds:
        dealt = "images, whose patients are unknown," if run.unknown_patients else "patients"
        subsets = run.record.subsets
        held_out = "some" if subsets["validation_share"] else f"one in {subsets['folds'] or VALIDATION_FOLDS}"
        dealing = f"were dealt into {folds} folds for cross-validation. Each was tested once, by a model that"
        if (flow := run.tasks[0][0].tested.flow) and "train" in flow.splits:
            yield (
                f"{prepared}, and {dealt} outside the training split {dealing} was fitted on that split, and "
                "tuned and calibrated on the other folds."
            )
        else:
            yield (
                f"{prepared}, and {dealt} {dealing} was fitted, tuned and calibrated on the other folds "
                f"alone, with {held_out} of their patients for validation."
            )
        if subsets["seeds"] > 1 and summary.dealt_anew:
            yield f"The folds were dealt {subsets['seeds']} times, once for each seed."
    else:
        by = "image, as patients are unknown," if run.unknown_patients else "patient"
        yield f"{prepared}, and split by {by} into training, validation and test sets."
    training = results.drop_duplicates("encoder").set_index("encoder")["training"]
    networks = {one.name: one.network.partition(",")[0] for one in summary.encoders}
    for how, names in training[~training.isin(YARDSTICKS)].groupby(training, sort=False):
        named = listed([quoted(x) + f" ({networks.get(x)})" * bool(networks.get(x)) for x in names.index])
        if how == "frozen":
            yield f"A linear probe was fitted on the frozen features of {named}."
            yield from _probes(run)
        else:
            yield f"The whole network of {named} was {'trained ' * (how == 'from scratch')}{how}."
    if run.record.pooling == AUTO:
        yield (
            "The pooling was chosen on validation, among the mean and the maximum of the scans' outputs and, "
            "for probes, attention to the scans and a probe on their pooled features."
        )
    if training.eq(CENTRAL).any():
        yield "Each model was compared with one that had only the central slice of each volume."
    yield from _exact_fits(run)
    class_counts = {len(cohorts[0].class_names) for cohorts in run.tasks}
    ways = ["by Platt's scaling for two classes"] * (2 in class_counts)
    ways += ["by a temperature for more than two classes"] * (max(class_counts) > 2)
    if ways:
        yield f"Risks were calibrated on validation, {listed(ways)}."
    yield from _by_task(run, lambda results: results.model.rule)
    if (~training.isin(YARDSTICKS)).sum() > 1 or run.tasks[0][0].task.image_encoder:
        yield "The main model of a task is the one that did best on validation."
        if folds:
            yield "Those validation patients were also tested, in their folds, so that choice may flatter it."
    if outside := len(summary.cohorts) - 1:
        refitted = ", fitted once more on all patients," * bool(folds)
        yield f"The models{refitted} were then tested unchanged on {counted(outside, 'outside cohort')}."


def _exact_fits(run: RunResults) -> Iterator[str]:
    if columns := listed(run.summary.covariates):
        yield (
            f"A clinical model was fitted on {columns}, with an L2 penalty. Each frozen encoder's features, "
            "less their regression on those columns, were then fitted with its outputs as an offset. They "
            f"were kept if they lowered the validation loss by over {CLEAR_GAIN:g} × its standard error. "
            "Coefficients are from a fit without a penalty, with Wald intervals clustered by patient."
            if run.tasks[0][0].task.image_encoder  # which earlier releases did not record
            else f"A clinical baseline was fitted on {columns}, alone and beside each encoder's features."
        )
        yield "A blank number took the training mean, and the model could use a mark of each blank."
    if inner := max(one.model.inner_folds for first, *_ in run.tasks for one in first.by_encoder.values()):
        yield (
            "As the cohort is small, a linear model with all labels pooled its training and validation "
            f"patients. Their {inner}-fold inner cross-validation chose its L2 penalty, and served as "
            "validation for all else. It was then solved on all of them, by L-BFGS."
        )


def _by_task(run: RunResults, sentence: Callable[[TaskResults], str]) -> Iterator[str]:
    """Yields each different sentence once, with its tasks unless it holds for all."""
    sentences = {cohorts[0].task.name: sentence(cohorts[0]) for cohorts in run.tasks}
    for one in filter(None, dict.fromkeys(sentences.values())):
        tasks = [quoted(name) for name in sentences if sentences[name] == one]
        yield one if len(tasks) == len(sentences) else f"For {listed(tasks)}, {one[0].lower()}{one[1:]}"


def _probes(run: RunResults) -> Iterator[str]:
    record, rows = run.record, run.table("results").query("training == 'frozen'")
    settings, subsets = record.probes[record.probe], record.subsets
    continuous = {cohorts[0].target.continuous for cohorts in run.tasks}
    if settings["standardise"]:
        yield "Features were standardised."
    models = [cohorts[0].image.model for cohorts in run.tasks]
    exact = all(x.inner_folds for x in models) and rows.groupby("task")["labels"].nunique().max() == 1
    if solved := settings["ridge"] and True in continuous and not exact:
        yield "Measurements were fitted by ridge regression, with the penalty chosen on validation."
    if (not solved or False in continuous) and not exact:
        yield f"{'Classifiers' if solved else 'Probes'} were fitted {_optimiser(settings)}."
    if (
        any(cohorts[0].positive_class for cohorts in run.tasks)
        and (weight := settings["positive_weight"]) != 1
    ):
        yield f"Of two classes, positive scans were weighted by {weight:g}."
    if settings.get("self_training") and any(x[0].target.predicts_classes for x in run.tasks):
        yield (
            "Where that raised its AUROC on validation, a probe of single scans' classes was averaged with a "
            "ridge regression on its own guesses at the unlabelled training scans."
        )
    encoders = [one for one in run.summary.encoders if one.name in set(rows["encoder"])]
    from_files = [one.kind == "features from a file" for one in encoders]
    if (views := record.views.get("count")) and not all(from_files):
        others = ", except with features from a file" * any(from_files)
        yield f"Training used {counted(views, 'weakly augmented view')} of each scan{others}."
    low, high = rows["labels"].min(), rows["labels"].max()
    sizes = f"{high:,}" if low == high else f"{low:,} to {high:,}"
    share = subsets["validation_share"]
    spent = f"of which {share:.0%} went to validation" if share else "besides those for validation"
    unit, repeats = (
        run.tasks[0][0].of(rows["encoder"].iloc[0]).model.labelled,
        counted(subsets["seeds"], "seed"),
    )
    repeats += f" in each of {subsets['folds']} folds of training and validation" * bool(subsets["folds"])
    yield f"Probes learnt from {sizes} labelled {unit}s, {spent}, with {repeats}."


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


def _testing(run: RunResults) -> Iterator[str]:
    record, results, folds = run.record, run.table("results"), run.summary.folds
    yield from _by_task(run, lambda results: results.tested.scored.pooling)
    yield from _by_task(run, lambda results: results.model.pooling)
    metrics = set(results["metric"])
    if folds and "auroc" in metrics:
        yield "AUROC is a mean over the folds, and other metrics pool the folds' calibrated predictions."
    elif folds and "c_index" not in metrics:
        yield "The metrics pool the folds."
    if "c_index" in metrics:
        yield (
            "Times to an event were scored by Harrell's C-index, over pairs of scans of different "
            "patients, and at each horizon by Uno's AUROC, Graf's Brier score and a calibration line, with "
            "inverse probability of censoring weights."
            + " The C-index and that AUROC are means over the folds."
            * bool(folds)
        )
    yield (
        f"Intervals are 95% percentiles of {record.resamples:,} bootstrap resamples of the tested "
        "patients, each with all their scans."
    )
    if run.summary.small_sample_correction:
        yield "Each resample drew fewer patients than were tested, " + (
            "by Nadeau and Bengio's correction for refitting the folds' models."
            if folds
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
    elif not run.summary.validation:
        yield "The intervals do not cover pretraining seeds, as each encoder was trained once."
    if results["encoder"].nunique() > 1:
        yield "Differences between models are paired, on the same resamples."
    versions = record.versions
    yield "Nothing was corrected for the number of comparisons."
    yield f"The run used octjax {versions['octjax']}, JAX {versions['jax']} and the seed {record.seed}."
