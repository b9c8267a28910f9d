"""Streaming a query's output from a server."""

import json
import os
import uuid
from collections.abc import Callable, Mapping
from contextlib import closing
from typing import Any

from urllib3.exceptions import HTTPError

from rollhouse.errors import EngineError
from rollhouse.sql.engine import Engine, engine_error
from rollhouse.sql.faults import UNANSWERED
from rollhouse.sql.quoting import literal
from rollhouse.sql.stream import PIECE, Stream

_LONGEST_ERROR = 32 << 10
_COUNTS = ("read_rows", "read_bytes", "result_rows")


class ServerStream(Stream):
    def __init__(self, engine: Engine, request: Callable[[str], Any]) -> None:
        """`request` sends the query with the id that it is given, and returns urllib3's response."""
        self._engine, self._request, self._id = engine, request, str(uuid.uuid4())
        super().__init__()

    def _produce(self, pipe: int) -> Mapping[str, int]:
        """A query that fails after its first bytes ends with the error and a broken connection, so the end is held."""
        held = b""
        with closing(self._request(self._id)) as response, os.fdopen(pipe, "wb", closefd=False) as output:
            try:
                for data in response.stream(PIECE):
                    if self._stopping.is_set():
                        return {}
                    data = held + data
                    output.write(data[:-_LONGEST_ERROR])
                    held = data[-_LONGEST_ERROR:]
            except (HTTPError, OSError):
                raise _error_in(held) from None
            output.write(held)
            response.release_conn()
            summary = json.loads(response.headers.get("X-ClickHouse-Summary", "{}"))
        return {name: int(summary[name]) for name in _COUNTS if name in summary}

    def _kill(self) -> None:
        self._engine.execute(f"KILL QUERY WHERE query_id = {literal(self._id)} ASYNC")


def _error_in(end: bytes) -> EngineError:
    _, marker, block = end.decode(errors="replace").partition("__exception__")
    if marker and "Code: " in block:
        return engine_error(block[block.index("Code: ") :].partition("\n")[0])
    return EngineError("the server's answer broke off", UNANSWERED)
