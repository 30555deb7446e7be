"""The public names: that the released ones still fit their callers, and that all are documented."""

import importlib
import inspect
import operator
import re

import pytest

import rpb_jax
from rpb_jax.cli.main import flags_of
from tests.helpers import ROOT, read_json

# For each name its parameters: "*" starts the keyword-only ones, and "=" marks a default.
RELEASED = read_json(ROOT / "tests/released_interface.json")
REFERENCE = re.findall(r"^::: (\S+)", (ROOT / "docs/api.md").read_text("utf-8"), re.MULTILINE)


def public_objects():
    for module in map(importlib.import_module, REFERENCE):
        yield from ((f"{module.__name__}.{name}", getattr(module, name)) for name in module.__all__)


def test_every_released_call_still_fits():
    for name, released in RELEASED["names"].items():
        found = operator.attrgetter(name)(rpb_jax)
        if released is None:
            continue
        signature = inspect.signature(found)
        this = [None] * ("self" in signature.parameters)
        positional = released.partition("*")[0].replace("=", "").split()
        assert list(signature.parameters)[len(this) :][: len(positional)] == positional, name
        words = released.replace("*", "").split()
        for given in (words, [word for word in words if not word.endswith("=")]):
            signature.bind(*this, **dict.fromkeys(word.rstrip("=") for word in given))


@pytest.mark.parametrize("command", RELEASED["flags"])
def test_every_released_flag_still_exists(command):
    assert set(RELEASED["flags"][command].split()) <= set(flags_of(command))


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
