"""Files that are written whole or not at all, and read without pickle."""

import contextlib
import hashlib
import os
import pathlib
import zipfile
from collections.abc import Iterator, Mapping
from typing import IO, Any, TypeVar

import filelock
import msgspec
import numpy as np

from rpb_jax.backend.trees import by_path
from rpb_jax.certificates.certificate import FORMAT_VERSION, to_json
from rpb_jax.errors import RpbError
from rpb_jax.posteriors.gaussian import Gaussian

Record = TypeVar("Record")
LOCK = ".lock"


@contextlib.contextmanager
def replacing(path: pathlib.Path) -> Iterator[IO[bytes]]:
    """A file that takes the place of `path` once it is complete and on the disk.

    The caller holds the directory's lock, so one temporary name is enough, and the next attempt
    overwrites what a killed process left under it.
    """
    partial = path.with_name(path.name + ".partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with open(partial, "wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        os.replace(partial, path)
        _sync_directory(path.parent)
    except OSError as error:
        raise RpbError(
            f"cannot write {path} ({error.strerror or error}): mend that, then run the same "
            "command again to go on"
        ) from error
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()


@contextlib.contextmanager
def locked(directory: pathlib.Path) -> Iterator[None]:
    """Creates the directory and keeps other processes out. The lock dies with its process."""
    lock = filelock.FileLock(directory / LOCK, blocking=False)
    try:
        directory.mkdir(parents=True, exist_ok=True)
        lock.acquire()
    except filelock.Timeout:
        raise RpbError(f"another process is working in {directory}: wait for it to end") from None
    except OSError as error:
        raise RpbError(f"cannot use {directory} as a directory: {error.strerror}") from error
    try:
        yield
    finally:
        lock.release()


def write_text(path: pathlib.Path, text: str) -> None:
    with replacing(path) as file:
        file.write(text.encode())


def write_record(path: pathlib.Path, record: Any) -> None:
    """Stores dataclasses and plain data as JSON."""
    write_text(path, to_json(record))


def as_plain(record: Any) -> Any:
    """A record as JSON would give it back."""
    return msgspec.json.decode(to_json(record))


def read_record(path: pathlib.Path, kind: type[Record]) -> Record:
    """Reads JSON as the given type, and refuses a damaged file or a newer format."""
    with _reading(path):
        plain = msgspec.json.decode(path.read_bytes())
    version = plain.get("format_version") if isinstance(plain, dict) else None
    if isinstance(version, int) and version > FORMAT_VERSION:
        raise RpbError(
            f"{path} has format version {version}, and this release reads up to "
            f"{FORMAT_VERSION}: upgrade rpb_jax"
        )
    with _reading(path):
        return msgspec.convert(plain, kind, str_keys=True)


def write_arrays(path: pathlib.Path, arrays: Mapping[str, Any]) -> None:
    """Writes an `.npz` whose bytes depend on the arrays alone, not on the time."""
    with replacing(path) as file, zipfile.ZipFile(file, "w") as archive:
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


def write_gaussian(path: pathlib.Path, gaussian: Gaussian) -> None:
    write_arrays(path, by_path(gaussian))


def read_gaussian(path: pathlib.Path) -> Gaussian:
    """A stored distribution, as two flat dictionaries by path."""
    parts: dict[str, dict[str, np.ndarray]] = {"mean": {}, "std": {}}
    for name, array in read_arrays(path).items():
        part, _, rest = name.partition("/")
        if part not in parts or array.dtype.kind != "f":
            raise RpbError(f"{path} is damaged: it holds {name}, of type {array.dtype}")
        parts[part][rest or by_path(array).popitem()[0]] = array
    return Gaussian(**parts)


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


def _sync_directory(directory: pathlib.Path) -> None:
    """Makes a rename last through a power cut, where the system can."""
    with contextlib.suppress(OSError):
        descriptor = os.open(directory, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
