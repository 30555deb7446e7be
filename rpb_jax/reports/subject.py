"""What a report knows of one directory, after checking it."""

import dataclasses
import json
import pathlib
from typing import Any

from rpb_jax.certificates.accounting import StageBounds, stage_bounds
from rpb_jax.certificates.certificate import Certificate
from rpb_jax.certificates.stream import StreamCertificate
from rpb_jax.errors import RpbError
from rpb_jax.store import finished_runs, layout, records
from rpb_jax.streams import stored

PARTS = ("error", "sampling of classifiers", "confidence", "KL")
# With this many examples the confidence term vanishes, and the sampling term is all that is left.
_ENDLESS = 10**15


@dataclasses.dataclass(frozen=True)
class Subject:
    """A verified run or stream, its settings in words, and its training curves by stage."""

    name: str
    certificate: Certificate | StreamCertificate
    settings: dict[str, Any]
    curves: dict[str, list[dict[str, float]]]


def read_subject(workdir: pathlib.Path) -> Subject:
    """Refuses a directory that does not pass `verify`."""
    if stored.is_stream(workdir):
        certificate = stored.verify(workdir)
        start = records.read_record(workdir / layout.STREAM_MANIFEST, stored.StreamManifest)
        settings = {"model": start.model, "preset": start.preset, "seed": start.seed}
        return Subject(str(workdir), certificate, settings | dataclasses.asdict(start.budget), {})
    manifest, _, run_certificate = finished_runs.read(workdir)
    settings = {"data": manifest.dataset, "model": manifest.model, "seed": manifest.seed}
    return Subject(str(workdir), run_certificate, settings | manifest.recipe, _curves(workdir))


def parts_of_bounds(certificate: Certificate) -> dict[int, dict[str, list[float]]]:
    """For each evaluated stage, `bound` and `tightest` as running sums over `PARTS`.

    Each sum is the whole recursion again, with only the parts so far switched on.
    """
    sums = {}
    previous = [StageBounds(), StageBounds()]
    for t, stage in enumerate(certificate.stages, 1):
        if stage.counts is None:
            previous = [StageBounds(), StageBounds()]
            continue
        error = stage.counts.posterior_error
        if stage.kl is None:
            previous = [StageBounds(error, error), StageBounds(stage.bound, stage.tightest)]
        else:
            previous = [
                stage_bounds(
                    stage.counts,
                    kl=0.0,
                    n=n,
                    gamma=stage.gamma,
                    shares={share.claim: share for share in certificate.ledger if share.stage == t},
                    reference={"previous": before, "deterministic": StageBounds()}.get(
                        stage.reference
                    ),
                )
                for n, before in zip((_ENDLESS, stage.n_eval), previous, strict=True)
            ]
        sums[t] = {
            name: [error, *(getattr(partial, name) for partial in previous), getattr(stage, name)]
            for name in ("bound", "tightest")
        }
    return sums


def _curves(workdir: pathlib.Path) -> dict[str, list[dict[str, float]]]:
    path = workdir / layout.METRICS
    curves: dict[str, list[dict[str, float]]] = {}
    try:
        for line in path.read_text().splitlines() if path.exists() else ():
            record = json.loads(line)
            values = {name: float(record[name]) for name in ("step", "objective", "error", "kl")}
            curves.setdefault(str(record["name"]), []).append(values)
    except (ValueError, KeyError, TypeError) as error:
        raise RpbError(f"{path} is damaged: delete it to report without curves") from error
    return curves
