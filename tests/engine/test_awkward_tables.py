"""Wide tables, text beside other columns, and models whose inputs magnify their noise."""

import flax.linen as nn
import jax
import numpy as np
import pytest

import rpb_jax
from rpb_jax import data
from tests.helpers import hold_shuffle

pytestmark = pytest.mark.filterwarnings("ignore::rpb_jax.RpbWarning")
HOLDOUT = {"preset": "tight", "method": "holdout"}


def crossed(n):
    """Two numbers whose product decides the label, which no linear model can learn."""
    a, b = np.random.default_rng(0).normal(size=(2, n))
    return {"a": a, "b": b}, a * b > 0


def test_a_wide_sparse_table_gets_a_hidden_layer():
    x, y = crossed(1200)
    flags = np.random.default_rng(1).random((1100, 1200)) < 0.01
    x |= {f"flag {i}": flag.astype(int) for i, flag in enumerate(flags)}
    run = rpb_jax.train((x, y), **HOLDOUT, point_min_steps=300)
    assert run.certificate.tightest < 0.2
    assert run.encoder.encode_inputs(x)[:, 2:].max() < 1.1


def test_only_wide_data_keep_the_size_of_their_rare_values():
    x = (np.random.default_rng(0).random((2000, 200)) < 0.02) * 5.0
    y = np.arange(2000) % 2

    def largest(x, bins=8):
        sample = data.prepare(data.from_arrays(x, y), n_reserved=1000, bins=bins)
        return sample.encoder.encode_inputs(x).max()

    assert largest(x) < 1.01 and min(largest(x[:, :20]), largest(x, bins=0)) > 5


@pytest.mark.slow
def test_a_useless_text_does_little_harm_beside_other_columns(tmp_path):
    x, y = crossed(1500)
    words = np.random.default_rng(2).integers(300, size=(1500, 6))
    with_text = x | {"note": [" ".join(f"word{i}" for i in row) for row in words]}
    run = rpb_jax.train((with_text, y), text_columns="note", workdir=tmp_path, **HOLDOUT)
    assert run.certificate.tightest < rpb_jax.train((x, y), **HOLDOUT).certificate.tightest + 0.04
    rpb_jax.verify(tmp_path, (with_text, y), text_columns="note")


class Normalized(nn.Module):
    @nn.compact
    def __call__(self, x, train=False):
        x = nn.BatchNorm(use_running_average=not train)(nn.Dense(16)(x))
        return nn.Dense(2)(nn.relu(x))


def near_300(n=2000):
    rng = np.random.default_rng(0)
    y = rng.integers(2, size=n)
    return (300 + rng.normal(size=(n, 8)) + 0.8 * (2 * y[:, None] - 1)).astype(np.float32), y


def tight(x, y, **settings):
    fixed = {"scaling": "none", "split": (1000, 1000), "point_epochs": 60}
    return rpb_jax.train((x, y), Normalized(), preset="tight", **fixed, **settings)


@pytest.mark.slow
def test_tight_stays_near_its_hold_out_on_inputs_that_magnify_noise():
    held_out = tight(*near_300(), method="holdout").certificate.tightest
    assert tight(*near_300()).certificate.tightest < held_out + 0.02
    assert tight(*near_300(), prior_scale=0.02).certificate.tightest > held_out + 0.05


def test_the_evaluation_rows_have_no_say_in_the_noise(monkeypatch):
    hold_shuffle(monkeypatch)
    x, y = near_300()
    other = np.r_[x[:1000], 50 * x[1000:]], np.r_[y[:1000], 1 - y[1000:]]
    first, start = tight(x, y).posteriors.stages[:2]
    assert jax.tree.all(jax.tree.map(np.array_equal, start, tight(*other).posteriors.stages[1]))
    ratios = jax.tree.leaves(jax.tree.map(lambda a, b: np.mean(a / b), start.std, first.std))
    assert min(ratios) < 0.2 and max(ratios) == 1
