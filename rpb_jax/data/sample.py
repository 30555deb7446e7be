"""Shuffling a data set and fitting its encoding on rows that no stage is evaluated on."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from rpb_jax.data import hashing, labels
from rpb_jax.data.dataset import Dataset
from rpb_jax.data.encoding.arrays import ArrayEncoding, is_image_array
from rpb_jax.data.encoding.encoder import Encoder, Encoding, Examples
from rpb_jax.data.encoding.tables import TableEncoding
from rpb_jax.data.messages import quote, warn
from rpb_jax.data.table import Table
from rpb_jax.errors import RpbError

_MANY_DUPLICATES = 0.1


@dataclasses.dataclass(frozen=True, eq=False)
class Sample:
    """A shuffled data set with its frozen preprocessing, as `prepare` returns it.

    Attributes:
      name: The data set's name.
      seed: The seed of the shuffle.
      train: The shuffled examples.
      test: The test examples in their own order, or None.
      n_reserved: The encoder was fitted on this many first examples of `train`. A stage may train
        on them; none may be evaluated on them.
      encoder: The preprocessing.
      fingerprint: The SHA-256 of the parsed training examples in their source's order.
      test_fingerprint: That of the test examples, or None.
      assumptions: What a certificate takes for granted about labels and preprocessing.
    """

    name: str
    seed: int
    train: Examples
    test: Examples | None
    n_reserved: int
    encoder: Encoder
    fingerprint: str
    test_fingerprint: str | None
    assumptions: tuple[str, ...]


def prepare(
    dataset: Dataset,
    *,
    seed: int = 0,
    classes: Sequence[Any] | None = None,
    scaling: str = "auto",
    regression: bool = False,
) -> Sample:
    """Shuffles a data set and fits its preprocessing on a reserved first slice.

    Args:
      dataset: From `load` or `from_arrays`.
      seed: The shuffle depends on this and the number of examples alone.
      classes: The possible labels. By default those that the data set defines, or else those
        that occur among the training examples.
      scaling: "auto" scales uint8 images by constants and standardises other arrays; "none"
        leaves arrays as they are. Tables are encoded in the same way under both.
      regression: Keep the labels as float32 numbers; there are no classes.
    """
    if scaling not in ("auto", "none"):
        raise RpbError(f"--scaling must be 'auto' or 'none', not {quote(scaling)}.")
    if not isinstance(seed, int | np.integer) or seed < 0:
        raise RpbError(f"--seed must be a whole number from 0 up, not {quote(seed)}.")
    if regression and classes is not None:
        raise RpbError("A regression has no classes: declare none.")

    order = _permutation(int(seed), len(dataset.y))
    encoding, n_reserved, about_inputs = _choose_encoding(dataset, order, scaling)
    chosen, about_labels = (None, ()) if regression else _choose_classes(dataset, classes)
    encoder = Encoder(encoding, chosen)
    train = encoder.examples(dataset.x, dataset.y, order)
    test, test_fingerprint = None, None
    if dataset.x_test is not None and dataset.y_test is not None:
        try:
            test = encoder.examples(dataset.x_test, dataset.y_test)
        except RpbError as error:
            raise RpbError(f"In the test set: {error}") from error
        test_fingerprint = hashing.fingerprint(dataset.x_test, dataset.y_test)
    _warn_of_duplicates(dataset)
    if isinstance(dataset.x, Table):
        _warn_of_row_counters(dataset.x)
    return Sample(
        name=dataset.name,
        seed=int(seed),
        train=train,
        test=test,
        n_reserved=n_reserved,
        encoder=encoder,
        fingerprint=hashing.fingerprint(dataset.x, dataset.y),
        test_fingerprint=test_fingerprint,
        assumptions=(*about_labels, about_inputs),
    )


def _permutation(seed: int, n: int) -> np.ndarray:
    # NumPy keeps the raw stream the same in every version, unlike that of `Generator.permutation`.
    return np.argsort(np.random.PCG64(seed).random_raw(n), kind="stable")


def _choose_encoding(
    dataset: Dataset, order: np.ndarray, scaling: str
) -> tuple[Encoding, int, str]:
    """The encoding, how many rows it was fitted on, and a sentence that says so."""
    x = dataset.x
    n_reserved = max(1, min(math.isqrt(6 * len(order)), len(order) // 5))
    reserved = order[:n_reserved]
    fitted = (
        f"fitted on the first {n_reserved:,} shuffled examples, on which no stage is evaluated."
    )
    if isinstance(x, Table):
        sentence = f"Column types, scaling, categories and the filling of gaps were {fitted}"
        return TableEncoding.fit(x, reserved), n_reserved, sentence
    if scaling == "none":
        sentence = "The inputs are used as given; nothing in their making was fitted on this data."
        return ArrayEncoding.unscaled(x), 0, sentence
    if is_image_array(x):
        mean, std = dataset.pixel_moments or (0.5, 0.25)
        sentence = (
            f"Pixels in [0, 1] are standardised with the constants {mean} and {std}, which are "
            "taken as fixed beforehand."
        )
        return ArrayEncoding.pixels(x, mean, std), 0, sentence
    return ArrayEncoding.fit(x, reserved), n_reserved, f"The inputs' scaling was {fitted}"


def _choose_classes(
    dataset: Dataset, declared: Sequence[Any] | None
) -> tuple[tuple[labels.Label, ...], tuple[str]]:
    if declared is not None:
        classes = labels.declared_classes(declared, dataset.y)
        origin = "were declared by the user"
    elif dataset.classes is not None:
        classes, origin = dataset.classes, "are those that the data set defines"
    else:
        classes = labels.observed_classes(dataset.y)
        origin = "were read from the training labels and are taken as known beforehand"
    return classes, (f"The {len(classes):,} classes {origin}.",)


def _warn_of_duplicates(dataset: Dataset) -> None:
    n = len(dataset.y)
    repeats = n - len(np.unique(hashing.row_hashes(dataset)))
    if repeats > max(2, _MANY_DUPLICATES * n):
        warn(
            f"{repeats:,} of {n:,} examples repeat another one exactly. If they are copies (from "
            "oversampling or a join, say), the examples are not independent and the certificate "
            "is void."
        )


def _warn_of_row_counters(table: Table) -> None:
    for column in table.columns.values():
        if len(table) >= 50 and np.array_equal(
            column.numbers, column.numbers[0] + np.arange(len(table))
        ):
            warn(
                f"Column {column.name!r} counts the rows. In a sorted file it gives away the "
                "label, which it will not do for new examples: pass --ignore_columns."
            )
