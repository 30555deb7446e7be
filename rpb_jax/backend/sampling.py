"""Outputs of classifiers drawn from a Gaussian: a fresh one for each example, or one a batch."""

import dataclasses
from collections.abc import Iterable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import Var

from rpb_jax.backend import cpu_kernels, exactness, noise
from rpb_jax.backend import program as programs
from rpb_jax.backend.program import Program, Values
from rpb_jax.backend.protocols import Network
from rpb_jax.backend.trees import by_path
from rpb_jax.posteriors.gaussian import Gaussian

# Examples with their own weights share no work. On a CPU, past this size, they go through those
# layers one by one, in the cache.
_ONE_BY_ONE_BYTES = 64 * 2**10


class Outputs(NamedTuple):
    """Sampled outputs, with the Gaussian that the last layer drew them from, where it did."""

    values: jax.Array
    mean: jax.Array | None = None
    std: jax.Array | None = None


@dataclasses.dataclass(frozen=True)
class _Layout:
    """The network's program for one example, and how each random leaf enters it."""

    program: Program
    leaves: tuple[Var, ...]
    products: dict[int, exactness.ExactProduct]

    @classmethod
    def of(cls, network: Network, *, sample_activations: bool = True) -> "_Layout":
        # The example goes last, so that the random leaves are the first inputs.
        program = programs.trace(network.apply_parts, network.mean, network.frozen, network.example)
        leaves = program.inputs[: len(jax.tree.leaves(network.mean))]
        products = exactness.exact_products(program, leaves) if sample_activations else {}
        return cls(program, leaves, products)

    @property
    def drawn(self) -> list[int]:
        """The leaves that are drawn weight by weight."""
        undrawn = {product.leaf for product in self.products.values()}
        return [leaf for leaf in range(len(self.leaves)) if leaf not in undrawn]

    @property
    def first_product(self) -> int:
        """Where examples begin to share matrix products."""
        return min(self.products, default=len(self.program.operations))

    def fixed_values(self, network: Network) -> Values:
        frozen = self.program.inputs[len(self.leaves) : -1]
        return self.program.constants | dict(
            zip(frozen, jax.tree.leaves(network.frozen), strict=True)
        )

    def drawn_values(self, weights: list[jax.Array]) -> Values:
        return {self.leaves[leaf]: w for leaf, w in zip(self.drawn, weights, strict=True)}

    def bytes_per_example(self, stop: int | None = None) -> int:
        results = [out for op in self.program.operations[:stop] for out in op.outvars]
        drawn = [self.leaves[leaf] for leaf in self.drawn]
        return 4 * sum(map(exactness.size_of, [*results, *drawn, self.program.inputs[-1]]))


def fresh_outputs(
    keys: jax.Array,
    network: Network,
    gaussian: Gaussian,
    x: jax.Array,
    *,
    platform: str,
    sample_activations: bool = True,
) -> jax.Array:
    """The output of an independent classifier on each example, in full float32 precision.

    Row i depends on `keys[i]` and `x[i]` alone. With `sample_activations=False` every weight is
    drawn for every example: the same law, far more slowly.
    """
    with jax.default_matmul_precision("highest"):
        layout = _Layout.of(network, sample_activations=sample_activations)
        sampler = _Sampler(layout, gaussian, noise.STANDARD_ROUNDS)
        program, cut = layout.program, layout.first_product
        fixed = layout.fixed_values(network)
        later = [var for op in program.operations[cut:] for var in op.invars] + [program.output]
        needed = list(dict.fromkeys(var for var in later if isinstance(var, Var)))
        handed_on: list[Var] = []

        def before_products(
            key: jax.Array, drawn: list[jax.Array], example: jax.Array
        ) -> list[jax.Array]:
            values = fixed | layout.drawn_values(drawn) | {program.inputs[-1]: example}
            sampler.run(key, values, range(cut))
            handed_on[:] = [var for var in needed if var in values and var not in fixed]
            return [values[var] for var in handed_on]

        def from_products(key: jax.Array, handed: list[jax.Array]) -> jax.Array:
            values = fixed | dict(zip(handed_on, handed, strict=True))
            sampler.run(key, values, range(cut, len(program.operations)))
            return programs.read(values, program.output)

        rows = (keys, jax.vmap(sampler.draw)(keys), x)
        if platform == "cpu" and layout.bytes_per_example(cut) > _ONE_BY_ONE_BYTES:
            handed = lax.map(lambda row: before_products(*row), rows)
        else:
            handed = jax.vmap(before_products)(*rows)
        return jax.vmap(from_products)(keys, handed)


def training_outputs(
    key: jax.Array,
    network: Network,
    gaussian: Gaussian,
    x: jax.Array,
    rows: jax.Array,
    *,
    platform: str,
    sample_activations: bool,
) -> Outputs:
    """Outputs for a training step. Weights that are drawn are shared by the whole batch.

    That makes the examples' losses dependent: fine for a gradient, never for a certificate.
    `rows` numbers the examples, for the activations that are sampled.
    """
    layout = _Layout.of(network, sample_activations=sample_activations)
    sampler = _Sampler(layout, gaussian, noise.TRAINING_ROUNDS)
    program = layout.program
    shared = layout.fixed_values(network) | layout.drawn_values(sampler.draw(key))
    last = max(layout.products, default=None)
    last_is_gaussian = last is not None and exactness.gives_outputs(program, last, layout.leaves)

    def one(row: jax.Array, example: jax.Array) -> jax.Array:
        values = shared | {program.inputs[-1]: example}
        std, standard = sampler.run(
            jax.random.fold_in(key, row), values, range(len(program.operations))
        )
        outputs = programs.read(values, program.output)
        if not last_is_gaussian:
            return outputs[None]
        std, standard = std.reshape(outputs.shape), standard.reshape(outputs.shape)
        return jnp.stack([outputs, outputs - std * standard, std])

    stacked = programs.call(cpu_kernels.rules_for(platform), jax.vmap(one), rows, x)
    return Outputs(*jnp.moveaxis(stacked, 1, 0))


def point_outputs(network: Network, params: object, x: jax.Array, *, platform: str) -> jax.Array:
    """The outputs of one network."""
    apply = jax.vmap(lambda example: network.apply_parts(params, network.frozen, example))
    return programs.call(cpu_kernels.rules_for(platform), apply, x)


def exactly_sampled(network: Network) -> list[str]:
    """The paths of the weights whose activations are sampled in their place."""
    paths = list(by_path(network.mean))
    return sorted(paths[product.leaf] for product in _Layout.of(network).products.values())


def bytes_per_example(network: Network, *, sample_activations: bool = True) -> int:
    """An upper estimate of the memory that `fresh_outputs` needs for each example."""
    return _Layout.of(network, sample_activations=sample_activations).bytes_per_example()


class _Sampler:
    """Runs a layout's operations on one example. Leaf i always takes stream i of a key."""

    def __init__(self, layout: _Layout, gaussian: Gaussian, rounds: int) -> None:
        self._layout, self._rounds = layout, rounds
        self._means, self._stds = jax.tree.leaves(gaussian.mean), jax.tree.leaves(gaussian.std)
        self._skipped = {i for product in layout.products.values() for i in product.rearrangements}

    def draw(self, key: jax.Array) -> list[jax.Array]:
        return [
            self._means[leaf] + self._stds[leaf] * self._normal(key, leaf, self._means[leaf].shape)
            for leaf in self._layout.drawn
        ]

    def run(self, key: jax.Array, values: Values, indices: Iterable[int]) -> list[jax.Array]:
        """Returns the scale and the standard noise of the last product that it sampled."""
        operations = self._layout.program.operations
        last: list[jax.Array] = [jnp.zeros(()), jnp.zeros(())]
        for index in indices:
            if index in self._skipped:
                continue
            if (product := self._layout.products.get(index)) is None:
                programs.run([operations[index]], values, {})
                continue
            inputs = programs.read(values, operations[index].invars[1 - product.side])
            mean = self._multiply(index, inputs, self._means[product.leaf])
            variance = self._multiply(index, inputs**2, self._stds[product.leaf] ** 2)
            last = [_safe_sqrt(variance), self._normal(key, product.leaf, mean.shape)]
            values[operations[index].outvars[0]] = mean + last[0] * last[1]
        return last

    def _multiply(self, index: int, inputs: jax.Array, weights: jax.Array) -> jax.Array:
        operations, product = self._layout.program.operations, self._layout.products[index]
        for rearrangement in product.rearrangements:
            (weights,) = programs.bind(operations[rearrangement], weights)
        operands = (inputs, weights) if product.side == 1 else (weights, inputs)
        # Not the model's own precision: a rounded variance would be another distribution.
        return lax.dot_general(*operands, operations[index].params["dimension_numbers"])

    def _normal(self, key: jax.Array, leaf: int, shape: tuple[int, ...]) -> jax.Array:
        return noise.normal(key, leaf + 1, shape, self._rounds)


def _safe_sqrt(variance: jax.Array) -> jax.Array:
    """A square root whose gradient at 0 (an input of all zeros) is 0, not NaN."""
    zero = variance == 0
    return jnp.where(zero, 0, jnp.sqrt(jnp.where(zero, 1, variance)))
