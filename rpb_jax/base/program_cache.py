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

Returned = TypeVar("Returned")

_PROGRAMS_KEPT = 32
# Their other parameters are rules of differentiation, new in each trace and unused in running.
_CUSTOM_DERIVATIVES = ("custom_jvp_call", "custom_vjp_call")


def run_as_one_program(
    runs: compiling.Runs, function: Callable[..., Returned], *arguments: PyTree
) -> Returned:
    """`jax.jit(function)(*arguments)`, for a function that may be made anew for each call."""

    def call_afresh(*arguments: PyTree) -> Returned:
        """A new function, of which JAX remembers no trace."""
        return function(*arguments)

    # A program that is differentiated needs its own rules, and may have no compiler options.
    if compiling.is_inside_jit() or not _is_at_most_batched(arguments):
        return jax.jit(call_afresh)(*arguments)
    traced, shapes = jax.make_jaxpr(call_afresh, return_shape=True)(*arguments)
    if not _is_at_most_batched(traced.consts):
        return jax.jit(call_afresh)(*arguments)
    program = _CachedProgram(_describe_jaxpr(traced.jaxpr, known={}), traced.jaxpr)
    results = _compile_cached(runs, program)(traced.consts, *jax.tree.leaves(arguments))
    return jax.tree.unflatten(jax.tree.structure(shapes), results)


def _is_at_most_batched(tree: PyTree) -> bool:
    """Whether no other transformation than `vmap` is tracing any of the leaves."""
    tracers = [leaf for leaf in jax.tree.leaves(tree) if isinstance(leaf, jax.core.Tracer)]
    for tracer in tracers:
        is_of_vmap = hasattr(tracer, "batch_dim")
        if not is_of_vmap or not _is_at_most_batched(tracer.val):
            return False
    return True


@dataclasses.dataclass(frozen=True)
class _CachedProgram:
    """A traced program that takes its constants as arguments.

    Two are equal if their descriptions, from `_describe_jaxpr`, are. They then compute the same.
    """

    description: Hashable
    jaxpr: Any = dataclasses.field(compare=False)


@functools.lru_cache(maxsize=_PROGRAMS_KEPT)
def _compile_cached(
    runs: compiling.Runs, program: _CachedProgram
) -> Callable[..., list[jax.Array]]:
    """A jitted function of the program's constants and arguments, shared by equal programs."""

    def rpb_jax_core(constants: list[jax.Array], *arguments: jax.Array) -> list[jax.Array]:
        return jax.core.eval_jaxpr(program.jaxpr, constants, *arguments)

    return compiling.jit(runs)(rpb_jax_core)


def _describe_jaxpr(jaxpr: Any, known: dict[int, Hashable]) -> Hashable:
    """All that decides what a program computes, as nested tuples that can be compared.

    Variables are numbered as they first occur. `known` holds the descriptions of the inner
    programs so far, by their id. The arguments are `Any` since JAX does not export their classes.
    """
    numbers: dict[Any, int] = {}

    def describe_variable(variable: Any) -> Hashable:
        is_literal = hasattr(variable, "val")
        if is_literal:
            return variable.aval, _describe_array(variable.val)
        return variable.aval, numbers.setdefault(variable, len(numbers))

    def describe_operation(operation: Any) -> Hashable:
        """One operation's primitive, context, parameters and variables, for comparing."""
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
    """An operation's parameter as a value that can be compared. It may be a program itself."""
    is_program = hasattr(value, "eqns")
    if is_program:
        if id(value) not in known:
            constants = tuple(map(_describe_array, getattr(value, "consts", ())))
            known[id(value)] = constants, _describe_jaxpr(getattr(value, "jaxpr", value), known)
        return known[id(value)]
    if isinstance(value, tuple | list):
        return tuple(_describe_parameter(item, known) for item in value)
    # What cannot be compared is never the same.
    return value if isinstance(value, Hashable) else object()


def _describe_array(array: object) -> Hashable:
    """A hash of a constant's bytes. One that is traced or mutable gets a value that equals none."""
    if isinstance(array, jax.core.Tracer | jax.Ref):
        return object()
    if isinstance(array, jax.Array) and is_key(array):
        array = jax.random.key_data(array)
    return hashlib.sha256(np.asarray(array).tobytes()).digest()
