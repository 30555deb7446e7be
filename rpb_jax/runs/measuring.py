"""Turns posteriors into evidence: integer counts and recomputed KLs."""

import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import jax
import numpy as np

from rpb_jax.backend.devices import Devices, Feed
from rpb_jax.backend.keys import Purpose, derive
from rpb_jax.backend.scoring import Scorer
from rpb_jax.certificates.evidence import Counts, Evidence, StageEvidence
from rpb_jax.certificates.plan import Plan, Span
from rpb_jax.data import Sample
from rpb_jax.errors import RpbError
from rpb_jax.networks.network import Network
from rpb_jax.posteriors.gaussian import Gaussian, kl_divergence
from rpb_jax.runs import fitting
from rpb_jax.runs.fitting import Posteriors
from rpb_jax.runs.journal import Journal
from rpb_jax.runs.outcomes import coins, sampled_losses
from rpb_jax.training.losses import ZERO_ONE, Loss

# All stages are measured on this many examples before the next ones, so memory is bounded.
_BLOCK = 8192
# Measuring an example takes about this fraction of the time that training on it does.
_RELATIVE_WORK = 0.5


class _Tally(NamedTuple):
    """The sums over the first `blocks` blocks."""

    blocks: np.ndarray
    counts: np.ndarray
    train_loss: np.ndarray
    test_losses: np.ndarray
    mean_network_errors: np.ndarray


def measure(
    key: jax.Array,
    plan: Plan,
    network: Network,
    sample: Sample,
    posteriors: Posteriors,
    *,
    loss: Loss = ZERO_ONE,
) -> Evidence:
    """Scores a fresh classifier from every stage on each of its examples, and counts.

    The key may be the one that `fit` was given: the two derive independent keys from it.
    """
    fitting.check_sample(plan, sample)
    feed = Feed(sample.train, Devices.all())
    return measure_with(key, plan, network, sample, posteriors, loss, feed, Journal())


def measure_with(
    key: jax.Array,
    plan: Plan,
    network: Network,
    sample: Sample,
    posteriors: Posteriors,
    loss: Loss,
    feed: Feed,
    journal: Journal,
) -> Evidence:
    """`measure`, with the data in place and a journal to resume from."""
    if posteriors.provenance != fitting.provenance(plan, sample.fingerprint, sample.seed):
        raise RpbError(
            "the posteriors were fitted on other data, in another order, or under a plan with "
            "other chunks or another prior grid"
        )
    meter = _Meter(key, plan, posteriors, Scorer(network, feed.devices), loss)
    n_test = 0 if sample.test is None else len(sample.test)
    test_feed = None if sample.test is None else Feed(sample.test, feed.devices, resident=False)

    stages = len(plan.stages)
    zero = np.zeros((), np.int64)
    start = _Tally(
        zero, np.zeros((stages, 4), np.int64), np.zeros(()), np.zeros(stages), zero.copy()
    )
    tally = journal.restore("measuring", start)
    work = 0
    for index, (draw, block) in enumerate(_blocks(plan, n_test)):
        if index >= tally.blocks:
            if draw is not None:
                tally = meter.add_evaluation(tally, feed, block, draw)
            elif test_feed is not None:
                tally = meter.add_test(tally, test_feed, block)
            tally = tally._replace(blocks=tally.blocks + 1)
            journal.checkpoint("measuring", tally)
        work += _draws_in(plan, draw, block)
        journal.report("measuring", _RELATIVE_WORK * work)

    kls = stage_kls(plan, posteriors.stages)
    errors = int(tally.mean_network_errors)
    return Evidence(
        stages=tuple(
            StageEvidence(
                kl=kls[index],
                counts=None if stage.evaluate is None else Counts(*tally.counts[index].tolist()),
                test_error=float(tally.test_losses[index]) / n_test if n_test else None,
            )
            for index, stage in enumerate(plan.stages)
        ),
        train_error=float(tally.train_loss) / plan.n,
        prior_index=prior_index(plan, posteriors.stages[0]),
        mean_network=Counts(n_test - errors, errors) if n_test and kls[-1] is not None else None,
        loss=loss.name,
        fingerprints=fingerprints(sample),
        assumptions=(*sample.assumptions, model_assumption(network)),
    )


def measuring_work(plan: Plan, n_test: int) -> float:
    """The work of measuring, in the units of `training_work`."""
    return _RELATIVE_WORK * sum(_draws_in(plan, *block) for block in _blocks(plan, n_test))


def stage_kls(plan: Plan, stages: Sequence[Gaussian]) -> list[float | None]:
    """KL(π_t‖π_{t-1}) of every stage, from the parameters as they are stored."""
    kls: list[float | None] = []
    for stage, (prior, posterior) in zip(plan.stages, itertools.pairwise(stages), strict=True):
        kls.append(None if stage.deterministic else kl_divergence(posterior, prior))
    return kls


def prior_index(plan: Plan, prior: Gaussian) -> int | None:
    """π_0's place in the plan's grid. Refuses a π_0 that is not on it."""
    if plan.prior_grid is None:
        return None
    stds = np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(prior.std)])
    if stds[0] > 0 and np.all(stds == stds[0]):
        index = fitting.nearest_grid_index(plan.prior_grid, float(stds[0]) ** 2)
        if stds[0] == np.float32(fitting.grid_std(plan.prior_grid, index)):
            return index
    raise RpbError("the standard deviation of stage 0 is not on the plan's prior grid")


def fingerprints(sample: Sample) -> dict[str, str]:
    """The hashes of the data that a certificate is about."""
    named = {"train": sample.fingerprint, "test": sample.test_fingerprint}
    return {name: digest for name, digest in named.items() if digest is not None}


def model_assumption(network: Network) -> str:
    """What is taken on trust about the model."""
    if network.brings_weights:
        return (
            f"The user declares that the weights which came with the model ({network.name}) were "
            "made without any of these examples, and so was its code."
        )
    return f"Nothing in the code of the model ({network.name}) was fitted on these examples."


@dataclasses.dataclass(frozen=True)
class _Meter:
    key: jax.Array
    plan: Plan
    posteriors: Posteriors
    scorer: Scorer
    loss: Loss

    def add_evaluation(self, tally: _Tally, feed: Feed, block: range, draw: int) -> _Tally:
        counts = tally.counts.copy()
        previous = np.full(len(block), np.nan)
        for t, stage in enumerate(self.plan.stages, 1):
            needed = _overlap(_needed(self.plan, t, draw), block)
            own = self._losses(t, self.posteriors.stages[t], feed, block, needed, draw)
            if rows := _overlap(stage.evaluate, block):
                # The previous stage's own draws serve again as this stage's reference.
                reference = previous if stage.reference == "previous" else np.zeros(len(block))
                if stage.reference == "deterministic":
                    reference = self._losses(0, self.posteriors.reference, feed, block, rows, draw)
                part = slice(rows.start - block.start, rows.stop - block.start)
                u = coins(derive(self.key, Purpose.COIN, t), rows, draw)
                counts[t - 1] += dataclasses.astuple(Counts.of(u < own[part], u < reference[part]))
            previous = own
        train_loss = tally.train_loss + (previous.sum() if draw == 0 else 0)
        return tally._replace(counts=counts, train_loss=train_loss)

    def add_test(self, tally: _Tally, feed: Feed, block: range) -> _Tally:
        def losses(t: int, gaussian: Gaussian) -> np.ndarray:
            key = derive(self.key, Purpose.MEASURE_TEST, t)
            return sampled_losses(key, self.scorer, gaussian, feed, block, self.loss)

        stages = self.posteriors.stages
        sums = [losses(t, stages[t]).sum(dtype=np.float64) for t in range(1, len(stages))]
        u = coins(derive(self.key, Purpose.COIN_TEST), block)
        errors = np.sum(u < losses(0, Gaussian.around(stages[-1].mean, 0)))
        return tally._replace(
            test_losses=tally.test_losses + sums,
            mean_network_errors=tally.mean_network_errors + errors,
        )

    def _losses(
        self, t: int, gaussian: Gaussian | None, feed: Feed, block: range, rows: range, draw: int
    ) -> np.ndarray:
        """The losses on `rows`, in an array over the whole block."""
        if gaussian is None:
            raise RpbError("the plan has a deterministic reference, but the posteriors have none")
        losses = np.full(len(block), np.nan)
        if rows:
            key = derive(self.key, Purpose.MEASURE, t)
            losses[rows.start - block.start : rows.stop - block.start] = sampled_losses(
                key, self.scorer, gaussian, feed, rows, self.loss, draw=draw
            )
        return losses


def _blocks(plan: Plan, n_test: int) -> Iterator[tuple[int | None, range]]:
    """The units of work: a draw and a block of the data, or None and a block of the test set."""
    for draw in (*range(plan.draws), None):
        n = n_test if draw is None else plan.n
        for start in range(0, n, _BLOCK):
            yield draw, range(start, min(start + _BLOCK, n))


def _needed(plan: Plan, t: int, draw: int) -> Span | None:
    """Where π_t is drawn: for its own counts, as the next reference, and for the train error."""
    if t == len(plan.stages) and draw == 0:
        return Span(0, plan.n)
    following = [stage for stage in plan.stages[t : t + 1] if stage.reference == "previous"]
    spans = [stage.evaluate for stage in (plan.stages[t - 1], *following) if stage.evaluate]
    return Span(min(s.start for s in spans), max(s.stop for s in spans)) if spans else None


def _overlap(span: Span | None, block: range) -> range:
    return range(max(span.start, block.start), min(span.stop, block.stop)) if span else range(0)


def _draws_in(plan: Plan, draw: int | None, block: range) -> int:
    stages = range(1, len(plan.stages) + 1)
    if draw is None:
        return len(block) * (len(stages) + 1)
    return sum(len(_overlap(_needed(plan, t, draw), block)) for t in stages)
