"""Other ways to compute matrix products and convolutions on GPUs and TPUs.

Each function is a `program.Replacement`: it gets the operands and the parameters of a JAX
primitive, and returns the result, or None to leave the operation to JAX.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from rpb_jax.sampling.program import Replacement


def convolve_by_product(images: jax.Array, kernel: jax.Array, **params: Any) -> jax.Array | None:
    """Computes a convolution as the product of the images' patches with the kernel as a matrix.

    With a kernel for each example, `vmap` makes a batched matrix product of this. Of a convolution
    it would make one with thousands of groups, for which accelerators have no fast code.
    """
    if params["batch_group_count"] != 1 or images.dtype != kernel.dtype:
        return None
    image_axes, kernel_axes, output_axes = params["dimension_numbers"]
    images = images.transpose(image_axes)  # (image, channel, *space)
    kernel = kernel.transpose(kernel_axes)  # (filter, channel, *window)
    strides = params["window_strides"]
    groups = params["feature_group_count"]

    padding = [(0, 0, 0), (0, 0, 0)]  # For each axis: before, after and between its entries.
    for (before, after), spacing in zip(params["padding"], params["lhs_dilation"], strict=True):
        padding.append((before, after, spacing - 1))
    images = lax.pad(images, np.zeros((), images.dtype), padding)

    window = np.array(kernel.shape[2:])
    dilation = np.array(params["rhs_dilation"])
    # Along each spatial axis, the number of places at which the window fits.
    extent = images.shape[2:] - (window - 1) * dilation
    if not window.size or extent.min() < 1:
        return None

    def slice_at(offset: tuple[int, ...]) -> jax.Array:
        """The pixels that this entry of the window meets, one for each output."""
        starts = np.multiply(offset, dilation).tolist()
        limits = (starts + extent).tolist()
        return lax.slice(images, (0, 0, *starts), (*images.shape[:2], *limits), (1, 1, *strides))

    patches = jnp.stack([slice_at(offset) for offset in np.ndindex(*window)], axis=2)
    places = patches.shape[3:]
    product = jnp.einsum(
        "ngkp,gok->ngop",  # Image n, group g, entry of a patch k, place p, filter o.
        patches.reshape(len(images), groups, -1, math.prod(places)),
        kernel.reshape(groups, len(kernel) // groups, -1),
        precision=params["precision"],
        preferred_element_type=params["preferred_element_type"] or images.dtype,
    )
    return product.reshape(len(images), len(kernel), *places).transpose(np.argsort(output_axes))


def _multiply_in_bfloat16(left: jax.Array, right: jax.Array, /, **params: Any) -> jax.Array | None:
    """A float32 matrix product with operands rounded to bfloat16; None for any other product."""
    if not _is_ordinary_float32(left, right, params):
        return None
    # An algorithm, not a cast: the gradient's products then use it too, and sums stay float32.
    algorithm = lax.DotAlgorithmPreset.BF16_BF16_F32
    return lax.dot_general(left, right, params["dimension_numbers"], precision=algorithm)


def _convolve_in_bfloat16(
    images: jax.Array, kernel: jax.Array, /, **params: Any
) -> jax.Array | None:
    """A float32 convolution that is computed in bfloat16; None for any other convolution."""
    if not _is_ordinary_float32(images, kernel, params):
        return None
    params["preferred_element_type"] = None
    images = images.astype(jnp.bfloat16)
    kernel = kernel.astype(jnp.bfloat16)
    return lax.conv_general_dilated(images, kernel, **params).astype(np.float32)


def _is_ordinary_float32(left: jax.Array, right: jax.Array, params: dict[str, Any]) -> bool:
    """Whether an operation is in float32, and the model asks for no precision of its own."""
    in_float32 = jnp.result_type(left) == jnp.result_type(right) == np.float32
    gives_float32 = params["preferred_element_type"] in (None, np.float32)
    return in_float32 and gives_float32 and params["precision"] is None


# The replacements that round the operands to bfloat16. They are for training only.
BFLOAT16: dict[str, Replacement] = {
    "dot_general": _multiply_in_bfloat16,
    "conv_general_dilated": _convolve_in_bfloat16,
}
