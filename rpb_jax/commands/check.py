"""`rpb check`: tests a certificate's claims on new data, and compares their inputs."""

import os
import secrets
from collections.abc import Mapping, Sequence
from typing import Any, Unpack

from rpb_jax.base.arguments import as_number, as_whole, convert_argument
from rpb_jax.base.errors import RpbError
from rpb_jax.certificates.base_certificate import BaseCertificate, get_headline_claim
from rpb_jax.certificates.findings import check_claims_on_new_data
from rpb_jax.commands.check_predictions import observe_predictions, observe_scores
from rpb_jax.commands.check_rows import METRIC_WITHOUT_LABELS
from rpb_jax.commands.check_trained import observe_examples, observe_inputs
from rpb_jax.commands.serving import open_trained
from rpb_jax.data import readings
from rpb_jax.data.read_keywords import DataKeywords
from rpb_jax.engine.keywords import BackboneLike, FeatureMapLike, ModelLike
from rpb_jax.engine.predicting import Predictor
from rpb_jax.reports.check import Check
from rpb_jax.store import predictions
from rpb_jax.store.directory import Directory, DirectoryKind
from rpb_jax.training.losses import ZERO_ONE, Loss


class CheckKeywords(DataKeywords, total=False):
    """The `**options` of `check`. Those named here are as for `certify_predictions`."""

    prediction_columns: str | Sequence[str] | None
    score_columns: str | Mapping[Any, str] | None
    scores: Any
    passed_columns: str | Sequence[str] | None
    passed: Any


def check(
    certified: str | os.PathLike[str] | Predictor,
    data: Any,
    model: ModelLike | None = None,
    *,
    labels: bool | None = None,
    false_alarm_rate: float = 0.01,
    seed: int | None = None,
    loss: Loss | str = ZERO_ONE,
    feature_map: FeatureMapLike | None = None,
    backbone: BackboneLike | None = None,
    **options: Unpack[CheckKeywords],
) -> Check:
    """Tests every claim of a certificate on new data. It changes nothing that is stored.

    The rows must be a random sample of new cases, and not those that someone chose to review. The
    training data are refused. The rows need any columns of groups and subgroups that the
    certificate is about. A check that passes proves nothing.

    For a run or a stream, it also compares each column's missing values, unknown categories and
    numbers out of range with those of training. That raises no alarm.

    Args:
      certified: The directory of a run, a stream or stored predictions; or a `Run` or a `Stream`.
      data: The new data, as for `train`, or with `labels=False` their inputs alone. For stored
        predictions, as for `certify_predictions`. A file is read as the certified one was.
      model: The model of a directory, unless that is a built-in model.
      labels: False says that the rows have none, and tests only the claim that needs none: how much
        is answered. Otherwise rows without labels are refused, so that a file which has lost its
        label column cannot pass.
      false_alarm_rate: The probability of an alarm if all claims are true. They divide it equally,
        and it adds up over repeated checks.
      seed: Repeats a randomized classifier's draws, and the choice of one row of each group. By
        default they are fresh.
      loss: The certified loss, unless that is a built-in loss.
      feature_map: As for `load_run`.
      backbone: As for `load_run`.
      **options: Further options for reading the rows, and `groups` or `subgroups`. For stored
        predictions also `scores` or `passed`, or new names in `prediction_columns`, `score_columns`
        or `passed_columns`.

    Returns:
      What was seen beside what was certified. Its `alarm` is set if the rows contradict a claim, or
      if the certificate holds an alarm already.
    """
    if not 0 < as_number("false_alarm_rate", false_alarm_rate) < 1:
        raise RpbError(f"false_alarm_rate must lie strictly between 0 and 1: {false_alarm_rate}")
    seed = secrets.randbits(62) if seed is None else as_whole("seed", seed, least=0)
    has_labels = convert_argument("labels", labels, bool | None) is not False
    directory = None if isinstance(certified, Predictor) else Directory.at(certified)

    certificate: BaseCertificate
    training_profile = {}
    if directory is not None and directory.kind is DirectoryKind.PREDICTIONS:
        if any(given is not None for given in (model, feature_map, backbone)):
            raise RpbError(f"{directory} is about stored predictions: give no model")
        record, certificate = predictions.read_certified_predictions(directory)
        if has_labels:
            observed = observe_predictions(record, certificate, data, loss, seed, options)
        else:
            observed = observe_scores(record, certificate, data, seed, options)
    else:
        trained = open_trained(certified, model, feature_map=feature_map, backbone=backbone)
        certificate = trained.certificate
        if trained.reading is not None:
            training_profile = trained.reading.profile
        if has_labels:
            observed = observe_examples(trained, training_profile, data, loss, seed, options)
        else:
            observed = observe_inputs(trained, training_profile, data, seed, options)

    claims = (get_headline_claim(certificate), *certificate.claims[1:])
    if not has_labels:
        claims = tuple(claim for claim in claims if claim.metric == METRIC_WITHOUT_LABELS)
    outcomes = observed.outcomes
    found = (
        check_claims_on_new_data(claims, outcomes, certificate.classes, false_alarm_rate)
        if claims
        else ()
    )
    return Check(
        alarm=bool(certificate.alarms) or any(finding.is_alarm for finding in found),
        findings=found,
        false_alarm_rate=false_alarm_rate,
        reading=readings.log_reading(observed.reading),
        training_profile=training_profile,
        earlier_alarms=tuple(map(str, certificate.alarms)),
    )
