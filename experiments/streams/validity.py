"""How often any certificate of any date is false, in simulated streams with known risks.

Each of many classifiers errs on each example independently, with a known probability. A stage's
posterior is a Gibbs update of the last one on its batch, sharp enough to overfit. The next batch's
size, and whether it trains a stage, depend on the results so far.
"""

import dataclasses
from collections.abc import Callable

import numpy as np
from absl import app, flags
from scipy import special

from experiments import common
from rpb_jax.certificates import (
    BatchEvidence,
    Counts,
    StreamBudget,
    StreamCertificate,
    certify_update,
)

_STREAMS = flags.DEFINE_integer("streams", 1000, "Simulated streams for each accounting.")

RISKS = np.linspace(0.4, 0.5, 512)
DELTA, DELTA_MC = 0.3, 0.1
BATCHES = 12

Accounting = Callable[[StreamCertificate, BatchEvidence], StreamCertificate]


def counts_each_batch_many_times(
    previous: StreamCertificate, batch: BatchEvidence
) -> StreamCertificate:
    """Broken: as if a file that was sent ten times were ten samples."""
    counts = {t: Counts(*(10 * k for k in dataclasses.astuple(c))) for t, c in batch.counts.items()}
    return certify_update(previous, dataclasses.replace(batch, n=10 * batch.n, counts=counts))


ACCOUNTINGS: dict[str, Accounting] = {
    "correct": certify_update,
    "broken: each batch counted ten times": counts_each_batch_many_times,
}


def is_ever_false(seed: int, accounting: Accounting) -> bool:
    rng = np.random.default_rng(seed)
    budget = StreamBudget(horizon=(None, 4)[seed % 2], delta=DELTA, delta_mc=DELTA_MC)
    certificate, size = StreamCertificate.empty(budget), 20
    log_weights = [np.full(len(RISKS), -np.log(len(RISKS)))]
    improved = True
    for _ in range(BATCHES):
        errs = rng.random((len(RISKS), size)) < RISKS[:, None]
        kl = None
        may_train = len(certificate.stages) < (budget.horizon or BATCHES)
        if may_train and not (improved and certificate.stages):
            prior = log_weights[-1]
            log_weights.append(special.log_softmax(prior - 1.5 * errs.sum(1)))
            kl = max(float(np.exp(log_weights[-1]) @ (log_weights[-1] - prior)), 0.0)
        drawn = [np.zeros(size, bool)] + [
            errs[rng.choice(len(RISKS), size, p=np.exp(weights)), np.arange(size)]
            for weights in log_weights[1:]
        ]
        counts = {t: Counts.of(drawn[t], drawn[t - 1]) for t in range(1, len(drawn))}
        before = certificate.tightest
        certificate = accounting(certificate, BatchEvidence(n=size, kl=kl, counts=counts))
        for stage, weights in zip(certificate.stages, log_weights[1:], strict=True):
            if stage.tightest < np.exp(weights) @ RISKS:
                return True
        # Press on in small steps while luck lasts, and start afresh with a large batch when not.
        improved = certificate.tightest < before
        size = max(1, size // 2) if improved else min(3 * size, 300)
    return False


def failure_rate(accounting: Accounting, streams: int) -> float:
    return float(np.mean([is_ever_false(seed, accounting) for seed in range(streams)]))


def main(_: list[str]) -> int:
    rates = {name: failure_rate(rule, _STREAMS.value) for name, rule in ACCOUNTINGS.items()}
    allowed = DELTA + DELTA_MC
    record = {"streams": _STREAMS.value, "allowed": allowed, "failure_rates": rates}
    common.Results("streams/validity").write("gibbs", record)
    return 0 if all((rate < allowed) == (name == "correct") for name, rate in rates.items()) else 1


if __name__ == "__main__":
    app.run(main)
