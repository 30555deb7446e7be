"""Outputs of classifiers drawn from a posterior: a fresh one for each example, or one a batch.

Independent normal weights are sampled on the model's traced program. A posterior of any other
family draws all weights, and the model is called with them.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from rpb_jax.base.trees import PyTree, flatten_by_path
from rpb_jax.posteriors import Posterior
from rpb_jax.sampling import accelerator_kernels, activations, cpu_kernels, products
from rpb_jax.sampling import program as programs
from rpb_jax.sampling.activations import Factors, Layout, Outputs
from rpb_jax.sampling.network import PerExampleModel


class _DeviceLimits(NamedTuple):
    """How much one device works on at once.

    Attributes:
      bytes: The memory for it. A CPU's should fit its cache.
      least_rows: On an accelerator, fewer examples than this take no less time.
      most_rows: The most examples.
    """

    bytes: int
    least_rows: int
    most_rows: int


_LIMITS_ON_CPU = _DeviceLimits(bytes=64 * 2**20, least_rows=1024, most_rows=1024)
_LIMITS_ON_ACCELERATORS = _DeviceLimits(bytes=2**30, least_rows=1024, most_rows=8192)


class Portion(NamedTuple):
    """What is scored at a time: a number of examples, and the most draws for each."""

    rows: int
    draws: int


def draw_fresh_outputs(
    keys: jax.Array, network: PerExampleModel, posterior: Posterior, x: PyTree, *, platform: str
) -> jax.Array:
    """The output of an independent classifier on each example, in full float32 precision.

    Outputs that float32 cannot sample faithfully are NaN, which counts as an error. Drawing them
    again would change the distribution.

    Args:
      keys: Shape (examples,). Row i depends on `keys[i]` and `x[i]` alone.
      network: The model.
      posterior: The distribution of its random parameters.
      x: The inputs, whose leaves have the shape (examples, ...).
      platform: "cpu", "gpu" or "tpu".

    Returns:
      Shape (examples, ...).
    """

    def apply_drawn_weights(key: jax.Array, example: PyTree) -> jax.Array:
        return network.apply_parts(posterior.sample(key), network.frozen, example)

    with jax.default_matmul_precision("highest"):
        factors = _get_factors(posterior)
        if factors is None:
            return jax.vmap(apply_drawn_weights)(keys, x)
        layout = Layout.trace(network)
        outputs = activations.sample_independently(keys, network, factors, x, platform, layout)
        drawable = [products.can_be_drawn(std) for std in jax.tree.leaves(factors.std)]
        return jnp.where(jnp.array(drawable, bool).all(), outputs, jnp.nan)


def draw_training_outputs(
    key: jax.Array,
    network: PerExampleModel,
    posterior: Posterior,
    x: PyTree,
    rows: jax.Array,
    *,
    platform: str,
    sample_activations: bool = True,
    bfloat16: bool = False,
) -> Outputs:
    """Outputs for a training step. Weights that are drawn are shared by the whole batch.

    That makes the examples' losses dependent: fine for a gradient, never for a certificate.
    `rows` numbers the examples, for the activations that are sampled if `sample_activations` is
    set. With `bfloat16`, matrix products and convolutions round their operands. The other arguments
    are those of `draw_fresh_outputs`.
    """
    factors = _get_factors(posterior)
    if factors is None:
        params = posterior.sample(key)
        return Outputs(
            compute_point_outputs(network, params, x, platform=platform, bfloat16=bfloat16)
        )
    layout = Layout.trace(network, sample_activations=sample_activations)
    rules = _choose_rules(platform, bfloat16)
    return activations.sample_with_shared_weights(key, network, factors, x, rows, rules, layout)


def compute_point_outputs(
    network: PerExampleModel, params: PyTree, x: PyTree, *, platform: str, bfloat16: bool = False
) -> jax.Array:
    """The outputs of one network, of shape (examples, ...)."""
    apply = jax.vmap(lambda example: network.apply_parts(params, network.frozen, example))
    return programs.call_with_rules(_choose_rules(platform, bfloat16), apply, x)


def exactly_sampled(network: PerExampleModel) -> list[str]:
    """The paths of the weights whose activations are sampled in their place."""
    paths = list(flatten_by_path(network.mean))
    return sorted(paths[product.leaf] for product in Layout.trace(network).products.values())


def estimate_bytes_per_example(
    network: PerExampleModel, platform: str, sample_activations: bool
) -> int:
    """An upper estimate of the memory that `draw_fresh_outputs` needs for each example."""
    layout = Layout.trace(network, sample_activations=sample_activations)
    if platform == "cpu":
        return layout.estimate_bytes()
    return layout.estimate_bytes() + layout.estimate_patch_bytes()


def choose_portion(examples: int, each: int, platform: str, budget: int | None = None) -> Portion:
    """How many examples one device should take at a time, and how many draws for each of them.

    The number of examples is a power of two, so that few programs are compiled.

    Args:
      examples: How many there are.
      each: The bytes for one of them, from `estimate_bytes_per_example`.
      platform: "cpu", "gpu" or "tpu".
      budget: The bytes that may be used, if not the platform's usual.
    """
    limits = _LIMITS_ON_CPU if platform == "cpu" else _LIMITS_ON_ACCELERATORS
    fitting = max(1, (budget or limits.bytes) // each)
    examples_rounded_up = 1 << (examples - 1).bit_length()
    fitting_rounded_down = 1 << (fitting.bit_length() - 1)
    wanted = max(limits.least_rows, examples_rounded_up)
    rows = min(wanted, limits.most_rows, fitting_rounded_down)
    return Portion(rows, fitting // rows)


def is_factorized(posterior: Posterior) -> bool:
    """Whether the posterior says that its weights are independent and normal."""
    return hasattr(posterior, "factorized")


def _choose_rules(platform: str, bfloat16: bool) -> dict[str, programs.Replacement]:
    return accelerator_kernels.BFLOAT16 if bfloat16 else cpu_kernels.make_cpu_rules(platform)


def _get_factors(posterior: Posterior) -> Factors | None:
    """The posterior's means and standard deviations, if its weights are independent and normal."""
    if not is_factorized(posterior):
        return None
    return Factors(*posterior.factorized())  # type: ignore[attr-defined]
