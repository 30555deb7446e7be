"""Shuffling a data set and fitting its encoding on rows that no stage is evaluated on."""

import dataclasses
import functools
import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from rpb_jax.base import same_values
from rpb_jax.base.arguments import Positive, as_whole, check_choice, check_instance, checked
from rpb_jax.base.errors import RpbError
from rpb_jax.data import doubts, hashing, inspection, labels, overlap, shuffling
from rpb_jax.data.copies import CopyRule
from rpb_jax.data.dataset import Dataset, read_by
from rpb_jax.data.encoding.anonymity import FEWEST_HOLDERS, Reserved
from rpb_jax.data.encoding.arrays import ArrayEncoding, MatrixEncoding, is_image_array
from rpb_jax.data.encoding.encoder import Encoder, Encoding, Examples
from rpb_jax.data.encoding.feature import Fitting
from rpb_jax.data.encoding.label_statistics import Targets
from rpb_jax.data.encoding.numbers import bins_for_each, is_wide
from rpb_jax.data.encoding.origin import FittedOn
from rpb_jax.data.encoding.packed import PackedEncoding
from rpb_jax.data.encoding.profile import profile_of
from rpb_jax.data.encoding.tables import TableEncoding
from rpb_jax.data.features.mapping import InputMapping
from rpb_jax.data.inputs import Inputs, Several
from rpb_jax.data.labels import Coded
from rpb_jax.data.messages import Doubt, listing, warn
from rpb_jax.data.shuffling import Units
from rpb_jax.data.spelling import column_key
from rpb_jax.data.table import CellRules, Table

_AS_GIVEN = "The inputs are used as given; nothing in their making was fitted on this data."
_FIXED_PIXELS = (
    "Pixels in [0, 1] are standardised with the constants {} and {}, which are taken as fixed "
    "beforehand."
)
_NO_TEST_GROUPS = (
    "The test rows have no groups, so they cannot count as independent: the test error is shown, "
    "but no bound or alarm rests on it. Pass groups_test."
)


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
      declares_classes: Whether the user declared the classes.
      by_seed_alone: Whether the order and the keys ignore the data, as those of format 1 did.
      group_column: What the groups are called, or None.
      subgroups: For each subgroup column, its values as texts and the index of the value at each
        position of `train`.
      reading: What was understood of the source, with the warnings about it.
      doubts: Why these data would be refused, were they not those of a stored run.
      copy_rule: Finds the rows that count again, where some are copies.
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
    declares_classes: bool = False
    by_seed_alone: bool = False
    group_column: str | None = None
    subgroups: Mapping[str, Coded] = dataclasses.field(default_factory=dict)
    # The rows of training and their units, where those are not `train`.
    _grouped: tuple[Examples, Units] | None = dataclasses.field(default=None, repr=False)
    reading: inspection.Reading | None = None
    _lacks_test_groups: bool = dataclasses.field(default=False, repr=False)
    doubts: tuple[str, ...] = ()
    copy_rule: CopyRule = dataclasses.field(default_factory=CopyRule)

    @property
    def fingerprints(self) -> dict[str, str]:
        """The hashes of the data that a certificate is about."""
        named = {"train": self.fingerprint, "test": self.test_fingerprint}
        return {name: digest for name, digest in named.items() if digest is not None}

    def reserving(self, n: int) -> "Sample":
        """The sample with at least its first n units kept out of evaluation."""
        return dataclasses.replace(self, n_reserved=max(self.n_reserved, n))

    @property
    def n_test(self) -> int:
        """How many independent units `test` has; 0 if its rows form groups that are unknown."""
        return 0 if self.test is None or self._lacks_test_groups else len(self.test)

    @property
    def rows(self) -> Examples:
        """Every row, unit after unit, for training.

        It is `train` unless there are groups or label statistics. Those of a reserved row leave
        out its own label here, while `train` has every row as a prediction would see it.
        """
        return self.train if self._grouped is None else self._grouped[0]

    def first_units(self, n: int) -> Examples:
        """The first n examples of `train`, as they are trained on."""
        starts = None if self._grouped is None else self._grouped[1].starts
        return (self.rows if starts is None else self.rows.at(starts[:-1])).first(n)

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
    label_statistics: bool = False,
    text_weight: float = 1.0,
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
      label_statistics: Whether a table's columns with many values also become the mean label of
        each value, if `n_reserved` is above its default. Train on the sample's `rows` then.
      text_weight: A factor on the features of a text that stands beside other columns.
      encoder: Use this one, which was fitted on other data, and reserve nothing. If it was fitted
        on these data under this seed, its rows stay reserved; under another seed it is refused.
      feature_map: A `FeatureMap`, `Backbone` or function that was not fitted on these examples.
        Its outputs take the place of the arrays, the pictures or a table's columns of text.
    """
    check_instance("The data for prepare", dataset, Dataset)
    if encoder is not None:
        check_instance("encoder", encoder, Encoder)
    shuffled = shuffle(
        dataset,
        seed=seed,
        classes=classes,
        regression=regression,
        feature_map=feature_map,
        rules=CellRules.CURRENT if encoder is None else encoder.cell_rules,
    )
    if encoder is not None:
        return shuffled.encoded_by(encoder, shuffled.count_seen_by(encoder))
    sample = shuffled.encoded(
        scaling=scaling,
        n_reserved=n_reserved,
        bins=bins,
        label_statistics=checked("label_statistics", label_statistics, bool),
        text_weight=checked("text_weight", text_weight, Positive),
    )
    return shuffled.with_inputs(sample)


def shuffle(
    dataset: Dataset,
    *,
    seed: int = 0,
    sample_size: int | None = None,
    classes: Sequence[Any] | None = None,
    regression: bool = False,
    feature_map: Any = None,
    rules: CellRules = CellRules.CURRENT,
    by_seed_alone: bool = False,
    copy_rule: CopyRule | None = None,
    is_stored: bool = False,
    unusable: Collection[str] = (),
) -> "Shuffled":
    """Inspects, hashes and shuffles a data set: the first half of `prepare`, which see.

    With a `sample_size`, only that many first units are kept: a random subset of them all.

    The data of a run that `is_stored` are not refused for a doubt. Its samples list that instead.
    Such a run also brings its encoder's `rules`, and the `by_seed_alone` and `copy_rule` of
    its `Sample`. A refusal advises none of the `unusable` options.
    """
    if regression and classes is not None:
        raise RpbError("A regression has no classes: declare none.")
    seed = as_whole("--seed", seed, least=0)
    as_given = dataset
    found = inspection.inspect(dataset, copy_rule=copy_rule)
    dataset = read_by(rules, dataset, regression=regression)
    has_classes, raised = classes is not None or dataset.classes is not None, list(found.doubts)
    if not (regression or has_classes):
        raised += labels.doubts_about(labels.classes_of(dataset.y))
    if not is_stored:
        doubts.refuse(raised, dataset.read_options, has_classes=has_classes, unusable=unusable)
    fingerprint = fingerprint_with(dataset, found.rows)
    if not by_seed_alone:
        units = shuffling.shuffled(found.rows, dataset.groups, seed, fingerprint)
    elif dataset.groups is None and not dataset.subgroups:
        units = Units(shuffling.permutation_by_seed_alone(len(dataset.y), seed))
    else:
        raise RpbError("A run of format 1 has no groups or subgroups: start a new run.")
    n_units = len(units)
    if sample_size is not None:
        if sample_size > n_units:
            noun = "examples" if dataset.groups is None else "groups"
            raise RpbError(f"sample_size is {sample_size:,}, but there are only {n_units:,} {noun}")
        units = units.first(sample_size)
    left = doubts.unsettled(raised, dataset.read_options, has_classes=has_classes)
    return Shuffled(
        dataset,
        seed,
        by_seed_alone,
        fingerprint,
        units,
        n_units,
        left,
        as_given,
        found,
        classes,
        regression,
        feature_map,
    )


@dataclasses.dataclass(eq=False, repr=False)
class Shuffled:
    """A data set in its random order, for which a run may fit several encoders.

    What does not depend on the encoder is computed once: the features, the classes and the test
    set's fingerprint.

    Attributes:
      dataset: The examples as they were parsed, in their source's order.
      seed: The seed of the shuffle.
      by_seed_alone: See `Sample`.
      fingerprint: The SHA-256 of the parsed training examples.
      units: The order of those that count.
      n_units: How many units the data have. With a `sample_size`, `units` has fewer.
      doubts: See `Sample`.
      feature_map: The user's, if they gave one.
    """

    dataset: Dataset
    seed: int
    by_seed_alone: bool
    fingerprint: str
    units: Units
    n_units: int
    doubts: tuple[str, ...]
    _as_given: Dataset
    _inspection: inspection.Inspection
    _declared_classes: Sequence[Any] | None
    _regression: bool
    feature_map: Any

    @functools.cached_property
    def mapping(self) -> InputMapping | None:
        """The feature map in front of the encoding, if there is one."""
        return InputMapping.choose(self.dataset, self.feature_map)

    def encoded(
        self,
        *,
        scaling: str = "auto",
        n_reserved: int | None = None,
        bins: int = 0,
        label_statistics: bool = False,
        text_weight: float = 1.0,
    ) -> Sample:
        """The sample under an encoder that is fitted on the first units. See `prepare`."""
        check_choice("--scaling", scaling, ("auto", "none"))
        bins = as_whole("bins", bins, least=0)
        n_reserved = reserved_count(n_reserved, len(self.units))
        # The default slice is too small to say much about rare values.
        label_statistics &= n_reserved > reserved_count(None, len(self.units))
        dataset, classes = self.dataset, self._classes
        encoder = Encoder(
            self._fitted(scaling, n_reserved, bins, label_statistics, text_weight),
            classes,
            CellRules.CURRENT,
            dict(dataset.read_options),
            None if classes is None else labels.narrow_float_dtype(dataset.y, classes),
            self.mapping,
            dataset._frame_columns,
            dataset.y.shape[1:] if classes is None else (),
            is_anonymous=True,
        )
        return self._under(self._with_origin(encoder, n_reserved), self._inputs, n_reserved)

    def _with_origin(self, encoder: Encoder, n_reserved: int) -> Encoder:
        """The encoder with a record of the rows that it depends on, if there are any."""
        if not self._about(encoder, n_reserved)[0]:
            return encoder
        copies = self._inspection.copies
        seen_rows = copies.hashes[self._reserved(n_reserved).rows]
        origin = FittedOn(self.seed, n_reserved, self._digest_of_first(self.units, n_reserved))
        return dataclasses.replace(
            encoder, fitted_on=origin, seen_rows=seen_rows, data_digest=copies.digest
        )

    def _digest_of_first(self, units: Units, n: int) -> str:
        hashes = self._inspection.copies.hashes[units.rows[: units.rows_before(n)]]
        return f"{hashing.digest(hashes):016x}"

    def count_seen_by(self, encoder: Encoder) -> int:
        """How many first units a given encoder was fitted on. It is refused if it saw others."""
        origin = encoder.fitted_on
        if origin is None:
            return 0
        copies = self._inspection.copies
        as_then = shuffling.shuffled(
            copies.rows, self.dataset.groups, origin.seed, self.fingerprint
        )
        has_seen_rows = self._digest_of_first(as_then, origin.n_reserved) == origin.digest
        if has_seen_rows and origin.seed == self.seed:
            return origin.n_reserved
        has_seen_rows |= copies.have_digest(encoder.data_digest)
        if encoder.seen_rows is not None:
            seen, times = np.unique(encoder.seen_rows, return_counts=True)
            has_seen_rows |= overlap.count_overlap(seen, times, copies.hashes[copies.rows]) > 0
        if has_seen_rows:
            doubt = Doubt(
                "The encoder was fitted on some of these rows, which would then be evaluated on: "
                "leave it out, or fit it on other data",
                "fitted_elsewhere",
            )
            doubts.refuse([doubt], self.dataset.read_options)
        return 0

    def with_inputs(self, sample: Sample) -> Sample:
        """A sample of `encoded`, unless its encoder has left a model nothing to learn from."""
        if sample.encoder.input_shape == (0,):
            raise RpbError(
                f"{sample.name} has no column of numbers, of dates, or of categories that "
                f"{FEWEST_HOLDERS} of the first {sample.n_reserved:,} examples share: name "
                "sentences in --text_columns, or fit on more examples with --preset=tight."
            )
        return sample

    def encoded_by(self, encoder: Encoder, n_fitted: int | None) -> Sample:
        """The sample under an encoder that was fitted before.

        Args:
          encoder: A stored one, or that of other data.
          n_fitted: The first units that it was fitted on: None for the default slice, and 0 if it
            is of other data.
        """
        if self.feature_map is not None:
            encoder = encoder.with_feature_map(self.feature_map)
        x = encoder.read(self.dataset.x)
        x = x if encoder.mapping is None else encoder.mapping.apply(x, "x")
        return self._under(encoder, x, fitted_count(n_fitted, len(self.units)))

    @functools.cached_property
    def _inputs(self) -> Inputs:
        """The inputs after the feature map."""
        return self.dataset.x if self.mapping is None else self.mapping.apply(self.dataset.x, "x")

    @functools.cached_property
    def _classes(self) -> tuple[labels.Label, ...] | None:
        if self._regression:
            return None
        if self._declared_classes is None and self.dataset.classes is not None:
            return self.dataset.classes
        return labels.classes_of(self.dataset.y, self._declared_classes)

    def _about_classes(self, classes: Sequence[labels.Label]) -> str:
        origin = "were read from the training labels and are taken as known beforehand"
        if self._declared_classes is not None:
            origin = "were declared by the user"
        elif self.dataset.classes is not None:
            origin = "are those that the data set defines"
        return f"The {len(classes):,} classes {origin}."

    def _reserved(self, n_reserved: int) -> Reserved:
        """The rows of the first units."""
        n, starts = self.units.rows_before(n_reserved), self.units.starts
        units = np.arange(n) if starts is None else np.searchsorted(starts, np.arange(n), "right")
        return Reserved(self.units.rows[:n], units)

    def _targets(self, reserved: Reserved, classes: Sequence[labels.Label] | None) -> Targets:
        y = self.dataset.y[reserved.rows]
        y = labels.regression_targets(y) if classes is None else labels.class_indices(y, classes)
        return Targets.of(y, reserved.units)

    def _fitted(
        self, scaling: str, n_reserved: int, bins: int, statistics: bool, text_weight: float
    ) -> Encoding:
        x, reserved = self._inputs, self._reserved(n_reserved)
        kind = "" if self.mapping is None else self.mapping.recorded.record.kind
        fitting = Fitting(reserved, bins, 1, scaling, kind, text_weight, statistics)
        if isinstance(x, Table):
            are_texts = all(column.declared_text for column in x.columns.values())
            weight = 1.0 if are_texts else text_weight
            fitting = fitting._replace(n_columns=len(x.columns), text_weight=weight)
            targets = self._targets(reserved, self._classes) if statistics else None
            return TableEncoding.fit(x, fitting, targets)
        if isinstance(x, Several):
            return PackedEncoding.of(x, self._pixel_moments if scaling == "auto" else None)
        assert isinstance(x, np.ndarray)
        if kind:
            return ArrayEncoding.of_features(x, fitting)
        if scaling == "none":
            return ArrayEncoding.unscaled(x)
        if is_image_array(x):
            return ArrayEncoding.pixels(x, *self._pixel_moments)
        if x.ndim == 2 and bins_for_each(bins, x.shape[1]):
            return MatrixEncoding.fit(x, fitting._replace(n_columns=x.shape[1]))
        sparse = x.ndim == 2 and is_wide(bins, x.shape[1])
        return ArrayEncoding.fit(x, reserved, sparse=sparse)

    @property
    def _pixel_moments(self) -> tuple[float, float]:
        return self.dataset.pixel_moments or (0.5, 0.25)

    def _about(self, encoder: Encoder, n_reserved: int) -> tuple[int, str]:
        """How many of the reserved units the encoding depends on, and a sentence that says so."""
        encoding, unit = encoder._encoding, "examples" if self.dataset.groups is None else "groups"
        fitted = (
            f"fitted on the first {n_reserved:,} shuffled {unit}, on which no stage is evaluated."
            if n_reserved
            else "given, and taken as fitted on other data."
        )
        if isinstance(encoding, TableEncoding):
            parts = "Column types, scaling, categories"
            parts += ", label statistics" * encoder.has_statistics
            return n_reserved, f"{parts} and the filling of gaps were {fitted}"
        if isinstance(encoding, PackedEncoding):
            return 0, "Nothing in the making or the scaling of the inputs was fitted on this data."
        if isinstance(encoding, MatrixEncoding) or encoding.kind == "standardized":
            whose = "inputs'" if encoder.mapping is None else "features'"
            return n_reserved, f"The {whose} scaling was {fitted}"
        if encoder.mapping is not None:
            return 0, "Nothing in the scaling of the features was fitted on this data."
        if encoding.kind == "pixels":
            return 0, _FIXED_PIXELS.format(*self._pixel_moments)
        return 0, _AS_GIVEN

    def _under(self, encoder: Encoder, x: Inputs, n_reserved: int) -> Sample:
        """The sample under an encoder that was fitted on its first units. `x` is mapped."""
        n_reserved, sentence = self._about(encoder, n_reserved)
        about_features = () if encoder.mapping is None else (encoder.mapping.assumption(),)
        about_labels = () if encoder.classes is None else (self._about_classes(encoder.classes),)
        assumptions = (*about_labels, sentence, *about_features, *self._about_rows())
        rows = encoder.mapped_examples(x, self.dataset.y, self.units.rows)
        sample = self._sample(encoder, rows, n_reserved, assumptions)
        encoding = encoder._encoding
        if not (n_reserved and isinstance(encoding, TableEncoding) and encoding.statistics):
            return sample
        reserved = self._reserved(n_reserved)
        targets = self._targets(reserved, encoder.classes)
        training = dataclasses.replace(
            rows, _x=encoding.out_of_fold(rows._x, reserved.rows, targets)
        )
        return dataclasses.replace(sample, _grouped=(training, self.units))

    def _sample(
        self, encoder: Encoder, rows: Examples, n_reserved: int, assumptions: tuple[str, ...]
    ) -> Sample:
        """Adds the test set and the account of what was read, and gives the warnings on both."""
        dataset, units = self.dataset, self.units
        reading = inspection.of_examples(self._as_given, encoder, self._inspection)
        remarks = [] if self._declared_classes else [*labels.lone_labels(reading.classes)]
        if len(units) < self.n_units:
            reading = inspection.narrow_to_subset(reading, dataset, encoder, units)
        if encoder.cell_rules is CellRules.CURRENT:  # Runs under the others measured any test set.
            dataset, about_test = without_unlabelled_test(dataset, encoder)
            remarks += about_test
        if lacks_groups := dataset.groups is not None and dataset.groups_test is None:
            remarks += [_NO_TEST_GROUPS] * (dataset.y_test is not None)
        for message in remarks:
            warn(message)
        train = rows if units.starts is None else rows.at(units.starts[:-1])
        test = None if dataset.y_test is None else self._test_examples(encoder)
        return Sample(
            name=dataset.name,
            seed=self.seed,
            train=train,
            test=test,
            n_reserved=n_reserved,
            encoder=encoder,
            fingerprint=self.fingerprint,
            test_fingerprint=None if test is None else self._test_fingerprint,
            assumptions=assumptions,
            declares_classes=self._declared_classes is not None,
            by_seed_alone=self.by_seed_alone,
            group_column=dataset.group_column,
            subgroups={
                name: Coded(values, codes[units.representatives])
                for name, (values, codes) in dataset.subgroups.items()
            },
            _grouped=None if units.starts is None else (rows, units),
            _lacks_test_groups=lacks_groups,
            doubts=self.doubts,
            copy_rule=self._inspection.copies.rule,
            reading=dataclasses.replace(
                reading,
                test_rows=0 if dataset.y_test is None else reading.test_rows,
                warnings=(*reading.warnings, *remarks),
                profile=profile_of(train, n_fitted=n_reserved),
            ),
        )

    @functools.cached_property
    def _test_fingerprint(self) -> str:
        x, y, groups = self.dataset.x_test, self.dataset.y_test, self.dataset.groups_test
        assert x is not None and y is not None
        others = {} if groups is None else {"groups": groups}
        return hashing.with_columns(hashing.fingerprint(x, y), others)

    def _test_examples(self, encoder: Encoder) -> Examples:
        """The test examples in their own order; with groups, one random row of each."""
        dataset = self.dataset
        try:
            test = encoder.examples(dataset.x_test, dataset.y_test)
        except RpbError as error:
            raise RpbError(f"In the test set: {error}") from error
        rows = self._inspection.copies.test_rows
        if dataset.groups_test is None:
            return test.at(rows)
        units = shuffling.shuffled(rows, dataset.groups_test, self.seed, self._test_fingerprint)
        return test.at(np.sort(units.representatives))

    def _about_rows(self) -> tuple[str, ...]:
        dataset, units, sentences = self.dataset, self.units, []
        if len(units) < self.n_units:
            noun = "examples" if dataset.groups is None else "groups"
            sentences.append(
                f"A random subset of {len(units):,} of the {self.n_units:,} {noun} was used."
            )
        if dataset.groups is not None:
            sentences.append(
                f"The {len(units.rows):,} rows form {len(units):,} groups by "
                f"{dataset.group_column!r}, and the groups are taken as independent. Every claim "
                "is about a random row of a new group, every group weighing the same."
            )
        if dataset.subgroups:
            sentences.append(
                f"The subgroups of {listing(dataset.subgroups)} were read from the training "
                "examples and are taken as known beforehand."
            )
        sentences += same_values.assume(inspection.inspect(self._as_given).alike_within)
        return (*sentences, *doubts.assumptions(dataset.read_options))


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
        "The test set is left out, since it seems to be unlabelled: "
        + (f"it has the label {listing(marks)}, which is not" if marks else "none of its labels is")
        + f" among the classes ({listing(encoder.classes, 3)})."
    )
    return dataclasses.replace(dataset, x_test=None, y_test=None), [message]


def reserved_count(asked: int | None, n: int) -> int:
    """How many of n first units are set aside for fitting: those asked for, or the default."""
    if asked is None:
        return max(1, min(math.isqrt(6 * n), n // 5))
    if as_whole("n_reserved", asked) > n:
        raise RpbError(f"n_reserved must be a whole number from 1 to {n:,}, not {asked}.")
    return int(asked)


def fitted_count(stored: int | None, n: int) -> int:
    """How many of n first units an encoder was fitted on, from the number that a run stores."""
    return 0 if stored == 0 else reserved_count(stored, n)


def fingerprint_of(
    dataset: Dataset, rules: CellRules = CellRules.CURRENT, *, regression: bool = False
) -> str:
    """The fingerprint that a run would have on these data, if all their rows counted."""
    rows = np.arange(len(dataset.y))
    return fingerprint_with(read_by(rules, dataset, regression=regression), rows)


def fingerprint_with(dataset: Dataset, rows: np.ndarray) -> str:
    """The hash that keys the shuffle. `rows` are those that count."""
    # A subgroup column that is an input is covered already, so asking about it changes no model.
    inputs = dataset.x.columns if isinstance(dataset.x, Table) else ()
    others = {
        f"subgroup {column_key(name)}": column
        for name, column in dataset.subgroups.items()
        if column_key(name) not in inputs
    }
    if dataset.groups is not None:
        others["groups"] = dataset.groups
    if len(rows) < len(dataset.y):
        others["counted"] = Coded((0, 1), np.isin(np.arange(len(dataset.y)), rows).astype(int))
    return hashing.with_columns(hashing.fingerprint(dataset.x, dataset.y), others)
