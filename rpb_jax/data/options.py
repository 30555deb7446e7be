"""The settings that say where data is and how a file is read."""

import dataclasses


def _option(help_text: str) -> str | None:
    return dataclasses.field(default=None, metadata={"help": help_text})


@dataclasses.dataclass(frozen=True, kw_only=True)
class ReadOptions:
    """The keyword arguments of `load` and `load_inputs`; each is also a command-line flag."""

    data_dir: str | None = _option("Folder of a named data set: its IDX files, or TFDS's folder.")
    mirror: str | None = _option("URL of a folder to download mnist or fashion_mnist from.")
    labels_file: str | None = _option("The .npy file with the labels of a .npy data set.")
    test_file: str | None = _option("File with test examples, in the data set's format.")
    test_labels_file: str | None = _option("The .npy file with the labels of a .npy test file.")
    label_column: str | None = _option("A table's column of labels (default: label).")
    ignore_columns: str | None = _option("Comma-separated columns that the model must not see.")
    categorical_columns: str | None = _option("Comma-separated columns whose numbers are codes.")
    group_column: str | None = _option("The column that says whose row it is, if some have many.")
    subgroup_columns: str | None = _option("Comma-separated columns whose values get own claims.")
    missing: str | None = _option("Comma-separated texts that mark a gap (default: NA, ?, ...).")
    delimiter: str | None = _option("The character between cells, or 'tab' (default: detected).")
    decimal: str | None = _option("The decimal mark, '.' or ',' (default: read from each cell).")
    encoding: str | None = _option("A text file's encoding (default: Unicode or Windows-1252).")
    header_row: str | None = _option("The header's line number; 0 for none (default: detected).")
