"""One experiment under several seeds: to see how much it varies, or to keep the best run."""

import contextlib
import dataclasses
import os
import statistics
from collections.abc import Sequence
from typing import Any

import jax

from rpb_jax.backend import processes
from rpb_jax.backend.device_examples import DeviceExamples
from rpb_jax.base.arguments import check_instance, checked
from rpb_jax.base.errors import RpbError
from rpb_jax.certificates.base_certificate import missed_aims
from rpb_jax.certificates.ledger import DELTA, DELTA_MC, divided, joint_confidence
from rpb_jax.certificates.wording import terms_of
from rpb_jax.commands.train import complete, store_at
from rpb_jax.data.messages import listing
from rpb_jax.engine import inputs
from rpb_jax.engine.config import RunConfig, normalized
from rpb_jax.engine.setup import set_up
from rpb_jax.engine.side_by_side import train_side_by_side
from rpb_jax.run import Run
from rpb_jax.store.directory import Directory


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
        """Their sample standard deviation."""
        return statistics.stdev(self._bounds)

    @property
    def best_seed(self) -> int:
        """The seed whose run has the lowest certified error."""
        if self.confidence is None:
            raise RpbError("picking the best seed voids its certificate: pass keep_best=True")
        return min(self.runs, key=lambda seed: self.runs[seed].certificate.tightest)

    def __str__(self) -> str:
        lines, terms = [], terms_of(next(iter(self.runs.values())).certificate)
        for seed, run in self.runs.items():
            lines.append(f"seed {seed}: {terms.at_most(run.certificate.tightest)}")
            lines += [*map(str, run.certificate.alarms), *missed_aims(run.certificate)]
        mean, deviation = map(terms.seen, (self.mean, self.deviation))
        spread = f"The mean is {mean}, with a standard deviation of {deviation}."
        if self.confidence is None:
            caution = "Each bound holds on its own; to use the lowest, train with --keep_best."
            return "\n".join([*lines, caution, spread])
        best = self.runs[self.best_seed].certificate
        # A stored run may state only the confidence that it has on its own.
        guarantee = dataclasses.replace(best, confidence=self.confidence).guarantee()
        return "\n".join(
            [*lines, spread, f"The best is seed {self.best_seed}.", guarantee, *missed_aims(best)]
        )

    @property
    def _bounds(self) -> list[float]:
        return [run.certificate.tightest for run in self.runs.values()]


@processes.without_users_mesh()
def train_seeds(
    data: Any = "mnist_sample",
    model: Any = None,
    *,
    seeds: Sequence[int],
    keep_best: bool = False,
    side_by_side: bool | None = None,
    workdir: str | os.PathLike[str] | None = None,
    **settings: Any,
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
      **settings: As for `train`.
    """
    seeds, settings = checked("seeds", seeds, tuple[int, ...]), normalized(settings)
    if len(seeds) < 2 or len(set(seeds)) < len(seeds) or "seed" in settings:
        raise RpbError(
            f"seeds takes the place of seed, and lists two or more different ones: {seeds}"
        )
    if checked("keep_best", keep_best, bool):
        check_instance("config", config := settings.get("config", RunConfig()), RunConfig)
        if settings.get("plan") is not None and not {"delta", "delta_mc"} <= settings.keys():
            raise RpbError("keep_best must divide your plan's budget: pass delta and delta_mc")
        given = vars(config) | settings
        for name, default in (("delta", DELTA), ("delta_mc", DELTA_MC)):
            whole = checked(name, default if given[name] is None else given[name], float)
            settings[name] = divided(whole, len(seeds))
        settings["best_of"] = len(seeds) * checked("best_of", given["best_of"], int)
    processes.join(**inputs.pop_given(settings, inputs.PROCESS_OPTIONS))
    together = _go_side_by_side(checked("side_by_side", side_by_side, bool | None))
    progress = settings.pop("progress", None)
    top = None if workdir is None else Directory.at(workdir).path
    if top is not None:
        _check_directory(Directory(top, is_shared=True), seeds, keep_best)
    # Runs side by side keep one pace, so the first reports for all.
    stores = {
        seed: store_at(top and top / f"seed_{seed}", None if together and i else progress)
        for i, seed in enumerate(seeds)
    }
    given = inputs.read(data, model, settings, stores[seeds[0]].stored_encoder())

    runs: list[Run] = []
    for group in [seeds] if together else zip(seeds):
        with contextlib.ExitStack() as held:
            opened = []
            for seed in group:
                store, own = stores.pop(seed), given.changed(seed=seed)
                setup = store.resumed(own) or set_up(own)
                held.enter_context(store.opened(setup))
                # Each holds its own order of the data, and a vmapped call copies them.
                part = 1 / (2 * len(group) - 1)
                opened.append((setup, store, DeviceExamples(setup.sample.rows, part=part)))
                if given.config is None and (config := setup.manifest.config or {}).get("preset"):
                    # The seeds that have not begun get the default that the first one had.
                    given = given.changed(preset=config["preset"], method=config["method"])
            if together:
                train_side_by_side([run for run in opened if not run[1].finished()])
            runs += [complete(*run) for run in opened]
    # From what the plans did spend: a plan of the user's own may have ignored its part.
    budgets = [(run.plan.ledger.delta, run.plan.ledger.delta_mc) for run in runs]
    confidence = min(joint_confidence(budgets), runs[0].plan.confidence) if keep_best else None
    return SeededRuns(dict(zip(seeds, runs, strict=True)), confidence)


def _check_directory(directory: Directory, seeds: Sequence[int], keep_best: bool) -> None:
    """Refuses the directory of another result, and seeds that `keep_best` would not pay for."""
    kind = directory.kind
    if kind is not None:
        raise RpbError(f"{directory} holds {kind.words}, not several seeds: choose another")
    asked = {f"seed_{seed}" for seed in seeds}
    others = [each.path.name for each in directory.seed_folders() if each.path.name not in asked]
    if keep_best and others:
        raise RpbError(
            f"{directory} also holds {listing(others)}, and keep_best pays only for the seeds that "
            "it is given: list the same seeds as before. (Seeds that are added after seeing a "
            "result need new examples.)"
        )


def _go_side_by_side(wanted: bool | None) -> bool:
    if wanted and jax.device_count() > 1:
        raise RpbError("several devices share each run's batches: leave side_by_side out")
    return jax.device_count() == 1 and jax.default_backend() != "cpu" if wanted is None else wanted
