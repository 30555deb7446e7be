import functools

import jax
import numpy as np
import pytest

from rpb_jax import sampling
from rpb_jax.sampling import accelerator_kernels, program
from tests.sampling.cases import KEY, network_of, uneven

LAST = ("NHWC", "HWIO", "NHWC")


@pytest.mark.parametrize(
    ("images", "kernel", "strides", "padding", "options"),
    [
        ((1, 7, 6, 2), (3, 2, 2, 4), (2, 3), "SAME", {"dimension_numbers": LAST}),
        ((2, 4, 7, 6), (6, 2, 2, 3), (1, 2), "VALID", {"feature_group_count": 2}),
        ((1, 2, 9), (3, 2, 3), (1,), [(-1, 2)], {"lhs_dilation": (2,), "rhs_dilation": (3,)}),
    ],
)
def test_a_kernel_for_each_example_is_a_batched_product(images, kernel, strides, padding, options):
    rng = np.random.default_rng(0)
    arguments = [rng.normal(size=(3, *shape)).astype("f") for shape in (images, kernel)]
    plain = functools.partial(
        jax.lax.conv_general_dilated, window_strides=strides, padding=padding, **options
    )
    rules = {"conv_general_dilated": accelerator_kernels.convolution_as_product}
    ours = jax.jit(jax.vmap(functools.partial(program.call, rules, plain)))
    assert "stablehlo.convolution" not in ours.lower(*arguments).as_text()
    np.testing.assert_allclose(ours(*arguments), jax.jit(jax.vmap(plain))(*arguments), atol=1e-5)


def test_bfloat16_reaches_every_product_of_a_gradient():
    network, x = network_of("convolution")

    def total(gaussian, bfloat16):
        options = {"platform": "gpu", "sample_activations": True, "bfloat16": bfloat16}
        outputs = sampling.training_outputs(
            KEY, network, gaussian, x[None], np.arange(1), **options
        )
        return outputs.values.sum()

    gradient = jax.jit(jax.grad(total), static_argnums=1)
    for bfloat16 in (True, False):
        lines = gradient.lower(uneven(network), bfloat16).as_text().splitlines()
        products = [line for line in lines if ".dot_general" in line or ".convolution" in line]
        assert len(products) > 10
        assert {"bf16" in product for product in products} == {bfloat16}
