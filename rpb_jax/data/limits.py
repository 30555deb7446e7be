"""Limits on size, and blocks of rows that keep a pass over large data small."""

from collections.abc import Iterator

from rpb_jax.base.errors import RpbError

MAX_BYTES = 16 * 2**30  # of what is read into memory; a .npy file is mapped
MAX_WORKBOOK_BYTES = 2**30
MAX_LINE_BYTES, MAX_JSON_LINE_BYTES = 2**24, 2**29
MAX_CELL_LENGTH = 2**17
MAX_ROWS = 200_000_000
MAX_CELLS = 200_000_000
MAX_COLUMNS = 100_000
MAX_CLASSES = 100_000

_BLOCK_VALUES = 2**20


def check_bytes(size: int, where: object, most: float = MAX_BYTES) -> None:
    if size > most:
        raise RpbError(
            f"{where} unpacks to at least {size / 2**30:,.0f} GiB, over the limit of "
            f"{most // 2**30} GiB: use a part of it, or save it as .npy, which is memory-mapped."
        )


def is_large(cells: int, size: int = 0) -> bool:
    """Whether a table of so many cells and bytes is too large to search for copies."""
    return cells > 10**7 or size > 2**28


def check_table_size(rows: int, columns: int, where: object) -> None:
    if columns > MAX_COLUMNS or rows * columns > MAX_CELLS:
        raise RpbError(
            f"{where} is over the limit for tables, {MAX_COLUMNS:,} columns and {MAX_CELLS:,} "
            "cells: save it as .npy, which is memory-mapped."
        )


def row_blocks(rows: int, row_size: int) -> Iterator[slice]:
    step = max(1, _BLOCK_VALUES // max(1, row_size))
    return (slice(start, min(start + step, rows)) for start in range(0, rows, step))
