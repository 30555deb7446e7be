"""Checks a stored certificate, and with the data measures it again."""

import collections
import dataclasses
import os
import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np

from rpb_jax.backend.processes import without_users_mesh
from rpb_jax.certificates import Certificate, Counts, Evidence, certify
from rpb_jax.certificates.evidence import UntouchedEvidence
from rpb_jax.certificates.wording import UNTOUCHED, terms_of
from rpb_jax.engine.inputs import as_feature_map, as_loss
from rpb_jax.errors import RpbError, RpbWarning
from rpb_jax.formats import FORMATS
from rpb_jax.run import Run, load_run
from rpb_jax.store import checks, finished_runs, layout, records, start
from rpb_jax.stored_predictions import check_model_file, verify_predictions
from rpb_jax.training.losses import ZERO_ONE, Loss

# The same classifiers are drawn again, but other hardware may break near-ties the other way.
_TIES_PER_DRAW = 2e-4
_TIES = 2
_THRESHOLDS_TOLERANCE = 1e-3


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
) -> Certificate:
    """Returns the run's certificate if it checks out, and raises `RpbError` naming what does not.

    Without `data` it checks the files' hashes, recomputes every KL and log-ratio from the stored
    weights, and every bound from the counts. Only measuring again shows that the counts are true.
    A certificate that checks out may still hold `alarms`: evidence against its assumptions. A
    test set that is not the run's own is measured, and any alarm that it raises is added to them.
    So is whatever would get the data refused today.

    Args:
      workdir: The directory of a run, or of `certify_predictions`.
      data: The data that the run was trained on, as for `train`; or the stored predictions, as a
        table or the pair `(labels, predictions)`. A file is read as it was then.
      model: The run's model, unless that is a stock model. It is checked against the run.
      loss: The run's loss, for measuring again, unless that is a stock loss.
      feature_map: The run's own function, to be checked against it and for measuring again.
      backbone: Likewise a backbone's name or folder; by default the recorded one.
      model_file: For stored predictions, a file that must have the hash which they recorded.
      **options: Further options for reading the file.
    """
    path = records.as_directory(workdir)
    for name in options if data is None else ():
        raise RpbError(f"--{name} is for measuring again, which needs --dataset")
    feature_map = as_feature_map(feature_map, backbone)
    if layout.holds_predictions(path):
        if model is not None or feature_map is not None:
            raise RpbError(f"{path} is about stored predictions, which need no model")
        certificate = verify_predictions(path, data, options, loss)
        if model_file is not None:
            check_model_file(certificate, model_file)
        return certificate
    if model_file is not None:
        raise RpbError(f"--model_file is for stored predictions, and {path} holds its own model")
    if data is None:
        certificate = finished_runs.read(path).certificate
        start.check_feature_map(path, feature_map)
        if model is None:
            return certificate
    run = load_run(path, model, feature_map=feature_map)
    if data is not None:
        if (loss := as_loss(loss, run.certificate.loss)).name != run.certificate.loss:
            raise RpbError(
                f"the run certifies the loss {run.certificate.loss!r}: pass it to measure again"
            )
        assert run.evidence is not None
        again, sample = run._measured(data, None, loss, options)
        test_rows = 0 if sample.test is None else len(sample.test)
        problems = [*_other_counts(run.evidence, again), *_other_values(run.evidence, again)]
        problems += _other_trials(run.evidence, again)
        problems += _other_means(run, again, test_rows)
        checks.refuse(path, problems)
        run = dataclasses.replace(run, certificate=run.certificate._doubted(sample.doubts))
        if again.fingerprints != run.certificate.fingerprints and "test" in again.fingerprints:
            return _with_other_test_set(run, again)
    return run.certificate


def _allowed(outcomes: int) -> float:
    return _TIES + _TIES_PER_DRAW * outcomes


def _other_counts(stated: Evidence, again: Evidence) -> Iterator[str]:
    """The tables in which more outcomes differ, in all cells together, than ties explain."""
    tables: list[tuple[Any, ...]] = [
        (f"stage {t} counts", *(dataclasses.asdict(s.counts or Counts()) for s in pair))
        for t, pair in enumerate(zip(stated.stages, again.stages, strict=True), 1)
    ]
    if stated.mean_network and again.mean_network and stated.fingerprints == again.fingerprints:
        pair = map(dataclasses.asdict, (stated.mean_network, again.mean_network))
        tables.append(("the mean network's count", *pair))
    if stated.confusions:
        said, found = _cells(stated), _cells(again)
        tables += [("the confusion table's cell", said[part], found[part]) for part in said | found]
    if stated.untouched and again.untouched:
        pair = map(dataclasses.asdict, (stated.untouched.counts, again.untouched.counts))
        tables.append(("the untouched model's count", *pair))
        said, found = _cells(stated.untouched), _cells(again.untouched)
        tables += [("the untouched model's cell", said[part], found[part]) for part in said | found]
    for title, said, found in tables:
        gaps = {name: abs(said.get(name, 0) - found.get(name, 0)) for name in said | found}
        # An outcome that moves leaves one cell and enters another.
        if sum(gaps.values()) > 2 * _allowed(sum(said.values())):
            name = max(gaps, key=gaps.__getitem__)
            yield (
                f"{title} {name} is {said.get(name, 0)}, but measuring again gives "
                f"{found.get(name, 0)}, and {sum(gaps.values()) // 2} outcomes differ in all"
            )


def _other_values(stated: Evidence, again: Evidence) -> Iterator[str]:
    """The real-valued losses that have moved further, on average, than rounding explains."""
    pairs = enumerate(zip(stated.stages, again.stages, strict=True), 1)
    kept = [(f"stage {t}", said.values, found.values) for t, (said, found) in pairs]
    if stated.untouched and again.untouched:
        kept.append((f"the {UNTOUCHED}", stated.untouched.values, again.untouched.values))
    if stated.fingerprints == again.fingerprints:
        kept.append(("the mean network", stated.mean_network_values, again.mean_network_values))
    for name, said, found in kept:
        if (said is None) != (found is None):
            yield f"the evidence and the plan disagree on whether {name} has values of its losses"
        elif said and found and (moved := said.distance(found)) > _allowed(said.total):
            yield (
                f"the losses of {name} have the mean {said.mean:.6f}, but measuring again gives "
                f"{found.mean:.6f}, and they differ by {moved:.1f} in all"
            )


def _other_trials(stated: Evidence, again: Evidence) -> Iterator[str]:
    """The aims whose thresholds, or the counts at them, are not those that the rows give."""
    pairs = [*zip(stated.trials, again.trials, strict=True)]
    if stated.untouched and again.untouched:
        pairs += zip(stated.untouched.trials, again.untouched.trials, strict=True)
    for said, found in pairs:
        if len(said.thresholds) != len(found.thresholds) or not np.allclose(
            said.thresholds, found.thresholds, _THRESHOLDS_TOLERANCE, 1e-12
        ):
            yield "measuring again gives other thresholds"
            continue
        for name, outcomes in (
            ("counted", said.n),
            ("wrong", said.n),
            ("sizes", max(said.sizes or [0])),
        ):
            gaps = np.abs(np.subtract(getattr(said, name), getattr(found, name)))
            if gaps.max(initial=0) > _allowed(outcomes):
                yield f"at a threshold, measuring again changes `{name}` by {gaps.max()}"


def _cells(evidence: Evidence | UntouchedEvidence) -> dict[Any, dict[str, int]]:
    """The cells of each table, and those of each column's subgroups together."""
    cells: dict[Any, dict[str, int]] = collections.defaultdict(dict)
    for table in evidence.confusions:
        for part in (table.subgroup, table.subgroup and table.subgroup[0]):
            for label, answer, count in table.cells:
                cells[part][f"{(label, answer)} of {table.subgroup or 'all examples'}"] = count
    return cells


def _other_means(run: Run, again: Evidence, test_rows: int) -> Iterator[str]:
    """The measured errors and sizes that no bound uses, but that alarms and readers do."""
    stated, format = run.evidence, FORMATS[run.format_version]
    assert stated is not None
    is_same_test = again.fingerprints == stated.fingerprints
    if (stated.unit is None) != (again.unit is None):
        yield "the evidence and the data disagree on whether the rows form groups"
    means: list[tuple[Any, ...]] = [
        ("the error on all examples", stated.train_error, again.train_error, run.plan.n)
    ]
    served: list[tuple[Any, Any]] = [(stated, again)]
    if stated.untouched and again.untouched:
        pair = stated.untouched, again.untouched
        means.append((f"that of the {UNTOUCHED}", *(e.train_error for e in pair), run.plan.n))
        served.append(pair)
    for constants in ([each.baseline and each.baseline.error for each in p] for p in served):
        means += [("the baseline", *constants, run.plan.n)] * (constants != [None, None])
    if is_same_test and format.lists_claims and stated.n_test != again.n_test:
        counted = f"the test set has {again.n_test} independent examples, not {stated.n_test}"
        if again.n_test or format.reads_as_today:
            yield counted
        else:  # Format 2 counted the rows of unknown groups.
            message = f"Do not rely on the mean network's bound or on an alarm: {counted}."
            warnings.warn(message, RpbWarning, stacklevel=4)
    if is_same_test and "test" in again.fingerprints:
        pairs = enumerate(zip(stated.stages, again.stages, strict=True), 1)
        n = again.n_test or test_rows  # Where its groups are unknown, every row is measured.
        means += [
            (f"the test error of stage {t}", a.test_error, b.test_error, n) for t, (a, b) in pairs
        ]
        means += [
            (f"the {UNTOUCHED}'s test error", a.test_error, b.test_error, n) for a, b in served[1:]
        ]
    for name, said, found, n in means:
        if said is None or found is None or not abs(said - found) * n <= _allowed(n) + 1e-6:
            yield f"{name} is {said}, but measuring again gives {found}"


def _with_other_test_set(run: Run, again: Evidence) -> Certificate:
    certificate, measured = run.certificate, certify(run.plan, again)
    terms = terms_of(certificate)
    found = f"the {terms.measured} is {terms.seen(measured.test_error or 0.0)}"
    message = f"The test set is not the run's own. On it, {found}."
    warnings.warn(message, RpbWarning, stacklevel=3)
    alarms = dict.fromkeys((*certificate.alarms, *measured.alarms))
    return dataclasses.replace(certificate, alarms=tuple(alarms))
