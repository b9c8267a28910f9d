"""Telling an event's fault from the warehouse's. Only the first may make a dead letter."""

import re

from rollhouse.errors import EngineError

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
)


def may_be_an_event(error: EngineError) -> bool:
    return bool(_FROM_VALUES.fullmatch(error.kind))


def is_transient(error: EngineError) -> bool:
    return bool(_FROM_THE_MACHINE.fullmatch(error.kind))
