"""What `fit` and `measure` give is a run like any other."""

import pickle

import jax
import numpy as np
import pytest

import rpb_jax
from rpb_jax import Posteriors, Recipe, RpbError, Run, certificates, data, networks
from tests.helpers import QUICK, blobs, blobs_with_test

KEY = jax.random.key(7)
MODEL = networks.MLP(3, ())


def steps(scaling="auto", **settings):
    """The arguments of `Run.of`, under a key that is not the seed's."""
    sample = data.prepare(data.from_arrays(*blobs_with_test()), seed=3, scaling=scaling)
    plan = certificates.recursive(600, stages=2, n_reserved=sample.n_reserved, **settings)
    arguments = KEY, plan, networks.build_network(KEY, MODEL, (4,), 3), sample
    posteriors = rpb_jax.fit(*arguments, Recipe(epochs=3, learning_rate=0.3))
    return *arguments, posteriors, rpb_jax.measure(*arguments, posteriors)


@pytest.mark.parametrize("settings", [{"scaling": "none"}, {"classifier": "single"}])
def test_the_steps_are_saved_verified_and_pickled(settings, tmp_path):
    run = Run.of(*steps(**settings), model=MODEL)
    x = blobs(seed=5)[0]
    saved = run.save(tmp_path)
    assert rpb_jax.verify(tmp_path, blobs_with_test(), MODEL) == saved
    assert saved.tightest == rpb_jax.certify(run.plan, run.evidence).tightest < 0.5
    for copy in (rpb_jax.load_run(tmp_path, MODEL), pickle.loads(pickle.dumps(run))):
        np.testing.assert_array_equal(copy.predict(KEY, x), run.predict(KEY, x))
        assert copy.measure(blobs_with_test()) == run.evidence
    with pytest.raises(RpbError, match="step by step"):
        rpb_jax.train(blobs_with_test(), MODEL, workdir=tmp_path)


def test_train_is_those_very_steps():
    run = rpb_jax.train(blobs(), **QUICK)
    sample = data.prepare(data.from_arrays(*blobs()), scaling="none")
    arguments = jax.random.key(0), run.plan, run.network, sample
    posteriors = rpb_jax.fit(*arguments, run.config.recipe)
    assert rpb_jax.measure(*arguments, posteriors) == run.evidence


def test_a_declaration_stays_with_saved_posteriors(tmp_path):
    *arguments, fitted, _ = steps()
    outside = Posteriors.from_outside(fitted.stages, kept_to_plan=True)
    Run.of(*arguments, outside, rpb_jax.measure(*arguments, outside)).save(tmp_path)
    run = rpb_jax.load_run(tmp_path, MODEL)
    for stated in (run.certificate, run.measure(blobs_with_test())):
        assert "made outside" in stated.assumptions[-1]


def test_parts_that_do_not_belong_together_are_refused():
    key, plan, network, sample, *results = steps(classifier="single")
    with pytest.raises(RpbError, match="pass the key that `measure` had"):
        Run.of(jax.random.key(8), plan, network, sample, *results)
    with pytest.raises(RpbError, match="another sample"):
        Run.of(key, plan, network, data.prepare(data.from_arrays(*blobs(seed=1))), *results)
    with pytest.raises(RpbError, match="needs the run's model"):
        pickle.dumps(Run.of(key, plan, network, sample, *results))
