"""Telling which of ClickHouse's errors come from the machine or the network, and so may pass."""

import re

from rollhouse.errors import EngineError

UNANSWERED = "UNANSWERED"
"""The kind of a request to a server that got no answer from it."""

_FROM_THE_MACHINE = re.compile(
    r"NOT_ENOUGH_SPACE|MEMORY_LIMIT_EXCEEDED|CANNOT_(ALLOCATE|OPEN|WRITE|SCHEDULE|FSYNC|READ_FROM)\w*|TIMEOUT_EXCEEDED"
    rf"|{UNANSWERED}|NETWORK_ERROR|SOCKET_TIMEOUT|ALL_CONNECTION_TRIES_FAILED|TOO_MANY_(PARTS|SIMULTANEOUS_QUERIES)"
    r"|TABLE_IS_READ_ONLY|KEEPER_EXCEPTION|NO_ZOOKEEPER|UNKNOWN_STATUS_OF_INSERT|DEADLOCK_AVOIDED|ABORTED|SERVER_OVERLOADED"
    r"|QUERY_WAS_CANCELLED|QUERY_WITH_SAME_ID_IS_ALREADY_RUNNING|CACHE_DICTIONARY_UPDATE_FAIL"
)


def is_transient(error: BaseException) -> bool:
    return isinstance(error, EngineError) and bool(_FROM_THE_MACHINE.fullmatch(error.kind))


def is_fatal(error: BaseException) -> bool:
    """Tell whether the embedded engine has aborted. It then refuses everything for the life of the process."""
    return isinstance(error, EngineError) and str(error).startswith("The server is shutting down due to a fatal error")


def is_out_of_memory(error: EngineError) -> bool:
    return error.kind in ("MEMORY_LIMIT_EXCEEDED", "CANNOT_ALLOCATE_MEMORY")


def is_over_query_memory(error: EngineError) -> bool:
    """Tell whether a query has passed its own limit, which does not depend on what else is running."""
    return is_out_of_memory(error) and bool(re.search(r"Query memory limit|Memory limit \(for query\)", str(error)))
