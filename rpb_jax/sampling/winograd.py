"""A 3×3 convolution followed by 2×2 max pooling, by Winograd's F(2, 3) down the columns.

Two rows of outputs take four matrix products in place of six (Lavin and Gray, 2016), and the
full-size output is never stored. Using the method along the rows too would save more products, but
its transforms move so much memory that it is slower on a CPU.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

_COLUMNS = np.arange(2, dtype=np.float32)[None, :, None]


def convolve_and_pool(groups: jax.Array, kernel: jax.Array) -> jax.Array:
    """`groups` has the axes (group, image, row, column, channel); one group fits the cache."""
    count, size, height, width, _ = groups.shape
    top, middle, bottom = kernel.reshape(3, -1, kernel.shape[-1])
    kernels = [top, (top + middle + bottom) / 2, (top - middle + bottom) / 2, -bottom]
    # Pooling drops an odd last row and column.
    pooled = _pooled(groups[:, :, : height // 2 * 2, : width // 2 * 2], kernels)
    return pooled.reshape(count * size, height // 2 - 1, width // 2 - 1, -1)


def runs_of_pixels(images: jax.Array, starts: np.ndarray, length: int) -> jax.Array:
    """A row for each start, with so many pixels from there on. Pixels count through the batch."""
    channels = images.shape[-1]
    # They are contiguous in memory, so the gather copies them whole.
    return lax.gather(
        images.reshape(-1),
        (starts.reshape(-1, 1) * channels).astype(np.int32),
        lax.GatherDimensionNumbers(offset_dims=(1,), collapsed_slice_dims=(), start_index_map=(0,)),
        slice_sizes=(length * channels,),
        mode="promise_in_bounds",
    )


def _patches(images: jax.Array) -> list[jax.Array]:
    """The left operands of the four products, with a row for each pair of outputs."""
    count, height, width, _ = images.shape
    image, row, column = np.ix_(range(count), range(0, height - 3, 2), range(width - 2))

    def three_pixels(down: int) -> jax.Array:
        return runs_of_pixels(images, (image * height + row + down) * width + column, 3)

    first, second, third, fourth = map(three_pixels, range(4))
    return [first - third, second + third, third - second, second - fourth]


def _spread(of_patches: list[jax.Array], shape: tuple[int, ...]) -> jax.Array:
    """The transpose of `_patches`, as sums of shifted arrays, which beat a scatter."""
    count, _, width, channels = shape

    def shifted(array: jax.Array, axis: int, before: int, after: int) -> jax.Array:
        return jnp.pad(array, [(before, after) if a == axis else (0, 0) for a in range(4)])

    def along_rows(of_patch: jax.Array) -> jax.Array:
        pixels = of_patch.reshape(count, -1, width - 2, 3, channels)
        return functools.reduce(
            jnp.add, (shifted(pixels[..., i, :], 2, i, 2 - i) for i in range(3))
        )

    a, b, c, d = map(along_rows, of_patches)
    even = shifted(a, 1, 0, 1) + shifted(b + c - a, 1, 1, 0)
    odd = shifted(b - c + d, 1, 0, 1) - shifted(d, 1, 1, 0)
    return jnp.stack([even, odd], 2).reshape(shape)


@jax.custom_vjp
def _pooled(groups: jax.Array, kernels: list[jax.Array]) -> jax.Array:
    return _forward(groups, kernels)[0]


def _forward(groups: jax.Array, kernels: list[jax.Array]) -> tuple[jax.Array, Any]:
    def one(images: jax.Array) -> tuple[jax.Array, jax.Array]:
        pairs = zip(_patches(images), kernels, strict=True)
        a, b, c, d = ((patch @ kernel).reshape(-1, 2, kernel.shape[1]) for patch, kernel in pairs)
        upper, lower = a + b + c, b - c + d
        return first_largest([upper[:, 0], upper[:, 1], lower[:, 0], lower[:, 1]])

    largest, winner = lax.map(one, groups)
    return largest, (groups, kernels, winner)


def _backward(saved: Any, cotangent: jax.Array) -> tuple[jax.Array, list[jax.Array]]:
    groups, kernels, winners = saved
    # Or each product would transpose its kernel again.
    transposed = lax.optimization_barrier([kernel.T for kernel in kernels])

    def one(of_kernels: list[jax.Array], group: tuple) -> tuple[list[jax.Array], jax.Array]:
        images, winner, outer = group[0], group[1][:, None], group[2][:, None]
        upper, lower = (
            jnp.where(winner == _COLUMNS + first, outer, 0).reshape(-1, outer.shape[-1])
            for first in (0, 2)
        )
        of_products = [upper, upper + lower, upper - lower, lower]
        of_kernels = [
            total + lax.dot_general(patch, of_product, (((0,), (0,)), ((), ())))
            for total, patch, of_product in zip(
                of_kernels, _patches(images), of_products, strict=True
            )
        ]
        return of_kernels, _spread(list(map(jnp.matmul, of_products, transposed)), images.shape)

    zeros = list(map(jnp.zeros_like, kernels))
    of_kernels, of_groups = lax.scan(one, zeros, (groups, winners, cotangent))
    return of_groups, of_kernels


_pooled.defvjp(_forward, _backward)


def first_largest(entries: list[jax.Array]) -> tuple[jax.Array, jax.Array]:
    """The elementwise maximum, and the first entry that has it, as in XLA's pooling gradient."""
    largest = functools.reduce(jnp.maximum, entries)
    winner = jnp.zeros_like(largest)
    for index, entry in reversed(list(enumerate(entries))):
        winner = jnp.where(entry == largest, index, winner)
    return largest, winner
