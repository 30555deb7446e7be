"""A run's record of its feature map, by which it finds the map again and tells it from another."""

import dataclasses
import hashlib
import weakref
from collections.abc import Sequence
from typing import Annotated, Any, Literal, Self

import msgspec
import numpy as np

from rpb_jax.base.errors import RpbError
from rpb_jax.data.features import hub
from rpb_jax.data.features.backbone import Backbone
from rpb_jax.data.features.built_in import MAX_SIZES, HashedNgrams, Resizing
from rpb_jax.data.features.computing import compute_features
from rpb_jax.data.features.feature_map import FeatureMap, Raw, batch_of, kind_of_raw, nearly_equal
from rpb_jax.data.messages import warn
from rpb_jax.data.pictures import Pictures, as_pictures

# A probe's features are stored as at most this many sums. Stored runs rely on the value.
_SUMS = 251
# Stored runs hold their feature map's outputs for these, so they cannot change.
_PROBE_TEXTS = (
    "Hello.",
    "I did not like it at all: the service was slow, and my order never arrived!",
    "How much does a transfer of $1,250.50 to Zürich cost? See https://example.org/FAQ #help",
    "The new study, published on 3 May, found that children who sleep well are happy and good "
    "at school. Very GOOD news, thank you :)",
)


@dataclasses.dataclass(frozen=True)
class Record:
    """What is stored. A backbone's name and revision only say where to look for its files."""

    kind: Literal["function", "backbone", "resizing", "hashed_ngrams"]
    fingerprint: str
    takes: Literal["arrays", "pictures", "texts"]
    name: str = dataclasses.field(compare=False)
    probe_sums: tuple[tuple[float, ...], ...] = dataclasses.field(compare=False)
    version: str = ""
    revision: str | None = dataclasses.field(default=None, compare=False)
    files: dict[str, str] | None = None
    size: Annotated[int, msgspec.Meta(gt=0)] | None = None
    input_shape: tuple[Annotated[int, msgspec.Meta(gt=0)], ...] = ()
    input_dtype: Annotated[str, msgspec.Meta(pattern=r"^(|bool|(u?int|float)\d+)$")] = ""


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
    def of(cls, feature_map: FeatureMap, x: Raw) -> Self:
        """Records a feature map for inputs like `x`, and refuses one that is no fixed function."""
        record = Record(takes=kind_of_raw(x), probe_sums=(), **feature_map.describe())
        if isinstance(x, np.ndarray):
            record = dataclasses.replace(record, input_shape=x.shape[1:], input_dtype=x.dtype.name)
        probes, outputs = _probed(feature_map, record)
        feature_map.check_rows_alone(probes, np.arange(len(probes)), outputs)
        if (outputs == outputs[0]).all() or not np.isfinite(outputs).any():
            warn(
                f"The feature map {feature_map.name!r} has the same outputs for all its probe "
                "inputs, so a change to it may go unnoticed: give it a few typical ones as probe."
            )
        sums = tuple(tuple(float(f"{s:.6g}") for s in row) for row in _sums(outputs))
        recorded = cls(dataclasses.replace(record, probe_sums=sums), feature_map)
        recorded._probe_outputs = outputs
        return recorded

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, RecordedMap):
            return NotImplemented
        return self.record == other.record and _has_sums(self.record, other.record.probe_sums)

    def __call__(self, x: Raw) -> np.ndarray:
        """The features of all the examples."""
        (feature_map, probe_outputs), keys = self._checked(), content_keys(x)
        digest = hashlib.sha256(b"".join([probe_outputs.tobytes(), *keys])).digest()
        if (features := self._in_use.get(digest)) is None:
            features = self._in_use[digest] = compute_features(feature_map, probe_outputs, x, keys)
        return features

    def __reduce__(self) -> tuple[type, tuple]:
        return RecordedMap, (self.record, self.users_function)

    @property
    def users_function(self) -> FeatureMap | None:
        """The feature map, if it is at hand and of the kind that the record cannot bring back."""
        return self._feature_map if self.record.kind == "function" else None

    @property
    def dtype(self) -> np.dtype:
        """That of the features."""
        return self._checked()[1].dtype

    def check_files(self) -> None:
        """Refuses a backbone whose files have changed. It downloads nothing and runs nothing."""
        if self.record.kind != "backbone":
            return
        try:
            found = hub.find_model(_source(self.record), download=False)
        except RpbError:
            warn(f"The backbone {self.record.name} is not on this machine and was not checked.")
            return
        hashes = found.used(follows_steps=bool(self.record.version))
        if hashes != self.record.files:
            described = {"name": found.name, "files": hashes}
            raise _another(self.record, _difference(self.record, described))

    def using(self, feature_map: FeatureMap | None) -> "RecordedMap":
        """The record with the given map, or else its own, which must be the recorded one."""
        recorded = self if feature_map is None else RecordedMap(self.record, feature_map)
        recorded._checked()
        return recorded

    def _checked(self) -> tuple[FeatureMap, np.ndarray]:
        record = self.record
        feature_map = self._feature_map or _from_record(record)
        if not record.version:
            feature_map = feature_map._as_in_format_2()
        self._feature_map = feature_map
        # A user's function may read variables that have changed since it was last called.
        if self._probe_outputs is None or record.kind == "function":
            if feature_map.fingerprint != record.fingerprint:
                raise _another(record, _difference(record, feature_map.describe()))
            outputs = _probed(feature_map, record)[1]
            if not _has_sums(record, _sums(outputs)):
                raise _another(record, "it computes other features for the probe inputs")
            self._probe_outputs = outputs
        return feature_map, self._probe_outputs


def _from_record(record: Record) -> FeatureMap:
    if record.kind == "function":
        raise RpbError(
            f"The run takes the features of a function of yours, {record.name!r}, which it does "
            "not store: use it from Python, and pass that as feature_map."
        )
    if record.kind == "backbone":
        return Backbone(_source(record))
    if record.size is None or record.size > MAX_SIZES[record.kind]:
        raise RpbError("The stored feature map has no usable size: restore the run's files.")
    return Resizing(record.size) if record.kind == "resizing" else HashedNgrams(record.size)


def _source(record: Record) -> str:
    return f"{record.name}@{record.revision}" if record.revision else record.name


def _probed(feature_map: FeatureMap, record: Record) -> tuple[Raw, np.ndarray]:
    """The probe inputs and their features."""
    if feature_map.probe is not None:
        probes = _given_probes(feature_map.probe, record.takes)
        return probes, feature_map(batch_of(probes, range(len(probes))))
    probes = _made_up_probes(record.takes, record.input_shape, record.input_dtype)
    try:
        return probes, feature_map(batch_of(probes, range(len(probes))))
    except RpbError as error:
        if feature_map.kind != "function":
            raise
        raise RpbError(
            f"{error} These were made-up {record.takes}; if it cannot take such, give it a few "
            "real ones, as FeatureMap(function, probe=...)."
        ) from error


def _sums(outputs: np.ndarray) -> np.ndarray:
    """Each row folded into a few sums, so that wide features do not swell the run's files."""
    rows = outputs.reshape(len(outputs), -1).astype(np.float64)
    rows = np.nan_to_num(rows, posinf=0, neginf=0)
    return np.stack([rows[:, i::_SUMS].sum(axis=1) for i in range(min(_SUMS, rows.shape[1]))], 1)


def _has_sums(record: Record, sums: Any) -> bool:
    shapes = [[len(row) for row in rows] for rows in (sums, record.probe_sums)]
    is_matrix = shapes[0] == shapes[1] and len(set(shapes[0])) == 1
    return is_matrix and nearly_equal(np.array(sums), np.array(record.probe_sums))


def _difference(record: Record, found: dict[str, Any]) -> str:
    if record.files and "files" in found:
        changed = sorted(name for name, _ in record.files.items() ^ found["files"].items())
        if changed:
            weights = (name for name in changed if name.endswith(".safetensors"))
            return f"{next(weights, changed[0])} differs in {found['name']}"
    given, stored = found.get("version", ""), record.version
    if found["name"] == record.name and given != stored:
        return f"its version is {given!r}, not {stored!r}"
    return f"it is {found['name']!r}"


def _another(record: Record, difference: str) -> RpbError:
    return RpbError(
        f"This is not the feature map that the run was certified with, {record.name!r} "
        f"({difference}): supply that one, or train a new run."
    )


def content_keys(x: Raw) -> list[bytes]:
    """A SHA-256 for each example, which depends on that example alone."""
    if isinstance(x, Pictures):
        return x.digests
    if isinstance(x, list):
        return [hashlib.sha256(text.encode("utf-8", "surrogatepass")).digest() for text in x]
    layout = f"{x.dtype.str}{x.shape[1:]}".encode()
    return [hashlib.sha256(layout + row.tobytes()).digest() for row in x]


def _given_probes(probe: Any, kind: str) -> Raw:
    """The user's own probe inputs, which must be of this kind."""
    probes: Raw | None = as_pictures(probe)
    if isinstance(probe, list | tuple) and all(isinstance(item, str) for item in probe):
        probes = list(probe)
    elif hasattr(probe, "__array__") and np.ndim(probe):
        probes = np.asarray(probe)
    if probes is None or kind_of_raw(probes) != kind or len(probes) < 2:
        form = "an array with two or more rows" if kind == "arrays" else f"a list of some {kind}"
        raise RpbError(f"A feature map's probe must be like its inputs: give {form}.")
    return probes


def _made_up_probes(kind: str, shape: Sequence[int] = (), dtype: str = "") -> Raw:
    """Made-up inputs, the same on every machine. Arrays need one example's shape and dtype."""
    if kind == "texts":
        return list(_PROBE_TEXTS)
    if kind == "pictures":
        from PIL import Image

        sizes = ((6, 6), (8, 5), (7, 12), (16, 16))
        patches = (Image.fromarray(_noise((*size, 3), "uint8")) for size in sizes)
        nearest = Image.Resampling.NEAREST
        return Pictures(tuple(p.resize((16 * p.width, 16 * p.height), nearest) for p in patches))
    return _noise((4, *shape), dtype)


def _noise(shape: tuple[int, ...], dtype: str) -> np.ndarray:
    """Values that most functions take: any byte, integers 0 and 1, or floats within (0, 1)."""
    # NumPy keeps the raw stream the same in every version.
    values = (np.random.PCG64(0).random_raw(int(np.prod(shape))) >> 56).reshape(shape)
    if np.dtype(dtype).kind == "f":
        return ((values + 1) / 257).astype(dtype)
    return (values if dtype == "uint8" else values % 2).astype(dtype)
