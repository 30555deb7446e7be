"""A column of categories as ONNX nodes: a raw cell gets the encoder's slot, or a failure."""

import re
from collections.abc import Callable, Sequence

import numpy as np

from rpb_jax.data import Encoder
from rpb_jax.data.encoding.categories import CategoricalFeature, folded
from rpb_jax.data.encoding.tables import TableEncoding
from rpb_jax.data.parsing import parse
from rpb_jax.data.readers import frames
from rpb_jax.data.spelling import MISSING_INPUTS, clean_text, marked_numbers
from rpb_jax.data.table import Parsing
from rpb_jax.exporting import spellings
from rpb_jax.exporting.graph import Graph

# Beside the slots, and −1 for an unknown category.
_OPEN, _AMBIGUOUS = -2, -3
# RE2 limits the size of a pattern.
_TEXTS_AT_ONCE, _CHARACTERS_AT_ONCE = 255, 8000
_NUMBER = r" *[+-]?(?:[0-9]{1,99}(?:\.[0-9]{0,99})?|\.[0-9]{1,99})(?:[eE][+-]?[0-9]{1,2})? *"
_WHOLE_NUMBER = "0|-?[1-9][0-9]{0,14}"
# Cells that a file's reader or Python may take for a number or for another text.
_NUMERAL = r"[^\pL]*\p{Nd}[^\pL]*(?:[eE][^\pL]+)?"
_FLOAT = r"[+-]?(?:D\.?(?:D)?|\.D)(?:[eE][+-]?D)?".replace("D", r"\p{Nd}+(?:_\p{Nd}+)*")
_EXCEL_TEXT = '(?s:=".*")'
_TIME = r"\d{4}-\d\d-\d\d(?:T.*| 00:00:00| \d\d:\d\d:\d\d\.\d*0)"


def add_slots(graph: Graph, name: str, encoder: Encoder, feature: CategoricalFeature) -> str:
    """The slot of each cell of the input `name`. The exact spelling comes first."""
    encoding = encoder._encoding
    assert isinstance(encoding, TableEncoding)

    def slots_of(texts: Sequence[str]) -> np.ndarray:
        """What the encoder itself makes of these cells."""
        parsing = Parsing(
            encoder.cell_rules, missing=encoding.missing, categorical=frozenset(["cells"])
        )
        table = parse(frames.read({"cells": list(texts)}, "x"), ["cells"], parsing)
        return feature.codes(table.columns["cells"], np.arange(len(texts)))

    def where_open(slots: str, others: str | np.generic, condition: str | None = None) -> str:
        is_open = graph("Equal", slots, np.int64(_OPEN))
        return graph("Where", graph("And", is_open, condition or is_open), others, slots)

    cells, known = graph.input(name, str), feature.categories
    as_floats = (f"{text}.0" for text in known if text.lstrip("-").isdecimal())
    exact = list(dict.fromkeys(["", *known, *as_floats]))
    slots = graph.look_up(cells, np.array(exact, object), slots_of(exact), _OPEN)
    texts = [*map(folded, known), "", *MISSING_INPUTS, *(encoding.missing or ())]
    texts = list(dict.fromkeys(texts))
    found = slots_of([f" {text}" for text in texts])
    # Beside "yes", a file's " Yes" is the category "Yes", but a frame's may be either.
    by_folded = dict(zip(texts, found, strict=True))
    twins = [
        t for slot, t in enumerate(known) if by_folded[folded(t)] != slot and t == clean_text(t)
    ]
    for part in _parts(twins) if twins else ():
        is_twin = graph.matches(cells, spellings.any_of(map(spellings.in_its_case, twins[part])))
        slots = where_open(slots, np.int64(_AMBIGUOUS), is_twin)
    for part in _parts(texts):
        slots = where_open(slots, _matched(graph, cells, texts[part], found[part]))
    doubtful = [spellings.any_of([_EXCEL_TEXT])]
    doubtful += [spellings.any_of([_TIME])] * any(re.match(r"\d{4}-\d\d-\d\d", t) for t in known)
    if numbers := [*feature.numbers, *marked_numbers(encoding.missing or ())]:
        is_plain = graph.matches(cells, _NUMBER if feature.by_value else _WHOLE_NUMBER)
        by_value = _by_value(graph, cells, is_plain, numbers, feature, slots_of)
        slots = where_open(slots, by_value, is_plain)
        doubtful.append(spellings.any_of([_FLOAT if feature.unknown_share else _NUMERAL]))
    # Joined into one pattern, their states would multiply.
    is_unsure = graph.matches(cells, spellings.unsure())
    is_doubtful = graph("Or", is_unsure, graph.matches(cells, "|".join(doubtful)))
    slots = where_open(where_open(slots, np.int64(_AMBIGUOUS), is_doubtful), np.int64(-1))
    return graph.unless(
        graph("Equal", slots, np.int64(_AMBIGUOUS)),
        f"a cell of the column {name!r} has a spelling that this file cannot match for sure: write "
        "it as the metadata's `values` do, and other texts in Unicode's form NFKC",
        slots,
        np.int64,
    )


def _parts(texts: Sequence[str]) -> list[slice]:
    starts, size = [0], 0
    for place, text in enumerate(texts):
        size += len(text)
        if place > starts[-1] and (
            place - starts[-1] == _TEXTS_AT_ONCE or size > _CHARACTERS_AT_ONCE
        ):
            starts.append(place)
            size = len(text)
    return list(map(slice, starts, [*starts[1:], None]))


def _matched(graph: Graph, cells: str, texts: Sequence[str], slots: np.ndarray) -> str:
    """The slot of the text that each cell spells. One pattern gives each bit of its number."""
    patterns, number = (
        dict(enumerate(map(spellings.pattern_of, texts), 1)),
        graph.constant(np.int64(0)),
    )
    for bit in (2**power for power in range(len(texts).bit_length())):
        has_bit = graph.matches(cells, spellings.any_of(patterns[i] for i in patterns if i & bit))
        number = graph("Add", number, graph("Where", has_bit, np.int64(bit), np.int64(0)))
    return graph.look_up(number, np.array(list(patterns)), slots, _OPEN)


def _by_value(
    graph: Graph,
    cells: str,
    are_numbers: str,
    numbers: Sequence[float],
    feature: CategoricalFeature,
    slots_of: Callable[[Sequence[str]], np.ndarray],
) -> str:
    """The slot of each cell that spells one of these numbers, also as float32 has rounded it."""
    values = graph.cast(graph("Where", are_numbers, cells, np.array("0", object)), np.float64)
    keys = np.unique(np.array(numbers) + 0.0)
    shared = [feature.numbers.get(key, 0) < 0 for key in keys.tolist()]
    slots = np.where(shared, _AMBIGUOUS, slots_of(list(map(repr, keys.tolist()))))
    exact = graph.look_up(graph("Add", values, np.float64(0)), keys, slots, _OPEN)
    narrow = keys.astype(np.float32)
    is_short = (keys % 1 != 0) & (narrow.astype(str).astype(float) == keys)
    rounded = graph.cast(graph.cast(values, np.float32), np.float64)
    close = graph.look_up(rounded, narrow[is_short].astype(float), slots[is_short], -1)
    return graph("Where", graph("Equal", exact, np.int64(_OPEN)), close, exact)
