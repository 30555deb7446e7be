"""A fixed function in front of the model, and what it takes: arrays, pictures or texts."""

import contextlib
import hashlib
import json
import types
from collections.abc import Callable, Sequence
from typing import Any, Literal

import numpy as np

from rpb_jax.base.errors import RpbError
from rpb_jax.data.messages import first_line, quote
from rpb_jax.data.pictures import Pictures

# Far above float32's rounding, since other libraries may multiply matrices with fewer digits.
_TOLERANCE = 5e-3

Raw = np.ndarray | Pictures | list[str]


class FeatureMap:
    """A fixed function of raw inputs. The model is trained and certified on its outputs.

    It is computed once for each example and cached on disk. It must not have been fitted on, or
    chosen by looking at, the examples that it is certified with.

    Args:
      function: Takes a batch of raw inputs: an array with one example a row, a list of Pillow
        images in RGB, or a list of texts. Returns an array with one row for each, which depends
        on that input alone.
      name: What the run calls it; by default the function's own name.
      version: Change it whenever the function changes. Most changes are noticed without it, by
        the function's outputs for a few probe inputs.
      probe: A few raw inputs to use as those probes, if the function cannot take made-up ones.
      batch_size: The most inputs that it is given at once.
    """

    kind = "function"
    is_cached = True
    # So many cached examples are computed again each time, to see whether the cache is stale.
    n_rechecked = 32
    # Whether arrays of bytes are pictures to it, of whatever size.
    takes_pictures = False

    def __init__(
        self,
        function: Callable[[Any], Any],
        *,
        name: str | None = None,
        version: str | int = "",
        probe: Any = None,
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

    def __call__(self, batch: Any) -> np.ndarray:
        """The features of one batch, uncached. Bytes stay uint8; the rest is int32 or float32."""
        try:
            with self._full_precision():
                result = self._function(batch)
            features = np.asarray(result.toarray() if hasattr(result, "toarray") else result)
            if features.dtype.name == "bfloat16":
                features = features.astype(np.float32)
        except RpbError:
            raise
        except Exception as error:
            raise RpbError(
                f"The feature map {self.name!r} failed on a batch of {len(batch)} "
                f"({type(error).__name__}: {first_line(error)}): it must take any number of raw "
                "inputs and return an array."
            ) from error
        if features.dtype.kind not in "biuf" or features.shape[:1] != (len(batch),):
            raise RpbError(
                f"The feature map {self.name!r} returned {features.dtype} of shape "
                f"{features.shape} for {len(batch)} inputs: return a row of numbers for each."
            )
        if features.size == 0:
            raise RpbError(f"The feature map {self.name!r} returned empty rows: return numbers.")
        features = features[:, None] if features.ndim == 1 else features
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

    def _full_precision(self) -> contextlib.AbstractContextManager[Any]:
        """Keeps a user's JAX code from multiplying with fewer digits, as accelerators would."""
        if self.kind != "function":
            return contextlib.nullcontext()
        import jax  # Not above: reading data must not wait for it.

        return jax.default_matmul_precision("highest")

    @property
    def fingerprint(self) -> str:
        """A SHA-256 of what is known about it without calling it."""
        return hashlib.sha256(json.dumps(self.identity(), sort_keys=True).encode()).hexdigest()

    def identity(self) -> dict[str, Any]:
        """What the fingerprint covers. It must be the same on every machine."""
        return {"kind": self.kind, "name": self.name, "version": self.version}

    def _as_in_format_2(self) -> "FeatureMap":
        """The map as runs of format 2 computed it. Only this package's own maps have changed."""
        return self

    def describe(self) -> dict[str, Any]:
        """What a run records about it."""
        return {"name": self.name, **self.identity(), "fingerprint": self.fingerprint}

    def cache_name(self, probe_outputs: np.ndarray) -> str:
        """A name that changes with the function's code, and with any bit of its probe outputs."""
        digest = hashlib.sha256(self.fingerprint.encode() + probe_outputs.tobytes())
        digest.update(_instructions(getattr(self._function, "__code__", None)).encode())
        return digest.hexdigest()

    def check_rows_alone(self, x: Raw, rows: np.ndarray, features: np.ndarray) -> None:
        """Refuses a function that gives these rows other features when each comes alone."""
        alone = [self(batch_of(x, [row])) for row in rows]
        same_shape = all(single.shape[1:] == features.shape[1:] for single in alone)
        if not same_shape or not nearly_equal(np.concatenate(alone), features):
            raise RpbError(
                f"The feature map {self.name!r} gives an input other features alone than in a "
                "batch, so it is no fixed function: switch off dropout, random crops, batch "
                "statistics and padding that is not masked."
            )


def as_feature_map(given: Any) -> FeatureMap:
    """A plain function as a `FeatureMap`, which stays as it is."""
    return given if isinstance(given, FeatureMap) else FeatureMap(given)


def nearly_equal(first: np.ndarray, second: np.ndarray) -> bool:
    """Whether the features of the same few examples differ by no more than rounding."""
    if first.shape != second.shape:
        return False
    first, second = (x.reshape(len(x), -1).astype(np.float64) for x in (first, second))
    # Each feature is judged by its own size, but one that is nearly zero by the typical size.
    sizes = np.abs(np.nan_to_num(second, posinf=0, neginf=0)).max(axis=0)
    typical = np.median(sizes[sizes > 0]) if sizes.any() else 0.0
    allowed = _TOLERANCE * np.maximum(sizes, typical)
    return bool(np.isclose(first, second, rtol=0, atol=allowed, equal_nan=True).all())


def _instructions(code: object) -> str:
    """Compiled code as text, without its file, line numbers and addresses."""
    if not isinstance(code, types.CodeType):
        return repr(sorted(map(repr, code)) if isinstance(code, frozenset) else code)
    return repr((code.co_code, code.co_names, [_instructions(c) for c in code.co_consts]))


def kind_of_raw(x: Raw) -> Literal["arrays", "pictures", "texts"]:
    if isinstance(x, np.ndarray):
        return "arrays"
    return "pictures" if isinstance(x, Pictures) else "texts"


def batch_of(x: Raw, rows: Sequence[int] | np.ndarray) -> Any:
    """Some rows as a function gets them: a new array, or a list of RGB images or of texts."""
    if isinstance(x, np.ndarray):
        return np.array(x[np.asarray(rows)])
    return [x.open(row) if isinstance(x, Pictures) else x[row] for row in rows]
