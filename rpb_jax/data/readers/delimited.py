"""CSV and TSV files as people save them: their top shows the delimiter and the header."""

import collections
import io
import itertools
import pathlib
import re
from collections.abc import Collection, Iterator
from typing import NamedTuple

from rpb_jax.base.errors import RpbError
from rpb_jax.data import limits
from rpb_jax.data.messages import Notes
from rpb_jax.data.options import ReadOptions
from rpb_jax.data.readers import headers, records
from rpb_jax.data.readers.csv_parsing import RecordParser
from rpb_jax.data.readers.csv_syntax import Dialect, unescape_backslashes
from rpb_jax.data.readers.records import NumberedRow
from rpb_jax.data.readers.splitting import Body, split_body
from rpb_jax.data.table import SKIPPED_FAULT, KeptColumns, RawTable, Visit

# A tie goes to the earlier one: commas also stand inside numbers and texts.
_DELIMITERS = "\t;|,"
_DELIMITER_NAMES = {"tab": "\t", "\\t": "\t", "space": " ", "comma": ",", "semicolon": ";"}
# A first line such as `sep=;` tells Excel the delimiter.
_EXCEL_HINT = re.compile(r'"?sep=(.)"?\s*', re.IGNORECASE)
# If lines are very long, fewer are looked at: about this many bytes, and at least this many lines.
_HEAD_BYTES = 2**20
_FEWEST_HEAD_LINES = 5


class _RewindableText:
    """A text in blocks of whole lines, whose top can be read several times."""

    def __init__(self, blocks: Iterator[bytes]) -> None:
        self._unread_blocks = blocks
        self._read_blocks: list[bytes] = []

    def read_lines(self, start: int, stop: int) -> Iterator[bytes]:
        """Yields the lines at the positions `start:stop`, counted from 0."""
        return itertools.islice(self._read_from_top(), start, stop)

    def read_rest(self, n_skipped_lines: int) -> Iterator[bytes]:
        """Returns the blocks below the first lines. The text cannot be rewound after that."""
        n_skipped_bytes = sum(map(len, self.read_lines(start=0, stop=n_skipped_lines)))
        first_block = b"".join(self._read_blocks)[n_skipped_bytes:]
        return itertools.chain([first_block], self._unread_blocks)

    def _read_from_top(self) -> Iterator[bytes]:
        """Yields all lines from the first on, and keeps each new block for the next time."""
        for block in self._read_blocks:
            yield from io.BytesIO(block)
        for block in self._unread_blocks:
            self._read_blocks.append(block)
            yield from io.BytesIO(block)


class _TextLayout(NamedTuple):
    """What the top of a file shows of how it is written.

    Attributes:
      dialect: Its delimiter and quotes.
      n_lines_above: The lines above the header, such as titles.
      has_row_names: Whether each row starts with a name that has no cell in the header, as in R.
    """

    dialect: Dialect
    n_lines_above: int
    has_row_names: bool


class _DelimiterFit(NamedTuple):
    """How well a delimiter explains the top of a file. Fits compare field by field.

    Attributes:
      finds_label: Whether some row then has a cell with the label column's name.
      splits_most_rows: Whether more than half of the rows then have several cells.
      n_alike_rows: How many rows then have the commonest width.
    """

    finds_label: bool
    splits_most_rows: bool
    n_alike_rows: int


def read_delimited(
    text: Iterator[bytes],
    path: pathlib.Path,
    options: ReadOptions,
    notes: Notes,
    *,
    keep_blank_rows: bool,
    is_kept: KeptColumns,
    expected: Collection[str],
) -> RawTable:
    """Reads a CSV file's columns as texts. See `read_up_to_body` and `split_body` for the rest."""
    body = read_up_to_body(text, path, options, notes, expected)
    table, lines = split_body(body, notes, keep_blank_rows=keep_blank_rows, is_kept=is_kept)
    names = body.parser.names
    n_cells = len(lines) * len(names)
    faults = {name: SKIPPED_FAULT for name in names if not is_kept(name, n_cells)}
    delimiter = body.parser.dialect.delimiter
    return RawTable(str(path), table, lines, notes, options, delimiter, faults=faults)


def scan_delimited(
    text: Iterator[bytes], path: pathlib.Path, options: ReadOptions, visit: Visit
) -> None:
    """Shows `visit` all rows and columns of a CSV file, block by block, without holding them."""
    body = read_up_to_body(text, path, options, Notes(), expected=())
    split_body(body, Notes(), keep_blank_rows=False, is_kept=_keep_no_column, visit=visit)


def _keep_no_column(name: str, n_cells: int) -> bool:
    return False


def read_up_to_body(
    text: Iterator[bytes],
    path: pathlib.Path,
    options: ReadOptions,
    notes: Notes,
    expected: Collection[str],
) -> Body:
    """Finds a CSV file's delimiter and header, and returns the text below them, not yet split.

    Args:
      text: The file's text in UTF-8, in blocks of whole lines.
      path: The file, for messages.
      options: What they leave open is detected.
      notes: Is told what was found.
      expected: The keys of the columns that an existing run takes, if there is one.
    """
    if options.quotes == "backslash":
        text = map(unescape_backslashes, text)
    source = _RewindableText(text)
    dialect, n_lines_above, has_row_names = _detect_layout(source, path, options)
    notes.form.append(f"cells split at {dialect.delimiter!r}")

    blanks = f"{dialect.delimiter} \n"
    titles = [
        line
        for line in source.read_lines(start=0, stop=n_lines_above)
        if line.decode().strip(blanks)
    ]
    head_lines = _read_head(source, n_lines_above, path)
    head = _split_filled_rows(head_lines, n_lines_above + 1, dialect, path)
    names = headers.read_header_names(head, path, options, notes, len(titles), expected)
    if has_row_names:
        names = ["", *names]
    parser = RecordParser(path, dialect, names, _find_body_width(head[1:], len(names)))

    first_row = head[0]
    if headers.parse_header_row(options) == headers.NO_HEADER:
        body_line = first_row.number
    else:
        # A quoted name may hold line breaks.
        header_end = first_row.number + "".join(first_row.cells).count("\n")
        if header_end > n_lines_above + len(head_lines):
            raise parser.make_open_quote_error(first_row.number)
        parser.check_record(first_row.cells, first_row.number, header_end)
        body_line = header_end + 1
    return Body(parser, source.read_rest(body_line - 1), body_line)


def _read_head(source: _RewindableText, n_skipped: int, path: pathlib.Path) -> list[str]:
    """Returns the first lines below the skipped ones. Refuses a line of too many columns."""
    lines = []
    n_bytes = 0
    for line in source.read_lines(n_skipped, n_skipped + headers.HEAD_ROWS):
        unquoted = re.sub(b'"[^"]*"', b"", line)
        n_delimiters = max(unquoted.count(delimiter) for delimiter in _DELIMITERS.encode())
        limits.check_table_size(rows=1, columns=n_delimiters + 1, where=path)
        lines.append(line.decode())
        n_bytes += len(line)
        if n_bytes > _HEAD_BYTES and len(lines) >= _FEWEST_HEAD_LINES:
            break
    return lines


def _split_filled_rows(
    lines: list[str], first_line: int, dialect: Dialect, path: pathlib.Path
) -> list[NumberedRow]:
    """Returns the rows that are not blank. Refuses lines that are too long to give any."""
    rows = [row for row in dialect.split(lines, first_line) if not records.is_blank_row(row.cells)]
    if not rows and max(map(len, lines), default=0) > limits.MAX_CELL_LENGTH:
        raise RpbError(
            f"{path}, row {first_line} has a cell of over {limits.MAX_CELL_LENGTH:,} characters: "
            "check the file, or --delimiter."
        )
    return rows


def _find_body_width(rows: list[NumberedRow], n_names: int) -> int:
    """Returns the commonest width of the rows that have no text beyond the header; 0 if none."""
    widths = [len(row.cells) for row in rows if records.is_blank_row(row.cells[n_names:])]
    if not widths:
        return 0
    width, _ = collections.Counter(widths).most_common(1)[0]
    return width


def _detect_layout(
    source: _RewindableText, path: pathlib.Path, options: ReadOptions
) -> _TextLayout:
    """Takes the delimiter and the header's line from the options, or else from the file's top."""
    header_row = headers.parse_header_row(options)
    label_key = headers.get_label_column_key(options)
    n_lines_above = header_row - 1 if header_row else 0
    head = _read_head(source, n_lines_above, path)

    delimiter = _parse_delimiter(options.delimiter)
    hint = _EXCEL_HINT.fullmatch(head[0]) if head else None
    if hint:
        delimiter = delimiter or hint[1]
        head = head[1:]
        n_lines_above += 1
    if delimiter is None:
        delimiter = _guess_delimiter(head, options.quotes, label_key)

    dialect = Dialect(delimiter, options.quotes)
    if header_row != headers.NO_HEADER and _has_row_names(head, dialect):
        return _TextLayout(dialect, n_lines_above, has_row_names=True)
    if header_row is None:
        rows = records.trim_rows(dialect.split(head))
        n_lines_above += headers.find_header_number(rows, label_key) - 1
    return _TextLayout(dialect, n_lines_above, has_row_names=False)


def _parse_delimiter(option: str | None) -> str | None:
    """Returns the character that --delimiter gives or names, or None if it is not given."""
    if option is None:
        return None
    delimiter = _DELIMITER_NAMES.get(option, option)
    if len(delimiter) != 1 or delimiter in '"\r\n':
        raise RpbError(f"--delimiter must be one character or 'tab', not {option!r}.")
    return delimiter


def _guess_delimiter(head: list[str], quotes: str | None, label_key: str) -> str:
    """Returns the delimiter that explains a file's first lines best."""
    fits = {each: _rate_delimiter(head, Dialect(each, quotes), label_key) for each in _DELIMITERS}
    best = max(fits, key=lambda delimiter: fits[delimiter])
    if fits[best].finds_label or fits[best].splits_most_rows:
        return best
    # Spaces stand inside many cells, so they count only where nothing else splits the file.
    with_spaces = Dialect(" ", quotes)
    fit = _rate_delimiter(head, with_spaces, label_key)
    is_convincing = fit.finds_label and fit.splits_most_rows
    if is_convincing or _has_row_names(head, with_spaces):
        return " "
    return best


def _rate_delimiter(head: list[str], dialect: Dialect, label_key: str) -> _DelimiterFit:
    """Splits a file's first lines in this dialect, and rates how much they look like a table."""
    rows = records.trim_rows(dialect.split(head))
    n_split_rows = sum(len(row.cells) > 1 for row in rows)
    return _DelimiterFit(
        finds_label=any(headers.has_label_name(row.cells, label_key) for row in rows),
        splits_most_rows=2 * n_split_rows > len(rows),
        n_alike_rows=headers.find_usual_width(rows).n_rows,
    )


def _has_row_names(head: list[str], dialect: Dialect) -> bool:
    """Whether every row starts with a quoted name of its own that the header has no cell for.

    R's write.table saves them so.
    """
    rows = [row for row in dialect.split(head) if row.cells]
    if len(rows) < 2:
        return False
    header, *below = rows
    # The quotes tell R's row names from a decimal comma that was taken for a delimiter.
    are_quoted = all(head[row.number - 1].startswith('"') for row in rows)
    have_one_cell_more = all(len(row.cells) == len(header.cells) + 1 for row in below)
    end_in_a_value = all(row.cells[-1] for row in below)
    are_distinct = len({row.cells[0] for row in below}) == len(below)
    return are_quoted and have_one_cell_more and end_in_a_value and are_distinct
