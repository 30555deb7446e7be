import functools
import subprocess
import sys

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from scipy import stats

from rpb_jax import RpbError, bounds, core
from rpb_jax.posteriors import Gaussian, LowRank
from tests.core.models import KEY, TRAINING, apply, assert_same, prior, problem, stage

X, Y = problem()


@jax.jit
def train_stage_with(x=X, y=Y, start=100, stop=400, gamma=0.5, std=0.5, rate=0.1):
    settings = TRAINING | {"optimizer": optax.adam(rate), "gamma": gamma}
    return core.train_stage(KEY, apply, prior(std), x, y, start=start, stop=stop, **settings)


def trace_stage(**changes):
    return train_stage_with(**{"x": X, "y": Y, "start": 100, "stop": 400} | changes)


@functools.partial(jax.jit, static_argnames=("draws", "loss"))
def count_losses(posterior, reference, x=X, y=Y, start=0, **options):
    return core.measure_stage(KEY, apply, posterior, reference, x, y, start=start, **options)


def test_a_stage_learns_and_returns_a_next_prior():
    posterior, info = trace_stage()
    assert jax.tree.structure(posterior) == jax.tree.structure(prior())
    assert info.objective.shape == (60,) and info.error[-10:].mean() < 0.15 < info.error[0]
    assert info.kl[0] < 1e-6 and info.kl[-1] == pytest.approx(posterior.kl(prior()), rel=0.1)


def test_no_row_outside_the_chunk_is_read():
    x = X.copy()
    y = Y.copy()
    x[:100] = x[400:] = np.nan
    y[:100] = y[400:] = -7
    assert_same(trace_stage(x=x, y=y), trace_stage())
    for row in (100, 399):
        x = X.copy()
        x[row] = np.nan
        assert np.isnan(trace_stage(x=x)[0].mean["w"]).all()


def test_settings_can_be_mapped_over():
    settings = {
        "start": np.array([0, 100]),
        "stop": np.array([50, 400]),
        "gamma": np.array([0, 0.5], np.float32),
        "std": np.array([0.2, 0.5], np.float32),
        "rate": np.array([0.05, 0.1], np.float32),
    }
    together, _ = jax.vmap(lambda own: train_stage_with(**own))(settings)
    assert_same(stage(together, 1), trace_stage()[0], 1e-3)
    assert not np.allclose(together.mean["w"][0], together.mean["w"][1], atol=0.1)


@pytest.mark.parametrize(("start", "stop"), [(-1, 10), (10, 10), (20, 10), (0, 801)])
def test_rows_out_of_order_are_refused_or_give_nan(start, stop):
    with pytest.raises(RpbError, match="rise from 0 to at most 800"):
        core.train_stage(KEY, apply, prior(), X, Y, start=start, stop=stop, **TRAINING)
    assert all(np.isnan(a).all() for a in jax.tree.leaves(trace_stage(start=start, stop=stop)[0]))


def test_init_and_step_scan_with_an_objective_of_ones_own():
    settings = {"optimizer": optax.sgd(0.5), "parameterization": "softplus"}
    objective = functools.partial(core.objective, surrogate="paper", bound="mcallester")

    def step(state, key):
        batch = core.Batch(X, Y)
        return core.step(key, apply, state, prior(), batch, objective=objective, **settings)

    start = core.init(prior(), core.Goal(n_eval=800, steps=40), **settings)
    state, info = jax.lax.scan(step, start, jax.random.split(KEY, 40))
    assert state.steps_done == 40 and info.objective[-1] < info.objective[0]
    assert core.posterior_of(state, prior(), parameterization="softplus").kl(prior()) > 0.5


def test_the_objective_has_the_gradient_of_its_differences():
    def value(shift, std, gamma):
        posterior = Gaussian.around(jax.tree.map(lambda m: m + shift, trace_stage()[0].mean), 0.3)
        goal = core.Goal(800, 1, gamma)
        return core.objective(KEY, apply, posterior, prior(std), core.Batch(X, Y), goal)[0]

    at = np.array([0.1, 0.5, 0.4], np.float32)
    slopes = jax.jit(jax.grad(lambda at: value(*at)))(at)
    values = jax.jit(jax.vmap(lambda at: value(*at)))
    differences = (values(at + np.eye(3) / 100) - values(at - np.eye(3) / 100)) * 50
    np.testing.assert_allclose(slopes, differences, rtol=0.03, atol=3e-4)


def test_every_row_gets_its_own_draws_and_the_reference_has_others():
    # On identical rows, shared weights would give all errors or none; shared noise, no "only".
    x = np.ones((4000, 4), np.float32)
    y = np.zeros(4000, np.int32)
    for draws in (1, 3):
        counts = count_losses(prior(), prior(), x, y, draws=draws)
        assert counts.sum() == 4000 * draws and stats.chisquare(np.array(counts)).pvalue > 1e-3
    assert not np.array_equal(counts, 3 * count_losses(prior(), prior(), x, y))


@pytest.mark.parametrize(
    "measure",
    [core.measure_stage, functools.partial(core.measure_values, draws=1, loss=core.zero_one)],
    ids=["stage", "values"],
)
@pytest.mark.parametrize("kind", ["numbers", "bits", "int4", "keys"])
def test_batches_that_are_measured_with_one_key_get_independent_draws(measure, kind):
    # The weights alone decide, so batches that shared their draws would all count alike.
    rng = np.random.default_rng(0)
    shape = (400, 64)
    x = {
        "numbers": rng.normal(size=shape),
        "bits": rng.random(shape) < 0.5,
        "int4": jnp.asarray(rng.integers(8, size=shape), jnp.int4),
        "keys": jax.random.split(KEY, shape),
    }[kind]
    coin = Gaussian.around(jnp.zeros(2), 1.0)
    y = np.zeros(64, np.int32)

    def errors(batch):
        counts = measure(KEY, lambda w, x: jnp.tile(w, (len(x), 1)), coin, None, batch, y, start=0)
        return counts[1] if counts.ndim == 1 else counts[0] @ bounds.value_grid()

    assert np.var(jax.jit(jax.vmap(errors))(x)) == pytest.approx(64 / 4, rel=0.25)


def test_counts_follow_the_exact_probabilities_from_start_on():
    posterior = trace_stage()[0]
    x = X.copy()
    x[:333] = np.nan
    mean = apply(posterior.mean, X)
    std = np.sqrt(apply(jax.tree.map(np.square, posterior.std), X**2).sum(1))
    errs = stats.norm.cdf((mean[:, 1] - mean[:, 0]) * (1 - 2 * Y) / std)[333:].mean()
    counts = np.array(count_losses(posterior, prior(), x, Y, 333, draws=50))
    assert counts.sum() == 50 * 467
    expected = np.array([1 - errs, errs, 1 - errs, errs]) / 2 * counts.sum()
    assert np.all(np.abs(counts - expected) < 4 * np.sqrt(expected))
    assert count_losses(posterior, None, x, Y, 333, draws=50).tolist() == [
        *(counts[:2] + counts[2:]),
        *(0, 0),
    ]


def test_nan_counts_as_an_error_and_nonsense_gives_no_bound():
    lost = Gaussian.around(jax.tree.map(lambda m: m * np.nan, prior().mean), 0.5)
    assert count_losses(lost, None).tolist() == [0, 800, 0, 0]
    assert count_losses(lost, None, loss=lambda outputs, label: 0.0).tolist() == [0, 800, 0, 0]
    for counts in (
        count_losses(prior(), prior(), start=800),
        count_losses(prior(), prior(), start=-1),
        count_losses(prior(), prior(), loss=lambda outputs, label: 1.5 * label),
    ):
        options = {"kl": 0, "n": 1, "gamma": 0, "delta": 0.1, "delta_mc": 0.1}
        assert (counts < 0).any() and np.isnan(bounds.recursive_bound([counts], **options))


def test_a_batch_with_a_loss_above_1_spoils_the_sum_of_all_batches():
    def loss(outputs, label):
        return jnp.where(label < 0, 30.0, outputs.argmax() != label)

    def bound(y):
        batches = zip(np.split(X, 8), np.split(y, 8), strict=True)
        counts = sum(
            count_losses(prior(), prior(), *batch, draws=10, loss=loss) for batch in batches
        )
        return bounds.tightest_bound([counts], kl=0, n=800, delta=0.1, delta_mc=0.1)[0]

    assert bound(Y) < 1 and np.isnan(bound(np.where(np.arange(800) == 5, -1, Y)))


def test_a_fractional_loss_keeps_its_mean():
    counts = count_losses(prior(), None, draws=20, loss=lambda outputs, label: 0.3)
    assert counts.sum() == 16_000 and counts[1] / 16_000 == pytest.approx(0.3, abs=0.015)


def test_one_key_gives_each_stage_other_noise_than_a_user_can_split_off():
    class Telling(Gaussian):
        def __getattribute__(self, name):
            if name == "factorized":
                raise AttributeError(name)
            return super().__getattribute__(name)

        def sample(self, key):
            jax.debug.callback(lambda w: seen.append(tuple(w.tolist())), jax.random.key_data(key))
            return self.mean

    seen = []
    told = Telling(*prior())
    for start in (0, 1):
        jax.block_until_ready(
            core.measure_stage(KEY, apply, told, told, X[:3], Y[:3], start=start, draws=2)
        )
    jax.effects_barrier()
    twice = jax.vmap(lambda key: jax.random.split(key, 50))(jax.random.split(KEY, 50))
    users = set(map(tuple, jax.random.key_data(twice).reshape(-1, 2).tolist()))
    assert len(set(seen)) == len(seen) == 24 and users.isdisjoint(seen)


@pytest.mark.slow
@pytest.mark.parametrize("family", [Gaussian, LowRank])
def test_a_flax_model_with_a_convolution_trains_in_any_family(family):
    model = nn.Sequential([nn.Conv(12, (2, 2)), nn.relu, lambda x: x.mean((1, 2)), nn.Dense(2)])
    x = X.reshape(-1, 2, 2, 1)
    first = family.start(KEY, *Gaussian.around(model.init(KEY, x[:1]), 0.2))
    posterior, _ = core.train_stage(KEY, model.apply, first, x, Y, start=0, stop=800, **TRAINING)
    counts = core.measure_stage(KEY, model.apply, posterior, first, x, Y, start=0, draws=2)
    assert counts.sum() == 1600 and counts[1] < counts[2] / 2


def test_accelerators_get_no_loop_that_waits_for_the_host(monkeypatch):
    def both(start, stop):
        posterior, _ = core.train_stage(
            KEY, apply, prior(), X, Y, start=start, stop=stop, **TRAINING
        )
        return core.measure_stage(KEY, apply, posterior, prior(), X, Y, start=start)

    assert "while" in str(jax.make_jaxpr(lambda *rows: both(*rows))(600, 700))
    expected = jax.jit(lambda *rows: both(*rows))(600, 700)
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    program = str(jax.make_jaxpr(lambda *rows: both(*rows))(600, 700))
    assert not any(word in program for word in ("while", "cond[", "callback"))
    np.testing.assert_allclose(jax.jit(lambda *rows: both(*rows))(600, 700), expected, atol=1)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"y": Y[:, None]}, "one class a row"),
        ({"y": Y[1:]}, r"shape \(rows, ...\)"),
        ({"start": 0.5}, "whole"),
        ({"draws": 0}, "draws must be"),
        ({"draws": 2**22}, "32-bit"),
        ({"key": 0}, "one JAX key"),
        ({"apply": lambda params, x: apply(params, x)[:, :1]}, "an output for each class"),
        ({"apply": lambda params, x: (apply(params, x), {})}, "one row of outputs"),
    ],
)
@pytest.mark.filterwarnings("error")
def test_bad_arguments_are_named(changes, cause):
    given = {"key": KEY, "apply": apply, "x": X, "y": Y, "start": 0} | changes
    with pytest.raises(RpbError, match=cause):
        core.measure_stage(posterior=prior(), prior=prior(), **given)


def test_a_users_loss_is_measured_in_full_precision():
    def loss(outputs, label):
        return jax.nn.sigmoid(jnp.ones(2) @ outputs)

    program = str(jax.make_jaxpr(lambda: count_losses(prior(), None, loss=loss))())
    assert program.count("dot_general") == program.count("Precision.HIGHEST, Precision.HIGHEST")


@pytest.mark.slow
def test_importing_the_core_loads_no_part_of_the_shell():
    code = (
        "import sys; from rpb_jax import core; "
        "print(*{name.split('.')[name.startswith('rpb_jax.')] for name in sys.modules})"
    )
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    shell = {"data", "store", "engine", "files", "certificates", "pyarrow", "msgspec", "flax"}
    assert "core" in loaded and shell.isdisjoint(loaded)


@pytest.mark.parametrize("optimizer", [optax.lbfgs(), optax.lookahead(optax.sgd(0.1), 5, 0.5)])
def test_an_optimizer_that_needs_more_than_gradients_is_refused(optimizer):
    with pytest.raises(RpbError, match="optimizer cannot be used"):
        core.init(prior(), core.Goal(n_eval=100, steps=5), optimizer=optimizer)
