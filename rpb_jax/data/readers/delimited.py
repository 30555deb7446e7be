"""Splitting CSV and TSV files, as people save them, into named columns of text."""

import contextlib
import csv
import dataclasses
import itertools
import pathlib
import re
from collections.abc import Collection, Iterable, Iterator

from rpb_jax.base.errors import RpbError
from rpb_jax.data import limits
from rpb_jax.data.messages import Notes
from rpb_jax.data.options import ReadOptions
from rpb_jax.data.readers import records
from rpb_jax.data.readers.files import check_unpacked_size, read_lines
from rpb_jax.data.readers.records import Record
from rpb_jax.data.table import RawTable

# A tie goes to the earlier one: commas also stand inside numbers and texts.
_DELIMITERS = "\t;|,"
_DELIMITER_NAMES = {"tab": "\t", "\\t": "\t", "space": " ", "comma": ",", "semicolon": ";"}
_EXCEL_HINT = re.compile(r'"?sep=(.)"?\s*', re.IGNORECASE)
_LINE_END = re.compile(r"\r\n?|\n")
_QUOTED = re.compile(r'"[^"]*"')
_HEAD_CHARACTERS = 2**20
_NUMERAL = re.compile(r"\s*[+-]?[\d.,]+\s*")


@dataclasses.dataclass(frozen=True)
class Layout:
    """How a text file is split.

    Attributes:
      delimiter: The character between cells.
      quotes: The option of that name.
      skipped: How many lines stand above the header.
      has_row_names: Each row starts with a name that has no place in the header, as R writes it.
    """

    delimiter: str
    quotes: str | None
    skipped: int = 0
    has_row_names: bool = False

    def split(self, lines: Iterable[str]) -> Iterator[Record]:
        reader = csv.reader(
            lines,
            delimiter=self.delimiter,
            skipinitialspace=True,
            quoting=csv.QUOTE_NONE if self.quotes == "literal" else csv.QUOTE_MINIMAL,
        )
        start = self.skipped + 1
        for cells in reader:
            yield start, cells
            start = self.skipped + reader.line_num + 1


def read(
    path: pathlib.Path,
    options: ReadOptions,
    notes: Notes,
    *,
    keep_blank_rows: bool,
    only: Collection[str] | None = None,
) -> RawTable:
    """The file's columns. The keywords are those of `records.as_table`."""
    layout = find_layout(path, options)
    notes.form.append(f"cells split at {layout.delimiter!r}")
    with contextlib.closing(read_lines(path, options.encoding)) as lines:
        above = (line.strip(f"{layout.delimiter} \r\n") for line in lines)
        titles = sum(map(bool, itertools.islice(above, layout.skipped)))
    records.note_header(notes, 0 if options.header_row == "0" else layout.skipped + 1, titles)
    check_unpacked_size(path, "\n" + layout.delimiter.strip(" ") * (only is None))
    with _open_records(path, options, layout) as rows:
        return records.as_table(
            rows,
            path,
            options,
            notes,
            keep_blank_rows=keep_blank_rows,
            delimiter=layout.delimiter,
            only=only,
        )


def column_names(path: pathlib.Path, options: ReadOptions) -> list[str]:
    """The names that `read` would give, from the top of the file alone."""
    with _open_records(path, options, find_layout(path, options)) as rows:
        return records.read_header(rows, path, options)[0]


def find_layout(path: pathlib.Path, options: ReadOptions) -> Layout:
    header_row, label = records.header_row(options), records.label_key(options)
    skipped = max((header_row or 0) - 1, 0)
    with contextlib.closing(read_lines(path, options.encoding)) as lines:
        head, size = [], 0
        for line in itertools.islice(lines, skipped, skipped + records.HEAD_ROWS):
            head.append(_not_too_wide(line, options.delimiter or _DELIMITERS, path))
            if (size := size + len(line)) > _HEAD_CHARACTERS and len(head) > 4:
                break
    delimiter = _declared_delimiter(options.delimiter)
    if head and (hint := _EXCEL_HINT.fullmatch(head[0])):
        delimiter, head, skipped = delimiter or hint[1], head[1:], skipped + 1
    layout = Layout(delimiter or _detect_delimiter(head, options.quotes, label), options.quotes)
    if header_row != 0 and _has_row_names(head, layout):
        return dataclasses.replace(layout, skipped=skipped, has_row_names=True)
    if header_row is None:
        skipped += records.find_header(_preview(head, layout), label) - 1
    return dataclasses.replace(layout, skipped=skipped)


def _not_too_wide(line: str, delimiters: str, path: pathlib.Path) -> str:
    """Refuses a line of too many cells before it is split."""
    if len(line) >= limits.MAX_COLUMNS:
        delimiters = _DELIMITER_NAMES.get(delimiters, delimiters).strip(" ")
        widest = max(map(_QUOTED.sub("", line).count, delimiters), default=0)
        limits.check_table_size(1, widest + 1, path)
    return line


def _declared_delimiter(option: str | None) -> str | None:
    delimiter = None if option is None else _DELIMITER_NAMES.get(option, option)
    if delimiter is not None and (len(delimiter) != 1 or delimiter in '"\r\n'):
        raise RpbError(f"--delimiter must be one character or 'tab', not {option!r}.")
    return delimiter


def _detect_delimiter(head: list[str], quotes: str | None, label: str) -> str:
    def fit(delimiter: str) -> tuple[bool, bool, int]:
        """How well a delimiter explains the top of the file."""
        rows = _preview(head, Layout(delimiter, quotes))
        names_label = any(records.names_label(cells, label) for _, cells in rows)
        splits_most = 2 * sum(len(cells) > 1 for _, cells in rows) > len(rows)
        return names_label, splits_most, records.usual_width(rows)[1]

    best = max(_DELIMITERS, key=fit)
    # Spaces stand inside many cells, so they count only where nothing else splits the file.
    if not any(fit(best)[:2]) and (all(fit(" ")[:2]) or _has_row_names(head, Layout(" ", quotes))):
        return " "
    return best


def _split_head(head: list[str], layout: Layout) -> list[Record]:
    rows = []
    with contextlib.suppress(csv.Error):
        for row in layout.split(head):
            rows.append(row)
    return rows


def _preview(head: list[str], layout: Layout) -> list[Record]:
    return records.trimmed(_split_head(head, layout))


def _has_row_names(head: list[str], layout: Layout) -> bool:
    # The quotes tell R's row names from a decimal comma that was taken for a delimiter.
    rows = [row for row in _split_head(head, layout) if row[1]]
    return (
        len(rows) > 1
        and all(head[number - 1].startswith('"') for number, _ in rows)
        and all(len(cells) == len(rows[0][1]) + 1 and cells[-1] for _, cells in rows[1:])
        and len({cells[0] for _, cells in rows[1:]}) == len(rows) - 1
    )


@contextlib.contextmanager
def _open_records(
    path: pathlib.Path, options: ReadOptions, layout: Layout
) -> Iterator[Iterator[Record]]:
    with contextlib.closing(read_lines(path, options.encoding)) as lines:
        below = itertools.islice(lines, layout.skipped, None)
        narrow = (
            line if len(line) < limits.MAX_COLUMNS else _not_too_wide(line, layout.delimiter, path)
            for line in below
        )
        rows = _checked_records(narrow, layout, path)
        if layout.has_row_names:
            number, names = next(row for row in rows if row[1])
            rows = itertools.chain([(number, ["", *names])], rows)
        yield rows


def _checked_records(lines: Iterable[str], layout: Layout, path: pathlib.Path) -> Iterator[Record]:
    # An open quote swallows the rest of the file without an error, this last line included.
    number, cells = layout.skipped, [""]
    try:
        for following, found in layout.split(itertools.chain(lines, ["\0"])):
            if following > number + 1 and layout.quotes is None and _swallowed_rows(cells, layout):
                raise RpbError(
                    f"{path}, row {number}: a quote joins this line to line {following - 1}, "
                    "though each looks like a row of its own. Pass --quotes=literal if quotes are "
                    "ordinary characters, or --quotes=csv if this is one cell."
                )
            number, cells = following, found
            if cells and cells[-1][-1:] == "\0":
                if cells == ["\0"]:
                    return
                break
            yield number, cells
    except csv.Error:
        number += 1
    raise RpbError(
        f"{path}, row {number}: a quote is never closed or a cell is over "
        f"{csv.field_size_limit():,} characters long; if quotes are ordinary characters, pass "
        "--quotes=literal, and if the file is truncated, copy it again."
    )


def _swallowed_rows(cells: list[str], layout: Layout) -> bool:
    """Whether a record of several lines looks like rows between two stray quotes."""
    lines = [line for line in _LINE_END.split(layout.delimiter.join(cells)) if line.strip()]
    rows = [line.split(layout.delimiter) for line in lines]
    if not len(rows) > 1 < len(cells):
        return False
    # Prose holds no tabs, but each of its lines may have the right number of commas by chance.
    ends = (rows[0], rows[-1]) if layout.delimiter in "\t|" else rows
    if any(len(row) != len(cells) for row in ends):
        return False
    columns = zip(*ends, strict=True)
    has_numbers = any(all(map(_NUMERAL.fullmatch, column)) for column in columns)
    return layout.delimiter in "\t|" or has_numbers or len(rows) * (len(cells) - 1) >= 6
