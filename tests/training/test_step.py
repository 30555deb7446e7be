import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from scipy import special

from rpb_jax import Loss, Recipe, RpbError, core
from rpb_jax.core import Batch, Goal
from rpb_jax.networks import MLP, build_network
from rpb_jax.posteriors import Gaussian
from tests.helpers import blobs
from tests.training.learning import fitted, handed

KEY = jax.random.key(0)
X, Y = blobs(32)
PAPER = Recipe(
    surrogate="paper",
    objective="mcallester",
    optimizer="sgd",
    schedule="constant",
    parameterization="softplus",
    sample_activations=False,
)
LION = Recipe(optimizer=optax.lion(0.05), excess="later")


@pytest.fixture(scope="module")
def network():
    return build_network(KEY, MLP(3, ()), (4,), 3)


def test_softplus_and_its_inverse_do_not_overflow():
    prior = Gaussian(np.zeros(4), jnp.array([1e-20, 0.03, 1.0, 1000.0]))
    free = prior.parameterization("softplus")
    rho = jnp.array([-40.0, -3.5, 0.0, 1000.0])

    def softplus(rho):
        return free.posterior({"mean": 0.0, "std": rho}, prior).std

    np.testing.assert_allclose(softplus(rho), np.logaddexp(0, np.asarray(rho, float)), rtol=1e-5)
    slopes = jax.grad(lambda rho: softplus(rho).sum())(rho)
    np.testing.assert_allclose(slopes, special.expit(rho), rtol=1e-5)
    np.testing.assert_allclose(softplus(free.start(prior)["std"]), prior.std, rtol=1e-5)


def test_the_kls_gradient_is_that_of_the_certified_kl():
    prior = Gaussian(np.array([0.5]), np.array([0.3]))
    at = np.array([[0.7], [0.2]])
    slopes = jax.grad(lambda point: Gaussian(*point).pure_kl(prior))(at)
    for slope, step in zip(slopes, 1e-6 * np.eye(2)[..., None], strict=True):
        rise = Gaussian.kl(Gaussian(*(at + step)), prior) - Gaussian.kl(Gaussian(*at), prior)
        assert float(slope[0]) == pytest.approx(rise / 1e-6, rel=1e-4)


def cross_entropies(name, logits):
    if name == "paper":
        clamped = np.maximum(special.log_softmax(logits, 1), math.log(1e-5))
        return -special.log_softmax(3 * clamped, 1)[np.arange(32), Y], math.log(1e5), 3
    probability = (1 - 1e-5) * special.softmax(5 * logits, 1) + 1e-5 / 3
    return -np.log(probability[np.arange(32), Y]), math.log(3e5), 5


@pytest.mark.parametrize("name", ["paper", "neurips"])
def test_the_objective_is_the_papers(network, name):
    prior = Gaussian.around(network.mean, 1e-7)
    losses, scale, slope = cross_entropies(
        name, np.asarray(network.apply(network.mean, 4 * X), float)
    )
    reference = np.linspace(0, 3, 32, dtype=np.float32)
    penalty = math.sqrt(math.log(2 * math.sqrt(5000) / 0.025) / (2 * 5000))

    @jax.jit
    def objective(gamma):
        batch = Batch(4 * X, Y, reference=reference)
        goal = Goal(n_eval=5000, steps=1, gamma=gamma)
        options = {"kl": 0.0, "surrogate": name, "bound": "mcallester"}
        return core.objective(KEY, network, prior, prior, batch, goal, **options)[0]

    assert objective(0.0) == pytest.approx(losses.mean() / scale + penalty, abs=1e-4)
    terms = [
        weight * (special.expit(slope * (losses - 0.3 * reference - threshold)).mean() + penalty)
        for threshold, weight in ((0, 0.3), (0.7, 0.7), (1, 0.3))
    ]
    assert objective(0.3) == pytest.approx(sum(terms) - 0.3, abs=1e-4)


@pytest.mark.slow
def test_the_learner_minimizes_the_objective_that_its_recipe_names(network):
    recipe = PAPER.with_settings({"prior_std": 1e-7, "epochs": 1})
    _, (first,) = fitted(network, recipe, *handed(4 * X, Y), n_eval=5000)
    logits = np.asarray(network.apply(network.mean, 4 * X), float)
    losses, scale, _ = cross_entropies("paper", logits)
    penalty = math.sqrt(math.log(2 * math.sqrt(5000) / 0.025) / (2 * 5000))
    assert first["objective"] == pytest.approx(losses.mean() / scale + penalty, abs=1e-4)


@pytest.mark.parametrize("parameterization", ["softplus", "relative"])
@pytest.mark.slow
def test_steps_start_at_the_prior_and_report_the_true_kl(network, parameterization):
    prior = Gaussian.around(network.mean, 0.3)
    options = {"optimizer": optax.adam(0.05), "parameterization": parameterization}
    posterior = functools.partial(core.posterior_of, prior=prior, parameterization=parameterization)
    step = jax.jit(functools.partial(core.step, **options))
    state = core.init(prior, Goal(n_eval=1e5, steps=100), **options)
    assert Gaussian.kl(posterior(state), prior) < 1e-9
    for key in jax.random.split(KEY, 100):
        before = state
        state, info = step(key, network, state, prior, Batch(X, Y))
    assert float(info.kl) == pytest.approx(Gaussian.kl(posterior(before), prior), rel=1e-3)


@pytest.mark.parametrize("recipe", [PAPER, LION])
@pytest.mark.slow
def test_the_learner_learns_and_reports_the_true_kl(network, recipe):
    recipe = recipe.with_settings({"prior_std": 0.3, "schedule": "constant"})
    # Up to 40 steps, each has metrics of its own.
    (before, _), (_, curve), (_, longer) = (
        fitted(network, recipe.with_settings({"epochs": steps}), *handed(X, Y), n_eval=10**5)
        for steps in (39, 40, 100)
    )
    assert np.mean([metrics["error"] for metrics in longer[-4:]]) < curve[0]["error"] / 2
    assert curve[-1]["kl"] == pytest.approx(before.kl(recipe.first_prior(network)), rel=1e-3)


def test_padding_has_no_influence(network):
    prior = Gaussian.around(network.mean, 0.3)
    optimizer = optax.adam(0.03)
    step = jax.jit(functools.partial(core.step, optimizer=optimizer))
    state = core.init(prior, Goal(1000, 10), optimizer=optimizer)
    weight = (np.arange(32) < 5).astype(np.float32)
    other = np.where(weight[:, None] > 0, X, 99).astype(np.float32)
    one, two = (step(KEY, network, state, prior, Batch(x, Y, weight)) for x in (X, other))
    jax.tree.map(np.testing.assert_array_equal, one, two)


def test_losses():
    zero_one = Loss.named("zero_one")
    costs = Loss.from_costs([[0, 0.25], [1, 0]])
    outputs = jnp.array([0.0, 1.0])
    assert [float(zero_one(outputs, label)) for label in (0, 1, -1)] == [1, 0, 1]
    assert [float(costs(outputs, label)) for label in (0, 1, -1)] == [0.25, 0, 1]
    assert zero_one(jnp.array([jnp.nan, 0.0]), 0) == 1
    assert [float(Loss.clipped_error(2)(jnp.ones(1), y)) for y in (0.0, -7.0)] == [0.5, 1]
    with pytest.raises(RpbError, match=r"\[0, 1\]"):
        Loss.from_costs([[0, 5], [1, 0]])


@pytest.mark.parametrize(
    "settings",
    [
        {"epochs": 0},
        {"batch_size": 2.5},
        {"prior_std": 0},
        {"learning_rate": math.nan},
        {"objective": "x"},
        {"optimizer": "x"},
    ],
)
def test_bad_recipes_are_refused(settings):
    with pytest.raises(RpbError, match=next(iter(settings))):
        Recipe(**settings)
