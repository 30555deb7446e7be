"""The labels of a comparison: those in its pool, those entered now, and those entered before."""

import dataclasses
import pathlib
from collections.abc import Mapping, Sequence

import numpy as np

from rpb_jax.base.errors import RpbError
from rpb_jax.data import label_files, pool_classes
from rpb_jax.data.label_files import LabelFile
from rpb_jax.data.labels import Label
from rpb_jax.data.messages import warn
from rpb_jax.data.pool import Pool, PoolValues, count_pool_values, read_pool_array
from rpb_jax.engine.comparing import Queue, QueueLabels


@dataclasses.dataclass(frozen=True)
class LabelReader:
    """Matches labels from any source with a comparison's queue and classes.

    Attributes:
      pool: The pool.
      queue: The rows whose labels count.
      classes: The comparison's classes; none for a regression.
      further: The classes that are declared now, which may be more.
    """

    pool: Pool
    queue: Queue
    classes: Sequence[Label]
    further: Sequence[Label] = ()

    def gather(
        self, array: object, paths: Sequence[pathlib.Path], earlier: QueueLabels | None
    ) -> QueueLabels:
        """Returns the queue's labels: those in the pool, those given now, and those given before.

        A row that is listed now has the label that it has now, or none: that is how a label is
        corrected or withdrawn. Other rows keep what was entered before.

        Args:
          array: A label or None for each row of the pool, or a dict of labels by row; or None.
          paths: Files to label, as they came back.
          earlier: The labels that the directory holds.
        """
        entered = np.full(len(self.queue.rows), np.nan)
        is_listed = np.zeros(len(entered), bool)
        for source in self._read_sources(array, paths):
            lines, places = self._match_rows(source.rows)
            given = self._index(source.labels, lines, source.source)
            self._add(entered, places, given)
            is_listed[places] = True
        if earlier is not None:
            n_withdrawn = np.sum(earlier.is_entered & is_listed & np.isnan(entered))
            if n_withdrawn:
                warn(f"{n_withdrawn:,} labels that were entered before are missing now.")
            is_kept = earlier.is_entered & ~is_listed
            entered[is_kept] = earlier.values[is_kept]
        values = entered.copy()
        if self.pool.labels is not None:
            in_pool = self._index(self.pool.labels, self.queue.rows, self.pool.source)
            self._add(values, np.arange(len(values)), in_pool)
        return QueueLabels(values, ~np.isnan(entered))

    def _read_sources(self, array: object, paths: Sequence[pathlib.Path]) -> list[LabelFile]:
        """Reads the files and then the array, each as rows of the pool with their labels."""
        is_regression = not self.classes
        sources = []
        for path in paths:
            found = label_files.read_label_file(
                path, self.pool, self.queue.rows, is_regression=is_regression
            )
            if found is not None:
                sources.append(found)
        is_empty = isinstance(array, Mapping) and not array
        if array is not None and not is_empty:
            sources.append(self._read_array(array))
        return sources

    def _read_array(self, array: object) -> LabelFile:
        """Reads a label for each row of the pool, or a dict of labels by row."""
        rows = np.arange(self.pool.rows)
        if isinstance(array, Mapping):
            rows = np.array(list(array))
            array = list(array.values())
        values = read_pool_array(array, "labels", is_regression=not self.classes)
        has_one_column = not isinstance(values, np.ndarray) or values.shape[1] == 1
        has_one_per_row = has_one_column and count_pool_values(values) == len(rows)
        are_pool_rows = rows.dtype.kind in "iu" and np.all((rows >= 0) & (rows < self.pool.rows))
        if not (has_one_per_row and are_pool_rows):
            raise RpbError(
                f"labels needs one entry for each of the pool's {self.pool.rows:,} rows, with None "
                "where the label is missing; or is a dict of labels by row, counted from 0"
            )
        return LabelFile("labels", rows, values)

    def _match_rows(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Returns the places in `rows`, and in the queue, of the rows that are in both."""
        place_of_row = np.full(self.pool.rows, -1, np.int32)
        place_of_row[self.queue.rows] = np.arange(len(self.queue.rows))
        places = place_of_row[rows]
        lines = np.flatnonzero(places >= 0)
        return lines, places[lines]

    def _index(self, labels: PoolValues, lines: np.ndarray, where: str) -> np.ndarray:
        """Returns the labels at `lines` as in `QueueLabels`. Warnings call their source `where`."""
        return pool_classes.index_labels(labels, lines, self.classes, self.further, where)

    def _add(self, merged: np.ndarray, places: np.ndarray, values: np.ndarray) -> None:
        """Writes labels into `merged` at `places`. Refuses a row that has a different one."""
        is_given = ~np.isnan(values)
        places = places[is_given]
        values = values[is_given]
        is_free = np.isnan(merged[places])
        merged[places[is_free]] = values[is_free]
        conflicts = places[merged[places] != values]
        if len(conflicts):
            raise RpbError(
                f"row {self.queue.rows[conflicts[0]]} has two different labels, in the pool or "
                "among those that were entered: make them agree, or leave one blank"
            )
