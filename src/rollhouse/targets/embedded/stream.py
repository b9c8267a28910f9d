"""Streaming from chDB, which writes INTO OUTFILE to the pipe. Its own streaming makes a document of each block."""

import json
import threading
import uuid
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from typing import Any, NamedTuple

from rollhouse.sql.engine import USER_SETTINGS, LocalEngine
from rollhouse.sql.quoting import literal, quote
from rollhouse.sql.stream import Reading, Stream
from rollhouse.targets.embedded import session
from rollhouse.targets.embedded.native import NativeBlocks

_MOST_IDLE = 16
_SETTINGS = {**USER_SETTINGS, "max_block_size": 8192}
"""Several blocks are formatted at once. At the usual size, those of wide rows take a gigabyte."""


class _Session(NamedTuple):
    setup: str
    """The statements that have chosen its database and settings."""
    connection: Any
    tag: str
    """Its `log_comment`, by which its query is found. chDB tells no query's id."""


class Sessions:
    """The connections for users' queries. Those that were used last are kept."""

    def __init__(self, connect: Callable[[], Any]) -> None:
        self._connect, self._lock = connect, threading.Lock()
        self._idle: list[_Session] = []

    def take(self, reading: Reading) -> _Session:
        setup = f"USE {quote(reading.database)}; {session.set_statement({**_SETTINGS, **reading.settings})}"
        with self._lock:
            if found := next((each for each in self._idle if each.setup == setup), None):
                self._idle.remove(found)
                return found
        with ExitStack() as stack:
            connection, tag = self._connect(), uuid.uuid4().hex
            stack.callback(connection.close)
            session.query(connection, f"{setup}, log_comment = '{tag}'")
            stack.pop_all()
        return _Session(setup, connection, tag)

    def give_back(self, used: _Session) -> None:
        with self._lock:
            self._idle.append(used)
            if len(self._idle) > _MOST_IDLE:
                self._idle.pop(0).connection.close()

    def close(self) -> None:
        while self._idle:
            self._idle.pop().connection.close()


class EmbeddedStream(Stream):
    def __init__(self, engine: LocalEngine, sessions: Sessions, reading: Reading) -> None:
        self._engine, self._sessions, self._reading = engine, sessions, reading
        self._session = sessions.take(reading)
        self._blocks: NativeBlocks | None = None
        self._is_reusable = True
        super().__init__()

    def close(self) -> None:
        super().close()
        if self._is_reusable and not self._producing.exception():
            self._sessions.give_back(self._session)
        else:
            self._session.connection.close()

    def _produce(self, pipe: int) -> Mapping[str, int]:
        reading, connection = self._reading, self._session.connection
        with ExitStack() as stack:
            sql, format = reading.sql, reading.format
            if reading.revision and format.lower() == "native":
                sql, format = self._with_known_columns(stack), "Buffers"
            into = f"INTO OUTFILE {session.path_of(pipe)} APPEND FORMAT {quote(format)}"
            done = session.query(connection, f"{sql}\n{into}", "Null", reading.parameters)
        return {
            "read_rows": done.storage_rows_read(),
            "read_bytes": done.storage_bytes_read(),
            "result_rows": done.rows_read(),
        }

    def _with_known_columns(self, stack: ExitStack) -> str:
        """Get ready to write Native blocks, and return a query whose columns are sure to have the types in them."""
        reading, connection = self._reading, self._session.connection
        sql = reading.sql
        if not reading.is_select:
            if not (data := session.output(connection, sql, "Native", reading.parameters)):
                return "SELECT 1 WHERE 0"
            path = stack.enter_context(self._engine.file(data))
            sql = f"SELECT * FROM file({path}, Native) SETTINGS schema_inference_use_cache_for_file = 0"
        plainly = 'print_pretty_type_names = 0, describe_include_subcolumns = 0, "limit" = 0, "offset" = 0'
        described = session.output(
            connection, f"DESCRIBE ({sql}\n) SETTINGS {plainly}", "JSONCompactEachRow", reading.parameters
        )
        columns = [json.loads(line.decode(errors="surrogateescape"))[:2] for line in described.splitlines()]
        self._blocks = NativeBlocks(columns, reading.revision)
        casts = ", ".join(f"_CAST(c{n}, {literal(type)})" for n, (_, type) in enumerate(columns))
        return f"SELECT {casts} FROM ({sql}\n) AS described ({', '.join(f'c{n}' for n in range(len(columns)))})"

    def _converted(self, data: bytes) -> bytes:
        return self._blocks.feed(data) if self._blocks else data

    def _kill(self) -> None:
        self._is_reusable = False
        self._engine.execute(f"KILL QUERY WHERE Settings['log_comment'] = '{self._session.tag}' ASYNC")
