"""PAC-Bayes and concentration bounds as pure JAX functions.

They broadcast and work under `jit`, `vmap` and `grad`. They compute in float32 or, for float64
arguments under `jax.enable_x64(True)`, in float64, and they round outwards. NaN, or an argument
outside its range, gives NaN; a wrong shape or type raises `RpbError`, which is a ValueError.
"""

from rpb_jax.bounds import finite, in_expectation
from rpb_jax.bounds._bernstein import (
    empirical_bernstein_bound,
    unexpected_bernstein_bound,
)
from rpb_jax.bounds._betting import betting_bound
from rpb_jax.bounds._binomial import binomial_tail_bound, examples_needed
from rpb_jax.bounds._closed_forms import (
    catoni_bound,
    lambda_bound,
    localized_bound,
    mcallester_bound,
    quadratic_bound,
)
from rpb_jax.bounds._comparator import comparator_bound
from rpb_jax.bounds._complexity import prior_variance_grid
from rpb_jax.bounds._counts import excess_counts, loss_coins, mark_invalid
from rpb_jax.bounds._excess import (
    Inequality,
    bernstein_excess_bound,
    betting_excess_bound,
    split_kl_excess_bound,
)
from rpb_jax.bounds._gaussian import gaussian_kl
from rpb_jax.bounds._inverse import bernoulli_kl, kl_inverse_lower, kl_inverse_upper
from rpb_jax.bounds._kl_bounds import (
    binary_decomposition,
    kl_bound,
    pac_bayes_kl_bound,
    pac_bayes_split_kl_bound,
    sampled_pac_bayes_kl_bound,
    split_kl_bound,
)
from rpb_jax.bounds._recursion import (
    StageBounds,
    excess_bound,
    recursion_step,
    tightest_step,
)
from rpb_jax.bounds._replacement import replacement_bound
from rpb_jax.bounds._sampled import (
    sampled_split_kl_bound,
    sampled_tail_means,
)
from rpb_jax.bounds._stages import recursive_bound, stage_bounds, tightest_bound
from rpb_jax.bounds._values import bets_for_values, clipped_loss, value_counts, value_grid

__all__ = [
    "Inequality",
    "StageBounds",
    "bernoulli_kl",
    "bernstein_excess_bound",
    "bets_for_values",
    "betting_bound",
    "betting_excess_bound",
    "binary_decomposition",
    "binomial_tail_bound",
    "catoni_bound",
    "clipped_loss",
    "comparator_bound",
    "empirical_bernstein_bound",
    "examples_needed",
    "excess_bound",
    "excess_counts",
    "finite",
    "gaussian_kl",
    "in_expectation",
    "kl_bound",
    "kl_inverse_lower",
    "kl_inverse_upper",
    "lambda_bound",
    "localized_bound",
    "loss_coins",
    "mark_invalid",
    "mcallester_bound",
    "pac_bayes_kl_bound",
    "pac_bayes_split_kl_bound",
    "prior_variance_grid",
    "quadratic_bound",
    "recursion_step",
    "recursive_bound",
    "replacement_bound",
    "sampled_pac_bayes_kl_bound",
    "sampled_split_kl_bound",
    "sampled_tail_means",
    "split_kl_bound",
    "split_kl_excess_bound",
    "stage_bounds",
    "tightest_bound",
    "tightest_step",
    "unexpected_bernstein_bound",
    "value_counts",
    "value_grid",
]
