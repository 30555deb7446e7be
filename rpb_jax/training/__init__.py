"""Training a posterior from a prior: learners, the recipe, the loss and the stateless step."""

from rpb_jax.core import Batch, Goal
from rpb_jax.training.gradient_learner import GradientLearner
from rpb_jax.training.learner import Learner, StageLog, StageTask
from rpb_jax.training.losses import Loss
from rpb_jax.training.recipe import Recipe
from rpb_jax.training.step import Trainer

__all__ = [
    "Batch",
    "Goal",
    "GradientLearner",
    "Learner",
    "Loss",
    "Recipe",
    "StageLog",
    "StageTask",
    "Trainer",
]
