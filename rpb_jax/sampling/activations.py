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

_FLOAT32_BYTES = 4
# Standard normal noise, by the index of the leaf that it is for.
Noise = Mapping[int, jax.Array]


class Factors(NamedTuple):
    """The means and the standard deviations of independent normal weights."""

    mean: PyTree
    std: PyTree


class Outputs(NamedTuple):
    """A model's sampled outputs, each array of shape (rows, ...).

    Attributes:
      values: The outputs.
      mean: If the last layer's activations were sampled, the mean of the Gaussian that they were
        drawn from, given the layer before. Else None.
      std: That Gaussian's standard deviation, likewise.
    """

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
    def trace(cls, network: PerExampleModel, *, sample_activations: bool = True) -> "Layout":
        """Traces the network. Without `sample_activations`, every leaf is drawn."""
        program = programs.trace(network.apply_parts, network.mean, network.frozen, network.example)
        leaves = program.inputs[: len(jax.tree.leaves(network.mean))]
        exact = exactness.find_exact_products(program, leaves) if sample_activations else {}
        example = program.inputs[-len(jax.tree.leaves(network.example)) :]
        return cls(program, leaves, example, exact)

    @property
    def drawn(self) -> list[int]:
        """The indices of the random leaves that are drawn weight by weight."""
        undrawn = {product.leaf for product in self.products.values()}
        return [leaf for leaf in range(len(self.leaves)) if leaf not in undrawn]

    @property
    def first_product(self) -> int:
        """The index of the first sampled product. From there on, examples share matrix products."""
        return min(self.products, default=len(self.program.operations))

    @property
    def drawn_convolutions(self) -> list[int]:
        """The indices of the convolutions whose kernel differs from draw to draw."""
        operations = self.program.operations
        random = programs.find_dependents(operations, self.leaves)
        indices = []
        for index, operation in enumerate(operations):
            if operation.primitive.name != "conv_general_dilated":
                continue
            kernel = operation.invars[1]
            if not programs.is_literal(kernel) and kernel in random:
                indices.append(index)
        return indices

    @property
    def weight_shapes(self) -> dict[int, noise.Shape]:
        """The shape of each drawn leaf's noise."""
        return {leaf: self.leaves[leaf].aval.shape for leaf in self.drawn}

    @property
    def product_shapes(self) -> dict[int, noise.Shape]:
        """The shape of each other leaf's noise, which is that of its product's result."""
        shapes = {}
        for index, product in self.products.items():
            (result,) = self.program.operations[index].outvars
            shapes[product.leaf] = result.aval.shape
        return shapes

    def assign_fixed(self, network: PerExampleModel) -> Values:
        """The program's constants and the network's frozen arrays, by their variables."""
        variables = self.program.inputs[len(self.leaves) : -len(self.example)]
        frozen = dict(zip(variables, jax.tree.leaves(network.frozen), strict=True))
        return self.program.constants | frozen

    def assign_example(self, example: PyTree) -> Values:
        """The arrays of one example, by their variables."""
        return dict(zip(self.example, jax.tree.leaves(example), strict=True))

    def assign_weights(self, weights: list[jax.Array]) -> Values:
        """One draw of the `drawn` leaves, by their variables."""
        variables = [self.leaves[leaf] for leaf in self.drawn]
        return dict(zip(variables, weights, strict=True))

    def estimate_bytes(self, stop: int | None = None) -> int:
        """An upper estimate of the memory for one example, in the operations before `stop`."""
        results = [var for operation in self.program.operations[:stop] for var in operation.outvars]
        drawn = [self.leaves[leaf] for leaf in self.drawn]
        return _FLOAT32_BYTES * sum(map(exactness.count_entries, [*results, *drawn, *self.example]))

    def estimate_patch_bytes(self) -> int:
        """The further memory for one example where convolutions are patches times a matrix."""
        entries = 0
        for index in self.drawn_convolutions:
            operation = self.program.operations[index]
            kernel = operation.invars[1]
            (outputs,) = operation.outvars
            filter_axis = operation.params["dimension_numbers"].rhs_spec[0]
            filters = kernel.aval.shape[filter_axis]
            groups = operation.params["feature_group_count"]
            patch_size = exactness.count_entries(kernel) // filters * groups
            places = exactness.count_entries(outputs) // filters
            entries += patch_size * places
        return _FLOAT32_BYTES * entries


def sample_independently(
    keys: jax.Array,
    network: PerExampleModel,
    factors: Factors,
    x: PyTree,
    platform: str,
    layout: Layout,
) -> jax.Array:
    """The outputs of an independent classifier for each row of `x`, drawn with that row's key.

    A row's outputs are NaN if float32 cannot hold the variance of one of its products.
    """
    as_products = layout.drawn_convolutions if platform != "cpu" else ()
    sampler = _Sampler(layout, factors, products.compute_moments, as_products)
    program = layout.program
    # The program runs in two parts, so that the first may take the examples one by one.
    cut = layout.first_product
    fixed = layout.assign_fixed(network)
    later_operands = [var for operation in program.operations[cut:] for var in operation.invars]
    read_later = programs.list_variables([*later_operands, program.output])
    # The variables that the first part hands to the second. They are found while it is traced.
    handed_on: list[Variable] = []

    def draw(key: jax.Array) -> tuple[Noise, list[jax.Array]]:
        standard = noise.draw_leaf_noise(
            key, layout.weight_shapes | layout.product_shapes, noise.draw_words
        )
        return standard, sampler.make_weights(standard)

    def run_first_part(weights: list[jax.Array], example: PyTree) -> list[jax.Array]:
        values = fixed | layout.assign_weights(weights) | layout.assign_example(example)
        sampler.run(standard={}, values=values, indices=range(cut))
        handed_on[:] = [var for var in read_later if var in values and var not in fixed]
        return [values[var] for var in handed_on]

    def run_second_part(standard: Noise, handed: list[jax.Array]) -> jax.Array:
        """Runs one example from the first sampled product on, with the noise `standard`."""
        values = fixed | dict(zip(handed_on, handed, strict=True))
        sampled = sampler.run(standard, values, range(cut, len(program.operations)))
        # At the end, because a comparison inside the model would swallow a NaN.
        trusted = jnp.all(jnp.array([moments.trusted for moments in sampled], bool))
        return jnp.where(trusted, programs.read_variable(values, program.output), jnp.nan)

    standard, weights = jax.vmap(draw)(keys)
    if platform == "cpu" and layout.estimate_bytes(cut) > _ONE_BY_ONE_BYTES:
        handed = lax.map(lambda row: run_first_part(*row), (weights, x))
    else:
        handed = jax.vmap(run_first_part)(weights, x)
    return jax.vmap(run_second_part)(standard, handed)


def sample_with_shared_weights(
    key: jax.Array,
    network: PerExampleModel,
    factors: Factors,
    x: PyTree,
    rows: jax.Array,
    rules: Mapping[str, Replacement],
    layout: Layout,
) -> Outputs:
    """Outputs for training: activations are sampled row by row, and other weights are drawn once.

    `rows` numbers the rows of `x`, and a row's noise depends on its number. `rules` replace JAX's
    own operations.
    """
    sampler = _Sampler(layout, factors, products.compute_unscaled_moments)
    program = layout.program
    weights = sampler.make_weights(
        noise.draw_leaf_noise(key, layout.weight_shapes, noise.draw_training_words)
    )
    shared = layout.assign_fixed(network) | layout.assign_weights(weights)
    last = max(layout.products, default=None)

    def sample_row(row: jax.Array, example: PyTree) -> jax.Array:
        """The fields of the row's `Outputs`, stacked, since a `Program` returns one array."""
        values = shared | layout.assign_example(example)
        own_key = noise.fold_in_for_training(key, row)
        standard = noise.draw_leaf_noise(own_key, layout.product_shapes, noise.draw_training_words)
        sampled = sampler.run(standard, values, range(len(program.operations)))
        outputs = programs.read_variable(values, program.output)
        if last is None or not exactness.gives_outputs(program, last, layout.example):
            return outputs[None]
        std = sampled[-1].std.reshape(outputs.shape)
        last_noise = standard[layout.products[last].leaf].reshape(outputs.shape)
        mean = outputs - std * last_noise
        return jnp.stack([outputs, mean, std])

    stacked = programs.call_with_rules(rules, jax.vmap(sample_row), rows, x, inline=False)
    return Outputs(*jnp.moveaxis(stacked, 1, 0))


class _Sampler:
    """Runs a layout's operations on one example, and samples the results of its exact products.

    Args:
      layout: The traced program.
      factors: The distribution of the random leaves.
      compute_moments: `products.compute_moments`, or its unscaled form.
      as_products: The indices of the convolutions that are computed as matrix products.
    """

    def __init__(
        self,
        layout: Layout,
        factors: Factors,
        compute_moments: Callable[..., products.Moments],
        as_products: Iterable[int] = (),
    ) -> None:
        self._layout = layout
        self._compute_moments = compute_moments
        rule = {"conv_general_dilated": accelerator_kernels.convolve_by_product}
        self._rules = dict.fromkeys(as_products, rule)
        self._means = jax.tree.leaves(factors.mean)
        self._stds = jax.tree.leaves(factors.std)
        # These act on weights that are never drawn. `_find_moments` applies them to the moments.
        self._skipped = {i for product in layout.products.values() for i in product.rearrangements}

    def make_weights(self, standard: Noise) -> list[jax.Array]:
        """The values that this noise gives the leaves that are drawn weight by weight."""
        return [
            shift_weights(self._means[i], self._stds[i], standard[i]) for i in self._layout.drawn
        ]

    def run(
        self, standard: Noise, values: Values, indices: Iterable[int]
    ) -> list[products.Moments]:
        """Runs the operations with these indices, and adds their results to `values`.

        Returns the moments of each product among them that was sampled, with the noise `standard`.
        """
        sampled = []
        for index in indices:
            operation = self._layout.program.operations[index]
            if index in self._layout.products:
                moments = self._find_moments(index, values)
                leaf = self._layout.products[index].leaf
                values[operation.outvars[0]] = moments.sample(standard[leaf])
                sampled.append(moments)
            elif index not in self._skipped:
                programs.run_operations([operation], values, self._rules.get(index, {}))
        return sampled

    def _find_moments(self, index: int, values: Values) -> products.Moments:
        """The distribution of the product at this index, given its inputs in `values`."""
        operations = self._layout.program.operations
        product = self._layout.products[index]
        mean = self._means[product.leaf]
        std = self._stds[product.leaf]
        for rearrangement in product.rearrangements:
            (mean,) = programs.bind(operations[rearrangement], mean)
            (std,) = programs.bind(operations[rearrangement], std)
        inputs = jnp.asarray(
            programs.read_variable(values, operations[index].invars[1 - product.side])
        )
        axes = operations[index].params["dimension_numbers"]
        return self._compute_moments(inputs, mean, std, product.side, axes)
