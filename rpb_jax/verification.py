"""Checks a stored certificate, and with the data measures it again."""

import dataclasses
import os
from collections.abc import Iterator
from typing import Any

from rpb_jax.backend.processes import without_users_mesh
from rpb_jax.certificates import Certificate, Counts, Evidence
from rpb_jax.engine.inputs import as_feature_map, as_loss
from rpb_jax.errors import RpbError
from rpb_jax.run import load_run
from rpb_jax.store import checks, finished_runs, prediction_directory, records, start
from rpb_jax.stored_predictions import verify_predictions
from rpb_jax.training.losses import ZERO_ONE, Loss

# The same classifiers are drawn again, but other hardware may break near-ties the other way.
_TIES_PER_DRAW = 2e-4
_TIES = 2


@without_users_mesh()
def verify(
    workdir: str | os.PathLike[str],
    data: Any = None,
    model: Any = None,
    *,
    loss: Loss | str = ZERO_ONE,
    feature_map: Any = None,
    backbone: Any = None,
    **options: Any,
) -> Certificate:
    """Returns the run's certificate if it checks out, and raises `RpbError` naming what does not.

    Without `data` it checks the files' hashes, recomputes every KL and log-ratio from the stored
    weights, and every bound from the counts. Only measuring again shows that the counts are true.
    A certificate that checks out may still hold `alarms`: evidence against its assumptions.

    Args:
      workdir: The directory of a run, or of `certify_predictions`.
      data: The data that the run was trained on, as for `train`; or the stored predictions, as a
        table or the pair `(labels, predictions)`. A file is read as it was then.
      model: The run's model, unless that is a stock model. It is checked against the run.
      loss: The run's loss, for measuring again.
      feature_map: The run's own function, to be checked against it and for measuring again.
      backbone: Likewise a backbone's name or folder; by default the recorded one.
      **options: Further options for reading the file.
    """
    path = records.as_directory(workdir)
    for name in options if data is None else ():
        raise RpbError(f"--{name} is for measuring again, which needs --dataset")
    feature_map = as_feature_map(feature_map, backbone)
    if prediction_directory.holds_predictions(path):
        if model is not None or feature_map is not None or loss is not ZERO_ONE:
            raise RpbError(f"{path} is about stored predictions, which need no model or loss")
        return verify_predictions(path, data, options)
    if data is None:
        certificate = finished_runs.read(path).certificate
        start.check_feature_map(path, feature_map)
        if model is None:
            return certificate
    run = load_run(path, model, feature_map=feature_map)
    if data is not None:
        if (loss := as_loss(loss)).name != run.certificate.loss:
            raise RpbError(
                f"the run certifies the loss {run.certificate.loss!r}: pass it to measure again"
            )
        assert run.evidence is not None
        again = run.measure(data, loss=loss, **options)
        checks.refuse(path, list(_other_counts(run.evidence, again)))
    return run.certificate


def _other_counts(stated: Evidence, again: Evidence) -> Iterator[str]:
    """The counts that measuring again does not confirm."""
    tables: list[tuple[Any, ...]] = [
        (f"stage {t} counts", *(dataclasses.asdict(s.counts or Counts()) for s in pair))
        for t, pair in enumerate(zip(stated.stages, again.stages, strict=True), 1)
    ]
    if stated.mean_network and again.mean_network:
        pair = map(dataclasses.asdict, (stated.mean_network, again.mean_network))
        tables.append(("the mean network's count", *pair))
    if stated.confusions:
        tables.append(("the confusion table's cell", _cells(stated), _cells(again)))
    for title, said, found in tables:
        ties = _TIES + _TIES_PER_DRAW * sum(said.values())
        for name in said | found:
            if abs((one := said.get(name, 0)) - (other := found.get(name, 0))) > ties:
                yield f"{title} {name} is {one}, but measuring again gives {other}"


def _cells(evidence: Evidence) -> dict[str, int]:
    return {
        f"{(label, answer)} of {table.subgroup or 'all examples'}": count
        for table in evidence.confusions
        for label, answer, count in table.cells
    }
