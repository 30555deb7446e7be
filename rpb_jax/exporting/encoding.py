"""An encoder as ONNX nodes: from numbers, strings and seconds to the inputs of the network.

Each function here repeats, node by node, what a class in `data/encoding` computes with NumPy.
"""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from rpb_jax.data import Encoder
from rpb_jax.data.encoding.arrays import BRIGHT, BRIGHT_SHARE, ArrayEncoding, MatrixEncoding
from rpb_jax.data.encoding.categories import CategoricalFeature
from rpb_jax.data.encoding.dates import SECONDS_A_DAY, DateFeature
from rpb_jax.data.encoding.feature import Feature
from rpb_jax.data.encoding.label_statistics import PAIR, LabelStatistic
from rpb_jax.data.encoding.numbers import CLIP, BinnedFeature, NumericFeature
from rpb_jax.data.encoding.tables import TableEncoding
from rpb_jax.data.spelling import parse_marker_numbers
from rpb_jax.exporting.categories import add_slots
from rpb_jax.exporting.graph import Graph, as_int64

# What a network's input is computed from: a feature by its name, or a label statistic by its index.
_Owner = str | int


class GraphInput(NamedTuple):
    """One input of the ONNX file, as its metadata describe it.

    Attributes:
      name: A table's column, or "x" for an array.
      kind: "numbers", "categories" or "dates".
      shape: That of one example, for an array.
      values: The known categories, for a column of those.
    """

    name: str
    kind: str
    shape: Sequence[int] | None = None
    values: Sequence[str] | None = None


class _EncodedBlock(NamedTuple):
    """Some of the network's inputs.

    Attributes:
      value: Doubles of shape (rows, inputs).
      places: For each input, its owner and its position among that owner's inputs.
    """

    value: str
    places: list[tuple[_Owner, int]]

    @classmethod
    def of_one_owner(cls, value: str, owner: _Owner, width: int) -> "_EncodedBlock":
        """The block that holds all `width` inputs of one owner, in their order."""
        return cls(value, [(owner, position) for position in range(width)])


def list_used_features(encoding: TableEncoding) -> list[Feature]:
    """The features that reach the network, directly or through a label statistic."""
    in_statistics = {name for statistic in encoding.statistics for name in statistic.columns}
    return [each for each in encoding.features if each.width or each.name in in_statistics]


def add_encoder(
    graph: Graph, encoder: Encoder, input_names: Mapping[str, str]
) -> tuple[str, list[GraphInput]]:
    """Adds the graph's inputs and encodes them. Returns the network's inputs, and the graph's.

    Args:
      graph: An empty graph.
      encoder: The run's encoder.
      input_names: For a table, the name to give each column's input, by the column's key.
    """
    encoding = encoder._encoding
    if isinstance(encoding, TableEncoding):
        return _add_table(graph, encoder, encoding, input_names)
    if isinstance(encoding, MatrixEncoding):
        shape: tuple[int, ...] = (len(encoding.features),)
        x = graph.add_input("x", np.float64, shape)
        blocks = _add_number_blocks(graph, x, encoding.features)
        widths: dict[_Owner, int] = {each.name: each.width for each in encoding.features}
        encoded = _arrange_blocks(graph, blocks, widths)
    else:
        assert isinstance(encoding, ArrayEncoding)
        shape = encoding.shape
        encoded = _add_array(graph, graph.add_input("x", np.float64, shape), encoding)
    return encoded, [GraphInput("x", "numbers", shape=shape)]


def _add_array(graph: Graph, x: str, encoding: ArrayEncoding) -> str:
    """Scales an array as its encoding does. Pixels on another scale make the run fail."""
    mean = np.array(encoding.mean)
    scale = np.array(encoding.scale)
    white = encoding.pixel_range
    if white:
        message = f"x has pixels on another scale than the model's, which is from 0 to {white}"
        x = graph.fail_if(_add_pixel_scale_test(graph, x, white), message, x, np.float64)
    if encoding.kind == "pixels":
        x = graph("Div", graph("Sub", x, mean), scale)
    elif encoding.kind == "standardized":
        x = _add_standard_scores(graph, x, mean, scale)
    return graph.cast(x, encoding.dtype)


def _add_pixel_scale_test(graph: Graph, pixels: str, white: int) -> str:
    """Tests, on all rows together, whether the pixels are on another scale than 0 to `white`."""

    def share_of(condition: str) -> str:
        return graph("ReduceMean", graph.cast(condition, np.float64), keepdims=0)

    if white == 1:
        bright = share_of(graph("Greater", pixels, np.float64(BRIGHT)))
        return graph("Greater", bright, np.float64(BRIGHT_SHARE))
    bright = share_of(graph("Greater", graph("Abs", pixels), np.float64(BRIGHT)))
    fractional = share_of(graph("Less", graph("Floor", pixels), pixels))
    none_is_bright = graph("Equal", bright, np.float64(0))
    return graph("And", none_is_bright, graph("Less", bright, fractional))


def _add_table(
    graph: Graph, encoder: Encoder, encoding: TableEncoding, input_names: Mapping[str, str]
) -> tuple[str, list[GraphInput]]:
    """`add_encoder` for a table: one input for each column that is used."""
    features = list_used_features(encoding)
    inputs = []
    blocks = []
    # By feature: each row's slot, its date in days, or its number.
    entries: dict[str, str] = {}
    for feature in features:
        name = input_names.get(feature.name, feature.name)
        categories = None
        if isinstance(feature, CategoricalFeature):
            entries[feature.name] = add_slots(graph, name, encoder, feature)
            blocks.append(_add_one_hot_block(graph, entries[feature.name], feature))
            categories = feature.categories
        elif isinstance(feature, DateFeature):
            seconds = graph.add_input(name, np.float64)
            entries[feature.name] = graph("Div", seconds, np.float64(SECONDS_A_DAY))
            blocks.append(_add_date_block(graph, entries[feature.name], feature))
        else:
            assert isinstance(feature, NumericFeature)
            entries[feature.name] = _add_number_input(graph, name, encoding)
        inputs.append(GraphInput(name, feature.kind, values=categories))

    numeric = [feature for feature in features if isinstance(feature, NumericFeature)]
    if numeric:
        columns = [graph.reshape(entries[feature.name], [1]) for feature in numeric]
        blocks += _add_number_blocks(graph, graph("Concat", *columns, axis=1), numeric)

    widths: dict[_Owner, int] = {feature.name: feature.width for feature in features}
    for index, statistic in enumerate(encoding.statistics):
        value = _add_label_statistic(graph, statistic, entries)
        blocks.append(_EncodedBlock.of_one_owner(value, index, statistic.width))
        widths[index] = statistic.width
    return _arrange_blocks(graph, blocks, widths), inputs


def _add_one_hot_block(graph: Graph, slots: str, feature: CategoricalFeature) -> _EncodedBlock:
    """Turns `slots`, each row's index of a category, into the feature's 0-1 indicators."""
    one_hot = graph("Equal", graph.reshape(slots, [1]), feature.indicators.astype(np.int64))
    return _EncodedBlock.of_one_owner(graph.cast(one_hot, np.float64), feature.name, feature.width)


def _add_number_input(graph: Graph, name: str, encoding: TableEncoding) -> str:
    """Adds an input of doubles, and turns the numbers that mark a missing value into NaN."""
    numbers = graph.add_input(name, np.float64)
    for marker in parse_marker_numbers(encoding.missing or ()):
        is_missing = graph("Equal", numbers, np.float64(marker))
        numbers = graph("Where", is_missing, np.float64("nan"), numbers)
    return numbers


def _arrange_blocks(
    graph: Graph, blocks: Sequence[_EncodedBlock], widths: Mapping[_Owner, int]
) -> str:
    """Joins the blocks as float32, with the owners' inputs in the order of `widths`.

    An owner is the feature or label statistic that some of the network's inputs are computed from.
    """
    blocks = [block for block in blocks if block.places]
    places = [place for block in blocks for place in block.places]
    index_of = {place: index for index, place in enumerate(places)}
    order = []
    for owner, width in widths.items():
        order += [index_of[owner, position] for position in range(width)]
    joined = graph("Concat", *(block.value for block in blocks), axis=1)
    return graph("Gather", graph.cast(joined, np.float32), as_int64(*order), axis=1)


def _add_standard_scores(graph: Graph, x: str, mean: ArrayLike, scale: ArrayLike) -> str:
    """(x − mean) / scale, clipped at ±`CLIP`, and 0 where x is missing."""
    centred = graph("Sub", x, np.asarray(mean, np.float64))
    scores = graph("Div", centred, np.asarray(scale, np.float64))
    return _zero_where_missing(graph, x, _add_clip(graph, scores, -CLIP, CLIP))


def _add_clip(graph: Graph, x: str, low: float, high: float) -> str:
    return graph("Clip", x, np.float64(low), np.float64(high))


def _zero_where_missing(graph: Graph, x: str, value: str) -> str:
    """`value`, but 0 wherever `x` is NaN."""
    return graph("Where", graph("IsNaN", x), np.float64(0), value)


def _add_number_blocks(
    graph: Graph, x: str, features: Sequence[NumericFeature]
) -> list[_EncodedBlock]:
    """Encodes doubles of shape (rows, features).

    A feature's inputs are its standard score, then any 0-1 indicator of a missing value, then any
    bins.
    """
    means = [feature.mean for feature in features]
    scales = [feature.scale for feature in features]
    scores = _add_standard_scores(graph, x, means, scales)
    blocks = [_EncodedBlock(scores, [(feature.name, 0) for feature in features])]

    marked = [index for index, feature in enumerate(features) if feature.marks_gaps]
    if marked:
        is_missing = graph("IsNaN", graph("Gather", x, as_int64(*marked), axis=1))
        marks = graph.cast(is_missing, np.float64)
        blocks.append(_EncodedBlock(marks, [(features[index].name, 1) for index in marked]))

    for index, feature in enumerate(features):
        if isinstance(feature, BinnedFeature):
            column = graph("Gather", x, as_int64(index), axis=1)
            blocks.append(_add_bin_block(graph, column, feature))
    return blocks


def _add_bin_block(graph: Graph, column: str, feature: BinnedFeature) -> _EncodedBlock:
    """Encodes a column of shape (rows, 1) by its bins and its frequent values.

    Each bin gives a ramp that rises across it, and each frequent value a 0-1 indicator.
    """
    edges = np.array(feature.edges)
    share_of_bin = graph("Div", graph("Sub", column, edges[:-1]), np.diff(edges))
    centred = graph("Sub", _add_clip(graph, share_of_bin, low=0, high=1), np.array(feature.centers))
    ramps = graph("Mul", centred, np.float64(feature.height))
    values = [_zero_where_missing(graph, column, ramps)]
    if feature.spikes:
        if feature.in_float32:
            column = graph.cast(graph.cast(column, np.float32), np.float64)
        values.append(graph.cast(graph("Equal", column, np.array(feature.spikes)), np.float64))
    first = 2 if feature.marks_gaps else 1
    places: list[tuple[_Owner, int]] = [(feature.name, i) for i in range(first, feature.width)]
    return _EncodedBlock(graph("Concat", *values, axis=1), places)


def _add_date_block(graph: Graph, days: str, feature: DateFeature) -> _EncodedBlock:
    """Encodes days since 1970 as a trend, and the sine and cosine of each period.

    If the feature has an indicator of missing values, that comes last.
    """
    days = graph.reshape(days, [1])
    within_span = days if feature.span is None else _add_clip(graph, days, *feature.span)
    trend = _add_standard_scores(graph, within_span, feature.mean, feature.scale)
    values = [_zero_where_missing(graph, days, trend)]

    turns = graph("Mod", graph("Div", days, np.array(feature.periods)), np.float64(1), fmod=1)
    angles = graph.cast(graph("Mul", turns, np.float64(2 * math.pi)), np.float32)
    for operator in ("Sin", "Cos"):
        wave = graph.cast(graph(operator, angles), np.float64)
        values.append(_zero_where_missing(graph, days, wave))

    if feature.marks_gaps:
        values.append(graph.cast(graph("IsNaN", days), np.float64))
    joined = graph("Concat", *values, axis=1)
    return _EncodedBlock.of_one_owner(joined, feature.name, feature.width)


def _add_label_statistic(
    graph: Graph, statistic: LabelStatistic, entries: Mapping[str, str]
) -> str:
    """Looks up the statistic of each row's value, or pair of values.

    A slot is the index of a value among those of its column. The slots of the columns are joined
    into one key, as digits of base `PAIR`. A key that is not stored gets the last row of the
    statistic's table.
    """
    keys = None
    stored_keys = np.zeros(len(statistic.cells[0]), np.int64)
    for name, codes, cells in zip(statistic.columns, statistic.codes, statistic.cells, strict=True):
        slots = entries[name]
        if codes is not None:  # A column of numbers, which get their slots here.
            known = graph.look_up(slots, np.array(codes), np.arange(len(codes)), default=-1)
            slots = graph("Where", graph("IsNaN", slots), np.int64(len(codes)), known)
        # A slot of −1 gives a key that is not stored, since no column has `PAIR` values.
        keys = slots if keys is None else graph("Add", graph("Mul", keys, np.int64(PAIR)), slots)
        stored_keys = stored_keys * PAIR + np.array(cells, np.int64)
    assert keys is not None
    rows = graph.look_up(keys, stored_keys, np.arange(len(stored_keys)), default=len(stored_keys))
    return graph.cast(graph("Gather", statistic.table, rows, axis=0), np.float64)
