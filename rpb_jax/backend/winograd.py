"""A 3×3 convolution followed by 2×2 max pooling, by Winograd's F(2×2, 3×3).

One pooling window is one Winograd tile. That takes 16 multiplications in place of 36, and the
full-size output of the convolution is never stored (Lavin and Gray, 2016).
"""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax


def _on_both_axes(rows: list[list[float]]) -> np.ndarray:
    return np.kron(rows, rows).astype(np.float32)


_OF_TILE = _on_both_axes([[1, 0, -1, 0], [0, 1, 1, 0], [0, -1, 1, 0], [0, 1, 0, -1]])
_OF_KERNEL = _on_both_axes([[1, 0, 0], [0.5, 0.5, 0.5], [0.5, -0.5, 0.5], [0, 0, 1]])
_TO_OUTPUTS = _on_both_axes([[1, 1, 1, 0], [0, 1, -1, -1]])
_PLACES = np.arange(4, dtype=np.float32)[:, None]


def convolve_and_pool(groups: jax.Array, kernel: jax.Array) -> jax.Array:
    """`groups` has the axes (group, image, row, column, channel); one group fits the cache."""
    count, size, height, width, _ = groups.shape
    transformed = (_OF_KERNEL @ kernel.reshape(9, -1)).reshape(16, *kernel.shape[2:])
    return _pooled(groups, transformed).reshape(count * size, height // 2 - 1, width // 2 - 1, -1)


def _tiles(images: jax.Array) -> jax.Array:
    """The transformed 4×4 tiles, two pixels apart, shaped (16, tile, channel)."""
    tiles = _gathered(images)
    return (_OF_TILE @ tiles.reshape(16, -1)).reshape(tiles.shape)


def _gathered(images: jax.Array) -> jax.Array:
    rows = images.reshape(-1, images.shape[-1])
    return rows.at[_pixels(*images.shape[:-1])].get(mode="promise_in_bounds")


def _spread(entries: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    """The transpose of `_gathered`. Each pixel collects its entries, which beats a scatter."""
    pixels = _pixels(*shape[:-1]).reshape(2, 2, 2, 2, -1)
    places = np.arange(pixels.size, dtype=np.int32).reshape(pixels.shape)
    rows, total = entries.reshape(-1, shape[-1]), jnp.zeros((), entries.dtype)
    # Each quarter of the tiles covers a pixel at most once.
    for down, right in np.ndindex(2, 2):
        source = np.full(math.prod(shape[:-1]), -1, np.int32)
        source[pixels[down, :, right]] = places[down, :, right]
        collected = rows.at[np.maximum(source, 0)].get(mode="promise_in_bounds")
        total = total + jnp.where(source[:, None] >= 0, collected, 0)
    return total.reshape(shape)


def _pixels(count: int, height: int, width: int) -> np.ndarray:
    """The pixel at each place of each tile, shaped (16, tile)."""
    down, right, image, row, column = np.ix_(
        range(4), range(4), range(count), range(0, height - 3, 2), range(0, width - 3, 2)
    )
    pixels = (image * height + row + down) * width + column + right
    return pixels.reshape(16, -1).astype(np.int32)


@jax.custom_vjp
def _pooled(groups: jax.Array, kernel: jax.Array) -> jax.Array:
    return _forward(groups, kernel)[0]


def _forward(groups: jax.Array, kernel: jax.Array) -> tuple[jax.Array, Any]:
    def one(images: jax.Array) -> tuple[jax.Array, jax.Array]:
        outputs = list(_TO_OUTPUTS @ (_tiles(images) @ kernel).reshape(16, -1))
        return first_largest(outputs)

    largest, winner = lax.map(one, groups)
    return largest, (groups, kernel, winner)


def _backward(saved: Any, cotangent: jax.Array) -> tuple[jax.Array, jax.Array]:
    groups, kernel, winners = saved

    def one(of_kernel: jax.Array, group: tuple) -> tuple[jax.Array, jax.Array]:
        images, winner, outer = group
        of_products = _TO_OUTPUTS.T @ jnp.where(winner == _PLACES, outer, 0)
        of_products = of_products.reshape(16, -1, kernel.shape[-1])
        of_tiles = jnp.einsum("xtk,xck->xtc", of_products, kernel)
        of_kernel += jnp.einsum("xtc,xtk->xck", _tiles(images), of_products)
        of_pixels = (_OF_TILE.T @ of_tiles.reshape(16, -1)).reshape(of_tiles.shape)
        return of_kernel, _spread(of_pixels, images.shape)

    of_kernel, of_groups = lax.scan(one, jnp.zeros_like(kernel), (groups, winners, cotangent))
    return of_groups, of_kernel


_pooled.defvjp(_forward, _backward)


def first_largest(entries: list[jax.Array]) -> tuple[jax.Array, jax.Array]:
    """The elementwise maximum, and the first entry that has it, as in XLA's pooling gradient."""
    largest = functools.reduce(jnp.maximum, entries)
    winner = jnp.zeros_like(largest)
    for index, entry in reversed(list(enumerate(entries))):
        winner = jnp.where(entry == largest, index, winner)
    return largest, winner
