"""Measures how often each high-probability bound is false, where the true risk is known.

Exits with status 1 if a bound fails more often than its δ allows, or a planted fault goes unseen.
"""

import dataclasses
import itertools
from collections.abc import Mapping, Sequence
from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np
from absl import app, flags
from scipy import stats

from experiments.bound_studies import checks, claims, output, problems, worst_cases
from experiments.bound_studies.outcome import FAULT, Outcome
from rpb_jax import bounds

Side = Literal["upper", "lower", "both"]

_SAMPLES = flags.DEFINE_integer("samples", 1000, "Samples of each simulated problem.", 1)


def measure(
    problem: problems.Problem, allowances: Mapping[checks.Check, float]
) -> dict[str, Outcome]:
    """Runs the checks on every sample of the problem."""
    samples = len(problem.losses)

    def run_checks(item: tuple[jax.Array, jax.Array]) -> list[checks.Failures]:
        key, losses = item
        return [check(problem, key, losses.astype(jnp.float32)) for check in allowances]

    keys = jax.random.split(jax.random.key(0), samples)
    failures = jax.jit(lambda *items: jax.lax.map(run_checks, items))(keys, problem.losses)
    return {
        name: Outcome(
            rate=float(np.average(failed, weights=problem.probabilities)),
            allowed=allowed,
            samples=samples if problem.probabilities is None else None,
        )
        for group, allowed in zip(failures, allowances.values(), strict=True)
        for name, failed in group.items()
    }


def _worst(bound: np.ndarray, side: Side, truths: np.ndarray, chances: np.ndarray) -> Outcome:
    """The largest failure probability, given each sample's chance (columns) under each truth."""
    low = bound[0] if side == "both" else bound if side == "lower" else -np.inf
    high = bound[1] if side == "both" else bound if side == "upper" else np.inf
    holds = (low <= truths[:, None]) & (truths[:, None] <= high)
    return Outcome(float((chances * ~holds).sum(-1).max()), checks.DELTA)


def single_classifier(n: int, sides: Sequence[Side]) -> dict[str, Outcome]:
    """Bounds on one mean: exact failure probabilities at the worst of many distributions."""
    errors = np.arange(n + 1)
    outcomes = {}
    for name, side in itertools.product(("kl_bound", "binomial_tail_bound"), sides):
        observed = errors / n if name == "kl_bound" else errors
        bound = getattr(bounds, name)(observed, n=n, delta=checks.DELTA, side=side)
        bound = np.asarray(bound, float)
        # Failure is likeliest for a true risk just beyond one of the possible bounds.
        risks = np.append(bound - 1e-12, bound + 1e-12).clip(0, 1)
        outcomes[f"{name}, {side}"] = _worst(
            bound, side, risks, stats.binom.pmf(errors, n, risks[:, None])
        )

    support, counts = np.array([-1.0, 0.0, 1.0]), problems.all_counts(n, 3)
    values = np.stack([np.repeat(support, row) for row in counts])
    laws = problems.all_counts(64, 3) / 64
    chances = stats.multinomial.pmf(counts, n, laws[:, None])
    for side in sides:
        bound = np.asarray(bounds.split_kl_bound(values, support, delta=checks.DELTA, side=side))
        outcomes[f"split_kl_bound, {side}"] = _worst(bound, side, laws @ support, chances)
    bound = np.asarray(bounds.betting_bound(counts, support, kl=0, n=n, delta=checks.DELTA))
    outcomes["betting_bound"] = _worst(bound, "upper", laws @ support, chances)
    return outcomes


def noise_problem(samples: int) -> problems.Problem:
    """2,048 coin-flipping classifiers and 24 examples: all that can be learnt is overfitting."""
    return problems.independent(0, np.full(2048, 0.5), (4, 20), samples)


def graded_problem(samples: int) -> problems.Problem:
    """32 classifiers with risks from 0.02 to 0.9, and 1,000 examples."""
    return problems.independent(1, np.linspace(0.02, 0.9, 32), (250, 250, 500), samples)


def run(samples: int) -> dict[str, dict[str, Outcome]]:
    """The outcomes for each problem, the planted faults among them."""
    noise, graded = noise_problem(samples), graded_problem(samples)
    halves = problems.independent(2, np.linspace(0, 0.5, 128), (100, 100), samples, halves=0.8)
    faults = dict(checks.FAULTY)
    miscounting: checks.Check = checks.miscounted_draws
    miscounted = {miscounting: faults.pop(miscounting)}
    return {
        "one classifier": single_classifier(30, ("upper", "lower", "both")),
        "enumerated": measure(
            problems.enumerated((0.5, 0.35, 0.15), (12, 12)),
            {
                check: checks.VALID[check]
                for check in (checks.exact_averages, checks.exact_recursion)
            },
        ),
        "noise": measure(noise, checks.VALID | faults),
        "graded": measure(graded, checks.VALID | miscounted),
        "halves": measure(halves, checks.VALID),
        "worst cases": worst_cases.run(),
        "claims": claims.run(max(samples // 3, 1)),
    }


def main(argv: Sequence[str]) -> int:
    if len(argv) > 1:
        raise app.UsageError("This program takes only flags.")
    results, surprises = {}, 0
    for problem, outcomes in run(_SAMPLES.value).items():
        for name, outcome in outcomes.items():
            results[f"{problem}: {name}"] = dataclasses.asdict(outcome)
            surprises += outcome.is_caught != name.startswith(FAULT)
            verdict = "INVALID" if outcome.is_caught else "ok"
            print(f"{problem:15} {name:60} {outcome.rate:9.3g} of {outcome.allowed:.2f}  {verdict}")
    output.save("validity", results)
    return int(surprises > 0)


if __name__ == "__main__":
    app.run(main)
