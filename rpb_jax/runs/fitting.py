"""Trains the stages of a plan, one after another."""

import dataclasses
import hashlib
import math
from typing import NamedTuple

import jax
import numpy as np

from rpb_jax.backend.devices import Devices, Feed
from rpb_jax.backend.keys import Purpose, derive
from rpb_jax.certificates.plan import Plan, PriorGrid
from rpb_jax.data import Sample
from rpb_jax.errors import RpbError
from rpb_jax.networks.network import Network
from rpb_jax.posteriors.gaussian import Gaussian, kl_divergence
from rpb_jax.posteriors.parameterizations import best_prior_variance
from rpb_jax.runs.journal import Journal
from rpb_jax.training.loop import DivergedError, train_stage
from rpb_jax.training.losses import ZERO_ONE, Loss
from rpb_jax.training.recipe import Recipe
from rpb_jax.training.step import Goal, Trainer

REFERENCE = "reference"
# A KL of one nat for each example is vacuous already; this much is a runaway optimizer.
_RUNAWAY_KL_PER_EXAMPLE = 1000


class Posteriors(NamedTuple):
    """What `fit` returns.

    Attributes:
      stages: π_0 … π_T.
      reference: The deterministic reference h*, if the plan has one.
      provenance: A hash of the data, their order, the chunks and any prior grid. `measure`
        refuses any others, which could evaluate a stage on what its prior has seen.
    """

    stages: tuple[Gaussian, ...]
    reference: Gaussian | None
    provenance: str


def fit(
    key: jax.Array,
    plan: Plan,
    network: Network,
    sample: Sample,
    recipe: Recipe,
    *,
    loss: Loss = ZERO_ONE,
) -> Posteriors:
    """Trains π_1 … π_T, each from the one before it and on its own and earlier chunks alone."""
    check_sample(plan, sample)
    feed = Feed(sample.train, Devices.all())
    return fit_with(key, plan, Trainer(network, recipe, loss), sample, feed, Journal())


def fit_with(
    key: jax.Array, plan: Plan, trainer: Trainer, sample: Sample, feed: Feed, journal: Journal
) -> Posteriors:
    """`fit`, with the data in place and a journal to resume from."""
    network, recipe = trainer.network, trainer.recipe
    stages = [recipe.first_prior(network)]
    reference = None
    if (span := plan.reference_train) is not None:
        start = network.restarted(derive(key, Purpose.INITIALISE, 1))
        task = _Task(REFERENCE, "the reference", range(span.start, span.stop), "point")
        goal = Goal(len(span), task.steps(recipe))
        reference = _train(
            key, 0, task, trainer, Gaussian.around(start, 0), goal, None, feed, journal
        )

    for t, stage in enumerate(plan.stages, 1):
        prior, task = stages[-1], _task_of(plan, t, recipe)
        compared_with = None
        if stage.gamma > 0 and recipe.excess != "never" and task.kind != "point":
            first = prior if recipe.excess == "always" else None
            choices = {"none": first, "previous": prior, "deterministic": reference}
            compared_with = choices[stage.reference]
        goal = Goal(
            n_eval=len(stage.evaluate or stage.train),
            steps=task.steps(recipe),
            gamma=0.0 if compared_with is None else stage.gamma,
            kl_weight=recipe.kl_weight * recipe.kl_discount ** (len(plan.stages) - t),
            delta=plan.ledger.delta,
        )
        posterior = _train(key, t, task, trainer, prior, goal, compared_with, feed, journal)
        if task.kind == "posterior":
            check_kl_is_sane(t, posterior, prior, goal)
        stages.append(posterior)

    if plan.prior_grid is not None:
        stages[0] = _prior_from_grid(plan.prior_grid, stages[0], stages[1])
    return Posteriors(tuple(stages), reference, provenance(plan, sample.fingerprint, sample.seed))


def training_work(plan: Plan, recipe: Recipe) -> int:
    """The examples that all steps of training go through."""
    steps = sum(_task_of(plan, t + 1, recipe).steps(recipe) for t in range(len(plan.stages)))
    if plan.reference_train is not None:
        steps += recipe.steps(len(plan.reference_train), point=True)
    return recipe.batch_size * steps


def stage_name(t: int) -> str:
    """The name of π_t in a journal and in a run directory."""
    return f"stage_{t}"


def provenance(plan: Plan, fingerprint: str, seed: int) -> str:
    """See `Posteriors`."""
    seen = [stage.train.stop for stage in plan.stages]
    seen += [plan.reference_train.stop] if plan.reference_train else []
    grid = [] if plan.prior_grid is None else map(float, dataclasses.astuple(plan.prior_grid))
    return hashlib.sha256(
        " ".join(map(str, [fingerprint, seed, *seen, *grid])).encode()
    ).hexdigest()


def check_sample(plan: Plan, sample: Sample) -> None:
    """Refuses a plan that was made for other data."""
    if plan.n != len(sample.train):
        raise RpbError(f"the plan is for {plan.n} examples, but there are {len(sample.train)}")
    if plan.n_reserved < sample.n_reserved:
        raise RpbError(
            f"preprocessing was fitted on {sample.n_reserved} examples, but the plan keeps only "
            f"{plan.n_reserved} out of evaluation: pass n_reserved=sample.n_reserved"
        )


def check_kl_is_sane(t: int, posterior: Gaussian, prior: Gaussian, goal: Goal) -> None:
    """Counts a runaway that stayed finite as divergence too."""
    if not kl_divergence(posterior, prior) < _RUNAWAY_KL_PER_EXAMPLE * max(goal.n_eval, 1000):
        raise DivergedError(f"training diverged in stage {t}: lower the learning rate")


def grid_std(grid: PriorGrid, index: int) -> float:
    """The standard deviation at index j of the grid."""
    return math.sqrt(grid.largest * math.exp(-index / grid.resolution))


def nearest_grid_index(grid: PriorGrid, variance: float) -> int:
    """The index j whose variance is closest."""
    return max(1, round(grid.resolution * math.log(grid.largest / variance)))


def _prior_from_grid(grid: PriorGrid, prior: Gaussian, posterior: Gaussian) -> Gaussian:
    # π_1 depends on the first chunk alone, and so does this choice.
    index = nearest_grid_index(grid, float(best_prior_variance(posterior, prior.mean)))
    return Gaussian.around(prior.mean, grid_std(grid, index))


class _Task(NamedTuple):
    name: str
    title: str
    positions: range
    kind: str
    keeps_prior_std: bool = False

    def steps(self, recipe: Recipe) -> int:
        return recipe.steps(len(self.positions), point=self.kind == "point")


def _task_of(plan: Plan, t: int, recipe: Recipe) -> _Task:
    stage = plan.stages[t - 1]
    positions = range(0 if recipe.revisit else stage.train.start, stage.train.stop)
    task = _Task(stage_name(t), f"stage {t}/{len(plan.stages)}", positions, "posterior")
    if stage.deterministic:
        return task._replace(kind="point")
    if t == 1 and recipe.warm_start and stage.evaluate is None:
        return task._replace(kind="point", keeps_prior_std=True)
    if t == 1 and plan.prior_grid is not None:
        return task._replace(kind="posterior_and_prior_std")
    return task


def _train(
    key: jax.Array,
    t: int,
    task: _Task,
    trainer: Trainer,
    prior: Gaussian,
    goal: Goal,
    reference: Gaussian | None,
    feed: Feed,
    journal: Journal,
) -> Gaussian:
    batch_size = trainer.recipe.batch_size

    def observe(carry: object, step: int) -> None:
        journal.checkpoint(task.name, carry)
        journal.report(f"training {task.title}", step * batch_size)

    posterior = journal.finished(task.name, prior)
    if posterior is None:
        posterior, carry = train_stage(
            derive(key, Purpose.TRAIN, t),
            dataclasses.replace(trainer, kind=task.kind),  # type: ignore[arg-type]
            prior,
            feed,
            task.positions,
            goal,
            reference=reference,
            restore=lambda start: journal.restore(task.name, start),
            observe=observe,
        )
        if task.keeps_prior_std:
            posterior = Gaussian(posterior.mean, prior.std)
        journal.keep(task.name, posterior, carry.curves())
    journal.count(goal.steps * batch_size)
    return jax.tree.map(np.asarray, posterior)
