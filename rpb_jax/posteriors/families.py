"""The families of posteriors by name. A stored run names its family, and never imports one."""

from typing import Any

from rpb_jax.base.errors import RpbError
from rpb_jax.posteriors.gaussian import Gaussian
from rpb_jax.posteriors.low_rank import LowRank

_FAMILIES: dict[str, Any] = {"gaussian": Gaussian, "low_rank": LowRank}


def register(name: str, family: type) -> None:
    """Makes a `Posterior` class known, so that recipes can name it and runs can store it.

    Args:
      name: What `Recipe.posterior` and the stored files call it.
      family: The class. Register it again in every program that opens such a run.
    """
    known = _FAMILIES.get(name, family)
    # A notebook's cell may define and register the same class twice.
    if (known.__module__, known.__qualname__) != (family.__module__, family.__qualname__):
        raise RpbError(f"the name {name!r} is taken by the family {known.__qualname__}")
    _FAMILIES[name] = family


def family_named(name: str) -> Any:
    """The class that is registered under this name."""
    if name not in _FAMILIES:
        raise RpbError(
            f"there is no posterior family {name!r}: choose from {', '.join(_FAMILIES)}, or call "
            "rpb_jax.posteriors.register first"
        )
    return _FAMILIES[name]


def name_of(posterior: object) -> str:
    """The name that this posterior's class is registered under."""
    for name, family in _FAMILIES.items():
        if type(posterior) is family:
            return name
    raise RpbError(
        f"a {type(posterior).__name__} cannot be stored before rpb_jax.posteriors.register has "
        "given its class a name"
    )
