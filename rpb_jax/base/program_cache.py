"""Runs a function as one compiled program, and compiles each program only once.

`jax.jit` knows a function by its identity. So it compiles again for every new lambda or optimizer,
and it runs an old program if a variable that the function reads has changed, which would certify
another classifier than the user's. Here each call is traced, and programs are compared by content.
"""

import dataclasses
import functools
import hashlib
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

import jax
import numpy as np

from rpb_jax.base import compiling
from rpb_jax.base.arrays import is_key
from rpb_jax.base.trees import PyTree

Result = TypeVar("Result")

_PROGRAMS_KEPT = 32
# Their other parameters are rules of differentiation, new in each trace and unused in running.
_CUSTOM_DERIVATIVES = ("custom_jvp_call", "custom_vjp_call")


def run(runs: compiling.Runs, function: Callable[..., Result], *arguments: PyTree) -> Result:
    """`jax.jit(function)(*arguments)`, for a function that may be made anew for each call."""

    def untraced(*arguments: PyTree) -> Result:
        """A new function, of which JAX remembers no trace."""
        return function(*arguments)

    # A program that is differentiated needs its own rules, and may have no compiler options.
    if compiling.is_inside_jit() or not _is_at_most_batched(arguments):
        return jax.jit(untraced)(*arguments)
    traced, shapes = jax.make_jaxpr(untraced, return_shape=True)(*arguments)
    if not _is_at_most_batched(traced.consts):
        return jax.jit(untraced)(*arguments)
    program = _Program(_describe_jaxpr(traced.jaxpr, {}), traced.jaxpr)
    results = _compile(runs, program)(traced.consts, *jax.tree.leaves(arguments))
    return jax.tree.unflatten(jax.tree.structure(shapes), results)


def _is_at_most_batched(tree: PyTree) -> bool:
    """Whether no other transformation than `vmap` is tracing any of the leaves."""
    tracers = [leaf for leaf in jax.tree.leaves(tree) if isinstance(leaf, jax.core.Tracer)]
    return all(hasattr(each, "batch_dim") and _is_at_most_batched(each.val) for each in tracers)


@dataclasses.dataclass(frozen=True)
class _Program:
    """A traced program that takes its constants as arguments. Equal ones compute the same."""

    description: Hashable
    jaxpr: Any = dataclasses.field(compare=False)


@functools.lru_cache(maxsize=_PROGRAMS_KEPT)
def _compile(runs: compiling.Runs, program: _Program) -> Callable[..., list[jax.Array]]:
    def rpb_jax_core(constants: list[jax.Array], *arguments: jax.Array) -> list[jax.Array]:
        return jax.core.eval_jaxpr(program.jaxpr, constants, *arguments)

    return compiling.jit(runs)(rpb_jax_core)


def _describe_jaxpr(jaxpr: Any, known: dict[int, Hashable]) -> Hashable:
    """All that decides what a program computes. `known` has the inner programs so far, by id."""
    numbers: dict[Any, int] = {}

    def describe_variable(variable: Any) -> Hashable:
        if hasattr(variable, "val"):
            return variable.aval, _describe_array(variable.val)
        return variable.aval, numbers.setdefault(variable, len(numbers))

    def describe_operation(operation: Any) -> Hashable:
        parameters = operation.params
        if operation.primitive.name in _CUSTOM_DERIVATIVES:
            parameters = {"call_jaxpr": parameters["call_jaxpr"]}
        return (
            operation.primitive,
            operation.ctx,
            tuple((name, _describe_parameter(value, known)) for name, value in parameters.items()),
            tuple(map(describe_variable, (*operation.invars, *operation.outvars))),
        )

    inputs = tuple(map(describe_variable, (*jaxpr.constvars, *jaxpr.invars)))
    operations = tuple(map(describe_operation, jaxpr.eqns))
    return inputs, operations, tuple(map(describe_variable, jaxpr.outvars))


def _describe_parameter(value: Any, known: dict[int, Hashable]) -> Hashable:
    if hasattr(value, "eqns"):
        if id(value) not in known:
            constants = tuple(map(_describe_array, getattr(value, "consts", ())))
            known[id(value)] = constants, _describe_jaxpr(getattr(value, "jaxpr", value), known)
        return known[id(value)]
    if isinstance(value, tuple | list):
        return tuple(_describe_parameter(item, known) for item in value)
    # What cannot be compared is never the same.
    return value if isinstance(value, Hashable) else object()


def _describe_array(array: Any) -> Hashable:
    if isinstance(array, jax.core.Tracer | jax.Ref):
        return object()
    if isinstance(array, jax.Array) and is_key(array):
        array = jax.random.key_data(array)
    return hashlib.sha256(np.asarray(array).tobytes()).digest()
