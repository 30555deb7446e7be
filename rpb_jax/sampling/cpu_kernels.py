"""Convolution and max pooling for CPUs, where XLA's own gradients are many times slower.

Each rule computes what the operation that it replaces computes, or declines. Their forward passes
call no `custom_vjp` again, so that a gradient can be differentiated in forward mode too.
"""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from rpb_jax.sampling import winograd
from rpb_jax.sampling.program import Replacement

# The patches of one group of images: few enough for the cache, enough for XLA to use its threads.
_PATCH_BYTES = 10 * 2**20
# Winograd's products keep more arrays at once, so its groups are smaller.
_WINOGRAD_SHARE = 0.5
# With fewer input channels, Winograd's transforms cost more than they save.
_WINOGRAD_CHANNELS = 16
# With this many inputs for each output, it pays to transpose a layer's gradient and not its inputs.
_NARROW = 4
# Larger pooling tiles are left to XLA.
_MOST_PLACES_IN_A_TILE = 16
_CHANNELS_LAST = lax.ConvDimensionNumbers((0, 3, 1, 2), (3, 2, 0, 1), (0, 3, 1, 2))

_TwoArrays = tuple[jax.Array, jax.Array]


class _Window(NamedTuple):
    """How a convolution's kernel moves over the images. Each field is for rows, then columns."""

    size: tuple[int, int]
    strides: tuple[int, ...]
    padding: tuple[tuple[int, int], ...]


class _Convolution(NamedTuple):
    """A convolution that was computed: its outputs, and what they were made from."""

    outputs: jax.Array
    window: _Window
    images: jax.Array
    kernel: jax.Array

    def suits_winograd(self) -> bool:
        """Whether `winograd` can compute it together with 2×2 pooling, and would be quicker."""
        is_wide = self.images.shape[-1] >= _WINOGRAD_CHANNELS
        fills_a_tile = min(self.outputs.shape[-3:-1]) >= 2
        is_three_by_three = self.window.size == (3, 3) and self.window.strides == (1, 1)
        return is_wide and fills_a_tile and is_three_by_three


class _ImageRules:
    """The replacements for one program's convolutions and pooling.

    They remember which arrays are a convolution's outputs, so that pooling can be fused with it.
    """

    def __init__(self) -> None:
        # By the `id` of the outputs. Each entry keeps them alive, so that the id stays theirs.
        self._convolutions: dict[int, _Convolution] = {}

    def convolve(self, images: jax.Array, kernel: jax.Array, **params: Any) -> jax.Array | None:
        """Replaces an ordinary two-dimensional convolution."""
        window = _read_plain_window(images, kernel, params)
        if window is None:
            return None
        outputs = _convolve(window, images, kernel)
        self._convolutions[id(outputs)] = _Convolution(outputs, window, images, kernel)
        return outputs

    def reshape(self, array: jax.Array, *_: jax.Array, **params: Any) -> jax.Array | None:
        """Follows a convolution's outputs through `vmap`'s reshaping of their batch axes."""
        shape = params["new_sizes"]
        convolution = self._convolutions.get(id(array))
        if convolution is None:
            return None
        keeps_images = params["dimensions"] is None and shape[-3:] == array.shape[-3:]
        if not keeps_images:
            return None
        reshaped = array.reshape(shape)
        self._convolutions[id(reshaped)] = convolution._replace(outputs=reshaped)
        return reshaped

    def max_pool(self, outputs: jax.Array, **params: Any) -> jax.Array | None:
        """Replaces max pooling over tiles that do not overlap."""
        tile = _read_pooling_tile(outputs, params)
        if tile is None:
            return None
        convolution = self._convolutions.get(id(outputs))
        if tile != (2, 2) or convolution is None or not convolution.suits_winograd():
            return _max_pool(tile, outputs)
        # The plain convolution is then unused, and is dropped from the program.
        padded = jnp.pad(convolution.images, ((0, 0), *convolution.window.padding, (0, 0)))
        (groups,) = _split_for_cache(convolution.window, padded, share=_WINOGRAD_SHARE)
        pooled = winograd.convolve_and_pool(groups, convolution.kernel)
        return pooled.reshape(*outputs.shape[:-3], *pooled.shape[1:])


def _read_plain_window(
    images: jax.Array, kernel: jax.Array, params: dict[str, Any]
) -> _Window | None:
    """The window of a convolution with these parameters, or None if `_convolve` cannot do it."""
    is_ordinary = (
        params["dimension_numbers"] == _CHANNELS_LAST
        and params["feature_group_count"] == params["batch_group_count"] == 1
        and {*params["lhs_dilation"], *params["rhs_dilation"]} == {1}
        and images.dtype == kernel.dtype == jnp.float32
        and not jax.export.is_symbolic_dim(images.shape[0])
        and params["preferred_element_type"] in (None, jnp.float32)
    )
    if not is_ordinary:
        return None
    size = (kernel.shape[0], kernel.shape[1])
    for pads, length, extent in zip(params["padding"], size, images.shape[1:3], strict=True):
        is_usual_padding = min(pads) >= 0 and max(pads) < length
        if not is_usual_padding or length > extent + sum(pads):
            return None
    return _Window(size, tuple(params["window_strides"]), tuple(params["padding"]))


def _gather_patches(window: _Window, images: jax.Array) -> jax.Array:
    """The window's contents at each position, shaped (image, row, column, entry)."""
    images = jnp.pad(images, ((0, 0), *window.padding, (0, 0)))
    count, height, width, _ = images.shape
    image, row, column, down = np.ix_(
        range(count),
        range(0, height - window.size[0] + 1, window.strides[0]),
        range(0, width - window.size[1] + 1, window.strides[1]),
        range(window.size[0]),
    )
    # The first pixel in each of a window's rows.
    starts = (image * height + row + down) * width + column
    gathered = winograd.gather_pixel_runs(images, starts, window.size[1])
    return gathered.reshape(count, row.size, column.size, -1)


def _split_for_cache(
    window: _Window, images: jax.Array, *others: jax.Array, share: float = 1
) -> list[jax.Array]:
    """Splits the first axis of each array into equal groups, as (group, image, ...).

    The groups are the largest whose patches fit this share of `_PATCH_BYTES`.
    """
    patch_bytes = 4 * math.prod(images.shape[1:]) * math.prod(window.size)
    fitting = max(1, min(len(images), int(share * _PATCH_BYTES) // patch_bytes))
    group = max(size for size in range(1, fitting + 1) if len(images) % size == 0)
    return [batch.reshape(-1, group, *batch.shape[1:]) for batch in (images, *others)]


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _convolve(window: _Window, images: jax.Array, kernel: jax.Array) -> jax.Array:
    """`_convolve_in_groups`, with a gradient that is computed in groups too."""
    return _convolve_in_groups(window, images, kernel)


def _convolve_in_groups(window: _Window, images: jax.Array, kernel: jax.Array) -> jax.Array:
    """Convolves a group of images at a time, as the product of their patches with the kernel."""

    def convolve_group(group: jax.Array) -> jax.Array:
        patches = _gather_patches(window, group)
        product = patches.reshape(-1, patches.shape[-1]) @ kernel.reshape(-1, kernel.shape[-1])
        return product.reshape(*patches.shape[:-1], -1)

    outputs = lax.map(convolve_group, *_split_for_cache(window, images))
    return outputs.reshape(-1, *outputs.shape[2:])


def _convolve_forward(
    window: _Window, images: jax.Array, kernel: jax.Array
) -> tuple[jax.Array, _TwoArrays]:
    """The result of `_convolve`, and the operands for its gradient."""
    return _convolve_in_groups(window, images, kernel), (images, kernel)


def _convolve_backward(window: _Window, saved: _TwoArrays, cotangent: jax.Array) -> _TwoArrays:
    """The gradients for the images and the kernel. A name `of_x` is the gradient for x."""
    images, kernel = saved
    matrix = kernel.reshape(-1, kernel.shape[-1])
    groups, cotangents = _split_for_cache(window, images, cotangent)

    def add_group(total: jax.Array, pair: _TwoArrays) -> tuple[jax.Array, None]:
        group, of_outputs = pair
        patches = _gather_patches(window, group).reshape(-1, len(matrix))
        return total + patches.T @ of_outputs.reshape(len(patches), -1), None

    def spread_back(of_outputs: jax.Array) -> jax.Array:
        of_patches = of_outputs.reshape(-1, of_outputs.shape[-1]) @ matrix.T
        scatter = jax.linear_transpose(functools.partial(_gather_patches, window), groups[0])
        return scatter(of_patches.reshape(*of_outputs.shape[:-1], -1))[0]

    # Two loops, so that XLA can drop the second where the images are the network's input.
    of_kernel, _ = lax.scan(add_group, jnp.zeros_like(matrix), (groups, cotangents))
    of_images = lax.map(spread_back, cotangents)
    return of_images.reshape(images.shape), of_kernel.reshape(kernel.shape)


_convolve.defvjp(_convolve_forward, _convolve_backward)


def _read_pooling_tile(images: jax.Array, params: dict[str, Any]) -> tuple[int, ...] | None:
    """The window's height and width, if windows tile the images without overlap."""
    window = tuple(params["window_dimensions"])
    is_tiling = (
        window == tuple(params["window_strides"])
        and len(window) >= 3
        and {*window[:-3], window[-1]} == {1}
        and math.prod(window) <= _MOST_PLACES_IN_A_TILE
        and images.dtype == jnp.float32
        and all(pads == (0, 0) for pads in params["padding"])
        and {*params["base_dilation"], *params["window_dilation"]} == {1}
    )
    return window[-3:-1] if is_tiling else None


def _max_pool(tile: tuple[int, ...], images: jax.Array) -> jax.Array:
    """The maximum of each tile of this height and width. Rows and columns left over are dropped."""
    *leading, height, width, channels = images.shape
    rows = height // tile[0]
    columns = width // tile[1]
    whole = images[..., : rows * tile[0], : columns * tile[1], :]
    pooled = _pool_tiles(tile, whole.reshape(-1, tile[0], columns, tile[1], channels))
    return pooled.reshape(*leading, rows, columns, channels)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _pool_tiles(window: tuple[int, ...], tiles: jax.Array) -> jax.Array:
    """The maximum over axes 1 and 3, which are the rows and the columns within a tile."""
    return _pool_tiles_forward(window, tiles)[0]


def _pool_tiles_forward(window: tuple[int, ...], tiles: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The maxima, and for the gradient the place of each in its tile, counted row by row."""
    _, winner = winograd.find_first_largest([tiles[:, i, :, j] for i, j in np.ndindex(*window)])
    return jnp.max(tiles, axis=(1, 3)), winner


def _pool_tiles_backward(
    window: tuple[int, ...], winner: jax.Array, cotangent: jax.Array
) -> tuple[jax.Array]:
    """Passes each tile's gradient to the place that held its maximum."""
    places = np.arange(math.prod(window), dtype=np.float32).reshape(1, window[0], 1, window[1], 1)
    return (jnp.where(winner[:, None, :, None] == places, cotangent[:, None, :, None], 0),)


_pool_tiles.defvjp(_pool_tiles_forward, _pool_tiles_backward)


def _replace_product(inputs: jax.Array, weights: jax.Array, **params: Any) -> jax.Array | None:
    """Replaces a dense layer's float32 product by one with a quicker gradient for its weights."""
    last_axis_with_first = (((jnp.ndim(inputs) - 1,), (0,)), ((), ()))
    is_matrix = jnp.ndim(weights) == 2 and jnp.size(weights) > 0
    is_dense = is_matrix and params["dimension_numbers"] == last_axis_with_first
    in_float32 = jnp.result_type(inputs) == jnp.result_type(weights) == jnp.float32
    gives_float32 = params["preferred_element_type"] in (None, jnp.float32)
    if not (is_dense and in_float32 and gives_float32 and params["precision"] is None):
        return None
    rows = inputs.reshape(-1, len(weights))
    return _multiply_dense(rows, weights).reshape(*inputs.shape[:-1], -1)


@jax.custom_vjp
def _multiply_dense(rows: jax.Array, weights: jax.Array) -> jax.Array:
    """The product of two matrices, with the gradient of `_multiply_dense_backward`."""
    return jnp.matmul(rows, weights)


def _multiply_dense_forward(rows: jax.Array, weights: jax.Array) -> tuple[jax.Array, _TwoArrays]:
    return rows @ weights, (rows, weights)


def _multiply_dense_backward(saved: _TwoArrays, cotangent: jax.Array) -> _TwoArrays:
    """The gradients for the rows and the weights.

    XLA's quick products take no transposed left side, so the barriers make it copy one.
    """
    rows, weights = saved
    barrier = lax.optimization_barrier
    of_rows = cotangent @ weights.T
    n_inputs, n_outputs = weights.shape
    if _NARROW * n_outputs < n_inputs:
        return of_rows, barrier(barrier(cotangent.T) @ rows).T
    return of_rows, barrier(rows.T) @ cotangent


_multiply_dense.defvjp(_multiply_dense_forward, _multiply_dense_backward)


def make_cpu_rules(platform: str) -> dict[str, Replacement]:
    """The replacements that pay on this platform: none on accelerators."""
    if platform != "cpu":
        return {}
    rules = _ImageRules()
    return {
        "conv_general_dilated": rules.convolve,
        "dot_general": _replace_product,
        "reshape": rules.reshape,
        "reduce_window_max": rules.max_pool,
    }
