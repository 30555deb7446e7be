"""A quick, seeded part of each study of the bounds."""

import json
import pathlib

import jax
import numpy as np
import pytest

from experiments.bound_studies import (
    checks,
    claims,
    localized_prior,
    problems,
    two_classifiers,
    validity,
    variance,
    worst_cases,
)
from experiments.bound_studies.outcome import FAULT

RESULTS = pathlib.Path(__file__).parents[2] / "experiments/results/bound_studies"


@pytest.fixture(autouse=True)
def compile_quickly():
    before = jax.config.read("jax_disable_most_optimizations")
    jax.config.update("jax_disable_most_optimizations", True)
    yield
    jax.config.update("jax_disable_most_optimizations", before)


def stored(name):
    return json.loads((RESULTS / f"{name}.json").read_bytes())


@pytest.mark.slow
def test_bounds_survive_the_overfitting_that_exposes_the_planted_faults():
    chosen = (
        checks.check_exact_averages,
        checks.check_exact_recursion,
        checks.check_dropped_kl,
        checks.check_leaked_prior,
    )
    outcomes = validity.run_checks(
        validity.draw_noise_problem(40), dict.fromkeys(chosen, checks.DELTA)
    )
    exceeded = {name for name, outcome in outcomes.items() if outcome.rate > outcome.allowed}
    assert exceeded == {FAULT + "dropped KL term", FAULT + "prior that saw the evaluation data"}
    assert all(outcomes[name].is_caught for name in exceeded)


@pytest.mark.slow
def test_shared_draws_are_caught_only_when_counted_as_independent():
    both = dict.fromkeys(
        [checks.check_shared_draws, checks.check_miscounted_draws], checks.DELTA + checks.DELTA_MC
    )
    honest, miscounted = validity.run_checks(validity.draw_graded_problem(100), both).values()
    assert honest.rate <= honest.allowed and miscounted.is_caught


@pytest.mark.slow
def test_exact_failure_probabilities_reach_delta_and_do_not_pass_it():
    outcomes = validity.measure_single_classifier(12, ["upper"])
    assert not any(outcome.is_caught for outcome in outcomes.values())
    assert outcomes["binomial_tail_bound, upper"].rate > 0.999 * checks.DELTA


def assert_only_faults_fail(outcomes):
    assert any(name.startswith(FAULT) for name in outcomes)
    for name, outcome in outcomes.items():
        is_fault = name.startswith(FAULT)
        assert outcome.is_caught if is_fault else outcome.rate <= outcome.allowed, name


def test_the_worst_posterior_brings_a_drawn_network_to_delta_and_each_fault_beyond():
    outcomes = worst_cases.measure_drawn_network(n=8, steps=8)
    assert_only_faults_fail(outcomes)
    assert outcomes["single network, betting"].rate > 0.9 * worst_cases.DELTA


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["best_of_draws", "pilot", "sampled_posterior", "all_dates", "real_values", "untouched"]
)
def test_exact_failure_probabilities_are_the_stored_ones_and_only_faults_pass_delta(name):
    outcomes = getattr(worst_cases, f"measure_{name}")()
    assert_only_faults_fail(outcomes)
    for title, outcome in outcomes.items():
        rate = stored("validity")[f"worst cases: {title}"]["rate"]
        assert outcome.rate == pytest.approx(rate, rel=0.02)


@pytest.mark.slow
def test_claims_hold_together_and_miscounted_shares_and_groups_are_caught():
    assert_only_faults_fail(claims.measure_claims(40))


def test_enumeration_lists_every_sample_with_its_probability():
    problem = problems.enumerate_samples((0.5, 0.35, 0.15), (2, 3))
    means = problem.probabilities @ problem.losses.astype(float).mean(-1)
    np.testing.assert_allclose(means, problem.risks)


@pytest.mark.slow
def test_bounds_in_expectation_are_above_the_exact_regret():
    results = two_classifiers.compute_results()
    for sweep in "by_n", "by_gap":
        for name, values in results[sweep].items():
            assert (values >= results[sweep]["exact regret"]).all()
            np.testing.assert_allclose(values, stored("two_classifiers")[sweep][name], 1e-5, 1e-300)
    two_classifiers.plot(results)


@pytest.mark.slow
def test_variance_study_reproduces_its_stored_results():
    results = variance.compute_results()
    for title in variance.PANELS:
        for name, values in results[title].items():
            np.testing.assert_allclose(values, stored("variance")[title][name], atol=1e-5)
    variance.plot(results)


@pytest.mark.parametrize("problem", localized_prior.PROBLEMS)
@pytest.mark.slow
def test_localized_study_gives_a_certificate_for_every_stored_curve(problem):
    draw_losses = localized_prior.PROBLEMS[problem]
    shapes = jax.eval_shape(
        lambda key: localized_prior.certify_by_each_method(draw_losses(key, 128)), jax.random.key(0)
    )
    assert shapes.keys() == stored("localized_prior")[problem].keys()
    assert all(shape.shape == () for shape in shapes.values())
    localized_prior.plot(stored("localized_prior"))
