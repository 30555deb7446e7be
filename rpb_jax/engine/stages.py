"""One stage, of a run or of a stream: training its posterior, and the classifier to certify."""

import dataclasses
import inspect
from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax
import numpy as np

from rpb_jax.backend.device_examples import DeviceExamples
from rpb_jax.base.errors import RpbError
from rpb_jax.base.trees import PyTree
from rpb_jax.networks.network import Network
from rpb_jax.posteriors import Gaussian, Posterior
from rpb_jax.randomness.keys import Purpose, derive_key, derive_private_key
from rpb_jax.training.divergence import DivergedError
from rpb_jax.training.gradient_learner import GradientLearner
from rpb_jax.training.learner import Learner, StageTask
from rpb_jax.training.losses import Loss
from rpb_jax.training.recipe import Recipe

Tree = TypeVar("Tree")

# A KL of one nat for each example is vacuous already. This much for each example, and for each
# weight too, is a runaway optimizer. A small problem counts as one of the least size.
_RUNAWAY_KL_PER_EXAMPLE = 1000
_LEAST_PROBLEM_SIZE = 1000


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


class LearnerArguments(NamedTuple):
    """The arguments of `Learner.fit`, in order."""

    key: jax.Array
    prior: Posterior
    examples: DeviceExamples
    stage: StageTask


def choose_learner(
    given: Learner | Callable[[Network], Learner] | None,
    network: Network,
    recipe: Recipe,
    loss: Loss,
) -> Learner:
    """The user's learner, the one that their class or function makes, or else the built-in one."""
    built_in = GradientLearner(network, recipe, loss)
    built_in.check()
    if given is None:
        return built_in
    learner: object = given
    # A learner's class has the methods of a learner too.
    if callable(given) and (inspect.isclass(given) or not isinstance(given, Learner)):
        learner = given(network)
    if not isinstance(learner, Learner):
        raise RpbError(
            "a learner has the methods initial(key) and fit(key, prior, examples, stage), which "
            f"a {type(learner).__name__} lacks"
        )
    return learner


def make_first_prior(key: jax.Array, learner: Learner) -> Posterior:
    """The learner's π_0, from the run's key."""
    prior = learner.initial(derive_key(derive_private_key(key), Purpose.FIRST_PRIOR))
    if not isinstance(prior, Posterior):
        raise RpbError(f"a learner's first prior must be a Posterior, not a {type(prior).__name__}")
    return _copy_to_host(prior)


def learn(
    learner: Learner, key: jax.Array, prior: Posterior, examples: DeviceExamples, task: StageTask
) -> Posterior:
    """Has the learner train a stage, and shows it no example after the stage's chunk.

    Raises:
      DivergedError: The result is not finite, or absurdly far from the prior.
    """
    arguments = make_learner_arguments(key, prior, examples, task)
    return validate_posterior(learner.fit(*arguments), prior, task)


def make_learner_arguments(
    key: jax.Array, prior: Posterior, examples: DeviceExamples, task: StageTask
) -> LearnerArguments:
    """What the learner gets: a key of the stage's own, and no example after the stage's chunk.

    The prior and the reference are copies. A learner that changed the prior in place would hide its
    own KL, and the reference is often the prior itself.
    """
    task = dataclasses.replace(task, reference=_copy_to_host(task.reference))
    key = derive_key(key, Purpose.TRAIN, task.number)
    return LearnerArguments(key, _copy_to_host(prior), examples.first(task.chunk.stop), task)


def validate_posterior(posterior: Posterior, prior: Posterior, task: StageTask) -> Posterior:
    """A copy of what a learner returned, which must be a distribution of the prior's family.

    Of a deterministic stage only the mean is kept, so any family will do there.

    Raises:
      DivergedError: It is not finite, or absurdly far from the prior.
    """
    family = Posterior if task.deterministic else type(prior)
    if not isinstance(posterior, family):
        raise RpbError(
            f"the learner must return a {type(prior).__name__}, like its prior, not a "
            f"{type(posterior).__name__}"
        )
    if task.deterministic:
        posterior = Gaussian.around(posterior.mean, std=0)
    posterior = _copy_to_host(posterior)
    if not _has_stayed_finite(posterior, prior, task):
        raise DivergedError(f"in stage {task.number}")
    return posterior


def _has_stayed_finite(posterior: Posterior, prior: Posterior, task: StageTask) -> bool:
    """Whether the weights and the KL are finite, and a KL that a bound pays for is not absurd."""
    if not all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(posterior)):
        return False
    if task.deterministic:
        return True
    kl = posterior.kl(prior)
    is_paid_for = task.has_bound and task.prior_grid is None
    if not is_paid_for:
        return kl < np.inf
    n_weights = sum(leaf.size for leaf in jax.tree.leaves(prior.mean))
    return kl < _RUNAWAY_KL_PER_EXAMPLE * max(task.n_eval, n_weights, _LEAST_PROBLEM_SIZE)


def make_stage_classifier(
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
    params, ratio = posterior.sample_with_log_ratio(
        derive_key(key, Purpose.FIXED_NETWORK, t), prior
    )
    return StageClassifier(FixedNetwork(_copy_to_host(params)), kl, float(ratio))


def _copy_to_host(tree: Tree) -> Tree:
    """The same arrays on the host, shared with nobody."""
    return jax.tree.map(np.array, tree)
