"""What `compare` makes of its arguments `old`, `new` and `old_certificate`."""

import hashlib
import os
from collections.abc import Iterator, Mapping, Sequence
from fractions import Fraction

import numpy as np

from rpb_jax.base.errors import RpbError, encodable
from rpb_jax.base.files import resolve_path
from rpb_jax.base.records import to_json
from rpb_jax.certificates.base_certificate import BaseCertificate
from rpb_jax.certificates.certificate import Certificate
from rpb_jax.certificates.comparison import ComparisonCertificate, OldBound
from rpb_jax.certificates.ledger import round_down
from rpb_jax.certificates.wording import Terms, terms_of
from rpb_jax.commands.serving import open_trained
from rpb_jax.data import Dataset
from rpb_jax.data.messages import Doubt, listing, quote, warn
from rpb_jax.data.pool import Pool
from rpb_jax.data.readers import frames
from rpb_jax.data.spelling import column_key
from rpb_jax.engine.compared_models import (
    OF_WEIGHTS,
    ComparedModel,
    fingerprint_weights,
    read_inputs,
)
from rpb_jax.engine.predicting import Predictor
from rpb_jax.run import Run
from rpb_jax.store import results, runs, sweeps
from rpb_jax.store.directory import Directory, Kind
from rpb_jax.streaming import repeats
from rpb_jax.streaming.state import Stream

_MOST_CANDIDATES = 100


def open_models(old: object, new: object, model: object) -> tuple[ComparedModel, ...]:
    """The old model and then the candidates. `model` is for runs without a built-in one."""
    if frames.is_frame(new):
        named = list(frames.named(new, "new").items())
        candidates = [_open_model(given, name, model, keeps_name=True) for name, given in named]
    else:
        candidates = [_open_model(new, "new", model)]
    if not 1 <= len(candidates) <= _MOST_CANDIDATES:
        raise RpbError(f"give from 1 to {_MOST_CANDIDATES} new models, not {len(candidates)}")
    models = (_open_model(old, "old", model), *candidates)
    names = [each.name for each in models]
    if len(set(names)) < len(names):
        raise RpbError(f"the models must all be different, but they are {listing(names)}")
    return models


def _open_model(
    given: object, name: str, model: object, *, keeps_name: bool = False
) -> ComparedModel:
    if isinstance(given, Predictor):
        return ComparedModel(name, trained=open_trained(given))
    if not isinstance(given, str | os.PathLike):
        if given is None or frames.is_frame(given):
            raise RpbError(f"{name} must be one model: a run, a column's name or its answers")
        return ComparedModel(name, array=given)
    text = encodable(os.fspath(given))
    name = name if keeps_name else text
    if isinstance(given, str) and not _holds_model(given):
        return ComparedModel(name, column=given)
    directory = Directory.at(given)
    is_own = directory.kind in (Kind.RUN, Kind.STREAM) and not _has_built_in_model(directory)
    return ComparedModel(name, trained=open_trained(given, model if is_own else None), workdir=text)


def _holds_model(text: str) -> bool:
    """Whether a text names a directory of training. Any other is taken for a column."""
    if not text or "\0" in text or not os.path.isdir(Directory.at(text).path):
        return False
    directory = Directory.at(text)
    return directory.kind in (Kind.RUN, Kind.STREAM, Kind.SWEEP) or bool(directory.seed_folders())


def _has_built_in_model(directory: Directory) -> bool:
    assert directory.kind is not None
    return bool(directory.record(directory.kind.manifest, dict).get("stock_model"))


def check_unambiguous(models: Sequence[ComparedModel], columns: Mapping[str, object]) -> None:
    """Refuses a name that is both a run's directory and a column. `columns` has their keys."""
    for model in models:
        if model.workdir is not None and column_key(model.workdir) in columns:
            raise RpbError(
                f"{quote(model.workdir)} is both a run's directory and a column of the pool: write "
                f"./{model.workdir} for the run, or rename the column"
            )


def doubt_streams(models: Sequence[ComparedModel], data: object, pool: Pool) -> Iterator[Doubt]:
    """Rows of the pool that a stream among the models has had in a batch."""
    for model in models:
        if isinstance(model.trained, Stream):
            encoder = model.trained.encoder
            x = read_inputs(model.trained, data, pool)
            dataset = Dataset(pool.source, x, np.zeros(pool.rows, np.int8))
            hashes = repeats.hashes_of(encoder, dataset, encoder.examples(x))
            for doubt in repeats.came_before(model.trained.seen, hashes):
                cause = f"The stream {quote(model.name)} has seen the pool. {doubt.cause}"
                yield doubt._replace(cause=cause, declaration=doubt.declaration or "new_rows")


def find_old_bound(
    old: ComparedModel, given: object, terms: Terms, earlier: OldBound | None
) -> OldBound | None:
    """The old model's bound: from the given certificate, from an earlier call, or its run's."""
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
    obstacle = _find_obstacle(certificate, terms)
    if obstacle is not None:
        warn(f"The new model gets no bound of its own: the certificate of {old.name} {obstacle}.")
        return None
    return _describe(certificate, quote(old.name), old)


def _find_certificate(given: object) -> BaseCertificate:
    """That of a result or a directory. For a sweep's run, the one that pays for picking it."""
    if isinstance(given, Run) and given.workdir is not None:
        return sweeps.paid_for(given.workdir, given.manifest, given.evidence, given.certificate)
    given = getattr(given, "certificate", given)
    if isinstance(given, BaseCertificate):
        return given
    directory = Directory(resolve_path(given, "old_certificate"))
    if directory.kind is Kind.RUN:
        return sweeps.paid_for(directory.path, *runs.read(directory))
    return results.read(directory)[1]


def _read_old_bound(old: ComparedModel, given: object, terms: Terms) -> OldBound:
    certificate = _find_certificate(given)
    source = "the old model"
    if isinstance(given, str | os.PathLike):
        source = quote(encodable(Directory.at(given).path.absolute().name))
    obstacle = _find_obstacle(certificate, terms)
    if obstacle is None and old.trained is not None and certificate.kind in ("run", "stream"):
        own = _find_certificate(old.trained)
        if (own.stages, own.tightest) != (certificate.stages, certificate.tightest):
            obstacle = f"is about another model than {quote(old.name)}"
    if obstacle is not None:
        raise RpbError(f"--old_certificate cannot be carried over: it {obstacle}")
    return _describe(certificate, source, old)


def _find_obstacle(certificate: BaseCertificate, terms: Terms) -> str | None:
    """Why this certificate's bound cannot be added to the comparison's, if it cannot."""
    own = terms_of(certificate)
    if certificate.alarms:
        return "holds an alarm"
    if own.loss != terms.loss:
        return f"is about the {own.quantity}, and the comparison about the {terms.quantity}"
    if column_key(own.unit or "") != column_key(terms.unit or ""):
        return f"counts {_name_units(own)}, and the comparison {_name_units(terms)}"
    if isinstance(certificate, ComparisonCertificate) and certificate.old_bound is None:
        return "bounds only a difference, since its own old model had no certificate"
    return None


def _name_units(terms: Terms) -> str:
    return "single rows" if terms.unit is None else f"groups ({terms.unit})"


def _describe(certificate: BaseCertificate, source: str, old: ComparedModel) -> OldBound:
    made_from = (getattr(certificate, "fingerprints", None), certificate.kind, certificate.loss)
    confidence = certificate.confidence
    if isinstance(certificate, ComparisonCertificate):
        # Its bound may fall as labels are added, and it stays the same certificate.
        fingerprint = _hash((made_from, certificate.confidence))
        assert certificate.joint_confidence is not None
        confidence = certificate.joint_confidence
        bounds = _list_own_bounds(certificate, old)
    else:
        fingerprint = _hash((made_from, certificate.tightest))
        bounds = _list_bounds(certificate)
    if len(bounds) > 1 and old.name not in bounds:
        raise RpbError(
            f"--old_certificate is about {listing(bounds)}: give the old model one of these names"
        )
    bound = bounds.get(old.name, next(iter(bounds.values())))
    return OldBound(source, fingerprint, bound, confidence)


def _list_bounds(certificate: BaseCertificate) -> dict[str, float]:
    """By name, the bound of each model in a certificate, as a part of 1."""
    if not isinstance(certificate, Certificate) or certificate.kind != "predictions":
        return {"": certificate.tightest}
    scale = Fraction(terms_of(certificate).scale)
    return {
        claim.classifier: -round_down(-Fraction(claim.bound) / scale)
        for claim in certificate.claims
        if claim.metric in ("error", "loss") and claim.subgroup is None
    }


def _list_own_bounds(earlier: ComparisonCertificate, old: ComparedModel) -> dict[str, float]:
    """The same for the candidates of an earlier comparison. A run is known by its weights."""
    bounds = {each.name: each.own_bound or 0.0 for each in earlier.candidates}
    weights = None if old.trained is None else fingerprint_weights(old.trained)
    hashes = {name: earlier.fingerprints[f"model {name}"] for name in bounds}
    for name, found in hashes.items():
        if found == weights:
            return {old.name: bounds[name]}
    if weights is not None and all(found.startswith(OF_WEIGHTS) for found in hashes.values()):
        raise RpbError(f"--old_certificate is about {listing(bounds)}, not {quote(old.name)}")
    return bounds


def _hash(record: object) -> str:
    return hashlib.sha256(to_json(record).encode()).hexdigest()
