"""Stored scores: for each class, a column of numbers such as a model's probabilities."""

from collections.abc import Mapping, Sequence

import numpy as np

from rpb_jax.base.errors import RpbError
from rpb_jax.data import labels
from rpb_jax.data.labels import Label
from rpb_jax.data.messages import itemize, quote, warn
from rpb_jax.data.options import split_items
from rpb_jax.data.parsing import parse_columns
from rpb_jax.data.table import RawTable

# The end of each message that refuses scores which were given as predicted classes.
ADVICE_FOR_SCORES = (
    "give them as scores (--score_columns), or turn them into classes first, with argmax or a "
    "threshold that was not chosen on these rows"
)


def parse_score_columns(given: object) -> dict[str, str]:
    """Returns each class's column, from a dict or from a text such as "Yes=p_yes,No=p_no"."""
    pairs = []
    if isinstance(given, Mapping):
        pairs = [[str(class_name), column] for class_name, column in given.items()]
    elif isinstance(given, str):
        for item in split_items(given):
            pairs.append([part.strip() for part in item.rsplit("=", 1)])
    are_complete = all(len(pair) == 2 and isinstance(pair[1], str) and all(pair) for pair in pairs)
    has_class_twice = len({pair[0] for pair in pairs}) < len(pairs)
    if not pairs or not are_complete or has_class_twice:
        raise RpbError(
            "--score_columns names each class once, with its column, as in Yes=p_yes,No=p_no, not "
            f"{quote(given)}."
        )
    return {pair[0]: pair[1] for pair in pairs}


def read_scores(raw: RawTable, score_columns: Mapping[str, str]) -> dict[str, np.ndarray]:
    """Reads each class's column as numbers, with NaN for a cell that holds none."""
    keys = {name: raw.find_key(column, "score_columns") for name, column in score_columns.items()}
    parsed = parse_columns(raw, keys.values()).columns
    return {name: parsed[key].numbers for name, key in keys.items()}


def stack_scores(scores: Mapping[str, np.ndarray], classes: Sequence[Label]) -> np.ndarray:
    """Returns the scores as a matrix of shape (rows, classes), in the order of `classes`.

    Of two classes, one may have its scores p alone, and the other then gets 1 − p. A row that lacks
    any score is NaN throughout, and will count as an error.
    """
    indices = [_find_scored_class(name, classes) for name in scores]
    by_index = dict(zip(indices, scores.values(), strict=True))
    if len(classes) == 2 and indices in ([0], [1]):
        by_index[1 - indices[0]] = 1 - by_index[indices[0]]
    has_every_class = sorted(by_index) == list(range(len(classes)))
    has_class_twice = len(set(indices)) < len(indices)
    if not has_every_class or has_class_twice:
        raise RpbError(
            f"There are scores for {itemize(scores)}, but the classes are {itemize(classes)}: give "
            "each class its scores. Of two classes, one may have its probability alone."
        )
    matrix = np.column_stack([by_index[index] for index in range(len(classes))])
    lacks_score = np.isnan(matrix).any(axis=1)
    if lacks_score.all():
        raise RpbError(f"No row has a number for each of the scores of {itemize(scores)}.")
    if lacks_score.any():
        warn(f"{lacks_score.sum():,} of {len(matrix):,} rows lack a score; they count as errors.")
    matrix[lacks_score] = np.nan
    return matrix


def _find_scored_class(name: str, classes: Sequence[Label]) -> int:
    """Returns the index of the class that this text names, or −1."""
    label = labels.parse_label_text(name)
    return int(labels.find_class_positions(labels.make_label_array([label]), classes)[0])
