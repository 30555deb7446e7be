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
from rpb_jax.randomness.keys import make_seed_key, wrap_key_words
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
    """What a run and a stream both record. It is written first, and never changes.

    Attributes:
      format_version: The version of the format that the directory was begun in.
      seed: The seed of the shuffle and of all keys.
      by_seed_alone: Whether the shuffle and the random keys come from the seed alone, as in format
        1. Later formats mix in a hash of the data.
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
      key_words: The two numbers of its JAX key, if that is not the seed's.
      dataset: The data's name, for the reader; `fingerprints` identify it.
      fingerprints: The hashes of the data.
      subgroups: A hash of each subgroup column, if they were recorded.
      scaling: How the inputs were scaled: "auto" or "none".
      declared_classes: Whether the user declared the classes.
      n_encoded: The first examples that the encoding was fitted on; None for the default slice.
      plan: Which examples train and evaluate each stage, and the shares of δ.
      plan_alone: For a run of a sweep, the plan before its δ was divided among the runs.
      recipe: The fields of the recipe that was used.
      learner: The name of the user's own learner, if one took the recipe's place.
      learner_fields: A hash of each of that learner's fields, if they were recorded.
      choices: What the pilot chose.
      config: The config as it was asked for. A run that was made step by step has none.
      reading: The account of how the data were read: their rows, columns and form.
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
    def for_sample(cls, sample: Sample, **fields: Any) -> "RunManifest":
        """The manifest of a run on this sample, with these values of the other fields."""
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
        if self.key_words is None:
            return make_seed_key(self.seed)
        return wrap_key_words(np.array(self.key_words, np.uint32))

    @property
    def origin(self) -> Origin:
        """What decides the order of the examples."""
        return Origin(self.fingerprints["train"], self.seed, self.by_seed_alone)

    @property
    def trainer(self) -> Trainer:
        """Who trained the posteriors."""
        trainers = {name: trainer for trainer, name in LEARNER_NAMES.items()}
        return trainers.get(self.learner, Trainer.OWN_LEARNER)

    def restore_config(self) -> RunConfig:
        """The config as it was asked for. Of a function of the user's own it has only a name."""
        if self.config is None:
            raise RpbError("the run was made step by step, and so has no config to go on from")
        settings = dict(self.config)
        settings["recipe"] = own_functions.restore_recipe(settings["recipe"])
        return RunConfig(**settings)


@dataclasses.dataclass(frozen=True, kw_only=True)
class StreamManifest(Manifest):
    """All that a stream was started with.

    Attributes:
      budget: How δ and δ′ are spent, for all stages and dates together.
      frozen: The patterns of the parameters that are neither trained nor random.
      preset: The name of the preset that gives each update its recipe.
      scaling: The setting of that name.
      classes: The classes as texts, if the user declared them.
      settings: The stream's own defaults for the recipe.
      assumptions: What its certificates take on trust.
    """

    budget: StreamBudget
    frozen: tuple[str, ...]
    preset: str
    scaling: str | None
    classes: tuple[str, ...] | None
    settings: dict[str, Any]
    assumptions: tuple[str, ...]


def record_config(config: RunConfig, network: Network, loss: Loss) -> dict[str, Any]:
    """The config as plain data, in which a function of the user's own is known by its hash."""
    recipe = own_functions.dump_recipe(config.recipe, network, loss)
    return as_plain(vars(config) | {"recipe": recipe})
