"""The core on several devices. The `check_` functions run in a process that has eight."""

import functools
import os
import re
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

from rpb_jax import RpbError, core
from rpb_jax.posteriors import Gaussian
from tests.core.models import KEY, apply, assert_same, prior, problem
from tests.helpers import ROOT

X, Y = problem(808)
# The batch is no multiple of the devices, and the chunk ends inside a shard.
TRAINING = {"optimizer": optax.sgd(1.0), "steps": 8, "batch_size": 50}
CHUNK = {"start": 150, "stop": 420, "gamma": 0.5}
AUTO = AxisType.Auto
EXPLICIT = AxisType.Explicit
LAYOUTS = {
    "explicit": ((8,), (EXPLICIT,), P("a")),
    "automatic": ((2, 4), (AUTO, AUTO), P("a")),
    "second axis": ((2, 4), (EXPLICIT, EXPLICIT), P("b")),
    "mixed": ((4, 2), (AUTO, EXPLICIT), P(("a", "b"))),
}


@pytest.mark.slow
def test_on_eight_devices():
    command = [sys.executable, "-m", "pytest", __file__, "-q", "-o", "python_functions=check_*"]
    command += ["-p", "no:cacheprovider"]
    env = os.environ | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "8"}
    subprocess.run(command, check=True, cwd=ROOT, env=env)


def place(layout, tree):
    shape, types, spec = LAYOUTS[layout]
    mesh = jax.make_mesh(shape, ("a", "b")[: len(shape)], axis_types=types)
    return jax.device_put(tree, NamedSharding(mesh, spec))


def in_shard_map(function, out_specs, *arguments, **options):
    mesh = jax.make_mesh((jax.device_count(),), ("a",))
    arguments = jax.device_put(arguments, NamedSharding(mesh, P("a")))
    mapped = jax.shard_map(function, mesh=mesh, in_specs=P("a"), out_specs=out_specs, **options)
    return jax.jit(mapped)(*arguments)


def fraction(outputs, label):
    return jax.nn.softmax(outputs)[1 - label]


def measure(x, y, start=333, **options):
    settings = {"start": start, "draws": 3, "loss": fraction} | options
    return core.measure_stage(KEY, apply, prior(), prior(2.0), x, y, **settings)


def train(x, y, **options):
    return core.train_stage(KEY, apply, prior(), x, y, **CHUNK, **TRAINING, **options)


def recurse(x, y, **options):
    return core.recursion(KEY, apply, prior(), x, y, **({"ends": (300, 808)} | TRAINING | options))


def take_step(x, y, **options):
    optimizer = TRAINING["optimizer"]
    state = core.init(prior(), core.Goal(808, 1, gamma=0.5), optimizer=optimizer)
    return core.step(KEY, apply, state, prior(), core.Batch(x, y), optimizer=optimizer, **options)


@functools.cache
def on_one_device(function):
    return function(X, Y)


@pytest.mark.parametrize("layout", LAYOUTS)
def check_counts_and_the_shuffle_do_not_depend_on_the_mesh(layout):
    x, y = place(layout, (X, Y))
    assert_same(measure(x, y), on_one_device(measure))
    shuffled = core.shuffle(KEY, x, y)
    assert_same(shuffled, core.shuffle(KEY, X, Y))
    assert {shard.data.shape for shard in shuffled.x.addressable_shards} == {(101, 4)}


@pytest.mark.parametrize(
    ("function", "layout"),
    [(train, "second axis"), (take_step, "mixed"), (recurse, "explicit"), (recurse, "automatic")],
)
def check_training_differs_only_by_rounding(function, layout):
    assert_same(function(*place(layout, (X, Y))), on_one_device(function), 1e-4)


def check_a_set_mesh_under_jit_with_inputs_of_other_types():
    def model(params, x):
        noise = jax.vmap(jax.random.normal)(x["key"])
        return apply(params, x["numbers"] * x["mask"] + noise[:, None] / 10)

    def run(first, x, y):
        return core.recursion(KEY, model, first, x, y, ends=(300, 808), **TRAINING)

    x = {"numbers": X, "mask": X > -1, "key": jax.random.split(KEY, 808)}
    expected = run(prior(), x, Y)
    x, y = place("explicit", (x, Y))
    with jax.set_mesh(y.sharding.mesh):
        assert_same(jax.jit(run)(prior(), x, y), expected, 1e-4)


def check_the_prior_may_be_sharded_too():
    x, y = place("second axis", (X, Y))
    first = jax.device_put(prior(), NamedSharding(y.sharding.mesh, P("a")))
    found = core.recursion(KEY, apply, first, x, y, ends=(300, 808), **TRAINING)
    assert_same(found, on_one_device(recurse), 1e-4)


def check_closing_over_an_explicit_mesh_is_refused_only_for_sharded_rows():
    x, y = place("explicit", (X, Y))
    with jax.set_mesh(y.sharding.mesh):
        scale = jnp.ones(())

        def loss(outputs, label):
            return scale * fraction(outputs, label)

        assert_same(measure(jnp.asarray(X), Y, loss=loss), measure(x, y))
        with pytest.raises(RpbError, match="closes over an array"):
            measure(x, y, loss=loss)


def check_the_objective_takes_sharded_rows():
    @jax.jit
    @jax.grad
    def slope(posterior, x, y):
        goal = core.Goal(808, 1, gamma=0.5)
        return core.objective(KEY, apply, posterior, prior(), core.Batch(x, y), goal)[0]

    assert_same(slope(prior(0.3), *place("explicit", (X, Y))), slope(prior(0.3), X, Y), 1e-4)


def check_no_device_holds_all_the_rows():
    x, y = place("explicit", (np.tile(X, (1, 9)), Y))

    def run(x, y):
        def model(params, x):
            return apply(params, x[:, :4])

        return core.recursion(KEY, model, prior(), x, y, ends=(300, 808), **TRAINING)

    program = jax.jit(run).lower(x, y).compile().as_text()
    assert max(map(int, re.findall(r"f32\[(\d+),(?:1,)?36\]", program))) == 101


@pytest.mark.parametrize("check_vma", [True, False])
@pytest.mark.parametrize("function", [measure, train, take_step, recurse])
def check_an_axis_name_gives_the_results_of_the_whole(function, check_vma):
    together = functools.partial(function, axis_name="a")
    found = in_shard_map(together, P(), X, Y, check_vma=check_vma)
    assert_same(found, on_one_device(function), 1e-4)


def check_each_shard_returns_its_own_counts_without_an_axis_name():
    counts = in_shard_map(lambda x, y: measure(x, y, start=0)[None], P("a"), X, Y)
    batches = zip(np.split(X, 8), np.split(Y, 8), strict=True)
    assert_same(counts, np.stack([measure(x, y, start=0) for x, y in batches]))


def check_rows_that_every_shard_has_are_not_counted_eight_times():
    with pytest.raises(RpbError, match="not divided"):
        in_shard_map(lambda _: measure(X, Y, axis_name="a"), P(), Y)


def check_an_invalid_shard_spoils_the_counts():
    x, y = place("explicit", (X, np.where(np.arange(808) == 500, 2, Y)))
    assert (measure(x, y, loss=lambda outputs, label: 1.0 * label) < 0).any()


def check_a_gradient_through_training_does_not_depend_on_the_mesh():
    def held_out(std, scale, x, y):
        def model(params, x):
            return apply(params, scale * x)

        first = Gaussian.around(prior().mean, std)
        posterior, _ = core.train_stage(KEY, model, first, x, y, **CHUNK, **TRAINING)
        return jnp.sum(posterior.mean["w"] ** 2)

    gradient = jax.jit(jax.grad(held_out, (0, 1)))
    assert_same(gradient(0.5, 1.0, *place("automatic", (X, Y))), gradient(0.5, 1.0, X, Y), 1e-3)


def test_a_whole_recursion_runs_inside_shard_map():
    def own(x, y):
        result = recurse(x, y, ends=(50, len(y)), loss=fraction)
        return result.bound[None], result.n[None]

    bound, n = in_shard_map(own, P("a"), X, Y)
    assert np.all(bound <= 1) and n[:, 0].sum() == 808


def test_an_axis_name_needs_a_shard_map():
    with pytest.raises(RpbError, match="names no axis"):
        measure(X, Y, axis_name="rows")
