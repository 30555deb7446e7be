"""What the library for workbooks does not tell of a sheet, or tells only after loading it."""

import posixpath
import re
import zipfile
from collections.abc import Iterator, Sequence
from typing import NamedTuple
from xml.etree import ElementTree

from rpb_jax.data import limits
from rpb_jax.errors import RpbError

ERRORS = (KeyError, ValueError, IndexError, ElementTree.ParseError)

_CELL = rb'<(?:\w+:)?c (?=[^>]*?\br="([A-Z]{1,3})(\d+)")'
_FILLED = re.compile(_CELL + rb"[^>/]*><(?!/)")
_ERROR = re.compile(_CELL + rb'[^>]*?\bt="e"')
# With its result, if it has one; a result that is a text is not looked at.
_FORMULA = re.compile(
    _CELL + rb'(?![^>]*?\bt="str")[^>/]*><(?:\w+:)?f\b(?:[^>]*/>|[^>]*>[^<]*<[^>]*>)'
    rb"(?:<(?:\w+:)?v>([^<]+))?"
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
    """Finds those cells, and refuses a sheet that would take far more memory than it holds."""
    if archive is not None and "content.xml" in archive.namelist():
        return Unread(merged=list(_merged_in_open_document(archive, sheet)))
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
        text += sum(lengths[int(index)] for index in _SHARED_TEXT.findall(block))
        limits.check_workbook_bytes(text, where)
    # The library fills the whole rectangle, at 32 bytes a cell.
    if (last[0] + 1) * (last[1] + 1) > max(10**6, min(100 * filled, 2 * 10**7 + 2 * filled)):
        raise RpbError(
            f"{where} extends to {cell_name(*last)}, though only {filled:,} cells are filled: "
            "delete the cells that lie far from the table."
        )
    # XlsxWriter saves 0 for every result, and asks the spreadsheet program to compute them.
    are_zeros = {result for *_, result in formulas} == {b"0"}
    are_stale = are_zeros and b'fullCalcOnLoad="1"' in archive.read("xl/workbook.xml")
    return Unread(errors, [_place(*cell) for *cell, result in formulas if are_stale or not result])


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


def _merged_in_open_document(archive: zipfile.ZipFile, sheet: str) -> Iterator[Place]:
    if not any(b"-spanned=" in block for block in _blocks(archive, "content.xml", b">")):
        return
    row, name = 0, None
    for event, element in ElementTree.iterparse(archive.open("content.xml"), ("start", "end")):
        if (event, element.tag) == ("start", f"{_OFFICE}table"):
            row, name = 0, element.get(f"{_OFFICE}name")
        elif (event, element.tag) == ("end", f"{_OFFICE}table-row"):
            column = 0
            for cell in element if name == sheet else ():
                if any(key.endswith("-spanned") and span != "1" for key, span in cell.items()):
                    yield row, column
                column += int(cell.get(f"{_OFFICE}number-columns-repeated", 1))
            row += int(element.get(f"{_OFFICE}number-rows-repeated", 1))
            element.clear()
