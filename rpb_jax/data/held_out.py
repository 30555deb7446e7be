"""A data set's test set: whether it can be used, its fingerprint, and its encoded examples."""

import dataclasses

import numpy as np

from rpb_jax.base.errors import RpbError
from rpb_jax.data import hashing, labels, shuffling
from rpb_jax.data.dataset import Dataset
from rpb_jax.data.encoding.encoder import Encoder, Examples
from rpb_jax.data.messages import itemize
from rpb_jax.data.table import CellRules

_NO_TEST_GROUPS = (
    "The test rows have no groups, so they cannot count as independent: the test error is shown, "
    "but no bound or alarm rests on it. Pass groups_test."
)


def review_test_set(dataset: Dataset, encoder: Encoder) -> tuple[Dataset, list[str]]:
    """Returns the data set with its test set only if that can be used, and the warnings to give."""
    warnings: list[str] = []
    # Stored runs with older rules measured any test set, and must find it again.
    if encoder.cell_rules is CellRules.CURRENT:
        dataset, warnings = drop_unlabelled_test_set(dataset, encoder)
    if dataset.y_test is not None and dataset.lacks_test_groups:
        warnings.append(_NO_TEST_GROUPS)
    return dataset, warnings


def drop_unlabelled_test_set(dataset: Dataset, encoder: Encoder) -> tuple[Dataset, list[str]]:
    """Leaves out a test set whose labels are placeholders, as those of a competition are.

    They are if one of them is −1 or −100 and no class, or if none of them is a class.

    Returns:
      The data set, and a warning for the caller to give if its test set was left out.
    """
    if dataset.y_test is None or encoder.classes is None or dataset.y_test.ndim > 1:
        return dataset, []
    test_labels = np.unique(dataset.y_test)
    is_unknown = labels.find_class_positions(test_labels, encoder.classes) < 0
    placeholders = [
        label
        for label in test_labels[is_unknown].tolist()
        if labels.parse_label_text(str(label)) in labels.UNLABELLED
    ]
    if placeholders:
        cause = f"it has the label {itemize(placeholders)}, which is not"
    elif is_unknown.all():
        cause = "none of its labels is"
    else:
        return dataset, []
    warning = (
        f"The test set is left out, since it seems to be unlabelled: {cause} among the classes "
        f"({itemize(encoder.classes, most=3)})."
    )
    return dataclasses.replace(dataset, x_test=None, y_test=None), [warning]


def fingerprint_test_set(dataset: Dataset) -> str:
    """The SHA-256 of the test examples and of their groups. The data set must have a test set."""
    assert dataset.x_test is not None and dataset.y_test is not None
    of_examples = hashing.compute_fingerprint(dataset.x_test, dataset.y_test)
    if dataset.groups_test is None:
        return of_examples
    return hashing.extend_fingerprint(of_examples, {"groups": dataset.groups_test})


def encode_test_set(dataset: Dataset, encoder: Encoder) -> Examples:
    """All test examples in their own order. A refusal says that it is about the test set."""
    try:
        return encoder.examples(dataset.x_test, dataset.y_test)
    except RpbError as error:
        raise RpbError(f"In the test set: {error}") from error


def select_test_rows(dataset: Dataset, rows: np.ndarray, seed: int, fingerprint: str) -> np.ndarray:
    """The test rows that are scored: all of `rows`, or with groups a random one of each group.

    Args:
      dataset: It has a test set.
      rows: The test rows that are no copies.
      seed: The run's seed.
      fingerprint: The test set's. With the seed, it decides the random choice.
    """
    if dataset.groups_test is None:
        return rows
    units = shuffling.shuffle_units(rows, dataset.groups_test, seed, fingerprint)
    return np.sort(units.representatives)
