"""The accounting of a stream: bounds that hold after every batch, whatever its size."""

import collections
import dataclasses
import functools
import math
from collections.abc import Sequence
from fractions import Fraction

from rpb_jax.base.arguments import check_instance
from rpb_jax.base.errors import RpbError
from rpb_jax.base.files import FORMAT_VERSION
from rpb_jax.certificates import arithmetic
from rpb_jax.certificates.alarms import Alarm, contradicts
from rpb_jax.certificates.arithmetic import Request
from rpb_jax.certificates.base_certificate import lowest_stage
from rpb_jax.certificates.bets import Bets, betting, place_bets
from rpb_jax.certificates.claims import Baseline, Claim
from rpb_jax.certificates.evidence import (
    Counts,
    LossValues,
    check_counts,
    check_divergence,
    check_values,
    mean_loss,
)
from rpb_jax.certificates.ledger import EVENTS, Share, Use, round_down
from rpb_jax.certificates.methods import uses_for
from rpb_jax.certificates.recursion import StageBounds, StageTerms, stage_bounds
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
_BATCHES_AHEAD = 4
# How many streams without drift may ever raise the alarm.
FALSE_DRIFT_RATE = 0.01


def certify_update(previous: StreamCertificate, batch: BatchEvidence) -> StreamCertificate:
    """Adds one batch's evidence to a stream's certificate. A pure function.

    Args:
      previous: The certificate so far, or `StreamCertificate.empty`.
      batch: What the update measured.
    """
    _check_fit(previous, batch)
    budget = previous.budget
    n_before = previous.history[-1].n_seen if previous.history else 0
    stages = [
        _with_later_batch(stage, batch.counts[t], batch.values.get(t))
        if t in batch.counts
        else _retired(stage)
        for t, stage in enumerate(previous.stages, 1)
    ]
    if batch.kl is not None:
        stages.append(_new_stage(budget, len(stages) + 1, batch, batch.kl, n_before))
    stages = _with_bounds(budget, stages)

    t = lowest_stage(stages)
    best = stages[t - 1]
    update = Update(
        n_before + batch.n, t, best.tightest, best.test_error, _new_error(previous, batch)
    )
    history = (*previous.history, update)
    class_counts = collections.Counter(previous.class_counts)
    class_counts.update(batch.class_counts)
    return dataclasses.replace(
        previous,
        format_version=FORMAT_VERSION,
        bound=best.bound,
        tightest=best.tightest,
        test_error=best.test_error,
        best_stage=t,
        stages=tuple(stages),
        history=history,
        claims=(_error_claim(budget, t, best),),
        alarms=previous.alarms or _drift(history),
        assumptions=tuple(dict.fromkeys((*previous.assumptions, *batch.assumptions))),
        class_counts=dict(class_counts),
        baseline=Baseline.of(class_counts, class_counts.total()) or _constant(previous, batch),
    ).with_terms()


def _new_stage(
    budget: StreamBudget, t: int, batch: BatchEvidence, kl: float, n_before: int
) -> StreamStage:
    counts = batch.counts.get(t, Counts())
    stage = StreamStage(
        n_before=n_before,
        n_train=batch.n,
        n_eval=counts.total // budget.draws,
        n_first=counts.total // budget.draws,
        draws=budget.draws,
        kl=kl,
        log_ratio=batch.log_ratio,
        gamma=budget.gamma,
        counts=counts,
        retired=t not in batch.counts,
        test_error=batch.test_error,
        values=batch.values.get(t),
    )
    shares, held_out_share = _shares(budget, t, stage)
    if budget.inequality != "betting":
        return stage
    placed = functools.partial(place_bets, growing=True, for_values=budget.keeps_values)

    def wide_bets(use: Use) -> Bets | None:
        """These bounds use the stage's own batch, so their bets know only its size."""
        if use not in shares:
            return None
        draws = None if budget.classifier == "single" else budget.draws
        return placed(batch.n, draws=draws, delta=shares[use].total)

    # The held-out bound starts with the next batch, so its bets may look at this one. The stage
    # errs less on it than it will later, and the stage before it somewhat more.
    guess = variance = None
    if stage.values and counts.total:
        guess, variance = stage.values.mean, stage.values.variance
    elif counts.total:
        guess = (counts.posterior_error + counts.reference_error) / (2 if t > 1 else 1)
    ahead = max(1, min(_BATCHES_AHEAD, (budget.horizon or math.inf) - t))
    return dataclasses.replace(
        stage,
        loss_bets=wide_bets("betting_loss"),
        excess_bets=wide_bets("betting_excess"),
        held_out_bets=placed(
            int(batch.n * ahead),
            draws=None,
            delta=held_out_share,
            error_guess=guess,
            variance_guess=variance,
        ),
    )


def _retired(stage: StreamStage) -> StreamStage:
    """Its bets and values go, to keep a long stream's certificate small. A replay has them."""
    if stage.retired:
        return stage
    dropped = "loss_bets", "excess_bets", "held_out_bets", "values", "held_out_values"
    return dataclasses.replace(stage, retired=True, **dict.fromkeys(dropped))  # type: ignore[arg-type]


def _with_later_batch(stage: StreamStage, counts: Counts, values: LossValues | None) -> StreamStage:
    n = counts.total // stage.draws
    if values is not None:
        stage = dataclasses.replace(
            stage,
            values=values + (stage.values or LossValues()),
            held_out_values=LossValues(values.loss) + (stage.held_out_values or LossValues()),
        )
    return dataclasses.replace(
        stage,
        n_eval=stage.n_eval + n,
        n_first=stage.n_first or n,
        counts=stage.counts + counts,
        n_held_out=stage.n_held_out + n,
        held_out_errors=stage.held_out_errors + counts.errors,
    )


def _shares(budget: StreamBudget, t: int, stage: StreamStage) -> tuple[dict[Use, Share], float]:
    """The shares of the stage's PAC-Bayes bounds at this date, and that of its held-out bound."""
    delta, delta_mc = (Fraction(d) * budget.weight(t) for d in (budget.delta, budget.delta_mc))
    if budget.inequality == "betting":
        uses = uses_for("betting", budget.gamma if t > 1 else None)
        each = round_down((delta + delta_mc) * (1 - _HELD_OUT_PART) / len(uses))
        held_out = round_down((delta + delta_mc) * _HELD_OUT_PART)
        return {use: Share(t, use, each) for use in uses}, held_out
    events = EVENTS if t > 1 else EVENTS[1:2]
    if budget.classifier == "single":
        delta, delta_mc = delta + delta_mc, Fraction(0)
    # δ is divided among the events and the held-out bound. Each pays once for all n.
    each = round_down(delta / (len(events) + 1))
    # δ′ is divided among the events, and again among all n from the first on.
    for_this_n = Fraction(stage.n_first, stage.n_eval * (stage.n_eval + 1) or 1)
    each_mc = round_down(delta_mc / len(events) * for_this_n)
    return {event: Share(t, event, each, each_mc) for event in events}, each


def _held_out(stage: StreamStage, delta: float) -> Request:
    """The bound from the later batches alone, in a form that may be looked at after each.

    An example's average over its draws is a loss in [0, 1], so the draws cost nothing here.
    """
    n, m, errors = stage.n_held_out, stage.n_held_out * stage.draws, stage.held_out_errors
    if stage.held_out_bets is None:
        return arithmetic.exact_kl(errors, m, kl=0.0, n=n, delta=delta)
    if stage.held_out_values is not None:
        # The cost of a mean loss is at most the mean of the costs, which are convex.
        kept = stage.held_out_values.loss
        averaged = {step: arithmetic.fraction_up(kept[step], stage.draws) for step in kept}
        return betting(averaged, kl=0.0, n=n, delta=delta, draws=None, bets=stage.held_out_bets)
    mean_errors = arithmetic.fraction_up(errors, stage.draws)
    counts = n - mean_errors, mean_errors, 0, 0
    return betting(counts, kl=0.0, n=n, delta=delta, draws=None, bets=stage.held_out_bets)


def _with_bounds(budget: StreamBudget, stages: list[StreamStage]) -> list[StreamStage]:
    """The stages with new bounds for all that are still scored."""
    scored = [t for t, stage in enumerate(stages, 1) if stage.n_eval and not stage.retired]
    if not scored:
        return stages
    shares = {t: _shares(budget, t, stages[t - 1]) for t in scored}
    held_out = arithmetic.evaluate(
        {t: _held_out(stages[t - 1], shares[t][1]) for t in scored if stages[t - 1].n_held_out}
    )
    # Of the retired stages only the last one before a scored stage still matters.
    numbers = range(max(scored[0] - 1, 1), scored[-1] + 1)
    updated, terms = list(stages), []
    for t in numbers:
        stage = stages[t - 1]
        if t not in shares:
            terms.append(StageTerms(known=StageBounds(stage.bound, stage.tightest)))
            continue
        lowest = min(stage.held_out_bound, held_out.get(t, 1.0))
        updated[t - 1] = dataclasses.replace(stage, held_out_bound=lowest)
        terms.append(
            StageTerms(
                counts=stage.counts,
                values=stage.values,
                n=stage.n_eval,
                divergence=stage.kl if stage.log_ratio is None else stage.log_ratio,
                single=budget.classifier == "single",
                gamma=stage.gamma,
                reference="previous" if t > 1 else "none",
                shares=shares[t][0],
                loss_bets=stage.loss_bets,
                excess_bets=stage.excess_bets,
                known=StageBounds(stage.bound, min(stage.tightest, lowest)),
            )
        )
    for t, (bound, tightest, *_) in zip(numbers, stage_bounds(terms), strict=True):
        updated[t - 1] = dataclasses.replace(updated[t - 1], bound=bound, tightest=tightest)
    return updated


def _error_claim(budget: StreamBudget, t: int, stage: StreamStage) -> Claim:
    return Claim(
        metric="error",
        n=stage.n_eval,
        estimate=mean_loss(stage.counts, stage.values) if stage.n_eval else None,
        upper=stage.tightest,
        delta=Share(t, "holdout", budget.delta, budget.delta_mc).total,
        classifier=f"stage {t}",
    )


def _new_error(previous: StreamCertificate, batch: BatchEvidence) -> float | None:
    """The error on this batch of the stage that was deployed before it."""
    if values := batch.values.get(previous.best_stage):
        return values.mean
    scored = batch.counts.get(previous.best_stage)
    errors = batch.deployed_errors if scored is None else scored.errors
    if errors is None or not previous.stages:
        return None
    return errors / (batch.n * previous.budget.draws)


def _constant(previous: StreamCertificate, batch: BatchEvidence) -> Baseline | None:
    """How a regression's constant answer did on all batches, if each of them says."""
    if not previous.history or batch.baseline is None:
        return batch.baseline
    if previous.baseline is None or previous.baseline.label != batch.baseline.label:
        return None
    n = previous.history[-1].n_seen
    error = (n * previous.baseline.error + batch.n * batch.baseline.error) / (n + batch.n)
    return dataclasses.replace(batch.baseline, error=error)


def _drift(history: Sequence[Update]) -> tuple[Alarm, ...]:
    """Tests the last 1, 2, 4, … batches against the bound that was in force before them.

    Bounds only fall, so that one covers every stage deployed since. The longer windows catch a
    drift that no small batch shows alone. Over all dates and windows the levels sum to less than
    `FALSE_DRIFT_RATE`.
    """
    date, errors, n = len(history), 0.0, 0
    for length in range(1, date):
        before, update = history[-length - 1], history[-length]
        if update.error is None:
            break
        errors += update.error * (update.n_seen - before.n_seen)
        n += update.n_seen - before.n_seen
        level = FALSE_DRIFT_RATE / (date * (date + 1) * length)
        if length.bit_count() == 1 and contradicts(errors / n, n, before.tightest, level):
            t, bound = before.best_stage, before.tightest
            return (Alarm(kind="drift", stage=t, bound=bound, error=errors / n, n=n, batch=date),)
    return ()


def _check_fit(previous: StreamCertificate, batch: BatchEvidence) -> None:
    check_instance("previous", previous, StreamCertificate)
    check_instance("batch", batch, BatchEvidence)
    budget, newest = previous.budget, len(previous.stages) + 1
    scored = {t for t, stage in enumerate(previous.stages, 1) if not stage.retired}
    if batch.kl is not None:
        check_divergence(newest, batch.kl, batch.log_ratio, single=budget.classifier == "single")
        scored.add(newest)
    elif not previous.stages:
        raise RpbError("a stream's first batch must train a stage: there is none to score yet")
    if batch.n_reserved > (0 if previous.stages else batch.n):
        raise RpbError("only the first batch can reserve examples, and only its own")
    outcomes = (batch.n - batch.n_reserved) * budget.draws
    if (batch.deployed_errors or 0) > outcomes:
        raise RpbError(f"the deployed stage cannot err more than {outcomes} times on this batch")
    for t, counts in batch.counts.items():
        if t not in scored:
            raise RpbError(f"stage {t} cannot be scored: it is retired, or does not exist")
        check_counts(t, counts, outcomes, has_reference=t > 1)
        kept = {"are_kept": budget.keeps_values, "has_excess": t > 1 and budget.gamma > 0}
        check_values(t, batch.values.get(t), outcomes, **kept)
