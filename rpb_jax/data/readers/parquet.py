"""Reading Parquet files."""

import pathlib

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from rpb_jax.data import limits
from rpb_jax.data.messages import refusing
from rpb_jax.data.readers.arrow_tables import RawTable


def read(path: pathlib.Path) -> RawTable:
    errors = (pa.ArrowException, OSError, ValueError)
    with (
        refusing(errors, f"{path} is no complete Parquet file", "copy or save it again"),
        pa.OSFile(str(path)) as source,
    ):
        file = pq.ParquetFile(source, page_checksum_verification=True)
        metadata = file.metadata
        limits.check_table_size(metadata.num_rows, metadata.num_columns, path)
        groups = map(metadata.row_group, range(metadata.num_row_groups))
        limits.check_array_bytes(sum(group.total_byte_size for group in groups), path)
        table = file.read()
        table.validate(full=True)
    return RawTable(str(path), table.column_names, table.columns, np.arange(1, len(table) + 1))
