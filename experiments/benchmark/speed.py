"""Times of the same work here and in the baselines, taken in turns."""

import dataclasses
import functools
import importlib
import math
import statistics
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

import rpb_jax
from experiments.benchmark.warm_process import NETWORKS, PAPER, digits, seconds
from rpb_jax import certificates, networks

REPEATS = 3
BATCH = PAPER.batch_size
# The baselines take this many steps, and this many draws, in a round.
_STEPS, _DRAWS = 8, 100


@dataclasses.dataclass(frozen=True)
class Case:
    """A network's multiplications for one example by layer, and how much work to time."""

    convolutions: tuple[int, ...]
    dense: tuple[int, ...]
    n_train: int
    n_measure: int


CASES = {
    "dense": Case(
        (),
        (784 * 600, 600 * 600, 600 * 600, 600 * 10),
        n_train=1000,
        n_measure=12000,
    ),
    "convolutional": Case(
        (26 * 26 * 9 * 32, 24 * 24 * 288 * 64),
        (9216 * 128, 128 * 10),
        n_train=250,
        n_measure=4096,
    ),
}


def in_turns(works: dict[str, tuple[Callable[[], Any], int]]) -> dict[str, Any]:
    """The median seconds for a unit of each work, and what rpb_jax's first call took extra."""
    first = {name: seconds(work) for name, (work, _) in works.items()}
    rounds = [{name: seconds(work) for name, (work, _) in works.items()} for _ in range(REPEATS)]
    medians = {name: statistics.median(times[name] for times in rounds) for name in works}
    each = {name: medians[name] / units for name, (_, units) in works.items()}
    return {
        "seconds": each,
        "compile_seconds": max(0, first["rpb_jax"] - medians["rpb_jax"]),
        "speedup": {name: each[name] / each["rpb_jax"] for name in works if name != "rpb_jax"},
    }


def matrix_product_rate(baseline: Any = None) -> float:
    """The best floating-point operations a second of either library, on a large product."""
    matrix = np.ones((2048, 2048), np.float32)
    products = [functools.partial(jax.jit(lambda a: a @ a), jax.device_put(matrix))]
    if baseline is not None:
        products.append(baseline.squaring(matrix))
    return 2 * 2048**3 / min(seconds(work) for work in products * 6)


def baselines(name: str) -> dict[str, Any]:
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


def compare(name: str, *, small: bool = False) -> dict[str, Any]:
    """Training and measuring through `fit` and `measure`, with all that they do on the host.

    Args:
      name: One of `CASES`.
      small: Times so little work that it only shows that everything runs.
    """
    case, key, recipe = CASES[name], jax.random.key(0), PAPER
    steps, draws = (1, 2) if small else (_STEPS, _DRAWS)
    if small:
        case = dataclasses.replace(case, n_train=BATCH, n_measure=BATCH)
        recipe = dataclasses.replace(recipe, epochs=1)
    network = networks.build_network(key, NETWORKS[name], (28, 28, 1), 10)
    few, many = (rpb_jax.data.prepare(digits(n)) for n in (case.n_train, case.n_measure))
    x, y = few.train.take(np.arange(BATCH))
    others = baselines(name)

    stage = certificates.recursive(case.n_train, stages=1)
    fit = functools.partial(rpb_jax.fit, key, stage, network, few, recipe)
    training = in_turns(
        {"rpb_jax": (fit, recipe.steps(case.n_train))}
        | {who: (other.training(x, y, steps), steps) for who, other in others.items()}
    )

    # One draw, since further draws for the same example would share its first layer.
    plan = certificates.uninformed(len(many.train), draws=1)
    posteriors = rpb_jax.fit(key, plan, network, many, dataclasses.replace(recipe, epochs=1))
    measure = functools.partial(rpb_jax.measure, key, plan, network, many, posteriors)
    jax.clear_caches()  # Training has compiled the sampler already, for its reference.
    measuring = in_turns(
        {"rpb_jax": (measure, plan.n)}
        | {who: (other.measuring(x[:draws], y[:draws]), draws) for who, other in others.items()}
    )

    rate = matrix_product_rate(others.get("pytorch"))
    # The products that each path needs: forward and two backward, but none back to the input;
    # the reference's forward pass; and for sampled activations, a second product a dense layer.
    layers = (*case.convolutions, *case.dense)
    plain, sampled = 2 * sum(layers), 2 * (sum(layers) + sum(case.dense))
    gradient = BATCH * (3 * plain - 2 * layers[0])
    for result, ours, theirs in (
        (training, gradient + BATCH * sampled * 4 / PAPER.epochs, gradient + BATCH * plain),
        (measuring, sampled, plain),
    ):
        result["share_of_matrix_rate"] = {
            who: (ours if who == "rpb_jax" else theirs) / spent / rate
            for who, spent in result["seconds"].items()
        }
    versions = {who: other.version for who, other in others.items() if who == "pytorch"}
    return {
        "training_step": training,
        "measuring_draw": measuring,
        "matrix_gflops": rate / 1e9,
        "versions": versions,
    }


def inverses() -> dict[str, Any]:
    """Seconds for one kl inverse, out of a million here and of 20,000 in SciPy's loop."""
    from scipy import optimize

    rng = np.random.default_rng(0)
    p, epsilon = rng.uniform(0.001, 0.9, 10**6), 10 ** rng.uniform(-5, 0, 10**6)

    def gap(q: float, p: float, epsilon: float) -> float:
        return p * math.log(p / q) + (1 - p) * math.log((1 - p) / (1 - q)) - epsilon

    def loop() -> list[float]:
        pairs = zip(p[:20_000].tolist(), epsilon[:20_000].tolist(), strict=True)
        return [optimize.brentq(gap, pair[0], 1 - 1e-15, args=pair) for pair in pairs]

    results = {}
    for dtype in ("float32", "float64"):
        with jax.enable_x64(dtype == "float64"):
            arrays = jax.device_put((p.astype(dtype), epsilon.astype(dtype)))
            ours = functools.partial(rpb_jax.bounds.kl_inverse_upper, *arrays)
            results[dtype] = in_turns({"rpb_jax": (ours, 10**6), "scipy": (loop, 20_000)})
    return results


def extrapolated_run(
    dense: dict[str, Any], certificate: dict[str, Any], n_test: int = 10_000
) -> dict[str, float]:
    """The baselines' seconds for a whole run, from their timed parts. Nobody waited for them."""
    stages = certificate["stages"]
    steps = sum(PAPER.steps(stage["n_train"]) for stage in stages)
    # Posterior and reference on each stage's examples, every test error, and the train error.
    draws = sum(stage["n_eval"] * (1 if t == 0 else 2) + n_test for t, stage in enumerate(stages))
    draws += certificate["n"]
    step, draw = dense["training_step"]["seconds"], dense["measuring_draw"]["seconds"]
    return {name: steps * step[name] + draws * draw[name] for name in step if name != "rpb_jax"}
