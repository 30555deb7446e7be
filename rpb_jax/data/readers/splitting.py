"""Splitting the text below a CSV file's header into examples, piece by piece.

Each piece is cut off between two records, parsed by a `RecordParser`, and rid of the rows that are
no examples: blank rows, repeated headers and comments.
"""

import dataclasses
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from rpb_jax.base.errors import RpbError
from rpb_jax.data import limits
from rpb_jax.data.cells import match_fully
from rpb_jax.data.messages import Notes
from rpb_jax.data.readers import csv_syntax, records, second_headers
from rpb_jax.data.readers.csv_parsing import ParsedPiece, RecordParser, TextPiece
from rpb_jax.data.readers.records import NumberedTable
from rpb_jax.data.table import KeptColumns, Visit

# Small pieces take less memory, but each piece costs some time for every column.
_PIECE_BYTES_PER_COLUMN = 2**19
_STARTS_WITH_HASH = "(?s) *#.*"


class Body(NamedTuple):
    """The part of a CSV file below its header. It can be split only once.

    Attributes:
      parser: It holds the file's name, its dialect and the columns' names.
      blocks: The text, in blocks of whole lines.
      first_line: The number of the line at which the text starts.
    """

    parser: RecordParser
    blocks: Iterable[bytes]
    first_line: int


class _Comment(NamedTuple):
    """A row that starts with # and does not fit the header: its line, and its number of cells."""

    line: int
    width: int


@dataclasses.dataclass
class _Irregularities:
    """What the pieces so far have shown that can only be judged at the end of the file.

    Attributes:
      n_empty_lines: The lines that belong to no record.
      last_filled_line: The number of the last line that is not empty; 0 if there is none.
      comments: The rows that were left out as comments.
      has_data_with_hash: Whether a row that fits the header starts with # too.
      lines_with_unnamed_cell: The rows that lost a filled cell, whose column has no name.
    """

    n_empty_lines: int = 0
    last_filled_line: int = 0
    comments: list[_Comment] = dataclasses.field(default_factory=list)
    has_data_with_hash: bool = False
    lines_with_unnamed_cell: list[int] = dataclasses.field(default_factory=list)


def split_body(
    body: Body,
    notes: Notes,
    *,
    keep_blank_rows: bool,
    is_kept: KeptColumns,
    visit: Visit | None = None,
) -> NumberedTable:
    """Reads the examples of a CSV file, or refuses a broken row.

    Args:
      body: The text below the header.
      notes: Gets the counts of the rows that are left out, and the warnings.
      keep_blank_rows: Whether a row of empty cells is an example.
      is_kept: Says which columns to keep. Once it drops one, it must for all larger tables too.
      visit: Is shown each piece's examples with all their columns, kept or not.

    Returns:
      The examples as texts under the header's names, and the line on which each starts. A column
      that is not kept holds only nulls.
    """
    parser = body.parser
    seen = _Irregularities()
    parts = []
    n_rows = 0
    for examples in _read_pieces(body, keep_blank_rows, notes, seen):
        if visit is not None and len(examples.numbers):
            visit(n_rows, _apply_header_names(examples.table, parser.names, len(examples.numbers)))
        n_rows += len(examples.numbers)
        compact = _compact_columns(examples.table, parser, is_kept, n_rows)
        parts.append(NumberedTable(compact, examples.numbers))
        pa.default_memory_pool().release_unused()  # Or it holds on to many pieces' memory.
    if seen.last_filled_line == 0:
        raise RpbError(f"{parser.path} has no rows of data: give at least one example.")

    # Empty lines at the end of the file are no examples, even where other empty lines are.
    lines = np.concatenate([part.numbers for part in parts])
    n_examples = int(np.searchsorted(lines, seen.last_filled_line, "right"))
    notes.left_out["blank"] += seen.n_empty_lines + len(lines) - n_examples
    _report_irregularities(seen, parser, notes)

    kept_to_the_end = parts[-1].table.column_names
    table = pa.concat_tables(part.table.select(kept_to_the_end) for part in parts)
    table = _apply_header_names(table.slice(0, n_examples), parser.names, n_examples)
    return NumberedTable(table, lines[:n_examples])


def _read_pieces(
    body: Body, keep_blank_rows: bool, notes: Notes, seen: _Irregularities
) -> Iterator[NumberedTable]:
    """Yields the examples of each piece that has records, and adds what else it holds to `seen`."""
    parser = body.parser
    # In a table of one column, an empty line is how a missing value looks.
    keeps_empty_lines = keep_blank_rows and parser.n_named == 1
    for piece in _cut_into_pieces(body):
        n_final_line_ends = len(piece.text) - len(piece.text.rstrip(b"\n"))
        if n_final_line_ends < len(piece.text):
            seen.last_filled_line = piece.first_line + piece.n_lines - n_final_line_ends

        parsed = parser.parse(piece, keeps_empty_lines=keeps_empty_lines)
        if parsed is None:
            seen.n_empty_lines += piece.n_lines
            continue
        n_lines_in_records = int(np.sum(parsed.last_lines - parsed.first_lines + 1))
        seen.n_empty_lines += piece.n_lines - n_lines_in_records
        yield _select_examples(parsed, parser, keep_blank_rows, notes, seen)


def _cut_into_pieces(body: Body) -> Iterator[TextPiece]:
    """Gathers the blocks into larger pieces, and cuts these between two records."""
    parser = body.parser
    dialect = parser.dialect
    piece_bytes = min(_PIECE_BYTES_PER_COLUMN * (len(parser.fields) + 1), limits.MAX_LINE_BYTES)
    line = body.first_line
    pending = bytearray()
    for block in body.blocks:
        if len(pending) >= piece_bytes:
            end = csv_syntax.find_end_of_records(pending, dialect)
            piece = _make_piece(bytes(pending[:end]), line, dialect)
            pending = pending[end:]
            yield piece
            line += piece.n_lines
            if len(pending) > limits.MAX_LINE_BYTES:
                raise parser.make_open_quote_error(line)
        if not dialect.delimiter.isascii():
            block = block.replace(dialect.delimiter.encode(), dialect.ascii_delimiter.encode())
        pending += block
    yield _make_piece(bytes(pending), line, dialect)


def _make_piece(text: bytes, first_line: int, dialect: csv_syntax.Dialect) -> TextPiece:
    text = csv_syntax.strip_leading_spaces(text, dialect)
    return TextPiece(text, first_line, text.count(b"\n"))


def _select_examples(
    parsed: ParsedPiece,
    parser: RecordParser,
    keep_blank_rows: bool,
    notes: Notes,
    seen: _Irregularities,
) -> NumberedTable:
    """Drops blank rows, repeated headers and comments, and adds them to `notes` or `seen`."""
    lines = parsed.first_lines
    are_blank = records.are_blank(parsed.joined)
    are_headers = second_headers.find_repeated_headers(
        parsed.joined, parser.names, lines, parser.path
    )

    are_short = np.zeros(len(lines), bool)
    are_comments = np.zeros(len(lines), bool)
    for row, cells in parsed.odd_rows.items():
        are_short[row] = len(cells) < parser.n_named
        if parser.is_ragged(cells):  # The parser has refused all ragged rows but comments.
            are_comments[row] = True
            seen.comments.append(_Comment(lines[row], len(cells)))
        elif not records.is_blank_row(cells[len(parser.fields) :]):
            seen.lines_with_unnamed_cell.append(lines[row])

    start_with_hash = match_fully(parsed.joined, _STARTS_WITH_HASH)
    if (start_with_hash & ~are_comments & ~are_headers).any():
        seen.has_data_with_hash = True

    if keep_blank_rows:
        # Such a row is an example only if it has all its delimiters, unlike a line of spaces.
        if parser.n_named > 1:
            notes.blank_rows += int(np.sum(are_blank & ~are_short))
        are_blank &= are_short
    left_out = {"blank": are_blank, "the header again": are_headers, "comments": are_comments}
    return records.drop_rows(NumberedTable(parsed.table, lines), left_out, notes)


def _compact_columns(
    table: pa.Table, parser: RecordParser, is_kept: KeptColumns, n_rows_so_far: int
) -> pa.Table:
    """Returns a piece's kept columns as codes, so that a repeated cell takes its memory once."""
    n_cells = n_rows_so_far * len(parser.names)
    named_fields = zip(parser.fields, parser.names, strict=False)
    kept = [field for field, name in named_fields if is_kept(name, n_cells)]
    limits.check_table_size(n_rows_so_far, len(kept), parser.path)
    return pa.Table.from_arrays([table[field].dictionary_encode() for field in kept], kept)


def _report_irregularities(seen: _Irregularities, parser: RecordParser, notes: Notes) -> None:
    """Refuses comments that may be broken rows of data, and warns of what else may be lost."""
    if seen.comments and seen.has_data_with_hash:
        first = seen.comments[0]
        raise parser.make_ragged_row_error(first.line, first.width)
    split_comments = [comment for comment in seen.comments if comment.width > 1]
    if split_comments:
        first = split_comments[0]
        notes.warnings.append(
            f"{parser.path}, row {first.line} starts with # and has {first.width} cells where the "
            f"header has {len(parser.names)}, so it is left out as a comment. If it is data, "
            "complete it."
        )
    if seen.lines_with_unnamed_cell:
        line = seen.lines_with_unnamed_cell[0]
        notes.warnings.append(f"{parser.path}, row {line}: a cell without a name is left out.")


def _apply_header_names(table: pa.Table, names: list[str], n_rows: int) -> pa.Table:
    """Gives columns that are named by position the header's names. Absent ones hold only nulls."""
    by_position = dict(zip(map(int, table.column_names), table.columns, strict=True))
    columns = [by_position.get(position, pa.nulls(n_rows)) for position in range(len(names))]
    return pa.table(columns, names)
