"""Turns a linen module or a bare function into pure functions."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import flax.errors
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from rpb_jax import compiling
from rpb_jax.errors import RpbError
from rpb_jax.networks.calling import Call
from rpb_jax.trees import PyTree

STATEFUL = (
    "the model updates its own state when it is called ({}), which would be fitted on evaluation "
    "data: give it a `train` argument that stops this, or use Flax's BatchNorm or LayerNorm"
)
RANDOM = (
    "the model draws random numbers of its own when it predicts{}: give it a `train` or "
    "`deterministic` argument"
)

# Makes what the model takes, an array, a tuple or a dict, of a batch of encoded examples.
Unpack = Callable[[jax.Array], Any]


class Adapted(NamedTuple):
    """A model as pure functions of its trainable `params`, its other `state`, and a batch `x`.

    Attributes:
      apply: `apply(params, state, x)` gives the outputs in evaluation mode.
      init: `init(key)` gives the `params` and `state` that the model starts from.
      variables: `variables(params, state)` joins them as the user's own model takes them.
      apply_batch: Like `apply`, but batch normalization uses the statistics of `x`. It gives the
        outputs and a state that holds those statistics.
      effects: `effects(params, state, x, key)` gives the outputs when the model's random keys
        come from `key`, and by path, whether each variable that it assigned has changed.
    """

    apply: Callable[[PyTree, PyTree, jax.Array], jax.Array]
    init: Callable[[jax.Array], tuple[PyTree, PyTree]]
    variables: Callable[[PyTree, PyTree], PyTree]
    apply_batch: Callable[[PyTree, PyTree, jax.Array], tuple[jax.Array, PyTree]] | None = None
    effects: Callable[[PyTree, PyTree, jax.Array, jax.Array], tuple[jax.Array, dict]] | None = None


def from_linen(
    module: nn.Module, given: PyTree | None, example: jax.ShapeDtypeStruct, unpack: Unpack
) -> Adapted:
    """`given` is the module's variables, its "params" collection alone, or None."""
    already_set = [name for name, value in vars(module).items() if value is not None]
    call, fixed_key = Call.of_method(type(module).__call__, already_set), constant_key()

    def run(method: Callable, first: Any, x: jax.Array, key: jax.Array, **options: Any) -> Any:
        args, kwargs = call.arguments(unpack(x), key)
        try:
            with nn.intercept_methods(_without_dropout):
                return method(first, *args, **kwargs, **options)
        except flax.errors.ModifyScopeVariableError as error:
            raise RpbError(STATEFUL.format(str(error).split(" because")[0])) from None
        except flax.errors.InvalidRngError as error:
            raise RpbError(RANDOM.format(f" ({str(error).split(' (http')[0]})")) from None

    @compiling.jit(compiling.Runs.ONCE)
    def initialise(key: jax.Array) -> PyTree:
        return run(module.init, key, jnp.zeros((1, *example.shape), example.dtype), fixed_key)

    def init(key: jax.Array) -> tuple[PyTree, PyTree]:
        if given is None:
            start = initialise(key)
        else:
            start = given if isinstance(given, Mapping) and "params" in given else {"params": given}
        state = dict(nn.unbox(flax.core.unfreeze(start)))
        return state.pop("params", {}), state

    def variables(params: PyTree, state: PyTree) -> PyTree:
        return {**state, "params": params}

    def apply(params: PyTree, state: PyTree, x: jax.Array) -> Any:
        return run(module.apply, variables(params, state), x, fixed_key)

    def apply_batch(params: PyTree, state: PyTree, x: jax.Array) -> tuple[jax.Array, PyTree]:
        with nn.intercept_methods(_with_batch_statistics):
            outputs, updated = run(
                module.apply, variables(params, state), x, fixed_key, mutable=["batch_stats"]
            )
        return outputs, {**state, **flax.core.unfreeze(updated)}

    def effects(params: PyTree, state: PyTree, x: jax.Array, key: jax.Array) -> tuple[Any, dict]:
        return run(module.apply, variables(params, state), x, key), {}

    return Adapted(apply, init, variables, apply_batch, effects if call.keys else None)


def from_function(
    apply_fn: Callable[..., jax.Array], params_for: Callable[[jax.Array], PyTree], unpack: Unpack
) -> Adapted:
    """`apply_fn(params, *inputs)`, which starts from `params_for(key)`."""
    call, fixed_key = Call.of_function(apply_fn), constant_key()

    def apply(params: PyTree, state: PyTree, x: jax.Array) -> jax.Array:
        args, kwargs = call.arguments(unpack(x), fixed_key)
        return apply_fn(params, *args, **kwargs)

    return Adapted(apply, lambda key: (params_for(key), {}), lambda params, state: params)


def constant_key() -> jax.Array:
    """For models that ask for keys but do not depend on them, as a recurrent cell does."""
    return jax.random.wrap_key_data(jax.device_put(np.zeros(2, np.uint32)), impl="threefry2x32")


def _without_dropout(call: Callable, args: tuple, kwargs: dict, context: Any) -> Any:
    module = context.module
    if context.method_name == "__call__":
        if isinstance(module, nn.Dropout):
            return args[0] if args else kwargs["inputs"]
        if isinstance(module, nn.MultiHeadDotProductAttention):
            object.__setattr__(module, "dropout_rate", 0.0)
    return call(*args, **kwargs)


def _with_batch_statistics(call: Callable, args: tuple, kwargs: dict, context: Any) -> Any:
    """Only normalization leaves evaluation mode, so the model's own noise stays off."""
    if context.method_name == "__call__" and isinstance(context.module, nn.BatchNorm):
        # Without momentum, the running statistics become those of this batch.
        for name, value in {"use_running_average": None, "momentum": 0, "axis_name": None}.items():
            object.__setattr__(context.module, name, value)
        return call(*args[:1], **{**kwargs, "use_running_average": False})
    return call(*args, **kwargs)
