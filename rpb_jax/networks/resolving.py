"""Finds out what kind of model a user has given, calls its factories, and picks its adapter."""

import dataclasses
import inspect
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import numpy as np

from rpb_jax.base.errors import RpbError
from rpb_jax.base.trees import PyTree
from rpb_jax.networks.adapters import Adapted, adapt_function, adapt_linen, adapt_nnx
from rpb_jax.networks.model import Model
from rpb_jax.networks.packing import ModelInputs, Packing
from rpb_jax.networks.signatures import make_nnx_rngs


class ModelShapes(NamedTuple):
    """What a model must take and give.

    Attributes:
      example: The shape and type of one encoded input.
      packing: How that input holds several, if the model takes several.
      num_classes: The number of logits; None for outputs that a custom loss reads.
    """

    example: jax.ShapeDtypeStruct
    packing: Packing | None
    num_classes: int | None

    @property
    def input_shape(self) -> tuple | dict[str, tuple[int, ...]]:
        """The shape of one input as the model sees it; of several, a tuple or dict of shapes."""
        if self.packing is None:
            return self.example.shape
        return self.packing.arrange([part.shape for part in self.packing.parts])

    def unpack(self, x: jax.Array) -> ModelInputs:
        """A batch of encoded examples as the model takes it."""
        return x if self.packing is None else self.packing.unpack(x)


class ResolvedModel(NamedTuple):
    """A model after its factories have been called.

    Attributes:
      model: The last `Model` on the way, with what each before it froze or declared.
      adapted: Its pure functions.
      name: Its name, for the record.
      brings_weights: Whether its starting weights come from elsewhere than our key, so that they
        may have seen the examples.
    """

    model: Model
    adapted: Adapted
    name: str
    brings_weights: bool


def resolve_model(key: jax.Array, model: Model, shapes: ModelShapes) -> ResolvedModel:
    """Adapts a linen module, an NNX module, a function with its parameters, or a factory of one.

    A factory is called with `key`. Anything else is refused.
    """
    definition = model.definition
    params = model.params
    name = getattr(definition, "__name__", type(definition).__name__)
    # As a bare function, `module.apply` would have its batch statistics trained.
    owner = getattr(definition, "__self__", None)
    if isinstance(owner, nn.Module) and name == "apply":
        definition = owner

    if isinstance(definition, nn.Module):
        is_bound = definition.scope is not None
        if is_bound:
            definition, bound_variables = definition.unbind()
            if params is None:
                params = bound_variables
        adapted = adapt_linen(definition, params, shapes.example, shapes.unpack)
        name = type(definition).__name__
        return ResolvedModel(model, adapted, name, brings_weights=params is not None)
    if is_nnx_class(type(definition)):
        if params is not None:
            raise RpbError("an NNX module carries its own weights: leave `params` out")
        adapted = adapt_nnx(lambda _: definition, definition, shapes.unpack)
        return ResolvedModel(model, adapted, name, brings_weights=True)
    if callable(definition) and params is not None:
        adapted = adapt_function(definition, lambda _: params, shapes.unpack)
        return ResolvedModel(model, adapted, name, brings_weights=True)
    # A module of another library may be callable too, but unlike a factory it holds its weights.
    if not callable(definition) or _holds_arrays(definition):
        raise RpbError(
            f"a model is a Flax module, a function or a factory, not a {name}. For another "
            "library, pass a function that takes `key` and returns (apply_fn, params)"
        )
    return _resolve_factory(key, model, name, shapes)


def _resolve_factory(key: jax.Array, model: Model, name: str, shapes: ModelShapes) -> ResolvedModel:
    """Calls the factory that is the model's definition, and adapts what it returns."""
    factory = model.definition
    # NNX's metaclass hides a class's own signature.
    wanted = inspect.signature(factory.__init__ if inspect.isclass(factory) else factory).parameters

    def construct(key: jax.Array) -> Any:
        """Calls the factory with those of our arguments that its signature names."""
        offered: dict[str, object] = {
            "num_classes": shapes.num_classes,
            "input_shape": shapes.input_shape,
        }
        if "rngs" in wanted:
            offered["rngs"] = make_nnx_rngs(key)
        if "key" in wanted and wanted["key"].default is inspect.Parameter.empty:
            offered["key"] = key
        return factory(**{name: value for name, value in offered.items() if name in wanted})

    made = construct(key)
    is_nnx_module = is_nnx_class(type(made))
    if is_nnx_module and "rngs" in wanted:
        adapted = adapt_nnx(construct, made, shapes.unpack)
        return ResolvedModel(model, adapted, type(made).__name__, brings_weights=False)

    is_function_with_params = isinstance(made, tuple) and len(made) == 2 and callable(made[0])
    if is_function_with_params:
        apply_fn: Callable[..., jax.Array] = made[0]
        adapted = adapt_function(apply_fn, lambda key: construct(key)[1], shapes.unpack)
        _, params_of_other_key = construct(jax.random.fold_in(key, 1))
        brings_weights = _share_varied_array(made[1], params_of_other_key)
        return ResolvedModel(model, adapted, name, brings_weights)

    if not (isinstance(made, Model | nn.Module) or is_nnx_module):
        raise RpbError(
            f"the factory {name} must return a Flax module, a Model or (apply_fn, params), "
            f"not {type(made)}"
        )
    inner = made if isinstance(made, Model) else Model(made)
    inner = dataclasses.replace(
        inner,
        frozen=(*inner.frozen, *model.frozen),
        never_saw_data=inner.never_saw_data or model.never_saw_data,
    )
    return resolve_model(key, inner, shapes)


def is_nnx_class(kind: type) -> bool:
    """Whether this is a class of NNX modules. It spares importing NNX: their maker has done so."""
    nnx = sys.modules.get("flax.nnx")
    return nnx is not None and issubclass(kind, nnx.Module)


def _holds_arrays(tree: PyTree) -> bool:
    return any(isinstance(leaf, jax.Array | np.ndarray) for leaf in jax.tree.leaves(tree))


def _share_varied_array(params: PyTree, others: PyTree) -> bool:
    """Whether some array whose entries are not all alike is the same in both sets of parameters.

    The two were made with different keys, so such an array was not drawn but came from elsewhere.
    """
    pairs = zip(jax.tree.leaves(params), jax.tree.leaves(others), strict=True)
    return any(np.unique(one).size > 1 and np.array_equal(one, other) for one, other in pairs)
