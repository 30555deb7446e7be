"""Other ways to compute products on GPUs and TPUs. Each rule may decline with None."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from rpb_jax.sampling.program import Replacement


def convolution_as_product(images: jax.Array, kernel: jax.Array, **params: Any) -> jax.Array | None:
    """A convolution as its patches times a matrix.

    With a kernel for each example, `vmap` makes a batched matrix product of this. Of a convolution
    it would make one with thousands of groups, for which accelerators have no fast code.
    """
    if params["batch_group_count"] != 1 or images.dtype != kernel.dtype:
        return None
    image_axes, kernel_axes, output_axes = params["dimension_numbers"]
    images, kernel = images.transpose(image_axes), kernel.transpose(kernel_axes)
    strides, groups = params["window_strides"], params["feature_group_count"]
    gaps = zip(params["padding"], params["lhs_dilation"], strict=True)
    padding = [(0, 0, 0)] * 2 + [(*pads, dilation - 1) for pads, dilation in gaps]
    images = lax.pad(images, np.zeros((), images.dtype), padding)
    window, dilation = np.array(kernel.shape[2:]), np.array(params["rhs_dilation"])
    extent = images.shape[2:] - (window - 1) * dilation
    if not window.size or extent.min() < 1:
        return None

    def shifted(offset: tuple[int, ...]) -> jax.Array:
        starts = np.multiply(offset, dilation).tolist()
        limits = (starts + extent).tolist()
        return lax.slice(images, (0, 0, *starts), (*images.shape[:2], *limits), (1, 1, *strides))

    patches = jnp.stack([shifted(offset) for offset in np.ndindex(*window)], axis=2)
    places = patches.shape[3:]
    product = jnp.einsum(
        "ngkp,gok->ngop",
        patches.reshape(len(images), groups, -1, math.prod(places)),
        kernel.reshape(groups, len(kernel) // groups, -1),
        precision=params["precision"],
        preferred_element_type=params["preferred_element_type"] or images.dtype,
    )
    return product.reshape(len(images), len(kernel), *places).transpose(np.argsort(output_axes))


def _bfloat16_product(left: jax.Array, right: jax.Array, /, **params: Any) -> jax.Array | None:
    if not _is_ordinary_float32(left, right, params):
        return None
    # An algorithm, not a cast: the gradient's products then use it too, and sums stay float32.
    algorithm = lax.DotAlgorithmPreset.BF16_BF16_F32
    return lax.dot_general(left, right, params["dimension_numbers"], precision=algorithm)


def _bfloat16_convolution(
    images: jax.Array, kernel: jax.Array, /, **params: Any
) -> jax.Array | None:
    if not _is_ordinary_float32(images, kernel, params):
        return None
    params["preferred_element_type"] = None
    images, kernel = images.astype(jnp.bfloat16), kernel.astype(jnp.bfloat16)
    return lax.conv_general_dilated(images, kernel, **params).astype(np.float32)


def _is_ordinary_float32(left: jax.Array, right: jax.Array, params: dict[str, Any]) -> bool:
    """A product for which the model asks for a precision keeps it."""
    in_float32 = jnp.result_type(left) == jnp.result_type(right) == np.float32
    as_it_comes = params["preferred_element_type"] in (None, np.float32)
    return in_float32 and as_it_comes and params["precision"] is None


# For training only.
BFLOAT16: dict[str, Replacement] = {
    "dot_general": _bfloat16_product,
    "conv_general_dilated": _bfloat16_convolution,
}
