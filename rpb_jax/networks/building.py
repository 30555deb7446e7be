"""Makes a `Network` of whatever a user gives as a model.

It refuses a model that is no fixed function of one example, and warns of likely mistakes.
"""

import dataclasses
import fnmatch
import functools
import inspect
import sys
import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from rpb_jax.base import compiling
from rpb_jax.base.errors import RpbError, RpbWarning, users_code
from rpb_jax.base.trees import PyTree, by_path
from rpb_jax.networks import adapters
from rpb_jax.networks.adapters import Call, nnx_rngs
from rpb_jax.networks.built_in_models import BUILT_IN_MODELS
from rpb_jax.networks.model import Model
from rpb_jax.networks.network import Network, agrees_with_probe, partition, synthetic
from rpb_jax.networks.packing import Packing
from rpb_jax.randomness.keys import seed_key
from rpb_jax.sampling import program as programs

# Mixing the examples of a batch changes outputs by far more than this part of the largest.
_BATCH_TOLERANCE = 0.05
_MOST_CHANNELS = 4


class _Shapes(NamedTuple):
    """What a model must take and give."""

    example: jax.ShapeDtypeStruct
    packing: Packing | None
    num_classes: int | None

    @property
    def input_shape(self) -> Any:
        """As the model sees it: for several inputs, a tuple or dict of shapes."""
        if self.packing is None:
            return self.example.shape
        return self.packing.arranged([part.shape for part in self.packing.parts])

    def unpack(self, x: jax.Array) -> Any:
        return x if self.packing is None else self.packing.unpack(x)


class _Resolved(NamedTuple):
    """A model after its factories have been called."""

    model: Model
    adapted: adapters.Adapted
    name: str
    brings_weights: bool


def build_network(
    key: jax.Array,
    model: Any,
    input_shape: Sequence[int],
    num_classes: int | None,
    input_dtype: Any = np.float32,
    *,
    packing: Packing | None = None,
    for_training: bool = True,
) -> Network:
    """Makes a Bayesian network of a model, or refuses it with the reason.

    Args:
      key: Initialises the weights, unless they come with the model.
      model: A `Model`, or anything that is the definition of one.
      input_shape: The shape of one encoded input.
      num_classes: The number of logits; None for outputs that a custom loss reads.
      input_dtype: The type of the encoded inputs.
      packing: The encoder's `packing`, for a model with several inputs.
      for_training: False to open a stored run, whose complex weights may have stayed frozen.
    """
    model = model if isinstance(model, Model) else Model(model)
    example = jax.ShapeDtypeStruct(tuple(input_shape), np.dtype(input_dtype))
    return _build(key, model, _Shapes(example, packing, num_classes), for_training=for_training)


@functools.lru_cache(maxsize=8)
def blank_network(
    name: str,
    input_shape: tuple[int, ...],
    num_classes: int | None,
    input_dtype: np.dtype,
    outputs: int = 1,
) -> Network:
    """The built-in model of this name with all weights 0, which compiles nothing.

    Its weights come from `restarted`, or from a stored run. Runs get the same object, so that
    they share their compiled programs. `outputs` is for a regression.
    """
    shapes = _Shapes(jax.ShapeDtypeStruct(input_shape, input_dtype), None, num_classes)
    return _build(
        seed_key(0), Model(BUILT_IN_MODELS[name](num_classes or outputs)), shapes, is_blank=True
    )


def _build(
    key: jax.Array,
    model: Model,
    shapes: _Shapes,
    *,
    is_blank: bool = False,
    for_training: bool = True,
) -> Network:
    example, packing, num_classes = shapes
    with users_code(f"the model fails on inputs of shape {shapes.input_shape}"):
        model, adapted, name, brings_weights = _resolve(key, model, shapes)
        if brings_weights and not model.never_saw_data:
            raise RpbError(
                "the model brings its own weights, and the certificate is false if they ever saw "
                "these examples: declare that they did not with Model(..., never_saw_data=True) "
                "or --never_saw_data, or pass a factory that draws them from `rngs` or `key`"
            )
        params, state = _zeros(jax.eval_shape(adapted.init, key)) if is_blank else adapted.init(key)
        if for_training:
            _check_real(params, model.frozen)
        mean, frozen = partition(params, _random_paths(params, model.frozen).__contains__)
        fixed = jax.tree.map(np.asarray, {"params": frozen, "state": state})
        is_built_in = type(model.definition).__module__.startswith("rpb_jax.")
        network = Network(mean, fixed, adapted, example, name, brings_weights, is_built_in, packing)
        network = _with_logits(network, num_classes).pinned()
        _check(network, gives_logits=num_classes is not None)
    return network


def required_inputs(model: Model) -> list[str]:
    """The names of the inputs that a module, its class or an `apply_fn` cannot do without."""
    definition = model.definition
    kind = definition if inspect.isclass(definition) else type(definition)
    if issubclass(kind, nn.Module) or _is_nnx(kind):
        return Call.of_method(kind.__call__).required_inputs
    if callable(definition) and model.params is not None:
        return Call.of_function(definition).required_inputs
    return []


def _resolve(key: jax.Array, model: Model, shapes: _Shapes) -> _Resolved:
    definition, params = model.definition, model.params
    name = getattr(definition, "__name__", type(definition).__name__)
    if isinstance(getattr(definition, "__self__", None), nn.Module):
        # As a bare function, `module.apply` would have its batch statistics trained.
        definition = definition.__self__ if name == "apply" else definition
    if isinstance(definition, nn.Module) and definition.scope is not None:
        definition, variables = definition.unbind()
        params = variables if params is None else params
    if isinstance(definition, nn.Module):
        adapted = adapters.from_linen(definition, params, shapes.example, shapes.unpack)
        return _Resolved(model, adapted, type(definition).__name__, params is not None)
    if _is_nnx(type(definition)):
        if params is not None:
            raise RpbError("an NNX module carries its own weights: leave `params` out")
        adapted = adapters.from_nnx(lambda _: definition, definition, shapes.unpack)
        return _Resolved(model, adapted, name, True)
    if callable(definition) and params is not None:
        adapted = adapters.from_function(definition, lambda _: params, shapes.unpack)
        return _Resolved(model, adapted, name, True)
    if not callable(definition) or any(map(_is_array, jax.tree.leaves(definition))):
        raise RpbError(
            f"a model is a Flax module, a function or a factory, not a {name}. For another "
            "library, pass a function that takes `key` and returns (apply_fn, params)"
        )
    return _from_factory(key, model, name, shapes)


def _from_factory(key: jax.Array, model: Model, name: str, shapes: _Shapes) -> _Resolved:
    factory = model.definition
    # NNX's metaclass hides a class's own signature.
    wanted = inspect.signature(factory.__init__ if inspect.isclass(factory) else factory).parameters

    def construct(key: jax.Array) -> Any:
        offered = {"num_classes": shapes.num_classes, "input_shape": shapes.input_shape}
        if "rngs" in wanted:
            offered["rngs"] = nnx_rngs(key)
        if "key" in wanted and wanted["key"].default is inspect.Parameter.empty:
            offered["key"] = key
        return factory(**{name: value for name, value in offered.items() if name in wanted})

    made = construct(key)
    if _is_nnx(type(made)) and "rngs" in wanted:
        adapted = adapters.from_nnx(construct, made, shapes.unpack)
        return _Resolved(model, adapted, type(made).__name__, False)
    if isinstance(made, tuple) and len(made) == 2 and callable(made[0]):
        adapted = adapters.from_function(made[0], lambda key: construct(key)[1], shapes.unpack)
        other = construct(jax.random.fold_in(key, 1))[1]
        return _Resolved(model, adapted, name, _share_an_array(made[1], other))
    if not (isinstance(made, Model | nn.Module) or _is_nnx(type(made))):
        raise RpbError(
            f"the factory {name} must return a Flax module, a Model or (apply_fn, params), "
            f"not {type(made)}"
        )
    made = made if isinstance(made, Model) else Model(made)
    made = dataclasses.replace(
        made,
        frozen=(*made.frozen, *model.frozen),
        never_saw_data=made.never_saw_data or model.never_saw_data,
    )
    return _resolve(key, made, shapes)


def _is_nnx(kind: type) -> bool:
    """Whoever has an NNX module has imported NNX."""
    return "flax.nnx" in sys.modules and issubclass(kind, sys.modules["flax.nnx"].Module)


def _zeros(shapes: PyTree) -> PyTree:
    return jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), shapes)


def _is_array(leaf: Any) -> bool:
    return isinstance(leaf, jax.Array | np.ndarray)


def _share_an_array(params: PyTree, others: PyTree) -> bool:
    """Whether an array that is not constant is the same for two keys: it came from elsewhere."""
    pairs = zip(jax.tree.leaves(params), jax.tree.leaves(others), strict=True)
    return any(np.unique(one).size > 1 and np.array_equal(one, other) for one, other in pairs)


def _unfrozen_leaves(params: PyTree, frozen: Sequence[str]) -> dict[str, jax.Array]:
    """The parameters that none of the patterns names, by path."""
    leaves = by_path(params)
    named = set()
    for pattern in frozen:
        matches = fnmatch.filter(leaves, pattern) + fnmatch.filter(
            leaves, pattern.rstrip("/") + "/*"
        )
        if not matches:
            raise RpbError(f"frozen names {pattern!r}, but the parameters are {', '.join(leaves)}")
        named.update(matches)
    return {path: leaf for path, leaf in leaves.items() if path not in named}


def _check_real(params: PyTree, frozen: Sequence[str]) -> None:
    """Refuses complex weights, which would silently stay at their start."""
    leaves = _unfrozen_leaves(params, frozen)
    paths = [path for path, leaf in leaves.items() if jnp.iscomplexobj(leaf)]
    if paths:
        raise RpbError(
            f"complex weights cannot be trained ({', '.join(paths)}): keep the real and the "
            "imaginary part in an array each, or freeze them with Model(..., frozen=...)"
        )


def _random_paths(params: PyTree, frozen: Sequence[str]) -> set[str]:
    random = {
        path
        for path, leaf in _unfrozen_leaves(params, frozen).items()
        if jnp.issubdtype(jnp.result_type(leaf), jnp.floating)
    }
    if not random:
        raise RpbError("the model has no parameter left to train")
    return random


def _with_logits(network: Network, num_classes: int | None) -> Network:
    """Checks the number of outputs. A single logit for two classes gets a zero before it."""
    (width,) = jax.eval_shape(
        network.apply_parts, network.mean, network.frozen, network.example
    ).shape
    if num_classes in (None, width):
        return network
    if (width, num_classes) != (1, 2):
        raise RpbError(f"the model gives {width} logits, but there are {num_classes} classes")
    adapted = network.adapted

    def padded(logits: jax.Array) -> jax.Array:
        return jnp.pad(logits.reshape(-1, 1), ((0, 0), (1, 0)))

    def on_a_batch(apply_batch: Callable, *args: Any) -> tuple[jax.Array, PyTree]:
        logits, state = apply_batch(*args)
        return padded(logits), state

    two_logits = adapted._replace(
        apply=lambda *args: padded(adapted.apply(*args)),
        apply_batch=adapted.apply_batch and functools.partial(on_a_batch, adapted.apply_batch),
    )
    return dataclasses.replace(network, adapted=two_logits)


def _check(network: Network, *, gives_logits: bool) -> None:
    """Tries the network on synthetic inputs.

    The refusals protect the user from certifying another function than the one they would run.
    The certificate does not rest on them: the network gives its model one example at a time,
    always with the same state and keys.
    """
    _warn_of_channels_first(network)
    if network.is_built_in:
        return
    _refuse_effects(network)
    outputs = network.probe()
    alone, together = outputs[0], outputs[1]
    finite = np.isfinite(alone)
    if not finite.any():
        _warn("The model has no finite output on synthetic inputs: a change of it goes unseen.")
    elif not agrees_with_probe(network, np.where(finite, together, alone), _BATCH_TOLERANCE):
        raise RpbError(
            "the model's output for one example depends on the others in its batch (batch "
            "statistics): use Flax's BatchNorm or LayerNorm"
        )
    if gives_logits and _gives_probabilities(network):
        _warn(
            "The model seems to end in a sigmoid or softmax, but its outputs are read as logits: "
            "it will learn badly, and with one output it always predicts the second class. "
            "Return the values that go into that last function."
        )


def _refuse_effects(network: Network) -> None:
    if (effects := network.adapted.effects) is None:
        return

    @compiling.jit(compiling.Runs.ONCE)
    def run(network: Network, params: PyTree, x: jax.Array, key: jax.Array) -> tuple[Any, dict]:
        return effects(network.all_params(params), network.frozen["state"], x, key)

    params, x = synthetic(network)
    (first, changed), *others = [run(network, params, x, seed_key(seed)) for seed in range(4)]
    if paths := [path for path, has_changed in changed.items() if has_changed]:
        raise RpbError(adapters.STATEFUL.format(paths[0]))
    # Loose enough for a GPU, whose sums need not repeat exactly.
    if not all(np.allclose(first, other, 1e-4, 1e-6, equal_nan=True) for other, _ in others):
        raise RpbError(adapters.RANDOM.format(""))


def _gives_probabilities(network: Network) -> bool:
    """Whether the outputs stay in [0, 1] under weights that would throw logits far outside."""
    generator, largest = np.random.default_rng(0), 0.0
    for _ in range(8):
        wild = jax.tree.map(
            lambda leaf: 3 * generator.standard_normal(leaf.shape, np.float32), network.mean
        )
        outputs = dataclasses.replace(network, mean=wild).probe()[0]
        if np.any((outputs < 0) | (outputs > 1)):
            return False
        largest = np.max(outputs, where=np.isfinite(outputs), initial=largest)
    return largest > 0.5


def _warn_of_channels_first(network: Network) -> None:
    shape = network.example.shape
    looks_so = len(shape) == 3 and shape[0] <= _MOST_CHANNELS < min(shape[1:])
    if looks_so and (network.is_built_in or _convolves_with_channels_last(network)):
        _warn(
            f"Inputs of shape {shape} look like images with channels first, but the model takes "
            "channels last and will learn badly: pass x.transpose(0, 2, 3, 1)."
        )


def _convolves_with_channels_last(network: Network) -> bool:
    """Whether the first convolution takes the inputs' last axis for their channels."""
    program = programs.trace(network.apply_parts, network.mean, network.frozen, network.example)
    for operation in program.operations:
        if operation.primitive.name == "conv_general_dilated":
            images = operation.invars[0].aval.shape
            channel_axis = operation.params["dimension_numbers"].lhs_spec[1]
            return images[1:] == network.example.shape and channel_axis == 3
    return False


def _warn(message: str) -> None:
    warnings.warn(message, RpbWarning, stacklevel=2)
