"""Draining the same events as JSON and as Protobuf."""

import json
import os
import statistics
import time
from collections import defaultdict
from contextlib import ExitStack
from datetime import UTC, datetime
from functools import partial
from pathlib import Path

from google.protobuf.message_factory import GetMessages

from benchmarks import kafka
from benchmarks.harness import alike, apart, deploy, race
from benchmarks.workload import COLUMNS, TABLES, make_events
from rollhouse.ingest.formats.protobuf_compiler import compile_texts

_PROTO = """syntax = "proto3";
import "google/protobuf/timestamp.proto";
message Event {
  enum Type { page_view = 0; click = 1; purchase = 2; }
  google.protobuf.Timestamp event_time = 1;
  uint64 user_id = 2;
  Type event_type = 3;
  string url = 4;
  uint32 duration_ms = 5;
  string country = 6;
  double revenue = 7;
}"""
_FRAME = b"\0\0\0\0\1\0"


def run(count, runs):
    lines, expected = make_events(count)
    messages = _as_protobuf(lines)
    topics = {
        "JSONEachRow": lines,
        "ProtobufSingle": messages,
        "Protobuf": (bytes([len(each)]) + each for each in messages),
        "ProtobufConfluent": (_FRAME + each for each in messages),
    }
    cpu = defaultdict(list)
    with ExitStack() as stack:
        brokers = {name: stack.enter_context(kafka.topic(each, name=name)) for name, each in topics.items()}
        del lines, messages, topics
        contenders = {name: partial(_drain, name, address, count, cpu[name]) for name, address in brokers.items()}
        race(f"Drain {count:,} events from Kafka", runs, alike(expected, contenders), events=count)
    print("The CPU time of `rollhouse run` meanwhile.")
    for name, seconds in cpu.items():
        median, spread = statistics.median(seconds), f"{min(seconds):.2f} to {max(seconds):.2f}"
        print(f"  {name:56} {median:7.2f} s ({spread}) {median / statistics.median(cpu['JSONEachRow']):6.2f}x")


def _as_protobuf(lines):
    event = GetMessages(compile_texts("events.proto", {"events.proto": _PROTO}))["Event"]
    return [
        event(
            **each | {"event_time": datetime.fromisoformat(each["event_time"]).replace(tzinfo=UTC)}
        ).SerializeToString()
        for each in map(json.loads, lines)
    ]


def _drain(format, brokers, count, cpu, folder):
    (folder / "events.proto").write_text(_PROTO)
    schema = "SETTINGS kafka_schema = 'events.proto:Event'" * (format != "JSONEachRow")
    queue = f"CREATE TABLE queue ({COLUMNS}) ENGINE = Kafka('{brokers}', '{format}', '{folder.name}', '{format}')"
    apart(deploy, folder, f"{TABLES} {queue} {schema}; {kafka.queue(brokers, folder)[1]}")
    readings = []

    def clock(process):
        user, system = Path(f"/proc/{process.pid}/stat").read_text().rpartition(")")[2].split()[11:13]
        readings.append((int(user) + int(system)) / os.sysconf("SC_CLK_TCK"))
        return time.perf_counter()

    seconds = kafka.drain(folder, count, clock)
    cpu.append(readings[1] - readings[0])
    return seconds, kafka.rollhouse_totals(folder)
