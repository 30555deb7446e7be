"""Trains the stages of a plan, one after another."""

import dataclasses
from collections.abc import Iterator

import jax

from rpb_jax.backend.device_examples import DeviceExamples
from rpb_jax.backend.processes import without_users_mesh
from rpb_jax.base.arguments import check_instance
from rpb_jax.certificates.plan import Plan, Span
from rpb_jax.data import Sample
from rpb_jax.engine import provenance, stages
from rpb_jax.engine.preparing import check_sample
from rpb_jax.engine.provenance import Origin, Posteriors, Trainer
from rpb_jax.engine.workspace import REFERENCE, PartLog, Workspace, stage_name
from rpb_jax.networks.network import Network
from rpb_jax.posteriors.gaussian import Gaussian
from rpb_jax.posteriors.protocol import Posterior
from rpb_jax.randomness.keys import Purpose, derive, private_key
from rpb_jax.training import prior_grid
from rpb_jax.training.gradient_learner import GradientLearner
from rpb_jax.training.learner import Learner, StageTask
from rpb_jax.training.loop import DivergedError
from rpb_jax.training.losses import ZERO_ONE, Loss
from rpb_jax.training.recipe import Recipe
from rpb_jax.training.recursion_learner import RecursionLearner

# A guess for a learner that does not say how much work it does.
_PASSES = 10
_TRAINERS = {GradientLearner: Trainer.BUILT_IN, RecursionLearner: Trainer.RECURSION}


@without_users_mesh()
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
    """
    check_sample(plan, network, sample, loss)
    if not isinstance(learner := recipe, Learner):
        check_instance("recipe", learner, Recipe)
        network, loss = network.pinned(), loss.for_labels(sample.encoder.label_shape)
        learner = GradientLearner(network, learner, loss.pinned(network))
    workspace, rows = workspace or Workspace(), rows or DeviceExamples(sample.rows)
    try:
        for prior, task in stages_left(key, plan, network, sample, learner, workspace):
            keep(workspace, task, stages.learn(learner, private_key(key), prior, rows, task))
    except DivergedError:
        workspace.delete_run()
        raise
    trained = [workspace.posteriors[stage_name(t)] for t in range(len(plan.stages) + 1)]
    if plan.prior_grid is not None:
        trained[0] = prior_grid.best_prior(plan.prior_grid, *trained[:2])
    return provenance.record_training(
        trained,
        workspace.posteriors.get(REFERENCE),
        trainer=_TRAINERS.get(type(learner), Trainer.OWN_LEARNER),
        plan=plan,
        origin=Origin.of(sample),
        n_reserved=sample.n_reserved,
    )


def stages_left(
    key: jax.Array,
    plan: Plan,
    network: Network,
    sample: Sample,
    learner: Learner,
    workspace: Workspace,
) -> Iterator[tuple[Posterior, StageTask]]:
    """The prior and task of each stage that the workspace lacks. `keep` each before the next."""
    if stage_name(0) not in workspace.posteriors:
        workspace.keep(stage_name(0), stages.first_prior(key, learner))
    for task in _tasks(plan, sample):
        t, name = task.number, _name(task)
        title = f"stage {t}/{len(plan.stages)}" if t else "the reference"
        own_log = workspace.part(name, f"training {title}", _work(learner, task), t)
        if name in workspace.posteriors:
            continue
        if t:
            prior = workspace.posteriors[stage_name(t - 1)]
            references = {"previous": prior, "deterministic": workspace.posteriors.get(REFERENCE)}
            reference = references.get(plan.stages[t - 1].reference)
        else:
            start = network.restarted(derive(private_key(key), Purpose.INITIALISE, 1))
            prior, reference = Gaussian.around(start, 0), None
        yield prior, dataclasses.replace(task, reference=reference, log=own_log)


def keep(workspace: Workspace, task: StageTask, posterior: Posterior) -> None:
    """Hands the result of one of `stages_left` to the workspace."""
    assert isinstance(task.log, PartLog)
    workspace.keep(_name(task), posterior, task.log.curve)


def training_work(plan: Plan, sample: Sample, learner: Learner) -> float:
    """The examples that all steps of training go through."""
    return sum(_work(learner, task) for task in _tasks(plan, sample))


def _name(task: StageTask) -> str:
    return stage_name(task.number) if task.number else REFERENCE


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
