"""A run's record of its feature map, by which it finds the map again and tells it from another."""

import dataclasses
import hashlib
import weakref
from collections.abc import Sequence
from typing import Annotated, Any, Literal, NamedTuple, Self

import msgspec
import numpy as np

from rpb_jax.base.errors import RpbError
from rpb_jax.data.features import hub, probes
from rpb_jax.data.features.backbone import Backbone
from rpb_jax.data.features.built_in import MAX_SIZES, HashedNgrams, Resizing
from rpb_jax.data.features.computing import compute_features, hash_raw_inputs
from rpb_jax.data.features.feature_map import (
    FeatureMap,
    RawInputs,
    RawKind,
    are_nearly_equal,
    get_raw_kind,
)
from rpb_jax.data.messages import warn


@dataclasses.dataclass(frozen=True)
class Record:
    """What a run stores of its feature map.

    Attributes:
      kind: "function" is a user's own.
      fingerprint: The map's `fingerprint`.
      takes: The kind of its inputs.
      name: For a backbone it only says where to look for its files, so it is not compared.
      probe_sums: Its outputs for each probe input, folded into a few sums. They may differ by
        rounding, so `RecordedMap` compares them.
      version: Empty for a backbone or built-in map that computes as it did in format 2.
      revision: A backbone's commit on the hub, which is not compared either.
      files: The SHA-256 of each of a backbone's files, by name.
      size: That of a built-in map.
      input_shape: If it takes arrays, the shape of one example.
      input_dtype: If it takes arrays, the name of their dtype.
    """

    kind: Literal["function", "backbone", "resizing", "hashed_ngrams"]
    fingerprint: str
    takes: RawKind
    name: str = dataclasses.field(compare=False)
    probe_sums: tuple[tuple[float, ...], ...] = dataclasses.field(compare=False)
    version: str = ""
    revision: str | None = dataclasses.field(default=None, compare=False)
    files: dict[str, str] | None = None
    size: Annotated[int, msgspec.Meta(gt=0)] | None = None
    input_shape: tuple[Annotated[int, msgspec.Meta(gt=0)], ...] = ()
    input_dtype: Annotated[str, msgspec.Meta(pattern=r"^(|bool|(u?int|float)\d+)$")] = ""


class _CheckedMap(NamedTuple):
    """A feature map that was found to be the recorded one, and its outputs for the probes."""

    feature_map: FeatureMap
    probe_outputs: np.ndarray


class RecordedMap:
    """A feature map that is held to its record whenever it is used.

    Args:
      record: What the run knows about it.
      feature_map: The map itself. Without it, a backbone or built-in map is made from the record
        when first needed. A user's function never is: a stored run names no code to import.
    """

    def __init__(self, record: Record, feature_map: FeatureMap | None = None) -> None:
        self.record = record
        self._feature_map = feature_map
        self._probe_outputs: np.ndarray | None = None
        # A run prepares its data several times, and all those samples share their features.
        self._in_use: weakref.WeakValueDictionary[bytes, np.ndarray] = weakref.WeakValueDictionary()

    @classmethod
    def create(cls, feature_map: FeatureMap, x: RawInputs) -> Self:
        """Records a feature map for inputs like `x`, and refuses one that is no fixed function."""
        record = Record(takes=get_raw_kind(x), probe_sums=(), **feature_map.describe())
        if isinstance(x, np.ndarray):
            record = dataclasses.replace(record, input_shape=x.shape[1:], input_dtype=x.dtype.name)
        inputs, outputs = _probe_as_recorded(feature_map, record)
        feature_map.check_rows_alone(inputs, np.arange(len(inputs)), outputs)
        if (outputs == outputs[0]).all() or not np.isfinite(outputs).any():
            warn(
                f"The feature map {feature_map.name!r} has the same outputs for all its probe "
                "inputs, so a change to it may go unnoticed: give it a few typical ones as probe."
            )
        sums = tuple(_round_to_six_digits(row) for row in probes.fold_into_sums(outputs))
        recorded = cls(dataclasses.replace(record, probe_sums=sums), feature_map)
        recorded._probe_outputs = outputs
        return recorded

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, RecordedMap):
            return NotImplemented
        return self.record == other.record and _has_sums(self.record, other.record.probe_sums)

    def __call__(self, x: RawInputs) -> np.ndarray:
        """Computes the features of all the examples, or returns those that are still in use."""
        feature_map, probe_outputs = self._check_map()
        keys = hash_raw_inputs(x)
        digest = hashlib.sha256(b"".join([probe_outputs.tobytes(), *keys])).digest()
        features = self._in_use.get(digest)
        if features is None:
            features = compute_features(feature_map, probe_outputs, x, keys)
            self._in_use[digest] = features
        return features

    def __reduce__(self) -> tuple[type, tuple[Record, FeatureMap | None]]:
        return RecordedMap, (self.record, self.users_function)

    @property
    def users_function(self) -> FeatureMap | None:
        """The feature map, if it is at hand and of the kind that the record cannot bring back."""
        return self._feature_map if self.record.kind == "function" else None

    @property
    def dtype(self) -> np.dtype:
        """The dtype of the features."""
        return self._check_map().probe_outputs.dtype

    def check_files(self) -> None:
        """Refuses a backbone whose files have changed. It downloads nothing and runs nothing."""
        record = self.record
        if record.kind != "backbone":
            return
        source = hub.format_model_source(record.name, record.revision)
        try:
            found = hub.find_model(source, download=False)
        except RpbError:
            warn(f"The backbone {record.name} is not on this machine and was not checked.")
            return
        hashes = found.get_recorded_hashes(follows_steps=bool(record.version))
        if hashes != record.files:
            difference = _describe_other_map(record, {"name": found.name, "files": hashes})
            raise _make_other_map_error(record, difference)

    def attach_map(self, feature_map: FeatureMap | None) -> "RecordedMap":
        """Returns the record with the given map, or else its own. It must be the recorded one."""
        recorded = self if feature_map is None else RecordedMap(self.record, feature_map)
        recorded._check_map()
        return recorded

    def _check_map(self) -> _CheckedMap:
        """Builds the map if none is at hand, and refuses one that is not the recorded one.

        It compares the fingerprint, and the outputs for the probes: a few fixed inputs.
        """
        record = self.record
        feature_map = self._feature_map or _build_recorded_map(record)
        if not record.version:
            feature_map = feature_map._as_in_format_2()
        self._feature_map = feature_map
        # A user's function may read variables that have changed since it was last called.
        if self._probe_outputs is None or record.kind == "function":
            if feature_map.fingerprint != record.fingerprint:
                difference = _describe_other_map(record, feature_map.describe())
                raise _make_other_map_error(record, difference)
            outputs = _probe_as_recorded(feature_map, record).outputs
            if not _has_sums(record, probes.fold_into_sums(outputs)):
                difference = "it computes other features for the probe inputs"
                raise _make_other_map_error(record, difference)
            self._probe_outputs = outputs
        return _CheckedMap(feature_map, self._probe_outputs)


def _build_recorded_map(record: Record) -> FeatureMap:
    """Builds a backbone or built-in map from its record. Refuses that of a user's function."""
    if record.kind == "function":
        raise RpbError(
            f"The run takes the features of a function of yours, {record.name!r}, which it does "
            "not store: use it from Python, and pass that as feature_map."
        )
    if record.kind == "backbone":
        return Backbone(hub.format_model_source(record.name, record.revision))
    if record.size is None or record.size > MAX_SIZES[record.kind]:
        raise RpbError("The stored feature map has no usable size: restore the run's files.")
    return Resizing(record.size) if record.kind == "resizing" else HashedNgrams(record.size)


def _probe_as_recorded(feature_map: FeatureMap, record: Record) -> probes.Probing:
    return probes.run_probes(feature_map, record.takes, record.input_shape, record.input_dtype)


def _round_to_six_digits(values: np.ndarray) -> tuple[float, ...]:
    return tuple(float(f"{value:.6g}") for value in values)


def _has_sums(record: Record, sums: np.ndarray | Sequence[Sequence[float]]) -> bool:
    """Whether these sums of features for the fixed test inputs are the record's, up to rounding."""
    widths = [len(row) for row in sums]
    recorded_widths = [len(row) for row in record.probe_sums]
    # A damaged record may have rows of different lengths, or none.
    if widths != recorded_widths or len(set(widths)) != 1:
        return False
    return are_nearly_equal(np.array(sums), np.array(record.probe_sums))


def _describe_other_map(record: Record, found: dict[str, Any]) -> str:
    """Says how a map differs from the record. `found` has its name, and any files and version."""
    if record.files and "files" in found:
        changed = sorted(name for name, _ in record.files.items() ^ found["files"].items())
        if changed:
            weights = [name for name in changed if name.endswith(".safetensors")]
            example = weights[0] if weights else changed[0]
            return f"{example} differs in {found['name']}"
    version = found.get("version", "")
    if found["name"] == record.name and version != record.version:
        return f"its version is {version!r}, not {record.version!r}"
    return f"it is {found['name']!r}"


def _make_other_map_error(record: Record, difference: str) -> RpbError:
    return RpbError(
        f"This is not the feature map that the run was certified with, {record.name!r} "
        f"({difference}): supply that one, or train a new run."
    )
