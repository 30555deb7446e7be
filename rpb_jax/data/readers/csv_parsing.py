"""Parsing a piece of a CSV file with Arrow, and refusing a broken record by the number of its line.

Arrow is quick, but it counts records and not lines, takes only records of one width, and lets stray
quotes pass. `RecordParser` makes up for all three.
"""

import functools
import io
import pathlib
import re
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from rpb_jax.base.errors import RpbError
from rpb_jax.data import limits
from rpb_jax.data.cells import as_arrow, as_numpy, make_text_array
from rpb_jax.data.messages import shorten_error
from rpb_jax.data.readers import csv_syntax, records
from rpb_jax.data.readers.csv_syntax import Dialect

_COMMENT = re.compile(r"\s*#(\s|#|$)")


class TextPiece(NamedTuple):
    """Consecutive whole records of a file.

    Attributes:
      text: In UTF-8, with the dialect's `ascii_delimiter`.
      first_line: The number of its first line in the file.
      n_lines: How many lines it has, the empty ones too.
    """

    text: bytes
    first_line: int
    n_lines: int


class ParsedPiece(NamedTuple):
    """The records of a piece, each as a row of texts. Blank rows and comments are still among them.

    Attributes:
      table: The cells, in columns that are named by their positions: "0", "1" and so on.
      joined: Each row as one text; see `records.join_cells`.
      first_lines: The line on which each row starts.
      last_lines: The line on which it ends.
      odd_rows: By position, the cells of the rows that were padded or cut to the table's width.
    """

    table: pa.Table
    joined: pa.ChunkedArray
    first_lines: np.ndarray
    last_lines: np.ndarray
    odd_rows: dict[int, list[str]]


class RecordParser:
    """Parses the records below one header.

    Rows may end in a delimiter though the header does not, or the reverse. So a row is accepted if
    it reaches the last column that has a name, and has only blank cells beyond the header's.

    Args:
      path: The file, for messages.
      dialect: Its delimiter and quotes.
      names: The header's cells.
      usual_width: How many cells most rows have. Rows of that width are parsed fastest.

    Attributes:
      n_named: The number of columns up to the last that has a name, and at least 1.
      fields: The names of the columns of a `ParsedPiece`.
    """

    def __init__(
        self, path: pathlib.Path, dialect: Dialect, names: list[str], usual_width: int
    ) -> None:
        self.path = path
        self.dialect = dialect
        self.names = names
        named_positions = [position for position, name in enumerate(names) if name.strip()]
        self.n_named = max(named_positions, default=0) + 1
        self.fields = [str(position) for position in range(max(self.n_named, usual_width))]

    def parse(self, piece: TextPiece, *, keeps_empty_lines: bool) -> ParsedPiece | None:
        """Parses a piece, or refuses its first broken record. Returns None if it has no records."""
        text, line_numbers = _number_lines(piece, keeps_empty_lines)
        if len(line_numbers) == 0:
            return None
        table, odd_rows = self._read_with_arrow(text, line_numbers)
        table = self._insert_odd_rows(table, odd_rows)
        table = self._restore_delimiter(table)

        # A row takes one line, and one more for each line break within its cells.
        joined = records.join_cells(table.columns)
        heights = as_numpy(pc.count_substring(joined, "\n")) + 1
        ends = np.cumsum(heights)
        first_lines = line_numbers[ends - heights]
        if ends[-1] > len(line_numbers):  # The last cell has swallowed the last line's end.
            raise self.make_open_quote_error(first_lines[-1])

        parsed = ParsedPiece(table, joined, first_lines, line_numbers[ends - 1], odd_rows)
        self._check_extra_columns(parsed)
        self._check_long_records(parsed)
        self._check_closing_quotes(piece)
        return parsed

    def check_record(self, cells: list[str], first_line: int, last_line: int) -> None:
        """Refuses the record on these lines if a stray quote seems to have joined them."""
        if max(map(len, cells)) > limits.MAX_CELL_LENGTH:
            raise self.make_open_quote_error(first_line)
        if self.dialect.quotes is not None:  # The user has said what quotes mean.
            return
        if csv_syntax.looks_like_several_rows(cells, self.dialect.delimiter):
            raise RpbError(
                f"{self.path}, row {first_line}: a quote joins this line to line {last_line}, "
                "though each looks like a row of its own. Pass --quotes=literal if quotes are "
                "ordinary characters, or --quotes=csv if this is one cell."
            )

    def is_ragged(self, cells: list[str]) -> bool:
        """Whether a row that is not blank lacks a named column, or has text beyond the header."""
        is_short = len(cells) < self.n_named and not records.is_blank_row(cells)
        return is_short or not records.is_blank_row(cells[len(self.names) :])

    def make_ragged_row_error(self, line: int, width: int) -> RpbError:
        return RpbError(
            f"{self.path}, row {line} has {width} cells where the header has {len(self.names)}: "
            "mend or remove it, or check --delimiter, --header_row and --quotes."
        )

    def make_open_quote_error(self, line: int) -> RpbError:
        """Makes the refusal of a record that starts on this line and does not seem to end."""
        return RpbError(
            f"{self.path}, row {line}: a quote is never closed or a cell is over "
            f"{limits.MAX_CELL_LENGTH:,} characters long; if quotes are ordinary characters, pass "
            "--quotes=literal, and if the file is truncated, copy it again."
        )

    def _read_with_arrow(
        self, text: np.ndarray, line_numbers: np.ndarray
    ) -> tuple[pa.Table, dict[int, list[str]]]:
        """Returns the records of the usual width, and by position the cells of the others."""
        dialect = self.dialect._replace(delimiter=self.dialect.ascii_delimiter)
        odd_rows: dict[int, list[str]] = {}
        read_options = pyarrow.csv.ReadOptions(
            use_threads=False, block_size=len(text), column_names=self.fields
        )
        parse_options = pyarrow.csv.ParseOptions(
            delimiter=dialect.delimiter,
            quote_char='"' if dialect.has_quoted_cells else False,
            newlines_in_values=True,
            ignore_empty_lines=False,
            invalid_row_handler=functools.partial(self._collect_odd_row, dialect, odd_rows),
        )
        convert_options = pyarrow.csv.ConvertOptions(
            check_utf8=False, column_types=dict.fromkeys(self.fields, pa.large_string())
        )
        try:
            table = pyarrow.csv.read_csv(
                pa.py_buffer(text), read_options, parse_options, convert_options
            )
        except pa.ArrowInvalid as error:
            self._refuse_first_broken_record(text, line_numbers, dialect)
            raise RpbError(f"{self.path} cannot be split ({shorten_error(error)}).") from error
        return table, odd_rows

    def _collect_odd_row(
        self, dialect: Dialect, odd_rows: dict[int, list[str]], record: pyarrow.csv.InvalidRow
    ) -> str:
        """Arrow's handler for a record of another width: adds it to `odd_rows` unless it is broken.

        Returns:
          What Arrow is to do: "skip" the record, or stop with an "error".
        """
        if record.actual_columns > limits.MAX_COLUMNS:
            return "error"
        cells = next(dialect.split([record.text + "\n"])).cells
        if not cells or self._is_broken(cells):
            return "error"
        odd_rows[record.number - 1] = cells
        return "skip"

    def _refuse_first_broken_record(
        self, text: np.ndarray, line_numbers: np.ndarray, dialect: Dialect
    ) -> None:
        """Splits the text again in Python, to name the line of the record that stopped Arrow."""
        # The space gives an empty line one cell, so that only a failed row has none.
        lines = (" " + line.decode() for line in io.BytesIO(text.tobytes()))
        for number, cells in dialect.split(lines):
            line = line_numbers[number - 1]
            if not cells:
                raise self.make_open_quote_error(line) from None
            is_broken = self._is_broken(cells)
            if is_broken and cells[-1].endswith("\n"):
                raise self.make_open_quote_error(line) from None
            limits.check_table_size(rows=1, columns=len(cells), where=self.path)
            if is_broken:
                raise self.make_ragged_row_error(line, len(cells)) from None

    def _is_broken(self, cells: list[str]) -> bool:
        """Whether a row is ragged and no comment, or would lose lines when its end is cut off."""
        is_comment = bool(_COMMENT.match(cells[0])) and "\n" not in "".join(cells)
        loses_lines = "\n" in "".join(cells[len(self.fields) :])
        return loses_lines or (self.is_ragged(cells) and not is_comment)

    def _insert_odd_rows(self, table: pa.Table, odd_rows: dict[int, list[str]]) -> pa.Table:
        """Puts the rows that Arrow skipped back in their places, padded or cut to its width."""
        if not odd_rows:
            return table
        width = len(self.fields)
        padding = [""] * width
        fitted_rows = [(cells + padding)[:width] for cells in odd_rows.values()]
        columns = [make_text_array(column) for column in zip(*fitted_rows, strict=True)]
        table = pa.concat_tables([table, pa.table(columns, self.fields)])

        odd_positions = list(odd_rows)
        usual_positions = np.delete(np.arange(len(table)), odd_positions)
        positions = np.concatenate([usual_positions, odd_positions])
        return table.take(as_arrow(np.argsort(positions)))

    def _restore_delimiter(self, table: pa.Table) -> pa.Table:
        """Puts the delimiter back into quoted cells, where its stand-in has replaced it too."""
        delimiter = self.dialect.delimiter
        if delimiter.isascii():
            return table
        stand_in = csv_syntax.DELIMITER_STAND_IN
        columns = [pc.replace_substring(column, stand_in, delimiter) for column in table.columns]
        return pa.table(columns, self.fields)

    def _check_extra_columns(self, parsed: ParsedPiece) -> None:
        """Refuses text in a column that lies beyond the header."""
        for column in parsed.table.columns[len(self.names) :]:
            is_filled = ~records.are_blank(column)
            if is_filled.any():
                line = parsed.first_lines[is_filled.argmax()]
                raise self.make_ragged_row_error(line, parsed.table.num_columns)

    def _check_long_records(self, parsed: ParsedPiece) -> None:
        """Applies `check_record` to the few records that can fail it: long or of several lines."""
        is_suspect = as_numpy(pc.binary_length(parsed.joined)) > limits.MAX_CELL_LENGTH
        if self.dialect.quotes is None:
            is_suspect |= parsed.last_lines > parsed.first_lines
        for row in np.flatnonzero(is_suspect):
            cells = parsed.joined[row].as_py().split(records.CELL_SEPARATOR)
            self.check_record(cells, parsed.first_lines[row], parsed.last_lines[row])

    def _check_closing_quotes(self, piece: TextPiece) -> None:
        """Refuses a cell that goes on after its closing quote, which Arrow would silently drop."""
        if self.dialect.quotes is not None:  # The user has said what quotes mean.
            return
        lines_above = csv_syntax.find_text_after_quote(piece.text, self.dialect)
        if lines_above is None:
            return
        line = piece.first_line + lines_above
        raise RpbError(
            f"{self.path}, row {line}: a cell goes on after its closing quote. Pass "
            '--quotes=backslash if a quote within a cell is written \\", --quotes=literal if '
            "quotes are ordinary characters, or --quotes=csv to drop that pair of quotes."
        )


def _number_lines(piece: TextPiece, keeps_empty_lines: bool) -> tuple[np.ndarray, np.ndarray]:
    """Drops a piece's empty lines, unless they are to be kept.

    Returns:
      The remaining text as an array of bytes, and each of its lines' number in the file.
    """
    text = np.frombuffer(piece.text, np.uint8)
    if keeps_empty_lines or not _has_empty_lines(piece.text):
        return text, piece.first_line + np.arange(piece.n_lines)
    is_line_end = text == ord("\n")
    is_line_start = np.concatenate([[True], is_line_end[:-1]])
    is_empty_line = is_line_start & is_line_end
    kept_lines = np.flatnonzero(~is_empty_line[is_line_end])
    return text[~is_empty_line], piece.first_line + kept_lines


def _has_empty_lines(text: bytes) -> bool:
    return text.startswith(b"\n") or b"\n\n" in text
