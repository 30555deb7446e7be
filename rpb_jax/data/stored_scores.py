"""The scores that a model which was trained elsewhere gave to each class, as float64 numbers."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from rpb_jax.base.errors import RpbError
from rpb_jax.data import frames, labels
from rpb_jax.data.cells import CellRules
from rpb_jax.data.labels import Label
from rpb_jax.data.messages import listing, quote, refusing, warn
from rpb_jax.data.options import ReadOptions, items_of
from rpb_jax.data.spelling import column_key
from rpb_jax.data.table import RawTable


def columns_named(given: Any) -> dict[str, str]:
    """By class, its column, from a dict or a text such as "Yes=p_yes,No=p_no"."""
    if isinstance(given, Mapping):
        pairs = [[str(name), column] for name, column in given.items()]
    else:
        items = items_of(given) if isinstance(given, str) else ()
        pairs = [[part.strip() for part in item.rsplit("=", 1)] for item in items]
    is_named = all(len(pair) == 2 and isinstance(pair[1], str) and all(pair) for pair in pairs)
    if not pairs or not is_named or len({pair[0] for pair in pairs}) < len(pairs):
        raise RpbError(
            "--score_columns names each class once, with its column, as in Yes=p_yes,No=p_no, not "
            f"{quote(given)}."
        )
    return {pair[0]: pair[1] for pair in pairs}


def from_table(
    raw: RawTable, columns: Mapping[str, str], options: ReadOptions
) -> dict[str, np.ndarray]:
    """By class, the numbers of its column, read as those among a run's inputs are."""
    found = raw.read_inputs(map(column_key, columns.values()), options, CellRules.CURRENT)
    return {name: found[column_key(column)].numbers for name, column in columns.items()}


def given(scores: Any, n: int) -> dict[str, np.ndarray]:
    """By class, the numbers of a dict or a frame."""
    if not frames.is_frame(scores):
        raise RpbError("scores must say whose they are: give dict(zip(classes, scores.T)).")
    with refusing((ValueError, TypeError), "The scores are not numbers", "give one for each row"):
        found = {
            str(name): np.ma.filled(np.ma.asarray(scores[name], np.float64), np.nan)
            for name in frames.column_names(scores)
        }
    if {numbers.shape for numbers in found.values()} != {(n,)}:
        raise RpbError(f"Each class needs {n:,} scores, one for each label.")
    return found


def by_class(scores: Mapping[str, np.ndarray], classes: Sequence[Label]) -> np.ndarray:
    """Shape (rows, classes). A row that lacks any score has none."""
    names = [labels.label_from_text(name) for name in scores]
    places = [int(labels.class_positions(labels.label_array([n]), classes)[0]) for n in names]
    columns = dict(zip(places, scores.values(), strict=True))
    if len(classes) == 2 and len(places) == 1 and places[0] >= 0:
        columns[1 - places[0]] = 1 - columns[places[0]]
    if sorted(columns) != list(range(len(classes))) or len(set(places)) < len(places):
        raise RpbError(
            f"There are scores for {listing(scores)}, but the classes are {listing(classes)}: give "
            "each class its scores. Of two classes, one may have its probability alone."
        )
    matrix = np.column_stack([columns[place] for place in range(len(classes))])
    lacking = np.isnan(matrix).any(axis=1)
    if lacking.all():
        raise RpbError(f"No row has a number for each of the scores of {listing(scores)}.")
    if lacking.any():
        warn(f"{lacking.sum():,} of {len(matrix):,} rows lack a score; they count as errors.")
    matrix[lacking] = np.nan
    return matrix
