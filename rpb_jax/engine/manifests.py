"""What a run or a stream records when it starts: `run.json` and `stream.json`."""

import dataclasses
from typing import Any

import jax
import numpy as np

from rpb_jax.base.errors import RpbError
from rpb_jax.base.files import FORMAT_VERSION
from rpb_jax.base.records import as_plain
from rpb_jax.certificates.plan import Plan
from rpb_jax.certificates.stream_records import StreamBudget
from rpb_jax.data import Reading, Sample
from rpb_jax.data.copies import CopyRule
from rpb_jax.engine.config import RunConfig
from rpb_jax.engine.identity import hash_subgroups
from rpb_jax.engine.pilot import Choices
from rpb_jax.engine.provenance import Origin, Trainer
from rpb_jax.networks.network import Network
from rpb_jax.randomness.keys import key_of, seed_key
from rpb_jax.training import own_functions
from rpb_jax.training.losses import Loss
from rpb_jax.training.recursion_learner import RecursionLearner

# What a manifest has as its `learner`. A run of `train` names a user's own learner instead.
LEARNER_NAMES = {
    Trainer.BUILT_IN: None,
    Trainer.OWN_LEARNER: "Learner",
    Trainer.RECURSION: RecursionLearner.__qualname__,
    Trainer.OUTSIDE: "outside rpb_jax",
}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Manifest:
    """What both record. It is written first, and never changes.

    Attributes:
      seed: The seed of the shuffle and of all keys.
      by_seed_alone: See `data.Sample`.
      copy_rule: Finds the rows that count again; for a stream, those of its first batch.
      model: The model's name.
      stock_model: Whether that names a built-in model. Any other is never imported from here.
      loss: The loss's name.
      identity: The hash of all that decides the result, which the other files carry too. Formats
        before 5 have none.
    """

    format_version: int = FORMAT_VERSION
    seed: int
    by_seed_alone: bool = False
    copy_rule: CopyRule = dataclasses.field(default_factory=CopyRule)
    model: str
    stock_model: bool
    loss: str
    identity: str | None = None


@dataclasses.dataclass(frozen=True, kw_only=True)
class RunManifest(Manifest):
    """All that was decided about a run.

    Attributes:
      key_words: Its key, if that is not the seed's.
      dataset: The data's name, for the reader; `fingerprints` identify it.
      fingerprints: The hashes of the data.
      subgroups: A hash of each subgroup column, if they were recorded.
      scaling: The argument of `prepare`.
      declared_classes: Whether the user declared the classes.
      n_encoded: The first examples that the encoding was fitted on; None for the default slice.
      plan: The plan.
      plan_alone: For a run of a sweep, the plan before it paid for being one of several.
      recipe: The fields of the recipe that was used.
      learner: The name of the user's own learner, if one took the recipe's place.
      learner_fields: A hash of each of that learner's fields, if they were recorded.
      choices: What the pilot chose.
      config: The config as it was asked for. A run that was made step by step has none.
      reading: What was understood of the data's source.
    """

    key_words: tuple[int, int] | None = None
    dataset: str
    fingerprints: dict[str, str]
    subgroups: dict[str, str] | None = None
    scaling: str | None = None
    declared_classes: bool
    n_encoded: int | None = None
    plan: Plan
    plan_alone: Plan | None = None
    recipe: dict[str, Any] = dataclasses.field(default_factory=dict)
    learner: str | None = None
    learner_fields: dict[str, str] | None = None
    choices: Choices = dataclasses.field(default_factory=Choices)
    config: dict[str, Any] | None = None
    reading: Reading | None = None

    @classmethod
    def of(cls, sample: Sample, **fields: Any) -> "RunManifest":
        """The manifest of a run on this sample."""
        return cls(
            seed=sample.seed,
            by_seed_alone=sample.by_seed_alone,
            copy_rule=sample.copy_rule,
            dataset=sample.name,
            fingerprints=sample.fingerprints,
            subgroups=hash_subgroups(sample),
            declared_classes=sample.declares_classes,
            reading=sample.reading,
            **fields,
        )

    @property
    def key(self) -> jax.Array:
        """The key that `fit` and `measure` get."""
        words = self.key_words
        return seed_key(self.seed) if words is None else key_of(np.array(words, np.uint32))

    @property
    def origin(self) -> Origin:
        """What decides the order of the examples."""
        return Origin(self.fingerprints["train"], self.seed, self.by_seed_alone)

    @property
    def trainer(self) -> Trainer:
        """Who trained the posteriors."""
        trainers = {name: trainer for trainer, name in LEARNER_NAMES.items()}
        return trainers.get(self.learner, Trainer.OWN_LEARNER)

    def run_config(self) -> RunConfig:
        """The config. It only names the functions of the user's own."""
        if self.config is None:
            raise RpbError("the run was made step by step, and so has no config to go on from")
        settings = dict(self.config)
        settings["recipe"] = own_functions.recipe_from_record(settings["recipe"])
        return RunConfig(**settings)


@dataclasses.dataclass(frozen=True, kw_only=True)
class StreamManifest(Manifest):
    """All that a stream was started with. `settings` are its own defaults for the recipe."""

    budget: StreamBudget
    frozen: tuple[str, ...]
    preset: str
    scaling: str | None
    classes: tuple[str, ...] | None
    settings: dict[str, Any]
    assumptions: tuple[str, ...]


def config_record(config: RunConfig, network: Network, loss: Loss) -> dict[str, Any]:
    """A config as a manifest holds it."""
    recipe = own_functions.recipe_record(config.recipe, network, loss)
    return as_plain(vars(config) | {"recipe": recipe})
