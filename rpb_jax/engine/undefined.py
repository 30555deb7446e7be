"""Names the example on which a model's outputs are NaN, and the likely cause."""

import contextlib
from collections.abc import Iterator

import jax
import numpy as np

from rpb_jax.data import Examples
from rpb_jax.data.dataset import Several
from rpb_jax.networks import Network
from rpb_jax.training.loop import DivergedError

_BLOCK = 256


@contextlib.contextmanager
def as_cause(network: Network, examples: Examples) -> Iterator[None]:
    """Keeps the learning rate from being blamed where even the starting weights give NaN."""
    try:
        yield
    except DivergedError as error:
        if found := first_example(network, examples):
            raise DivergedError(
                f"the model's outputs are NaN before any training. {found}"
            ) from error
        raise


def first_example(network: Network, examples: Examples) -> str | None:
    """The `cause` of the first example, in the source's order, that gives NaN from the start."""
    apply, positions = jax.jit(Network.apply), np.argsort(examples._order)
    for start in range(0, 0 if network.is_stock else len(positions), _BLOCK):
        block = np.resize(positions[start : start + _BLOCK], _BLOCK)
        is_undefined = np.isnan(apply(network, network.mean, examples.take(block)[0])).any(axis=1)
        if is_undefined.any():
            return cause(examples, block[is_undefined.argmax()])
    return None


def cause(examples: Examples, position: int) -> str:
    """A sentence that names the example at this position by its row in the source."""
    row, x = int(examples._order[position]), examples._x
    if isinstance(x, Several):
        arrays = [np.ravel(array[row]) for array in x.arrays]
    else:
        arrays = [examples.take(np.array([position]))[0].ravel()]
    if indices := [
        int(value) for a in arrays if a.dtype.kind in "iu" for value in (a.min(), a.max())
    ]:
        return (
            f"The first is example {row}, counted from 0, which holds the index "
            f"{max(indices, key=abs)}: an embedding gives NaN for a token past its vocabulary."
        )
    return f"The first is example {row}, counted from 0: check the model on its inputs."
