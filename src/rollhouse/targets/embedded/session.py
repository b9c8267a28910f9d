"""Running statements on one of chDB's connections."""

import sys
from collections.abc import Mapping
from typing import Any

from rollhouse.sql.engine import engine_error
from rollhouse.sql.quoting import literal


def query(connection: Any, sql: str, format: str = "Null", parameters: Mapping[str, str] = {}) -> Any:
    """Return chDB's result, or raise EngineError."""
    try:
        return connection.query(sql.encode(errors="surrogateescape"), format, params=dict(parameters))
    except (RuntimeError, UnicodeDecodeError) as error:
        # A message that quotes bytes which are not UTF-8 arrives as a failure to decode it.
        text = error.object.decode(errors="replace") if isinstance(error, UnicodeDecodeError) else str(error)
    raise engine_error(text)


def output(connection: Any, sql: str, format: str = "Null", parameters: Mapping[str, str] = {}) -> bytes:
    return bytes(query(connection, sql, format, parameters).bytes())


def set_statement(settings: Mapping[str, object]) -> str:
    return "SET " + ", ".join(f"{name} = {literal(value)}" for name, value in settings.items())


def path_of(descriptor: int) -> str:
    """Return a path to an open file of this process, as an SQL literal."""
    return literal(f"/{'proc/self' if sys.platform == 'linux' else 'dev'}/fd/{descriptor}")
