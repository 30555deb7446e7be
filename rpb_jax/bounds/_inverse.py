"""The kl divergence between two coins, and its inverses by a bisection that errs outwards."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp

from rpb_jax.bounds._arguments import (
    Numbers,
    as_floats,
    compiled,
    is_probability,
    nan_unless,
    standard_promotion,
)
from rpb_jax.bounds._elementary import divide, log
from rpb_jax.bounds._rounding import negligible, round_up, slack, spacing

_State = tuple[jax.Array, jax.Array, jax.Array]
# A CPU solves large arrays faster in blocks whose temporaries stay in cache.
_BLOCK = 2**15


def deviance(a: jax.Array, b: jax.Array, gap: jax.Array) -> jax.Array:
    """gap − a·ln(b/a) ≥ 0, where gap = b − a is given apart so that it keeps its digits."""
    # ln(b/a) = 2·atanh(s). Near a = b the series' first term is cancelled on paper, not in floats.
    s = divide(gap, jnp.where(a + b > 0, a + b, 1))
    square = s * s
    series = jnp.zeros_like(s)
    for power in range(33 if s.dtype == jnp.float64 else 15, 1, -2):
        series = (series + 1 / power) * square
    near = s * (gap - 2 * a * series)
    # At a = 0 the logarithm is taken of 1/1, which keeps NaN out of values and gradients.
    far = gap - a * log(divide(jnp.where(a > 0, b, 1), jnp.where(a > 0, a, 1)))
    return jnp.where(square < 1 / 9, near, far)


@jax.custom_jvp
def divergence(p: jax.Array, q: jax.Array) -> jax.Array:
    """kl(p‖q), unchecked, as a sum of two terms that are never negative."""
    return deviance(p, q, q - p) + deviance(1 - p, 1 - q, p - q)


@divergence.defjvp
@standard_promotion()
def _divergence_jvp(
    primals: tuple[jax.Array, jax.Array], tangents: tuple[jax.Array, jax.Array]
) -> tuple[jax.Array, jax.Array]:
    p, q = primals
    p_on, p_off, q_on, q_off = (jnp.maximum(x, negligible(p)) for x in (p, 1 - p, q, 1 - q))
    by_p = jnp.log(p_on / q_on) - jnp.log(p_off / q_off)
    by_q = (q - p) / (q_on * q_off)
    return divergence(p, q), by_p * tangents[0] + by_q * tangents[1]


@compiled
def bernoulli_kl(p: Numbers, q: Numbers) -> jax.Array:
    """kl(p‖q) = p·ln(p/q) + (1−p)·ln((1−p)/(1−q)), with 0·ln 0 = 0.

    p and q lie in [0, 1]. This is a value and not a bound: it is rounded to nearest. Gradients
    that are infinite, at 0 and 1, are clamped.

    >>> print(f"{bernoulli_kl(0.1, 0.2):.4f}")
    0.0367
    """
    p, q = jnp.broadcast_arrays(*as_floats(p, q))
    return nan_unless(is_probability(p, q), divergence(p, q))


def bisect(
    is_beyond: Callable[[jax.Array], jax.Array],
    inner: jax.Array,
    outer: jax.Array,
    tolerance: jax.Array,
    first_probes: tuple[jax.Array, ...] = (),
) -> jax.Array:
    """Narrows brackets within [0, 1] to `tolerance`, elementwise, and returns their outer ends.

    `outer` moves only to points where `is_beyond` holds. `first_probes` are tried before the
    midpoints: good ones close the bracket at once, and bad ones cost time but never validity.
    """
    max_steps = len(first_probes) + jnp.finfo(outer.dtype).nmant + 40

    def is_open(inner: jax.Array, outer: jax.Array) -> jax.Array:
        return jnp.abs(outer - inner) > tolerance

    def unfinished(state: _State) -> jax.Array:
        step, inner, outer = state
        return (step < max_steps) & jnp.any(is_open(inner, outer))

    def narrow(state: _State) -> _State:
        step, inner, outer = state
        probe = (inner + outer) / 2
        for index, point in enumerate(first_probes):
            inside = (point > jnp.minimum(inner, outer)) & (point < jnp.maximum(inner, outer))
            probe = jnp.where((step == index) & inside, point, probe)
        # Closed brackets stay put, so that a result does not depend on the rest of its batch.
        moving, beyond = is_open(inner, outer), is_beyond(probe)
        return (
            step + 1,
            jnp.where(moving & ~beyond, probe, inner),
            jnp.where(moving & beyond, probe, outer),
        )

    return jax.lax.while_loop(unfinished, narrow, (jnp.int32(0), inner, outer))[2]


def refuse_derivative(x: jax.Array) -> jax.Array:
    """x itself, through an operation that JAX cannot differentiate.

    The derivative of a bisection is nonsense, so each has a rule of its own. But JAX drops such
    rules inside a `scan` that it has differentiated once. This makes the next derivative raise.
    """
    return jax.lax.nextafter(x, x)


def _estimate(a: jax.Array, b: jax.Array, epsilon: jax.Array) -> jax.Array:
    """Roughly solves kl(a‖1 − b·exp(−t)) = ε for t ≥ 0, where b = 1 − a.

    In t the kl is convex and nearly linear far out, so Halley's method needs few steps anywhere.
    """
    # Start above the root: kl ≥ gap²/(2r(1−r)) at r = a + 2·gap/3, and kl ≥ b·(t − 1).
    lead, half = 1 + epsilon * (8 / 9), epsilon * (b - a) * (2 / 3)
    constant = 2 * epsilon * a * b
    larger = jnp.abs(half) + jnp.sqrt(half * half + constant * lead)
    gap = jnp.where(half >= 0, larger / lead, constant / larger)
    ceiling = epsilon / b + 1
    start = jnp.where(gap < b, jnp.minimum(-jnp.log1p(-gap / b), ceiling), ceiling)

    def improve(_: int, t: jax.Array) -> jax.Array:
        gap = -b * jnp.expm1(-t)
        newton = (b * t - a * jnp.log1p(gap / a) - epsilon) * (1 + a / gap)
        bend = (a / (a + gap)) * (b - gap) / (2 * gap)
        step = newton / jnp.clip(1 - newton * bend, 0.5, 2)
        return jnp.where(gap > 0, t - jnp.clip(step, -t, 0.9 * t), t)

    return jax.lax.fori_loop(0, 3 if a.dtype == jnp.float64 else 2, improve, start)


def _solve(p: jax.Array, epsilon: jax.Array, upper: bool) -> jax.Array:
    """The inverse, for p in [0, 1] and ε ≥ 0 of one shape."""
    tiny = negligible(p)
    # p moves by one float, in case it was rounded on its way in. The margin on ε covers the
    # relative error of `divergence`, so a point that passes the test is truly beyond the root.
    p = jnp.clip(p * (1 + spacing(p)), tiny, 1) if upper else p * (1 - spacing(p))
    epsilon = round_up(epsilon)

    a, b = (p, 1 - p) if upper else (1 - p, p)
    t = _estimate(a, jnp.maximum(b, tiny), jnp.minimum(epsilon, 1e3))
    t = jnp.where(t >= 0, jnp.minimum(t, 1e3), 0)
    guess = p - b * jnp.expm1(-t) if upper else p * jnp.exp(-t)
    reach = guess * (slack(p) / 4 * (1 - guess) * (1 + t) + 2 * spacing(p)) + tiny
    outwards = reach if upper else -reach
    return bisect(
        lambda q: divergence(p, q) > epsilon,
        inner=p,
        outer=jnp.full_like(p, 1 if upper else 0),
        tolerance=3 * reach,
        first_probes=(guess - outwards, guess + outwards),
    )


def _solve_in_blocks(p: jax.Array, epsilon: jax.Array, upper: bool) -> jax.Array:
    blocks = [jnp.pad(x, (0, -p.size % _BLOCK)).reshape(-1, _BLOCK) for x in (p, epsilon)]
    roots = jax.lax.map(lambda block: _solve(block[0], block[1], upper), blocks)
    return roots.ravel()[: p.size]


@functools.partial(jax.custom_jvp, nondiff_argnums=(2,))
def _invert(p: jax.Array, epsilon: jax.Array, upper: bool) -> jax.Array:
    p = refuse_derivative(p)
    epsilon = refuse_derivative(epsilon)
    if jax.export.is_symbolic_dim(p.size) or p.size <= 4 * _BLOCK:
        return _solve(p, epsilon, upper)
    return jax.lax.platform_dependent(
        p,
        epsilon,
        cpu=functools.partial(_solve_in_blocks, upper=upper),
        default=functools.partial(_solve, upper=upper),
    )


@_invert.defjvp
@standard_promotion()
def _invert_jvp(
    upper: bool, primals: tuple[jax.Array, jax.Array], tangents: tuple[jax.Array, jax.Array]
) -> tuple[jax.Array, jax.Array]:
    p, epsilon = primals
    q = _invert(p, epsilon, upper)
    low, high = (p, q) if upper else (q, p)
    # The slopes are infinite at ε = 0 and where p is at the far end; the two maxima clamp them.
    gap = jnp.maximum(high - low, negligible(p))
    log_odds_ratio = jnp.log1p(gap / jnp.maximum(low * (1 - high), gap * spacing(p)))
    steepness = q * (1 - q) / gap
    by_p, by_epsilon = steepness * log_odds_ratio, steepness if upper else -steepness
    return q, by_p * tangents[0] + by_epsilon * tangents[1]


def kl_inverse(p: jax.Array, epsilon: jax.Array, upper: bool) -> jax.Array:
    """Either inverse of float arrays; NaN for nonsense, which never enters the loop."""
    p, epsilon = jnp.broadcast_arrays(p, epsilon)
    valid = is_probability(p) & (epsilon >= 0)
    # Flat arrays compile several times faster.
    q = _invert(jnp.where(valid, p, 0.5).ravel(), jnp.where(valid, epsilon, 1).ravel(), upper)
    # Adding the arguments carries NaN into the gradient as well.
    return q.reshape(p.shape) + jnp.where(valid, 0, nan_unless(valid, p + epsilon))


@compiled
def kl_inverse_upper(p_hat: Numbers, epsilon: Numbers) -> jax.Array:
    """kl⁺(p̂, ε) = max{q in [0, 1] : kl(p̂‖q) ≤ ε}, never below the exact value.

    p̂ lies in [0, 1] and ε in [0, ∞]. The gradients are implicit: ∂q/∂ε = q(1−q)/(q−p̂) and
    ∂q/∂p̂ = ∂q/∂ε·ln(q(1−p̂)/(p̂(1−q))), clamped at ε = 0 and p̂ = 0, and 0 at q = 1.

    >>> print(f"{kl_inverse_upper(0.1, 0.05):.4f}")
    0.2201
    """
    p_hat, epsilon = as_floats(p_hat, epsilon)
    return kl_inverse(p_hat, epsilon, upper=True)


@compiled
def kl_inverse_lower(p_hat: Numbers, epsilon: Numbers) -> jax.Array:
    """kl⁻(p̂, ε) = min{q in [0, 1] : kl(p̂‖q) ≤ ε}, never above the exact value.

    The conditions and gradients mirror those of `kl_inverse_upper`.

    >>> print(f"{kl_inverse_lower(0.1, 0.05):.4f}")
    0.0313
    """
    p_hat, epsilon = as_floats(p_hat, epsilon)
    return kl_inverse(p_hat, epsilon, upper=False)
