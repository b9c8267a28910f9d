"""The cases beside the checkout: a schema, an input, and what a query must then give."""

import io
import json
import re
import shlex
import shutil
import threading
import tomllib
from contextlib import closing
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import fastavro
import pytest
from support import Run, cli, count, produce, wait_for, write_dataset, write_project

import rollhouse
from rollhouse.demo.broker import Broker

CASES = Path(__file__).resolve().parent.parent.parent / "shared" / "cases"
# Where a case says that a finding is right too, the rule that it has to come from.
RULES = {
    "summing-nested-map-of-maxima": "not-additive",
    "ttl-group-by-not-additive": "not-additive",
    "view-below-refreshable-never-fires": "never-fires",
    "view-enum-lacks-value": "narrowing-type",
    "view-tuple-element-dropped": "narrowing-type",
}


class Registry(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200)
        self.send_header("Content-Type", "application/vnd.schemaregistry.v1+json")
        self.end_headers()
        self.wfile.write(json.dumps({"schema": json.dumps(self.server.schema)}).encode())

    def log_message(self, *args):
        pass


@pytest.fixture
def registry():
    with ThreadingHTTPServer(("127.0.0.1", 0), Registry) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def broker():
    with closing(Broker()) as broker:
        yield broker


def read_case(folder):
    return tomllib.loads((folder / "case.toml").read_text()), (folder / "schema.sql").read_text()


def folders(*, over_kafka):
    every = sorted(path.parent for path in CASES.glob("*/case.toml"))
    found = [folder for folder in every if ("ENGINE = Kafka" in read_case(folder)[1]) == over_kafka]
    assert found, f"there are no cases in {CASES}"
    return pytest.mark.parametrize("folder", found, ids=lambda folder: folder.name)


def answer(project, query):
    words = shlex.split(query)[1:] if query.startswith("rollhouse ") else ["sql", query, "--format", "TSV"]
    return cli(project, *words).stdout.replace("\r\n", "\n")  # CSV ends its lines as RFC 4180 says.


@folders(over_kafka=False)
def test_a_file_gives_the_right_values(tmp_path, folder):
    case, sql = read_case(folder)
    write_project(tmp_path, sql)
    if (folder / "rollhouse.toml").exists():
        shutil.copy(folder / "rollhouse.toml", tmp_path)
    if (folder / "dataset.toml").exists():
        write_dataset(tmp_path, shlex.split(case["query"])[2], (folder / "dataset.toml").read_text())
    with rollhouse.open(tmp_path) as house:
        if case.get("or_finding") and RULES[folder.name] in {finding.rule for finding in house.check()}:
            return
        house.apply()
        house.load(case["table"], folder / case["input"])
        for statement in case.get("then", []):
            house.sql(statement)
    assert answer(tmp_path, case["query"]) == case["expected"]


@folders(over_kafka=True)
def test_avro_gives_the_right_values(tmp_path, folder, broker, registry):
    case, sql = read_case(folder)
    sent = json.loads(
        (folder / case["input"]).read_text(), object_hook=lambda o: bytes.fromhex(o["hex"]) if "hex" in o else o
    )
    registry.schema = sent["schema"]
    # Without its logical types, the schema writes each value as the file gives it.
    plain = json.loads(json.dumps(sent["schema"]), object_hook=lambda o: {k: o[k] for k in o if k != "logicalType"})
    messages = []
    for record in sent["records"]:
        body = io.BytesIO()
        fastavro.schemaless_writer(body, plain, record)
        messages.append(b"\0\0\0\0\1" + body.getvalue())
    broker.create_topic("events", 1)
    produce(broker, "events", messages)
    sql = re.sub(r"http://127\.0\.0\.1:\d+", f"http://127.0.0.1:{registry.server_port}", sql)
    write_project(tmp_path, re.sub(r"(?<=kafka_broker_list = ')[^']+", broker.address, sql))
    cli(tmp_path, "apply")
    run = Run(tmp_path, broker=broker)
    try:
        with rollhouse.open(tmp_path) as house:
            wait_for(lambda: count(house, "events") + len([*house.dead_letters()]), len(messages))
        assert answer(tmp_path, case["query"]) == case["expected"]
    finally:
        run.kill()
