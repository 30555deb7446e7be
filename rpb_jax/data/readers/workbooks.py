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
from rpb_jax.data.cells import format_cell, make_text_array
from rpb_jax.data.messages import Doubt, Notes, itemize, quote, refuse_on
from rpb_jax.data.options import ReadOptions
from rpb_jax.data.readers import files, headers, records, second_headers
from rpb_jax.data.readers.records import NumberedRow, NumberedTable
from rpb_jax.data.readers.sheet_survey import (
    CellPlace,
    SheetFindings,
    WorkbookSurvey,
    format_cell_address,
)
from rpb_jax.data.table import RawTable

_WORKBOOK_ERRORS = (
    *files.READ_ERRORS,
    python_calamine.CalamineError,
    KeyError,
    ValueError,
    SyntaxError,
)
# A cell with an error is a missing value. This invisible mark reads as one, but keeps its row from
# passing for blank.
_FAILED_CELL = "\u200b"
# A sign, days, hours, minutes and seconds, as in PT26H30M00S.
_ISO_DURATION = re.compile(r"(-?)P(?:(\d{1,8})D)?T(\d{1,9})H(\d{1,9})M(\d{1,9}(?:\.\d+)?)S")
_UNSAVED_FAULT = (
    "holds formulas without saved results: open the workbook in a spreadsheet program, and save it"
)


class _Sheet(NamedTuple):
    """A loaded sheet.

    Attributes:
      cells: calamine's sheet.
      findings: What calamine does not tell of it.
      merged_ranges: The first and the last cell of each, as far as calamine knows them.
      names_label: Whether one of its first rows has the label column's name.
      first_row: The cells of its first row that is not blank; empty if its top has none.
    """

    cells: python_calamine.CalamineSheet
    findings: SheetFindings
    merged_ranges: list[tuple[tuple[int, int], tuple[int, int]]]
    names_label: bool
    first_row: list[str]


class _SheetTop(NamedTuple):
    """What is compared of sheets: that they name the label column, or else their first row."""

    names_label: bool
    first_row: list[str]


def read_workbook(
    content: bytes,
    path: pathlib.Path,
    options: ReadOptions,
    notes: Notes,
    *,
    keep_blank_rows: bool,
    expected: Collection[str],
) -> RawTable:
    """Reads the table on one sheet, as the values that its cells hold and not as they are shown.

    Formulas give the results that were saved with them, and errors such as #N/A are missing values.

    Args:
      content: The file's bytes.
      path: Its name, for messages.
      options: The sheet and the header's row are detected, unless these give them.
      notes: Is told what was found.
      keep_blank_rows: Whether a row of empty cells is an example.
      expected: The keys of the columns that an existing run takes, if there is one.
    """
    label_key = headers.get_label_column_key(options)
    problem = f"{path} is no readable workbook"
    with refuse_on(_WORKBOOK_ERRORS, problem, "save it again, without a password"):
        survey = WorkbookSurvey(content, path)
        sheet = _choose_sheet(content, survey, path, options.sheet, label_key, notes)
        rows = _read_sheet_rows(sheet.cells, path, marks_errors=survey.is_xlsx)
    if survey.is_open_document:
        rows = [NumberedRow(row.number, list(map(_convert_duration, row.cells))) for row in rows]

    header_number = headers.parse_header_row(options)
    if header_number is None:
        top = records.trim_rows(rows[: headers.HEAD_ROWS])
        header_number = headers.find_header_number(top, label_key)
    notes.form.append(f"sheet {quote(sheet.cells.name)} of a workbook")
    unsaved_columns = _mark_unsaved_formulas(sheet, rows, header_number)
    _fill_merged_cells(sheet, rows, header_number, path, notes)

    n_above = max(header_number - 1, 0)
    n_titles = sum(not records.is_blank_row(row.cells) for row in rows[:n_above])
    filled = [row for row in rows[n_above:] if not records.is_blank_row(row.cells)]
    head = filled[: headers.HEAD_ROWS]
    names = headers.read_header_names(head, path, options, notes, n_titles, expected)

    first_position = head[0].number - 1
    has_header = header_number != headers.NO_HEADER
    body = rows[first_position + 1 :] if has_header else rows[first_position:]
    table, numbers = _tabulate_examples(body, names, path, notes, keep_blank_rows)
    faults = {names[position]: _UNSAVED_FAULT for position in unsaved_columns}
    return RawTable(str(path), table, numbers, notes, options, faults=faults)


def _tabulate_examples(
    rows: list[NumberedRow],
    names: list[str],
    path: pathlib.Path,
    notes: Notes,
    keep_blank_rows: bool,
) -> NumberedTable:
    """Makes a table of the rows below the header, without repeated headers.

    Blank rows are left out too, unless it is to `keep_blank_rows`.
    """
    columns = []
    for position in range(len(names)):
        columns.append(make_text_array([row.cells[position] for row in rows]))
    numbers = np.array([row.number for row in rows])
    joined = records.join_cells(columns)
    are_blank = records.are_blank(joined)
    are_headers = second_headers.find_repeated_headers(joined, names, numbers, path)
    if keep_blank_rows:
        if len(names) > 1:
            notes.blank_rows = int(are_blank.sum())
        are_blank = np.zeros_like(are_blank)
    left_out = {"blank": are_blank, "the header again": are_headers}
    return records.drop_rows(NumberedTable(pa.table(columns, names), numbers), left_out, notes)


def _choose_sheet(
    content: bytes,
    survey: WorkbookSurvey,
    path: pathlib.Path,
    wanted_name: str | None,
    label_key: str,
    notes: Notes,
) -> _Sheet:
    """Loads the wanted sheet, or else the first visible one that names the label column.

    If none names it, the first that is not empty is taken. If other sheets have such a table too,
    `notes` gets that as a reason to refuse.
    """
    workbook = python_calamine.CalamineWorkbook.from_filelike(io.BytesIO(content))
    chosen: _Sheet | None = None
    tops: dict[str, _SheetTop] = {}
    for name in _list_candidate_sheets(workbook, wanted_name):
        if chosen is not None and chosen.names_label:
            # The table is found. The other sheets are only looked at, and cannot stop it.
            with contextlib.suppress(RpbError, *_WORKBOOK_ERRORS):
                tops[name] = _summarize_top(_load_sheet(workbook, survey, name, label_key, path))
            continue
        sheet = _load_sheet(workbook, survey, name, label_key, path)
        tops[name] = _summarize_top(sheet)
        if chosen is None or not chosen.first_row or sheet.names_label:
            chosen = sheet

    if chosen is None:
        sought = "visible sheet" if wanted_name is None else f"sheet {quote(wanted_name)}"
        raise RpbError(
            f"{path} has no {sought}: set --sheet to one of {itemize(workbook.sheet_names)}."
        )
    chosen_top = _summarize_top(chosen)
    alike = [name for name, top in tops.items() if top == chosen_top]
    if chosen.first_row and len(alike) > 1:
        cause = (
            f"{path} has such a table on each of the sheets {itemize(alike)}: name the one you "
            "mean in --sheet, or put all rows on one"
        )
        notes.doubts.append(Doubt(cause))
    return chosen


def _list_candidate_sheets(
    workbook: python_calamine.CalamineWorkbook, wanted_name: str | None
) -> list[str]:
    """Lists the sheets of that name, in any case, or without a name all visible ones."""
    sheets = workbook.sheets_metadata
    if wanted_name is not None:
        return [sheet.name for sheet in sheets if sheet.name.casefold() == wanted_name.casefold()]
    visible = python_calamine.SheetVisibleEnum.Visible
    return [sheet.name for sheet in sheets if sheet.visible == visible]


def _load_sheet(
    workbook: python_calamine.CalamineWorkbook,
    survey: WorkbookSurvey,
    name: str,
    label_key: str,
    path: pathlib.Path,
) -> _Sheet:
    """Loads a sheet that is within the limits, and looks at its first rows."""
    findings = survey.survey_sheet(name)
    knows_merged = not survey.is_open_document
    cells = workbook.get_sheet_by_name(name, load_merged_cells=knows_merged)
    limits.check_table_size(cells.total_height, cells.total_width, path)
    head = records.trim_rows(_read_sheet_rows(cells, path, headers.HEAD_ROWS))
    return _Sheet(
        cells,
        findings,
        merged_ranges=cells.merged_cell_ranges if knows_merged else [],
        names_label=any(headers.has_label_name(row.cells, label_key) for row in head),
        first_row=head[0].cells if head else [],
    )


def _summarize_top(sheet: _Sheet) -> _SheetTop:
    return _SheetTop(sheet.names_label, [] if sheet.names_label else sheet.first_row)


def _read_sheet_rows(
    sheet: python_calamine.CalamineSheet,
    path: pathlib.Path,
    most_rows: int | None = None,
    *,
    marks_errors: bool = False,
) -> list[NumberedRow]:
    """Reads the rows from the sheet's first on as texts, without the empty columns on the left.

    With `marks_errors`, which calamine offers for .xlsx alone, an error becomes `_FAILED_CELL`.
    """
    if sheet.start is None:
        return []
    try:
        values: Any = sheet.to_python(False, most_rows, preserve_errors=marks_errors)
    except OverflowError as error:
        raise RpbError(
            f"{path}, sheet {quote(sheet.name)} has a number in a cell for durations that is too "
            "large to be one: correct it, or give its column the format of plain numbers."
        ) from error
    margin = _count_margin_columns(sheet)
    error_type = python_calamine.CellError
    rows = []
    for number, row in enumerate(values, 1):
        cells = [_FAILED_CELL if type(c) is error_type else format_cell(c) for c in row[margin:]]
        rows.append(NumberedRow(number, cells))
    return rows


def _count_margin_columns(sheet: python_calamine.CalamineSheet) -> int:
    """Counts the empty columns to the left of a sheet's cells."""
    return 0 if sheet.start is None else sheet.start[1]


def _convert_duration(cell: str) -> str:
    """Rewrites an .ods file's duration as Python prints it. Other cells stay.

    calamine leaves it as it is stored, unless it is a time of day.
    """
    stored = _ISO_DURATION.fullmatch(cell)
    if stored is None:
        return cell
    sign, *parts = stored.groups()
    days, hours, minutes, seconds = (float(part or 0) for part in parts)
    duration = datetime.timedelta(days=days, hours=hours, minutes=minutes, seconds=seconds)
    return format_cell(-duration if sign else duration)


def _is_below_header(rows: list[NumberedRow], header_number: int, row: int, position: int) -> bool:
    """Whether `rows[row].cells[position]` exists and lies below the header."""
    return header_number <= row < len(rows) and 0 <= position < len(rows[row].cells)


def _mark_unsaved_formulas(sheet: _Sheet, rows: list[NumberedRow], header_number: int) -> set[int]:
    """Marks the formulas without a saved result in `rows`, and returns their columns' positions."""
    margin = _count_margin_columns(sheet.cells)
    positions = set()
    for row, column in sheet.findings.unsaved:
        position = column - margin
        if _is_below_header(rows, header_number, row, position):
            rows[row].cells[position] = _FAILED_CELL
            positions.add(position)
    return positions


def _fill_merged_cells(
    sheet: _Sheet, rows: list[NumberedRow], header_number: int, path: pathlib.Path, notes: Notes
) -> None:
    """Copies each merged cell's value down its first column in `rows`, except into blank rows.

    A merged cell's other columns stay empty, and get a warning. So do the merged cells of an .ods
    file, which are those in `sheet.findings.merged`.
    """
    margin = _count_margin_columns(sheet.cells)
    unfilled = [place for place in sheet.findings.merged if place.row >= header_number]
    for (top, left), (bottom, right) in sheet.merged_ranges:
        position = left - margin
        if not _is_below_header(rows, header_number, top, position):
            continue
        for row in rows[top + 1 : bottom + 1]:
            if not records.is_blank_row(row.cells):
                row.cells[position] = rows[top].cells[position]
        if right > left:
            unfilled.append(CellPlace(top, left))
    if unfilled:
        addresses = itemize(map(format_cell_address, unfilled), most=3)
        notes.warnings.append(
            f"{path}: the cells merged with {addresses} count as missing: unmerge them, and give "
            "each its value."
        )
