"""The example of Alquier's talk: the expected regret of picking the better of two classifiers.

Everything is an exact sum over binomial outcomes. None of the bounds here is a certificate.
"""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from absl import app
from matplotlib.figure import Figure
from scipy import special, stats

from experiments.bound_studies import output
from rpb_jax.bounds import in_expectation

BEST_RISK = 0.01
OTHER_RISK = 0.15


def compute_chance_of_wrong_pick(n: int, best: float, other: float) -> float:
    """Returns the probability that the classifier with the higher risk errs less on n examples.

    The two have the risks `best` and `other`, and err independently. A fair coin settles a tie.
    """
    errors = np.arange(n + 1)
    best_loses = stats.binom.sf(errors, n, best) + stats.binom.pmf(errors, n, best) / 2
    return float(stats.binom.pmf(errors, n, other) @ best_loses)


def compute_curves(n: np.ndarray, gap: np.ndarray) -> dict[str, np.ndarray]:
    """Returns the regret and its bounds, where the other risk is `gap` above the best."""
    n, gap = np.broadcast_arrays(n, gap)
    wrong = np.vectorize(compute_chance_of_wrong_pick)(n, BEST_RISK, BEST_RISK + gap)
    # The pick's entropy: E[KL] at the best prior, and at least the mutual information.
    entropy = special.entr(wrong) - special.xlog1py(1 - wrong, -wrong)
    # E[min of the empirical risks] ≤ min of the true risks, so a bound on the gap bounds regret.
    with jax.enable_x64(True):
        results = {
            "uniform prior": in_expectation.generalization_gap(np.log(2), n=n),
            "best prior (mutual information)": in_expectation.mutual_information_gap(entropy, n=n),
            "selection bound": in_expectation.selection_regret(classifiers=2, gap=gap, n=n),
            "exact regret": gap * wrong,
        }
    return {name: np.asarray(values) for name, values in results.items()}


def compute_results() -> dict[str, Any]:
    """Returns the curves as the sample grows, and as the gap grows at 1,000 examples."""
    sizes = np.geomspace(10, 10**5, 33).round().astype(int)
    n = np.unique(np.append(sizes, 200))
    gap = np.geomspace(1e-3, 0.9, 31)
    return {
        "n": n,
        "by_n": compute_curves(n, np.array(OTHER_RISK - BEST_RISK)),
        "gap": gap,
        "by_gap": compute_curves(np.array(1000), gap),
    }


def plot(results: dict[str, Any]) -> Figure:
    """Draws the regret and its bounds against the sample's size, and against the gap."""
    figure, (left, right) = output.make_panels(2)
    output.draw_curves(left, results["n"], results["by_n"])
    output.draw_curves(right, results["gap"], results["by_gap"])
    left.set(title="Risks 0.01 and 0.15", xlabel="examples n", ylabel="expected regret")
    right.set(title="Best risk 0.01, n = 1,000", xlabel="gap Δ between the two risks")
    for panel in left, right:
        panel.set(xscale="log", yscale="log", ylim=(1e-8, 30))
    figure.legend(*left.get_legend_handles_labels(), loc="outside lower center", ncols=4)
    return figure


def main(argv: Sequence[str]) -> None:
    if len(argv) > 1:
        raise app.UsageError("This program takes only flags.")
    results = compute_results()
    output.save("two_classifiers", results, plot(results))


if __name__ == "__main__":
    app.run(main)
