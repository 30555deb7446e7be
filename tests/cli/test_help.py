import re

import pytest

from tests.helpers import commands, flags_of, rpb


def list_flags(text):
    return re.findall(r"^  --(\w+)$", text, re.MULTILINE)


@pytest.mark.parametrize("command", commands())
def test_help_shows_a_dozen_flags_at_most_and_all_that_are_required(command, capsys):
    assert rpb(command, "--help") == 0
    short = capsys.readouterr().out
    assert rpb(command) == 2
    missing = set(re.findall(r"--(\w+)=None", capsys.readouterr().err))
    every = flags_of(command)
    assert "workdir" in missing and missing <= set(list_flags(short)) <= every
    assert len(list_flags(short)) <= 12
    assert ("--helpfull" in short) == (set(list_flags(short)) < every)


def test_helpfull_lists_each_flag_once_under_a_heading(capsys):
    assert rpb("train", "--helpfull") == 0
    text = capsys.readouterr().out
    groups = dict(re.findall(r"^(\w[\w ]+):\n((?:  .*\n)+)", text, re.MULTILINE))
    assert "label_column" in list_flags(groups["Columns"])
    assert "coordinator" in list_flags(groups["Several hosts"])
    in_groups = list_flags("".join(groups.values()))
    assert in_groups == list_flags(text) and len(in_groups) == len(set(in_groups)) > 80
