"""Whenever the process is killed, every table ends exact."""

import os
import random
import re
import shutil
import signal
import subprocess
import threading
import time
from contextlib import suppress
from itertools import count as numbers

import httpx
import orders
import pytest
from support import (
    COMMAND,
    assert_bets_exact,
    bets_schema,
    count,
    kafka_engine,
    lines,
    make_bets,
    produce,
    wait_for,
    write_project,
)

import rollhouse

pytestmark = pytest.mark.embedded

BETS = bets_schema(kafka_engine())
RENAMES = "rename,renameat,renameat2"
STRIDE = int(os.environ.get("KILL_STRIDE", 3))
"""1 kills at every rename, and takes three times as long."""
needs_strace = pytest.mark.skipif(not shutil.which("strace"), reason="aiming a kill needs strace")


def killer(nth, trace):
    """Kills the process just before the nth rename of any one thread."""
    return [
        "strace",
        "-f",
        "-o",
        trace,
        "-e",
        f"trace={RENAMES}",
        "-e",
        f"inject={RENAMES}:error=EIO:signal=KILL:when={nth}",
    ]


def step_hit(trace):
    """Which step of the commit the killed rename was."""
    found = re.findall(
        r'rename\w*\(.*?"(.*?)", .*?"(.*?)".*(?:\?|unfinished \.\.\.>)$', trace.read_text(), re.MULTILINE
    )
    old, new = found[-1] if found else ("", "")
    if "attaching_" in old + new:
        return "attach" if "attaching_" in old else "claim"
    return "hand over" if "/detached/" in new else "stage" if "tmp_insert" in old else "other"


def batch(number):
    bets = make_bets(20, number * 100)
    return bets, [*lines(bets), b"broken"]


def assert_exact(project, batches):
    with rollhouse.open(project) as house:
        assert_bets_exact(house, [bet for number in range(batches) for bet in batch(number)[0]])
        assert count(house, "rollhouse_dead_letters") == batches
        assert count(house, "system.detached_parts") == 0


def survives(command, project):
    done = subprocess.run(command, cwd=project, capture_output=True)
    assert done.returncode in (0, 1, -signal.SIGKILL), done.stderr
    assert b"Traceback" not in done.stderr
    return done.returncode != -signal.SIGKILL


@needs_strace
@pytest.mark.slow
def test_load_killed_at_each_rename(deploy, tmp_path):
    deploy(BETS).close()
    steps, trace = set(), tmp_path / "trace"
    for number in numbers():
        (tmp_path / "bets.json").write_bytes(b"\n".join(batch(number)[1]))
        if survives([*killer(number * STRIDE + 1, trace), *COMMAND, "load", "bets", "bets.json"], tmp_path):
            break
        steps.add(step_hit(trace))
        with rollhouse.open(tmp_path) as house:
            assert count(house, "archive") in (20 * number, 20 * number + 20)
            house.load("bets", tmp_path / "bets.json")
    assert steps & {"claim", "attach"}
    assert_exact(tmp_path, number + 1)


@needs_strace
@pytest.mark.slow
def test_changing_rows_killed_at_each_rename(deploy, tmp_path):
    deploy(orders.ORDERS + orders.ROLLUPS).close()
    sent, file = [], tmp_path / "orders.json"
    for number in numbers():
        sent += (changes := orders.make_changes(30, seed=number))
        file.write_bytes(b"\n".join(lines(changes)))
        if survives(
            [*killer(number * (3 * STRIDE - 2) + 1, tmp_path / "trace"), *COMMAND, "load", "orders", file], tmp_path
        ):
            break
        with rollhouse.open(tmp_path) as house:
            house.load("orders", file)
    assert number > 1
    with rollhouse.open(tmp_path) as house:
        orders.assert_orders_exact(house, sent)


@pytest.mark.parametrize("handed_over", [1, 4])
def test_load_killed_while_it_hands_its_parts_over(deploy, tmp_path, handed_over):
    """strace counts for each thread, so it may kill in the stage's thread every time."""
    deploy(BETS).close()
    (tmp_path / "bets.json").write_bytes(b"\n".join(batch(0)[1]))
    dying = (
        f"import os, pathlib, rollhouse.cli; left, rename = iter(range({handed_over}, -1, -1)), pathlib.Path.rename; "
        "pathlib.Path.rename = lambda *paths: rename(*paths) if next(left) else os.kill(os.getpid(), 9); rollhouse.cli.main()"
    )
    assert not survives([COMMAND[0], "-c", dying, "load", "bets", "bets.json"], tmp_path)
    assert len([*tmp_path.glob(".rollhouse/engine/store/*/*/detached/*")]) == handed_over
    assert_exact(tmp_path, 0)


@needs_strace
def test_recovery_killed_at_each_rename(deploy, tmp_path):
    deploy(BETS).close()
    (tmp_path / "bets.json").write_bytes(b"\n".join(batch(0)[1]))
    die_after_commit = (
        "import os, rollhouse.cli, rollhouse.targets.embedded.commit as commit; "
        "commit.EmbeddedCommitter._attach = lambda self, parts: parts and os.kill(os.getpid(), 9); rollhouse.cli.main()"
    )
    assert not survives([COMMAND[0], "-c", die_after_commit, "load", "bets", "bets.json"], tmp_path)
    crashed = shutil.copytree(
        tmp_path / ".rollhouse", tmp_path / "crashed", symlinks=True, ignore=lambda *_: ["socket"]
    )
    steps, trace = set(), tmp_path / "trace"
    for nth in numbers(1, STRIDE):
        survived = survives([*killer(nth, trace), *COMMAND, "sql", "SELECT 1"], tmp_path)
        assert_exact(tmp_path, 1)
        if survived:
            break
        steps.add(step_hit(trace))
        shutil.rmtree(tmp_path / ".rollhouse")
        shutil.copytree(crashed, tmp_path / ".rollhouse", symlinks=True)
    assert steps & {"claim", "attach"}


@needs_strace
def test_the_first_apply_killed_at_a_rename(tmp_path):
    for nth in (1, 2, 3, 4, 6):
        project = tmp_path / str(nth)
        (project / "schema").mkdir(parents=True)
        (project / "schema" / "main.sql").write_text(BETS)
        assert not survives([*killer(nth, project / "trace"), *COMMAND, "apply"], project)
        with rollhouse.open(project) as house:
            house.apply()
            house.insert("bets", make_bets(5))
            assert_bets_exact(house, make_bets(5))


@needs_strace
@pytest.mark.parametrize("source", ["kafka", "http"])
def test_run_killed_at_each_rename(deploy, start, broker, tmp_path, source):
    deploy(BETS).close()
    broker.create_topic("events", 1)
    steps, trace = set(), tmp_path / "trace"

    def post(number):
        return run.post("bets", b"\n".join(batch(number)[1]), idempotency_key=str(number))

    def letters():
        with suppress(rollhouse.WarehouseError), rollhouse.open(tmp_path) as house:
            return count(house, "rollhouse_dead_letters")

    run = start(broker=broker)
    for number in numbers():
        with subprocess.Popen(
            [*killer(number * STRIDE + 1, trace), "-p", str(run.process.pid)], stderr=subprocess.PIPE
        ) as strace:
            assert b"attached" in strace.stderr.readline()
            if source == "kafka":
                produce(broker, "events", batch(number)[1])
            else:
                with suppress(httpx.TransportError):
                    post(number)
            wait_for(lambda: not run.alive or letters() == number + 1, True)  # noqa: B023
            strace.terminate()
        with suppress(httpx.TransportError):
            if run.http.get("/healthz").status_code == 200:
                break
        steps.add(step_hit(trace))
        run = start(broker=broker)
        if source == "http":
            assert post(number).json() == {"accepted": 20, "rejected": 1}
        wait_for(letters, number + 1)
    run.stop()
    assert steps & {"claim", "attach"}
    assert_exact(tmp_path, number + 1)


def test_kills_at_random_moments_with_all_sources_busy(deploy, start, broker, tmp_path):
    deploy(BETS).close()
    broker.create_topic("events", 3)
    chance, unsent, done = random.Random(1), numbers(), threading.Event()
    run = start(broker=broker)

    def keep_sending(send):
        while not done.is_set():
            number = next(unsent)
            while True:
                try:
                    send(number, batch(number)[1])
                    break
                except (httpx.HTTPError, rollhouse.WarehouseError, RuntimeError):
                    time.sleep(0.1)
            time.sleep(0.03)

    def load(number, messages):
        (tmp_path / f"{number}.json").write_bytes(b"\n".join(messages))
        done = subprocess.run([*COMMAND, "load", "bets", f"{number}.json"], cwd=tmp_path, capture_output=True)
        if done.returncode == 2:
            raise RuntimeError

    senders = [
        lambda number, messages: produce(broker, "events", messages),
        lambda number, messages: run.post("bets", b"\n".join(messages), idempotency_key=str(number)).raise_for_status(),
        load,
    ]
    threads = [threading.Thread(target=keep_sending, args=[send], daemon=True) for send in senders]
    for thread in threads:
        thread.start()
    for _ in range(6):
        time.sleep(chance.uniform(0.5, 1.5))
        run.kill()
        run = start(broker=broker)
    done.set()
    for thread in threads:
        thread.join()
    sent = next(unsent)
    with rollhouse.open(tmp_path) as house:
        wait_for(lambda: count(house, "archive") >= 20 * sent, True)
    run.stop()
    assert_exact(tmp_path, sent)


@needs_strace
@pytest.mark.parametrize("fsync", [True, False])
def test_parts_are_fsynced_before_the_commit_unless_that_is_turned_off(deploy, tmp_path, fsync):
    deploy(BETS, f"fsync = {str(fsync).lower()}").close()
    (tmp_path / "bets.json").write_bytes(b"\n".join(batch(0)[1]))
    watch = ["strace", "--seccomp-bpf", "-f", "-y", "-o", "trace", "-e", f"trace=fsync,fdatasync,{RENAMES}"]
    assert survives([*watch, *COMMAND, "load", "bets", "bets.json"], tmp_path)
    before_attach = (tmp_path / "trace").read_text().partition("/detached/")[2].partition("attaching_")[0]
    synced = re.findall(r"sync\(\d+<[^>]*/([^/>]+)>", before_attach)
    parts = len(re.findall(r'rename.*scratch.*/detached/\w+"', (tmp_path / "trace").read_text()))
    assert parts >= 5
    assert synced.count("data.packed") == (parts if fsync else 0)
    assert ("journal.db-wal" in synced[-3:]) == fsync
    before_commit = before_attach.partition("journal.db-wal")[0].rpartition("\n")[0]
    assert before_commit.count("<unfinished") == before_commit.count(" resumed>")  # They run side by side.


def test_a_warehouse_opens_after_its_first_start_was_killed(tmp_path):
    die = "import os, rollhouse.cli, rollhouse.state.dead_letters as d; d.create_tables = lambda _: os.kill(os.getpid(), 9); rollhouse.cli.main()"
    assert not survives([COMMAND[0], "-c", die, "apply"], write_project(tmp_path, bets_schema()))
    with rollhouse.open(tmp_path, target="embedded") as house:
        house.apply()
        house.insert("bets", bets := make_bets(5))
        assert_bets_exact(house, bets)
