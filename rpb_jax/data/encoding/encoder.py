"""The frozen map from raw examples to what a model takes, and examples seen through it."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Literal, Self

import numpy as np

from rpb_jax.base.errors import RpbError
from rpb_jax.base.files import FORMAT_VERSION
from rpb_jax.data import doubts, labels
from rpb_jax.data.encoding.arrays import ArrayEncoding, MatrixEncoding
from rpb_jax.data.encoding.origin import FittedOn
from rpb_jax.data.encoding.packed import PackedEncoding
from rpb_jax.data.encoding.restoring import Count, restored
from rpb_jax.data.encoding.tables import TableEncoding
from rpb_jax.data.features.feature_map import as_feature_map
from rpb_jax.data.features.mapping import InputMapping
from rpb_jax.data.inputs import Inputs, Several, as_inputs
from rpb_jax.data.options import ReadOptions, items_of
from rpb_jax.data.parsing import labels_by_value, parse
from rpb_jax.data.pictures import is_list_like
from rpb_jax.data.readers import frames
from rpb_jax.data.spelling import column_key
from rpb_jax.data.table import CellRules, Parsing, RawTable, Table

if TYPE_CHECKING:
    from rpb_jax.networks.packing import Packing

Encoding = ArrayEncoding | MatrixEncoding | PackedEncoding | TableEncoding
# By the "kind" in their JSON form; the other kinds are those of `ArrayEncoding`.
_ENCODINGS: dict[str, type[Encoding]] = {
    "matrix": MatrixEncoding,
    "several": PackedEncoding,
    "table": TableEncoding,
}
_SHAPE_AN_ENCODER = (
    "categorical_columns",
    "text_columns",
    "public_columns",
    "date_order",
    "missing",
    "image_size",
)


@dataclasses.dataclass(frozen=True)
class _StoredVersion:
    format_version: Count


@dataclasses.dataclass(frozen=True)
class _StoredEncoder:
    inputs: dict[str, Any]
    classes: list[Any] | None
    read_options: dict[str, str] = dataclasses.field(default_factory=dict)
    label_dtype: Literal["float16", "float32"] | None = None
    feature_map: dict[str, Any] | None = None
    frame_columns: tuple[str, ...] = ()
    label_shape: tuple[Count, ...] = ()
    is_anonymous: bool = False
    fitted_on: FittedOn | None = None


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Examples:
    """Examples in a fixed order, encoded only when taken. `Encoder.examples` makes them."""

    _encoding: Encoding
    _x: Any  # what the encoding's `checked` returned
    _y: np.ndarray
    _order: np.ndarray

    def __len__(self) -> int:
        return len(self._order)

    def __repr__(self) -> str:
        return f"<Examples: {len(self)} of shape {self.input_shape}>"

    @property
    def input_shape(self) -> tuple[int, ...]:
        return self._encoding.shape

    @property
    def input_dtype(self) -> np.dtype:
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

    `prepare` fits one, and `from_json` restores one.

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

    def with_feature_map(self, feature_map: Any = None) -> Self:
        """The encoder with its feature map at hand, and checked to be the recorded one.

        Args:
          feature_map: A `FeatureMap` or function. It is needed only for a function of the user's,
            which is never stored, and for a backbone whose folder has moved.
        """
        if self.mapping is None:
            if feature_map is not None:
                raise RpbError("The run has no backbone or feature map: leave it out.")
            return self
        given = None if feature_map is None else as_feature_map(feature_map)
        return dataclasses.replace(self, mapping=self.mapping.using(given))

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
        return tuple(items_of(self.read_options.get("public_columns")))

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
        return self._encoding.dtype

    @property
    def packing(self) -> "Packing | None":
        """How an encoded example holds a model's several inputs; None if there is only one."""
        return self._encoding.packing if isinstance(self._encoding, PackedEncoding) else None

    def encode_inputs(self, raw_x: Any) -> np.ndarray:
        """Encodes rows of any kind that `from_arrays` takes or `load_inputs` returns."""
        examples = self.examples(raw_x)
        return examples.take(np.arange(len(examples)))[0]

    @property
    def _kinds(self) -> dict[str, str]:
        """What each column of a table became, by its key."""
        features = self._encoding.features if isinstance(self._encoding, TableEncoding) else ()
        return {feature.name: feature.kind for feature in features if feature.width}

    @property
    def has_statistics(self) -> bool:
        return isinstance(self._encoding, TableEncoding) and bool(self._encoding.statistics)

    @functools.cached_property
    def _labels(self) -> np.ndarray:
        return np.asarray(labels.label_array(self.classes or ()), self._label_dtype)

    def encode_labels(self, raw_y: Any) -> np.ndarray:
        """Int32 class indices, -1 for a label outside the classes; float32 for a regression."""
        y = labels.as_labels(raw_y, "y")
        if self.classes is None:
            if y.shape[1:] != self.label_shape:
                raise RpbError(
                    f"Each label has the shape {y.shape[1:]}, but those of the training data had "
                    f"{self.label_shape}."
                )
            return labels.regression_targets(y)
        return labels.class_indices(y, self.classes)

    def decode_labels(self, indices: Any) -> np.ndarray:
        """The user's labels for class indices. A regression's values come back as they are."""
        indices = np.asarray(indices)
        if self.classes is None:
            return indices
        if indices.dtype.kind not in "iu" or np.any((indices < 0) | (indices >= len(self.classes))):
            raise RpbError(f"Class indices must be integers from 0 to {len(self.classes) - 1}.")
        return self._labels[indices]

    def examples(self, raw_x: Any, raw_y: Any = None, order: Any = None) -> Examples:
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

    def examples_to_predict(self, raw_x: Any) -> Examples:
        """As `examples`, but a column that is no longer written as in training is refused."""
        examples = self.examples(raw_x)
        if isinstance(self._encoding, TableEncoding):
            own = examples._x.table.raw.options.given()
            declared = doubts.remembered(self.read_options, same_data=False) | own
            doubts.refuse(self._encoding.lost_columns(examples._x), declared)
        return examples

    def read(self, raw_x: Any) -> Inputs:
        """Raw rows as the training data's were read, without the columns that it does not take."""
        if self.packing is not None:
            return Several.of(raw_x, "x")
        names = self._frame_columns
        if self.columns is None:
            return as_inputs(frames.in_order(raw_x, names), "x")
        if self.mapping and len(self.columns) == 1 and is_list_like(raw_x):
            raw_x = dict.fromkeys(self.mapping.text_columns, raw_x)
        if not (isinstance(raw_x, RawTable) or frames.is_frame(raw_x)):
            raw_x = as_inputs(raw_x, "x")
            if isinstance(raw_x, np.ndarray) and raw_x.shape[1:] == (len(names),):
                raw_x = dict(zip(names, raw_x.T, strict=True))
        x = frames.read(raw_x, "x") if frames.is_frame(raw_x) else raw_x
        if not isinstance(x, RawTable | Table):
            return x
        raw = x.raw if isinstance(x, Table) else x
        if raw.options.header_row == "0":
            self._check_places(raw)
        return parse(x, self.columns, self._parsing_for(raw.options))

    def mapped_examples(self, inputs: Inputs, raw_y: Any, order: Any) -> Examples:
        """As `examples`, for inputs that are read and have been through the feature map."""
        x = self._encoding.checked(inputs, "x" if self.mapping is None else "features")
        if raw_y is None:
            y = np.zeros(len(x), np.float32 if self.classes is None else np.int32)
        else:
            y = labels.as_labels(raw_y, "y")
            by_value = self.cell_rules is CellRules.BY_VALUE or self.classes is None
            y = self.encode_labels(labels_by_value(inputs, y) if by_value else y)
        if len(y) != len(x):
            raise RpbError(f"There are {len(x):,} inputs but {len(y):,} labels: give one for each.")
        if order is None:
            return Examples(self._encoding, x, y, np.arange(len(x)))
        rows = np.asarray(order)
        if rows.ndim != 1 or rows.dtype.kind not in "iu" or np.any((rows < 0) | (rows >= len(x))):
            raise RpbError(f"order must be a vector of row numbers from 0 to {len(x) - 1}.")
        return Examples(self._encoding, x, y, rows)

    def _parsing_for(self, options: ReadOptions) -> Parsing:
        """As in training, where a table has no options of its own. Markers add to each other."""
        assert isinstance(self._encoding, TableEncoding)
        names = self.read_options.keys() & {"decimal", "date_order", "categorical_columns"}
        remembered = {name: self.read_options[name] for name in names}
        parsing = Parsing.of(ReadOptions(**remembered | options.given()), self.cell_rules)
        if (markers := self._encoding.missing) is not None:
            parsing = parsing._replace(missing=tuple(sorted({*markers, *(parsing.missing or ())})))
        return parsing._replace(
            free_text=frozenset(self.mapping.text_columns if self.mapping else ())
        )

    def check_options(self, options: Mapping[str, str]) -> None:
        """Refuses options that would have given another encoder, and that no fingerprint shows."""
        # An encoder of the oldest rules has no record of its options.
        for name in _SHAPE_AN_ENCODER if self.cell_rules > CellRules.BY_VALUE else ():
            was, now = self.read_options.get(name), options.get(name)
            if {*map(column_key, items_of(was))} != {*map(column_key, items_of(now))}:
                raise RpbError(f"the directory was begun with {name} = {was}, not {now}")

    def _check_places(self, table: RawTable) -> None:
        """Without a header, a column more or less further left would move the inputs."""
        inputs = [int(name) for name in self.columns or () if name.isdigit()]
        options = ("label_column", "group_column", "ignore_columns")
        others = [name for role in options for name in items_of(self.read_options.get(role))]
        if not inputs or self.read_options.get("header_row") != "0":
            return
        width = len(table.names)
        trained = max(inputs + [int(name) for name in others if name.isdigit()])
        unclear = (
            f"{table.source} has no header and {'only ' * (width < trained)}{width} columns, where "
            f"the training file had {trained}, so it is unclear which is which: keep every column "
            "in its place, even if it is empty."
        )
        if width > trained or (width < trained and len(inputs) < max(inputs)):
            raise RpbError(unclear)

    def to_json(self) -> dict[str, Any]:
        """Plain data for `json.dumps`, in a format that every later release reads."""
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
        version = restored(record, _StoredVersion).format_version
        if not 1 <= version <= FORMAT_VERSION:
            raise RpbError(
                f"The stored encoder has format {version}, and this release reads up to "
                f"{FORMAT_VERSION}: upgrade rpb_jax."
            )
        stored = restored(record, _StoredEncoder)
        mapping = None if stored.feature_map is None else InputMapping.from_json(stored.feature_map)
        kind = _ENCODINGS.get(str(stored.inputs.get("kind")), ArrayEncoding)
        classes = None if stored.classes is None else labels.checked_classes(stored.classes)
        encoding = kind.from_json(stored.inputs)
        rest = stored.read_options, stored.label_dtype, mapping, stored.frame_columns
        rules = CellRules(min(version, CellRules.CURRENT))
        encoder = cls(encoding, classes, rules, *rest, stored.label_shape, stored.is_anonymous)
        return dataclasses.replace(encoder, fitted_on=stored.fitted_on)
