"""Chunk sizes. They depend on the number of examples alone, never on their values."""

import itertools
import math
from collections.abc import Sequence

from rpb_jax.certificates import checks
from rpb_jax.errors import RpbError

Split = str | Sequence[float]


def chunk_sizes(n: int, split: Split = "geometric", stages: int | None = None) -> tuple[int, ...]:
    """Divides `n` examples into chunks that are never empty.

    Args:
      n: The number of examples.
      split: "geometric" (the last chunk is half of all, the one before it half of the rest, and
        so on), "uniform", sizes that sum to `n`, or fractions that sum to 1.
      stages: The number of chunks. A list of sizes or fractions implies it.

    >>> chunk_sizes(60000, "geometric", 4)
    (7500, 7500, 15000, 30000)
    >>> chunk_sizes(10, (0.7, 0.3))
    (7, 3)
    """
    checks.whole("the number of examples", n, least=0)
    if not isinstance(split, str):
        split = [checks.number("each part of split", x) for x in checks.listed("split", split)]
        if stages not in (None, len(split)):
            raise RpbError(f"split lists {len(split)} chunks, but stages is {stages}")
        return _listed(n, split)
    if split not in ("geometric", "uniform"):
        raise RpbError(f"split must be geometric, uniform or a list of sizes, not {split!r}")
    stages = checks.whole("stages", stages)
    _require_enough(n, stages)
    if split == "uniform":
        return _between([n * t // stages for t in range(1, stages)], n)
    return _between([n >> (stages - t) for t in range(1, stages)], n)


def _listed(n: int, split: Sequence[float]) -> tuple[int, ...]:
    if len(split) == 0 or not all(0 < part < math.inf for part in split):
        raise RpbError(f"every part of split must be positive, but it is {list(split)}")
    if sum(split) == n and all(part == int(part) for part in split):
        return tuple(int(part) for part in split)
    if not math.isclose(sum(split), 1):
        raise RpbError(
            f"split sums to {sum(split):g}: give whole sizes that sum to the {n} examples, "
            "or fractions that sum to 1"
        )
    _require_enough(n, len(split))
    return _between([round(n * done) for done in itertools.accumulate(split[:-1])], n)


def _require_enough(n: int, stages: int) -> None:
    if stages > n:
        raise RpbError(f"more stages ({stages}) than examples ({n}): every stage needs one")


def _between(cuts: Sequence[int], n: int) -> tuple[int, ...]:
    """The sizes between `cuts`, each moved as little as leaves every chunk an example."""
    edges = [0]
    for index, cut in enumerate(cuts):
        edges.append(min(max(cut, edges[-1] + 1), n - (len(cuts) - index)))
    return tuple(int(stop - start) for start, stop in itertools.pairwise([*edges, n]))
