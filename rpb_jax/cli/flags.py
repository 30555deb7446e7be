"""What a flag is, and how a table of them is handed to absl."""

import enum
from collections.abc import Callable, Mapping
from typing import NamedTuple

from absl import flags


class FlagGroup(enum.Enum):
    """The headings under which `--helpfull` and the manual list flags, in their order."""

    FILES = "Input and output"
    COLUMNS = "Columns"
    CLAIMS = "What is certified"
    MODEL = "The model"
    METHOD = "The method"
    STAGES = "Stages and their bounds"
    SEEDS = "Seeds and several runs"
    READING = "Reading data"
    TRAINING = "Training"
    POSTERIORS = "Training posteriors"
    NETWORKS = "Training single networks"
    HOSTS = "Several hosts"


class Flag(NamedTuple):
    """One flag. The command's function is passed it only if it is given or has a default.

    Attributes:
      define: The function that registers it with absl: one of `TEXT`, `LIST` and so on.
      group: The heading under which it is listed.
      help: A whole sentence or two. It names any default that the command's function has.
      default: A value that the command line itself supplies.
      is_required: Whether the command is refused without it.
    """

    define: Callable[..., object]
    group: FlagGroup
    help: str
    default: str | bool | None = None
    is_required: bool = False

    @property
    def description(self) -> str:
        """Its help, and whether it is required."""
        return f"{self.help} It is required." if self.is_required else self.help


# By name.
Flags = Mapping[str, Flag]


class _GrowingListFlag(flags.Flag[str]):
    """Comma-separated items as one text. Given again, as a refusal advises, it adds to them."""

    def parse(self, argument: str | None) -> None:
        parts = [part for part in (self.value, argument) if part]
        super().parse(",".join(parts))


def _define_growing_list(
    name: str, default: None, help: str, *, flag_values: flags.FlagValues, required: bool
) -> None:
    flag = _GrowingListFlag(flags.ArgumentParser(), flags.ArgumentSerializer(), name, default, help)
    flags.DEFINE_flag(flag, flag_values, required=required)


TEXT = flags.DEFINE_string
WHOLE = flags.DEFINE_integer
NUMBER = flags.DEFINE_float
SWITCH = flags.DEFINE_bool
LIST = flags.DEFINE_list
REPEATED = flags.DEFINE_multi_string
GROWING_LIST = _define_growing_list


def define_flags(table: Flags) -> flags.FlagValues:
    """Registers a table's flags with absl, ready to be parsed."""
    values = flags.FlagValues()
    for name, flag in table.items():
        flag.define(name, flag.default, flag.help, flag_values=values, required=flag.is_required)
    return values


def group_flags(table: Flags) -> dict[FlagGroup, Flags]:
    """A table's flags by group, for the groups that have any."""
    groups: dict[FlagGroup, Flags] = {}
    for group in FlagGroup:
        members = {name: flag for name, flag in table.items() if flag.group is group}
        if members:
            groups[group] = members
    return groups
