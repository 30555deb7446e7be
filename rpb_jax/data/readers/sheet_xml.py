"""What the library for workbooks does not tell of a sheet, or tells only after loading it."""

import posixpath
import re
import zipfile
from collections.abc import Iterator, Sequence
from typing import NamedTuple
from xml.etree import ElementTree

from rpb_jax.data import limits
from rpb_jax.data.messages import quote
from rpb_jax.errors import RpbError

ERRORS = (KeyError, ValueError, ElementTree.ParseError)

_CELL = rb'<(?:\w+:)?c (?=[^>]*?\br="([A-Z]{1,3})(\d+)")'
_FILLED = re.compile(_CELL + rb"[^>/]*>\s*<(?!/)")
_ERROR = re.compile(_CELL + rb'[^>]*?\bt="e"')
# With its result, if it has one; a result that is a text is not looked at.
_FORMULA = re.compile(
    _CELL + rb'(?![^>]*?\bt="str")[^>/]*>\s*<(?:\w+:)?f\b(?:[^>]*/>|[^>]*>[^<]*<[^>]*>)'
    rb"(?:\s*<(?:\w+:)?v\b[^>/]*>([^<]+))?"
)
_SHARED_TEXT = re.compile(rb'\bt="s"[^>]*><(?:\w+:)?v>(\d+)')
_OFFICE = "{urn:oasis:names:tc:opendocument:xmlns:table:1.0}"

Place = tuple[int, int]  # a row and a column, counted from 0


class Unread(NamedTuple):
    """The cells that the library reads as empty or zero, though the sheet shows something else."""

    errors: Sequence[Place] = ()
    unsaved: Sequence[Place] = ()
    merged: Sequence[Place] = ()


def survey(archive: zipfile.ZipFile | None, sheet: str, where: str) -> Unread:
    """Finds them in an .xlsx sheet. Refuses one that would take far more memory than it holds."""
    if archive is None or "xl/workbook.xml" not in archive.namelist():
        return Unread()
    errors, formulas, filled, text, last = [], [], 0, 0, (0, 0)
    lengths = [
        len(item)
        for block in _blocks(archive, "xl/sharedStrings.xml", b"si>")
        for item in re.split(rb"<(?:\w+:)?si\b", block)[1:]
    ]
    for block in _blocks(archive, _member(archive, sheet), b"c>"):
        if cells := _FILLED.findall(block):
            widest = max({column for column, _ in cells}, key=lambda name: (len(name), name))
            row, column = _place(widest, max((row for _, row in cells), key=int))
            filled, last = filled + len(cells), (max(last[0], row), max(last[1], column))
        errors += [_place(*cell) for cell in _ERROR.findall(block)] if b't="e"' in block else []
        formulas += _FORMULA.findall(block) if re.search(rb"[<:]f[ >]", block) else []
        text += sum(lengths[i] for i in map(int, _SHARED_TEXT.findall(block)) if i < len(lengths))
        limits.check_workbook_bytes(text, where)
    _check_extent(last, filled, where)
    # XlsxWriter saves 0 for every result, and asks the spreadsheet program to compute them.
    are_zeros = {result for *_, result in formulas} == {b"0"}
    are_stale = are_zeros and b'fullCalcOnLoad="1"' in archive.read("xl/workbook.xml")
    return Unread(errors, [_place(*cell) for *cell, result in formulas if are_stale or not result])


def survey_open_document(archive: zipfile.ZipFile | None, where: str) -> dict[str, Unread]:
    """The same for each sheet of an .ods file, since the library loads them all at once."""
    if archive is None or "content.xml" not in archive.namelist():
        return {}
    sheets, merged, row, filled, last = {}, list[Place](), 0, 0, (0, 0)
    for _, element in ElementTree.iterparse(archive.open("content.xml")):
        if element.tag == f"{_OFFICE}table":
            name = element.get(f"{_OFFICE}name", "")
            _check_extent(last, filled, f"{where}, sheet {quote(name)}")
            sheets[name], merged, row, filled, last = Unread(merged=merged), [], 0, 0, (0, 0)
        elif element.tag == f"{_OFFICE}table-row":
            column, below = 0, row + int(element.get(f"{_OFFICE}number-rows-repeated", 1))
            for cell in element:
                if any(key.endswith("-spanned") and span != "1" for key, span in cell.items()):
                    merged.append((row, column))
                column += int(cell.get(f"{_OFFICE}number-columns-repeated", 1))
                if len(cell) or any(key.endswith("value-type") for key in cell.attrib):
                    filled, last = filled + 1, (below - 1, max(last[1], column - 1))
            row = below
            element.clear()
    return sheets


def _check_extent(last: Place, filled: int, where: str) -> None:
    """The library fills the whole rectangle, at 32 bytes a cell."""
    if (last[0] + 1) * (last[1] + 1) > max(10**6, min(100 * filled, 2 * 10**7 + 2 * filled)):
        raise RpbError(
            f"{where} extends to {cell_name(*last)}, though it stores only {filled:,} cells: "
            "delete the cells that lie far from the table."
        )


def cell_name(row: int, column: int) -> str:
    """As a spreadsheet program shows it, such as B7."""
    before = cell_name(-1, column // 26 - 1) if column >= 26 else ""
    return f"{before}{chr(65 + column % 26)}{row + 1 or ''}"


def _place(column: bytes, row: bytes) -> Place:
    return int(row) - 1, sum((letter - 64) * 26**i for i, letter in enumerate(column[::-1])) - 1


def _member(archive: zipfile.ZipFile, sheet: str) -> str:
    """The name of a sheet's file in the archive."""
    book, links = (
        ElementTree.fromstring(archive.read(f"xl/{name}"))
        for name in ("workbook.xml", "_rels/workbook.xml.rels")
    )
    sheets = {entry.get("name"): entry.attrib for entry in book.iterfind(".//{*}sheet")}
    (link,) = (value for name, value in sheets[sheet].items() if name.endswith("}id"))
    target = {entry.get("Id"): entry.attrib["Target"] for entry in links}[link]
    return posixpath.join("xl", target).lstrip("/")


def _blocks(archive: zipfile.ZipFile, member: str, end: bytes) -> Iterator[bytes]:
    """A file of the archive, if it is there, in blocks that are cut after `end`."""
    if member not in archive.namelist():
        return
    rest = b""
    with archive.open(member) as file:
        while more := file.read(2**22):
            block, found, rest = (rest[-(2**24) :] + more).rpartition(end)
            yield block + found
