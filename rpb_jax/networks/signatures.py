"""How to call a model: its inputs, evaluation switches and random keys, read from its signature."""

import dataclasses
import inspect
from collections.abc import Callable, Collection, Mapping
from inspect import Parameter
from typing import TYPE_CHECKING, Any, Self

import jax

from rpb_jax.base.errors import RpbError
from rpb_jax.networks.packing import ModelInputs

if TYPE_CHECKING:
    from flax import nnx

# The usual names of the switch between training and evaluation, with the value for evaluation.
_EVALUATION_SWITCHES = {
    "train": False,
    "training": False,
    "is_training": False,
    "deterministic": True,
    "use_running_average": True,
}
# The usual names of an argument for random keys.
_KEY_ARGUMENTS = ("rngs", "rng", "key")


@dataclasses.dataclass(frozen=True)
class ModelSignature:
    """What a model's signature asks for.

    Attributes:
      parameters: The named ones, after `self` or `params`.
      switches: The keyword arguments that put the model in evaluation mode.
      keys: The names of the random keys that it cannot be called without.
    """

    parameters: tuple[Parameter, ...]
    switches: Mapping[str, bool]
    keys: tuple[str, ...]

    @classmethod
    def read_method(cls, method: Callable[..., object], already_set: Collection[str] = ()) -> Self:
        """The signature of a module's `__call__`.

        Args:
          method: That method, unbound.
          already_set: The attributes that the module's constructor has set. A switch among them is
            left out, since Flax refuses to be given one twice.
        """
        parameters = _list_parameters_after_first(method)
        names = {parameter.name for parameter in parameters} - set(already_set)
        switches = {name: value for name, value in _EVALUATION_SWITCHES.items() if name in names}
        # The first parameter is an input, whatever it is called.
        keys = tuple(
            parameter.name
            for parameter in parameters[1:]
            if parameter.name in _KEY_ARGUMENTS and parameter.default is Parameter.empty
        )
        return cls(parameters, switches, keys)

    @classmethod
    def read_function(cls, apply_fn: Callable[..., object]) -> Self:
        """The signature of `apply_fn(params, *inputs)`, which is given no switches or keys."""
        return cls(_list_parameters_after_first(apply_fn), switches={}, keys=())

    @property
    def inputs(self) -> list[Parameter]:
        """The parameters that take data: all but the switches and the required keys."""
        others = (*_EVALUATION_SWITCHES, *self.keys)
        return [parameter for parameter in self.parameters if parameter.name not in others]

    @property
    def required_inputs(self) -> list[str]:
        """The names of the inputs that have no default."""
        return [parameter.name for parameter in self.inputs if parameter.default is Parameter.empty]

    def arrange_arguments(
        self, batch: ModelInputs, key: jax.Array
    ) -> tuple[list[Any], dict[str, Any]]:
        """The positional and keyword arguments that call the model on a batch, for evaluation.

        Args:
          batch: An array, or a tuple or dict of arrays.
          key: What the model gets for each random key that it requires.
        """
        keywords: dict[str, Any] = dict(self.switches)
        for name in self.keys:
            keywords[name] = make_nnx_rngs(key) if name == "rngs" else key
        if not self.inputs:  # The model takes *args.
            positional = list(batch) if isinstance(batch, tuple) else [batch]
            return positional, keywords

        # The leading inputs go by position, and the others by name.
        remaining = self._name_inputs(batch)
        positional = []
        for parameter in self.parameters:
            if parameter.kind is Parameter.KEYWORD_ONLY or parameter.name not in remaining:
                break
            positional.append(remaining.pop(parameter.name))
        return positional, keywords | remaining

    def _name_inputs(self, batch: ModelInputs) -> dict[str, Any]:
        """The batch by the names of the model's inputs. It refuses one that lacks a required input.

        A tuple or dict is spread over the inputs if it fits them, and is otherwise the first input.
        """
        names = [parameter.name for parameter in self.inputs]
        named: dict[str, Any]
        if isinstance(batch, dict) and batch.keys() <= set(names):
            named = dict(batch)
        elif isinstance(batch, tuple) and len(batch) <= len(names):
            named = dict(zip(names, batch, strict=False))
        else:
            named = {names[0]: batch}
        required = self.required_inputs
        if any(name not in named for name in required):
            raise RpbError(
                f"the model takes the inputs {', '.join(required)}: give x as a tuple of "
                f"{len(required)} arrays, or as a dict with these keys"
            )
        return named


def _list_parameters_after_first(function: Callable[..., object]) -> tuple[Parameter, ...]:
    """The function's parameters after `self` or `params`, without `*args` and `**kwargs`."""
    try:
        parameters = list(inspect.signature(function).parameters.values())[1:]
    except ValueError:  # Compiled functions have no signature.
        return ()
    takes_inputs_as_args = bool(parameters) and parameters[0].kind is Parameter.VAR_POSITIONAL
    if takes_inputs_as_args:
        # The keywords after *args are then settings, and no inputs.
        parameters = [each for each in parameters if each.name in _EVALUATION_SWITCHES]
    variadic = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)
    return tuple(parameter for parameter in parameters if parameter.kind not in variadic)


def make_nnx_rngs(key: jax.Array) -> "nnx.Rngs":
    """NNX's streams of keys, seeded by this key."""
    from flax import nnx  # Slow to import, so only the models that use it wait for it.

    return nnx.Rngs(key)
