"""Turns an NNX module into pure functions. Importing NNX is slow, so others leave it to this."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from rpb_jax.networks.adapters import Adapted, Unpack, constant_key
from rpb_jax.networks.calling import Call
from rpb_jax.trees import PyTree, by_path


def from_nnx(
    construct: Callable[[jax.Array], nnx.Module], first: nnx.Module, unpack: Unpack
) -> Adapted:
    """`construct(key)` gives a module like `first`. Neither is changed."""

    def split(module: nnx.Module) -> Any:
        module = nnx.clone(module)
        module.eval()
        return nnx.split(module, nnx.Param, nnx.RngState, ...)

    graph, param_layout, rng_layout, state_layout = split(first)
    call, fixed_key = Call.of_method(type(first).__call__), constant_key()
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


def _reseeded(rngs: nnx.State, key: jax.Array) -> nnx.State:
    def fresh(leaf: jax.Array) -> jax.Array:
        is_key = jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)
        return jax.random.split(key, leaf.shape) if is_key else jnp.zeros_like(leaf)

    return jax.tree.map(fresh, rngs)


def _filled(layout: nnx.State, values: PyTree) -> nnx.State:
    return jax.tree.unflatten(jax.tree.structure(layout), jax.tree.leaves(values))


@functools.cache
def _always_on_the_batch(layer_type: type) -> type:
    """A kind of `nnx.BatchNorm` that ignores what its caller says of the running average."""

    def __call__(self: Any, x: jax.Array, *_: Any, **kwargs: Any) -> jax.Array:
        return layer_type.__call__(self, x, **{**kwargs, "use_running_average": False})

    return type(layer_type.__name__, (layer_type,), {"__call__": __call__})
