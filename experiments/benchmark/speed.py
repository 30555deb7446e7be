"""Times of the same work here and in the baselines, taken in turns."""

import dataclasses
import functools
import math
import statistics
import time
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import torch
from scipy import optimize

import rpb_jax
from experiments.benchmark import torch_baseline
from rpb_jax import certificates, networks

REPEATS = 3
BATCH = 250
PAPER = rpb_jax.Recipe(
    surrogate="paper",
    objective="mcallester",
    excess="always",
    optimizer="sgd",
    learning_rate=0.005,
    schedule="constant",
    parameterization="softplus",
    prior_std=0.03,
    epochs=50,
    batch_size=BATCH,
    sample_activations=False,
)


@dataclasses.dataclass(frozen=True)
class Case:
    """A network, its multiplications for one example by layer, and how much work to time."""

    module: Any
    baseline: Callable[[], torch.nn.Module]
    convolutions: tuple[int, ...]
    dense: tuple[int, ...]
    n_train: int
    n_measure: int


CASES = {
    "dense": Case(
        networks.MLP(10, (600, 600, 600)),
        torch_baseline.dense_network,
        (),
        (784 * 600, 600 * 600, 600 * 600, 600 * 10),
        n_train=1000,
        n_measure=12000,
    ),
    "convolutional": Case(
        networks.CNN(10, (32, 64), kernel=3, pool_each=False),
        torch_baseline.convolutional_network,
        (26 * 26 * 9 * 32, 24 * 24 * 288 * 64),
        (9216 * 128, 128 * 10),
        n_train=250,
        n_measure=4096,
    ),
}


def seconds(work: Callable[[], Any]) -> float:
    started = time.perf_counter()
    jax.block_until_ready(work())
    return time.perf_counter() - started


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


@functools.cache
def matrix_product_rate() -> float:
    """The best floating-point operations a second of either library, on a large product."""
    matrix = np.ones((2048, 2048), np.float32)
    ours, theirs, product = (
        jax.device_put(matrix),
        torch.from_numpy(matrix),
        jax.jit(lambda a: a @ a),
    )
    best = min(seconds(work) for work in (lambda: product(ours), lambda: theirs @ theirs) * 6)
    return 2 * 2048**3 / best


def baselines(case: Case) -> dict[str, torch_baseline.Stage]:
    stages = {"pytorch": torch_baseline.Stage(case.baseline())}
    try:
        from experiments.benchmark import pacbb_baseline
    except ImportError as error:
        print(f"Leaving pacbb out: {error}")
        return stages
    return stages | {"pacbb": pacbb_baseline.Stage(case.baseline())}


def compare(name: str) -> dict[str, Any]:
    """Training and measuring through `fit` and `measure`, with all that they do on the host."""
    case, key, digits = CASES[name], jax.random.key(0), rpb_jax.data.load("mnist_sample")
    network = networks.build_network(key, case.module, (28, 28, 1), 10)

    def sample_of(n: int) -> rpb_jax.data.Sample:
        part = dataclasses.replace(digits, x=digits.x[:n], y=digits.y[:n], x_test=None, y_test=None)
        return rpb_jax.data.prepare(part)

    small, large = sample_of(case.n_train), sample_of(case.n_measure)
    stage = certificates.recursive(case.n_train, stages=1)
    x, y = small.train.take(np.arange(BATCH))
    x, y = torch.from_numpy(x).permute(0, 3, 1, 2), torch.from_numpy(y).long()
    others = baselines(case)

    def steps_of(other: torch_baseline.Stage) -> tuple[Callable[[], Any], int]:
        return lambda: [other.step(x, y) for _ in range(8)], 8

    fit = functools.partial(rpb_jax.fit, key, stage, network, small, PAPER)
    training = in_turns(
        {"rpb_jax": (fit, PAPER.steps(case.n_train))} | {n: steps_of(o) for n, o in others.items()}
    )

    plan = certificates.uninformed(len(large.train), draws=2)
    posteriors = rpb_jax.fit(key, plan, network, large, dataclasses.replace(PAPER, epochs=1))
    measure = functools.partial(rpb_jax.measure, key, plan, network, large, posteriors)
    jax.clear_caches()  # Training has compiled the sampler already, for its reference.
    measuring = in_turns(
        {"rpb_jax": (measure, 2 * plan.n)}
        | {n: (functools.partial(o.errors, x[:100], y[:100]), 100) for n, o in others.items()}
    )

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
            who: (ours if who == "rpb_jax" else theirs) / spent / matrix_product_rate()
            for who, spent in result["seconds"].items()
        }
    return {"training_step": training, "measuring_draw": measuring}


def inverses() -> dict[str, Any]:
    """Seconds for one kl inverse, out of a million here and of 20,000 in SciPy's loop."""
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
