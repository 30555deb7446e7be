"""Posteriors and bounds for a finite class, from its matrix of losses.

`losses` has shape (M, n): M classifiers, fixed without looking at the n i.i.d. examples, and losses
in [0, 1]. A distribution is a vector of M non-negative weights, which need not sum to 1; the prior
is uniform unless given. Averages are exact, so there is no δ′. Use `jax.vmap` for several matrices.
"""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from rpb_jax.base.errors import RpbError
from rpb_jax.bounds import _closed_forms
from rpb_jax.bounds._arguments import (
    Numbers,
    as_floats,
    broadcast_together,
    count_along,
    is_probability,
    jit_with_floats,
    nan_unless,
    require_last_axis,
)
from rpb_jax.bounds._complexity import compute_pac_bayes_radius
from rpb_jax.bounds._divergence import compute_kl_term
from rpb_jax.bounds._elementary import divide, exp, log
from rpb_jax.bounds._inverse import invert_kl
from rpb_jax.bounds._recursion import count_parts_of_delta, unroll_recursion, zero_first_gamma
from rpb_jax.bounds._rounding import clip_to_unit, round_down, round_up, sum_accurately

__all__ = [
    "RecursiveBounds",
    "empirical_risk",
    "gibbs_posterior",
    "kl_divergence",
    "localized_bound",
    "localized_prior",
    "recursive_bound",
    "recursive_posteriors",
]

# The inverse temperatures that a stage tries, per example evaluated.
_TEMPERATURE_GRID = np.append(0, np.geomspace(1e-4, 8, 63))


class RecursiveBounds(NamedTuple):
    """Bounds on the true risks of π_1 … π_T, of shape (T,). All hold together.

    Attributes:
      bound: B_t of the paper's equation (3), at the given γ.
      tightest: The same at the best γ.
    """

    bound: jax.Array
    tightest: jax.Array


def _read_loss_matrix(losses: Numbers) -> jax.Array:
    """The losses as floats of shape (M, n); all NaN if any entry is outside [0, 1]."""
    (losses,) = as_floats(losses)
    if losses.ndim != 2 or losses.size == 0:
        raise RpbError(f"losses needs shape (classifiers, examples), not {losses.shape}.")
    return nan_unless(jnp.all(is_probability(losses)), losses)


def _normalize_distribution(weights: jax.Array) -> jax.Array:
    """Scales the last axis to a sum of 1. It is all NaN if a weight is negative or not finite."""
    total = sum_accurately(weights)[..., None]
    valid = jnp.all(weights >= 0, -1, keepdims=True) & jnp.isfinite(total)
    return nan_unless(valid, divide(weights, total))


def _read_distribution(name: str, weights: Numbers | None, losses: jax.Array) -> jax.Array:
    """The argument `name` as a probability for each row of `losses`; uniform for None."""
    if weights is None:
        weights = jnp.ones_like(losses[:, 0])
    (weights,) = as_floats(weights)
    require_last_axis(name, weights, losses.shape[0])
    return _normalize_distribution(weights)


def _average_over_examples(losses: jax.Array) -> jax.Array:
    """Each classifier's empirical risk, rounded to nearest."""
    return divide(sum_accurately(losses), count_along(losses, axis=-1))


def _round_average_up(average: jax.Array) -> jax.Array:
    """Rounds up an average over both classifiers and examples, which takes several long sums."""
    return clip_to_unit(round_up(average, scale=4 * average))


def _tilt_prior(prior: jax.Array, risks: jax.Array, beta: jax.Array) -> jax.Array:
    """The Gibbs distribution ∝ exp(−β·risks)·prior for each β; NaN for a negative β."""
    # The inner `where` keeps gradients finite where the prior is 0.
    logits = jnp.log(jnp.where(prior > 0, prior, 1)) - beta[..., None] * risks
    weights = jax.nn.softmax(jnp.where(prior == 0, -jnp.inf, logits))
    return nan_unless((beta >= 0)[..., None] & (prior >= 0), weights)


def _find_chunk_starts(chunks: Sequence[int], n: int) -> list[int]:
    """Where each chunk begins, for chunks of these sizes. Together they must be all n examples."""
    has_invalid_size = any(size < 1 or size != int(size) for size in chunks)
    if has_invalid_size or sum(chunks) != n:
        raise RpbError(f"chunks must be positive sizes that sum to {n}, not {chunks}.")
    return [int(sum(chunks[:stage])) for stage in range(len(chunks))]


@jit_with_floats
def kl_divergence(posterior: Numbers, prior: Numbers) -> jax.Array:
    """KL(ρ‖π) = Σ ρ·ln(ρ/π) over the last axis, rounded up and never negative.

    Args:
      posterior: The weights of ρ, on the last axis. They need not sum to 1.
      prior: Those of π, likewise.

    >>> print(f"{kl_divergence([1, 0, 0, 0], [1, 1, 1, 1]):.3f}")
    1.386
    """
    posterior, prior = as_floats(posterior, prior)
    require_last_axis("posterior", posterior, prior.shape[-1])
    posterior = _normalize_distribution(posterior)
    prior = _normalize_distribution(prior)
    total = sum_accurately(compute_kl_term(posterior, prior, prior - posterior))
    return round_up(total, scale=3 * (total + 1))


@jit_with_floats
def empirical_risk(losses: Numbers, posterior: Numbers) -> jax.Array:
    """L̂, the mean loss over the examples and the posterior, rounded up.

    Args:
      losses: Shape (M, n).
      posterior: Shape (..., M). The weights of ρ.

    >>> print(f"{empirical_risk([[0, 0, 0, 1], [1, 1, 0, 1]], [0.8, 0.2]):.3f}")
    0.350
    """
    losses = _read_loss_matrix(losses)
    posterior = _read_distribution("posterior", posterior, losses)
    return _round_average_up(sum_accurately(posterior * _average_over_examples(losses)))


@jit_with_floats
def gibbs_posterior(
    losses: Numbers, *, inverse_temperature: Numbers, prior: Numbers | None = None
) -> jax.Array:
    """ρ ∝ exp(−β·r)·π, where r is each classifier's empirical risk. It minimizes β·L̂ + KL(ρ‖π).

    Source: Catoni (2007).

    Args:
      losses: Shape (M, n).
      inverse_temperature: β, finite and at least 0. An array of them gives a posterior for each. A
        bound that holds for all posteriors lets β be chosen afterwards.
      prior: Shape (M,). The weights of π; uniform by default.

    >>> posterior = gibbs_posterior([[0, 0, 0, 1], [1, 1, 0, 1]], inverse_temperature=4.0)
    >>> print(f"{posterior[0]:.3f}")
    0.881
    """
    losses = _read_loss_matrix(losses)
    (beta,) = as_floats(inverse_temperature)
    prior = _read_distribution("prior", prior, losses)
    return _tilt_prior(prior, _average_over_examples(losses), beta)


@jit_with_floats
def localized_prior(
    losses: Numbers, *, lam: Numbers, xi: Numbers, prior: Numbers | None = None
) -> jax.Array:
    """Catoni's localized prior ∝ exp(−ξλr)·π, where r is each classifier's empirical risk.

    It has seen the examples, so it is not a prior for any bound but `localized_bound`.

    Source: Catoni (2003).

    Args:
      losses: Shape (M, n).
      lam: λ > 0.
      xi: ξ in [0, 1).
      prior: Shape (M,). The weights of π; uniform by default.

    >>> print(f"{localized_prior([[0, 0, 0, 1], [1, 1, 0, 1]], lam=4.0, xi=0.5)[0]:.3f}")
    0.731
    """
    lam, xi = as_floats(lam, xi)
    beta = nan_unless((lam > 0) & (xi >= 0) & (xi < 1), xi * lam)
    return gibbs_posterior(losses, inverse_temperature=beta, prior=prior)


@jit_with_floats
def localized_bound(
    losses: Numbers,
    posterior: Numbers,
    *,
    lam: Numbers,
    xi: Numbers,
    delta: Numbers,
    prior: Numbers | None = None,
) -> jax.Array:
    """`bounds.localized_bound` with its exact log partition.

    It holds for all posteriors with probability 1 − δ. The posterior that minimizes it is
    `gibbs_posterior` at β = λ.

    Source: Catoni (2003).

    Args:
      losses: Shape (M, n).
      posterior: Shape (..., M). The weights of ρ.
      lam: λ > 0, fixed before the data are seen.
      xi: ξ in [0, 1), likewise.
      delta: The probability of failure.
      prior: Shape (M,). The weights of π before it is localized; uniform by default.

    >>> losses = [[1] * 100 + [0] * 900, [1] * 300 + [0] * 700]
    >>> print(f"{localized_bound(losses, [1, 0], lam=250.0, xi=0.1, delta=0.05):.3f}")
    0.142
    """
    losses = _read_loss_matrix(losses)
    lam, xi = as_floats(lam, xi)
    prior = _read_distribution("prior", prior, losses)
    log_partition = _bound_log_partition(prior, _average_over_examples(losses), xi * lam)
    return _closed_forms.localized_bound(
        empirical_risk(losses, posterior),
        kl=kl_divergence(posterior, prior),
        n=count_along(losses, axis=1),
        delta=delta,
        lam=lam,
        xi=xi,
        log_partition=log_partition,
    )


def _bound_log_partition(prior: jax.Array, risks: jax.Array, beta: jax.Array) -> jax.Array:
    """ln Σ prior·exp(−β·risks) over the classifiers, rounded up and at most 0."""
    energies = round_down(beta[..., None] * risks)
    # Summed as logarithms, so that a small prior weight times a small factor cannot underflow.
    exponents = jnp.where(prior > 0, log(jnp.where(prior > 0, prior, 1)) - energies, -jnp.inf)
    largest = jax.lax.stop_gradient(exponents.max(-1))
    log_partition = largest + log(sum_accurately(exp(exponents - largest[..., None])))
    return jnp.minimum(round_up(log_partition, scale=3 * (1 - largest)), 0)


@jit_with_floats
def recursive_posteriors(
    losses: Numbers, *, chunks: Sequence[int], delta: Numbers, prior: Numbers | None = None
) -> jax.Array:
    """The posteriors π_1 … π_T for `recursive_bound`, of shape (T, M).

    π_t is the Gibbs posterior of chunk t from the prior π_{t−1}, and sees no later chunk. Its
    temperature, one of 64, minimizes the PAC-Bayes-kl bound that the stage would get if its
    evaluation examples looked like its chunk. So, as in the paper's objective, equation (4), the
    losses are the chunk's and n is the size of the evaluation set; but the loss is the plain one,
    and not the excess. With one chunk this is the Gibbs posterior with the best PAC-Bayes-kl bound.

    Args:
      losses: Shape (M, n).
      chunks: The static sizes of the chunks that the examples are cut into, in order.
      delta: One number: the δ that the bound will be given.
      prior: Shape (M,). The weights of π_0; uniform by default.

    >>> losses = [[0, 0, 0, 1] * 100, [1, 1, 0, 1] * 100]
    >>> print(f"{recursive_posteriors(losses, chunks=(200, 200), delta=0.05)[-1, 0]:.3f}")
    1.000
    """
    losses = _read_loss_matrix(losses)
    (delta,) = as_floats(delta)
    n = losses.shape[1]
    prior = _read_distribution("prior", prior, losses)
    if prior.ndim != 1 or delta.ndim != 0:
        raise RpbError("recursive_posteriors takes one prior and one delta; use jax.vmap.")
    starts = _find_chunk_starts(chunks, n)
    losses_of_chunks = jnp.split(losses, starts[1:], axis=1)
    risks = jnp.stack([_average_over_examples(chunk) for chunk in losses_of_chunks])
    grid = jnp.asarray(_TEMPERATURE_GRID, losses.dtype)

    def fit_stage(prior: jax.Array, stage: tuple[jax.Array, ...]) -> tuple[jax.Array, jax.Array]:
        """The stage's Gibbs posterior with the lowest forecast bound, as carry and as result."""
        risks, n_eval, parts_of_delta = stage
        candidates = _tilt_prior(prior, risks, n_eval * grid)
        kl = kl_divergence(candidates, prior)
        radius = compute_pac_bayes_radius(kl, n_eval, delta, parts_of_delta)
        candidate_risks = _round_average_up(sum_accurately(candidates * risks))
        forecasts = invert_kl(candidate_risks, radius, upper=True)
        posterior = nan_unless(~jnp.isnan(forecasts).any(), candidates[forecasts.argmin()])
        return posterior, posterior

    n_eval = jnp.asarray([n - start for start in starts], losses.dtype)
    # Inside `shard_map`, the loop's start must vary over the devices that its inputs vary over.
    first_prior, *_ = broadcast_together(prior, risks[0], delta)
    stages = (risks, n_eval, count_parts_of_delta(len(starts), like=losses))
    _, posteriors = jax.lax.scan(fit_stage, first_prior, stages)
    return posteriors


@jit_with_floats
def recursive_bound(
    losses: Numbers,
    posteriors: Numbers,
    *,
    chunks: Sequence[int],
    gamma: Numbers,
    delta: Numbers,
    prior: Numbers | None = None,
) -> RecursiveBounds:
    """The Recursive PAC-Bayes bounds on π_1 … π_T, which hold together with probability 1 − δ.

    This is `bounds.recursive_bound` with exact frequencies. Stage t is evaluated on chunks t … T.

    Source: Wu et al., Recursive PAC-Bayes (2024), Theorem 5 with its equation (3). `tightest` is by
    `tightest_step`.

    Args:
      losses: Shape (M, n). A loss between 0 and 1 counts as the probability of an error,
        independently for the posterior and the reference.
      posteriors: Shape (T, M). Row t may depend on chunks 1 … t only, as those of
        `recursive_posteriors` do.
      chunks: The static sizes of the chunks that the examples are cut into, in order. So that order
        must not depend on the examples' values.
      gamma: γ in [0, 1]: one number, or one for each stage.
      delta: One number: the probability of failure.
      prior: Shape (M,). The weights of π_0; uniform by default.

    >>> losses = [[0, 0, 0, 1] * 100, [1, 1, 0, 1] * 100]
    >>> chunks = (200, 200)
    >>> posteriors = recursive_posteriors(losses, chunks=chunks, delta=0.05)
    >>> bound, tightest = recursive_bound(losses, posteriors, chunks=chunks, gamma=0.5, delta=0.05)
    >>> print(f"{bound[-1]:.3f} {tightest[-1]:.3f}")
    0.384 0.383
    """
    losses = _read_loss_matrix(losses)
    gamma, delta = as_floats(gamma, delta)
    n = losses.shape[1]
    prior = _read_distribution("prior", prior, losses)
    starts = _find_chunk_starts(chunks, n)
    stages = len(starts)
    posteriors = _read_distribution("posteriors", posteriors, losses)
    if posteriors.shape[:-1] != (stages,) or gamma.shape not in ((), (stages,)):
        raise RpbError(f"posteriors and gamma need one entry for each of {stages} chunks.")
    if prior.ndim != 1 or delta.ndim != 0:
        raise RpbError("recursive_bound takes one prior and one delta; use jax.vmap.")

    distributions = jnp.concatenate([prior[None], posteriors])
    probabilities = _compute_event_probabilities(losses, distributions)
    # Shape (T, 1, n).
    is_evaluated = np.arange(n) >= np.asarray(starts)[:, None, None]
    n_eval = jnp.asarray(is_evaluated.sum(-1), losses.dtype)
    totals = sum_accurately(jnp.where(is_evaluated, probabilities, 0))
    frequencies = _round_average_up(divide(totals, n_eval))

    kl = kl_divergence(posteriors, distributions[:-1])
    parts_of_delta = count_parts_of_delta(stages, like=losses)
    radius = compute_pac_bayes_radius(kl[:, None], n_eval, delta, parts_of_delta[:, None])
    tail_bounds = invert_kl(frequencies, radius, upper=True)
    result = unroll_recursion(tail_bounds, zero_first_gamma(gamma, stages))
    return RecursiveBounds(result.bound, result.tightest)


def _compute_event_probabilities(losses: jax.Array, distributions: jax.Array) -> jax.Array:
    """The probabilities of the three events of `excess_bound` on each example, as (T, 3, n).

    `distributions` holds π_0 … π_T. Stage t draws its posterior from π_t and, independently, its
    reference from π_{t−1}.
    """

    def average_outcomes(weights: jax.Array) -> tuple[jax.Array, jax.Array]:
        # Both are summed, since 1 − wrong would lose the digits of a small probability.
        wrong = sum_accurately(weights * losses.T)
        right = sum_accurately(weights * (1 - losses.T))
        return wrong, right

    wrong, right = jax.lax.map(average_outcomes, distributions)
    posterior_errs = wrong[1:]
    reference_errs = wrong[:-1]
    reference_is_right = right[:-1]
    not_only_reference_errs = reference_is_right + posterior_errs * reference_errs
    only_posterior_errs = posterior_errs * reference_is_right
    return jnp.stack([not_only_reference_errs, posterior_errs, only_posterior_errs], 1)
