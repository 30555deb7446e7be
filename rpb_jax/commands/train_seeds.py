"""One experiment under several seeds: to see how much it varies, or to keep the best run."""

import contextlib
import dataclasses
import os
import statistics
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Unpack

import jax

from rpb_jax.backend import processes
from rpb_jax.backend.device_examples import DeviceExamples
from rpb_jax.base.arguments import check_instance, convert_argument
from rpb_jax.base.errors import RpbError
from rpb_jax.certificates.base_certificate import state_met_target, state_missed_aims
from rpb_jax.certificates.ledger import DELTA, DELTA_MC, compute_joint_confidence, divide_among_runs
from rpb_jax.certificates.wording import get_terms
from rpb_jax.commands.train import complete_run, make_store
from rpb_jax.data.messages import itemize
from rpb_jax.engine import inputs
from rpb_jax.engine.config import RunConfig, normalize_settings
from rpb_jax.engine.inputs import Given
from rpb_jax.engine.keywords import DataLike, ModelLike, TrainKeywords
from rpb_jax.engine.setup import Setup, set_up
from rpb_jax.engine.side_by_side import train_side_by_side
from rpb_jax.engine.workspace import Progress
from rpb_jax.run import Run
from rpb_jax.store.directory import Directory
from rpb_jax.store.run_stores import RunStore
from rpb_jax.store.targets import find_run_target


@dataclasses.dataclass(frozen=True)
class SeededRuns:
    """What `train_seeds` returns.

    Attributes:
      runs: The runs by seed.
      confidence: The probability with which all their certificates hold together, if δ was divided
        among them. With None, each holds on its own and the lowest is no certificate.
    """

    runs: dict[int, Run]
    confidence: float | None

    @property
    def mean(self) -> float:
        """The mean of the certified errors."""
        return statistics.fmean(self._bounds)

    @property
    def deviation(self) -> float:
        """The sample standard deviation of the certified errors."""
        return statistics.stdev(self._bounds)

    @property
    def best_seed(self) -> int:
        """The seed whose run has the lowest certified error. It is refused without `keep_best`."""
        if self.confidence is None:
            raise RpbError("picking the best seed voids its certificate: pass keep_best=True")
        return min(self.runs, key=lambda seed: self.runs[seed].certificate.tightest)

    def __str__(self) -> str:
        """Each seed's bound, their mean, and the best run's guarantee if that may be used."""
        first_run = next(iter(self.runs.values()))
        terms = get_terms(first_run.certificate)
        lines = []
        for seed, run in self.runs.items():
            lines.append(f"seed {seed}: {terms.format_bound(run.certificate.tightest)}")
            lines += [str(alarm) for alarm in run.certificate.alarms]
            target = find_run_target(run.manifest, run.certificate.classes)
            lines += state_met_target(run.certificate, target)
            lines += state_missed_aims(run.certificate)
        mean = terms.format_mean(self.mean)
        deviation = terms.format_mean(self.deviation)
        spread = f"The mean is {mean}, with a standard deviation of {deviation}."
        if self.confidence is None:
            caution = "Each bound holds on its own; to use the lowest, train with --keep_best."
            return "\n".join([*lines, caution, spread])
        best = self.runs[self.best_seed].certificate
        # A stored run may state only the confidence that it has on its own.
        guarantee = dataclasses.replace(best, confidence=self.confidence).guarantee()
        return "\n".join(
            [
                *lines,
                spread,
                f"The best is seed {self.best_seed}.",
                guarantee,
                *state_missed_aims(best),
            ]
        )

    @property
    def _bounds(self) -> list[float]:
        return [run.certificate.tightest for run in self.runs.values()]


class _OpenRun(NamedTuple):
    """One seed's run, with its store open and its rows ready for the devices."""

    setup: Setup
    store: RunStore
    rows: DeviceExamples


@processes.suspend_users_mesh()
def train_seeds(
    data: DataLike = "mnist_sample",
    model: ModelLike | None = None,
    *,
    seeds: Sequence[int],
    keep_best: bool = False,
    side_by_side: bool | None = None,
    workdir: str | os.PathLike[str] | None = None,
    progress: Callable[[Progress], None] | None = None,
    **settings: Unpack[TrainKeywords],
) -> SeededRuns:
    """Calls `train` for each seed. The data are read once.

    Args:
      data: As for `train`.
      model: As for `train`.
      seeds: Two or more seeds, all fixed before any result is seen.
      keep_best: Divides δ and δ′ equally among the runs, so that you may use the best of them.
        Each certificate states the confidence with which all of them hold.
      side_by_side: Whether the runs take their training steps together, as one vmapped program,
        or else run in turn. By default they do on a single accelerator, which one small network
        cannot fill. The results differ by rounding alone, which training may amplify. Runs whose
        shapes differ, and learners of your own, go in turn even so.
      workdir: Stores each run in a folder `seed_<seed>` in here.
      progress: As for `train`. Of runs that go side by side, the first reports for all.
      **settings: As for `train`, but for `seed`.
    """
    seeds = convert_argument("seeds", seeds, tuple[int, ...])
    arguments = normalize_settings(settings)
    if len(seeds) < 2 or len(set(seeds)) < len(seeds) or "seed" in arguments:
        raise RpbError(
            f"seeds takes the place of seed, and lists two or more different ones: {seeds}"
        )
    if convert_argument("keep_best", keep_best, bool):
        arguments |= _divide_deltas(arguments, len(seeds))
    processes.join_processes(**inputs.pop_given(arguments, inputs.PROCESS_OPTIONS))
    is_side_by_side = _decide_side_by_side(
        convert_argument("side_by_side", side_by_side, bool | None)
    )
    parent = None
    if workdir is not None:
        parent = Directory.at(workdir, is_shared=True)
        _check_seeds_directory(parent, seeds, keep_best)
    stores = {}
    for seed in seeds:
        folder = None if parent is None else parent.path / f"seed_{seed}"
        # Runs side by side keep one pace, so the first reports for all.
        does_report = seed == seeds[0] or not is_side_by_side
        stores[seed] = make_store(folder, progress if does_report else None)
    given = inputs.read_train_arguments(data, model, arguments, stores[seeds[0]].read_encoder())

    runs = {}
    groups = [seeds] if is_side_by_side else [(seed,) for seed in seeds]
    for group in groups:
        with contextlib.ExitStack() as stack:
            open_runs = {}
            for seed in group:
                store = stores.pop(seed)
                given_for_seed = given.with_settings(seed=seed)
                setup = store.resume(given_for_seed) or set_up(given_for_seed)
                stack.enter_context(store.open(setup))
                # Each run holds its own order of the data, and a vmapped call copies them.
                part_of_memory = 1 / (2 * len(group) - 1)
                rows = DeviceExamples(setup.sample.rows, part=part_of_memory)
                open_runs[seed] = _OpenRun(setup, store, rows)
                given = _adopt_preset(given, setup)
            if is_side_by_side:
                unfinished = [run for run in open_runs.values() if not run.store.find_finished()]
                train_side_by_side(unfinished)
            for seed in group:
                runs[seed] = complete_run(*open_runs[seed])
    confidence = _compute_confidence_of_all(list(runs.values())) if keep_best else None
    return SeededRuns(runs, confidence)


def _divide_deltas(arguments: dict[str, Any], n_runs: int) -> dict[str, Any]:
    """The settings that give each of n runs an equal part of δ and δ′, and make it say so."""
    config = arguments.get("config", RunConfig())
    check_instance("config", config, RunConfig)
    if "plan" in arguments and not ("delta" in arguments and "delta_mc" in arguments):
        raise RpbError("keep_best must divide your plan's budget: pass delta and delta_mc")
    asked = vars(config) | arguments
    changes: dict[str, Any] = {}
    for name, default in (("delta", DELTA), ("delta_mc", DELTA_MC)):
        whole = default if asked[name] is None else asked[name]
        changes[name] = divide_among_runs(convert_argument(name, whole, float), n_runs)
    changes["best_of"] = n_runs * convert_argument("best_of", asked["best_of"], int)
    return changes


def _adopt_preset(given: Given, setup: Setup) -> Given:
    """Names the preset and method of one seed's run, so that the seeds after it get the same.

    A stored run may have begun under another default than today's.
    """
    config = setup.manifest.config or {}
    if given.config is not None or not config.get("preset"):
        return given
    return given.with_settings(preset=config["preset"], method=config["method"])


def _compute_confidence_of_all(runs: Sequence[Run]) -> float:
    """The probability with which all these runs' certificates hold together."""
    # From what the plans did spend: a plan of the user's own may have ignored its part.
    budgets = [(run.plan.ledger.delta, run.plan.ledger.delta_mc) for run in runs]
    return min(compute_joint_confidence(budgets), runs[0].plan.confidence)


def _check_seeds_directory(directory: Directory, seeds: Sequence[int], keep_best: bool) -> None:
    """Refuses the directory of another result, and seeds that `keep_best` would not pay for."""
    kind = directory.kind
    if kind is not None:
        raise RpbError(f"{directory} holds {kind.words}, not several seeds: choose another")
    asked = {f"seed_{seed}" for seed in seeds}
    found = [folder.path.name for folder in directory.list_seed_folders()]
    others = [name for name in found if name not in asked]
    if keep_best and others:
        raise RpbError(
            f"{directory} also holds {itemize(others)}, and keep_best pays only for the seeds that "
            "it is given: list the same seeds as before. (Seeds that are added after seeing a "
            "result need new examples.)"
        )


def _decide_side_by_side(wanted: bool | None) -> bool:
    """Whether the runs train together: as the user `wanted`, or by default on one accelerator."""
    if wanted is None:
        return jax.device_count() == 1 and jax.default_backend() != "cpu"
    if wanted and jax.device_count() > 1:
        raise RpbError("several devices share each run's batches: leave side_by_side out")
    return wanted
