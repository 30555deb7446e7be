"""A function as a flat list of JAX operations, which can be inspected and run piece by piece.

JAX promises no compatibility for the classes of a traced program, nor for where they are found.
So they are not imported, and `pyproject.toml` caps JAX at a version that the tests have passed on.
"""

import dataclasses
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any

import jax

# One step of a traced program: a `jax.extend.core.JaxprEqn`.
Operation = Any
# What a step reads or writes: a `jax.extend.core.Var` or `Literal`.
Variable = Any
# Computes an operation from its operands and parameters, or returns None to leave it to JAX.
Replacement = Callable[..., jax.Array | None]
# The arrays that a program's variables hold so far.
Values = dict[Variable, Any]


@dataclasses.dataclass(frozen=True)
class Program:
    """A traced function of PyTrees that returns one array.

    Attributes:
      operations: Its steps, in order.
      inputs: A variable for each leaf of its arguments.
      output: The variable of its result.
      constants: The arrays that the function closes over.
    """

    operations: tuple[Operation, ...]
    inputs: tuple[Variable, ...]
    output: Variable
    constants: Values


def trace(function: Callable[..., jax.Array], *args: Any, inline: bool = True) -> Program:
    """Traces `function`. With `inline`, nested `jit` calls are written out and can hide nothing."""
    nested = jax.make_jaxpr(function)(*args)
    flat = nested
    calls_jit = any(operation.primitive.name == "jit" for operation in nested.jaxpr.eqns)
    if inline and calls_jit:
        flat = jax.make_jaxpr(lambda *leaves: _run_inlined(nested, leaves))(*jax.tree.leaves(args))
    (output,) = flat.jaxpr.outvars
    constants = dict(zip(flat.jaxpr.constvars, flat.consts, strict=True))
    return Program(tuple(flat.jaxpr.eqns), tuple(flat.jaxpr.invars), output, constants)


def run_operations(
    operations: Iterable[Operation], values: Values, rules: Mapping[str, Replacement]
) -> None:
    """Runs the operations in order, and adds their results to `values`.

    `rules` holds replacements by the name of a primitive. JAX runs whatever they leave.
    """
    for operation in operations:
        arguments = [read_variable(values, variable) for variable in operation.invars]
        rule = rules.get(operation.primitive.name)
        result = None if rule is None else rule(*arguments, **operation.params)
        results = bind(operation, *arguments) if result is None else [result]
        values.update(zip(operation.outvars, results, strict=True))


def call_with_rules(
    rules: Mapping[str, Replacement],
    function: Callable[..., jax.Array],
    *args: Any,
    inline: bool = True,
) -> jax.Array:
    """`function(*args)`, with the rules standing in for JAX's own operations."""
    program = trace(function, *args, inline=inline)
    values = program.constants | dict(zip(program.inputs, jax.tree.leaves(args), strict=True))
    run_operations(program.operations, values, rules)
    return read_variable(values, program.output)


def find_dependents(operations: Iterable[Operation], sources: Iterable[Variable]) -> set[Variable]:
    """The sources, and all variables that are computed from one of them."""
    found = set(sources)
    for operation in operations:
        if not found.isdisjoint(list_variables(operation.invars)):
            found.update(operation.outvars)
    return found


def find_needed_operations(
    operations: Sequence[Operation], targets: Iterable[Variable], known: Collection[Variable] = ()
) -> list[Operation]:
    """The operations that compute the targets, in order, if the `known` variables are given."""
    wanted = {var for var in list_variables(targets) if var not in known}
    found = []
    for operation in reversed(operations):
        if not wanted.isdisjoint(operation.outvars):
            found.append(operation)
            wanted.update(var for var in list_variables(operation.invars) if var not in known)
    return found[::-1]


def list_variables(operands: Iterable[Variable]) -> list[Variable]:
    """The operands that are not literals, each once and in order."""
    return list(dict.fromkeys(var for var in operands if not is_literal(var)))


def is_literal(variable: Variable) -> bool:
    """Whether this is a number written into the program."""
    return hasattr(variable, "val")


def read_variable(values: Values, variable: Variable) -> Any:
    """The value of a variable or of a literal."""
    return variable.val if is_literal(variable) else values[variable]


def bind(operation: Operation, *arguments: Any) -> list[Any]:
    """Applies one operation as JAX would."""
    primitive = operation.primitive
    with operation.ctx.manager:
        result = primitive.bind(*arguments, **primitive.get_bind_params(operation.params))
    return list(result) if primitive.multiple_results else [result]


def _run_inlined(closed: Any, arguments: Iterable[Any]) -> list[Any]:
    """Runs a `ClosedJaxpr` on the arguments, and runs the body of each `jit` in it in its place."""
    values = dict(zip(closed.jaxpr.constvars, closed.consts, strict=True))
    values.update(zip(closed.jaxpr.invars, arguments, strict=True))
    for operation in closed.jaxpr.eqns:
        if operation.primitive.name == "jit":
            inputs = [read_variable(values, variable) for variable in operation.invars]
            results = _run_inlined(operation.params["jaxpr"], inputs)
            values.update(zip(operation.outvars, results, strict=True))
        else:
            run_operations([operation], values, rules={})
    return [read_variable(values, variable) for variable in closed.jaxpr.outvars]
