"""A Griffe extension that makes the reference show a docstring's examples as code.

Markdown would take the prompt `>>>` for three levels of quotation.
"""

import re

import griffe

# From a prompt at the start of a line to the next blank line.
_EXAMPLE = re.compile(r"^>>> .*(?:\n.+)*", re.MULTILINE)


class FenceDoctests(griffe.Extension):
    """Puts each doctest between the fences of a block of code."""

    def on_instance(self, *, obj: griffe.Object, **_: object) -> None:
        """Griffe calls this with each module, class and function that it has read."""
        if obj.docstring:
            obj.docstring.value = _EXAMPLE.sub(r"```pycon\n\g<0>\n```", obj.docstring.value)
