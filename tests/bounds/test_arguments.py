"""Arguments that a cast would silently change, and derivatives beyond the first."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from rpb_jax import RpbError, bounds

KEY = jax.random.key(0)
ERRS = np.arange(6) % 2
MASKED = np.ma.array([0.0, 1.0], mask=[False, True])


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: bounds.kl_bound(0.1 + 0.5j, n=10, delta=0.1), "complex"),
        (lambda: bounds.kl_bound([jnp.array(0.5j), 0.1], n=10, delta=0.1), "complex"),
        (lambda: jax.jit(bounds.gaussian_kl)({"w": np.ones(2) * 1j}, 1, 0, 1), "complex"),
        (lambda: bounds.clipped_loss([1.0], 2j), "complex"),
        (lambda: bounds.kl_bound(0.1, n=np.datetime64("2020"), delta=0.1), "datetime"),
        (lambda: bounds.kl_bound([0.1, np.ma.masked], n=10, delta=0.1), "masked"),
        (lambda: bounds.excess_counts(MASKED, False), "masked"),
        (lambda: bounds.value_counts(MASKED), "masked"),
        (lambda: bounds.sampled_tail_means(KEY, lambda _, x: x, MASKED, [0, 1]), "masked"),
        (lambda: bounds.sampled_tail_means(KEY, lambda _, x: x, ERRS << 32, [0, 1]), "32 bits"),
        (lambda: bounds.excess_counts(ERRS[:, None], ERRS), "shape"),
        (lambda: bounds.excess_counts(ERRS, ERRS[:, None]), "shape"),
        (lambda: bounds.excess_counts(ERRS, False, ERRS[:, None]), "shape"),
        (lambda: bounds.loss_coins(KEY, ERRS[:, None], ERRS), "shape"),
        (lambda: bounds.value_counts(ERRS, mask=ERRS[:, None]), "shape"),
    ],
)
def test_what_a_cast_or_broadcasting_would_change_is_refused(call, cause):
    with pytest.raises(RpbError, match=cause):
        call()


def test_integers_beyond_32_bits_keep_their_value():
    assert (bounds.excess_counts(ERRS << 32, False) < 0).any()
    assert bounds.excess_counts(ERRS, False, ERRS << 32).tolist() == [0, 3, 0, 0]
    mixed = bounds.mcallester_bound(0, kl=[jnp.array(1), np.int64(2**32)], n=2**32, delta=0.1)
    assert mixed[0] < 0.001 and mixed[1] > 0.7


def test_a_mask_for_each_stage_gives_counts_for_each():
    counts = bounds.excess_counts(ERRS, False, np.arange(6) >= np.array([[0], [4]]))
    assert counts.tolist() == [[3, 3, 0, 0], [1, 1, 0, 0]]


BOUNDS_OF_A_RISK = {
    "sampled": lambda x: bounds.sampled_pac_bayes_kl_bound(
        x, kl=9 * x, n=100, m=300, delta=0.05, delta_mc=0.01
    ),
    "betting": lambda x: bounds.betting_bound([90, 10], [0, 1], kl=50 * x, n=100, delta=x),
    "comparator": lambda x: bounds.comparator_bound(
        lambda p, q: (1 + x) * (p - q) ** 2, x, kl=1, n=30, delta=0.05
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", BOUNDS_OF_A_RISK)
def test_second_derivatives_are_right_even_where_jax_is_strict(name):
    both = jax.jit(jax.value_and_grad(jax.grad(BOUNDS_OF_A_RISK[name])))
    with (
        jax.enable_x64(True),
        jax.numpy_rank_promotion("raise"),
        jax.numpy_dtype_promotion("strict"),
    ):
        difference = (both(0.20001)[0] - both(0.19999)[0]) / 2e-5
        assert both(0.2)[1] == pytest.approx(float(difference), rel=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("name", BOUNDS_OF_A_RISK)
def test_a_second_derivative_through_a_scan_is_right_or_raises(name):
    def run_in_loop(x):
        return jax.lax.scan(lambda x, _: (BOUNDS_OF_A_RISK[name](x), None), x, length=1)[0]

    with jax.enable_x64(True):
        try:
            found = jax.jit(jax.hessian(run_in_loop))(0.2)
        except NotImplementedError:
            return
        assert found == pytest.approx(float(jax.hessian(BOUNDS_OF_A_RISK[name])(0.2)))
