"""Limits on size, and blocks of rows that keep a pass over large data small."""

from collections.abc import Iterator

from rpb_jax.base.errors import RpbError

MAX_BYTES = 16 * 2**30  # of what is read into memory; a .npy file is mapped
MAX_WORKBOOK_BYTES = 2**30
MAX_LINE_BYTES = 2**24
MAX_JSON_LINE_BYTES = 2**29  # A list of all records may stand on one line.
MAX_CELL_LENGTH = 2**17
MAX_ROWS = 200_000_000
MAX_CELLS = 200_000_000
MAX_COLUMNS = 100_000
MAX_CLASSES = 100_000

_LARGE_TABLE_CELLS = 10**7
_LARGE_TABLE_BYTES = 2**28
_VALUES_PER_BLOCK = 2**20


def check_bytes(size: int, where: object, most: float = MAX_BYTES) -> None:
    """Refuses content of more than `most` bytes. `where` names its source in the message."""
    if size > most:
        raise RpbError(
            f"{where} unpacks to at least {size / 2**30:,.0f} GiB, over the limit of "
            f"{most // 2**30} GiB: use a part of it, or save it as .npy, which is memory-mapped."
        )


def is_large(cells: int, size: int = 0) -> bool:
    """Whether a table of this size is read in blocks, keeping only the needed columns."""
    return cells > _LARGE_TABLE_CELLS or size > _LARGE_TABLE_BYTES


def check_table_size(rows: int, columns: int, where: object) -> None:
    """Refuses a table of too many columns or cells. `where` names its source in the message."""
    if columns > MAX_COLUMNS or rows * columns > MAX_CELLS:
        raise RpbError(
            f"{where} is over the limit for tables, {MAX_COLUMNS:,} columns and {MAX_CELLS:,} "
            "cells: save it as .npy, which is memory-mapped."
        )


def make_row_blocks(rows: int, row_size: int) -> Iterator[slice]:
    """Cuts `rows` rows of `row_size` values each into slices of about a million values."""
    step = max(1, _VALUES_PER_BLOCK // max(1, row_size))
    return (slice(start, min(start + step, rows)) for start in range(0, rows, step))
