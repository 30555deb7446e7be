"""The syntax of a CSV file: its delimiter and quotes, and the patterns that follow from them.

A *record* is the text of one row. It takes several lines if a quoted cell holds line breaks. A
quote opens a cell only at the cell's start, and within such a cell a doubled quote stands for one.
All lines here end in a line feed.

The patterns run over whole files, so they avoid backtracking: `*+`, `++` and `(?>…)` never give
back what they have matched.
"""

import csv
import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from rpb_jax.data.cells import make_text_array, match_fully
from rpb_jax.data.readers.records import NumberedRow

# Stands in for a delimiter of several bytes, which Arrow does not take.
DELIMITER_STAND_IN = "\x1e"

_DIGITS_AND_MARKS = re.compile(r"\s*[+-]?[\d.,]+\s*")
# Prose holds none of these delimiters, but it does hold commas, semicolons and spaces.
_NOT_IN_PROSE = "\t|"
# Lines of prose may split evenly by chance. With this many delimiters in all they count as rows.
_DELIMITERS_BEYOND_CHANCE = 6


class Dialect(NamedTuple):
    """How a file's text is split into cells.

    Attributes:
      delimiter: The character between cells.
      quotes: The option --quotes. None reads as "csv" does, but suspicious quotes are refused.
    """

    delimiter: str
    quotes: str | None

    @property
    def ascii_delimiter(self) -> str:
        """The delimiter in the text that Arrow gets: itself, or else its stand-in."""
        return self.delimiter if self.delimiter.isascii() else DELIMITER_STAND_IN

    @property
    def has_quoted_cells(self) -> bool:
        return self.quotes != "literal"

    def split(self, lines: Iterable[str], first_line: int = 1) -> Iterator[NumberedRow]:
        """Splits a few lines in Python, and numbers each row by the line on which it starts.

        A record that cannot be split gives a row without cells, which is then the last.
        """
        reader = csv.reader(
            lines,
            delimiter=self.delimiter,
            skipinitialspace=True,
            quoting=csv.QUOTE_MINIMAL if self.has_quoted_cells else csv.QUOTE_NONE,
        )
        line = first_line
        try:
            for cells in reader:
                yield NumberedRow(line, cells)
                line = first_line + reader.line_num
        except csv.Error:
            yield NumberedRow(line, [])


def unescape_backslashes(block: bytes) -> bytes:
    """Turns text that escapes quotes and backslashes with a backslash into plain CSV."""
    pieces = block.split(rb"\\")
    return b"\\".join(piece.replace(rb"\"", b'""') for piece in pieces)


def find_end_of_records(text: bytearray, dialect: Dialect) -> int:
    """Returns the position after the last complete record, so that a cut there splits no cell.

    The text must start with a record and consist of whole lines.
    """
    if not dialect.has_quoted_cells:
        return len(text)
    delimiter = re.escape(dialect.ascii_delimiter)

    # A shortcut. A single quote that starts no cell either closes one or is an ordinary character,
    # so no cell is open after it, and doubled quotes do not change that. All up to the last line
    # that ends so is passed over at once.
    lone_quote = f'"(?<=[^{delimiter}\n "]")(?!")'
    rest_with_doubled_quotes = '[^"\n]*+(?:""[^"\n]*+)*\n'
    shortcut = f".*{lone_quote}{rest_with_doubled_quotes}"

    # The lines below it are gone through cell by cell.
    closed_quotes = '(?> *(?:"[^"]*+")*)'
    no_open_quote = '(?!")'
    rest_of_cell = f"[^{delimiter}\n]*+"
    cell = closed_quotes + no_open_quote + rest_of_cell
    record = f"(?:{cell}{delimiter})*{cell}\n"
    lines_without_quotes = '[^"]*\n'

    pattern = f"(?s)(?:{shortcut})?(?>{lines_without_quotes}|{record})*"
    complete = re.match(pattern.encode(), text)
    return complete.end() if complete else 0


def strip_leading_spaces(text: bytes, dialect: Dialect) -> bytes:
    """Removes the spaces at the start of each cell, if any of them would mislead Arrow.

    Arrow overlooks an opening quote that follows a space. And where spaces are the delimiter, it
    would make empty cells of a run of them.
    """
    delimiter = re.escape(dialect.ascii_delimiter)
    # A space and a quote, at the start of a cell or after another space.
    hidden_quote = f' "(?<![^{delimiter}\n ] ")'
    if dialect.delimiter != " " and not re.search(hidden_quote.encode(), text):
        return text

    at_cell_start = f"(?<![^{delimiter}\n])"
    # A quoted cell is matched whole and put back, so that the spaces inside it stay.
    no_match = "(?!)"
    quoted_cell = '"(?:[^"]++|"")*+"?' if dialect.has_quoted_cells else no_match
    pattern = f"{at_cell_start}(?: *+({quoted_cell})| ++)"
    return re.sub(pattern.encode(), rb"\1", text)


def find_text_after_quote(records: bytes, dialect: Dialect) -> int | None:
    """Finds the first cell that goes on after its closing quote, as `"a"b` does.

    Returns:
      The number of lines above that cell, or None if there is no such cell.
    """
    if b'"' not in records:
        return None
    delimiter = re.escape(dialect.ascii_delimiter)
    quoted = '"(?:[^"]|"")*"[ \t\xa0]*'  # Blanks may follow it.
    unquoted = f'[^"{delimiter}\n][^{delimiter}\n]*'
    empty = ""
    sound_cell = f"(?:{quoted}|{unquoted}|{empty})[{delimiter}\n]"

    text = records.decode()
    # Arrow's engine, RE2, is much quicker, but only Python's says where the match ends.
    if match_fully(make_text_array([text]), f"(?:{sound_cell})*")[0]:
        return None
    sound_start = re.match(f"(?:{sound_cell})*+", text)
    return text.count("\n", 0, sound_start.end()) if sound_start else 0


def looks_like_several_rows(cells: list[str], delimiter: str) -> bool:
    """Whether a record's lines seem to be rows of their own, which two stray quotes have joined.

    The sign is that its lines, split without regard to quotes, have as many cells as the record.
    """
    lines = delimiter.join(cells).split("\n")
    rows = [line.split(delimiter) for line in lines if line.strip()]
    width = len(cells)
    if len(rows) < 2 or width < 2:
        return False
    if delimiter in _NOT_IN_PROSE:
        return len(rows[0]) == width and len(rows[-1]) == width
    if any(len(row) != width for row in rows):
        return False
    columns = zip(*rows, strict=True)
    has_numbers = any(all(map(_DIGITS_AND_MARKS.fullmatch, column)) for column in columns)
    n_delimiters = len(rows) * (width - 1)
    return has_numbers or n_delimiters >= _DELIMITERS_BEYOND_CHANCE
