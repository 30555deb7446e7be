"""The settings among which the pilot searches: for each model, a ladder of rising strengths."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from rpb_jax.engine.cross_validation import Validation
from rpb_jax.training.losses import ZERO_ONE, Loss
from rpb_jax.training.recipe import Recipe

# Changes to a run's config or recipe, by the names of their fields.
Settings = dict[str, Any]

# Training is made at most this many times longer. Beyond that, its steps grow in size instead.
_MOST_LENGTHENING = 4


class Ladder(NamedTuple):
    """Settings that are ordered by one number, their strength, such as that of a penalty.

    Attributes:
      rungs: The strengths that may be tried, rising.
      start: The index of the strength that is tried first.
      make_settings: `make_settings(strength, n_train)` gives the changes to the recipe, for a
        network that is trained on `n_train` examples.
    """

    rungs: Sequence[float]
    start: int
    make_settings: Callable[[float, int], Settings]

    def make_default_settings(self, n_train: int) -> Settings:
        """The settings of the first rung to try, which a run gets if it tries none."""
        return self.make_settings(self.rungs[self.start], n_train)

    def climb(self, validate: Callable[[float], Validation]) -> tuple[float, Validation]:
        """Steps down from the start while the score falls, or up if the first step down fails.

        Returns the strength at which it stops, and what `validate` gave for it.
        """
        index = self.start
        best = validate(self.rungs[index])
        for direction in (-1, 1):
            while 0 <= index + direction < len(self.rungs):
                neighbour = validate(self.rungs[index + direction])
                is_better = neighbour.score < best.score
                if not is_better:
                    break
                index += direction
                best = neighbour
            if index != self.start:
                break
        return self.rungs[index], best


def _make_sparse_settings(strength: float, n_train: int) -> Settings:
    """A group lasso of this strength, which switches off useless inputs, and a weak ridge."""
    # A fixed prior's penalty would fall as 1/n, and the noise that it must outweigh as 1/√n. The
    # exponent lies between the two.
    unit = (n_train / 1000) ** -0.85 / 1000
    return {"sparsity": strength * unit, "ridge": 0.3 * unit, "dropout": 0.0}


def _make_sparse_dropout_settings(strength: float, n_train: int) -> Settings:
    """The same penalties, and dropout."""
    # Dropout stands in for an ensemble where examples are few. With many it only slows learning.
    dropout = min(0.25, 700 / n_train)
    return _make_sparse_settings(strength, n_train) | {"dropout": dropout}


def _make_ridge_settings(strength: float, n_train: int) -> Settings:
    """A ridge penalty alone, as from a Gaussian prior whose precision is `strength`."""
    return {"sparsity": 0.0, "ridge": strength / n_train, "dropout": 0.0}


def _make_smooth_settings(strength: float, n_train: int) -> Settings:
    """For a wide hidden layer: a ridge penalty, dropout, smoothed labels and gentle steps."""
    return _make_ridge_settings(strength, n_train) | {
        "dropout": 0.25,
        "label_smoothing": 0.1,
        "point_learning_rate": 0.003,
        "point_epochs": 20,
    }


# The ladder of each built-in model that has one.
CLASSIFIER_LADDERS = {
    "mlp": Ladder((1, 2, 4, 8, 16, 32), start=3, make_settings=_make_sparse_dropout_settings),
    "wide_mlp": Ladder((1,), start=0, make_settings=_make_smooth_settings),
    "linear": Ladder(
        (0.1, 0.3, 1, 3, 10, 30, 100, 300, 1000), start=4, make_settings=_make_ridge_settings
    ),
}
REGRESSION_LADDERS = {
    "mlp": Ladder((0.25, 1, 4, 16, 64), start=2, make_settings=_make_sparse_settings)
}
# For trying a recipe just as it is.
LADDER_WITHOUT_CHANGES = Ladder((1,), start=0, make_settings=lambda strength, n_train: {})


def get_penalty_ladder(model: str | None, loss: Loss) -> Ladder | None:
    """The ladder of penalties for a built-in model under this loss, if there is one."""
    if model is None:
        return None
    if loss.regression:
        return REGRESSION_LADDERS.get(model)
    if loss.name == ZERO_ONE.name:
        return CLASSIFIER_LADDERS.get(model)
    return None


def make_length_ladder(recipe: Recipe) -> Ladder:
    """For a model that we know nothing about: less and more training than the recipe's.

    A strength is a factor on the amount of training. The top rung also takes larger steps, since
    a user's linear layer can still be far from its optimum after four times as many.
    """

    def make_settings(factor: float, n_train: int) -> Settings:
        lengthening = min(factor, _MOST_LENGTHENING)
        settings: Settings = {
            "point_epochs": max(1, round(lengthening * recipe.point_epochs)),
            "point_min_steps": round(lengthening * recipe.fewest_steps(point=True)),
        }
        rate = recipe.point_learning_rate
        if factor > lengthening and not callable(rate):
            settings["point_learning_rate"] = rate * factor / lengthening
        return settings

    return Ladder((1 / 16, 1 / 4, 1, 4, 32), start=2, make_settings=make_settings)
