"""Checked reading of the parts of a stored encoder."""

import dataclasses
import sys
from typing import Annotated, Any, TypeVar

import msgspec

from rpb_jax.base.errors import RpbError

Finite = Annotated[float, msgspec.Meta(ge=-sys.float_info.max, le=sys.float_info.max)]
Scale = Annotated[float, msgspec.Meta(gt=0, le=sys.float_info.max)]
Count = Annotated[int, msgspec.Meta(gt=0)]

T = TypeVar("T")


def damaged(cause: object) -> RpbError:
    return RpbError(f"The stored encoder is damaged ({cause}): restore the run's files.")


def restored(record: object, kind: type[T]) -> T:
    """Plain JSON data as the dataclass `kind`, checked against its annotations."""
    try:
        return msgspec.convert(record, kind)
    except msgspec.ValidationError as error:
        raise damaged(error) from error


def plain(value: object) -> dict:
    """A dataclass as plain JSON data, with lists for its tuples."""
    return msgspec.json.decode(msgspec.json.encode(value))


def without_unset(value: object, *names: str) -> dict:
    """`plain`, without those of these fields that an earlier format lacks and leaves unset."""
    return {
        k: v
        for k, v in plain(value).items()
        if k not in names or (v is not None and v is not False)
    }


@dataclasses.dataclass(frozen=True)
class StoredColumns:
    """The JSON form of an encoding that has a feature for each column."""

    columns: Annotated[list[dict[str, Any]], msgspec.Meta(min_length=1)]
    missing: tuple[str, ...] | None = None
    statistics: tuple[dict[str, Any], ...] = ()
    unread: dict[str, float] = dataclasses.field(default_factory=dict)
