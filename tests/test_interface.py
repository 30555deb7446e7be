"""The public names: that the released ones still fit their callers, and that all are documented."""

import importlib
import inspect
import re

import pytest

from tests import interface
from tests.helpers import ROOT, read_json

RELEASED = read_json(ROOT / "tests/released_interface.json")
REFERENCE = re.findall(r"^::: (\S+)", (ROOT / "docs/api.md").read_text("utf-8"), re.MULTILINE)


def public_objects():
    for module in map(importlib.import_module, REFERENCE):
        yield from ((f"{module.__name__}.{name}", getattr(module, name)) for name in module.__all__)


def breaks(released, today):
    """How a call that fitted the released parameters could fail, or mean something else, today."""
    if released is None:
        return []
    if today is None:
        return ["it cannot be called"]

    def parsed(parameters):
        matches = (re.fullmatch(r"([*.]*)(\w+)(.*)", text, re.DOTALL) for text in parameters)
        return {name: (mark, default) for mark, name, default in (m.groups() for m in matches)}

    was, now = parsed(released), parsed(today)
    found = [f"{name} is gone" for name in was if name not in now]
    positions = [[name for name, (mark, _) in p.items() if not mark] for p in (was, now)]
    if positions[0] != positions[1][: len(positions[0])]:
        found.append("the positions differ")
    for name, (mark, default) in now.items():
        before = was.get(name, ("", "="))[1]
        if before and not default and mark in ("", "*"):
            found.append(f"{name} is required")
        # None leaves a value to the preset, and each release writes its own format.
        elif before not in ("", "=", default) and default != "=None" and name != "format_version":
            found.append(f"{name} has another default")
    return found


@pytest.mark.parametrize("release", RELEASED)
def test_every_released_call_still_fits(release):
    today, names = interface.names(), RELEASED[release]["names"]
    assert not names.keys() - today.keys()
    assert not {name: found for name in names if (found := breaks(names[name], today[name]))}


@pytest.mark.parametrize(
    "today",
    [
        ["x", "**settings"],
        ["*x", "*seed=0"],
        ["y=1", "x", "*seed=0"],
        ["x", "*seed=1"],
        ["x", "*seed"],
        ["x", "*seed=0", "*new"],
    ],
)
def test_a_break_would_be_noticed(today):
    assert breaks(["x", "*seed=0"], today)
    assert not breaks(["x", "*seed=0"], ["x", "y=1", "seed=0", "**settings"])


@pytest.mark.parametrize("release", RELEASED)
def test_every_released_flag_keeps_its_type_and_default(release):
    today = interface.command_flags()
    for command, flags in RELEASED[release]["flags"].items():
        for name, released in flags.items():
            unset = re.sub(r" \S+$", " None", released)
            assert today[command].get(name) in (released, unset), (command, name)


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
