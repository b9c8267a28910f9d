"""Standing in for the tables and dictionaries of other systems, so that `check` connects to none."""

from collections.abc import Callable, Mapping

from rollhouse.project.catalog import LOCAL_ENGINES
from rollhouse.project.files import SchemaFiles, needs
from rollhouse.sql.parsed import Kind
from rollhouse.sql.quoting import Name
from rollhouse.sql.remote import is_remote_engine
from rollhouse.sql.statement import Statement


def isolate(
    files: SchemaFiles, database_engines: Mapping[str, str], exists: Callable[[Name], bool]
) -> dict[Name, tuple[str, list[Name]]]:
    """Replace each such object, or leave it out if only the other system knows its columns.

    `exists` tells of the system tables that this engine has.
    Return each one that is left out, with what it would have asked, and the others that go with it.
    """
    local = {each.lower() for each in LOCAL_ENGINES}
    remote = {name: engine for name, engine in database_engines.items() if engine.lower() not in local}
    remote["system"] = ""
    unknown = {}
    for name, each in list(files.statements.items()):
        databases = sorted(
            n.database for n in needs(each) - files.statements.keys() if n.database in remote and not exists(n)
        )
        if system := f"the database {databases[0]}" if databases else _needed_system(each):
            unknown[name] = system
        else:
            files.statements[name] = stand_in(each)
    return {name: (system, gone) for name, system in unknown.items() if (gone := files.leave_out([name]))}


def stand_in(statement: Statement) -> Statement:
    if statement.kind is Kind.TABLE and (is_remote_engine(statement.engine) or statement.remote_function):
        return statement.in_memory()
    return statement.without_remote_source()


def _needed_system(statement: Statement) -> str | None:
    if statement.kind is Kind.TABLE and (statement.column_names or statement.structure_from):
        return None
    if function := statement.remote_function:
        return f"{function}()"
    return (
        f"ENGINE = {statement.engine}" if is_remote_engine(statement.engine) and not statement.infers_columns else None
    )
