"""The first step of an encoder: arrays, pictures or a table's texts through a feature map."""

import dataclasses
from typing import Any, Self

import numpy as np

from rpb_jax.base.errors import RpbError
from rpb_jax.data.dataset import Dataset
from rpb_jax.data.encoding.restoring import plain, restored
from rpb_jax.data.features.built_in import HashedNgrams, Resizing
from rpb_jax.data.features.feature_map import FeatureMap, as_feature_map
from rpb_jax.data.features.recorded import Record, RecordedMap
from rpb_jax.data.inputs import Inputs, Several, description
from rpb_jax.data.messages import listing
from rpb_jax.data.pictures import Pictures
from rpb_jax.data.table import Table


@dataclasses.dataclass(frozen=True)
class _StoredColumns:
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
        """The mapping for a data set, or None if the model can take its inputs as they are.

        Args:
          dataset: Only its inputs' kind and shape, and its options, are looked at.
          given: The user's feature map or function, or None.
        """
        x, image_size = dataset.x, dataset.read_options.get("image_size")
        feature_map = None if given is None else as_feature_map(given)
        if feature_map is not None and image_size is not None:
            raise RpbError("A backbone or feature map does its own resizing: drop --image_size.")
        if isinstance(x, Table):
            columns = tuple(key for key, column in x.columns.items() if column.declared_text)
            if columns:
                return cls(RecordedMap.of(feature_map or HashedNgrams(), []), columns)
            if feature_map is not None:
                raise RpbError(
                    f"In a table, {feature_map.name!r} is applied to columns of text: name them in "
                    f"--text_columns, among {listing(c.name for c in x.columns.values())}."
                )
            return None
        if feature_map is None:
            if not isinstance(x, Pictures):
                return None
            feature_map = Resizing.from_flag(image_size)
        if isinstance(x, Several):
            raise RpbError("A backbone or feature map takes one array, but x is several.")
        inputs = _pictures(x, "x") if feature_map.takes_pictures else x
        return cls(RecordedMap.of(feature_map, inputs))

    def apply(self, x: Inputs, where: str) -> np.ndarray | Table:
        """An array of features, or the table with features attached to its columns of text."""
        record = self.recorded.record
        if record.takes == "pictures":
            return self.recorded(_pictures(x, where))
        if record.takes == "arrays":
            return self.recorded(_like_recorded(x, record, where))
        if not isinstance(x, Table):
            raise RpbError(
                f"{where} holds no text, but the model takes the columns "
                f"{listing(self.text_columns)}: give a file, frame or dict that has them."
            )
        columns = dict(x.columns)
        for key in self.text_columns:
            texts = [columns[key].texts[code] for code in columns[key].codes]
            columns[key] = dataclasses.replace(columns[key], features=self.recorded(texts))
        return dataclasses.replace(x, columns=columns)

    def using(self, feature_map: FeatureMap | None) -> Self:
        return dataclasses.replace(self, recorded=self.recorded.using(feature_map))

    def assumption(self) -> str:
        """What a certificate takes for granted about it."""
        record = self.recorded.record
        if record.kind == "resizing":
            return f"Pictures are cropped and resized to {record.name}, a size fixed beforehand."
        if record.kind == "hashed_ngrams":
            return "Texts become hashed n-grams, in which nothing is fitted."
        what = "backbone" if record.kind == "backbone" else "feature map"
        details = [f"revision {record.revision}"] if record.revision else []
        details += [f"version {record.version}"] if record.version else []
        return (
            f"The {what} {record.name!r} ({', '.join([*details, record.fingerprint[:12]])}) is "
            "part of the certified classifier. The user declared (never_saw_data) that it was not "
            "fitted on these examples, nor chosen by looking at them; that cannot be checked."
        )

    def to_json(self) -> dict[str, Any]:
        record = {k: v for k, v in plain(self.recorded.record).items() if v not in (None, [], "")}
        return record | {"text_columns": list(self.text_columns)}

    @classmethod
    def from_json(cls, record: object) -> Self:
        columns = restored(record, _StoredColumns).text_columns
        return cls(RecordedMap(restored(record, Record)), columns)


def _pictures(x: Inputs, where: str) -> Pictures:
    if isinstance(x, Pictures):
        return x
    if isinstance(x, np.ndarray) and x.dtype == np.uint8:
        images = x[..., None] if x.ndim == 3 else x
        if images.ndim == 4 and images.shape[3] in (1, 3, 4):
            return Pictures(images)
    raise RpbError(
        f"{where} is {description(x)}, but pictures are needed: give a folder of them, a list "
        "of pathlib paths or Pillow images, or uint8 of shape (n, height, width[, channels])."
    )


def _like_recorded(x: Inputs, record: Record, where: str) -> np.ndarray:
    """The array in the shape and dtype that the function had in training, if nothing is lost."""
    shape, dtype = record.input_shape, np.dtype(record.input_dtype)
    if isinstance(x, np.ndarray) and _long_axes(x.shape[1:]) == _long_axes(shape):
        with np.errstate(invalid="ignore"):
            converted = x.astype(dtype, copy=False)
        if converted is x or dtype.kind == "f" or np.array_equal(converted, x):
            return converted.reshape(len(x), *shape)
    raise RpbError(
        f"{where} is {description(x)}, but the feature map {record.name!r} takes {dtype} of "
        f"shape ({', '.join(map(str, ('n', *shape)))}): give raw inputs, one example a row."
    )


def _long_axes(shape: tuple[int, ...]) -> list[int]:
    return [length for length in shape if length != 1]
