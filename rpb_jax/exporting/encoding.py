"""An encoder as ONNX nodes: from numbers, strings and seconds to the inputs of the network."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from rpb_jax.data import Encoder
from rpb_jax.data.encoding.arrays import BRIGHT, BRIGHT_SHARE, ArrayEncoding, MatrixEncoding
from rpb_jax.data.encoding.dates import SECONDS_A_DAY, DateFeature
from rpb_jax.data.encoding.feature import Feature
from rpb_jax.data.encoding.label_statistics import PAIR, LabelStatistic
from rpb_jax.data.encoding.numbers import CLIP, BinnedFeature, NumericFeature
from rpb_jax.data.encoding.tables import TableEncoding
from rpb_jax.data.spelling import marked_numbers
from rpb_jax.exporting.categories import add_slots
from rpb_jax.exporting.graph import Graph, integers


def used_features(encoding: TableEncoding) -> list[Feature]:
    """Those of the columns that the network sees."""
    in_statistics = {name for each in encoding.statistics for name in each.columns}
    return [each for each in encoding.features if each.width or each.name in in_statistics]


def add_encoder(graph: Graph, encoder: Encoder, names: Mapping[str, str]) -> tuple[str, list[dict]]:
    """The network's inputs, and a description of the graph's. `names` has those of the columns."""
    encoding = encoder._encoding
    if isinstance(encoding, TableEncoding):
        return _table(graph, encoder, encoding, names)
    if isinstance(encoding, MatrixEncoding):
        shape: tuple[int, ...] = (len(encoding.features),)
        parts = _numbers(graph, graph.input("x", np.float64, shape), encoding.features)
        encoded = _in_order(graph, parts, [(f.name, f.width) for f in encoding.features])
    else:
        assert isinstance(encoding, ArrayEncoding)
        encoded = _array(graph, graph.input("x", np.float64, shape := encoding.shape), encoding)
    return encoded, [{"name": "x", "kind": "numbers", "shape": list(shape)}]


class _Part(NamedTuple):
    """Doubles of shape (rows, inputs), and for each input its feature and its place in that."""

    value: str
    places: list[tuple[Any, int]]


def _array(graph: Graph, x: str, encoding: ArrayEncoding) -> str:
    mean, scale = np.array(encoding.mean), np.array(encoding.scale)
    if white := encoding.pixel_range:
        message = f"x has pixels on another scale than the model's, which is from 0 to {white}"
        x = graph.unless(_is_on_another_scale(graph, x, white), message, x, np.float64)
    if encoding.kind == "pixels":
        x = graph("Div", graph("Sub", x, mean), scale)
    elif encoding.kind == "standardized":
        x = _standardized(graph, x, mean, scale)
    return graph.cast(x, encoding.dtype)


def _is_on_another_scale(graph: Graph, pixels: str, white: int) -> str:
    """The encoder's own test, on all rows together."""

    def share(condition: str) -> str:
        return graph("ReduceMean", graph.cast(condition, np.float64), keepdims=0)

    if white == 1:
        bright = share(graph("Greater", pixels, np.float64(BRIGHT)))
        return graph("Greater", bright, np.float64(BRIGHT_SHARE))
    bright = share(graph("Greater", graph("Abs", pixels), np.float64(BRIGHT)))
    fractional = share(graph("Less", graph("Floor", pixels), pixels))
    return graph("And", graph("Equal", bright, np.float64(0)), graph("Less", bright, fractional))


def _table(
    graph: Graph, encoder: Encoder, encoding: TableEncoding, names: Mapping[str, str]
) -> tuple[str, list[dict]]:
    features, entries, described, parts = used_features(encoding), {}, [], []
    for feature in features:
        name = names.get(feature.name, feature.name)
        entries[feature.name], own, more = _COLUMNS[feature.kind](graph, name, encoder, feature)
        parts += own
        described.append({"name": name, "kind": feature.kind} | more)
    if numeric := [feature for feature in features if isinstance(feature, NumericFeature)]:
        block = graph("Concat", *(graph.reshape(entries[f.name], [1]) for f in numeric), axis=1)
        parts += _numbers(graph, block, numeric)
    widths: list[tuple[Any, int]] = [(feature.name, feature.width) for feature in features]
    for index, statistic in enumerate(encoding.statistics):
        parts.append(_whole(_statistic(graph, statistic, entries), index, statistic.width))
        widths.append((index, statistic.width))
    return _in_order(graph, parts, widths), described


# For the input of some name: its entries, the parts that they give, and more for its description.
_Nodes = tuple[str, list[_Part], dict[str, Any]]


def _of_categories(graph: Graph, name: str, encoder: Encoder, feature: Any) -> _Nodes:
    slots = add_slots(graph, name, encoder, feature)
    is_each = graph("Equal", graph.reshape(slots, [1]), feature.indicators.astype(np.int64))
    part = _whole(graph.cast(is_each, np.float64), feature.name, feature.width)
    return slots, [part], {"values": feature.categories}


def _of_dates(graph: Graph, name: str, encoder: Encoder, feature: Any) -> _Nodes:
    days = graph("Div", graph.input(name, np.float64), np.float64(SECONDS_A_DAY))
    return days, [_dates(graph, graph.reshape(days, [1]), feature)], {}


def _of_numbers(graph: Graph, name: str, encoder: Any, feature: Any) -> _Nodes:
    """Without parts: `_numbers` makes those of all such columns together."""
    numbers = graph.input(name, np.float64)
    for marker in marked_numbers(encoder._encoding.missing or ()):
        is_missing = graph("Equal", numbers, np.float64(marker))
        numbers = graph("Where", is_missing, np.float64("nan"), numbers)
    return numbers, [], {}


_COLUMNS = {"categories": _of_categories, "dates": _of_dates, "numbers": _of_numbers}


def _whole(value: str, feature: Any, width: int) -> _Part:
    return _Part(value, [(feature, place) for place in range(width)])


def _in_order(graph: Graph, parts: Sequence[_Part], widths: Sequence[tuple[Any, int]]) -> str:
    """The parts side by side as float32, in the order of the features that have these widths."""
    parts = [part for part in parts if part.places]
    found = {place: i for i, place in enumerate(p for part in parts for p in part.places)}
    order = [found[feature, place] for feature, width in widths for place in range(width)]
    side_by_side = graph.cast(graph("Concat", *(part.value for part in parts), axis=1), np.float32)
    return graph("Gather", side_by_side, integers(*order), axis=1)


def _standardized(graph: Graph, x: str, mean: Any, scale: Any) -> str:
    scores = graph("Div", graph("Sub", x, np.float64(mean)), np.float64(scale))
    return _zero_at_gaps(graph, x, _clipped(graph, scores, -CLIP, CLIP))


def _clipped(graph: Graph, x: str, low: float, high: float) -> str:
    return graph("Clip", x, np.float64(low), np.float64(high))


def _zero_at_gaps(graph: Graph, x: str, value: str) -> str:
    return graph("Where", graph("IsNaN", x), np.float64(0), value)


def _numbers(graph: Graph, x: str, features: Sequence[NumericFeature]) -> list[_Part]:
    """What `NumericBlock` makes of doubles of shape (rows, features)."""
    moments = np.array([(feature.mean, feature.scale) for feature in features]).T
    parts = [_Part(_standardized(graph, x, *moments), [(f.name, 0) for f in features])]
    if gapped := [i for i, feature in enumerate(features) if feature.marks_gaps]:
        gaps = graph("IsNaN", graph("Gather", x, integers(*gapped), axis=1))
        parts.append(_Part(graph.cast(gaps, np.float64), [(features[i].name, 1) for i in gapped]))
    for index, feature in enumerate(features):
        if not isinstance(feature, BinnedFeature):
            continue
        column, edges = graph("Gather", x, integers(index), axis=1), np.array(feature.edges)
        rises = _clipped(
            graph, graph("Div", graph("Sub", column, edges[:-1]), np.diff(edges)), 0, 1
        )
        ramps = graph(
            "Mul", graph("Sub", rises, np.array(feature.centers)), np.float64(feature.height)
        )
        values = [_zero_at_gaps(graph, column, ramps)]
        if feature.spikes:
            if feature.in_float32:
                column = graph.cast(graph.cast(column, np.float32), np.float64)
            values.append(graph.cast(graph("Equal", column, np.array(feature.spikes)), np.float64))
        places = [(feature.name, place) for place in range(1 + feature.marks_gaps, feature.width)]
        parts.append(_Part(graph("Concat", *values, axis=1), places))
    return parts


def _dates(graph: Graph, days: str, feature: DateFeature) -> _Part:
    within = days if feature.span is None else _clipped(graph, days, *feature.span)
    trend = _zero_at_gaps(graph, days, _standardized(graph, within, feature.mean, feature.scale))
    turns = graph("Mod", graph("Div", days, np.array(feature.periods)), np.float64(1), fmod=1)
    angles = graph.cast(graph("Mul", turns, np.float64(2 * math.pi)), np.float32)
    circles = (graph.cast(graph(name, angles), np.float64) for name in ("Sin", "Cos"))
    values = [trend, *(_zero_at_gaps(graph, days, circle) for circle in circles)]
    values += [graph.cast(graph("IsNaN", days), np.float64)] * feature.marks_gaps
    return _whole(graph("Concat", *values, axis=1), feature.name, feature.width)


def _statistic(graph: Graph, statistic: LabelStatistic, entries: Mapping[str, str]) -> str:
    keys, wanted = None, np.zeros(len(statistic.cells[0]), np.int64)
    for name, codes, cells in zip(statistic.columns, statistic.codes, statistic.cells, strict=True):
        slots = entries[name]
        if codes is not None:
            found = graph.look_up(slots, np.array(codes), np.arange(len(codes)), -1)
            slots = graph("Where", graph("IsNaN", slots), np.int64(len(codes)), found)
        # A slot of −1 gives a key that no cell has, since no column has that many values.
        keys = slots if keys is None else graph("Add", graph("Mul", keys, np.int64(PAIR)), slots)
        wanted = wanted * PAIR + np.array(cells, np.int64)
    rows = graph.look_up(str(keys), wanted, np.arange(len(wanted)), len(wanted))
    return graph.cast(graph("Gather", statistic.table, rows, axis=0), np.float64)
