"""Many clients that each send a few events and wait for the answer, beside one engine insert for each request."""

import asyncio
import re
import time
from contextlib import closing
from functools import partial
from urllib.parse import urlencode

import rollhouse
from benchmarks.harness import apart, deploy, port_of, race, running
from benchmarks.kafka import engine_totals
from benchmarks.workload import DURABLE_TABLES, TABLES, TOTALS, make_events
from tests.front import Front

_CLIENTS, _EVENTS, _REQUESTS = 32, 10, 3200


def run(_, runs):
    lines, expected = make_events(_EVENTS * _REQUESTS)
    bodies = [b"\n".join(lines[start : start + _EVENTS]) for start in range(0, len(lines), _EVENTS)]
    contenders = {
        "Rollhouse": _with_rollhouse,
        "an engine insert each, fsynced": partial(_with_engine, DURABLE_TABLES),
        "an engine insert each, without fsync": partial(_with_engine, TABLES),
    }
    contenders = {name: (expected, partial(each, bodies)) for name, each in contenders.items()}
    race(f"{_CLIENTS} HTTP clients, {_REQUESTS:,} requests of {_EVENTS} events", runs, contenders, events=len(lines))


def _with_rollhouse(bodies, folder):
    apart(deploy, folder, TABLES)
    with running(folder) as process, rollhouse.open(folder) as house:
        return asyncio.run(_send(port_of(process), "/v1/tables/events/rows", bodies)), house.sql(TOTALS).rows[0]


def _with_engine(tables, bodies, folder):
    with closing(Front(folder)) as front:
        front.sql(tables)
        path = "/?" + urlencode({"query": "INSERT INTO events FORMAT JSONEachRow"})
        seconds = asyncio.run(_send(int(front.url.rpartition(":")[2]), path, bodies))
        return seconds, engine_totals(front, len(bodies) * _EVENTS)


async def _send(port, path, bodies):
    """Plain sockets leave the cores to the server."""
    unsent = iter(bodies)

    async def client():
        reader, writer = await asyncio.open_connection("127.0.0.1", port)
        for body in unsent:
            head = f"POST {path} HTTP/1.1\r\nHost: 127.0.0.1\r\nContent-Length: {len(body)}\r\n\r\n"
            writer.write(head.encode() + body)
            reply = await reader.readuntil(b"\r\n\r\n")
            reply += await reader.readexactly(int(re.search(rb"(?i)content-length: (\d+)", reply)[1]))
            if not reply.startswith(b"HTTP/1.1 200"):
                raise SystemExit(reply.decode())
        writer.close()

    started = time.perf_counter()
    await asyncio.gather(*(client() for _ in range(_CLIENTS)))
    return time.perf_counter() - started
