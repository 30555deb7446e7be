"""Turns posteriors into evidence: integer counts and recomputed KLs."""

import dataclasses
from collections.abc import Iterator, Sequence

import jax
import msgspec
import numpy as np

from rpb_jax.backend.device_examples import DeviceExamples
from rpb_jax.backend.processes import suspend_users_mesh
from rpb_jax.backend.scoring import Scorer, keep_outputs
from rpb_jax.base.errors import RpbError
from rpb_jax.certificates.confusion import UNKNOWN
from rpb_jax.certificates.decisions import compute_class_probabilities
from rpb_jax.certificates.evidence import Evidence, StageEvidence, Tally
from rpb_jax.certificates.plan import Plan, Span
from rpb_jax.certificates.thresholds import Trial, try_aims
from rpb_jax.data import Sample
from rpb_jax.data.messages import warn
from rpb_jax.engine import counting, provenance, regression, stages
from rpb_jax.engine.counting import CountRequest, Meter
from rpb_jax.engine.identity import describe_measurement
from rpb_jax.engine.preparing import check_sample, state_model_assumption
from rpb_jax.engine.provenance import Origin, Posteriors, Trainer
from rpb_jax.engine.stages import Classifier, FixedNetwork, StageClassifier
from rpb_jax.engine.workspace import Workspace
from rpb_jax.networks.network import Network
from rpb_jax.posteriors.protocol import Posterior
from rpb_jax.training.divergence import NAN_ADVICE
from rpb_jax.training.learner import StageLog
from rpb_jax.training.losses import ZERO_ONE, Loss
from rpb_jax.training.prior_grid import find_prior_index

# Measuring an example takes about this fraction of the time that training on it does.
_RELATIVE_WORK = 0.5
# Where the untouched model and the deterministic reference h* stand among the stages' classifiers.
_UNTOUCHED = 0
_REFERENCE = -1


class _Sums(msgspec.Struct, frozen=True):
    """What has been counted so far. It is the checkpoint of measuring.

    Attributes:
      tallies: By the number of the stage, its counts on the examples that evaluate it.
      losses: For each classifier that the claims may be about, the sum of its losses on all rows.
      rows_done: It counts through all the rows once for each group of draws.
    """

    tallies: dict[int, Tally] = {}
    losses: dict[int, float] = {}
    rows_done: int = 0


@suspend_users_mesh()
def measure(
    key: jax.Array,
    plan: Plan,
    network: Network,
    sample: Sample,
    posteriors: Posteriors,
    *,
    loss: Loss = ZERO_ONE,
    workspace: Workspace | None = None,
    rows: DeviceExamples | None = None,
) -> Evidence:
    """Scores every stage's classifier on the examples that the plan gives it, and counts.

    Args:
      key: A JAX key. It may be the one that `fit` was given: the two derive independent keys.
        Measuring with several and keeping the best result voids the certificate.
      plan: The plan that the posteriors were trained under.
      network: Their network.
      sample: Their data, from `data.prepare`.
      posteriors: From `fit`, or from `Posteriors.from_outside`.
      loss: The loss to certify.
      workspace: Where `train` hears of progress, and keeps checkpoints.
      rows: What `fit` had on the devices. They serve again if they are `sample.train`.

    Returns:
      The evidence for `certify`: each stage's counts and KL, which give the empirical terms of
      Theorem 5 in Wu et al., Recursive PAC-Bayes (2024), and the errors on any test set.
    """
    check_sample(plan, network, sample, loss)
    provenance.check_posteriors(posteriors, plan, sample)
    origin = Origin.of(sample)
    by_stage = make_stage_classifiers(key, plan, posteriors.stages, origin)
    classifiers = {t: each.classifier for t, each in by_stage.items()}
    classifiers.update(_collect_further_classifiers(plan, network, posteriors))

    network = network.pinned()
    loss = loss.for_labels(sample.encoder.label_shape).pinned(network)
    measured = describe_measurement(key, plan, network, sample, loss, posteriors.distributions)
    if not rows or not rows.is_all_of(sample.train):
        # One network reads each example about once, so a copy of them all would not pay.
        rows = DeviceExamples(sample.train, resident=False if plan.is_one_network else None)
    scorer = Scorer(network, rows.devices)
    meter = Meter(origin.derive_measuring_key(key), scorer, rows, loss, plan.keeps_values)
    # Under this name, a checkpoint never adds the counts of other weights to these.
    workspace = workspace or Workspace()
    log = workspace.start_part(measured.weights, "measuring", estimate_measuring_work(plan))
    tallies = _count_stages(meter, plan, classifiers, sample, log)
    for t, span in _find_claimable_spans(plan).items():
        labels = sample.train.labels[span.start : span.stop]
        baseline = regression.measure_baseline(network, loss, labels)
        trials = _choose_thresholds(meter, plan, sample, t, classifiers[t], span)
        tallies[t] = dataclasses.replace(tallies[t], baseline=baseline, trials=trials)

    mean_network = None
    if sample.test is not None:
        tester = meter.switch_to_test_set(sample.test)
        for t, tally in tallies.items():
            tallies[t] = dataclasses.replace(
                tally, test_error=tester.measure_mean_loss(t, classifiers[t])
            )
        if sample.n_test and not plan.is_one_network:
            mean_network = _tally_mean_network(tester, posteriors.stages[-1])

    last = tallies[len(plan.stages)]
    trainer = posteriors.provenance.trainer
    # The weights of a recursion come with its prior, and the user has declared nothing of them.
    about_model = state_model_assumption(network, is_declared=trainer is not Trainer.RECURSION)
    return Evidence(
        stages=tuple(
            _make_stage_evidence(by_stage[t], tallies[t], has_bound=bool(stage.evaluate))
            for t, stage in enumerate(plan.stages, 1)
        ),
        train_error=last.train_error,
        confusions=last.confusions,
        baseline=last.baseline,
        trials=last.trials,
        untouched=tallies.get(_UNTOUCHED),
        mean_network=mean_network.counts if mean_network else None,
        mean_network_values=mean_network.values if mean_network else None,
        prior_index=find_prior_index(plan.prior_grid, posteriors.stages[0]),
        loss=loss.name,
        fingerprints=sample.fingerprints,
        assumptions=(*sample.assumptions, about_model, *trainer.value),
        n_test=sample.n_test,
        unit=sample.group_column,
        measured=measured,
    )


def make_stage_classifiers(
    key: jax.Array, plan: Plan, posteriors: Sequence[Posterior], origin: Origin
) -> dict[int, StageClassifier]:
    """Each stage's classifier, KL and log-ratio, from π_0 … π_T and the key that `measure` gets."""
    key = origin.derive_measuring_key(key)
    by_stage = {}
    for t, stage in enumerate(plan.stages, 1):
        kind = "deterministic" if stage.deterministic else plan.classifier
        by_stage[t] = stages.make_stage_classifier(key, t, posteriors[t], posteriors[t - 1], kind)
    return by_stage


def estimate_measuring_work(plan: Plan) -> float:
    """An estimate of the time for measuring, as the examples that training goes through in it."""
    evaluated = sum(len(stage.evaluate) for stage in plan.stages if stage.evaluate)
    return _RELATIVE_WORK * (plan.draws * evaluated + plan.n)


def _make_stage_evidence(
    classifier: StageClassifier, tally: Tally, *, has_bound: bool
) -> StageEvidence:
    """What the certificate gets of one stage. One without a bound has no counts."""
    return StageEvidence(
        kl=classifier.kl,
        log_ratio=classifier.log_ratio,
        counts=tally.counts if has_bound else None,
        values=tally.values if has_bound else None,
        test_error=tally.test_error,
    )


def _collect_further_classifiers(
    plan: Plan, network: Network, posteriors: Posteriors
) -> dict[int, Classifier]:
    """The deterministic reference and the untouched model, where the plan has them.

    The untouched model is a pretrained one with its weights as they were given.
    """
    classifiers: dict[int, Classifier] = {}
    if posteriors.reference is not None:
        classifiers[_REFERENCE] = FixedNetwork(posteriors.reference.mean)
    if plan.untouched is not None:
        # A run stores and serves the given weights as the centre of π_0.
        are_equal = jax.tree.map(np.array_equal, posteriors.stages[0].mean, network.mean)
        if not jax.tree.all(are_equal):
            raise RpbError(
                "the first prior is not centred on the untouched model: give it no share"
            )
        classifiers[_UNTOUCHED] = FixedNetwork(network.mean)
    return classifiers


def _find_claimable_spans(plan: Plan) -> dict[int, Span]:
    """The classifiers that the claims may be about, with the examples that evaluate them."""
    spans = {len(plan.stages): plan.stages[-1].evaluate, _UNTOUCHED: plan.untouched}
    return {t: span for t, span in spans.items() if span is not None}


def _count_stages(
    meter: Meter,
    plan: Plan,
    classifiers: dict[int, Classifier],
    sample: Sample,
    log: StageLog,
) -> dict[int, Tally]:
    """The tallies of the stages and of any untouched model, a block of examples at a time."""
    groups = counting.group_draws(plan.draws)
    sums = log.restore(_Sums())
    while sums.rows_done < len(groups) * plan.n:
        group, first = divmod(sums.rows_done, plan.n)
        block = range(first, min(first + meter.scorer.block, plan.n))
        draws = groups[group]
        sums = _add_block(sums, meter, plan, classifiers, sample, block, draws)
        log.checkpoint(sums)
        draws_done = draws.start + len(draws) * block.stop / plan.n
        log.report(draws_done / plan.draws)
    log.report(done=1.0)

    tallies = dict(sums.tallies)
    _warn_of_nan_outputs(tallies[len(plan.stages)])
    for t, total in sums.losses.items():
        tallies[t] = dataclasses.replace(tallies[t], train_error=total / plan.n)
    return tallies


def _add_block(
    sums: _Sums,
    meter: Meter,
    plan: Plan,
    classifiers: dict[int, Classifier],
    sample: Sample,
    block: range,
    draws: range,
) -> _Sums:
    """Scores one block of examples for these draws, and returns the sums with its counts added."""
    comparisons = list(_list_block_requests(plan, sample, block))
    # The first draw of a classifier that the claims may be about also gives its error on all rows.
    on_all_rows = []
    if draws.start == 0:
        on_all_rows = [CountRequest(t, block) for t in _find_claimable_spans(plan)]
    scores = meter.score_classifiers(classifiers, comparisons + on_all_rows, draws)

    tallies = dict(sums.tallies)
    for comparison in comparisons:
        t = comparison.stage
        tallies[t] = tallies.get(t, Tally()) + meter.tally(scores, comparison, draws)
    losses = dict(sums.losses)
    for comparison in on_all_rows:
        t = comparison.stage
        losses[t] = losses.get(t, 0) + float(scores[t].losses.sum(dtype=np.float64))
    return _Sums(tallies, losses, sums.rows_done + len(block))


def _warn_of_nan_outputs(tally: Tally) -> None:
    """Warns if the confusion tables show that the model gave no answer for some example."""
    answers = [answer for table in tally.confusions for _, answer, _ in table.cells]
    if UNKNOWN in answers:
        warn(f"Some outputs of the model are NaN, and count as errors. {NAN_ADVICE}")


def _list_block_requests(plan: Plan, sample: Sample, block: range) -> Iterator[CountRequest]:
    """What to count in this block, for each stage and for any untouched model."""

    def intersect(span: Span | None) -> range:
        if not span:
            return range(0)
        return range(max(span.start, block.start), min(span.stop, block.stop))

    for t, stage in enumerate(plan.stages, 1):
        reference = {"previous": t - 1, "deterministic": _REFERENCE}.get(stage.reference)
        # Only the last stage gets confusion tables, for which the sample is needed.
        tabulated = sample if t == len(plan.stages) else None
        yield CountRequest(t, intersect(stage.evaluate), reference, stage.gamma, tabulated)
    if plan.untouched is not None:
        yield CountRequest(_UNTOUCHED, intersect(plan.untouched), sample=sample)


def _tally_mean_network(tester: Meter, posterior: Posterior) -> Tally:
    """The test-set outcomes of a randomized classifier's mean weights, as one network."""
    comparison = CountRequest(stage=0, rows=range(len(tester.examples)))
    scores = tester.score_classifiers({0: FixedNetwork(posterior.mean)}, [comparison])
    return tester.tally(scores, comparison)


def _choose_thresholds(
    meter: Meter, plan: Plan, sample: Sample, t: int, classifier: Classifier, span: Span
) -> tuple[Trial, ...]:
    """Chooses the thresholds of the plan's aims, on the examples that evaluate stage t.

    An aim is a level to keep to, such as a coverage of 90%. The result has a `Trial` for each: the
    counts at every threshold that was tried, and which one was chosen.
    """
    if plan.questions is None or not plan.questions.aims:
        return ()
    assert isinstance(classifier, FixedNetwork)
    rows = range(span.start, span.stop)
    outputs = meter.scorer.score_fixed_network(
        classifier.params, meter.examples, rows, keep_outputs
    )
    scores = outputs if sample.encoder.classes is None else compute_class_probabilities(outputs)
    labels = sample.train.labels[span.start : span.stop]
    return try_aims(plan.questions.aims, plan.ledger.of_each_claim(t), scores, labels)
