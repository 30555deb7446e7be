import jax
import numpy as np
from rpb_jax.training.objectives import OBJECTIVES

from rpb_jax import bounds


def test_the_kl_objective_is_the_kl_inverse_with_its_gradient():
    grid = np.meshgrid([2e-4, 0.01, 0.1, 0.5, 0.9], [1e-6, 1e-3, 0.03, 0.3])
    ours, exact = (
        jax.jit(jax.vmap(jax.value_and_grad(f, (0, 1))))(*(a.ravel().astype("f") for a in grid))
        for f in (OBJECTIVES["kl"], bounds.kl_inverse_upper)
    )
    np.testing.assert_allclose(ours[0], exact[0], rtol=1e-4)
    np.testing.assert_allclose(ours[1], exact[1], rtol=0.01)
