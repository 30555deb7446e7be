"""Convolution and max pooling for CPUs, where XLA's own gradients are many times slower.

Each rule computes what the operation that it replaces computes, or declines.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from rpb_jax.networks.program import Rule

# The patches of one group of images should stay in the cache.
_PATCH_BYTES = 4 * 2**20
_CHANNELS_LAST = lax.ConvDimensionNumbers((0, 3, 1, 2), (3, 2, 0, 1), (0, 3, 1, 2))


class _Window(NamedTuple):
    size: tuple[int, int]
    strides: tuple[int, ...]
    padding: tuple[tuple[int, int], ...]


def _convolution_rule(images: jax.Array, kernel: jax.Array, **params: Any) -> jax.Array | None:
    plain = (
        params["dimension_numbers"] == _CHANNELS_LAST
        and params["feature_group_count"] == params["batch_group_count"] == 1
        and {*params["lhs_dilation"], *params["rhs_dilation"]} == {1}
        and images.dtype == kernel.dtype == jnp.float32
        and params["preferred_element_type"] in (None, jnp.float32)
        and all(
            0 <= min(pads) and max(pads) < size <= extent + sum(pads)
            for pads, size, extent in zip(
                params["padding"], kernel.shape, images.shape[1:], strict=False
            )
        )
    )
    if not plain:
        return None
    size = (kernel.shape[0], kernel.shape[1])
    window = _Window(size, tuple(params["window_strides"]), tuple(params["padding"]))
    return _convolve(window, images, kernel)


def _patches(window: _Window, images: jax.Array) -> jax.Array:
    """The window's contents at each position, shaped (image, row, column, entry)."""
    images = jnp.pad(images, ((0, 0), *window.padding, (0, 0)))
    count, height, width, channels = images.shape
    rows = np.arange(0, height - window.size[0] + 1, window.strides[0])
    columns = np.arange(0, width - window.size[1] + 1, window.strides[1])
    # One row of a window is contiguous in memory, so the gather copies it whole.
    starts = (
        (np.arange(count)[:, None, None, None] * height + rows[:, None, None])
        + np.arange(window.size[0])
    ) * width + columns[:, None]
    gathered = lax.gather(
        images.reshape(-1),
        (starts.reshape(-1, 1) * channels).astype(np.int32),
        lax.GatherDimensionNumbers(offset_dims=(1,), collapsed_slice_dims=(), start_index_map=(0,)),
        slice_sizes=(window.size[1] * channels,),
        mode="promise_in_bounds",
    )
    return gathered.reshape(count, len(rows), len(columns), -1)


def _in_groups(window: _Window, *batches: jax.Array) -> list[jax.Array]:
    """Divides the leading axis into equal groups whose patches fit the cache."""
    count, *image_shape = batches[0].shape
    fitting = max(1, _PATCH_BYTES // (4 * math.prod(image_shape) * math.prod(window.size)))
    group = max(size for size in range(1, min(count, fitting) + 1) if count % size == 0)
    return [batch.reshape(-1, group, *batch.shape[1:]) for batch in batches]


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _convolve(window: _Window, images: jax.Array, kernel: jax.Array) -> jax.Array:
    def convolve_group(group: jax.Array) -> jax.Array:
        patches = _patches(window, group)
        product = patches.reshape(-1, patches.shape[-1]) @ kernel.reshape(-1, kernel.shape[-1])
        return product.reshape(*patches.shape[:-1], -1)

    (groups,) = _in_groups(window, images)
    if len(groups) == 1:
        return convolve_group(images)
    outputs = lax.map(convolve_group, groups)
    return outputs.reshape(-1, *outputs.shape[2:])


def _convolve_forward(window: _Window, images: jax.Array, kernel: jax.Array) -> Any:
    return _convolve(window, images, kernel), (images, kernel)


def _convolve_backward(window: _Window, saved: Any, cotangent: jax.Array) -> Any:
    images, kernel = saved

    def add_group(total: jax.Array, group: Sequence[jax.Array]) -> tuple[jax.Array, None]:
        patches = _patches(window, group[0]).reshape(-1, len(total))
        return total + patches.T @ group[1].reshape(len(patches), -1), None

    zero = jnp.zeros_like(kernel).reshape(-1, kernel.shape[-1])
    of_kernel, _ = lax.scan(add_group, zero, _in_groups(window, images, cotangent))
    # XLA's gradient with respect to the images is as fast as a matrix product already.
    (of_images,) = jax.linear_transpose(
        lambda x: lax.conv_general_dilated(
            x, kernel, window.strides, window.padding, dimension_numbers=_CHANNELS_LAST
        ),
        images,
    )(cotangent)
    return of_images, of_kernel.reshape(kernel.shape)


_convolve.defvjp(_convolve_forward, _convolve_backward)


def _max_pool_rule(images: jax.Array, **params: Any) -> jax.Array | None:
    window = tuple(params["window_dimensions"])
    tiles = (
        window == tuple(params["window_strides"])
        and math.prod(window) <= 16
        and jnp.issubdtype(images.dtype, jnp.floating)
        and all(pads == (0, 0) for pads in params["padding"])
        and {*params["base_dilation"], *params["window_dilation"]} == {1}
        and all(extent % size == 0 for extent, size in zip(images.shape, window, strict=True))
    )
    return _max_pool(window, images) if tiles else None


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _max_pool(window: tuple[int, ...], images: jax.Array) -> jax.Array:
    return _max_pool_forward(window, images)[0]


def _max_pool_forward(window: tuple[int, ...], images: jax.Array) -> tuple[jax.Array, jax.Array]:
    corners = [lax.slice(images, start, images.shape, window) for start in np.ndindex(*window)]
    largest = functools.reduce(jnp.maximum, corners)
    # Of equal entries the first wins, as in XLA's gradient.
    winner = jnp.zeros(largest.shape, jnp.int8)
    for index in reversed(range(len(corners))):
        winner = jnp.where(corners[index] == largest, np.int8(index), winner)
    return largest, winner


def _max_pool_backward(window: tuple[int, ...], winner: jax.Array, cotangent: jax.Array) -> Any:
    tile_axes = tuple(range(1, 2 * len(window), 2))
    within_tile = np.arange(math.prod(window), dtype=np.int8).reshape(window)
    spread = jnp.where(
        jnp.expand_dims(winner, tile_axes)
        == np.expand_dims(within_tile, [a - 1 for a in tile_axes]),
        jnp.expand_dims(cotangent, tile_axes),
        0,
    )
    return (spread.reshape(np.multiply(winner.shape, window)),)


_max_pool.defvjp(_max_pool_forward, _max_pool_backward)


def rules_for(platform: str) -> dict[str, Rule]:
    """The replacements that pay on this platform: none on accelerators."""
    if platform != "cpu":
        return {}
    return {"conv_general_dilated": _convolution_rule, "reduce_window_max": _max_pool_rule}
