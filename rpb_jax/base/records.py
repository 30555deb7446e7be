"""Records as JSON and as plain data, and where two of them differ.

Plain data is what JSON holds: dicts, lists, text, numbers, truth values and None.
"""

import dataclasses
from collections.abc import Iterator
from typing import Any, NamedTuple

import msgspec

from rpb_jax.base.errors import make_encodable


class ChangedEntry(NamedTuple):
    """One place in which two records differ.

    Attributes:
      where: The place in words, such as "stage 2 gamma" or "number of stages".
      stored: The value in the first record; None if it has none there.
      current: The value in the second, likewise.
    """

    where: str
    stored: Any
    current: Any


def to_json(record: object) -> str:
    """Dataclasses and plain data as indented JSON. NumPy's scalars count as Python's."""
    return msgspec.json.format(_encode_record(record), indent=1).decode() + "\n"


def as_plain(record: object) -> Any:
    """A record as the plain data that its JSON would give back, with every field."""
    if dataclasses.is_dataclass(record) and not isinstance(record, type):
        # msgspec would leave out the defaults of fields that an older file does not have.
        record = dataclasses.asdict(record)
    return msgspec.json.decode(_encode_record(record))


def find_changed_entries(
    stored: object, current: object, where: str = ""
) -> Iterator[ChangedEntry]:
    """Each place in which two pieces of plain data differ, with both values.

    A place is named by the keys that lead to it, after `where`. The items of a list are numbered
    from 1, under the list's name without its plural s: the second of "stages" is "stage 2". Of two
    lists of unequal length, only the lengths are reported.
    """
    if isinstance(stored, dict) and isinstance(current, dict):
        for name in stored | current:
            yield from find_changed_entries(
                stored.get(name), current.get(name), f"{where} {name}".strip()
            )
    elif isinstance(stored, list) and isinstance(current, list):
        if len(stored) != len(current):
            yield ChangedEntry(f"number of {where}", len(stored), len(current))
            return
        singular = where.removesuffix("s")
        for number, pair in enumerate(zip(stored, current, strict=True), 1):
            yield from find_changed_entries(*pair, f"{singular} {number}")
    elif stored != current:
        yield ChangedEntry(where, stored, current)


def _encode_record(record: object) -> bytes:
    """The record as compact JSON in UTF-8."""
    plain = msgspec.to_builtins(record, enc_hook=lambda scalar: scalar.item())
    return msgspec.json.encode(_escape_all_texts(plain))


def _escape_all_texts(plain: object) -> object:
    """Plain data in which every text, keys too, has escapes for what UTF-8 cannot hold."""
    if isinstance(plain, dict):
        return {_escape_all_texts(key): _escape_all_texts(value) for key, value in plain.items()}
    if isinstance(plain, list | tuple):
        return [_escape_all_texts(item) for item in plain]
    if isinstance(plain, str):
        return make_encodable(plain)
    return plain
