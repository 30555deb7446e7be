import jax
import numpy as np
import pytest

from rpb_jax import core
from rpb_jax.posteriors import Gaussian
from tests.sampling.cases import KEY, measurer

LAST = ("NHWC", "HWIO", "NHWC")


@pytest.mark.parametrize(
    ("images", "kernel", "strides", "padding", "options"),
    [
        ((1, 7, 6, 2), (3, 2, 2, 4), (2, 3), "SAME", {"dimension_numbers": LAST}),
        ((2, 4, 7, 6), (6, 2, 2, 3), (1, 2), "VALID", {"feature_group_count": 2}),
        ((1, 2, 9), (3, 2, 3), (1,), [(-1, 2)], {"lhs_dilation": (2,), "rhs_dilation": (3,)}),
    ],
)
def test_a_kernel_for_each_example_is_a_batched_product(
    images, kernel, strides, padding, options, monkeypatch
):
    rng = np.random.default_rng(0)
    x, mean = (rng.normal(size=shape).astype("f") for shape in ((3, *images), kernel))
    gaussian = Gaussian.around(mean, 0.5)
    outputs = {}

    def apply(kernel, x):
        convolved = jax.lax.conv_general_dilated(x[0], kernel, strides, padding, **options)
        return convolved.reshape(1, -1)

    for platform in ("cpu", "gpu"):
        monkeypatch.setattr(jax, "default_backend", lambda platform=platform: platform)
        measure = jax.jit(
            lambda q: core.measure_stage(KEY, apply, q, None, x, np.arange(3), start=0)
        )
        assert ("stablehlo.convolution" in measure.lower(gaussian).as_text()) == (platform == "cpu")
        outputs[platform] = measurer(apply)(gaussian, x)
    np.testing.assert_allclose(outputs["gpu"], outputs["cpu"], atol=1e-5)
