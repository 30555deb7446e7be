"""Trains the stages of a plan, one after another."""

import contextlib
import dataclasses
from collections.abc import Sequence

import jax

from rpb_jax.arguments import check_instance
from rpb_jax.backend.devices import Devices
from rpb_jax.backend.feed import Feed
from rpb_jax.backend.processes import without_users_mesh
from rpb_jax.certificates.plan import Plan, Span
from rpb_jax.data import Sample
from rpb_jax.engine import stages, undefined
from rpb_jax.engine.journal import Journal, WorkLog
from rpb_jax.engine.preparing import check_statistics
from rpb_jax.engine.provenance import Origin, Posteriors, fitted
from rpb_jax.errors import RpbError
from rpb_jax.keys import Purpose, derive, private_key
from rpb_jax.networks import Network
from rpb_jax.posteriors import Gaussian, Posterior
from rpb_jax.training import GradientLearner, Learner, Loss, Recipe, StageTask, prior_grid
from rpb_jax.training.batch_statistics import FITTED_ON
from rpb_jax.training.learner import Assignment
from rpb_jax.training.loop import DivergedError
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
    return Fitting(key, plan, network, sample, recipe, loss, journal or Journal()).finish()


class Fitting:
    """One run's training under way. The arguments are those of `fit`.

    Attributes:
      feed: The rows on the devices. They take at most `memory_part` of the room for data.
    """

    def __init__(
        self,
        key: jax.Array,
        plan: Plan,
        network: Network,
        sample: Sample,
        learner: Recipe | Learner,
        loss: Loss,
        journal: Journal,
        memory_part: float = 1,
    ) -> None:
        check_sample(plan, network, sample, loss)
        if not isinstance(learner, Learner):
            check_instance("recipe", learner, Recipe)
            network = network.pinned()
            learner = GradientLearner(
                network, learner, loss.for_labels(sample.encoder.label_shape).pinned(network)
            )
        self.feed = Feed(sample.rows, Devices.all(), part=memory_part)
        self._key, self._plan = private_key(key, sample.format), plan
        self._network, self._sample, self._learner = network, sample, learner
        self._journal, self._tasks = journal, _tasks(plan, sample)
        first = stages.first_prior(self._key, learner)
        if (kept := journal.finished(stage_name(0), first)) is None:
            journal.keep(stage_name(0), first, ())
        self._posteriors = [first if kept is None else kept]
        self._reference: Posterior | None = None

    def next_stage(self) -> Assignment | None:
        """The first stage that the journal does not have yet, if any. `train` or `keep` follows."""
        while self._tasks:
            task, prior = self._tasks[0], self._posteriors[-1]
            title = f"stage {task.number}/{len(self._plan.stages)}"
            if task.number == 0:
                start = self._network.restarted(derive(self._key, Purpose.INITIALISE, 1))
                title, prior = "the reference", Gaussian.around(start, 0)
            else:
                options = {"none": None, "previous": prior, "deterministic": self._reference}
                compared_with = options[self._plan.stages[task.number - 1].reference]
                task = dataclasses.replace(task, reference=compared_with)
            work = _work(self._learner, task)
            log = self._journal.begin(_name(task), f"training {title}", work, task.number)
            like = Gaussian.around(prior.mean, 0) if task.deterministic else prior
            if (finished := self._journal.finished(_name(task), like)) is None:
                task = dataclasses.replace(task, log=log)
                return Assignment(self._learner, self._key, prior, self.feed, task)
            self._go_on(finished)
        return None

    def train(self, stage: Assignment) -> None:
        """Trains the stage, and keeps it."""
        try:
            with undefined.as_cause(self._network, self._sample.rows):
                self.keep(stage, stages.train_stage(stage))
        except DivergedError:
            self._journal.discard()
            raise

    def keep(self, stage: Assignment, posterior: Posterior) -> None:
        """Takes the stage's result."""
        assert isinstance(stage.task.log, WorkLog)
        self._journal.keep(_name(stage.task), posterior, stage.task.log.curve)
        self._go_on(posterior)

    def finish(self) -> Posteriors:
        """Trains the stages that are left."""
        while stage := self.next_stage():
            self.train(stage)
        plan, posteriors = self._plan, list(self._posteriors)
        if plan.prior_grid is not None:
            posteriors[0] = prior_grid.best_prior(plan.prior_grid, *posteriors[:2])
        is_own = type(self._learner) is not GradientLearner
        origin = Origin.of(self._sample)
        return fitted(plan, origin, posteriors, self._reference, own_learner=is_own)

    def _go_on(self, posterior: Posterior) -> None:
        if self._tasks.pop(0).number == 0:
            self._reference = posterior
        else:
            self._posteriors.append(posterior)


def train_side_by_side(fittings: Sequence[Fitting]) -> None:
    """Trains the runs' first stages together, then their second stages, and so on."""
    while pending := {each: stage for each in fittings if (stage := each.next_stage())}:
        together = {each: s for each, s in pending.items() if type(s.learner) is GradientLearner}
        results = {}
        # If one diverges they go in turn, which finds out which it is, and why.
        with contextlib.suppress(DivergedError):
            posteriors = stages.train_side_by_side(list(together.values()))
            results = dict(zip(together, posteriors, strict=True))
        for each, stage in pending.items():
            if each in results:
                each.keep(stage, results[each])
            else:
                each.train(stage)


def check_sample(plan: Plan, network: Network, sample: Sample, loss: Loss) -> None:
    """Refuses arguments of the wrong kind, and a plan that was made for other data."""
    for value, kind in ((plan, Plan), (network, Network), (sample, Sample), (loss, Loss)):
        check_instance(kind.__name__.lower(), value, kind)
    if plan.n != len(sample.train):
        raise RpbError(f"the plan is for {plan.n} examples, but there are {len(sample.train)}")
    if plan.n_reserved < sample.n_reserved:
        raise RpbError(
            f"preprocessing was fitted on {sample.n_reserved} examples, but the plan keeps only "
            f"{plan.n_reserved} out of evaluation: pass n_reserved=sample.n_reserved"
        )
    check_statistics(plan, network, sample)
    if plan.untouched and plan.untouched.start < (seen := seen_by_model(plan, network, sample)):
        raise RpbError(
            f"the untouched model would be tested from example {plan.untouched.start} on, but its "
            f"scaling, statistics or offsets may have seen the first {seen}"
        )


def seen_by_model(plan: Plan, network: Network, sample: Sample) -> int:
    """How many first examples the network and its encoder may depend on before any training."""
    is_as_given = network.brings_weights and not network.frozen.keys() & {"offsets", FITTED_ON}
    return sample.n_reserved if is_as_given else plan.n_reserved


def training_work(plan: Plan, sample: Sample, learner: Learner) -> float:
    """The examples that all steps of training go through."""
    return sum(_work(learner, task) for task in _tasks(plan, sample))


def stage_name(t: int) -> str:
    """The name of π_t in a journal and in a directory."""
    return f"stage_{t}"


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
