"""Reading a sheet of an Excel or OpenDocument workbook."""

import contextlib
import dataclasses
import io
import pathlib
import zipfile
from typing import NamedTuple

import pyarrow.compute as pc
import python_calamine

from rpb_jax.data import limits
from rpb_jax.data.cells import Cells, cell_text
from rpb_jax.data.messages import Notes, listing, quote, refusing
from rpb_jax.data.options import ReadOptions
from rpb_jax.data.readers import files, records, sheet_xml
from rpb_jax.data.table import RawTable
from rpb_jax.errors import RpbError

_ERRORS = (*files.READ_ERRORS, python_calamine.CalamineError, *sheet_xml.ERRORS)
# The library gives these cells as empty ones. The marks keep their rows from passing for blank.
_ERROR, _UNSAVED = "\0error", "\0unsaved"


class _Sheet(NamedTuple):
    name: str
    cells: python_calamine.CalamineSheet
    unread: sheet_xml.Unread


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
    surveyed = sheet_xml.survey_open_document(archive, str(path))
    content.seek(0)
    workbook = python_calamine.CalamineWorkbook.from_filelike(content)
    chosen, tops, is_labelled = None, {}, False
    for name in _sheet_names(workbook, asked, path):
        # Once the table is found, the other sheets are only looked at, and cannot stop it.
        with contextlib.suppress(*(RpbError, *_ERRORS) * is_labelled):
            unread = surveyed.get(name) or sheet_xml.survey(
                archive, name, f"{path}, sheet {quote(name)}"
            )
            sheet = _Sheet(name, workbook.get_sheet_by_name(name), unread)
            limits.check_table_size(sheet.cells.total_height, sheet.cells.total_width, path)
            head = records.trimmed(_rows(sheet, records.HEAD_ROWS))
            names_label = any(records.names_label(cells, label) for _, cells in head)
            tops[name] = names_label or next((cells for _, cells in head), None)
            if not is_labelled and (names_label or chosen is None or not tops[chosen.name]):
                chosen, is_labelled = sheet, names_label
    if chosen is None:
        raise RpbError(f"{path} has no visible sheet: name one in --sheet.")
    if (alike := [name for name, top in tops.items() if top and top == tops[chosen.name]])[1:]:
        notes.warnings.append(
            f"{path} has such a table on each of the sheets {listing(alike)}, and only the first "
            "is read: name the one you mean in --sheet."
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
    for (top, left), (bottom, right) in sheet.cells.merged_cell_ranges or ():
        if start <= top < len(rows) and 0 <= left - margin < len(rows[top][1]):
            for _, cells in rows[top + 1 : bottom + 1]:
                if not records.is_blank(cells):
                    cells[left - margin] = rows[top][1][left - margin]
            unfilled += [(top, left)] * (right > left)
    if names := [sheet_xml.cell_name(*place) for place in unfilled if place[0] >= start]:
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
