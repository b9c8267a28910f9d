"""Errors as ClickHouse reports them: clients parse the status, the code and the text."""

from typing import NamedTuple

from starlette.exceptions import HTTPException

from rollhouse.errors import EngineError, ForbiddenError, InputError, RollhouseError
from rollhouse.ingest.sources.http import KeyReusedError
from rollhouse.ingest.sources.request_log import LogFullError
from rollhouse.query.client_sql.statements import ClientSql
from rollhouse.sql.faults import UNANSWERED, is_transient

_BUSY = "TOO_MANY_SIMULTANEOUS_QUERIES"
_KINDS = {
    ForbiddenError: "ACCESS_DENIED",
    KeyReusedError: "BAD_ARGUMENTS",
    LogFullError: _BUSY,
    InputError: "INCORRECT_DATA",
}
_KINDS_BY_STATUS = {401: "AUTHENTICATION_FAILED", 403: "ACCESS_DENIED", 413: "QUERY_IS_TOO_LARGE", 429: _BUSY}
_STATUSES = {
    "REQUIRED_PASSWORD": 401,
    **dict.fromkeys(("AUTHENTICATION_FAILED", "ACCESS_DENIED", "READONLY", "SETTING_CONSTRAINT_VIOLATION"), 403),
    "TIMEOUT_EXCEEDED": 408,
    "QUERY_IS_TOO_LARGE": 413,
    _BUSY: 429,
    "NOT_IMPLEMENTED": 501,
    "SERVER_OVERLOADED": 503,
}


class Failure(NamedTuple):
    status: int
    code: int
    text: str


def failure_of(error: RollhouseError | HTTPException, sql: ClientSql) -> Failure:
    """A shipper sends again after 429 and after 500 and above, so a mistake of the client's own gets neither."""
    if isinstance(error, HTTPException):
        kind, message = _KINDS_BY_STATUS.get(error.status_code, "BAD_ARGUMENTS"), error.detail
    elif isinstance(error, EngineError):
        kind, message = "NETWORK_ERROR" if error.kind == UNANSWERED else error.kind, str(error)
    else:
        kind = next((kind for type, kind in _KINDS.items() if isinstance(error, type)), "SERVER_OVERLOADED")
        message = str(error)
    status = _STATUSES.get(kind) or (500 if is_transient(error) else 404 if kind.startswith("UNKNOWN_") else 400)
    kind = kind if sql.error_code(kind) else "UNKNOWN_EXCEPTION"
    code = sql.error_code(kind) or 0
    return Failure(
        status, code, f"Code: {code}. DB::Exception: {message[:8000].rstrip('.')}. ({kind}) (version {sql.version})"
    )


def in_band(failure: Failure, tag: str) -> bytes:
    """Return what ends a result whose query fails after its first bytes were sent."""
    text = f"{failure.text}\n".encode(errors="replace")
    return b"\r\n__exception__\r\n%b\r\n%b%d %b\r\n__exception__\r\n" % (tag.encode(), text, len(text), tag.encode())
