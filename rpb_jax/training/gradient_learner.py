"""The built-in learner: gradient descent on a bound, as a `Recipe` says."""

import dataclasses

import jax
import numpy as np

from rpb_jax.backend.device_examples import DeviceExamples
from rpb_jax.backend.devices import Devices
from rpb_jax.base.errors import RpbError
from rpb_jax.certificates.plan import PriorGrid
from rpb_jax.core import Goal
from rpb_jax.networks.network import Network
from rpb_jax.posteriors import Gaussian, Posterior
from rpb_jax.posteriors.families import get_family
from rpb_jax.randomness.keys import fold_in_eagerly
from rpb_jax.training import loop, narrowing, own_functions, prior_grid
from rpb_jax.training.descent import Descent
from rpb_jax.training.learner import StageTask
from rpb_jax.training.losses import ZERO_ONE, Loss
from rpb_jax.training.recipe import Recipe
from rpb_jax.training.step import RecipeStep

# The number of the key for narrowing among a stage's keys. The training loop uses lower ones.
_NARROWING_KEY = 3


@dataclasses.dataclass(frozen=True)
class GradientLearner:
    """The `Learner` that `train` uses by default. Wrap it to change a part of what it does.

    Each stage descends on an estimate of its own bound, equation (4) of Wu et al., Recursive
    PAC-Bayes (2024). A warm start or a deterministic stage fits one network instead.

    Attributes:
      network: The model, from `networks.build_network`.
      recipe: How it is trained.
      loss: The loss that will be certified.
    """

    network: Network
    recipe: Recipe
    loss: Loss = ZERO_ONE

    def check(self) -> None:
        """Refuses an optimizer, a function or a loss that does not fit the network."""
        fits_one_network = self.recipe.warm_start or self.recipe.ignore_kl
        if self.recipe.posterior == "low_rank" and fits_one_network:
            raise RpbError(
                "the posterior low_rank stays in a fixed subspace, which a stage that fits one "
                "network leaves: use --preset=fast, or pass --nowarm_start and --noignore_kl"
            )
        if self.recipe.bfloat16:
            Devices.all().check_bfloat16()
        # Both calls raise an error if a function fails on the network's shapes.
        own_functions.describe_own_functions(self.recipe, self.network, self.loss)
        jax.eval_shape(self.loss, *self.loss.arguments(self.network))

    def initial(self, key: jax.Array) -> Posterior:
        """π_0, of the recipe's family, around the model's starting weights."""
        family = self.recipe.posterior
        start = get_family(family).start if isinstance(family, str) else family
        return start(key, *self.recipe.first_prior(self.network))

    def fit(
        self, key: jax.Array, prior: Posterior, examples: DeviceExamples, stage: StageTask
    ) -> Posterior:
        """Trains one stage from its prior. `Learner.fit` describes the arguments."""
        (trained,) = loop.finish([self.descent(key, prior, examples, stage)])
        return self.concluded(trained, key, prior, examples, stage)

    def descent(
        self, key: jax.Array, prior: Posterior, examples: DeviceExamples, stage: StageTask
    ) -> Descent:
        """The first part of `fit`: sets up the stage's steps, which `loop.finish` takes."""
        recipe = self.recipe.for_stage(stage.number)
        positions = _choose_training_positions(recipe, stage)
        is_point = _fits_one_network(recipe, stage)
        step = RecipeStep.of(self.network, recipe, self.loss, examples.devices, point=is_point)
        steps = recipe.steps(len(positions), point=is_point)
        reference = None
        start = prior
        if is_point:
            start = Gaussian.around(prior.mean, std=0)
        else:
            own_functions.warn_of_tiny_steps(self.network, recipe, steps, stage.number)
            reference = _choose_training_reference(recipe, prior, stage)
            if stage.prior_grid is not None:
                step, start = _adapt_to_grid(step, prior, stage.prior_grid)
        goal = Goal(
            n_eval=stage.n_eval,
            steps=steps,
            gamma=0.0 if reference is None else stage.gamma,
            kl_weight=recipe.kl_weight * recipe.kl_discount**stage.stages_left,
            delta=stage.delta,
            regularizers=recipe.regularizers if is_point else None,
        )
        return Descent(key, step, start, examples, positions, goal, reference, stage.log)

    def concluded(
        self,
        trained: Posterior,
        key: jax.Array,
        prior: Posterior,
        examples: DeviceExamples,
        stage: StageTask,
    ) -> Posterior:
        """The last part of `fit`: makes the stage's posterior of what its steps gave.

        Where they fitted one network in a randomized stage, that is the prior, moved to the
        network. Around a warm start it may be narrowed too.
        """
        recipe = self.recipe.for_stage(stage.number)
        if stage.deterministic or not _fits_one_network(recipe, stage):
            return trained
        start = prior.moved_to(trained.mean)  # type: ignore[attr-defined]
        may_narrow = bool(recipe.output_noise) and not stage.has_bound
        if not may_narrow or not isinstance(start, Gaussian):
            return start
        return narrowing.narrow_noise(
            fold_in_eagerly(key, _NARROWING_KEY),
            self.network,
            start,
            examples.first(stage.chunk.stop),
            recipe.output_noise,
            are_logits=self.loss.name == ZERO_ONE.name,
        )

    def work(self, stage: StageTask) -> int:
        """The examples that all of the stage's steps go through, for estimating the time left."""
        recipe = self.recipe.for_stage(stage.number)
        n_examples = len(_choose_training_positions(recipe, stage))
        is_point = _fits_one_network(recipe, stage)
        return recipe.batch_size * recipe.steps(n_examples, point=is_point)


def _choose_training_positions(recipe: Recipe, stage: StageTask) -> range:
    """The examples that a stage trains on: its chunk, and with `revisit` the earlier ones too."""
    is_reference = stage.number == 0
    if recipe.revisit and not is_reference:
        return range(stage.chunk.stop)
    return stage.chunk


def _fits_one_network(recipe: Recipe, stage: StageTask) -> bool:
    """Whether the stage trains a single network as usual, and not a distribution on a bound."""
    is_warm_start = stage.number == 1 and recipe.warm_start and not stage.has_bound
    return stage.deterministic or is_warm_start or recipe.ignore_kl


def _choose_training_reference(
    recipe: Recipe, prior: Posterior, stage: StageTask
) -> Posterior | None:
    """What the objective's excess loss compares with; None trains on the plain loss."""
    if stage.gamma == 0 or recipe.excess == "never":
        return None
    if stage.reference is None and recipe.excess == "always":
        return prior
    return stage.reference


def _adapt_to_grid(
    step: RecipeStep, prior: Posterior, grid: PriorGrid
) -> tuple[RecipeStep, Gaussian]:
    """Adapts a step and the stage's starting point to a prior whose σ is chosen from a grid.

    The step's KL is from the best such prior, and neither σ may exceed the grid's widest.
    """
    if not isinstance(prior, Gaussian):
        raise RpbError("a prior grid needs the posterior family gaussian")
    widest = prior_grid.compute_widest_std(grid)
    narrowed = jax.tree.map(lambda std: np.minimum(std, np.float32(widest)), prior.std)
    step = dataclasses.replace(step, kind="posterior_and_prior_std", widest_prior_std=widest)
    return step, prior._replace(std=narrowed)
