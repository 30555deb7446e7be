import functools
import signal
import threading

import flax.linen as nn
import jax
import numpy as np
import pytest

import rpb_jax
from tests.helpers import QUICK, QUICK_FLAGS, blobs, finish, killed_at_write, rpb, spawn


@pytest.mark.slow
@pytest.mark.parametrize("model", ["linear", nn.Dense(3)])
def test_seeds_side_by_side_train_as_they_would_alone(model, compilations):
    train = functools.partial(
        rpb_jax.train_seeds, blobs(), seeds=[3, 1, 2], **QUICK | {"model": model}
    )
    reports = []
    together = train(side_by_side=True, progress=reports.append).runs
    assert compilations.count("jit(_vmapped)") == 1 and "jit(run_steps)" not in compilations
    assert reports[-1].done == reports[-1].total
    for seed, alone in train().runs.items():
        ours, theirs = (jax.tree.leaves(run.posteriors.stages) for run in (together[seed], alone))
        for one, other in zip(ours, theirs, strict=True):
            np.testing.assert_allclose(one, other, atol=1e-3)
    assert len({run.certificate.bound for run in together.values()}) == 3


@pytest.mark.slow
def test_seeds_whose_shapes_differ_go_in_turn_and_no_thread_is_started(compilations):
    x, y = blobs(300)
    # Each seed's first rows have five of other categories, so their encodings differ in width.
    table = {"a": x[:, 0], "b": x[:, 1], "kind": [f"k{int(4 * abs(v))}" for v in x[:, 2]]}
    threads = set()
    runs = rpb_jax.train_seeds(
        (table, y),
        seeds=[0, 1, 2],
        side_by_side=True,
        progress=lambda now: threads.add(threading.current_thread()),
        **QUICK,
    ).runs
    assert len({run.encoder.input_shape for run in runs.values()}) > 1
    assert "jit(run_steps)" in compilations and threads == {threading.main_thread()}


@pytest.mark.slow
def test_a_seed_that_diverges_takes_no_other_run_with_it(tmp_path):
    rpb_jax.train(blobs(), seed=0, workdir=tmp_path / "seed_0", **QUICK)

    def diverging(self, key):
        return jax.tree.map(lambda a: a * np.nan, self.recipe.first_prior(self.network))

    with pytest.MonkeyPatch.context() as patch, pytest.raises(rpb_jax.RpbError, match="diverged"):
        patch.setattr(rpb_jax.training.GradientLearner, "initial", diverging)
        rpb_jax.train_seeds(blobs(), seeds=[0, 1, 2], side_by_side=True, workdir=tmp_path, **QUICK)
    rpb_jax.verify(tmp_path / "seed_0")
    assert not (tmp_path / "seed_1" / "run.json").exists()


@pytest.mark.slow
def test_sigterm_saves_every_run_and_they_go_on(tmp_path, data_file):
    command = ["train", f"--workdir={tmp_path}", f"--dataset={data_file}", *QUICK_FLAGS]
    command += ["--seeds=0,1", "--side_by_side"]
    finish(
        spawn(*command, prelude=killed_at_write("stage_1.npz", signal="SIGTERM")),
        128 + signal.SIGTERM,
    )
    assert len(list(tmp_path.glob("seed_?/checkpoint*"))) == 2
    assert rpb(*command) == 0
    for seed in range(2):
        rpb_jax.verify(tmp_path / f"seed_{seed}", data_file)
