"""Records and arrays on disk, read without pickle, and the lock on their directory."""

import contextlib
import dataclasses
import hashlib
import os
import pathlib
import re
import zipfile
from collections.abc import Iterator, Mapping
from typing import Any, TypeVar

import filelock
import jax
import msgspec
import numpy as np

from rpb_jax import files
from rpb_jax.backend.processes import from_first_process
from rpb_jax.certificates.stated import to_json
from rpb_jax.engine.stages import FixedNetwork
from rpb_jax.errors import RpbError
from rpb_jax.formats import FORMATS, PRESENT
from rpb_jax.posteriors import Posterior, families
from rpb_jax.store import layout
from rpb_jax.trees import PyTree

Record = TypeVar("Record")
# The array that names a posterior's family. A Gaussian's file has none.
_FAMILY, _UNNAMED = "family", "gaussian"
_OWN_LOCK = re.compile(rb"(\d+\n.+\n(.*\n)*)?")


def as_directory(workdir: Any) -> pathlib.Path:
    """The path that a `workdir` argument names."""
    if not isinstance(workdir, str | os.PathLike):
        raise RpbError(f"workdir must be a path, not {workdir!r}")
    return pathlib.Path(workdir)


class BusyError(RpbError):
    """Another process holds a directory's lock."""


@contextlib.contextmanager
def locked(directory: pathlib.Path, *, wait: bool = False) -> Iterator[None]:
    """Creates the directory and keeps other processes out. The lock dies with its process."""
    path = directory / layout.LOCK
    # Locking would empty another's file. Ours is empty or, without flock, names its process.
    if path.is_file() and not _OWN_LOCK.fullmatch(path.read_bytes()):
        raise RpbError(f"{directory} holds a {layout.LOCK} of something else: choose another")
    lock = filelock.FileLock(path, blocking=wait)
    try:
        directory.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise RpbError(f"cannot use {directory} as a directory: {error.strerror}") from error
    try:
        lock.acquire()
    except filelock.Timeout:
        raise BusyError(f"another process is working in {directory}: wait for it to end") from None
    except OSError as error:
        raise RpbError(
            f"cannot lock {directory} ({error.strerror}): choose a directory that can be written, "
            "on a file system with locks"
        ) from error
    try:
        yield
    finally:
        lock.release()


def write_record(path: pathlib.Path, record: Any) -> None:
    """Stores dataclasses and plain data as JSON."""
    files.write_text(path, to_json(record))


def as_plain(record: Any) -> Any:
    """A record as JSON would give it back."""
    if dataclasses.is_dataclass(record) and not isinstance(record, type):
        # msgspec would leave out the defaults of fields that an older file does not have.
        record = dataclasses.asdict(record)
    return msgspec.json.decode(to_json(record))


def read_record(path: pathlib.Path, kind: type[Record]) -> Record:
    """Reads JSON as the given type, and refuses a damaged file or a newer format."""
    with _reading(path):
        plain = msgspec.json.decode(path.read_bytes())
    version = plain.get("format_version") if isinstance(plain, dict) else None
    if isinstance(version, int) and version > PRESENT.version:
        raise RpbError(
            f"{path} has format version {version}, and this release reads up to "
            f"{PRESENT.version}: upgrade rpb_jax"
        )
    with _reading(path):
        if isinstance(version, int) and version not in FORMATS:
            raise ValueError(f"there is no format version {version}")
        return msgspec.convert(plain, kind, str_keys=True)


def write_arrays(path: pathlib.Path, arrays: Mapping[str, Any]) -> None:
    """Writes an `.npz` whose bytes depend on the arrays alone, not on the time."""
    with files.replacing(path) as file, zipfile.ZipFile(file, "w") as archive:
        for name, array in arrays.items():
            array = np.asarray(array)
            if array.dtype.kind == "V":  # bfloat16 and its kin, which NumPy cannot read back.
                array = array.astype(np.float32)
            with archive.open(zipfile.ZipInfo(f"{name}.npy"), "w", force_zip64=True) as member:
                np.lib.format.write_array(member, array, allow_pickle=False)


def read_arrays(path: pathlib.Path) -> dict[str, np.ndarray]:
    with _reading(path), zipfile.ZipFile(path) as archive:
        if (damaged := archive.testzip()) is not None:
            raise ValueError(f"the checksum of {damaged} is wrong")
        return {
            name.removesuffix(".npy"): np.lib.format.read_array(
                archive.open(name), allow_pickle=False
            )
            for name in archive.namelist()
        }


def write_posterior(path: pathlib.Path, posterior: Posterior) -> None:
    """Stores a distribution of any registered family."""
    family = families.name_of(posterior)
    write_arrays(
        path, {**posterior.to_arrays(), **({} if family == _UNNAMED else {_FAMILY: family})}
    )


def read_posterior(path: pathlib.Path, like: PyTree | None = None) -> Posterior:
    """A stored distribution, in the shape of the parameters `like`, or else by path."""
    arrays = read_arrays(path)
    family = families.family_named(str(arrays.pop(_FAMILY, _UNNAMED)))
    try:
        return family.from_arrays(arrays, like)
    except (KeyError, ValueError) as error:
        raise RpbError(f"{path} cannot be used: {error}") from error


def read_network(workdir: pathlib.Path, t: int, like: PyTree) -> FixedNetwork:
    """The network that was drawn from π_t."""
    return FixedNetwork.from_arrays(read_arrays(workdir / layout.network_file(t)), like)


def shared_between_processes(record: Record | None, kind: type[Record]) -> Record | None:
    """The first process's record, in every process."""
    if jax.process_count() == 1:
        return record
    text = np.frombuffer(to_json(record).encode(), np.uint8)
    length = int(np.asarray(from_first_process(np.array(len(text)), np.array(0))))
    sent = text if len(text) == length else np.zeros(length, np.uint8)
    plain = msgspec.json.decode(np.asarray(from_first_process(sent, sent)).tobytes())
    return None if plain is None else msgspec.convert(plain, kind, str_keys=True)


def sha256(path: pathlib.Path) -> str:
    with _reading(path), open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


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


@contextlib.contextmanager
def _reading(path: pathlib.Path) -> Iterator[None]:
    try:
        yield
    except FileNotFoundError:
        raise RpbError(f"{path} is missing") from None
    except Exception as error:
        # Damage surfaces as zip, NumPy, JSON and memory errors of many types.
        raise RpbError(f"{path} is damaged: {str(error).partition(chr(10))[0]}") from error
