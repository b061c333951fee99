"""A site's own rules, in the file site.json of its kit. No job can change them."""

import json
import math
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Annotated, Any, Literal, get_args

from octjax.common.files import write_whole
from octjax.common.ranges import Range, TwoOrMore
from octjax.common.spreadsheets import as_text
from octjax.errors import BadOption, InputError
from octjax.federation.core.aggregator import MIN_PATIENTS
from octjax.federation.core.messages import Refusal
from octjax.federation.network.jobs import Job, Kind
from octjax.privacy.budget import rounded_up
from octjax.privacy.ledger import DELTA, Ledger
from octjax.storage.roles import label_columns
from octjax.storage.store import Store, open_store
from octjax.storage.task import label_column
from octjax.training.config.parsing import parse

FILE = "site.json"
_ARRAYS = {"masks": "mask_path", "layers": "layers_path"}


@dataclass(frozen=True)
class Rules:
    store: str = ""
    labels: list[str] = field(default_factory=list)
    """The columns that a job sees, and the arrays: "masks" and "layers"."""
    jobs: list[Kind] = field(default_factory=lambda: list(get_args(Kind)))
    min_patients: TwoOrMore = MIN_PATIENTS
    """No score and no bin leaves the site unless it covers so many patients."""
    rename_class: dict[str, str] = field(default_factory=dict)
    """The consortium's name for each class that the site spells otherwise: CLASS or COLUMN:CLASS."""
    secure_aggregation: Literal["required", "optional"] = "required"
    """Whether it refuses to train without masks, in a consortium that is large enough for them."""
    fingerprints: dict[str, str] = field(default_factory=dict)
    """Those of the other sites' keys, as their people gave them."""
    max_epsilon: Annotated[float, Range("above 0", lambda x: x > 0)] | None = None
    """The most that all private jobs together may spend. With it, the site takes no other job."""
    other_sites: Literal["trusted", "untrusted"] = "trusted"
    """Whether `max_epsilon` counts on the other sites' shares of the noise."""

    @classmethod
    def read(cls, kit: Path, **changes: Any) -> "Rules":
        """Reads the file, and writes back any changes that are not None."""
        path, changes = kit / FILE, {name: value for name, value in changes.items() if value is not None}
        try:
            rules = parse(
                cls, (json.loads(path.read_bytes()) if path.exists() else {}) | changes, reader="a site"
            )
        except (ValueError, TypeError) as error:
            raise InputError(f"{path}: {str(error).replace('config.', '')}", "bad-rules") from None
        if not rules.store:
            raise BadOption(f"{path}: store must be the path of a store; give it with --data.")
        rules.open_store(kit)
        if changes:
            write_whole(path, (json.dumps(asdict(rules), indent=2, ensure_ascii=False) + "\n").encode())
        return rules

    def open_store(self, kit: Path) -> Store:
        """Returns all that a job sees: the scans, and the allowed labels in the consortium's spelling."""
        store = open_store(kit / Path(self.store).expanduser())
        names = [name for name in self.labels if name not in _ARRAYS or name in store.scans]
        columns = {name: label_column(store, name) for name in names}
        texts = {name: x.map(as_text, "ignore") for name, x in columns.items() if self.rename_class}
        renames: dict[str, dict[str, str]] = {}
        for given, ours in self.rename_class.items():
            named, colon, rest = given.partition(":")
            among, theirs = ([named], rest) if colon and named in texts else (list(texts), given)
            if not (found := [name for name in among if texts[name].eq(theirs).any()]):
                raise InputError(
                    f"No allowed label of {store.path} has the class {given!r}, which is renamed.",
                    "unknown-class",
                )
            if len(found) > 1:
                raise BadOption(
                    f"{theirs!r} is a class of {' and '.join(found)}. Say which to rename, as in "
                    f"--rename-class {found[0]}:{theirs}={ours}."
                )
            renames.setdefault(found[0], {})[theirs] = ours
        scans = store.scans.assign(**{x: texts[x].replace(renames[x]) for x in renames})
        # `simulated` stays, so that no result on simulated scans passes for a real one.
        hidden = [name for name in label_columns(scans) if name not in (*self.labels, "simulated")]
        hidden += [role for array, role in _ARRAYS.items() if array not in self.labels]
        arrays: dict[str, Any] = {name: None for name in _ARRAYS if name not in self.labels}
        return replace(store, scans=scans.drop(columns=hidden, errors="ignore"), **arrays)

    def check_budget(self, ledger: Ledger, job: Job) -> None:
        if (most := self.max_epsilon or math.inf) == math.inf:
            return
        if not job.budget:
            raise Refusal(f"it takes only private jobs, up to ε = {most:g} in all", "over-budget")
        if (total := ledger.epsilon(trusted := self.other_sites == "trusted", job.name, job.budget)) > most:
            raise Refusal(
                f"its patients would then have spent ε = {rounded_up(total):g} at δ = {DELTA:g}"
                f"{' without trust in the other sites' * (not trusted)}, and it allows {most:g}",
                "over-budget",
            )

    def check(self, kind: str, columns: Iterable[str]) -> None:
        """Tells a job what it lacks. `open_store` hides a label even if `columns` leaves it out."""
        if kind not in self.jobs:
            raise Refusal(f"it does not allow jobs of the kind {kind}")
        if barred := [name for name in columns if name and name not in self.labels]:
            raise Refusal(f"it does not allow the label {barred[0]!r}")
