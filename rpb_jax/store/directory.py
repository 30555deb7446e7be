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
from typing import Any, NamedTuple, TypeVar

import filelock
import msgspec
import numpy as np
from jax.typing import ArrayLike

from rpb_jax.backend import processes
from rpb_jax.base import files
from rpb_jax.base.errors import RpbError
from rpb_jax.base.records import as_plain, find_changed_entries
from rpb_jax.base.trees import PyTree, are_within_tolerance, flatten_by_path, unflatten_like
from rpb_jax.certificates.evidence import StageEvidence
from rpb_jax.certificates.stream_records import BatchEvidence
from rpb_jax.engine.stages import FixedNetwork, StageClassifier
from rpb_jax.engine.workspace import name_stage
from rpb_jax.posteriors import families
from rpb_jax.posteriors.protocol import Posterior
from rpb_jax.store import upgrade

FileRecord = TypeVar("FileRecord")
AnyCertificate = TypeVar("AnyCertificate")

CERTIFICATE = "certificate.json"
EVIDENCE = "evidence.json"
PREPROCESSING = "preprocessing.json"
METRICS = "metrics.jsonl"
CHECKPOINT = "checkpoint.npz"
PENDING = "pending.json"
POSTERIORS = "posteriors"
BATCHES = "batches"
_WRITTEN_NAMES = (
    CERTIFICATE,
    EVIDENCE,
    PREPROCESSING,
    METRICS,
    CHECKPOINT,
    PENDING,
    POSTERIORS,
    BATCHES,
)
_LOCK = ".lock"
# Our lock file is empty or, where there is no flock, names its process and host.
_OWN_LOCK = re.compile(rb"(\d+\n.+\n(.*\n)*)?")
# The array that names a posterior's family. A Gaussian's file has none.
_FAMILY_ARRAY = "family"
_DEFAULT_FAMILY = "gaussian"
# Other hardware and versions may round a bound or a KL differently by far less than this.
_BOUND_TOLERANCE = 1e-9
# The same for the float32 weights of a drawn network, relative to an array's largest entry.
_WEIGHT_TOLERANCE = 1e-6
_PROBLEMS_SHOWN = 4
_IDENTITY_LENGTH = 2 * hashlib.sha256().digest_size


class DirectoryKind(enum.Enum):
    """What a directory holds.

    Attributes:
      manifest: The name of the file that is written first, by which the kind is known.
      words: What a message calls it.
      command: The verb of `rpb` that makes it.
    """

    COMPARISON = "comparison.json", "a comparison of models", "compare"
    PREDICTIONS = "stored_predictions.json", "a certificate of stored predictions", "certify"
    RUN = "run.json", "a run", "train"
    STREAM = "stream.json", "a stream", "update"
    SWEEP = "sweep.json", "a sweep", "sweep"

    def __init__(self, manifest: str, words: str, command: str) -> None:
        self.manifest = manifest
        self.words = words
        self.command = command


@dataclasses.dataclass(frozen=True)
class _CertifiedFiles:
    """The field of any certificate that has the hashes of its files, by their names."""

    files: dict[str, str]


class StoredDistribution(NamedTuple):
    """The content of a distribution's file.

    Attributes:
      path: The file, for messages.
      family: The name that the distribution's class is registered under.
      arrays: What its `to_arrays` gave.
    """

    path: pathlib.Path
    family: str
    arrays: dict[str, np.ndarray]

    def to_posterior(self, like: PyTree | None = None) -> Posterior:
        """The distribution, in the shape of the parameters `like`, or else as arrays by path."""
        family = families.get_family(self.family)
        try:
            # A copy, since a family of the user's own may take arrays out of it.
            return family.from_arrays(dict(self.arrays), like)
        except (KeyError, ValueError) as error:
            raise RpbError(f"{self.path} cannot be used: {error}") from error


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
    def at(cls, workdir: str | os.PathLike[str], *, is_shared: bool = False) -> "Directory":
        """The directory that a `workdir` argument names."""
        return cls(files.resolve_path(workdir, "workdir"), is_shared)

    def __str__(self) -> str:
        return str(self.path)

    @property
    def kind(self) -> DirectoryKind | None:
        """What was begun here, if anything. A certificate tells, if the first file was lost."""
        begun = [kind for kind in DirectoryKind if self.has(kind.manifest)]
        if not begun and self.has(CERTIFICATE):
            with contextlib.suppress(RpbError):  # It may be a file of the user's.
                certified = self.read_record(CERTIFICATE, _CertifiedFiles).files
                begun = [kind for kind in DirectoryKind if kind.manifest in certified]
        return begun[0] if begun else None

    def with_identity(self, identity: str | None) -> "Directory":
        """The same directory, for the files of the run or stream that has this identity."""
        return dataclasses.replace(self, identity=identity)

    def list_seed_folders(self) -> list["Directory"]:
        """The runs of a directory that `train_seeds` filled, in the order of their seeds."""
        if self.kind is not None:
            return []
        folders = [manifest.parent for manifest in self.path.glob("seed_*/run.json")]
        folders.sort(key=lambda folder: (len(folder.name), folder.name))
        return [Directory(folder) for folder in folders]

    def has(self, name: str) -> bool:
        """Whether something of this name is there. Refuses a directory that cannot be read."""
        path = self.path / name
        with self._explain_read_errors(name):
            # Processes share bytes or None, so empty bytes stand for "it is there".
            answer = self._read_once_for_all(lambda: b"" if path.exists() else None)
        return answer is not None

    def read(self, name: str) -> bytes:
        """The content of a file. Refuses one that is missing or cannot be read."""
        path = self.path / name
        with self._explain_read_errors(name):
            content = self._read_once_for_all(lambda: path.read_bytes() if path.is_file() else None)
        if content is None:
            problem = "not a file" if self.has(name) else "missing"
            raise RpbError(f"{path} is {problem}")
        return content

    def _read_identity(self, name: str) -> str | None:
        """Reads the hash that says which run or stream a file belongs to; None if it has none.

        A JSON file has it as a field, and an `.npz` as the comment at the very end of its archive.
        """
        content = self.read(name)
        with self._explain_read_errors(name):
            if name.endswith(".json"):
                return msgspec.json.decode(content).get("identity")
            comment = zipfile.ZipFile(io.BytesIO(content)).comment.decode()
            if len(comment) not in (0, _IDENTITY_LENGTH):
                raise ValueError("its end is cut off")
            return comment or None

    def check_identity(self, names: Iterable[str]) -> None:
        """Refuses a file that was made for another run or stream than this directory's."""
        foreign = [name for name in names if self._read_identity(name) != self.identity]
        if foreign:
            raise RpbError(
                f"{self.path / foreign[0]} was made with other data or settings, and does not "
                "belong to this result: restore the right file, or choose another directory"
            )

    def read_record(self, name: str, kind: type[FileRecord]) -> FileRecord:
        """A JSON file as today's record. Refuses one that is damaged, or of a newer format."""
        content = self.read(name)
        with self._explain_read_errors(name):
            plain = msgspec.json.decode(content)
        upgrade.check_version(plain, self.path / name)
        with self._explain_read_errors(name):
            return upgrade.convert_record(plain, kind)

    def read_arrays(self, name: str) -> dict[str, np.ndarray]:
        """Reads an `.npz`. Refuses one that is damaged, or holds a pickle."""
        content = io.BytesIO(self.read(name))
        with self._explain_read_errors(name), np.load(content, allow_pickle=False) as archive:
            return dict(archive)

    def read_distribution(self, name: str) -> StoredDistribution:
        """Reads the arrays of the distribution with this name, such as "stage_1"."""
        file = locate_weights(name)
        arrays = self.read_arrays(file)
        family = str(arrays.pop(_FAMILY_ARRAY, _DEFAULT_FAMILY))
        return StoredDistribution(self.path / file, family, arrays)

    def read_posterior(self, name: str, like: PyTree | None = None) -> Posterior:
        """Reads a distribution, in the shape of the parameters `like`, or else by path."""
        return self.read_distribution(name).to_posterior(like)

    def read_network(self, t: int, like: PyTree) -> FixedNetwork:
        """Reads the one network that was drawn from π_t, in the shape of the parameters `like`."""
        return FixedNetwork(unflatten_like(like, self.read_arrays(locate_network(t))))

    def write(self, name: str, text: str) -> None:
        """Writes a text file, whole or not at all."""
        if self._may_write:
            files.write_text(self.path / name, text)

    def write_arrays(self, name: str, arrays: Mapping[str, ArrayLike]) -> None:
        """Writes an `.npz` whose bytes depend on the arrays alone, not on the time."""
        if not self._may_write:
            return
        with (
            files.open_replacement(self.path / name) as file,
            zipfile.ZipFile(file, "w") as archive,
        ):
            archive.comment = (self.identity or "").encode()
            for key, array in arrays.items():
                array = np.asarray(array)
                if array.dtype.kind == "V":  # bfloat16 and its kin, which NumPy cannot read back.
                    array = array.astype(np.float32)
                with archive.open(zipfile.ZipInfo(f"{key}.npy"), "w", force_zip64=True) as member:
                    np.lib.format.write_array(member, array, allow_pickle=False)

    def write_posterior(self, name: str, posterior: Posterior) -> None:
        """Stores a distribution of any registered family."""
        family = families.get_family_name(posterior)
        arrays = dict(posterior.to_arrays())
        if family != _DEFAULT_FAMILY:
            arrays[_FAMILY_ARRAY] = np.asarray(family)
        self.write_arrays(locate_weights(name), arrays)

    def remove(self, name: str) -> None:
        """Removes a file, if it is there."""
        if self._may_write:
            files.remove(self.path / name)

    @contextlib.contextmanager
    def lock(self, *, wait: bool = False) -> Iterator[None]:
        """Creates the directory and keeps other processes out. The lock dies with its process."""
        with contextlib.ExitStack() as stack:
            if self._may_write:
                stack.enter_context(self._acquire_lock(wait))
            yield

    def refuse_foreign_files(self, also: Iterable[str] = ()) -> None:
        """Refuses to start beside another result, or where a name that we write is taken.

        `also` has further names that the caller will write.
        """
        if not self._may_write:
            return
        owners = {kind.manifest: kind.words for kind in DirectoryKind}
        # Only the first process is here, so it must not wait for the others to read with it.
        for folder in Directory(self.path).list_seed_folders():
            owners[folder.path.name] = "a run of several seeds"
        for name in (*owners, *_WRITTEN_NAMES, *also):
            if self._is_taken(name):
                owner = owners.get(name, "something else")
                raise RpbError(
                    f"{self} holds {name}, which is of {owner} and might be overwritten: choose "
                    "another directory"
                )

    def make_mismatch_error(self, kind: DirectoryKind, difference: object) -> RpbError:
        """Makes the error for a directory that was begun with other data or settings."""
        return RpbError(
            f"{self} holds {kind.words} with {difference}: choose another directory. (Settings "
            "that are chosen after seeing a result need new examples.)"
        )

    def write_certificate(
        self, certificate: AnyCertificate, names: Iterable[str]
    ) -> AnyCertificate:
        """Adds these files' hashes to the certificate and writes it, which finishes the work."""
        sealed: Any = certificate
        hashes = sealed.files | {name: self._hash(name) for name in names}
        sealed = dataclasses.replace(sealed, files=hashes)
        self.write(CERTIFICATE, sealed.to_json())
        return sealed

    def read_certificate(self, kind: DirectoryKind, record: type[AnyCertificate]) -> AnyCertificate:
        """Reads the certificate as it is stated, and checks only the hash of the manifest.

        Refuses a directory that is unfinished, or of another kind.
        """
        found = self.kind
        if found is DirectoryKind.SWEEP or (found is None and self.list_seed_folders()):
            manifests = sorted(self.path.glob("**/seed_*/run.json"))
            example = f", such as {manifests[0].parent}" if manifests else ""
            raise RpbError(f"{self} holds several runs: name the folder of one{example}")
        if found not in (kind, None):
            raise RpbError(f"{self} holds {found.words} (`rpb {found.command}`), not {kind.words}")
        if not self.has(CERTIFICATE):
            if found is None:
                raise RpbError(f"{self} holds no {kind.name.lower()}: there is no {CERTIFICATE}")
            raise RpbError(f"the work in {self} is unfinished: repeat `rpb {kind.command}`")
        stated: Any = self.read_record(CERTIFICATE, record)
        self.check_hashes([kind.manifest], stated.files)
        return stated

    def check_hashes(self, names: Iterable[str], stated: Mapping[str, str]) -> None:
        """Refuses files that have changed since they were certified."""
        changed = [name for name in names if self._hash(name) != stated.get(name)]
        self.refuse_if_any(f"{name} is not the file that was certified" for name in changed)

    def check_stage(
        self, t: int, stated: StageEvidence | BatchEvidence, recomputed: StageClassifier
    ) -> None:
        """Refuses a stage's `kl`, `log_ratio` or drawn network, unless its weights give them."""
        for name in ("kl", "log_ratio"):
            said = getattr(stated, name)
            found = getattr(recomputed, name)
            if not _is_same_but_for_rounding(said, found):
                self.refuse_if_any(
                    [f"stage {t} {name} is {said} in the evidence, but the weights give {found}"]
                )
        if recomputed.log_ratio is None or not isinstance(recomputed.classifier, FixedNetwork):
            return
        stored = self.read_arrays(locate_network(t))
        drawn = flatten_by_path(recomputed.classifier.params)
        is_same_network = stored.keys() == drawn.keys() and all(
            are_within_tolerance(stored[path], drawn[path], _WEIGHT_TOLERANCE) for path in drawn
        )
        if not is_same_network:
            self.refuse_if_any([f"the network of stage {t} is not the one that its seed draws"])

    def confirm_certificate(
        self, stated: AnyCertificate, recomputed: AnyCertificate
    ) -> AnyCertificate:
        """Returns the stated certificate, and refuses it unless its evidence gives the same."""
        stated = upgrade.complete_certificate(
            stated, self.read_record(CERTIFICATE, dict), recomputed
        )
        said = as_plain(stated)
        found = as_plain(recomputed)
        # No evidence gives the alarms that are doubts about the data, nor the following fields.
        said["alarms"] = [alarm for alarm in said["alarms"] if alarm["cause"] is None]
        for name in ("format_version", "versions", "files"):
            found[name] = said[name]
        self.refuse_if_any(
            f"{where} is {one} in the certificate, but the evidence gives {other}"
            for where, one, other in find_changed_entries(said, found)
            if not _is_same_but_for_rounding(one, other)
        )
        return stated

    def refuse_if_any(self, problems: Iterable[str]) -> None:
        """Raises if there is any problem with the certificate, and names the first few."""
        problems = list(problems)
        if not problems:
            return
        shown = "; ".join(problems[:_PROBLEMS_SHOWN])
        if len(problems) > _PROBLEMS_SHOWN:
            shown += f"; and {len(problems) - _PROBLEMS_SHOWN} more"
        raise RpbError(f"the certificate in {self} does not check out: {shown}")

    @property
    def _may_write(self) -> bool:
        return not self.is_shared or processes.is_first_process()

    def _read_once_for_all(self, read: Callable[[], bytes | None]) -> bytes | None:
        """Calls `read`. In a shared directory the first process does, and tells the others."""
        return processes.read_by_first(read) if self.is_shared else read()

    def _is_taken(self, name: str) -> bool:
        """Whether anything has this name, but for an empty folder where we would make one."""
        path = self.path / name
        with self._explain_read_errors(name):
            is_empty_folder = path.is_dir() and not path.suffix and not any(path.iterdir())
        return os.path.lexists(path) and not is_empty_folder

    def _hash(self, name: str) -> str:
        return hashlib.sha256(self.read(name)).hexdigest()

    def _acquire_lock(self, wait: bool) -> filelock.AcquireReturnProxy:
        """Creates the directory and locks it. Unless it is to `wait`, refuses one that is busy.

        Also refuses a directory whose `.lock` file has content that we did not write.
        """
        path = self.path / _LOCK
        # `filelock` truncates the file that it locks, which must not be one of the user's.
        with self._explain_read_errors(_LOCK):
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
    def _explain_read_errors(self, name: str) -> Iterator[None]:
        """Turns any error in reading or parsing this file into an `RpbError` that names it."""
        try:
            yield
        except Exception as error:
            if isinstance(error, OSError) and error.strerror:
                raise RpbError(f"{self.path / name} cannot be read: {error.strerror}") from error
            # Damage surfaces as zip, NumPy, JSON and memory errors of many types.
            cause = str(error).partition("\n")[0]
            raise RpbError(f"{self.path / name} is damaged: {cause}") from error


def locate_weights(name: str) -> str:
    """The file, within a directory, that holds the arrays of this name."""
    return f"{POSTERIORS}/{name}.npz"


def locate_posterior(t: int) -> str:
    """The file that holds π_t."""
    return locate_weights(name_stage(t))


def locate_network(t: int) -> str:
    """The file that holds the one network that was drawn from π_t."""
    return locate_weights(f"network_{t}")


def with_versions(certificate: AnyCertificate) -> AnyCertificate:
    """The certificate with the versions of the packages that a result depends on."""
    return dataclasses.replace(certificate, versions=dict(_read_versions()))  # type: ignore[type-var]


@functools.cache
def _read_versions() -> dict[str, str]:
    """The installed versions. Reading them takes a third of the time of a small comparison."""
    found = {}
    for package in ("rpb_jax", "jax", "flax", "optax", "numpy"):
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            found[package] = importlib.metadata.version(package)
    return found


def _is_same_but_for_rounding(one: object, other: object) -> bool:
    if isinstance(one, float) and isinstance(other, float):
        return math.isclose(one, other, rel_tol=_BOUND_TOLERANCE, abs_tol=_BOUND_TOLERANCE / 1000)
    return one == other
