"""The presets: functions that return a `RunConfig` for a `Problem` of a given size and shape."""

from rpb_jax.engine.presets import Problem, fast, neurips, paper, tight

__all__ = ["Problem", "fast", "neurips", "paper", "tight"]
