"""PAC-Bayes and concentration bounds as pure JAX functions.

"The paper" is Wu, Zhang, Chérief-Abdellatif and Seldin, Recursive PAC-Bayes (2024). Its equation
(2) splits a posterior's error into an excess loss and γ times the error of the posterior before it.
Theorem 5 bounds the excess loss (`excess_bound`), and equation (3) adds the two parts again
(`recursion_step`). `recursive_bound` does both for all stages. Equation (4), the training
objective, is that bound on the excess loss with the frequencies of a stage's own chunk.

The formulas use these signs:

- ρ is the posterior and π the prior. KL is KL(ρ‖π), and kl the divergence between two coins.
- L is the true risk, and L̂ the empirical risk on n i.i.d. examples.
- kl⁺ and kl⁻ are `kl_inverse_upper` and `kl_inverse_lower`.
- δ (`delta`) is the probability that a bound fails because of the examples that were drawn, and
  δ′ (`delta_mc`) because of the classifiers that were drawn.

All functions have this in common:

- They broadcast, and work under `jit`, `vmap` and `grad`, inside `shard_map`, and under JAX's
  strict rank and type promotion.
- They compute in float32, or under `jax.enable_x64(True)` in float64 unless all float arrays are
  narrower. They round outwards, so an upper bound is never below its exact value. In float32 they
  allow for a TPU's inaccurate logarithm, exponential and division. That is tested on CPUs that
  imitate those errors, and not on a TPU.
- NaN, or an argument outside its range, gives NaN. With δ = 0 or an infinite KL a bound says
  nothing.
- They raise `RpbError`, a `ValueError`, for a wrong shape, for complex or masked numbers, and where
  broadcasting would count a draw twice.
- Derivatives of any order are implicit through the inverses, and clamped where infinite. Inside a
  `scan` that it has differentiated once, JAX may lose those rules, and the next derivative raises
  `NotImplementedError`.

Choose a bound, and any constant that it takes, before you see the data. To take the best of r
bounds afterwards, give each δ/r. Count only independent draws: k fresh classifiers for each of n
examples are k·n draws, but S classifiers that are each scored on all examples are S.

Which function to use:

- For a classifier that never saw the test set: `binomial_tail_bound`, which is exact, with
  `examples_needed`. `kl_bound` takes any loss in [0, 1], and has a gradient.
- For a posterior that you can only sample: `sampled_pac_bayes_kl_bound`, or
  `sampled_split_kl_bound`, whose estimate is `sampled_tail_means`. A sampled risk in a bound that
  wants the exact one is invalid.
- For a small KL and ten or more draws for each example, or for one drawn network:
  `betting_bound`, which pays neither ln(2√n) nor a separate step for the sampling.
- For a posterior's exact empirical risk: `pac_bayes_kl_bound`, which has nothing to tune. With a
  good guess of the risk and the KL, `catoni_bound` and `localized_bound` save ln(2√n).
- For a training objective: `quadratic_bound`, `mcallester_bound` and `lambda_bound`, which keep
  their gradient above 1.
- For a loss with few values and a low variance: `split_kl_bound` and `pac_bayes_split_kl_bound`,
  with `binary_decomposition`. Near 0 and with both signs, `unexpected_bernstein_bound` is narrower.
- For a real-valued loss: `betting_bound` on `value_counts` and `value_grid`, with
  `bets_for_values`, or the closed form `empirical_bernstein_bound`. `clipped_loss` brings a loss
  into [0, 1], and `loss_coins` turns it into a 0-1 loss.
- For a recursion: `recursive_bound`, or `tightest_bound`, which is never higher. They take
  `excess_counts` and a KL such as `gaussian_kl`, and their steps are `excess_bound`,
  `recursion_step` and `tightest_step`. `mark_invalid` keeps a bad batch visible in a sum of counts.
- For a recursion with other shares or inequalities: `stage_bounds`, with `split_kl_excess_bound`,
  `bernstein_excess_bound`, `betting_excess_bound` or your own.
- For two fixed models with labels only where they disagree: `replacement_bound`.
- For a prior variance that is chosen afterwards: `prior_variance_grid`.
- For your own convex comparison: `comparator_bound`, `bernoulli_kl`, `kl_inverse_upper` and
  `kl_inverse_lower`.
- For a matrix of losses of fixed classifiers, with exact averages: `finite.gibbs_posterior`,
  `finite.empirical_risk`, `finite.kl_divergence`, `finite.localized_prior`,
  `finite.localized_bound`, `finite.recursive_posteriors` and `finite.recursive_bound`.
- For an algorithm on average, which is no certificate: `in_expectation.generalization_gap`,
  `in_expectation.mutual_information_gap` and `in_expectation.selection_regret`.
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
from rpb_jax.bounds._divergence import bernoulli_kl
from rpb_jax.bounds._excess import (
    Inequality,
    bernstein_excess_bound,
    betting_excess_bound,
    split_kl_excess_bound,
)
from rpb_jax.bounds._gaussian import gaussian_kl
from rpb_jax.bounds._inverse import kl_inverse_lower, kl_inverse_upper
from rpb_jax.bounds._kl_bounds import kl_bound, pac_bayes_kl_bound, sampled_pac_bayes_kl_bound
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
from rpb_jax.bounds._split_kl import binary_decomposition, pac_bayes_split_kl_bound, split_kl_bound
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
