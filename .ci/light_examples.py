"""Runs the examples of `bounds`, `posteriors` and `core` where only jax and optax are installed.

These are the docstrings' examples, and the code of their pages in the manual. A page is run up to
its first block that imports a library for models.
"""

import doctest
import importlib
import importlib.util
import pathlib
import pkgutil
import re

DOCS = pathlib.Path(__file__).parents[1] / "docs"
PACKAGES = ("rpb_jax.bounds", "rpb_jax.posteriors", "rpb_jax.core")
PAGES = ("core.md",)
_BLOCK = re.compile(r"```python\n(.*?)```", re.DOTALL)
_MODEL_LIBRARY = re.compile(r"^(import|from) .*\b(flax|equinox|haiku)\b", re.MULTILINE)


def run_docstrings(package_name: str) -> None:
    """Imports every module of the package, and runs the examples in its docstrings."""
    package = importlib.import_module(package_name)
    for found in pkgutil.iter_modules(package.__path__, f"{package_name}."):
        if doctest.testmod(importlib.import_module(found.name)).failed:
            raise SystemExit(f"An example in {found.name} failed.")


def run_page(page: pathlib.Path) -> None:
    """Runs the page's blocks of Python in one namespace."""
    namespace = {"__name__": "manual"}
    for number, block in enumerate(_BLOCK.findall(page.read_text(encoding="utf-8"))):
        if _MODEL_LIBRARY.search(block):
            if number == 0:
                raise SystemExit(f"{page.name} has no example for jax and optax alone.")
            return
        exec(compile(block, page.name, "exec"), namespace)


def main() -> None:
    if importlib.util.find_spec("flax") or importlib.util.find_spec("msgspec"):
        raise SystemExit("This environment has more than jax and optax, so it proves nothing.")
    for package_name in PACKAGES:
        run_docstrings(package_name)
    for name in PAGES:
        run_page(DOCS / name)


if __name__ == "__main__":
    main()
