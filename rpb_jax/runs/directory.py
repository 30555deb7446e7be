"""The run directory: its files, and the journal that lets a run resume from them."""

import dataclasses
import json
import pathlib
import time
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from rpb_jax.backend.processes import from_first_process
from rpb_jax.backend.trees import shaped_like
from rpb_jax.certificates.certificate import FORMAT_VERSION
from rpb_jax.certificates.plan import Plan
from rpb_jax.errors import RpbError
from rpb_jax.posteriors.gaussian import Gaussian
from rpb_jax.runs import storage
from rpb_jax.runs.fitting import REFERENCE, stage_name
from rpb_jax.runs.journal import Journal, Progress, Tree

MANIFEST = "run.json"
STREAM_MANIFEST = "stream.json"
CERTIFICATE = "certificate.json"
EVIDENCE = "evidence.json"
PREPROCESSING = "preprocessing.json"
METRICS = "metrics.jsonl"
POSTERIORS = "posteriors"
FROZEN = f"{POSTERIORS}/frozen.npz"
PROBE = f"{POSTERIORS}/probe.npz"
CHECKPOINT = "checkpoint.npz"

CHECKPOINT_SECONDS = 30.0


@dataclasses.dataclass(frozen=True, kw_only=True)
class Manifest:
    """All that a run was started with. It is written first, and never changes.

    Attributes:
      seed: The seed of the shuffle and of all keys.
      dataset: The data's name, for the reader; `fingerprints` identify it.
      fingerprints: The hashes of the data.
      scaling: The argument of `prepare`.
      declared_classes: Whether the user declared the classes.
      model: The model's name.
      stock_model: Whether that names a stock model. Any other is never imported from here.
      loss: The loss's name.
      plan: The plan.
      recipe: The recipe's fields.
    """

    format_version: int = FORMAT_VERSION
    seed: int
    dataset: str
    fingerprints: dict[str, str]
    scaling: str
    declared_classes: bool
    model: str
    stock_model: bool
    loss: str
    plan: Plan
    recipe: dict[str, Any]


def weights_file(name: str) -> str:
    """Where the distribution of this name is kept."""
    return f"{POSTERIORS}/{name}.npz"


def certified_files(plan: Plan) -> list[str]:
    """The files that a certificate rests on, and holds the hashes of."""
    names = [stage_name(t) for t in range(len(plan.stages) + 1)]
    names += [REFERENCE] if plan.reference_train else []
    return [MANIFEST, EVIDENCE, PREPROCESSING, FROZEN, PROBE, *map(weights_file, names)]


def read_weights(path: pathlib.Path, template: Any) -> Gaussian:
    """A stored distribution, in the shape of the model's parameters."""
    return Gaussian(*(shaped_like(template, part) for part in storage.read_gaussian(path)))


class DirectoryJournal(Journal):
    """Keeps finished stages and a checkpoint. Of several processes, the first alone has files."""

    def __init__(
        self, directory: pathlib.Path, listener: Callable[[Progress], None] | None, total: float
    ) -> None:
        super().__init__(listener, total)
        self._directory, self._last_checkpoint = directory, time.monotonic()
        self._has_files = jax.process_index() == 0

    def finished(self, name: str, template: Gaussian) -> Gaussian | None:
        path = self._directory / weights_file(name)
        found = self._has_files and path.exists()
        return from_first_process(read_weights(path, template.mean) if found else None, template)

    def keep(self, name: str, gaussian: Gaussian, curves: list[dict[str, float]]) -> None:
        if not self._has_files:
            return
        # The curves go first: if the weights then fail, the stage is redone and replaces them.
        path = self._directory / METRICS
        lines = path.read_text(errors="replace").splitlines() if path.exists() else []
        lines = [line for line in lines if f'"{name}"' not in line]
        lines += [json.dumps({"name": name, **record}) for record in curves]
        storage.write_text(path, "".join(f"{line}\n" for line in lines))
        storage.write_gaussian(self._directory / weights_file(name), gaussian)
        (self._directory / CHECKPOINT).unlink(missing_ok=True)

    def restore(self, name: str, start: Tree) -> Tree:
        found = self._read_checkpoint(name, start) if self._has_files else None
        restored = from_first_process(found, start)
        return start if restored is None else restored

    def checkpoint(self, name: str, state: object) -> None:
        if self._has_files and time.monotonic() - self._last_checkpoint >= CHECKPOINT_SECONDS:
            leaves = {f"{name}/{i}": leaf for i, leaf in enumerate(jax.tree.leaves(state))}
            storage.write_arrays(self._directory / CHECKPOINT, leaves)
            self._last_checkpoint = time.monotonic()

    def _read_checkpoint(self, name: str, start: Tree) -> Tree | None:
        path = self._directory / CHECKPOINT
        try:
            arrays = storage.read_arrays(path) if path.exists() else {}
        except RpbError as error:
            raise RpbError(f"{error}; delete it to go on from the last finished stage") from error
        if f"{name}/0" not in arrays:
            return None
        leaves, structure = jax.tree.flatten(start)
        if [array.shape for array in arrays.values()] != [np.shape(leaf) for leaf in leaves]:
            raise RpbError(f"{path} is of another optimizer; delete it to restart its stage")
        typed = [
            array.astype(leaf.dtype) for array, leaf in zip(arrays.values(), leaves, strict=True)
        ]
        return jax.tree.unflatten(structure, typed)
