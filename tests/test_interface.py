"""The public names: that all are documented."""

import inspect
import re

import rpb_jax
from rpb_jax import estimator
from tests.helpers import ROOT

REFERENCE = re.findall(r"^::: (\S+)", (ROOT / "docs/api.md").read_text("utf-8"), re.MULTILINE)


def public_objects(module=rpb_jax):
    for name in module.__all__:
        found = getattr(module, name)
        yield f"{module.__name__}.{name}", found
        if inspect.ismodule(found):
            yield from public_objects(found)


PUBLIC = dict([*public_objects(), *public_objects(estimator)])


def test_the_reference_has_only_public_names_and_all_those_of_the_package_itself():
    assert set(REFERENCE) <= PUBLIC.keys()
    for name in rpb_jax.__all__:
        assert any(f"{entry}.".startswith(f"rpb_jax.{name}.") for entry in REFERENCE), name


def test_every_public_name_has_a_docstring():
    for name, found in PUBLIC.items():
        # A dataclass or a named tuple without a docstring is given its signature as one.
        assert not (found.__doc__ or f"{found.__name__}(").startswith(f"{found.__name__}("), name


def test_documented_arguments_are_the_real_ones():
    for name, function in ((n, f) for n, f in PUBLIC.items() if inspect.isfunction(f)):
        section = re.search(r"^Args:\n((?:  .*\n?)*)", inspect.getdoc(function), re.MULTILINE)
        if section:
            documented = re.findall(r"^  \**(\w+):", section[1], re.MULTILINE)
            assert documented == list(inspect.signature(function).parameters), name
