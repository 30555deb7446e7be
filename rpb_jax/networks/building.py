"""Makes a `Network` of whatever a user gives as a model."""

import dataclasses
import fnmatch
import functools
import inspect
from collections.abc import Callable, Mapping, Sequence

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from rpb_jax.base.errors import RpbError, wrap_user_errors
from rpb_jax.base.trees import PyTree, flatten_by_path
from rpb_jax.networks.adapters import Adapted
from rpb_jax.networks.built_in_models import BUILT_IN_MODELS, MLP, EdgeMLP, draw_dense_start
from rpb_jax.networks.model import Model
from rpb_jax.networks.model_checks import check_new_network
from rpb_jax.networks.network import Network, split_random_and_frozen
from rpb_jax.networks.packing import Packing
from rpb_jax.networks.resolving import ModelShapes, is_nnx_class, resolve_model
from rpb_jax.networks.signatures import ModelSignature
from rpb_jax.randomness.keys import make_seed_key


def build_network(
    key: jax.Array,
    model: Model | Callable[..., object],
    input_shape: Sequence[int],
    num_classes: int | None,
    input_dtype: DTypeLike = np.float32,
    *,
    packing: Packing | None = None,
    for_training: bool = True,
) -> Network:
    """Makes a `Network` of a model: a pure function of one example, with its starting weights.

    Every floating-point parameter becomes random, unless `Model.frozen` names it. The model is
    called in evaluation mode: arguments called `train`, `training`, `is_training`, `deterministic`
    or `use_running_average` are set, NNX modules get `eval()`, and Flax's dropout is off, in
    training too. A required `rngs`, `rng` or `key` is given a constant key.

    A model that ends in a sigmoid or softmax, or seems to get images with channels first, gets an
    `RpbWarning`. The model is what the user wrote. The network wraps it in the one form that
    training and measuring use.

    Args:
      key: Initialises the weights, unless they come with the model.
      model: A `Model`, or anything that is the definition of one.
      input_shape: The shape of one encoded input.
      num_classes: The number of logits, of which a single one serves for two classes. None for
        outputs that a custom loss reads.
      input_dtype: The type of the encoded inputs.
      packing: The encoder's `packing`, for a model with several inputs.
      for_training: False to open a stored run, whose complex weights may have stayed frozen.

    Raises:
      RpbError: If the model fails on such inputs, gives another number of logits, changes its
        state, depends on its keys, lets the examples of a batch affect each other, or brings
        weights without `never_saw_data`.
    """
    if not isinstance(model, Model):
        model = Model(model)
    example = jax.ShapeDtypeStruct(tuple(input_shape), np.dtype(input_dtype))
    shapes = ModelShapes(example, packing, num_classes)
    return _assemble_network(key, model, shapes, for_training=for_training)


@functools.lru_cache(maxsize=8)
def build_blank_network(
    name: str,
    input_shape: tuple[int, ...],
    num_classes: int | None,
    input_dtype: np.dtype,
    outputs: int = 1,
) -> Network:
    """The network of a built-in model with all weights 0, so that building it compiles nothing.

    Its weights come from `Network.restarted`, or from a stored run. Runs get the same object, so
    that they share their compiled programs.

    Args:
      name: A key of `BUILT_IN_MODELS`.
      input_shape: The shape of one encoded input.
      num_classes: The number of logits; None for a regression.
      input_dtype: The type of the encoded inputs.
      outputs: The number of a regression's outputs.
    """
    module = BUILT_IN_MODELS[name](num_classes or outputs)
    example = jax.ShapeDtypeStruct(input_shape, input_dtype)
    shapes = ModelShapes(example, packing=None, num_classes=num_classes)
    network = _assemble_network(make_seed_key(0), Model(module), shapes, is_blank=True)
    if not isinstance(module, MLP | EdgeMLP):
        return network
    adapted = network.adapted._replace(init=lambda key: (draw_dense_start(key, network.mean), {}))
    return dataclasses.replace(network, adapted=adapted)


def list_required_inputs(model: Model) -> list[str]:
    """The names of the inputs that a module, its class or an `apply_fn` cannot do without.

    For a factory, whose model is not known before it is called, the list is empty.
    """
    definition = model.definition
    kind = definition if inspect.isclass(definition) else type(definition)
    if issubclass(kind, nn.Module) or is_nnx_class(kind):
        return ModelSignature.read_method(kind.__call__).required_inputs
    if callable(definition) and model.params is not None:
        return ModelSignature.read_function(definition).required_inputs
    return []


def _assemble_network(
    key: jax.Array,
    model: Model,
    shapes: ModelShapes,
    *,
    is_blank: bool = False,
    for_training: bool = True,
) -> Network:
    """Makes a `Network` of the user's model: adapts it, initialises it, and checks the result.

    With `is_blank` all weights start at 0.
    """
    with wrap_user_errors(f"the model fails on inputs of shape {shapes.input_shape}"):
        model, adapted, name, brings_weights = resolve_model(key, model, shapes)
        if brings_weights and not model.never_saw_data:
            raise RpbError(
                "the model brings its own weights, and the certificate is false if they ever saw "
                "these examples: declare that they did not with Model(..., never_saw_data=True) "
                "or --never_saw_data, or pass a factory that draws them from `rngs` or `key`"
            )
        params, state = _initialise_with_zeros(adapted, key) if is_blank else adapted.init(key)
        unfrozen = _find_unfrozen_leaves(params, model.frozen)
        if for_training:
            _check_no_complex_weights(unfrozen)
        mean, frozen = split_random_and_frozen(params, _find_random_paths(unfrozen))
        network = Network(
            mean=mean,
            frozen=jax.tree.map(np.asarray, {"params": frozen, "state": state}),
            adapted=adapted,
            example=shapes.example,
            name=name,
            brings_weights=brings_weights,
            is_built_in=type(model.definition).__module__.startswith("rpb_jax."),
            packing=shapes.packing,
        )
        network = _give_one_logit_per_class(network, shapes.num_classes).pinned()
        check_new_network(network, gives_logits=shapes.num_classes is not None)
    return network


def _initialise_with_zeros(adapted: Adapted, key: jax.Array) -> tuple[PyTree, PyTree]:
    """Zeros in the shapes of the model's parameters and state, found without running it."""
    shapes = jax.eval_shape(adapted.init, key)
    return jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), shapes)


def _find_unfrozen_leaves(params: PyTree, patterns: Sequence[str]) -> dict[str, jax.Array]:
    """The parameters, by path, that none of the patterns of `Model.frozen` names.

    A pattern that names no parameter is refused, since it is probably misspelt.
    """
    leaves = flatten_by_path(params)
    frozen: set[str] = set()
    for pattern in patterns:
        as_whole_path = fnmatch.filter(leaves, pattern)
        as_prefix = fnmatch.filter(leaves, pattern.rstrip("/") + "/*")
        if not as_whole_path and not as_prefix:
            raise RpbError(f"frozen names {pattern!r}, but the parameters are {', '.join(leaves)}")
        frozen.update(as_whole_path, as_prefix)
    return {path: leaf for path, leaf in leaves.items() if path not in frozen}


def _check_no_complex_weights(unfrozen: Mapping[str, jax.Array]) -> None:
    """Refuses complex weights, which would silently stay at their start."""
    paths = [path for path, leaf in unfrozen.items() if jnp.iscomplexobj(leaf)]
    if paths:
        raise RpbError(
            f"complex weights cannot be trained ({', '.join(paths)}): keep the real and the "
            "imaginary part in an array each, or freeze them with Model(..., frozen=...)"
        )


def _find_random_paths(unfrozen: Mapping[str, jax.Array]) -> set[str]:
    """The paths of the parameters that become random: those of floats. There must be one."""
    paths = {
        path
        for path, leaf in unfrozen.items()
        if jnp.issubdtype(jnp.result_type(leaf), jnp.floating)
    }
    if not paths:
        raise RpbError("the model has no parameter left to train")
    return paths


def _give_one_logit_per_class(network: Network, num_classes: int | None) -> Network:
    """The network with as many outputs as there are classes, if there are classes.

    A single logit for two classes gets a 0 before it. Any other wrong number is refused.
    """
    outputs = jax.eval_shape(network.apply_parts, network.mean, network.frozen, network.example)
    (width,) = outputs.shape
    if num_classes is None or num_classes == width:
        return network
    if width != 1 or num_classes != 2:
        raise RpbError(f"the model gives {width} logits, but there are {num_classes} classes")
    return dataclasses.replace(network, adapted=_prepend_zero_logit(network.adapted))


def _prepend_zero_logit(adapted: Adapted) -> Adapted:
    """A model that gives one logit z for each example, as one that gives the two logits (0, z)."""

    def pad(logits: jax.Array) -> jax.Array:
        return jnp.pad(logits.reshape(-1, 1), ((0, 0), (1, 0)))

    def apply(params: PyTree, state: PyTree, x: jax.Array) -> jax.Array:
        return pad(adapted.apply(params, state, x))

    apply_batch_with_one_logit = adapted.apply_batch
    if apply_batch_with_one_logit is None:
        return adapted._replace(apply=apply)

    def apply_batch(params: PyTree, state: PyTree, x: jax.Array) -> tuple[jax.Array, PyTree]:
        logits, new_state = apply_batch_with_one_logit(params, state, x)
        return pad(logits), new_state

    return adapted._replace(apply=apply, apply_batch=apply_batch)
