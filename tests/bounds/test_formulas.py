"""Every elementwise bound against its formula in plain NumPy, and the properties they share."""

import functools

import jax
import numpy as np
import pytest
from scipy import special, stats

from rpb_jax import bounds
from rpb_jax.bounds import in_expectation

pytestmark = pytest.mark.slow  # Nearly all of its time is compiling.

SIZE = 256
HALVINGS = 0.5 ** np.arange(12)[:, None]
SUPPORT = np.array([-0.5, 0.0, 1.0])


def kl_plus(p, epsilon):
    low, high = np.broadcast_arrays(p, np.ones_like(epsilon))
    for _ in range(60):
        q = (low + high) / 2
        beyond = (
            -special.xlog1py(p, (q - p) / p) - special.xlog1py(1 - p, (p - q) / (1 - p)) > epsilon
        )
        low = np.where(beyond, low, q)
        high = np.where(beyond, q, high)
    return low


def radius(kl, n, delta):
    return (kl + np.log(2 * np.sqrt(n) / delta)) / n


def sampled(p, kl, n, m, delta, delta_mc):
    return kl_plus(kl_plus(p, np.log(1 / delta_mc) / m), radius(kl, n, delta))


def best_lambda(p, kl, n, delta):
    lam = 2 / (np.sqrt(2 * p / radius(kl, n, delta) + 1) + 1)
    return (p + radius(kl, n, delta) / lam) / (1 - lam / 2)


def unexpected(p, second_moment, kl, n, delta, max_loss):
    b = max_loss
    eta = 0.75 * HALVINGS / max_loss
    weight = (-eta * b - np.log1p(-eta * b)) / (eta * b**2)
    return p + (weight * second_moment + (kl + np.log(12 / delta)) / (eta * n)).min(0)


def empirical(p, variance, kl, n, delta):
    cost = kl + np.log(24 / delta)
    mu = HALVINGS
    eta = 2 * HALVINGS
    variance = np.minimum(((variance + cost / ((n - 1) * mu)) / (1 - mu / 2)).min(0), 0.25)
    return p + ((np.expm1(eta) - eta) / eta * variance + cost / (eta * n)).min(0)


def localized(p, kl, n, delta, rate, xi, log_partition):
    lam = rate * 1000

    def g(x):
        return (np.expm1(x) - x) / x**2

    divergence = kl + xi * lam * p + log_partition
    numerator = (1 - xi) * lam * p + divergence + (1 + xi) * np.log(2 / delta)
    denominator = (1 - xi) * lam - (1 + xi) * g(lam / n) * lam**2 / n
    return np.where(denominator > 0, numerator / denominator, np.inf)


def tails(p):
    return jax.numpy.stack([p, p / 4], -1)


def call(function):
    return lambda p, **keywords: function(p, **keywords)


# For each bound: its arguments, how to call it, and its formula.
PAC = "p kl n delta"
CASES = {
    "kl": (
        "p n delta",
        call(bounds.kl_bound),
        lambda p, n, delta: kl_plus(p, np.log(1 / delta) / n),
    ),
    "pac_bayes_kl": (
        PAC,
        call(bounds.pac_bayes_kl_bound),
        lambda p, **rest: kl_plus(p, radius(**rest)),
    ),
    "sampled": (f"{PAC} m delta_mc", call(bounds.sampled_pac_bayes_kl_bound), sampled),
    "pac_bayes_split_kl": (
        PAC,
        lambda p, **rest: bounds.pac_bayes_split_kl_bound(tails(p), SUPPORT.tolist(), **rest),
        lambda p, kl, n, delta: (
            -0.5 + [0.5, 1] @ kl_plus(np.stack([p, p / 4]), radius(kl, n, delta / 2))
        ),
    ),
    "mcallester": (
        PAC,
        call(bounds.mcallester_bound),
        lambda p, **rest: p + np.sqrt(radius(**rest) / 2),
    ),
    "quadratic": (
        PAC,
        call(bounds.quadratic_bound),
        lambda p, **rest: (np.sqrt(p + radius(**rest) / 2) + np.sqrt(radius(**rest) / 2)) ** 2,
    ),
    "best_lambda": (PAC, call(bounds.lambda_bound), best_lambda),
    "lambda": (
        f"{PAC} lam",
        call(bounds.lambda_bound),
        lambda p, lam, **rest: (p + radius(**rest) / lam) / (1 - lam / 2),
    ),
    "catoni": (
        f"{PAC} c",
        call(bounds.catoni_bound),
        lambda p, kl, n, delta, c: np.expm1(-c * p - (kl - np.log(delta)) / n) / np.expm1(-c),
    ),
    "unexpected_bernstein": (
        f"{PAC} second_moment max_loss",
        call(bounds.unexpected_bernstein_bound),
        unexpected,
    ),
    "empirical_bernstein": (f"{PAC} variance", call(bounds.empirical_bernstein_bound), empirical),
    "localized": (
        f"{PAC} rate xi log_partition",
        lambda p, rate, **rest: bounds.localized_bound(p, lam=rate * 1000, **rest),
        localized,
    ),
    "generalization_gap": (
        "kl n",
        lambda kl, n: in_expectation.mutual_information_gap(kl, n=n),
        lambda kl, n: np.sqrt(kl / (2 * n)),
    ),
    "selection_regret": (
        "m gap n",
        lambda m, **rest: in_expectation.selection_regret(classifiers=m, **rest),
        lambda m, gap, n: 16 / (n * gap) * np.log1p(m * np.exp(-n * gap**2 / 32)),
    ),
}
CERTIFICATES = [name for name, case in CASES.items() if "delta" in case[0]]

# For each argument: the range of its logarithm, and values that make no sense.
ARGUMENTS = {
    "p": (-3, -0.3, [-np.inf, 2.5]),
    "kl": (0, 2.5, [-1e-3]),
    "n": (1, 6, [0, -5, 0.5, np.inf]),
    "m": (1, 6, [0, -5]),
    "delta": (-6, -0.5, [-0.1, 1.01]),
    "delta_mc": (-6, -0.5, [-0.1, 1.01]),
    "lam": (-2, 0.25, [0, -1, 2, 3]),
    "c": (-2, 1, [0, -1, np.inf]),
    "second_moment": (-0.4, 0, [-0.1, 0]),
    "max_loss": (0, 0.3, [0, -1, 1e-4]),
    "variance": (-4, -0.5, [-0.1]),
    "rate": (-2, -1, [0, -1]),
    "xi": (-2, -0.5, [-0.1, 1]),
    "log_partition": (-2, 0, [0.1, -1e4]),
    "gap": (-3, -1, [0, -0.1, 2]),
}


@functools.cache
def draw(name):
    """Values that float32 holds exactly, so that both precisions answer the same question."""
    low, high, _ = ARGUMENTS[name]
    values = 10 ** np.random.default_rng(list(name.encode())).uniform(low, high, SIZE)
    return (-values if name == "log_partition" else values).astype(np.float32).astype(float)


def arguments(case, **changed):
    return {
        name: np.resize(changed.get(name, draw(name)), SIZE).astype(float)
        for name in CASES[case][0].split()
    }


def evaluate(case, x64=True, **changed):
    with jax.enable_x64(x64):
        return np.asarray(CASES[case][1](**arguments(case, **changed)), float)


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize(("x64", "tolerance"), [(True, 1e-9), (False, 3e-3)])
def test_is_the_formula_rounded_up(case, x64, tolerance):
    result = evaluate(case, x64)
    expected = CASES[case][2](**arguments(case))
    assert (result >= expected).all()
    useful = expected < 2
    np.testing.assert_allclose(result[useful], expected[useful], tolerance, tolerance / 100)


@pytest.mark.parametrize("case", CASES)
def test_nonsense_gives_nan(case):
    for name in CASES[case][0].split():
        assert np.isnan(evaluate(case, **{name: [np.nan, *ARGUMENTS[name][2]]})).all(), name


@pytest.mark.parametrize("case", CERTIFICATES)
def test_monotone(case):
    base = evaluate(case)
    loosening = {"p": 1.1, "kl": 2, "n": 0.5, "m": 0.5, "delta": 0.5, "delta_mc": 0.5}
    for name in loosening.keys() & CASES[case][0].split():
        looser = evaluate(case, **{name: draw(name) * loosening[name]})
        assert (looser >= base - 1e-12).all() and (looser > base).mean() > 0.5, name


@pytest.mark.parametrize("case", CERTIFICATES)
def test_no_share_and_infinite_kl_are_vacuous(case):
    extremes = {"delta": 0, "delta_mc": 0, "kl": np.inf}
    for name in extremes.keys() & CASES[case][0].split():
        result = evaluate(case, **{name: extremes[name]})
        assert (result == 1).all() if "kl" in case or case == "sampled" else (result >= 1).all()


@pytest.mark.parametrize("case", ["mcallester", "quadratic", "best_lambda", "lambda"])
def test_kl_is_no_looser_than_its_relaxations(case):
    assert (evaluate("pac_bayes_kl") <= evaluate(case) + 1e-12).all()


def test_kl_is_no_looser_than_catoni_at_the_same_radius():
    catoni = evaluate("catoni", delta=draw("delta") / (2 * np.sqrt(draw("n"))))
    assert (evaluate("pac_bayes_kl") <= catoni + 1e-12).all()


def test_gradients_match_differences():
    cases = ["sampled", "mcallester", "quadratic", "catoni", "unexpected_bernstein", "localized"]
    point = {name: float(np.median(draw(name))) for name in ARGUMENTS}
    points = {case: {name: point[name] for name in CASES[case][0].split()} for case in cases}
    with jax.enable_x64(True):
        gradients = jax.jit(jax.grad(lambda at: sum(CASES[c][1](**at[c]) for c in cases)))(points)
    for case, at in points.items():
        for name, x in at.items():
            above, below = evaluate(case, **at | {name: [x * 1.0001, x * 0.9999]})[:2]
            assert float(gradients[case][name]) == pytest.approx((above - below) / (2e-4 * x), 1e-4)


@pytest.mark.parametrize("x64", [False, True])
def test_float32_lowers_for_accelerators_without_float64(x64):
    def everything(at):
        values = [
            CASES[case][1](**{name: at[name] for name in CASES[case][0].split()}) for case in CASES
        ]
        counts = jax.numpy.ones((2, 4), "int32")
        given = {"kl": at["kl"], "n": at["n"], "gamma": 0.5, "delta": 0.1, "delta_mc": 0.1}
        values += [
            bounds.recursive_bound(counts, **given)[1],
            bounds.bernstein_excess_bound(counts[0], **given),
        ]
        values += [bounds.binomial_tail_bound(3, n=10, delta=jax.lax.stop_gradient(at["delta"]))]
        assert {value.dtype for value in values} == {np.dtype("float32")}
        return sum(values)

    with jax.enable_x64(x64):
        function = jax.jit(everything if x64 else jax.vmap(jax.grad(everything)))
        shapes = dict.fromkeys(ARGUMENTS, jax.ShapeDtypeStruct(() if x64 else (3,), "float32"))
        module = jax.export.export(function, platforms=["tpu", "cuda"])(shapes).mlir_module()
    assert "stablehlo.while" in module
    # With float64 enabled, JAX writes Python scalars as float64 constants and converts them.
    harmless = ("stablehlo.constant", "stablehlo.convert", "call @", "func.func") if x64 else ()
    assert not [
        line
        for line in module.splitlines()
        if "f64>" in line and not any(op in line for op in harmless)
    ]
    assert "xf64>" not in module


def test_lower_and_two_sided_forms():
    p, kl, n, delta = arguments("pac_bayes_kl").values()
    with jax.enable_x64(True):
        test_set = np.asarray(bounds.kl_bound(p, n=n, delta=2 * delta, side="both"))
        pac_bayes = np.asarray(bounds.pac_bayes_kl_bound(p, kl=kl, n=n, delta=delta, side="both"))
        split = bounds.pac_bayes_split_kl_bound(
            p[:, None], [0, 1], kl=kl, n=n, delta=delta, side="both"
        )
    for interval, epsilon in [(test_set, np.log(1 / delta) / n), (pac_bayes, radius(kl, n, delta))]:
        np.testing.assert_allclose(
            interval, [1 - kl_plus(1 - p, epsilon), kl_plus(p, epsilon)], atol=1e-11
        )
    np.testing.assert_allclose(split, pac_bayes, atol=1e-11)
    with pytest.raises(ValueError, match="side"):
        bounds.kl_bound(0.1, n=10, delta=0.1, side="left")


@pytest.mark.parametrize(("x64", "tolerance"), [(True, 1e-10), (False, 1e-4)])
def test_binomial_tail_is_clopper_pearson_rounded_up(x64, tolerance):
    n = np.append(draw("n").round(), [1, 1, 2, 15, 16, 17, 1000, 1000, 1000])
    errors = np.append((draw("gap") * 10 * draw("n")).round(), [0, 1, 1, 14, 1, 16, 0, 999, 1000])
    delta = np.resize(draw("delta"), len(n))
    expected = np.where(errors < n, stats.beta.isf(delta, errors + 1, np.maximum(n - errors, 1)), 1)
    odd = np.array(
        [
            [3, 10, 0],
            [-1, 10, 0.1],
            [11, 10, 0.1],
            [2.5, 10, 0.1],
            [np.nan, 10, 0.1],
            [3, 10, 2],
            [0, 0, 0.1],
            [3, 10.5, 0.1],
            [3, 10, np.nan],
        ]
    )
    errors, n, delta = np.hstack([[errors, n, delta], odd.T])
    with jax.enable_x64(x64):
        result = np.asarray(bounds.binomial_tail_bound(errors, n=n, delta=delta), float)
    result, (no_share, *nonsense) = np.split(result, [len(expected)])
    assert (result >= expected).all() and no_share == 1 and np.isnan(nonsense).all()
    np.testing.assert_allclose(result, expected, rtol=tolerance)


def test_binomial_tail_refuses_a_gradient():
    with pytest.raises(TypeError, match="no gradient"):
        jax.grad(lambda delta: bounds.binomial_tail_bound(3, n=10, delta=delta))(0.1)


def test_prior_grid_shares_sum_to_just_under_delta():
    index = np.append([0, 1.5, np.nan], np.arange(1, 10_001))
    variances, shares = np.array(bounds.prior_variance_grid(index, delta=0.05), float)
    assert np.isnan([variances[:3], shares[:3]]).all()
    assert 0.0499 < shares[3:].sum() < 0.05
    np.testing.assert_allclose(variances[3:500], 0.1 * np.exp(-index[3:500] / 100), rtol=1e-5)
