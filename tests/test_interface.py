"""The public names: that all are documented."""

import importlib
import inspect
import re

from tests.helpers import ROOT

REFERENCE = re.findall(r"^::: (\S+)", (ROOT / "docs/api.md").read_text("utf-8"), re.MULTILINE)


def public_objects():
    for module in map(importlib.import_module, REFERENCE):
        yield from ((f"{module.__name__}.{name}", getattr(module, name)) for name in module.__all__)


def test_every_public_module_is_in_the_reference_and_every_name_has_a_docstring():
    for name, found in public_objects():
        if inspect.ismodule(found):
            assert name in REFERENCE
        # A dataclass or a named tuple without a docstring is given its signature as one.
        assert not (found.__doc__ or f"{found.__name__}(").startswith(f"{found.__name__}("), name


def test_documented_arguments_are_the_real_ones():
    for name, function in ((n, f) for n, f in public_objects() if inspect.isfunction(f)):
        if section := re.search(r"^Args:\n((?:  .*\n?)*)", inspect.getdoc(function), re.MULTILINE):
            documented = re.findall(r"^  \**(\w+):", section[1], re.MULTILINE)
            assert documented == list(inspect.signature(function).parameters), name
