"""The first step of an encoder: arrays, pictures or a table's texts through a feature map."""

import dataclasses
from typing import Any, Self

import numpy as np

from rpb_jax.base.errors import RpbError
from rpb_jax.data.dataset import Dataset
from rpb_jax.data.encoding.restoring import dump_encoder_part, restore_encoder_part
from rpb_jax.data.features.built_in import HashedNgrams, Resizing
from rpb_jax.data.features.feature_map import FeatureMap, as_feature_map
from rpb_jax.data.features.recorded import Record, RecordedMap
from rpb_jax.data.inputs import Inputs, SeveralInputs, describe_input_kind
from rpb_jax.data.messages import itemize
from rpb_jax.data.pictures import Pictures
from rpb_jax.data.table import Table


@dataclasses.dataclass(frozen=True)
class _StoredColumns:
    """What a stored mapping holds beside the fields of its `Record`."""

    text_columns: tuple[str, ...]


@dataclasses.dataclass(frozen=True)
class InputMapping:
    """A feature map and the part of the inputs that it is applied to.

    Attributes:
      recorded: The feature map.
      text_columns: The keys of a table's columns of text, each of which gets its own features.
    """

    recorded: RecordedMap
    text_columns: tuple[str, ...] = ()

    @classmethod
    def choose(cls, dataset: Dataset, given: object) -> Self | None:
        """Chooses a data set's mapping, or None if the model can take its inputs as they are.

        Without a given map, pictures are resized, and columns of text become hashed n-grams.

        Args:
          dataset: Only its inputs' kind and shape, and its options, are looked at.
          given: The user's feature map or function, or None.
        """
        x = dataset.x
        image_size = dataset.read_options.get("image_size")
        feature_map = None if given is None else as_feature_map(given)
        if feature_map is not None and image_size is not None:
            raise RpbError("A backbone or feature map does its own resizing: drop --image_size.")
        if isinstance(x, Table):
            return cls._choose_for_table(x, feature_map)
        if feature_map is None:
            if not isinstance(x, Pictures):
                return None
            feature_map = Resizing.from_flag(image_size)
        if isinstance(x, SeveralInputs):
            raise RpbError("A backbone or feature map takes one array, but x is several.")
        inputs = _require_pictures(x, "x") if feature_map.takes_pictures else x
        return cls(RecordedMap.create(feature_map, inputs))

    @classmethod
    def _choose_for_table(cls, table: Table, feature_map: FeatureMap | None) -> Self | None:
        """Maps a table's declared columns of text. Without any, it refuses a given map."""
        text_columns = tuple(key for key, column in table.columns.items() if column.declared_text)
        if text_columns:
            no_texts: list[str] = []  # Only the kind of the inputs is recorded.
            return cls(RecordedMap.create(feature_map or HashedNgrams(), no_texts), text_columns)
        if feature_map is not None:
            names = [column.name for column in table.columns.values()]
            raise RpbError(
                f"In a table, {feature_map.name!r} is applied to columns of text: name them in "
                f"--text_columns, among {itemize(names)}."
            )
        return None

    def apply(self, x: Inputs, where: str) -> np.ndarray | Table:
        """Computes the features of inputs, which messages call `where`.

        Returns:
          An array of features, or the table with features attached to its columns of text.
        """
        record = self.recorded.record
        if record.takes == "pictures":
            return self.recorded(_require_pictures(x, where))
        if record.takes == "arrays":
            return self.recorded(_convert_to_recorded_form(x, record, where))
        if not isinstance(x, Table):
            raise RpbError(
                f"{where} holds no text, but the model takes the columns "
                f"{itemize(self.text_columns)}: give a file, frame or dict that has them."
            )
        columns = dict(x.columns)
        for key in self.text_columns:
            texts = [columns[key].texts[code] for code in columns[key].codes]
            columns[key] = dataclasses.replace(columns[key], features=self.recorded(texts))
        return dataclasses.replace(x, columns=columns)

    def attach_map(self, feature_map: FeatureMap | None) -> Self:
        """Returns the mapping with this map, or else its own. It must be the recorded one."""
        return dataclasses.replace(self, recorded=self.recorded.attach_map(feature_map))

    def state_assumption(self) -> str:
        """Says in a sentence what a certificate takes for granted about the feature map."""
        record = self.recorded.record
        if record.kind == "resizing":
            return f"Pictures are cropped and resized to {record.name}, a size fixed beforehand."
        if record.kind == "hashed_ngrams":
            return "Texts become hashed n-grams, in which nothing is fitted."
        what = "backbone" if record.kind == "backbone" else "feature map"
        details = []
        if record.revision:
            details.append(f"revision {record.revision}")
        if record.version:
            details.append(f"version {record.version}")
        details.append(record.fingerprint[:12])
        return (
            f"The {what} {record.name!r} ({', '.join(details)}) is part of the certified "
            "classifier. The user declared (never_saw_data) that it was not fitted on these "
            "examples, nor chosen by looking at them; that cannot be checked."
        )

    def to_json(self) -> dict[str, Any]:
        """Returns the stored form: the record's fields that are not empty, and the columns."""
        fields = dump_encoder_part(self.recorded.record)
        filled = {name: value for name, value in fields.items() if value not in (None, [], "")}
        return filled | {"text_columns": list(self.text_columns)}

    @classmethod
    def from_json(cls, record: object) -> Self:
        columns = restore_encoder_part(record, _StoredColumns).text_columns
        return cls(RecordedMap(restore_encoder_part(record, Record)), columns)


def _require_pictures(x: Inputs, where: str) -> Pictures:
    """Returns pictures, or an array of bytes that is shaped as such. Refuses other inputs."""
    if isinstance(x, Pictures):
        return x
    if isinstance(x, np.ndarray) and x.dtype == np.uint8:
        images = x[..., None] if x.ndim == 3 else x
        if images.ndim == 4 and images.shape[3] in (1, 3, 4):
            return Pictures(images)
    raise RpbError(
        f"{where} is {describe_input_kind(x)}, but pictures are needed: give a folder of them, a "
        "list of pathlib paths or Pillow images, or uint8 of shape (n, height, width[, channels])."
    )


def _convert_to_recorded_form(x: Inputs, record: Record, where: str) -> np.ndarray:
    """Converts an array to the shape and dtype that the feature map was given in training.

    Axes of length 1 may differ, and floats may be rounded. Any other loss is refused.
    """
    shape = record.input_shape
    dtype = np.dtype(record.input_dtype)
    if isinstance(x, np.ndarray) and _drop_axes_of_length_one(
        x.shape[1:]
    ) == _drop_axes_of_length_one(shape):
        with np.errstate(invalid="ignore"):
            converted = x.astype(dtype, copy=False)
        if converted is x or dtype.kind == "f" or np.array_equal(converted, x):
            return converted.reshape(len(x), *shape)
    shape_text = ", ".join(["n", *map(str, shape)])
    raise RpbError(
        f"{where} is {describe_input_kind(x)}, but the feature map {record.name!r} takes {dtype} "
        f"of shape ({shape_text}): give raw inputs, one example a row."
    )


def _drop_axes_of_length_one(shape: tuple[int, ...]) -> list[int]:
    """Returns the lengths of the other axes, so that (28, 28, 1) compares equal to (28, 28)."""
    return [length for length in shape if length != 1]
