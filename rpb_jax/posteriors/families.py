"""The families of posteriors by name. A stored run names its family, and never imports one."""

from typing import Any

from rpb_jax.base.errors import RpbError
from rpb_jax.posteriors.gaussian import Gaussian
from rpb_jax.posteriors.low_rank import LowRank

_POSTERIOR_FAMILIES: dict[str, type] = {"gaussian": Gaussian, "low_rank": LowRank}


def register(name: str, family: type) -> None:
    """Makes a `Posterior` class known, so that recipes can name it and runs can store it.

    For the built-in learner to train it, the class must be a `TrainablePosterior`. `LowRank` is a
    pattern to follow.

    Args:
      name: What `Recipe.posterior` and the stored files call it.
      family: The class. Register it again in every program that opens such a run.

    Raises:
      RpbError: If another class has this name already.
    """
    known = _POSTERIOR_FAMILIES.get(name, family)
    # A notebook's cell may define and register the same class twice.
    is_same_class = (
        known.__module__ == family.__module__ and known.__qualname__ == family.__qualname__
    )
    if not is_same_class:
        raise RpbError(f"the name {name!r} is taken by the family {known.__qualname__}")
    _POSTERIOR_FAMILIES[name] = family


def get_family(name: str) -> Any:
    """The `Posterior` class that is registered under this name. It refuses an unknown name."""
    if name not in _POSTERIOR_FAMILIES:
        names = ", ".join(_POSTERIOR_FAMILIES)
        raise RpbError(
            f"there is no posterior family {name!r}: choose from {names}, or call "
            "rpb_jax.posteriors.register first"
        )
    return _POSTERIOR_FAMILIES[name]


def get_family_name(posterior: object) -> str:
    """The name that this posterior's class is registered under. It refuses any other class."""
    for name, family in _POSTERIOR_FAMILIES.items():
        if type(posterior) is family:
            return name
    raise RpbError(
        f"a {type(posterior).__name__} cannot be stored before rpb_jax.posteriors.register has "
        "given its class a name"
    )
