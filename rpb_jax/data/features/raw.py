"""The three kinds of raw inputs that a feature map is given: arrays, pictures and texts."""

import hashlib
from collections.abc import Sequence
from typing import Any, Literal

import numpy as np

from rpb_jax.data.pictures import Pictures, as_pictures
from rpb_jax.errors import RpbError

Raw = np.ndarray | Pictures | list[str]

# Stored runs hold their feature map's outputs for these, so they cannot change.
_PROBE_TEXTS = (
    "Hello.",
    "I did not like it at all: the service was slow, and my order never arrived!",
    "How much does a transfer of $1,250.50 to Zürich cost? See https://example.org/FAQ #help",
    "The new study, published on 3 May, found that children who sleep well are happy and good "
    "at school. Very GOOD news, thank you :)",
)


def kind_of(x: Raw) -> Literal["arrays", "pictures", "texts"]:
    if isinstance(x, np.ndarray):
        return "arrays"
    return "pictures" if isinstance(x, Pictures) else "texts"


def description(x: object) -> str:
    """Inputs of any kind in a few words, for a message."""
    if isinstance(x, np.ndarray):
        return f"{x.dtype} of shape {x.shape}"
    return "a list of pictures" if isinstance(x, Pictures) else "a table or text"


def batch_of(x: Raw, rows: Sequence[int] | np.ndarray) -> Any:
    """Some rows as a function gets them: a new array, or a list of RGB images or of texts."""
    if isinstance(x, np.ndarray):
        return np.array(x[np.asarray(rows)])
    return [x.open(row) if isinstance(x, Pictures) else x[row] for row in rows]


def content_keys(x: Raw) -> list[bytes]:
    """A SHA-256 for each example, which depends on that example alone."""
    if isinstance(x, Pictures):
        return x.digests
    if isinstance(x, list):
        return [hashlib.sha256(text.encode("utf-8", "surrogatepass")).digest() for text in x]
    layout = f"{x.dtype.str}{x.shape[1:]}".encode()
    return [hashlib.sha256(layout + row.tobytes()).digest() for row in x]


def given_probes(probe: Any, kind: str) -> Raw:
    """The user's own probe inputs, which must be of this kind."""
    probes: Raw | None = as_pictures(probe)
    if isinstance(probe, list | tuple) and all(isinstance(item, str) for item in probe):
        probes = list(probe)
    elif hasattr(probe, "__array__") and np.ndim(probe):
        probes = np.asarray(probe)
    if probes is None or kind_of(probes) != kind or len(probes) < 2:
        form = "an array with two or more rows" if kind == "arrays" else f"a list of some {kind}"
        raise RpbError(f"A feature map's probe must be like its inputs: give {form}.")
    return probes


def made_up_probes(kind: str, shape: Sequence[int] = (), dtype: str = "") -> Raw:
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
