"""Describes the public interface of whichever rpb_jax is imported, as plain data.

`python tests/interface.py`, run with a release on the path, prints that release's entry of
`released_interface.json`.
"""

import importlib
import importlib.util
import inspect
import json

MODULES = [
    "rpb_jax",
    *(f"rpb_jax.{name}" for name in ("bounds", "bounds.finite", "bounds.in_expectation")),
    *(f"rpb_jax.{name}" for name in ("certificates", "core", "data", "estimator", "networks")),
    *(f"rpb_jax.{name}" for name in ("posteriors", "presets", "streams", "training")),
]


def names():
    """Every public name, and every public member of a class, with its `parameters`."""
    found = {}
    for module in map(importlib.import_module, filter(importlib.util.find_spec, MODULES)):
        for name in getattr(module, "__all__", ()):
            path, value = f"{module.__name__}.{name}", getattr(module, name)
            found[path] = parameters(value)
            if inspect.isclass(value):
                found |= {
                    f"{path}.{m}": parameters(getattr(value, m, None)) for m in _members(value)
                }
    return found


def parameters(value):
    """One text for each parameter; None for what cannot be called.

    "*" marks one that is only a keyword. "=" is followed by the default, if that is a plain value.
    """
    try:
        signature = inspect.signature(value)
    except (TypeError, ValueError):
        return None
    described = []
    for p in signature.parameters.values():
        mark = {p.KEYWORD_ONLY: "*", p.VAR_KEYWORD: "**", p.VAR_POSITIONAL: "..."}.get(p.kind, "")
        is_plain = isinstance(p.default, str | int | float | tuple | None)
        default = "" if p.default is p.empty else f"={p.default!r}" if is_plain else "="
        described.append(mark + p.name + default)
    return described


def command_flags():
    """For each command, its flags with their types and defaults."""
    found = {}
    cli = importlib.import_module("rpb_jax.cli.main")
    for command in cli.COMMANDS:
        values = cli.flags_of(command)
        found[command] = {n: f"{values[n].flag_type()} {values[n].default!r}" for n in values}
    return found


def _members(kind):
    own = [base for base in kind.__mro__ if base.__module__.startswith("rpb_jax")]
    members = {name for base in own for name in vars(base)}
    members |= {name for base in own for name in vars(base).get("__annotations__", ())}
    # scikit-learn adds its own methods to a subclass.
    return sorted(m for m in members if not m.startswith("_") and not m.endswith("_request"))


if __name__ == "__main__":
    print(json.dumps({"names": names(), "flags": command_flags()}))
