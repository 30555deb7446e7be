"""Reading a sheet of an Excel or OpenDocument workbook.

The library gives the cells' values. What it does not tell of a sheet, or tells only after loading
it, comes from a survey of the sheet's XML.
"""

import contextlib
import dataclasses
import io
import pathlib
import posixpath
import re
import zipfile
from collections.abc import Iterator, Sequence
from typing import NamedTuple
from xml.etree import ElementTree

import pyarrow.compute as pc
import python_calamine

from rpb_jax.base.errors import RpbError
from rpb_jax.data import limits
from rpb_jax.data.cells import Cells, cell_text
from rpb_jax.data.messages import Doubt, Notes, listing, quote, refusing
from rpb_jax.data.options import ReadOptions
from rpb_jax.data.readers import files, records
from rpb_jax.data.table import RawTable

_ERRORS = (
    *files.READ_ERRORS,
    python_calamine.CalamineError,
    KeyError,
    ValueError,
    ElementTree.ParseError,
)
# The library gives these cells as empty ones. The marks keep their rows from passing for blank.
_ERROR, _UNSAVED = "\0error", "\0unsaved"


_CELL = rb'<(?:\w+:)?c (?=[^>]*?\br="([A-Z]{1,3})(\d+)")'
_FILLED = re.compile(_CELL + rb"[^>/]*>\s*<(?!/)")
_ERROR_CELL = re.compile(_CELL + rb'[^>]*?\bt="e"')
# With its result, if it has one; a result that is a text is not looked at.
_FORMULA = re.compile(
    _CELL + rb'(?![^>]*?\bt="str")[^>/]*>\s*<(?:\w+:)?f\b(?:[^>]*/>|[^>]*>[^<]*<[^>]*>)'
    rb"(?:\s*<(?:\w+:)?v\b[^>/]*>([^<]+))?"
)
_SHARED_TEXT = re.compile(rb'\bt="s"[^>]*><(?:\w+:)?v>(\d+)')
_OFFICE = "{urn:oasis:names:tc:opendocument:xmlns:table:1.0}"

_Place = tuple[int, int]  # a row and a column, counted from 0


class _Unread(NamedTuple):
    """The cells that the library reads as empty or zero, though the sheet shows something else."""

    errors: Sequence[_Place] = ()
    unsaved: Sequence[_Place] = ()
    merged: Sequence[_Place] = ()


class _Sheet(NamedTuple):
    name: str
    cells: python_calamine.CalamineSheet
    unread: _Unread
    merged: Sequence[tuple[_Place, _Place]]


def read(
    path: pathlib.Path, options: ReadOptions, notes: Notes, *, keep_blank_rows: bool
) -> RawTable:
    """The values that the cells show. Formulas give the results that were saved with them."""
    label = records.label_key(options)
    with refusing(_ERRORS, f"{path} is no readable workbook", "save it again, without a password"):
        sheet = _chosen_sheet(path, options.sheet, label, notes)
        rows = _rows(sheet)
    if (start := records.header_row(options)) is None:
        start = records.find_header(records.trimmed(rows[: records.HEAD_ROWS]), label)
    notes.form.append(f"sheet {quote(sheet.name)} of a workbook")
    records.note_header(notes, start, sum(not records.is_blank(r) for _, r in rows[:start]) - 1)
    _restore_cells(sheet, rows, start, path, notes)
    below = iter(rows[max(start - 1, 0) :])
    table = records.as_table(below, path, options, notes, keep_blank_rows=keep_blank_rows)
    return dataclasses.replace(table, cells=list(map(_without_marks, table.cells)))


def _chosen_sheet(path: pathlib.Path, asked: str | None, label: str, notes: Notes) -> _Sheet:
    """The first sheet that names the label column, or else the first that is not empty."""
    with files.open_unzipped(path) as file:
        content = io.BytesIO(file.read(limits.MAX_WORKBOOK_BYTES + 1))
    limits.check_workbook_bytes(len(content.getbuffer()), path)
    archive = zipfile.ZipFile(content) if zipfile.is_zipfile(content) else None
    if archive is not None:
        limits.check_workbook_bytes(sum(member.file_size for member in archive.infolist()), path)
    surveyed = _survey_open_document(archive, str(path))
    content.seek(0)
    workbook = python_calamine.CalamineWorkbook.from_filelike(content)
    chosen, tops, is_labelled = None, {}, False
    for name in _sheet_names(workbook, asked, path):
        # Once the table is found, the other sheets are only looked at, and cannot stop it.
        with contextlib.suppress(*(RpbError, *_ERRORS) * is_labelled):
            unread = surveyed.get(name) or _survey(archive, name, f"{path}, sheet {quote(name)}")
            # The library knows no merged cells of an .ods file: the survey has found those.
            loaded = workbook.get_sheet_by_name(name, load_merged_cells=not surveyed)
            sheet = _Sheet(name, loaded, unread, () if surveyed else loaded.merged_cell_ranges)
            limits.check_table_size(sheet.cells.total_height, sheet.cells.total_width, path)
            head = records.trimmed(_rows(sheet, records.HEAD_ROWS))
            names_label = any(records.names_label(cells, label) for _, cells in head)
            tops[name] = names_label or next((cells for _, cells in head), None)
            if not is_labelled and (names_label or chosen is None or not tops[chosen.name]):
                chosen, is_labelled = sheet, names_label
    if chosen is None:
        raise RpbError(f"{path} has no visible sheet: name one in --sheet.")
    if (alike := [name for name, top in tops.items() if top and top == tops[chosen.name]])[1:]:
        notes.doubts.append(
            Doubt(
                f"{path} has such a table on each of the sheets {listing(alike)}: name the one "
                "you mean in --sheet, or put all rows on one"
            )
        )
    return chosen


def _sheet_names(
    workbook: python_calamine.CalamineWorkbook, asked: str | None, path: pathlib.Path
) -> list[str]:
    if asked is None:
        visible = python_calamine.SheetVisibleEnum.Visible
        return [sheet.name for sheet in workbook.sheets_metadata if sheet.visible == visible]
    if names := [name for name in workbook.sheet_names if name.casefold() == asked.casefold()]:
        return names
    raise RpbError(
        f"{path} has no sheet {quote(asked)}: set --sheet to one of "
        f"{listing(workbook.sheet_names)}."
    )


def _rows(sheet: _Sheet, most: int | None = None) -> list[records.Record]:
    if sheet.cells.start is None:
        return []
    rows, margin = sheet.cells.to_python(skip_empty_area=False, nrows=most), sheet.cells.start[1]
    return [(number, list(map(cell_text, row[margin:]))) for number, row in enumerate(rows, 1)]


def _restore_cells(
    sheet: _Sheet, rows: list[records.Record], start: int, path: pathlib.Path, notes: Notes
) -> None:
    """Below the header, fills merged cells downwards and marks errors and unsaved formulas."""
    margin = (sheet.cells.start or (0, 0))[1]
    for mark, places in ((_ERROR, sheet.unread.errors), (_UNSAVED, sheet.unread.unsaved)):
        for row, column in places:
            if start <= row < len(rows) and 0 <= column - margin < len(rows[row][1]):
                rows[row][1][column - margin] = mark
    unfilled = list(sheet.unread.merged)
    for (top, left), (bottom, right) in sheet.merged:
        if start <= top < len(rows) and 0 <= left - margin < len(rows[top][1]):
            for _, cells in rows[top + 1 : bottom + 1]:
                if not records.is_blank(cells):
                    cells[left - margin] = rows[top][1][left - margin]
            unfilled += [(top, left)] * (right > left)
    if names := [_cell_name(*place) for place in unfilled if place[0] >= start]:
        notes.warnings.append(
            f"{path}: the cells merged with {listing(names, 3)} count as gaps: unmerge them, and "
            "give each its value."
        )


def _without_marks(cells: Cells) -> Cells:
    if pc.any(pc.equal(cells.values, _UNSAVED)).as_py():
        fault = (
            "holds formulas without saved results: open the workbook in a spreadsheet program, "
            "and save it"
        )
        return dataclasses.replace(cells, fault=fault)
    values = pc.if_else(pc.equal(cells.values, _ERROR), None, cells.values)
    return dataclasses.replace(cells, values=values)


def _survey(archive: zipfile.ZipFile | None, sheet: str, where: str) -> _Unread:
    """Finds the unread cells in an .xlsx sheet's XML. Refuses one too sparse to be loaded."""
    if archive is None or "xl/workbook.xml" not in archive.namelist():
        return _Unread()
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
        errors += (
            [_place(*cell) for cell in _ERROR_CELL.findall(block)] if b't="e"' in block else []
        )
        formulas += _FORMULA.findall(block) if re.search(rb"[<:]f[ >]", block) else []
        text += sum(lengths[i] for i in map(int, _SHARED_TEXT.findall(block)) if i < len(lengths))
        limits.check_workbook_bytes(text, where)
    _check_extent(last, filled, where)
    # XlsxWriter saves 0 for every result, and asks the spreadsheet program to compute them.
    are_zeros = {result for *_, result in formulas} == {b"0"}
    are_stale = are_zeros and b'fullCalcOnLoad="1"' in archive.read("xl/workbook.xml")
    return _Unread(errors, [_place(*cell) for *cell, result in formulas if are_stale or not result])


def _survey_open_document(archive: zipfile.ZipFile | None, where: str) -> dict[str, _Unread]:
    """The same for each sheet of an .ods file, since the library loads them all at once."""
    if archive is None or "content.xml" not in archive.namelist():
        return {}
    sheets, merged, row, filled, last = {}, list[_Place](), 0, 0, (0, 0)
    for _, element in ElementTree.iterparse(archive.open("content.xml")):
        if element.tag == f"{_OFFICE}table":
            name = element.get(f"{_OFFICE}name", "")
            _check_extent(last, filled, f"{where}, sheet {quote(name)}")
            sheets[name], merged, row, filled, last = _Unread(merged=merged), [], 0, 0, (0, 0)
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


def _check_extent(last: _Place, filled: int, where: str) -> None:
    """The library fills the whole rectangle, at 32 bytes a cell."""
    if (last[0] + 1) * (last[1] + 1) > max(10**6, min(100 * filled, 2 * 10**7 + 2 * filled)):
        raise RpbError(
            f"{where} extends to {_cell_name(*last)}, though it stores only {filled:,} cells: "
            "delete the cells that lie far from the table."
        )


def _cell_name(row: int, column: int) -> str:
    """As a spreadsheet program shows it, such as B7."""
    before = _cell_name(-1, column // 26 - 1) if column >= 26 else ""
    return f"{before}{chr(65 + column % 26)}{row + 1 or ''}"


def _place(column: bytes, row: bytes) -> _Place:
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
