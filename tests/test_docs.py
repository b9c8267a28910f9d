"""The README's examples run, and the manual names every command, setting and method."""

import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
from support import cli
from typer.main import get_command

import rollhouse
from rollhouse.cli import app
from rollhouse.datasets.declaration import Declaration
from rollhouse.project.settings import (
    AggregateSettings,
    HttpSettings,
    QuerySettings,
    Settings,
    SourceSettings,
    TargetSettings,
)

ROOT = Path(__file__).parent.parent
README = (ROOT / "README.md").read_text()
MANUAL = "\n".join(path.read_text() for path in (ROOT / "docs").glob("*.md"))


def follow(page, folder):
    session = re.search(r"```console\n(.*?)```", page, re.DOTALL)[1]
    for step in session.split("$ rollhouse ")[1:]:
        command, _, shown = step.partition("\n")
        assert shown in cli(folder, *shlex.split(command)).stdout


@pytest.mark.parametrize("page", ["aggregates", "watching"])
def test_a_pages_commands_work_in_an_empty_folder(tmp_path, page):
    follow((ROOT / "docs" / f"{page}.md").read_text(), tmp_path)


def test_the_readme_works_in_an_empty_folder(tmp_path, start):
    follow(README, tmp_path)
    run = start()
    path, body = re.search(r"curl http://[^/]+(\S+).*?-d '(.*?)'", README, re.DOTALL).groups()
    assert run.http.post(path, content=body).json() == {"accepted": 1, "rejected": 0}
    program = re.search(r"```python\n(.*?)```", README, re.DOTALL)[1]
    assert "57.48" in subprocess.check_output([sys.executable, "-c", program], cwd=tmp_path, text=True)


def test_everything_public_is_in_the_manual():
    commands = [f"`rollhouse {name}" for name in get_command(app).commands]
    settings = [
        name
        for model in (
            Settings,
            HttpSettings,
            QuerySettings,
            SourceSettings,
            AggregateSettings,
            TargetSettings,
            Declaration,
        )
        for name in model.model_fields
    ]
    methods = [f"`{name}(" for name in vars(rollhouse.Warehouse) if not name.startswith("_")]
    assert [words for words in [*commands, *settings, *methods] if words not in MANUAL] == []
