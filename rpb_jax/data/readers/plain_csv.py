"""A fast way to a few columns of a long CSV file, for files that need none of the usual care."""

import pathlib
from collections.abc import Collection

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from rpb_jax.data.readers import files
from rpb_jax.data.readers.cells import Cells
from rpb_jax.data.readers.raw_table import RawTable
from rpb_jax.data.table import column_key

# Signs of a quote after a space, a byte-order mark or a Ctrl-Z, which Arrow reads differently.
_UNUSUAL = r'^ +"|[\x{feff}\x1a]'


def read(
    path: pathlib.Path, names: list[str], only: Collection[str], delimiter: str, skipped: int
) -> RawTable | None:
    """Reads with Arrow's parser. Gives None unless the file is UTF-8 with one row on each line.

    Args:
      path: The file.
      names: All its columns.
      only: The keys of those to read.
      delimiter: The character between cells.
      skipped: The number of lines above the data.
    """
    wanted = {str(i): name for i, name in enumerate(names) if column_key(name) in only}
    coded = pa.dictionary(pa.int32(), pa.string())
    try:
        with files.open_unzipped(path) as file:
            batches = pyarrow.csv.open_csv(
                file,
                pyarrow.csv.ReadOptions(
                    use_threads=False,
                    skip_rows=skipped,
                    column_names=list(map(str, range(len(names)))),
                ),
                pyarrow.csv.ParseOptions(delimiter=delimiter),
                pyarrow.csv.ConvertOptions(
                    include_columns=list(wanted), column_types=dict.fromkeys(wanted, coded)
                ),
            )
            table = batches.read_all()
        if len(table) != _count_lines(path) - skipped:
            return None
    except (pa.ArrowException, ValueError, *files.READ_ERRORS):
        return None
    cells = [Cells(name, table[position]) for position, name in wanted.items()]
    if not len(table) or any(map(_needs_care, cells)) or _has_blank_row(table):
        return None
    return RawTable(str(path), cells, np.arange(len(table)) + skipped + 1, delimiter)


def _count_lines(path: pathlib.Path) -> int:
    """Without the empty ones at the end; -1 for a binary file."""
    ends = trailing = 0
    with files.open_unzipped(path) as file:
        while block := file.read(2**24):
            if b"\0" in block:
                return -1
            ends += block.count(b"\n")
            filled = len(block.rstrip(b"\r\n"))
            trailing = block.count(b"\n", filled) + (0 if filled else trailing)
    return ends - trailing + 1


def _needs_care(cells: Cells) -> bool:
    """Whether a cell is unusual, or may belong to a repeated header."""
    distinct = pa.chunked_array([chunk.dictionary for chunk in cells.values.chunks])
    plain = pc.utf8_lower(pc.utf8_trim_whitespace(pc.replace_substring(distinct, "_", " ")))
    is_name = pc.equal(plain, column_key(cells.name))
    return pc.any(pc.or_(is_name, pc.match_substring_regex(distinct, _UNUSUAL))).as_py()


def _has_blank_row(table: pa.Table) -> bool:
    for batch in table.to_batches():
        trimmed = (pc.utf8_trim_whitespace(c.dictionary).take(c.indices) for c in batch.columns)
        blank = [np.asarray(pc.equal(column, "")) for column in trimmed]
        if np.all(blank, axis=0).any():
            return True
    return False
