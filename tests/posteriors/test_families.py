import jax
import numpy as np
import pytest
from scipy import stats

import rpb_jax
from rpb_jax import Model, Posteriors, RpbError, Run, certificates, data, posteriors
from rpb_jax.networks import build_network
from rpb_jax.posteriors import Gaussian, LowRank

KEY = jax.random.key(0)
RNG = np.random.default_rng(0)
MEAN = {"b": RNG.normal(size=12).astype("f"), "w": RNG.normal(size=(3, 12)).astype("f")}
PRIOR = Gaussian.around(MEAN, 0.5)
MODEL = Model(lambda params, x: x @ params["w"] + params["b"], MEAN, never_saw_data=True)


def moved(gaussian):
    return Gaussian(
        jax.tree.map(lambda a: a + np.float32(0.1), gaussian.mean),
        jax.tree.map(lambda a: a * np.float32(0.8), gaussian.std),
    )


def pair(family):
    prior = family.start(KEY, *PRIOR)
    if family is Gaussian:
        return moved(prior), prior
    return prior._replace(coordinates=moved(prior.coordinates)), prior


def run_of(posterior, prior):
    """A run that certifies one network drawn from this posterior."""
    x = np.random.default_rng(0).normal(size=(240, 3))
    y = np.arange(240) % 12
    sample = data.prepare(data.from_arrays(x, y), scaling="none")
    plan = certificates.uninformed(240, classifier="single", n_reserved=sample.n_reserved)
    stages = Posteriors.from_outside([prior, posterior], kept_to_plan=True)
    work = KEY, plan, build_network(KEY, MODEL, (3,), 12), sample, stages
    return Run.of(*work, rpb_jax.measure(*work))


def test_the_log_ratio_is_that_of_the_two_densities_at_the_draw():
    posterior = moved(PRIOR)
    drawn, ratio = posterior.sample_with_log_ratio(KEY, PRIOR)
    logs = [
        sum(stats.norm.logpdf(drawn[p], g.mean[p], g.std[p]).sum() for p in drawn)
        for g in (posterior, PRIOR)
    ]
    assert ratio == pytest.approx(logs[0] - logs[1], abs=1e-4)


@pytest.mark.parametrize("family", [Gaussian, LowRank])
def test_both_ways_of_drawing_have_one_law_and_the_ratios_mean_is_the_kl(family):
    posterior, prior = pair(family)
    keys = jax.random.split(KEY, 400)
    drawn, ratios = zip(*(posterior.sample_with_log_ratio(key, prior) for key in keys), strict=True)
    assert stats.ttest_1samp(ratios, posterior.kl(prior)).pvalue > 1e-3
    traced = jax.jit(jax.vmap(posterior.sample))(keys)["w"][:, 1, 5]
    assert stats.ks_2samp(traced, [params["w"][1, 5] for params in drawn]).pvalue > 1e-3


@pytest.mark.parametrize("family", [Gaussian, LowRank])
@pytest.mark.slow
def test_a_stored_posterior_gives_the_same_draw_with_or_without_the_model(family, tmp_path):
    posterior, prior = pair(family)
    run_of(posterior, prior).save(tmp_path)
    rpb_jax.verify(tmp_path)  # It has no model, draws the network again and compares the ratios.
    read = rpb_jax.load_run(tmp_path, MODEL).posteriors.stages[1]
    assert type(read) is family
    assert (
        read.sample_with_log_ratio(KEY, prior)[1] == posterior.sample_with_log_ratio(KEY, prior)[1]
    )


def test_low_rank_weights_stay_in_their_subspace_and_another_has_no_kl():
    posterior, prior = pair(LowRank)
    shifts = jax.vmap(posterior.sample)(jax.random.split(KEY, 20))["w"] - MEAN["w"]
    assert np.linalg.matrix_rank(shifts.reshape(-1, 12), tol=1e-4) == 8
    with pytest.raises(RpbError, match="other directions"):
        posterior.kl(LowRank.start(jax.random.key(1), *PRIOR))
    with pytest.raises(RpbError, match="another base"):
        posterior.kl(prior.moved_to(moved(PRIOR).mean))


@pytest.mark.slow
def test_a_family_needs_a_name_of_its_own_to_be_stored(tmp_path):
    class Unnamed(Gaussian):
        pass

    run = run_of(Unnamed(*moved(PRIOR)), Unnamed(*PRIOR))
    with pytest.raises(RpbError, match="register"):
        run.save(tmp_path)
    with pytest.raises(RpbError, match="is taken"):
        posteriors.register("gaussian", Unnamed)


def test_a_low_rank_prior_starts_from_a_traced_key():
    traced = jax.jit(LowRank.start)(KEY, *PRIOR)
    eager = LowRank.start(KEY, *PRIOR)
    np.testing.assert_allclose(traced.directions["w"], eager.directions["w"], atol=1e-6)
    np.testing.assert_allclose(
        eager.directions["w"] @ eager.directions["w"].T, np.eye(8), atol=1e-5
    )
