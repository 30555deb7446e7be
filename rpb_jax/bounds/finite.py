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
    compiled,
    is_probability,
    nan_unless,
    require_last_axis,
    size_as_float,
)
from rpb_jax.bounds._complexity import pac_bayes_radius
from rpb_jax.bounds._elementary import divide, exp, log
from rpb_jax.bounds._inverse import deviance, kl_inverse
from rpb_jax.bounds._recursion import events_per_stage, first_without_reference, unroll
from rpb_jax.bounds._rounding import blocked_sum, clip_to_unit, round_down, round_up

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
    """For each stage, the bound at the given γ and the bound at the best γ. All hold together."""

    bound: jax.Array
    tightest: jax.Array


def _checked(losses: Numbers) -> jax.Array:
    """The loss matrix; all NaN if any entry is outside [0, 1]."""
    (losses,) = as_floats(losses)
    if losses.ndim != 2 or losses.size == 0:
        raise RpbError(f"losses needs shape (classifiers, examples), not {losses.shape}.")
    return nan_unless(jnp.all(is_probability(losses)), losses)


def _normalized(weights: Numbers) -> jax.Array:
    (weights,) = as_floats(weights)
    total = blocked_sum(weights)[..., None]
    valid = jnp.all(weights >= 0, -1, keepdims=True) & jnp.isfinite(total)
    return nan_unless(valid, divide(weights, total))


def _distribution(name: str, weights: Numbers | None, losses: jax.Array) -> jax.Array:
    (weights,) = as_floats(jnp.ones_like(losses[:, 0]) if weights is None else weights)
    require_last_axis(name, weights, losses.shape[0])
    return _normalized(weights)


def _mean(values: jax.Array) -> jax.Array:
    return divide(blocked_sum(values), size_as_float(values, axis=-1))


def _raised(average: jax.Array) -> jax.Array:
    """Rounds up an average over both classifiers and examples, which takes several long sums."""
    return clip_to_unit(round_up(average, 4 * average))


def _tilt(prior: jax.Array, risks: jax.Array, beta: jax.Array) -> jax.Array:
    logits = jnp.log(jnp.where(prior > 0, prior, 1)) - beta[..., None] * risks
    weights = jax.nn.softmax(jnp.where(prior == 0, -jnp.inf, logits))
    return nan_unless((beta >= 0)[..., None] & (prior >= 0), weights)


def _starts(chunks: Sequence[int], n: int) -> list[int]:
    if any(size < 1 or size != int(size) for size in chunks) or sum(chunks) != n:
        raise RpbError(f"chunks must be positive sizes that sum to {n}, not {chunks}.")
    return [int(sum(chunks[:stage])) for stage in range(len(chunks))]


@compiled
def kl_divergence(posterior: Numbers, prior: Numbers) -> jax.Array:
    """KL(ρ‖π) = Σ ρ·ln(ρ/π) over the last axis, rounded up and never negative.

    >>> print(f"{kl_divergence([1, 0, 0, 0], [1, 1, 1, 1]):.3f}")
    1.386
    """
    posterior, prior = as_floats(posterior, prior)
    require_last_axis("posterior", posterior, prior.shape[-1])
    posterior, prior = _normalized(posterior), _normalized(prior)
    total = blocked_sum(deviance(posterior, prior, prior - posterior))
    return round_up(total, 3 * (total + 1))


@compiled
def empirical_risk(losses: Numbers, posterior: Numbers) -> jax.Array:
    """L̂, the mean loss over the examples and the posterior, rounded up.

    >>> print(f"{empirical_risk([[0, 0, 0, 1], [1, 1, 0, 1]], [0.8, 0.2]):.3f}")
    0.350
    """
    losses = _checked(losses)
    return _raised(blocked_sum(_distribution("posterior", posterior, losses) * _mean(losses)))


@compiled
def gibbs_posterior(
    losses: Numbers, *, inverse_temperature: Numbers, prior: Numbers | None = None
) -> jax.Array:
    """ρ ∝ exp(−β·r)·π, where r is each classifier's empirical risk. It minimizes β·L̂ + KL(ρ‖π).

    β = `inverse_temperature` is finite and ≥ 0; an array of them gives a posterior for each. A
    bound that holds for all posteriors lets β be chosen afterwards.

    Source: Catoni (2007).

    >>> posterior = gibbs_posterior([[0, 0, 0, 1], [1, 1, 0, 1]], inverse_temperature=4.0)
    >>> print(f"{posterior[0]:.3f}")
    0.881
    """
    losses, (beta,) = _checked(losses), as_floats(inverse_temperature)
    return _tilt(_distribution("prior", prior, losses), _mean(losses), beta)


@compiled
def localized_prior(
    losses: Numbers, *, lam: Numbers, xi: Numbers, prior: Numbers | None = None
) -> jax.Array:
    """Catoni's localized prior ∝ exp(−ξλr)·π, for λ > 0 and ξ in [0, 1).

    It has seen the examples, so it is not a prior for any bound but `localized_bound`.

    Source: Catoni (2003).

    >>> print(f"{localized_prior([[0, 0, 0, 1], [1, 1, 0, 1]], lam=4.0, xi=0.5)[0]:.3f}")
    0.731
    """
    lam, xi = as_floats(lam, xi)
    beta = nan_unless((lam > 0) & (xi >= 0) & (xi < 1), xi * lam)
    return gibbs_posterior(losses, inverse_temperature=beta, prior=prior)


@compiled
def localized_bound(
    losses: Numbers,
    posterior: Numbers,
    *,
    lam: Numbers,
    xi: Numbers,
    delta: Numbers,
    prior: Numbers | None = None,
) -> jax.Array:
    """`bounds.localized_bound` with its exact log partition. `prior` is π, before localizing.

    It holds for all posteriors with probability 1 − δ, for λ and ξ fixed beforehand. The posterior
    that minimizes it is `gibbs_posterior` at β = λ.

    Source: Catoni (2003).

    >>> losses = [[1] * 100 + [0] * 900, [1] * 300 + [0] * 700]
    >>> print(f"{localized_bound(losses, [1, 0], lam=250.0, xi=0.1, delta=0.05):.3f}")
    0.142
    """
    losses, (lam, xi) = _checked(losses), as_floats(lam, xi)
    prior = _distribution("prior", prior, losses)
    energies = round_down((xi * lam)[..., None] * _mean(losses))
    # Summed as logarithms, so that a small prior weight times a small factor cannot underflow.
    exponents = jnp.where(prior > 0, log(jnp.where(prior > 0, prior, 1)) - energies, -jnp.inf)
    top = jax.lax.stop_gradient(exponents.max(-1))
    log_partition = top + log(blocked_sum(exp(exponents - top[..., None])))
    return _closed_forms.localized_bound(
        empirical_risk(losses, posterior),
        kl=kl_divergence(posterior, prior),
        n=size_as_float(losses, axis=1),
        delta=delta,
        lam=lam,
        xi=xi,
        log_partition=jnp.minimum(round_up(log_partition, 3 * (1 - top)), 0),
    )


@compiled
def recursive_posteriors(
    losses: Numbers, *, chunks: Sequence[int], delta: Numbers, prior: Numbers | None = None
) -> jax.Array:
    """The posteriors π_1 … π_T for `recursive_bound`, of shape (T, M).

    The examples are cut, in order, into chunks of the static sizes `chunks`. π_t is the Gibbs
    posterior of chunk t from the prior π_{t−1}, and sees no later chunk. Its temperature, one of
    64, minimizes the PAC-Bayes-kl bound that the stage would get if its evaluation examples looked
    like its chunk. With one chunk this is the Gibbs posterior with the best PAC-Bayes-kl bound.

    >>> losses = [[0, 0, 0, 1] * 100, [1, 1, 0, 1] * 100]
    >>> print(f"{recursive_posteriors(losses, chunks=(200, 200), delta=0.05)[-1, 0]:.3f}")
    1.000
    """
    losses, (delta,) = _checked(losses), as_floats(delta)
    n, prior = losses.shape[1], _distribution("prior", prior, losses)
    if prior.ndim != 1 or delta.ndim != 0:
        raise RpbError("recursive_posteriors takes one prior and one delta; use jax.vmap.")
    starts = _starts(chunks, n)
    risks = jnp.stack([_mean(chunk) for chunk in jnp.split(losses, starts[1:], axis=1)])
    grid = jnp.asarray(_TEMPERATURE_GRID, losses.dtype)

    def train(prior: jax.Array, stage: tuple[jax.Array, ...]) -> tuple[jax.Array, jax.Array]:
        risks, n_eval, ways = stage
        candidates = _tilt(prior, risks, n_eval * grid)
        radius = pac_bayes_radius(kl_divergence(candidates, prior), n_eval, delta, ways)
        forecasts = kl_inverse(_raised(blocked_sum(candidates * risks)), radius, upper=True)
        posterior = nan_unless(~jnp.isnan(forecasts).any(), candidates[forecasts.argmin()])
        return posterior, posterior

    n_eval = jnp.asarray([n - start for start in starts], losses.dtype)
    first, *_ = broadcast_together(prior, risks[0], delta)
    return jax.lax.scan(train, first, (risks, n_eval, events_per_stage(len(starts), losses)))[1]


@compiled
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

    This is `bounds.recursive_bound` with exact frequencies. The examples are cut, in order, into
    chunks of the static sizes `chunks`, so their order must not depend on their values. Stage t is
    evaluated on chunks t … T. Row t of `posteriors`, of shape (T, M), may depend on chunks 1 … t
    only, as those of `recursive_posteriors` do. `gamma` in [0, 1] is one number or one per stage.
    A loss between 0 and 1 counts as the probability of an error, independently for the posterior
    and the reference.

    Source: Wu et al., Recursive PAC-Bayes (2024), Theorem 5; `tightest` is by `tightest_step`.

    >>> losses, chunks = [[0, 0, 0, 1] * 100, [1, 1, 0, 1] * 100], (200, 200)
    >>> posteriors = recursive_posteriors(losses, chunks=chunks, delta=0.05)
    >>> bound, tightest = recursive_bound(losses, posteriors, chunks=chunks, gamma=0.5, delta=0.05)
    >>> print(f"{bound[-1]:.3f} {tightest[-1]:.3f}")
    0.384 0.383
    """
    losses, (gamma, delta) = _checked(losses), as_floats(gamma, delta)
    n, prior = losses.shape[1], _distribution("prior", prior, losses)
    starts, posteriors = _starts(chunks, n), _distribution("posteriors", posteriors, losses)
    if posteriors.shape[:-1] != (len(starts),) or gamma.shape not in ((), (len(starts),)):
        raise RpbError(f"posteriors and gamma need one entry for each of {len(starts)} chunks.")
    if prior.ndim != 1 or delta.ndim != 0:
        raise RpbError("recursive_bound takes one prior and one delta; use jax.vmap.")
    chain = jnp.concatenate([prior[None], posteriors])
    # Both are summed, since 1 − wrong would lose the digits of a small probability.
    wrong, right = jax.lax.map(
        lambda weights: (blocked_sum(weights * losses.T), blocked_sum(weights * (1 - losses.T))),
        chain,
    )
    events = jnp.stack([right[:-1] + wrong[1:] * wrong[:-1], wrong[1:], wrong[1:] * right[:-1]], 1)
    evaluated = np.arange(n) >= np.asarray(starts)[:, None, None]
    n_eval = jnp.asarray(evaluated.sum(-1), losses.dtype)
    frequencies = _raised(divide(blocked_sum(jnp.where(evaluated, events, 0)), n_eval))
    kl, ways = kl_divergence(posteriors, chain[:-1]), events_per_stage(len(starts), losses)
    radius = pac_bayes_radius(kl[:, None], n_eval, delta, ways[:, None])
    tail_bounds = kl_inverse(frequencies, radius, upper=True)
    result = unroll(tail_bounds, first_without_reference(gamma, len(starts)))
    return RecursiveBounds(result.bound, result.tightest)
