"""How often any certificate of any date is false, in simulated streams with known risks.

Each of many classifiers errs on each example independently, with a known probability. A stage's
posterior is a Gibbs update of the last one on its batch, sharp enough to overfit. The next batch's
size, and whether it trains a stage, depend on the results so far.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np
from absl import app, flags
from scipy import special

from experiments import common
from experiments.bound_studies.outcome import FAULT, Outcome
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
DELTA, DELTA_MC = 0.2, 0.1
BATCHES = 12

Accounting = Callable[[StreamCertificate, BatchEvidence], StreamCertificate]


def counts_each_batch_many_times(
    previous: StreamCertificate, batch: BatchEvidence
) -> StreamCertificate:
    """As if a file that was sent ten times were ten samples."""
    counts = {t: Counts(*(10 * k for k in dataclasses.astuple(c))) for t, c in batch.counts.items()}
    return certify_update(previous, dataclasses.replace(batch, n=10 * batch.n, counts=counts))


def drops_the_log_ratio(previous: StreamCertificate, batch: BatchEvidence) -> StreamCertificate:
    """As if a drawn network had seen none of its batch."""
    free = None if batch.kl is None else 0.0
    return certify_update(previous, dataclasses.replace(batch, log_ratio=free))


SINGLE = {"inequality": "betting", "classifier": "single"}
CASES: dict[str, tuple[dict[str, Any], Accounting]] = {
    "split_kl": ({}, certify_update),
    "betting, 3 draws": ({"inequality": "betting", "draws": 3}, certify_update),
    "betting, single network": (SINGLE, certify_update),
    "betting, 3 draws, real values": (
        {"inequality": "betting", "draws": 3, "keeps_values": True},
        certify_update,
    ),
    FAULT + "each batch is counted ten times": ({}, counts_each_batch_many_times),
    FAULT + "the log-ratio is dropped": (SINGLE, drops_the_log_ratio),
}


def is_ever_false(seed: int, settings: dict[str, Any], accounting: Accounting) -> bool:
    rng = np.random.default_rng(seed)
    budget = StreamBudget(horizon=(None, 4)[seed % 2], delta=DELTA, delta_mc=DELTA_MC, **settings)
    certificate, size = StreamCertificate.empty(budget), 40
    log_weights = [np.full(len(RISKS), -np.log(len(RISKS)))]
    # What each stage certifies: its posterior, or all mass on the one network that was drawn.
    classifiers: list[np.ndarray] = []
    improved = True

    def loss(error: Any) -> Any:
        return 0.2 + 0.3 * error if budget.keeps_values else error

    for _ in range(BATCHES):
        errs = rng.random((len(RISKS), size)) < RISKS[:, None]
        kl = log_ratio = None
        may_train = len(certificate.stages) < (budget.horizon or BATCHES)
        if may_train and not (improved and certificate.stages):
            log_weights.append(special.log_softmax(log_weights[-1] - 1.5 * errs.sum(1)))
            weights, ratios = np.exp(log_weights[-1]), log_weights[-1] - log_weights[-2]
            kl = max(float(weights @ ratios), 0.0)
            if budget.classifier == "single":
                weights = rng.multinomial(1, weights / weights.sum())
                log_ratio = float(weights @ ratios)
            classifiers.append(weights)
        shape = budget.draws, size
        drawn = [np.zeros(shape, bool)] + [
            errs[rng.choice(len(RISKS), shape, p=weights), np.arange(size)]
            for weights in classifiers
        ]
        counts = {t: Counts.of(drawn[t], drawn[t - 1]) for t in range(1, len(drawn))}
        values = {
            t: LossValues.of(loss(drawn[t]), loss(drawn[t - 1]) if t > 1 else None, budget.gamma)
            for t in (counts if budget.keeps_values else ())
        }
        batch = BatchEvidence(n=size, kl=kl, log_ratio=log_ratio, counts=counts, values=values)
        before, certificate = certificate.tightest, accounting(certificate, batch)
        for stage, weights in zip(certificate.stages, classifiers, strict=True):
            if stage.tightest < loss(weights @ RISKS):
                return True
        # Press on in small steps while luck lasts, and start afresh with a large batch when not.
        improved = certificate.tightest < before
        size = max(1, size // 2) if improved else min(3 * size, 300)
    return False


def outcome(name: str, streams: int) -> Outcome:
    failed = [is_ever_false(seed, *CASES[name]) for seed in range(streams)]
    return Outcome.of(failed, DELTA + DELTA_MC)


def main(_: list[str]) -> int:
    results, surprises = common.Results("streams/validity"), 0
    for name in CASES:
        found = outcome(name, _STREAMS.value)
        results.write(name, dataclasses.asdict(found))
        surprises += found.is_caught != name.startswith(FAULT)
    return int(surprises > 0)


if __name__ == "__main__":
    app.run(main)
