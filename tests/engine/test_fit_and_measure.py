"""`fit` and `measure`: what may depend on what, and what the counts are counts of."""

import dataclasses
import functools

import jax
import numpy as np
import pytest
from scipy import stats

import rpb_jax
from rpb_jax import Loss, Recipe, RpbError, certificates, data
from rpb_jax.networks import MLP, build_network
from rpb_jax.posteriors import Gaussian
from tests.helpers import blobs, hold_shuffle

KEY = jax.random.key(0)
RECIPE = Recipe(epochs=3, learning_rate=0.3, excess="always", revisit=True)


@functools.cache
def linear():
    return build_network(KEY, MLP(3, ()), (4,), 3)


def prepare_sample(x, y, **options):
    return data.prepare(data.from_arrays(x, y), **{"scaling": "none", **options})


def equal(one, other):
    return all(map(np.array_equal, jax.tree.leaves(one), jax.tree.leaves(other)))


@pytest.mark.parametrize(
    ("method", "settings"),
    [
        ("recursive", {"split": (100, 150, 350)}),
        ("recursive", {"split": (100, 150, 350), "prior_grid": certificates.PriorGrid()}),
        ("informed_excess", {"split": (250, 350)}),
        ("holdout", {"split": (250, 350)}),
    ],
)
def test_later_chunks_leave_earlier_posteriors_bit_for_bit(method, settings, monkeypatch):
    order = np.random.default_rng(1).permutation(600)
    hold_shuffle(monkeypatch, lambda n: order)

    def fit_changed(changed_from):
        x, y = blobs()
        later = order[changed_from:]
        x[later] = 100 * x[later]
        y[later] = (y[later] + 1) % 3
        sample = prepare_sample(x, y, scaling="auto")
        plan = getattr(certificates, method)(600, n_reserved=sample.n_reserved, **settings)
        return rpb_jax.fit(KEY, plan, linear(), sample, RECIPE)

    original = fit_changed(600)
    changed = fit_changed(250)
    one_more = fit_changed(249)
    untouched = 3 if method == "recursive" else 2
    assert equal(original.stages[:untouched], changed.stages[:untouched])
    assert equal(original.reference, changed.reference)
    assert not equal(original.stages[untouched - 1], one_more.stages[untouched - 1])


def test_one_compilation_serves_all_stages_and_epochs(compilations):
    network = build_network(KEY, MLP(3, ()), (4,), 3)
    sample = prepare_sample(*blobs())
    plan = certificates.recursive(600, stages=5, gamma=(0.5, 0.1, 0, 1, 0.7), draws=2)
    posteriors = rpb_jax.fit(
        KEY, plan, network, sample, dataclasses.replace(RECIPE, excess="later")
    )
    rpb_jax.measure(KEY, plan, network, sample, posteriors)
    assert sum("run_steps" in name for name in compilations) == 1
    # One for the references' draws in training, which come several at once, and one for measuring.
    assert sum("fresh_outputs" in name for name in compilations) == 2


@pytest.mark.slow
def test_feeding_in_pieces_and_in_other_calls_changes_nothing(monkeypatch):
    # Private: no setting forces small blocks, short calls or data that stay on the host.
    from rpb_jax.backend import devices, scoring
    from rpb_jax.training import loop

    plan = certificates.recursive(600, stages=2)

    def result():
        sample = prepare_sample(*blobs())
        posteriors = rpb_jax.fit(KEY, plan, linear(), sample, RECIPE)
        evidence = rpb_jax.measure(KEY, plan, linear(), sample, posteriors)
        return posteriors.stages, [stage.counts for stage in evidence.stages]

    resident = result()
    monkeypatch.setattr(devices, "_RESIDENT_BYTES_ON_CPU", 0)
    monkeypatch.setattr(loop, "_SECONDS_PER_CALL", 0)
    monkeypatch.setattr(scoring.Scorer, "block", 77)
    in_pieces = result()
    assert equal(resident[0], in_pieces[0])
    assert resident[1] == in_pieces[1]


def with_stages(plan, sample, *stages):
    prior = RECIPE.first_prior(linear())
    return rpb_jax.Posteriors.from_outside((prior, *stages), kept_to_plan=True)


def test_counts_are_those_of_independent_draws_with_known_error_rates():
    x = np.zeros((600, 4), np.float32)
    y = np.zeros(600, int)
    dataset = data.from_arrays(x, y, copies="independent")
    sample = data.prepare(dataset, classes=[0, 1, 2], scaling="none")
    plan = certificates.recursive(600, stages=2, draws=40)

    def erring_with(probability):
        bias = np.array([0, 2**0.5 * stats.norm.ppf(probability), -99], np.float32)
        return Gaussian.around({"Dense_0": {"kernel": np.zeros((4, 3), "f"), "bias": bias}}, 1)

    posteriors = with_stages(plan, sample, erring_with(0.4), erring_with(0.1))
    evidence = rpb_jax.measure(KEY, plan, linear(), sample, posteriors)
    first, second = (dataclasses.astuple(stage.counts) for stage in evidence.stages)
    assert first[2:] == (0, 0)
    assert stats.binomtest(first[1], 24000, 0.4).pvalue > 1e-3
    assert stats.chisquare(second, 12000 * np.array([0.54, 0.06, 0.36, 0.04])).pvalue > 1e-3
    assert evidence.train_error == pytest.approx(0.1, abs=0.04)
    # The KL is that of the distributions that were handed over, not one from training.
    assert evidence.stages[1].kl == Gaussian.kl(erring_with(0.1), erring_with(0.4))


def test_a_fractional_loss_keeps_its_mean_and_one_outside_the_range_is_refused():
    sample = prepare_sample(*blobs())
    plan = certificates.uninformed(600, draws=20)
    posteriors = rpb_jax.fit(KEY, plan, linear(), sample, RECIPE)

    def measured(value):
        loss = Loss("constant", lambda outputs, label: value)
        return rpb_jax.measure(KEY, plan, linear(), sample, posteriors, loss=loss)

    assert stats.binomtest(measured(0.3).stages[0].counts.posterior_only, 12000, 0.3).pvalue > 1e-3
    for value in (1.01, -0.01, np.nan):
        with pytest.raises(RpbError, match=r"only losses in \[0, 1\]"):
            measured(value)


def test_measuring_refuses_another_order_other_chunks_and_unreserved_rows():
    sample = prepare_sample(*blobs())
    plan = certificates.recursive(600, stages=2)
    posteriors = rpb_jax.fit(KEY, plan, linear(), sample, RECIPE)
    for other_plan, other_sample, cause in (
        (plan, prepare_sample(*blobs(), seed=1), "another order"),
        (certificates.recursive(600, split=(100, 500)), sample, "other chunks"),
        (dataclasses.replace(plan, prior_grid=certificates.PriorGrid()), sample, "prior grid"),
        (plan, prepare_sample(*blobs(), scaling="auto"), "n_reserved"),
        (plan, prepare_sample(*blobs(500)), "for 600 examples"),
    ):
        with pytest.raises(RpbError, match=cause):
            rpb_jax.measure(KEY, other_plan, linear(), other_sample, posteriors)
