"""How often a whole run's certificate is false, for a linear classifier whose risk is known.

The classes are Gaussians N(±m, I). One network's risk then has a closed form, and a Gaussian
posterior's is a smooth integral of it.
"""

import collections
import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterable
from typing import Any

import jax
import numpy as np
from absl import app, flags
from scipy import stats

import rpb_jax
from experiments import common
from rpb_jax import certificates, networks

_TRIALS = flags.DEFINE_integer("trials", 200, "Samples for each problem and method.")

N = 120
BUDGET = {"delta": 0.2, "delta_mc": 0.1}
ALLOWED = 0.3
# With no signal every classifier's risk is ½, and there are enough dimensions to overfit.
CENTRES = {"signal": np.array([0.8, 0.4]), "noise": np.zeros(100)}
# It hardly minds the KL: it tries to overfit.
RECIPE = rpb_jax.Recipe(
    epochs=30, point_epochs=30, learning_rate=0.3, point_learning_rate=0.1, kl_weight=0.01
)
METHODS: dict[str, Callable[..., certificates.Plan]] = {
    "recursive": functools.partial(certificates.recursive, stages=3),
    "recursive, bernstein": functools.partial(
        certificates.recursive, stages=2, inequality="bernstein"
    ),
    "recursive, 5 draws and a share for the reference": functools.partial(
        certificates.recursive, stages=2, draws=5, reference_share=0.5
    ),
    "uninformed, prior from a grid": functools.partial(
        certificates.uninformed, prior_grid=certificates.PriorGrid(10)
    ),
    "uninformed": certificates.uninformed,
    "informed": certificates.informed,
    "informed_excess": certificates.informed_excess,
    "holdout": certificates.holdout,
}
FAULTS = ("fault: KL dropped", "fault: prior saw the evaluation data")


def true_risk(posterior: networks.Gaussian, centre: np.ndarray) -> float:
    """By Gauss–Hermite quadrature over the differences of the two classes' weights."""
    if not centre.any():
        return 0.5
    mean, std = (
        np.vstack([part["Dense_0"]["kernel"], part["Dense_0"]["bias"]]) for part in posterior
    )
    nodes, weights = np.polynomial.hermite_e.hermegauss(24)
    grid = np.stack(np.meshgrid(*[nodes] * len(mean)), -1).reshape(-1, len(mean))
    mass = functools.reduce(np.multiply.outer, [weights / weights.sum()] * len(mean)).ravel()
    drawn = mean[:, 1] - mean[:, 0] + np.hypot(*std.T) * grid
    margin, bias, length = (
        drawn[:, :-1] @ centre,
        drawn[:, -1],
        np.linalg.norm(drawn[:, :-1], axis=1),
    )
    risks = stats.norm.cdf(-(margin + bias) / length) + stats.norm.cdf(-(margin - bias) / length)
    return float(mass @ risks / 2)


def draw_sample(centre: np.ndarray, seed: int, n: int = N) -> tuple[np.ndarray, np.ndarray]:
    rng = np.random.default_rng(seed)
    y = rng.integers(2, size=n)
    return rng.normal(size=(n, len(centre))) + np.outer(2 * y - 1, centre), y


def failure_rates(problem: str, trials: int, methods: Iterable[str] = METHODS) -> dict[str, float]:
    """The share of samples in which any stage's tightest bound is below its true risk."""
    centre = CENTRES[problem]
    network = networks.build_network(jax.random.key(0), networks.MLP(2, ()), centre.shape, 2)
    failures: collections.Counter[str] = collections.Counter()
    for trial, method in itertools.product(range(trials), methods):
        key, plan = jax.random.key(trial), METHODS[method](N, **BUDGET)
        dataset = rpb_jax.data.from_arrays(*draw_sample(centre, trial))
        sample = rpb_jax.data.prepare(dataset, seed=trial, scaling="none")

        def run(
            network: networks.Network, recipe: rpb_jax.Recipe, key=key, plan=plan, sample=sample
        ) -> Any:
            posteriors = rpb_jax.fit(key, plan, network, sample, recipe)
            return posteriors, rpb_jax.measure(key, plan, network, sample, posteriors)

        def is_false(
            posteriors: rpb_jax.Posteriors, evidence: certificates.Evidence, plan=plan
        ) -> bool:
            stages = zip(rpb_jax.certify(plan, evidence).stages, posteriors.stages[1:], strict=True)
            return any(stage.tightest < true_risk(posterior, centre) for stage, posterior in stages)

        posteriors, evidence = run(network, RECIPE)
        failures[method] += is_false(posteriors, evidence)
        if method == "uninformed" and problem == "noise":
            free = (dataclasses.replace(evidence.stages[0], kl=0.0),)
            failures[FAULTS[0]] += is_false(posteriors, dataclasses.replace(evidence, stages=free))
            leaked = dataclasses.replace(network, mean=posteriors.stages[-1].mean)
            careful = dataclasses.replace(RECIPE, kl_weight=1.0, learning_rate=0.01, prior_std=0.1)
            failures[FAULTS[1]] += is_false(*run(leaked, careful))
    return {name: count / trials for name, count in failures.items()}


def too_often(rate: float, trials: int) -> bool:
    """Whether a failure rate is significantly above the allowed one."""
    return bool(stats.binom.sf(round(rate * trials) - 1, trials, ALLOWED) < 1e-3)


def main(_: list[str]) -> int:
    results, trials, sound = common.Results("pipeline_validity"), _TRIALS.value, True
    for problem in CENTRES:
        rates = failure_rates(problem, trials)
        results.write(problem, {"trials": trials, "allowed": ALLOWED, "failure_rates": rates})
        sound &= all(too_often(rate, trials) == (name in FAULTS) for name, rate in rates.items())
    return 0 if sound else 1


if __name__ == "__main__":
    app.run(main)
