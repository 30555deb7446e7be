"""When does carrying earlier bounds along beat the last stage's own bound, and hold-out?"""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from absl import app

import rpb_jax
from experiments import common
from rpb_jax import bounds, certificates

SIZES = (600, 6000, 60000)


def splits(n: int) -> dict[str, tuple[int, ...]]:
    """Chunk sizes that vary T, the split, and the size of the last chunk."""

    def with_last(last: int) -> tuple[int, ...]:
        return (*certificates.chunk_sizes(n - last, "geometric", 7), last)

    return {
        "geometric, T = 2": certificates.chunk_sizes(n, "geometric", 2),
        "geometric, T = 8": certificates.chunk_sizes(n, "geometric", 8),
        "uniform, T = 8": certificates.chunk_sizes(n, "uniform", 8),
        "last chunk 1%, T = 8": with_last(n // 100),
    }


def last_stage_by_gamma(certificate: rpb_jax.Certificate) -> dict[str, float]:
    """The last stage's bound at γ = 0, ½ and 1, from the same evidence."""
    before, last = certificate.stages[-2:]
    counts, share = last.counts, certificate.ledger[-1]
    events = [
        counts.total - counts.reference_only,
        counts.posterior_only + counts.both,
        counts.posterior_only,
    ]
    with jax.enable_x64(True):
        tails = bounds.sampled_pac_bayes_kl_bound(
            np.array(events) / counts.total,
            kl=last.kl,
            n=last.n_eval,
            m=counts.total,
            delta=share.delta,
            delta_mc=share.delta_mc,
        )
        carried = bounds.recursion_step(
            bounds.excess_bound(tails, gamma=1), before.tightest, gamma=1
        )
        return {"own": float(tails[1]), "half": last.bound, "carried": float(carried)}


def compare(dataset: rpb_jax.data.Dataset, split: Sequence[int]) -> dict[str, Any]:
    certificate = rpb_jax.train(dataset, split=split).certificate
    same_last_chunk = (sum(split[:-1]), split[-1])
    holdout = rpb_jax.train(dataset, method="holdout", split=same_last_chunk).certificate
    return last_stage_by_gamma(certificate) | {
        "holdout": holdout.bound,
        "test_error": certificate.test_error,
    }


def main(_: list[str]) -> None:
    results = common.Results("presets/carrying")
    for n in SIZES:
        dataset = common.rows(common.load("mnist"), 0, n)
        for name, split in splits(n).items():
            results.entry(f"n = {n}, {name}", functools.partial(compare, dataset, split))


if __name__ == "__main__":
    app.run(main)
