"""A run's posteriors, with a record of how they were made."""

import dataclasses
import hashlib
import warnings
from collections.abc import Sequence
from typing import NamedTuple

import jax
import numpy as np

from rpb_jax.base.errors import RpbError, RpbWarning
from rpb_jax.certificates.plan import Plan
from rpb_jax.data import Sample
from rpb_jax.posteriors import Posterior
from rpb_jax.randomness.keys import private_key

DECLARED = "declared"
OWN_LEARNER = "The user's own learner used no examples but those that it was handed."
_DECLARATION = (
    "The posteriors were made outside rpb_jax. The user declares that the first prior depends on "
    "no example that a stage is evaluated on, and that each stage and reference depends only on "
    "the chunks that the plan gives it and those before them."
)


class Origin(NamedTuple):
    """What decides the order of the examples."""

    fingerprint: str
    seed: int
    by_seed_alone: bool

    @classmethod
    def of(cls, sample: Sample) -> "Origin":
        return cls(sample.fingerprint, sample.seed, sample.by_seed_alone)

    def measuring_key(self, key: jax.Array) -> jax.Array:
        """The root of all draws that a bound's confidence is over. Any other data give another."""
        return key if self.by_seed_alone else private_key(key, self.fingerprint)


class Posteriors(NamedTuple):
    """What `fit` returns, and `measure` takes.

    Attributes:
      stages: π_0 … π_T.
      reference: The deterministic reference h*, if the plan has one.
      provenance: Hashes of the data, their order, the chunks and the distributions. `measure`
        refuses other data or chunks, which could evaluate a stage on what its prior has seen.
    """

    stages: tuple[Posterior, ...]
    reference: Posterior | None
    provenance: str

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
        not the plan's. Call `core.train_stage` in a `Learner` instead.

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
                "shuffles the rows for itself: call core.train_stage in a Learner instead"
            )
        return cls(tuple(stages), reference, DECLARED)


def fitted(
    plan: Plan,
    origin: Origin,
    stages: Sequence[Posterior],
    reference: Posterior | None,
    *,
    own_learner: bool,
) -> Posteriors:
    """Posteriors that the engine trained under this plan."""
    provenance = f"{_hash_of_plan(plan, origin)} {_hash_of_arrays((stages, reference))}"
    return Posteriors(tuple(stages), reference, provenance + " learner" * own_learner)


def assumptions_about(posteriors: Posteriors, plan: Plan, sample: Sample) -> tuple[str, ...]:
    """What must be taken on trust of these posteriors. Refuses those of another plan or order."""
    stages, reference, provenance = posteriors
    of_plan, of_arrays, learner, *_ = *provenance.split(" "), "", ""
    if of_plan not in (DECLARED, _hash_of_plan(plan, Origin.of(sample))):
        raise RpbError(
            "the posteriors were fitted on other data, in another order, or under a plan with "
            "other chunks or another prior grid: for those of a stored run, use `run.measure(data)`"
        )
    if len(stages) != len(plan.stages) + 1 or not all(isinstance(s, Posterior) for s in stages):
        raise RpbError(f"the plan needs {len(plan.stages) + 1} posteriors, from the first prior on")
    if plan.reference_train is not None and reference is None:
        raise RpbError("the plan has a deterministic reference, but the posteriors have none")
    if of_plan == DECLARED:
        return (_DECLARATION,)
    if of_arrays == _hash_of_arrays((stages, reference)):
        return (OWN_LEARNER,) if learner else ()
    message = "These are not the posteriors that `fit` made, so they count as made outside."
    warnings.warn(f"{message} See Posteriors.from_outside.", RpbWarning, stacklevel=3)
    return (_DECLARATION,)


def _hash_of_plan(plan: Plan, origin: Origin) -> str:
    seen = [stage.train.stop for stage in plan.stages]
    seen += [plan.reference_train.stop] if plan.reference_train else []
    grid = [] if plan.prior_grid is None else map(float, dataclasses.astuple(plan.prior_grid))
    return hashlib.sha256(" ".join(map(str, [*origin, *seen, *grid])).encode()).hexdigest()


def _hash_of_arrays(tree: object) -> str:
    digest = hashlib.sha256()
    for leaf in jax.tree.leaves(tree):
        digest.update(np.asarray(leaf).tobytes())
    return digest.hexdigest()
