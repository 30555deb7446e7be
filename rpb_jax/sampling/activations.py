"""Runs a network's traced program, sampling activations in place of weights where that is exact."""

import dataclasses
from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from rpb_jax.base.trees import PyTree
from rpb_jax.posteriors.gaussian import shift_weights
from rpb_jax.randomness import noise
from rpb_jax.sampling import accelerator_kernels, exactness, products
from rpb_jax.sampling import program as programs
from rpb_jax.sampling.network import PerExampleModel
from rpb_jax.sampling.program import Program, Replacement, Values, Variable

# Examples with their own weights share no work. On a CPU, past this size, they go through those
# layers one by one, in the cache.
_ONE_BY_ONE_BYTES = 64 * 2**10

# The means and the standard deviations of independent normal weights.
Factors = tuple[PyTree, PyTree]
# Standard normal noise, by the index of the leaf that it is for.
Noise = Mapping[int, jax.Array]


class Outputs(NamedTuple):
    """Sampled outputs, with the Gaussian that the last layer drew them from, where it did."""

    values: jax.Array
    mean: jax.Array | None = None
    std: jax.Array | None = None


@dataclasses.dataclass(frozen=True)
class Layout:
    """The network's program for one example, and how each random leaf enters it.

    Attributes:
      program: Takes the random leaves, then the frozen ones, then the example.
      leaves: The program's variables for the random leaves.
      example: Those for the leaves of the example.
      products: The matrix products whose results are sampled, by their index in the program.
    """

    program: Program
    leaves: tuple[Variable, ...]
    example: tuple[Variable, ...]
    products: dict[int, exactness.ExactProduct]

    @classmethod
    def of(cls, network: PerExampleModel, *, sample_activations: bool = True) -> "Layout":
        """Traces the network. Without `sample_activations`, every leaf is drawn."""
        program = programs.trace(network.apply_parts, network.mean, network.frozen, network.example)
        leaves = program.inputs[: len(jax.tree.leaves(network.mean))]
        exact = exactness.exact_products(program, leaves) if sample_activations else {}
        example = program.inputs[-len(jax.tree.leaves(network.example)) :]
        return cls(program, leaves, example, exact)

    @property
    def drawn(self) -> list[int]:
        """The leaves that are drawn weight by weight."""
        undrawn = {product.leaf for product in self.products.values()}
        return [leaf for leaf in range(len(self.leaves)) if leaf not in undrawn]

    @property
    def first_product(self) -> int:
        """Where examples begin to share matrix products."""
        return min(self.products, default=len(self.program.operations))

    @property
    def drawn_convolutions(self) -> list[int]:
        """The indices of the convolutions whose kernel differs from draw to draw."""
        operations = self.program.operations
        random = programs.dependents(operations, self.leaves)
        return [
            index
            for index, operation in enumerate(operations)
            if operation.primitive.name == "conv_general_dilated"
            and not random.isdisjoint(programs.variables(operation.invars[1:]))
        ]

    @property
    def weight_shapes(self) -> dict[int, noise.Shape]:
        """The shape of each drawn leaf's noise."""
        return {leaf: self.leaves[leaf].aval.shape for leaf in self.drawn}

    @property
    def product_shapes(self) -> dict[int, noise.Shape]:
        """The shape of each other leaf's noise, which is that of its product's result."""
        operations = self.program.operations
        return {p.leaf: operations[i].outvars[0].aval.shape for i, p in self.products.items()}

    def fixed_values(self, network: PerExampleModel) -> Values:
        """The program's constants and the network's frozen arrays."""
        frozen = self.program.inputs[len(self.leaves) : -len(self.example)]
        return self.program.constants | dict(
            zip(frozen, jax.tree.leaves(network.frozen), strict=True)
        )

    def example_values(self, example: PyTree) -> Values:
        """One example, as values of the program."""
        return dict(zip(self.example, jax.tree.leaves(example), strict=True))

    def bytes_per_example(self, stop: int | None = None) -> int:
        """An upper estimate of the memory for one example, in the operations before `stop`."""
        results = [out for op in self.program.operations[:stop] for out in op.outvars]
        drawn = [self.leaves[leaf] for leaf in self.drawn]
        return 4 * sum(map(exactness.size_of, [*results, *drawn, *self.example]))

    def patch_bytes(self) -> int:
        """The further memory for one example where convolutions are patches times a matrix."""
        total = 0
        for index in self.drawn_convolutions:
            operation = self.program.operations[index]
            kernel, (outputs,) = operation.invars[1], operation.outvars
            filters = kernel.aval.shape[operation.params["dimension_numbers"].rhs_spec[0]]
            per_place = (
                exactness.size_of(kernel) // filters * operation.params["feature_group_count"]
            )
            total += 4 * per_place * exactness.size_of(outputs) // filters
        return total


def fresh_outputs(
    keys: jax.Array,
    network: PerExampleModel,
    factors: Factors,
    x: PyTree,
    platform: str,
    layout: Layout,
) -> jax.Array:
    """Independent classifiers' outputs; NaN where float32 cannot hold a product's variance."""
    as_products = layout.drawn_convolutions if platform != "cpu" else ()
    sampler = _Sampler(layout, factors, products.moments, as_products)
    program, cut = layout.program, layout.first_product
    fixed = layout.fixed_values(network)
    later = [var for op in program.operations[cut:] for var in op.invars] + [program.output]
    needed = programs.variables(later)
    handed_on: list[Variable] = []

    def noise_and_weights(key: jax.Array) -> tuple[Noise, list[jax.Array]]:
        standard = noise.for_leaves(key, layout.weight_shapes | layout.product_shapes, noise.bits)
        return standard, sampler.weights(standard)

    def before_products(weights: list[jax.Array], example: PyTree) -> list[jax.Array]:
        values = fixed | sampler.by_variable(weights) | layout.example_values(example)
        sampler.run({}, values, range(cut))
        handed_on[:] = [var for var in needed if var in values and var not in fixed]
        return [values[var] for var in handed_on]

    def from_products(standard: Noise, handed: list[jax.Array]) -> jax.Array:
        values = fixed | dict(zip(handed_on, handed, strict=True))
        sampled = sampler.run(standard, values, range(cut, len(program.operations)))
        # At the end, because a comparison inside the model would swallow a NaN.
        trusted = jnp.all(jnp.array([moments.trusted for moments in sampled], bool))
        return jnp.where(trusted, programs.read(values, program.output), jnp.nan)

    standard, weights = jax.vmap(noise_and_weights)(keys)
    if platform == "cpu" and layout.bytes_per_example(cut) > _ONE_BY_ONE_BYTES:
        handed = lax.map(lambda row: before_products(*row), (weights, x))
    else:
        handed = jax.vmap(before_products)(weights, x)
    return jax.vmap(from_products)(standard, handed)


def training_outputs(
    key: jax.Array,
    network: PerExampleModel,
    factors: Factors,
    x: PyTree,
    rows: jax.Array,
    rules: Mapping[str, Replacement],
    layout: Layout,
) -> Outputs:
    """Outputs for which activations are sampled row by row, and other weights drawn once."""
    sampler, program = _Sampler(layout, factors, products.plain_moments), layout.program
    weights = sampler.weights(noise.for_leaves(key, layout.weight_shapes, noise.training_bits))
    shared = layout.fixed_values(network) | sampler.by_variable(weights)
    last = max(layout.products, default=None)

    def one(row: jax.Array, example: PyTree) -> jax.Array:
        values = shared | layout.example_values(example)
        own_key = noise.training_fold_in(key, row)
        standard = noise.for_leaves(own_key, layout.product_shapes, noise.training_bits)
        sampled = sampler.run(standard, values, range(len(program.operations)))
        outputs = programs.read(values, program.output)
        if last is None or not exactness.gives_outputs(program, last, layout.example):
            return outputs[None]
        std = sampled[-1].std.reshape(outputs.shape)
        z = standard[layout.products[last].leaf].reshape(outputs.shape)
        return jnp.stack([outputs, outputs - std * z, std])

    stacked = programs.call(rules, jax.vmap(one), rows, x, inline=False)
    return Outputs(*jnp.moveaxis(stacked, 1, 0))


class _Sampler:
    """Runs a layout's operations on one example."""

    def __init__(
        self,
        layout: Layout,
        factors: Factors,
        moments: Callable[..., products.Moments],
        as_products: Iterable[int] = (),
    ) -> None:
        self._layout, self._moments_of = layout, moments
        rule = {"conv_general_dilated": accelerator_kernels.convolution_as_product}
        self._rules = dict.fromkeys(as_products, rule)
        self._means, self._stds = map(jax.tree.leaves, factors)
        self._skipped = {i for product in layout.products.values() for i in product.rearrangements}

    def weights(self, standard: Noise) -> list[jax.Array]:
        """One draw of the leaves that are drawn weight by weight."""
        return [
            shift_weights(self._means[i], self._stds[i], standard[i]) for i in self._layout.drawn
        ]

    def by_variable(self, weights: list[jax.Array]) -> Values:
        """Those weights, as values of the program."""
        return dict(zip((self._layout.leaves[i] for i in self._layout.drawn), weights, strict=True))

    def run(
        self, standard: Noise, values: Values, indices: Iterable[int]
    ) -> list[products.Moments]:
        """Adds the results to `values`, and returns each sampled product's moments."""
        operations = self._layout.program.operations
        sampled = []
        for index in indices:
            if index in self._skipped:
                continue
            if (product := self._layout.products.get(index)) is None:
                programs.run([operations[index]], values, self._rules.get(index, {}))
                continue
            moments = self._moments(index, values)
            values[operations[index].outvars[0]] = moments.sample(standard[product.leaf])
            sampled.append(moments)
        return sampled

    def _moments(self, index: int, values: Values) -> products.Moments:
        operations, product = self._layout.program.operations, self._layout.products[index]
        mean, std = self._means[product.leaf], self._stds[product.leaf]
        for rearrangement in product.rearrangements:
            (mean,), (std,) = (programs.bind(operations[rearrangement], a) for a in (mean, std))
        inputs = jnp.asarray(programs.read(values, operations[index].invars[1 - product.side]))
        axes = operations[index].params["dimension_numbers"]
        return self._moments_of(inputs, mean, std, product.side, axes)
