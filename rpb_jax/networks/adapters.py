"""Turns a linen module, an NNX module or a bare function into pure functions."""

import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import flax.errors
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from rpb_jax import compiling
from rpb_jax.backend.trees import PyTree, by_path
from rpb_jax.errors import RpbError
from rpb_jax.networks.calling import Call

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
    call, fixed_key = Call.of_method(type(module).__call__, already_set), _fixed_key()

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


def from_nnx(
    construct: Callable[[jax.Array], nnx.Module], first: nnx.Module, unpack: Unpack
) -> Adapted:
    """`construct(key)` gives a module like `first`. Neither is changed."""

    def split(module: nnx.Module) -> Any:
        module = nnx.clone(module)
        module.eval()
        return nnx.split(module, nnx.Param, nnx.RngState, ...)

    graph, param_layout, rng_layout, state_layout = split(first)
    call, fixed_key = Call.of_method(type(first).__call__), _fixed_key()
    # The module's own keys are not stored with a run, so nothing may depend on them.
    fixed_rngs = _reseeded(rng_layout, fixed_key)

    def init(key: jax.Array) -> tuple[PyTree, PyTree]:
        _, params, _, state = split(construct(key))
        return nnx.to_pure_dict(params), nnx.to_pure_dict(state)

    def variables(params: PyTree, state: PyTree) -> PyTree:
        parts = _filled(param_layout, params), _filled(state_layout, state)
        return nnx.to_pure_dict(nnx.merge_state(*parts))

    def merged(params: PyTree, state: PyTree, rngs: nnx.State = fixed_rngs) -> nnx.Module:
        parts = _filled(param_layout, params), rngs, _filled(state_layout, state)
        return nnx.merge(graph, *parts, copy=True)

    def run(module: Any, x: jax.Array, key: jax.Array = fixed_key) -> Any:
        args, kwargs = call.arguments(unpack(x), key)
        return module(*args, **kwargs)

    def apply(params: PyTree, state: PyTree, x: jax.Array) -> Any:
        return run(merged(params, state), x)

    def apply_batch(params: PyTree, state: PyTree, x: jax.Array) -> tuple[jax.Array, PyTree]:
        module = merged(params, state)
        for _, layer in nnx.iter_modules(module):
            if isinstance(layer, nnx.BatchNorm):
                layer.momentum, layer.axis_name = 0.0, None
                object.__setattr__(layer, "__class__", _always_on_the_batch(type(layer)))
        outputs = run(module, x)
        statistics = nnx.state(module, nnx.BatchStat)
        return outputs, nnx.to_pure_dict(nnx.merge_state(_filled(state_layout, state), statistics))

    def effects(params: PyTree, state: PyTree, x: jax.Array, key: jax.Array) -> tuple[Any, dict]:
        module = merged(params, state, _reseeded(rng_layout, key))
        kept = nnx.Not(nnx.Any(nnx.Intermediate, nnx.RngState))
        before = by_path(nnx.to_pure_dict(nnx.state(module, kept)))
        outputs = run(module, x, key)
        # Transforms such as `nnx.jit` assign equal copies, so only values can tell.
        return outputs, {
            path: path not in before or ~jnp.array_equal(leaf, before[path], equal_nan=True)
            for path, leaf in by_path(nnx.to_pure_dict(nnx.state(module, kept))).items()
            if leaf is not before.get(path)
        }

    return Adapted(apply, init, variables, apply_batch, effects)


def from_function(
    apply_fn: Callable[..., jax.Array], params_for: Callable[[jax.Array], PyTree], unpack: Unpack
) -> Adapted:
    """`apply_fn(params, *inputs)`, which starts from `params_for(key)`."""
    call, fixed_key = Call.of_function(apply_fn), _fixed_key()

    def apply(params: PyTree, state: PyTree, x: jax.Array) -> jax.Array:
        args, kwargs = call.arguments(unpack(x), fixed_key)
        return apply_fn(params, *args, **kwargs)

    return Adapted(apply, lambda key: (params_for(key), {}), lambda params, state: params)


def _fixed_key() -> jax.Array:
    """For models that ask for keys but do not depend on them, as a recurrent cell does."""
    return jax.random.wrap_key_data(jax.device_put(np.zeros(2, np.uint32)), impl="threefry2x32")


def _reseeded(rngs: nnx.State, key: jax.Array) -> nnx.State:
    def fresh(leaf: jax.Array) -> jax.Array:
        is_key = jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)
        return jax.random.split(key, leaf.shape) if is_key else jnp.zeros_like(leaf)

    return jax.tree.map(fresh, rngs)


def _filled(layout: nnx.State, values: PyTree) -> nnx.State:
    return jax.tree.unflatten(jax.tree.structure(layout), jax.tree.leaves(values))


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


@functools.cache
def _always_on_the_batch(layer_type: type) -> type:
    """A kind of `nnx.BatchNorm` that ignores what its caller says of the running average."""

    def __call__(self: Any, x: jax.Array, *_: Any, **kwargs: Any) -> jax.Array:
        return layer_type.__call__(self, x, **{**kwargs, "use_running_average": False})

    return type(layer_type.__name__, (layer_type,), {"__call__": __call__})
