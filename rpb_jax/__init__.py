"""Train a classifier and certify its true error with Recursive PAC-Bayes.

The public names are those in `__all__` here and in the `__all__` of `core`, `bounds`,
`posteriors`, `certificates`, `networks`, `presets`, `training`, `data` and `streams`. To read the
code, start at `core`, which is the method, and go on to `commands/train.py`. Each name is imported
when it is first used, so that `import rpb_jax.bounds` and `rpb --help` do not wait for Flax.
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
    from rpb_jax.base.errors import RpbError, RpbWarning
    from rpb_jax.certificates.accounting import certify
    from rpb_jax.certificates.certificate import Certificate
    from rpb_jax.commands.certify import certify_predictions
    from rpb_jax.commands.certify_recursion import certify_recursion
    from rpb_jax.commands.check import check
    from rpb_jax.commands.compare import Comparison, compare
    from rpb_jax.commands.export import Export, export
    from rpb_jax.commands.report import report
    from rpb_jax.commands.sweep import sweep
    from rpb_jax.commands.train import train
    from rpb_jax.commands.train_seeds import SeededRuns, train_seeds
    from rpb_jax.commands.verify import verify
    from rpb_jax.data.features.feature_map import FeatureMap
    from rpb_jax.engine.config import RunConfig
    from rpb_jax.engine.fitting import fit
    from rpb_jax.engine.measuring import measure
    from rpb_jax.engine.provenance import Posteriors
    from rpb_jax.engine.workspace import Progress
    from rpb_jax.networks.model import Model
    from rpb_jax.reports.check import Check
    from rpb_jax.reports.sweep import Sweep, load_sweep
    from rpb_jax.run import Run, load_run
    from rpb_jax.training.losses import Loss
    from rpb_jax.training.recipe import Recipe

# The module in which each public class and function is defined.
_HOMES = {
    "Certificate": "certificates.certificate",
    "Check": "reports.check",
    "Comparison": "commands.compare",
    "Export": "commands.export",
    "FeatureMap": "data.features.feature_map",
    "Loss": "training.losses",
    "Model": "networks.model",
    "Posteriors": "engine.provenance",
    "Progress": "engine.workspace",
    "Recipe": "training.recipe",
    "RpbError": "base.errors",
    "RpbWarning": "base.errors",
    "Run": "run",
    "RunConfig": "engine.config",
    "certify": "certificates.accounting",
    "certify_predictions": "commands.certify",
    "certify_recursion": "commands.certify_recursion",
    "check": "commands.check",
    "compare": "commands.compare",
    "export": "commands.export",
    "fit": "engine.fitting",
    "load_run": "run",
    "load_sweep": "reports.sweep",
    "measure": "engine.measuring",
    "report": "commands.report",
    "SeededRuns": "commands.train_seeds",
    "Sweep": "reports.sweep",
    "sweep": "commands.sweep",
    "train": "commands.train",
    "train_seeds": "commands.train_seeds",
    "verify": "commands.verify",
}

__all__ = [
    "Certificate",
    "Check",
    "Comparison",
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
    "certify_recursion",
    "check",
    "compare",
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
    """Imports a public class, function or subpackage when it is asked for."""
    if name in _HOMES:
        return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
    if name in __all__:
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
