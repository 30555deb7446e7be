"""A model as its user describes it."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from rpb_jax.base.errors import RpbError
from rpb_jax.base.trees import PyTree


@dataclasses.dataclass(frozen=True)
class Model:
    """A model with its starting weights and the parts of it that stay fixed.

    Attributes:
      definition: A `flax.linen` module; a `flax.nnx` module; a function `apply_fn(params, x)`;
        or a factory, which is called with those of `num_classes`, `input_shape`, `rngs` and `key`
        that it names, and returns a module, a `Model` or the pair `(apply_fn, params)`. The model
        maps a batch of inputs to a batch of logits.
      params: The mean of π_0: a linen module's variables, or the parameters of `apply_fn`.
      frozen: Parameters that are neither trained nor random: paths such as "Dense_0/kernel",
        their prefixes, or shell patterns.
      never_saw_data: Your declaration that weights which come with the model were made without
        any of the examples that it will be certified on. The certificate records it.
    """

    definition: Any
    params: PyTree | None = None
    frozen: Sequence[str] = ()
    never_saw_data: bool = False

    def __post_init__(self) -> None:
        frozen: Any = (self.frozen,) if isinstance(self.frozen, str) else self.frozen
        patterns = tuple(frozen) if hasattr(frozen, "__iter__") else (frozen,)
        if not all(isinstance(pattern, str) for pattern in patterns):
            raise RpbError(f"frozen must be paths of parameters, as text, not {self.frozen!r}")
        # The text "False" would count as a declaration.
        if self.never_saw_data not in (True, False, None):
            raise RpbError(f"never_saw_data must be True or False, not {self.never_saw_data!r}")
        object.__setattr__(self, "frozen", patterns)

    @property
    def is_built_in(self) -> bool:
        """Whether it is the name of a built-in model, or None for the preset's."""
        return isinstance(self.definition, str | None)
