"""What calamine does not tell of a sheet, or only after it has taken the memory to load it.

openpyxl would, but it refuses Strict workbooks and those with faulty styles, which calamine reads.
So this looks into the XML of .xlsx and .ods files itself.
"""

import dataclasses
import io
import pathlib
import posixpath
import re
import string
import zipfile
from collections.abc import Iterator, Sequence
from typing import NamedTuple
from xml.etree import ElementTree

from rpb_jax.base.errors import RpbError
from rpb_jax.data import limits
from rpb_jax.data.messages import quote

# The namespace of an .ods file's tables.
_ODS = "{urn:oasis:names:tc:opendocument:xmlns:table:1.0}"
_CELL_ADDRESS = re.compile(r"(?P<letters>[A-Z]{1,3})(?P<number>\d+)")

# calamine fills the whole rectangle up to a sheet's farthest cell, at 32 bytes a cell. A small
# rectangle is always loaded. A larger one needs a share of filled cells, and few spare ones.
_AREA_ALWAYS_LOADED = 10**6
_MOST_AREA_PER_FILLED_CELL = 100
_MOST_SPARE_AREA = 2 * 10**7


class CellPlace(NamedTuple):
    """A cell's row and column, both counted from 0."""

    row: int
    column: int


class SheetFindings(NamedTuple):
    """What calamine would not tell of a sheet.

    Attributes:
      unsaved: In an .xlsx file, the formulas whose results were not saved.
      merged: In an .ods file, the first cell of each merged range.
    """

    unsaved: Sequence[CellPlace] = ()
    merged: Sequence[CellPlace] = ()


@dataclasses.dataclass
class _SheetExtent:
    """How many cells of a sheet are filled, and the last row and column that have any."""

    n_filled: int = 0
    last_row: int = 0
    last_column: int = 0


class WorkbookSurvey:
    """Looks into a workbook's XML, if it has any, and refuses what is over the limits.

    Attributes:
      is_xlsx: Whether it is in Excel's XML format.
      is_open_document: Whether it is an .ods file. An .xls file is neither.
    """

    def __init__(self, content: bytes, path: pathlib.Path) -> None:
        self._path = path
        self._members: list[str] = []
        file = io.BytesIO(content)
        if zipfile.is_zipfile(file):
            self._archive = zipfile.ZipFile(file)
            self._members = self._archive.namelist()
            self._check_bytes(sum(member.file_size for member in self._archive.infolist()))
        self.is_xlsx = "xl/workbook.xml" in self._members
        self.is_open_document = "content.xml" in self._members
        # calamine loads all sheets of an .ods file at once, so all are checked now.
        self._ods_findings = self._survey_ods_sheets() if self.is_open_document else {}

    def survey_sheet(self, name: str) -> SheetFindings:
        """Returns the findings for a sheet, or refuses one that would take too much memory."""
        if self.is_xlsx:
            return self._survey_xlsx_sheet(name)
        return self._ods_findings.get(name, SheetFindings())

    def _survey_xlsx_sheet(self, name: str) -> SheetFindings:
        """Finds the formulas without saved results, and refuses a sheet too large to load."""
        # A text is stored once, and takes its memory again in every cell that refers to it.
        shared_texts = self._read_elements("xl/sharedStrings.xml", "si")
        shared_lengths = [len("".join(text.itertext())) for text in shared_texts]
        workbook_xml = self._archive.read("xl/workbook.xml")

        formula_results: dict[CellPlace, str | None] = {}
        n_filled = 0
        n_text_bytes = 0
        last_row_number = 0
        last_letters = ""  # Padded on the left, so that they compare as their columns do.
        for row in self._read_elements(self._find_sheet_member(name, workbook_xml), "row"):
            for cell in row:
                if len(cell) == 0:  # It has only a style.
                    continue
                address = _CELL_ADDRESS.fullmatch(cell.get("r", ""))
                if address is None:
                    continue
                letters, number = address.groups()
                n_filled += 1
                last_row_number = max(last_row_number, int(number))
                last_letters = max(last_letters, letters.rjust(3))

                cell_type = cell.get("t")  # "s" is a shared text, and "str" a formula's text.
                shared_index = int(cell[-1].text or 0) if cell_type == "s" else None
                if shared_index is not None and shared_index < len(shared_lengths):
                    n_text_bytes += shared_lengths[shared_index]
                elif cell[0].tag.endswith("}f") and cell_type != "str":
                    place = CellPlace(int(number) - 1, _parse_column_letters(letters))
                    formula_results[place] = cell.findtext("{*}v")
            self._check_bytes(n_text_bytes)

        last_column = _parse_column_letters(last_letters.strip())
        self._check_extent(name, _SheetExtent(n_filled, last_row_number - 1, last_column))
        return SheetFindings(unsaved=_find_unsaved_formulas(formula_results, workbook_xml))

    def _survey_ods_sheets(self) -> dict[str, SheetFindings]:
        """Goes through all rows of an .ods file. A sheet's own element comes after its rows."""
        findings = {}
        merged: list[CellPlace] = []
        extent = _SheetExtent()
        row = 0
        for element in self._read_elements("content.xml", "table-row", "table"):
            if element.tag != f"{_ODS}table":
                row += _survey_ods_row(element, row, extent, merged)
                continue
            name = element.get(f"{_ODS}name", "")
            self._check_extent(name, extent)
            findings[name] = SheetFindings(merged=merged)
            merged = []
            extent = _SheetExtent()
            row = 0
        return findings

    def _read_elements(self, member: str, *tags: str) -> Iterator[ElementTree.Element]:
        """Yields the elements with these tags from a file in the archive, and then frees each."""
        if member not in self._members:
            return
        for _, element in ElementTree.iterparse(self._archive.open(member)):
            tag_without_namespace = element.tag.rpartition("}")[2]
            if tag_without_namespace in tags:
                yield element
                element.clear()

    def _find_sheet_member(self, name: str, workbook_xml: bytes) -> str:
        """Follows an .xlsx workbook's links to the file in the archive that holds a sheet."""
        sheets = ElementTree.fromstring(workbook_xml).iterfind(".//{*}sheet")
        sheets_by_name = {sheet.get("name"): sheet for sheet in sheets}
        (link_id,) = [value for key, value in sheets_by_name[name].items() if key.endswith("}id")]
        links = ElementTree.fromstring(self._archive.read("xl/_rels/workbook.xml.rels"))
        targets = {link.get("Id"): link.attrib["Target"] for link in links}
        return posixpath.join("xl", targets[link_id]).lstrip("/")

    def _check_bytes(self, size: int) -> None:
        limits.check_bytes(size, self._path, limits.MAX_WORKBOOK_BYTES)

    def _check_extent(self, name: str, extent: _SheetExtent) -> None:
        """Refuses a sheet whose few cells lie so far apart that it would not fit in memory."""
        area = (extent.last_row + 1) * (extent.last_column + 1)
        is_sparse = area > _MOST_AREA_PER_FILLED_CELL * extent.n_filled
        is_wasteful = area > _MOST_SPARE_AREA + 2 * extent.n_filled
        if area > _AREA_ALWAYS_LOADED and (is_sparse or is_wasteful):
            corner = format_cell_address(CellPlace(extent.last_row, extent.last_column))
            raise RpbError(
                f"{self._path}, sheet {quote(name)} extends to {corner}, though it stores only "
                f"{extent.n_filled:,} cells: delete the cells that lie far from the table."
            )


def _find_unsaved_formulas(
    results: dict[CellPlace, str | None], workbook_xml: bytes
) -> list[CellPlace]:
    """Returns the formulas whose saved result is absent or a placeholder."""
    # XlsxWriter saves 0 for every result, and asks the spreadsheet program to compute them.
    are_placeholders = set(results.values()) == {"0"} and b'fullCalcOnLoad="1"' in workbook_xml
    return [place for place, result in results.items() if are_placeholders or not result]


def _survey_ods_row(
    element: ElementTree.Element, row: int, extent: _SheetExtent, merged: list[CellPlace]
) -> int:
    """Adds an .ods row's filled cells to `extent`, and its merged ones to `merged`.

    Returns:
      How many rows the element stands for: equal rows, like equal cells, are stored once.
    """
    n_rows = int(element.get(f"{_ODS}number-rows-repeated", 1))
    column = 0
    for cell in element:
        if any(key.endswith("-spanned") and span != "1" for key, span in cell.items()):
            merged.append(CellPlace(row, column))
        column += int(cell.get(f"{_ODS}number-columns-repeated", 1))
        is_filled = len(cell) > 0 or any(key.endswith("value-type") for key in cell.attrib)
        if is_filled:
            extent.n_filled += 1
            extent.last_row = row + n_rows - 1
            extent.last_column = max(extent.last_column, column - 1)
    return n_rows


def format_cell_address(place: CellPlace) -> str:
    """Writes a cell's place as a spreadsheet program shows it, such as B7."""
    return f"{_format_column_letters(place.column)}{place.row + 1}"


def _format_column_letters(column: int) -> str:
    """Turns 0 into A, 25 into Z and 26 into AA."""
    n_rounds, last = divmod(column, 26)
    prefix = _format_column_letters(n_rounds - 1) if n_rounds > 0 else ""
    return prefix + string.ascii_uppercase[last]


def _parse_column_letters(letters: str) -> int:
    """Turns A into 0, Z into 25 and AA into 26."""
    number = 0
    for letter in letters:
        number = 26 * number + ord(letter) - ord("A") + 1
    return number - 1
