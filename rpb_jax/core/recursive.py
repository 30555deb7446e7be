"""The whole method: shuffle, train and measure stage by stage, and carry the bound along."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.typing import ArrayLike

from rpb_jax import bounds
from rpb_jax.base import compiling, program_cache
from rpb_jax.base.arrays import Array, is_traced
from rpb_jax.base.errors import RpbError
from rpb_jax.base.trees import PyTree
from rpb_jax.bounds._rounding import round_up
from rpb_jax.core import inputs, measuring, sharding, shuffling, training
from rpb_jax.core.losses import PerExample, zero_one
from rpb_jax.core.objectives import Goal, Info
from rpb_jax.core.settings import RecursionSettings, read_settings
from rpb_jax.core.sharding import AxisName, Shards
from rpb_jax.core.training import Objective, StageProgram
from rpb_jax.posteriors import Gaussian, Parameterization, Posterior, leaves
from rpb_jax.randomness import keys
from rpb_jax.sampling import Apply


class Recursion(NamedTuple):
    """What `recursion` gives. All but `order` have a first axis over the T stages.

    Attributes:
      posteriors: π_1 … π_T, stacked. `jax.tree.map(lambda a: a[-1], posteriors)` is the last.
      counts: Shape (T, 4), as from `measure_stage`. The first stage has no reference, and one
        without a share has zeros. Under "betting" they are from `measure_values`.
      kl: KL(π_t‖π_{t−1}), rounded up. For a single network, the log-ratio that takes its place.
      bound: B_t, above the true error of a classifier drawn afresh from π_t for each example, or
        of the stage's single network.
      tightest: The lowest bound that the same confidence pays for. Under "split_kl" it has the best
        γ at every stage.
      info: The diagnostics of training, of shape (T, steps); NaN after a shorter stage's last step.
      order: The shuffle: stage t trained on the rows `order[ends[t - 1]:ends[t]]`.
      upper: `tightest` in the loss's own units, if it has a `clip_at`; else the same.
      excess_bound: E_t, above L(π_t) − γ·L(π_{t−1}). The first is B_1.
      n: n_t, the number of rows that evaluate the stage.
      networks: The parameters of each stage's single network, stacked; or None.
    """

    posteriors: Posterior
    counts: jax.Array
    kl: jax.Array
    bound: jax.Array
    tightest: jax.Array
    info: Info
    order: jax.Array
    upper: jax.Array
    excess_bound: jax.Array
    n: jax.Array
    networks: PyTree


class _StageNumbers(NamedTuple):
    """The numbers of a stage, which may be traced. With a first axis, those of all stages.

    Attributes:
      start: The first row of its chunk.
      stop: The first row after that.
      gamma: The γ of its bound.
      share: Its weight in δ and δ′. With 0 it is not measured.
      training_gamma: The γ of its objective.
      training_delta: The δ of its objective.
      kl_weight: The objective's factor on the KL.
    """

    start: Array
    stop: Array
    gamma: Array
    share: Array
    training_gamma: Array
    training_delta: Array
    kl_weight: Array


class _StageResult(NamedTuple):
    """What a stage gives, named as in `Recursion`. With a first axis, what all stages give.

    `network` and `log_ratio` are None unless a single network is certified.
    """

    posterior: Posterior
    prior: Posterior
    counts: jax.Array
    n: jax.Array
    info: Info
    network: PyTree
    log_ratio: jax.Array | None


def recursion(
    key: jax.Array,
    apply: Apply,
    prior: Posterior,
    x: PyTree,
    y: PyTree,
    *,
    ends: Sequence[int] | ArrayLike,
    optimizer: optax.GradientTransformation | Sequence[optax.GradientTransformation],
    steps: int | Sequence[int],
    batch_size: int | Sequence[int] = 256,
    kl_weight: ArrayLike | Sequence[float] = 1.0,
    parameterization: str | Parameterization | Sequence[str | Parameterization] = "relative",
    objective: Objective | Sequence[Objective | None] | None = None,
    excess: bool = False,
    gamma: ArrayLike | Sequence[float] = 0.5,
    delta: ArrayLike = 0.025,
    delta_mc: ArrayLike = 0.01,
    shares: ArrayLike | Sequence[float] | None = None,
    inequality: str | Callable = "split_kl",
    classifier: str = "randomized",
    draws: int | None = None,
    loss: PerExample = zero_one,
    clip_at: ArrayLike | None = None,
    block_bytes: int | None = None,
    axis_name: AxisName = None,
) -> Recursion:
    """Trains and certifies T stages, each from the posterior of the one before.

        B_1 = U(p₂),   B_t = E_t + γ·B_{t−1}

    All of `bound` and `tightest` hold together with probability 1 − δ − δ′, if the rows are
    independent draws from one distribution and all other arguments were chosen without them. To
    keep the best of c calls, or of a `vmap` over c settings or keys, divide δ and δ′ by c.

    The arguments from `optimizer` to `objective`, `gamma` and `shares` take one value for all
    stages, or a list with one for each. A call that traces to the same program as an earlier one
    is not compiled again.

    Like the other functions of the core, it refuses complex weights, masked arrays, numbers that
    overflow JAX's 32 bits, and shapes that would broadcast into something else. A `jit` of your own
    narrows its arguments before they can be checked. Under `jax.enable_x64(True)`, float64 weights
    are trained and certified in float64.

    Source: Wu et al., Recursive PAC-Bayes (2024), Theorem 5 and equation (3), which rest on the
    decomposition (2). Unequal shares, other inequalities and the single network go beyond it.

    Args:
      key: A JAX key. The shuffle and the noise of measuring also depend on a hash of `x` and `y`.
      apply: `apply(params, x)`, as for `train_stage`.
      prior: π_0.
      x: The inputs in any order: an array of shape (n, ...), or a PyTree of such arrays. They may
        be sharded on any mesh.
      y: Their labels, of shape (n,) for classes. For another loss they may be like `x`.
      ends: Where each stage's chunk of the shuffled rows ends; usually the last is n.
      optimizer: An optax optimizer, as for `init`. It starts afresh in each stage.
      steps: The steps of a stage.
      batch_size: The rows of a step.
      kl_weight: A factor on the KL in the objective.
      parameterization: See `init`.
      objective: See `train_stage`. By default, whole-number labels for which the model gives scores
        of classes are learnt as for the 0-1 loss. Any other loss, and one with a `clip_at`, is
        trained on as it is.
      excess: Whether stages train on the excess loss, as in the paper, and not on the plain loss,
        which is quicker. The bound is on the excess loss either way.
      gamma: γ in [0, 1]. That of the first stage is not used.
      delta: δ, the chance of an unlucky sample.
      delta_mc: δ′, the chance of unlucky draws of classifiers.
      shares: The stages' weights in δ and δ′; equal by default. A stage with the weight 0 is
        trained but not measured, and has the bound 1.
      inequality: The paper's "split_kl"; "bernstein"; "betting", which is tighter for a real-valued
        loss; or a function from a stage's four counts to its E_t. See `bounds.stage_bounds`.
      classifier: "randomized", or "single" to certify one network that is drawn from each
        posterior. A stage's reference is then the network of the stage before.
      draws: See `measure_stage`. By default 1, or 10 under "betting".
      loss: See `measure_stage`.
      clip_at: For a loss in units of its own: a larger value, or NaN, counts as this one. Choose
        it without the rows. `bound` and `tightest` are parts of it.
      block_bytes: See `measure_stage`.
      axis_name: Inside `shard_map`, the axes along which the rows are divided. With it all shards
        run one recursion together, and `ends` are positions in the whole. Without it each runs its
        own.
    """
    settings = read_settings(
        apply,
        prior,
        x,
        y,
        ends=ends,
        optimizer=optimizer,
        steps=steps,
        batch_size=batch_size,
        kl_weight=kl_weight,
        parameterization=parameterization,
        objective=objective,
        excess=excess,
        gamma=gamma,
        delta=delta,
        delta_mc=delta_mc,
        shares=shares,
        inequality=inequality,
        classifier=classifier,
        draws=draws,
        loss=loss,
        clip_at=clip_at,
        shard_count=Shards.from_axis_name(axis_name).count,
    )
    count = measuring.count_values if inequality == "betting" else measuring.count_errors
    measurement = measuring.Measurement(apply, settings.loss, count, settings.draws, block_bytes)
    stages, order = sharding.run_on_shards(
        compiling.Runs.OFTEN,
        functools.partial(_run_stages, settings, measurement),
        (keys.convert_to_threefry_key(key), settings.prior, _list_stage_numbers(settings)),
        (settings.x, settings.y),
        axis_name,
    )
    kl, found, upper = _certify_stage_results(settings, stages)
    return Recursion(
        posteriors=stages.posterior,
        counts=stages.counts,
        kl=kl,
        bound=found.bound,
        tightest=found.tightest,
        info=stages.info,
        order=order,
        upper=upper,
        excess_bound=found.excess_bound,
        n=stages.n,
        networks=stages.network,
    )


def _list_stage_numbers(settings: RecursionSettings) -> _StageNumbers:
    """The numbers of all stages, each field of shape (T,)."""
    xp = jnp if is_traced(settings.ends) else np
    return _StageNumbers(
        start=xp.pad(settings.ends[:-1], (1, 0)),
        stop=settings.ends,
        gamma=settings.stage_gammas,
        share=settings.shares,
        training_gamma=settings.training_gammas,
        training_delta=settings.training_deltas,
        kl_weight=settings.kl_weight,
    )


def _run_stages(
    settings: RecursionSettings,
    measurement: measuring.Measurement,
    shards: Shards,
    shared: tuple[jax.Array, Posterior, _StageNumbers],
    rows: tuple[PyTree, PyTree],
) -> tuple[_StageResult, jax.Array]:
    """Shuffles, trains and measures, on one shard. Gives all stages and the order of the rows."""
    key, first_prior, tasks = shared
    n = shards.count * sharding.count_rows(rows)
    data_key = shuffling.bind_key_to_rows(shards, key, rows)
    rows, order = shuffling.shuffle_rows(shards, data_key, rows)
    is_single = settings.classifier == "single"
    most_steps = max(program.steps for program in settings.programs)

    def run_stage(
        program: StageProgram, before: tuple, task: _StageNumbers
    ) -> tuple[tuple, _StageResult]:
        """Trains and measures one stage, as a step of `jax.lax.scan`.

        `before` and the first result are a posterior with its single network, or with None: those
        of the stage before, and those of this one.
        """
        prior, previous_network = before
        n_eval = n - jnp.asarray(task.start)
        goal = Goal(n_eval, program.steps, task.training_gamma, task.kl_weight, task.training_delta)
        posterior, info = training.train_on_shard(
            shards,
            key,
            measurement.apply,
            program,
            prior,
            rows,
            jnp.stack([task.start, task.stop]),
            goal,
            is_plain=not settings.excess,
        )
        network = None
        log_ratio = None
        sides = (posterior, prior)  # What is measured, and its reference.
        if is_single:
            network_key = keys.derive_labelled_keys(data_key, keys.KeyLabel.NETWORK, task.start)
            network, log_ratio = posterior.pure_sample_with_log_ratio(network_key, prior)  # type: ignore[attr-defined]
            sides = _make_point_mass(network), _make_point_mass(previous_network)
        first_counted = jnp.where(task.share == 0, n, task.start)
        counts = measuring.count_in_blocks(
            shards, data_key, measurement, *sides, rows, first_counted, task.gamma
        )
        info = Info(*(_pad_with_nan(curve, most_steps) for curve in info))
        stage = _StageResult(posterior, prior, counts, n_eval, info, network, log_ratio)
        return (posterior, network), stage

    # Stages in a row that are trained alike share one compiled loop.
    first_network = first_prior.mean if is_single else None
    carry = (first_prior, first_network)
    parts = []
    done = 0
    for program, alike in itertools.groupby(settings.programs):
        count = len(list(alike))
        own_tasks = _StageNumbers(*(column[done : done + count] for column in tasks))
        carry, part = jax.lax.scan(functools.partial(run_stage, program), carry, own_tasks)
        parts.append(part)
        done += count
    stages = jax.tree.map(lambda *arrays: jnp.concatenate(arrays), *parts)

    counts = stages.counts
    if measurement.count_block is measuring.count_errors:
        # B_1 is about the plain loss, so it does not matter where π_0 errs.
        counts = counts.at[0].set(jnp.pad(counts[0, :2] + counts[0, 2:], (0, 2)))
    is_split = inputs.are_in_order(jnp.pad(tasks.stop, (1, 0)), n)
    return stages._replace(counts=bounds.mark_invalid(counts, is_split)), order


def _make_point_mass(network: PyTree) -> Gaussian:
    """The distribution whose every draw is this network."""
    return Gaussian(network, jax.tree.map(lambda _: leaves.FROZEN_STD, network))


def _pad_with_nan(curve: jax.Array, length: int) -> jax.Array:
    return jnp.pad(curve, (0, length - len(curve)), constant_values=jnp.nan)


def _certify_stage_results(
    settings: RecursionSettings, stages: _StageResult
) -> tuple[jax.Array, bounds.StageBounds, jax.Array]:
    """Each stage's KL, its bounds, and the tightest in the loss's own units.

    The bounds are the E_t and B_t of Theorem 5 and equation (3). They are a program of their own,
    which runs once and so is compiled with little effort.
    """
    known_kl = stages.log_ratio
    if known_kl is None and not hasattr(settings.prior, "pure_kl"):
        known_kl = _compute_kl_on_host(settings.prior, stages.posterior)

    def account(
        stages: _StageResult, kl: jax.Array | None, budget: dict[str, Array]
    ) -> tuple[jax.Array, bounds.StageBounds, jax.Array]:
        """Computes any missing KL and then the bounds. `budget` holds γ, δ, δ′ and the shares."""
        if kl is None:
            # Never the KL of training, which a family may approximate.
            kl = jax.vmap(lambda own, prior: own.pure_kl(prior))(stages.posterior, stages.prior)
        found = bounds.stage_bounds(
            stages.counts,
            kl=kl,
            n=stages.n,
            inequality=settings.inequality,
            single=settings.classifier == "single",
            draws=settings.draws,
            **budget,
        )
        if settings.clip_at is None:
            return kl, found, found.tightest
        limit = jnp.asarray(settings.clip_at, found.tightest.dtype)
        return kl, found, round_up(found.tightest * limit)

    budget = {
        "gamma": settings.gamma,
        "delta": settings.delta,
        "delta_mc": settings.delta_mc,
        "shares": settings.shares,
    }
    return program_cache.run_as_one_program(compiling.Runs.ONCE, account, stages, known_kl, budget)


def _compute_kl_on_host(first_prior: Posterior, posteriors: Posterior) -> jax.Array:
    """Each stage's KL, rounded up to float32, for a family whose KL cannot be traced."""
    if is_traced(posteriors):
        raise RpbError(
            f"{type(posteriors).__name__} has no pure_kl(prior), and its kl is for the host: give "
            "it one that JAX can trace, or call recursion outside jit and vmap"
        )
    stacked, structure = jax.tree.flatten(posteriors)
    stages = [jax.tree.unflatten(structure, own) for own in zip(*stacked, strict=True)]
    chain = [first_prior, *stages]
    kl = np.array([own.kl(prior) for prior, own in itertools.pairwise(chain)], np.float32)
    return jnp.asarray(np.nextafter(kl, np.float32(np.inf)))
