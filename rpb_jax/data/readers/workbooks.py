"""Reading a sheet of an Excel or OpenDocument workbook."""

import io
import pathlib
import zipfile

import python_calamine

from rpb_jax.data import limits
from rpb_jax.data.messages import listing, quote, refusing
from rpb_jax.data.options import ReadOptions
from rpb_jax.data.readers import files, records
from rpb_jax.data.readers.cells import cell_text
from rpb_jax.data.readers.raw_table import RawTable
from rpb_jax.errors import RpbError

_ERRORS = (*files.READ_ERRORS, python_calamine.CalamineError)


def read(path: pathlib.Path, options: ReadOptions, *, keep_blank_rows: bool) -> RawTable:
    """The values that the cells show. Formulas give the results that were saved with them."""
    header_row, label = records.header_row(options), records.label_key(options)
    with refusing(_ERRORS, f"{path} is no readable workbook", "save it again, without a password"):
        workbook = _open(path)
        chosen: list[records.Record] = []
        for name in _sheet_names(workbook, options.sheet, path):
            rows = _rows(workbook.get_sheet_by_name(name), path)
            if any(records.names_label(cells, label) for _, cells in rows[: records.HEAD_ROWS]):
                chosen = rows
                break
            chosen = chosen or rows
    start = header_row
    if start is None:
        start = records.find_header(records.trimmed(chosen[: records.HEAD_ROWS]), label)
    return records.as_table(
        iter(chosen[max(start - 1, 0) :]), path, options, keep_blank_rows=keep_blank_rows
    )


def _open(path: pathlib.Path) -> python_calamine.CalamineWorkbook:
    with files.open_unzipped(path) as file:
        content = io.BytesIO(file.read())
    if zipfile.is_zipfile(content):
        members = zipfile.ZipFile(content).infolist()
        limits.check_array_bytes(sum(member.file_size for member in members), path)
    content.seek(0)
    return python_calamine.CalamineWorkbook.from_filelike(content)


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


def _rows(sheet: python_calamine.CalamineSheet, path: pathlib.Path) -> list[records.Record]:
    if sheet.start is None:
        return []
    limits.check_table_size(sheet.total_height, sheet.total_width, path)
    rows = sheet.to_python(skip_empty_area=False)
    margin = sheet.start[1]
    return [(number, list(map(cell_text, row[margin:]))) for number, row in enumerate(rows, 1)]
