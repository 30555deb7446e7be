"""How often any certificate of any date is false, in simulated streams with known risks.

Each of many classifiers errs on each example independently, with a known probability. A stage's
posterior is a Gibbs update of the last one on its batch, sharp enough to overfit. The next batch's
size, and whether it trains a stage, depend on the results so far.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from absl import app, flags
from scipy import special

from experiments import common
from experiments.bound_studies.outcome import FAULT, Outcome, judge_study
from rpb_jax.certificates import (
    BatchEvidence,
    Counts,
    LossValues,
    StreamBudget,
    StreamCertificate,
    certify_update,
)

_STREAMS = flags.DEFINE_integer("streams", 100, "Simulated streams for each accounting.")

RISKS = np.linspace(0.48, 0.5, 4096)
DELTA = 0.2
DELTA_MC = 0.1
BATCHES = 12
_FIRST_BATCH_SIZE = 40
_LARGEST_BATCH_SIZE = 300
_INVERSE_TEMPERATURE = 1.5

Accounting = Callable[[StreamCertificate, BatchEvidence], StreamCertificate]


def certify_tenfold(previous: StreamCertificate, batch: BatchEvidence) -> StreamCertificate:
    """Plants a fault: as if a file that was sent ten times were ten samples."""
    tenfold = {}
    for stage, counts in batch.counts.items():
        tenfold[stage] = Counts(*(10 * count for count in dataclasses.astuple(counts)))
    return certify_update(previous, dataclasses.replace(batch, n=10 * batch.n, counts=tenfold))


def certify_without_log_ratio(
    previous: StreamCertificate, batch: BatchEvidence
) -> StreamCertificate:
    """Plants a fault: as if a drawn network had seen none of its batch."""
    has_trained = batch.kl is not None
    log_ratio = 0.0 if has_trained else None
    return certify_update(previous, dataclasses.replace(batch, log_ratio=log_ratio))


class Case(NamedTuple):
    """Settings of a `StreamBudget`, and the function that certifies each batch."""

    settings: dict[str, Any]
    accounting: Accounting = certify_update


SINGLE = {"inequality": "betting", "classifier": "single"}
THREE_DRAWS = {"inequality": "betting", "draws": 3}
CASES = {
    "split_kl": Case({}),
    "betting, 3 draws": Case(THREE_DRAWS),
    "betting, single network": Case(SINGLE),
    "betting, 3 draws, real values": Case(THREE_DRAWS | {"keeps_values": True}),
    FAULT + "each batch is counted ten times": Case({}, certify_tenfold),
    FAULT + "the log-ratio is dropped": Case(SINGLE, certify_without_log_ratio),
}


class Stage(NamedTuple):
    """A trained stage of a simulated stream.

    Attributes:
      log_posterior: The logarithm of each classifier's probability.
      certified: The distribution that its bound is about: the posterior, or all mass on the one
        network that was drawn.
      kl: That of the posterior from its prior.
      log_ratio: That of the drawn network, if there is one.
    """

    log_posterior: np.ndarray
    certified: np.ndarray
    kl: float
    log_ratio: float | None


def _train_stage(
    rng: np.random.Generator, budget: StreamBudget, log_prior: np.ndarray, errs: np.ndarray
) -> Stage:
    """Makes the Gibbs posterior, given whether each classifier errs on each example."""
    log_posterior = special.log_softmax(log_prior - _INVERSE_TEMPERATURE * errs.sum(1))
    posterior = np.exp(log_posterior)
    log_ratios = log_posterior - log_prior
    kl = max(float(posterior @ log_ratios), 0.0)
    if budget.classifier != "single":
        return Stage(log_posterior, posterior, kl, log_ratio=None)
    drawn = rng.multinomial(1, posterior / posterior.sum())
    return Stage(log_posterior, drawn, kl, log_ratio=float(drawn @ log_ratios))


def _convert_to_loss(budget: StreamBudget, error: np.ndarray) -> np.ndarray:
    """Where the stream has a real-valued loss, an error costs 0.5 and a right answer 0.2."""
    return 0.2 + 0.3 * error if budget.keeps_values else error


def _score_batch(
    rng: np.random.Generator, budget: StreamBudget, stages: Sequence[Stage], errs: np.ndarray
) -> BatchEvidence:
    """Scores every stage on the batch, with fresh draws for each example."""
    n = errs.shape[1]
    shape = (budget.draws, n)
    counts = {}
    values = {}
    previous_errs = np.zeros(shape, bool)
    for t, stage in enumerate(stages, 1):
        drawn = rng.choice(len(RISKS), shape, p=stage.certified)
        stage_errs = errs[drawn, np.arange(n)]
        counts[t] = Counts.of(stage_errs, previous_errs)
        if budget.keeps_values:
            losses = _convert_to_loss(budget, stage_errs)
            previous_losses = _convert_to_loss(budget, previous_errs) if t > 1 else None
            values[t] = LossValues.of(losses, previous_losses, budget.gamma)
        previous_errs = stage_errs
    return BatchEvidence(n=n, kl=None, log_ratio=None, counts=counts, values=values)


def is_ever_false(seed: int, case: Case) -> bool:
    """Simulates one stream. Returns whether any stage's bound is false after any batch."""
    rng = np.random.default_rng(seed)
    horizon = 4 if seed % 2 else None
    budget = StreamBudget(horizon=horizon, delta=DELTA, delta_mc=DELTA_MC, **case.settings)
    certificate = StreamCertificate.empty(budget)
    log_prior = np.full(len(RISKS), -np.log(len(RISKS)))
    stages: list[Stage] = []
    size = _FIRST_BATCH_SIZE
    has_improved = False
    for _ in range(BATCHES):
        errs = rng.random((len(RISKS), size)) < RISKS[:, None]
        is_within_horizon = horizon is None or len(stages) < horizon
        trains = is_within_horizon and not has_improved
        if trains:
            stages.append(_train_stage(rng, budget, log_prior, errs))
            log_prior = stages[-1].log_posterior
        batch = _score_batch(rng, budget, stages, errs)
        if trains:
            batch = dataclasses.replace(batch, kl=stages[-1].kl, log_ratio=stages[-1].log_ratio)

        earlier_bound = certificate.tightest
        certificate = case.accounting(certificate, batch)
        for stated, stage in zip(certificate.stages, stages, strict=True):
            if stated.tightest < _convert_to_loss(budget, stage.certified @ RISKS):
                return True

        # Press on in small steps while luck lasts, and start afresh with a large batch when not.
        has_improved = certificate.tightest < earlier_bound
        size = max(1, size // 2) if has_improved else min(3 * size, _LARGEST_BATCH_SIZE)
    return False


def measure_case(name: str, streams: int) -> Outcome:
    """Returns how many of the simulated streams are ever false."""
    failed = [is_ever_false(seed, CASES[name]) for seed in range(streams)]
    return Outcome.from_failures(failed, DELTA + DELTA_MC)


def main(_: list[str]) -> int:
    """Stores how often each of `CASES` was ever false, and returns the exit status."""
    results = common.Results("streams/validity")
    outcomes = {}
    for name in CASES:
        outcomes[name] = measure_case(name, _STREAMS.value)
        results.write(name, dataclasses.asdict(outcomes[name]))
    return judge_study(outcomes)


if __name__ == "__main__":
    app.run(main)
