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
from rpb_jax.posteriors.families import family_named
from rpb_jax.randomness.keys import fold_in
from rpb_jax.training import loop, narrowing, own_functions, prior_grid
from rpb_jax.training.learner import StageTask
from rpb_jax.training.losses import ZERO_ONE, Loss
from rpb_jax.training.recipe import Recipe
from rpb_jax.training.step import RecipeStep


@dataclasses.dataclass(frozen=True)
class GradientLearner:
    """The `Learner` that `train` uses by default. Wrap it to change a part of what it does."""

    network: Network
    recipe: Recipe
    loss: Loss = ZERO_ONE

    def check(self) -> None:
        """Refuses an optimizer, a function or a loss that does not fit the network."""
        if self.recipe.posterior == "low_rank" and (
            self.recipe.warm_start or self.recipe.ignore_kl
        ):
            raise RpbError(
                "the posterior low_rank stays in a fixed subspace, which a stage that fits one "
                "network leaves: use --preset=fast, or pass --nowarm_start and --noignore_kl"
            )
        if self.recipe.bfloat16:
            Devices.all().check_bfloat16()
        own_functions.described(self.recipe, self.network, self.loss)
        jax.eval_shape(self.loss, *self.loss.arguments(self.network))

    def initial(self, key: jax.Array) -> Posterior:
        """π_0, of the recipe's family, around the model's starting weights."""
        family = self.recipe.posterior
        start = family_named(family).start if isinstance(family, str) else family
        return start(key, *self.recipe.first_prior(self.network))

    def fit(
        self, key: jax.Array, prior: Posterior, examples: DeviceExamples, stage: StageTask
    ) -> Posterior:
        """See `Learner`."""
        (trained,) = loop.finish([self.descent(key, prior, examples, stage)])
        return self.concluded(trained, key, prior, examples, stage)

    def descent(
        self, key: jax.Array, prior: Posterior, examples: DeviceExamples, stage: StageTask
    ) -> loop.Descent:
        """The first part of `fit`: the stage, ready for its steps."""
        recipe = self.recipe.for_stage(stage.number)
        positions, is_point = _positions(recipe, stage), _fits_one_network(recipe, stage)
        step = RecipeStep.of(self.network, recipe, self.loss, examples.devices, point=is_point)
        steps, reference, start = recipe.steps(len(positions), point=is_point), None, prior
        if is_point:
            start = Gaussian.around(prior.mean, 0)
        else:
            own_functions.warn_of_tiny_steps(self.network, recipe, steps, stage.number)
            reference = _training_reference(recipe, prior, stage)
            if stage.prior_grid is not None:
                step, start = _within_grid(step, prior, stage.prior_grid)
        goal = Goal(
            n_eval=stage.n_eval,
            steps=steps,
            gamma=0.0 if reference is None else stage.gamma,
            kl_weight=recipe.kl_weight * recipe.kl_discount**stage.stages_left,
            delta=stage.delta,
            regularizers=recipe.regularizers if is_point else None,
        )
        return loop.Descent(key, step, start, examples, positions, goal, reference, stage.log)

    def concluded(
        self,
        trained: Posterior,
        key: jax.Array,
        prior: Posterior,
        examples: DeviceExamples,
        stage: StageTask,
    ) -> Posterior:
        """The last part of `fit`: where a stage has fitted one network, the prior moved to it."""
        recipe = self.recipe.for_stage(stage.number)
        if stage.deterministic or not _fits_one_network(recipe, stage):
            return trained
        start = prior.moved_to(trained.mean)  # type: ignore[attr-defined]
        if not recipe.output_noise or stage.has_bound or not isinstance(start, Gaussian):
            return start
        return narrowing.narrowed(
            fold_in(key, 3),
            self.network,
            start,
            examples.first(stage.chunk.stop),
            recipe.output_noise,
            are_logits=self.loss.name == ZERO_ONE.name,
        )

    def work(self, stage: StageTask) -> int:
        """The examples that all of the stage's steps go through, for estimating the time left."""
        recipe = self.recipe.for_stage(stage.number)
        examples, point = len(_positions(recipe, stage)), _fits_one_network(recipe, stage)
        return recipe.batch_size * recipe.steps(examples, point=point)


def _positions(recipe: Recipe, stage: StageTask) -> range:
    return range(stage.chunk.stop) if recipe.revisit and stage.number else stage.chunk


def _fits_one_network(recipe: Recipe, stage: StageTask) -> bool:
    is_warm_start = stage.number == 1 and recipe.warm_start and not stage.has_bound
    return stage.deterministic or is_warm_start or recipe.ignore_kl


def _training_reference(recipe: Recipe, prior: Posterior, stage: StageTask) -> Posterior | None:
    """What the objective's excess loss compares with; None trains on the plain loss."""
    if stage.gamma == 0 or recipe.excess == "never":
        return None
    return prior if stage.reference is None and recipe.excess == "always" else stage.reference


def _within_grid(
    step: RecipeStep, prior: Posterior, grid: PriorGrid
) -> tuple[RecipeStep, Gaussian]:
    """A step that expects no wider prior than the grid has, and a start that is no wider."""
    if not isinstance(prior, Gaussian):
        raise RpbError("a prior grid needs the posterior family gaussian")
    widest = prior_grid.widest_std(grid)
    narrowed = jax.tree.map(lambda std: np.minimum(std, np.float32(widest)), prior.std)
    step = dataclasses.replace(step, kind="posterior_and_prior_std", widest_prior_std=widest)
    return step, prior._replace(std=narrowed)
