"""`rpb verify`: checks a stored certificate, and with the data measures it again."""

import dataclasses
import os
from collections.abc import Mapping
from typing import Any

from rpb_jax.backend.processes import suspend_users_mesh
from rpb_jax.base.errors import RpbError
from rpb_jax.certificates.accounting import certify
from rpb_jax.certificates.base_certificate import BaseCertificate
from rpb_jax.certificates.certificate import Certificate
from rpb_jax.certificates.recounting import describe_recount_differences
from rpb_jax.certificates.wording import get_terms
from rpb_jax.commands.verify_comparison import verify_comparison
from rpb_jax.commands.verify_predictions import verify_predictions
from rpb_jax.data.features.feature_map import FeatureMap
from rpb_jax.data.messages import warn
from rpb_jax.engine import inputs
from rpb_jax.engine.keywords import BackboneLike, DataLike, FeatureMapLike, ModelLike
from rpb_jax.run import Run, open_run
from rpb_jax.store import results, start, upgrade
from rpb_jax.store.directory import Directory, DirectoryKind
from rpb_jax.training.losses import ZERO_ONE, Loss

# Stored passes and answers may come as arrays in these options, in place of `data`.
_DATA_AS_OPTION: dict[DirectoryKind | None, str] = {
    DirectoryKind.PREDICTIONS: "passed",
    DirectoryKind.COMPARISON: "old",
}


@suspend_users_mesh()
def verify(
    workdir: str | os.PathLike[str],
    data: Any = None,
    model: ModelLike | None = None,
    *,
    loss: Loss | str = ZERO_ONE,
    feature_map: FeatureMapLike | None = None,
    backbone: BackboneLike | None = None,
    model_file: str | os.PathLike[str] | None = None,
    **options: Any,
) -> Any:
    """Returns a certificate if it checks out, and raises `RpbError` naming what does not.

    Without `data` it checks the files' hashes, recomputes every KL and log-ratio from the stored
    weights, and every bound from the counts. Only measuring again shows that the counts are true.
    A certificate that checks out may still hold `alarms`: evidence against its assumptions. A
    test set that is not the run's own is measured, and any alarm that it raises is added to them.
    So is whatever would get the data refused today.

    Other hardware may round a near tie the other way. So in measuring again, 2 + m/5000 of the m
    outcomes in each table of counts may differ. No check can show that training or the
    preprocessing kept to the plan, or that the assumptions hold.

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

    Returns:
      A `Certificate`; for a stream a `StreamCertificate`, and for a comparison a
      `ComparisonCertificate`.
    """
    directory = Directory.at(workdir)
    given_map = inputs.as_optional_feature_map(feature_map, backbone)
    kind = directory.kind
    has_data = data is not None or _DATA_AS_OPTION.get(kind) in options
    if options and not has_data:
        name = next(iter(options))
        raise RpbError(f"{name} has no use without data: give --dataset, or `data` in Python")
    if kind is DirectoryKind.COMPARISON:
        if given_map is not None or model_file is not None:
            raise RpbError(f"{directory} holds a comparison: give only its pool and its models")
        return verify_comparison(directory, data, model, loss, options)
    if kind is DirectoryKind.PREDICTIONS:
        if model is not None or given_map is not None:
            raise RpbError(f"{directory} is about stored predictions, which need no model")
        return verify_predictions(directory, data, loss, model_file, options)
    if model_file is not None:
        raise RpbError(
            f"--model_file is for stored predictions, and {directory} holds its own model"
        )
    if data is None:
        return _verify_without_data(directory, model, given_map)
    if kind is DirectoryKind.STREAM:
        raise RpbError("a stream cannot be measured again: leave --dataset and its options out")
    run = open_run(directory, model, given_map)
    return _verify_on_data(directory, run, data, loss, options)


def _verify_without_data(
    directory: Directory, model: ModelLike | None, feature_map: FeatureMap | None
) -> BaseCertificate:
    """Checks the files of a run or a stream, and that any given model or feature map is its own."""
    manifest, certificate = results.read_stored_result(directory)
    if model is not None:
        start.restore_start(directory, manifest, model, feature_map)
        return certificate
    encoder = start.read_encoder(directory, feature_map)  # This refuses another feature map.
    if feature_map is None and encoder.mapping is not None:
        encoder.mapping.recorded.check_files()
    return certificate


def _verify_on_data(
    directory: Directory, run: Run, data: DataLike, loss: Loss | str, options: Mapping[str, Any]
) -> Certificate:
    """Measures a run again, and refuses it if the counts disagree with the stored ones.

    Returns its certificate, with an alarm for whatever would get these data refused today, and for
    any contradiction by another test set.
    """
    evidence, sample = run._measure_again(
        data, key=None, loss=run._find_certified_loss(loss), options=options
    )
    comparable = upgrade.restrict_to_release(run.manifest, run.evidence, evidence)
    # Not `sample.n_test`: where a test set's groups are unknown, every row is measured even so.
    n_test_rows = 0 if sample.test is None else len(sample.test)
    directory.refuse_if_any(
        describe_recount_differences(run.evidence, comparable, run.plan.n, n_test_rows)
    )
    certificate = run.certificate.with_doubts(sample.doubts)
    if sample.test is None or evidence.fingerprints == certificate.fingerprints:
        return certificate

    on_other_test = certify(run.plan, evidence)
    terms = get_terms(certificate)
    test_error = terms.format_mean(on_other_test.test_error or 0.0)
    warn(f"The test set is not the run's own. On it, the {terms.measured} is {test_error}.")
    distinct_alarms = dict.fromkeys((*certificate.alarms, *on_other_test.alarms))
    return dataclasses.replace(certificate, alarms=tuple(distinct_alarms))
