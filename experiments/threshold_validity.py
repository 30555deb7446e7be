"""How often a claim with a chosen threshold is false, and how often a check raises a false alarm.

The scores come from distributions whose true rates are known exactly. A fault is planted by making
the same choice wrongly, on the same sample.
"""

import functools
import tempfile
import warnings
from collections.abc import Callable, Iterator

import numpy as np
from absl import app, flags
from scipy import stats

import rpb_jax
from experiments.bound_studies.outcome import FAULT, Outcome, run_study

_SAMPLES = flags.DEFINE_integer("threshold_samples", 1000, "Samples for each case.")

RATE, FALSE_ALARMS = 0.1, 0.2
# The error keeps half of the 0.38, which leaves 0.19 for one further claim, or 0.095 for two.
CONFIDENCE, SHARE = 0.62, 0.19
# Each case yields, for itself and for its faults, whether this sample misled.
Case = Callable[[np.random.Generator], Iterator[tuple[str, bool]]]


def _drawn(rng: np.random.Generator, n: int, steps: int | None) -> np.ndarray:
    """Uniform scores in (0, 1), on so many tied values or on none."""
    return rng.random(n) if steps is None else (rng.integers(steps, size=n) + 0.5) / steps


def _below(threshold: float, steps: int | None) -> float:
    """The probability of a score below the threshold."""
    if steps is None:
        return float(np.clip(threshold, 0, 1))
    return float(np.mean((np.arange(steps) + 0.5) / steps < threshold))


def _rule(is_yes: np.ndarray, score: np.ndarray, **aim: float | str) -> rpb_jax.certificates.Rule:
    settings = {"scores": {1: score}, "classes": (0, 1), "confidence": CONFIDENCE}
    return rpb_jax.certify_predictions(is_yes.astype(int), **settings, **aim).rules[0]


def coverage(steps: int | None, rng: np.random.Generator) -> Iterator[tuple[str, bool]]:
    """On 30 rows the order statistic may allow one mistake, and nearly uses up its share."""
    own, is_yes = _drawn(rng, 30, steps), rng.random(30) < 0.5
    rule = _rule(is_yes, np.where(is_yes, own, 1 - own), coverage=1 - RATE)
    yield "", rule.is_met and _below(rule.threshold, steps) > RATE
    one_too_many = int(stats.binom.ppf(SHARE, 30, RATE))
    yield "k is one too large", _below(np.sort(own)[one_too_many], steps) > RATE


def answered_error(steps: int | None, rng: np.random.Generator) -> Iterator[tuple[str, bool]]:
    """The error is a little above the aim at every threshold, so that any claim is false."""
    confidence, errs = (1 + _drawn(rng, 1500, steps)) / 2, rng.random(1500) < 1.01 * RATE
    yield "", _rule(~errs, confidence, answered_error=RATE).is_met

    def passes(thresholds: np.ndarray) -> np.ndarray:
        answered = confidence[300:] >= thresholds[:, None]
        wrong = np.sum(answered & errs[300:], axis=1)
        return stats.binom.cdf(wrong, answered.sum(axis=1), RATE) <= SHARE / 2

    listed = np.quantile(confidence[:300], np.linspace(0.9, 0, 60))
    yield "a failure is skipped in the walk", passes(listed).any()
    # The walk is honest, but its list starts wherever these very rows look best.
    yield "the list comes from the evaluation rows", passes(np.unique(confidence[300:])).any()


def target(metric: str, rng: np.random.Generator) -> Iterator[tuple[str, bool]]:
    """Scores on 200 tied values, each of which is the probability of the class."""
    score, values = _drawn(rng, 1000, 200), (np.arange(200) + 0.5) / 200
    asked = f"{metric}:1<={RATE}" if metric == "false_positive_rate" else f"{metric}:1>={1 - RATE}"
    rule = _rule(rng.random(1000) < score, score, target=asked)
    says = values >= rule.threshold
    mistakes = {
        "recall": values[~says].sum() / values.sum(),
        "precision": (1 - values[says]).sum() / max(says.sum(), 1),
        "false_positive_rate": (1 - values[says]).sum() / (1 - values).sum(),
    }
    yield "", rule.is_met and mistakes[metric] > RATE


@functools.cache
def _certified(kind: str) -> tuple[tempfile.TemporaryDirectory, float]:
    """The folder of a certificate of this kind, and its bound."""
    folder, y = tempfile.TemporaryDirectory(), np.arange(400) % 2
    settings = {"loss": {"loss": "absolute_error:1"}, "groups": {"groups": np.arange(400)}}
    wrong = np.arange(400) % 5 == 0
    certificate = rpb_jax.certify_predictions(
        y, y ^ wrong, workdir=folder.name, **settings.get(kind, {})
    )
    return folder, certificate.tightest


def false_alarm(kind: str, rng: np.random.Generator) -> Iterator[tuple[str, bool]]:
    """The later rows err exactly as often as the certificate allows. Groups have ten equal rows."""
    (folder, bound), y = _certified(kind), np.arange(300) % 2
    data = np.stack([y, y ^ (rng.random(300) < bound)])

    def alarms(folder: tempfile.TemporaryDirectory, data: np.ndarray, **more: object) -> bool:
        settings = {"false_alarm_rate": FALSE_ALARMS, "seed": 0}
        return rpb_jax.check(folder.name, tuple(data), **settings, **more).alarm

    if kind != "groups":
        yield "", alarms(folder, data)
        return
    yield "", alarms(folder, data.repeat(10, axis=1), groups=np.arange(3000) // 10)
    yield "a check counts rows as groups", alarms(_certified("error")[0], data.repeat(10, axis=1))


CASES: dict[str, tuple[Case, float]] = {
    "coverage": (functools.partial(coverage, None), SHARE),
    "coverage, tied scores": (functools.partial(coverage, 69), SHARE),
    "answered error": (functools.partial(answered_error, None), SHARE / 2),
    "answered error, tied scores": (functools.partial(answered_error, 40), SHARE / 2),
    **{
        f"a target for the {metric}, tied scores": (functools.partial(target, metric), SHARE)
        for metric in ("recall", "precision", "false_positive_rate")
    },
    **{
        f"false alarms, {kind}": (functools.partial(false_alarm, kind), FALSE_ALARMS)
        for kind in ("error", "loss", "groups")
    },
}


def outcomes(name: str, samples: int) -> dict[str, Outcome]:
    """The case's outcome under its own name, and those of its faults."""
    (case, allowed), rng = CASES[name], np.random.default_rng(list(CASES).index(name))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", rpb_jax.RpbWarning)
        found = [dict(case(rng)) for _ in range(samples)]
    return {
        f"{FAULT}{fault} ({name})" if fault else name: Outcome.of(
            [f[fault] for f in found], allowed
        )
        for fault in found[0]
    }


def main(_: list[str]) -> int:
    return run_study("threshold_validity", CASES, lambda name: outcomes(name, _SAMPLES.value))


if __name__ == "__main__":
    app.run(main)
