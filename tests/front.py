"""ClickHouse's HTTP interface over chDB, with faults on request. Passing against it does not prove that a server agrees.

Run as `python front.py FOLDER [CERTIFICATE]`, with AS_CLUSTER set to stand for a cluster of one node. It prints its port, and ends when its standard input does.
ROLLHOUSE_TEST_CLICKHOUSE names an older engine, which `make test-server` has installed in a virtualenv of its own.
"""

import base64
import gzip
import importlib.util
import json
import os
import random
import re
import socket
import ssl
import struct
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter, defaultdict
from email import message_from_bytes
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qsl, urlsplit
from urllib.request import ProxyHandler, build_opener

CONFIG = """<clickhouse><tcp_port>9999</tcp_port><macros><shard>1</shard><replica>r</replica></macros><remote_servers>
<main><shard><replica><host>127.0.0.1</host><port>9999</port></replica></shard></main>
</remote_servers><merge_tree><non_replicated_deduplication_window>%d</non_replicated_deduplication_window></merge_tree>
<kafka>%s</kafka><users_config>%s</users_config><profiles><default/></profiles><users>
<default><password/><named_collection_control>1</named_collection_control></default>
<analytics><password>it's s3cret</password></analytics></users></clickhouse>"""
QUICK_GROUP = {"session.timeout.ms": 3000, "heartbeat.interval.ms": 300}
OLDER = os.environ.get("ROLLHOUSE_TEST_CLICKHOUSE", "")
PYTHON = str(Path(__file__).parents[1] / f".venv/clickhouse-{OLDER}/bin/python") if OLDER else sys.executable
AS_CLUSTER = bool(os.environ.get("AS_CLUSTER"))
TRANSPORT = {"query", "query_id", "wait_end_of_query", "client_protocol_version", "database", "enable_http_compression"}
FAULTS = ["lost", "reset", "502", "slow"]


class Front:
    """The process, from outside."""

    def __init__(self, folder, certificate=None, *, as_cluster=False, kafka=QUICK_GROUP):
        """`kafka` has the librdkafka properties for ENGINE = Kafka."""
        properties = "".join("<{0}>{1}</{0}>".format(name.replace(".", "_"), value) for name, value in kafka.items())
        command = [PYTHON, __file__, str(folder), *([str(certificate)] if certificate else [])]
        self._process = subprocess.Popen(
            command,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=os.environ | {"TZ": "UTC", "AS_CLUSTER": "1" * as_cluster, "KAFKA": properties},
        )
        self.url = f"{'https' if certificate else 'http'}://127.0.0.1:{int(self._process.stdout.readline())}"

    def control(self, **state):
        """Replaces `password`, `version`, `denied`, `queued`, `rate` and `rules`. Returns the faults and the statements so far.

        A rule is a pattern, a fault and how often it strikes. The fault is one of FAULTS, or an error's name.
        `rules=None` changes nothing.
        """
        return json.loads(self._post("/control", json.dumps(state)))

    def sql(self, text):
        return self._post("/direct", text).decode()

    def close(self):
        self._process.kill()
        self._process.communicate()

    def _post(self, path, body):
        with build_opener(ProxyHandler({})).open(self.url + path, body.encode()) as reply:
            return reply.read()


class Engine:
    def __init__(self, folder):
        # `import chdb` opens and closes an engine, after which ENGINE = Kafka does not start.
        [library] = Path(importlib.util.find_spec("chdb").origin).parent.glob("_chdb*.so")
        spec = importlib.util.spec_from_file_location("_chdb", library)
        self._chdb = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(self._chdb)
        # Without this folder, an older engine starts no thread to drop tables, and DROP ... SYNC waits for ever.
        (folder / "metadata").mkdir(parents=True, exist_ok=True)
        (folder / "config.xml").write_text(CONFIG % (1000 * AS_CLUSTER, os.environ["KAFKA"], folder / "config.xml"))
        self._address, self._idle = f"{folder}?config-file={folder / 'config.xml'}", defaultdict(list)
        self.run("DROP DATABASE default SYNC; CREATE DATABASE default")

    def run(self, sql, settings=(), parameters=None, database="default"):
        idle = self._idle[settings, database]
        try:
            connection = idle.pop()
        except IndexError:
            connection = self._chdb.connect(self._address)
            connection.query(session(database, settings))
        try:
            return bytes(connection.query(sql, "TabSeparated", params=parameters or {}).bytes())
        except RuntimeError:
            connection.query("SELECT 1")  # An older chDB puts what a failed query wrote before the next result.
            raise
        finally:
            idle.append(connection)


class OneSessionEngine(Engine):
    """The chDB of ClickHouse 25.5 has one session, which runs one query at a time and takes parameters only by SET."""

    _lock, _connection, _settings = threading.Lock(), None, ()

    def run(self, sql, settings=(), parameters=None, database="default"):
        with self._lock:
            connection = self._connection = self._connection or self._chdb.connect(self._address)
            if stale := dict(self._settings).keys() - dict(settings).keys():
                connection.query("SET " + ", ".join(f"{name} = DEFAULT" for name in stale))
            self._settings = settings
            bound = [(f"param_{name}", value) for name, value in (parameters or {}).items()]
            # A session whose database has been dropped can run nothing more.
            database = "system" if re.match(r"(DROP|CREATE) DATABASE", sql) else database
            connection.query(session(database, [*settings, *bound]))
            return bytes(connection.query(sql, "TabSeparated").bytes())


def session(database, settings):
    chosen = ((name, re.sub(r"[\\']", r"\\\g<0>", value)) for name, value in [("async_insert", "0"), *settings])
    return f"USE `{database}`; SET " + ", ".join(f"{name} = '{value}'" for name, value in chosen)


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    state, struck, statements, running, chance = {}, Counter(), [], {}, random.Random(1)

    def do_POST(self):
        url, body = urlsplit(self.path), self.read_body()
        options = dict(parse_qsl(url.query, keep_blank_values=True))
        if url.path == "/control":
            state, statements, Handler.statements = json.loads(body), self.statements, []
            Handler.state = self.state if state == {"rules": None} else state
            return self.reply(200, json.dumps({"faults": self.struck, "statements": statements}).encode())
        if url.path == "/direct":
            return self.reply(*self.answer(body, {}))
        if self.headers.get_content_type() == "multipart/form-data":
            form, body = message_from_bytes(f"Content-Type: {self.headers['Content-Type']}\n\n".encode() + body), b""
            for field in form.get_payload():
                options[field.get_param("name", header="Content-Disposition")] = field.get_payload(decode=True).decode()
        password = base64.b64decode(self.headers.get("Authorization", "Basic ")[6:]).decode().partition(":")[2]
        if password != self.state.get("password", ""):
            return self.reply(*error("AUTHENTICATION_FAILED"))
        text = b"\n".join(filter(None, [options.get("query", "").encode(), body]))
        sql = text[:20_000].decode(errors="replace")
        fault = self.fault(sql)
        if fault == "slow":
            time.sleep(0.3)
        if fault in (None, "slow", "lost"):
            self.statements.append(sql.partition(" FORMAT Native")[0])
            status, output = self.answer_once(text, sql, options)
        if fault in ("lost", "reset"):
            self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            self.close_connection = True
        elif fault not in (None, "slow"):
            self.reply(*((502, b"Bad Gateway") if fault == "502" else error(fault)))
        else:
            self.reply(status, output)
        return None

    do_GET = do_POST

    def fault(self, sql):
        found = self.chance.choice(FAULTS) if self.chance.random() < self.state.get("rate", 0) else None
        for rule in self.state.get("rules", ()):
            if rule[2] > 0 and re.search(rule[0], sql):
                rule[2], found = rule[2] - 1, rule[1]
                break
        self.struck.update([found] if found else [])
        return found

    def answer_once(self, text, sql, options):
        id, done = options.get("query_id") or object(), threading.Event()
        if killed := re.match(r"KILL QUERY WHERE query_id = '(.*)'", sql):
            if other := self.running.get(killed[1]):
                other.wait()
            return 200, b""
        if self.running.setdefault(id, done) is not done:
            return error("QUERY_WITH_SAME_ID_IS_ALREADY_RUNNING")
        try:
            if sql.startswith("CHECK GRANT"):
                return 200, b"0\n" if "denied" in self.state else b"1\n"
            if "denied" in self.state and not re.match(r"[\s(]*(SELECT|WITH|DESCRIBE|EXISTS)", sql):
                return error("ACCESS_DENIED")
            if sql.startswith("SELECT version()") and "version" in self.state:
                return 200, f"{self.state['version']}\tUTC\n".encode()
            return self.answer(text, options)
        finally:
            self.running.pop(id).set()

    def answer(self, text, options):
        settings = tuple(
            (k, v) for k, v in sorted(options.items()) if k not in TRANSPORT and not k.startswith("param_")
        )
        parameters = {name[6:]: value for name, value in options.items() if name.startswith("param_")}
        try:
            with tempfile.NamedTemporaryFile() as file:
                if insert := re.match(rb"(INSERT INTO [^\n]*) FORMAT (\w+)\n", text):
                    file.write(text[insert.end() :])
                    file.flush()
                    text = insert[1] + f" FROM INFILE '{file.name}' FORMAT ".encode() + insert[2]
                sql = self.for_one_node(text.decode()) if AS_CLUSTER else text.decode()
                return 200, self.server.engine.run(sql, settings, parameters, options.get("database", "default"))
        except (RuntimeError, UnicodeDecodeError) as failure:
            return 500, failure.object if isinstance(failure, UnicodeDecodeError) else str(failure).encode()

    def for_one_node(self, sql):
        """chDB refuses ON CLUSTER and cannot write to Replicated tables. The statement is parsed as it was sent."""
        if "ON CLUSTER" in sql:
            self.server.engine.run(f"SELECT formatQuery(unhex('{sql.encode().hex()}'))")
        queue = (
            f"(SELECT 'Active' AS status, map('log_comment', 'rollhouse') AS settings WHERE {'queued' in self.state:d})"
        )
        sql = sql.replace("FROM system.distributed_ddl_queue", f"FROM {queue}")
        if sql.startswith("SYSTEM SYNC REPLICA"):
            return "SELECT 1 FORMAT Null"
        sql = re.sub(
            r"Replicated(\w*MergeTree)\('[^']*', '[^']*'(, )?", r"\1(", re.sub(r"ON CLUSTER '?main'?", "", sql)
        )
        return sql.replace("MergeTree()", "MergeTree")

    def reply(self, status, output):
        is_packed = "gzip" in self.headers.get("Accept-Encoding", "")
        output = gzip.compress(output, 1) if is_packed else output
        self.send_response(status)
        self.send_header("Content-Length", str(len(output)))
        if is_packed:
            self.send_header("Content-Encoding", "gzip")
        self.end_headers()
        self.wfile.write(output)

    def read_body(self):
        if self.headers.get("Transfer-Encoding") != "chunked":
            chunks = [self.rfile.read(int(self.headers.get("Content-Length", 0)))]
        else:
            chunks = []
            while size := int(self.rfile.readline(), 16):
                chunks.append(self.rfile.read(size + 2)[:-2])
            self.rfile.readline()
        return gzip.decompress(b"".join(chunks)) if self.headers.get("Content-Encoding") == "gzip" else b"".join(chunks)

    def log_message(self, *args):
        pass


def error(name):
    return 500, f"Code: 1. DB::Exception: The front says no. ({name})".encode()


if __name__ == "__main__":
    ThreadingHTTPServer.request_queue_size = 128
    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    # An older engine would wait for the rows of each INSERT on standard input.
    parent = os.fdopen(os.dup(0))
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    server.engine = (OneSessionEngine if OLDER == "25.5" else Engine)(Path(sys.argv[1]))
    server.handle_error = lambda *_: None
    if sys.argv[2:]:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(sys.argv[2])
        server.socket = context.wrap_socket(server.socket, server_side=True)
    print(server.server_port, flush=True)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    parent.read()
    os._exit(0)
