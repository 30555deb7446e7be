"""Measures how often each high-probability bound is false, where the true risk is known.

Exits with status 1 if a bound fails more often than its δ allows, or a planted fault goes unseen.
"""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np
from absl import app, flags
from scipy import stats

from experiments.bound_studies import checks, claims, output, problems, worst_cases
from experiments.bound_studies.checks import DELTA
from experiments.bound_studies.outcome import Outcome, judge_study
from rpb_jax import bounds

Side = Literal["upper", "lower", "both"]

_SAMPLES = flags.DEFINE_integer(
    "samples", 1000, "Samples of each simulated problem.", lower_bound=1
)


def run_checks(
    problem: problems.Problem, allowances: Mapping[checks.Check, float]
) -> dict[str, Outcome]:
    """Runs checks, each given with its allowed rate of failure, on every sample of the problem."""

    def check_sample(key_and_losses: tuple[jax.Array, jax.Array]) -> list[checks.Failures]:
        key, losses = key_and_losses
        return [check(problem, key, losses.astype(jnp.float32)) for check in allowances]

    @jax.jit
    def check_samples(keys: jax.Array, losses: jax.Array) -> list[checks.Failures]:
        return jax.lax.map(check_sample, (keys, losses))

    keys = jax.random.split(jax.random.key(0), len(problem.losses))
    failures_by_check = check_samples(keys, problem.losses)
    samples = len(problem.losses) if problem.probabilities is None else None
    outcomes = {}
    for failures, allowed in zip(failures_by_check, allowances.values(), strict=True):
        for name, failed in failures.items():
            rate = float(np.average(failed, weights=problem.probabilities))
            outcomes[name] = Outcome(rate, allowed, samples)
    return outcomes


def _find_worst_truth(
    bound: np.ndarray, side: Side, truths: np.ndarray, chances: np.ndarray
) -> Outcome:
    """Returns the largest probability, among the true means, that the bound is false.

    Args:
      bound: Its value on each possible sample; a pair of such arrays for both sides.
      side: The side that it bounds.
      truths: The true mean of each distribution.
      chances: The probability of each sample (columns) under each distribution (rows).
    """
    truths = truths[:, None]
    if side == "upper":
        holds = truths <= bound
    elif side == "lower":
        holds = bound <= truths
    else:
        holds = (bound[0] <= truths) & (truths <= bound[1])
    return Outcome(float((chances * ~holds).sum(-1).max()), DELTA)


def measure_single_classifier(n: int, sides: Sequence[Side]) -> dict[str, Outcome]:
    """Finds how often bounds on one mean of n losses fail, exactly, in the worst case."""
    return _measure_binary_losses(n, sides) | _measure_ternary_losses(n, sides)


def _measure_binary_losses(n: int, sides: Sequence[Side]) -> dict[str, Outcome]:
    """Finds how often the kl and binomial bounds fail on n 0-1 losses, at the worst true risk."""
    errors = np.arange(n + 1)
    outcomes = {}
    for name, bound_mean, observed in (
        ("kl_bound", bounds.kl_bound, errors / n),
        ("binomial_tail_bound", bounds.binomial_tail_bound, errors),
    ):
        for side in sides:
            bound = np.asarray(bound_mean(observed, n=n, delta=DELTA, side=side), float)
            # Failure is likeliest for a true risk just beyond one of the possible bounds.
            risks = np.append(bound - 1e-12, bound + 1e-12).clip(0, 1)
            chances = stats.binom.pmf(errors, n, risks[:, None])
            outcomes[f"{name}, {side}"] = _find_worst_truth(bound, side, risks, chances)
    return outcomes


def _measure_ternary_losses(n: int, sides: Sequence[Side]) -> dict[str, Outcome]:
    """Tries every distribution on −1, 0 and 1 whose probabilities are multiples of 1/64."""
    support = np.array([-1.0, 0.0, 1.0])
    counts = problems.list_counts(n, outcomes=3)
    samples = np.stack([np.repeat(support, row) for row in counts])
    distributions = problems.list_counts(n=64, outcomes=3) / 64
    means = distributions @ support
    chances = stats.multinomial.pmf(counts, n, distributions[:, None])
    outcomes = {}
    for side in sides:
        bound = np.asarray(bounds.split_kl_bound(samples, support, delta=DELTA, side=side))
        outcomes[f"split_kl_bound, {side}"] = _find_worst_truth(bound, side, means, chances)
    bound = np.asarray(bounds.betting_bound(counts, support, kl=0, n=n, delta=DELTA))
    outcomes["betting_bound"] = _find_worst_truth(bound, "upper", means, chances)
    return outcomes


def draw_noise_problem(samples: int) -> problems.Problem:
    """Draws data sets of 24 examples, for 2,048 classifiers that each flip a coin.

    Every true risk is ½, so all that can be learnt is overfitting.
    """
    return problems.draw_independent(
        seed=0, risks=np.full(2048, 0.5), chunks=(4, 20), samples=samples
    )


def draw_graded_problem(samples: int) -> problems.Problem:
    """Draws data sets of 1,000 examples, for 32 classifiers with risks from 0.02 to 0.9."""
    return problems.draw_independent(
        seed=1, risks=np.linspace(0.02, 0.9, 32), chunks=(250, 250, 500), samples=samples
    )


def draw_halves_problem(samples: int) -> problems.Problem:
    """Draws data sets of 200 examples, for 128 classifiers whose losses are mostly ½."""
    return problems.draw_independent(
        seed=2, risks=np.linspace(0, 0.5, 128), chunks=(100, 100), samples=samples, halves=0.8
    )


def measure_problems(samples: int) -> dict[str, dict[str, Outcome]]:
    """Returns the outcomes for each problem, the planted faults among them."""
    enumerated = problems.enumerate_samples(masses=(0.5, 0.35, 0.15), chunks=(12, 12))
    exact_checks = {checks.check_exact_averages: DELTA, checks.check_exact_recursion: DELTA}
    return {
        "one classifier": measure_single_classifier(n=30, sides=("upper", "lower", "both")),
        "enumerated": run_checks(enumerated, exact_checks),
        "noise": run_checks(draw_noise_problem(samples), checks.VALID | checks.OVERFITTING_FAULTS),
        "graded": run_checks(draw_graded_problem(samples), checks.VALID | checks.SAMPLING_FAULTS),
        "halves": run_checks(draw_halves_problem(samples), checks.VALID),
        "worst cases": worst_cases.measure_worst_cases(),
        "claims": claims.measure_claims(max(samples // 3, 1)),
    }


def main(argv: Sequence[str]) -> int:
    """Prints and stores how often each bound failed, and returns the exit status."""
    if len(argv) > 1:
        raise app.UsageError("This program takes only flags.")
    outcomes = {}
    for problem, outcomes_by_name in measure_problems(_SAMPLES.value).items():
        for name, outcome in outcomes_by_name.items():
            outcomes[f"{problem}: {name}"] = outcome
            verdict = "INVALID" if outcome.is_caught else "ok"
            print(f"{problem:15} {name:60} {outcome.rate:9.3g} of {outcome.allowed:.2f}  {verdict}")
    output.save("validity", {title: dataclasses.asdict(each) for title, each in outcomes.items()})
    return judge_study(outcomes)


if __name__ == "__main__":
    app.run(main)
