"""The sizes of the chunks S_1 … S_T into which the shuffled examples are cut."""

import itertools
import math
from collections.abc import Sequence

from rpb_jax.base.arguments import as_number, as_tuple, as_whole
from rpb_jax.base.errors import RpbError

# "geometric", "uniform", or the chunks' sizes or fractions.
ChunkSplit = str | Sequence[float]


def chunk_sizes(
    n: int, split: ChunkSplit = "geometric", stages: int | None = None
) -> tuple[int, ...]:
    """Divides `n` examples into chunks, and returns their sizes. No chunk is empty.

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
    as_whole("the number of examples", n, least=0)
    if not isinstance(split, str):
        parts = [as_number("each part of split", part) for part in as_tuple("split", split)]
        if stages not in (None, len(parts)):
            raise RpbError(f"split lists {len(parts)} chunks, but stages is {stages}")
        return _size_listed_chunks(n, parts)
    if split not in ("geometric", "uniform"):
        raise RpbError(f"split must be geometric, uniform or a list of sizes, not {split!r}")
    stages = as_whole("stages", stages)
    _check_example_for_each_stage(n, stages)
    if split == "uniform":
        cuts = [n * t // stages for t in range(1, stages)]
    else:
        cuts = [n >> (stages - t) for t in range(1, stages)]
    return _size_chunks_between(cuts, n)


def _size_listed_chunks(n: int, parts: Sequence[float]) -> tuple[int, ...]:
    """Returns the chunks' sizes, from whole sizes that sum to n or from fractions that sum to 1."""
    if not parts or not all(0 < part < math.inf for part in parts):
        raise RpbError(f"every part of split must be positive, but it is {list(parts)}")
    are_sizes = sum(parts) == n and all(part == int(part) for part in parts)
    if are_sizes:
        return tuple(int(part) for part in parts)
    if not math.isclose(sum(parts), 1):
        raise RpbError(
            f"split sums to {sum(parts):g}: give whole sizes that sum to the {n} examples, "
            "or fractions that sum to 1"
        )
    _check_example_for_each_stage(n, len(parts))
    cuts = [round(n * fraction) for fraction in itertools.accumulate(parts[:-1])]
    return _size_chunks_between(cuts, n)


def _check_example_for_each_stage(n: int, stages: int) -> None:
    if stages > n:
        raise RpbError(f"more stages ({stages}) than examples ({n}): every stage needs one")


def _size_chunks_between(cuts: Sequence[int], n: int) -> tuple[int, ...]:
    """Returns the sizes of the chunks between 0, these rising positions and n.

    A cut is moved where a chunk would be empty, and no further than that needs.
    """
    edges = [0]
    for index, cut in enumerate(cuts):
        earliest = edges[-1] + 1
        later_chunks = len(cuts) - index
        latest = n - later_chunks
        edges.append(min(max(cut, earliest), latest))
    edges.append(n)
    return tuple(int(stop - start) for start, stop in itertools.pairwise(edges))
