import ast
import doctest
import graphlib
import importlib
import subprocess
import sys

import pytest

import rpb_jax
from tests.helpers import ROOT

# A layer imports only from those before it.
LAYERS = [
    "base",
    "bounds",
    "randomness",
    "posteriors",
    "sampling",
    "core",
    "certificates",
    "backend",
    "networks",
    "training",
    "data",
    "engine",
    "presets",
    "streaming",
    "store",
    "run",
    "exporting",
    "reports",
    "commands",
    "streams",
    "estimator",
    "cli",
]


def imports(path):
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_imports_point_one_way():
    package = ROOT / "rpb_jax"
    for path in set(package.rglob("*.py")) - set(package.glob("__*.py")):
        layer = path.relative_to(package).parts[0].removesuffix(".py")
        used = {name.split(".")[1] for name in imports(path) if name.startswith("rpb_jax.")}
        assert used <= set(LAYERS[: LAYERS.index(layer) + 1]), path


def test_experiments_use_the_public_api_alone():
    for path in (ROOT / "experiments").rglob("*.py"):
        for name in (name for name in imports(path) if name.startswith("rpb_jax.")):
            owner = rpb_jax
            for part in name.split(".")[1:]:
                assert part in owner.__all__, f"{path} imports {name}"
                owner = getattr(owner, part)


@pytest.mark.slow
def test_importing_changes_no_jax_setting():
    code = (
        "import jax; before = dict(jax.config.values); import rpb_jax.bounds, rpb_jax.certificates;"
        "assert before == dict(jax.config.values); import flax.nnx;"
        "before = dict(jax.config.values);"
        "from rpb_jax import *; assert before == dict(jax.config.values)"
    )
    subprocess.run([sys.executable, "-c", code], check=True, cwd=ROOT)


@pytest.mark.parametrize(
    "name",
    [
        "certificates.chunks",
        "certificates.methods",
        "certificates.thresholds",
        "posteriors.gaussian",
    ],
)
def test_doctests(name):
    result = doctest.testmod(importlib.import_module(f"rpb_jax.{name}"))
    assert result.attempted and not result.failed


def test_no_modules_import_each_other_in_a_circle():
    modules = {
        ".".join(path.relative_to(ROOT).with_suffix("").parts): path
        for path in (ROOT / "rpb_jax").rglob("*.py")
        if not path.name.startswith("__")
    }
    graph = {
        name: {part for used in imports(path) for part in (used, used.rpartition(".")[0])}
        & modules.keys()
        for name, path in modules.items()
    }
    assert "rpb_jax.core.training" in graph["rpb_jax.training.loop"]
    graphlib.TopologicalSorter(graph).prepare()
