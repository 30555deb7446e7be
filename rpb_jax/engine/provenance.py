"""A run's posteriors, with a record of how they were made."""

import dataclasses
import enum
from collections.abc import Sequence
from typing import NamedTuple

import jax

from rpb_jax.base.errors import RpbError
from rpb_jax.certificates.plan import Plan
from rpb_jax.data import Sample
from rpb_jax.engine.identity import hash_records, hash_weights
from rpb_jax.posteriors import Posterior
from rpb_jax.randomness.keys import derive_private_key

OWN_LEARNER_ASSUMPTION = "The user's own learner used no examples but those that it was handed."
_RECURSION_ASSUMPTION = (
    "The first prior, with any frozen weights, and the recursion's other arguments are taken as "
    "chosen without these examples."
)
_OUTSIDE_ASSUMPTION = (
    "The posteriors were made outside rpb_jax. The user declares that the first prior depends on "
    "no example that a stage is evaluated on, and that each stage and reference depends only on "
    "the chunks that the plan gives it and those before them."
)


class Trainer(enum.Enum):
    """Who trained a run's posteriors. The value is what a certificate then takes on trust."""

    BUILT_IN = ()
    OWN_LEARNER = (OWN_LEARNER_ASSUMPTION,)
    RECURSION = (_RECURSION_ASSUMPTION,)
    OUTSIDE = (_OUTSIDE_ASSUMPTION,)


@dataclasses.dataclass(frozen=True)
class Provenance:
    """How posteriors were made. Of those from outside rpb_jax, only the trainer is known.

    Attributes:
      trainer: Who trained them.
      chunks_hash: The hash of the data, their order, and the examples that each stage saw.
      weights_hash: The hash of the distributions as they came out.
      n_reserved: How many first examples all of them may depend on, through the preprocessing.
    """

    trainer: Trainer
    chunks_hash: str | None = None
    weights_hash: str | None = None
    n_reserved: int = 0


class Origin(NamedTuple):
    """What decides the order of the examples.

    Attributes:
      fingerprint: The hash of the training data.
      seed: The seed of the shuffle.
      by_seed_alone: Whether the shuffle and the random keys come from the seed alone, as in format
        1. Later formats mix in the fingerprint.
    """

    fingerprint: str
    seed: int
    by_seed_alone: bool

    @classmethod
    def of(cls, sample: Sample) -> "Origin":
        """The origin of this sample's order."""
        return cls(sample.fingerprint, sample.seed, sample.by_seed_alone)

    def derive_measuring_key(self, key: jax.Array) -> jax.Array:
        """Derives from a run's key the one that draws the classifiers which are measured.

        It depends on the data too, so that runs with one seed on other data draw independently.
        """
        return key if self.by_seed_alone else derive_private_key(key, self.fingerprint)


class Posteriors(NamedTuple):
    """What `fit` returns, and `measure` takes.

    Attributes:
      stages: π_0 … π_T.
      reference: The deterministic reference h*, if the plan has one.
      provenance: How they were made. `measure` refuses other data, other chunks and edited
        distributions, any of which could evaluate a stage on what its prior has seen.
    """

    stages: tuple[Posterior, ...]
    reference: Posterior | None
    provenance: Provenance

    @property
    def distributions(self) -> tuple[Posterior, ...]:
        """π_0 … π_T, and after them any reference."""
        return self.stages if self.reference is None else (*self.stages, self.reference)

    @classmethod
    def from_outside(
        cls,
        stages: Sequence[Posterior],
        reference: Posterior | None = None,
        *,
        kept_to_plan: bool = False,
    ) -> "Posteriors":
        """Posteriors that you trained yourself, for `measure`.

        Those of `core.recursion` never qualify: it shuffles the rows for itself, so its chunks are
        not the plan's. Call `certify_recursion` instead.

        Args:
          stages: π_0 … π_T.
          reference: h*, if the plan has it. Its `mean` is the network.
          kept_to_plan: Your declaration that π_0 saw no evaluation example, and π_t none after
            its chunk of `sample.train`. Nothing can check it; the certificate records it.
        """
        if kept_to_plan is not True:
            raise RpbError(
                "a certificate is false if a prior saw its stage's evaluation examples: declare "
                "that each stage saw only its own and earlier chunks of `sample.train`, with "
                "kept_to_plan=True. That is never true of posteriors from core.recursion, which "
                "shuffles the rows for itself: call certify_recursion instead"
            )
        return cls(tuple(stages), reference, Provenance(Trainer.OUTSIDE))


def record_training(
    stages: Sequence[Posterior],
    reference: Posterior | None,
    *,
    trainer: Trainer,
    plan: Plan,
    origin: Origin,
    n_reserved: int,
) -> Posteriors:
    """Joins distributions that were trained under a plan with their `Provenance`."""
    posteriors = Posteriors(tuple(stages), reference, Provenance(trainer))
    provenance = Provenance(
        trainer=trainer,
        chunks_hash=_hash_chunks(plan, origin),
        weights_hash=_hash_distributions(posteriors),
        n_reserved=n_reserved,
    )
    return posteriors._replace(provenance=provenance)


def check_posteriors(posteriors: Posteriors, plan: Plan, sample: Sample) -> None:
    """Refuses posteriors that may have seen examples which this plan evaluates them on."""
    stages, reference, provenance = posteriors
    is_declared = provenance.trainer is Trainer.OUTSIDE
    if not is_declared and provenance.chunks_hash != _hash_chunks(plan, Origin.of(sample)):
        raise RpbError(
            "the posteriors were fitted on other data, in another order, or under a plan with "
            "other chunks or another prior grid: for those of a stored run, use `run.measure(data)`"
        )
    n_needed = len(plan.stages) + 1
    if len(stages) != n_needed or not all(isinstance(stage, Posterior) for stage in stages):
        raise RpbError(f"the plan needs {n_needed} posteriors, from the first prior on")
    if plan.reference_train is not None and reference is None:
        raise RpbError("the plan has a deterministic reference, but the posteriors have none")
    if is_declared:
        return
    if plan.n_reserved < provenance.n_reserved:
        raise RpbError(
            f"the posteriors were fitted under a preprocessing that saw {provenance.n_reserved} "
            f"examples, but the plan keeps only {plan.n_reserved} out of evaluation"
        )
    if provenance.weights_hash != _hash_distributions(posteriors):
        raise RpbError(
            "these are not the posteriors that `fit` made, and a certificate is false if a prior "
            "saw its stage's evaluation examples. If none did, declare that with "
            "Posteriors.from_outside(stages, kept_to_plan=True)"
        )


def _hash_chunks(plan: Plan, origin: Origin) -> str:
    """Hashes which examples each stage and the reference may see, and any grid of priors."""
    ends = [stage.train.stop for stage in plan.stages]
    reference_end = plan.reference_train.stop if plan.reference_train else None
    grid = [] if plan.prior_grid is None else dataclasses.astuple(plan.prior_grid)
    return hash_records(origin, ends, reference_end, [float(number) for number in grid])


def _hash_distributions(posteriors: Posteriors) -> str:
    return hash_weights([each.to_arrays() for each in posteriors.distributions])
