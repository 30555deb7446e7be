"""Which bounds are false on one sample of a finite class, under posteriors that overfit."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from experiments.bound_studies.outcome import FAULT
from experiments.bound_studies.problems import Problem
from rpb_jax import bounds
from rpb_jax.bounds import finite

DELTA, DELTA_MC, GAMMA = 0.05, 0.02, 0.5

# Gibbs posteriors, from the prior to empirical risk minimization, at these multiples of n.
_TEMPERATURES = (0.0, 0.25, 1.0, 4.0, 1000.0)
_SHARED_DRAWS = 4

Failures = dict[str, jax.Array]
Check = Callable[[Problem, jax.Array, jax.Array], Failures]


def _above(truth: jax.Array, bound: jax.Array) -> jax.Array:
    """Whether any of the bounds is false. NaN counts as false."""
    return ~jnp.all(truth <= bound)


def _outside(truth: jax.Array, interval: jax.Array) -> jax.Array:
    return _above(truth, interval[1]) | _above(interval[0], truth)


def _adversary(problem: Problem, losses: jax.Array) -> jax.Array:
    """Knows the true risks, and picks the classifier that the sample flatters most."""
    rates = losses.mean(-1)
    surprise = jnp.where(rates < problem.risks, bounds.bernoulli_kl(rates, problem.risks), 0)
    return jax.nn.one_hot(surprise.argmax(), len(losses))


def _posteriors(problem: Problem, losses: jax.Array) -> jax.Array:
    """Gibbs posteriors, the adversary, and its mirror image for the lower bounds."""
    betas = losses.shape[1] * jnp.array(_TEMPERATURES)
    unlucky = jax.nn.one_hot((losses.mean(-1) - problem.risks).argmax(), len(losses))
    gibbs = finite.gibbs_posterior(losses, inverse_temperature=betas)
    return jnp.vstack([gibbs, _adversary(problem, losses), unlucky])


def _kl(posterior: jax.Array) -> jax.Array:
    return finite.kl_divergence(posterior, jnp.ones(posterior.shape[-1]))


def _draw_errors(key: jax.Array, losses: jax.Array, *distributions: jax.Array) -> list[jax.Array]:
    """For each distribution, whether a fresh classifier errs on each example."""
    count, n = losses.shape
    coin_key, *keys = jax.random.split(key, 1 + len(distributions))
    coins = jax.random.uniform(coin_key, (n,))
    return [
        coins < losses[jax.random.choice(key, count, (n,), p=weights), jnp.arange(n)]
        for key, weights in zip(keys, distributions, strict=True)
    ]


def _counts(key: jax.Array, losses: jax.Array, posterior: jax.Array, ref: jax.Array) -> jax.Array:
    posterior_errs, reference_errs = _draw_errors(key, losses, posterior, ref)
    return bounds.excess_counts(posterior_errs, reference_errs)


def _squared(empirical: jax.Array, true: jax.Array) -> jax.Array:
    return 2 * (true - empirical) ** 2


def exact_averages(problem: Problem, key: jax.Array, losses: jax.Array) -> Failures:
    """Bounds that hold for all posteriors at once. One false posterior is a failure."""
    del key
    n, posteriors = losses.shape[1], _posteriors(problem, losses)
    truth, risk = posteriors @ problem.risks, finite.empirical_risk(losses, posteriors)
    tails = posteriors @ bounds.binary_decomposition(losses, problem.support).mean(1)
    given: dict[str, Any] = {"kl": _kl(posteriors), "n": n, "delta": DELTA}
    kl_interval = bounds.pac_bayes_kl_bound(risk, **given, side="both")
    split_interval = bounds.pac_bayes_split_kl_bound(
        tails.clip(0, 1), problem.support, **given, side="both"
    )
    uppers = {
        "comparator_bound": bounds.comparator_bound(_squared, risk, **given),
        "mcallester_bound": bounds.mcallester_bound(risk, **given),
        "quadratic_bound": bounds.quadratic_bound(risk, **given),
        "lambda_bound": bounds.lambda_bound(risk, **given, lam=0.5),
        "catoni_bound": bounds.catoni_bound(risk, **given, c=1.0),
        "betting_bound": bounds.betting_bound(n * jnp.stack([1 - risk, risk], -1), [0, 1], **given),
        "empirical_bernstein_bound": bounds.empirical_bernstein_bound(
            risk, posteriors @ losses.var(-1, ddof=1), **given
        ),
        "unexpected_bernstein_bound": bounds.unexpected_bernstein_bound(
            risk, posteriors @ (losses**2).mean(-1), **given
        ),
        "finite.localized_bound": finite.localized_bound(
            losses, posteriors, lam=n / 4, xi=0.25, delta=DELTA
        ),
    }
    # Prior j is a bell over the classifiers' indices, with the grid's j-th variance.
    variances, shares = bounds.prior_variance_grid(
        jnp.arange(1, 9)[:, None], delta=DELTA, scale=2.0, resolution=2.0
    )
    priors = jnp.exp(-(jnp.linspace(0, 1, len(losses)) ** 2) / (2 * variances))
    uppers["prior_variance_grid"] = bounds.catoni_bound(
        risk, kl=finite.kl_divergence(posteriors, priors[:, None]), n=n, delta=shares, c=1.0
    )
    return {
        "pac_bayes_kl_bound": _outside(truth, kl_interval),
        "pac_bayes_split_kl_bound": _outside(truth, split_interval),
        **{name: _above(truth, bound) for name, bound in uppers.items()},
    }


def sampled_averages(problem: Problem, key: jax.Array, losses: jax.Array) -> Failures:
    """Bounds from sampled classifiers, for a posterior half adversary and half prior."""
    count, n = losses.shape
    prior = jnp.full(count, 1 / count)
    posterior = (_adversary(problem, losses) + prior) / 2
    truth = posterior @ problem.risks
    given: dict[str, Any] = {"kl": _kl(posterior), "delta": DELTA, "delta_mc": DELTA_MC}
    counts = _counts(key, losses, posterior, prior)

    def loss_fn(key: jax.Array, column: jax.Array) -> jax.Array:
        return column[jax.random.choice(key, count, p=posterior)]

    return {
        "sampled_pac_bayes_kl_bound": _above(
            truth,
            bounds.sampled_pac_bayes_kl_bound((counts[1] + counts[3]) / n, n=n, m=n, **given),
        ),
        "sampled_split_kl_bound": _above(
            truth, bounds.sampled_split_kl_bound(key, loss_fn, losses.T, problem.support, **given)
        ),
        "betting_bound, on an excess from draws": _above(
            truth - GAMMA * prior @ problem.risks,
            bounds.betting_bound(
                counts,
                [0, 1, -GAMMA, 1 - GAMMA],
                kl=given["kl"],
                n=n,
                delta=DELTA + DELTA_MC,
                draws=1,
            ),
        ),
        "bernstein_excess_bound": _above(
            truth - GAMMA * prior @ problem.risks,
            bounds.bernstein_excess_bound(counts, gamma=GAMMA, n=n, **given),
        ),
    }


def _overfitting_chain(problem: Problem, losses: jax.Array) -> jax.Array:
    """Each stage moves almost all mass to the adversary's pick on the chunks that it may see."""
    chain = [jnp.full(len(losses), 1 / len(losses))]
    for stage in range(len(problem.chunks)):
        seen = losses[:, : sum(problem.chunks[: stage + 1])]
        chain.append(0.9 * _adversary(problem, seen) + 0.1 * chain[-1])
    return jnp.stack(chain)


def _recursion_fails(problem: Problem, losses: jax.Array, posteriors: jax.Array) -> jax.Array:
    result = finite.recursive_bound(
        losses, posteriors, chunks=problem.chunks, gamma=GAMMA, delta=DELTA
    )
    return _above(posteriors @ problem.risks, jnp.stack(result))


def exact_recursion(problem: Problem, key: jax.Array, losses: jax.Array) -> Failures:
    """The finite-class recursion. A false `bound` or `tightest` at any stage is a failure."""
    del key
    trained = finite.recursive_posteriors(losses, chunks=problem.chunks, delta=DELTA)
    chains = jnp.stack([trained, _overfitting_chain(problem, losses)[1:]])
    failed = jax.vmap(lambda chain: _recursion_fails(problem, losses, chain))(chains)
    return {"finite.recursive_posteriors": failed[0], "finite.recursive_bound": failed[1]}


def sampled_recursion(problem: Problem, key: jax.Array, losses: jax.Array) -> Failures:
    """The recursion from counts of sampled classifiers."""
    chain = _overfitting_chain(problem, losses)
    starts = [sum(problem.chunks[:stage]) for stage in range(len(problem.chunks))]
    counts = [
        _counts(jax.random.fold_in(key, stage), losses[:, start:], chain[stage + 1], chain[stage])
        for stage, start in enumerate(starts)
    ]
    given: dict[str, Any] = {"delta": DELTA, "delta_mc": DELTA_MC}
    given["kl"] = finite.kl_divergence(chain[1:], chain[:-1])
    given["n"] = [losses.shape[1] - start for start in starts]
    truth = chain[1:] @ problem.risks
    return {
        "recursive_bound": _above(truth, bounds.recursive_bound(counts, gamma=GAMMA, **given)),
        "tightest_bound": _above(truth, bounds.tightest_bound(counts, **given)),
    }


def _shared_draws_fail(problem: Problem, key: jax.Array, losses: jax.Array, m: int) -> jax.Array:
    """A few classifiers from the prior, each scored on all examples, and counted as m draws."""
    drawn = jax.random.randint(key, (_SHARED_DRAWS,), 0, len(losses))
    bound = bounds.sampled_pac_bayes_kl_bound(
        losses[drawn].mean(), kl=0.0, n=losses.shape[1], m=m, delta=DELTA, delta_mc=DELTA_MC
    )
    return _above(problem.risks.mean(), bound)


def shared_draws(problem: Problem, key: jax.Array, losses: jax.Array) -> Failures:
    """Shared draws, counted once each as they must be."""
    return {"shared draws, counted once": _shared_draws_fail(problem, key, losses, _SHARED_DRAWS)}


def miscounted_draws(problem: Problem, key: jax.Array, losses: jax.Array) -> Failures:
    """Planted fault: each shared draw is counted once for every example."""
    m = _SHARED_DRAWS * losses.shape[1]
    return {
        FAULT + "shared draws counted as independent": _shared_draws_fail(problem, key, losses, m)
    }


def dropped_kl(problem: Problem, key: jax.Array, losses: jax.Array) -> Failures:
    """Planted fault: the KL term is left out."""
    del key
    posterior = _adversary(problem, losses)
    risk = finite.empirical_risk(losses, posterior)
    bound = bounds.pac_bayes_kl_bound(risk, kl=0.0, n=losses.shape[1], delta=DELTA)
    return {FAULT + "dropped KL term": _above(posterior @ problem.risks, bound)}


def leaked_prior(problem: Problem, key: jax.Array, losses: jax.Array) -> Failures:
    """Planted fault: the earlier stages, and so the last one's prior, have seen the last chunk."""
    del key
    leaked = _adversary(problem, losses[:, -problem.chunks[-1] :])
    posteriors = jnp.stack([leaked] * len(problem.chunks))
    return {
        FAULT + "prior that saw the evaluation data": _recursion_fails(problem, losses, posteriors)
    }


# Each check, with the probability of failure that its bounds allow.
VALID: dict[Check, float] = {
    exact_averages: DELTA,
    exact_recursion: DELTA,
    sampled_averages: DELTA + DELTA_MC,
    sampled_recursion: DELTA + DELTA_MC,
    shared_draws: DELTA + DELTA_MC,
}
FAULTY: dict[Check, float] = {
    dropped_kl: DELTA,
    leaked_prior: DELTA,
    miscounted_draws: DELTA + DELTA_MC,
}
