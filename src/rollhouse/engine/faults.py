"""Errors that come from the machine or the network, and so may pass."""

import re

from rollhouse.errors import EngineError

UNANSWERED = "UNANSWERED"
"""The kind of a request to a server that got no answer from it."""

# Errors that values can cause. Any other is retried, so a gap here stops a source and loses nothing.
_FROM_VALUES = re.compile(
    r"CANNOT_(PARSE|CONVERT|INSERT_NULL|COMPILE_REGEXP|READ_ARRAY|READ_MAP|PRINT)\w*|DECIMAL_OVERFLOW|BAD_ARGUMENTS"
    r"|\w*OUT_OF_(BOUND|RANGE)\w*|ILLEGAL_(DIVISION|INDEX|VALUE_OF_ARGUMENT)|TOO_LARGE_(STRING|ARRAY)_SIZE"
    r"|FUNCTION_THROW_IF_VALUE_IS_NON_ZERO|VIOLATED_CONSTRAINT|UNKNOWN_ELEMENT_OF_ENUM|INCORRECT_DATA"
    r"|SIZES_OF_(ARRAYS|NESTED_COLUMNS)\w*|ZERO_ARRAY_OR_TUPLE_INDEX|ATTEMPT_TO_READ_AFTER_EOF|TYPE_MISMATCH"
    r"|UNEXPECTED_DATA_AFTER_PARSED_VALUE|CANNOT_READ_ALL_DATA|INDEX_OF_POSITIONAL_ARGUMENT\w*|OPENSSL_ERROR"
)
_FROM_THE_MACHINE = re.compile(
    r"NOT_ENOUGH_SPACE|MEMORY_LIMIT_EXCEEDED|CANNOT_(ALLOCATE|OPEN|WRITE|SCHEDULE|FSYNC|READ_FROM)\w*|TIMEOUT_EXCEEDED"
    rf"|{UNANSWERED}|NETWORK_ERROR|SOCKET_TIMEOUT|ALL_CONNECTION_TRIES_FAILED|TOO_MANY_(PARTS|SIMULTANEOUS_QUERIES)"
    r"|TABLE_IS_READ_ONLY|KEEPER_EXCEPTION|NO_ZOOKEEPER|UNKNOWN_STATUS_OF_INSERT|DEADLOCK_AVOIDED|ABORTED|SERVER_OVERLOADED"
    r"|QUERY_WAS_CANCELLED|QUERY_WITH_SAME_ID_IS_ALREADY_RUNNING|CACHE_DICTIONARY_UPDATE_FAIL"
)


def may_be_an_event(error: EngineError) -> bool:
    return bool(_FROM_VALUES.fullmatch(error.kind))


def is_transient(error: EngineError) -> bool:
    return bool(_FROM_THE_MACHINE.fullmatch(error.kind))


def is_out_of_memory(error: EngineError) -> bool:
    return error.kind in ("MEMORY_LIMIT_EXCEEDED", "CANNOT_ALLOCATE_MEMORY")


def is_over_query_memory(error: EngineError) -> bool:
    """Whether a query has passed its own limit, which does not depend on what else is running."""
    return is_out_of_memory(error) and bool(re.search(r"Query memory limit|Memory limit \(for query\)", str(error)))
