"""Compiling is most of these tests' time."""

import jax
import pytest


@pytest.fixture(autouse=True)
def compile_quickly(request):
    """Skips LLVM's optimizations, except in the modules that test the last digits."""
    before = jax.config.read("jax_disable_most_optimizations")
    quick = request.path.name not in ("test_inverse.py", "test_formulas.py")
    jax.config.update("jax_disable_most_optimizations", quick)
    yield
    jax.config.update("jax_disable_most_optimizations", before)
