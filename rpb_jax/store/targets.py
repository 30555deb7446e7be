"""The target that a run was trained for. Its certificate records that only if it was missed."""

import os
from collections.abc import Sequence

from rpb_jax.certificates.asking import Aim
from rpb_jax.engine.manifests import RunManifest
from rpb_jax.engine.offsets import parse_target_aim
from rpb_jax.store.directory import Directory, DirectoryKind


def find_run_target(manifest: RunManifest, classes: Sequence[str]) -> Aim | None:
    """The claim that a run's threshold was moved for, if any. `classes` are its certificate's."""
    pilot = (manifest.config or {}).get("pilot") or {}
    target = pilot.get("target")
    return parse_target_aim(target, classes) if target else None


def read_run_target(workdir: str | os.PathLike[str], classes: Sequence[str]) -> Aim | None:
    """The same for a directory that has been verified; None if it holds anything but a run."""
    directory = Directory.at(workdir)
    if directory.kind is not DirectoryKind.RUN:
        return None
    return find_run_target(directory.read_record(DirectoryKind.RUN.manifest, RunManifest), classes)
