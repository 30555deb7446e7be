"""What a finished run's bounds would be with two slips of the authors' code.

Their later code does not sample the dense network's last layer in measuring, and their informed
prior with the excess loss spends 1.5δ. Neither figure is a certificate: the first measures another
classifier than the one whose KL is paid, and the second has less confidence than it states.
"""

import dataclasses
from typing import Any

import jax
import numpy as np
from absl import app, flags

import rpb_jax
from experiments import common
from rpb_jax import certificates, core
from rpb_jax.certificates import Counts, Evidence, StageEvidence
from rpb_jax.posteriors import Gaussian

_RUN = flags.DEFINE_string("run", None, "The directory of a run on MNIST.", required=True)
_DELTA_FACTOR = 1.5


def fix_last_layer(posterior: Gaussian) -> Gaussian:
    """The Gaussian without noise in the last layer of a built-in model."""
    last = max(posterior.std)
    no_noise = jax.tree.map(np.zeros_like, posterior.std[last])
    return posterior._replace(std=posterior.std | {last: no_noise})


def measure_unsampled(run: rpb_jax.Run, dataset: rpb_jax.data.Dataset) -> Evidence:
    """The run's KLs, with counts that are drawn without noise in the last layer."""
    sample = rpb_jax.data.prepare(dataset, seed=run.config.seed)
    if sample.fingerprint != run.certificate.fingerprints["train"]:
        raise app.UsageError("--run was not trained on these digits.")
    x, y = sample.train.take(np.arange(len(sample.train)))
    posteriors = [fix_last_layer(posterior) for posterior in run.posteriors.stages]
    stages = []
    for t, stage in enumerate(run.plan.stages, 1):
        kl = run.certificate.stages[t - 1].kl
        if stage.evaluate is None:
            stages.append(StageEvidence(kl, None))
            continue
        reference = posteriors[t - 1]
        if stage.reference == "deterministic":
            reference = run.posteriors.reference
        key = jax.random.key(0)
        start = stage.evaluate.start
        drawn = core.measure_stage(
            key, run.network.apply, posteriors[t], reference, x, y, start=start
        )
        counts = Counts(*drawn.tolist())
        if stage.reference == "none":
            counts = Counts(counts.total - counts.errors, counts.errors)
        stages.append(StageEvidence(kl, counts))
    return Evidence(tuple(stages))


def compute_slipped_bounds(run: rpb_jax.Run, dataset: rpb_jax.data.Dataset) -> dict[str, Any]:
    """Each stage's bound as it is certified, and with each slip that concerns the run's method."""
    certificate = run.certificate
    unsampled = rpb_jax.certify(run.plan, measure_unsampled(run, dataset))
    found: dict[str, Any] = {
        "bound": [stage.bound for stage in certificate.stages],
        "unsampled_bound": [stage.bound for stage in unsampled.stages],
    }
    if run.config.method == "informed_excess":
        delta = _DELTA_FACTOR * certificate.delta
        ledger = certificates.informed_excess(certificate.n, delta=delta).ledger
        evidence = Evidence(tuple(StageEvidence(s.kl, s.counts) for s in certificate.stages))
        overspent = rpb_jax.certify(dataclasses.replace(run.plan, ledger=ledger), evidence)
        found["overspent_bound"] = [stage.bound for stage in overspent.stages]
    return found


def main(_: list[str]) -> None:
    run = rpb_jax.load_run(_RUN.value)
    config = run.config
    name = f"{config.preset}, rate {config.recipe.learning_rate}, seed {config.seed}"
    if config.method != "recursive":
        name = f"{config.method}, {config.recipe.schedule} rate, seed {config.seed}"
    found = compute_slipped_bounds(run, common.load("mnist"))
    common.Results("paper/unsampled").write(name, found)


if __name__ == "__main__":
    app.run(main)
