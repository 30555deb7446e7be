"""Turns a linen module, an NNX module or a bare function into the same few pure functions."""

import functools
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import flax.errors
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from rpb_jax.base import compiling
from rpb_jax.base.arrays import is_key
from rpb_jax.base.errors import RpbError
from rpb_jax.base.trees import PyTree, flatten_by_path
from rpb_jax.networks.packing import ModelInputs
from rpb_jax.networks.signatures import ModelSignature

if TYPE_CHECKING:
    from flax import nnx

# Two refusals of a model, each with a place for the details.
UPDATES_ITS_STATE = (
    "the model updates its own state when it is called ({}), which would be fitted on evaluation "
    "data: give it a `train` argument that stops this, or use Flax's BatchNorm or LayerNorm"
)
DRAWS_RANDOM_NUMBERS = (
    "the model draws random numbers of its own when it predicts{}: give it a `train` or "
    "`deterministic` argument"
)

# Turns a batch of encoded examples into what the model takes.
UnpackInputs = Callable[[jax.Array], ModelInputs]


class Effects(NamedTuple):
    """What one call of a model did.

    Attributes:
      outputs: What it returned.
      has_changed: By path, for each variable that it assigned, whether the value is another now.
    """

    outputs: jax.Array
    has_changed: dict[str, ArrayLike]


class Adapted(NamedTuple):
    """A model as pure functions of its trainable `params`, its other `state`, and a batch `x`.

    Attributes:
      apply: `apply(params, state, x)` gives the outputs in evaluation mode.
      init: `init(key)` gives the `params` and `state` that the model starts from.
      variables: `variables(params, state)` joins them as the user's own model takes them.
      apply_batch: Like `apply`, but batch normalization uses the statistics of `x`. It gives the
        outputs and a state that holds those statistics. None for a bare function.
      effects: `effects(params, state, x, key)` calls the model with random keys that come from
        `key`, to find out whether it is pure. None if it can have no effect that goes unnoticed.
    """

    apply: Callable[[PyTree, PyTree, jax.Array], jax.Array]
    init: Callable[[jax.Array], tuple[PyTree, PyTree]]
    variables: Callable[[PyTree, PyTree], PyTree]
    apply_batch: Callable[[PyTree, PyTree, jax.Array], tuple[jax.Array, PyTree]] | None = None
    effects: Callable[[PyTree, PyTree, jax.Array, jax.Array], Effects] | None = None


def adapt_linen(
    module: nn.Module, given: PyTree | None, example: jax.ShapeDtypeStruct, unpack: UnpackInputs
) -> Adapted:
    """The pure functions of a linen module, with its dropout switched off.

    Args:
      module: An unbound module.
      given: The module's variables, its "params" collection alone, or None to initialise it.
      example: The shape and type of one encoded input.
      unpack: Turns encoded inputs into what the module takes.
    """
    already_set = [name for name, value in vars(module).items() if value is not None]
    signature = ModelSignature.read_method(type(module).__call__, already_set)
    constant_key = _make_constant_key()

    def call(
        method: Callable[..., Any], first: PyTree, x: jax.Array, key: jax.Array, **options: Any
    ) -> Any:
        """Calls `module.init` with a key first, or `module.apply` with the variables first."""
        args, kwargs = signature.arrange_arguments(unpack(x), key)
        try:
            with nn.intercept_methods(_skip_dropout):
                return method(first, *args, **kwargs, **options)
        except flax.errors.ModifyScopeVariableError as error:
            cause = str(error).split(" because")[0]
            raise RpbError(UPDATES_ITS_STATE.format(cause)) from None
        except flax.errors.InvalidRngError as error:
            cause = str(error).split(" (http")[0]
            raise RpbError(DRAWS_RANDOM_NUMBERS.format(f" ({cause})")) from None

    @compiling.jit(compiling.Runs.ONCE)
    def initialise(key: jax.Array) -> PyTree:
        batch_of_one = jnp.zeros((1, *example.shape), example.dtype)
        return call(module.init, key, batch_of_one, constant_key)

    def init(key: jax.Array) -> tuple[PyTree, PyTree]:
        """The starting parameters and other state: those given, or else drawn with the key."""
        if given is None:
            variables = initialise(key)
        elif isinstance(given, Mapping) and "params" in given:
            variables = given
        else:
            variables = {"params": given}
        state = dict(nn.unbox(flax.core.unfreeze(variables)))
        params = state.pop("params", {})
        return params, state

    def join_variables(params: PyTree, state: PyTree) -> PyTree:
        return {**state, "params": params}

    def apply(params: PyTree, state: PyTree, x: jax.Array) -> jax.Array:
        return call(module.apply, join_variables(params, state), x, constant_key)

    def apply_batch(params: PyTree, state: PyTree, x: jax.Array) -> tuple[jax.Array, PyTree]:
        """The outputs under the batch's own statistics, and a state that holds those."""
        variables = join_variables(params, state)
        with nn.intercept_methods(_use_batch_statistics):
            outputs, updated = call(
                module.apply, variables, x, constant_key, mutable=["batch_stats"]
            )
        return outputs, {**state, **flax.core.unfreeze(updated)}

    def find_effects(params: PyTree, state: PyTree, x: jax.Array, key: jax.Array) -> Effects:
        outputs = call(module.apply, join_variables(params, state), x, key)
        return Effects(outputs, has_changed={})

    # Linen itself raises an error for a change of state or a key that it was not given. So only a
    # key among the arguments can have an effect that goes unnoticed.
    effects = find_effects if signature.keys else None
    return Adapted(apply, init, join_variables, apply_batch, effects)


def adapt_nnx(
    construct: Callable[[jax.Array], "nnx.Module"], template: "nnx.Module", unpack: UnpackInputs
) -> Adapted:
    """The pure functions of an NNX module in evaluation mode. They work on copies of it.

    Args:
      construct: `construct(key)` gives the module with its starting weights.
      template: A module of the same structure, whose values are not used.
      unpack: Turns encoded inputs into what the module takes.
    """
    from flax import nnx  # Slow to import, so only the models that use it wait for it.

    def split(module: nnx.Module) -> Any:
        """A copy in evaluation mode, as its graph, parameters, random keys and other state."""
        module = nnx.clone(module)
        module.eval()
        return nnx.split(module, nnx.Param, nnx.RngState, ...)

    graph, param_layout, rng_layout, state_layout = split(template)
    signature = ModelSignature.read_method(type(template).__call__)
    constant_key = _make_constant_key()
    # The module's own keys are not stored with a run, so nothing may depend on them.
    constant_rngs = _reseed_rngs(rng_layout, constant_key)

    def init(key: jax.Array) -> tuple[PyTree, PyTree]:
        _, params, _, state = split(construct(key))
        return nnx.to_pure_dict(params), nnx.to_pure_dict(state)

    def join_variables(params: PyTree, state: PyTree) -> PyTree:
        params = _fill_layout(param_layout, params)
        state = _fill_layout(state_layout, state)
        return nnx.to_pure_dict(nnx.merge_state(params, state))

    def assemble(params: PyTree, state: PyTree, rngs: nnx.State = constant_rngs) -> nnx.Module:
        params = _fill_layout(param_layout, params)
        state = _fill_layout(state_layout, state)
        return nnx.merge(graph, params, rngs, state, copy=True)

    def call(module: Any, x: jax.Array, key: jax.Array = constant_key) -> jax.Array:
        args, kwargs = signature.arrange_arguments(unpack(x), key)
        return module(*args, **kwargs)

    def apply(params: PyTree, state: PyTree, x: jax.Array) -> jax.Array:
        return call(assemble(params, state), x)

    def apply_batch(params: PyTree, state: PyTree, x: jax.Array) -> tuple[jax.Array, PyTree]:
        """The outputs under the batch's own statistics, and a state that holds those."""
        module = assemble(params, state)
        for _, layer in nnx.iter_modules(module):
            if isinstance(layer, nnx.BatchNorm):
                # Without momentum, the running statistics become those of this batch.
                layer.momentum = 0.0
                layer.axis_name = None
                object.__setattr__(layer, "__class__", _subclass_for_batch_statistics(type(layer)))
        outputs = call(module, x)
        statistics = nnx.state(module, nnx.BatchStat)
        new_state = nnx.merge_state(_fill_layout(state_layout, state), statistics)
        return outputs, nnx.to_pure_dict(new_state)

    def read_lasting_variables(module: nnx.Module) -> dict[str, jax.Array]:
        """By path, all variables but recorded intermediates and random keys."""
        is_lasting = nnx.Not(nnx.Any(nnx.Intermediate, nnx.RngState))
        return flatten_by_path(nnx.to_pure_dict(nnx.state(module, is_lasting)))

    def find_effects(params: PyTree, state: PyTree, x: jax.Array, key: jax.Array) -> Effects:
        module = assemble(params, state, _reseed_rngs(rng_layout, key))
        before = read_lasting_variables(module)
        outputs = call(module, x, key)
        return Effects(outputs, _compare_assigned_variables(before, read_lasting_variables(module)))

    return Adapted(apply, init, join_variables, apply_batch, find_effects)


def adapt_function(
    apply_fn: Callable[..., jax.Array],
    make_params: Callable[[jax.Array], PyTree],
    unpack: UnpackInputs,
) -> Adapted:
    """The pure functions of a model that is a bare function, and so has no state.

    Args:
      apply_fn: `apply_fn(params, *inputs)` gives the outputs.
      make_params: `make_params(key)` gives the starting parameters.
      unpack: Turns encoded inputs into what the function takes.
    """
    signature = ModelSignature.read_function(apply_fn)
    constant_key = _make_constant_key()

    def apply(params: PyTree, state: PyTree, x: jax.Array) -> jax.Array:
        args, kwargs = signature.arrange_arguments(unpack(x), constant_key)
        return apply_fn(params, *args, **kwargs)

    def init(key: jax.Array) -> tuple[PyTree, PyTree]:
        return make_params(key), {}

    def join_variables(params: PyTree, state: PyTree) -> PyTree:
        return params

    return Adapted(apply, init, join_variables)


def _make_constant_key() -> jax.Array:
    """A key for models that ask for one but do not depend on it, as a recurrent cell does."""
    return jax.random.wrap_key_data(jax.device_put(np.zeros(2, np.uint32)), impl="threefry2x32")


def _skip_dropout(
    method: Callable[..., Any], args: tuple, kwargs: dict, context: nn.module.InterceptorContext
) -> Any:
    """An interceptor of linen's methods, which switches off dropout, also that inside attention."""
    module = context.module
    if context.method_name == "__call__":
        if isinstance(module, nn.Dropout):
            return args[0] if args else kwargs["inputs"]
        if isinstance(module, nn.MultiHeadDotProductAttention):
            object.__setattr__(module, "dropout_rate", 0.0)
    return method(*args, **kwargs)


def _use_batch_statistics(
    method: Callable[..., Any], args: tuple, kwargs: dict, context: nn.module.InterceptorContext
) -> Any:
    """An interceptor of linen's methods, which makes `BatchNorm` use and record the batch's own.

    Only normalization leaves evaluation mode, so the model's own noise stays off.
    """
    module = context.module
    if context.method_name != "__call__" or not isinstance(module, nn.BatchNorm):
        return method(*args, **kwargs)
    object.__setattr__(module, "use_running_average", None)
    # Without momentum, the running statistics become those of this batch.
    object.__setattr__(module, "momentum", 0)
    object.__setattr__(module, "axis_name", None)
    # A second positional argument would be the caller's own `use_running_average`.
    return method(*args[:1], **{**kwargs, "use_running_average": False})


def _reseed_rngs(rngs: PyTree, key: jax.Array) -> PyTree:
    """An NNX module's random state, with its keys split off `key` and its counters at 0."""

    def reset(leaf: jax.Array) -> jax.Array:
        return jax.random.split(key, leaf.shape) if is_key(leaf) else jnp.zeros_like(leaf)

    return jax.tree.map(reset, rngs)


def _fill_layout(layout: PyTree, values: PyTree) -> PyTree:
    """The leaves of `values`, in their order, in the structure of `layout`."""
    return jax.tree.unflatten(jax.tree.structure(layout), jax.tree.leaves(values))


def _compare_assigned_variables(
    before: Mapping[str, jax.Array], after: Mapping[str, jax.Array]
) -> dict[str, ArrayLike]:
    """By path, for each variable that a call has created or assigned, whether it has changed."""
    has_changed: dict[str, ArrayLike] = {}
    for path, leaf in after.items():
        if path not in before:
            has_changed[path] = True
        elif leaf is not before[path]:
            # Transforms such as `nnx.jit` assign equal copies, so only values can tell.
            has_changed[path] = ~jnp.array_equal(leaf, before[path], equal_nan=True)
    return has_changed


@functools.cache
def _subclass_for_batch_statistics(layer_type: type) -> type:
    """A subclass of this `nnx.BatchNorm` that uses the batch's statistics, whatever it is told."""

    def __call__(self: object, x: jax.Array, *_: object, **kwargs: object) -> jax.Array:
        return layer_type.__call__(self, x, **{**kwargs, "use_running_average": False})

    return type(layer_type.__name__, (layer_type,), {"__call__": __call__})
