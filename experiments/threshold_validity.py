"""How often a claim with a chosen threshold is false, and how often a check raises a false alarm.

The scores come from distributions whose true rates are known exactly. A fault is planted by making
the same choice wrongly, on the same sample.
"""

import functools
import tempfile
import warnings
from collections.abc import Callable
from typing import Literal, NamedTuple

import numpy as np
from absl import app, flags
from scipy import stats

import rpb_jax
from experiments.bound_studies.outcome import Outcome, Trial, run_study, tally_trials

_SAMPLES = flags.DEFINE_integer("threshold_samples", 1000, "Samples for each case.")

# The rate of mistakes that every aim allows.
RATE = 0.1
FALSE_ALARM_RATE = 0.2
# The error keeps half of the 0.38, which leaves 0.19 for one further claim, or 0.095 for two.
CONFIDENCE = 0.62
SHARE = 0.19

# What a checked certificate is about: the error, a real-valued loss, or the error over groups.
CertificateKind = Literal["error", "loss", "groups"]


def _list_tied_scores(ties: int) -> np.ndarray:
    """Returns `ties` evenly spaced scores in (0, 1)."""
    return (np.arange(ties) + 0.5) / ties


def _draw_scores(rng: np.random.Generator, n: int, ties: int | None) -> np.ndarray:
    """Draws n uniform scores in (0, 1), which take only `ties` values if that is given."""
    if ties is None:
        return rng.random(n)
    return _list_tied_scores(ties)[rng.integers(ties, size=n)]


def _compute_chance_below(threshold: float, ties: int | None) -> float:
    """Returns the probability that `_draw_scores` gives a score below the threshold."""
    if ties is None:
        return float(np.clip(threshold, 0, 1))
    return float(np.mean(_list_tied_scores(ties) < threshold))


def _certify_aim(
    is_yes: np.ndarray, yes_scores: np.ndarray, **aim: float | str
) -> rpb_jax.certificates.Rule:
    """Returns the rule, with its threshold, that the package chooses for one aim."""
    certificate = rpb_jax.certify_predictions(
        is_yes.astype(int), scores={1: yes_scores}, classes=(0, 1), confidence=CONFIDENCE, **aim
    )
    return certificate.rules[0]


def simulate_coverage(rng: np.random.Generator, ties: int | None) -> Trial:
    """Aims at a coverage of label sets.

    On 30 rows the order statistic may allow one mistake, and nearly uses up its share.
    """
    n = 30
    true_label_scores = _draw_scores(rng, n, ties)
    is_yes = rng.random(n) < 0.5
    yes_scores = np.where(is_yes, true_label_scores, 1 - true_label_scores)
    rule = _certify_aim(is_yes, yes_scores, coverage=1 - RATE)

    one_too_many = int(stats.binom.ppf(SHARE, n, RATE))
    faulty_threshold = np.sort(true_label_scores)[one_too_many]
    return Trial(
        rule.is_met and _compute_chance_below(rule.threshold, ties) > RATE,
        faults={"k is one too large": _compute_chance_below(faulty_threshold, ties) > RATE},
    )


def simulate_answered_error(rng: np.random.Generator, ties: int | None) -> Trial:
    """Aims at an error among the answered rows.

    The error is a little above the aim at every threshold, so that any claim is false.
    """
    n = 1500
    confidences = (1 + _draw_scores(rng, n, ties)) / 2
    errs = rng.random(n) < 1.01 * RATE
    rule = _certify_aim(~errs, confidences, answered_error=RATE)

    listing = slice(300)
    evaluation = slice(300, None)

    def does_any_pass(thresholds: np.ndarray) -> bool:
        answered = confidences[evaluation] >= thresholds[:, None]
        wrong = np.sum(answered & errs[evaluation], axis=1)
        p_values = stats.binom.cdf(wrong, answered.sum(axis=1), RATE)
        return bool(np.any(p_values <= SHARE / 2))

    listed = np.quantile(confidences[listing], np.linspace(0.9, 0, 60))
    faults = {
        "a failure is skipped in the walk": does_any_pass(listed),
        # The walk is honest, but its list starts wherever these very rows look best.
        "the list comes from the evaluation rows": does_any_pass(
            np.unique(confidences[evaluation])
        ),
    }
    return Trial(rule.is_met, faults)


def simulate_target(metric: str, rng: np.random.Generator) -> Trial:
    """Aims at a target, with scores on 200 tied values that are the probability of the class."""
    n = 1000
    ties = 200
    scores = _draw_scores(rng, n, ties)
    is_yes = rng.random(n) < scores
    limit = f"<={RATE}" if metric == "false_positive_rate" else f">={1 - RATE}"
    rule = _certify_aim(is_yes, scores, target=f"{metric}:1{limit}")

    yes_chances = _list_tied_scores(ties)
    no_chances = 1 - yes_chances
    says_yes = yes_chances >= rule.threshold
    true_mistake_rates = {
        "recall": yes_chances[~says_yes].sum() / yes_chances.sum(),
        "precision": no_chances[says_yes].sum() / max(says_yes.sum(), 1),
        "false_positive_rate": no_chances[says_yes].sum() / no_chances.sum(),
    }
    return Trial(rule.is_met and true_mistake_rates[metric] > RATE)


class StoredCertificate(NamedTuple):
    """A certificate's folder, which lasts as long as this record does, and its bound."""

    folder: tempfile.TemporaryDirectory
    bound: float


@functools.cache
def _store_certificate(kind: CertificateKind) -> StoredCertificate:
    """Certifies predictions that are wrong on a fifth of 400 rows."""
    rows = np.arange(400)
    labels = rows % 2
    predictions = labels ^ (rows % 5 == 0)
    settings = {"error": {}, "loss": {"loss": "absolute_error:1"}, "groups": {"groups": rows}}
    folder = tempfile.TemporaryDirectory()
    certificate = rpb_jax.certify_predictions(
        labels, predictions, workdir=folder.name, **settings[kind]
    )
    return StoredCertificate(folder, certificate.tightest)


def simulate_check(kind: CertificateKind, rng: np.random.Generator) -> Trial:
    """Checks new rows that err exactly as often as the certificate allows.

    So any alarm is false. Where there are groups, each has ten equal rows.
    """
    n = 300
    labels = np.arange(n) % 2
    predictions = labels ^ (rng.random(n) < _store_certificate(kind).bound)
    rows_in_group = 10 if kind == "groups" else 1
    new_data = (labels.repeat(rows_in_group), predictions.repeat(rows_in_group))

    def is_alarmed(kind: CertificateKind, **options: np.ndarray) -> bool:
        workdir = _store_certificate(kind).folder.name
        check = rpb_jax.check(
            workdir, new_data, false_alarm_rate=FALSE_ALARM_RATE, seed=0, **options
        )
        return check.alarm

    if kind != "groups":
        return Trial(is_alarmed(kind))
    return Trial(
        is_alarmed("groups", groups=np.arange(n).repeat(rows_in_group)),
        faults={"a check counts rows as groups": is_alarmed("error")},
    )


class Case(NamedTuple):
    """A simulation of one sample, and the probability with which it may mislead."""

    simulate: Callable[[np.random.Generator], Trial]
    allowed: float


# A case's place in this order is its seed.
CASES = {
    "coverage": Case(functools.partial(simulate_coverage, ties=None), SHARE),
    "coverage, tied scores": Case(functools.partial(simulate_coverage, ties=69), SHARE),
    "answered error": Case(functools.partial(simulate_answered_error, ties=None), SHARE / 2),
    "answered error, tied scores": Case(
        functools.partial(simulate_answered_error, ties=40), SHARE / 2
    ),
    **{
        f"a target for the {metric}, tied scores": Case(
            functools.partial(simulate_target, metric), SHARE
        )
        for metric in ("recall", "precision", "false_positive_rate")
    },
    **{
        f"false alarms, {kind}": Case(functools.partial(simulate_check, kind), FALSE_ALARM_RATE)
        for kind in ("error", "loss", "groups")
    },
}


def measure_case(name: str, samples: int) -> dict[str, Outcome]:
    """Tries a case on `samples` data sets. Returns its outcome, and those of its faults."""
    case = CASES[name]
    rng = np.random.default_rng(list(CASES).index(name))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", rpb_jax.RpbWarning)
        trials = [case.simulate(rng) for _ in range(samples)]
    return tally_trials(name, trials, case.allowed, fault_suffix=f" ({name})")


def main(_: list[str]) -> int:
    return run_study("threshold_validity", CASES, lambda name: measure_case(name, _SAMPLES.value))


if __name__ == "__main__":
    app.run(main)
