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
# With so many inputs for each output, it pays to transpose a layer's gradient and not its inputs.
_NARROW = 4
_CHANNELS_LAST = lax.ConvDimensionNumbers((0, 3, 1, 2), (3, 2, 0, 1), (0, 3, 1, 2))


class _Window(NamedTuple):
    size: tuple[int, int]
    strides: tuple[int, ...]
    padding: tuple[tuple[int, int], ...]


class _Rules:
    """The rules for one program. They remember which arrays are a convolution's outputs."""

    def __init__(self) -> None:
        # By `id`; each entry keeps its array alive, so that the id stays its own.
        self._origins: dict[int, tuple[jax.Array, _Window, jax.Array, jax.Array]] = {}

    def convolution(self, images: jax.Array, kernel: jax.Array, **params: Any) -> jax.Array | None:
        if (window := _plain_window(images, kernel, params)) is None:
            return None
        outputs = _convolve(window, images, kernel)
        self._origins[id(outputs)] = (outputs, window, images, kernel)
        return outputs

    def reshape(self, array: jax.Array, *_: Any, **params: Any) -> jax.Array | None:
        """`vmap` reshapes the batch axes between a convolution and its pooling."""
        shape, origin = params["new_sizes"], self._origins.get(id(array))
        if origin is None or params["dimensions"] is not None or shape[-3:] != array.shape[-3:]:
            return None
        reshaped = array.reshape(shape)
        self._origins[id(reshaped)] = (reshaped, *origin[1:])
        return reshaped

    def max_pool(self, outputs: jax.Array, **params: Any) -> jax.Array | None:
        if (tile := _pooling_tile(outputs, params)) is None:
            return None
        if tile == (2, 2) and id(outputs) in self._origins:
            _, window, images, kernel = self._origins[id(outputs)]
            is_wide = images.shape[-1] >= _WINOGRAD_CHANNELS
            if (
                is_wide
                and min(outputs.shape[-3:-1]) >= 2
                and (window.size, window.strides) == ((3, 3), (1, 1))
            ):
                # The plain convolution is then unused, and is dropped from the program.
                padded = jnp.pad(images, ((0, 0), *window.padding, (0, 0)))
                (groups,) = _in_groups(window, padded, share=_WINOGRAD_SHARE)
                pooled = winograd.convolve_and_pool(groups, kernel)
                return pooled.reshape(*outputs.shape[:-3], *pooled.shape[1:])
        return _max_pool(tile, outputs)


def _plain_window(images: jax.Array, kernel: jax.Array, params: dict[str, Any]) -> _Window | None:
    plain = (
        params["dimension_numbers"] == _CHANNELS_LAST
        and params["feature_group_count"] == params["batch_group_count"] == 1
        and {*params["lhs_dilation"], *params["rhs_dilation"]} == {1}
        and images.dtype == kernel.dtype == jnp.float32
        and not jax.export.is_symbolic_dim(images.shape[0])
        and params["preferred_element_type"] in (None, jnp.float32)
        and all(
            min(pads) >= 0 and max(pads) < size <= extent + sum(pads)
            for pads, size, extent in zip(
                params["padding"], kernel.shape, images.shape[1:], strict=False
            )
        )
    )
    if not plain:
        return None
    size = (kernel.shape[0], kernel.shape[1])
    return _Window(size, tuple(params["window_strides"]), tuple(params["padding"]))


def _patches(window: _Window, images: jax.Array) -> jax.Array:
    """The window's contents at each position, shaped (image, row, column, entry)."""
    images = jnp.pad(images, ((0, 0), *window.padding, (0, 0)))
    count, height, width, _ = images.shape
    rows = np.arange(0, height - window.size[0] + 1, window.strides[0])
    columns = np.arange(0, width - window.size[1] + 1, window.strides[1])
    starts = (
        (np.arange(count)[:, None, None, None] * height + rows[:, None, None])
        + np.arange(window.size[0])
    ) * width + columns[:, None]
    gathered = winograd.runs_of_pixels(images, starts, window.size[1])
    return gathered.reshape(count, len(rows), len(columns), -1)


def _in_groups(
    window: _Window, images: jax.Array, *others: jax.Array, share: float = 1
) -> list[jax.Array]:
    """Divides the leading axes into equal groups whose patches fit this share of the cache."""
    patch_bytes = 4 * math.prod(images.shape[1:]) * math.prod(window.size)
    fitting = max(1, min(len(images), int(share * _PATCH_BYTES) // patch_bytes))
    group = max(size for size in range(1, fitting + 1) if len(images) % size == 0)
    return [batch.reshape(-1, group, *batch.shape[1:]) for batch in (images, *others)]


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _convolve(window: _Window, images: jax.Array, kernel: jax.Array) -> jax.Array:
    return _convolve_in_groups(window, images, kernel)


def _convolve_in_groups(window: _Window, images: jax.Array, kernel: jax.Array) -> jax.Array:
    def convolve_group(group: jax.Array) -> jax.Array:
        patches = _patches(window, group)
        product = patches.reshape(-1, patches.shape[-1]) @ kernel.reshape(-1, kernel.shape[-1])
        return product.reshape(*patches.shape[:-1], -1)

    outputs = lax.map(convolve_group, *_in_groups(window, images))
    return outputs.reshape(-1, *outputs.shape[2:])


def _convolve_forward(window: _Window, images: jax.Array, kernel: jax.Array) -> Any:
    return _convolve_in_groups(window, images, kernel), (images, kernel)


def _convolve_backward(window: _Window, saved: Any, cotangent: jax.Array) -> Any:
    images, kernel = saved
    matrix = kernel.reshape(-1, kernel.shape[-1])
    groups, cotangents = _in_groups(window, images, cotangent)

    def add_group(total: jax.Array, pair: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, None]:
        patches = _patches(window, pair[0]).reshape(-1, len(matrix))
        return total + patches.T @ pair[1].reshape(len(patches), -1), None

    def spread_back(outer: jax.Array) -> jax.Array:
        shares = outer.reshape(-1, outer.shape[-1]) @ matrix.T
        scatter = jax.linear_transpose(functools.partial(_patches, window), groups[0])
        return scatter(shares.reshape(*outer.shape[:-1], -1))[0]

    # Two loops, so that XLA can drop the second where the images are the network's input.
    of_kernel, _ = lax.scan(add_group, jnp.zeros_like(matrix), (groups, cotangents))
    return lax.map(spread_back, cotangents).reshape(images.shape), of_kernel.reshape(kernel.shape)


_convolve.defvjp(_convolve_forward, _convolve_backward)


def _pooling_tile(images: jax.Array, params: dict[str, Any]) -> tuple[int, ...] | None:
    """The window's height and width, if windows tile the images without overlap."""
    window = tuple(params["window_dimensions"])
    tiles = (
        window == tuple(params["window_strides"])
        and len(window) >= 3
        and {*window[:-3], window[-1]} == {1}
        and math.prod(window) <= 16
        and images.dtype == jnp.float32
        and all(pads == (0, 0) for pads in params["padding"])
        and {*params["base_dilation"], *params["window_dilation"]} == {1}
    )
    return window[-3:-1] if tiles else None


def _max_pool(tile: tuple[int, ...], images: jax.Array) -> jax.Array:
    *leading, height, width, channels = images.shape
    rows, columns = height // tile[0], width // tile[1]
    whole = images[..., : rows * tile[0], : columns * tile[1], :]
    pooled = _max_of_tiles(tile, whole.reshape(-1, tile[0], columns, tile[1], channels))
    return pooled.reshape(*leading, rows, columns, channels)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _max_of_tiles(window: tuple[int, ...], tiles: jax.Array) -> jax.Array:
    """The maximum over axes 1 and 3."""
    return _max_of_tiles_forward(window, tiles)[0]


def _max_of_tiles_forward(window: tuple[int, ...], tiles: jax.Array) -> tuple[jax.Array, jax.Array]:
    _, winner = winograd.first_largest([tiles[:, i, :, j] for i, j in np.ndindex(*window)])
    return jnp.max(tiles, axis=(1, 3)), winner


def _max_of_tiles_backward(window: tuple[int, ...], winner: jax.Array, cotangent: jax.Array) -> Any:
    places = np.arange(math.prod(window), dtype=np.float32).reshape(1, window[0], 1, window[1], 1)
    return (jnp.where(winner[:, None, :, None] == places, cotangent[:, None, :, None], 0),)


_max_of_tiles.defvjp(_max_of_tiles_forward, _max_of_tiles_backward)


def _product(inputs: jax.Array, weights: jax.Array, **params: Any) -> jax.Array | None:
    """A dense layer, with a quicker gradient for its weights."""
    is_dense = params["dimension_numbers"] == (((jnp.ndim(inputs) - 1,), (0,)), ((), ()))
    in_float32 = jnp.result_type(inputs) == jnp.result_type(weights) == jnp.float32
    if not (is_dense and in_float32 and jnp.ndim(weights) == 2 and jnp.size(weights)):
        return None
    if params["precision"] is not None or params["preferred_element_type"] not in (
        None,
        jnp.float32,
    ):
        return None
    return _dense(inputs.reshape(-1, len(weights)), weights).reshape(*inputs.shape[:-1], -1)


@jax.custom_vjp
def _dense(rows: jax.Array, weights: jax.Array) -> jax.Array:
    return jnp.matmul(rows, weights)


def _dense_backward(saved: Any, cotangent: jax.Array) -> tuple[jax.Array, jax.Array]:
    """XLA's quick products take no transposed left side, so the barriers make it copy one."""
    (rows, weights), barrier = saved, lax.optimization_barrier
    if _NARROW * weights.shape[1] < weights.shape[0]:
        return cotangent @ weights.T, barrier(barrier(cotangent.T) @ rows).T
    return cotangent @ weights.T, barrier(rows.T) @ cotangent


_dense.defvjp(lambda rows, weights: (rows @ weights, (rows, weights)), _dense_backward)


def rules_for(platform: str) -> dict[str, Replacement]:
    """The replacements that pay on this platform: none on accelerators."""
    if platform != "cpu":
        return {}
    rules = _Rules()
    return {
        "conv_general_dilated": rules.convolution,
        "dot_general": _product,
        "reshape": rules.reshape,
        "reduce_window_max": rules.max_pool,
    }
