"""Finite classes whose true risks are known, with their samples enumerated or simulated."""

import dataclasses
import itertools
from collections.abc import Sequence

import numpy as np
from scipy import stats


@dataclasses.dataclass(frozen=True)
class Problem:
    """Samples of a problem. Losses lie in `support`, and examples are cut into `chunks`."""

    losses: np.ndarray  # (samples, classifiers, examples)
    risks: np.ndarray  # (classifiers,)
    chunks: tuple[int, ...]
    support: tuple[float, ...] = (0.0, 1.0)
    # The probability of each sample if all are listed; None if they are drawn at random.
    probabilities: np.ndarray | None = None


def all_counts(n: int, outcomes: int) -> np.ndarray:
    """Every way to divide n examples among the outcomes, one to a row."""
    heads = [h for h in itertools.product(range(n + 1), repeat=outcomes - 1) if sum(h) <= n]
    return np.array([(*head, n - sum(head)) for head in heads])


def independent(
    seed: int, risks: np.ndarray, chunks: Sequence[int], samples: int, *, halves: float = 0.0
) -> Problem:
    """Classifiers that err independently of each other, the easiest class to overfit.

    A fraction `halves` of the losses is ½ instead, which lowers the variance.
    """
    rng = np.random.default_rng(seed)
    shape = samples, len(risks), sum(chunks)
    losses = (rng.random(shape, np.float32) < risks[:, None]).astype(np.float16)
    if not halves:
        return Problem(losses, risks, tuple(chunks))
    losses[rng.random(shape, np.float32) < halves] = 0.5
    return Problem(losses, halves / 2 + (1 - halves) * risks, tuple(chunks), (0.0, 0.5, 1.0))


def enumerated(masses: Sequence[float], chunks: Sequence[int]) -> Problem:
    """All 0-1 loss patterns on a few points, and all samples up to the order within a chunk."""
    patterns = np.array(list(itertools.product([0, 1], repeat=len(masses))), np.float16)
    points, probabilities = [], []
    for counts in itertools.product(*(all_counts(size, len(masses)) for size in chunks)):
        points.append(np.concatenate([np.repeat(np.arange(len(masses)), row) for row in counts]))
        probabilities.append(stats.multinomial.pmf(counts, chunks, masses).prod())
    return Problem(
        losses=patterns[:, np.array(points)].swapaxes(0, 1),
        risks=patterns.astype(float) @ np.asarray(masses),
        chunks=tuple(chunks),
        probabilities=np.array(probabilities),
    )
