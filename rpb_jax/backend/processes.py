"""What several processes need to act as one."""

import contextlib
from collections.abc import Iterator
from typing import TypeVar

import jax
import numpy as np

Tree = TypeVar("Tree")

# The second keeps the compilation cache from answering with a program that has call stacks.
_WITHOUT_CALL_STACKS = {
    "jax_traceback_in_locations_limit": 0,
    "jax_compilation_cache_include_metadata_in_key": True,
}


@contextlib.contextmanager
def identical_programs() -> Iterator[None]:
    """Has all processes compile the very same programs, from whichever line or path they call.

    A compiled program records the Python call stack, and jax 0.12 tags the messages between CPU
    processes with a hash of the program. With unequal tags each waits for the other.
    """
    settings = _WITHOUT_CALL_STACKS if jax.process_count() > 1 else {}
    before = {name: getattr(jax.config, name) for name in settings}
    for name, value in settings.items():
        jax.config.update(name, value)
    try:
        yield
    finally:
        for name, value in before.items():
            jax.config.update(name, value)


@identical_programs()
def from_first_process(tree: Tree | None, template: Tree) -> Tree | None:
    """Gives every process what the first one found, so that hosts need share no disk."""
    if jax.process_count() == 1:
        return tree
    from jax.experimental import multihost_utils

    if not multihost_utils.broadcast_one_to_all(np.array(tree is not None)):
        return None

    def broadcast(leaf: np.ndarray) -> np.ndarray:
        # As bytes: 64-bit numbers would be narrowed on the way.
        leaf = np.asarray(leaf)
        sent = multihost_utils.broadcast_one_to_all(np.frombuffer(leaf.tobytes(), np.uint8))
        return np.asarray(sent, np.uint8).view(leaf.dtype).reshape(leaf.shape)

    return jax.tree.map(broadcast, template if tree is None else tree)
