"""All that a preset may know of a task: sizes and kinds, but no example."""

import dataclasses

from rpb_jax.data import Backbone, Encoder


@dataclasses.dataclass(frozen=True, kw_only=True)
class Problem:
    """The size and shape of a task.

    Attributes:
      n: The number of examples.
      input_shape: The shape of one input, plainly encoded.
      name: The data set's name.
      num_classes: The number of classes; None for a regression.
      is_table: Whether the inputs are named columns.
      is_embedded: Whether the inputs are a pretrained backbone's features, and nothing else.
      own_model: Whether the model or its weights are the user's, and expect the inputs as they are.
      fresh_layers: How many layers of the user's own model are trained from a random start.
    """

    n: int
    input_shape: tuple[int, ...]
    name: str = "arrays"
    num_classes: int | None = 2
    is_table: bool = False
    is_embedded: bool = False
    own_model: bool = False
    fresh_layers: int = 0

    @classmethod
    def of(cls, encoder: Encoder, n: int, name: str, *, own_model: bool = False) -> "Problem":
        """The problem that n examples with this encoding pose."""
        return cls(
            n=n,
            input_shape=encoder.input_shape,
            name=name,
            num_classes=None if encoder.classes is None else len(encoder.classes),
            is_table=encoder.columns is not None,
            is_embedded=_is_embedded(encoder),
            own_model=own_model,
        )

    @property
    def is_flat(self) -> bool:
        """Whether an input is one row of numbers."""
        return len(self.input_shape) == 1

    @property
    def is_images(self) -> bool:
        """Whether the inputs are large enough in two directions to be taken for pictures."""
        return len(self.input_shape) >= 2 and min(self.input_shape[:2]) >= 16


def _is_embedded(encoder: Encoder) -> bool:
    mapping = encoder.mapping
    if mapping is None or mapping.recorded.record.kind != Backbone.kind:
        return False
    return set(encoder.columns or ()) <= set(mapping.text_columns)
