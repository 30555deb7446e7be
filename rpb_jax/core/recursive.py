"""The whole method: shuffle, train and measure stage by stage, and carry the bound along."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.typing import ArrayLike

from rpb_jax import bounds
from rpb_jax.base import compiling
from rpb_jax.base.errors import RpbError
from rpb_jax.bounds._rounding import round_up
from rpb_jax.core import rows
from rpb_jax.core.measuring import PerExample, count_errors, count_values, summed, zero_one
from rpb_jax.core.objectives import Info, objective
from rpb_jax.core.training import train_stage
from rpb_jax.posteriors import Posterior
from rpb_jax.randomness import keys
from rpb_jax.sampling import Apply


class Recursion(NamedTuple):
    """What `recursion` gives. All but `order` have a first axis over the T stages.

    Attributes:
      posteriors: π_1 … π_T, stacked. `jax.tree.map(lambda a: a[-1], posteriors)` is the last.
      counts: Shape (T, 4), as from `measure_stage`. The first stage has no reference. Under
        betting they are from `measure_values`.
      kl: KL(π_t‖π_{t−1}), rounded up.
      bound: B_t, above the true error of a classifier drawn afresh from π_t for each example.
      tightest: The same with the best γ at every stage, which costs nothing.
      info: The diagnostics of training, of shape (T, steps).
      order: The shuffle: stage t trained on the rows `order[ends[t - 1]:ends[t]]`.
      upper: `tightest` in the loss's own units, if it has a `clip_at`; else the same.
    """

    posteriors: Posterior
    counts: jax.Array
    kl: jax.Array
    bound: jax.Array
    tightest: jax.Array
    info: Info
    order: jax.Array
    upper: jax.Array


def recursion(
    key: jax.Array,
    apply: Apply,
    prior: Posterior,
    x: ArrayLike,
    y: ArrayLike,
    *,
    ends: Sequence[int] | ArrayLike,
    optimizer: optax.GradientTransformation,
    steps: int,
    gamma: ArrayLike = 0.5,
    delta: ArrayLike = 0.025,
    delta_mc: ArrayLike = 0.01,
    excess: bool = False,
    inequality: str = "split_kl",
    draws: int | None = None,
    loss: PerExample = zero_one,
    clip_at: float | None = None,
    **training: Any,
) -> Recursion:
    """Trains and certifies T stages, each from the posterior of the one before.

        B_1 = U(p₂),   B_t = E_t + γ·B_{t−1}

    All of `bound` and `tightest` hold together with probability 1 − δ − δ′, if the rows are
    independent draws from one distribution and all other arguments were chosen without them. To
    keep the best of c calls, or of a `vmap` over c settings or keys, divide δ and δ′ by c.

    Source: Wu et al., Recursive PAC-Bayes (2024), Theorem 5, with equal shares for the stages.

    Args:
      key: A JAX key. The shuffle and the noise of measuring also depend on a hash of `x` and `y`.
      apply: `apply(params, x)`, as for `train_stage`.
      prior: π_0.
      x: The inputs, of shape (n, ...), in any order.
      y: Their labels, of shape (n,) for classes. They may be numbers or arrays for another loss.
      ends: Where each stage's chunk of the shuffled rows ends; usually the last is n.
      optimizer: An optax optimizer, as for `init`. It starts afresh in each stage.
      steps: The steps of each stage.
      gamma: γ in [0, 1], for all stages or for each. That of the first is not used.
      delta: δ, the chance of an unlucky sample.
      delta_mc: δ′, the chance of unlucky draws of classifiers.
      excess: Whether stages train on the excess loss, as in the paper, and not on the plain loss,
        which is quicker. The bound is on the excess loss either way.
      inequality: The paper's "split_kl", or "betting", which is tighter for a real-valued loss.
      draws: See `measure_stage`. By default 1, or 10 under betting.
      loss: See `measure_stage`. Unless `objective` is given, a loss of real labels or with a
        `clip_at` is trained on as it is, and any other like the 0-1 loss.
      clip_at: For a loss in units of its own: a larger value, or NaN, counts as this one. Choose
        it without the rows. `bound` and `tightest` are parts of it.
      **training: `batch_size`, `kl_weight`, `parameterization` or `objective`, for `train_stage`.
    """
    key, (x, y) = keys.threefry_key(key), rows.checked(x, y)
    stops = jnp.atleast_1d(jnp.asarray(ends)) if _is_traced(ends) else np.atleast_1d(ends)
    is_split, stages = rows.in_order(len(y), start=0, ends=stops), len(stops)
    if (gamma := jnp.asarray(gamma)).shape not in ((), (stages,)):
        raise RpbError(f"gamma must be one number or {stages}, not of shape {gamma.shape}")
    training |= {"optimizer": optimizer, "steps": steps, "delta": delta / stages}
    if inequality not in ("split_kl", "betting"):
        raise RpbError(f"inequality must be split_kl or betting, not {inequality!r}")
    is_betting, limit = inequality == "betting", 1 if clip_at is None else clip_at
    if not _is_traced(limit) and not 0 < limit < np.inf:
        raise RpbError(f"clip_at must be positive and finite, not {clip_at}")
    draws = (10 if is_betting else 1) if draws is None else draws

    def measured(outputs: jax.Array, label: jax.Array) -> jax.Array:
        value = loss(outputs, label)
        return value if clip_at is None else bounds.clipped_loss(value, clip_at)

    if loss is not zero_one and (clip_at is not None or jnp.issubdtype(y.dtype, jnp.floating)):
        # Not clipped, or far-off outputs would have no gradient.
        own = {"surrogate": lambda *pair: loss(*pair) / limit, "loss": measured}
        training.setdefault("objective", functools.partial(objective, **own))  # type: ignore[arg-type]

    # Outside `jit`, one program compiles much more quickly than its parts.
    @compiling.jit(compiling.Runs.OFTEN)
    def run(key: jax.Array, first: Posterior, x: jax.Array, y: jax.Array) -> tuple:
        measuring_key, order = rows.shuffled(key, x, y)
        x, y = x[order], y[order]

        def stage(prior: Posterior, settings: tuple) -> tuple[Posterior, tuple]:
            start, stop, gamma = settings
            posterior, info = train_stage(
                key,
                apply,
                prior,
                x,
                y,
                start=start,
                stop=stop,
                gamma=gamma if excess else 0.0,
                **training,
            )
            # As `measure_stage` or `measure_values`, which would hash the rows again in each stage.
            count = count_values(gamma) if is_betting else count_errors
            counts = summed(
                count, measuring_key, apply, posterior, prior, x, y, start, draws, measured
            )
            return posterior, (posterior, prior, counts, info)

        starts, gammas = jnp.pad(stops[:-1], (1, 0)), jnp.where(np.arange(stages) == 0, 0, gamma)
        posteriors, priors, counts, info = jax.lax.scan(stage, first, (starts, stops, gammas))[1]
        if not is_betting:  # B_1 is about the plain loss, so it does not matter where π_0 errs.
            counts = counts.at[0].set(jnp.pad(counts[0, :2] + counts[0, 2:], (0, 2)))
        return posteriors, priors, jnp.where(is_split, counts, -1), len(y) - starts, info, order

    posteriors, priors, counts, n, info, order = run(key, prior, x, y)
    kl = _kl_of_each(posteriors, priors)
    budget = {"delta": delta, "delta_mc": delta_mc, "inequality": inequality, "draws": draws}
    bound, tightest, *_ = bounds.stage_bounds(counts, kl=kl, n=n, gamma=gamma, **budget)
    upper = tightest if clip_at is None else round_up(tightest * clip_at)
    return Recursion(posteriors, counts, kl, bound, tightest, info, order, upper)


def _kl_of_each(posteriors: Any, priors: Any) -> jax.Array:
    """Each stage's KL. Never that of training, which a family may approximate."""
    if hasattr(posteriors, "pure_kl"):
        return _pure_kl_of_each(posteriors, priors)
    if _is_traced(posteriors):
        raise RpbError(
            f"{type(posteriors).__name__} has no pure_kl(prior), and its kl is for the host: give "
            "it one that JAX can trace, or call recursion outside jit and vmap"
        )
    leaves, structure = jax.tree.flatten((posteriors, priors))
    pairs = (jax.tree.unflatten(structure, stage) for stage in zip(*leaves, strict=True))
    kl = np.array([posterior.kl(prior) for posterior, prior in pairs], np.float32)
    return jnp.asarray(np.nextafter(kl, np.float32(np.inf)))


_pure_kl_of_each = compiling.jit(compiling.Runs.ONCE)(jax.vmap(lambda q, p: q.pure_kl(p)))


def _is_traced(tree: Any) -> bool:
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))
