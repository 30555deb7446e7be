"""The functions that a user puts into a `Recipe`: what they are known by, and whether they fit."""

import dataclasses
import hashlib
import re
import warnings
from collections.abc import Callable
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
import optax

from rpb_jax.errors import RpbError, RpbWarning
from rpb_jax.networks import Network
from rpb_jax.training.recipe import Recipe
from rpb_jax.training.step import Trainer

# In units of the prior's σ: with smaller steps, that add up to less, nothing is learnt.
_TINY_STEP, _SHORT_WAY = 0.005, 3.0
_STEPS_TRIED = 2000


@dataclasses.dataclass(frozen=True)
class Recorded:
    """Stands for a function of the user's own in a recipe that was read from a file."""

    description: str

    def __call__(self, *_: Any, **__: Any) -> NoReturn:
        raise RpbError(f"a stored run only names its {self.description}: pass that function again")

    init = update = __call__


def is_own(value: Any) -> bool:
    """Whether a recipe's setting is a function or an optimizer, which JSON cannot hold."""
    return callable(value) or hasattr(value, "update")


def described(trainer: Trainer) -> dict[str, str]:
    """A short text for each function in the recipe, with a hash of what it computes now."""
    recipe, descriptions = trainer.recipe, {}
    for field in dataclasses.fields(recipe):
        if field.name == "optimizer" and is_own(recipe.optimizer):
            descriptions[field.name] = f"optax {_digest(trainer.optimizer_program())}"
        elif callable(function := getattr(recipe, field.name)):
            descriptions[field.name] = (
                f"function {_digest(_program(trainer, field.name, function))}"
            )
    return descriptions


def recipe_record(trainer: Trainer) -> dict[str, Any]:
    """The trainer's recipe as plain data."""
    recipe = trainer.recipe
    record = {field.name: getattr(recipe, field.name) for field in dataclasses.fields(recipe)}
    record["per_stage"] = {}
    for t, settings in recipe.per_stage:
        own = described(dataclasses.replace(trainer, recipe=recipe.for_stage(t)))
        record["per_stage"][str(t)] = {name: own.get(name, value) for name, value in settings}
    return record | described(trainer)


def recipe_from_record(record: dict[str, Any]) -> Recipe:
    """Undoes `recipe_record`, as far as plain data can."""

    def restored(settings: dict[str, Any]) -> dict[str, Any]:
        return {
            name: Recorded(name) if re.fullmatch(r"(optax|function) \w+", str(value)) else value
            for name, value in settings.items()
        }

    per_stage = {int(t): restored(own) for t, own in record.get("per_stage", {}).items()}
    settings: dict[str, Any] = restored(record) | {"per_stage": per_stage}
    return Recipe(**settings)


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


def _program(trainer: Trainer, name: str, function: Callable) -> str:
    if name == "posterior":
        return repr(function)
    network, number = trainer.network, np.float32(0.5)
    arguments = {
        "objective": (number, number),
        "surrogate": trainer.loss.arguments(network),
        "augment": (jax.random.key(0, impl="threefry2x32"), network.example),
    }.get(name, (np.int32(0),))
    try:
        # A new lambda each time, or JAX would answer from an earlier trace.
        program = jax.make_jaxpr(lambda *values: function(*values))(*arguments)
    except RpbError:
        raise
    except Exception as error:
        cause = f"{type(error).__name__}: {error}".splitlines()[0]
        raise RpbError(f"the recipe's {name} fails ({cause})") from error
    shapes = [result.shape for result in program.out_avals]
    if shapes != [network.example.shape if name == "augment" else ()]:
        wanted = "one example of the same shape" if name == "augment" else "one number"
        raise RpbError(f"the recipe's {name} must return {wanted}, but gives shapes {shapes}")
    constants = (
        hashlib.sha256(np.asarray(value).tobytes()).hexdigest() for value in program.consts
    )
    return f"{program}{list(constants)}"


def _digest(program: str) -> str:
    return hashlib.sha256(re.sub(r"0x[0-9a-f]+", "", program).encode()).hexdigest()[:12]
