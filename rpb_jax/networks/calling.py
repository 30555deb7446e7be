"""Fills in the arguments of a model's call: its inputs, its mode and its random keys."""

import dataclasses
import inspect
from collections.abc import Callable, Collection, Mapping
from typing import Any, Self

import jax

from rpb_jax.errors import RpbError

# The usual names of the switch between training and evaluation, with the value for evaluation.
_EVALUATION_SWITCHES = {
    "train": False,
    "training": False,
    "is_training": False,
    "deterministic": True,
    "use_running_average": True,
}
_KEYS = ("rngs", "rng", "key")

Parameter = inspect.Parameter


@dataclasses.dataclass(frozen=True)
class Call:
    """What a model's signature asks for.

    Attributes:
      parameters: The named ones, after `self` or `params`.
      switches: The arguments that put the model in evaluation mode.
      keys: The names of the random keys that it cannot be called without.
    """

    parameters: tuple[Parameter, ...]
    switches: Mapping[str, bool]
    keys: tuple[str, ...]

    @classmethod
    def of_method(cls, method: Callable[..., Any], already_set: Collection[str] = ()) -> Self:
        """For a module's `__call__`. Flax refuses a switch that the constructor has set too."""
        parameters = _after_the_first(method)
        names = {parameter.name for parameter in parameters} - set(already_set)
        switches = {name: value for name, value in _EVALUATION_SWITCHES.items() if name in names}
        keys = tuple(p.name for p in parameters[1:] if p.name in _KEYS and p.default is p.empty)
        return cls(parameters, switches, keys)

    @classmethod
    def of_function(cls, apply_fn: Callable[..., Any]) -> Self:
        """For `apply_fn(params, *inputs)`, which is given nothing else."""
        return cls(_after_the_first(apply_fn), {}, ())

    @property
    def required_inputs(self) -> list[str]:
        """The names of the inputs that have no default."""
        return [p.name for p in self._inputs if p.default is p.empty]

    def arguments(self, inputs: Any, key: jax.Array) -> tuple[list[Any], dict[str, Any]]:
        """The positional and keyword arguments for a batch: an array, a tuple or a dict.

        A tuple or dict is spread over the model's inputs if it fits them, and is otherwise the
        first input.
        """
        names = [parameter.name for parameter in self._inputs]
        keywords: dict[str, Any] = dict(self.switches)
        keywords |= {name: nnx_rngs(key) if name == "rngs" else key for name in self.keys}
        if not names:  # The model takes *args.
            return list(inputs) if isinstance(inputs, tuple) else [inputs], keywords
        if isinstance(inputs, dict) and inputs.keys() <= set(names):
            given = dict(inputs)
        elif isinstance(inputs, tuple) and len(inputs) <= len(names):
            given = dict(zip(names, inputs, strict=False))
        else:
            given = {names[0]: inputs}
        if not given.keys() >= set(required := self.required_inputs):
            raise RpbError(
                f"the model takes the inputs {', '.join(required)}: give x as a tuple of "
                f"{len(required)} arrays, or as a dict with these keys"
            )
        positional = []
        for parameter in self.parameters:
            if parameter.kind is Parameter.KEYWORD_ONLY or parameter.name not in given:
                break
            positional.append(given.pop(parameter.name))
        return positional, keywords | given

    @property
    def _inputs(self) -> list[Parameter]:
        return [p for p in self.parameters if p.name not in (*_EVALUATION_SWITCHES, *self.keys)]


def _after_the_first(function: Callable[..., Any]) -> tuple[Parameter, ...]:
    try:
        parameters = list(inspect.signature(function).parameters.values())[1:]
    except ValueError:  # Compiled functions have no signature.
        return ()
    if parameters and parameters[0].kind is Parameter.VAR_POSITIONAL:
        parameters = [p for p in parameters if p.name in _EVALUATION_SWITCHES]
    return tuple(p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD))


def nnx_rngs(key: jax.Array) -> Any:
    """NNX's streams of keys. NNX is imported only for the models that use it."""
    from flax import nnx

    return nnx.Rngs(key)
