"""Settings for each stage, other accountings, derivatives, and what is compiled."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from rpb_jax import bounds, core
from rpb_jax.posteriors import Gaussian
from tests.core.models import KEY, TRAINING, apply, assert_same, prior, problem, stage

X, Y = problem()
ENDS = (200, 400, 800)
BUDGET = {"gamma": 0.5, "delta": 0.025, "delta_mc": 0.01}


def recursion(apply=apply, **settings):
    return core.recursion(KEY, apply, prior(), X, Y, **({"ends": ENDS} | TRAINING | settings))


@pytest.mark.slow
def test_each_stage_is_trained_with_its_own_settings():
    own = {"optimizer": optax.sgd(0.3), "steps": 7, "batch_size": 20, "kl_weight": 0.1}
    settings = {name: [value, value, own[name]] for name, value in TRAINING.items()}
    result = recursion(kl_weight=[1, 1, 0.1], shares=[1, 1, 2], **settings)
    x, y, order = core.shuffle(KEY, X, Y)
    last, info = core.train_stage(
        KEY, apply, stage(result.posteriors, 1), x, y, start=400, stop=800, delta=0.025 / 2, **own
    )
    assert_same(result.order, order)
    assert_same((stage(result.posteriors, 2), result.info.objective[2, :7]), (last, info[0]), 1e-4)
    assert np.isnan(result.info.kl[2, 7:]).all() and np.isfinite(result.info.kl[:2]).all()


def test_the_result_has_the_terms_of_the_recursion():
    result = recursion()
    assert result.n.tolist() == [800, 600, 400] and result.networks is None
    carried = 0.5 * np.append(0, result.bound[:-1])
    np.testing.assert_allclose(result.bound, result.excess_bound + carried, atol=1e-4)


def test_a_stage_without_a_share_is_not_measured_and_the_others_gain():
    result = recursion(shares=[0, 0, 1])
    assert not result.counts[:2].any() and result.tightest[:2].tolist() == [1, 1]
    assert result.tightest[2] < recursion().tightest[2]


def test_an_inequality_of_ones_own_gets_its_stages_shares_and_a_fixed_gamma():
    def tell(counts, *, gamma, kl, n, delta, delta_mc):
        return gamma / 10 + delta + delta_mc + counts.sum() / n / 100

    result = recursion(inequality=tell, shares=[1, 2, 4])
    np.testing.assert_allclose(result.excess_bound, [0.015, 0.07, 0.08], atol=1e-5)
    assert_same(result.tightest, result.bound)
    named = recursion(inequality="bernstein")
    given = {"kl": named.kl, "n": named.n, "inequality": "bernstein", **BUDGET}
    assert_same(named.bound, bounds.stage_bounds(named.counts, **given).bound, 1e-5)


def test_single_networks_are_counted_against_each_other_and_pay_their_log_ratios():
    result = recursion(classifier="single")
    x = X[result.order]
    y = Y[result.order]
    errs = [np.asarray(apply(stage(result.networks, t), x).argmax(1) != y) for t in range(3)]
    assert_same(result.counts[2], bounds.excess_counts(errs[2][400:], errs[1][400:]))

    def log_density(gaussian):
        each = jax.tree.map(jax.scipy.stats.norm.logpdf, stage(result.networks, 2), *gaussian)
        return sum(leaf.sum() for leaf in jax.tree.leaves(each))

    ratio = log_density(stage(result.posteriors, 2)) - log_density(stage(result.posteriors, 1))
    assert result.kl[2] == pytest.approx(float(ratio), abs=2e-3)
    expected = bounds.stage_bounds(result.counts, kl=result.kl, n=result.n, single=True, **BUDGET)
    assert_same(result.tightest, expected.tightest, 1e-5)
    x, y = problem(50_000, seed=10**6)
    assert np.mean(apply(stage(result.networks, 2), x).argmax(1) != y) < result.tightest[2] < 0.2


def test_new_functions_and_numbers_compile_nothing(compilations):
    def run(gamma):
        return recursion(lambda w, x: apply(w, x), optimizer=optax.adam(0.1), gamma=gamma).bound

    first = run(0.5)
    compilations.clear()
    second = run(0.25)
    assert not compilations and first.tolist() != second.tolist()


@pytest.mark.slow
def test_a_second_vmap_compiles_nothing(compilations):
    run = jax.vmap(lambda gamma: recursion(apply, gamma=gamma).bound)
    first = run(np.float32([0.5, 0.3]))
    compilations.clear()
    second = run(np.float32([0.3, 0.5]))
    assert not compilations
    np.testing.assert_allclose(first, second[::-1], rtol=1e-5)


@pytest.mark.parametrize("kind", ["number", "array", "array in a jit"])
def test_a_function_that_reads_a_changed_variable_is_not_run_as_it_was(kind):
    sure = Gaussian.around({"w": jnp.zeros((4, 2)).at[0, 1].set(1), "b": jnp.zeros(2)}, 1e-3)
    signs = np.ones(2, np.float32)

    def model(params, x):
        def signed(x):
            return apply(params, x) * (float(signs[0]) if kind == "number" else signs.copy())

        return (jax.jit(signed) if kind == "array in a jit" else signed)(x)

    errors = core.measure_stage(KEY, model, sure, None, X, Y, start=0)[1]
    signs *= -1
    assert core.measure_stage(KEY, model, sure, None, X, Y, start=0)[1] == 800 - errors


@pytest.mark.slow
def test_a_limit_on_the_blocks_saves_memory_under_vmap_and_changes_no_count():
    def compile_for_keys(**options):
        def measure(key):
            settings = {"start": 77, "draws": 20, "loss": lambda out, _: jax.nn.sigmoid(out[0])}
            return core.measure_stage(key, apply, prior(), prior(), X, Y, **settings, **options)

        return jax.jit(jax.vmap(measure)).lower(keys).compile()

    keys = jax.random.split(KEY, 4)
    usual = compile_for_keys()
    small = compile_for_keys(block_bytes=2**16)
    assert_same(usual(keys), small(keys))
    memory = [each.memory_analysis().temp_size_in_bytes for each in (usual, small)]
    assert memory[1] < memory[0] / 5


def held_out_loss(bound, shift):
    mean = {"w": shift * jnp.zeros((4, 2)).at[0, 1].set(1), "b": jnp.zeros(2)}
    settings = {"start": 0, "stop": 100, "optimizer": optax.sgd(2.0), "steps": 10}
    objective = functools.partial(core.objective, bound=bound)
    posterior, _ = core.train_stage(
        KEY, apply, Gaussian.around(mean, 0.5), X, Y, objective=objective, **settings
    )
    logits = apply(posterior.mean, X[100:])
    return optax.softmax_cross_entropy_with_integer_labels(logits, Y[100:]).mean()


@pytest.mark.parametrize(
    ("bound", "order"),
    [
        ("kl", 1),
        pytest.param("lambda", 1, marks=pytest.mark.slow),
        pytest.param("kl", 2, marks=pytest.mark.slow),
    ],
)
def test_a_derivative_through_a_stage_is_that_of_its_differences(bound, order):
    loss = functools.partial(held_out_loss, bound)
    both = jax.jit(jax.value_and_grad(loss if order == 1 else jax.grad(loss)))
    np.testing.assert_allclose(both(0.3)[1], (both(0.31)[0] - both(0.29)[0]) / 0.02, rtol=0.01)


def test_the_objective_has_a_hessian():
    def value(shift):
        posterior = Gaussian.around(jax.tree.map(lambda mean: mean + shift, start.mean), 0.5)
        batch = core.Batch(X, Y, reference=np.zeros(800))
        return core.objective(KEY, apply, posterior, start, batch, core.Goal(800, 1))[0]

    start = prior()
    both = jax.jit(lambda shift: jax.jvp(jax.grad(value), (shift,), (1.0,)))
    np.testing.assert_allclose(both(0.3)[1], (both(0.31)[0] - both(0.29)[0]) / 0.02, rtol=0.01)


def test_a_gradient_needs_no_jit_around_it():
    slopes = jax.grad(lambda x: core.shuffle(KEY, x, Y).x.sum())(X)
    assert_same(slopes, np.ones_like(X))
