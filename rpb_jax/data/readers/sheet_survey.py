"""What calamine does not tell of a sheet, or only after it has taken the memory to load it.

openpyxl would, but it refuses Strict workbooks and those with faulty styles, which calamine reads.
"""

import io
import pathlib
import posixpath
import re
import zipfile
from collections.abc import Iterator, Sequence
from typing import NamedTuple
from xml.etree import ElementTree

from rpb_jax.base.errors import RpbError
from rpb_jax.data import limits
from rpb_jax.data.messages import quote

_TABLE = "{urn:oasis:names:tc:opendocument:xmlns:table:1.0}"
_ADDRESS = re.compile(r"([A-Z]{1,3})(\d+)")

Place = tuple[int, int]  # a row and a column, counted from 0


class Findings(NamedTuple):
    """An .xlsx sheet's formulas without a saved result, or an .ods sheet's merged cells."""

    unsaved: Sequence[Place] = ()
    merged: Sequence[Place] = ()


class Survey:
    """Looks into a workbook's XML, if it has any, and refuses what is over the limits."""

    def __init__(self, content: bytes, path: pathlib.Path) -> None:
        self._path, self._members = path, list[str]()
        if zipfile.is_zipfile(file := io.BytesIO(content)):
            self._archive = zipfile.ZipFile(file)
            self._members = self._archive.namelist()
            self._check_bytes(sum(member.file_size for member in self._archive.infolist()))
        self.is_xlsx = "xl/workbook.xml" in self._members
        self.is_open_document = "content.xml" in self._members
        # The library loads all sheets of an .ods file at once.
        self._found = dict(self._open_document()) if self.is_open_document else {}

    def of_sheet(self, name: str) -> Findings:
        if not self.is_xlsx:
            return self._found.get(name, Findings())
        lengths = [len("".join(e.itertext())) for e in self._elements("xl/sharedStrings.xml", "si")]
        book = self._archive.read("xl/workbook.xml")
        results, filled, size, bottom, right = {}, 0, 0, 0, ""
        for row in self._elements(self._member_of(name, book), "row"):
            for cell in filter(len, row):
                if not (address := _ADDRESS.fullmatch(cell.get("r", ""))):
                    continue
                filled, bottom = filled + 1, max(bottom, int(address[2]))
                right = max(right, address[1].rjust(3))
                if cell.get("t") == "s" and (index := int(cell[-1].text or 0)) < len(lengths):
                    size += lengths[index]
                elif cell[0].tag.endswith("}f") and cell.get("t") != "str":
                    results[int(address[2]) - 1, _column(address[1])] = cell.findtext("{*}v")
            self._check_bytes(size)
        self._check_extent(name, bottom - 1, _column(right.strip()), filled)
        # XlsxWriter saves 0 for every result, and asks the spreadsheet program to compute them.
        are_stale = set(results.values()) == {"0"} and b'fullCalcOnLoad="1"' in book
        return Findings([place for place, result in results.items() if are_stale or not result])

    def _open_document(self) -> Iterator[tuple[str, Findings]]:
        merged, row, filled, bottom, right = list[Place](), 0, 0, 0, 0
        for element in self._elements("content.xml", "table-row", "table"):
            if element.tag == f"{_TABLE}table":
                self._check_extent(name := element.get(f"{_TABLE}name", ""), bottom, right, filled)
                yield name, Findings(merged=merged)
                merged, row, filled, bottom, right = [], 0, 0, 0, 0
                continue
            column, below = 0, row + int(element.get(f"{_TABLE}number-rows-repeated", 1))
            for cell in element:
                if any(key.endswith("-spanned") and span != "1" for key, span in cell.items()):
                    merged.append((row, column))
                column += int(cell.get(f"{_TABLE}number-columns-repeated", 1))
                if len(cell) or any(key.endswith("value-type") for key in cell.attrib):
                    filled, bottom, right = filled + 1, below - 1, max(right, column - 1)
            row = below

    def _elements(self, member: str, *tags: str) -> Iterator[ElementTree.Element]:
        if member in self._members:
            for _, element in ElementTree.iterparse(self._archive.open(member)):
                if element.tag.rpartition("}")[2] in tags:
                    yield element
                    element.clear()

    def _member_of(self, sheet: str, book: bytes) -> str:
        """The name of a sheet's file in the archive."""
        sheets = {e.get("name"): e for e in ElementTree.fromstring(book).iterfind(".//{*}sheet")}
        (link,) = (value for name, value in sheets[sheet].items() if name.endswith("}id"))
        links = ElementTree.fromstring(self._archive.read("xl/_rels/workbook.xml.rels"))
        target = {entry.get("Id"): entry.attrib["Target"] for entry in links}[link]
        return posixpath.join("xl", target).lstrip("/")

    def _check_bytes(self, size: int) -> None:
        limits.check_bytes(size, self._path, limits.MAX_WORKBOOK_BYTES)

    def _check_extent(self, sheet: str, row: int, column: int, filled: int) -> None:
        """The library fills the whole rectangle, at 32 bytes a cell."""
        if (row + 1) * (column + 1) > max(10**6, min(100 * filled, 2 * 10**7 + 2 * filled)):
            raise RpbError(
                f"{self._path}, sheet {quote(sheet)} extends to {cell_name(row, column)}, though "
                f"it stores only {filled:,} cells: delete the cells that lie far from the table."
            )


def cell_name(row: int, column: int) -> str:
    """As a spreadsheet program shows it, such as B7."""
    before = cell_name(-1, column // 26 - 1) if column >= 26 else ""
    return f"{before}{chr(65 + column % 26)}{row + 1 or ''}"


def _column(letters: str) -> int:
    return sum((ord(letter) - 64) * 26**i for i, letter in enumerate(letters[::-1])) - 1
