"""Exact failure probabilities of betting, of one drawn network, of losses and of choices.

Most use a memorizing class. Under its prior a classifier errs on each input independently with a
known probability, which is therefore every classifier's true risk. A posterior may still favour
those that happen to do well on the sample, and only the KL or the log-ratio pays for that.
"""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Sequence

import jax
import numpy as np
from scipy import special, stats

import rpb_jax
from experiments.bound_studies.outcome import FAULT, Outcome
from rpb_jax import bounds, certificates
from rpb_jax.certificates import Counts, Evidence, LossValues, Plan, StageEvidence, Tally

DELTA = 0.05
BUDGET = dict(zip(("delta", "delta_mc"), certificates.deltas_for(1 - DELTA), strict=True))
RISK = 0.5

# From a network's number of errors and its log-ratio to its bound.
BoundRule = Callable[[int, float], float]


def _certify_network(plan: Plan, errors: int, log_ratio: float) -> float:
    """Returns the bound that `certify` gives the last stage's drawn network."""
    counts = Counts(len(plan.stages[-1].evaluate) - errors, errors)
    earlier = [StageEvidence(kl=0.0, counts=None)] * (len(plan.stages) - 1)
    last = StageEvidence(kl=0.0, counts=counts, log_ratio=log_ratio)
    return rpb_jax.certify(plan, Evidence((*earlier, last))).tightest


def _mark_false_counts(plan: Plan, most_errors: int) -> np.ndarray:
    """For 0 to `most_errors` errors, whether a network with a log-ratio of 0 gets a false bound."""
    found = [_certify_network(plan, errors, log_ratio=0.0) for errors in range(most_errors + 1)]
    return np.array(found) < RISK


def _plan_single_network(n: int, inequality: str = "betting", shares: int = 1) -> Plan:
    """Plans one stage with one drawn network, which gets 1/`shares` of δ and δ′."""
    budget = {name: delta / shares for name, delta in BUDGET.items()}
    return certificates.uninformed(n, classifier="single", inequality=inequality, **budget)


def find_worst_posterior(rule: BoundRule, n: int, steps: int) -> Outcome:
    """Returns the largest probability with which any posterior's drawn network gets a false bound.

    The networks with k errors on n examples have prior mass Binomial(k). If their bound is false up
    to the log-ratio r, a posterior can give them e^r times that mass. `steps` steps of bisection
    find each r from below.
    """
    total = 0.0
    for errors in range(n + 1):
        prior_mass = stats.binom.pmf(errors, n, RISK)
        # Between these log-ratios the posterior mass runs from 1e-5 to 1.
        low = np.log(1e-5 / prior_mass)
        high = np.log(1 / prior_mass)
        if rule(errors, low) < RISK:
            for _ in range(steps):
                middle = (low + high) / 2
                if rule(errors, middle) < RISK:
                    low = middle
                else:
                    high = middle
            total += prior_mass * np.exp(low)
    return Outcome(min(float(total), 1.0), DELTA)


def measure_drawn_network(n: int = 60, steps: int = 14) -> dict[str, Outcome]:
    """One network is drawn from the worst of all posteriors."""
    plan = _plan_single_network(n)
    split_kl_plan = _plan_single_network(n, "split_kl")

    def certify_without_log_ratio(errors: int, log_ratio: float) -> float:
        del log_ratio
        return _certify_network(plan, errors, log_ratio=0.0)

    def certify_with_tuned_bet(errors: int, log_ratio: float) -> float:
        """Stakes all on the one bet that is best for these errors."""
        rate = errors / n
        bet = np.clip((RISK - rate) / (RISK * max(1 - rate, 1e-9)), 1e-3, 0.999)
        stage = dataclasses.replace(
            plan.stages[0], loss_bets=certificates.Bets((bet,), weights=(1.0,))
        )
        return _certify_network(dataclasses.replace(plan, stages=[stage]), errors, log_ratio)

    rules: dict[str, BoundRule] = {
        "single network, betting": functools.partial(_certify_network, plan),
        "single network, split_kl": functools.partial(_certify_network, split_kl_plan),
        FAULT + "the log-ratio is dropped": certify_without_log_ratio,
        FAULT + "bets tuned on the evaluation data": certify_with_tuned_bet,
    }
    return {title: find_worst_posterior(rule, n, steps) for title, rule in rules.items()}


def measure_best_of_draws(n: int = 60, draws: int = 100) -> dict[str, Outcome]:
    """Several networks are drawn from an untrained posterior, and the best is kept."""
    chances = _compute_fewest_error_chances(draws, n)

    def measure(shares: int) -> Outcome:
        is_false = _mark_false_counts(_plan_single_network(n, shares=shares), n)
        return Outcome(float(chances @ is_false), DELTA)

    return {
        f"the best of {draws} draws, each with its share": measure(shares=draws),
        FAULT + f"the best of {draws} draws is kept": measure(shares=1),
    }


def _compute_fewest_error_chances(candidates: int, n: int) -> np.ndarray:
    """Returns the chance that the best of the independent `candidates` errs 0, 1, … n times."""
    all_err_more = stats.binom.sf(np.arange(-1, n + 1), n, RISK) ** candidates
    return -np.diff(all_err_more)


def measure_pilot(n: int = 60, read: int = 30, candidates: int = 4096) -> dict[str, Outcome]:
    """A pilot reads the first rows, and picks the model, the guess for the bets and the cut."""

    def measure(n_reserved: int) -> Outcome:
        """The chance of a false bound, if the plan evaluates on none of `n_reserved` rows."""
        total = 0.0
        for seen_errors, chance in enumerate(_compute_fewest_error_chances(candidates, read)):
            if chance < 1e-9:
                total += chance  # Too rare to work out, so it counts as a failure.
                continue
            cut = 5 + seen_errors % 3  # Any cut will do that depends on what the pilot saw.
            plan = certificates.informed(
                n,
                split=(cut, n - cut),
                inequality="betting",
                classifier="single",
                error_guess=seen_errors / read,
                n_reserved=n_reserved,
                **BUDGET,
            )
            # The evaluation's errors are those on rows that the pilot read, plus those on the rest.
            reread = read - plan.stages[1].evaluate.start
            on_reread = stats.hypergeom.pmf(np.arange(reread + 1), read, seen_errors, reread)
            on_rest = _compute_binomial_chances(n - read, RISK)
            error_chances = np.convolve(on_reread, on_rest)
            total += chance * (error_chances @ _mark_false_counts(plan, len(error_chances) - 1))
        return Outcome(float(total), DELTA)

    return {
        "a pilot picks the model, the bets and the cut": measure(n_reserved=read),
        FAULT + "the evaluation starts inside the pilot's rows": measure(n_reserved=0),
    }


def _compute_binomial_chances(trials: int, chance: float | np.ndarray) -> np.ndarray:
    """Returns the probabilities of 0, 1, … `trials` errors, along the last axis."""
    return stats.binom.pmf(np.arange(trials + 1), trials, chance)


def measure_sampled_posterior(n: int = 100, draws: int = 2) -> dict[str, Outcome]:
    """Betting with draws, at the worst of many tilted posteriors and spreads of difficulty.

    Half of all inputs are easy and half are hard, so the examples and the draws both vary. The
    posterior lowers the log-odds of an error on each example of the sample by the tilt.
    """
    errors = np.arange(n * draws + 1)
    counts = np.stack([n * draws - errors, errors], -1)
    bound_by_betting = functools.partial(bounds.betting_bound, n=n, delta=DELTA)
    rules = {
        f"betting with {draws} draws": functools.partial(bound_by_betting, counts, draws=draws),
        FAULT + "draws taken for exact averages": functools.partial(
            bound_by_betting, counts / draws
        ),
    }
    worst = dict.fromkeys(rules, 0.0)
    # A sample is known by its number of hard examples.
    hard = np.arange(n + 1)
    sample_chances = _compute_binomial_chances(n, chance=0.5)
    for spread, tilt in itertools.product((0, 0.3, 0.499), (0, 0.5, 1, 2, 3)):
        # These are chances of an error, on an easy and on a hard example.
        prior = np.array([RISK - spread, RISK + spread])
        posterior = special.expit(special.logit(prior) - tilt)
        example_kl = special.rel_entr(posterior, prior) + special.rel_entr(1 - posterior, 1 - prior)
        sample_kl = np.stack([n - hard, hard], -1) @ example_kl.clip(0)
        error_chances = []
        for n_hard in hard:
            on_easy = _compute_binomial_chances(draws * (n - n_hard), posterior[0])
            on_hard = _compute_binomial_chances(draws * n_hard, posterior[1])
            error_chances.append(np.convolve(on_easy, on_hard))
        for title, rule in rules.items():
            holds = np.asarray(rule([0, 1], kl=sample_kl[:, None])) >= RISK
            failure_by_sample = (np.array(error_chances) * ~holds).sum(-1)
            worst[title] = max(worst[title], float(sample_chances @ failure_by_sample))
    return {title: Outcome(rate, DELTA) for title, rate in worst.items()}


def measure_all_dates(dates: int = 300) -> dict[str, Outcome]:
    """A held-out bound is looked at after every example."""
    n = np.arange(1, dates + 1)[:, None]
    errors = np.minimum(np.arange(dates + 1), n)
    counts = np.stack([n - errors, errors], -1)

    def measure(bound_by_date_and_errors: jax.Array) -> Outcome:
        """The chance that the bound is false at any date."""
        # For each number of errors so far, the probability of it with no false bound on the way.
        surviving = np.zeros(dates + 1)
        surviving[0] = 1
        for holds in np.asarray(bound_by_date_and_errors) >= RISK:
            surviving = (1 - RISK) * surviving + RISK * np.roll(surviving, 1)
            surviving = np.where(holds, surviving, 0)
        return Outcome(float(1 - surviving.sum()), DELTA)

    fixed = bounds.betting_bound(counts, [0, 1], kl=0, n=n, delta=DELTA, bets=[0.3, 0.6])
    # The best single bet, chosen with hindsight, gives the kl bound.
    tuned = bounds.kl_bound(errors / n, n=n, delta=DELTA)
    return {
        "fixed bets at all dates": measure(fixed),
        FAULT + "bets tuned anew at every date": measure(tuned),
    }


def _find_worst_risk(
    bounds_by_errors: Sequence[np.ndarray], low: float = 0.0, high: float = 1.0
) -> Outcome:
    """Returns how often the lowest of independent bounds is false, at the worst chance of an error.

    Each array has one bound for every number of errors from 0 on. An error has the loss `high`, and
    any other example the loss `low`.
    """
    error_chances = np.linspace(0.001, 0.999, 2000)[:, None]
    risks = low + error_chances * (high - low)
    chance_that_all_hold = 1.0
    for bound in bounds_by_errors:
        count_chances = _compute_binomial_chances(len(bound) - 1, error_chances)
        chance_that_all_hold = chance_that_all_hold * (count_chances * (bound >= risks)).sum(1)
    return Outcome(float(np.max(1 - chance_that_all_hold)), DELTA)


def measure_real_values(n: int = 200) -> dict[str, Outcome]:
    """A hold-out bounds a loss with two values."""
    plan = certificates.holdout(n + 1, split=(1, n), **BUDGET).keeping_values()
    step = 2.0**-12  # That of the grid to which losses are rounded.

    def certify(losses: np.ndarray) -> float:
        stage = StageEvidence(kl=None, counts=Counts(n), values=LossValues.of(losses))
        return rpb_jax.certify(plan, Evidence((stage,))).tightest

    def certify_rounded_down(losses: np.ndarray) -> float:
        return certify(losses // step * step)

    def certify_in_seen_range(losses: np.ndarray) -> float:
        return losses.max() * certify(losses / losses.max())

    def measure(rule: Callable[[np.ndarray], float], low: float, high: float) -> Outcome:
        samples = [np.repeat([low, high], [n - k, k]) for k in range(n + 1)]
        return _find_worst_risk([np.array([rule(losses) for losses in samples])], low, high)

    far = (0.01, 1)
    # Rounding matters only where the bound is within a step of the truth.
    close = (1 - 9.1 * step, 1 - 8.1 * step)
    return {
        "real values, rare large losses": measure(certify, *far),
        "real values that hardly vary": measure(certify, *close),
        FAULT + "losses are rounded down": measure(certify_rounded_down, *close),
        FAULT + "the range is the largest loss that was seen": measure(certify_in_seen_range, *far),
    }


def measure_untouched(n: int = 60) -> dict[str, Outcome]:
    """A trained network and the untouched model err independently, and the better is certified."""
    plan_alone = certificates.holdout(n + 1, split=(1, n), **BUDGET)
    plan_of_both = plan_alone.testing_untouched(part=0.5, start=1)

    def certify(plan: Plan, trained_errors: int, untouched_errors: int | None = None) -> float:
        stage = StageEvidence(kl=None, counts=Counts(n - trained_errors, trained_errors))
        tally = None
        if untouched_errors is not None:
            tally = Tally(counts=Counts(n - untouched_errors, untouched_errors))
        return rpb_jax.certify(plan, Evidence((stage,), untouched=tally)).tightest

    # Where one of the two errs on all examples, the certificate is the other's bound.
    of_trained = np.array([certify(plan_of_both, errors, n) for errors in range(n + 1)])
    of_untouched = np.array([certify(plan_of_both, n, errors) for errors in range(n + 1)])
    undivided = np.array([certify(plan_alone, errors) for errors in range(n + 1)])
    return {
        "an untouched model beside a trained one": _find_worst_risk([of_trained, of_untouched]),
        FAULT + "the untouched model's share is left out": _find_worst_risk([undivided, undivided]),
    }


def measure_worst_cases() -> dict[str, Outcome]:
    """Runs all of these studies."""
    return (
        measure_drawn_network()
        | measure_best_of_draws()
        | measure_pilot()
        | measure_sampled_posterior()
        | measure_all_dates()
        | measure_real_values()
        | measure_untouched()
    )
