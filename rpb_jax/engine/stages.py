"""One stage, of a run or of a stream: training its posterior, and the classifier to certify."""

import dataclasses
import inspect
from typing import Any, NamedTuple, TypeVar

import jax
import numpy as np

from rpb_jax.backend.device_examples import DeviceExamples
from rpb_jax.base.errors import RpbError
from rpb_jax.base.trees import PyTree
from rpb_jax.networks.network import Network
from rpb_jax.posteriors import Gaussian, Posterior
from rpb_jax.randomness.keys import Purpose, derive, private_key
from rpb_jax.training.gradient_learner import GradientLearner
from rpb_jax.training.learner import Learner, StageTask
from rpb_jax.training.loop import DivergedError
from rpb_jax.training.losses import Loss
from rpb_jax.training.recipe import Recipe

Tree = TypeVar("Tree")

# A KL of one nat for each example is vacuous already. This much for each example, and for each
# weight too, is a runaway optimizer.
_RUNAWAY_KL_PER_EXAMPLE = 1000


class FixedNetwork(NamedTuple):
    """A classifier without randomness: one value for each of the model's random parameters."""

    params: PyTree


# A posterior stands for its randomized classifier.
Classifier = Posterior | FixedNetwork


class StageClassifier(NamedTuple):
    """A stage's classifier, and what its bound pays for having seen the data.

    Attributes:
      classifier: What is measured, and what predicts.
      kl: KL(π_t‖π_{t-1}); None for a deterministic stage, which saw none of its evaluation data.
      log_ratio: For one drawn network, ln(dπ_t/dπ_{t-1}) at it.
    """

    classifier: Classifier
    kl: float | None = None
    log_ratio: float | None = None


def learner_for(given: Any, network: Network, recipe: Recipe, loss: Loss) -> Learner:
    """The user's learner, the one that their class or function makes, or else the built-in one."""
    built_in = GradientLearner(network, recipe, loss)
    built_in.check()
    if given is None:
        return built_in
    is_factory = inspect.isclass(given) or (callable(given) and not isinstance(given, Learner))
    learner = given(network) if is_factory else given
    if not isinstance(learner, Learner):
        raise RpbError(
            "a learner has the methods initial(key) and fit(key, prior, examples, stage), which "
            f"a {type(learner).__name__} lacks"
        )
    return learner


def first_prior(key: jax.Array, learner: Learner) -> Posterior:
    """The learner's π_0, from the run's key."""
    prior = learner.initial(derive(private_key(key), Purpose.FIRST_PRIOR))
    if not isinstance(prior, Posterior):
        raise RpbError(f"a learner's first prior must be a Posterior, not a {type(prior).__name__}")
    return _copy(prior)


def learn(
    learner: Learner, key: jax.Array, prior: Posterior, examples: DeviceExamples, task: StageTask
) -> Posterior:
    """Has the learner train a stage, and shows it no example after the stage's chunk.

    Raises:
      DivergedError: The result is not finite, or absurdly far from the prior.
    """
    return accepted(learner.fit(*as_shown(key, prior, examples, task)), prior, task)


def as_shown(
    key: jax.Array, prior: Posterior, examples: DeviceExamples, task: StageTask
) -> tuple[jax.Array, Posterior, DeviceExamples, StageTask]:
    """What the learner gets: a key of the stage's own, no later example, and copies.

    A learner that changed the prior in place would hide its own KL, and the reference is often the
    prior itself.
    """
    task = dataclasses.replace(task, reference=_copy(task.reference))
    key = derive(key, Purpose.TRAIN, task.number)
    return key, _copy(prior), examples.first(task.chunk.stop), task


def accepted(posterior: Posterior, prior: Posterior, task: StageTask) -> Posterior:
    """A copy of what a learner returned, if that is a finite distribution of the right family."""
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
        raise DivergedError(f"in stage {task.number}")
    return posterior


def classifier_of(
    key: jax.Array, t: int, posterior: Posterior, prior: Posterior, kind: str
) -> StageClassifier:
    """Stage t's classifier, with its KL recomputed from the parameters as they are stored.

    Args:
      key: The key of measuring. The one draw of a single network derives from it.
      t: The stage.
      posterior: π_t.
      prior: π_{t-1}.
      kind: "randomized", "single" or "deterministic".
    """
    if kind == "deterministic":
        return StageClassifier(FixedNetwork(posterior.mean))
    kl = float(posterior.kl(prior))
    if kind == "randomized":
        return StageClassifier(posterior, kl)
    params, ratio = posterior.sample_with_log_ratio(derive(key, Purpose.FIXED_NETWORK, t), prior)
    return StageClassifier(FixedNetwork(_copy(params)), kl, float(ratio))


def _copy(tree: Tree) -> Tree:
    """The same arrays on the host, shared with nobody."""
    return jax.tree.map(np.array, tree)
