"""The public names, their examples, and what importing them does."""

import doctest
import inspect
import pathlib
import subprocess
import sys

import jax
import numpy as np
import pytest

from rpb_jax import bounds

pytestmark = pytest.mark.slow  # Nearly all of its time is compiling.

ROOT = pathlib.Path(__file__).parents[2]
FUNCTIONS = {
    f"{prefix}{name}": getattr(module, name)
    for prefix, module in [
        ("", bounds),
        ("finite.", bounds.finite),
        ("in_expectation.", bounds.in_expectation),
    ]
    for name in module.__all__
    if inspect.isfunction(getattr(module, name))
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_has_an_example_that_runs_and_an_entry_in_the_guide(name):
    function = FUNCTIONS[name]
    scope = dict(vars(sys.modules[function.__module__]))
    example = doctest.DocTestParser().get_doctest(function.__doc__, scope, name, None, None)
    failed, attempted = doctest.DocTestRunner(verbose=False).run(example)
    assert attempted and not failed
    assert f"`{name}`" in bounds.__doc__


def test_importing_is_light_and_changes_nothing():
    script = """
import sys, jax
before, loaded = dict(jax.config.values), set(sys.modules)
import rpb_jax.bounds
assert dict(jax.config.values) == before
assert not jax._src.xla_bridge.backends_are_initialized()
added = {name.partition(".")[0] for name in set(sys.modules) - loaded}
assert added <= {"rpb_jax", "jax", "numpy", *sys.stdlib_module_names}, added
"""
    subprocess.run([sys.executable, "-c", script], check=True, cwd=ROOT)


@pytest.mark.parametrize(
    ("risk", "x64", "expected"),
    [
        (0.1, False, "float32"),
        (0.1, True, "float64"),
        (0, True, "float64"),
        (np.float32(0.1), True, "float32"),
        (np.float16(0.1), True, "float32"),
        (np.asarray(0.1, jax.numpy.bfloat16), False, "float32"),
    ],
)
def test_precision_follows_the_arguments(risk, x64, expected):
    with jax.enable_x64(x64):
        bound = bounds.mcallester_bound(risk, kl=1, n=10**10, delta=0.05)
    assert bound.dtype == expected and 0 < float(bound) - float(risk) < 1e-4
