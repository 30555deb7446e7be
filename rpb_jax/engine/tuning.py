"""The settings that the pilot compares, and its search among them."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from rpb_jax.engine.cross_validation import Validation
from rpb_jax.training import Recipe

Settings = dict[str, Any]


class Ladder(NamedTuple):
    """Settings in order of one strength.

    Attributes:
      rungs: The strengths, rising.
      start: The index of the strength that is tried first.
      settings: `settings(strength, examples)` gives the recipe's changes for so many examples.
    """

    rungs: Sequence[float]
    start: int
    settings: Callable[[float, int], Settings]

    def usual(self, examples: int) -> Settings:
        """The settings of the first rung to try, for a run that tries none."""
        return self.settings(self.rungs[self.start], examples)

    def climb(self, validate: Callable[[float], Validation]) -> tuple[float, Validation]:
        """The best strength that is reached by stepping down, or else up, while the score falls."""
        index, best = self.start, validate(self.rungs[self.start])
        for direction in (-1, 1):
            while 0 <= index + direction < len(self.rungs):
                tried = validate(self.rungs[index + direction])
                if not tried.score < best.score:
                    break
                index, best = index + direction, tried
            if index != self.start:
                break
        return self.rungs[index], best


def _sparse_network(strength: float, examples: int) -> Settings:
    # A fixed prior's penalty would fall as 1/n, and the noise that it must outweigh as 1/√n.
    unit = (examples / 1000) ** -0.85 / 1000
    # Dropout stands in for an ensemble where examples are few. With many it only slows learning.
    dropout = min(0.25, 700 / examples)
    return {"sparsity": strength * unit, "ridge": 0.3 * unit, "dropout": dropout}


def _ridge(strength: float, examples: int) -> Settings:
    return {"sparsity": 0.0, "ridge": strength / examples, "dropout": 0.0}


def _smooth_network(strength: float, examples: int) -> Settings:
    gentle = {"label_smoothing": 0.1, "point_learning_rate": 0.003, "point_epochs": 20}
    return _ridge(strength, examples) | {"dropout": 0.25} | gentle


# The ladder of each stock model that has one.
PENALTIES = {
    "mlp": Ladder((1, 2, 4, 8, 16, 32), 3, _sparse_network),
    "wide_mlp": Ladder((1,), 0, _smooth_network),
    "linear": Ladder((0.1, 0.3, 1, 3, 10, 30, 100, 300, 1000), 4, _ridge),
}


def lengths(recipe: Recipe) -> Ladder:
    """For a model that we know nothing about: less and more training than the recipe's.

    Beyond four times the length, the steps grow in size and no longer in number.
    """

    def settings(factor: float, examples: int) -> Settings:
        longer, rate = min(factor, 4), recipe.point_learning_rate
        changes: Settings = {
            "point_epochs": max(1, round(longer * recipe.point_epochs)),
            "point_min_steps": round(longer * recipe.fewest_steps(point=True)),
        }
        if factor > longer and not callable(rate):
            changes["point_learning_rate"] = rate * factor / longer
        return changes

    return Ladder((1 / 16, 1 / 4, 1, 4, 32), 2, settings)


UNCHANGED = Ladder((1,), 0, lambda strength, examples: {})
