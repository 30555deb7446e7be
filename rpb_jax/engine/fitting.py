"""Trains the stages of a plan, one after another."""

import dataclasses

import jax

from rpb_jax.arguments import check_instance
from rpb_jax.backend import noise
from rpb_jax.backend.keys import Purpose, derive, private_key
from rpb_jax.backend.processes import without_users_mesh
from rpb_jax.certificates.plan import Plan, Span
from rpb_jax.data import Sample
from rpb_jax.engine import prior_grid, stages, undefined
from rpb_jax.engine.feeds import check_sample, feed_of
from rpb_jax.engine.journal import Journal
from rpb_jax.engine.provenance import Origin, Posteriors, fitted
from rpb_jax.networks import Network
from rpb_jax.posteriors import Gaussian, Posterior
from rpb_jax.training import GradientLearner, Learner, Loss, Recipe, StageTask
from rpb_jax.training.losses import ZERO_ONE

REFERENCE = "reference"
# A guess for a learner that does not say how much work it does.
_PASSES = 10


@without_users_mesh()
def fit(
    key: jax.Array,
    plan: Plan,
    network: Network,
    sample: Sample,
    recipe: Recipe | Learner,
    *,
    loss: Loss = ZERO_ONE,
    journal: Journal | None = None,
) -> Posteriors:
    """Trains π_1 … π_T, each from the one before it and on its own and earlier chunks alone.

    Args:
      key: A JAX key.
      plan: Says which examples each stage may see.
      network: From `networks.build_network`.
      sample: From `data.prepare`.
      recipe: A `Recipe` for the stock learner, or a `Learner` of your own.
      loss: The loss that will be certified.
      journal: Where `train` hears of progress, and keeps and finds finished stages.
    """
    check_sample(plan, network, sample, loss)
    key, journal = private_key(key, sample.format_version), journal or Journal()
    learner = recipe
    if not isinstance(learner, Learner):
        check_instance("recipe", learner, Recipe)
        network = network.pinned()
        learner = GradientLearner(network, learner, loss.pinned(network))

    def trained(task: StageTask, prior: Posterior) -> Posterior:
        name = stage_name(task.number) if task.number else REFERENCE
        title = f"stage {task.number}/{len(plan.stages)}" if task.number else "the reference"
        log = journal.begin(name, f"training {title}", _work(learner, task), task.number)
        like = Gaussian.around(prior.mean, 0) if task.deterministic else prior
        if (posterior := journal.finished(name, like)) is None:
            feed, task = feed_of(sample.rows), dataclasses.replace(task, log=log)
            with (
                noise.training_as_in(sample.format_version),
                undefined.as_cause(network, sample.rows),
            ):
                posterior = stages.train_stage(key, learner, prior, feed, task)
            journal.keep(name, posterior, log.curve)
        return posterior

    first = stages.first_prior(key, learner)
    if (kept := journal.finished(stage_name(0), first)) is None:
        journal.keep(stage_name(0), first, ())
    posteriors, reference = [first if kept is None else kept], None
    for task in _tasks(plan, sample):
        if task.number == 0:
            start = network.restarted(derive(key, Purpose.INITIALISE, 1))
            reference = trained(task, Gaussian.around(start, 0))
            continue
        options = {"none": None, "previous": posteriors[-1], "deterministic": reference}
        compared_with = options[plan.stages[task.number - 1].reference]
        task = dataclasses.replace(task, reference=compared_with)
        posteriors.append(trained(task, posteriors[-1]))
    if plan.prior_grid is not None:
        posteriors[0] = prior_grid.best_prior(plan.prior_grid, *posteriors[:2])
    is_own = type(learner) is not GradientLearner
    return fitted(plan, Origin.of(sample), posteriors, reference, own_learner=is_own)


def training_work(plan: Plan, sample: Sample, learner: Learner) -> float:
    """The examples that all steps of training go through."""
    return sum(_work(learner, task) for task in _tasks(plan, sample))


def stage_name(t: int) -> str:
    """The name of π_t in a journal and in a directory."""
    return f"stage_{t}"


def _tasks(plan: Plan, sample: Sample) -> list[StageTask]:
    def rows(span: Span) -> range:
        return range(sample.rows_before(span.start), sample.rows_before(span.stop))

    tasks = [
        StageTask(
            number=t,
            chunk=rows(stage.train),
            n_eval=len(stage.evaluate or stage.train),
            has_bound=stage.evaluate is not None,
            deterministic=stage.deterministic,
            stages_left=len(plan.stages) - t,
            gamma=stage.gamma,
            delta=plan.ledger.delta,
            prior_grid=plan.prior_grid if t == 1 else None,
        )
        for t, stage in enumerate(plan.stages, 1)
    ]
    if (span := plan.reference_train) is not None:
        # As late as possible: a learner with a memory must not carry these rows to earlier stages.
        users = [i for i, stage in enumerate(plan.stages) if stage.reference == "deterministic"]
        task = StageTask(number=0, chunk=rows(span), n_eval=len(span), deterministic=True)
        tasks.insert(min(users, default=len(tasks)), task)
    return tasks


def _work(learner: Learner, task: StageTask) -> float:
    if hasattr(learner, "work"):
        return learner.work(task)
    return _PASSES * len(task.chunk)
