"""The CREATE statements in a backup. A secret is never stored: a restore takes such a statement from the files."""

from collections.abc import Callable, Mapping
from functools import cache

from rollhouse.backup.manifest import Definition, Manifest
from rollhouse.backup.relocation import STAND_IN, Relocation
from rollhouse.errors import ChangeRefusedError
from rollhouse.model.pipeline import declared_name
from rollhouse.project import placeholders
from rollhouse.project.project import Project
from rollhouse.sql.functions import Function
from rollhouse.sql.parser import Parser
from rollhouse.sql.quoting import Name, literal
from rollhouse.sql.secrets import HIDDEN, hide_secrets, may_stand_for
from rollhouse.sql.statement import Statement
from rollhouse.targets.target import Target


def to_store(project: Project, statement: Statement, *, is_paused: bool) -> Definition:
    moved = statement.renamed(Relocation(project.settings.database, STAND_IN))
    if has_secret := HIDDEN in (sql := _hidden(project, moved.sql)):
        sql = _hidden(project, _comparable(moved))
    return Definition(name=moved.name, sql=sql, has_secret=has_secret, is_paused=is_paused)


def functions_to_store(target: Target, project: Project) -> list[Definition]:
    names = literal([*target.journal.functions.all(), ""])
    rows = target.engine.rows(f"SELECT name, create_query FROM system.functions WHERE has({names}, name) ORDER BY name")
    hidden = ((name, _hidden(project, sql)) for name, sql in rows if sql)
    return [Definition(name=Name("", name), sql=sql, has_secret=HIDDEN in sql) for name, sql in hidden]


def to_deploy(parser: Parser, project: Project, manifest: Manifest) -> dict[Name, Statement]:
    """Return the backup's objects as they are to be in the project's database."""
    moved, found = Relocation(STAND_IN, project.settings.database), dict[Name, Statement]()
    declared = cache(lambda: project.read_schema().pipeline.definitions)
    for each in manifest.definitions:
        if (name := moved(each.name)) in found:
            raise ChangeRefusedError(f"two objects of the backup would be called {name}; choose another `database`")
        if each.has_secret:
            found[name] = _from_files(declared, name, each, project.settings.database)
        else:
            found[name] = Statement.parse(parser, each.sql, "").renamed(moved)
    return found


def functions_to_deploy(parser: Parser, manifest: Manifest) -> list[Function]:
    """No object needs a function, so one with a secret is left to the next `apply`."""
    return [Function.of(parser.parse(each.sql)) for each in manifest.functions if not each.has_secret]


def _from_files(
    declared: Callable[[], Mapping[Name, Statement]], name: Name, stored: Definition, database: str
) -> Statement:
    found = declared().get(name)
    if not (found and may_stand_for(stored.sql, _comparable(found.renamed(Relocation(database, STAND_IN))))):
        raise ChangeRefusedError(
            f"{declared_name(name)} has a secret, which a backup does not hold, and the project's files do not declare "
            f"it as it was then; nothing was changed. It was: {stored.sql.replace(STAND_IN, database)}"
        )
    return found


def _comparable(statement: Statement) -> str:
    return statement.without_table_aliases().without_column_list().sql


def _hidden(project: Project, sql: str) -> str:
    """Hide what looks like a secret, and the secrets that placeholders take from the environment."""
    chosen = project.origin.target
    given = placeholders.from_environment(project.settings.placeholders | (chosen.placeholders if chosen else {}))
    sql = placeholders.hide(sql, given, only_secrets=True)
    for placeholder in given.values():
        sql = sql.replace(placeholder, HIDDEN)
    return hide_secrets(sql)
