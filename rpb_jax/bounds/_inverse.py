"""The upper and lower inverses of the kl divergence, kl⁺ and kl⁻.

A quick estimate of the root proposes two points, and a bisection that errs outwards tests them.
Validity rests on that test alone, and never on the estimate.
"""

import functools

import jax
import jax.numpy as jnp

from rpb_jax.bounds._arguments import (
    Numbers,
    allow_promotion,
    as_floats,
    is_probability,
    jit_with_floats,
    nan_unless,
)
from rpb_jax.bounds._bisection import bisect_outwards, refuse_derivative
from rpb_jax.bounds._divergence import compute_coin_kl
from rpb_jax.bounds._rounding import (
    get_absolute_margin,
    get_float_spacing,
    get_relative_margin,
    round_up,
)

# A CPU solves large arrays faster in blocks whose temporaries stay in cache.
_INVERSES_PER_BLOCK = 2**15
_MOST_INVERSES_UNBLOCKED = 4 * _INVERSES_PER_BLOCK
# exp(−t) is 0 in floats from here on, so the estimate needs no larger t or ε.
_LARGEST_EXPONENT = 1e3


def _estimate_exponent(a: jax.Array, b: jax.Array, epsilon: jax.Array) -> jax.Array:
    """Roughly solves kl(a‖q) = ε for q ≥ a, and gives the t ≥ 0 with q = 1 − b·exp(−t).

    b is 1 − a. In t the kl is convex and nearly linear far out, so Halley's method needs few steps
    anywhere. Below, `gap` is q − a.
    """
    # Start above the root. Since kl ≥ gap²/(2r(1−r)) at r = a + 2·gap/3, one such start solves
    # leading·gap² − 2·half_linear·gap − constant = 0, in whichever form does not cancel.
    leading = 1 + epsilon * (8 / 9)
    half_linear = epsilon * (b - a) * (2 / 3)
    constant = 2 * epsilon * a * b
    sum_of_sizes = jnp.abs(half_linear) + jnp.sqrt(half_linear * half_linear + constant * leading)
    gap = jnp.where(half_linear >= 0, sum_of_sizes / leading, constant / sum_of_sizes)
    # Another start follows from kl ≥ b·(t − 1).
    ceiling = epsilon / b + 1
    start = jnp.where(gap < b, jnp.minimum(-jnp.log1p(-gap / b), ceiling), ceiling)

    def take_halley_step(_: int, t: jax.Array) -> jax.Array:
        """Improves t by one step of Halley's method, which is limited so that t stays positive."""
        gap = -b * jnp.expm1(-t)
        residual = b * t - a * jnp.log1p(gap / a) - epsilon
        newton_step = residual * (1 + a / gap)
        curvature = (a / (a + gap)) * (b - gap) / (2 * gap)
        # The clips keep a step near Newton's, and t positive.
        step = newton_step / jnp.clip(1 - newton_step * curvature, 0.5, 2)
        return jnp.where(gap > 0, t - jnp.clip(step, -t, 0.9 * t), t)

    steps = 3 if a.dtype == jnp.float64 else 2
    return jax.lax.fori_loop(0, steps, take_halley_step, start)


def _solve_kl(p: jax.Array, epsilon: jax.Array, upper: bool) -> jax.Array:
    """kl⁺(p, ε) if `upper`, else kl⁻(p, ε), for p in [0, 1] and ε ≥ 0 of one shape."""
    tiny = get_absolute_margin(p)
    spacing = get_float_spacing(p)
    # p moves outwards by one float, in case it was rounded on its way in.
    p = jnp.clip(p * (1 + spacing), tiny, 1) if upper else p * (1 - spacing)
    # This covers the relative error of the kl, so a point that passes the test is truly beyond.
    epsilon = round_up(epsilon)

    # The lower inverse mirrors the upper one: kl⁻(p, ε) = 1 − kl⁺(1 − p, ε).
    a = p if upper else 1 - p
    b = 1 - p if upper else p
    t = _estimate_exponent(a, jnp.maximum(b, tiny), jnp.minimum(epsilon, _LARGEST_EXPONENT))
    t = jnp.where(t >= 0, jnp.minimum(t, _LARGEST_EXPONENT), 0)
    guess = p - b * jnp.expm1(-t) if upper else p * jnp.exp(-t)

    # If the guess is as accurate as expected, a probe on each side of it closes the bracket.
    relative_error = get_relative_margin(p) / 4 * (1 - guess) * (1 + t) + 2 * spacing
    expected_error = guess * relative_error + tiny
    outwards = expected_error if upper else -expected_error
    return bisect_outwards(
        lambda q: compute_coin_kl(p, q) > epsilon,
        inner=p,
        outer=jnp.full_like(p, 1 if upper else 0),
        tolerance=3 * expected_error,
        first_probes=(guess - outwards, guess + outwards),
    )


def _solve_kl_in_blocks(p: jax.Array, epsilon: jax.Array, upper: bool) -> jax.Array:
    """`_solve_kl` for flat arrays, a block at a time."""

    def cut_into_blocks(x: jax.Array) -> jax.Array:
        padding = -x.size % _INVERSES_PER_BLOCK
        return jnp.pad(x, (0, padding)).reshape(-1, _INVERSES_PER_BLOCK)

    def solve_block(block: tuple[jax.Array, jax.Array]) -> jax.Array:
        return _solve_kl(*block, upper)

    roots = jax.lax.map(solve_block, (cut_into_blocks(p), cut_into_blocks(epsilon)))
    return roots.ravel()[: p.size]


@functools.partial(jax.custom_jvp, nondiff_argnums=(2,))
def _invert_valid_kl(p: jax.Array, epsilon: jax.Array, upper: bool) -> jax.Array:
    """`_solve_kl` for flat arrays of valid arguments, with implicit derivatives."""
    p = refuse_derivative(p)
    epsilon = refuse_derivative(epsilon)
    if jax.export.is_symbolic_dim(p.size) or p.size <= _MOST_INVERSES_UNBLOCKED:
        return _solve_kl(p, epsilon, upper)
    return jax.lax.platform_dependent(
        p,
        epsilon,
        cpu=functools.partial(_solve_kl_in_blocks, upper=upper),
        default=functools.partial(_solve_kl, upper=upper),
    )


@_invert_valid_kl.defjvp
@allow_promotion()
def _differentiate_kl_inverse(
    upper: bool, primals: tuple[jax.Array, jax.Array], tangents: tuple[jax.Array, jax.Array]
) -> tuple[jax.Array, jax.Array]:
    """The inverse q and its tangent, by differentiating both sides of kl(p‖q) = ε."""
    p, epsilon = primals
    p_tangent, epsilon_tangent = tangents
    q = _invert_valid_kl(p, epsilon, upper)
    low = p if upper else q
    high = q if upper else p
    # The slopes are infinite at ε = 0 and where p is at the far end; the two maxima clamp them.
    gap = jnp.maximum(high - low, get_absolute_margin(p))
    log_odds_ratio = jnp.log1p(gap / jnp.maximum(low * (1 - high), gap * get_float_spacing(p)))
    steepness = q * (1 - q) / gap
    slope_in_p = steepness * log_odds_ratio
    slope_in_epsilon = steepness if upper else -steepness
    return q, slope_in_p * p_tangent + slope_in_epsilon * epsilon_tangent


def invert_kl(p: jax.Array, epsilon: jax.Array, upper: bool) -> jax.Array:
    """kl⁺(p, ε) if `upper`, else kl⁻(p, ε), for float arrays that broadcast.

    It is NaN where p is outside [0, 1] or ε is negative or NaN.
    """
    p, epsilon = jnp.broadcast_arrays(p, epsilon)
    valid = is_probability(p) & (epsilon >= 0)
    # Invalid arguments never enter the loop. Flat arrays compile several times faster.
    flat_p = jnp.where(valid, p, 0.5).ravel()
    flat_epsilon = jnp.where(valid, epsilon, 1).ravel()
    q = _invert_valid_kl(flat_p, flat_epsilon, upper).reshape(p.shape)
    # Adding the arguments carries NaN into the gradient as well.
    return q + jnp.where(valid, 0, nan_unless(valid, p + epsilon))


@jit_with_floats
def kl_inverse_upper(p_hat: Numbers, epsilon: Numbers) -> jax.Array:
    """kl⁺(p̂, ε) = max{q in [0, 1] : kl(p̂‖q) ≤ ε}, never below the exact value.

    The gradients are implicit: ∂q/∂ε = q(1−q)/(q−p̂) and ∂q/∂p̂ = ∂q/∂ε·ln(q(1−p̂)/(p̂(1−q))),
    clamped at ε = 0 and p̂ = 0, and 0 at q = 1.

    Source: Wu et al., Recursive PAC-Bayes (2024), section 3.

    Args:
      p_hat: The observed frequency p̂, in [0, 1].
      epsilon: How far q may be from it in kl, in [0, ∞].

    >>> print(f"{kl_inverse_upper(0.1, 0.05):.4f}")
    0.2201
    """
    p_hat, epsilon = as_floats(p_hat, epsilon)
    return invert_kl(p_hat, epsilon, upper=True)


@jit_with_floats
def kl_inverse_lower(p_hat: Numbers, epsilon: Numbers) -> jax.Array:
    """kl⁻(p̂, ε) = min{q in [0, 1] : kl(p̂‖q) ≤ ε}, never above the exact value.

    The arguments are those of `kl_inverse_upper`, and the gradients mirror its gradients.

    >>> print(f"{kl_inverse_lower(0.1, 0.05):.4f}")
    0.0313
    """
    p_hat, epsilon = as_floats(p_hat, epsilon)
    return invert_kl(p_hat, epsilon, upper=False)
