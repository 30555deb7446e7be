"""Writing the parts of an encoder as JSON data, and reading them again with checks."""

import dataclasses
import sys
from typing import Annotated, Any, TypeVar

import msgspec

from rpb_jax.base.errors import RpbError

Finite = Annotated[float, msgspec.Meta(ge=-sys.float_info.max, le=sys.float_info.max)]
Scale = Annotated[float, msgspec.Meta(gt=0, le=sys.float_info.max)]
PositiveCount = Annotated[int, msgspec.Meta(gt=0)]

_Restored = TypeVar("_Restored")


def make_damage_error(cause: object) -> RpbError:
    """Makes the error about a stored encoder that is not as `Encoder.to_json` writes one."""
    return RpbError(f"The stored encoder is damaged ({cause}): restore the run's files.")


def restore_encoder_part(record: object, kind: type[_Restored]) -> _Restored:
    """Converts JSON data to the dataclass `kind`, and refuses what breaks its annotations."""
    try:
        return msgspec.convert(record, kind)
    except msgspec.ValidationError as error:
        raise make_damage_error(error) from error


def dump_encoder_part(value: object) -> dict[str, Any]:
    """Converts a dataclass to JSON data, with lists for its tuples."""
    return msgspec.json.decode(msgspec.json.encode(value))


def dump_without_unset(value: object, *optional: str) -> dict[str, Any]:
    """Converts a dataclass to JSON data, without the `optional` fields that are None or False.

    Earlier formats lack those fields. So an old encoder is written again just as it was stored.
    """
    record = dump_encoder_part(value)
    for name in optional:
        if record.get(name) is None or record[name] is False:
            record.pop(name, None)
    return record


@dataclasses.dataclass(frozen=True)
class StoredFeatures:
    """The JSON form of an encoding that has a feature for each column. See `TableEncoding`."""

    columns: Annotated[list[dict[str, Any]], msgspec.Meta(min_length=1)]
    missing: tuple[str, ...] | None = None
    statistics: tuple[dict[str, Any], ...] = ()
    unread: dict[str, float] = dataclasses.field(default_factory=dict)
