"""How often the certificate of a whole `train` call is false, where the truth can be known.

A linear classifier is trained to overfit. Its true error and the truth of its claims come from its
predictions on a large fresh sample, or are ½ where the labels are noise. Finished cases are kept.
"""

import dataclasses
import functools
import warnings
from collections.abc import Callable, Iterable
from typing import Any

import jax
import numpy as np
from absl import app, flags

import rpb_jax
from experiments import pipeline_problems as problems
from experiments.bound_studies.claims import is_claim_false
from experiments.bound_studies.outcome import Outcome, Trial, run_study, tally_trials
from experiments.pipeline_problems import SITES, Rows
from rpb_jax import certificates, data, networks

_TRIALS = flags.DEFINE_integer("trials", 100, "Samples for each case; a quarter with a pilot.")

BUDGET = {"delta": 0.2, "delta_mc": 0.1}
ALLOWED = 0.3
FRESH_ROWS = 30_000
FRESH_SEED = 10**7
NOISE_RISK = 0.5
REGRESSION_SCALE = 200
# It hardly minds the KL: it tries to overfit.
RECIPE = rpb_jax.Recipe(
    epochs=30, point_epochs=30, learning_rate=0.3, point_learning_rate=0.1, kl_weight=0.01
)
# Only the shuffle is in question, and a few epochs learn to answer the frequent class.
BRIEF_RECIPE = dataclasses.replace(RECIPE, point_epochs=3)

# Given an honest run, its rows and its seed, it certifies again with a mistake, and says whether
# that certificate is false.
Fault = Callable[[rpb_jax.Run, Rows, int], bool]


def train(rows: Rows, seed: int, **settings: Any) -> rpb_jax.Run:
    """Trains a run on the rows. It has claims by site if the settings ask for metrics."""
    sites = {"site": np.take(SITES, rows.sites)} if "metrics" in settings else None
    dataset = data.from_arrays(rows.x, rows.y, groups=rows.groups, subgroups=sites)
    is_regression = "loss" in settings
    defaults: dict[str, Any] = {"model": "linear", "classes": None if is_regression else (0, 1)}
    if "preset" not in settings:
        defaults |= {"recipe": RECIPE, "scaling": "none"}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", rpb_jax.RpbWarning)
        return rpb_jax.train(dataset, seed=seed, **BUDGET, **(defaults | settings))


def is_run_false(run: rpb_jax.Run, draw_rows: Callable[..., Rows]) -> bool:
    """Whether any bound or claim is false, for a run on a sample of this problem."""
    if draw_rows in (problems.draw_noise, problems.draw_patients):
        return _has_bound_below(run.certificate, NOISE_RISK)
    fresh = draw_rows(FRESH_SEED, FRESH_ROWS)
    if draw_rows is problems.draw_amounts:
        errors = np.abs(run.predict(jax.random.key(0), fresh.x) - fresh.y)
        return run.certificate.claims[0].upper < np.minimum(errors, REGRESSION_SCALE).mean()
    return _is_classifier_false(run, fresh)


def _is_classifier_false(run: rpb_jax.Run, fresh: Rows) -> bool:
    """Holds each stage's bound, that of an untouched model, and every claim against fresh rows."""
    certificate = run.certificate
    last_stage = len(certificate.stages)

    @functools.cache
    def predict(stage: int) -> np.ndarray:
        if run.plan.is_one_network:
            return run.predict(fresh.x, stage=stage)
        return run.predict(jax.random.key(stage), fresh.x, stage=stage)

    bounds = {t: stage.tightest for t, stage in enumerate(certificate.stages, 1)}
    if certificate.untouched is not None:
        bounds[0] = certificate.untouched.tightest
    # A bound of 1 cannot be false, and needs no predictions.
    if any(bound < 1 and bound < np.mean(predict(t) != fresh.y) for t, bound in bounds.items()):
        return True

    # The claims are about the last stage, unless the untouched model may serve in its place.
    answers = predict(last_stage) if certificate.untouched is None else run.predict(fresh.x)
    sites = 0 if fresh.sites is None else fresh.sites
    tables = np.zeros((len(SITES), 2, 2))
    np.add.at(tables, (sites, fresh.y, answers), 1)
    tables_by_site = dict(zip(SITES, tables, strict=True))
    return any(is_claim_false(claim, tables_by_site, ["0", "1"]) for claim in certificate.claims)


def _has_bound_below(certificate: rpb_jax.Certificate, risk: float) -> bool:
    return any(stage.tightest < risk for stage in certificate.stages)


def _prepare(rows: Rows, seed: int, encoder: data.Encoder | None = None) -> data.Sample:
    dataset = data.from_arrays(rows.x, rows.y)
    return data.prepare(dataset, seed=seed, classes=(0, 1), scaling="none", encoder=encoder)


@functools.cache
def _build_linear_network(input_shape: tuple[int, ...]) -> networks.Network:
    return networks.build_network(
        jax.random.key(0), networks.MLP(num_classes=2, hidden=()), input_shape, num_classes=2
    )


def _certify_in_steps(
    sample: data.Sample,
    seed: int,
    plan: certificates.Plan,
    recipe: rpb_jax.Recipe,
    prior_mean: Any = None,
) -> rpb_jax.Certificate:
    """Certifies with `fit` and `measure`, which can be misused in ways that `train` cannot."""
    key = jax.random.key(seed)
    network = _build_linear_network(sample.encoder.input_shape)
    if prior_mean is not None:
        network = dataclasses.replace(network, mean=prior_mean)
    posteriors = rpb_jax.fit(key, plan, network, sample, recipe)
    return rpb_jax.certify(plan, rpb_jax.measure(key, plan, network, sample, posteriors))


def _is_false_with_zero(field: str, run: rpb_jax.Run, rows: Rows, seed: int) -> bool:
    """Plants a fault in a run on noise: this field of the last stage's evidence is set to 0."""
    del rows, seed
    *earlier, last = run.evidence.stages
    last = dataclasses.replace(last, **{field: 0.0})
    evidence = dataclasses.replace(run.evidence, stages=(*earlier, last))
    return _has_bound_below(rpb_jax.certify(run.plan, evidence), NOISE_RISK)


def _is_false_with_leaked_prior(run: rpb_jax.Run, rows: Rows, seed: int) -> bool:
    """Plants a fault: the prior's mean is that of a posterior that memorized the same noise."""
    careful = dataclasses.replace(RECIPE, kl_weight=1.0, learning_rate=0.01, prior_std=0.1)
    memorized = run.posteriors.stages[-1].mean
    certificate = _certify_in_steps(_prepare(rows, seed), seed, run.plan, careful, memorized)
    return _has_bound_below(certificate, NOISE_RISK)


def _is_false_with_seed_shuffle(run: rpb_jax.Run, rows: Rows, seed: int) -> bool:
    """Plants a fault: the shuffle depends on the seed alone, as it did in format 1."""
    del run
    order = np.argsort(np.random.PCG64(seed).random_raw(len(rows.y)))
    sample = _prepare(rows, seed)
    sample = dataclasses.replace(sample, train=sample.encoder.examples(rows.x, rows.y, order))
    plan = certificates.holdout(len(rows.y), **BUDGET)
    least_risk = 0.1  # A tenth of the labels are 1, whatever the input.
    return _has_bound_below(_certify_in_steps(sample, seed, plan, BRIEF_RECIPE), least_risk)


def _is_false_with_label_leak(run: rpb_jax.Run, rows: Rows, seed: int) -> bool:
    """Plants a fault: the label statistics of the shops are fitted on all rows."""
    dataset = data.from_arrays(rows.x, rows.y)
    fitted = data.prepare(dataset, n_reserved=len(rows.y), label_statistics=True).encoder
    # An encoder that knows its rows is refused. The fault needs one that has forgotten them.
    leaked = dataclasses.replace(fitted, fitted_on=None)
    certificate = _certify_in_steps(_prepare(rows, seed, leaked), seed, run.plan, RECIPE)
    least_risk = 1 / 3  # That share of the labels is flipped.
    return _has_bound_below(certificate, least_risk)


def _is_false_without_groups(run: rpb_jax.Run, rows: Rows, seed: int) -> bool:
    """Plants a fault: the rows of one patient are taken to be independent."""
    del run
    ungrouped = train(rows._replace(groups=None), seed, method="holdout")
    return _has_bound_below(ungrouped.certificate, NOISE_RISK)


def _apply_linear(weights: jax.Array, x: jax.Array) -> jax.Array:
    return x @ weights


@dataclasses.dataclass(frozen=True)
class Case:
    """One kind of run to try on many samples.

    Attributes:
      draw_rows: The problem.
      settings: Those of `train`.
      faults: What to plant beside each honest run, by description.
      same_seed: Whether all runs have the seed 0. Otherwise each has that of its sample.
    """

    draw_rows: Callable[..., Rows]
    settings: dict[str, Any]
    faults: dict[str, Fault] = dataclasses.field(default_factory=dict)
    same_seed: bool = False


BETTING = {"inequality": "betting"}
HOLDOUT = {"method": "holdout"}
SINGLE = BETTING | {"classifier": "single"}
METRICS = "recall,false_positive_rate,balanced_error"
REGRESSION = {"loss": rpb_jax.Loss.clipped_error(REGRESSION_SCALE), "scaling": "auto"}
PRETRAINED = rpb_jax.Model(
    _apply_linear, np.array([[0, 1.0], [0, -0.5]], np.float32), never_saw_data=True
)
CASES = {
    "noise, recursive": Case(problems.draw_noise, {"stages": 2}),
    "noise, recursive, bernstein, a share for the reference": Case(
        problems.draw_noise, {"stages": 2, "inequality": "bernstein", "reference_share": 0.5}
    ),
    "noise, recursive, betting": Case(problems.draw_noise, BETTING | {"stages": 2}),
    "noise, recursive, single": Case(problems.draw_noise, SINGLE | {"stages": 2}),
    "noise, uninformed": Case(
        problems.draw_noise,
        {"method": "uninformed"},
        {
            "the KL is dropped": functools.partial(_is_false_with_zero, "kl"),
            "the prior saw the evaluation data": _is_false_with_leaked_prior,
        },
    ),
    "noise, uninformed, single, prior from a grid": Case(
        problems.draw_noise,
        SINGLE | {"method": "uninformed", "prior_grid": certificates.PriorGrid(largest=10)},
    ),
    "noise, informed, single": Case(problems.draw_noise, SINGLE | {"method": "informed"}),
    "noise, uninformed, single": Case(
        problems.draw_noise,
        SINGLE | {"method": "uninformed"},
        {"the log-ratio is dropped": functools.partial(_is_false_with_zero, "log_ratio")},
    ),
    "noise, informed_excess": Case(problems.draw_noise, {"method": "informed_excess"}),
    "noise, tight with its pilot, single": Case(
        problems.draw_noise, {"preset": "tight", "classifier": "single"}
    ),
    "signal, claims, betting": Case(
        problems.draw_signal, BETTING | {"stages": 2, "metrics": METRICS}
    ),
    "signal, claims, single": Case(
        problems.draw_signal, SINGLE | {"stages": 2, "metrics": METRICS + ",precision"}
    ),
    "signal, claims, holdout": Case(
        problems.draw_signal, HOLDOUT | {"metrics": METRICS + ",precision"}
    ),
    "signal, claims, holdout, an untouched model": Case(
        problems.draw_signal,
        HOLDOUT | {"model": PRETRAINED, "untouched_share": 0.5, "metrics": "recall"},
    ),
    "amounts, holdout": Case(problems.draw_amounts, HOLDOUT | REGRESSION),
    "amounts, recursive, betting": Case(
        problems.draw_amounts, BETTING | REGRESSION | {"stages": 2}
    ),
    "amounts, recursive, single": Case(problems.draw_amounts, SINGLE | REGRESSION | {"stages": 2}),
    "patients, holdout": Case(
        problems.draw_patients, HOLDOUT, {"rows are counted as groups": _is_false_without_groups}
    ),
    "shops, holdout": Case(
        problems.draw_shops,
        HOLDOUT | {"label_statistics": True, "split": (0.7, 0.3)},
        {"label statistics are fitted on the evaluation rows too": _is_false_with_label_leak},
    ),
    "sorted file, holdout": Case(
        problems.draw_sorted_file,
        HOLDOUT | {"recipe": BRIEF_RECIPE},
        {"the shuffle depends on the seed alone": _is_false_with_seed_shuffle},
        same_seed=True,
    ),
    "data from the run's seed, holdout": Case(
        problems.draw_from_run_seed,
        HOLDOUT | {"recipe": BRIEF_RECIPE},
        {"the shuffle is NumPy's stream for the seed": _is_false_with_seed_shuffle},
    ),
}


def measure_case(name: str, sample_seeds: Iterable[int]) -> dict[str, Outcome]:
    """Tries a case on a sample for each seed. Returns its outcome, and those of its faults."""
    case = CASES[name]
    trials = []
    for sample_seed in sample_seeds:
        rows = case.draw_rows(sample_seed)
        run_seed = 0 if case.same_seed else sample_seed
        run = train(rows, run_seed, **case.settings)
        is_false = is_run_false(run, case.draw_rows)
        faults = {title: fault(run, rows, run_seed) for title, fault in case.faults.items()}
        trials.append(Trial(is_false, faults))
    return tally_trials(name, trials, ALLOWED)


def main(_: list[str]) -> int:
    """Measures each of `CASES`, and returns the study's exit status."""

    def measure(name: str) -> dict[str, Outcome]:
        has_pilot = "preset" in CASES[name].settings
        stride = 4 if has_pilot else 1
        return measure_case(name, range(0, _TRIALS.value, stride))

    return run_study("pipeline_validity", CASES, measure)


if __name__ == "__main__":
    app.run(main)
