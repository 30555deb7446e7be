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
import numpy as np

from rpb_jax.base.trees import PyTree
from rpb_jax.sampling.program import is_literal

# Part of the key of all JAX's caches, so also of a `jit` or `scan` inside the user's function.
_version = jax.make_user_context(None)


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
        with _version(self.digest):
            return self.function(*args)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Pinned):
            return NotImplemented
        return self.digest == other.digest and self.function is other.function

    def __hash__(self) -> int:
        return hash(self.digest)

    def has_changed(self) -> bool:
        """Whether the function computes something else now. It is traced again to find out."""
        return _digest(self.function, self.arguments) != self.digest


def pin(function: Callable[..., Any], *args: PyTree) -> Pinned:
    """The function, keyed by what it computes right now.

    Args:
      function: A function that JAX can trace. A `Pinned` one is pinned anew.
      *args: Its arguments, as arrays or `jax.ShapeDtypeStruct`s. Their values do not matter.
    """
    function = function.function if isinstance(function, Pinned) else function
    arguments = jax.tree.map(
        lambda leaf: jax.ShapeDtypeStruct(np.shape(leaf), jax.numpy.result_type(leaf)), args
    )
    return Pinned(function, _digest(function, arguments), arguments)


def _digest(function: Callable[..., Any], arguments: tuple[PyTree, ...]) -> str:
    with _version(object()):
        program = jax.make_jaxpr(lambda *args: function(*args))(*arguments)
    # The text names callbacks by their address, and leaves the values of arrays out.
    digest = hashlib.sha256(re.sub(r" at 0x[0-9a-f]+", "", str(program)).encode())
    for constant in _constants(program):
        constant = constant[...] if isinstance(constant, jax.Ref) else constant
        if jax.dtypes.issubdtype(jax.numpy.result_type(constant), jax.dtypes.prng_key):
            constant = jax.random.key_data(constant)
        digest.update(np.asarray(constant).tobytes())
    return digest.hexdigest()


def _constants(program: Any) -> Iterator[Any]:
    """The constants of a jaxpr, closed or not, and of all that are nested in it."""
    yield from getattr(program, "consts", ())
    body = getattr(program, "jaxpr", program)
    operands = [variable for operation in body.eqns for variable in operation.invars]
    yield from (var.val for var in (*operands, *body.outvars) if is_literal(var))
    for operation in body.eqns:
        for setting in jax.tree.leaves(list(operation.params.values())):
            if hasattr(setting, "eqns"):
                yield from _constants(setting)
