"""What the rules on repeated rows share: names of identifiers and groups, and what is few."""

import dataclasses
import math
import re
from collections.abc import Container, Iterator

import numpy as np

from rpb_jax.data.excerpts import MOST_COLUMNS
from rpb_jax.data.inputs import Inputs, Several
from rpb_jax.data.labels import Coded, label_key
from rpb_jax.data.messages import Doubt
from rpb_jax.data.pictures import Pictures
from rpb_jax.data.spelling import column_key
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


def handful(n: int) -> float:
    """How many of n rows may repeat others. So few move a rate by a small part of its deviation."""
    return max(2, min(6, n / 20), math.sqrt(n) / 2)


def exceeds(seen: float, due: float, n: int, level: float) -> bool:
    """Whether n trials give the share `seen`, or more, less often than `level` (by Chernoff)."""
    pairs = ((p, q) for p, q in ((seen, due), (1 - seen, 1 - due)) if p > 0)
    return seen > due and n * sum(p * math.log(p / q) for p, q in pairs) > -math.log(level)


def columns_of(
    x: Inputs, rows: np.ndarray | slice, keys: Container[str] | None = None
) -> Iterator[tuple[str, Column]]:
    """These rows of a table's columns, or of some entries of an array, by key; or of `keys`."""
    if isinstance(x, Table):
        for key, c in x.columns.items():
            if keys is None or key in keys:
                yield key, dataclasses.replace(c, numbers=c.numbers[rows], codes=c.codes[rows])
    elif not isinstance(x, Pictures):
        for array in x.arrays if isinstance(x, Several) else [x]:
            flat = array.reshape(len(array), -1)
            step = math.ceil(flat.shape[1] / MOST_COLUMNS)
            for index, entries in enumerate(flat[:, ::step][rows].T):
                name = str(index * step)
                if keys is None or name in keys:
                    yield name, Column.of_numbers(name, entries.astype(np.float64))


def looks_like_identifier(name: str) -> bool:
    words = _words(name)
    is_named = _IDENTIFIER.search(words) and not _PLACE_OR_KIND.search(words)
    return bool(is_named or _PERSON.fullmatch(words))


def names_a_person(name: str) -> bool:
    """Whether a column's name is that of a person's number, or just "id"."""
    words = _words(name)
    return words == "id" or bool(_PERSON.fullmatch(words))


def names_a_place_or_kind(name: str) -> bool:
    return bool(_PLACE_OR_KIND.search(_words(name)))


def identifier_columns(table: Table) -> dict[str, str]:
    """By key, the names of the inputs and ignored columns that are named like identifiers."""
    raw = table.raw
    roles = (raw.options.label_column or "", raw.options.group_column or "")
    keys = sorted(raw.by_key.keys() - set(map(column_key, roles)))
    names = {key: raw.names[raw.by_key[key][0]] for key in keys}
    return {
        key: name
        for key, name in names.items()
        if looks_like_identifier(name) and raw.is_readable(key)
    }


def folded_names(groups: Coded) -> np.ndarray:
    """For each group, its name without what case, spaces and leading zeros make different."""
    if all(type(value) is int for value in groups.values):
        return np.array(groups.values).astype(str)
    import pyarrow as pa
    import pyarrow.compute as pc

    folded = pc.utf8_lower(pa.array(map(label_key, groups.values), pa.large_string()))
    for pattern, kept in ((r"(^|[^\d.])0+(\d)", r"\1\2"), (r"(\pL)[ _-]+(\d)|\s+(\D)", r"\1\2\3")):
        folded = pc.replace_substring_regex(folded, pattern, kept)
    return np.array(folded.to_pylist(), str)


def groups_spelled_twice(groups: Coded) -> Iterator[Doubt]:
    """Groups whose names differ only in case, spaces or leading zeros."""
    if not any(isinstance(value, str) for value in groups.values):
        return
    _, codes, times = np.unique(folded_names(groups), return_inverse=True, return_counts=True)
    if times.max() > 1:
        pair = np.flatnonzero(codes == times.argmax())[:2]
        one, other = sorted(int(np.argmax(groups.codes == group)) + 1 for group in pair)
        yield Doubt(
            f"{np.sum(times > 1):,} groups have a second spelling, which differs in case, spaces "
            f"or leading zeros, as in examples {one:,} and {other:,} (counted from 1). Each would "
            "count as two independent ones: spell it in one way",
            "distinct_groups",
        )


def _words(name: str) -> str:
    """A column's name in lower case, with spaces between its words: patientID is patient id."""
    return re.sub(r"[\W_]+", " ", re.sub(r"([a-z])([A-Z])", r"\1 \2", name)).strip().lower()
