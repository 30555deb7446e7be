"""An MkDocs hook that writes the reference of flags into `flags.md`, from the commands' code."""

import html

from rpb_jax.cli.flags import Flags, group_flags
from rpb_jax.cli.main import COMMANDS, import_command

MARKER = "<!-- flags -->"


def on_page_markdown(markdown: str, **_: object) -> str:
    """MkDocs calls this with the text of each page."""
    if MARKER not in markdown:
        return markdown
    sections = [_describe_command(name) for name in COMMANDS]
    return markdown.replace(MARKER, "\n\n".join(sections))


def _describe_command(name: str) -> str:
    """A command's flags by group. Those that it shares with `train` are only named."""
    command = import_command(name)
    described_before = {} if name == "train" else import_command("train").FLAGS
    shared = [flag for flag in command.FLAGS if command.FLAGS[flag] == described_before.get(flag)]
    own = {flag: command.FLAGS[flag] for flag in command.FLAGS if flag not in shared}

    paragraphs = [f"## rpb {name}", str(command.__doc__)]
    for group, members in group_flags(own).items():
        paragraphs += [f"### {group.value}", _tabulate_flags(members)]
    if shared:
        names = ", ".join(f"`--{flag}`" for flag in shared)
        paragraphs.append(f"It also takes these flags of [`rpb train`](#rpb-train): {names}.")
    return "\n\n".join(paragraphs)


def _tabulate_flags(table: Flags) -> str:
    lines = ["| flag | what it does |", "|---|---|"]
    for name, flag in table.items():
        description = html.escape(flag.description, quote=False)
        lines.append(f"| `--{name}` | {description} |")
    return "\n".join(lines)
