"""The blocks of code in the README and the manual."""

import re
import shlex
from typing import NamedTuple

from tests.helpers import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
_BLOCK = re.compile(r"(?:<!-- (run [^>]*) -->\n)?```(\w*)\n(.*?)```", re.DOTALL)


class Block(NamedTuple):
    """`run_by` is the comment before a block that cannot simply run with the rest of its page."""

    run_by: str
    language: str
    code: str

    @property
    def commands(self):
        lines = self.code.replace("\\\n", "").splitlines() if self.language == "sh" else []
        commands = [shlex.split(line, comments=True) for line in lines]
        return [words for words in commands if words]


def blocks(page):
    return [Block(*found) for found in _BLOCK.findall(page.read_text(encoding="utf-8"))]


def commands(run_by=""):
    marked = (block for page in PAGES for block in blocks(page) if block.run_by == run_by)
    return [words for block in marked for words in block.commands]


def experiment_commands():
    return [words for words in commands() if " ".join(words).startswith("python -m experiments.")]
