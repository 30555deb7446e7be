"""Outward rounding in float32 where log, exp and division are as inaccurate as on a TPU."""

import functools

import jax
import jax.extend.core
import jax.numpy as jnp
import numpy as np
import pytest
from jax.interpreters import mlir

from rpb_jax import bounds

# The largest errors in JAX's table of numerical accuracy, in units in the last place.
ERRORS = {"log": 4031, "log1p": 4034, "exp": 116, "expm1": 1772, "div": 198, "sqrt": 3}
SIZE = 400


def inaccurate(exact):
    """A primitive like `exact`, whose relative error is its first argument times the largest."""

    def compute(sign, *arguments, **parameters):
        value = exact.bind(*arguments, **parameters)
        return value * (1 + sign * np.float32(ERRORS[exact.name] * 2.0**-23))

    primitive = jax.extend.core.Primitive(f"inaccurate_{exact.name}")
    primitive.def_abstract_eval(lambda *types, sign, **more: exact.abstract_eval(*types, **more)[0])
    lower = mlir.lower_fun(lambda *xs, sign, **more: compute(sign, *xs, **more), False)
    mlir.register_lowering(primitive, lower)
    return primitive


INACCURATE = {name: inaccurate(getattr(jax.lax, f"{name}_p")) for name in ERRORS}


def spoil(program, signs):
    """The program, with every float operation in `ERRORS` replaced, also inside loops and calls."""
    if isinstance(program, tuple) and not hasattr(program, "_fields"):
        return tuple(spoil(part, signs) for part in program)
    if isinstance(program, jax.extend.core.Jaxpr):
        return program.replace(eqns=[spoil_equation(each, signs) for each in program.eqns])
    if isinstance(program, jax.extend.core.ClosedJaxpr):
        return program.replace(jaxpr=spoil(program.jaxpr, signs))
    return program


def spoil_equation(equation, signs):
    name = equation.primitive.name
    # XLA turns a division by a constant into a product.
    is_constant = any(isinstance(x, jax.extend.core.Literal) for x in equation.invars[-1:])
    if name in ERRORS and equation.outvars[0].aval.dtype == np.float32 and not is_constant:
        parameters = equation.params | {"sign": signs[name]}
        return equation.replace(primitive=INACCURATE[name], params=parameters)
    return equation.replace(params={k: spoil(v, signs) for k, v in equation.params.items()})


def on_a_tpu(function, arguments, sign):
    # Where a logarithm errs one way, its inverse does the most harm the other way.
    signs = {name: -sign if name.startswith("exp") else sign for name in ERRORS}
    program = spoil(jax.make_jaxpr(function)(*arguments), signs)
    return np.array(jax.jit(jax.extend.core.jaxpr_as_fun(program))(*arguments))


def upper_bounds(risk, kl, n, delta):
    given = {"kl": kl, "n": n, "delta": delta}
    errors = jnp.floor(risk * 128) * (n * 2**-7)
    counts = jnp.stack([n - errors, errors / 2, 0 * n, errors / 2], -1)
    return [
        bounds.kl_inverse_upper(risk, kl * 2**-6),
        -bounds.kl_inverse_lower(risk, kl * 2**-6),
        bounds.pac_bayes_kl_bound(risk, **given),
        bounds.binomial_tail_bound(errors, n=n, delta=delta),
        bounds.quadratic_bound(risk, **given),
        bounds.lambda_bound(risk, lam=0.5, **given),
        bounds.catoni_bound(risk, c=0.5, **given),
        bounds.localized_bound(risk, lam=n / 4, xi=0.125, **given),
        bounds.empirical_bernstein_bound(risk, risk / 4, **given),
        bounds.bernstein_excess_bound(counts, gamma=0.5, delta_mc=None, **given),
        bounds.betting_excess_bound(4 * counts, gamma=0.5, delta_mc=0, bets=[0.25, 0.5], **given),
        bounds.split_kl_excess_bound(counts, gamma=0.5, delta_mc=delta, **given),
        bounds.in_expectation.selection_regret(classifiers=8, gap=2**-5, n=n),
        jax.vmap(bounds.gaussian_kl, (None, 0, None, 0))(0.0, risk, 0.0, delta),
        jax.vmap(functools.partial(bounds.finite.kl_divergence, prior=[1, 3]))(counts[:, :2]),
    ]


@pytest.fixture(scope="module")
def cases():
    rng = np.random.default_rng(0)
    risk = rng.uniform(0.01, 0.9, SIZE)
    kl = 10 ** rng.uniform(-2, 2, SIZE)
    n = 256 * rng.integers(1, 40, SIZE)
    delta = 10 ** rng.uniform(-6, -1, SIZE)
    arguments = np.float32([risk, kl, n, delta])
    with jax.enable_x64(True):
        return arguments, np.array(jax.jit(upper_bounds)(*arguments.astype(np.float64)))


def test_the_imitation_reaches_into_loops():
    def run_in_loop(x):
        return [jax.lax.fori_loop(0, 1, lambda _, y: jnp.log(y), x)]

    assert on_a_tpu(run_in_loop, [np.float32(np.e)], -1)[0] == pytest.approx(
        1 - 4031 * 2**-23, 1e-6
    )


@pytest.mark.slow
@pytest.mark.parametrize("sign", [-1, 1])
def test_bounds_still_round_outwards_and_stay_tight(cases, sign):
    arguments, exact = cases
    found = on_a_tpu(upper_bounds, arguments, sign)
    assert np.flatnonzero((found < exact).any(1)).tolist() == []
    np.testing.assert_allclose(found, exact, rtol=2e-4, atol=2e-5)
