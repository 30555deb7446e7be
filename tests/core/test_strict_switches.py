"""Every function of `core` and `bounds` under JAX's strict switches, in 64 bits, and exported."""

import contextlib
import inspect

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from rpb_jax import bounds, core
from rpb_jax.bounds import finite, in_expectation
from rpb_jax.posteriors import Gaussian
from tests.core.models import problem

# These take and give values on the host.
NOT_TRACED = {"bounds.examples_needed", "bounds.value_grid"}
DATA = {"kl": 3.0, "n": 100, "delta": 0.05}
SAMPLED = DATA | {"delta_mc": 0.01}
OPTIMIZER = optax.adam(0.1)


def new_key():
    return jax.random.key(0)


def tails(p):
    return jnp.stack([1 - p / 4, p, p / 2], -1)


def counts(p):
    errors = jnp.round(50 * p).astype(np.int32)
    return jnp.stack([85 - errors, errors, 0 * errors + 10, 0 * errors + 5], -1)


def two_stages(p):
    return jnp.stack([counts(p), counts(p / 2)], -2)


def table(p):
    """The losses of three classifiers, with an example for each p."""
    return jnp.stack([p, p / 2, 1 - p])


def uniform(p, *shape):
    return jnp.full(shape, 1 / shape[-1], p.dtype)


def chance_loss(key, p):
    return jax.random.uniform(key, dtype=np.float32) < p.astype(np.float32)


def for_each(function):
    """Where the number of examples is an argument of its own, the batch is one of problems."""
    return jax.vmap(lambda p: function(table(p * jnp.linspace(0.1, 1, 8, dtype=p.dtype))))


# Each takes a batch of numbers in (0, 1).
BOUNDS = {
    "bernoulli_kl": lambda p: bounds.bernoulli_kl(p, 0.5),
    "bernstein_excess_bound": lambda p: bounds.bernstein_excess_bound(
        counts(p), gamma=0.5, **SAMPLED
    ),
    "bets_for_values": lambda p: bounds.bets_for_values(1000 * p, 10),
    "betting_bound": lambda p: bounds.betting_bound(counts(p), [0, 1, -0.5, 0.5], **DATA),
    "betting_excess_bound": lambda p: bounds.betting_excess_bound(
        10 * counts(p), gamma=0.5, **SAMPLED
    ),
    "binary_decomposition": lambda p: bounds.binary_decomposition(jnp.round(p), [0, 0.5, 1]),
    "binomial_tail_bound": lambda p: bounds.binomial_tail_bound(counts(p)[:, 1], n=100, delta=0.05),
    "catoni_bound": lambda p: bounds.catoni_bound(p, c=1.0, **DATA),
    "clipped_loss": lambda p: bounds.clipped_loss(30 * p, 20),
    "comparator_bound": lambda p: bounds.comparator_bound(lambda p, q: 2 * (p - q) ** 2, p, **DATA),
    "empirical_bernstein_bound": lambda p: bounds.empirical_bernstein_bound(p, p / 9, **DATA),
    "excess_bound": lambda p: bounds.excess_bound(tails(p), gamma=0.5),
    "excess_counts": lambda p: bounds.excess_counts(p > 0.3, p > 0.5, p > 0.15),
    "gaussian_kl": lambda p: bounds.gaussian_kl({"w": p}, 0.5, 0.0, 0.4),
    "kl_bound": lambda p: bounds.kl_bound(p, n=100, delta=0.05, side="both"),
    "kl_inverse_lower": lambda p: bounds.kl_inverse_lower(p, 0.01),
    "kl_inverse_upper": lambda p: bounds.kl_inverse_upper(p, p),
    "lambda_bound": lambda p: bounds.lambda_bound(p, **DATA),
    "localized_bound": lambda p: bounds.localized_bound(p, lam=20.0, xi=0.3, **DATA),
    "loss_coins": lambda p: bounds.loss_coins(new_key(), p, p / 2),
    "mark_invalid": lambda p: bounds.mark_invalid(counts(p), p < 0.5),
    "mcallester_bound": lambda p: bounds.mcallester_bound(p, **DATA),
    "pac_bayes_kl_bound": lambda p: bounds.pac_bayes_kl_bound(p, **DATA),
    "pac_bayes_split_kl_bound": lambda p: bounds.pac_bayes_split_kl_bound(
        tails(p), [-0.5, 0, 0.5, 1], **DATA
    ),
    "prior_variance_grid": lambda p: bounds.prior_variance_grid(jnp.ceil(9 * p), delta=0.05),
    "quadratic_bound": lambda p: bounds.quadratic_bound(p, **DATA),
    "recursion_step": lambda p: bounds.recursion_step(p / 2, p, gamma=0.5),
    "recursive_bound": lambda p: bounds.recursive_bound(two_stages(p), gamma=0.5, **SAMPLED),
    "replacement_bound": jax.vmap(
        lambda p: bounds.replacement_bound(
            [3, 40, 77], jnp.stack([p, -p, p]), labelled=[True, True, False], n=100, delta=0.05
        )
    ),
    "sampled_pac_bayes_kl_bound": lambda p: bounds.sampled_pac_bayes_kl_bound(p, m=500, **SAMPLED),
    "sampled_split_kl_bound": lambda p: bounds.sampled_split_kl_bound(
        new_key(), chance_loss, p, [0, 1], kl=0.0, delta=0.3, delta_mc=0.3, draws=9
    ),
    "sampled_tail_means": lambda p: bounds.sampled_tail_means(new_key(), chance_loss, p, [0, 1]),
    "split_kl_bound": lambda p: bounds.split_kl_bound(jnp.round(p), [0, 0.5, 1], delta=0.05),
    "split_kl_excess_bound": lambda p: bounds.split_kl_excess_bound(
        counts(p), gamma=0.5, **SAMPLED
    ),
    "stage_bounds": lambda p: [
        bounds.stage_bounds(two_stages(p), gamma=0.5, shares=[1, 3], inequality=name, **SAMPLED)
        for name in ("bernstein", bounds.split_kl_excess_bound)
    ],
    "tightest_bound": lambda p: bounds.tightest_bound(two_stages(p), **SAMPLED),
    "tightest_step": lambda p: bounds.tightest_step(tails(p), p),
    "unexpected_bernstein_bound": lambda p: bounds.unexpected_bernstein_bound(p, p, **DATA),
    "value_counts": lambda p: bounds.value_counts(p, p / 2, gamma=0.5, mask=p > 0.15),
    "finite.empirical_risk": lambda p: finite.empirical_risk(table(p), uniform(p, 3)),
    "finite.gibbs_posterior": lambda p: finite.gibbs_posterior(table(p), inverse_temperature=2.0),
    "finite.kl_divergence": lambda p: finite.kl_divergence(
        jnp.stack([p, 1 - p], -1), uniform(p, 2)
    ),
    "finite.localized_bound": lambda p: finite.localized_bound(
        table(p), uniform(p, 3), lam=1.0, xi=0.3, delta=0.05
    ),
    "finite.localized_prior": lambda p: finite.localized_prior(table(p), lam=1.0, xi=0.3),
    "finite.recursive_bound": for_each(
        lambda losses: finite.recursive_bound(
            jnp.round(losses), uniform(losses, 2, 3), chunks=[4, 4], gamma=0.5, delta=0.05
        )
    ),
    "finite.recursive_posteriors": for_each(
        lambda losses: finite.recursive_posteriors(jnp.round(losses), chunks=[4, 4], delta=0.05)
    ),
    "in_expectation.generalization_gap": lambda p: in_expectation.generalization_gap(p, n=100),
    "in_expectation.mutual_information_gap": lambda p: in_expectation.mutual_information_gap(
        p, n=100
    ),
    "in_expectation.selection_regret": lambda p: in_expectation.selection_regret(
        classifiers=5, gap=p, n=100
    ),
}


def apply(params, x):
    return jnp.tanh(x[:, params["order"]] @ params["w"] + params["b"][None])


def prior(x):
    mean = {"w": jnp.zeros((4, 2), x.dtype), "b": jnp.zeros(2, x.dtype), "order": jnp.arange(4)}
    return Gaussian.around(mean, 0.5)


def fraction(outputs, label):
    return jax.nn.softmax(outputs)[1 - label]


def first_state(x, **options):
    return core.init(prior(x), core.Goal(100, 2, gamma=0.5), optimizer=OPTIMIZER, **options)


def recursion(x, y, **options):
    settings = {"ends": (10, y.shape[0]), "optimizer": OPTIMIZER, "steps": 2, "batch_size": 8}
    return core.recursion(new_key(), apply, prior(x), x, y, **settings, **options)


# Each takes a batch of inputs and labels.
CORE = {
    "draw_outputs": lambda x, y: core.draw_outputs(new_key(), apply, prior(x), x),
    "init": lambda x, y: first_state(x, parameterization="softplus"),
    "measure_stage": lambda x, y: core.measure_stage(
        new_key(), apply, prior(x), prior(x), x, y, start=3, draws=2, loss=fraction
    ),
    "measure_values": lambda x, y: core.measure_values(
        new_key(), apply, prior(x), prior(x), x, y, start=3, loss=fraction, gamma=0.5
    ),
    "objective": lambda x, y: core.objective(
        new_key(), apply, prior(x), prior(x), core.Batch(x, y), core.Goal(100, 1, 0.5)
    ),
    "posterior_of": lambda x, y: core.posterior_of(first_state(x), prior(x)),
    "recursion": lambda x, y: [
        recursion(x, y, excess=True),
        recursion(x, y, loss=fraction, clip_at=2, inequality="betting", classifier="single"),
    ],
    "shuffle": lambda x, y: core.shuffle(new_key(), (x, x > 0, x.astype(np.float16)), y),
    "step": lambda x, y: core.step(
        new_key(), apply, first_state(x), prior(x), core.Batch(x, y), optimizer=OPTIMIZER
    ),
    "train_stage": lambda x, y: core.train_stage(
        *(new_key(), apply, prior(x), x, y),
        **{"start": 3, "stop": 20, "optimizer": OPTIMIZER, "steps": 2, "gamma": 0.5},
        parameterization="softplus",
    ),
    "zero_one": lambda x, y: jax.vmap(core.zero_one)(x, y),
}
CALLS = {f"bounds.{name}": call for name, call in BOUNDS.items()}
CALLS |= {f"core.{name}": call for name, call in CORE.items()}


def test_every_function_is_listed():
    public = {
        f"{module.__name__.removeprefix('rpb_jax.')}.{name}"
        for module in (core, bounds, finite, in_expectation)
        for name in module.__all__
        if inspect.isfunction(inspect.unwrap(getattr(module, name)))
    }
    assert public - NOT_TRACED == set(CALLS)


@contextlib.contextmanager
def strict_switches():
    with (
        jax.numpy_rank_promotion("raise"),
        jax.numpy_dtype_promotion("strict"),
        jax.debug_key_reuse(True),
    ):
        yield


def prepare(name, bits):
    """The call with a flat list of results, its arguments, and its export for any batch size."""

    def call(*arguments):
        return jax.tree.leaves(CALLS[name](*arguments))

    x, y = problem(40)
    arguments = [x.astype(f"float{bits}"), y.astype(f"int{bits}")]
    if name.startswith("bounds."):
        arguments = [np.linspace(0.1, 0.7, 5, dtype=f"float{bits}")]
    (batch,) = jax.export.symbolic_shape("batch")
    specs = [jax.ShapeDtypeStruct((batch, *a.shape[1:]), a.dtype) for a in arguments]
    with strict_switches():
        return call, arguments, jax.export.export(jax.jit(call))(*specs)


@pytest.mark.parametrize("name", CALLS)
def test_it_exports_strictly_and_keeps_64_bits(name):
    with jax.enable_x64(True):
        *_, exported = prepare(name, 64)
    floats = {result.dtype for result in exported.out_avals if result.dtype.kind == "f"}
    # The state's goal is float32, and a loss's coins have its own type.
    assert not floats or np.dtype(np.float64) in floats or "sampled" in name


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "bits"), [(name, 32) for name in CALLS] + [(f"core.{name}", 64) for name in CORE]
)
def test_the_strict_export_gives_what_an_ordinary_call_does(name, bits):
    with jax.enable_x64(bits == 64):
        call, arguments, exported = prepare(name, bits)
        results = zip(exported.call(*arguments), jax.jit(call)(*arguments), strict=True)
        for found, expected in results:
            np.testing.assert_allclose(found, expected, rtol=1e-3, atol=1e-5, equal_nan=False)
