"""The checks that runs and streams share: of hashes, of weights, and of the certificate."""

import contextlib
import dataclasses
import importlib.metadata
import math
import pathlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from rpb_jax.certificates.stated import in_format
from rpb_jax.engine.stages import Certified, FixedNetwork
from rpb_jax.errors import RpbError
from rpb_jax.formats import FORMATS, Format
from rpb_jax.store import layout, records
from rpb_jax.trees import by_path

# Other hardware and versions may round a bound or a KL differently by far less than this.
_TOLERANCE = 1e-9
_PROBLEMS_SHOWN = 4


def hashes(workdir: pathlib.Path, names: Iterable[str]) -> dict[str, str]:
    """The SHA-256 of each file."""
    return {name: records.sha256(workdir / name) for name in names}


def check_hashes(workdir: pathlib.Path, names: Iterable[str], stated: Mapping[str, str]) -> None:
    """Refuses files that have changed since they were certified."""
    changed = [name for name, now in hashes(workdir, names).items() if now != stated.get(name)]
    refuse(workdir, [f"{name} is not the file that was certified" for name in changed])


def check_stage(workdir: pathlib.Path, t: int, stated: Any, recomputed: Certified) -> None:
    """Refuses a KL, a log-ratio or a drawn network that the stored posteriors do not give.

    Args:
      workdir: The directory.
      t: The stage.
      stated: Its stored evidence, which has `kl` and `log_ratio`.
      recomputed: What the stored posteriors and the stored seed give.
    """
    for name in ("kl", "log_ratio"):
        said, found = getattr(stated, name), getattr(recomputed, name)
        if not _close(said, found):
            refuse(
                workdir,
                [f"stage {t} {name} is {said} in the evidence, but the weights give {found}"],
            )
    if recomputed.log_ratio is not None and isinstance(recomputed.classifier, FixedNetwork):
        stored = records.read_arrays(workdir / layout.network_file(t))
        drawn = by_path(recomputed.classifier.params)
        if stored.keys() != drawn.keys() or not all(_same(stored[p], drawn[p]) for p in drawn):
            refuse(workdir, [f"the network of stage {t} is not the one that its seed draws"])


def checked_certificate(workdir: pathlib.Path, stated: Any, recomputed: Any) -> Any:
    """The stored certificate, if it is what its evidence gives, with what its format lacks."""
    written = records.read_record(workdir / layout.CERTIFICATE, dict)
    format = FORMATS[stated.format_version]
    recomputed = in_format(recomputed, format)
    said, found = records.as_plain(stated), records.as_plain(recomputed)
    said["alarms"] = [a for a in said["alarms"] if a["cause"] is None]  # No evidence gives these.
    found |= {name: said[name] for name in ("versions", "files")}
    if not format.lists_claims:  # What later formats add was not stated.
        said, found = (only_fields_of(written, plain) for plain in (said, found))
    refuse(
        workdir,
        [
            f"{where} is {one} in the certificate, but the evidence gives {other}"
            for where, one, other in mismatches(said, found)
        ],
    )
    lacking = {field.name for field in dataclasses.fields(stated)} - written.keys()
    return dataclasses.replace(stated, **{name: getattr(recomputed, name) for name in lacking})


@contextlib.contextmanager
def reading_again(format: Format) -> Iterator[None]:
    """Adds to the refusal of a stored run's data that an earlier release may have misread them."""
    try:
        yield
    except RpbError as error:
        if format.reads_as_today:
            raise
        raise RpbError(
            f"{str(error).rstrip('.')}. If this is the same file, it now reads differently: the "
            "earlier release misread some files, and then its certificate is about other rows. "
            "Make it again in a new directory"
        ) from error


def mismatches(one: Any, other: Any) -> Iterator[tuple[str, Any, Any]]:
    """Where two records differ by more than rounding, with both values."""
    found = records.differences(records.as_plain(one), records.as_plain(other))
    return (difference for difference in found if not _close(*difference[1:]))


def versions() -> dict[str, str]:
    """The versions of the packages that a result depends on."""
    found = {}
    for package in ("rpb_jax", "jax", "flax", "optax", "numpy"):
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            found[package] = importlib.metadata.version(package)
    return found


def refuse(workdir: pathlib.Path, problems: Sequence[str]) -> None:
    """Raises if there is any problem, and names the first few."""
    if problems:
        more = len(problems) - _PROBLEMS_SHOWN
        named = "; ".join(problems[:_PROBLEMS_SHOWN]) + (f"; and {more} more" if more > 0 else "")
        raise RpbError(f"the certificate in {workdir} does not check out: {named}")


def only_fields_of(template: Any, plain: Any) -> Any:
    """Plain data without the fields that an earlier record of its kind does not have."""
    if isinstance(template, dict) and isinstance(plain, dict):
        return {name: only_fields_of(template[name], plain.get(name)) for name in template}
    if isinstance(template, list) and isinstance(plain, list) and len(template) == len(plain):
        return [only_fields_of(*pair) for pair in zip(template, plain, strict=True)]
    return plain


def _same(stored: np.ndarray, drawn: np.ndarray) -> bool:
    slack = 1e-6 * np.abs(drawn).max(initial=0)
    return stored.shape == np.shape(drawn) and np.allclose(stored, drawn, 0, slack)


def _close(one: Any, other: Any) -> bool:
    if isinstance(one, float) and isinstance(other, float):
        return math.isclose(one, other, rel_tol=_TOLERANCE, abs_tol=_TOLERANCE / 1000)
    return one == other
