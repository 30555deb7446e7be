"""Which bounds are false on one sample of a finite class, under posteriors that overfit.

A check takes the problem, a key, and one sample's losses in the shape (classifiers, examples). It
returns, for each bound by name, whether that was false. Checks are traced by `jax.jit`.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from experiments.bound_studies.outcome import FAULT
from experiments.bound_studies.problems import Problem
from rpb_jax import bounds
from rpb_jax.bounds import finite

DELTA = 0.05
DELTA_MC = 0.02
GAMMA = 0.5

# Multiples of n. Their Gibbs posteriors reach from the prior to empirical risk minimization.
_INVERSE_TEMPERATURES = (0.0, 0.25, 1.0, 4.0, 1000.0)
_SHARED_DRAWS = 4

Failures = dict[str, jax.Array]
Check = Callable[[Problem, jax.Array, jax.Array], Failures]


def _is_above(truth: jax.Array, bound: jax.Array) -> jax.Array:
    """Whether any truth is above its upper bound. A bound that is NaN counts as false."""
    return ~jnp.all(truth <= bound)


def _is_outside(truth: jax.Array, interval: jax.Array) -> jax.Array:
    """Whether any truth is outside its pair of a lower and an upper bound."""
    return _is_above(truth, interval[1]) | _is_above(interval[0], truth)


def _pick_luckiest(problem: Problem, losses: jax.Array) -> jax.Array:
    """Returns the posterior with all mass on the classifier that the sample flatters most.

    It knows the true risks, as an adversary might.
    """
    rates = losses.mean(-1)
    surprise = jnp.where(rates < problem.risks, bounds.bernoulli_kl(rates, problem.risks), 0)
    return jax.nn.one_hot(surprise.argmax(), len(losses))


def _make_posteriors(problem: Problem, losses: jax.Array) -> jax.Array:
    """Stacks Gibbs posteriors, the luckiest classifier and, for lower bounds, the unluckiest."""
    betas = losses.shape[1] * jnp.array(_INVERSE_TEMPERATURES)
    gibbs = finite.gibbs_posterior(losses, inverse_temperature=betas)
    unluckiest = jax.nn.one_hot((losses.mean(-1) - problem.risks).argmax(), len(losses))
    return jnp.vstack([gibbs, _pick_luckiest(problem, losses), unluckiest])


def _compute_kl_from_uniform(posterior: jax.Array) -> jax.Array:
    return finite.kl_divergence(posterior, jnp.ones(posterior.shape[-1]))


def _draw_counts(
    key: jax.Array, losses: jax.Array, posterior: jax.Array, reference: jax.Array
) -> jax.Array:
    """Draws a classifier from each of the two for every example, and counts who errs.

    A loss between 0 and 1 becomes an error with that probability, by a coin that the two share.
    """
    classifiers, n = losses.shape
    coin_key, posterior_key, reference_key = jax.random.split(key, 3)
    coins = jax.random.uniform(coin_key, (n,))

    def draw_errors(key: jax.Array, weights: jax.Array) -> jax.Array:
        drawn = jax.random.choice(key, classifiers, (n,), p=weights)
        return coins < losses[drawn, jnp.arange(n)]

    posterior_errs = draw_errors(posterior_key, posterior)
    reference_errs = draw_errors(reference_key, reference)
    return bounds.excess_counts(posterior_errs, reference_errs)


def _compare_by_square(empirical: jax.Array, true: jax.Array) -> jax.Array:
    """The comparator of Pinsker's inequality, which is at most the kl."""
    return 2 * (true - empirical) ** 2


def check_exact_averages(problem: Problem, key: jax.Array, losses: jax.Array) -> Failures:
    """Checks the bounds that hold for all posteriors at once. One false posterior is a failure."""
    del key
    classifiers, n = losses.shape
    posteriors = _make_posteriors(problem, losses)
    truth = posteriors @ problem.risks
    risk = finite.empirical_risk(losses, posteriors)
    tails = posteriors @ bounds.binary_decomposition(losses, problem.support).mean(1)
    variance = posteriors @ losses.var(-1, ddof=1)
    second_moment = posteriors @ (losses**2).mean(-1)
    counts = n * jnp.stack([1 - risk, risk], -1)
    terms: dict[str, Any] = {"kl": _compute_kl_from_uniform(posteriors), "n": n, "delta": DELTA}

    # Prior j is a bell over the classifiers' indices, with the grid's j-th variance.
    grid_variances, grid_deltas = bounds.prior_variance_grid(
        jnp.arange(1, 9)[:, None], delta=DELTA, scale=2.0, resolution=2.0
    )
    grid_priors = jnp.exp(-(jnp.linspace(0, 1, classifiers) ** 2) / (2 * grid_variances))
    grid_kls = finite.kl_divergence(posteriors, grid_priors[:, None])

    intervals = {
        "pac_bayes_kl_bound": bounds.pac_bayes_kl_bound(risk, **terms, side="both"),
        "pac_bayes_split_kl_bound": bounds.pac_bayes_split_kl_bound(
            tails.clip(0, 1), problem.support, **terms, side="both"
        ),
    }
    uppers = {
        "comparator_bound": bounds.comparator_bound(_compare_by_square, risk, **terms),
        "mcallester_bound": bounds.mcallester_bound(risk, **terms),
        "quadratic_bound": bounds.quadratic_bound(risk, **terms),
        "lambda_bound": bounds.lambda_bound(risk, **terms, lam=0.5),
        "catoni_bound": bounds.catoni_bound(risk, **terms, c=1.0),
        "betting_bound": bounds.betting_bound(counts, [0, 1], **terms),
        "empirical_bernstein_bound": bounds.empirical_bernstein_bound(risk, variance, **terms),
        "unexpected_bernstein_bound": bounds.unexpected_bernstein_bound(
            risk, second_moment, **terms
        ),
        "finite.localized_bound": finite.localized_bound(
            losses, posteriors, lam=n / 4, xi=0.25, delta=DELTA
        ),
        "prior_variance_grid": bounds.catoni_bound(
            risk, kl=grid_kls, n=n, delta=grid_deltas, c=1.0
        ),
    }
    failures = {name: _is_outside(truth, interval) for name, interval in intervals.items()}
    return failures | {name: _is_above(truth, upper) for name, upper in uppers.items()}


def check_sampled_averages(problem: Problem, key: jax.Array, losses: jax.Array) -> Failures:
    """Checks the bounds from drawn classifiers, for a posterior half luckiest and half prior."""
    classifiers, n = losses.shape
    prior = jnp.full(classifiers, 1 / classifiers)
    posterior = (_pick_luckiest(problem, losses) + prior) / 2
    true_risk = posterior @ problem.risks
    true_excess = true_risk - GAMMA * prior @ problem.risks
    kl = _compute_kl_from_uniform(posterior)
    terms: dict[str, Any] = {"kl": kl, "delta": DELTA, "delta_mc": DELTA_MC}
    counts = _draw_counts(key, losses, posterior, prior)
    _, posterior_only, _, both = counts

    def draw_loss(key: jax.Array, losses_on_example: jax.Array) -> jax.Array:
        return losses_on_example[jax.random.choice(key, classifiers, p=posterior)]

    by_kl = bounds.sampled_pac_bayes_kl_bound((posterior_only + both) / n, n=n, m=n, **terms)
    by_split_kl = bounds.sampled_split_kl_bound(key, draw_loss, losses.T, problem.support, **terms)
    excess_values = [0, 1, -GAMMA, 1 - GAMMA]
    by_betting = bounds.betting_bound(
        counts, excess_values, kl=kl, n=n, delta=DELTA + DELTA_MC, draws=1
    )
    by_bernstein = bounds.bernstein_excess_bound(counts, gamma=GAMMA, n=n, **terms)
    return {
        "sampled_pac_bayes_kl_bound": _is_above(true_risk, by_kl),
        "sampled_split_kl_bound": _is_above(true_risk, by_split_kl),
        "betting_bound, on an excess from draws": _is_above(true_excess, by_betting),
        "bernstein_excess_bound": _is_above(true_excess, by_bernstein),
    }


def _make_overfitting_chain(problem: Problem, losses: jax.Array) -> jax.Array:
    """Stacks the uniform prior and a posterior for each stage.

    Each stage moves almost all mass to the luckiest classifier on the chunks that it may see.
    """
    chain = [jnp.full(len(losses), 1 / len(losses))]
    for stage in range(len(problem.chunks)):
        seen = losses[:, : sum(problem.chunks[: stage + 1])]
        chain.append(0.9 * _pick_luckiest(problem, seen) + 0.1 * chain[-1])
    return jnp.stack(chain)


def _is_recursion_false(problem: Problem, losses: jax.Array, posteriors: jax.Array) -> jax.Array:
    """Whether `bound` or `tightest` is false at any stage, given each stage's posterior."""
    result = finite.recursive_bound(
        losses, posteriors, chunks=problem.chunks, gamma=GAMMA, delta=DELTA
    )
    return _is_above(posteriors @ problem.risks, jnp.stack(result))


def check_exact_recursion(problem: Problem, key: jax.Array, losses: jax.Array) -> Failures:
    """Checks the recursion for finite classes, on its own posteriors and on ones that overfit."""
    del key
    trained = finite.recursive_posteriors(losses, chunks=problem.chunks, delta=DELTA)
    overfitted = _make_overfitting_chain(problem, losses)[1:]
    chains = jnp.stack([trained, overfitted])
    failed = jax.vmap(lambda chain: _is_recursion_false(problem, losses, chain))(chains)
    return {"finite.recursive_posteriors": failed[0], "finite.recursive_bound": failed[1]}


def check_sampled_recursion(problem: Problem, key: jax.Array, losses: jax.Array) -> Failures:
    """Checks the recursion from the counts of drawn classifiers."""
    chain = _make_overfitting_chain(problem, losses)
    priors = chain[:-1]
    posteriors = chain[1:]
    counts = []
    sizes = []
    for stage in range(len(problem.chunks)):
        evaluated = losses[:, sum(problem.chunks[:stage]) :]
        stage_key = jax.random.fold_in(key, stage)
        counts.append(_draw_counts(stage_key, evaluated, posteriors[stage], priors[stage]))
        sizes.append(evaluated.shape[1])
    kls = finite.kl_divergence(posteriors, priors)
    terms: dict[str, Any] = {"kl": kls, "n": sizes, "delta": DELTA, "delta_mc": DELTA_MC}
    truth = posteriors @ problem.risks
    return {
        "recursive_bound": _is_above(truth, bounds.recursive_bound(counts, gamma=GAMMA, **terms)),
        "tightest_bound": _is_above(truth, bounds.tightest_bound(counts, **terms)),
    }


def _is_false_with_shared_draws(
    problem: Problem, key: jax.Array, losses: jax.Array, counted_draws: int
) -> jax.Array:
    """Scores a few classifiers from the prior on all examples, but claims `counted_draws`."""
    classifiers, n = losses.shape
    drawn = jax.random.randint(key, (_SHARED_DRAWS,), 0, classifiers)
    bound = bounds.sampled_pac_bayes_kl_bound(
        losses[drawn].mean(), kl=0.0, n=n, m=counted_draws, delta=DELTA, delta_mc=DELTA_MC
    )
    return _is_above(problem.risks.mean(), bound)


def check_shared_draws(problem: Problem, key: jax.Array, losses: jax.Array) -> Failures:
    """Checks draws that all examples share, counted once each as they must be."""
    is_false = _is_false_with_shared_draws(problem, key, losses, _SHARED_DRAWS)
    return {"shared draws, counted once": is_false}


def check_miscounted_draws(problem: Problem, key: jax.Array, losses: jax.Array) -> Failures:
    """Plants a fault: each shared draw is counted once for every example."""
    is_false = _is_false_with_shared_draws(problem, key, losses, _SHARED_DRAWS * losses.shape[1])
    return {FAULT + "shared draws counted as independent": is_false}


def check_dropped_kl(problem: Problem, key: jax.Array, losses: jax.Array) -> Failures:
    """Plants a fault: the KL term is left out."""
    del key
    posterior = _pick_luckiest(problem, losses)
    risk = finite.empirical_risk(losses, posterior)
    bound = bounds.pac_bayes_kl_bound(risk, kl=0.0, n=losses.shape[1], delta=DELTA)
    return {FAULT + "dropped KL term": _is_above(posterior @ problem.risks, bound)}


def check_leaked_prior(problem: Problem, key: jax.Array, losses: jax.Array) -> Failures:
    """Plants a fault: the earlier stages, and so the last one's prior, have seen the last chunk."""
    del key
    leaked = _pick_luckiest(problem, losses[:, -problem.chunks[-1] :])
    posteriors = jnp.stack([leaked] * len(problem.chunks))
    is_false = _is_recursion_false(problem, losses, posteriors)
    return {FAULT + "prior that saw the evaluation data": is_false}


# Each check, with the probability of failure that its bounds allow.
VALID: dict[Check, float] = {
    check_exact_averages: DELTA,
    check_exact_recursion: DELTA,
    check_sampled_averages: DELTA + DELTA_MC,
    check_sampled_recursion: DELTA + DELTA_MC,
    check_shared_draws: DELTA + DELTA_MC,
}
# Likewise the planted faults. Some show where a class overfits, and one where its risks differ.
OVERFITTING_FAULTS: dict[Check, float] = {check_dropped_kl: DELTA, check_leaked_prior: DELTA}
SAMPLING_FAULTS: dict[Check, float] = {check_miscounted_draws: DELTA + DELTA_MC}
