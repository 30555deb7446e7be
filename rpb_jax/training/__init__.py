"""Training a posterior from a prior: the recipe, the loss and the stateless step."""

from rpb_jax.training.losses import Loss
from rpb_jax.training.recipe import Recipe
from rpb_jax.training.step import Batch, Goal, Trainer

__all__ = ["Batch", "Goal", "Loss", "Recipe", "Trainer"]
