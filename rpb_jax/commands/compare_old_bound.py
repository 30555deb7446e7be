"""Finds the old model's certified bound, to which a comparison adds that on the difference."""

import hashlib
import os
from fractions import Fraction

from rpb_jax.base.errors import RpbError, make_encodable
from rpb_jax.base.files import resolve_path
from rpb_jax.base.records import to_json
from rpb_jax.certificates.base_certificate import BaseCertificate
from rpb_jax.certificates.certificate import Certificate
from rpb_jax.certificates.comparison import ComparisonCertificate, OldBound
from rpb_jax.certificates.ledger import round_fraction_down
from rpb_jax.certificates.wording import Terms, get_terms
from rpb_jax.data.messages import itemize, quote, warn
from rpb_jax.data.spelling import make_column_key
from rpb_jax.engine.compared_models import (
    WEIGHTS_FINGERPRINT_PREFIX,
    ComparedModel,
    fingerprint_weights,
)
from rpb_jax.run import Run
from rpb_jax.store import results, runs, sweeps
from rpb_jax.store.directory import Directory, DirectoryKind


def find_old_bound(
    old: ComparedModel, given: object, terms: Terms, earlier: OldBound | None
) -> OldBound | None:
    """Returns the old model's bound, or None if it has none that the comparison can build on.

    Args:
      old: The old model. If it is a run or a stream, its own certificate is the last resort.
      given: The argument `old_certificate` of `compare`, which comes first.
      terms: The comparison's loss and groups, which the certificate must share.
      earlier: The bound that an earlier call in the same directory used.
    """
    if given is not None:
        found = _read_old_bound(old, given, terms)
        # Taking the lower of two certificates would need a share for each.
        if earlier is not None and earlier.fingerprint != found.fingerprint:
            raise RpbError(
                f"this comparison already builds on the certificate of {earlier.source}: leave "
                "out --old_certificate"
            )
        return found
    if earlier is not None or old.trained is None:
        return earlier
    certificate = _find_certificate(old.trained)
    obstacle = _find_obstacle_to_carrying(certificate, terms)
    if obstacle is not None:
        warn(f"The new model gets no bound of its own: the certificate of {old.name} {obstacle}.")
        return None
    return _make_old_bound(certificate, quote(old.name), old)


def _find_certificate(given: object) -> BaseCertificate:
    """Returns the certificate that is given, or that of a result in memory or of a directory.

    A run of a sweep may have been picked as the best, so it gets the one whose δ is divided among
    all runs of the sweep.
    """
    if isinstance(given, Run) and given.workdir is not None:
        return sweeps.certify_as_picked(
            given.workdir, given.manifest, given.evidence, given.certificate
        )
    given = getattr(given, "certificate", given)
    if isinstance(given, BaseCertificate):
        return given
    directory = Directory(resolve_path(given, "old_certificate"))
    if directory.kind is DirectoryKind.RUN:
        return sweeps.certify_as_picked(directory.path, *runs.read_run_records(directory))
    return results.read_stored_result(directory)[1]


def _read_old_bound(old: ComparedModel, given: object, terms: Terms) -> OldBound:
    """Takes the bound from the user's `old_certificate`, and refuses one that does not apply."""
    certificate = _find_certificate(given)
    source = "the old model"
    if isinstance(given, str | os.PathLike):
        source = quote(make_encodable(Directory.at(given).path.absolute().name))
    obstacle = _find_obstacle_to_carrying(certificate, terms)
    if obstacle is None and old.trained is not None and certificate.kind in ("run", "stream"):
        own = _find_certificate(old.trained)
        if own.stages != certificate.stages or own.tightest != certificate.tightest:
            obstacle = f"is about another model than {quote(old.name)}"
    if obstacle is not None:
        raise RpbError(f"--old_certificate cannot be carried over: it {obstacle}")
    return _make_old_bound(certificate, source, old)


def _find_obstacle_to_carrying(certificate: BaseCertificate, terms: Terms) -> str | None:
    """Says why this certificate's bound cannot be added to the comparison's, or returns None."""
    own = get_terms(certificate)
    if certificate.alarms:
        return "holds an alarm"
    if own.loss != terms.loss:
        return f"is about the {own.quantity}, and the comparison about the {terms.quantity}"
    if make_column_key(own.unit or "") != make_column_key(terms.unit or ""):
        return (
            f"counts {_name_rows_or_groups(own)}, and the comparison {_name_rows_or_groups(terms)}"
        )
    if isinstance(certificate, ComparisonCertificate) and certificate.old_bound is None:
        return "bounds only a difference, since its own old model had no certificate"
    return None


def _name_rows_or_groups(terms: Terms) -> str:
    """Says for a message what a bound counts as its independent examples: rows, or groups."""
    return "single rows" if terms.unit is None else f"groups ({terms.unit})"


def _make_old_bound(certificate: BaseCertificate, source: str, old: ComparedModel) -> OldBound:
    """Picks the old model's bound from a certificate, which may be about several models.

    `source` is what sentences call the certificate. The result has a hash by which a later call
    recognises it.
    """
    made_from = (getattr(certificate, "fingerprints", None), certificate.kind, certificate.loss)
    confidence = certificate.confidence
    if isinstance(certificate, ComparisonCertificate):
        # Its bound may fall as labels are added, and it stays the same certificate.
        fingerprint = _hash_as_json((made_from, certificate.confidence))
        assert certificate.joint_confidence is not None
        confidence = certificate.joint_confidence
        bounds = _list_candidate_bounds(certificate, old)
    else:
        fingerprint = _hash_as_json((made_from, certificate.tightest))
        bounds = _list_certified_bounds(certificate)
    if len(bounds) > 1 and old.name not in bounds:
        raise RpbError(
            f"--old_certificate is about {itemize(bounds)}: give the old model one of these names"
        )
    first_bound = next(iter(bounds.values()))
    bound = bounds.get(old.name, first_bound)
    return OldBound(source, fingerprint, bound, confidence)


def _list_certified_bounds(certificate: BaseCertificate) -> dict[str, float]:
    """Returns each model's bound by its name, scaled to [0, 1] and rounded up."""
    if not isinstance(certificate, Certificate) or certificate.kind != "predictions":
        return {"": certificate.tightest}
    scale = Fraction(get_terms(certificate).scale)
    return {
        claim.classifier: -round_fraction_down(-Fraction(claim.bound) / scale)
        for claim in certificate.claims
        if claim.metric in ("error", "loss") and claim.subgroup is None
    }


def _list_candidate_bounds(earlier: ComparisonCertificate, old: ComparedModel) -> dict[str, float]:
    """Returns by name the bounds of an earlier comparison's candidates, one of which is now `old`.

    If `old` is a run, it is recognised by its weights, and only its bound is returned.
    """
    bounds = {each.name: each.own_bound or 0.0 for each in earlier.candidates}
    weights = None if old.trained is None else fingerprint_weights(old.trained)
    hashes = {name: earlier.fingerprints[f"model {name}"] for name in bounds}
    for name, found in hashes.items():
        if found == weights:
            return {old.name: bounds[name]}
    were_all_runs = all(found.startswith(WEIGHTS_FINGERPRINT_PREFIX) for found in hashes.values())
    if weights is not None and were_all_runs:
        raise RpbError(f"--old_certificate is about {itemize(bounds)}, not {quote(old.name)}")
    return bounds


def _hash_as_json(record: object) -> str:
    return hashlib.sha256(to_json(record).encode()).hexdigest()
