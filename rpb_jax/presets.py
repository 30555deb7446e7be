"""The presets: functions that return a `RunConfig` for a `Problem` of a given size and shape."""

from rpb_jax.engine.presets import fast, neurips, paper, tight
from rpb_jax.engine.problem import Problem

__all__ = ["Problem", "fast", "neurips", "paper", "tight"]
