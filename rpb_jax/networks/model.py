"""A model as its user describes it."""

import dataclasses
from collections.abc import Iterable, Sequence
from typing import Any

from rpb_jax.base.errors import RpbError
from rpb_jax.base.trees import PyTree


@dataclasses.dataclass(frozen=True)
class Model:
    """A model with its starting weights and the parts of it that stay fixed.

    The model is measured in evaluation mode, one example at a time; see `networks.build_network`.
    The statistics of Flax's `BatchNorm` may not come from evaluation examples. So they are fitted
    on the first 128 shuffled examples, or a tenth of a small data set, and frozen. A pretrained
    model keeps its own.

    For several inputs, give `train` a tuple of arrays, or a dict keyed by the model's arguments.
    A model with one argument gets the whole. A dict of plain columns is a table, unless the model
    requires arguments of those names.

    A stored run records the model's outputs on four synthetic inputs, and refuses a model that
    moves them by more than 0.1%. Other changes to its code go unnoticed, except within one process.

    Attributes:
      definition: A `flax.linen` module; a `flax.nnx` module; a function `apply_fn(params, x)`;
        or a factory, which is called with those of `num_classes`, `input_shape`, `rngs` and `key`
        that it names, and returns a module, a `Model` or the pair `(apply_fn, params)`. The model
        maps a batch of inputs to a batch of logits; a single logit serves for two classes. For
        Equinox, Haiku or plain JAX, give a factory that takes `key` and returns that pair.
      params: The mean of π_0: a linen module's variables, or the parameters of `apply_fn`.
      frozen: Parameters that are neither trained nor random, and so cost no KL: paths such as
        "Dense_0/kernel", their prefixes, or shell patterns.
      never_saw_data: Your declaration that weights which come with the model were made without
        any of the examples that it will be certified on. If they ever saw one, the certificate is
        false, and no check can tell. Such a model is refused without the declaration, and the
        certificate records it.
    """

    definition: Any
    params: PyTree | None = None
    frozen: Sequence[str] = ()
    never_saw_data: bool = False

    def __post_init__(self) -> None:
        """Makes `frozen` a tuple of patterns, and refuses fields of the wrong type."""
        is_list = isinstance(self.frozen, Iterable) and not isinstance(self.frozen, str)
        patterns = tuple(self.frozen) if is_list else (self.frozen,)
        if not all(isinstance(pattern, str) for pattern in patterns):
            raise RpbError(f"frozen must be paths of parameters, as text, not {self.frozen!r}")
        # The text "False" would count as a declaration.
        if self.never_saw_data not in (True, False, None):
            raise RpbError(f"never_saw_data must be True or False, not {self.never_saw_data!r}")
        object.__setattr__(self, "frozen", patterns)

    @property
    def is_built_in(self) -> bool:
        """Whether the model is built in: its definition is a name, or is left to the preset."""
        return isinstance(self.definition, str | None)
