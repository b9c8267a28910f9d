"""PostgreSQL, and Debezium in Kafka Connect, on loopback, from the jars that `make test-kafka` fetches."""

import json
import os
import pwd
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psycopg
from apache_kafka.cluster import free_ports

JARS = Path(os.environ.get("ROLLHOUSE_TEST_DEBEZIUM_JARS") or Path(sys.prefix, "debezium"))
JAVA = ["java", "-Xmx256m", "-XX:TieredStopAtLevel=1", "-XX:+UseSerialGC", "-cp", f"{JARS}/*"]
SERVER = {
    "listen_addresses": "127.0.0.1",
    "unix_socket_directories": "",
    "wal_level": "logical",
    "fsync": "off",
    "shared_buffers": "16MB",
    "timezone": "UTC",
}
WORKER = {
    "key.converter": "org.apache.kafka.connect.json.JsonConverter",
    "value.converter": "org.apache.kafka.connect.json.JsonConverter",
    "plugin.discovery": "service_load",
}
CONNECTOR = {
    "name": "debezium",
    "connector.class": "io.debezium.connector.postgresql.PostgresConnector",
    "plugin.name": "pgoutput",
    "poll.interval.ms": 50,
    # The broker creates no topics by itself, so Connect has to.
    "topic.creation.default.partitions": 1,
    "topic.creation.default.replication.factor": 1,
}


def postgres_programs():
    """The folder that holds the server's programs."""
    folders = [Path(initdb).resolve().parent] if (initdb := shutil.which("initdb")) else []
    if shutil.which("pg_config"):
        folders.append(Path(subprocess.run(["pg_config", "--bindir"], capture_output=True, text=True).stdout.strip()))
    folders += sorted(Path("/usr/lib/postgresql").glob("*/bin"), reverse=True)
    found = [each for each in folders if (each / "initdb").exists() and (each / "postgres").exists()]
    assert found, "PostgreSQL's server is not installed; Debian's package is postgresql"
    return found[0]


def postgres_account():
    """Popen's arguments for the server's user. PostgreSQL refuses to run as root."""
    if os.geteuid():
        return {}
    try:
        user = pwd.getpwnam("postgres")
    except KeyError:
        user = pwd.getpwnam("nobody")
    return {"user": user.pw_uid, "group": user.pw_gid, "extra_groups": []}


class Postgres:
    """A running, throwaway server. Only its log is in `folder`, which the server's user may be unable to reach."""

    def __init__(self, folder):
        programs, account = postgres_programs(), postgres_account()
        [self.port] = free_ports(1)
        self.log, self._process = folder / "postgres.log", None
        self._data = tempfile.mkdtemp(prefix="postgres-")
        try:
            if account:
                os.chown(self._data, account["user"], account["group"])
            with self.log.open("a") as log:
                how = {"cwd": self._data, "stdout": log, "stderr": log, **account}
                options = ["--username=postgres", "--auth=trust", "--encoding=UTF8", "--no-locale", "--no-sync"]
                done = subprocess.run([programs / "initdb", "-D", self._data, *options], timeout=120, **how)
                assert done.returncode == 0, self.log.read_text()
                options = [f"--{name}={value}" for name, value in {**SERVER, "port": self.port}.items()]
                self._process = subprocess.Popen([programs / "postgres", "-D", self._data, *options], **how)
            wait_for_line("ready to accept connections", self._process, self.log)
        except BaseException:
            self.close()
            raise

    def connect(self, database="postgres"):
        return psycopg.connect(host="127.0.0.1", port=self.port, user="postgres", dbname=database, autocommit=True)

    def connector_settings(self, database="postgres"):
        """What points Debezium at this server."""
        return {
            "database.hostname": "127.0.0.1",
            "database.port": self.port,
            "database.user": "postgres",
            "database.dbname": database,
        }

    def close(self):
        if self._process:
            self._process.send_signal(signal.SIGQUIT)  # Ends its children too, and waits for no client.
            self._process.wait()
        with suppress(FileNotFoundError):
            shutil.rmtree(self._data)


class Connect:
    """A standalone worker with one connector. It is down until `start`, and its offsets outlive it in `folder`."""

    def __init__(self, folder, brokers, connector, worker={}):  # noqa: B006
        assert any(JARS.glob("debezium-*.jar")), f"Debezium is not in {JARS}; `make test-kafka` fetches it"
        self.log, self._process = folder / "connect.log", None
        self._worker, self._connector = folder / "worker.properties", folder / "connector.json"
        properties = {
            **WORKER,
            "bootstrap.servers": brokers,
            "listeners": "http://127.0.0.1:0",
            "offset.storage.file.filename": folder / "connect.offsets",
            **worker,
        }
        self._worker.write_text("".join(f"{name}={value}\n" for name, value in properties.items()))
        self._connector.write_text(json.dumps({name: str(value) for name, value in (CONNECTOR | connector).items()}))

    def start(self, until="Processing messages"):
        """Starts the worker if it is down, and waits for a line of its log: by default, until it streams changes."""
        if self._process:
            return
        with self.log.open("a") as log:
            offset = log.tell()
            self._process = subprocess.Popen(
                [*JAVA, "org.apache.kafka.connect.cli.ConnectStandalone", self._worker, self._connector],
                stdout=log,
                stderr=log,
            )
        try:
            wait_for_line(until, self._process, self.log, offset)
        except BaseException:
            self.kill()
            raise

    def kill(self):
        """What it sent since it last saved its offsets, it sends again after `start`."""
        if process := self._process:
            self._process = None
            process.kill()
            process.wait()

    def close(self):
        """Stops it in good order, so that it saves its offsets."""
        if self._process:
            self._process.terminate()
            with suppress(subprocess.TimeoutExpired):
                self._process.wait(30)
        self.kill()


def wait_for_line(line, process, log, offset=0):
    deadline = time.monotonic() + 120
    while line not in (text := log.read_bytes()[offset:].decode(errors="replace")):
        is_running = process.poll() is None and "Task is being killed" not in text
        assert is_running and time.monotonic() < deadline, text
        time.sleep(0.05)
