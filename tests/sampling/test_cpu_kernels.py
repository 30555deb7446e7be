import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

# Private: small images must be cut into groups, and take Winograd's way, as large ones do.
from rpb_jax.sampling import cpu_kernels
from tests.sampling.cases import Point, mean_surrogate

pytestmark = pytest.mark.skipif(jax.default_backend() != "cpu", reason="these kernels are a CPU's")


def compare(function, x, w, *, replaced, atol):
    """Compares the values and gradients of `function(x, w)` in training with JAX's own."""
    size = jax.eval_shape(function, x, w).size
    cotangent = np.cos(np.arange(size, dtype="f"))

    def apply(w, rows):
        return function(rows[0], w).reshape(1, -1)

    def in_training(x, w, cotangent):
        return mean_surrogate(apply, Point(w), x[None], cotangent[None], lambda a, b: (a * b).sum())

    def plain(x, w, cotangent):
        return (function(x, w).ravel() * cotangent).sum()

    assert ("custom_vjp" in str(jax.make_jaxpr(in_training)(x, w, cotangent))) == replaced
    # The gradient for the cotangent holds the values.
    pair = (jax.jit(jax.grad(f, (0, 1, 2)))(x, w, cotangent) for f in (in_training, plain))
    for ours, theirs in zip(*pair, strict=True):
        np.testing.assert_allclose(ours, theirs, atol=atol)


def convolution(strides, padding, **more):
    numbers = ("NHWC", "HWIO", "NHWC")
    return lambda x, w: jax.lax.conv_general_dilated(
        x, w, strides, padding, dimension_numbers=numbers, **more
    )


@pytest.mark.parametrize(
    ("function", "replaced"),
    [
        (convolution((1, 1), "VALID"), True),
        (convolution((2, 3), "SAME"), True),
        (convolution((1, 1), "SAME", rhs_dilation=(2, 1)), False),
        (lambda x, w: nn.max_pool(convolution((1, 1), "VALID")(x, w), (2, 2), (2, 2)), True),
        (
            jax.vmap(
                lambda x, w: nn.max_pool(convolution((1, 1), "SAME")(x[None], w), (2, 2), (2, 2)),
                (0, None),
            ),
            True,
        ),
        # Rounding makes ties, and the sides are not multiples of the window.
        (
            lambda x, w: nn.max_pool(jnp.floor(x) + x - jax.lax.stop_gradient(x), (2, 3), (2, 3)),
            True,
        ),
        (lambda x, w: nn.max_pool(x, (3, 3), (2, 2)), False),
    ],
)
def test_values_and_gradients_are_xlas(function, replaced, monkeypatch):
    monkeypatch.setattr(cpu_kernels, "_PATCH_BYTES", 10_000)
    monkeypatch.setattr(cpu_kernels, "_WINOGRAD_CHANNELS", 2)
    rng = np.random.default_rng(0)
    # Eighths, so that sums are exact and both sides see the same ties.
    shapes = (6, 9, 8, 2), (3, 3, 2, 4)
    arguments = [np.round(8 * rng.normal(size=shape)).astype("f") / 8 for shape in shapes]
    compare(function, *arguments, replaced=replaced, atol=1e-4)


def test_a_dense_layer_has_jaxs_gradients():
    rng = np.random.default_rng(0)
    arguments = [rng.normal(size=shape).astype("f") for shape in ((2, 3, 4), (4, 5))]
    compare(jnp.dot, *arguments, replaced=True, atol=1e-5)
