import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from rpb_jax import bounds, core
from rpb_jax.posteriors import Gaussian


def objective(name):
    """The objective of this name as a function of the risk and ε."""
    posterior = Gaussian.around(np.zeros(2, "f"), 0.1)
    x = np.zeros((1, 2), "f")

    def of(risk, epsilon):
        # The label is the loss; with n = 1 and δ = 2, ε is the KL.
        batch = core.Batch(x, jnp.reshape(risk, 1))
        goal = core.Goal(1, 1, delta=2)
        options = {
            "kl": epsilon,
            "surrogate": lambda outputs, label: label + 0 * outputs[0],
            "bound": name,
        }
        key = jax.random.key(0)
        return core.objective(key, jnp.add, posterior, posterior, batch, goal, **options)[0]

    return of


def test_the_kl_objective_is_the_kl_inverse_with_its_gradient():
    grid = np.meshgrid([2e-4, 0.01, 0.1, 0.5, 0.9], [1e-6, 1e-3, 0.03, 0.3])
    ours, exact = (
        jax.jit(jax.vmap(jax.value_and_grad(f, (0, 1))))(*(a.ravel().astype("f") for a in grid))
        for f in (objective("kl"), bounds.kl_inverse_upper)
    )
    np.testing.assert_allclose(ours[0], exact[0], rtol=1e-4)
    np.testing.assert_allclose(ours[1], exact[1], rtol=0.01)


def test_objectives_are_their_bounds_and_keep_a_gradient_when_vacuous():
    sizes = {"kl": 40.0, "n": 1000, "delta": 0.025}
    epsilon = (40 + math.log(2 * math.sqrt(1000) / 0.025)) / 1000
    for name in ("mcallester", "quadratic", "lambda", "kl"):
        bound = getattr(bounds, "pac_bayes_kl_bound" if name == "kl" else f"{name}_bound")
        value = jax.jit(objective(name))(0.1, epsilon)
        assert value == pytest.approx(float(bound(0.1, **sizes)), abs=1e-4)
    for name in ("mcallester", "quadratic", "lambda", "kl", "bbb"):
        slopes = jax.jit(jax.vmap(jax.grad(objective(name), (0, 1))))(
            jnp.array([0.0, 0.1, 2.5]), jnp.array([0.01, 0.1, 30.0])
        )
        assert np.all(np.isfinite(slopes)) and np.all(np.asarray(slopes) > 0)
