"""systemd accepts the unit in the guide to production, and `run` takes its options."""

import re
import shutil
import subprocess
from pathlib import Path

import pytest
from reader import BLOCK
from typer.main import get_command

from rollhouse.cli import app

GUIDE = Path(__file__).parents[2] / "docs/guides/production.md"
[UNIT] = [text for language, _, text in BLOCK.findall(GUIDE.read_text()) if language == "ini"]


def test_run_has_each_option():
    options = {flag for each in get_command(app).commands["run"].params for flag in each.opts}
    assert {"--tls-cert"} < set(re.findall(r"--[\w-]+", UNIT)) <= options


@pytest.mark.skipif(not shutil.which("systemd-analyze"), reason="needs systemd")
def test_systemd_finds_no_mistake(tmp_path):
    (unit := tmp_path / "rollhouse.service").write_text(UNIT.replace("/opt/rollhouse/bin/rollhouse", "/bin/true"))
    done = subprocess.run(["systemd-analyze", "verify", unit], capture_output=True, text=True)
    assert (done.returncode, re.findall(r".*rollhouse.*", done.stderr)) == (0, [])
