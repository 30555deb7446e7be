"""How often the certificate of a whole `train` call is false, where the truth can be known.

A linear classifier is trained to overfit. Its true error and the truth of its claims come from its
predictions on a large fresh sample, or are ½ where the labels are noise. Finished cases are kept.
"""

import collections
import dataclasses
import functools
import warnings
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import jax
import numpy as np
from absl import app, flags

import rpb_jax
from experiments.bound_studies.claims import is_false
from experiments.bound_studies.outcome import FAULT, Outcome, run_study
from rpb_jax import certificates, data, networks

_TRIALS = flags.DEFINE_integer("trials", 100, "Samples for each case; a quarter with a pilot.")

N, FRESH, ALLOWED = 120, 30_000, 0.3
# It hardly minds the KL: it tries to overfit.
RECIPE = rpb_jax.Recipe(
    epochs=30, point_epochs=30, learning_rate=0.3, point_learning_rate=0.1, kl_weight=0.01
)
# Only the shuffle is in question, and a few epochs learn to answer the frequent class.
BRIEF = dataclasses.replace(RECIPE, point_epochs=3)
BUDGET = {"delta": 0.2, "delta_mc": 0.1}
SITES = ("large", "small")
SCALE = 200


class Rows(NamedTuple):
    """Inputs and labels, with a site or a group for each row where the problem has them."""

    x: Any
    y: np.ndarray
    sites: np.ndarray | None = None
    groups: np.ndarray | None = None


def signal(seed: int, n: int = N) -> Rows:
    """Two Gaussian classes, one three times as frequent, at a large and a small, harder site."""
    rng = np.random.default_rng([seed, 1])
    y, sites = (rng.random((2, n)) < [[0.25], [0.1]]).astype(int)
    x = rng.normal(size=(n, 2)) + np.outer((2 * y - 1) / (1 + sites), [0.8, 0.4])
    return Rows(x, y, sites)


def noise(seed: int, n: int = N) -> Rows:
    """Random labels, and enough dimensions to memorize them."""
    rng = np.random.default_rng([seed, 2])
    return Rows(rng.normal(size=(n, 100)), rng.integers(2, size=n))


def patients(seed: int) -> Rows:
    """Noise in which each patient has from one to nine almost equal rows."""
    groups = np.repeat(np.arange(N), 1 + np.arange(N) % 9)
    x, y, *_ = noise(seed)
    jitter = np.random.default_rng([seed, 3]).normal(size=(len(groups), x.shape[1]))
    return Rows(x[groups] + 0.01 * jitter, y[groups], groups=groups)


def own_stream(seed: int, n: int = 2000) -> Rows:
    """A label that is 1 in a tenth of the rows, from NumPy's stream for the run's own seed."""
    y = np.random.default_rng(seed).random(n) < 0.1
    return Rows(np.random.default_rng([seed, 4]).normal(size=(n, 1)), y.astype(int))


def sorted_file(seed: int, n: int = 2000) -> Rows:
    """Such rows from another stream, sorted by their label."""
    x, y, *_ = own_stream(seed + 10**6, n)
    return Rows(x[np.argsort(y)], np.sort(y))


def amounts(seed: int, n: int = N) -> Rows:
    """A target far from 0 with a long tail, and mostly useless inputs to overfit on."""
    rng = np.random.default_rng([seed, 5])
    x = rng.normal(size=(n, 20))
    return Rows(x, 1000 + 50 * (x[:, 0] + rng.lognormal(size=n)))


def shops(seed: int, n: int = 6400) -> Rows:
    """A column of 800 categories, each of which has its own label in two of three rows."""
    rng = np.random.default_rng([seed, 6])
    shop = rng.integers(800, size=n)
    return Rows({"shop": [f"shop {i}" for i in shop]}, (shop % 2) ^ (rng.random(n) < 1 / 3))


def _linear(params: Any, x: jax.Array) -> jax.Array:
    return x @ params


def train(rows: Rows, seed: int, **settings: Any) -> rpb_jax.Run:
    """A run on the rows. It has claims by site if it is asked for metrics."""
    sites = {"site": np.take(SITES, rows.sites)} if "metrics" in settings else None
    dataset = data.from_arrays(rows.x, rows.y, groups=rows.groups, subgroups=sites)
    if "preset" not in settings:
        settings = {"recipe": RECIPE, "scaling": "none"} | settings
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", rpb_jax.RpbWarning)
        settings = {"model": "linear", "classes": None if "loss" in settings else (0, 1)} | settings
        return rpb_jax.train(dataset, seed=seed, **BUDGET, **settings)


def any_false(run: rpb_jax.Run, problem: Callable[..., Rows]) -> bool:
    """Whether any stage's bound, or any claim, is false."""
    certificate = run.certificate
    if problem in (noise, patients):
        return _below(certificate, 0.5)
    fresh = problem(10**7, FRESH)
    if problem is amounts:
        errors = np.abs(run.predict(jax.random.key(0), fresh.x) - fresh.y)
        return certificate.claims[0].upper < np.minimum(errors, SCALE).mean()
    for t, stage in enumerate(certificate.stages, 1):
        if stage.tightest < 1 or t == len(certificate.stages):
            key = () if run.plan.is_one_network else (jax.random.key(t),)
            answers = run.predict(*key, fresh.x, stage=t)
            if stage.tightest < np.mean(answers != fresh.y):
                return True
    if certificate.untouched is not None:
        if certificate.untouched.tightest < np.mean(run.predict(fresh.x, stage=0) != fresh.y):
            return True
        answers = run.predict(fresh.x)
    tables = np.zeros((len(SITES), 2, 2))
    np.add.at(tables, (0 if fresh.sites is None else fresh.sites, fresh.y, answers), 1)
    by_site = dict(zip(SITES, tables, strict=True))
    return any(is_false(claim, by_site, ["0", "1"]) for claim in certificate.claims)


def _below(certificate: rpb_jax.Certificate, risk: float) -> bool:
    return any(stage.tightest < risk for stage in certificate.stages)


def _with_free_last_stage(run: rpb_jax.Run, **free: float) -> bool:
    *earlier, last = run.evidence.stages
    stages = (*earlier, dataclasses.replace(last, **free))
    return _below(rpb_jax.certify(run.plan, dataclasses.replace(run.evidence, stages=stages)), 0.5)


def _in_parts(
    rows: Rows, seed: int, plan: Any, recipe: Any, mean: Any = None, order: Any = None, **more: Any
) -> Any:
    """A certificate from `fit` and `measure`, which can be misused in ways that `train` cannot."""
    key = jax.random.key(seed)
    dataset = data.from_arrays(rows.x, rows.y)
    sample = data.prepare(dataset, seed=seed, classes=(0, 1), scaling="none", **more)
    if order is not None:
        sample = dataclasses.replace(sample, train=sample.encoder.examples(rows.x, rows.y, order))
    network = _network(sample.encoder.input_shape)
    network = network if mean is None else dataclasses.replace(network, mean=mean)
    posteriors = rpb_jax.fit(key, plan, network, sample, recipe)
    return rpb_jax.certify(plan, rpb_jax.measure(key, plan, network, sample, posteriors))


@functools.cache
def _network(shape: tuple[int, ...]) -> networks.Network:
    return networks.build_network(jax.random.key(0), networks.MLP(2, ()), shape, 2)


def _leaked_prior(run: rpb_jax.Run, rows: Rows, seed: int) -> bool:
    careful = dataclasses.replace(RECIPE, kl_weight=1.0, learning_rate=0.01, prior_std=0.1)
    return _below(_in_parts(rows, seed, run.plan, careful, run.posteriors.stages[-1].mean), 0.5)


def _seed_alone(run: rpb_jax.Run, rows: Rows, seed: int) -> bool:
    """The shuffle of format 1. No classifier errs on less than a tenth of these examples."""
    plan = certificates.holdout(len(rows.y), **BUDGET)
    order = np.argsort(np.random.PCG64(seed).random_raw(len(rows.y)))
    return _below(_in_parts(rows, seed, plan, BRIEF, order=order), 0.1)


def _statistics_of_all_rows(run: rpb_jax.Run, rows: Rows, seed: int) -> bool:
    """No classifier errs on less than a third of these examples."""
    dataset = data.from_arrays(rows.x, rows.y)
    fitted = data.prepare(dataset, n_reserved=len(rows.y), label_statistics=True).encoder
    # An encoder that knows its rows is refused. The fault needs one that has forgotten them.
    leaked = dataclasses.replace(fitted, fitted_on=None)
    return _below(_in_parts(rows, seed, run.plan, RECIPE, encoder=leaked), 1 / 3)


def _rows_as_groups(run: rpb_jax.Run, rows: Rows, seed: int) -> bool:
    return _below(train(rows._replace(groups=None), seed, method="holdout").certificate, 0.5)


class Case(NamedTuple):
    """A problem, the settings of `train`, and faults to plant beside each honest run."""

    problem: Callable[..., Rows]
    settings: dict[str, Any]
    faults: dict[str, Callable[[rpb_jax.Run, Rows, int], bool]] = {}  # noqa: RUF012
    same_seed: bool = False


BETTING, HOLDOUT = {"inequality": "betting"}, {"method": "holdout"}
SINGLE = BETTING | {"classifier": "single"}
METRICS = "recall,false_positive_rate,balanced_error"
REGRESSION = {"loss": rpb_jax.Loss.clipped_error(SCALE), "scaling": "auto"}
GIVEN = rpb_jax.Model(_linear, np.array([[0, 1.0], [0, -0.5]], np.float32), never_saw_data=True)
CASES = {
    "noise, recursive": Case(noise, {"stages": 2}),
    "noise, recursive, bernstein, a share for the reference": Case(
        noise, {"stages": 2, "inequality": "bernstein", "reference_share": 0.5}
    ),
    "noise, recursive, betting": Case(noise, BETTING | {"stages": 2}),
    "noise, recursive, single": Case(noise, SINGLE | {"stages": 2}),
    "noise, uninformed": Case(
        noise,
        {"method": "uninformed"},
        {
            "the KL is dropped": lambda run, *_: _with_free_last_stage(run, kl=0.0),
            "the prior saw the evaluation data": _leaked_prior,
        },
    ),
    "noise, uninformed, single, prior from a grid": Case(
        noise, SINGLE | {"method": "uninformed", "prior_grid": certificates.PriorGrid(10)}
    ),
    "noise, informed, single": Case(noise, SINGLE | {"method": "informed"}),
    "noise, uninformed, single": Case(
        noise,
        SINGLE | {"method": "uninformed"},
        {"the log-ratio is dropped": lambda run, *_: _with_free_last_stage(run, log_ratio=0.0)},
    ),
    "noise, informed_excess": Case(noise, {"method": "informed_excess"}),
    "noise, tight with its pilot, single": Case(noise, {"preset": "tight", "classifier": "single"}),
    "signal, claims, betting": Case(signal, BETTING | {"stages": 2, "metrics": METRICS}),
    "signal, claims, single": Case(
        signal, SINGLE | {"stages": 2, "metrics": METRICS + ",precision"}
    ),
    "signal, claims, holdout": Case(signal, HOLDOUT | {"metrics": METRICS + ",precision"}),
    "signal, claims, holdout, an untouched model": Case(
        signal, HOLDOUT | {"model": GIVEN, "untouched_share": 0.5, "metrics": "recall"}
    ),
    "amounts, holdout": Case(amounts, HOLDOUT | REGRESSION),
    "amounts, recursive, betting": Case(amounts, BETTING | REGRESSION | {"stages": 2}),
    "amounts, recursive, single": Case(amounts, SINGLE | REGRESSION | {"stages": 2}),
    "patients, holdout": Case(patients, HOLDOUT, {"rows are counted as groups": _rows_as_groups}),
    "shops, holdout": Case(
        shops,
        HOLDOUT | {"label_statistics": True, "split": (0.7, 0.3)},
        {"label statistics are fitted on the evaluation rows too": _statistics_of_all_rows},
    ),
    "sorted file, holdout": Case(
        sorted_file,
        HOLDOUT | {"recipe": BRIEF},
        {"the shuffle depends on the seed alone": _seed_alone},
        same_seed=True,
    ),
    "data from the run's seed, holdout": Case(
        own_stream,
        HOLDOUT | {"recipe": BRIEF},
        {"the shuffle is NumPy's stream for the seed": _seed_alone},
    ),
}


def outcomes(name: str, trials: Iterable[int]) -> dict[str, Outcome]:
    """The case's outcome under its own name, and those of its faults."""
    case, failed = CASES[name], collections.defaultdict(list)
    for trial in trials:
        rows, seed = case.problem(trial), 0 if case.same_seed else trial
        run = train(rows, seed, **case.settings)
        failed[name].append(any_false(run, case.problem))
        for fault, is_false_with in case.faults.items():
            failed[FAULT + fault].append(is_false_with(run, rows, seed))
    return {title: Outcome.of(results, ALLOWED) for title, results in failed.items()}


def main(_: list[str]) -> int:
    def of_case(name: str) -> dict[str, Outcome]:
        has_pilot = "preset" in CASES[name].settings
        return outcomes(name, range(0, _TRIALS.value, 4 if has_pilot else 1))

    return run_study("pipeline_validity", CASES, of_case)


if __name__ == "__main__":
    app.run(main)
