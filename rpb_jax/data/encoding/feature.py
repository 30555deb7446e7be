"""What every kind of feature does. Each has its own file, and a place in `tables.FEATURE_KINDS`."""

from typing import Any, ClassVar, NamedTuple

import numpy as np

from rpb_jax.data import clusters
from rpb_jax.data.encoding.anonymity import Reserved
from rpb_jax.data.messages import quote
from rpb_jax.data.table import Column

# A column of new data is lost if this share of its cells hold nothing that the encoder knows,
# provided that it has enough rows to tell.
LOST_SHARE = 0.9
FEWEST_ROWS_TO_BE_LOST = 20
# How often rows like those of training may be refused for their unreadable cells.
_FALSE_REFUSAL = 1e-4
# An old encoder does not record how many cells were unreadable in training. Any of the missing
# values that it met may have been such a cell, so this share is assumed if it met some.
_UNRECORDED_UNREAD_SHARE = 0.3


class Fitting(NamedTuple):
    """What a feature is fitted on, and how.

    Attributes:
      reserved: The only rows that it may look at. No bound is evaluated on them.
      bins: The most bins for a column of numbers, if there are few columns.
      n_columns: How many columns the data have.
      scaling: "auto" or "none", for an array or the outputs of a feature map.
      map_kind: The kind of that map; "" without one.
      text_weight: A factor on the features of a text.
      has_statistics: Whether label statistics will be fitted too.
      public: The keys of the columns whose values may be stored however rare they are.
    """

    reserved: Reserved
    bins: int = 0
    n_columns: int = 1
    scaling: str = "auto"
    map_kind: str = ""
    text_weight: float = 1.0
    has_statistics: bool = False
    public: frozenset[str] = frozenset()


class Feature:
    """The fitted encoding of one column. Each subclass is a frozen dataclass.

    `read` gives an entry for each row, which depends on that row's cell alone: a float (NaN if it
    is missing), the position of its category (−1 if it is unknown), or an array. `write` makes
    `width` inputs of each entry.

    Attributes:
      kind: What a `Reading` and an export call such columns, as a plural such as "numbers".
      name: The column's key.
      marks_gaps: Whether one of its inputs indicates missing values. It does if the reserved rows
        had any.
    """

    kind: ClassVar[str]
    name: str
    marks_gaps: bool

    @classmethod
    def fit(cls, name: str, column: Column, fitting: Fitting) -> "Feature | None":
        """Fits the feature; returns None if the reserved rows show another kind of column."""
        raise NotImplementedError

    @classmethod
    def from_json(cls, record: dict[str, Any]) -> "Feature | None":
        """Restores what `to_json` wrote; returns None if that is another kind of feature."""
        raise NotImplementedError

    def to_json(self) -> dict[str, Any]:
        raise NotImplementedError

    @property
    def width(self) -> int:
        """How many inputs it gives the model."""
        raise NotImplementedError

    def read(self, column: Column) -> np.ndarray:
        """Reads the entries of all rows. It refuses or warns of cells that do not fit."""
        raise NotImplementedError

    def write(self, entries: np.ndarray, out: np.ndarray) -> None:
        """Fills `out`, of shape (len(entries), width), with the inputs for these entries."""
        raise NotImplementedError

    @property
    def gives_indices(self) -> bool:
        """Whether its inputs are integers that must stay so."""
        return False

    def read_codes(self, column: Column, rows: np.ndarray) -> np.ndarray | None:
        """Reads the entries of some rows; None if this kind can have no label statistics."""
        return None

    def read_quantities(self, column: Column, rows: np.ndarray) -> np.ndarray | None:
        """Reads the numbers or days of some rows, NaN where there is none; None for other kinds."""
        return None

    def explain_if_lost(
        self, column: Column, entries: np.ndarray, usual_unread: float | None
    ) -> str | None:
        """Says why far less can be read of a column of new data than in training; or None.

        Args:
          column: The new cells.
          entries: What `read` made of them.
          usual_unread: The share of training's cells that were filled but unreadable, if known.
        """
        n_rows = len(entries)
        name = quote(column.name)
        is_filled = column.is_filled()
        n_unread = int(np.count_nonzero(is_filled & np.isnan(entries)))
        if usual_unread is None:
            usual_unread = _UNRECORDED_UNREAD_SHARE if self.marks_gaps else 0.0
        tolerated_share = min(2 * usual_unread + 0.05, 0.9)
        if clusters.is_significantly_above(
            n_unread / n_rows, tolerated_share, n_rows, _FALSE_REFUSAL
        ):
            singular = self.kind[:-1]
            return f"{n_unread:,} of {n_rows:,} cells of column {name} are no {singular}"
        if self.marks_gaps or n_rows < FEWEST_ROWS_TO_BE_LOST:
            return None
        if np.mean(~is_filled) >= LOST_SHARE:
            return f"{np.sum(~is_filled):,} of {n_rows:,} cells of column {name} are empty"
        return None

    def convert_for_export(self, column: Column, entries: np.ndarray) -> np.ndarray:
        """Converts a column and its entries to the form in which an exported model takes it."""
        return entries
