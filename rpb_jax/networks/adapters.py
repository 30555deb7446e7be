"""Turns a linen module, an NNX module or a bare function into the same few pure functions."""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Collection, Mapping
from inspect import Parameter
from typing import Any, NamedTuple, Self

import flax.errors
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from rpb_jax.base import compiling
from rpb_jax.base.errors import RpbError
from rpb_jax.base.trees import PyTree, by_path

STATEFUL = (
    "the model updates its own state when it is called ({}), which would be fitted on evaluation "
    "data: give it a `train` argument that stops this, or use Flax's BatchNorm or LayerNorm"
)
RANDOM = (
    "the model draws random numbers of its own when it predicts{}: give it a `train` or "
    "`deterministic` argument"
)

# The usual names of the switch between training and evaluation, with the value for evaluation.
_EVALUATION_SWITCHES = {
    "train": False,
    "training": False,
    "is_training": False,
    "deterministic": True,
    "use_running_average": True,
}
_KEYS = ("rngs", "rng", "key")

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


def from_linen(
    module: nn.Module, given: PyTree | None, example: jax.ShapeDtypeStruct, unpack: Unpack
) -> Adapted:
    """`given` is the module's variables, its "params" collection alone, or None."""
    already_set = [name for name, value in vars(module).items() if value is not None]
    call, fixed_key = Call.of_method(type(module).__call__, already_set), _constant_key()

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


def from_nnx(construct: Callable[[jax.Array], Any], first: Any, unpack: Unpack) -> Adapted:
    """`construct(key)` gives an NNX module like `first`. Neither is changed."""
    from flax import nnx  # Slow to import, so only the models that use it wait for it.

    def split(module: nnx.Module) -> Any:
        module = nnx.clone(module)
        module.eval()
        return nnx.split(module, nnx.Param, nnx.RngState, ...)

    graph, param_layout, rng_layout, state_layout = split(first)
    call, fixed_key = Call.of_method(type(first).__call__), _constant_key()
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
    call, fixed_key = Call.of_function(apply_fn), _constant_key()

    def apply(params: PyTree, state: PyTree, x: jax.Array) -> jax.Array:
        args, kwargs = call.arguments(unpack(x), fixed_key)
        return apply_fn(params, *args, **kwargs)

    return Adapted(apply, lambda key: (params_for(key), {}), lambda params, state: params)


def nnx_rngs(key: jax.Array) -> Any:
    """NNX's streams of keys. NNX is imported only for the models that use it."""
    from flax import nnx

    return nnx.Rngs(key)


def _constant_key() -> jax.Array:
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


def _reseeded(rngs: PyTree, key: jax.Array) -> PyTree:
    def fresh(leaf: jax.Array) -> jax.Array:
        is_key = jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)
        return jax.random.split(key, leaf.shape) if is_key else jnp.zeros_like(leaf)

    return jax.tree.map(fresh, rngs)


def _filled(layout: PyTree, values: PyTree) -> PyTree:
    return jax.tree.unflatten(jax.tree.structure(layout), jax.tree.leaves(values))


@functools.cache
def _always_on_the_batch(layer_type: type) -> type:
    """A kind of `nnx.BatchNorm` that ignores what its caller says of the running average."""

    def __call__(self: Any, x: jax.Array, *_: Any, **kwargs: Any) -> jax.Array:
        return layer_type.__call__(self, x, **{**kwargs, "use_running_average": False})

    return type(layer_type.__name__, (layer_type,), {"__call__": __call__})
