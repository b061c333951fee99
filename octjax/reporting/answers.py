"""The sentences that open a report: how well the main model did, and anything that undoes that."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from octjax.common.wording import counted, listed, paragraph, quoted, with_article, with_interval
from octjax.evaluation.scoring.scorer import DIFFERENCE, FEWEST_TEST_PATIENTS, estimates
from octjax.inference.reference import CHANCE, against_chance
from octjax.reporting.results import RunResults, TaskResults, at_most_labels, directions
from octjax.reporting.tables import POOLED_AUROC, VERSUS, few_and_most, with_central
from octjax.statistics import Estimate
from octjax.storage.summary import COVARIATES, INSIDE

_RESTS_ON = {"threshold": "decisions", "calibration": "risks"}
_AGAINST_CENTRAL = {
    "level": "is equivalent to",
    "better": "is better than",
    "worse": "is worse than",
    "no worse": "is no worse than",
    "inconclusive": "does not clearly differ from",
}


class Answer(NamedTuple):
    task: str
    """It is empty if the answer is of the whole run."""
    alarm: str
    """Why the model should not be trusted, or empty."""
    text: str


def answers(run: RunResults) -> list[Answer]:
    """Returns a paragraph for each task and cohort. Those that raise an alarm come first."""
    found, leaks = [], run.leakage("found", "doubt")
    if run.unknown_patients:
        unknown = f"Patients are unknown for {run.unknown_patients:,} scans, so those were split by image"
        risk = "one person's scans may be in both training and test. Each counts as a patient on this page"
        leaks.insert(0, f"{unknown}, and {risk}.")
    if leaks:
        found.append(Answer("", "Scores on this page may be too good.", paragraph(leaks)))
    if run.summary.study or run.summary.segmentation:
        found.append(Answer("", "", _of_study(run) if run.summary.study else _of_segmentation(run)))
    for cohorts in run.tasks:
        for results in cohorts:
            found += _outside(results, results is cohorts[0]) if results.is_outside else [_inside(results)]
    return sorted(found, key=lambda answer: not answer.alarm)


def failures(run: RunResults) -> Iterator[str]:
    """Yields what has not carried over to an outside cohort, and any harm from adapting, for the terminal."""
    for inside, *outside in run.tasks:
        if harm := _harm(inside):
            yield f"{inside.task.name}: {harm}"
        for results in outside:
            yield from (f"{task}: {alarm} {text}" for task, alarm, text in _outside(results, False) if alarm)


def by_adapting(results: TaskResults) -> dict[str, str]:
    """Says for each adapted encoder how it differs from its start, with about 100 labels and the most."""
    told = {}
    for name, rows in results.image_rows.query("versus != ''").groupby("encoder", sort=False):
        cause = "Adapting" if name == results.encoder else f"Adapting {quoted(str(name))}"
        rows = rows[rows["labels"].isin(few_and_most(rows)) | directions(rows, VERSUS).lt(0)]  # and any harm
        gaps = rows.sort_values("labels")[["labels", *VERSUS]].itertuples(index=False)
        told[str(name)] = paragraph(_change(cause, results, labels, Estimate(*gap)) for labels, *gap in gaps)
    return told


def by_adding_the_image(results: TaskResults) -> str:
    rows = results.rows[results.rows["metric"].eq(results.task.metric)]
    for row in rows[rows["encoder"] == results.combined].to_dict("records"):
        cause = f"Adding the image to {(columns := listed(results.run.summary.covariates))}"
        gap, after = Estimate(*(row[name] for name in VERSUS)), row["value"]
        if np.allclose(gap, 0, atol=1e-6):
            return f"On validation, the image added nothing clear to {columns}, and so got no weight."
        change = f"from {_plainly(after - gap.value)} to {_plainly(after)}{_over_repeats(results)}"
        return f"{_change(cause, results, row['labels'], gap)} The {_spelt_out(results)} went {change}."
    return ""


def by_using_every_slice(results: TaskResults) -> str:
    rows = at_most_labels(with_central(results))
    for row in rows[rows["encoder"].eq(results.image.encoder)].dropna(subset=VERSUS).to_dict("records"):
        gap, cause = (
            Estimate(*(row[name] for name in VERSUS)),
            "Using every slice, and not only the central one,",
        )
        return _change(cause, results, row["labels"], gap, _over_repeats(results))
    return ""


def _by_choosing_it(results: TaskResults) -> str:
    """Sets the main model against the baseline or, if it is the baseline, against the next best."""
    rows = at_most_labels(results.image_rows).dropna(subset="difference_low")
    rows = rows[rows["encoder"].eq(results.encoder) | rows["baseline"].eq(results.encoder)]
    rows = rows.sort_values("validation", ascending=not results.metric.greater_is_better, kind="stable")
    for row in rows.to_dict("records"):
        rival, gap = row["baseline"], Estimate(*(row[name] for name in DIFFERENCE))
        if rival == results.encoder:
            rival, gap = row["encoder"], -gap
        cause = f"Using {quoted(results.encoder)} in place of {quoted(rival)}"
        return _change(cause, results, row["labels"], gap, _over_repeats(results))
    return ""


def _change(cause: str, results: TaskResults, labels: int, gap: Estimate, remark: str = "") -> str:
    """Words a paired difference in the main metric. It has a direction only if its interval excludes 0."""
    title, when = _spelt_out(results), f"with {labels:,} labels{remark}"
    if not (gap.low > 0 or gap.high < 0):
        difference = _plainly(*gap, sign="+").replace(" (", ", 95% interval ").removesuffix(")")
        return f"{cause} made no clear difference to the {title} {when} ({difference})."
    verb, size = ("raised", gap) if gap.low > 0 else ("lowered", -gap)
    return f"{cause} {verb} the {title} by {_plainly(*size).replace(' (', f' {when} (95% interval ')}."


def _harm(results: TaskResults) -> str:
    harmed = results.image_rows["encoder"][directions(results.image_rows, VERSUS) < 0]
    names = listed([quoted(name) for name in harmed.unique()])
    return names and f"With at least one number of labels, adapting made {names} worse than the start."


def _inside(results: TaskResults) -> Answer:
    adapted = by_adapting(results)
    compared = next(filter(None, [adapted.get(results.image.encoder), *adapted.values()]), "")
    compared = paragraph([by_adding_the_image(results), compared]) or _by_choosing_it(results.image)
    details = paragraph([_errors(results), _inputs(results), compared, by_using_every_slice(results)])
    details = (
        details or f"It learnt from {counted(results.model.labels, f'labelled {results.model.labelled}')}."
    )
    alarm = paragraph([results.model.caution, _harm(results)])
    return Answer(results.task.name, alarm, f"{_main_score(results)} {details}")


def _inputs(results: TaskResults) -> str:
    if not results.task.image_encoder:
        return ""
    columns = listed(results.run.summary.covariates)
    taken = {COVARIATES: f"{columns}, and no image", results.combined: f"the image with {columns}"}
    return f"It did best on validation, and takes {taken.get(results.encoder, 'the image alone')}."


def _outside(results: TaskResults, with_caution: bool) -> Iterator[Answer]:
    sentences = [_main_score(results), _errors(results)]
    if results.threshold_failed:  # A good AUROC must not be the first thing that is read.
        sentences = [_errors(results, "The model", worse_first=True), _main_score(results)]
    alarm, passed = _carried_over(results)
    alarm = paragraph([results.model.caution * with_caution, alarm])
    yield Answer(results.task.name, alarm, paragraph([*sentences, passed]))

    if failed := [one for one in results.by_encoder.values() if one is not results and one.threshold_failed]:
        worst = min(failed, key=lambda one: one.model.scores["balanced_accuracy"].value)
        alarm = f"For {listed([quoted(one.encoder) for one in failed])}, the {_noun(results, 'threshold')} "
        alarm += f"has not carried over to {results.place}."
        yield Answer(results.task.name, alarm, _errors(worst, f"The model {quoted(worst.encoder)}", True))


def _carried_over(results: TaskResults) -> tuple[str, str]:
    """Returns an alarm for what has failed, and words on the rest, lest silence be taken for a pass."""
    statuses = {subject: verdict.status for subject, verdict in results.verdicts.items()}
    shifted = statuses.pop("features", "") == "failed"
    failed, carried, unsettled = (
        listed([_noun(results, subject) for subject, status in statuses.items() if status in wanted])
        for wanted in (["failed"], ["carried"], ["uncertain", "unknown"])
    )
    outputs = listed([output for subject, output in _RESTS_ON.items() if statuses.get(subject) == "failed"])
    alarm = f"The {failed} {'have' if ' and ' in failed else 'has'} not carried over to {results.place}"
    alarm += f", so do not rely on the model's {outputs} there" * bool(outputs)
    sentences = [
        carried and f"Its {carried} carried over.",
        unsettled and f"These results do not settle whether its {unsettled} carried over.",
        "These scans look unlike those that it learnt from." * shifted,
    ]
    return failed and f"{alarm}.", paragraph(sentences)


def _noun(results: TaskResults, subject: str) -> str:
    if subject == "threshold" and len(results.class_names) > 2:
        return "choice of class"
    return "accuracy" if subject == "error" else subject


def _main_score(results: TaskResults) -> str:
    tested, cohort, names = results.tested, results.run.summary.cohorts[results.cohort], results.class_names
    person = "scan" if cohort.unknown_patients else "patient"
    who = counted(tested.patients, "simulated " * cohort.simulated + "patient")
    if cohort.unknown_patients:
        who = counted(tested.scans, "simulated " * cohort.simulated + "scan") + ", whose patients are unknown"
    elif tested.scored.per != "patient":
        who = f"{counted(tested.scored.count, tested.scored.per)} of {who}"
    if other := sum(one.scans for one in tested.their_classes if not one.ours):
        who += f", without {counted(other, 'scan')} of other classes"
    opening = f"In {results.place} ({who}), the model {quoted(results.encoder)}"
    score, title = results.model.scores[results.task.metric], _spelt_out(results)
    present = [name for name, count in tested.scored.classes.items() if count]
    if math.isnan(score.value):
        why = f", as only the class {quoted(present[0])} was tested" if len(present) == 1 else ""
        return f"{opening} has no {title}{why}."
    job = f"for {quoted(results.task.label)}"
    if len(names) == 2:
        job = f"for telling {quoted(names[1])} (positive) from {quoted(names[0])}"
    elif names:
        title = f"mean {title}"
        job = f"over {f'{len(present)} of its ' * (len(present) < len(names))}{len(names)} classes"
    job += _over_repeats(results) * (not tested.flow) + ", by its raw scores" * results.model.no_signal
    chance = against_chance(results.task.metric, *score[1:]) if results.task.metric in CHANCE else ""
    sizes = [(one.patients, f" in the class {quoted(one.name)}") for one in tested.classes if one.patients]
    fewest, where = min(sizes, key=lambda size: size[0], default=(tested.patients, ""))
    sentences = [
        f"{opening} has {with_article(title)} of {_with_level(score)} {job}.",
        chance and f"That is {chance}.",
        f"With only {counted(fewest, person)}{where}, the score is unsteady."
        * (fewest < FEWEST_TEST_PATIENTS),
    ]
    return paragraph(sentences)


def _errors(results: TaskResults, subject: str = "The model", worse_first: bool = False) -> str:
    """Says how the model goes wrong."""
    scores, unit = results.model.scores, results.tested.scored.per
    if "r2" in scores and not math.isnan(scores["r2"].value):
        guessing = (verdict := against_chance("r2", *scores["r2"][1:])) and f", so it is {verdict}"
        low, high = (_plainly(scores[f"{end}_limit"].value, sign="+") for end in ("lower", "upper"))
        limits = f"About 95% of its errors lie between {low} and {high}, the limits of agreement."
        return f"{limits} Its R² is {_plainly(*scores['r2'])}{guessing}."
    if by_horizon := [name for name in scores if name.startswith("auroc@")]:
        told = [f"{_plainly(*scores[name])} at {name.partition('@')[2]} days" for name in by_horizon]
        return f"Its AUROC is {listed(told)}."
    if not (confusion := results.figure_data("confusion")):
        found = scores.get("balanced_accuracy")  # The first release kept no more of the decisions.
        return f"{subject}'s balanced accuracy is {_plainly(*found)}." if found else ""
    counts, names = np.array(confusion["counts"]), confusion["classes"]
    right, totals = counts.diagonal(), counts.sum(axis=1)
    if len(names) == 2:
        sides = {
            "sensitivity": (1, f"misses {counts[1, 0]:,} of {counted(totals[1], f'positive {unit}')}"),
            "specificity": (0, f"wrongly flags {counts[0, 1]:,} of {counted(totals[0], f'negative {unit}')}"),
        }
        order = sorted(sides, key=lambda name: scores[name].value) if worse_first else list(sides)
        told = [f"{sides[x][1]}, so its {x} is {_plainly(*scores[x])}." for x in order if totals[sides[x][0]]]
        return f"{subject} {' It '.join(told)}"
    text = f"{subject} puts {right.sum():,} of {counted(totals.sum(), unit)} in the right class"
    if right.sum() < totals.sum():
        worst = int(np.where(totals > 0, right / np.maximum(totals, 1), np.inf).argmin())
        text += f". It does worst on {quoted(names[worst])}, with {right[worst]:,} right of {totals[worst]:,}"
    if kappa := scores.get("kappa_quadratic"):
        text += f". Its quadratic weighted kappa is {_plainly(*kappa)}"
    return f"{text}."


def _of_study(run: RunResults) -> str:
    gap = run.table("differences").query(f"{POOLED_AUROC} and training == 'central'").iloc[0]
    score = estimates(run.table("results").query(f"{POOLED_AUROC} and model == @gap.model"))["auroc"]
    model = "federated model" if gap["model"] == "federated" else f"model {quoted(gap['model'])}"
    chance = (verdict := against_chance("auroc", score.low, score.high)) and f" That is {verdict}."
    return (
        f"On all sites' {counted(gap['test_patients'], 'test patient')}, the {model} has an AUROC of "
        f"{_with_level(score)}.{chance} It {_AGAINST_CENTRAL[gap['verdict']]} a model trained on all sites' "
        f"scans in one place: the difference is {_plainly(gap['difference'], gap['low'], gap['high'], '+')}."
        + _of_privacy(run)
    )


def _of_privacy(run: RunResults) -> str:
    if not (run.summary.study and run.summary.study.privacy):
        return ""
    rows = run.table("results").query(POOLED_AUROC)
    private, alone = rows.query("training == 'private'"), rows.query("training == 'local'")["value"]
    each = [f"{_plainly(value)} at ε = {x:g}" for value, x in private[["value", "epsilon"]].to_numpy()]
    return (
        f" With privacy for each patient, the federated AUROC is {listed(each)}. A site alone gets from "
        f"{_plainly(alone.min())} to {_plainly(alone.max())}."
    )


def _of_segmentation(run: RunResults) -> str:
    [(cohort, tested)], rows = run.summary.tasks[0].cohorts.items(), run.table("results")
    overall, whose = estimates(rows.query("`class` == ''")), "test" if cohort == INSIDE else "outside"
    scans = counted(tested.scans, "simulated " * run.summary.cohorts[cohort].simulated + "scan")
    start = f"On {scans} of {counted(tested.patients, f'{whose} patient')}"
    if "mae" in overall:
        error = f"the surfaces are off by a mean of {_with_level(overall['mae'], f' {tested.unit}')}"
        baseline = _plainly(*overall["mean_shape_mae"])
        return f"{start}, {error}. Always drawing the training scans' mean shape is off by {baseline}."
    classes = rows.query("metric == 'dice' and `class` != ''").set_index("class")["value"].dropna()
    each = f" It is {listed([f'{_plainly(value)} for {name}' for name, value in classes.items()])}."
    return f"{start}, the mean Dice is {_with_level(overall['dice'])}.{each * (len(classes) > 1)}"


def _plainly(value: float, low: float = math.nan, high: float = math.nan, sign: str = "") -> str:
    """Gives two decimals, or more where a number would seem to be exactly 0, chance or perfect."""
    inexact = [abs(x) for x in (value, low, high) if round(abs(x), 6) not in (0, 0.5, 1)]
    decimals = next((n for n in (2, 3) if not any(round(x, n) in (0, 0.5, 1) for x in inexact)), 4)
    return with_interval(value, low, high, sign, decimals)


def _with_level(score: Estimate, unit: str = "") -> str:
    """Says what the brackets hold, as the first number of a paragraph must."""
    value, _, interval = _plainly(*score).partition(" (")
    return value + unit + f" (95% interval {interval}" * bool(interval)


def _spelt_out(results: TaskResults) -> str:
    return results.metric.title.replace("MAE", "mean absolute error", 1)


def _over_repeats(results: TaskResults) -> str:
    return f", averaged over {results.repeats} repeats" * (results.repeats > 1)
