"""Turns posteriors into evidence: integer counts and recomputed KLs."""

import itertools
from collections.abc import Iterator, Sequence

import jax
import msgspec
import numpy as np

from rpb_jax.backend.devices import Devices
from rpb_jax.backend.feed import Feed
from rpb_jax.backend.processes import without_users_mesh
from rpb_jax.backend.scoring import Scorer, as_they_are
from rpb_jax.certificates import Confusion, Counts, Evidence, LossValues, StageEvidence, confusion
from rpb_jax.certificates.claims import Baseline
from rpb_jax.certificates.decisions import probabilities
from rpb_jax.certificates.evidence import UntouchedEvidence
from rpb_jax.certificates.plan import Plan, Span
from rpb_jax.certificates.thresholds import Trial, try_aims
from rpb_jax.data import Sample
from rpb_jax.data.messages import warn
from rpb_jax.engine import counting, provenance, regression, undefined
from rpb_jax.engine.counting import Comparison, Meter, Scores
from rpb_jax.engine.fitting import check_sample
from rpb_jax.engine.journal import Journal
from rpb_jax.engine.preparing import model_assumption
from rpb_jax.engine.provenance import Origin, Posteriors
from rpb_jax.engine.stages import Certified, Classifier, FixedNetwork, certified
from rpb_jax.errors import RpbError
from rpb_jax.keys import Purpose, private_key
from rpb_jax.networks import Network
from rpb_jax.posteriors import Posterior
from rpb_jax.training.losses import ZERO_ONE, Loss
from rpb_jax.training.prior_grid import prior_index

# Measuring an example takes about this fraction of the time that training on it does.
_RELATIVE_WORK = 0.5
# The number under which the deterministic reference h* stands among the stages' classifiers.
_REFERENCE = 0


class _Tally(msgspec.Struct, frozen=True):
    """The sums so far. `rows_done` runs on through each group of draws in turn."""

    counts: tuple[Counts, ...]
    rows_done: int = 0
    confusions: tuple[Confusion, ...] = ()
    train_loss: float = 0.0
    values: dict[int, LossValues] = {}


@without_users_mesh()
def measure(
    key: jax.Array,
    plan: Plan,
    network: Network,
    sample: Sample,
    posteriors: Posteriors,
    *,
    loss: Loss = ZERO_ONE,
    journal: Journal | None = None,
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
      journal: Where `train` hears of progress, and keeps checkpoints.
    """
    check_sample(plan, network, sample, loss)
    feed = Feed(sample.train, Devices.all())
    return measure_on(feed, key, plan, network, sample, posteriors, loss, journal or Journal())


def measure_on(
    feed: Feed,
    key: jax.Array,
    plan: Plan,
    network: Network,
    sample: Sample,
    posteriors: Posteriors,
    loss: Loss,
    journal: Journal,
) -> Evidence:
    """`measure`, for a caller that has `sample.train` on the devices already."""
    declared = provenance.assumptions_about(posteriors, plan, sample)
    stages = certified_stages(key, plan, posteriors.stages, Origin.of(sample))
    classifiers = {t: stage.classifier for t, stage in enumerate(stages, 1)}
    if posteriors.reference is not None:
        classifiers[_REFERENCE] = FixedNetwork(posteriors.reference.mean)

    network, loss = network.pinned(), loss.for_labels(sample.encoder.label_shape)
    scorer, loss = Scorer(network, feed.devices), loss.pinned(network)
    meter = Meter(measuring_key(key, Origin.of(sample)), scorer, feed, loss)
    tally = _count(meter, plan, classifiers, sample, journal)

    is_undefined = any(a == confusion.UNKNOWN for t in tally.confusions for _, a, _ in t.cells)
    if is_undefined and (cause := undefined.first_example(network, sample.train)):
        warn(f"Some outputs of the model are NaN, and count as errors. {cause}")

    test_errors: list[float | None] = [None] * len(stages)
    tester = mean_network = mean_values = None
    if sample.test is not None:
        tester = Meter(meter.key, scorer, Feed(sample.test, feed.devices, resident=False), loss)
        test_errors = [test_error(tester, t, classifiers[t]) for t in range(1, len(stages) + 1)]
        if sample.n_test and not isinstance(last := stages[-1].classifier, FixedNetwork):
            mean_network, mean_values = _mean_network(tester, FixedNetwork(last.mean), plan)
    return Evidence(
        stages=tuple(
            StageEvidence(
                kl=stage.kl,
                counts=None if planned.evaluate is None else counts,
                test_error=error,
                log_ratio=stage.log_ratio,
                values=None if planned.evaluate is None else tally.values.get(t),
            )
            for t, (planned, stage, counts, error) in enumerate(
                zip(plan.stages, stages, tally.counts, test_errors, strict=True), 1
            )
        ),
        train_error=tally.train_loss / plan.n,
        prior_index=prior_index(plan.prior_grid, posteriors.stages[0]),
        mean_network=mean_network,
        loss=loss.name,
        fingerprints=fingerprints(sample),
        assumptions=(*sample.assumptions, model_assumption(network), *declared),
        n_test=sample.n_test,
        confusions=tally.confusions,
        unit=sample.group_column,
        mean_network_values=mean_values,
        baseline=_baseline(network, loss, sample, plan.stages[-1].evaluate),
        untouched=_untouched(meter, tester, plan, network, sample, posteriors.stages[0]),
        trials=_trials(meter, plan, sample, len(stages), classifiers[len(stages)]),
    )


def certified_stages(
    key: jax.Array, plan: Plan, posteriors: Sequence[Posterior], origin: Origin
) -> list[Certified]:
    """Each stage's classifier, KL and log-ratio, from π_0 … π_T and the key that `measure` gets."""
    key, pairs = measuring_key(key, origin), itertools.pairwise(posteriors)
    kinds = ["deterministic" if stage.deterministic else plan.classifier for stage in plan.stages]
    return [
        certified(key, t, posterior, prior, kind)
        for t, (kind, (prior, posterior)) in enumerate(zip(kinds, pairs, strict=True), 1)
    ]


def drawn_networks(
    key: jax.Array, plan: Plan, posteriors: Sequence[Posterior], origin: Origin
) -> dict[int, FixedNetwork]:
    """The single networks that `measure` draws with this key, by stage, if the plan has any."""
    stages = certified_stages(key, plan, posteriors, origin) if plan.classifier == "single" else []
    return {
        t: s.classifier for t, s in enumerate(stages, 1) if isinstance(s.classifier, FixedNetwork)
    }


def measuring_key(key: jax.Array, origin: Origin) -> jax.Array:
    """The root of all draws that a bound's confidence is over. Any other data give another."""
    return private_key(key, origin.format, origin.fingerprint)


def measuring_work(plan: Plan) -> float:
    """The work of measuring, in the units of `training_work`."""
    evaluated = sum(len(stage.evaluate) for stage in plan.stages if stage.evaluate)
    return _RELATIVE_WORK * (plan.draws * evaluated + plan.n)


def fingerprints(sample: Sample) -> dict[str, str]:
    """The hashes of the data that a certificate is about."""
    named = {"train": sample.fingerprint, "test": sample.test_fingerprint}
    return {name: digest for name, digest in named.items() if digest is not None}


def test_error(meter: Meter, t: int, classifier: Classifier) -> float:
    """A classifier's mean loss on all of the meter's examples. No bound uses it."""
    scores = meter.scores(Purpose.MEASURE_TEST, t, classifier, range(len(meter.feed)))
    return float(scores.losses.mean(dtype=np.float64))


def _count(
    meter: Meter, plan: Plan, classifiers: dict[int, Classifier], sample: Sample, journal: Journal
) -> _Tally:
    last, groups = len(plan.stages), counting.in_groups(plan.draws)
    log = journal.begin("tally", "measuring", measuring_work(plan))
    tally = log.restore(_Tally((Counts(),) * last))
    while tally.rows_done < len(groups) * plan.n:
        group, first = divmod(tally.rows_done, plan.n)
        block = range(first, min(first + meter.scorer.block, plan.n))
        comparisons = list(_comparisons(plan, block))
        # The first draw of the last stage also gives its error on all the examples.
        also_scored = {last: block} if group == 0 else {}
        counts, scores = meter.count(classifiers, comparisons, groups[group], also_scored)
        evaluated = comparisons[-1].rows
        tables = _confusions(sample, scores[last].on(evaluated)) if evaluated else ()
        losses = float(scores[last].losses.sum(dtype=np.float64)) if group == 0 else 0
        tally = _Tally(
            counts=tuple(before + counts[t] for t, before in enumerate(tally.counts, 1)),
            rows_done=tally.rows_done + len(block),
            confusions=confusion.merged((*tally.confusions, *tables)),
            train_loss=tally.train_loss + losses,
            values={
                t: tally.values.get(t, LossValues()) + counting.values_of(scores, each, stage.gamma)
                for t, (stage, each) in enumerate(zip(plan.stages, comparisons, strict=True), 1)
                if plan.keeps_values
            },
        )
        log.checkpoint(tally)
        draws_done = groups[group].start + len(groups[group]) * block.stop / plan.n
        log.report(draws_done / plan.draws)
    log.report(1.0)
    return tally


def _confusions(sample: Sample, scores: Scores) -> tuple[Confusion, ...]:
    """The tables of labels against predictions, overall and by subgroup; none for a regression."""
    if sample.encoder.classes is None:
        return ()
    rows = slice(scores.rows.start, scores.rows.stop)
    subgroups = {name: (values, at[rows]) for name, (values, at) in sample.subgroups.items()}
    labels, n_classes = sample.train.labels[rows], len(sample.encoder.classes)
    return confusion.tabulate(labels, scores.predicted, n_classes, subgroups)


def _comparisons(plan: Plan, block: range) -> Iterator[Comparison]:
    for t, stage in enumerate(plan.stages, 1):
        reference = {"none": None, "previous": t - 1, "deterministic": _REFERENCE}[stage.reference]
        yield Comparison(t, reference, _overlap(stage.evaluate, block))


def _overlap(span: Span | None, block: range) -> range:
    return range(max(span.start, block.start), min(span.stop, block.stop)) if span else range(0)


def _mean_network(
    meter: Meter, network: FixedNetwork, plan: Plan
) -> tuple[Counts, LossValues | None]:
    """The test-set outcomes of a randomized classifier's mean weights, as one network."""
    rows = range(len(meter.feed))
    losses = meter.scores(Purpose.MEASURE_TEST, 0, network, rows).losses
    errors = int(np.sum(meter.coins(Purpose.COIN_TEST, 0, rows) < losses))
    return Counts(len(rows) - errors, errors), LossValues.of(losses) if plan.keeps_values else None


def _untouched(
    meter: Meter,
    tester: Meter | None,
    plan: Plan,
    network: Network,
    sample: Sample,
    first_prior: Posterior,
) -> UntouchedEvidence | None:
    """Scores the model's given weights, without noise, if the plan has a share for them."""
    if plan.untouched is None:
        return None
    # A run stores and serves them as the centre of π_0.
    if not jax.tree.all(jax.tree.map(np.array_equal, first_prior.mean, network.mean)):
        raise RpbError("the first prior is not centred on the untouched model: give it no share")
    given, every = FixedNetwork(network.mean), range(plan.n)
    comparison = Comparison(0, None, _overlap(plan.untouched, every))
    counts, scores = meter.count({0: given}, [comparison], range(1), {0: every})
    return UntouchedEvidence(
        counts=counts[0],
        values=counting.values_of(scores, comparison, 0) if plan.keeps_values else None,
        confusions=_confusions(sample, scores[0].on(comparison.rows)),
        train_error=float(scores[0].losses.mean(dtype=np.float64)),
        test_error=None if tester is None else test_error(tester, 0, given),
        baseline=_baseline(network, meter.loss, sample, plan.untouched),
        trials=_trials(meter, plan, sample, 0, given),
    )


def _trials(
    meter: Meter, plan: Plan, sample: Sample, t: int, classifier: Classifier
) -> tuple[Trial, ...]:
    """Chooses the thresholds of the plan's aims, on the examples that evaluate stage t."""
    span = plan.stages[t - 1].evaluate if t else plan.untouched
    if plan.questions is None or not plan.questions.aims or span is None:
        return ()
    assert isinstance(classifier, FixedNetwork)
    rows = range(span.start, span.stop)
    outputs = meter.scorer.fixed_scores(classifier.params, meter.feed, rows, as_they_are)
    scores = outputs if sample.encoder.classes is None else probabilities(outputs)
    labels = sample.train.labels[span.start : span.stop]
    return try_aims(plan.questions.aims, plan.ledger.of_each_claim(t), scores, labels)


def _baseline(network: Network, loss: Loss, sample: Sample, rows: Span | None) -> Baseline | None:
    if rows is None or not sample.format.keeps_loss_values:
        return None
    return regression.baseline(network, loss, sample.train.labels[rows.start : rows.stop])
