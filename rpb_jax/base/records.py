"""Records as JSON and as plain data, and where two of them differ."""

import dataclasses
from collections.abc import Iterator
from typing import Any

import msgspec

from rpb_jax.base.errors import encodable


def to_json(record: object) -> str:
    """Dataclasses and plain data as indented JSON. NumPy's scalars count as Python's."""
    return msgspec.json.format(_encoded(record), indent=1).decode() + "\n"


def as_plain(record: object) -> Any:
    """A record as JSON would give it back, with every field."""
    if dataclasses.is_dataclass(record) and not isinstance(record, type):
        # msgspec would leave out the defaults of fields that an older file does not have.
        record = dataclasses.asdict(record)
    return msgspec.json.decode(_encoded(record))


def differences(stored: Any, current: Any, where: str = "") -> Iterator[tuple[str, Any, Any]]:
    """Where two pieces of plain data differ, with both values. Stages count from 1."""
    if isinstance(stored, dict) and isinstance(current, dict):
        for name in stored | current:
            yield from differences(stored.get(name), current.get(name), f"{where} {name}".strip())
    elif isinstance(stored, list) and isinstance(current, list) and len(stored) == len(current):
        for index, pair in enumerate(zip(stored, current, strict=True), 1):
            yield from differences(*pair, f"{where.removesuffix('s')} {index}")
    elif isinstance(stored, list) and isinstance(current, list):
        yield f"number of {where}", len(stored), len(current)
    elif stored != current:
        yield where, stored, current


def _encoded(record: object) -> bytes:
    plain = msgspec.to_builtins(record, enc_hook=lambda scalar: scalar.item())
    return msgspec.json.encode(_encodable(plain))


def _encodable(plain: Any) -> Any:
    if isinstance(plain, dict):
        return {_encodable(key): _encodable(value) for key, value in plain.items()}
    if isinstance(plain, list | tuple):
        return list(map(_encodable, plain))
    return encodable(plain) if isinstance(plain, str) else plain
