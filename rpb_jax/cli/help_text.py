"""The texts of `--help` and `--helpfull`."""

import textwrap
import types
from collections.abc import Mapping

from rpb_jax.cli.flags import Flags, group_flags

_HELP_WIDTH = 80
_ON_SYNTAX = (
    "A switch is turned off with `no` before its name. --flagfile=FILE stands for the flags in "
    "that file, one on each line."
)


def format_overview(commands: Mapping[str, types.ModuleType]) -> str:
    """The help of `rpb` itself: a line for each of these commands' modules."""
    lines = ["Train a classifier and certify its true error with Recursive PAC-Bayes.", ""]
    lines += [f"  rpb {name:<8} {command.__doc__}" for name, command in commands.items()]
    lines += ["", "`rpb COMMAND --help` lists a command's main flags, and --helpfull all of them."]
    return "\n".join(lines)


def format_help(name: str, command: types.ModuleType) -> str:
    """A command's main flags, and where to find the others."""
    lines = [f"rpb {name}: {command.__doc__}", ""]
    lines += _format_flags({flag: command.FLAGS[flag] for flag in command.MAIN_FLAGS})
    if len(command.MAIN_FLAGS) < len(command.FLAGS):
        lines += ["", f"`rpb {name} --helpfull` lists all {len(command.FLAGS)} flags, in groups."]
    return "\n".join(lines)


def format_full_help(name: str, command: types.ModuleType) -> str:
    """All of a command's flags, group by group."""
    lines = [f"rpb {name}: {command.__doc__}"]
    for group, members in group_flags(command.FLAGS).items():
        lines += ["", f"{group.value}:", *_format_flags(members)]
    lines += ["", textwrap.fill(_ON_SYNTAX, _HELP_WIDTH)]
    return "\n".join(lines)


def _format_flags(table: Flags) -> list[str]:
    """Each flag's name on a line, and its description indented below."""
    indent = " " * 6
    wrapper = textwrap.TextWrapper(
        _HELP_WIDTH, initial_indent=indent, subsequent_indent=indent, break_on_hyphens=False
    )
    lines = []
    for name, flag in table.items():
        lines += [f"  --{name}", wrapper.fill(flag.description)]
    return lines
