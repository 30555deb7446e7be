"""What every kind of feature does. Each kind has its own file, and a place in `tables.KINDS`."""

from typing import Any, ClassVar, NamedTuple

import numpy as np

from rpb_jax.data import clusters
from rpb_jax.data.encoding.anonymity import Reserved
from rpb_jax.data.messages import quote
from rpb_jax.data.table import Column

# A column is lost if so many of at least so many rows have nothing that the encoder knows.
LOST, FEWEST_ROWS = 0.9, 20
# How often rows like those of training may be refused for their unreadable cells.
_FALSE_REFUSAL = 1e-4


class Fitting(NamedTuple):
    """What a feature is fitted on, and how.

    Attributes:
      reserved: The only rows that it may look at.
      bins: The most bins for a column of numbers, if there are few columns.
      n_columns: How many there are.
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
    """The fitted encoding of one column, which is a frozen dataclass.

    `read` gives an entry for each row, which depends on that row's cell alone: a float (NaN if it
    is missing), an integer slot (−1 if it is unknown), or an array. `write` makes `width` inputs
    of each entry.
    """

    kind: ClassVar[str]  # what the account of the data, and an export, call such columns
    name: str  # the column's key
    marks_gaps: bool  # whether an input indicates missing values

    @classmethod
    def fit(cls, name: str, column: Column, fitting: Fitting) -> "Feature | None":
        """The feature, if the reserved rows show that the column is of this kind."""
        raise NotImplementedError

    @classmethod
    def from_json(cls, record: dict[str, Any]) -> "Feature | None":
        """The feature that `to_json` described, if it is of this kind."""
        raise NotImplementedError

    def to_json(self) -> dict[str, Any]:
        raise NotImplementedError

    @property
    def width(self) -> int:
        raise NotImplementedError

    def read(self, column: Column) -> np.ndarray:
        """The entries of all rows. It refuses or warns of cells that do not fit."""
        raise NotImplementedError

    def write(self, entries: np.ndarray, out: np.ndarray) -> None:
        """Fills `out`, of shape (len(entries), width)."""
        raise NotImplementedError

    @property
    def gives_indices(self) -> bool:
        """Whether its inputs are integers that must stay so."""
        return False

    def codes(self, column: Column, rows: np.ndarray) -> np.ndarray | None:
        """The entries of some rows, if label statistics may be kept for them."""
        return None

    def quantities(self, column: Column, rows: np.ndarray) -> np.ndarray | None:
        """What some rows measure, NaN where that cannot be read; None for other kinds of column."""
        return None

    def why_lost(self, column: Column, entries: np.ndarray, usual: float | None) -> str | None:
        """Why far less can be read of it than in training, where `usual` was the unread share."""
        filled, n, name = column.is_filled(), len(entries), quote(column.name)
        unread = int(np.count_nonzero(filled & np.isnan(entries)))
        # An encoder without this record may have met words wherever it met missing values.
        usual = 0.3 * self.marks_gaps if usual is None else usual
        if clusters.exceeds(unread / n, min(2 * usual + 0.05, 0.9), n, _FALSE_REFUSAL):
            return f"{unread:,} of {n:,} cells of column {name} are no {self.kind[:-1]}"
        if not self.marks_gaps and n >= FEWEST_ROWS and np.mean(~filled) >= LOST:
            return f"{np.sum(~filled):,} of {n:,} cells of column {name} are empty"
        return None

    def served(self, column: Column, entries: np.ndarray) -> np.ndarray:
        """The cells as a program hands them to an export."""
        return entries
