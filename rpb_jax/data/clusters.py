"""What the rules on repeated rows share: names of identifiers and groups, and what is few."""

import math
import re
from collections.abc import Container, Iterator

import numpy as np

from rpb_jax.data.excerpts import choose_column_step, take_column_rows
from rpb_jax.data.inputs import Inputs, SeveralInputs
from rpb_jax.data.labels import Coded, make_label_key
from rpb_jax.data.messages import Doubt
from rpb_jax.data.pictures import Pictures
from rpb_jax.data.spelling import make_column_key
from rpb_jax.data.table import Column, Table

_IDENTIFIER = re.compile(r"\b(id|uuid|guid)\b")
_PERSON = re.compile(
    r"(patient|subject|participant|respondent|person|customer|client|user|member|account|"
    r"household|student|employee|speaker) ?(id|no|nr|num|number|code|name)?|pid|uid|mrn|ssn"
)
# New rows come from the same places, and are about the same kinds of things.
_PLACE_OR_KIND = re.compile(
    r"\b(zip|post(al|code)?|zipcode|store|shop|branch|outlet|site|region|district|area|zone|city|"
    r"town|county|state|country|location|product|item|brand|category|type|class|status|species)"
)
# For the names of groups: zeros at the start of a number, a separator between a letter and a digit,
# and spaces before anything but a digit. Their parentheses hold what stays.
_LEADING_ZEROS = r"(^|[^\d.])0+(\d)"
_SEPARATORS = r"(\pL)[ _-]+(\d)|\s+(\D)"


def count_tolerated_repeats(n: int) -> float:
    """How many of n rows may repeat others. So few move a rate by a small part of its deviation."""
    return max(2, min(6, n / 20), math.sqrt(n) / 2)


def is_significantly_above(seen: float, due: float, n: int, level: float) -> bool:
    """Whether the share `seen` of n trials is significantly above their probability `due`.

    It is if so high a share has a probability below `level`, by Chernoff's bound exp(−n·kl).
    """
    if seen <= due:
        return False
    kl = seen * math.log(seen / due)
    if seen < 1:
        kl += (1 - seen) * math.log((1 - seen) / (1 - due))
    return n * kl > -math.log(level)


def take_columns(
    x: Inputs, rows: np.ndarray | slice, keys: Container[str] | None = None
) -> Iterator[tuple[str, Column]]:
    """Yields the key and these rows of each column, or of those with the given `keys`.

    An array's columns are the entries of its flattened rows; of many, an evenly spaced choice.
    Pictures have none.
    """
    if isinstance(x, Pictures):
        return
    if isinstance(x, Table):
        for key, column in x.columns.items():
            if keys is None or key in keys:
                yield key, take_column_rows(column, rows)
        return
    arrays = x.arrays if isinstance(x, SeveralInputs) else [x]
    for array in arrays:
        flat = array.reshape(len(array), -1)
        step = choose_column_step(flat.shape[1])
        for index, entries in enumerate(flat[:, ::step][rows].T):
            name = str(index * step)
            if keys is None or name in keys:
                yield name, Column.from_numbers(name, entries.astype(np.float64))


def looks_like_identifier(name: str) -> bool:
    """Whether a column is named like `patient_no` or `order_id`, but not like `store_id`."""
    words = _split_into_words(name)
    if _PERSON.fullmatch(words):
        return True
    return bool(_IDENTIFIER.search(words)) and not _PLACE_OR_KIND.search(words)


def is_name_of_a_person(name: str) -> bool:
    """Whether a column's name is that of a person's number, or just "id"."""
    words = _split_into_words(name)
    return words == "id" or bool(_PERSON.fullmatch(words))


def is_name_of_a_place_or_kind(name: str) -> bool:
    """Whether a column is named like `postcode` or `product`, whose values new rows share."""
    return bool(_PLACE_OR_KIND.search(_split_into_words(name)))


def find_identifier_columns(table: Table) -> dict[str, str]:
    """Finds the inputs and ignored columns that are named like identifiers: their names by key."""
    raw = table.raw
    label_column_key = make_column_key(raw.options.label_column or "")
    group_column_key = make_column_key(raw.options.group_column or "")
    names = {}
    for key in sorted(raw.by_key.keys() - {label_column_key, group_column_key}):
        name = raw.names[raw.by_key[key][0]]
        if looks_like_identifier(name) and raw.is_readable(key):
            names[key] = name
    return names


def fold_group_names(groups: Coded) -> np.ndarray:
    """For each group, its name without what case, spaces and leading zeros make different."""
    if all(type(value) is int for value in groups.values):
        return np.array(groups.values).astype(str)
    import pyarrow as pa
    import pyarrow.compute as pc

    folded = pc.utf8_lower(pa.array(map(make_label_key, groups.values), pa.large_string()))
    folded = pc.replace_substring_regex(folded, _LEADING_ZEROS, r"\1\2")
    folded = pc.replace_substring_regex(folded, _SEPARATORS, r"\1\2\3")
    return np.array(folded.to_pylist(), str)


def find_groups_spelled_twice(groups: Coded) -> Iterator[Doubt]:
    """Yields a doubt if the names of two groups differ only in case, spaces or leading zeros.

    A doubt is a reason to refuse the data. Here, one group would count as two independent ones.
    """
    if not any(isinstance(value, str) for value in groups.values):
        return
    _, codes, times = np.unique(fold_group_names(groups), return_inverse=True, return_counts=True)
    if times.max() > 1:
        pair = np.flatnonzero(codes == times.argmax())[:2]
        first_rows = [int(np.argmax(groups.codes == group)) for group in pair]
        one, other = sorted(row + 1 for row in first_rows)
        yield Doubt(
            f"{np.sum(times > 1):,} groups have a second spelling, which differs in case, spaces "
            f"or leading zeros, as in examples {one:,} and {other:,} (counted from 1). Each would "
            "count as two independent ones: spell it in one way",
            declaration="distinct_groups",
        )


def _split_into_words(name: str) -> str:
    """A column's name in lower case, with spaces between its words: patientID is patient id."""
    spaced = re.sub(r"([a-z])([A-Z])", r"\1 \2", name)
    return re.sub(r"[\W_]+", " ", spaced).strip().lower()
