"""The stock learner: gradient descent on a bound, as a `Recipe` says."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from rpb_jax.backend.devices import Devices
from rpb_jax.backend.feed import Feed
from rpb_jax.certificates.plan import PriorGrid
from rpb_jax.core import Goal
from rpb_jax.errors import RpbError
from rpb_jax.keys import fold_in
from rpb_jax.networks.network import Network
from rpb_jax.posteriors import Gaussian, Posterior
from rpb_jax.posteriors.families import family_named
from rpb_jax.training import batch_statistics, loop, narrowing, own_functions, prior_grid
from rpb_jax.training.learner import Assignment, StageTask
from rpb_jax.training.losses import ZERO_ONE, Loss
from rpb_jax.training.recipe import Recipe
from rpb_jax.training.step import Trainer
from rpb_jax.trees import PyTree

_OPTIMIZERS_NUMBERS = ("learning_rate", "point_learning_rate", "weight_decay")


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
        _trainer(self.network, self.recipe, self.loss).check()

    def initial(self, key: jax.Array) -> Posterior:
        """π_0, of the recipe's family, around the model's starting weights."""
        family = self.recipe.posterior
        start = family_named(family).start if isinstance(family, str) else family
        return start(key, *self.recipe.first_prior(self.network))

    def fit(self, key: jax.Array, prior: Posterior, examples: Feed, stage: StageTask) -> Posterior:
        """See `Learner`."""
        return fit_side_by_side([Assignment(self, key, prior, examples, stage)])[0]

    def work(self, stage: StageTask) -> int:
        """The examples that all of the stage's steps go through, for estimating the time left."""
        recipe = self.recipe.for_stage(stage.number)
        examples, point = len(_positions(recipe, stage)), _fits_one_network(recipe, stage)
        return recipe.batch_size * recipe.steps(examples, point=point)

    def record(self) -> dict[str, Any]:
        """The recipe as plain data, with a name and a hash in place of each function."""
        return own_functions.recipe_record(_trainer(self.network, self.recipe, self.loss))

    def _job(self, key: jax.Array, prior: Posterior, examples: Feed, stage: StageTask) -> loop.Job:
        recipe = self.recipe.for_stage(stage.number)
        positions, is_point = _positions(recipe, stage), _fits_one_network(recipe, stage)
        trainer = trainer_for(self.network, recipe, self.loss, point=is_point)
        steps, reference, start = recipe.steps(len(positions), point=is_point), None, prior
        if is_point:
            start = Gaussian.around(prior.mean, 0)
        else:
            own_functions.warn_of_tiny_steps(self.network, recipe, steps, stage.number)
            reference = _training_reference(recipe, prior, stage)
            if stage.prior_grid is not None:
                trainer, start = _within_grid(trainer, prior, stage.prior_grid)
        goal = Goal(
            n_eval=stage.n_eval,
            steps=steps,
            gamma=0.0 if reference is None else stage.gamma,
            kl_weight=recipe.kl_weight * recipe.kl_discount**stage.stages_left,
            delta=stage.delta,
            regularizers=recipe.regularizers if is_point else None,
        )
        return loop.Job(key, trainer, start, examples, positions, goal, reference, stage.log)

    def _warm_start(self, stage: Assignment, mean: PyTree) -> Posterior:
        """The prior's distribution around a network that the stage has fitted."""
        start = stage.prior.moved_to(mean)  # type: ignore[attr-defined]
        most = self.recipe.for_stage(stage.task.number).output_noise
        if not most or stage.task.has_bound or not isinstance(start, Gaussian):
            return start
        key, are_logits = fold_in(stage.key, 3), self.loss.name == ZERO_ONE.name
        examples = stage.examples.first(stage.task.chunk.stop)
        return narrowing.narrowed(key, self.network, start, examples, most, are_logits=are_logits)


def trainer_for(network: Network, recipe: Recipe, loss: Loss, *, point: bool) -> Trainer:
    """The step of a distribution or a single network, as alike for all recipes as it can be."""
    trainer = _trainer(network, recipe, loss)
    if point:
        normalizes = batch_statistics.are_used_in_training(network)
        trainer = dataclasses.replace(trainer, kind="point", normalizes_batches=normalizes)
    names = [name for name in _OPTIMIZERS_NUMBERS if not callable(getattr(recipe, name))]
    return dataclasses.replace(
        trainer,
        recipe=dataclasses.replace(
            recipe.for_compiling(), **{n: getattr(Recipe, n) for n in names}
        ),
        numbers={name: np.float32(getattr(recipe, name)) for name in names},
    )


def fit_side_by_side(assignments: Sequence[Assignment]) -> list[Posterior]:
    """What each stock learner's `fit` gives. Stages that compute alike are vmapped together."""
    jobs = [learner._job(*arguments) for learner, *arguments in assignments]  # type: ignore[attr-defined]
    results: list[Any] = loop.train(jobs)
    for i, (assigned, job) in enumerate(zip(assignments, jobs, strict=True)):
        if job.trainer.kind == "point" and not assigned.task.deterministic:
            results[i] = assigned.learner._warm_start(assigned, results[i].mean)  # type: ignore[attr-defined]
    return results


def _trainer(network: Network, recipe: Recipe, loss: Loss) -> Trainer:
    if recipe.bfloat16:
        Devices.all().check_bfloat16()
    trainer = Trainer(network, recipe, loss)
    return dataclasses.replace(trainer, revision=str(own_functions.described(trainer)))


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


def _within_grid(trainer: Trainer, prior: Posterior, grid: PriorGrid) -> tuple[Trainer, Gaussian]:
    """A trainer that expects no wider prior than the grid has, and a start that is no wider."""
    if not isinstance(prior, Gaussian):
        raise RpbError("a prior grid needs the posterior family gaussian")
    widest = prior_grid.widest_std(grid)
    narrowed = jax.tree.map(lambda std: np.minimum(std, np.float32(widest)), prior.std)
    trainer = dataclasses.replace(trainer, kind="posterior_and_prior_std", widest_prior_std=widest)
    return trainer, prior._replace(std=narrowed)
