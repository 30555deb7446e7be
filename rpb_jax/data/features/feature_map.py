"""A fixed function in front of the model, and what it takes: arrays, pictures or texts."""

import contextlib
import hashlib
import json
import types
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, Literal, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from rpb_jax.base.errors import RpbError
from rpb_jax.data.messages import quote, shorten_error
from rpb_jax.data.pictures import Pictures

if TYPE_CHECKING:
    from PIL.Image import Image

# Far above float32's rounding, since other libraries may multiply matrices with fewer digits.
_FEATURE_TOLERANCE = 5e-3

RawInputs = np.ndarray | Pictures | list[str]
RawKind = Literal["arrays", "pictures", "texts"]
# What a feature map's function is given at once.
RawBatch: TypeAlias = "np.ndarray | list[Image] | list[str]"


class FeatureMap:
    """A fixed function of raw inputs. The model is trained and certified on its outputs.

    It is computed once for each example and cached on disk. It must not have been fitted on, or
    chosen by looking at, the examples that it is certified with.

    A run never stores the function. It records its name, its version and its outputs for a few
    probe inputs, and later refuses one that differs. Probes miss a change that touches only rare
    inputs, so raise `version` with every change. An input's features must not depend on its batch
    or on chance, which is tested on a few inputs.

    The cache is the folder `features` under $RPB_CACHE_DIR, by default ~/.cache/rpb_jax, and may be
    deleted at any time. Each use computes a few examples again, and discards the cache if they
    differ. Features reveal much about the examples, so guard them like the data.

    Args:
      function: Takes a batch of raw inputs: an array with one example a row, a list of Pillow
        images in RGB, or a list of texts. Returns an array with one row for each, which depends
        on that input alone.
      name: What the run calls it; by default the function's own name.
      version: Change it whenever the function changes. Most changes are noticed without it, by
        the function's outputs for a few probe inputs.
      probe: Two or more raw inputs to use as those probes, if the function cannot take made-up
        ones: an array, or a list of texts, paths or Pillow images.
      batch_size: The most inputs that it is given at once.
    """

    # "function" for a user's own. The subclasses have their own kinds.
    kind = "function"
    is_cached = True
    # This many cached examples are computed again each time, to see whether the cache is stale.
    n_rechecked = 32
    # Whether arrays of bytes are pictures to it, of whatever size.
    takes_pictures = False

    def __init__(
        self,
        function: Callable[[Any], Any],
        *,
        name: str | None = None,
        version: str | int = "",
        probe: ArrayLike | Sequence[object] | None = None,
        batch_size: int = 64,
    ) -> None:
        if not callable(function):
            raise RpbError(
                f"A feature map is a function of a batch of inputs, not {quote(function)}: for a "
                "pretrained model, give its name as backbone."
            )
        if not isinstance(batch_size, int) or batch_size < 1:
            raise RpbError(f"batch_size must be a whole number from 1 up, not {quote(batch_size)}.")
        self._function = function
        self.name = str(name or getattr(function, "__name__", type(function).__name__))
        self.version = str(version)
        self.probe = probe
        self.batch_size = batch_size

    def __repr__(self) -> str:
        return f"<FeatureMap {self.name!r}>"

    def __call__(self, batch: RawBatch) -> np.ndarray:
        """Computes the features of one batch, without the cache.

        Returns:
          A row for each input. Bytes stay uint8, other integers are int32, and the rest is float32.
        """
        try:
            with self._force_full_precision():
                result = self._function(batch)
            features = np.asarray(result.toarray() if hasattr(result, "toarray") else result)
            if features.dtype.name == "bfloat16":
                features = features.astype(np.float32)
        except RpbError:
            raise
        except Exception as error:
            raise RpbError(
                f"The feature map {self.name!r} failed on a batch of {len(batch)} "
                f"({type(error).__name__}: {shorten_error(error)}): it must take any number of raw "
                "inputs and return an array."
            ) from error
        if features.dtype.kind not in "biuf" or features.shape[:1] != (len(batch),):
            raise RpbError(
                f"The feature map {self.name!r} returned {features.dtype} of shape "
                f"{features.shape} for {len(batch)} inputs: return a row of numbers for each."
            )
        if features.size == 0:
            raise RpbError(f"The feature map {self.name!r} returned empty rows: return numbers.")
        if features.ndim == 1:
            features = features[:, None]
        return self._cast_features(features)

    def _cast_features(self, features: np.ndarray) -> np.ndarray:
        """Keeps uint8, and casts other integers to int32 if they fit, and the rest to float32."""
        if features.dtype == np.uint8:
            return features
        if features.dtype.kind in "iu":
            if not np.array_equal(features.astype(np.int32), features):
                raise RpbError(
                    f"The feature map {self.name!r} returned integers over 32 bits: use floats."
                )
            return features.astype(np.int32)
        with np.errstate(over="ignore"):
            return features.astype(np.float32)

    def _force_full_precision(self) -> contextlib.AbstractContextManager[object]:
        """Makes a context in which a user's JAX code multiplies with all of float32's digits."""
        if self.kind != "function":
            return contextlib.nullcontext()
        import jax  # Not above: reading data must not wait for it.

        return jax.default_matmul_precision("highest")

    @property
    def fingerprint(self) -> str:
        """A SHA-256 of what is known about it without calling it."""
        return hashlib.sha256(json.dumps(self.identity(), sort_keys=True).encode()).hexdigest()

    def identity(self) -> dict[str, Any]:
        """Returns what the fingerprint covers. It must be the same on every machine."""
        return {"kind": self.kind, "name": self.name, "version": self.version}

    def _as_in_format_2(self) -> "FeatureMap":
        """Returns the map as runs of format 2 computed it. A user's function has not changed."""
        return self

    def describe(self) -> dict[str, Any]:
        """Returns what a run records about it."""
        return {"name": self.name, **self.identity(), "fingerprint": self.fingerprint}

    def cache_name(self, probe_outputs: np.ndarray) -> str:
        """Makes a name that changes with the function's code, and with any bit of its outputs.

        `probe_outputs` are its features for the few fixed inputs by which it is recognised.
        """
        digest = hashlib.sha256(self.fingerprint.encode() + probe_outputs.tobytes())
        digest.update(_format_bytecode(getattr(self._function, "__code__", None)).encode())
        return digest.hexdigest()

    def check_rows_alone(self, x: RawInputs, rows: np.ndarray, features: np.ndarray) -> None:
        """Refuses a function that gives these rows other features alone than in a batch.

        `features` are those that it gave `rows` of `x` in a batch.
        """
        alone = [self(take_raw_batch(x, [row])) for row in rows]
        same_shape = all(single.shape[1:] == features.shape[1:] for single in alone)
        if not same_shape or not are_nearly_equal(np.concatenate(alone), features):
            raise RpbError(
                f"The feature map {self.name!r} gives an input other features alone than in a "
                "batch, so it is no fixed function: switch off dropout, random crops, batch "
                "statistics and padding that is not masked."
            )


def as_feature_map(given: Any) -> FeatureMap:
    """Wraps a plain function in a `FeatureMap`. One that is such already is returned as it is."""
    return given if isinstance(given, FeatureMap) else FeatureMap(given)


def are_nearly_equal(first: np.ndarray, second: np.ndarray) -> bool:
    """Whether the features of the same few examples differ by no more than rounding."""
    if first.shape != second.shape:
        return False
    first = first.reshape(len(first), -1).astype(np.float64)
    second = second.reshape(len(second), -1).astype(np.float64)
    # Each feature is judged by its own size, but one that is nearly zero by the typical size.
    sizes = np.abs(np.nan_to_num(second, posinf=0, neginf=0)).max(axis=0)
    typical_size = np.median(sizes[sizes > 0]) if sizes.any() else 0.0
    allowed = _FEATURE_TOLERANCE * np.maximum(sizes, typical_size)
    return bool(np.isclose(first, second, rtol=0, atol=allowed, equal_nan=True).all())


def get_raw_kind(x: RawInputs) -> RawKind:
    if isinstance(x, np.ndarray):
        return "arrays"
    return "pictures" if isinstance(x, Pictures) else "texts"


def take_raw_batch(x: RawInputs, rows: Sequence[int] | np.ndarray) -> RawBatch:
    """Takes rows as a feature map gets them: a new array, or a list of RGB images or of texts."""
    if isinstance(x, np.ndarray):
        return np.array(x[np.asarray(rows)])
    if isinstance(x, Pictures):
        return [x.open(row) for row in rows]
    return [x[row] for row in rows]


def _format_bytecode(code: object) -> str:
    """Writes compiled code, or one of its constants, as a text that is the same in every process.

    So it has no file, line numbers or addresses, and a set's items are sorted.
    """
    if isinstance(code, types.CodeType):
        constants = [_format_bytecode(constant) for constant in code.co_consts]
        return repr((code.co_code, code.co_names, constants))
    if isinstance(code, frozenset):
        return repr(sorted(map(repr, code)))
    return repr(code)
