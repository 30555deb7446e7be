"""Turns posteriors into evidence: integer counts and recomputed KLs."""

import dataclasses
from collections.abc import Iterator, Sequence

import jax
import msgspec
import numpy as np

from rpb_jax.backend.device_examples import DeviceExamples
from rpb_jax.backend.processes import without_users_mesh
from rpb_jax.backend.scoring import Scorer, as_they_are
from rpb_jax.base.errors import RpbError
from rpb_jax.certificates.confusion import UNKNOWN
from rpb_jax.certificates.decisions import probabilities
from rpb_jax.certificates.evidence import Evidence, StageEvidence, Tally
from rpb_jax.certificates.plan import Plan, Span
from rpb_jax.certificates.thresholds import Trial, try_aims
from rpb_jax.data import Sample
from rpb_jax.data.messages import warn
from rpb_jax.engine import counting, provenance, regression, stages
from rpb_jax.engine.counting import Comparison, Meter
from rpb_jax.engine.identity import describe_measurement
from rpb_jax.engine.preparing import check_sample, model_assumption
from rpb_jax.engine.provenance import Origin, Posteriors, Trainer
from rpb_jax.engine.stages import Classifier, FixedNetwork, StageClassifier
from rpb_jax.engine.workspace import Workspace
from rpb_jax.networks.network import Network
from rpb_jax.posteriors.protocol import Posterior
from rpb_jax.training.learner import StageLog
from rpb_jax.training.loop import NAN_ADVICE
from rpb_jax.training.losses import ZERO_ONE, Loss
from rpb_jax.training.prior_grid import prior_index

# Measuring an example takes about this fraction of the time that training on it does.
_RELATIVE_WORK = 0.5
# Where the untouched model and the deterministic reference h* stand among the stages' classifiers.
_UNTOUCHED, _REFERENCE = 0, -1


class _Sums(msgspec.Struct, frozen=True):
    """What is counted so far, by stage. `rows_done` runs on through each group of draws in turn."""

    tallies: dict[int, Tally] = {}
    losses: dict[int, float] = {}
    rows_done: int = 0


@without_users_mesh()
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
    """
    check_sample(plan, network, sample, loss)
    provenance.check_posteriors(posteriors, plan, sample)
    origin = Origin.of(sample)
    by_stage = stage_classifiers(key, plan, posteriors.stages, origin)
    classifiers = {t: each.classifier for t, each in by_stage.items()}
    classifiers.update(_further_classifiers(plan, network, posteriors))

    network = network.pinned()
    loss = loss.for_labels(sample.encoder.label_shape).pinned(network)
    measured = describe_measurement(key, plan, network, sample, loss, posteriors.distributions)
    rows = rows if rows and rows.are(sample.train) else DeviceExamples(sample.train)
    scorer = Scorer(network, rows.devices)
    meter = Meter(origin.measuring_key(key), scorer, rows, loss, plan.keeps_values)
    # Under this name, a checkpoint never adds the counts of other weights to these.
    log = (workspace or Workspace()).part(measured.weights, "measuring", measuring_work(plan))
    tallies = _count(meter, plan, classifiers, sample, log)
    for t, span in _candidates(plan).items():
        tallies[t] = dataclasses.replace(
            tallies[t],
            baseline=regression.baseline(
                network, loss, sample.train.labels[span.start : span.stop]
            ),
            trials=_trials(meter, plan, sample, t, classifiers[t], span),
        )

    last, mean_network = len(plan.stages), None
    if sample.test is not None:
        tester = meter.on_test_set(sample.test)
        for t, tally in tallies.items():
            tallies[t] = dataclasses.replace(tally, test_error=tester.mean_loss(t, classifiers[t]))
        if sample.n_test and not plan.is_one_network:
            mean_network = _mean_network(tester, posteriors.stages[-1])
    trainer = posteriors.provenance.trainer
    # The weights of a recursion come with its prior, and the user has declared nothing of them.
    about_model = model_assumption(network, is_declared=trainer is not Trainer.RECURSION)
    return Evidence(
        stages=tuple(
            StageEvidence(
                kl=by_stage[t].kl,
                log_ratio=by_stage[t].log_ratio,
                counts=tallies[t].counts if stage.evaluate else None,
                values=tallies[t].values if stage.evaluate else None,
                test_error=tallies[t].test_error,
            )
            for t, stage in enumerate(plan.stages, 1)
        ),
        train_error=tallies[last].train_error,
        confusions=tallies[last].confusions,
        baseline=tallies[last].baseline,
        trials=tallies[last].trials,
        untouched=tallies.get(_UNTOUCHED),
        mean_network=mean_network.counts if mean_network else None,
        mean_network_values=mean_network.values if mean_network else None,
        prior_index=prior_index(plan.prior_grid, posteriors.stages[0]),
        loss=loss.name,
        fingerprints=sample.fingerprints,
        assumptions=(*sample.assumptions, about_model, *trainer.value),
        n_test=sample.n_test,
        unit=sample.group_column,
        measured=measured,
    )


def stage_classifiers(
    key: jax.Array, plan: Plan, posteriors: Sequence[Posterior], origin: Origin
) -> dict[int, StageClassifier]:
    """Each stage's classifier, KL and log-ratio, from π_0 … π_T and the key that `measure` gets."""
    key = origin.measuring_key(key)
    kinds = ["deterministic" if stage.deterministic else plan.classifier for stage in plan.stages]
    return {
        t: stages.classifier_of(key, t, posteriors[t], posteriors[t - 1], kind)
        for t, kind in enumerate(kinds, 1)
    }


def measuring_work(plan: Plan) -> float:
    """The work of measuring, in the units of `training_work`."""
    evaluated = sum(len(stage.evaluate) for stage in plan.stages if stage.evaluate)
    return _RELATIVE_WORK * (plan.draws * evaluated + plan.n)


def _further_classifiers(
    plan: Plan, network: Network, posteriors: Posteriors
) -> Iterator[tuple[int, Classifier]]:
    if posteriors.reference is not None:
        yield _REFERENCE, FixedNetwork(posteriors.reference.mean)
    if plan.untouched is not None:
        # A run stores and serves the given weights as the centre of π_0.
        if not jax.tree.all(jax.tree.map(np.array_equal, posteriors.stages[0].mean, network.mean)):
            raise RpbError(
                "the first prior is not centred on the untouched model: give it no share"
            )
        yield _UNTOUCHED, FixedNetwork(network.mean)


def _candidates(plan: Plan) -> dict[int, Span]:
    """The classifiers that the claims may be about, with the examples that evaluate them."""
    spans = {len(plan.stages): plan.stages[-1].evaluate, _UNTOUCHED: plan.untouched}
    return {t: span for t, span in spans.items() if span is not None}


def _count(
    meter: Meter,
    plan: Plan,
    classifiers: dict[int, Classifier],
    sample: Sample,
    log: StageLog,
) -> dict[int, Tally]:
    """The tallies of the stages and of any untouched model, a block of examples at a time."""
    groups, candidates = counting.in_groups(plan.draws), _candidates(plan)
    sums = log.restore(_Sums())
    while sums.rows_done < len(groups) * plan.n:
        group, first = divmod(sums.rows_done, plan.n)
        block, draws = range(first, min(first + meter.scorer.block, plan.n)), groups[group]
        comparisons = list(_comparisons(plan, sample, block))
        # A candidate's first draw also gives its error on all the examples.
        whole = [Comparison(t, block) for t in candidates if group == 0]
        scores = meter.scores(classifiers, comparisons + whole, draws)
        tallies, losses = dict(sums.tallies), dict(sums.losses)
        for each in comparisons:
            tallies[each.stage] = tallies.get(each.stage, Tally()) + meter.tally(
                scores, each, draws
            )
        for t, *_ in whole:
            losses[t] = losses.get(t, 0) + float(scores[t].losses.sum(dtype=np.float64))
        log.checkpoint(sums := _Sums(tallies, losses, sums.rows_done + len(block)))
        log.report((draws.start + len(draws) * block.stop / plan.n) / plan.draws)
    log.report(1.0)
    tables = sums.tallies[len(plan.stages)].confusions
    if any(answer == UNKNOWN for table in tables for _, answer, _ in table.cells):
        warn(f"Some outputs of the model are NaN, and count as errors. {NAN_ADVICE}")
    return sums.tallies | {
        t: dataclasses.replace(sums.tallies[t], train_error=total / plan.n)
        for t, total in sums.losses.items()
    }


def _comparisons(plan: Plan, sample: Sample, block: range) -> Iterator[Comparison]:
    def within(span: Span | None) -> range:
        return range(max(span.start, block.start), min(span.stop, block.stop)) if span else range(0)

    for t, stage in enumerate(plan.stages, 1):
        reference = {"previous": t - 1, "deterministic": _REFERENCE}.get(stage.reference)
        tabulated = sample if t == len(plan.stages) else None
        yield Comparison(t, within(stage.evaluate), reference, stage.gamma, tabulated)
    if plan.untouched is not None:
        yield Comparison(_UNTOUCHED, within(plan.untouched), sample=sample)


def _mean_network(tester: Meter, posterior: Posterior) -> Tally:
    """The test-set outcomes of a randomized classifier's mean weights, as one network."""
    comparison = Comparison(0, range(len(tester.examples)))
    return tester.tally(tester.scores({0: FixedNetwork(posterior.mean)}, [comparison]), comparison)


def _trials(
    meter: Meter, plan: Plan, sample: Sample, t: int, classifier: Classifier, span: Span
) -> tuple[Trial, ...]:
    """Chooses the thresholds of the plan's aims, on the examples that evaluate stage t."""
    if plan.questions is None or not plan.questions.aims:
        return ()
    assert isinstance(classifier, FixedNetwork)
    rows = range(span.start, span.stop)
    outputs = meter.scorer.fixed_scores(classifier.params, meter.examples, rows, as_they_are)
    scores = outputs if sample.encoder.classes is None else probabilities(outputs)
    labels = sample.train.labels[span.start : span.stop]
    return try_aims(plan.questions.aims, plan.ledger.of_each_claim(t), scores, labels)
