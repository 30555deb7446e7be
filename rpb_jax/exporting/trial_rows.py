"""Rows to try an export on: made-up ones that reach every branch of the encoder, and the user's."""

import collections
import re
import unicodedata
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from rpb_jax.data import Encoder
from rpb_jax.data.encoding.arrays import ArrayEncoding, MatrixEncoding
from rpb_jax.data.encoding.categories import CategoricalFeature, fold_category
from rpb_jax.data.encoding.dates import SECONDS_A_DAY, DateFeature
from rpb_jax.data.encoding.numbers import BinnedFeature, NumericFeature
from rpb_jax.data.encoding.tables import TableEncoding
from rpb_jax.data.inputs import Inputs
from rpb_jax.data.table import Table
from rpb_jax.exporting.encoding import list_used_features

# Wide inputs get fewer rows, to keep the count of all their numbers down.
_MOST_MADE_UP_ROWS = 1000
_FEWEST_MADE_UP_ROWS = 16
_MOST_MADE_UP_NUMBERS = 2**21
_SHARE_OF_ODD_CELLS = 0.2
_CATEGORIES_RESPELLED = 20
_FARTHEST_DAY = 100_000
_WITHIN_FLOAT32 = 1e38

# A graph's inputs: by a column's key, or under "x".
Feeds = dict[str, np.ndarray]


def make_up_rows(encoder: Encoder) -> Inputs:
    """Random inputs with missing values, unknown categories, far values and edges of bins.

    They are the same at every call.
    """
    encoding = encoder._encoding
    generator = np.random.default_rng(0)
    affordable = _MOST_MADE_UP_NUMBERS // int(np.prod(encoding.shape))
    n = max(_FEWEST_MADE_UP_ROWS, min(_MOST_MADE_UP_ROWS, affordable))
    if isinstance(encoding, MatrixEncoding):
        return np.column_stack([_make_up_numbers(generator, each, n) for each in encoding.features])
    if isinstance(encoding, ArrayEncoding):
        return _make_up_array(generator, encoding, n)
    assert isinstance(encoding, TableEncoding)
    columns = {}
    for feature in encoding.features:
        if isinstance(feature, CategoricalFeature):
            columns[feature.name] = _make_up_categories(generator, feature, n)
        elif isinstance(feature, DateFeature):
            columns[feature.name] = _make_up_dates(generator, feature, n)
        elif isinstance(feature, NumericFeature):
            columns[feature.name] = _make_up_numbers(generator, feature, n)
    _plant_known_combinations(generator, encoding, columns, n)
    return encoder.read(columns)


def make_feeds(encoder: Encoder, x: Inputs) -> Feeds:
    """Turns rows that an encoder has read into what a server would hand to the ONNX file."""
    encoding = encoder._encoding
    if isinstance(encoding, MatrixEncoding):
        return {"x": np.asarray(x).reshape(-1, len(encoding.features))}
    if not isinstance(encoding, TableEncoding):
        return {"x": np.asarray(x).reshape(-1, *encoding.shape)}
    assert isinstance(x, Table)
    entries = dict(zip(encoder.columns or (), encoding.validate(x, "x").columns, strict=True))
    return {
        feature.name: feature.convert_for_export(x.columns[feature.name], entries[feature.name])
        for feature in list_used_features(encoding)
    }


def _plant_known_combinations(
    generator: np.random.Generator, encoding: TableEncoding, columns: Feeds, n: int
) -> None:
    """Overwrites a quarter of the `n` rows with values that each label statistic has stored.

    Random values of two columns would seldom form a pair that it knows.
    """
    features = {feature.name: feature for feature in encoding.features}
    for statistic in encoding.statistics:
        rows = generator.integers(n, size=n // 4)
        cells = generator.integers(len(statistic.cells[0]), size=n // 4)
        by_column = zip(statistic.columns, statistic.codes, statistic.cells, strict=True)
        for name, codes, slots in by_column:
            # By slot. The last slot is that of a missing value.
            values: list[str | float]
            if codes is None:
                values = [*getattr(features[name], "categories", ()), ""]
            else:
                values = [*codes, np.nan]
            columns[name][rows] = [values[slots[cell]] for cell in cells]


def _make_up_categories(
    generator: np.random.Generator, feature: CategoricalFeature, n: int
) -> np.ndarray:
    """Draws n cells for a column: known categories, other spellings, unknown and empty ones."""
    known = generator.choice(np.array([*feature.categories, ""], object), n)
    respelled = _respell_categories(feature, known[:_CATEGORIES_RESPELLED])
    return _mix_in_odd_cells(generator, known, ["", "no such category", *respelled])


def _respell_categories(feature: CategoricalFeature, texts: Iterable[str]) -> Iterator[str]:
    """Other spellings of these categories: in capitals with separate accents, and with spaces."""
    categories_spelled_so = collections.Counter(map(fold_category, feature.categories))
    for text in map(fold_category, texts):
        # Numerals are compared by value, and the graph is right to fail on an ambiguous text.
        if categories_spelled_so[text] == 1 and not re.search(r"\d", text):
            yield unicodedata.normalize("NFD", text.upper())
            yield f"\t{text} ".replace(" ", "\xa0 ")


def _make_up_dates(generator: np.random.Generator, feature: DateFeature, n: int) -> np.ndarray:
    """Draws n dates around those of training, some of which are missing."""
    days = generator.normal(feature.mean, 2 * feature.scale, n).clip(-_FARTHEST_DAY, _FARTHEST_DAY)
    seconds = _mix_in_odd_cells(generator, np.round(days * SECONDS_A_DAY), [np.nan])
    return seconds.astype("datetime64[s]")


def _make_up_numbers(generator: np.random.Generator, feature: NumericFeature, n: int) -> np.ndarray:
    """Draws n numbers for a column: usual ones, edges of bins, far ones, zeros and NaN."""
    numbers = generator.normal(feature.mean, feature.scale, n)
    if isinstance(feature, BinnedFeature):
        edges = generator.choice([*feature.edges, *feature.spikes], n)
        numbers = np.where(generator.random(n) < 0.5, edges, numbers)
    far_values = feature.mean + feature.scale * np.array([-20, 20])
    numbers = _mix_in_odd_cells(generator, numbers, [np.nan, np.nan, 0, *far_values])
    return numbers.clip(-_WITHIN_FLOAT32, _WITHIN_FLOAT32)


def _mix_in_odd_cells(
    generator: np.random.Generator, usual: np.ndarray, odd_values: Sequence[str | float]
) -> np.ndarray:
    """Replaces a random part of the cells by random ones of `odd_values`."""
    odd = generator.choice(np.array(odd_values, usual.dtype), len(usual))
    return np.where(generator.random(len(usual)) < _SHARE_OF_ODD_CELLS, odd, usual)


def _make_up_array(generator: np.random.Generator, encoding: ArrayEncoding, n: int) -> np.ndarray:
    """Draws n examples of the encoding's shape, with values of the kind that it expects."""
    shape = (n, *encoding.shape)
    if encoding.kind == "pixels":
        return generator.integers(256, size=shape)
    if encoding.kind == "integers":
        return generator.integers(2, size=shape)
    if encoding.kind == "floats":
        return generator.normal(size=shape) * (encoding.white or 1)
    numbers = generator.normal(encoding.mean, 3 * np.array(encoding.scale), shape)
    is_missing = generator.random(shape) < 0.05
    return np.where(is_missing, np.nan, numbers)
