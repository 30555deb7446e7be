"""Split-kl against kl and the Bernstein bounds, as the variance of a loss in {−1, 0, 1} changes.

Such a loss is the difference of two classifiers' errors. The bounds are computed from the stated
empirical frequencies, so nothing is random.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from absl import app
from matplotlib.figure import Figure

from experiments.bound_studies import output
from rpb_jax import bounds

N = 10_000
KL = 10.0
DELTA = 0.05
# The share of the non-zero losses that are +1.
PANELS = {"as often −1 as +1": 0.5, "never +1": 0.0}


def compute_widths(nonzero: np.ndarray, positive_share: float) -> dict[str, np.ndarray]:
    """Returns each bound less the empirical mean, when a fraction `nonzero` of the losses is ±1."""
    plus = nonzero * positive_share
    minus = nonzero * (1 - positive_share)
    mean = plus - minus
    variance = (nonzero - mean**2) * N / (N - 1)
    tails = np.stack([1 - minus, plus], -1)
    terms: dict[str, Any] = {"kl": KL, "n": N, "delta": DELTA}

    # These two need a loss in [0, 1], so they bound (loss + 1) / 2.
    rescaled_mean = (mean + 1) / 2
    rescaled_kl = bounds.pac_bayes_kl_bound(rescaled_mean, **terms)
    rescaled_bernstein = bounds.empirical_bernstein_bound(rescaled_mean, variance / 4, **terms)
    uppers = {
        "kl": 2 * rescaled_kl - 1,
        "split-kl": bounds.pac_bayes_split_kl_bound(tails, [-1, 0, 1], **terms),
        "empirical Bernstein": 2 * rescaled_bernstein - 1,
        "unexpected Bernstein": bounds.unexpected_bernstein_bound(mean, nonzero, **terms),
    }
    return {name: np.asarray(upper) - mean for name, upper in uppers.items()}


def compute_results() -> dict[str, Any]:
    """Returns the widths for each panel, as the fraction of non-zero losses grows."""
    nonzero = np.geomspace(1e-4, 1, 41)
    results = {title: compute_widths(nonzero, share) for title, share in PANELS.items()}
    return {"n": N, "kl": KL, "delta": DELTA, "nonzero": nonzero, **results}


def plot(results: dict[str, Any]) -> Figure:
    """Draws each bound's width against the fraction of losses that are not 0."""
    figure, axes = output.make_panels(len(PANELS))
    for panel, title in zip(axes, PANELS, strict=True):
        output.draw_curves(panel, results["nonzero"], results[title])
        panel.set(title=f"The loss is {title}", xlabel="fraction of losses that are not 0")
        panel.set(xscale="log", yscale="log", ylim=(1e-3, 0.1))
    axes[0].set_ylabel("bound − empirical mean")
    figure.legend(*axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=4)
    return figure


def main(argv: Sequence[str]) -> None:
    if len(argv) > 1:
        raise app.UsageError("This program takes only flags.")
    results = compute_results()
    output.save("variance", results, plot(results))


if __name__ == "__main__":
    app.run(main)
