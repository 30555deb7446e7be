"""A column of categories as ONNX nodes: each raw cell gets the encoder's slot, or the run fails.

A slot is the encoder's index of a category. Every cell starts as undecided, and one rule after
another gives slots to the cells that are still so.
"""

import dataclasses
import re
from collections.abc import Sequence

import numpy as np

from rpb_jax.data import Encoder
from rpb_jax.data.encoding.categories import CategoricalFeature, fold_category
from rpb_jax.data.encoding.tables import TableEncoding
from rpb_jax.data.parsing import parse_columns
from rpb_jax.data.readers import frames
from rpb_jax.data.spelling import MISSING_INPUTS, clean_text, parse_marker_numbers
from rpb_jax.data.table import Parsing
from rpb_jax.exporting import spellings
from rpb_jax.exporting.graph import Graph

# The encoder's slot for a category that it does not know.
_UNKNOWN_SLOT = -1
# These two stand in for a slot within the graph only.
_UNDECIDED_SLOT = -2
_AMBIGUOUS_SLOT = -3
# RE2 limits the size of a pattern.
_TEXTS_IN_A_PATTERN = 255
_CHARACTERS_IN_A_PATTERN = 8000

# Numerals that ONNX's Cast reads as the encoder does.
_PLAIN_NUMBER = r" *[+-]?(?:[0-9]{1,99}(?:\.[0-9]{0,99})?|\.[0-9]{1,99})(?:[eE][+-]?[0-9]{1,2})? *"
_PLAIN_WHOLE_NUMBER = "0|-?[1-9][0-9]{0,14}"
# Cells that a file's reader, or Python, may take for a number or for another text.
_ANY_NUMERAL = r"[^\pL]*\p{Nd}[^\pL]*(?:[eE][^\pL]+)?"
_PYTHON_DIGITS = r"\p{Nd}+(?:_\p{Nd}+)*"
_PYTHON_FLOAT = r"[+-]?(?:D\.?(?:D)?|\.D)(?:[eE][+-]?D)?".replace("D", _PYTHON_DIGITS)
_EXCEL_TEXT_FORMULA = '(?s:=".*")'
_RESPELLED_TIME = r"\d{4}-\d\d-\d\d(?:T.*| 00:00:00| \d\d:\d\d:\d\d\.\d*0)"


def add_slots(graph: Graph, name: str, encoder: Encoder, feature: CategoricalFeature) -> str:
    """Adds the string input `name`, and returns the slot that the encoder gives each of its cells.

    A slot is the index of the cell's category, or −1 for an unknown one. Where the graph cannot be
    sure to read a cell as the encoder does, its run fails.
    """
    encoding = encoder._encoding
    assert isinstance(encoding, TableEncoding)
    cells = graph.add_input(name, str)
    column = _CategoryColumn(graph, cells, encoder, encoding, feature)

    slots = column.match_exactly()
    slots = column.match_other_spellings(slots)
    if column.numbers:
        slots = column.match_numbers(slots)
    slots = column.fill_undecided(slots, np.int64(_AMBIGUOUS_SLOT), column.mark_doubtful())
    slots = column.fill_undecided(slots, np.int64(_UNKNOWN_SLOT))
    return graph.fail_if(
        graph("Equal", slots, np.int64(_AMBIGUOUS_SLOT)),
        f"a cell of the column {name!r} has a spelling that this file cannot match for sure: write "
        "it as the metadata's `values` do, and other texts in Unicode's form NFKC",
        slots,
        np.int64,
    )


@dataclasses.dataclass(frozen=True)
class _CategoryColumn:
    """Adds the rules for one column to a graph, in which `cells` is the column's raw strings."""

    graph: Graph
    cells: str
    encoder: Encoder
    encoding: TableEncoding
    feature: CategoricalFeature

    @property
    def numbers(self) -> list[float]:
        """The numbers that are categories, or that mark a missing value."""
        return [*self.feature.numbers, *parse_marker_numbers(self.encoding.missing or ())]

    def fill_undecided(
        self, slots: str, new_slots: str | np.generic, condition: str | None = None
    ) -> str:
        """Puts `new_slots` where a cell is still undecided and meets the condition, if any.

        `slots` has each cell's index of a category so far, or `_UNDECIDED_SLOT`.
        """
        graph = self.graph
        is_undecided = graph("Equal", slots, np.int64(_UNDECIDED_SLOT))
        takes_new = graph("And", is_undecided, condition or is_undecided)
        return graph("Where", takes_new, new_slots, slots)

    def match_exactly(self) -> str:
        """Gives its category's index to each cell that is empty, an exact match, or "3.0" for "3".

        All other cells get `_UNDECIDED_SLOT`.
        """
        categories = self.feature.categories
        as_floats = [f"{text}.0" for text in categories if text.lstrip("-").isdecimal()]
        texts = list(dict.fromkeys(["", *categories, *as_floats]))
        keys = np.array(texts, object)
        return self.graph.look_up(self.cells, keys, self._ask_encoder(texts), _UNDECIDED_SLOT)

    def match_other_spellings(self, slots: str) -> str:
        """Decides the cells that spell a category or a missing value in another case or form.

        `slots` has each cell's index of a category so far. It is returned with those cells filled
        in.
        """
        categories = self.feature.categories
        missing_markers = ["", *MISSING_INPUTS, *(self.encoding.missing or ())]
        texts = list(dict.fromkeys([*map(fold_category, categories), *missing_markers]))
        # The space keeps the encoder from finding an exact match.
        text_slots = self._ask_encoder([f" {text}" for text in texts])

        # Beside "yes", a file's " Yes" is the category "Yes", but a frame's may be either.
        slot_of_folded = dict(zip(texts, text_slots, strict=True))
        twins = [
            category
            for slot, category in enumerate(categories)
            if slot_of_folded[fold_category(category)] != slot and category == clean_text(category)
        ]
        for batch in _batch_for_patterns(twins):
            patterns = [spellings.make_same_case_pattern(twin) for twin in twins[batch]]
            is_twin = self.graph.match(self.cells, spellings.join_alternatives(patterns))
            slots = self.fill_undecided(slots, np.int64(_AMBIGUOUS_SLOT), is_twin)

        for batch in _batch_for_patterns(texts):
            slots = self.fill_undecided(slots, self._match_texts(texts[batch], text_slots[batch]))
        return slots

    def match_numbers(self, slots: str) -> str:
        """Decides the cells that are plain numerals, by their value.

        `slots` has each cell's index of a category so far. It is returned with those cells filled
        in.
        """
        graph = self.graph
        numeral = _PLAIN_NUMBER if self.feature.by_value else _PLAIN_WHOLE_NUMBER
        is_numeral = graph.match(self.cells, numeral)
        numerals = graph("Where", is_numeral, self.cells, np.array("0", object))
        values = graph.cast(numerals, np.float64)

        # Adding 0 turns −0.0 into 0.0, in the keys and in the values.
        keys = np.unique(np.array(self.numbers) + 0.0)
        has_several_categories = [self.feature.numbers.get(key, 0) < 0 for key in keys.tolist()]
        key_slots = self._ask_encoder([repr(key) for key in keys.tolist()])
        key_slots = np.where(has_several_categories, _AMBIGUOUS_SLOT, key_slots)
        exact = graph.look_up(graph("Add", values, np.float64(0)), keys, key_slots, _UNDECIDED_SLOT)

        # A short fraction such as 0.1 is also found after float32 has rounded it.
        keys_in_float32 = keys.astype(np.float32)
        is_short = (keys % 1 != 0) & (keys_in_float32.astype(str).astype(float) == keys)
        short_keys = keys_in_float32[is_short].astype(float)
        rounded = graph.cast(graph.cast(values, np.float32), np.float64)
        close = graph.look_up(rounded, short_keys, key_slots[is_short], _UNKNOWN_SLOT)

        has_no_exact_match = graph("Equal", exact, np.int64(_UNDECIDED_SLOT))
        by_value = graph("Where", has_no_exact_match, close, exact)
        return self.fill_undecided(slots, by_value, is_numeral)

    def mark_doubtful(self) -> str:
        """Tests each cell for a spelling that the encoder might know, but no rule here matches."""
        patterns = [_EXCEL_TEXT_FORMULA]
        if any(re.match(r"\d{4}-\d\d-\d\d", category) for category in self.feature.categories):
            patterns.append(_RESPELLED_TIME)
        if self.numbers:
            patterns.append(_PYTHON_FLOAT if self.feature.unknown_share else _ANY_NUMERAL)
        respelled = "|".join(spellings.join_alternatives([pattern]) for pattern in patterns)
        # In one pattern with the others, the states of this one would multiply with theirs.
        is_unsure = self.graph.match(self.cells, spellings.make_unsure_pattern())
        return self.graph("Or", is_unsure, self.graph.match(self.cells, respelled))

    def _ask_encoder(self, texts: Sequence[str]) -> np.ndarray:
        """The index of the category that the encoder itself gives each of these cells."""
        parsing = Parsing(
            self.encoder.cell_rules, missing=self.encoding.missing, categorical=frozenset(["cells"])
        )
        table = parse_columns(frames.read_frame({"cells": list(texts)}, "x"), ["cells"], parsing)
        return self.feature.read_codes(table.columns["cells"], np.arange(len(texts)))

    def _match_texts(self, texts: Sequence[str], text_slots: np.ndarray) -> str:
        """For each cell, the entry of `text_slots` for the text it spells, or `_UNDECIDED_SLOT`.

        A pattern only says yes or no. So the texts are numbered from 1, and one pattern for each
        bit matches all the texts whose number has that bit.
        """
        graph = self.graph
        patterns = dict(enumerate(map(spellings.make_spelling_pattern, texts), 1))
        numbers = graph.add_constant(np.int64(0))
        for power in range(len(texts).bit_length()):
            bit = 2**power
            with_bit = [pattern for number, pattern in patterns.items() if number & bit]
            has_bit = graph.match(self.cells, spellings.join_alternatives(with_bit))
            numbers = graph("Add", numbers, graph("Where", has_bit, np.int64(bit), np.int64(0)))
        return graph.look_up(numbers, np.array(list(patterns)), text_slots, _UNDECIDED_SLOT)


def _batch_for_patterns(texts: Sequence[str]) -> list[slice]:
    """Divides the texts into consecutive batches, each small enough for one pattern."""
    batches = []
    start = 0
    characters = 0
    for position, text in enumerate(texts):
        characters += len(text)
        count = position - start
        is_full = count == _TEXTS_IN_A_PATTERN or characters > _CHARACTERS_IN_A_PATTERN
        if count > 0 and is_full:
            batches.append(slice(start, position))
            start = position
            characters = len(text)
    if texts:
        batches.append(slice(start, None))
    return batches
