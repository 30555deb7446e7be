import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from rpb_jax.base import compiling
from rpb_jax.sampling import cpu_kernels, program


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
    rng = np.random.default_rng(0)
    monkeypatch.setattr(cpu_kernels, "_WINOGRAD_CHANNELS", 2)
    # Eighths, so that sums are exact and both sides see the same ties.
    shapes = (6, 9, 8, 2), (3, 3, 2, 4)
    arguments = [np.round(8 * rng.normal(size=shape)).astype("f") / 8 for shape in shapes]

    def rewritten(*args):
        return program.call(cpu_kernels.rules_for("cpu"), function, *args)

    def with_gradients(f):
        outputs, back = jax.vjp(f, *arguments)
        return outputs, *back(jnp.cos(jnp.arange(outputs.size, dtype="f")).reshape(outputs.shape))

    assert ("custom_vjp" in str(jax.make_jaxpr(rewritten)(*arguments))) == replaced
    pair = compiling.jit(compiling.Runs.OFTEN)(
        lambda: (with_gradients(rewritten), with_gradients(function))
    )()
    for ours, theirs in zip(*pair, strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-4)


def test_a_dense_layer_has_jaxs_gradients():
    rng = np.random.default_rng(0)
    arguments = [rng.normal(size=shape).astype("f") for shape in ((2, 3, 4), (4, 5))]

    def rewritten(*args):
        return program.call(cpu_kernels.rules_for("cpu"), jnp.dot, *args)

    assert "custom_vjp" in str(jax.make_jaxpr(rewritten)(*arguments))
    ours, theirs = (
        jax.jit(jax.grad(lambda x, w, f=f: jnp.sin(f(x, w)).sum(), (0, 1)))(*arguments)
        for f in (rewritten, jnp.dot)
    )
    for one, other in zip(ours, theirs, strict=True):
        np.testing.assert_allclose(one, other, atol=1e-5)
