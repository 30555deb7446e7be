"""Outputs of classifiers drawn from a posterior: a fresh one for each example, or one a batch.

Independent normal weights are sampled on the model's traced program. A posterior of any other
family draws all weights, and the model is called with them.
"""

import jax
import jax.numpy as jnp

from rpb_jax.base.trees import PyTree, by_path
from rpb_jax.posteriors import Posterior
from rpb_jax.sampling import accelerator_kernels, activations, cpu_kernels, products
from rpb_jax.sampling import program as programs
from rpb_jax.sampling.activations import Factors, Layout, Outputs
from rpb_jax.sampling.network import PerExampleModel

# For each device: the bytes that are worked on at once, and the examples among them at least and at
# most. A CPU's should fit its cache. On an accelerator, fewer than the least take no less time.
_LIMITS_ON_CPU = (64 * 2**20, 1024, 1024)
_LIMITS_ON_ACCELERATORS = (2**30, 1024, 8192)


def fresh_outputs(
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

    def with_drawn_weights(key: jax.Array, example: PyTree) -> jax.Array:
        return network.apply_parts(posterior.sample(key), network.frozen, example)

    with jax.default_matmul_precision("highest"):
        if (factors := _factors(posterior)) is None:
            return jax.vmap(with_drawn_weights)(keys, x)
        outputs = activations.fresh_outputs(keys, network, factors, x, platform, Layout.of(network))
        drawable = jnp.array(
            [products.can_be_drawn(std) for std in jax.tree.leaves(factors[1])], bool
        )
        return jnp.where(drawable.all(), outputs, jnp.nan)


def training_outputs(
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
    are `fresh_outputs`'s.
    """
    if (factors := _factors(posterior)) is None:
        params = posterior.sample(key)
        return Outputs(point_outputs(network, params, x, platform=platform, bfloat16=bfloat16))
    layout = Layout.of(network, sample_activations=sample_activations)
    rules = _rules(platform, bfloat16)
    return activations.training_outputs(key, network, factors, x, rows, rules, layout)


def point_outputs(
    network: PerExampleModel, params: PyTree, x: PyTree, *, platform: str, bfloat16: bool = False
) -> jax.Array:
    """The outputs of one network, of shape (examples, ...)."""
    apply = jax.vmap(lambda example: network.apply_parts(params, network.frozen, example))
    return programs.call(_rules(platform, bfloat16), apply, x)


def exactly_sampled(network: PerExampleModel) -> list[str]:
    """The paths of the weights whose activations are sampled in their place."""
    paths = list(by_path(network.mean))
    return sorted(paths[product.leaf] for product in Layout.of(network).products.values())


def bytes_per_example(network: PerExampleModel, platform: str, sample_activations: bool) -> int:
    """An upper estimate of the memory that `fresh_outputs` needs for each example."""
    layout = Layout.of(network, sample_activations=sample_activations)
    return layout.bytes_per_example() + (layout.patch_bytes() if platform != "cpu" else 0)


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


def _rules(platform: str, bfloat16: bool) -> dict[str, programs.Replacement]:
    return accelerator_kernels.BFLOAT16 if bfloat16 else cpu_kernels.rules_for(platform)


def _factors(posterior: Posterior) -> Factors | None:
    return posterior.factorized() if is_factorized(posterior) else None  # type: ignore[attr-defined]
