"""Trains the stages of a plan, one after another."""

import dataclasses
from collections.abc import Iterator

import jax

from rpb_jax.backend.device_examples import DeviceExamples
from rpb_jax.backend.processes import suspend_users_mesh
from rpb_jax.base.arguments import check_instance
from rpb_jax.certificates.plan import Plan, Span
from rpb_jax.data import Sample
from rpb_jax.engine import provenance, stages
from rpb_jax.engine.preparing import check_sample
from rpb_jax.engine.provenance import Origin, Posteriors, Trainer
from rpb_jax.engine.workspace import REFERENCE, PartLog, Workspace, name_stage
from rpb_jax.networks.network import Network
from rpb_jax.posteriors.gaussian import Gaussian
from rpb_jax.posteriors.protocol import Posterior
from rpb_jax.randomness.keys import Purpose, derive_key, derive_private_key
from rpb_jax.training import prior_grid
from rpb_jax.training.divergence import DivergedError
from rpb_jax.training.gradient_learner import GradientLearner
from rpb_jax.training.learner import Learner, StageTask
from rpb_jax.training.losses import ZERO_ONE, Loss
from rpb_jax.training.recipe import Recipe
from rpb_jax.training.recursion_learner import RecursionLearner

# A guess at the passes over a chunk, for a learner that does not say how much work it does.
_PASSES = 10
_TRAINERS = {GradientLearner: Trainer.BUILT_IN, RecursionLearner: Trainer.RECURSION}


@suspend_users_mesh()
def fit(
    key: jax.Array,
    plan: Plan,
    network: Network,
    sample: Sample,
    recipe: Recipe | Learner,
    *,
    loss: Loss = ZERO_ONE,
    workspace: Workspace | None = None,
    rows: DeviceExamples | None = None,
) -> Posteriors:
    """Trains π_1 … π_T, each from the one before it and on its own and earlier chunks alone.

    Args:
      key: A JAX key.
      plan: Says which examples each stage may see.
      network: From `networks.build_network`.
      sample: From `data.prepare`.
      recipe: A `Recipe` for the built-in learner, or a `Learner` of your own.
      loss: The loss that will be certified.
      workspace: Where `train` hears of progress, and keeps and finds finished stages.
      rows: `sample.rows` on the devices, if the caller has them there already.

    Returns:
      The first prior, the posteriors and any deterministic reference, for `measure`. They record
      the plan and the data that they were trained on.

    Raises:
      DivergedError: A stage's weights are not finite, or absurdly far from its prior.
    """
    check_sample(plan, network, sample, loss)
    learner: Learner
    if isinstance(recipe, Learner):
        learner = recipe
    else:
        check_instance("recipe", recipe, Recipe)
        network = network.pinned()
        loss = loss.for_labels(sample.encoder.label_shape).pinned(network)
        learner = GradientLearner(network, recipe, loss)
    workspace = workspace or Workspace()
    rows = rows or DeviceExamples(sample.rows)
    try:
        for prior, task in iterate_stages_left(key, plan, network, sample, learner, workspace):
            posterior = stages.learn(learner, derive_private_key(key), prior, rows, task)
            keep_stage(workspace, task, posterior)
    except DivergedError:
        workspace.delete_run()
        raise
    trained = [workspace.posteriors[name_stage(t)] for t in range(len(plan.stages) + 1)]
    if plan.prior_grid is not None:
        trained[0] = prior_grid.choose_grid_prior(plan.prior_grid, trained[0], trained[1])
    return provenance.record_training(
        trained,
        workspace.posteriors.get(REFERENCE),
        trainer=_TRAINERS.get(type(learner), Trainer.OWN_LEARNER),
        plan=plan,
        origin=Origin.of(sample),
        n_reserved=sample.n_reserved,
    )


def iterate_stages_left(
    key: jax.Array,
    plan: Plan,
    network: Network,
    sample: Sample,
    learner: Learner,
    workspace: Workspace,
) -> Iterator[tuple[Posterior, StageTask]]:
    """Yields the prior and the task of each stage that the workspace lacks, in order.

    The caller must hand each result to `keep_stage` before it asks for the next stage.
    """
    if name_stage(0) not in workspace.posteriors:
        workspace.keep(name_stage(0), stages.make_first_prior(key, learner))
    for task in _list_stage_tasks(plan, sample):
        t = task.number
        is_reference = t == 0
        name = _name_task(task)
        if plan.method == "holdout":
            title = "the network"
        elif is_reference:
            title = "the reference"
        else:
            title = f"stage {t}/{len(plan.stages)}"
        # A finished stage is announced too, so that its work counts as done.
        log = workspace.start_part(
            name, f"training {title}", _estimate_stage_work(learner, task), t
        )
        if name in workspace.posteriors:
            continue
        prior: Posterior
        if is_reference:
            start = network.restarted(
                derive_key(derive_private_key(key), Purpose.INITIALISE, stage=1)
            )
            prior = Gaussian.around(start, std=0)
            reference = None
        else:
            prior = workspace.posteriors[name_stage(t - 1)]
            references = {"previous": prior, "deterministic": workspace.posteriors.get(REFERENCE)}
            reference = references.get(plan.stages[t - 1].reference)
        yield prior, dataclasses.replace(task, reference=reference, log=log)


def keep_stage(workspace: Workspace, task: StageTask, posterior: Posterior) -> None:
    """Hands a trained stage of `iterate_stages_left` to the workspace, with its curve."""
    assert isinstance(task.log, PartLog)
    workspace.keep(_name_task(task), posterior, task.log.curve)


def estimate_training_work(plan: Plan, sample: Sample, learner: Learner) -> float:
    """The examples that all steps of training go through."""
    return sum(_estimate_stage_work(learner, task) for task in _list_stage_tasks(plan, sample))


def _name_task(task: StageTask) -> str:
    """The name under which the workspace keeps the task's result."""
    return name_stage(task.number) if task.number else REFERENCE


def _list_stage_tasks(plan: Plan, sample: Sample) -> list[StageTask]:
    """The plan's stages and any deterministic reference, in the order in which they are trained."""

    def find_rows(span: Span) -> range:
        """The rows of a plan's span, which counts examples or else groups of several rows."""
        return range(sample.rows_before(span.start), sample.rows_before(span.stop))

    tasks = [
        StageTask(
            number=t,
            chunk=find_rows(stage.train),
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
    span = plan.reference_train
    if span is not None:
        # As late as possible: a learner with a memory must not carry these rows to earlier stages.
        users = [i for i, stage in enumerate(plan.stages) if stage.reference == "deterministic"]
        task = StageTask(number=0, chunk=find_rows(span), n_eval=len(span), deterministic=True)
        tasks.insert(min(users, default=len(tasks)), task)
    return tasks


def _estimate_stage_work(learner: Learner, task: StageTask) -> float:
    """The examples that the stage's steps go through."""
    if hasattr(learner, "work"):
        return learner.work(task)
    return _PASSES * len(task.chunk)
