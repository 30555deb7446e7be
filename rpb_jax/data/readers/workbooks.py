"""A sheet of an Excel or OpenDocument workbook."""

import contextlib
import datetime
import io
import pathlib
import re
from collections.abc import Collection
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import python_calamine

from rpb_jax.base.errors import RpbError
from rpb_jax.data import limits
from rpb_jax.data.cells import cell_text, text_array
from rpb_jax.data.messages import Doubt, Notes, listing, quote, refusing
from rpb_jax.data.options import ReadOptions
from rpb_jax.data.readers import files, records, second_headers
from rpb_jax.data.readers.sheet_survey import Findings, Place, Survey, cell_name
from rpb_jax.data.table import RawTable

_ERRORS = (*files.READ_ERRORS, python_calamine.CalamineError, KeyError, ValueError, SyntaxError)
# An error is a missing value. This reads as one, but keeps its row from passing for blank.
_MISSING = "\u200b"
_STORED_DURATION = re.compile(r"(-?)P(?:(\d{1,8})D)?T(\d{1,9})H(\d{1,9})M(\d{1,9}(?:\.\d+)?)S")
_UNSAVED = (
    "holds formulas without saved results: open the workbook in a spreadsheet program, and save it"
)


class _Sheet(NamedTuple):
    cells: python_calamine.CalamineSheet
    findings: Findings
    merged: list[tuple[Place, Place]]
    marks_errors: bool
    is_open_document: bool


def read(
    content: bytes,
    path: pathlib.Path,
    options: ReadOptions,
    notes: Notes,
    keep_blank_rows: bool,
    expected: Collection[str],
) -> RawTable:
    """The values that the cells hold. Formulas give the results that were saved with them."""
    label = records.label_column_key(options)
    with refusing(_ERRORS, f"{path} is no readable workbook", "save it again, without a password"):
        sheet = _chosen_sheet(content, path, options.sheet, label, notes)
        rows = _rows(sheet.cells, path, marks_errors=sheet.marks_errors)
    if sheet.is_open_document:
        rows = _with_durations(rows)
    start = records.header_row(options)
    if start is None:
        start = records.header_line(records.trimmed(rows[: records.HEAD_ROWS]), label)
    notes.form.append(f"sheet {quote(sheet.cells.name)} of a workbook")
    unsaved = _restore_cells(sheet, rows, start, path, notes)
    filled = [row for row in rows[max(start - 1, 0) :] if not records.is_blank(row[1])]
    titles = sum(not records.is_blank(cells) for _, cells in rows[: max(start - 1, 0)])
    names = records.names_from(filled[: records.HEAD_ROWS], path, options, notes, titles, expected)
    below = rows[filled[0][0] - (start == 0) :]
    columns = [text_array([cells[place] for _, cells in below]) for place in range(len(names))]
    table = pa.table(columns, names)
    numbers = np.array([number for number, _ in below])
    joined = records.as_rows(columns)
    are_blank = records.are_blank(joined)
    are_headers = second_headers.find(joined, names, numbers, path)
    notes.blank_rows = keep_blank_rows * (len(names) > 1) * int(are_blank.sum())
    are_blank &= not keep_blank_rows
    table, numbers = records.without(table, numbers, notes, are_blank, are_headers)
    faults = {names[place]: _UNSAVED for place in unsaved}
    return RawTable(str(path), table, numbers, notes, options, faults=faults)


def _chosen_sheet(
    content: bytes, path: pathlib.Path, asked: str | None, label: str, notes: Notes
) -> _Sheet:
    """The first sheet that names the label column, or else the first that is not empty."""
    survey = Survey(content, path)
    workbook = python_calamine.CalamineWorkbook.from_filelike(io.BytesIO(content))
    visible = python_calamine.SheetVisibleEnum.Visible
    names = [
        sheet.name
        for sheet in workbook.sheets_metadata
        if (
            sheet.visible == visible if asked is None else sheet.name.casefold() == asked.casefold()
        )
    ]
    chosen, tops, is_labelled = None, {}, False
    for name in names:
        # Once the table is found, the other sheets are only looked at, and cannot stop it.
        with contextlib.suppress(*(RpbError, *_ERRORS) * is_labelled):
            findings, knows_merged = survey.of_sheet(name), not survey.is_open_document
            cells = workbook.get_sheet_by_name(name, load_merged_cells=knows_merged)
            limits.check_table_size(cells.total_height, cells.total_width, path)
            head = records.trimmed(_rows(cells, path, records.HEAD_ROWS))
            names_label = any(records.names_label(row, label) for _, row in head)
            tops[name] = names_label or next((row for _, row in head), None)
            if not is_labelled and (names_label or chosen is None or not tops[chosen.cells.name]):
                merged = cells.merged_cell_ranges if knows_merged else []
                chosen = _Sheet(cells, findings, merged, survey.is_xlsx, survey.is_open_document)
                is_labelled = names_label
    if chosen is None:
        raise RpbError(
            f"{path} has no {'visible sheet' if asked is None else f'sheet {quote(asked)}'}: set "
            f"--sheet to one of {listing(workbook.sheet_names)}."
        )
    alike = [name for name, top in tops.items() if top and top == tops[chosen.cells.name]]
    if len(alike) > 1:
        notes.doubts.append(
            Doubt(
                f"{path} has such a table on each of the sheets {listing(alike)}: name the one "
                "you mean in --sheet, or put all rows on one"
            )
        )
    return chosen


def _rows(
    sheet: python_calamine.CalamineSheet,
    path: pathlib.Path,
    most: int | None = None,
    *,
    marks_errors: bool = False,
) -> list[records.Record]:
    if sheet.start is None:
        return []
    try:
        rows: Any = sheet.to_python(False, most, preserve_errors=marks_errors)
    except OverflowError as error:
        raise RpbError(
            f"{path}, sheet {quote(sheet.name)} has a number in a cell for durations that is too "
            "large to be one: correct it, or give its column the format of plain numbers."
        ) from error
    margin = sheet.start[1]
    failed = python_calamine.CellError
    return [
        (number, [_MISSING if type(cell) is failed else cell_text(cell) for cell in row[margin:]])
        for number, row in enumerate(rows, 1)
    ]


def _with_durations(rows: list[records.Record]) -> list[records.Record]:
    """calamine leaves an .ods file's duration as it is stored, unless it is a time of day."""

    def convert(cell: str) -> str:
        stored = _STORED_DURATION.fullmatch(cell)
        if stored is None:
            return cell
        days, hours, minutes, seconds = (float(part or 0) for part in stored.groups()[1:])
        duration = datetime.timedelta(days=days, hours=hours, minutes=minutes, seconds=seconds)
        return cell_text(-duration if stored[1] else duration)

    return [(number, list(map(convert, cells))) for number, cells in rows]


def _restore_cells(
    sheet: _Sheet, rows: list[records.Record], start: int, path: pathlib.Path, notes: Notes
) -> set[int]:
    """Below the header, fills merged cells downwards. Returns the columns of unsaved formulas."""
    margin, unsaved = (sheet.cells.start or (0, 0))[1], set()

    def is_data(row: int, column: int) -> bool:
        return start <= row < len(rows) and 0 <= column - margin < len(rows[row][1])

    for row, column in (place for place in sheet.findings.unsaved if is_data(*place)):
        rows[row][1][column - margin] = _MISSING
        unsaved.add(column - margin)
    unfilled = list(sheet.findings.merged)
    for (top, left), (bottom, right) in sheet.merged:
        if is_data(top, left):
            for _, cells in rows[top + 1 : bottom + 1]:
                if not records.is_blank(cells):
                    cells[left - margin] = rows[top][1][left - margin]
            unfilled += [(top, left)] * (right > left)
    if names := [cell_name(*place) for place in unfilled if place[0] >= start]:
        notes.warnings.append(
            f"{path}: the cells merged with {listing(names, 3)} count as missing: unmerge them, "
            "and give each its value."
        )
    return unsaved
