"""One stage, of a run or of a stream: training its posterior, and the classifier to certify."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import NamedTuple, TypeVar

import jax
import numpy as np

from rpb_jax.errors import RpbError
from rpb_jax.keys import Purpose, derive
from rpb_jax.posteriors import Gaussian, Posterior
from rpb_jax.training.gradient_learner import fit_side_by_side
from rpb_jax.training.learner import Assignment, Learner, StageTask
from rpb_jax.training.loop import DivergedError
from rpb_jax.trees import PyTree, by_path, shaped_like

Tree = TypeVar("Tree")

# A KL of one nat for each example is vacuous already. This much for each example, and for each
# weight too, is a runaway optimizer.
_RUNAWAY_KL_PER_EXAMPLE = 1000


class FixedNetwork(NamedTuple):
    """A classifier without randomness: one value for each of the model's random parameters."""

    params: PyTree

    def to_arrays(self) -> dict[str, np.ndarray]:
        return by_path(self.params)

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, np.ndarray], like: PyTree) -> "FixedNetwork":
        return cls(shaped_like(like, dict(arrays)))


# A posterior stands for its randomized classifier.
Classifier = Posterior | FixedNetwork


class Certified(NamedTuple):
    """A stage's classifier, and what its bound pays for having seen the data.

    Attributes:
      classifier: What is measured, and what predicts.
      kl: KL(π_t‖π_{t-1}); None for a deterministic stage, which saw none of its evaluation data.
      log_ratio: For one drawn network, ln(dπ_t/dπ_{t-1}) at it.
    """

    classifier: Classifier
    kl: float | None = None
    log_ratio: float | None = None


def first_prior(key: jax.Array, learner: Learner) -> Posterior:
    """The learner's π_0."""
    prior = learner.initial(derive(key, Purpose.FIRST_PRIOR))
    if not isinstance(prior, Posterior):
        raise RpbError(f"a learner's first prior must be a Posterior, not a {type(prior).__name__}")
    return _copy(prior)


def train_stage(stage: Assignment) -> Posterior:
    """Has the learner train a stage, and shows it no example after the stage's chunk.

    Raises:
      DivergedError: The result is not finite, or absurdly far from the prior.
    """
    return _checked(stage.learner.fit(*_as_shown(stage)[1:]), stage.prior, stage.task)


def train_side_by_side(stages: Sequence[Assignment]) -> list[Posterior]:
    """`train_stage` for stages of several runs, all of which have the stock learner."""
    pairs = zip(fit_side_by_side(list(map(_as_shown, stages))), stages, strict=True)
    return [_checked(posterior, stage.prior, stage.task) for posterior, stage in pairs]


def _as_shown(stage: Assignment) -> Assignment:
    """What the learner gets: a key of the stage's own, no later example, and copies.

    A learner that changed the prior in place would hide its own KL, and the reference is often the
    prior itself.
    """
    learner, key, prior, feed, task = stage
    key = derive(key, Purpose.TRAIN, task.number)
    task = dataclasses.replace(task, reference=_copy(task.reference))
    return Assignment(learner, key, _copy(prior), feed.first(task.chunk.stop), task)


def _checked(posterior: Posterior, prior: Posterior, task: StageTask) -> Posterior:
    if not isinstance(posterior, Posterior if task.deterministic else type(prior)):
        raise RpbError(
            f"the learner must return a {type(prior).__name__}, like its prior, not a "
            f"{type(posterior).__name__}"
        )
    posterior = _copy(Gaussian.around(posterior.mean, 0) if task.deterministic else posterior)
    is_sane = all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(posterior))
    if is_sane and not task.deterministic:
        weights = sum(leaf.size for leaf in jax.tree.leaves(prior.mean))
        limit = _RUNAWAY_KL_PER_EXAMPLE * max(task.n_eval, weights, 1000)
        is_free = not task.has_bound or task.prior_grid is not None
        is_sane = posterior.kl(prior) < (np.inf if is_free else limit)
    if not is_sane:
        raise DivergedError(f"training diverged in stage {task.number}: lower the learning rate")
    return posterior


def certified(
    key: jax.Array, t: int, posterior: Posterior, prior: Posterior, kind: str
) -> Certified:
    """Stage t's classifier, with its KL recomputed from the parameters as they are stored.

    Args:
      key: The key of measuring. The one draw of a single network derives from it.
      t: The stage.
      posterior: π_t.
      prior: π_{t-1}.
      kind: "randomized", "single" or "deterministic".
    """
    if kind == "deterministic":
        return Certified(FixedNetwork(posterior.mean))
    kl = float(posterior.kl(prior))
    if kind == "randomized":
        return Certified(posterior, kl)
    params, ratio = posterior.sample_with_log_ratio(derive(key, Purpose.FIXED_NETWORK, t), prior)
    return Certified(FixedNetwork(_copy(params)), kl, float(ratio))


def _copy(tree: Tree) -> Tree:
    """The same arrays on the host, shared with nobody."""
    return jax.tree.map(np.array, tree)
