"""Runs the snippets and commands of the README and the manual, page by page."""

import re
import shlex
import sys

import pytest
from absl import flags

from experiments import doc_tables
from rpb_jax.cli.main import COMMANDS
from tests.helpers import ROOT, rpb

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
# A block after this mark is long, or needs the reader's own files; its flags are still parsed.
BLOCK = re.compile(r"(<!-- not run -->\n)?```(python|sh)\n(.*?)```", re.DOTALL)


def defined_flags(name):
    values = flags.FlagValues()
    COMMANDS[name].define_flags(values)
    return values


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_snippets_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    namespace = {"__name__": "manual"}
    for not_run, language, code in BLOCK.findall(page.read_text(encoding="utf-8")):
        if language == "python":
            if saved := re.match(r"# (\w+\.py)\n", code):
                (tmp_path / saved[1]).write_text(code)
            program = compile(code, page.name, "exec")
            if not not_run:
                exec(program, namespace)
            continue
        for words in (
            shlex.split(line, comments=True) for line in code.replace("\\\n", "").splitlines()
        ):
            if words[:1] == ["rpb"]:
                assert defined_flags(words[1])(words[1:]) == words[1:2]
                assert not_run or rpb(*words[1:]) == 0
            elif words[:2] == ["python", "-m"]:
                module = ROOT / words[2].replace(".", "/")
                assert module.with_suffix(".py").exists() or (module / "__main__.py").exists()


def test_links_lead_somewhere():
    for page in PAGES:
        for target in re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text(encoding="utf-8")):
            assert (page.parent / target).exists(), f"{page.name} links to {target}"


def test_every_flag_is_in_the_manual():
    manual = "".join(page.read_text(encoding="utf-8") for page in PAGES)
    for command in COMMANDS:
        for name in defined_flags(command):
            assert re.search(rf"--{name}\b", manual), name


def test_tables_show_the_stored_results():
    for page in PAGES:
        text = page.read_text(encoding="utf-8")
        assert doc_tables.filled(text) == text, f"run experiments.doc_tables for {page.name}"
