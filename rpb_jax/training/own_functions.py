"""The functions that a user puts into a `Recipe`: what they are known by, and whether they fit."""

import dataclasses
import functools
import hashlib
import re
import warnings
from collections.abc import Callable
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
import optax

from rpb_jax.base.errors import RpbError, RpbWarning, wrap_user_errors
from rpb_jax.core.training import try_optimizer
from rpb_jax.networks import Network
from rpb_jax.networks.pinning import pin
from rpb_jax.training.losses import Loss
from rpb_jax.training.recipe import Recipe

# In units of the prior's σ. Smaller steps that add up to a shorter way learn next to nothing.
_TINY_STEP = 0.005
_SHORT_WAY = 3.0
_STEPS_TRIED = 2000
_HASH_DIGITS = 12


@dataclasses.dataclass(frozen=True)
class Recorded:
    """Stands for a function of the user's own in a recipe that was read from a file.

    Calling it, or using it as an optimizer, asks the user to pass the function again.

    Attributes:
      setting: The recipe's field that held the function.
      description: What was stored of it: its kind, and perhaps a hash.
    """

    setting: str
    description: str

    def __call__(self, *_: object, **__: object) -> NoReturn:
        raise RpbError(f"a stored run only names its {self.setting}: pass that function again")

    init = update = __call__


def is_own(value: object) -> bool:
    """Whether a recipe's setting is a function or an optimizer, which JSON cannot hold."""
    return callable(value) or hasattr(value, "update")


def name_function_kind(setting: str) -> str:
    """The word that stands for such a setting in a stored record."""
    return "optax" if setting == "optimizer" else "function"


def is_description(value: object) -> bool:
    """Whether a stored setting stands for a function: "optax" or "function", and perhaps a hash."""
    return isinstance(value, str) and bool(re.fullmatch(r"(optax|function)( \w+)?", value))


def describe_own_functions(recipe: Recipe, network: Network, loss: Loss) -> dict[str, str]:
    """For each function in the recipe, its kind and a hash of what it computes now.

    Raises an error if one of them does not fit the network or the loss.
    """
    descriptions = {}
    for name, value in vars(recipe).items():
        if isinstance(value, Recorded):
            descriptions[name] = value.description
        elif is_own(value):
            digest = _hash_own_function(name, value, network, loss)
            descriptions[name] = f"{name_function_kind(name)} {digest[:_HASH_DIGITS]}"
    return descriptions


def dump_recipe(recipe: Recipe, network: Network, loss: Loss) -> dict[str, Any]:
    """The recipe as plain data for JSON, with a description in place of each function."""
    per_stage = {}
    for t, settings in recipe.per_stage:
        own = describe_own_functions(recipe.for_stage(t), network, loss)
        per_stage[str(t)] = {name: own.get(name, value) for name, value in settings}
    return vars(recipe) | {"per_stage": per_stage} | describe_own_functions(recipe, network, loss)


def restore_recipe(record: dict[str, Any]) -> Recipe:
    """The recipe that was stored as this record, with a `Recorded` in place of each function."""
    per_stage = {
        int(t): _replace_function_descriptions(own)
        for t, own in record.get("per_stage", {}).items()
    }
    return dataclasses.replace(
        Recipe(), **_replace_function_descriptions(record | {"per_stage": per_stage})
    )


def _replace_function_descriptions(settings: dict[str, Any]) -> dict[str, Any]:
    """Stored settings, with a `Recorded` in place of each text that stands for a function."""
    return {
        name: Recorded(name, value) if is_description(value) else value
        for name, value in settings.items()
    }


def warn_of_tiny_steps(network: Network, recipe: Recipe, steps: int, stage: int) -> None:
    """Warns before the first stage if a step size was meant for weights, not for units of σ."""
    if stage != 1 or recipe.parameterization != "relative":
        return
    if is_own(recipe.optimizer) or callable(recipe.learning_rate):
        step = _estimate_mean_step(network, recipe, min(steps, _STEPS_TRIED))
    elif recipe.optimizer == "adam":
        step = recipe.learning_rate
    else:
        return  # The steps of other optimizers depend on the size of the gradient.
    if step < _TINY_STEP and step * steps < _SHORT_WAY:
        warnings.warn(
            f"The optimizer's steps are about {step:.1g}, in units of the prior's σ, so stage 1 "
            f"can move a weight by {step * steps:.1g} σ at most and will learn little. Use a "
            'learning rate near 0.03, or pass parameterization="softplus" for steps in units of '
            "the weights.",
            RpbWarning,
            stacklevel=2,
        )


def _estimate_mean_step(network: Network, recipe: Recipe, steps: int) -> float:
    """The mean of the optimizer's largest update, if every gradient were 1."""
    optimizer = optax.with_extra_args_support(recipe.make_optimizer(point=False))
    ones = jax.tree.map(lambda leaf: np.ones((1,) * leaf.ndim, np.float32), network.mean)
    gradient = {"mean": ones, "std": ones}

    def take_step(state: optax.OptState, _: None) -> tuple[optax.OptState, jax.Array]:
        updates, state = optimizer.update(gradient, state, gradient, value=jnp.ones(()))
        largest = [jnp.abs(update).max() for update in jax.tree.leaves(updates)]
        return state, jnp.max(jnp.stack(largest))

    def list_step_sizes() -> jax.Array:
        _, sizes = jax.lax.scan(take_step, optimizer.init(gradient), length=steps)
        return sizes

    sizes = jax.jit(list_step_sizes)()
    return float(np.mean(sizes))


def _hash_own_function(name: str, function: Any, network: Network, loss: Loss) -> str:
    """A hash of what the function or optimizer in the recipe's field `name` computes.

    Refuses one that fails, or that returns the wrong shape. A family of posteriors is known by its
    name alone.
    """
    if name == "posterior":
        return hashlib.sha256(getattr(function, "__qualname__", "").encode()).hexdigest()
    if name == "optimizer":
        variables = {"mean": network.mean, "std": network.mean}
        return pin(functools.partial(try_optimizer, function), variables).digest
    arguments = _make_up_arguments(name, network, loss)
    with wrap_user_errors(f"the recipe's {name} fails"):
        pinned = pin(function, *arguments)
    _check_result_shape(name, pinned, arguments, network)
    return pinned.digest


def _make_up_arguments(name: str, network: Network, loss: Loss) -> tuple:
    """Arguments on which the function in the recipe's field `name` can be traced."""
    if name == "objective":
        return np.float32(0.5), np.float32(0.5)  # A risk and an ε.
    if name == "surrogate":
        return loss.arguments(network)
    if name == "augment":
        return jax.random.key(0, impl="threefry2x32"), network.example
    return (np.int32(0),)  # A schedule takes the number of a step.


def _check_result_shape(name: str, function: Callable, arguments: tuple, network: Network) -> None:
    """Refuses an augmentation that gives no example, or another function that gives no number."""
    if name == "augment":
        wanted_shape = network.example.shape
        wanted = "one example of the same shape"
    else:
        wanted_shape = ()
        wanted = "one number"
    shapes = [result.shape for result in jax.tree.leaves(jax.eval_shape(function, *arguments))]
    if shapes != [wanted_shape]:
        raise RpbError(f"the recipe's {name} must return {wanted}, but gives shapes {shapes}")
