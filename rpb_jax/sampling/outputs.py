"""Outputs of classifiers drawn from a posterior: a fresh one for each example, or one a batch.

There are two ways to the same distribution. The plain one draws all weights and calls the model.
The fast one, for independent normal weights, works on the model's traced program. That rests on
parts of JAX that promise no compatibility, so the plain one stands in if it fails.
"""

import warnings
from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp

from rpb_jax.base.errors import RpbWarning
from rpb_jax.base.trees import PyTree, by_path
from rpb_jax.posteriors import Posterior
from rpb_jax.randomness import noise
from rpb_jax.sampling import accelerator_kernels, activations, cpu_kernels, products
from rpb_jax.sampling import program as programs
from rpb_jax.sampling.activations import Factors, Layout, Outputs
from rpb_jax.sampling.network import PerExampleModel

Result = TypeVar("Result")

# Without a traced program to read, a guess at a model's activations, in multiples of its input.
_ACTIVATIONS_PER_INPUT = 256
# For each device: the bytes that are worked on at once, and the examples among them at least and at
# most. A CPU's should fit its cache. On an accelerator, fewer than the least take no less time.
_LIMITS_ON_CPU = (64 * 2**20, 1024, 1024)
_LIMITS_ON_ACCELERATORS = (2**30, 1024, 8192)


def fresh_outputs(
    keys: jax.Array,
    network: PerExampleModel,
    posterior: Posterior,
    x: jax.Array,
    *,
    platform: str,
    sample_activations: bool = True,
) -> jax.Array:
    """The output of an independent classifier on each example, in full float32 precision.

    Outputs that float32 cannot sample faithfully are NaN, which counts as an error. Drawing them
    again would change the distribution.

    Args:
      keys: Shape (examples,). Row i depends on `keys[i]` and `x[i]` alone.
      network: The model.
      posterior: The distribution of its random parameters.
      x: The inputs, of shape (examples, ...).
      platform: "cpu", "gpu" or "tpu".
      sample_activations: False draws every weight for every example: the same law, far slower.

    Returns:
      Shape (examples, outputs).
    """
    factors = _factors(posterior)

    def plain() -> jax.Array:
        def one(key: jax.Array, example: jax.Array) -> jax.Array:
            params = _draw(key, posterior, noise.bits)
            return network.apply_parts(params, network.frozen, example)

        return jax.vmap(one)(keys, x)

    with jax.default_matmul_precision("highest"):
        if factors is None:
            return plain()

        def fast() -> jax.Array:
            layout = Layout.of(network, sample_activations=sample_activations)
            return activations.fresh_outputs(keys, network, factors, x, platform, layout)

        drawable = jnp.array([products.can_be_drawn(std) for std in jax.tree.leaves(factors[1])])
        return jnp.where(drawable.all(), fast_or_plain(fast, plain), jnp.nan)


def training_outputs(
    key: jax.Array,
    network: PerExampleModel,
    posterior: Posterior,
    x: jax.Array,
    rows: jax.Array,
    *,
    platform: str,
    sample_activations: bool = True,
    bfloat16: bool = False,
) -> Outputs:
    """Outputs for a training step. Weights that are drawn are shared by the whole batch.

    That makes the examples' losses dependent: fine for a gradient, never for a certificate.
    `rows` numbers the examples, for the activations that are sampled. With `bfloat16`, matrix
    products and convolutions round their operands. The other arguments are `fresh_outputs`'s.
    """
    factors = _factors(posterior)

    def plain() -> Outputs:
        params = _draw(key, posterior, noise.training_bits)
        return Outputs(point_outputs(network, params, x, platform=platform, bfloat16=bfloat16))

    if factors is None:
        return plain()

    def fast() -> Outputs:
        layout = Layout.of(network, sample_activations=sample_activations)
        rules = _rules(platform, bfloat16)
        return activations.training_outputs(key, network, factors, x, rows, rules, layout)

    return fast_or_plain(fast, plain)


def point_outputs(
    network: PerExampleModel, params: PyTree, x: jax.Array, *, platform: str, bfloat16: bool = False
) -> jax.Array:
    """The outputs of one network, of shape (examples, outputs)."""
    apply = jax.vmap(lambda example: network.apply_parts(params, network.frozen, example))
    rules = _rules(platform, bfloat16)
    return fast_or_plain(lambda: programs.call(rules, apply, x), lambda: apply(x))


def exactly_sampled(network: PerExampleModel) -> list[str]:
    """The paths of the weights whose activations are sampled in their place."""
    paths = list(by_path(network.mean))
    return fast_or_plain(
        lambda: sorted(paths[product.leaf] for product in Layout.of(network).products.values()),
        lambda: [],
    )


def bytes_per_example(network: PerExampleModel, platform: str, sample_activations: bool) -> int:
    """An upper estimate of the memory that `fresh_outputs` needs for each example."""

    def traced() -> int:
        layout = Layout.of(network, sample_activations=sample_activations)
        return layout.bytes_per_example() + (layout.patch_bytes() if platform != "cpu" else 0)

    def guessed() -> int:
        # This raises a fault of the model itself.
        jax.eval_shape(network.apply_parts, network.mean, network.frozen, network.example)
        weights = sum(leaf.size for leaf in jax.tree.leaves(network.mean))
        return 4 * (weights + _ACTIVATIONS_PER_INPUT * network.example.size)

    return fast_or_plain(traced, guessed)


def at_once(examples: int, each: int, platform: str, budget: int | None = None) -> tuple[int, int]:
    """How many examples one device should take at a time, and how many draws for each of them.

    Args:
      examples: How many there are. The answer is a power of two, so that few programs are compiled.
      each: Their `bytes_per_example`.
      platform: "cpu", "gpu" or "tpu".
      budget: The bytes that may be used, if not the platform's usual.
    """
    usual, least, most = _LIMITS_ON_CPU if platform == "cpu" else _LIMITS_ON_ACCELERATORS
    fitting = max(1, (budget or usual) // each)
    wanted = max(least, 1 << (examples - 1).bit_length())
    rows = min(wanted, most, 1 << (fitting.bit_length() - 1))
    return rows, fitting // rows


def is_factorized(posterior: Posterior) -> bool:
    """Whether the posterior says that its weights are independent and normal."""
    return hasattr(posterior, "factorized")


def fast_or_plain(fast: Callable[[], Result], plain: Callable[[], Result]) -> Result:
    """`fast()`, which reads a traced program, or `plain()` and a warning if that fails."""
    try:
        return fast()
    except Exception as error:
        cause = f"{type(error).__name__}: {error}".splitlines()[0]
    # A fault of the model itself is raised here, with no word about tracing.
    result = plain()
    warnings.warn(
        f"The model's traced program cannot be read with jax {jax.__version__} ({cause}), so "
        "every weight is drawn for every example. Certificates are as valid, but take longer, "
        "and runs that were made the fast way will not measure again with the same counts.",
        RpbWarning,
        stacklevel=1,  # From one place, so that Python shows it once.
    )
    return result


def _rules(platform: str, bfloat16: bool) -> dict[str, programs.Replacement]:
    return accelerator_kernels.BFLOAT16 if bfloat16 else cpu_kernels.rules_for(platform)


def _factors(posterior: Posterior) -> Factors | None:
    return posterior.factorized() if is_factorized(posterior) else None  # type: ignore[attr-defined]


def _draw(key: jax.Array, posterior: Posterior, bits: noise.Bits) -> PyTree:
    """All weights. Normal ones take the noise that the traced program would give them."""
    if (factors := _factors(posterior)) is None:
        return posterior.sample(key)
    standard = noise.like(key, factors[0], bits)
    return jax.tree.map(lambda mean, std, z: mean + std * z, *factors, standard)
