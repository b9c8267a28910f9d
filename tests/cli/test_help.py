"""`--help` groups the commands by job, gives examples that parse, and names no Python type."""

import re
import shlex
from itertools import takewhile

import pytest
from support import cli
from typer.main import get_command
from typer.testing import CliRunner

from rollhouse.cli import app
from rollhouse.cli.options import with_target

ROOT = with_target(get_command(app))


def paths(command, path=()):
    yield path
    for name, each in getattr(command, "commands", {}).items():
        yield from paths(each, (*path, name))


def shown(*path):
    return CliRunner().invoke(app, [*path, "--help"], prog_name="rollhouse").output


def parse(words):
    """Parse a command line without running it, and return the names of its subcommands."""
    command, path = ROOT, []
    while words and words[0] in getattr(command, "commands", {}):
        command, path, words = command.commands[words[0]], [*path, words[0]], words[1:]
    command.make_context("rollhouse", [word for word in words if word != "--help"])
    return tuple(path)


def test_the_commands_are_grouped_by_job_in_the_order_of_use():
    sections = re.findall(r"^(\w[\w ]*):\n((?:  .*\n)+)", shown(), re.MULTILINE)
    assert [(job, " ".join(re.findall(r"^  (\S+)", rows, re.MULTILINE))) for job, rows in sections[:-2]] == [
        ("Start a project", "demo init pull"),
        ("Check it", "check test graph"),
        ("Deploy it", "plan apply"),
        ("Take in events", "load run token"),
        ("Ask questions", "query sql suggest"),
        ("Keep it safe", "backup restore"),
        ("Keep it right", "status verify pause resume replay erase dead-letters"),
    ]


@pytest.mark.parametrize("path", list(paths(ROOT)), ids=" ".join)
def test_each_help_has_examples_that_parse_and_no_python_type(path, monkeypatch):
    monkeypatch.setenv("ROLLHOUSE_TARGET", "")  # Parsing `--target` sets it.
    text, _, examples = shown(*path).partition("\nExamples:\n")
    assert examples and not re.search(r"<[\w\[\] ]+>|\b(BOOLEAN|INTEGER|FLOAT|None)\b", text)
    for example in examples.splitlines():
        program, *words = takewhile(
            lambda word: word not in ("<", ">", ">>"), shlex.split(example.rpartition(" | ")[2])
        )
        assert (program, parse(words)[: len(path)]) == ("rollhouse", path)


def test_no_command_prints_the_help(tmp_path):
    assert "Start a project:" in cli(tmp_path, expect=2).stdout
