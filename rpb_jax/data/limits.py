"""Limits on size, and blocks of rows that keep a pass over large data small."""

from collections.abc import Iterator

from rpb_jax.base.errors import RpbError

MAX_ARRAY_BYTES = 16 * 2**30  # for arrays that are read into memory; a .npy file is mapped
MAX_WORKBOOK_BYTES = 2**30  # unpacked
MAX_ROWS = 200_000_000
MAX_CELLS = 200_000_000
MAX_COLUMNS = 100_000
MAX_CLASSES = 100_000

_BLOCK_VALUES = 2**20


def check_array_bytes(size: int, where: object) -> None:
    if size > MAX_ARRAY_BYTES:
        raise RpbError(
            f"{where} claims {size / 2**30:,.0f} GiB, over the limit of "
            f"{MAX_ARRAY_BYTES // 2**30} GiB: it is damaged, or must be saved as .npy, which is "
            "memory-mapped."
        )


def check_workbook_bytes(size: int, where: object) -> None:
    if size > MAX_WORKBOOK_BYTES:
        raise RpbError(
            f"{where} unpacks to more than {MAX_WORKBOOK_BYTES // 2**30} GiB, the limit for "
            "workbooks: save the table as .csv or .parquet."
        )


def check_table_size(rows: int, columns: int, where: object) -> None:
    if columns > MAX_COLUMNS or rows * columns > MAX_CELLS:
        raise RpbError(
            f"{where} is over the limit for tables, {MAX_COLUMNS:,} columns and {MAX_CELLS:,} "
            "cells: save it as .npy, which is memory-mapped."
        )


def row_blocks(rows: int, row_size: int) -> Iterator[slice]:
    step = max(1, _BLOCK_VALUES // max(1, row_size))
    return (slice(start, min(start + step, rows)) for start in range(0, rows, step))
