"""Times of the same work here and in the baselines, taken in turns."""

import dataclasses
import functools
import importlib
import statistics
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

import rpb_jax
from experiments.benchmark.warm_process import NETWORKS, PAPER, load_first_digits, time_work
from rpb_jax import certificates, networks

REPEATS = 3
BATCH = PAPER.batch_size
# What the baselines do in a round.
_BASELINE_STEPS = 8
_BASELINE_DRAWS = 100


@dataclasses.dataclass(frozen=True)
class Case:
    """How many examples a network's training and its measuring are timed on."""

    n_train: int
    n_measure: int


CASES = {
    "dense": Case(n_train=1000, n_measure=12000),
    "convolutional": Case(n_train=250, n_measure=4096),
}


def time_in_turns(works: dict[str, tuple[Callable[[], Any], int]]) -> dict[str, Any]:
    """The median seconds for a unit of each work, and what rpb_jax's first call took extra.

    `works` has for each contender a function, and the number of units that a call of it does.
    """
    first = {name: time_work(work) for name, (work, _) in works.items()}
    rounds = [{name: time_work(work) for name, (work, _) in works.items()} for _ in range(REPEATS)]
    medians = {name: statistics.median(times[name] for times in rounds) for name in works}
    each = {name: medians[name] / units for name, (_, units) in works.items()}
    return {
        "seconds": each,
        "compile_seconds": max(0, first["rpb_jax"] - medians["rpb_jax"]),
        "speedup": {name: each[name] / each["rpb_jax"] for name in works if name != "rpb_jax"},
    }


def load_baselines(name: str) -> dict[str, Any]:
    """A stage of the paper's recipe in each library that is installed."""
    stages = {}
    for library, module in (("pytorch", "torch_baseline"), ("pacbb", "pacbb_baseline")):
        try:
            stage = importlib.import_module(f"experiments.benchmark.{module}").Stage
        except ImportError as error:
            print(f"Leaving {library} out: {error}")
        else:
            stages[library] = stage.of(name, on_gpu=jax.default_backend() == "gpu")
    return stages


def time_network(name: str, *, small: bool = False) -> dict[str, Any]:
    """Times training and measuring through `fit` and `measure`, with their work on the host.

    Args:
      name: One of `CASES`.
      small: Times so little work that it only shows that everything runs.
    """
    case = CASES[name]
    recipe = PAPER
    n_steps = _BASELINE_STEPS
    n_draws = _BASELINE_DRAWS
    if small:
        case = dataclasses.replace(case, n_train=BATCH, n_measure=BATCH)
        recipe = dataclasses.replace(recipe, epochs=1)
        n_steps = 1
        n_draws = 2
    key = jax.random.key(0)
    network = networks.build_network(key, NETWORKS[name], (28, 28, 1), 10)
    few = rpb_jax.data.prepare(load_first_digits(case.n_train))
    many = rpb_jax.data.prepare(load_first_digits(case.n_measure))
    x, y = few.train.take(np.arange(BATCH))
    baselines = load_baselines(name)

    one_stage = certificates.recursive(case.n_train, stages=1)
    fit = functools.partial(rpb_jax.fit, key, one_stage, network, few, recipe)
    works = {"rpb_jax": (fit, recipe.steps(case.n_train))}
    for library, baseline in baselines.items():
        works[library] = (baseline.training(x, y, n_steps), n_steps)
    training = time_in_turns(works)

    # One draw, since further draws for the same example would share its first layer.
    plan = certificates.uninformed(len(many.train), draws=1)
    posteriors = rpb_jax.fit(key, plan, network, many, dataclasses.replace(recipe, epochs=1))
    measure = functools.partial(rpb_jax.measure, key, plan, network, many, posteriors)
    jax.clear_caches()  # Training has compiled the sampler already, for its reference.
    works = {"rpb_jax": (measure, plan.n)}
    for library, baseline in baselines.items():
        works[library] = (baseline.measuring(x[:n_draws], y[:n_draws]), n_draws)
    measuring = time_in_turns(works)

    pytorch = baselines.get("pytorch")
    return {
        "training_step": training,
        "measuring_draw": measuring,
        "versions": {} if pytorch is None else {"pytorch": pytorch.version},
    }


def extrapolate_run(
    dense: dict[str, Any], certificate: dict[str, Any], n_test: int = 10_000
) -> dict[str, float]:
    """The baselines' seconds for a whole run, from their timed parts. Nobody waited for them."""
    stages = certificate["stages"]
    steps = sum(PAPER.steps(stage["n_train"]) for stage in stages)
    # Posterior and reference on each stage's examples, every test error, and the train error.
    draws = sum(stage["n_eval"] * (1 if t == 0 else 2) + n_test for t, stage in enumerate(stages))
    draws += certificate["n"]
    step = dense["training_step"]["seconds"]
    draw = dense["measuring_draw"]["seconds"]
    return {name: steps * step[name] + draws * draw[name] for name in step if name != "rpb_jax"}
