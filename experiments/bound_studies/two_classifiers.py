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

RISKS = 0.01, 0.15


def chance_of_wrong_pick(n: int, best: float, other: float) -> float:
    """For classifiers that err independently. A tie is settled by a fair coin."""
    errors = np.arange(n + 1)
    loses = stats.binom.sf(errors, n, best) + stats.binom.pmf(errors, n, best) / 2
    return float(stats.binom.pmf(errors, n, other) @ loses)


def curves(n: np.ndarray, gap: np.ndarray) -> dict[str, np.ndarray]:
    """The regret and its bounds, when the best risk is RISKS[0] and the other is `gap` above."""
    n, gap = np.broadcast_arrays(n, gap)
    wrong = np.array(
        [chance_of_wrong_pick(size, RISKS[0], RISKS[0] + g) for size, g in zip(n, gap, strict=True)]
    )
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


def run() -> dict[str, Any]:
    n = np.unique(np.append(np.geomspace(10, 10**5, 33).round().astype(int), 200))
    gap = np.geomspace(1e-3, 0.9, 31)
    return {
        "n": n,
        "by_n": curves(n, np.array(RISKS[1] - RISKS[0])),
        "gap": gap,
        "by_gap": curves(np.array(1000), gap),
    }


def plot(results: dict[str, Any]) -> Figure:
    figure, (left, right) = output.panels(2)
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
    results = run()
    output.save("two_classifiers", results, plot(results))


if __name__ == "__main__":
    app.run(main)
