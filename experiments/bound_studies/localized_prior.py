"""Catoni's localized prior against the uniform prior and the recursion, on finite classes.

Every method pays for all that it tunes on the sample, so each curve is a mean of certificates.
"""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from absl import app, flags
from matplotlib.figure import Figure

from experiments.bound_studies import output
from rpb_jax import bounds
from rpb_jax.bounds import finite

_REPEATS = flags.DEFINE_integer("repeats", 20, "Samples for each class and size.", 1)

DELTA, CLASSIFIERS, LABEL_NOISE = 0.05, 1024, 0.1
SIZES = 128, 512, 2048, 8192
# λ/n, which is also Catoni's c, and ξ.
_RATES, _XIS = 0.5 ** np.arange(6), np.array([0.1, 0.3, 0.6])


def thresholds(key: jax.Array, n: int) -> jax.Array:
    """Losses of thresholds on a uniform input: neighbors err together."""
    x, flip = jax.random.uniform(key, (2, n))
    cuts = jnp.arange(CLASSIFIERS) / CLASSIFIERS
    losses = (x > cuts[:, None]) ^ (x > 0.5) ^ (flip < LABEL_NOISE)
    return losses.astype(float)


def needle(key: jax.Array, n: int) -> jax.Array:
    """Losses of one good classifier among coin flips."""
    risks = jnp.full(CLASSIFIERS, 0.5).at[0].set(LABEL_NOISE)
    return (jax.random.uniform(key, (CLASSIFIERS, n)) < risks[:, None]).astype(float)


@jax.jit
def certificates(losses: jax.Array) -> dict[str, jax.Array]:
    """Each method's best bound on this sample."""
    count, n = losses.shape
    posteriors = finite.gibbs_posterior(losses, inverse_temperature=n * _RATES)
    catoni = bounds.catoni_bound(
        finite.empirical_risk(losses, posteriors),
        kl=finite.kl_divergence(posteriors, jnp.ones(count)),
        n=n,
        delta=DELTA / _RATES.size,
        c=_RATES,
    )
    localized = finite.localized_bound(
        losses, posteriors, lam=n * _RATES, xi=_XIS[:, None], delta=DELTA / _RATES.size / _XIS.size
    )

    def recursion(*chunks: int) -> finite.RecursiveBounds:
        trained = finite.recursive_posteriors(losses, chunks=chunks, delta=DELTA)
        return finite.recursive_bound(losses, trained, chunks=chunks, gamma=0.5, delta=DELTA)

    recursive = recursion(n // 8, n // 8, n // 4, n // 2)
    return {
        "uniform prior, PAC-Bayes-kl": recursion(n).bound[0],
        "uniform prior, Catoni": catoni.min(),
        "localized prior": localized.min(),
        "recursion, γ = ½, last stage": recursive.bound[-1],
        "recursion, best γ and stage": recursive.tightest.min(),
    }


def run(sizes: Sequence[int], repeats: int) -> dict[str, Any]:
    results: dict[str, Any] = {"n": sizes, "repeats": repeats, "best_risk": LABEL_NOISE}
    for index, problem in enumerate([thresholds, needle]):
        by_size = []
        for n in sizes:
            draw = jax.jit(functools.partial(problem, n=n))
            keys = jax.random.split(jax.random.fold_in(jax.random.key(index), n), repeats)
            by_size.append([certificates(draw(key)) for key in keys])
        results[problem.__name__] = {
            name: [float(np.mean([run[name] for run in runs])) for runs in by_size]
            for name in by_size[0][0]
        }
    return results


def plot(results: dict[str, Any]) -> Figure:
    figure, axes = output.panels(2)
    titles = {"thresholds": "1,024 thresholds", "needle": "One good classifier in 1,024"}
    for panel, (problem, title) in zip(axes, titles.items(), strict=True):
        slack = {name: np.array(y) - results["best_risk"] for name, y in results[problem].items()}
        output.draw_curves(panel, results["n"], slack)
        panel.set(title=title, xlabel="examples n", xscale="log", yscale="log", ylim=(0.01, 1))
    axes[0].set_ylabel("mean certificate − best true risk")
    figure.legend(*axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=3)
    return figure


def main(argv: Sequence[str]) -> None:
    if len(argv) > 1:
        raise app.UsageError("This program takes only flags.")
    results = run(SIZES, _REPEATS.value)
    output.save("localized_prior", results, plot(results))


if __name__ == "__main__":
    app.run(main)
