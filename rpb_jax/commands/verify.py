"""`rpb verify`: checks a stored certificate, and with the data measures it again."""

import dataclasses
import os
from collections.abc import Mapping
from typing import Any

from rpb_jax.backend.processes import without_users_mesh
from rpb_jax.base.errors import RpbError
from rpb_jax.certificates.accounting import certify
from rpb_jax.certificates.certificate import Certificate
from rpb_jax.certificates.recounting import disagreements
from rpb_jax.certificates.wording import terms_of
from rpb_jax.commands.certify import model_file_of
from rpb_jax.commands.verify_comparison import verify_comparison
from rpb_jax.data import inspection, stored_outcomes
from rpb_jax.data.messages import warn
from rpb_jax.engine import inputs
from rpb_jax.engine.stored_predictions import counted, read_like
from rpb_jax.run import Run, open_run
from rpb_jax.store import results, start, upgrade
from rpb_jax.store.directory import Directory, Kind
from rpb_jax.training.losses import ZERO_ONE, Loss


@without_users_mesh()
def verify(
    workdir: str | os.PathLike[str],
    data: Any = None,
    model: Any = None,
    *,
    loss: Loss | str = ZERO_ONE,
    feature_map: Any = None,
    backbone: Any = None,
    model_file: str | os.PathLike[str] | None = None,
    **options: Any,
) -> Any:
    """Returns a certificate if it checks out, and raises `RpbError` naming what does not.

    Without `data` it checks the files' hashes, recomputes every KL and log-ratio from the stored
    weights, and every bound from the counts. Only measuring again shows that the counts are true.
    A certificate that checks out may still hold `alarms`: evidence against its assumptions. A
    test set that is not the run's own is measured, and any alarm that it raises is added to them.
    So is whatever would get the data refused today.

    Args:
      workdir: The directory of a run, a stream, stored predictions or a comparison.
      data: The data that the run was trained on, as for `train`; or the stored predictions, as a
        table or the pair `(labels, predictions)`. A file is read as it was then.
        For a comparison, its pool.
      model: The run's model, unless that is a built-in model. It is checked against the run.
      loss: The run's loss, for measuring again, unless that is a built-in loss.
      feature_map: The run's own function, to be checked against it and for measuring again.
      backbone: Likewise a backbone's name or folder; by default the recorded one.
      model_file: For stored predictions, a file that must have the hash which they recorded.
      **options: Further options for reading the file. A comparison takes its `labels` or
        `labels_file`, and `old` and `new` if they were in memory or have moved.
    """
    directory, feature_map = Directory.at(workdir), inputs.given_feature_map(feature_map, backbone)
    # Stored answers and passes may come as arrays, which are data of their own.
    as_arrays = {Kind.PREDICTIONS: "passed", Kind.COMPARISON: "old"}
    has_data = data is not None or (directory.kind and as_arrays.get(directory.kind)) in options
    if options and not has_data:
        raise RpbError(f"--{next(iter(options))} is for measuring again, which needs --dataset")
    if directory.kind is Kind.COMPARISON:
        if feature_map is not None or model_file is not None:
            raise RpbError(f"{directory} holds a comparison: give only its pool and its models")
        return verify_comparison(directory, data, model, loss, options)
    if directory.kind is Kind.PREDICTIONS:
        if model is not None or feature_map is not None:
            raise RpbError(f"{directory} is about stored predictions, which need no model")
        return _of_predictions(directory, data, loss, model_file, options)
    if model_file is not None:
        raise RpbError(
            f"--model_file is for stored predictions, and {directory} holds its own model"
        )
    if data is not None:
        if directory.kind is Kind.STREAM:
            raise RpbError("a stream cannot be measured again: leave --dataset and its options out")
        return _measured_again(
            directory, open_run(directory, model, feature_map), data, loss, options
        )
    manifest, certificate = results.read(directory)
    if model is not None:
        start.read(directory, manifest, model, feature_map)
    elif (mapping := start.read_encoder(directory, feature_map).mapping) and feature_map is None:
        mapping.recorded.check_files()
    return certificate


def _measured_again(
    directory: Directory, run: Run, data: Any, loss: Loss | str, options: Mapping[str, Any]
) -> Certificate:
    again, sample = run._measured(data, None, run._certified_loss(loss), options)
    as_then = upgrade.counted_as_then(run.manifest, run.evidence, again)
    # Where a test set's groups are unknown, every row is measured.
    directory.refuse(disagreements(run.evidence, as_then, run.plan.n, len(sample.test or ())))
    certificate = run.certificate.with_doubts(sample.doubts)
    if sample.test is None or again.fingerprints == certificate.fingerprints:
        return certificate
    measured, terms = certify(run.plan, again), terms_of(certificate)
    found = f"the {terms.measured} is {terms.seen(measured.test_error or 0.0)}"
    warn(f"The test set is not the run's own. On it, {found}.")
    alarms = dict.fromkeys((*certificate.alarms, *measured.alarms))
    return dataclasses.replace(certificate, alarms=tuple(alarms))


def _of_predictions(
    directory: Directory, data: Any, loss: Loss | str, model_file: Any, options: Mapping[str, Any]
) -> Certificate:
    record, certificate = results.read(directory)
    if model_file is not None:
        if certificate.model_file is None:
            raise RpbError("the certificate records no model's file: leave out --model_file")
        if model_file_of(model_file)["sha256"] != certificate.model_file["sha256"]:
            raise RpbError(f"{model_file} is not the model that was certified: its hash differs")
    if data is None and not options:
        return certificate
    loss, wanted = inputs.certified_loss(loss, record.loss), list(record.questions.subgroups)
    with upgrade.reading_again(record):
        columns, classes = read_like(record, data, options, loss, same_data=True)
        reading, rows, doubted, _ = stored_outcomes.inspected(
            columns, classes, record.declared_classes, record.copy_rule
        )
        inspection.announced(reading)
        # What the columns are called this time is no matter, but each must be there.
        if len(wanted) != len(columns.subgroups):
            raise RpbError(f"the certificate is about the subgroups {wanted}: pass the same ones")
        named = dict(zip(wanted, columns.subgroups.values(), strict=True))
        columns = dataclasses.replace(columns, subgroups=named)
        kept = stored_outcomes.counted_rows(columns, classes, record.seed, rows)
        if kept.fingerprint != record.fingerprint:
            raise RpbError(f"this is not the data that was certified ({record.dataset})")
    found = counted(kept, record.questions, loss, (record.delta, record.delta_mc))
    again = dataclasses.replace(record, rows=len(columns.labels.codes), **found)
    directory.refuse(f"its record has {difference}" for difference in record.differences(again))
    return certificate.with_doubts(doubted)
