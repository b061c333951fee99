"""Where a run's encoder starts: at random, from another run, or from pretrained weights."""

import hashlib
import logging
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import numpy as np
import pandas as pd

from octjax.augment import Views
from octjax.common.files import local_path
from octjax.data.pairs import PairRule
from octjax.errors import InputError
from octjax.inference.encoder import Encoder
from octjax.inference.load import load_encoder
from octjax.inference.sources import Source
from octjax.networks.architectures import build_network
from octjax.networks.precision import activation_dtype
from octjax.storage.learnt_from import completed, identities, seen_by
from octjax.storage.overlap import check_overlap
from octjax.storage.run import Run
from octjax.storage.store import Store
from octjax.training.config.specs import EncoderSpec, TrainingSpec
from octjax.training.learner import Learner
from octjax.training.objectives.base import Objective
from octjax.training.tasks.reduction import fit_to_public_scans

logger = logging.getLogger(__name__)
AnySpec = TypeVar("AnySpec", bound=TrainingSpec)


@dataclass(frozen=True, eq=False)
class InitialWeights:
    encoder: Encoder | None = None
    """None for a new network, as `config.encoder` describes it."""
    run: Run | None = None
    origin: str | None = None
    """Names any weights in its past whose training scans are unknown."""
    reduction: dict[str, np.ndarray] | None = None
    """What was fitted to public scans: an input `check`, and `private_head`'s `mean` and `matrix`."""
    public: pd.DataFrame | None = None
    """The identities of those scans."""

    @classmethod
    def load(cls, spec: TrainingSpec) -> "InitialWeights":
        if not (source := spec.start_from):
            return cls()
        try:
            encoder = load_encoder(source, precision=spec.precision)
        except InputError as error:
            raise InputError(f"config.start_from: {error}", error.code) from None
        if run := (found := Source.parse(source)).run:
            unknown = "a consortium's run, whose patients only its sites know" if run.at_sites else None
        else:
            unknown = None if found.untrained else "a weights file without its run"
        initial = cls(encoder, run, encoder.origin or unknown)
        if not spec.privacy.public_data:
            return initial
        components = spec.privacy.components if spec.method == "private_head" else None
        reduction, public = fit_to_public_scans(encoder, spec.privacy.public_data, components)
        return replace(initial, reduction=reduction, public=public)

    def adopt(self, spec: AnySpec) -> AnySpec:
        """Returns the spec with the architecture of these weights, and their usual layer decay."""
        if self.encoder is None:
            return spec
        network = self.encoder.network
        decay = spec.optimizer.layer_decay or network.fine_tuning_layer_decay
        encoder = EncoderSpec(network.architecture, network.width)
        return spec.updated(encoder=encoder, optimizer=replace(spec.optimizer, layer_decay=decay))

    def model(
        self, spec: TrainingSpec, objective: Objective, views: Views, rule: PairRule, resize: bool = True
    ) -> Learner:
        """Trained weights bring their own channels and normalisation. Views keep their size, in patches.

        With `resize`, weights that depend on the size, such as a ViT's positions, change to suit the views.
        Without it, they are kept, and the network takes the views as it takes scans of any size.
        """
        encoder, variables = self.encoder, None
        network = encoder.network if encoder else build_network(**vars(spec.encoder))
        if resize and encoder:
            patch = network.size_multiple
            height, width = (max(round(side / patch), 1) * patch for side in views.size)
            if (height, width) != views.size:
                logger.info(f"The views are {height}×{width}, which is a whole number of patches.")
            views = replace(views, size=(height, width))
        if resize:
            network.check_size(views.size)
        if encoder:
            variables = encoder.variables["encoder"]
            views = replace(encoder.fit_views(views), size=views.size)
            if resize and views.size != encoder.preprocessing.size:
                variables = network.resize_variables(variables, views.size)
        dtype = activation_dtype(spec.precision, network)
        network = network.clone(dtype=dtype, remat=spec.remat).with_variants(spec.variants)
        return Learner(objective, network, views, rule, variables)

    def record(self, spec: TrainingSpec) -> dict[str, Any]:
        """Returns a digest, so that a run is not resumed after its starting weights have changed.

        It also says where they are, in a way that holds in any working directory.
        """
        if not (self.encoder and spec.start_from):
            return {}
        source = Source.parse(spec.start_from)
        if not source.place.startswith(("hf:", "random:")):
            source = source._replace(place=str(local_path(source.place).absolute()))
        found = {"start_digest": self.encoder.digest, "start_path": str(source)}
        if self.public is not None:
            found["public_digest"] = hashlib.sha256("".join(self.public["pixel_hash"]).encode()).hexdigest()[
                :32
            ]
        return found

    def seen(self, store: Store, rows: np.ndarray, check: bool = True) -> pd.DataFrame:
        """Returns all scans that a run on these rows will have learnt from. `check` warns of overlap."""
        own = pd.concat([identities(store, rows), self.public])
        if self.run is None or self.run.at_sites:
            return own
        earlier, tested = completed(seen_by(self.run), store), np.flatnonzero(store.scans["split"] == "test")
        if check and len(tested):
            # `octjax evaluate` will refuse it, which is better known before training than after.
            check_overlap("The run in config.start_from", earlier, store, tested, allow=True)
        return pd.concat([own, earlier]).drop_duplicates()
