"""The accounting of a stream: bounds that hold after every batch, whatever its size.

Each stage has two kinds of bound. Its PAC-Bayes bounds use its own batch and all later ones. Its
*held-out* bound uses the later batches alone, which it has never seen. Both hold at all dates at
once, so a stage keeps the lowest that it has ever had.
"""

import collections
import dataclasses
from collections.abc import Mapping, Sequence
from fractions import Fraction
from typing import NamedTuple

from rpb_jax.base.arguments import check_instance
from rpb_jax.base.errors import RpbError
from rpb_jax.base.files import FORMAT_VERSION
from rpb_jax.certificates import arithmetic
from rpb_jax.certificates.alarms import Alarm, is_bound_contradicted
from rpb_jax.certificates.arithmetic import BoundRequest
from rpb_jax.certificates.base_certificate import find_best_stage
from rpb_jax.certificates.bets import Bets, place_bets, request_betting_bound
from rpb_jax.certificates.claims import Baseline, Claim
from rpb_jax.certificates.evidence import (
    Counts,
    LossValues,
    check_counts,
    check_divergence,
    check_values,
    choose_divergence,
    compute_measured_loss,
)
from rpb_jax.certificates.ledger import EVENTS, Share, Use, round_fraction_down
from rpb_jax.certificates.methods import list_uses
from rpb_jax.certificates.recursion import BoundsOfStage, StageTerms, bound_each_stage
from rpb_jax.certificates.stream_records import (
    BatchEvidence,
    StreamBudget,
    StreamCertificate,
    StreamStage,
    Update,
)

# With betting, the part of a stage's share that goes to its held-out bound, which usually wins.
_HELD_OUT_PART = Fraction(9, 10)
# The held-out bets suit this many later batches best, unless the horizon comes first.
_BATCHES_TO_BET_ON = 4
# The probability that a stream without drift ever raises the alarm.
FALSE_DRIFT_RATE = 0.01


class _StreamShares(NamedTuple):
    """What the bounds of one stage may spend at one date.

    Attributes:
      pac_bayes: The shares of its PAC-Bayes bounds, by their use.
      held_out: The probability with which its held-out bound may fail.
    """

    pac_bayes: dict[Use, Share]
    held_out: float


def certify_update(previous: StreamCertificate, batch: BatchEvidence) -> StreamCertificate:
    """Adds one batch's evidence to a stream's certificate, and returns the new one.

    A pure function: the accounting of `streams.update` alone, for counts of your own. Every batch
    must enter exactly once, whatever its counts. Keeping only the updates that lower the bound
    makes the certificate false.

    Args:
      previous: The certificate so far, or `StreamCertificate.empty`.
      batch: What the update measured.
    """
    _check_batch_fits_stream(previous, batch)
    budget = previous.budget
    n_before = previous.history[-1].n_seen if previous.history else 0
    stages = []
    for t, stage in enumerate(previous.stages, 1):
        if t in batch.counts:
            stages.append(_add_held_out_batch(stage, batch.counts[t], batch.values.get(t)))
        else:
            stages.append(_retire_stage(stage))
    if batch.kl is not None:
        stages.append(_start_stage(budget, len(stages) + 1, batch, n_before))
    stages = _update_bounds(budget, stages)

    best_stage = find_best_stage(stages)
    best = stages[best_stage - 1]
    update = Update(
        n_seen=n_before + batch.n,
        best_stage=best_stage,
        tightest=best.tightest,
        test_error=best.test_error,
        error=_compute_deployed_error(previous, batch),
    )
    history = (*previous.history, update)
    class_counts = collections.Counter(previous.class_counts)
    class_counts.update(batch.class_counts)
    baseline = Baseline.of(class_counts, class_counts.total())
    if baseline is None:
        baseline = _update_regression_baseline(previous, batch)
    # An alarm stays for good.
    alarms = previous.alarms if previous.alarms else _detect_drift(history)
    return dataclasses.replace(
        previous,
        format_version=FORMAT_VERSION,
        bound=best.bound,
        tightest=best.tightest,
        test_error=best.test_error,
        best_stage=best_stage,
        stages=tuple(stages),
        history=history,
        claims=(_claim_stage_error(budget, best_stage, best),),
        alarms=alarms,
        assumptions=tuple(dict.fromkeys((*previous.assumptions, *batch.assumptions))),
        class_counts=dict(class_counts),
        baseline=baseline,
    ).with_terms()


def _start_stage(budget: StreamBudget, t: int, batch: BatchEvidence, n_before: int) -> StreamStage:
    """Records stage t, which was trained on this batch, with its bets but without bounds yet."""
    assert batch.kl is not None
    counts = batch.counts.get(t, Counts())
    n_scored = counts.total // budget.draws
    stage = StreamStage(
        n_before=n_before,
        n_train=batch.n,
        n_eval=n_scored,
        n_first=n_scored,
        draws=budget.draws,
        kl=batch.kl,
        log_ratio=batch.log_ratio,
        gamma=budget.gamma,
        counts=counts,
        retired=t not in batch.counts,
        test_error=batch.test_error,
        values=batch.values.get(t),
    )
    # This refuses a stage past the horizon, so it is needed without betting too.
    shares = _divide_stream_share(budget, t, stage)
    if budget.inequality != "betting":
        return stage
    return dataclasses.replace(
        stage,
        loss_bets=_place_pac_bayes_bets(budget, batch.n, shares.pac_bayes.get("betting_loss")),
        excess_bets=_place_pac_bayes_bets(budget, batch.n, shares.pac_bayes.get("betting_excess")),
        held_out_bets=_place_held_out_bets(budget, t, stage, shares.held_out),
    )


def _place_pac_bayes_bets(budget: StreamBudget, n: int, share: Share | None) -> Bets | None:
    """Places the bets of a bound that uses the stage's own batch; None if it has no share.

    They must not depend on that batch's outcomes, so they know only its size n.
    """
    if share is None:
        return None
    return place_bets(
        n,
        draws=None if budget.classifier == "single" else budget.draws,
        delta=share.total,
        growing=True,
        for_values=budget.keeps_values,
    )


def _place_held_out_bets(budget: StreamBudget, t: int, stage: StreamStage, delta: float) -> Bets:
    """Places the bets of the held-out bound of a new stage t.

    That bound uses only later batches, which the stage has never seen. So its bets may be tuned on
    the batch that the stage was trained on.
    """
    counts = stage.counts
    error_guess = None
    variance_guess = None
    if counts.total and stage.values is not None:
        error_guess = stage.values.mean
        variance_guess = stage.values.variance
    elif counts.total:
        # The stage errs less on its own batch than it will later, and the stage before it somewhat
        # more. Stage 1 has none before it, and so no errors of a reference.
        classifiers = 2 if t > 1 else 1
        error_guess = (counts.posterior_error + counts.reference_error) / classifiers

    batches = _BATCHES_TO_BET_ON
    if budget.horizon is not None:
        batches = max(1, min(batches, budget.horizon - t))
    return place_bets(
        stage.n_train * batches,
        draws=None,
        delta=delta,
        error_guess=error_guess,
        variance_guess=variance_guess,
        growing=True,
        for_values=budget.keeps_values,
    )


def _retire_stage(stage: StreamStage) -> StreamStage:
    """Marks a stage as no longer scored. It keeps its bounds.

    Its bets and values go, to keep a long stream's certificate small. Replaying the stored batches
    gives them again.
    """
    if stage.retired:
        return stage
    return dataclasses.replace(
        stage,
        retired=True,
        loss_bets=None,
        excess_bets=None,
        held_out_bets=None,
        values=None,
        held_out_values=None,
    )


def _add_held_out_batch(
    stage: StreamStage, counts: Counts, values: LossValues | None
) -> StreamStage:
    """Adds a stage's outcomes on a batch after its own, for its PAC-Bayes and held-out bounds."""
    n = counts.total // stage.draws
    if values is not None:
        without_excess = LossValues(values.loss)
        stage = dataclasses.replace(
            stage,
            values=values + (stage.values or LossValues()),
            held_out_values=without_excess + (stage.held_out_values or LossValues()),
        )
    # All of a first batch may be reserved for preprocessing. Then this is the first evaluation.
    n_first = stage.n_first if stage.n_first else n
    return dataclasses.replace(
        stage,
        n_eval=stage.n_eval + n,
        n_first=n_first,
        counts=stage.counts + counts,
        n_held_out=stage.n_held_out + n,
        held_out_errors=stage.held_out_errors + counts.errors,
    )


def _divide_stream_share(budget: StreamBudget, t: int, stage: StreamStage) -> _StreamShares:
    """Divides stage t's part of δ and δ′ among its bounds, for its present number of examples.

    `budget` is what the stream declared at its start: δ, δ′, the inequality and the most stages.
    """
    delta = Fraction(budget.delta) * budget.weight(t)
    delta_mc = Fraction(budget.delta_mc) * budget.weight(t)
    if budget.inequality == "betting":
        # A betting bound spends δ and δ′ together, and holds for all n at no further cost.
        total = delta + delta_mc
        uses = list_uses("betting", budget.gamma if t > 1 else None)
        per_use = round_fraction_down(total * (1 - _HELD_OUT_PART) / len(uses))
        pac_bayes = {use: Share(t, use, per_use) for use in uses}
        return _StreamShares(pac_bayes, held_out=round_fraction_down(total * _HELD_OUT_PART))

    events: tuple[Use, ...] = EVENTS if t > 1 else ("posterior_errs",)
    if budget.classifier == "single":  # It has no sampling step.
        delta += delta_mc
        delta_mc = Fraction(0)
    # δ is divided among the events and the held-out bound. Each pays once for all n.
    per_bound = round_fraction_down(delta / (len(events) + 1))
    # δ′ is divided among the events, and again among all n: n₀/(n(n + 1)) sums to 1 from n₀ on.
    n = stage.n_eval
    for_this_n = Fraction(stage.n_first, n * (n + 1)) if n else Fraction(0)
    per_sampling_step = round_fraction_down(delta_mc / len(events) * for_this_n)
    pac_bayes = {event: Share(t, event, per_bound, per_sampling_step) for event in events}
    return _StreamShares(pac_bayes, held_out=per_bound)


def _request_later_batches_bound(stage: StreamStage, delta: float) -> BoundRequest:
    """Requests the stage's held-out bound, in a form that may be looked at after every batch.

    An example's average over its draws is a loss in [0, 1], so the draws cost nothing here.
    """
    n = stage.n_held_out
    errors = stage.held_out_errors
    if stage.held_out_bets is None:
        return arithmetic.request_anytime_kl_bound(errors, n * stage.draws, n=n, delta=delta)

    # The counts are divided by the draws, so that they sum to n. That is safe: a bet's cost is
    # convex, so the cost of an example's mean loss is at most the mean of its draws' costs.
    counts: Sequence[float] | Mapping[int, float]
    if stage.held_out_values is not None:
        counts = {
            step: arithmetic.divide_rounding_up(count, stage.draws)
            for step, count in stage.held_out_values.loss.items()
        }
    else:
        mean_errors = arithmetic.divide_rounding_up(errors, stage.draws)
        counts = (n - mean_errors, mean_errors, 0, 0)
    return request_betting_bound(
        counts, kl=0.0, n=n, delta=delta, draws=None, bets=stage.held_out_bets
    )


def _update_bounds(budget: StreamBudget, stages: list[StreamStage]) -> list[StreamStage]:
    """Returns the stages, with new bounds for all that are still scored. No bound ever rises.

    A stage is scored until it is retired. `budget` is the stream's declared δ, δ′ and inequality.
    """
    by_number = dict(enumerate(stages, 1))
    scored = [t for t, stage in by_number.items() if stage.n_eval and not stage.retired]
    if not scored:
        return stages
    shares = {t: _divide_stream_share(budget, t, by_number[t]) for t in scored}

    requests = {
        t: _request_later_batches_bound(by_number[t], shares[t].held_out)
        for t in scored
        if by_number[t].n_held_out
    }
    for t, bound in arithmetic.evaluate(requests).items():
        lowest = min(by_number[t].held_out_bound, bound)
        by_number[t] = dataclasses.replace(by_number[t], held_out_bound=lowest)

    # The recursion starts one stage before the first that is scored, which builds on it.
    in_recursion = range(max(scored[0] - 1, 1), scored[-1] + 1)
    terms = [_gather_stream_terms(budget, t, by_number[t], shares.get(t)) for t in in_recursion]
    for t, bounds in zip(in_recursion, bound_each_stage(terms), strict=True):
        by_number[t] = dataclasses.replace(
            by_number[t], bound=bounds.bound, tightest=bounds.tightest
        )
    return list(by_number.values())


def _gather_stream_terms(
    budget: StreamBudget, t: int, stage: StreamStage, shares: _StreamShares | None
) -> StageTerms:
    """Collects what stage t's bounds are computed from. Without shares it keeps those it has."""
    if shares is None:
        return StageTerms(known=BoundsOfStage(stage.bound, stage.tightest))
    return StageTerms(
        counts=stage.counts,
        values=stage.values,
        n=stage.n_eval,
        divergence=choose_divergence(stage.kl, stage.log_ratio),
        is_one_network=budget.classifier == "single",
        gamma=stage.gamma,
        reference="previous" if t > 1 else "none",
        shares=shares.pac_bayes,
        loss_bets=stage.loss_bets,
        excess_bets=stage.excess_bets,
        known=BoundsOfStage(stage.bound, min(stage.tightest, stage.held_out_bound)),
    )


def _claim_stage_error(budget: StreamBudget, t: int, stage: StreamStage) -> Claim:
    """Makes the claim on the error of stage t. It is picked from all, so it spends all δ + δ′."""
    whole_budget = Share(t, "holdout", budget.delta, budget.delta_mc)
    return Claim(
        metric="error",
        n=stage.n_eval,
        estimate=compute_measured_loss(stage.counts, stage.values) if stage.n_eval else None,
        upper=stage.tightest,
        delta=whole_budget.total,
        classifier=f"stage {t}",
    )


def _compute_deployed_error(previous: StreamCertificate, batch: BatchEvidence) -> float | None:
    """Returns the error on this batch of the stage that was the best before it, if known.

    That stage counts as deployed: it is the one that the user was told to predict with.
    """
    deployed = previous.best_stage
    if deployed in batch.values:
        return batch.values[deployed].mean
    if not previous.stages:
        return None
    # A retired stage has no counts for the bounds, so its errors are recorded apart.
    errors = batch.counts[deployed].errors if deployed in batch.counts else batch.deployed_errors
    if errors is None:
        return None
    return errors / (batch.n * previous.budget.draws)


def _update_regression_baseline(
    previous: StreamCertificate, batch: BatchEvidence
) -> Baseline | None:
    """Averages the loss of a regression's constant answer over all batches.

    It is None unless every batch has measured the same constant.
    """
    if not previous.history or batch.baseline is None:
        return batch.baseline
    if previous.baseline is None or previous.baseline.label != batch.baseline.label:
        return None
    n = previous.history[-1].n_seen
    error = (n * previous.baseline.error + batch.n * batch.baseline.error) / (n + batch.n)
    return dataclasses.replace(batch.baseline, error=error)


def _detect_drift(history: Sequence[Update]) -> tuple[Alarm, ...]:
    """Tests the last 1, 2, 4, … batches against the bound that was in force before them.

    Returns an alarm for the shortest window that contradicts its bound, or none. Bounds only fall,
    so that one covers every stage deployed since. The longer windows catch a drift that no small
    batch shows alone. Over all dates and windows the levels sum to less than `FALSE_DRIFT_RATE`.
    """
    date = len(history)
    errors = 0.0
    n = 0
    for window in range(1, date):
        oldest = history[-window]
        before = history[-window - 1]
        if oldest.error is None:
            break
        batch_size = oldest.n_seen - before.n_seen
        errors += oldest.error * batch_size
        n += batch_size
        is_power_of_two = window.bit_count() == 1
        level = FALSE_DRIFT_RATE / (date * (date + 1) * window)
        if is_power_of_two and is_bound_contradicted(errors / n, n, before.tightest, level):
            alarm = Alarm(
                kind="drift",
                stage=before.best_stage,
                bound=before.tightest,
                error=errors / n,
                n=n,
                batch=date,
            )
            return (alarm,)
    return ()


def _check_batch_fits_stream(previous: StreamCertificate, batch: BatchEvidence) -> None:
    """Refuses evidence that an update of this stream cannot have measured."""
    check_instance("previous", previous, StreamCertificate)
    check_instance("batch", batch, BatchEvidence)
    budget = previous.budget
    is_first_batch = not previous.stages
    scorable = {t for t, stage in enumerate(previous.stages, 1) if not stage.retired}
    if batch.kl is not None:
        newest = len(previous.stages) + 1
        check_divergence(newest, batch.kl, batch.log_ratio, is_drawn=budget.classifier == "single")
        scorable.add(newest)
    elif is_first_batch:
        raise RpbError("a stream's first batch must train a stage: there is none to score yet")

    most_reserved = batch.n if is_first_batch else 0
    if batch.n_reserved > most_reserved:
        raise RpbError("only the first batch can reserve examples, and only its own")
    outcomes = (batch.n - batch.n_reserved) * budget.draws
    if batch.deployed_errors is not None and batch.deployed_errors > outcomes:
        raise RpbError(f"the deployed stage cannot err more than {outcomes} times on this batch")
    for t, counts in batch.counts.items():
        if t not in scorable:
            raise RpbError(f"stage {t} cannot be scored: it is retired, or does not exist")
        has_reference = t > 1
        check_counts(t, counts, outcomes, has_reference=has_reference)
        check_values(
            t,
            batch.values.get(t),
            outcomes,
            are_kept=budget.keeps_values,
            has_excess=has_reference and budget.gamma > 0,
        )
