"""Turns a linen module, an NNX module or a bare function into one pure function."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import flax.errors
import flax.linen as nn
import jax
from flax import nnx

from rpb_jax.backend.trees import PyTree
from rpb_jax.errors import RpbError

# The usual names of the switch between training and evaluation, with the value for evaluation.
_EVALUATION_SWITCHES = {
    "train": False,
    "training": False,
    "is_training": False,
    "deterministic": True,
    "use_running_average": True,
}
_STATEFUL = (
    "the model updates its own state when it is called ({}), which would be fitted on evaluation "
    "data: freeze the statistics (use_running_average=True) or use LayerNorm"
)


class Adapted(NamedTuple):
    """A model in evaluation mode: `apply(params, state, batch)`, and where it starts.

    `init(key)` gives the trainable `params` and the `state` that is never trained.
    """

    apply: Callable[[PyTree, PyTree, jax.Array], jax.Array]
    init: Callable[[jax.Array], tuple[PyTree, PyTree]]
    variables: Callable[[PyTree, PyTree], PyTree]


def from_linen(module: nn.Module, given: PyTree | None, batch: jax.Array) -> Adapted:
    """`given` is the module's variables, its "params" collection alone, or None."""
    switches = _switches(type(module).__call__, already_set=vars(module))

    def initialise(key: jax.Array) -> PyTree:
        with nn.intercept_methods(_without_dropout):
            return module.init(key, batch, **switches)

    def init(key: jax.Array) -> tuple[PyTree, PyTree]:
        if given is None:
            variables = jax.jit(initialise)(key)
        else:
            variables = (
                given if isinstance(given, Mapping) and "params" in given else {"params": given}
            )
        state = dict(nn.unbox(flax.core.unfreeze(variables)))
        return state.pop("params", {}), state

    def apply(params: PyTree, state: PyTree, x: jax.Array) -> Any:
        try:
            with nn.intercept_methods(_without_dropout):
                return module.apply({**state, "params": params}, x, **switches)
        except flax.errors.ModifyScopeVariableError as error:
            raise RpbError(_STATEFUL.format(str(error).split(" because")[0])) from None
        except flax.errors.InvalidRngError as error:
            raise RpbError(
                "the model draws random numbers of its own when it predicts "
                f"({str(error).split(' (http')[0]}): give it a `train` or `deterministic` argument"
            ) from None

    return Adapted(apply, init, lambda params, state: {**state, "params": params})


def from_nnx(construct: Callable[[jax.Array], nnx.Module], key: jax.Array) -> Adapted:
    """`construct(key)` gives the module, which is left as it is."""

    def split(key: jax.Array) -> Any:
        module = nnx.clone(construct(key))
        module.eval()
        return nnx.split(module, nnx.Param, nnx.RngState, ...)

    graph, param_layout, rngs, state_layout = split(key)
    switches = _switches(type(nnx.merge(graph, param_layout, rngs, state_layout)).__call__)

    def init(key: jax.Array) -> tuple[PyTree, PyTree]:
        _, params, _, state = split(key)
        return nnx.to_pure_dict(params), nnx.to_pure_dict(state)

    def apply(params: PyTree, state: PyTree, x: jax.Array) -> Any:
        module = nnx.merge(
            graph, _filled(param_layout, params), rngs, _filled(state_layout, state), copy=True
        )
        before = dict(jax.tree.leaves_with_path(nnx.to_pure_dict(nnx.state(module))))
        outputs = module(x, **switches)
        after = nnx.to_pure_dict(nnx.state(module, nnx.Not(nnx.Intermediate)))
        for path, leaf in jax.tree.leaves_with_path(after):
            if leaf is not before.get(path):
                raise RpbError(
                    _STATEFUL.format(jax.tree_util.keystr(path, simple=True, separator="/"))
                )
        return outputs

    def variables(params: PyTree, state: PyTree) -> PyTree:
        parts = _filled(param_layout, params), _filled(state_layout, state)
        return nnx.to_pure_dict(nnx.merge_state(*parts))

    return Adapted(apply, init, variables)


def from_function(apply_fn: Callable[..., jax.Array], params: PyTree) -> Adapted:
    """`apply_fn(params, batch)`. A linen module's own `apply` keeps its collections apart."""
    return Adapted(
        lambda params, _, x: apply_fn(params, x), lambda _: (params, {}), lambda params, _: params
    )


def _filled(layout: nnx.State, values: PyTree) -> nnx.State:
    return jax.tree.unflatten(jax.tree.structure(layout), jax.tree.leaves(values))


def _switches(call: Callable, already_set: Mapping[str, Any] | None = None) -> dict[str, Any]:
    names = inspect.signature(call).parameters
    # Flax refuses a switch that is given both to the constructor and to the call.
    return {
        name: value
        for name, value in _EVALUATION_SWITCHES.items()
        if name in names and (already_set or {}).get(name) is None
    }


def _without_dropout(call: Callable, args: tuple, kwargs: dict, context: Any) -> Any:
    module = context.module
    if context.method_name == "__call__":
        if isinstance(module, nn.Dropout):
            return args[0] if args else kwargs["inputs"]
        if isinstance(module, nn.MultiHeadDotProductAttention):
            object.__setattr__(module, "dropout_rate", 0.0)
    return call(*args, **kwargs)
