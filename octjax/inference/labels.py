"""A model of a label: a linear head on an encoder, clinical columns or both, and how it pools and decides."""

import json
import logging
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from octjax.common.files import write_whole
from octjax.common.spreadsheets import as_csv
from octjax.common.wording import listed, risk_text, with_article
from octjax.errors import BadOption, InputError, warn
from octjax.inference.covariates import Covariate, Table, encode, example_table, read_table
from octjax.inference.encoder import Encoder
from octjax.inference.input_check import STATUSES, Checked, unit_status, withheld
from octjax.inference.model import Model, Portable, Request
from octjax.inference.pooling import Pooler
from octjax.inference.reference import Features, FeatureStatistics, caution_of
from octjax.inference.scans import identifying_columns, scans_for, unit_columns
from octjax.metrics import Score
from octjax.networks.pretrained.tensor_files import checksum
from octjax.privacy.budget import in_words
from octjax.runtime.compiler import full_precision
from octjax.statistics import Estimate
from octjax.storage.migrations.model import as_fingerprinted
from octjax.storage.outputs import check_output
from octjax.storage.store import Store
from octjax.storage.summary import InternalResults
from octjax.storage.task import Task
from octjax.targets.base import Fit, Outputs, Target
from octjax.targets.calibration import Calibration
from octjax.targets.kinds import target_class
from octjax.targets.survival.conversion import crossings
from octjax.targets.units import group_scans, slice_positions

logger = logging.getLogger(__name__)


@dataclass(frozen=True, eq=False)
class Probe:
    weights: Float[np.ndarray, "features outputs"]
    bias: Float[np.ndarray, " outputs"]
    span: tuple[float, float] | None = None
    """If given, outputs pass through a tanh stretched over this range."""
    steps: int = 0
    """How many steps were taken before stopping."""

    def __call__(self, features: Features) -> Outputs:
        """Returns logits of classes, or measurements in their own unit, in NumPy or JAX."""
        outputs = features @ self.weights + self.bias[None]
        if self.span is None:
            return outputs
        low, high = self.span
        return low + (high - low) * (outputs.__array_namespace__().tanh(outputs) + 1) / 2


@dataclass(frozen=True, eq=False)
class Head:
    """A fitted linear layer, with what validation made of it."""

    probe: Probe
    calibration: Calibration | None
    validation: float
    """The main metric on validation."""
    labels: int
    counts: dict[str, int]
    pooler: Pooler | None = None
    """With one, it answers for a whole visit, eye or patient, and the calibration is of those answers."""
    privacy: dict[str, Any] | None = None
    """A private run's `Budget.guarantee`, and any `caution`. Only the patients were then counted."""
    covariates: tuple[Covariate, ...] = ()
    """The clinical columns, whose terms the probe takes after any features of the image."""

    @property
    def labelled(self) -> str:
        """What `labels` counts: scans, or the pooler's units."""
        return self.pooler.unit if self.pooler and "train_units" in self.counts else "scan"

    def leading_output(self, outputs: Outputs) -> np.ndarray:
        """Returns the only output's number or, of several classes, that of the one which it predicts."""
        fitted = self.calibration
        return fitted.decide(outputs) if fitted and fitted.usual_risks else outputs.argmax(axis=1)

    def calibration_for(self, unit: str, pooling: str) -> Calibration | None:
        """Returns any calibration that was fitted to answers for this unit, or else its own."""
        return self.calibration and self.calibration.for_pooled(unit if self.pooler else f"{unit} {pooling}")


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class LabelModel(Model):
    task: Task
    head: Head
    surfaces: int
    """The number of layer surfaces in the scans that it learnt from."""
    synthesis_days: float | None = None
    statistics: FeatureStatistics | None = None
    """Of the features that the head was fitted to, if there were enough."""

    kind, noun = "labels", "A model of a label"
    flags = (
        *("--horizon", "--rename-class", "--grades", "--codes"),
        *("--subgroup", "--unit", "--pooling", "--config.outcome"),
    )

    @property
    def target(self) -> Target:
        return target_class(self.task.kind)(self.task)

    @property
    def label(self) -> str:
        return self.task.label

    @property
    def score(self) -> Score:
        return self.target.metrics[0].score(self.head.validation)

    @property
    def backbone(self) -> Encoder:
        assert self.encoder, "`load_models` finds the encoder of a run's head."
        return self.encoder

    @property
    def covariates(self) -> tuple[str, ...]:
        return tuple(one.name for one in self.head.covariates)

    @property
    def takes_scans(self) -> bool:
        return bool(self.encoder or self.source or self.digest or not self.covariates)

    @property
    def variables(self) -> dict[str, Any]:
        return self.backbone.variables if self.takes_scans else {}

    @property
    def per(self) -> str:
        """What gets one answer: a scan, a visit, an eye or a patient."""
        return self.head.pooler.unit if self.head.pooler else "scan"

    def apply(
        self, variables: Any, scans: Any, positions: Array | None = None, covariates: Any = None
    ) -> dict[str, Array]:
        """Returns the `features`, the head's `outputs` and, if it is calibrated, `risks` and `decisions`.

        A model of a unit takes the batch as the slices of one unit, so all but its `features` and the slices'
        `shares` have one row. Without `positions`, they are one whole volume, from its superior end.
        `predict` takes the same steps, but those after the encoder on the host, in float64.

        A model with clinical columns takes their `Table` as `covariates`, and with those alone no `scans`.
        """
        of_slices = self._of_slices(variables, scans, covariates)
        return self._answer(of_slices, len(of_slices["features"]), positions)

    def _of_slices(self, variables: Any, scans: Any, covariates: Any) -> dict[str, Array]:
        parts = [self._features(variables, scans)] if self.takes_scans else []
        if self.covariates:
            if covariates is None:
                raise BadOption(f"The model also takes {listed(self.covariates)}. Pass them as `covariates`.")
            parts.append(encode(self.head.covariates, jnp.asarray(covariates)))
        checked = {"findings": self.check.apply(scans)} if self.check else {}
        return {"features": jnp.concatenate(parts, axis=1)} | checked

    def _features(self, variables: Any, scans: Array) -> Array:
        features, forecaster = self.backbone.apply(variables, scans), self.backbone.forecaster
        if not forecaster or self.synthesis_days is None:
            return features
        with full_precision():
            days = jnp.full(len(scans), self.synthesis_days, jnp.float32)
            return (features + forecaster.apply(variables["forecaster"], features, days)) / 2

    def _answer(self, of_slices: Mapping[str, Any], count: Any, positions: Any = None) -> dict[str, Any]:
        """Of a unit's slices, any rows after the first `count` are padding."""
        answers, features = dict(of_slices), of_slices["features"]
        with full_precision():
            if pooler := self.head.pooler:
                rows = jnp.arange(len(features))
                places = (
                    (2 * rows - count + 1) / jnp.maximum(count - 1, 1) if positions is None else positions
                )
                used = rows < count
                if self.check:
                    statuses = jnp.minimum(of_slices["findings"], 2)
                    counts = [(used & (statuses == status)).sum() for status in range(3)]
                    answers["findings"] = unit_status(*counts)[None]
                    used &= (statuses < 2) | (counts[2] == count)
                unit: Any = self.head.probe, self.target, features[None], places[None], used[None]
                answers |= {"outputs": pooler(*unit), "shares": pooler.shares(*unit)[0]}
            else:
                answers["outputs"] = self.head.probe(features)
        if calibration := self.head.calibration:
            answers["risks"] = calibration.risks(answers["outputs"])
            answers["decisions"] = calibration.decide(answers["outputs"])
        return answers

    def portable(self) -> Portable:
        target, plain = self.target, replace(self, encoder=self.encoder and self.encoder.without_variants())

        def named(answers: dict[str, Array]) -> dict[str, Array]:
            return withheld(unchecked(answers), answers["findings"]) if self.check else unchecked(answers)

        def unchecked(answers: dict[str, Array]) -> dict[str, Array]:
            if "risks" not in answers:
                return {"predicted": x[:, 0] if (x := answers["outputs"]).shape[1] == 1 else x}
            found = {"risks": (risks := answers["risks"]), "logits": answers["outputs"]}
            found |= {"predicted": answers["decisions"]} if target.predicts_classes else {}
            return found | (
                {"risk": risks[:, -1]} if target.positive_class or not target.predicts_classes else {}
            )

        def each(scans: Any = None, covariates: Any = None) -> dict[str, Array]:
            if self.head.pooler:
                return plain._of_slices(self.variables, scans, covariates)
            return named(plain.apply(self.variables, scans, None, covariates))

        about: dict[str, Any] = {
            "task": self.task_name,
            "per": self.per,
            "classes": target.class_names * target.predicts_classes,
        }
        about |= {"horizons_days": getattr(self.head.calibration, "horizons_days", [])}
        about |= {"threshold": self.describe()["threshold"], "preparation": self.preparation}
        about |= {"covariates": {one.name: one.levels for one in self.head.covariates}}
        about |= {"input_check": STATUSES} if self.check else {}
        return Portable(
            each,
            lambda scans=None, covariates=None: named(
                jax.jit(self.apply)(self.variables, scans, None, covariates)
            ),
            tuple(self.preparation["size"]) * self.takes_scans,
            self.takes_scans
            and not (self.preparation["spacing_um"] or self.preparation["remove_white_borders"]),
            about,
            (lambda slices, count: named(self._answer(slices, count))) if self.head.pooler else None,
            example_table(self.head.covariates) if self.covariates else None,
        )

    def inputs(self, features: Features) -> Features:
        """Returns what the head takes, given the encoder's features."""
        return synthesise(self.encoder, features, self.synthesis_days)

    def table(self, store: Store, codes: Sequence[str] | None = None) -> Table | None:
        """Reads any clinical columns that it takes, as `apply` takes them."""
        return read_table(self.head.covariates, store, codes or self.task.codes) if self.covariates else None

    def joined(self, inputs: Features | None, table: Table | None) -> Features:
        """Puts the terms of any clinical columns after any `inputs` from the scans."""
        parts = [
            x
            for x in (inputs, None if table is None else encode(self.head.covariates, table))
            if x is not None
        ]
        return np.hstack(parts) if parts[1:] else parts[0]

    def outputs(self, store: Store, rows: np.ndarray) -> Outputs:
        """Returns the head's outputs for these scans or, in the order of `group_scans`, for their units."""
        table = None if (table := self.table(store)) is None else table[rows]
        inputs = self.inputs(x.embed_rows(store.images, rows, quiet=False)) if (x := self.encoder) else None
        usable = (
            self.usable(store, rows, group_scans(store.scans, rows, self.per)) if self.head.pooler else None
        )
        return self.outputs_of(self.joined(inputs, table), store.scans, rows, usable)

    def usable(self, store: Store, rows: np.ndarray, index: np.ndarray) -> np.ndarray:
        """Marks the scans that count, given each one's unit. A model of units leaves out rejected slices."""
        if not (self.check and self.head.pooler):
            return np.ones(len(rows), bool)
        return Checked.by(self.check, store.images, rows).usable(index)

    def outputs_of(
        self, inputs: Features, scans: pd.DataFrame, rows: np.ndarray, usable: np.ndarray | None = None
    ) -> Outputs:
        """Does the same, given the head's `inputs` for these rows. Units pool only those marked `usable`."""
        if not (pooler := self.head.pooler):
            return self.head.probe(inputs)
        kept = np.arange(len(rows)) if usable is None else np.flatnonzero(usable)
        index, positions = group_scans(scans, rows, pooler.unit), slice_positions(scans)[rows[kept]]
        return pooler.over(self.head.probe, self.target, lambda x: inputs[kept[x]], positions, index[kept])

    def answers(self, outputs: Outputs, horizons_days: Sequence[float] = ()) -> dict[str, np.ndarray]:
        """Returns the columns that `predict` writes, given the head's outputs."""
        fit = Fit(self.head.calibration, self.preparation["size"], self.surfaces, horizons_days)
        return self.target.columns(outputs, fit)

    @classmethod
    def predict(cls, models: Sequence[Self], request: Request) -> pd.DataFrame:
        """Returns a row for each scan or unit, with the columns of every task. An encoder embeds once."""
        if out := request.out:
            if out.suffix != ".csv":
                raise InputError(
                    f"Predictions go in a table, so --out must end in .csv, unlike {out}.", "out-suffix"
                )
            check_output(out, [request.source, request.options.get("labels")], request.overwrite)
        if request.horizons_days and not any(model.task.horizons_days for model in models):
            raise BadOption(
                "--horizon needs a model of the time to an event. Fit one with --label COLUMN@time."
            )
        pooler = models[0].head.pooler  # The tasks of one run have one unit.
        with scans_for(models[0], request.source, request.options, pooler) as store:
            tables = {model: model.table(store) for model in models}
            features = {x: x.embed(store.images) for x in dict.fromkeys(one.encoder for one in models) if x}
            checks = [model.check for model in models if model.takes_scans]  # They are of the same scans.
            checked = Checked.by(checks[0], store.images) if checks else None
        columns: dict[str, Any] = unit_columns(store, pooler) if pooler else identifying_columns(store)
        rows, usable = np.arange(len(store)), None
        if checked and pooler:
            index = group_scans(store.scans, rows, pooler.unit)
            checked, usable = checked.by_unit(index), checked.usable(index)
        for model in models:
            model._say_how_it_decides()
            of_scans = model.inputs(features[model.encoder]) if model.encoder else None
            inputs = model.joined(of_scans, tables[model])
            outputs = model.outputs_of(inputs, store.scans, rows, usable)
            answers = model.answers(outputs, request.horizons_days)
            withhold = checked.blanked if checked and model.takes_scans else np.asarray
            columns |= {f"{model.task_name} {name}": withhold(x) for name, x in answers.items()}
        if checked:
            checked.warn_of_rejected(models[0].per)
            columns |= checked.columns()
        table = pd.DataFrame(columns)
        windows = [model for model in models if model.task.window_days]
        for text in crossings([(model.task, table[f"{model.task_name} risk"]) for model in windows]):
            warn(text, "crossed-risks")
        if out:
            out.parent.mkdir(parents=True, exist_ok=True)
            write_whole(out, as_csv(table))
        return table

    def _say_how_it_decides(self) -> None:
        name, threshold = self.task_name, self.target.decisions(self.head.calibration)["threshold"]
        if positive := self.target.positive_class:
            logger.info(f"{name}: the positive class, whose risk is given, is {positive!r}.")
        if threshold is not None:
            one = with_article(self.per)
            logger.info(f"{name}: {one} is called positive at a risk of {risk_text(threshold)} or more.")
        if self.caution:
            warn(f"{name}: {self.caution}", "model-caution")

    def task_in(self, label: str) -> Task:
        """Returns its task, read from the column `label` if one is given."""
        if label in ("", self.task_name):
            return self.task
        own, given = self.task, Task.parse(label)
        if own.is_forecast and given.is_forecast and given.window_days == own.window_days:
            codes = {name: getattr(given, name) for name in ("positive", "negative", "competing_status")}
            if given.horizons_days in (None, own.horizons_days):
                return replace(own, label=given.label, **codes)
        if given != Task(label):
            raise BadOption(
                f"The model's task, {self.task_name}, is fixed, so --label takes a column's name alone, "
                f"unlike {label}. Match that column's classes to the model's with --rename-class THEIRS=OURS."
            )
        return replace(own, label=label)

    @property
    def output_names(self) -> tuple[str, ...]:
        positive = self.target.positive_class
        return (positive,) if positive else self.target.class_names or (self.label,)

    def with_heat_maps(self) -> Self:
        if self.covariates:
            raise InputError(
                f"{self.name} takes clinical columns, which a heat map cannot show. Explain a model of the "
                "image alone, from the run.",
                "no-map",
            )
        if self.synthesis_days is not None:
            raise InputError(
                f"{self.name} passes its features through a forecaster, which is not linear, so it has no "
                "exact map. Choose the plain encoder with --encoder.",
                "no-map",
            )
        if (outputs := len(self.head.probe.bias)) != len(self.output_names):
            raise InputError(
                f"The task {self.task_name} gives {outputs:,} numbers for a scan, and a map explains one. "
                "Choose a task with classes or a single measurement.",
                "no-map",
            )
        return self

    @property
    def results(self) -> InternalResults:
        """Its `internal` results or, if it was not scored in full, its main metric on validation."""
        scores = {self.score.metric: Estimate(self.head.validation, np.nan, np.nan)}
        held_out = self.head.counts.get("validation_scans", self.head.counts.get("validation_units"))
        counts: dict[str, Any] = {"scans": held_out, "patients": None, "per": self.per}
        return self.internal or InternalResults(split="validation", classes=[], scores=scores, **counts)

    @property
    def caution(self) -> str:
        """Any warning that it may be no better than chance."""
        if self.head.privacy:
            return self.head.privacy["caution"]
        return caution_of(self.target, self.head.calibration, self.internal)

    def describe(self) -> dict[str, Any]:
        decisions = self.target.decisions(self.head.calibration)
        own = {"threshold": decisions["threshold"], "threshold_rule": decisions["rule"]}
        own |= {"network": self.encoder.summary if self.encoder else "no network", "caution": self.caution}
        own |= {"pooling": self.head.pooler.describe(self.target) if self.head.pooler else ""}
        own |= {"privacy": in_words(self.head.privacy)} if self.head.privacy else {}
        return super().describe() | own | self.head.counts

    @property
    def fingerprint(self) -> str:
        settings, arrays = self.pack()
        task, head = (as_fingerprinted(settings[name]) for name in ("task", "head"))
        text = json.dumps([self.digest, self.synthesis_days, task, head])
        return checksum({f"/{name}": array for name, array in arrays.items()}, text)[:32]

    def pack(self) -> tuple[dict[str, Any], dict[str, Any]]:
        head, statistics = asdict(self.head), self.statistics and asdict(self.statistics)
        arrays = {name: head["probe"].pop(name) for name in ("weights", "bias")}
        if head["pooler"] and (attention := head["pooler"].pop("attention")) is not None:
            arrays["attention"] = attention
        arrays |= {name: statistics.pop(name) for name in ("mean", "std")} if statistics else {}
        settings = {"task": asdict(self.task), "head": head, "statistics": statistics}
        return settings | {"surfaces": self.surfaces, "synthesis_days": self.synthesis_days}, arrays

    @classmethod
    def unpack(cls, settings: dict[str, Any], arrays: dict[str, Any], dtype: DTypeLike) -> dict[str, Any]:
        task, head, statistics = Task(**settings["task"]), settings["head"], settings["statistics"]
        probe = Probe(arrays["weights"], arrays["bias"], **head["probe"])
        calibration = head["calibration"] and target_class(task.kind).calibration_class(**head["calibration"])
        pooler = head["pooler"] and Pooler(**head["pooler"], attention=arrays.get("attention"))
        head["covariates"] = tuple(Covariate(**one) for one in head.get("covariates", ()))
        return settings | {
            "task": task,
            "head": Head(**head | {"probe": probe, "calibration": calibration, "pooler": pooler}),
            "statistics": statistics and FeatureStatistics(arrays["mean"], arrays["std"], **statistics),
        }


def synthesise(encoder: Encoder | None, features: Features, days: float | None) -> Features:
    """Returns TC-syn's features (Emre et al.): midway between those now and those forecast `days` later."""
    if days is None or encoder is None:
        return features
    return (features + encoder.advance(features, days)) / 2
