"""The errors that Rollhouse raises on purpose. Each says what happened, where, and what to do."""

import difflib
from collections.abc import Collection, Sequence
from dataclasses import dataclass


class RollhouseError(Exception):
    """The base of every error that Rollhouse raises on purpose."""


class SettingsError(RollhouseError):
    """`rollhouse.toml` or an environment variable is wrong."""


@dataclass(frozen=True)
class Problem:
    """One mistake in a schema file."""

    file: str
    line: int
    message: str

    def __str__(self) -> str:
        return f"{self.file}:{self.line}: {self.message}"


class SchemaError(RollhouseError):
    """The schema files have mistakes. Nothing was changed."""

    def __init__(self, problems: Sequence[Problem]) -> None:
        super().__init__(tuple(problems))
        self.problems = tuple(problems)

    def __str__(self) -> str:
        return "\n".join(map(str, self.problems))


class ChangeRefusedError(RollhouseError):
    """The change cannot be made exactly, or would lose data. Nothing was changed."""


class InputError(RollhouseError):
    """A file, request or argument cannot be used as a whole."""


class UnknownNameError(InputError):
    """A dataset, measure or dimension is not declared."""

    @classmethod
    def among(cls, kind: str, name: str, known: Collection[str], if_none: str) -> "UnknownNameError":
        near = difflib.get_close_matches(name[:100].lower(), known, 1, 0.5)
        hint = f"did you mean {near[0]}?" if near else f"there are {', '.join(known)}" if known else if_none
        return cls(f"there is no {kind} {name[:100]!r}; {hint}")


class ForbiddenError(InputError):
    """The caller may not see or write this."""


class UnanswerableError(RollhouseError):
    """A dataset's answer would not be whole: no table holds the range, or it has too many rows."""


class WarehouseError(RollhouseError):
    """The warehouse cannot do the work now: it is busy, out of disk, or lacks a table."""


class EngineUnavailableError(WarehouseError):
    """chDB has one data directory at a time, and one time zone for the life of the process."""


class EngineError(RollhouseError):
    """ClickHouse refused a statement. `kind` is its name for the error, such as `UNKNOWN_TABLE`."""

    def __init__(self, message: str, kind: str) -> None:
        super().__init__(message, kind)
        self.kind = kind

    def __str__(self) -> str:
        return str(self.args[0])
