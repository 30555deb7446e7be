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

DELTA = 0.05
CLASSIFIERS = 1024
LABEL_NOISE = 0.1
SIZES = (128, 512, 2048, 8192)
# The grids that the methods choose from. A rate is λ/n, which is also Catoni's c.
_RATES = 0.5 ** np.arange(6)
_XIS = np.array([0.1, 0.3, 0.6])


def draw_threshold_losses(key: jax.Array, n: int) -> jax.Array:
    """Draws the losses of thresholds on n uniform inputs. Neighboring thresholds err together."""
    x, coins = jax.random.uniform(key, (2, n))
    labels = (x > 0.5) ^ (coins < LABEL_NOISE)
    thresholds = jnp.arange(CLASSIFIERS) / CLASSIFIERS
    answers = x > thresholds[:, None]
    return (answers != labels).astype(float)


def draw_needle_losses(key: jax.Array, n: int) -> jax.Array:
    """Draws the losses on n examples of one good classifier among many that flip coins."""
    risks = jnp.full(CLASSIFIERS, 0.5).at[0].set(LABEL_NOISE)
    return (jax.random.uniform(key, (CLASSIFIERS, n)) < risks[:, None]).astype(float)


PROBLEMS = {"thresholds": draw_threshold_losses, "needle": draw_needle_losses}


@jax.jit
def certify_by_each_method(losses: jax.Array) -> dict[str, jax.Array]:
    """Returns each method's best bound on a sample of losses, shaped (classifiers, examples)."""
    classifiers, n = losses.shape
    posteriors = finite.gibbs_posterior(losses, inverse_temperature=n * _RATES)
    catoni = bounds.catoni_bound(
        finite.empirical_risk(losses, posteriors),
        kl=finite.kl_divergence(posteriors, jnp.ones(classifiers)),
        n=n,
        delta=DELTA / _RATES.size,
        c=_RATES,
    )
    localized = finite.localized_bound(
        losses, posteriors, lam=n * _RATES, xi=_XIS[:, None], delta=DELTA / _RATES.size / _XIS.size
    )

    def recurse(*chunks: int) -> finite.RecursiveBounds:
        trained = finite.recursive_posteriors(losses, chunks=chunks, delta=DELTA)
        return finite.recursive_bound(losses, trained, chunks=chunks, gamma=0.5, delta=DELTA)

    one_stage = recurse(n)
    four_stages = recurse(n // 8, n // 8, n // 4, n // 2)
    return {
        "uniform prior, PAC-Bayes-kl": one_stage.bound[0],
        "uniform prior, Catoni": catoni.min(),
        "localized prior": localized.min(),
        "recursion, γ = ½, last stage": four_stages.bound[-1],
        "recursion, best γ and stage": four_stages.tightest.min(),
    }


def compute_results(sizes: Sequence[int], repeats: int) -> dict[str, Any]:
    """Returns, for each problem and method, the mean certificate at each size of sample."""
    results: dict[str, Any] = {"n": sizes, "repeats": repeats, "best_risk": LABEL_NOISE}
    for index, (problem, draw_losses) in enumerate(PROBLEMS.items()):
        curves: dict[str, list[float]] = {}
        for n in sizes:
            draw = jax.jit(functools.partial(draw_losses, n=n))
            keys = jax.random.split(jax.random.fold_in(jax.random.key(index), n), repeats)
            samples = [certify_by_each_method(draw(key)) for key in keys]
            for method in samples[0]:
                mean = float(np.mean([sample[method] for sample in samples]))
                curves.setdefault(method, []).append(mean)
        results[problem] = curves
    return results


def plot(results: dict[str, Any]) -> Figure:
    """Draws how far each method's certificate is above the best true risk."""
    figure, axes = output.make_panels(2)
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
    results = compute_results(SIZES, _REPEATS.value)
    output.save("localized_prior", results, plot(results))


if __name__ == "__main__":
    app.run(main)
