"""Shuffling a data set and fitting its encoding on rows that no stage is evaluated on.

`prepare` does both. A run takes the two steps apart, since it may try several encoders on one
shuffle. The parts are elsewhere: `encoding/choosing.py` picks the encoding, `seen_rows.py` knows an
encoder's rows again, `held_out.py` makes the test set, and `assumptions.py` has the assumptions.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import numpy as np

from rpb_jax.base import same_values
from rpb_jax.base.arguments import (
    Positive,
    as_whole,
    check_choice,
    check_instance,
    convert_argument,
)
from rpb_jax.base.errors import RpbError
from rpb_jax.data import (
    assumptions,
    doubts,
    hashing,
    held_out,
    inspection,
    labels,
    readings,
    seen_rows,
    shuffling,
)
from rpb_jax.data.copies import CopyRule
from rpb_jax.data.dataset import Dataset, parse_by_rules
from rpb_jax.data.encoding.anonymity import FEWEST_HOLDERS, Reserved
from rpb_jax.data.encoding.arrays import choose_pixel_moments
from rpb_jax.data.encoding.choosing import depends_on_reserved_rows, fit_encoding
from rpb_jax.data.encoding.encoder import Encoder, Examples
from rpb_jax.data.encoding.feature import Fitting
from rpb_jax.data.encoding.label_statistics import Targets
from rpb_jax.data.encoding.profile import profile_columns
from rpb_jax.data.encoding.tables import TableEncoding
from rpb_jax.data.features.feature_map import FeatureMap
from rpb_jax.data.features.mapping import InputMapping
from rpb_jax.data.inputs import Inputs
from rpb_jax.data.inspection import Inspection
from rpb_jax.data.labels import Coded, Label
from rpb_jax.data.messages import warn
from rpb_jax.data.readings import Reading
from rpb_jax.data.shuffling import Units
from rpb_jax.data.spelling import make_column_key
from rpb_jax.data.table import CellRules, Table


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
      by_seed_alone: Whether the shuffle and the random keys follow from the seed alone, as in
        runs of format 1. Otherwise they also depend on the fingerprint.
      group_column: What the groups are called, or None.
      subgroups: For each subgroup column, its values as texts and the index of the value at each
        position of `train`.
      doubts: Why these data would be refused, were they not those of a stored run.
      copy_rule: What a run stores so that it later leaves out the same copies.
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
    # The value of `rows`, where that is not `train`.
    _training_rows: Examples | None = dataclasses.field(default=None, repr=False)
    # With groups, where each starts in `rows`.
    _groups: Units | None = dataclasses.field(default=None, repr=False)
    # `reading` without its profile, and how many first units the encoder was fitted on.
    _reading: Reading | None = dataclasses.field(default=None, repr=False)
    _n_fitted: int = dataclasses.field(default=0, repr=False)
    _lacks_test_groups: bool = dataclasses.field(default=False, repr=False)
    doubts: tuple[str, ...] = ()
    copy_rule: CopyRule = dataclasses.field(default_factory=CopyRule)

    @functools.cached_property
    def reading(self) -> Reading | None:
        """What was understood of the source, with the warnings about it."""
        if self._reading is None:
            return None
        # A run tries several encoders and keeps one, so the others' columns are never profiled.
        profile = profile_columns(self.train, n_fitted=self._n_fitted)
        return dataclasses.replace(self._reading, profile=profile)

    @property
    def fingerprints(self) -> dict[str, str]:
        """The hashes of the data that a certificate is about, under "train" and perhaps "test"."""
        fingerprints = {"train": self.fingerprint}
        if self.test_fingerprint is not None:
            fingerprints["test"] = self.test_fingerprint
        return fingerprints

    def reserving(self, n: int) -> "Sample":
        """Returns the sample with at least its first n rows, or groups, kept out of evaluation."""
        return dataclasses.replace(self, n_reserved=max(self.n_reserved, n))

    @property
    def n_test(self) -> int:
        """How many independent units `test` has; 0 if its rows form groups that are unknown."""
        if self.test is None or self._lacks_test_groups:
            return 0
        return len(self.test)

    @property
    def rows(self) -> Examples:
        """Every row, unit after unit, for training.

        It is `train` unless there are groups or label statistics. Those of a reserved row leave
        out its own label here, while `train` has every row as a prediction would see it.
        """
        return self.train if self._training_rows is None else self._training_rows

    def first_units(self, n: int) -> Examples:
        """The first n examples of `train`, but with the label statistics of `rows`."""
        if self._groups is None:
            return self.rows.first(n)
        return _take_one_row_of_each_unit(self.rows, self._groups).first(n)

    def rows_before(self, position: int) -> int:
        """How many of `rows` belong to the first `position` units."""
        if self._groups is None:
            return min(position, len(self.train))
        return self._groups.rows_before(position)


def prepare(
    dataset: Dataset,
    *,
    seed: int = 0,
    classes: Sequence[Label] | None = None,
    scaling: str = "auto",
    regression: bool = False,
    n_reserved: int | None = None,
    bins: int = 0,
    label_statistics: bool = False,
    text_weight: float = 1.0,
    encoder: Encoder | None = None,
    feature_map: FeatureMap | Callable[..., Any] | None = None,
) -> Sample:
    """Shuffles a data set and fits its preprocessing on a reserved first slice.

    Stages may train on the reserved examples, but must never be evaluated on them. `Encoder` says
    what each kind of array and column becomes.

    The data are inspected first. A column is taken to say whose row it is, even if it is ignored,
    in these cases. Rows are called alike by their intraclass correlation, which counts only if it
    lies 4.5 standard errors above chance.

    - It is named like an identifier, its values repeat, and rows that share one are alike in
      anything (above 0.1).
    - It has many values, which recur and fix the label (above 0.9).
    - Labels are alike within its values (above 0.1), and another column, such as the year, never
      repeats within one.
    - Rows that share a value are much alike in the label and, if it is an input, in most other
      inputs (above 0.5).

    The last two rules pass dates, and names such as store_id or postcode, since new rows come from
    the same places. Labels that are merely alike (above 0.02) narrow the certificate's sentence
    to the same values of that column. A long table is judged by up to 65,536 random rows, and those
    that share their rare values.

    An input is taken to give the label away if it has many values that recur and fix the label, if
    it has one value for each class, if it numbers the rows and successive ones have like labels,
    or if it holds paths that are read as text. One that merely explains three quarters of the
    labels' variance is named in the report, and not refused.

    Rows with equal inputs are compared with their chance, which is estimated from the frequencies
    of their cells. Of n rows, up to about √n/2 repeats beyond chance count once each, and more
    need `copies`. "once" is refused if chance explains more than a quarter of the rows that it
    would drop, or more than √n/4 of the n that it would keep, in all or in a class. Copies among
    rows of a few common values can go unseen, and honest rows can be refused where many columns are
    computed from a few others. Later commands remember `copies="independent"` and the declarations
    that name a column. The other declarations hold for one file.

    Args:
      dataset: From `load` or `from_arrays`.
      seed: The shuffle depends on this and on the fingerprint of the whole data set.
      classes: The possible labels. By default those that the data set defines, or else those
        that occur among the training examples. Any other label counts as an error.
      scaling: "auto" scales uint8 images by constants and standardises other arrays; "none"
        leaves arrays as they are, and refuses NaN. Tables are encoded in the same way under both.
      regression: Keep the labels as float32 numbers; there are no classes.
      n_reserved: Fit on this many first rows, or groups. By default √(6n) of n, at most a fifth.
      bins: If above 0, each column of numbers, in a table or in a 2-D array under "auto", is also
        cut into up to this many ranges. Data with more than 106 columns get no bins.
      label_statistics: Whether a table's columns with many values also become the mean label of
        each value, if `n_reserved` is above its default. Train on the sample's `rows` then.
      text_weight: A factor on the features of a text that stands beside other columns.
      encoder: Use this one, which was fitted on other data, and reserve nothing. If it was fitted
        on these data under this seed, its rows stay reserved; under another seed it is refused.
      feature_map: A `FeatureMap`, `Backbone` or function that was not fitted on these examples.
        Its outputs take the place of the arrays, the pictures or a table's columns of text.

    Returns:
      The sample. A test set is left out of it, with a warning, if none of its labels is a class or
      if it marks unlabelled examples by −1 or −100.

    Raises:
      RpbError: If the data would probably void a certificate, as copies of rows or a column that
        gives the label away would. The message lists every such doubt, and what settles it.
    """
    check_instance("The data for prepare", dataset, Dataset)
    if encoder is not None:
        check_instance("encoder", encoder, Encoder)
    shuffled = shuffle_dataset(
        dataset,
        seed=seed,
        classes=classes,
        regression=regression,
        feature_map=feature_map,
        rules=CellRules.CURRENT if encoder is None else encoder.cell_rules,
    )
    if encoder is not None:
        n_seen = seen_rows.count_seen_units(
            encoder, shuffled.dataset, shuffled.findings.copies, shuffled.seed, shuffled.fingerprint
        )
        return shuffled.encode_with(encoder, n_seen)
    sample = shuffled.fit_and_encode(
        scaling=scaling,
        n_reserved=n_reserved,
        bins=bins,
        label_statistics=convert_argument("label_statistics", label_statistics, bool),
        text_weight=convert_argument("text_weight", text_weight, Positive),
    )
    return shuffled.require_inputs(sample)


def shuffle_dataset(
    dataset: Dataset,
    *,
    seed: int = 0,
    sample_size: int | None = None,
    classes: Sequence[Label] | None = None,
    regression: bool = False,
    feature_map: FeatureMap | Callable[..., Any] | None = None,
    rules: CellRules = CellRules.CURRENT,
    by_seed_alone: bool = False,
    copy_rule: CopyRule | None = None,
    is_stored: bool = False,
    unusable: Collection[str] = (),
) -> "ShuffledDataset":
    """Inspects, hashes and shuffles a data set. This is the first half of `prepare`.

    Args:
      dataset: As for `prepare`.
      seed: As for `prepare`.
      sample_size: Keep only this many first rows, or groups, which are a random subset.
      classes: As for `prepare`.
      regression: As for `prepare`.
      feature_map: As for `prepare`.
      rules: How cells are read. A stored encoder brings its own.
      by_seed_alone: Shuffle by the seed without the data's hash, for a stored run of format 1.
      copy_rule: That of a stored run, so that the same rows count again.
      is_stored: Whether these are the data of a stored run. They are not refused for what may
        void a certificate; their samples list that in `doubts` instead.
      unusable: The options that the command does not take, which a refusal must not advise.
    """
    if regression and classes is not None:
        raise RpbError("A regression has no classes: declare none.")
    seed = as_whole("--seed", seed, least=0)
    findings = inspection.inspect_dataset(dataset, copy_rule=copy_rule)
    parsed = parse_by_rules(rules, dataset, regression=regression)

    has_classes = classes is not None or parsed.classes is not None
    raised = list(findings.doubts)
    if not regression and not has_classes:
        raised += labels.find_doubtful_classes(labels.determine_classes(parsed.y))
    if not is_stored:
        doubts.refuse_open_doubts(
            raised, parsed.read_options, has_classes=has_classes, unusable=unusable
        )

    fingerprint = fingerprint_counted_rows(parsed, findings.rows)
    if by_seed_alone:
        all_units = _shuffle_as_format_1(parsed, seed)
    else:
        all_units = shuffling.shuffle_units(findings.rows, parsed.groups, seed, fingerprint)
    if sample_size is not None and sample_size > len(all_units):
        raise RpbError(
            f"sample_size is {sample_size:,}, but there are only {len(all_units):,} "
            f"{parsed.unit_noun}"
        )
    return ShuffledDataset(
        dataset=parsed,
        given_dataset=dataset,
        findings=findings,
        doubts=doubts.describe_open_doubts(raised, parsed.read_options, has_classes=has_classes),
        seed=seed,
        by_seed_alone=by_seed_alone,
        fingerprint=fingerprint,
        units=all_units if sample_size is None else all_units.first(sample_size),
        n_units=len(all_units),
        declared_classes=classes,
        is_regression=regression,
        feature_map=feature_map,
    )


def _shuffle_as_format_1(dataset: Dataset, seed: int) -> Units:
    """Shuffles all rows by the seed alone, as runs of format 1 did. Those had no groups."""
    if dataset.groups is not None or dataset.subgroups:
        raise RpbError("A run of format 1 has no groups or subgroups: start a new run.")
    return Units(shuffling.permute_by_seed_alone(len(dataset.y), seed))


@dataclasses.dataclass(eq=False, repr=False, kw_only=True)
class ShuffledDataset:
    """A data set in its random order, for which a run may fit several encoders.

    What does not depend on the encoder is computed once: the features, the classes and the test
    set's fingerprint.

    Attributes:
      dataset: The examples in their source's order, parsed by the encoder's rules.
      given_dataset: The same as the caller gave them, parsed by today's rules.
      findings: What the inspection found in those.
      doubts: The reasons to refuse that no declaration settles. Only a stored run has any.
      seed: The seed of the shuffle.
      by_seed_alone: Whether the order follows from the seed without `fingerprint`, as in format 1.
      fingerprint: The SHA-256 of the parsed training examples.
      units: The shuffled independent units, rows or groups, that the run uses.
      n_units: How many units the data have. With a `sample_size`, `units` has fewer.
      declared_classes: The user's, if they gave any.
      is_regression: Whether the labels are amounts, and no classes.
      feature_map: The user's, if they gave one.
    """

    dataset: Dataset
    given_dataset: Dataset
    findings: Inspection
    doubts: tuple[str, ...]
    seed: int
    by_seed_alone: bool
    fingerprint: str
    units: Units
    n_units: int
    declared_classes: Sequence[Label] | None
    is_regression: bool
    feature_map: FeatureMap | Callable[..., Any] | None

    @functools.cached_property
    def mapping(self) -> InputMapping | None:
        """The feature map in front of the encoding, if there is one."""
        return InputMapping.choose(self.dataset, self.feature_map)

    @functools.cached_property
    def mapped_inputs(self) -> Inputs:
        """The training inputs after the feature map, in their source's order."""
        if self.mapping is None:
            return self.dataset.x
        return self.mapping.apply(self.dataset.x, "x")

    @functools.cached_property
    def classes(self) -> tuple[Label, ...] | None:
        """The user's classes, or else the data set's, or else its labels; None for a regression."""
        if self.is_regression:
            return None
        if self.declared_classes is None and self.dataset.classes is not None:
            return self.dataset.classes
        return labels.determine_classes(self.dataset.y, self.declared_classes)

    @functools.cached_property
    def test_fingerprint(self) -> str:
        """The SHA-256 of the test set, which must exist."""
        return held_out.fingerprint_test_set(self.dataset)

    def fit_and_encode(
        self,
        *,
        scaling: str = "auto",
        n_reserved: int | None = None,
        bins: int = 0,
        label_statistics: bool = False,
        text_weight: float = 1.0,
    ) -> Sample:
        """Fits an encoder on the first rows, or groups, and returns the sample. See `prepare`."""
        check_choice("--scaling", scaling, ("auto", "none"))
        bins = as_whole("bins", bins, least=0)
        n_reserved = count_reserved_units(n_reserved, len(self.units))
        # The default slice is too small to say much about rare values.
        is_above_default = n_reserved > count_reserved_units(asked=None, n=len(self.units))
        encoder = _fit_encoder(
            self,
            n_reserved,
            scaling=scaling,
            bins=bins,
            has_statistics=label_statistics and is_above_default,
            text_weight=text_weight,
        )
        return _build_sample(self, encoder, self.mapped_inputs, n_reserved)

    def encode_with(self, encoder: Encoder, n_fitted: int | None) -> Sample:
        """Returns the sample under an encoder that was fitted before.

        Args:
          encoder: A stored one, or that of other data.
          n_fitted: How many first rows, or groups, it was fitted on: None for the default number,
            and 0 if it was fitted on other data.
        """
        if self.feature_map is not None:
            encoder = encoder.with_feature_map(self.feature_map)
        x = encoder.read(self.dataset.x)
        if encoder.mapping is not None:
            x = encoder.mapping.apply(x, "x")
        n_reserved = 0 if n_fitted == 0 else count_reserved_units(n_fitted, len(self.units))
        return _build_sample(self, encoder, x, n_reserved)

    def require_inputs(self, sample: Sample) -> Sample:
        """Returns the sample, but refuses it if its encoder gives a model no inputs at all."""
        if sample.encoder.input_shape == (0,):
            raise RpbError(
                f"{sample.name} has no column of numbers, of dates, or of categories that "
                f"{FEWEST_HOLDERS} of the first {sample.n_reserved:,} examples share: name "
                "sentences in --text_columns, or fit on more examples with --preset=tight."
            )
        return sample


def _fit_encoder(
    shuffled: ShuffledDataset,
    n_reserved: int,
    *,
    scaling: str,
    bins: int,
    has_statistics: bool,
    text_weight: float,
) -> Encoder:
    """Fits an encoder on the first `n_reserved` shuffled rows, or groups.

    It must look at no others: bounds are evaluated on those, and would no longer hold.
    """
    dataset = shuffled.dataset
    classes = shuffled.classes
    x = shuffled.mapped_inputs
    reserved = _select_reserved_rows(shuffled.units, n_reserved)
    fitting = Fitting(
        reserved,
        bins=bins,
        scaling=scaling,
        map_kind="" if shuffled.mapping is None else shuffled.mapping.recorded.record.kind,
        text_weight=text_weight,
        has_statistics=has_statistics,
    )
    targets = None
    if has_statistics and isinstance(x, Table):
        targets = _read_reserved_labels(dataset, reserved, classes)
    encoder = Encoder(
        fit_encoding(x, fitting, targets, choose_pixel_moments(dataset.pixel_moments)),
        classes,
        cell_rules=CellRules.CURRENT,
        read_options=dict(dataset.read_options),
        _label_dtype=None if classes is None else labels.find_narrow_dtype(dataset.y, classes),
        mapping=shuffled.mapping,
        _frame_columns=dataset._frame_columns,
        label_shape=dataset.y.shape[1:] if classes is None else (),
        is_anonymous=True,
    )
    if not depends_on_reserved_rows(encoder._encoding):
        return encoder
    return seen_rows.record_seen_rows(
        encoder, shuffled.findings.copies, shuffled.units, shuffled.seed, n_reserved
    )


def _select_reserved_rows(units: Units, n_reserved: int) -> Reserved:
    """The rows of the first `n_reserved` groups, each with a number for its group.

    Without groups, each row counts as one.
    """
    rows = units.take_rows_of_first(n_reserved)
    positions = np.arange(len(rows))
    if units.starts is None:
        return Reserved(rows, units=positions)
    return Reserved(rows, units=np.searchsorted(units.starts, positions, "right"))


def _read_reserved_labels(
    dataset: Dataset, reserved: Reserved, classes: Sequence[Label] | None
) -> Targets:
    """The labels of the reserved rows, in the form that label statistics are fitted on."""
    y = dataset.y[reserved.rows]
    if classes is None:
        return Targets.of(labels.as_regression_targets(y), reserved.units)
    return Targets.of(labels.encode_classes(y, classes), reserved.units)


def _build_sample(
    shuffled: ShuffledDataset, encoder: Encoder, x: Inputs, n_reserved: int
) -> Sample:
    """Puts a sample together, and gives the warnings about its labels and its test set.

    Args:
      shuffled: The data.
      encoder: Their encoder.
      x: The training inputs, as the encoder reads them and after its feature map.
      n_reserved: How many first rows, or groups, the encoder was allowed to look at.
    """
    if not depends_on_reserved_rows(encoder._encoding):
        n_reserved = 0
    units = shuffled.units
    sentences = _list_data_assumptions(shuffled, encoder, n_reserved)
    all_rows = encoder.mapped_examples(x, shuffled.dataset.y, units.rows)
    train = _take_one_row_of_each_unit(all_rows, units)

    reading = readings.make_reading_of_examples(shuffled.given_dataset, encoder, shuffled.findings)
    warnings = (
        list(labels.describe_lone_labels(reading.classes))
        if shuffled.declared_classes is None
        else []
    )
    if len(units) < shuffled.n_units:
        reading = readings.narrow_to_subset(reading, shuffled.dataset, encoder, units)
    dataset, test_warnings = held_out.review_test_set(shuffled.dataset, encoder)
    warnings += test_warnings
    for message in warnings:
        warn(message)

    test = None if dataset.y_test is None else _encode_scored_test_rows(shuffled, encoder)
    reading = dataclasses.replace(
        reading,
        test_rows=0 if test is None else reading.test_rows,
        warnings=(*reading.warnings, *warnings),
    )
    subgroups = {
        name: Coded(column.values, column.codes[units.representatives])
        for name, column in dataset.subgroups.items()
    }
    return Sample(
        name=dataset.name,
        seed=shuffled.seed,
        train=train,
        test=test,
        n_reserved=n_reserved,
        encoder=encoder,
        fingerprint=shuffled.fingerprint,
        test_fingerprint=None if test is None else shuffled.test_fingerprint,
        assumptions=sentences,
        declares_classes=shuffled.declared_classes is not None,
        by_seed_alone=shuffled.by_seed_alone,
        group_column=dataset.group_column,
        subgroups=subgroups,
        _training_rows=_make_training_rows(shuffled, encoder, all_rows, n_reserved),
        _groups=None if units.starts is None else units,
        _reading=reading,
        _n_fitted=n_reserved,
        _lacks_test_groups=dataset.lacks_test_groups,
        doubts=shuffled.doubts,
        copy_rule=shuffled.findings.copies.rule,
    )


def _list_data_assumptions(
    shuffled: ShuffledDataset, encoder: Encoder, n_reserved: int
) -> tuple[str, ...]:
    """What a certificate takes for granted about the classes, the preprocessing and the rows."""
    dataset = shuffled.dataset
    sentences = []
    if encoder.classes is not None:
        sentences.append(
            assumptions.describe_origin_of_classes(
                dataset, len(encoder.classes), are_declared=shuffled.declared_classes is not None
            )
        )
    sentences.append(assumptions.describe_preprocessing(dataset, encoder, n_reserved))
    if encoder.mapping is not None:
        sentences.append(encoder.mapping.state_assumption())
    sentences += assumptions.describe_units(dataset, shuffled.units, shuffled.n_units)
    # By today's rule on copies, also where `findings` follow that of a stored run.
    sentences += same_values.state_same_values_assumptions(
        inspection.inspect_dataset(shuffled.given_dataset).alike_within
    )
    sentences += doubts.describe_declarations(dataset.read_options)
    return tuple(sentences)


def _take_one_row_of_each_unit(all_rows: Examples, units: Units) -> Examples:
    """Of examples that stand group after group, the first of each. Without groups, all."""
    if units.starts is None:
        return all_rows
    return all_rows.at(units.starts[:-1])


def _encode_scored_test_rows(shuffled: ShuffledDataset, encoder: Encoder) -> Examples:
    """The test examples without copies; with groups, one random row of each."""
    test = held_out.encode_test_set(shuffled.dataset, encoder)
    rows = held_out.select_test_rows(
        shuffled.dataset,
        shuffled.findings.copies.test_rows,
        shuffled.seed,
        shuffled.test_fingerprint,
    )
    return test.at(rows)


def _make_training_rows(
    shuffled: ShuffledDataset, encoder: Encoder, all_rows: Examples, n_reserved: int
) -> Examples | None:
    """The examples to train on; None if they are the same as those that are evaluated.

    They differ where a group has several rows, and where label statistics were fitted on the
    reserved rows: in training, such a row must not find its own label among its inputs.
    """
    if n_reserved == 0 or not encoder.has_statistics:
        return None if shuffled.units.starts is None else all_rows
    encoding = encoder._encoding
    assert isinstance(encoding, TableEncoding)
    reserved = _select_reserved_rows(shuffled.units, n_reserved)
    targets = _read_reserved_labels(shuffled.dataset, reserved, encoder.classes)
    entries = encoding.hide_own_labels(all_rows._x, reserved.rows, targets)
    return dataclasses.replace(all_rows, _x=entries)


def count_reserved_units(asked: int | None, n: int) -> int:
    """How many of n shuffled rows, or groups, are set aside for fitting the encoder.

    They are as many as were asked for. By default they are √(6n), and at most a fifth.
    """
    if asked is None:
        return max(1, min(math.isqrt(6 * n), n // 5))
    if as_whole("n_reserved", asked) > n:
        raise RpbError(f"n_reserved must be a whole number from 1 to {n:,}, not {asked}.")
    return int(asked)


def fingerprint_all_rows(
    dataset: Dataset, rules: CellRules = CellRules.CURRENT, *, regression: bool = False
) -> str:
    """The fingerprint that a run would have on these data, if no copies were left out."""
    all_rows = np.arange(len(dataset.y))
    return fingerprint_counted_rows(parse_by_rules(rules, dataset, regression=regression), all_rows)


def fingerprint_counted_rows(dataset: Dataset, rows: np.ndarray) -> str:
    """The hash that keys the shuffle: of the examples, their groups and subgroups, and `rows`.

    Args:
      dataset: The training data.
      rows: The rows that count: all but the copies that are left out.
    """
    input_keys = dataset.x.columns if isinstance(dataset.x, Table) else ()
    other_columns = {}
    for name, column in dataset.subgroups.items():
        # A column that is an input is covered already, so asking about it changes no model.
        if make_column_key(name) not in input_keys:
            other_columns[f"subgroup {make_column_key(name)}"] = column
    if dataset.groups is not None:
        other_columns["groups"] = dataset.groups
    if len(rows) < len(dataset.y):
        is_counted = np.isin(np.arange(len(dataset.y)), rows)
        other_columns["counted"] = Coded(values=(0, 1), codes=is_counted.astype(int))
    return hashing.extend_fingerprint(
        hashing.compute_fingerprint(dataset.x, dataset.y), other_columns
    )
