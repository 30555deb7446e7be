"""Shuffling a data set and fitting its encoding on rows that no stage is evaluated on."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from rpb_jax.data import format_1, hashing, inspection, labels, shuffling
from rpb_jax.data.dataset import Dataset, Inputs
from rpb_jax.data.encoding.arrays import ArrayEncoding, MatrixEncoding, is_image_array
from rpb_jax.data.encoding.encoder import Encoder, Encoding, Examples
from rpb_jax.data.encoding.mapped import FeatureScaling, TextFeature
from rpb_jax.data.encoding.numbers import bins_for_each
from rpb_jax.data.encoding.packed import PackedEncoding
from rpb_jax.data.encoding.tables import TableEncoding
from rpb_jax.data.features.mapping import InputMapping
from rpb_jax.data.labels import Coded
from rpb_jax.data.messages import listing, quote
from rpb_jax.data.several import Several
from rpb_jax.data.shuffling import Units
from rpb_jax.data.table import Table, column_key
from rpb_jax.errors import RpbError
from rpb_jax.files import FORMAT_VERSION


@dataclasses.dataclass(frozen=True, eq=False)
class Sample:
    """A shuffled data set with its frozen preprocessing, as `prepare` returns it.

    A unit is what was drawn independently: a row or, with groups, a group of rows.

    Attributes:
      name: The data set's name.
      seed: The seed of the shuffle.
      train: One example for each shuffled unit. For a group it is one fixed random row.
      test: The test examples in their own order (with groups, one row of each), or None.
      n_reserved: The encoder was fitted on this many first units. A stage may train on them; none
        may be evaluated on them.
      encoder: The preprocessing.
      fingerprint: The SHA-256 of the parsed training examples in their source's order.
      test_fingerprint: That of the test examples, or None.
      assumptions: What a certificate takes for granted about labels and preprocessing.
      format_version: The format of the run, which decides how the units were shuffled.
      group_column: What the groups are called, or None.
      subgroups: For each subgroup column, its values as texts and the index of the value at each
        position of `train`.
      reading: What was understood of the source, with the warnings about it.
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
    format_version: int = FORMAT_VERSION
    group_column: str | None = None
    subgroups: Mapping[str, Coded] = dataclasses.field(default_factory=dict)
    _grouped: tuple[Examples, Units] | None = dataclasses.field(default=None, repr=False)
    reading: inspection.Reading | None = None
    _lacks_test_groups: bool = dataclasses.field(default=False, repr=False)

    @property
    def n_test(self) -> int:
        """How many independent units `test` has; 0 if its rows form groups that are unknown."""
        return 0 if self.test is None or self._lacks_test_groups else len(self.test)

    @property
    def rows(self) -> Examples:
        """Every row, unit after unit, for training. Without groups it is `train`."""
        return self.train if self._grouped is None else self._grouped[0]

    def rows_before(self, position: int) -> int:
        """How many of `rows` belong to the first `position` units."""
        if self._grouped is None:
            return min(position, len(self.train))
        return self._grouped[1].rows_before(position)


def prepare(
    dataset: Dataset,
    *,
    seed: int = 0,
    classes: Sequence[Any] | None = None,
    scaling: str = "auto",
    regression: bool = False,
    n_reserved: int | None = None,
    bins: int = 0,
    format_version: int = FORMAT_VERSION,
    encoder: Encoder | None = None,
    feature_map: Any = None,
) -> Sample:
    """Shuffles a data set and fits its preprocessing on a reserved first slice.

    Args:
      dataset: From `load` or `from_arrays`.
      seed: The shuffle depends on this and on the fingerprint of the whole data set.
      classes: The possible labels. By default those that the data set defines, or else those
        that occur among the training examples.
      scaling: "auto" scales uint8 images by constants and standardises other arrays; "none"
        leaves arrays as they are. Tables are encoded in the same way under both.
      regression: Keep the labels as float32 numbers; there are no classes.
      n_reserved: Fit on this many first units. By default √(6n) of n, and at most a fifth.
      bins: If above 0, each column of numbers, in a table or in a 2-D array under "auto", is also
        cut into up to this many ranges.
      format_version: An earlier one shuffles and encodes as its runs did, to measure them again.
      encoder: Use this one, which was fitted on other data, and reserve nothing.
      feature_map: A `FeatureMap`, `Backbone` or function that was not fitted on these examples.
        Its outputs take the place of the arrays, the pictures or a table's columns of text.
    """
    if not isinstance(dataset, Dataset):
        raise RpbError(f"prepare takes a Dataset, not {quote(dataset)}: use load or from_arrays.")
    if not isinstance(scaling, str) or scaling not in ("auto", "none"):
        raise RpbError(f"--scaling must be 'auto' or 'none', not {quote(scaling)}.")
    if regression and classes is not None:
        raise RpbError("A regression has no classes: declare none.")
    if not isinstance(encoder, Encoder | None):
        raise RpbError(f"encoder must be an Encoder, not {quote(encoder)}.")
    seed, bins = _whole_number(seed, "--seed", 0), _whole_number(bins, "bins", 0)
    format_version = _whole_number(format_version, "format_version", 1, FORMAT_VERSION)

    inspection.inspect(as_given := dataset)
    dataset = as_read_in(format_version, dataset)
    if format_version == 1:
        bins = 0
    elif regression:
        dataset = format_1.with_labels_by_value(dataset)
    doubts: list[str] = []
    fingerprint = _fingerprint(dataset)
    units = _shuffled(dataset, seed, fingerprint, format_version)
    assumptions: tuple[str, ...] = ()
    if encoder is None:
        n_reserved = _reserved_count(n_reserved, len(units))
        mapping = InputMapping.choose(dataset, feature_map, format_version)
        x = dataset.x if mapping is None else mapping.apply(dataset.x, "x")
        kind = "" if mapping is None else mapping.recorded.record.kind
        encoding, n_reserved, about_inputs = _choose_encoding(
            dataset, x, kind, units, n_reserved, scaling, bins, format_version
        )
        chosen, dtype, assumptions = None, None, (about_inputs,)
        if not regression:
            chosen, about_labels = _choose_classes(dataset, classes, format_version)
            if classes is None and dataset.classes is None:
                counts = inspection.class_counts(*np.unique(dataset.y, return_counts=True), chosen)
                doubts += labels.doubts_about(chosen, np.array(list(counts.values())))
            dtype = labels.narrow_float_dtype(dataset.y, chosen)
            assumptions = (about_labels, about_inputs)
        if mapping is not None:
            assumptions += (mapping.assumption(),)
        options = dict(dataset.read_options)
        encoder = Encoder(
            encoding, chosen, format_version, options, dtype, mapping, dataset._frame_columns
        )
        rows = encoder.mapped_examples(x, dataset.y, units.rows)
    else:
        if feature_map is not None:
            encoder = encoder.with_feature_map(feature_map)
        n_reserved = 0
        rows = encoder.examples(dataset.x, dataset.y, units.rows)
    if format_version > 2:
        dataset, about_test = without_unlabelled_test(dataset, encoder)
        doubts += about_test
    reading = inspection.of_examples(as_given, encoder, doubts)
    reading = dataclasses.replace(reading, test_rows=0) if dataset.y_test is None else reading
    test, test_fingerprint = _test_examples(dataset, encoder, seed)
    return Sample(
        name=dataset.name,
        seed=seed,
        train=rows if units.starts is None else rows.at(units.starts[:-1]),
        test=test,
        n_reserved=n_reserved,
        encoder=encoder,
        fingerprint=fingerprint,
        test_fingerprint=test_fingerprint,
        assumptions=(*assumptions, *_about_groups(dataset, units)),
        format_version=format_version,
        group_column=dataset.group_column,
        subgroups={
            name: Coded(values, codes[units.representatives])
            for name, (values, codes) in dataset.subgroups.items()
        },
        _grouped=None if units.starts is None else (rows, units),
        _lacks_test_groups=dataset.groups is not None and dataset.groups_test is None,
        reading=reading,
    )


def without_unlabelled_test(dataset: Dataset, encoder: Encoder) -> tuple[Dataset, list[str]]:
    """Leaves out, with a warning to give, a test set whose labels only say that there are none."""
    if dataset.y_test is None or encoder.classes is None or dataset.y_test.ndim > 1:
        return dataset, []
    values = np.unique(dataset.y_test)
    unknown = values[labels.class_positions(values, encoder.classes) < 0].tolist()
    marks = [label for label in unknown if labels.label_from_text(str(label)) in labels.UNLABELLED]
    if not marks and len(unknown) < len(values):
        return dataset, []
    message = (
        f"The test set is left out, since it seems to be unlabelled: it has the labels "
        f"{listing(marks or unknown, 3)}, which are not among the classes "
        f"({listing(encoder.classes, 3)})."
    )
    return dataclasses.replace(dataset, x_test=None, y_test=None), [message]


def as_read_in(format_version: int, dataset: Dataset) -> Dataset:
    """The data set as the runs of a format see it."""
    if format_version == 1:
        return format_1.as_released(dataset)
    x, x_test = (
        x.read_with(format_version) if isinstance(x, Table) else x
        for x in (dataset.x, dataset.x_test)
    )
    return dataclasses.replace(dataset, x=x, x_test=x_test)  # type: ignore[arg-type]


def _whole_number(value: object, name: str, least: int, most: int | None = None) -> int:
    if isinstance(value, int | np.integer) and least <= value and (most is None or value <= most):
        return int(value)
    span = f"from {least} up" if most is None else f"from {least} to {most:,}"
    raise RpbError(f"{name} must be a whole number {span}, not {quote(value)}.")


def _reserved_count(asked: int | None, n: int) -> int:
    if asked is None:
        return max(1, min(math.isqrt(6 * n), n // 5))
    return _whole_number(asked, "n_reserved", 1, n)


def _fingerprint(dataset: Dataset) -> str:
    # A subgroup column that is an input is covered already, so asking about it changes no model.
    inputs = dataset.x.keys if isinstance(dataset.x, Table) else ()
    others = {
        f"subgroup {column_key(name)}": column
        for name, column in dataset.subgroups.items()
        if column_key(name) not in inputs
    }
    if dataset.groups is not None:
        others["groups"] = dataset.groups
    return hashing.with_columns(hashing.fingerprint(dataset.x, dataset.y), others)


def _shuffled(dataset: Dataset, seed: int, fingerprint: str, format_version: int) -> Units:
    if format_version == 1:
        return Units(shuffling.format_1_permutation(len(dataset.y), seed))
    if dataset.groups is None:
        return Units(shuffling.permutation(len(dataset.y), seed, fingerprint))
    return shuffling.shuffled_groups(dataset.groups.codes, seed, fingerprint)


def _choose_encoding(
    dataset: Dataset,
    x: Inputs,
    kind: str,
    units: Units,
    n_reserved: int,
    scaling: str,
    bins: int,
    format_version: int,
) -> tuple[Encoding, int, str]:
    """The encoding, how many units it was fitted on, and a sentence that says so.

    `x` is the inputs after the feature map, and `kind` that map's kind, or empty without one.
    """
    reserved = units.rows[: units.rows_before(n_reserved)]
    unit = "examples" if dataset.groups is None else "groups"
    fitted = f"fitted on the first {n_reserved:,} shuffled {unit}, on which no stage is evaluated."
    if isinstance(x, Table):
        texts = {
            key: TextFeature(key, FeatureScaling.choose(features, reserved, kind, scaling))
            for key, features in x.text_features.items()
        }
        sentence = f"Column types, scaling, categories and the filling of gaps were {fitted}"
        return TableEncoding.fit(x, reserved, bins, texts), n_reserved, sentence
    mean, std = dataset.pixel_moments or (0.5, 0.25)
    if isinstance(x, Several):
        sentence = "Nothing in the making or the scaling of the inputs was fitted on this data."
        return PackedEncoding.of(x, (mean, std) if scaling == "auto" else None), 0, sentence
    assert isinstance(x, np.ndarray)
    if kind:
        scaled = FeatureScaling.choose(x, reserved, kind, scaling)
        if scaled.kind == "standardized":
            return scaled, n_reserved, f"The features' scaling was {fitted}"
        return scaled, 0, "Nothing in the scaling of the features was fitted on this data."
    if scaling == "none":
        sentence = "The inputs are used as given; nothing in their making was fitted on this data."
        return ArrayEncoding.unscaled(x), 0, sentence
    if is_image_array(x):
        sentence = (
            f"Pixels in [0, 1] are standardised with the constants {mean} and {std}, which are "
            "taken as fixed beforehand."
        )
        return ArrayEncoding.pixels(x, mean, std), 0, sentence
    sentence = f"The inputs' scaling was {fitted}"
    if x.ndim == 2 and (bins := bins_for_each(bins, x.shape[1])):
        return MatrixEncoding.fit(x, reserved, bins, format_version), n_reserved, sentence
    return ArrayEncoding.fit(x, reserved), n_reserved, sentence


def _choose_classes(
    dataset: Dataset, declared: Sequence[Any] | None, format_version: int
) -> tuple[tuple[labels.Label, ...], str]:
    if declared is not None:
        classes = labels.declared_classes(declared, dataset.y)
        if format_version == 1:
            classes = format_1.declared_classes(classes)
        origin = "were declared by the user"
    elif dataset.classes is not None:
        classes, origin = dataset.classes, "are those that the data set defines"
    else:
        classes = labels.observed_classes(dataset.y, format_version)
        origin = "were read from the training labels and are taken as known beforehand"
    return classes, f"The {len(classes):,} classes {origin}."


def _test_examples(
    dataset: Dataset, encoder: Encoder, seed: int
) -> tuple[Examples | None, str | None]:
    """The test examples and their fingerprint."""
    if dataset.x_test is None or dataset.y_test is None:
        return None, None
    try:
        test = encoder.examples(dataset.x_test, dataset.y_test)
    except RpbError as error:
        raise RpbError(f"In the test set: {error}") from error
    fingerprint = hashing.fingerprint(dataset.x_test, dataset.y_test)
    if dataset.groups_test is None:
        return test, fingerprint
    fingerprint = hashing.with_columns(fingerprint, {"groups": dataset.groups_test})
    units = shuffling.shuffled_groups(dataset.groups_test.codes, seed, fingerprint)
    return test.at(np.sort(units.representatives)), fingerprint


def _about_groups(dataset: Dataset, units: Units) -> list[str]:
    sentences = []
    if dataset.groups is not None:
        sentences.append(
            f"The {len(units.rows):,} rows form {len(units):,} groups by "
            f"{dataset.group_column!r}, and the groups are taken as independent. Every claim is "
            "about a random row of a new group, every group weighing the same."
        )
    if dataset.subgroups:
        sentences.append(
            f"The subgroups of {listing(dataset.subgroups)} were read from the training examples "
            "and are taken as known beforehand."
        )
    return sentences
