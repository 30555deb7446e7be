"""A user's model, and the Bayesian network that is made of it."""

import dataclasses
import fnmatch
import functools
import inspect
import warnings
from collections.abc import Callable, Collection, Sequence
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.typing import ArrayLike

from rpb_jax.backend import noise
from rpb_jax.backend.trees import PyTree, by_path, path_name
from rpb_jax.errors import RpbError, RpbWarning
from rpb_jax.networks import adapters
from rpb_jax.networks.pinning import Pinned, pin

_PROBE_EXAMPLES = 4


@dataclasses.dataclass(frozen=True)
class Model:
    """A model with its starting weights and the parts of it that stay fixed.

    Attributes:
      definition: A `flax.linen` module; a `flax.nnx` module; a function `apply_fn(params, x)`;
        or a factory, which returns a module or a `Model` and is called with those of
        `num_classes`, `input_shape` and `rngs` that it names. The model maps a batch of inputs
        to a batch of logits.
      params: The mean of π_0: a linen module's variables, or the parameters of `apply_fn`.
      frozen: Parameters that are neither trained nor random: paths such as "Dense_0/kernel",
        their prefixes, or shell patterns.
      never_saw_data: Your declaration that weights which come with the model were made without
        any of the examples that it will be certified on. The certificate records it.
    """

    definition: Any
    params: PyTree | None = None
    frozen: Sequence[str] = ()
    never_saw_data: bool = False

    def __post_init__(self) -> None:
        patterns = (self.frozen,) if isinstance(self.frozen, str) else tuple(self.frozen)
        object.__setattr__(self, "frozen", patterns)


@functools.partial(
    jax.tree_util.register_dataclass,
    data_fields=["mean", "frozen"],
    meta_fields=["adapted", "example", "name", "brings_weights", "is_stock"],
)
@dataclasses.dataclass(frozen=True)
class Network:
    """A model as a pure function of one example. Every leaf is either random or frozen.

    Attributes:
      mean: The starting values of the random parameters, with None for frozen ones.
      frozen: All other arrays: frozen parameters and state, such as batch statistics.
      adapted: The model's function.
      example: The shape and type of one input.
      name: The model's name, for the record.
      brings_weights: Whether the starting values came with the model.
      is_stock: Whether the model's code is this package's, which reads nothing that can change.
    """

    mean: PyTree
    frozen: PyTree
    adapted: adapters.Adapted
    example: jax.ShapeDtypeStruct
    name: str
    brings_weights: bool
    is_stock: bool = False

    def apply(self, params: PyTree, x: jax.Array) -> jax.Array:
        """The outputs of the network with these values of its random parameters, on a batch."""
        return jax.vmap(lambda example: self.apply_parts(params, self.frozen, example))(x)

    def apply_parts(self, params: PyTree, frozen: PyTree, example: jax.Array) -> jax.Array:
        """The outputs on one example. The model never sees two, so none can affect another."""
        outputs = self.adapted.apply(
            _merged(params, frozen["params"]), frozen["state"], example[None]
        )
        if not isinstance(outputs, jax.Array) or outputs.shape[:1] not in ((), (1,)):
            raise RpbError(
                "the model must return one array with a row for each input, but for a batch of "
                f"one it returns {jax.tree.map(jnp.shape, outputs)}"
            )
        outputs = outputs.reshape(-1).astype(jnp.float32)
        return outputs + frozen["offsets"] if "offsets" in frozen else outputs

    def variables(self, params: PyTree) -> PyTree:
        """These values of the random parameters with all frozen arrays, as your model takes them.

        That is the variables of a linen module's `apply`, the parameters of a function, or a pure
        dict for `nnx.update`. Offsets are no part of your model: add `frozen["offsets"]`, if there
        are any, to its logits.
        """
        return self.adapted.variables(_merged(params, self.frozen["params"]), self.frozen["state"])

    def with_offsets(self, offsets: ArrayLike) -> "Network":
        """The same model with fixed numbers, one for each output, added to its outputs.

        They are frozen arrays like any other, and replace earlier offsets.
        """
        offsets = np.asarray(offsets, np.float32)
        outputs = jax.eval_shape(Network.apply_parts, self, self.mean, self.frozen, self.example)
        if offsets.shape != outputs.shape or not np.isfinite(offsets).all():
            raise RpbError(f"offsets must be {outputs.size} finite numbers, not {offsets}")
        return dataclasses.replace(self, frozen={**self.frozen, "offsets": offsets})

    def pinned(self) -> "Network":
        """The network keyed by what the model computes now, so that JAX reuses no older trace."""
        if self.is_stock:
            return self
        params = jax.eval_shape(_merged, self.mean, self.frozen["params"])
        batch = jax.ShapeDtypeStruct((1, *self.example.shape), self.example.dtype)
        apply = pin(self.adapted.apply, params, self.frozen["state"], batch)
        return dataclasses.replace(self, adapted=self.adapted._replace(apply=apply))

    def check_unchanged(self) -> None:
        """Refuses a model that computes something else now than when it was pinned."""
        if isinstance(self.adapted.apply, Pinned) and self.adapted.apply.has_changed():
            raise RpbError(
                f"the model {self.name} has changed since it was certified: it reads a global "
                "variable or an array that now has another value. Restore the value, or train again"
            )

    def restarted(self, key: jax.Array) -> PyTree:
        """Another start for the random parameters; the same one if the model brought it."""
        return _partition(self.adapted.init(key)[0], set(by_path(self.mean)).__contains__)[0]

    def with_random(self, paths: Collection[str]) -> "Network":
        """The same model with these parameters random, and all others frozen."""
        params = jax.tree.map(np.asarray, _merged(self.mean, self.frozen["params"]))
        mean, frozen = _partition(params, paths.__contains__)
        return dataclasses.replace(self, mean=mean, frozen={**self.frozen, "params": frozen})

    def probe(self) -> np.ndarray:
        """Outputs on synthetic inputs. They change when the model's code does."""
        fixed = {name: self.frozen[name] for name in ("params", "state")}
        return np.asarray(_probe(dataclasses.replace(self, frozen=fixed)))

    def matches_probe(self, stored: np.ndarray) -> bool:
        """Whether `stored`, an earlier `probe()[0]`, differs from today's by rounding alone."""
        now = self.probe()[0]
        tolerance = 1e-3 * np.max(np.abs(now), where=np.isfinite(now), initial=0)
        return stored.shape == now.shape and np.allclose(stored, now, 0, tolerance, equal_nan=True)


def build_network(
    key: jax.Array,
    model: Any,
    input_shape: Sequence[int],
    num_classes: int | None,
    input_dtype: Any = np.float32,
) -> Network:
    """Makes a Bayesian network of a model, or refuses it with the reason.

    Args:
      key: Initialises the weights, unless they come with the model.
      model: A `Model`, or anything that is the definition of one.
      input_shape: The shape of one input.
      num_classes: The number of logits; None for outputs that a custom loss reads.
      input_dtype: The type of the inputs.
    """
    model = model if isinstance(model, Model) else Model(model)
    example = jax.ShapeDtypeStruct(tuple(input_shape), np.dtype(input_dtype))
    try:
        model, adapted, name, brings_weights = _adapt(key, model, example, num_classes)
        if brings_weights and not model.never_saw_data:
            raise RpbError(
                "the model brings its own weights, and the certificate is false if they ever saw "
                "these examples: declare that they did not with Model(..., never_saw_data=True) "
                "or --never_saw_data, or pass a factory that takes `rngs`"
            )
        params, state = adapted.init(key)
        mean, frozen = _partition(params, _random_paths(params, model.frozen).__contains__)
        fixed = jax.tree.map(np.asarray, {"params": frozen, "state": state})
        is_stock = isinstance(model.definition, nn.Module) and type(
            model.definition
        ).__module__.startswith("rpb_jax.")
        network = Network(mean, fixed, adapted, example, name, brings_weights, is_stock)
        network = _with_logits(network, num_classes).pinned()
        _refuse_batch_statistics(network)
    except RpbError:
        raise
    except Exception as error:
        # The model is the user's code, and may fail in any way.
        cause = f"{type(error).__name__}: {error}".splitlines()[0]
        raise RpbError(f"the model fails on inputs of shape {example.shape}: {cause}") from error
    return network


def _adapt(
    key: jax.Array, model: Model, example: jax.ShapeDtypeStruct, num_classes: int | None
) -> tuple[Model, adapters.Adapted, str, bool]:
    definition, params = model.definition, model.params
    name = getattr(definition, "__name__", type(definition).__name__)
    if isinstance(getattr(definition, "__self__", None), nn.Module):
        # As a bare function, `module.apply` would have its batch statistics trained.
        definition = definition.__self__ if name == "apply" else definition
    if isinstance(definition, nn.Module) and definition.scope is not None:
        definition, variables = definition.unbind()
        params = variables if params is None else params
    if isinstance(definition, nn.Module):
        adapted = adapters.from_linen(
            definition, params, jnp.zeros((1, *example.shape), example.dtype)
        )
        return model, adapted, type(definition).__name__, params is not None
    if isinstance(definition, nnx.Module):
        if params is not None:
            raise RpbError("an NNX module carries its own weights: leave `params` out")
        return model, adapters.from_nnx(lambda _: definition, key), name, True
    if not callable(definition):
        raise RpbError(f"a model is a Flax module, a function or a factory, not a {name}")
    if params is not None:
        return model, adapters.from_function(definition, params), name, True

    # NNX's metaclass hides a class's own signature.
    is_class = inspect.isclass(definition)
    wanted = inspect.signature(definition.__init__ if is_class else definition).parameters

    def construct(key: jax.Array) -> Any:
        offered = {"num_classes": num_classes, "input_shape": example.shape, "rngs": nnx.Rngs(key)}
        return definition(**{name: value for name, value in offered.items() if name in wanted})

    made = construct(key)
    if isinstance(made, nnx.Module) and "rngs" in wanted:
        return model, adapters.from_nnx(construct, key), type(made).__name__, False
    if not isinstance(made, Model | nn.Module | nnx.Module):
        raise RpbError(f"the factory {name} must return a Flax module or a Model, not {type(made)}")
    made = made if isinstance(made, Model) else Model(made)
    made = dataclasses.replace(
        made,
        frozen=(*made.frozen, *model.frozen),
        never_saw_data=made.never_saw_data or model.never_saw_data,
    )
    return _adapt(key, made, example, num_classes)


def _random_paths(params: PyTree, frozen: Sequence[str]) -> set[str]:
    leaves = by_path(params)
    random = {
        path for path, leaf in leaves.items() if jnp.issubdtype(jnp.result_type(leaf), jnp.floating)
    }
    for pattern in frozen:
        matches = fnmatch.filter(leaves, pattern) + fnmatch.filter(
            leaves, pattern.rstrip("/") + "/*"
        )
        if not matches:
            raise RpbError(f"frozen names {pattern!r}, but the parameters are {', '.join(leaves)}")
        random -= set(matches)
    if not random:
        raise RpbError("the model has no parameter left to train")
    return random


def _partition(params: PyTree, is_random: Callable[[str], bool]) -> tuple[PyTree, PyTree]:
    random = jax.tree.map_with_path(
        lambda path, leaf: np.asarray(leaf, np.float32) if is_random(path_name(path)) else None,
        params,
    )
    frozen = jax.tree.map_with_path(
        lambda path, leaf: None if is_random(path_name(path)) else leaf, params
    )
    return random, frozen


def _merged(random: PyTree, frozen: PyTree) -> PyTree:
    return jax.tree.map(
        lambda one, other: one if other is None else jnp.asarray(other),
        random,
        frozen,
        is_leaf=lambda node: node is None,
    )


def _with_logits(network: Network, num_classes: int | None) -> Network:
    (width,) = jax.eval_shape(
        network.apply_parts, network.mean, network.frozen, network.example
    ).shape
    if num_classes in (None, width):
        return network
    if (width, num_classes) != (1, 2):
        raise RpbError(f"the model gives {width} logits, but there are {num_classes} classes")
    one_logit = network.adapted.apply

    def two_logits(params: PyTree, state: PyTree, x: jax.Array) -> jax.Array:
        return jnp.pad(one_logit(params, state, x).reshape(len(x), 1), ((0, 0), (1, 0)))

    return dataclasses.replace(network, adapted=network.adapted._replace(apply=two_logits))


def _synthetic(network: Network) -> tuple[PyTree, jax.Array]:
    """Weights and inputs made of noise. The weights are moved, as zeros would hide layers."""
    key = jax.random.key(0, impl="threefry2x32")
    leaves, structure = jax.tree.flatten(network.mean)
    moved = [leaf + 0.05 * noise.normal(key, 1 + i, leaf.shape, 8) for i, leaf in enumerate(leaves)]
    x = noise.normal(key, 0, (_PROBE_EXAMPLES, *network.example.shape))
    if jnp.issubdtype(network.example.dtype, jnp.floating):
        # Half lie in (0, 1), for models that take a root or a logarithm.
        x = x.at[::2].set(jax.nn.sigmoid(x[::2]))
    else:
        x = x > 0  # The indices 0 and 1 are in every vocabulary.
    return jax.tree.unflatten(structure, moved), x.astype(network.example.dtype)


@jax.jit
def _probe(network: Network) -> jax.Array:
    """The synthetic inputs' outputs one by one, stacked on those as one batch."""
    params, x = _synthetic(network)
    with jax.default_matmul_precision("highest"):
        alone = network.apply(params, x)
        frozen = network.frozen
        together = network.adapted.apply(_merged(params, frozen["params"]), frozen["state"], x)
    return jnp.stack([alone, together.reshape(alone.shape).astype(alone.dtype)])


def _refuse_batch_statistics(network: Network) -> None:
    alone, together = network.probe()
    finite = np.isfinite(alone)
    if not finite.any():
        message = "The model has no finite output on synthetic inputs: a change of it goes unseen."
        warnings.warn(message, RpbWarning, stacklevel=2)
    # Loose, because a model may compute in bfloat16; mixing examples changes far more.
    elif not np.allclose(together[finite], alone[finite], 0, 0.05 * np.abs(alone[finite]).max()):
        raise RpbError(
            "the model's output for one example depends on the others in its batch (batch "
            "statistics): freeze the statistics or use LayerNorm"
        )
