"""What an encoder remembers of the data that it was fitted on, to know them again."""

import dataclasses


@dataclasses.dataclass(frozen=True)
class FittedOn:
    """The rows that an encoder has seen. Like the encoder, it depends on no others.

    Attributes:
      seed: The seed of the shuffle.
      n_reserved: How many first rows, or groups, of that shuffle it was fitted on.
      digest: One hash of all their rows.
    """

    seed: int
    n_reserved: int
    digest: str
