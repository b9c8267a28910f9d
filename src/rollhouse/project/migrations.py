"""What a project's statements leave when they are played in order, and how it came to be."""

from dataclasses import dataclass, field
from typing import Any, Generic, NamedTuple, TypeVar

from rollhouse.errors import Problem
from rollhouse.project.sql_files import Place
from rollhouse.sql.functions import Function
from rollhouse.sql.quoting import Name
from rollhouse.sql.schema_commands import Administer, MoveData
from rollhouse.sql.statement import Statement

_T = TypeVar("_T")


@dataclass(frozen=True)
class Renaming(Generic[_T]):
    """One time that a table or a column got another name, or a column gave its name up."""

    id: str
    """It stays the same when files are edited, moved or added."""
    former: _T
    place: Place


class Version(NamedTuple):
    """What an object was until the statement at `place` changed or replaced it."""

    place: Place
    before: Statement
    is_another: bool = False
    """Whether `before` is another object, which had the name."""


@dataclass(eq=False)
class Declared:
    """An object, and how it came to be what it is."""

    statement: Statement
    place: Place
    """That of its CREATE, or of the last MODIFY QUERY."""
    database: str
    """The current database at that place."""
    versions: list[Version] = field(default_factory=list)
    renamings: list[Renaming[Name]] = field(default_factory=list)
    column_renamings: dict[str, list[Renaming[str]]] = field(default_factory=dict)
    dropped_columns: list[Renaming[str]] = field(default_factory=list)
    origins: list[tuple["Declared", Place, bool]] = field(default_factory=list)
    """Each table that a statement would have copied rows from, and whether it takes them all as they are."""
    is_unreadable: bool = False
    """Whether its columns follow from something that cannot be looked at."""


class Removal(NamedTuple):
    """The statement that took a name away."""

    place: Place
    new_name: Name | None
    before: Statement


@dataclass
class Migrations:
    objects: dict[Name, Declared] = field(default_factory=dict)
    functions: dict[str, tuple[Function, Place]] = field(default_factory=dict)
    dropped_functions: dict[str, Function] = field(default_factory=dict)
    """Whatever calls one keeps its body."""
    database_engines: dict[str, str] = field(default_factory=dict)
    removed: dict[Name, Removal] = field(default_factory=dict)
    renamings: list[Renaming[Any]] = field(default_factory=list)
    files: set[str] = field(default_factory=set)
    moved_data: list[tuple[Place, MoveData]] = field(default_factory=list)
    administering: list[tuple[Place, Administer]] = field(default_factory=list)
    quoted_placeholders: dict[str, Place] = field(default_factory=dict)
    problems: list[Problem] = field(default_factory=list)
    broken: set[Name] = field(default_factory=set)
    """The objects of statements that have a problem. Nothing more is said about them."""

    from_environment: dict[str, str] = field(default_factory=dict)
    """Each value that the environment gave, with its placeholder."""

    def inlined(self, declared: Declared) -> Statement:
        """Return an object's statement with the latest body of each function. Raises ValueError."""
        functions = self.dropped_functions | {name: each for name, (each, _) in self.functions.items()}
        return declared.statement.inlining(functions, declared.database)
