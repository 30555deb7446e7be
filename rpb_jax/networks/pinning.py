"""Keeps JAX from running an old trace of a function that now computes something else.

JAX knows a function by its identity. One that reads a global, or closes over an array that is
changed, is therefore run as it was when it was first traced.
"""

import dataclasses
import hashlib
import re
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from rpb_jax.base.trees import PyTree
from rpb_jax.sampling.program import is_literal

# A context whose value is part of the key of all JAX's caches, so also of a `jit` or `scan` inside
# the user's function.
_cache_context = jax.make_user_context(None)


@dataclasses.dataclass(frozen=True, eq=False)
class Pinned:
    """A function with a digest of what it computed when it was pinned.

    Two are equal only if function and digest are, so it is safe as a static argument of `jit`.

    Attributes:
      function: What a call runs.
      digest: A hash of its traced program and of the constants in it.
      arguments: The shapes and types that it was traced with.
    """

    function: Callable[..., Any]
    digest: str
    arguments: tuple[PyTree, ...]

    def __call__(self, *args: Any) -> Any:
        with _cache_context(self.digest):
            return self.function(*args)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Pinned):
            return NotImplemented
        return self.digest == other.digest and self.function is other.function

    def __hash__(self) -> int:
        return hash(self.digest)

    def has_changed(self) -> bool:
        """Whether the function computes something else now. It is traced again to find out."""
        return _hash_traced_program(self.function, self.arguments) != self.digest


def pin(function: Callable[..., Any], *args: PyTree) -> Pinned:
    """The function with a digest of what it computes right now, by which JAX's caches know it.

    Args:
      function: A function that JAX can trace. A `Pinned` one is pinned anew.
      *args: Its arguments, as arrays or `jax.ShapeDtypeStruct`s. Their values do not matter.
    """
    if isinstance(function, Pinned):
        function = function.function
    arguments = jax.tree.map(
        lambda leaf: jax.ShapeDtypeStruct(np.shape(leaf), jnp.result_type(leaf)), args
    )
    return Pinned(function, _hash_traced_program(function, arguments), arguments)


def _hash_traced_program(function: Callable[..., Any], arguments: tuple[PyTree, ...]) -> str:
    """Traces the function afresh, and hashes the program's text and the values of its constants."""
    # With a new context and a new lambda, no cache of JAX's has an older trace to offer.
    with _cache_context(object()):
        program = jax.make_jaxpr(lambda *args: function(*args))(*arguments)
    # The text names callbacks by their address, and leaves the values of arrays out.
    text = re.sub(r" at 0x[0-9a-f]+", "", str(program))
    digest = hashlib.sha256(text.encode())
    for constant in _find_program_constants(program):
        if isinstance(constant, jax.Ref):
            constant = constant[...]
        if jax.dtypes.issubdtype(jnp.result_type(constant), jax.dtypes.prng_key):
            constant = jax.random.key_data(constant)
        digest.update(np.asarray(constant).tobytes())
    return digest.hexdigest()


def _find_program_constants(program: Any) -> Iterator[Any]:
    """The constants and literals of a jaxpr, closed or not, and of all that are nested in it."""
    yield from getattr(program, "consts", ())
    body = getattr(program, "jaxpr", program)
    operands = [variable for operation in body.eqns for variable in operation.invars]
    for variable in (*operands, *body.outvars):
        if is_literal(variable):
            yield variable.val
    for operation in body.eqns:
        for setting in jax.tree.leaves(list(operation.params.values())):
            is_nested_program = hasattr(setting, "eqns")
            if is_nested_program:
                yield from _find_program_constants(setting)
