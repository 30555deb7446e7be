"""A function as a flat list of JAX operations, which can be inspected and run piece by piece.

JAX promises no compatibility for the classes of a traced program, nor for where they are found.
So they are not imported, and `pyproject.toml` caps JAX at a version that the tests have passed on.
"""

import dataclasses
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any

import jax

# One step of a traced program (`jax.extend.core.JaxprEqn`), and what it reads and writes.
Operation = Any
Variable = Any
# Computes one operation from its inputs, or declines with None.
Replacement = Callable[..., jax.Array | None]
Values = dict[Variable, Any]


@dataclasses.dataclass(frozen=True)
class Program:
    """A traced function of PyTrees that returns one array."""

    operations: tuple[Operation, ...]
    inputs: tuple[Variable, ...]
    output: Variable
    constants: Values


def trace(function: Callable[..., jax.Array], *args: Any, inline: bool = True) -> Program:
    """Traces `function`. With `inline`, nested `jit` calls are written out and can hide nothing."""
    nested = jax.make_jaxpr(function)(*args)
    flat = nested
    if inline and any(operation.primitive.name == "jit" for operation in nested.jaxpr.eqns):
        flat = jax.make_jaxpr(lambda *leaves: _inline(nested, leaves))(*jax.tree.leaves(args))
    (output,) = flat.jaxpr.outvars
    constants = dict(zip(flat.jaxpr.constvars, flat.consts, strict=True))
    return Program(tuple(flat.jaxpr.eqns), tuple(flat.jaxpr.invars), output, constants)


def run(operations: Iterable[Operation], values: Values, rules: Mapping[str, Replacement]) -> None:
    """Runs the operations, each by its rule if it has one, and adds the results to `values`."""
    for operation in operations:
        arguments = [read(values, variable) for variable in operation.invars]
        rule = rules.get(operation.primitive.name)
        result = None if rule is None else rule(*arguments, **operation.params)
        results = bind(operation, *arguments) if result is None else [result]
        values.update(zip(operation.outvars, results, strict=True))


def call(
    rules: Mapping[str, Replacement],
    function: Callable[..., jax.Array],
    *args: Any,
    inline: bool = True,
) -> jax.Array:
    """`function(*args)`, with the rules standing in for JAX's own operations."""
    program = trace(function, *args, inline=inline)
    values = program.constants | dict(zip(program.inputs, jax.tree.leaves(args), strict=True))
    run(program.operations, values, rules)
    return read(values, program.output)


def dependents(operations: Iterable[Operation], sources: Iterable[Variable]) -> set[Variable]:
    """The sources, and all variables that are computed from one of them."""
    found = set(sources)
    for operation in operations:
        if not found.isdisjoint(variables(operation.invars)):
            found.update(operation.outvars)
    return found


def needed(
    operations: Sequence[Operation], targets: Iterable[Variable], known: Collection[Variable] = ()
) -> list[Operation]:
    """The operations that compute the targets, in order, if the `known` variables are given."""
    wanted, found = {var for var in variables(targets) if var not in known}, []
    for operation in reversed(operations):
        if not wanted.isdisjoint(operation.outvars):
            found.append(operation)
            wanted.update(var for var in variables(operation.invars) if var not in known)
    return found[::-1]


def variables(operands: Iterable[Variable]) -> list[Variable]:
    """The operands that are no literals, each once."""
    return list(dict.fromkeys(var for var in operands if not is_literal(var)))


def is_literal(variable: Variable) -> bool:
    """Whether this is a number written into the program."""
    return hasattr(variable, "val")


def read(values: Values, variable: Variable) -> Any:
    """The value of a variable or of a literal."""
    return variable.val if is_literal(variable) else values[variable]


def bind(operation: Operation, *arguments: Any) -> list[Any]:
    """Applies one operation as JAX would."""
    primitive = operation.primitive
    with operation.ctx.manager:
        result = primitive.bind(*arguments, **primitive.get_bind_params(operation.params))
    return list(result) if primitive.multiple_results else [result]


def _inline(closed: Any, arguments: Iterable[Any]) -> list[Any]:
    values = dict(zip(closed.jaxpr.constvars, closed.consts, strict=True))
    values.update(zip(closed.jaxpr.invars, arguments, strict=True))
    for operation in closed.jaxpr.eqns:
        if operation.primitive.name == "jit":
            inputs = [read(values, variable) for variable in operation.invars]
            results = _inline(operation.params["jaxpr"], inputs)
            values.update(zip(operation.outvars, results, strict=True))
        else:
            run([operation], values, {})
    return [read(values, variable) for variable in closed.jaxpr.outvars]
