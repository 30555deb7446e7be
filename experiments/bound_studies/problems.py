"""Finite classes whose true risks are known, with their samples enumerated or simulated."""

import dataclasses
import itertools
from collections.abc import Sequence

import numpy as np
from scipy import stats


@dataclasses.dataclass(frozen=True)
class Problem:
    """A finite class of classifiers, and their losses on many samples.

    Attributes:
      losses: In the shape (samples, classifiers, examples).
      risks: Each classifier's true risk.
      chunks: The sizes of the parts into which a recursion cuts a sample.
      support: The values that a loss can take.
      probabilities: That of each sample if all are listed; None if they are drawn at random.
    """

    losses: np.ndarray
    risks: np.ndarray
    chunks: tuple[int, ...]
    support: tuple[float, ...] = (0.0, 1.0)
    probabilities: np.ndarray | None = None


def list_counts(n: int, outcomes: int) -> np.ndarray:
    """Lists every way to divide n examples among a number of outcomes, one way to a row."""
    rows = []
    for all_but_last in itertools.product(range(n + 1), repeat=outcomes - 1):
        last = n - sum(all_but_last)
        if last >= 0:
            rows.append((*all_but_last, last))
    return np.array(rows)


def draw_independent(
    seed: int, risks: np.ndarray, chunks: Sequence[int], samples: int, *, halves: float = 0.0
) -> Problem:
    """Draws samples for classifiers that err independently, the easiest class to overfit.

    `risks` has each classifier's chance of an error, and `chunks` the sizes of a sample's parts. A
    fraction `halves` of the losses is ½ instead, which lowers the variance.
    """
    rng = np.random.default_rng(seed)
    shape = samples, len(risks), sum(chunks)
    losses = (rng.random(shape, np.float32) < risks[:, None]).astype(np.float16)
    if not halves:
        return Problem(losses, risks, tuple(chunks))
    losses[rng.random(shape, np.float32) < halves] = 0.5
    risks = halves / 2 + (1 - halves) * risks
    return Problem(losses, risks, tuple(chunks), support=(0.0, 0.5, 1.0))


def enumerate_samples(masses: Sequence[float], chunks: Sequence[int]) -> Problem:
    """Lists all samples, up to the order within a chunk, from a few points with these masses.

    The class has a classifier for every pattern of 0-1 losses on the points.
    """
    points = np.arange(len(masses))
    patterns = np.array(list(itertools.product([0, 1], repeat=len(points))), np.float16)
    possible_counts = [list_counts(size, len(points)) for size in chunks]
    samples = []
    probabilities = []
    for counts_by_chunk in itertools.product(*possible_counts):
        samples.append(np.concatenate([np.repeat(points, counts) for counts in counts_by_chunk]))
        probabilities.append(stats.multinomial.pmf(counts_by_chunk, chunks, masses).prod())
    return Problem(
        losses=patterns[:, np.array(samples)].swapaxes(0, 1),
        risks=patterns.astype(float) @ np.asarray(masses),
        chunks=tuple(chunks),
        probabilities=np.array(probabilities),
    )
