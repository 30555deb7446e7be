"""Rows to try an export on: made-up ones that reach every branch of the encoder, and the user's."""

import collections
import re
import unicodedata
from collections.abc import Iterator

import numpy as np

from rpb_jax.data import Encoder
from rpb_jax.data.encoding.arrays import ArrayEncoding, MatrixEncoding
from rpb_jax.data.encoding.categories import CategoricalFeature, folded
from rpb_jax.data.encoding.dates import SECONDS_A_DAY, DateFeature
from rpb_jax.data.encoding.numbers import BinnedFeature, NumericFeature
from rpb_jax.data.encoding.tables import TableEncoding
from rpb_jax.data.inputs import Inputs
from rpb_jax.data.table import Table
from rpb_jax.exporting.encoding import used_features

_ROWS, _NUMBERS = 1000, 2**21

# A graph's inputs: by a column's key, or under "x".
Feeds = dict[str, np.ndarray]


def made_up(encoder: Encoder) -> Inputs:
    """Rows with gaps, unknown categories, far values, and values on the edges of bins."""
    encoding, generator = encoder._encoding, np.random.default_rng(0)
    n = max(16, min(_ROWS, _NUMBERS // int(np.prod(encoding.shape))))
    if isinstance(encoding, MatrixEncoding):
        return np.column_stack([_numbers(generator, each, n) for each in encoding.features])
    if isinstance(encoding, ArrayEncoding):
        return _array(generator, encoding, n)
    assert isinstance(encoding, TableEncoding)
    columns = {}
    for feature in encoding.features:
        if isinstance(feature, CategoricalFeature):
            known = generator.choice(np.array([*feature.categories, ""], object), n)
            others = ["", "no such category", *_other_spellings(feature, known[:20])]
            columns[feature.name] = _mixed(generator, known, others)
        elif isinstance(feature, DateFeature):
            days = generator.normal(feature.mean, 2 * feature.scale, n).clip(-100_000, 100_000)
            seconds = _mixed(generator, np.round(days * SECONDS_A_DAY), [np.nan])
            columns[feature.name] = seconds.astype("datetime64[s]")
        elif isinstance(feature, NumericFeature):
            columns[feature.name] = _numbers(generator, feature, n)
    # Random values would seldom meet in a cell of a label statistic.
    features = {feature.name: feature for feature in encoding.features}
    for statistic in encoding.statistics:
        rows, cells = (
            generator.integers(size, size=n // 4) for size in (n, len(statistic.cells[0]))
        )
        for name, codes, slots in zip(
            statistic.columns, statistic.codes, statistic.cells, strict=True
        ):
            values = (
                [*getattr(features[name], "categories", ()), ""]
                if codes is None
                else [*codes, np.nan]
            )
            columns[name][rows] = [values[slots[cell]] for cell in cells]
    return encoder.read(columns)


def feeds_of(encoder: Encoder, x: Inputs) -> Feeds:
    """Rows that an encoder has read, as a program that serves the graph would hand them over."""
    encoding = encoder._encoding
    if not isinstance(encoding, TableEncoding):
        shape = (
            (len(encoding.features),) if isinstance(encoding, MatrixEncoding) else encoding.shape
        )
        return {"x": np.asarray(x).reshape(-1, *shape)}
    assert isinstance(x, Table)
    entries = dict(zip(encoder.columns or (), encoding.checked(x, "x").columns, strict=True))
    return {f.name: f.served(x.columns[f.name], entries[f.name]) for f in used_features(encoding)}


def _other_spellings(feature: CategoricalFeature, texts: np.ndarray) -> Iterator[str]:
    times = collections.Counter(map(folded, feature.categories))
    for text in map(folded, texts):
        # Numerals are compared by value, and the graph is right to fail on an ambiguous text.
        if times[text] == 1 and not re.search(r"\d", text):
            yield unicodedata.normalize("NFD", text.upper())
            yield f"\t{text} ".replace(" ", "\xa0 ")


def _mixed(generator: np.random.Generator, usual: np.ndarray, special: list) -> np.ndarray:
    others = generator.choice(np.array(special, usual.dtype), len(usual))
    return np.where(generator.random(len(usual)) < 0.2, others, usual)


def _numbers(generator: np.random.Generator, feature: NumericFeature, n: int) -> np.ndarray:
    numbers = generator.normal(feature.mean, feature.scale, n)
    if isinstance(feature, BinnedFeature):
        edges = generator.choice([*feature.edges, *feature.spikes], n)
        numbers = np.where(generator.random(n) < 0.5, edges, numbers)
    far = feature.mean + feature.scale * np.array([-20, 20])
    return _mixed(generator, numbers, [np.nan, np.nan, 0, *far]).clip(-1e38, 1e38)


def _array(generator: np.random.Generator, encoding: ArrayEncoding, n: int) -> np.ndarray:
    shape = (n, *encoding.shape)
    if encoding.kind in ("pixels", "integers"):
        return generator.integers(256 if encoding.kind == "pixels" else 2, size=shape)
    if encoding.kind == "floats":
        return generator.normal(size=shape) * (encoding.white or 1)
    numbers = generator.normal(encoding.mean, 3 * np.array(encoding.scale), shape)
    return np.where(generator.random(shape) < 0.05, np.nan, numbers)
