"""What dividing the core's rows among eight simulated devices costs, in processor time and memory.

Simulated devices share the machine's cores, so they cannot be faster than one. Their processor time
shows whether work is repeated, which on real devices would be time lost.
"""

import functools
import statistics
import time
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import numpy as np
import optax
from absl import app, flags
from jax.sharding import NamedSharding, PartitionSpec

from experiments import common
from rpb_jax import core
from rpb_jax.posteriors import Gaussian

_ROWS = flags.DEFINE_integer("device_rows", 48_000, "The rows, a multiple of 64.")
_ROUNDS = flags.DEFINE_integer("device_rounds", 5, "How often each side is timed.")
DEVICES = 8
_CLASSES = 10


class Convolutional(nn.Module):
    """A small network whose kernel is drawn for each row."""

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        hidden = nn.relu(nn.Conv(8, (5, 5), strides=2)(x.reshape(-1, 28, 28, 1)))
        return nn.Dense(_CLASSES)(hidden.reshape(len(x), -1))


# Each model, and the number by which the rows are divided for timing it.
MODELS = {
    "linear": (nn.Dense(_CLASSES), 1),
    "dense": (nn.Sequential([nn.Dense(256), nn.relu, nn.Dense(_CLASSES)]), 1),
    "convolutional": (Convolutional(), 8),
}


def make_rows(n: int) -> tuple[np.ndarray, np.ndarray]:
    """Noise of the shape of MNIST. The times do not depend on the values."""
    generator = np.random.default_rng(0)
    x = generator.random((n, 784), np.float32)
    y = generator.integers(_CLASSES, size=n, dtype=np.int32)
    return x, y


def shard(rows: Any) -> Any:
    """The rows, divided among the devices of JAX's default kind of mesh."""
    mesh = jax.make_mesh((DEVICES,), ("rows",))
    return jax.device_put(rows, NamedSharding(mesh, PartitionSpec("rows")))


def make_prior(model: nn.Module) -> Gaussian:
    """A Gaussian around the model's random start."""
    params = model.init(jax.random.key(0), np.zeros((1, 784), np.float32))
    return Gaussian.around(jax.device_get(params), std=0.03)


def time_call(call: Callable[[], jax.Array]) -> float:
    """Returns the processor seconds that a call takes, over all threads."""
    started = time.process_time()
    call().block_until_ready()
    return time.process_time() - started


def time_measuring(model: nn.Module, n: int) -> dict[str, Any]:
    """Times a first and a last stage on one device and on all, in turns and without compiling."""
    prior = make_prior(model)

    @jax.jit
    def measure(prior: Gaussian, x: jax.Array, y: jax.Array, start: int) -> jax.Array:
        return core.measure_stage(jax.random.key(1), model.apply, prior, prior, x, y, start=start)

    rows = make_rows(n)
    placed = {"one": jax.device_put(rows), "all": shard(rows)}
    found: dict[str, Any] = {"rows": n}
    for stage, start in {"all_rows": 0, "last_half": n // 2}.items():
        calls = {
            side: functools.partial(measure, prior, *own, start) for side, own in placed.items()
        }
        counts = {side: call().tolist() for side, call in calls.items()}
        seconds: dict[str, list[float]] = {side: [] for side in calls}
        for _ in range(_ROUNDS.value):
            for side, call in calls.items():
                seconds[side].append(time_call(call))
        one = statistics.median(seconds["one"])
        divided = statistics.median(seconds["all"])
        found[stage] = {"one": one, "all": divided, "ratio": divided / one, "counts": counts}
    return found


def measure_memory(n: int) -> dict[str, Any]:
    """The rows that a device holds after the shuffle, and all that it holds in a recursion."""
    model, _ = MODELS["linear"]
    prior = make_prior(model)
    x, y = shard(make_rows(n))

    def recurse(x: jax.Array, y: jax.Array) -> core.Recursion:
        settings = {"ends": (n // 2, n), "optimizer": optax.adam(0.1), "steps": 10}
        return core.recursion(jax.random.key(1), model.apply, prior, x, y, **settings)

    shuffled = core.shuffle(jax.random.key(1), x, y)
    memory = jax.jit(recurse).lower(x, y).compile().memory_analysis()
    return {
        "rows": n,
        "most_rows_on_a_device": max(len(part.data) for part in shuffled.x.addressable_shards),
        "bytes_of_all_rows": x.nbytes + y.nbytes,
        "bytes_on_a_device": memory.argument_size_in_bytes + memory.temp_size_in_bytes,
    }


def main(_: list[str]) -> None:
    """Stores the memory and each model's times, on simulated CPU devices."""
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", DEVICES)
    results = common.Results("core_devices")
    results.read_or_compute("machine", common.describe_machine)
    results.read_or_compute("memory", functools.partial(measure_memory, _ROWS.value))
    for name, (model, divisor) in MODELS.items():
        results.read_or_compute(
            name, functools.partial(time_measuring, model, _ROWS.value // divisor)
        )


if __name__ == "__main__":
    app.run(main)
