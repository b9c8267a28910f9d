import errno
import json
import os
import re
import socket
import stat
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from sqlite3 import connect
from unittest.mock import Mock

import pytest
from support import assert_bets_exact, bets_schema, cli, count, lines, make_bets, write_project

import rollhouse
from rollhouse.running import RunningWarehouse
from rollhouse.runtime.forwarding import Listener, NoOwnerError, forward

pytestmark = pytest.mark.embedded


def test_commands_work_while_run_is_running(serve, tmp_path):
    run, house = serve(bets_schema())
    bets = make_bets(50)
    assert "50 rows stored" in cli(tmp_path, "load", "bets", "-", stdin=b"\n".join(lines(bets))).stdout
    assert json.loads(cli(tmp_path, "sql", "SELECT sum(n) AS n FROM daily", "--json").stdout)["data"] == [{"n": 50}]
    assert "hourly: exact" in cli(tmp_path, "verify").stdout
    assert "Unknown table" in cli(tmp_path, "sql", "SELECT * FROM nothing", expect=1).stderr
    (tmp_path / "schema" / "new.sql").write_text("CREATE TABLE new (x UInt8) ENGINE = MergeTree ORDER BY x")
    cli(tmp_path, "apply")
    assert run.post("new", b'{"x": 1}').json()["accepted"] == 1
    assert [stat.S_IMODE((tmp_path / name).stat().st_mode) for name in (".rollhouse", ".rollhouse/socket")] == [
        0o700,
        0o600,
    ]
    run.kill()
    assert_bets_exact(house, bets)


def test_commands_at_once_share_the_warehouse_in_a_long_path(tmp_path):
    project = write_project(tmp_path / ("long name " * 15), bets_schema())
    cli(project, "apply")
    groups = [make_bets(10, first) for first in (0, 10, 10, 20, 20)]
    with ThreadPoolExecutor(5) as pool:
        list(pool.map(lambda bets: cli(project, "load", "bets", stdin=b"\n".join(lines(bets))), groups))
    with rollhouse.open(project) as house:
        assert_bets_exact(house, groups[0] + groups[1] + groups[3])


@pytest.mark.timeout(30)
def test_the_listener_outlives_running_out_of_files_and_threads(tmp_path, monkeypatch, caplog):
    def failing(kind, name, errors):
        method = getattr(kind, name)

        def call(self):
            if errors and threading.current_thread().name == "rollhouse-listen":
                raise errors.pop()
            return method(self)

        monkeypatch.setattr(kind, name, call)

    failing(socket.socket, "accept", [OSError(errno.EMFILE, "Too many open files")] * 2)
    failing(threading.Thread, "start", [RuntimeError("can't start new thread")])
    with closing(Listener(tmp_path, lambda method, args, keywords: sum(args))) as _:
        with pytest.raises(NoOwnerError):
            forward(tmp_path, "add", (1, 2), {})
        assert forward(tmp_path, "add", (1, 2), {}) == 3
    assert caplog.text.count("Too many open files") == 1


def test_an_edit_of_the_settings_outlasts_a_target_that_fails_at_that_moment(deploy, tmp_path, monkeypatch):
    deploy(bets_schema(), "keep_replaced_days = 7").close()
    with RunningWarehouse(tmp_path, threading.Event()) as house:
        assert house.take_over()
        (tmp_path / "rollhouse.toml").write_text("keep_replaced_days = 30")
        os.utime(tmp_path / "rollhouse.toml", (1, 1))
        monkeypatch.setattr(house._owner.target, "refresh", Mock(side_effect=[rollhouse.WarehouseError("down"), None]))
        house.keep_house(Mock(side_effect=[True, True, False]))
        assert house.settings.keep_replaced_days == 30


def test_one_program_can_open_several_projects(deploy, tmp_path):
    first = deploy(bets_schema())
    with rollhouse.open(write_project(tmp_path / "other", bets_schema(), "timezone = 'Asia/Tokyo'")) as second:
        second.apply()
        second.insert("bets", make_bets(3))
        assert (count(first, "archive"), count(second, "archive")) == (0, 3)
        assert [house.sql("SELECT timezone()").rows for house in (first, second)] == [
            [("UTC",)],
            [("Asia/Tokyo",)],
        ]


def test_a_newer_format_is_refused(deploy, tmp_path):
    deploy(bets_schema()).close()
    with closing(connect(tmp_path / ".rollhouse" / "journal.db")) as journal:
        journal.execute("PRAGMA user_version = 99")
    with (
        rollhouse.open(tmp_path) as house,
        pytest.raises(rollhouse.WarehouseError, match="upgrade Rollhouse"),
    ):
        house.sql("SELECT 1")


def test_a_folder_that_is_no_project_is_left_alone(tmp_path):
    assert "rollhouse init" in cli(tmp_path, "sql", "SELECT 1", expect=2).stderr
    assert list(tmp_path.iterdir()) == []


def test_help_does_not_import_the_engine():
    done = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "rollhouse", "--help"], capture_output=True, text=True
    )
    assert "verify" in done.stdout
    assert "chdb" not in done.stderr
    assert "pyarrow" not in done.stderr


def test_run_starts_its_sources_without_the_libraries_that_they_do_not_need():
    code = "import sys, rollhouse.cli, rollhouse.web.service, rollhouse.runtime.owner; print(*sys.modules)"
    imported = set(subprocess.check_output([sys.executable, "-c", code], text=True).split())
    assert "confluent_kafka" in imported
    assert not imported & {"bs4", "clickhouse_connect", "fastapi", "jwt", "rich", "tomlkit", "uvicorn", "xopen"}


def test_the_demo_ends_exact(tmp_path):
    said = cli(tmp_path, "demo", "--duration", "1").stdout
    assert re.search(r"\nExact: the producer sent [\d,]+ orders and [1-9][\d,]* changes", said)


CRASHING = """
import rollhouse.cli, rollhouse.runtime.owner
def maintain(self):
    raise rollhouse.EngineError("The server is shutting down due to a fatal error.", "")
rollhouse.runtime.owner.Owner.maintain = maintain
rollhouse.cli.main()
"""


@pytest.mark.embedded
def test_run_ends_once_its_engine_has_crashed(deploy, tmp_path):
    deploy("CREATE TABLE t (x UInt8) ENGINE = Null").close()
    command = [sys.executable, "-c", CRASHING, "run", "--port", "0"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=60)
    assert (done.returncode, "engine has crashed" in done.stderr) == (2, True)
