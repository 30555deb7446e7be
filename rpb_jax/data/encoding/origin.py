"""What an encoder remembers of the data that it was fitted on, to know them again."""

import dataclasses


@dataclasses.dataclass(frozen=True)
class FittedOn:
    """The examples that an encoder has seen. No single row can be told from it.

    Attributes:
      digest: A hash of the data set's rows, in any order.
      fingerprint: That of its rows in their order. With the seed, it decides the shuffle.
      seed: The seed of the shuffle.
      n_reserved: How many first units of that shuffle it was fitted on.
    """

    digest: str | None
    fingerprint: str
    seed: int
    n_reserved: int
