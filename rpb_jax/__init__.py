"""Train a classifier and certify its true error with Recursive PAC-Bayes.

The public names are those in `__all__` here and in the `__all__` of `core`, `bounds`,
`posteriors`, `certificates`, `networks`, `presets`, `training`, `data` and `streams`. To read the
code, start at `core`, which is the method. Each name is imported when it is first used, so that
`import rpb_jax.bounds` and `rpb --help` do not wait for Flax.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from rpb_jax import (
        bounds,
        certificates,
        core,
        data,
        networks,
        posteriors,
        presets,
        streams,
        training,
    )
    from rpb_jax.api import train
    from rpb_jax.certificates import Certificate, certify
    from rpb_jax.checking import Check, check
    from rpb_jax.data import FeatureMap
    from rpb_jax.engine.config import RunConfig
    from rpb_jax.engine.fitting import fit
    from rpb_jax.engine.journal import Progress
    from rpb_jax.engine.measuring import measure
    from rpb_jax.engine.provenance import Posteriors
    from rpb_jax.errors import RpbError, RpbWarning
    from rpb_jax.exporting.export import Export, export
    from rpb_jax.networks import Model
    from rpb_jax.reports.page import report
    from rpb_jax.reports.sweep import Sweep, load_sweep
    from rpb_jax.run import Run, load_run
    from rpb_jax.seeds import SeededRuns, train_seeds
    from rpb_jax.stored_predictions import certify_predictions
    from rpb_jax.sweeps import sweep
    from rpb_jax.training import Loss, Recipe
    from rpb_jax.verification import verify

_HOMES = {
    "Certificate": "certificates",
    "Check": "checking",
    "Export": "exporting.export",
    "FeatureMap": "data",
    "Loss": "training",
    "Model": "networks",
    "Posteriors": "engine.provenance",
    "Progress": "engine.journal",
    "Recipe": "training",
    "RpbError": "errors",
    "RpbWarning": "errors",
    "Run": "run",
    "RunConfig": "engine.config",
    "certify": "certificates",
    "certify_predictions": "stored_predictions",
    "check": "checking",
    "export": "exporting.export",
    "fit": "engine.fitting",
    "load_run": "run",
    "load_sweep": "reports.sweep",
    "measure": "engine.measuring",
    "report": "reports.page",
    "SeededRuns": "seeds",
    "Sweep": "reports.sweep",
    "sweep": "sweeps",
    "train": "api",
    "train_seeds": "seeds",
    "verify": "verification",
}

__all__ = [
    "Certificate",
    "Check",
    "Export",
    "FeatureMap",
    "Loss",
    "Model",
    "Posteriors",
    "Progress",
    "Recipe",
    "RpbError",
    "RpbWarning",
    "Run",
    "RunConfig",
    "SeededRuns",
    "Sweep",
    "bounds",
    "certificates",
    "certify",
    "certify_predictions",
    "check",
    "core",
    "data",
    "export",
    "fit",
    "load_run",
    "load_sweep",
    "measure",
    "networks",
    "posteriors",
    "presets",
    "report",
    "streams",
    "sweep",
    "train",
    "train_seeds",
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
