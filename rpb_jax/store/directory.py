"""The directory of a run, a stream, a sweep or stored predictions: its lock, files and hashes.

Nothing in it is a pickle, and every file is written whole or not at all.
"""

import contextlib
import dataclasses
import enum
import functools
import hashlib
import importlib.metadata
import io
import math
import os
import pathlib
import re
import zipfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, TypeVar

import filelock
import msgspec
import numpy as np

from rpb_jax.backend import processes
from rpb_jax.base import files
from rpb_jax.base.errors import RpbError
from rpb_jax.base.records import as_plain, differences
from rpb_jax.base.trees import PyTree, alike, by_path, shaped_like
from rpb_jax.engine.stages import FixedNetwork, StageClassifier
from rpb_jax.engine.workspace import stage_name
from rpb_jax.posteriors import families
from rpb_jax.posteriors.protocol import Posterior
from rpb_jax.store import upgrade

Record = TypeVar("Record")

CERTIFICATE = "certificate.json"
EVIDENCE = "evidence.json"
PREPROCESSING = "preprocessing.json"
METRICS = "metrics.jsonl"
CHECKPOINT = "checkpoint.npz"
PENDING = "pending.json"
POSTERIORS = "posteriors"
BATCHES = "batches"
_LOCK = ".lock"
# Ours is empty or, without flock, names its process.
_OWN_LOCK = re.compile(rb"(\d+\n.+\n(.*\n)*)?")
# The array that names a posterior's family. A Gaussian's file has none.
_FAMILY, _UNNAMED = "family", "gaussian"
# Other hardware and versions may round a bound or a KL differently by far less than this.
_TOLERANCE = 1e-9
_PROBLEMS_SHOWN = 4
_IDENTITY_LENGTH = 2 * hashlib.sha256().digest_size


class Kind(enum.Enum):
    """What a directory holds: the file that is written first, words for it, and its command."""

    COMPARISON = "comparison.json", "a comparison of models", "compare"
    PREDICTIONS = "stored_predictions.json", "a certificate of stored predictions", "certify"
    RUN = "run.json", "a run", "train"
    STREAM = "stream.json", "a stream", "update"
    SWEEP = "sweep.json", "a sweep", "sweep"

    def __init__(self, manifest: str, words: str, command: str) -> None:
        self.manifest, self.words, self.command = manifest, words, command


@dataclasses.dataclass(frozen=True)
class _CertifiedFiles:
    files: dict[str, str]


class BusyError(RpbError):
    """Another process is working in a directory."""

    def __init__(self, directory: "Directory") -> None:
        super().__init__(f"another process is working in {directory}: wait for it to end")


@dataclasses.dataclass(frozen=True)
class Directory:
    """A directory of results, which need not exist yet. Files go by their names within it.

    Attributes:
      path: Where it is.
      is_shared: Whether several processes use it together. The first alone then touches the disk,
        and all must make the same calls in the same order.
      identity: That of its run or stream. The arrays that are written carry it.
    """

    path: pathlib.Path
    is_shared: bool = False
    identity: str | None = None

    @classmethod
    def at(cls, workdir: Any, *, is_shared: bool = False) -> "Directory":
        """The directory that a `workdir` argument names."""
        return cls(files.resolve_path(workdir, "workdir"), is_shared)

    def __str__(self) -> str:
        return str(self.path)

    @property
    def kind(self) -> Kind | None:
        """What was begun here, if anything. A certificate tells, if the first file was lost."""
        begun = [kind for kind in Kind if self.has(kind.manifest)]
        if not begun and self.has(CERTIFICATE):
            with contextlib.suppress(RpbError):  # It may be a file of the user's.
                certified = self.record(CERTIFICATE, _CertifiedFiles).files
                begun = [kind for kind in Kind if kind.manifest in certified]
        return begun[0] if begun else None

    def with_identity(self, identity: str | None) -> "Directory":
        """The same directory, for the files of the run or stream that has this identity."""
        return dataclasses.replace(self, identity=identity)

    def seed_folders(self) -> list["Directory"]:
        """The runs of a directory that `train_seeds` filled, in the order of their seeds."""
        found = [] if self.kind else [p.parent for p in self.path.glob("seed_*/run.json")]
        return list(map(Directory, sorted(found, key=lambda path: (len(path.name), path.name))))

    def has(self, name: str) -> bool:
        """Whether something of this name is there. Refuses a directory that cannot be read."""
        path = self.path / name
        with self._reading(name):
            return self._as_first_sees(lambda: b"" if path.exists() else None) is not None

    def read(self, name: str) -> bytes:
        path = self.path / name
        with self._reading(name):
            content = self._as_first_sees(lambda: path.read_bytes() if path.is_file() else None)
        if content is None:
            raise RpbError(f"{path} is {'not a file' if self.has(name) else 'missing'}")
        return content

    def identity_of(self, name: str) -> str | None:
        """The identity that a JSON file has as a field, or an `.npz` as its archive's comment."""
        content = self.read(name)
        with self._reading(name):
            if name.endswith(".json"):
                return msgspec.json.decode(content).get("identity")
            comment = zipfile.ZipFile(io.BytesIO(content)).comment.decode()
            if len(comment) not in (0, _IDENTITY_LENGTH):
                raise ValueError("its end is cut off")
            return comment or None

    def check_identity(self, names: Iterable[str]) -> None:
        """Refuses a file that was made for another run or stream than this directory's."""
        strangers = [name for name in names if self.identity_of(name) != self.identity]
        if strangers:
            raise RpbError(
                f"{self.path / strangers[0]} was made with other data or settings, and does not "
                "belong to this result: restore the right file, or choose another directory"
            )

    def weights(self, name: str) -> dict[str, np.ndarray]:
        """The arrays of a stored distribution, as its `to_arrays` gave them."""
        arrays = self.arrays(weights_file(name))
        arrays.pop(_FAMILY, None)
        return arrays

    def record(self, name: str, kind: type[Record]) -> Record:
        """A JSON file as today's record. Refuses one that is damaged, or of a newer format."""
        content = self.read(name)
        with self._reading(name):
            plain = msgspec.json.decode(content)
        upgrade.check_version(plain, self.path / name)
        with self._reading(name):
            return upgrade.upgraded(plain, kind)

    def arrays(self, name: str) -> dict[str, np.ndarray]:
        content = self.read(name)
        with self._reading(name), np.load(io.BytesIO(content), allow_pickle=False) as archive:
            return dict(archive)

    def posterior(self, name: str, like: PyTree | None = None) -> Posterior:
        """A stored distribution, in the shape of the parameters `like`, or else by path."""
        arrays = self.arrays(weights_file(name))
        family = families.family_named(str(arrays.pop(_FAMILY, _UNNAMED)))
        try:
            return family.from_arrays(arrays, like)
        except (KeyError, ValueError) as error:
            raise RpbError(f"{self.path / weights_file(name)} cannot be used: {error}") from error

    def network(self, t: int, like: PyTree) -> FixedNetwork:
        """The one network that was drawn from π_t."""
        return FixedNetwork(shaped_like(like, self.arrays(network_file(t))))

    def write(self, name: str, text: str) -> None:
        if self._writes:
            files.write_text(self.path / name, text)

    def write_arrays(self, name: str, arrays: Mapping[str, Any]) -> None:
        """Writes an `.npz` whose bytes depend on the arrays alone, not on the time."""
        if not self._writes:
            return
        with files.replacing(self.path / name) as file, zipfile.ZipFile(file, "w") as archive:
            archive.comment = (self.identity or "").encode()
            for key, array in arrays.items():
                array = np.asarray(array)
                if array.dtype.kind == "V":  # bfloat16 and its kin, which NumPy cannot read back.
                    array = array.astype(np.float32)
                with archive.open(zipfile.ZipInfo(f"{key}.npy"), "w", force_zip64=True) as member:
                    np.lib.format.write_array(member, array, allow_pickle=False)

    def write_posterior(self, name: str, posterior: Posterior) -> None:
        """Stores a distribution of any registered family."""
        family = families.name_of(posterior)
        named = {} if family == _UNNAMED else {_FAMILY: family}
        self.write_arrays(weights_file(name), {**posterior.to_arrays(), **named})

    def remove(self, name: str) -> None:
        if self._writes:
            files.remove(self.path / name)

    @contextlib.contextmanager
    def locked(self, *, wait: bool = False) -> Iterator[None]:
        """Creates the directory and keeps other processes out. The lock dies with its process."""
        with contextlib.ExitStack() as held:
            if self._writes:
                held.enter_context(self._acquired(wait))
            yield

    def refuse_foreign_files(self, also: Iterable[str] = ()) -> None:
        """Refuses to start beside another result, or where a name that we write is taken."""
        if not self._writes:
            return
        owners = {kind.manifest: kind.words for kind in Kind}
        # Only the first process is here, so it must not wait for the others to read with it.
        seeds = Directory(self.path).seed_folders()
        owners |= {folder.path.name: "a run of several seeds" for folder in seeds}
        names = [*owners, CERTIFICATE, EVIDENCE, PREPROCESSING, METRICS, CHECKPOINT, PENDING]
        for name in (*names, POSTERIORS, BATCHES, *also):
            if self._is_taken(name):
                raise RpbError(
                    f"{self} holds {name}, which is of {owners.get(name, 'something else')} and "
                    "might be overwritten: choose another directory"
                )

    def holding_another(self, kind: Kind, difference: object) -> RpbError:
        """The refusal of a directory that was begun with other data or settings."""
        return RpbError(
            f"{self} holds {kind.words} with {difference}: choose another directory. (Settings "
            "that are chosen after seeing a result need new examples.)"
        )

    def write_certificate(self, certificate: Record, names: Iterable[str]) -> Record:
        """Adds these files' hashes to the certificate and writes it, which finishes the work."""
        sealed: Any = certificate
        hashes = sealed.files | {name: self._hash(name) for name in names}
        sealed = dataclasses.replace(sealed, files=hashes)
        self.write(CERTIFICATE, sealed.to_json())
        return sealed

    def certificate(self, kind: Kind, record: type[Record]) -> Record:
        """The certificate as it is stated, if this is a finished directory of that kind."""
        found = self.kind
        if found is Kind.SWEEP or (found is None and self.seed_folders()):
            raise RpbError(f"{self} holds several runs: name the folder of one, such as seed_0")
        if found not in (kind, None):
            raise RpbError(f"{self} holds {found.words} (`rpb {found.command}`), not {kind.words}")
        if not self.has(CERTIFICATE):
            if found is None:
                raise RpbError(f"{self} holds no {kind.name.lower()}: there is no {CERTIFICATE}")
            raise RpbError(f"the work in {self} is unfinished: repeat `rpb {kind.command}`")
        stated: Any = self.record(CERTIFICATE, record)
        self.check_hashes([kind.manifest], stated.files)
        return stated

    def check_hashes(self, names: Iterable[str], stated: Mapping[str, str]) -> None:
        """Refuses files that have changed since they were certified."""
        changed = [name for name in names if self._hash(name) != stated.get(name)]
        self.refuse(f"{name} is not the file that was certified" for name in changed)

    def check_stage(self, t: int, stated: Any, recomputed: StageClassifier) -> None:
        """Refuses a stage's `kl`, `log_ratio` or drawn network, unless its weights give them."""
        for name in ("kl", "log_ratio"):
            if not _close(said := getattr(stated, name), found := getattr(recomputed, name)):
                problem = (
                    f"stage {t} {name} is {said} in the evidence, but the weights give {found}"
                )
                self.refuse([problem])
        if recomputed.log_ratio is not None and isinstance(recomputed.classifier, FixedNetwork):
            stored, drawn = self.arrays(network_file(t)), by_path(recomputed.classifier.params)
            if stored.keys() != drawn.keys() or not all(
                alike(stored[p], drawn[p], 1e-6) for p in drawn
            ):
                self.refuse([f"the network of stage {t} is not the one that its seed draws"])

    def confirmed(self, stated: Record, recomputed: Record) -> Record:
        """The stated certificate, if it is what its evidence gives."""
        stated = upgrade.completed(stated, self.record(CERTIFICATE, dict), recomputed)
        said, found = as_plain(stated), as_plain(recomputed)
        # No evidence gives these.
        said["alarms"] = [alarm for alarm in said["alarms"] if alarm["cause"] is None]
        found |= {name: said[name] for name in ("format_version", "versions", "files")}
        self.refuse(
            f"{where} is {one} in the certificate, but the evidence gives {other}"
            for where, one, other in differences(said, found)
            if not _close(one, other)
        )
        return stated

    def refuse(self, problems: Iterable[str]) -> None:
        """Raises if there is any problem with the certificate, and names the first few."""
        if problems := list(problems):
            more = len(problems) - _PROBLEMS_SHOWN
            named = "; ".join(problems[:_PROBLEMS_SHOWN]) + f"; and {more} more" * (more > 0)
            raise RpbError(f"the certificate in {self} does not check out: {named}")

    @property
    def _writes(self) -> bool:
        return not self.is_shared or processes.is_first_process()

    def _as_first_sees(self, read: Callable[[], bytes | None]) -> bytes | None:
        return processes.read_by_first(read) if self.is_shared else read()

    def _is_taken(self, name: str) -> bool:
        path = self.path / name
        with self._reading(name):
            is_empty_folder = path.is_dir() and not path.suffix and not any(path.iterdir())
        return os.path.lexists(path) and not is_empty_folder

    def _hash(self, name: str) -> str:
        return hashlib.sha256(self.read(name)).hexdigest()

    def _acquired(self, wait: bool) -> Any:
        path = self.path / _LOCK
        # Locking would empty a file of the user's.
        with self._reading(_LOCK):
            is_foreign = path.is_file() and not _OWN_LOCK.fullmatch(path.read_bytes())
        if is_foreign:
            raise RpbError(f"{self} holds a {_LOCK} of something else: choose another")
        try:
            self.path.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise RpbError(f"cannot use {self} as a directory: {error.strerror}") from error
        try:
            return filelock.FileLock(path, blocking=wait).acquire()
        except filelock.Timeout:
            raise BusyError(self) from None
        except OSError as error:
            raise RpbError(
                f"cannot lock {self} ({error.strerror}): choose a directory that can be written, "
                "on a file system with locks"
            ) from error

    @contextlib.contextmanager
    def _reading(self, name: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if isinstance(error, OSError) and error.strerror:
                raise RpbError(f"{self.path / name} cannot be read: {error.strerror}") from error
            # Damage surfaces as zip, NumPy, JSON and memory errors of many types.
            cause = str(error).partition("\n")[0]
            raise RpbError(f"{self.path / name} is damaged: {cause}") from error


def weights_file(name: str) -> str:
    """Where the arrays of this name are kept."""
    return f"{POSTERIORS}/{name}.npz"


def posterior_file(t: int) -> str:
    """Where π_t is kept."""
    return weights_file(stage_name(t))


def network_file(t: int) -> str:
    """Where the one network that was drawn from π_t is kept."""
    return weights_file(f"network_{t}")


def with_versions(certificate: Record) -> Record:
    """The certificate with the versions of the packages that a result depends on."""
    return dataclasses.replace(certificate, versions=dict(_read_versions()))  # type: ignore[type-var]


@functools.cache
def _read_versions() -> dict[str, str]:
    """Read once: it takes a third of the time of a small comparison."""
    found = {}
    for package in ("rpb_jax", "jax", "flax", "optax", "numpy"):
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            found[package] = importlib.metadata.version(package)
    return found


def _close(one: Any, other: Any) -> bool:
    if isinstance(one, float) and isinstance(other, float):
        return math.isclose(one, other, rel_tol=_TOLERANCE, abs_tol=_TOLERANCE / 1000)
    return one == other
