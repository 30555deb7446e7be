"""The functions that a user puts into a `Recipe`: what they are known by, and whether they fit."""

import dataclasses
import functools
import hashlib
import re
import warnings
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
import optax

from rpb_jax.base.errors import RpbError, RpbWarning, users_code
from rpb_jax.core.training import first_update
from rpb_jax.networks import Network
from rpb_jax.networks.pinning import pin
from rpb_jax.training.losses import Loss
from rpb_jax.training.recipe import Recipe

# In units of the prior's σ: with smaller steps, that add up to less, nothing is learnt.
_TINY_STEP, _SHORT_WAY = 0.005, 3.0
_STEPS_TRIED = 2000


@dataclasses.dataclass(frozen=True)
class Recorded:
    """Stands for a function of the user's own in a recipe that was read from a file."""

    setting: str
    description: str

    def __call__(self, *_: Any, **__: Any) -> NoReturn:
        raise RpbError(f"a stored run only names its {self.setting}: pass that function again")

    init = update = __call__


def is_own(value: Any) -> bool:
    """Whether a recipe's setting is a function or an optimizer, which JSON cannot hold."""
    return callable(value) or hasattr(value, "update")


def kind_of(setting: str) -> str:
    """The word that stands for such a setting in a stored record."""
    return "optax" if setting == "optimizer" else "function"


def is_description(value: Any) -> bool:
    """Whether a stored setting stands for a function: that word, and perhaps a hash."""
    return isinstance(value, str) and bool(re.fullmatch(r"(optax|function)( \w+)?", value))


def described(recipe: Recipe, network: Network, loss: Loss) -> dict[str, str]:
    """For each function in the recipe, its kind and a hash of what it computes now."""
    return {
        name: value.description
        if isinstance(value, Recorded)
        else f"{kind_of(name)} {_digest(name, value, network, loss)[:12]}"
        for name, value in vars(recipe).items()
        if is_own(value)
    }


def recipe_record(recipe: Recipe, network: Network, loss: Loss) -> dict[str, Any]:
    """The recipe as plain data."""
    per_stage = {}
    for t, settings in recipe.per_stage:
        own = described(recipe.for_stage(t), network, loss)
        per_stage[str(t)] = {name: own.get(name, value) for name, value in settings}
    return vars(recipe) | {"per_stage": per_stage} | described(recipe, network, loss)


def recipe_from_record(record: dict[str, Any]) -> Recipe:
    """Undoes `recipe_record`, as far as plain data can."""

    def restored(settings: dict[str, Any]) -> dict[str, Any]:
        return {n: Recorded(n, v) if is_description(v) else v for n, v in settings.items()}

    per_stage = {int(t): restored(own) for t, own in record.get("per_stage", {}).items()}
    return dataclasses.replace(Recipe(), **restored(record | {"per_stage": per_stage}))


def warn_of_tiny_steps(network: Network, recipe: Recipe, steps: int, stage: int) -> None:
    """Warns before the first stage if a step size was meant for weights, not for units of σ."""
    if stage != 1 or recipe.parameterization != "relative":
        return
    if is_own(recipe.optimizer) or callable(recipe.learning_rate):
        step = _mean_step(network, recipe, min(steps, _STEPS_TRIED))
    else:
        step = recipe.learning_rate if recipe.optimizer == "adam" else np.inf
    if step < _TINY_STEP and step * steps < _SHORT_WAY:
        warnings.warn(
            f"The optimizer's steps are about {step:.1g}, in units of the prior's σ, so stage 1 "
            f"can move a weight by {step * steps:.1g} σ at most and will learn little. Use a "
            'learning rate near 0.03, or pass parameterization="softplus" for steps in units of '
            "the weights.",
            RpbWarning,
            stacklevel=2,
        )


def _mean_step(network: Network, recipe: Recipe, steps: int) -> float:
    """The mean of the optimizer's largest update, if every gradient were 1."""
    optimizer = optax.with_extra_args_support(recipe.make_optimizer(point=False))
    ones = jax.tree.map(lambda leaf: np.ones((1,) * leaf.ndim, np.float32), network.mean)
    gradient = {"mean": ones, "std": ones}

    def step(state: optax.OptState, _: None) -> tuple[optax.OptState, jax.Array]:
        updates, state = optimizer.update(gradient, state, gradient, value=jnp.ones(()))
        return state, jnp.max(jnp.stack([jnp.abs(u).max() for u in jax.tree.leaves(updates)]))

    sizes = jax.jit(lambda: jax.lax.scan(step, optimizer.init(gradient), length=steps)[1])()
    return float(np.mean(sizes))


def _digest(name: str, function: Any, network: Network, loss: Loss) -> str:
    """Refuses a function that fails, or that returns the wrong shape."""
    if name == "posterior":
        return hashlib.sha256(getattr(function, "__qualname__", "").encode()).hexdigest()
    if name == "optimizer":
        variables = {"mean": network.mean, "std": network.mean}
        return pin(functools.partial(first_update, function), variables).digest
    arguments = {
        "objective": (np.float32(0.5), np.float32(0.5)),
        "surrogate": loss.arguments(network),
        "augment": (jax.random.key(0, impl="threefry2x32"), network.example),
    }.get(name, (np.int32(0),))
    with users_code(f"the recipe's {name} fails"):
        pinned = pin(function, *arguments)
    shapes = [result.shape for result in jax.tree.leaves(jax.eval_shape(pinned, *arguments))]
    if shapes != [network.example.shape if name == "augment" else ()]:
        wanted = "one example of the same shape" if name == "augment" else "one number"
        raise RpbError(f"the recipe's {name} must return {wanted}, but gives shapes {shapes}")
    return pinned.digest
