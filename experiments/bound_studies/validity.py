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

from experiments.bound_studies import checks, output, problems
from rpb_jax import bounds

Side = Literal["upper", "lower", "both"]

_SAMPLES = flags.DEFINE_integer("samples", 1000, "Samples of each simulated problem.", 1)


@dataclasses.dataclass(frozen=True)
class Outcome:
    """How often a bound failed. `samples` is None where all samples were enumerated."""

    rate: float
    allowed: float
    samples: int | None = None

    @property
    def is_caught(self) -> bool:
        """Whether the rate is above what is allowed, by more than chance explains at 0.1%."""
        if self.samples is None:
            return self.rate > self.allowed
        failures = round(self.rate * self.samples)
        return bool(stats.binom.sf(failures - 1, self.samples, self.allowed) < 1e-3)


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
    coins: dict[str, Side] = {f"kl_bound, {side}": side for side in sides}
    coins["binomial_tail_bound"] = "upper"
    outcomes = {}
    for name, side in coins.items():
        if name == "binomial_tail_bound":
            bound = np.asarray(bounds.binomial_tail_bound(errors, n=n, delta=checks.DELTA), float)
        else:
            bound = np.asarray(
                bounds.kl_bound(errors / n, n=n, delta=checks.DELTA, side=side), float
            )
        # Failure is likeliest for a true risk just beyond one of the possible bounds.
        risks = np.append(bound - 1e-12, bound + 1e-12).clip(0, 1)
        outcomes[name] = _worst(bound, side, risks, stats.binom.pmf(errors, n, risks[:, None]))

    support, counts = np.array([-1.0, 0.0, 1.0]), problems.all_counts(n, 3)
    values = np.stack([np.repeat(support, row) for row in counts])
    laws = problems.all_counts(64, 3) / 64
    chances = stats.multinomial.pmf(counts, n, laws[:, None])
    for side in sides:
        bound = np.asarray(bounds.split_kl_bound(values, support, delta=checks.DELTA, side=side))
        outcomes[f"split_kl_bound, {side}"] = _worst(bound, side, laws @ support, chances)
    return outcomes


def noise_problem(samples: int) -> problems.Problem:
    """2,048 coin-flipping classifiers and 24 examples: all that can be learnt is overfitting."""
    return problems.independent(0, np.full(2048, 0.5), (4, 20), samples)


def graded_problem(samples: int) -> problems.Problem:
    """32 classifiers with risks from 0.02 to 0.9, and 1,000 examples."""
    return problems.independent(1, np.linspace(0.02, 0.9, 32), (250, 250, 500), samples)


def run(samples: int) -> dict[str, dict[str, Outcome]]:
    """The outcomes for each problem, and under "planted faults" those that must be caught."""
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
        "noise": measure(noise, checks.VALID),
        "graded": measure(graded, checks.VALID),
        "halves": measure(halves, checks.VALID),
        "planted faults": measure(noise, faults) | measure(graded, miscounted),
    }


def main(argv: Sequence[str]) -> int:
    if len(argv) > 1:
        raise app.UsageError("This program takes only flags.")
    results, surprises = {}, 0
    for problem, outcomes in run(_SAMPLES.value).items():
        for name, outcome in outcomes.items():
            results[f"{problem}: {name}"] = dataclasses.asdict(outcome)
            surprises += outcome.is_caught != (problem == "planted faults")
            verdict = "INVALID" if outcome.is_caught else "ok"
            print(f"{problem:15} {name:37} {outcome.rate:9.3g} of {outcome.allowed:.2f}  {verdict}")
    output.save("validity", results)
    return int(surprises > 0)


if __name__ == "__main__":
    app.run(main)
