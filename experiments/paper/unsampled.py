"""What a finished run's B_T would be if the last layer were not sampled, as in the authors' code.

The figure is no certificate: it measures another classifier than the one whose KL is paid.
"""

import functools
import itertools
from typing import Any

import jax
import numpy as np
from absl import app, flags

import rpb_jax
from experiments import common
from rpb_jax import bounds, core

_RUN = flags.DEFINE_string("run", None, "The directory of a recursive run on MNIST.", required=True)


def with_last_layer_fixed(posterior: Any) -> Any:
    """The Gaussian without noise in the last layer of a built-in model."""
    last = max(posterior.std)
    return posterior._replace(
        std=posterior.std | {last: jax.tree.map(np.zeros_like, posterior.std[last])}
    )


def measured(run: rpb_jax.Run, dataset: rpb_jax.data.Dataset) -> dict[str, Any]:
    """Each stage's error and bound, as certified and with that layer unsampled."""
    sample, stages = rpb_jax.data.prepare(dataset, seed=run.config.seed), run.certificate.stages
    if sample.fingerprint != run.certificate.fingerprints["train"]:
        raise app.UsageError("--run was not trained on these digits.")
    x, y = sample.train.take(np.arange(len(sample.train)))
    measure = jax.jit(functools.partial(core.measure_stage, jax.random.key(0), run.network.apply))
    pairs = itertools.pairwise(map(with_last_layer_fixed, run.posteriors.stages))
    counts = np.stack(
        [
            measure(posterior, prior, x, y, start=stage.evaluate.start)
            for stage, (prior, posterior) in zip(stages, pairs, strict=True)
        ]
    )
    given = {"kl": [s.kl for s in stages], "n": [s.n_eval for s in stages], "gamma": 0.5}
    budget = {"delta": run.certificate.delta, "delta_mc": run.certificate.delta_mc}
    return {
        "kl_per_example": [stage.kl / stage.n_eval for stage in stages],
        "error": [stage.counts.posterior_error for stage in stages],
        "bound": [stage.bound for stage in stages],
        "unsampled_error": (counts[:, 1::2].sum(1) / counts.sum(1)).tolist(),
        "unsampled_bound": bounds.recursive_bound(counts, **given, **budget).tolist(),
    }


def main(_: list[str]) -> None:
    run = rpb_jax.load_run(_RUN.value)
    name = f"{run.config.preset}, rate {run.config.recipe.learning_rate}, seed {run.config.seed}"
    common.Results("paper/unsampled").write(name, measured(run, common.load("mnist")))


if __name__ == "__main__":
    app.run(main)
