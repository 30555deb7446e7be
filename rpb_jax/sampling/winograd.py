"""A 3×3 convolution followed by 2×2 max pooling, by Winograd's F(2, 3) down the columns.

Two rows of outputs take four matrix products in place of six (Lavin and Gray, 2016), and the
full-size output is never stored. Using the method along the rows too would save more products, but
its transforms move so much memory that it is slower on a CPU.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

# The places in a pooling tile are numbered row by row. These are those of its upper row.
_UPPER_PLACES = np.arange(2, dtype=np.float32)[None, :, None]


class _Saved(NamedTuple):
    """What the gradient needs: the operands, and the place in each tile of its largest output."""

    groups: jax.Array
    kernels: list[jax.Array]
    winners: jax.Array


def convolve_and_pool(groups: jax.Array, kernel: jax.Array) -> jax.Array:
    """Convolves images with a 3×3 kernel at stride 1, and takes the maximum of each 2×2 tile.

    Args:
      groups: Padded images, with the axes (group, image, row, column, channel). One group should
        fit the cache.
      kernel: Shape (3, 3, channels, filters).

    Returns:
      The axes (image, row, column, filter), with the images of all groups in turn.
    """
    count, size, height, width, _ = groups.shape
    top, middle, bottom = kernel.reshape(3, -1, kernel.shape[-1])
    kernels = [top, (top + middle + bottom) / 2, (top - middle + bottom) / 2, -bottom]
    # Pooling drops an odd last row and column.
    pooled = _pool_products(groups[:, :, : height // 2 * 2, : width // 2 * 2], kernels)
    return pooled.reshape(count * size, height // 2 - 1, width // 2 - 1, -1)


def gather_pixel_runs(images: jax.Array, starts: np.ndarray, length: int) -> jax.Array:
    """A matrix with a row for each start: the channels of `length` pixels from there on.

    `images` has the axes (image, row, column, channel). `starts` number the pixels of the whole
    batch in that order.
    """
    channels = images.shape[-1]
    # They are contiguous in memory, so the gather copies them whole.
    return lax.gather(
        images.reshape(-1),
        (starts.reshape(-1, 1) * channels).astype(np.int32),
        lax.GatherDimensionNumbers(offset_dims=(1,), collapsed_slice_dims=(), start_index_map=(0,)),
        slice_sizes=(length * channels,),
        mode="promise_in_bounds",
    )


def _transform_patches(images: jax.Array) -> list[jax.Array]:
    """Winograd's transform of patches of four rows by three pixels, one for each pair of outputs.

    These are the left operands of the four products.
    """
    count, height, width, _ = images.shape
    image, row, column = np.ix_(range(count), range(0, height - 3, 2), range(width - 2))

    def gather_row(down: int) -> jax.Array:
        return gather_pixel_runs(images, (image * height + row + down) * width + column, length=3)

    first, second, third, fourth = map(gather_row, range(4))
    return [first - third, second + third, third - second, second - fourth]


def _spread_over_pixels(of_patches: list[jax.Array], shape: tuple[int, ...]) -> jax.Array:
    """Turns the gradients for the four `_transform_patches` into that for images of this shape.

    It adds up shifted arrays, which is quicker than a scatter.
    """
    count, _, width, channels = shape

    def pad(array: jax.Array, axis: int, before: int, after: int) -> jax.Array:
        widths = [(0, 0)] * array.ndim
        widths[axis] = (before, after)
        return jnp.pad(array, widths)

    def spread_along_rows(of_patch: jax.Array) -> jax.Array:
        pixels = of_patch.reshape(count, -1, width - 2, 3, channels)
        shifted = (pad(pixels[..., i, :], axis=2, before=i, after=2 - i) for i in range(3))
        return functools.reduce(jnp.add, shifted)

    def as_upper_pair(rows: jax.Array) -> jax.Array:
        return pad(rows, axis=1, before=0, after=1)

    def as_lower_pair(rows: jax.Array) -> jax.Array:
        return pad(rows, axis=1, before=1, after=0)

    # A patch covers two pairs of rows, and the next patch begins at its lower pair.
    a, b, c, d = map(spread_along_rows, of_patches)
    even_rows = as_upper_pair(a) + as_lower_pair(b + c - a)
    odd_rows = as_upper_pair(b - c + d) - as_lower_pair(d)
    return jnp.stack([even_rows, odd_rows], 2).reshape(shape)


@jax.custom_vjp
def _pool_products(groups: jax.Array, kernels: list[jax.Array]) -> jax.Array:
    """The pooled outputs, as (group, tile, filter), from Winograd's four transformed kernels."""
    return _pool_products_forward(groups, kernels)[0]


def _pool_products_forward(groups: jax.Array, kernels: list[jax.Array]) -> tuple[jax.Array, _Saved]:
    """The result of `_pool_products`, and what its gradient needs."""

    def pool_group(images: jax.Array) -> tuple[jax.Array, jax.Array]:
        """For one group of images, each tile's largest output and its place in the tile."""
        pairs = zip(_transform_patches(images), kernels, strict=True)
        # Each has the axes (tile, column in the tile, filter).
        a, b, c, d = ((patch @ kernel).reshape(-1, 2, kernel.shape[1]) for patch, kernel in pairs)
        upper = a + b + c
        lower = b - c + d
        return find_first_largest([upper[:, 0], upper[:, 1], lower[:, 0], lower[:, 1]])

    largest, winners = lax.map(pool_group, groups)
    return largest, _Saved(groups, kernels, winners)


def _pool_products_backward(
    saved: _Saved, cotangent: jax.Array
) -> tuple[jax.Array, list[jax.Array]]:
    """The gradients for the images and the kernels. A name `of_x` is the gradient for x."""
    # Without the barrier, each product would transpose its kernel again.
    transposed = lax.optimization_barrier([kernel.T for kernel in saved.kernels])
    over_rows = (((0,), (0,)), ((), ()))

    def add_group(
        totals: list[jax.Array], group: tuple[jax.Array, jax.Array, jax.Array]
    ) -> tuple[list[jax.Array], jax.Array]:
        """Adds one group's gradients for the kernels to the totals, and gives its images'."""
        images, winners, of_tiles = group
        winners = winners[:, None]
        of_tiles = of_tiles[:, None]

        def pass_to_winners(places: np.ndarray) -> jax.Array:
            return jnp.where(winners == places, of_tiles, 0).reshape(-1, of_tiles.shape[-1])

        of_upper = pass_to_winners(_UPPER_PLACES)
        of_lower = pass_to_winners(_UPPER_PLACES + 2)
        of_products = [of_upper, of_upper + of_lower, of_upper - of_lower, of_lower]
        new_totals = []
        for total, patch, of_product in zip(
            totals, _transform_patches(images), of_products, strict=True
        ):
            new_totals.append(total + lax.dot_general(patch, of_product, over_rows))
        of_patches = list(map(jnp.matmul, of_products, transposed))
        return new_totals, _spread_over_pixels(of_patches, images.shape)

    zeros = [jnp.zeros_like(kernel) for kernel in saved.kernels]
    of_kernels, of_groups = lax.scan(add_group, zeros, (saved.groups, saved.winners, cotangent))
    return of_groups, of_kernels


_pool_products.defvjp(_pool_products_forward, _pool_products_backward)


def find_first_largest(entries: list[jax.Array]) -> tuple[jax.Array, jax.Array]:
    """The elementwise maximum, and the index of the first entry that has it, as a float.

    Ties go to the first, as in the gradient of XLA's own pooling.
    """
    largest = functools.reduce(jnp.maximum, entries)
    winner = jnp.zeros_like(largest)
    for index, entry in reversed(list(enumerate(entries))):
        winner = jnp.where(entry == largest, index, winner)
    return largest, winner
