"""The sentences that open a report: how well the main model did, and anything that undoes that."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from octjax.evaluation.probes.protocol import FEWEST_TEST_PATIENTS
from octjax.evaluation.scoring.chance import CHANCE, against_chance
from octjax.evaluation.scoring.transfer import Verdict
from octjax.reporting import comparisons
from octjax.reporting.outside import status, verdicts
from octjax.reporting.results import Evaluation, Results, distinct_repeats
from octjax.reporting.trust import leaks, unknown_patients
from octjax.reporting.wording import (
    counted,
    listed,
    number,
    quoted,
    with_article,
    with_interval,
)

_RESTS_ON = {"threshold": "decisions", "calibration": "risks"}


class Answer(NamedTuple):
    task: str
    """It is empty if the answer is of every task."""
    alarm: str
    """Why the model should not be trusted, or empty."""
    text: str


def answers(evaluation: Evaluation) -> list[Answer]:
    """Returns up to three sentences for each task and cohort. Those that raise an alarm come first."""
    found = []
    if leaked := leaks(evaluation.summary):
        found.append(Answer("", "Scores on this page may be too good.", _joined(leaked)))
    for cohorts in evaluation.tasks:
        for results in cohorts:
            found += _outside(results, cohorts[0]) if results.is_outside else [_inside(results)]
    return sorted(found, key=lambda answer: not answer.alarm)


def failures(evaluation: Evaluation) -> Iterator[str]:
    """Yields what has not carried over to an outside cohort, and any harm from adapting, for the terminal."""
    for inside, *outside in evaluation.tasks:
        if harm := comparisons.harm(inside):
            yield f"{inside.task['name']}: {harm}"
        for results in outside:
            yield from (f"{task}: {alarm} {text}" for task, alarm, text in _outside(results, inside) if alarm)


def _inside(results: Results) -> Answer:
    starts = comparisons.with_start(results)
    compared = [starts.get(results.encoder), *starts.values(), comparisons.with_covariates(results)]
    comparison = next(filter(None, compared), "") or comparisons.with_rival(results)
    details = _joined([_errors(results), comparison]) or _learnt_from(results)
    alarms = [results.model.get("caution", ""), comparisons.harm(results)]
    return Answer(results.task["name"], _joined(alarms), f"{_main_score(results)} {details}")


def _outside(results: Results, inside: Results) -> Iterator[Answer]:
    judged, task = verdicts(results, inside), results.task["name"]
    sentences = [_main_score(results), _errors(results)]
    if status(judged, "threshold") == "failed":  # a good AUROC must not be the first thing that is read
        sentences = [_errors(results, "The model"), _main_score(results)]
    alarms = [results.model.get("caution", "") * (results is inside), _not_carried(results, judged)]
    yield Answer(task, _joined(alarms), _joined([*sentences, _unsettled(results, judged)]))

    others = [results.of(name) for name in results.models if name != results.encoder]
    if failed := [one for one in others if status(verdicts(one, inside), "threshold") == "failed"]:
        worst = min(failed, key=lambda one: one.scores["balanced_accuracy"].value)
        alarm = f"For {listed([quoted(one.encoder) for one in failed])}, the {_noun(results, 'threshold')} "
        alarm += f"has not carried over to {results.place}."
        yield Answer(task, alarm, _errors(worst, f"The model {quoted(worst.encoder)}"))


def _main_score(results: Results) -> str:
    names, score = results.class_names, results.scores[results.metric.name]
    simulated = "simulated " * results.evaluation.summary["cohorts"][results.cohort]["simulated"]
    who = counted(results.tested["patients"], f"{simulated}patient")
    if results.unit != "patient":
        who = f"{counted(results.count, results.unit)} of {who}"
    if unknown_patients(results.evaluation.summary, results.cohort):
        who = f"{counted(results.tested['scans'], f'{simulated}scan')}, whose patients are unknown"
    if other := sum(one["scans"] for one in results.tested.get("their_classes", ()) if not one["ours"]):
        who += f", without {counted(other, 'scan')} of other classes"
    opening = f"In {results.place} ({who}), the model {quoted(results.encoder)}"
    label, present = results.task["label"], [name for name, count in results.counts.items() if count]
    title = results.metric_title
    if math.isnan(score.value):
        why = f", as only the class {quoted(present[0])} was tested" if len(present) == 1 else ""
        return f"{opening} has no {title}{why}."
    job = f"for {quoted(label)}"
    if len(names) == 2:
        job = f"for {quoted(names[1])} (positive) against {quoted(names[0])}"
    elif names:
        title = f"mean {title}"
        job = f"over {f'{len(present)} of its ' * (len(present) < len(names))}{len(names)} classes"
    if not results.model and (repeats := distinct_repeats(results.rows)) > 1:
        job += f", averaged over {repeats} repeats"
    found = f"has {with_article(title)} of {with_interval(*score).replace('(', '(95% interval ')} {job}"
    raw = ", by its raw scores" * bool(results.model.get("no_signal"))
    verdict = against_chance(results.metric.name, *score[1:]) if results.metric.name in CHANCE else ""
    doubt = f", which is {verdict}" * bool(verdict)
    return f"{opening} {found}{raw}{doubt}{_few_patients(results)}."


def _few_patients(results: Results) -> str:
    groups = {f" in {quoted(one['name'])}": one["patients"] for one in results.tested["classes"]}
    groups = {where: count for where, count in groups.items() if count} or {"": results.tested["patients"]}
    where, count = min(groups.items(), key=lambda group: group[1])
    noun = "scan" if unknown_patients(results.evaluation.summary, results.cohort) else "patient"
    return f"; with only {counted(count, noun)}{where}, this is unsteady" * (count < FEWEST_TEST_PATIENTS)


def _errors(results: Results, subject: str = "") -> str:
    """Says how the model goes wrong. Given a `subject`, the sentence tells of the worse side first."""
    scores = results.scores
    if "r2" in scores and not math.isnan(scores["r2"].value):
        guessing = (verdict := against_chance("r2", *scores["r2"][1:])) and f", so it is {verdict}"
        limits = " to ".join(number(scores[f"{end}_limit"].value, "+") for end in ("lower", "upper"))
        return f"Its limits of agreement are {limits}, and R² is {with_interval(*scores['r2'])}{guessing}."
    if by_horizon := [name for name in scores if name.startswith("auroc@")]:
        told = [f"{with_interval(*scores[name])} at {name.partition('@')[2]} days" for name in by_horizon]
        return f"Its AUROC is {listed(told)}."
    if not (confusion := results.figure_data("confusion").get(results.encoder)):
        found = scores.get("balanced_accuracy")  # all that a release's run has of its decisions
        return f"{subject or 'The model'}'s balanced accuracy is {with_interval(*found)}." if found else ""
    counts = np.array(confusion["counts"])
    if len(counts) > 2:
        return f"{subject or 'It'} {_errors_by_class(results, counts, confusion['classes'])}."
    units, (negatives, positives) = results.unit, counts.sum(axis=1)
    sides = {}
    if positives:
        sides["sensitivity"] = f"misses {counts[1, 0]:,} of {counted(positives, f'positive {units}')}"
    if negatives:
        called = counted(negatives, f"{quoted(confusion['classes'][0])} {units}")
        sides["specificity"] = f"wrongly calls {counts[0, 1]:,} of {called} positive"
    order = sorted(sides, key=lambda name: scores[name].value) if subject else list(sides)
    told = [f"{sides[name]} ({name} {with_interval(*scores[name], within=True)})" for name in order]
    return f"{subject or 'It'} {', and '.join(told)}."


def _errors_by_class(results: Results, counts: np.ndarray, names: Sequence[str]) -> str:
    right, totals = counts.diagonal(), counts.sum(axis=1)
    text = f"puts {right.sum():,} of {counted(totals.sum(), results.unit)} in the right class"
    if kappa := results.scores.get("kappa_quadratic"):
        text += f" (quadratic weighted kappa {with_interval(*kappa, within=True)})"
    if right.sum() < totals.sum():
        worst = int(np.where(totals > 0, right / np.maximum(totals, 1), np.inf).argmin())
        text += (
            f", and does worst on {quoted(names[worst])}, with {right[worst]:,} right of {totals[worst]:,}"
        )
    return text


def _learnt_from(results: Results) -> str:
    return f"It learnt from {counted(results.rows['labels'].iloc[0], 'labelled scan')}."


def _not_carried(results: Results, judged: Sequence[Verdict]) -> str:
    failed = [x.subject for x in judged if x.status == "failed" and x.subject != "features"]
    if not failed:
        return ""
    nouns, verb = listed([_noun(results, x) for x in failed]), "have" if len(failed) > 1 else "has"
    outputs = listed([_RESTS_ON[subject] for subject in failed if subject in _RESTS_ON])
    advice = f", so do not rely on the model's {outputs} there" * bool(outputs)
    return f"The {nouns} {verb} not carried over to {results.place}{advice}."


def _unsettled(results: Results, judged: Sequence[Verdict]) -> str:
    """Says what has carried over and what is open, so that the lack of an alarm is not taken for a pass."""
    statuses = {_noun(results, verdict.subject): verdict.status for verdict in judged}
    shifted = statuses.pop("features", "") == "failed"
    carried = listed([noun for noun, found in statuses.items() if found == "carried"])
    unsettled = listed([noun for noun, found in statuses.items() if found in ("uncertain", "unknown")])
    clauses = {
        f"its {carried} carried over": carried,
        f"these results do not settle whether its {unsettled} carried over": unsettled,
        "these scans look unlike those that it learnt from": shifted,
    }
    text = "; ".join(clause for clause, holds in clauses.items() if holds)
    return text and f"{text[0].upper()}{text[1:]}."


def _noun(results: Results, subject: str) -> str:
    if subject == "threshold" and len(results.class_names) > 2:
        return "choice of class"
    return "accuracy" if subject == "error" else subject


def _joined(sentences: Sequence[str]) -> str:
    return " ".join(filter(None, sentences))
