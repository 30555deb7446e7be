"""Arrow splits the rows of a text file. This finds each one's line, and refuses a broken one."""

import csv
import functools
import io
import pathlib
import re
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from rpb_jax.base.errors import RpbError
from rpb_jax.data import limits
from rpb_jax.data.cells import as_arrow, as_numpy, matching, text_array
from rpb_jax.data.messages import Notes, first_line
from rpb_jax.data.readers import records, second_headers
from rpb_jax.data.readers.records import Record
from rpb_jax.data.table import KeptColumns, Visit

_COMMENT = re.compile(r"\s*#(\s|#|$)")
_NUMERAL = re.compile(r"\s*[+-]?[\d.,]+\s*")
# Stands in for a delimiter of several bytes, which Arrow does not take.
_STAND_IN = "\x1e"
_BYTES_A_COLUMN = 2**19


class Layout(NamedTuple):
    """The character between cells, and the option --quotes."""

    delimiter: str
    quotes: str | None

    def split(self, lines: Iterable[str], first: int = 1) -> Iterator[Record]:
        """The records of a few lines. One that cannot be split has no cells, and is the last."""
        quoting: Any = csv.QUOTE_NONE if self.quotes == "literal" else csv.QUOTE_MINIMAL
        reader = csv.reader(lines, delimiter=self.delimiter, skipinitialspace=True, quoting=quoting)
        start = first
        try:
            for cells in reader:
                yield start, cells
                start = first + reader.line_num
        except csv.Error:
            yield start, []


class Body:
    """Splits the rows below a header, once.

    Args:
      path: The file, for messages.
      layout: How they are split.
      names: The header's cells.
      usual_width: Rows may end in a delimiter though the header does not, or the reverse.
    """

    def __init__(
        self, path: pathlib.Path, layout: Layout, names: list[str], usual_width: int
    ) -> None:
        self._path, self._layout, self._names = path, layout, names
        self._named = max(i for i, name in enumerate(names, 1) if name.strip() or i == 1)
        self._fields = list(map(str, range(max(self._named, usual_width))))

    def split(
        self,
        blocks: Iterable[bytes],
        first: int,
        notes: Notes,
        keep_blank: bool,
        is_kept: KeptColumns,
        visit: Visit | None = None,
    ) -> tuple[Any, np.ndarray]:
        """The examples in blocks of whole lines, from line `first` on; and the line of each.

        `visit` is shown all their columns, also those that are not kept.
        """
        # In a table of one column an empty line is a missing value, unless only such lines follow.
        keeps_empty = keep_blank and self._named == 1
        parts, comments, unnamed, has_hashes = [], [], [], False
        n_blank, n_cells, last_filled = 0, 0, 0
        for piece, start, n_lines in self._pieces(blocks, first):
            n_blank += n_lines
            if filled := len(piece.rstrip(b"\n")):
                last_filled = start + n_lines - (len(piece) - filled)
            text, lines = _numbered_lines(piece, start, n_lines, keeps_empty)
            if not len(lines):
                continue
            table, odd = self._table(text, lines)
            rows = records.as_rows(table.columns)
            heights = as_numpy(pc.count_substring(rows, "\n")) + 1
            ends = np.cumsum(heights)
            numbers = lines[ends - heights]
            if ends[-1] > len(lines):  # The last cell holds the last line's end.
                raise self._open_quote(numbers[-1])
            self._check(table, rows, numbers, lines[ends - 1])
            n_blank -= np.sum(lines[ends - 1] - numbers + 1)
            self._check_closing_quotes(piece, start)
            are_blank = records.are_blank(rows)
            are_headers = second_headers.find(rows, self._names, numbers, self._path)
            are_short, are_comments = np.zeros((2, len(rows)), bool)
            for row, cells in odd.items():
                are_short[row], are_comments[row] = len(cells) < self._named, self._is_ragged(cells)
                if not (are_comments[row] or records.is_blank(cells[len(self._fields) :])):
                    unnamed.append(numbers[row])
            comments += [(numbers[row], len(odd[row])) for row in odd if are_comments[row]]
            has_hashes |= (matching(rows, "(?s) *#.*") & ~are_comments & ~are_headers).any()
            notes.blank_rows += keep_blank * (self._named > 1) * int(np.sum(are_blank & ~are_short))
            are_blank &= are_short | (not keep_blank)
            part, numbers = records.without(
                table, numbers, notes, are_blank, are_headers, are_comments
            )
            if visit is not None and len(part):
                visit(n_cells // len(self._names), self.name_columns(part, len(part)))
            n_cells += len(part) * len(self._names)
            places = zip(self._fields, self._names, strict=False)
            kept = [field for field, name in places if is_kept(name, n_cells)]
            limits.check_table_size(n_cells // len(self._names), len(kept), self._path)
            # As codes, the cells that repeat take their memory once.
            coded = [part[field].dictionary_encode() for field in kept]
            parts.append((pa.Table.from_arrays(coded, kept), numbers))
            pa.default_memory_pool().release_unused()  # Or it holds on to many blocks' memory.
        if not last_filled:
            raise RpbError(f"{self._path} has no rows of data: give at least one example.")
        numbers = np.concatenate([numbers for _, numbers in parts])
        n_rows = int(np.searchsorted(numbers, last_filled, "right"))
        notes.left_out["blank"] += int(n_blank) + len(numbers) - n_rows
        if comments and has_hashes:  # Where a row of data starts with #, a short one is no comment.
            raise self._ragged(*comments[0])
        for line, width in [comment for comment in comments if comment[1] > 1][:1]:
            notes.warnings.append(
                f"{self._path}, row {line} starts with # and has {width} cells where the header "
                f"has {len(self._names)}, so it is left out as a comment. If it is data, "
                "complete it."
            )
        for line in unnamed[:1]:
            notes.warnings.append(f"{self._path}, row {line}: a cell without a name is left out.")
        table = pa.concat_tables(part.select(kept) for part, _ in parts)
        return table.slice(0, n_rows), numbers[:n_rows]

    def name_columns(self, table: Any, n_rows: int) -> Any:
        """What `split` gave, under the header's names. A column that it lacks has no values."""
        found = dict(zip(map(int, table.column_names), table.columns, strict=True))
        columns = [found.get(place, pa.nulls(n_rows)) for place in range(len(self._names))]
        return pa.table(columns, self._names)

    def _pieces(self, blocks: Iterable[bytes], first: int) -> Iterator[tuple[bytes, int, int]]:
        """The text, cut between records; with each piece's first line, and how many it has."""
        # Small pieces take less memory, but each costs some time for every column.
        size = min(_BYTES_A_COLUMN * (len(self._fields) + 1), limits.MAX_LINE_BYTES)
        layout, rest = self._layout, bytearray()
        for block in blocks:
            if len(rest) >= size:
                end = _whole_records(rest, layout)
                piece, rest = _prepared(bytes(rest[:end]), layout), rest[end:]
                yield piece, first, (n_lines := piece.count(b"\n"))
                first += n_lines
                if len(rest) > limits.MAX_LINE_BYTES:
                    raise self._open_quote(first)
            if not layout.delimiter.isascii():
                block = block.replace(layout.delimiter.encode(), _STAND_IN.encode())
            rest += block
        yield _prepared(bytes(rest), layout), first, rest.count(b"\n")

    def _table(self, text: Any, lines: np.ndarray) -> tuple[Any, dict[int, list[str]]]:
        """A row for each record; and by row, the cells of those that have another width."""
        layout = self._layout._replace(delimiter=_one_byte(self._layout.delimiter))
        odd: dict[int, list[str]] = {}
        options = (
            pyarrow.csv.ReadOptions(
                use_threads=False, block_size=len(text), column_names=self._fields
            ),
            pyarrow.csv.ParseOptions(
                delimiter=layout.delimiter,
                quote_char=layout.quotes != "literal" and '"',
                newlines_in_values=True,
                ignore_empty_lines=False,
                invalid_row_handler=functools.partial(self._on_odd_record, layout, odd),
            ),
            pyarrow.csv.ConvertOptions(
                check_utf8=False, column_types=dict.fromkeys(self._fields, pa.large_string())
            ),
        )
        try:
            table = pyarrow.csv.read_csv(pa.py_buffer(text), *options)
        except pa.ArrowInvalid as error:
            # Arrow counts records and not lines.
            for start, cells in layout.split(" " + line.decode() for line in io.BytesIO(text)):
                if not cells or (cells[-1].endswith("\n") and self._is_broken(cells)):
                    raise self._open_quote(lines[start - 1]) from None
                limits.check_table_size(1, len(cells), self._path)
                if self._is_broken(cells):
                    raise self._ragged(lines[start - 1], len(cells)) from None
            raise RpbError(f"{self._path} cannot be split ({first_line(error)}).") from error
        return self._with_odd_records(table, odd), odd

    def _on_odd_record(self, layout: Layout, odd: dict[int, list[str]], record: Any) -> str:
        is_narrow = record.actual_columns <= limits.MAX_COLUMNS
        _, cells = next(layout.split([record.text + "\n" if is_narrow else ""]))
        if not cells or self._is_broken(cells):
            return "error"
        odd[record.number - 1] = cells
        return "skip"

    def _is_broken(self, cells: list[str]) -> bool:
        is_comment = _COMMENT.match(cells[0]) and "\n" not in "".join(cells)
        hides_lines = "\n" in "".join(cells[len(self._fields) :])
        return hides_lines or (self._is_ragged(cells) and not is_comment)

    def _is_ragged(self, cells: list[str]) -> bool:
        is_short = len(cells) < self._named and not records.is_blank(cells)
        return is_short or not records.is_blank(cells[len(self._names) :])

    def _with_odd_records(self, table: Any, odd: dict[int, list[str]]) -> Any:
        if odd:
            width = len(self._fields)
            padded = zip(*((cells + [""] * width)[:width] for cells in odd.values()), strict=True)
            others = pa.table(list(map(text_array, padded)), self._fields)
            table = pa.concat_tables([table, others])
            rows = np.r_[np.delete(np.arange(len(table)), list(odd)), list(odd)]
            table = table.take(as_arrow(np.argsort(rows)))
        if self._layout.delimiter.isascii():
            return table
        columns = [pc.replace_substring(c, _STAND_IN, self._layout.delimiter) for c in table]
        return pa.table(columns, self._fields)

    def _check(self, table: Any, rows: Any, first: np.ndarray, last: np.ndarray) -> None:
        """Refuses what Arrow lets pass. `first` and `last` are the lines of each of the rows."""
        for column in table.columns[len(self._names) :]:
            for row in np.flatnonzero(~matching(column, records.BLANK)):
                raise self._ragged(first[row], table.num_columns)
        is_long = as_numpy(pc.binary_length(rows)) > limits.MAX_CELL_LENGTH
        for row in np.flatnonzero(is_long | (last > first) & (self._layout.quotes is None)):
            self.check_record(rows[row].as_py().split(records.JOINT), first[row], last[row])

    def _check_closing_quotes(self, piece: bytes, first: int) -> None:
        """Refuses a cell that goes on after its closing quote, which Arrow would silently drop."""
        if self._layout.quotes is not None or b'"' not in piece:
            return
        delimiter = re.escape(_one_byte(self._layout.delimiter))
        cell = f'(?:"(?:[^"]|"")*"[ \t\xa0]*|[^"{delimiter}\n][^{delimiter}\n]*|)[{delimiter}\n]'
        text = piece.decode()
        # RE2 is much quicker, but only Python's engine says where the match ends.
        if matching(text_array([text]), f"(?:{cell})*")[0]:
            return
        sound = re.match(f"(?:{cell})*+", text)
        line = first + text.count("\n", 0, sound.end() if sound else 0)
        raise RpbError(
            f"{self._path}, row {line}: a cell goes on after its closing quote. Pass "
            '--quotes=backslash if a quote within a cell is written \\", --quotes=literal if '
            "quotes are ordinary characters, or --quotes=csv to drop that pair of quotes."
        )

    def check_record(self, cells: list[str], first: int, last: int, is_open: bool = False) -> None:
        """Refuses the record of these lines if a stray quote seems to have joined them."""
        if is_open or max(map(len, cells)) > limits.MAX_CELL_LENGTH:
            raise self._open_quote(first)
        if self._layout.quotes is None and _are_rows(cells, self._layout.delimiter):
            raise RpbError(
                f"{self._path}, row {first}: a quote joins this line to line {last}, though each "
                "looks like a row of its own. Pass --quotes=literal if quotes are ordinary "
                "characters, or --quotes=csv if this is one cell."
            )

    def _ragged(self, line: int, width: int) -> RpbError:
        return RpbError(
            f"{self._path}, row {line} has {width} cells where the header has {len(self._names)}: "
            "mend or remove it, or check --delimiter, --header_row and --quotes."
        )

    def _open_quote(self, line: int) -> RpbError:
        return RpbError(
            f"{self._path}, row {line}: a quote is never closed or a cell is over "
            f"{limits.MAX_CELL_LENGTH:,} characters long; if quotes are ordinary characters, pass "
            "--quotes=literal, and if the file is truncated, copy it again."
        )


def _one_byte(delimiter: str) -> str:
    return delimiter if delimiter.isascii() else _STAND_IN


def _whole_records(text: bytearray, layout: Layout) -> int:
    """Where the last record ends that is not cut off inside a quote."""
    if layout.quotes == "literal":
        return len(text)
    delimiter = re.escape(_one_byte(layout.delimiter)).encode()
    # After a lone quote that starts no cell none is open, and pairs of quotes do not change that.
    # So only the lines below the last such one are gone through cell by cell.
    above = b'.*"(?<=[^%b\n "]")(?!")[^"\n]*+(?:""[^"\n]*+)*\n' % delimiter
    cell = b'(?> *(?:"[^"]*+")*)(?!")[^%b\n]*+' % delimiter
    record = b"(?:%b%b)*%b\n" % (cell, delimiter, cell)
    whole = re.match(b'(?s)(?:%b)?(?>[^"]*\n|%b)*' % (above, record), text)
    return whole.end() if whole else 0


def _prepared(text: bytes, layout: Layout) -> bytes:
    """Without the spaces that would hide a cell's opening quote from Arrow, or make empty cells."""
    delimiter = re.escape(_one_byte(layout.delimiter)).encode()
    if layout.delimiter == " " or re.search(b' "(?<![^%b\n ] ")' % delimiter, text):
        quoted = b"(?!)" if layout.quotes == "literal" else b'"(?:[^"]++|"")*+"?'
        cell_start = b"(?<![^%b\n])(?: *+(%b)| ++)" % (delimiter, quoted)
        return re.sub(cell_start, rb"\1", text)
    return text


def _numbered_lines(
    text: bytes, first: int, n_lines: int, keeps_empty: bool
) -> tuple[np.ndarray, np.ndarray]:
    """The text without its empty lines, unless they are kept, and the numbers of its lines."""
    codes = np.frombuffer(text, np.uint8)
    if keeps_empty or not (b"\n\n" in text or text.startswith(b"\n")):
        return codes, first + np.arange(n_lines)
    is_end = codes == ord("\n")
    is_dropped = is_end & np.r_[True, is_end[:-1]]
    codes = codes[~is_dropped]
    n_dropped = np.flatnonzero(is_end & ~is_dropped) - np.flatnonzero(codes == ord("\n"))
    return codes, first + np.arange(len(n_dropped)) + n_dropped


def _are_rows(cells: list[str], delimiter: str) -> bool:
    """Whether a record of several lines looks like rows between two stray quotes."""
    rows = [line.split(delimiter) for line in delimiter.join(cells).split("\n") if line.strip()]
    # Prose holds no tabs, but each of its lines may have the right number of commas by chance.
    ends = (rows[0], rows[-1]) if rows and delimiter in "\t|" else rows
    if not len(rows) > 1 < len(cells) or any(len(row) != len(cells) for row in ends):
        return False
    has_numbers = any(all(map(_NUMERAL.fullmatch, column)) for column in zip(*ends, strict=True))
    return delimiter in "\t|" or has_numbers or len(rows) * (len(cells) - 1) >= 6
