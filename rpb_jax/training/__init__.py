"""Training a posterior from a prior: what a learner is, and the built-in one."""

from rpb_jax.training.gradient_learner import GradientLearner
from rpb_jax.training.learner import Learner, StageLog, StageTask

__all__ = ["GradientLearner", "Learner", "StageLog", "StageTask"]
