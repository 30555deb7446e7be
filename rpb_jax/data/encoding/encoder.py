"""The frozen map from raw examples to what a model takes, and examples seen through it."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, Literal, Self

import numpy as np
from numpy.typing import ArrayLike

from rpb_jax.base.errors import RpbError
from rpb_jax.base.files import FORMAT_VERSION
from rpb_jax.data import doubts, labels
from rpb_jax.data.encoding.arrays import ArrayEncoding, MatrixEncoding
from rpb_jax.data.encoding.origin import FittedOn
from rpb_jax.data.encoding.packed import PackedEncoding
from rpb_jax.data.encoding.restoring import PositiveCount, restore_encoder_part
from rpb_jax.data.encoding.tables import TableEncoding
from rpb_jax.data.features.feature_map import FeatureMap, as_feature_map
from rpb_jax.data.features.mapping import InputMapping
from rpb_jax.data.inputs import GivenInputs, Inputs, SeveralInputs, as_inputs
from rpb_jax.data.options import ReadOptions, split_items
from rpb_jax.data.parsing import parse_columns, read_labels_by_value
from rpb_jax.data.pictures import is_list_like
from rpb_jax.data.readers import frames
from rpb_jax.data.spelling import make_column_key
from rpb_jax.data.table import CellRules, Parsing, RawTable, Table

if TYPE_CHECKING:
    from rpb_jax.networks.packing import Packing

Encoding = ArrayEncoding | MatrixEncoding | PackedEncoding | TableEncoding
# By the "kind" in their JSON form; the other kinds are those of `ArrayEncoding`.
_ENCODING_BY_KIND: dict[str, type[Encoding]] = {
    "matrix": MatrixEncoding,
    "several": PackedEncoding,
    "table": TableEncoding,
}
_OPTIONS_THAT_SHAPE_AN_ENCODER = (
    "categorical_columns",
    "text_columns",
    "public_columns",
    "date_order",
    "missing",
    "image_size",
)
# New data are parsed with these options of training, unless they have their own.
_OPTIONS_KEPT_FOR_NEW_DATA = ("decimal", "date_order", "categorical_columns")


@dataclasses.dataclass(frozen=True)
class _StoredVersion:
    """What is read of a stored encoder first, since a later format may differ in all else."""

    format_version: PositiveCount


@dataclasses.dataclass(frozen=True)
class _StoredEncoder:
    """The JSON form of an `Encoder`. `inputs` is that of its encoding."""

    inputs: dict[str, Any]
    classes: list[Any] | None
    read_options: dict[str, str] = dataclasses.field(default_factory=dict)
    label_dtype: Literal["float16", "float32"] | None = None
    feature_map: dict[str, Any] | None = None
    frame_columns: tuple[str, ...] = ()
    label_shape: tuple[PositiveCount, ...] = ()
    is_anonymous: bool = False
    fitted_on: FittedOn | None = None


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Examples:
    """Examples in a fixed order, encoded only when taken. `Encoder.examples` makes them."""

    _encoding: Encoding
    # All raw inputs, in the form that this kind of encoding has validated and can encode.
    _x: Any
    # All encoded labels.
    _y: np.ndarray
    # The row of `_x` and `_y` that stands at each position.
    _order: np.ndarray

    def __len__(self) -> int:
        return len(self._order)

    def __repr__(self) -> str:
        return f"<Examples: {len(self)} of shape {self.input_shape}>"

    @property
    def input_shape(self) -> tuple[int, ...]:
        """The shape of one encoded example."""
        return self._encoding.shape

    @property
    def input_dtype(self) -> np.dtype:
        """Float32, or int32 for indices."""
        return self._encoding.dtype

    @property
    def labels(self) -> np.ndarray:
        """The encoded label at each position."""
        return self._y[self._order]

    def first(self, n: int) -> Self:
        """The examples at the first n positions."""
        return self.at(np.arange(min(n, len(self))))

    def at(self, positions: np.ndarray) -> Self:
        """The examples at a vector of positions, not yet encoded."""
        return dataclasses.replace(self, _order=self._order[positions])

    def take(self, positions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The encoded inputs and labels at a vector of positions."""
        rows = self._order[positions]
        return self._encoding.encode(self._x, rows), self._y[rows]


@dataclasses.dataclass(frozen=True)
class Encoder:
    """A run's preprocessing. Each example's encoding depends on its own row alone.

    `prepare` fits one on the reserved rows, and `from_json` restores one.

    Under `scaling="auto"`, uint8 images become (pixel/255 − 0.5)/0.25, or use the published
    constants of a named data set. Other arrays become standard scores for each entry of their last
    axis, with 0 for NaN.

    A table is encoded column by column, in alphabetical order. The reserved cells decide the kind:

    - Numbers, or mostly numbers with more than 10 different ones, become a standard score that is
      clipped to ±10. With bins, they also get a ramp for each quantile bin, and indicators of their
      frequent values if one fills 30% of the column.
    - More than four fifths dates become a standard score that stops just outside their range, and a
      sine and a cosine for the year, the week and, with times, the day.
    - Anything else gets an indicator for each of its 100 most frequent values, if five rows or
      groups have it or the column is declared public. Other values give zeros.

    With label statistics, a column with more than 24 categories, a column of codes, or a pair of
    columns that say more together also gets each value's mean label, shrunk towards the overall
    mean, and its count. They are kept only if they predict the label on other reserved rows. In
    training, a reserved row gets statistics that were fitted without it.

    A column with a missing value in the reserved rows also gets an indicator of those. In new data,
    a cell that is no number or date where one is expected counts as missing, with a warning.

    Attributes:
      classes: The user's labels in the order of the model's outputs; None for a regression.
      cell_rules: How it reads a table's cells and the labels.
      read_options: The `ReadOptions` that the training data was read with. They describe a file,
        not the encoding, so two encoders that differ only in them are equal.
      mapping: The feature map in front of the scaling, if any; `feature_map` describes it.
      label_shape: The shape of one label. Only a regression's may be an array.
      is_anonymous: Whether it is known to hold no value that fewer than five rows or groups had,
        but for those of its `public_columns`.
      fitted_on: The data that it was fitted on; None if it depends on none, or does not say.
      seen_rows: The hashes of the rows that it was fitted on. They are never stored.
      data_digest: A hash of the whole data set that those came from. A run's manifest stores it.
    """

    _encoding: Encoding = dataclasses.field(repr=False)
    classes: tuple[labels.Label, ...] | None
    cell_rules: CellRules = CellRules.CURRENT
    read_options: dict[str, str] = dataclasses.field(default_factory=dict, compare=False)
    # Set for labels in a narrow float type, so that predictions compare equal to them.
    _label_dtype: str | None = dataclasses.field(default=None, compare=False, repr=False)
    mapping: InputMapping | None = dataclasses.field(default=None, repr=False)
    # A polars frame's columns in its order. With them, frames and arrays may stand for each other.
    _frame_columns: tuple[str, ...] = dataclasses.field(default=(), compare=False, repr=False)
    label_shape: tuple[int, ...] = ()
    is_anonymous: bool = dataclasses.field(default=False, compare=False)
    fitted_on: FittedOn | None = dataclasses.field(default=None, compare=False)
    seen_rows: np.ndarray | None = dataclasses.field(default=None, compare=False)
    data_digest: str | None = dataclasses.field(default=None, compare=False)

    @property
    def feature_map(self) -> dict[str, Any] | None:
        """What is recorded about the feature map in front of the scaling; None without one."""
        return None if self.mapping is None else self.mapping.to_json()

    def with_feature_map(self, feature_map: FeatureMap | Callable[..., Any] | None = None) -> Self:
        """Returns the encoder with its feature map at hand, and checked to be the recorded one.

        Args:
          feature_map: A `FeatureMap` or function. It is needed only for a function of the user's,
            which is never stored, and for a backbone whose folder has moved.
        """
        if self.mapping is None:
            if feature_map is not None:
                raise RpbError("The run has no backbone or feature map: leave it out.")
            return self
        given = None if feature_map is None else as_feature_map(feature_map)
        return dataclasses.replace(self, mapping=self.mapping.attach_map(given))

    @functools.cached_property
    def columns(self) -> tuple[str, ...] | None:
        """The names of a table's input columns, in lower case; None for arrays."""
        if not isinstance(self._encoding, TableEncoding):
            return None
        return tuple(feature.name for feature in self._encoding.features)

    @property
    def label_column(self) -> str | None:
        """The name of the labels' column, if they came from a table file."""
        return self.read_options.get("label_column")

    @property
    def public_columns(self) -> tuple[str, ...]:
        """The columns whose values it may hold however rare they are, as the user named them."""
        return tuple(split_items(self.read_options.get("public_columns")))

    @property
    def hidden_values(self) -> dict[str, int]:
        """By column, how many values were too rare to be stored, if many were. It is not stored."""
        return self._encoding.hidden if isinstance(self._encoding, TableEncoding) else {}

    @property
    def input_shape(self) -> tuple[int, ...]:
        """The shape of one encoded example."""
        return self._encoding.shape

    @property
    def input_dtype(self) -> np.dtype:
        """Float32, or int32 for indices."""
        return self._encoding.dtype

    @property
    def packing(self) -> "Packing | None":
        """How an encoded example holds a model's several inputs; None if there is only one."""
        return self._encoding.packing if isinstance(self._encoding, PackedEncoding) else None

    def encode_inputs(self, raw_x: GivenInputs) -> np.ndarray:
        """Encodes rows of any kind that `from_arrays` takes or `load_inputs` returns."""
        examples = self.examples(raw_x)
        inputs, _ = examples.take(np.arange(len(examples)))
        return inputs

    @property
    def _kinds(self) -> dict[str, str]:
        """By key, the kind of each column of a table that gives the model any input."""
        if not isinstance(self._encoding, TableEncoding):
            return {}
        return {feature.name: feature.kind for feature in self._encoding.features if feature.width}

    @property
    def has_statistics(self) -> bool:
        """Whether any column of a table has a label statistic."""
        return isinstance(self._encoding, TableEncoding) and bool(self._encoding.statistics)

    @functools.cached_property
    def _class_array(self) -> np.ndarray:
        """The classes, in the dtype in which predictions are returned."""
        return np.asarray(labels.make_label_array(self.classes or ()), self._label_dtype)

    def encode_labels(self, raw_y: ArrayLike) -> np.ndarray:
        """Encodes labels as int32 class indices, −1 for no class; as float32 for a regression."""
        y = labels.as_labels(raw_y, "y")
        if self.classes is None:
            if y.shape[1:] != self.label_shape:
                raise RpbError(
                    f"Each label has the shape {y.shape[1:]}, but those of the training data had "
                    f"{self.label_shape}."
                )
            return labels.as_regression_targets(y)
        return labels.encode_classes(y, self.classes)

    def decode_labels(self, indices: ArrayLike) -> np.ndarray:
        """The user's labels for class indices. A regression's values come back as they are."""
        indices = np.asarray(indices)
        if self.classes is None:
            return indices
        if not _are_indices_below(indices, len(self.classes)):
            raise RpbError(f"Class indices must be integers from 0 to {len(self.classes) - 1}.")
        return self._class_array[indices]

    def examples(
        self, raw_x: GivenInputs, raw_y: ArrayLike | None = None, order: ArrayLike | None = None
    ) -> Examples:
        """Checks raw rows now and encodes them when they are taken.

        Args:
          raw_x: The inputs.
          raw_y: Their labels; without them every encoded label is 0.
          order: The row that stands at each position; by default the rows' own order.
        """
        inputs = self.read(raw_x)
        if self.mapping is not None:
            inputs = self.mapping.apply(inputs, "x")
        return self.mapped_examples(inputs, raw_y, order)

    def examples_to_predict(self, raw_x: GivenInputs) -> Examples:
        """As `examples`, but refuses a column that can be read far less well than in training.

        That is one of numbers or dates in another notation, or one with nine tenths of at least 20
        cells empty or unknown. The declaration `assume="expected:COLUMN"` accepts it.
        """
        examples = self.examples(raw_x)
        if isinstance(self._encoding, TableEncoding):
            own_options = examples._x.table.raw.options.given()
            declarations = (
                doubts.select_lasting_declarations(self.read_options, same_data=False) | own_options
            )
            doubts.refuse_open_doubts(self._encoding.find_lost_columns(examples._x), declarations)
        return examples

    def read(self, raw_x: GivenInputs) -> Inputs:
        """Reads raw rows as the training data were read, without the columns that are not used."""
        if self.packing is not None:
            return SeveralInputs.of(raw_x, "x")
        if self.columns is None:
            return as_inputs(frames.stack_columns(raw_x, self._frame_columns), "x")
        x = self._convert_to_table(raw_x)
        if not isinstance(x, RawTable | Table):
            return x  # The encoding refuses it, and names the columns that it takes.
        raw = x.raw if isinstance(x, Table) else x
        if raw.options.header_row == "0":
            self._check_headerless_width(raw)
        return parse_columns(x, self.columns, self._choose_parsing(raw.options))

    def _convert_to_table(self, raw_x: GivenInputs) -> RawTable | Inputs:
        """Makes a table of a frame, or of what may stand for one. Other inputs stay as they are.

        A list may stand for the only column of free text, and a matrix for a polars frame.
        """
        has_one_column = self.columns is not None and len(self.columns) == 1
        if self.mapping is not None and has_one_column and is_list_like(raw_x):
            return frames.read_frame(dict.fromkeys(self.mapping.text_columns, raw_x), "x")
        if isinstance(raw_x, RawTable):
            return raw_x
        if frames.is_frame(raw_x):
            return frames.read_frame(raw_x, "x")
        x = as_inputs(raw_x, "x")
        if isinstance(x, np.ndarray) and x.shape[1:] == (len(self._frame_columns),):
            return frames.read_frame(dict(zip(self._frame_columns, x.T, strict=True)), "x")
        return x

    def mapped_examples(
        self, inputs: Inputs, raw_y: ArrayLike | None, order: ArrayLike | None
    ) -> Examples:
        """As `examples`, for inputs that are read and have been through the feature map."""
        x = self._encoding.validate(inputs, "x" if self.mapping is None else "features")
        if raw_y is None:
            y = np.zeros(len(x), np.float32 if self.classes is None else np.int32)
        else:
            y = labels.as_labels(raw_y, "y")
            if self.cell_rules is CellRules.BY_VALUE or self.classes is None:
                y = read_labels_by_value(inputs, y)
            y = self.encode_labels(y)
        if len(y) != len(x):
            raise RpbError(f"There are {len(x):,} inputs but {len(y):,} labels: give one for each.")
        if order is None:
            return Examples(self._encoding, x, y, np.arange(len(x)))
        rows = np.asarray(order)
        if rows.ndim != 1 or not _are_indices_below(rows, len(x)):
            raise RpbError(f"order must be a vector of row numbers from 0 to {len(x) - 1}.")
        return Examples(self._encoding, x, y, rows)

    def _choose_parsing(self, options: ReadOptions) -> Parsing:
        """Decides how to parse a table: by its own `options`, and else by those of training.

        The markers of missing values are those of both.
        """
        assert isinstance(self._encoding, TableEncoding)
        remembered = {
            name: value
            for name, value in self.read_options.items()
            if name in _OPTIONS_KEPT_FOR_NEW_DATA
        }
        parsing = Parsing.from_options(
            ReadOptions(**(remembered | options.given())), self.cell_rules
        )
        if self._encoding.missing is not None:
            markers = set(self._encoding.missing).union(parsing.missing or ())
            parsing = parsing._replace(missing=tuple(sorted(markers)))
        text_columns = () if self.mapping is None else self.mapping.text_columns
        return parsing._replace(free_text=frozenset(text_columns))

    def check_options(self, options: Mapping[str, str]) -> None:
        """Refuses options that would have given another encoder, and that no fingerprint shows."""
        if self.cell_rules is CellRules.BY_VALUE:
            return  # An encoder of the oldest rules has no record of its options.
        for name in _OPTIONS_THAT_SHAPE_AN_ENCODER:
            before = self.read_options.get(name)
            now = options.get(name)
            if set(map(make_column_key, split_items(before))) != set(
                map(make_column_key, split_items(now))
            ):
                raise RpbError(f"the directory was begun with {name} = {before}, not {now}")

    def _check_headerless_width(self, table: RawTable) -> None:
        """Refuses a table without a header if its inputs may not be where they were in training.

        Such columns are named by their places, from 1. A narrower table is taken only if the inputs
        were the first columns, so that what it lacks came after them.
        """
        input_places = [int(name) for name in self.columns or () if name.isdigit()]
        if not input_places or self.read_options.get("header_row") != "0":
            return
        other_places = []
        for option in ("label_column", "group_column", "ignore_columns"):
            names = split_items(self.read_options.get(option))
            other_places += [int(name) for name in names if name.isdigit()]
        training_width = max(input_places + other_places)
        width = len(table.names)
        were_inputs_first = len(input_places) >= max(input_places)
        if width == training_width or (width < training_width and were_inputs_first):
            return
        how_many = f"only {width}" if width < training_width else str(width)
        raise RpbError(
            f"{table.source} has no header and {how_many} columns, where the training file had "
            f"{training_width}, so it is unclear which is which: keep every column in its place, "
            "even if it is empty."
        )

    def to_json(self) -> dict[str, Any]:
        """Converts the encoder to plain data for `json.dumps`, which later releases read."""
        is_current = self.cell_rules is CellRules.CURRENT
        record = {
            "format_version": FORMAT_VERSION if is_current else int(self.cell_rules),
            "inputs": self._encoding.to_json(),
            "classes": None if self.classes is None else list(self.classes),
        }
        if self.label_shape:
            record["label_shape"] = list(self.label_shape)
        if self.is_anonymous:
            record["is_anonymous"] = True
        if self.fitted_on is not None:
            record["fitted_on"] = dataclasses.asdict(self.fitted_on)
        if self.mapping is not None:
            record["feature_map"] = self.feature_map
        if self._frame_columns:
            record["frame_columns"] = list(self._frame_columns)
        if self.read_options:
            record["read_options"] = dict(self.read_options)
        if self._label_dtype is not None:
            record["label_dtype"] = self._label_dtype
        return record

    @classmethod
    def from_json(cls, record: dict[str, Any]) -> Self:
        """Restores an encoder from the result of `to_json`, and refuses a damaged one."""
        version = restore_encoder_part(record, _StoredVersion).format_version
        if not 1 <= version <= FORMAT_VERSION:
            raise RpbError(
                f"The stored encoder has format {version}, and this release reads up to "
                f"{FORMAT_VERSION}: upgrade rpb_jax."
            )
        stored = restore_encoder_part(record, _StoredEncoder)
        mapping = None if stored.feature_map is None else InputMapping.from_json(stored.feature_map)
        encoding_class = _ENCODING_BY_KIND.get(str(stored.inputs.get("kind")), ArrayEncoding)
        classes = None if stored.classes is None else labels.validate_classes(stored.classes)
        return cls(
            encoding_class.from_json(stored.inputs),
            classes,
            cell_rules=CellRules(min(version, CellRules.CURRENT)),
            read_options=stored.read_options,
            _label_dtype=stored.label_dtype,
            mapping=mapping,
            _frame_columns=stored.frame_columns,
            label_shape=stored.label_shape,
            is_anonymous=stored.is_anonymous,
            fitted_on=stored.fitted_on,
        )


def _are_indices_below(values: np.ndarray, stop: int) -> bool:
    """Whether all are integers from 0 up to, but not including, `stop`."""
    return values.dtype.kind in "iu" and not np.any((values < 0) | (values >= stop))
