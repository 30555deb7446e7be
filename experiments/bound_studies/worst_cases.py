"""Exact failure probabilities of betting, of one drawn network, of losses and of choices.

Most use a memorizing class. Under its prior a classifier errs on each input independently with a
known probability, which is therefore every classifier's true risk. A posterior may still favour
those that happen to do well on the sample, and only the KL or the log-ratio pays for that.
"""

import dataclasses
import functools
import itertools
from collections.abc import Callable

import jax
import numpy as np
from scipy import special, stats

import rpb_jax
from experiments.bound_studies.outcome import FAULT, Outcome
from rpb_jax import bounds, certificates
from rpb_jax.certificates import Counts, Evidence, LossValues, StageEvidence, Tally

DELTA = 0.05
BUDGET = dict(zip(("delta", "delta_mc"), certificates.deltas_for(1 - DELTA), strict=True))
RISK = 0.5

# From a network's errors and its log-ratio to its bound.
Rule = Callable[[int, float], float]


def _certified(plan: certificates.Plan, errors: int, log_ratio: float) -> float:
    """The bound on the last stage's drawn network, through `certify`."""
    counts = Counts(len(plan.stages[-1].evaluate) - errors, errors)
    earlier = [StageEvidence(0.0, None)] * (len(plan.stages) - 1)
    last = StageEvidence(0.0, counts, log_ratio=log_ratio)
    return rpb_jax.certify(plan, Evidence((*earlier, last))).tightest


def _single(n: int, inequality: str = "betting", **budget: float) -> certificates.Plan:
    return certificates.uninformed(n, classifier="single", inequality=inequality, **BUDGET | budget)


def worst_posterior(rule: Rule, n: int, steps: int) -> Outcome:
    """The largest probability with which any posterior's drawn network gets a false bound.

    The networks with k errors have prior mass Binomial(k). If their bound is false up to the
    log-ratio r, a posterior can give them e^r times that mass. Bisection finds each r from below.
    """
    total = 0.0
    for errors in range(n + 1):
        mass = stats.binom.pmf(errors, n, RISK)
        # Between these the posterior mass runs from 1e-5 to 1.
        low, high = np.log(1e-5 / mass), np.log(1 / mass)
        if rule(errors, low) < RISK:
            for _ in range(steps):
                middle = (low + high) / 2
                low, high = (middle, high) if rule(errors, middle) < RISK else (low, middle)
            total += mass * np.exp(low)
    return Outcome(min(float(total), 1.0), DELTA)


def drawn_network(n: int = 60, steps: int = 14) -> dict[str, Outcome]:
    """One network from the worst of all posteriors."""
    plan = _single(n)

    def with_tuned_bets(errors: int, log_ratio: float) -> float:
        """All on the one bet that is best for these errors."""
        bet = np.clip((RISK - errors / n) / (RISK * max(1 - errors / n, 1e-9)), 1e-3, 0.999)
        stage = dataclasses.replace(plan.stages[0], loss_bets=certificates.Bets((bet,), (1.0,)))
        return _certified(dataclasses.replace(plan, stages=[stage]), errors, log_ratio)

    rules: dict[str, Rule] = {
        "single network, betting": functools.partial(_certified, plan),
        "single network, split_kl": functools.partial(_certified, _single(n, "split_kl")),
        FAULT + "the log-ratio is dropped": lambda errors, _: _certified(plan, errors, 0.0),
        FAULT + "bets tuned on the evaluation data": with_tuned_bets,
    }
    return {name: worst_posterior(rule, n, steps) for name, rule in rules.items()}


def best_of_draws(n: int = 60, draws: int = 100) -> dict[str, Outcome]:
    """Several networks from an untrained posterior, of which the best is kept."""

    def outcome(plan: certificates.Plan) -> Outcome:
        false = np.array([_certified(plan, errors, 0.0) < RISK for errors in range(n + 1)])
        return Outcome(float(_least_of(draws, n) @ false), DELTA)

    divided = {name: share / draws for name, share in BUDGET.items()}
    return {
        f"the best of {draws} draws, each with its share": outcome(_single(n, **divided)),
        FAULT + f"the best of {draws} draws is kept": outcome(_single(n)),
    }


def _least_of(candidates: int, n: int) -> np.ndarray:
    """The law of the fewest errors that any of many independent classifiers makes on n examples."""
    return -np.diff(stats.binom.sf(np.arange(-1, n + 1), n, RISK) ** candidates)


def pilot(n: int = 60, read: int = 30, candidates: int = 4096) -> dict[str, Outcome]:
    """A pilot reads the first rows, and picks the model, the guess for the bets and the cut."""

    def failure(n_reserved: int) -> Outcome:
        total = 0.0
        for seen, chance in enumerate(_least_of(candidates, read)):
            if chance < 1e-9:
                total += chance  # Counted as a failure.
                continue
            cut = 5 + seen % 3
            plan = certificates.informed(
                n,
                split=(cut, n - cut),
                inequality="betting",
                classifier="single",
                error_guess=seen / read,
                n_reserved=n_reserved,
                **BUDGET,
            )
            again = read - plan.stages[1].evaluate.start
            law = np.convolve(
                stats.hypergeom.pmf(np.arange(again + 1), read, seen, again),
                stats.binom.pmf(np.arange(n - read + 1), n - read, RISK),
            )
            total += chance * (law @ [_certified(plan, k, 0.0) < RISK for k in range(len(law))])
        return Outcome(float(total), DELTA)

    return {
        "a pilot picks the model, the bets and the cut": failure(n_reserved=read),
        FAULT + "the evaluation starts inside the pilot's rows": failure(n_reserved=0),
    }


def sampled_posterior(n: int = 100, draws: int = 2) -> dict[str, Outcome]:
    """Betting with draws, at the worst of many tilted posteriors and spreads of difficulty.

    Half of all inputs are easy and half are hard, so the examples and the draws both vary.
    """
    errors = np.arange(n * draws + 1)
    counts = np.stack([n * draws - errors, errors], -1)
    rules = {
        f"betting with {draws} draws": (counts, {"draws": draws}),
        FAULT + "draws taken for exact averages": (counts / draws, {}),
    }
    worst = dict.fromkeys(rules, 0.0)
    hard = np.arange(n + 1)
    for spread, tilt in itertools.product((0, 0.3, 0.499), (0, 0.5, 1, 2, 3)):
        prior = np.array([RISK - spread, RISK + spread])
        posterior = special.expit(special.logit(prior) - tilt)
        each = special.rel_entr(posterior, prior) + special.rel_entr(1 - posterior, 1 - prior)
        kl = np.stack([n - hard, hard], -1) @ each.clip(0)
        laws = [
            np.convolve(
                *(
                    stats.binom.pmf(np.arange(draws * size + 1), draws * size, chance)
                    for size, chance in zip((n - j, j), posterior, strict=True)
                )
            )
            for j in hard
        ]
        for name, (given, more) in rules.items():
            bound = bounds.betting_bound(given, [0, 1], kl=kl[:, None], n=n, delta=DELTA, **more)
            by_sample = (np.array(laws) * ~(np.asarray(bound) >= RISK)).sum(-1)
            worst[name] = max(worst[name], float(stats.binom.pmf(hard, n, 0.5) @ by_sample))
    return {name: Outcome(rate, DELTA) for name, rate in worst.items()}


def all_dates(dates: int = 300) -> dict[str, Outcome]:
    """A held-out bound that is looked at after every example."""
    n = np.arange(1, dates + 1)[:, None]
    errors = np.minimum(np.arange(dates + 1), n)
    counts = np.stack([n - errors, errors], -1)

    def ever_false(bound: jax.Array) -> Outcome:
        alive = np.eye(dates + 1)[0]
        for holds in np.asarray(bound) >= RISK:
            alive = ((1 - RISK) * alive + RISK * np.roll(alive, 1)) * holds
        return Outcome(float(1 - alive.sum()), DELTA)

    fixed = bounds.betting_bound(counts, [0, 1], kl=0, n=n, delta=DELTA, bets=[0.3, 0.6])
    # The best single bet, chosen with hindsight, gives the kl bound.
    tuned = bounds.kl_bound(errors / n, n=n, delta=DELTA)
    return {
        "fixed bets at all dates": ever_false(fixed),
        FAULT + "bets tuned anew at every date": ever_false(tuned),
    }


def _worst_risk(
    *bounds_by_errors: np.ndarray, risk_of: Callable = lambda chance: chance
) -> Outcome:
    """How often the lowest of independent bounds is false, at the worst chance of an error."""
    chances = np.linspace(0.001, 0.999, 2000)[:, None]
    holds = 1.0
    for bound in bounds_by_errors:
        law = stats.binom.pmf(np.arange(len(bound)), len(bound) - 1, chances)
        holds = holds * (law * (bound >= risk_of(chances))).sum(1)
    return Outcome(float(np.max(1 - holds)), DELTA)


def real_values(n: int = 200) -> dict[str, Outcome]:
    """A hold-out's bound on a loss with two values, of which the larger is the rarer."""
    plan = certificates.holdout(n + 1, split=(1, n), **BUDGET).keeping_values()

    def bound(losses: np.ndarray) -> float:
        stage = StageEvidence(None, Counts(n), values=LossValues.of(losses))
        return rpb_jax.certify(plan, Evidence((stage,))).tightest

    def outcome(low: float, high: float, rule: Callable[[np.ndarray], float]) -> Outcome:
        found = np.array([rule(np.repeat([low, high], [n - k, k])) for k in range(n + 1)])
        return _worst_risk(found, risk_of=lambda chance: low + chance * (high - low))

    # Rounding matters only where the bound is within a step of the truth.
    step = 2.0**-12
    close = 1 - 9.1 * step, 1 - 8.1 * step
    return {
        "real values, rare large losses": outcome(0.01, 1, bound),
        "real values that hardly vary": outcome(*close, bound),
        FAULT + "losses are rounded down": outcome(*close, lambda f: bound(f // step * step)),
        FAULT + "the range is the largest loss that was seen": outcome(
            0.01, 1, lambda losses: losses.max() * bound(losses / losses.max())
        ),
    }


def untouched(n: int = 60) -> dict[str, Outcome]:
    """A trained network and the untouched model err independently, and the better is certified."""
    alone = certificates.holdout(n + 1, split=(1, n), **BUDGET)
    plan = alone.testing_untouched(0.5, start=1)

    def bound(plan: certificates.Plan, trained: int, given: int) -> float:
        tested = plan.untouched and Tally(counts=Counts(n - given, given))
        stage = StageEvidence(None, Counts(n - trained, trained))
        return rpb_jax.certify(plan, Evidence((stage,), untouched=tested)).tightest

    trained, given, whole = np.array(
        [(bound(plan, k, n), bound(plan, n, k), bound(alone, k, n)) for k in range(n + 1)]
    ).T
    return {
        "an untouched model beside a trained one": _worst_risk(trained, given),
        FAULT + "the untouched model's share is left out": _worst_risk(whole, whole),
    }


def run() -> dict[str, Outcome]:
    """All of these studies."""
    studies = (
        drawn_network,
        best_of_draws,
        pilot,
        sampled_posterior,
        all_dates,
        real_values,
        untouched,
    )
    return {name: outcome for study in studies for name, outcome in study().items()}
