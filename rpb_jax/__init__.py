"""Train a classifier and certify its true error with Recursive PAC-Bayes.

The public names are those in `__all__` here and in the `__all__` of `bounds`, `certificates`,
`networks`, `training`, `data` and `streams`. Each is imported when it is first used, so that
`import rpb_jax.bounds` and `rpb --help` do not wait for Flax.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from rpb_jax import bounds, certificates, data, networks, streams, training
    from rpb_jax.certificates import Certificate, certify
    from rpb_jax.errors import RpbError, RpbWarning
    from rpb_jax.networks import Model
    from rpb_jax.reports.page import report
    from rpb_jax.runs.fitting import Posteriors, fit
    from rpb_jax.runs.journal import Progress
    from rpb_jax.runs.measuring import measure
    from rpb_jax.runs.pipeline import train
    from rpb_jax.runs.run import Run, load_run
    from rpb_jax.runs.verification import verify
    from rpb_jax.training import Loss, Recipe

_HOMES = {
    "Certificate": "certificates",
    "Loss": "training",
    "Model": "networks",
    "Posteriors": "runs.fitting",
    "Progress": "runs.journal",
    "Recipe": "training",
    "RpbError": "errors",
    "RpbWarning": "errors",
    "Run": "runs.run",
    "certify": "certificates",
    "fit": "runs.fitting",
    "load_run": "runs.run",
    "measure": "runs.measuring",
    "report": "reports.page",
    "train": "runs.pipeline",
    "verify": "runs.verification",
}

__all__ = [
    "Certificate",
    "Loss",
    "Model",
    "Posteriors",
    "Progress",
    "Recipe",
    "RpbError",
    "RpbWarning",
    "Run",
    "bounds",
    "certificates",
    "certify",
    "data",
    "fit",
    "load_run",
    "measure",
    "networks",
    "report",
    "streams",
    "train",
    "training",
    "verify",
]


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
    if name in __all__:
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
