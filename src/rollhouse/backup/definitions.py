"""The CREATE statements in a backup. A secret is never stored: a restore takes such a statement from the files."""

from collections.abc import Callable, Mapping, Set
from functools import cache

from rollhouse.backup.manifest import Definition, Manifest
from rollhouse.backup.relocation import STAND_IN, Relocation
from rollhouse.errors import ChangeRefusedError
from rollhouse.model.pipeline import declared_name
from rollhouse.project import placeholders
from rollhouse.project.project import Project
from rollhouse.project.rehearsal import rehearse
from rollhouse.sql.engine import Engine
from rollhouse.sql.functions import Function
from rollhouse.sql.parser import Parser
from rollhouse.sql.quoting import Name, literal
from rollhouse.sql.secrets import HIDDEN, hide_secrets, may_stand_for
from rollhouse.sql.statement import Statement
from rollhouse.targets.target import Target


def to_store(
    engine: Engine, project: Project, statements: Mapping[Name, Statement], paused: Set[Name]
) -> list[Definition]:
    portable, found = _portable(engine, project), []
    for name, each in statements.items():
        moved = portable(each)
        if has_secret := HIDDEN in (sql := _hidden(project, moved.sql)):
            sql = _hidden(project, _comparable(moved))
        found.append(Definition(name=moved.name, sql=sql, has_secret=has_secret, is_paused=name in paused))
    return found


def functions_to_store(target: Target, project: Project) -> list[Definition]:
    names = literal([*target.journal.functions.all(), ""])
    rows = target.engine.rows(f"SELECT name, create_query FROM system.functions WHERE has({names}, name) ORDER BY name")
    hidden = ((name, _hidden(project, sql)) for name, sql in rows if sql)
    return [Definition(name=Name("", name), sql=sql, has_secret=HIDDEN in sql) for name, sql in hidden]


def to_deploy(engine: Engine, project: Project, manifest: Manifest) -> dict[Name, Statement]:
    """Return the backup's objects as they are to be in the project's database."""
    moved, found = Relocation(STAND_IN, project.settings.database), dict[Name, Statement]()
    declared = cache(lambda: (project.read_schema().pipeline.definitions, _portable(engine, project)))
    for each in manifest.definitions:
        if (name := moved(each.name)) in found:
            raise ChangeRefusedError(f"two objects of the backup would be called {name}; choose another `database`")
        if not each.has_secret:
            statement = Statement.parse(engine.parser, each.sql, "").renamed(moved)
            found[name] = statement if engine.is_configured else statement.unconfigured()
            continue
        files, portable = declared()
        if name not in files or not may_stand_for(each.sql, _comparable(portable(files[name]))):
            raise ChangeRefusedError(
                f"{declared_name(name)} has a secret, which a backup does not hold, and the project's files do not "
                f"declare it as it was then; nothing was changed. It was: {each.sql.replace(STAND_IN, moved.new)}"
            )
        found[name] = files[name]
    return found


def functions_to_deploy(parser: Parser, manifest: Manifest) -> list[Function]:
    """No object needs a function, so one with a secret is left to the next `apply`."""
    return [Function.of(parser.parse(each.sql)) for each in manifest.functions if not each.has_secret]


def _portable(engine: Engine, project: Project) -> Callable[[Statement], Statement]:
    """Return what gives a statement its form in a backup.

    An engine adds settings to each table, and its user to some views. They are left out, for another may lack them.
    """
    probe = Statement.parse(engine.parser, "CREATE TABLE t (x UInt8) ENGINE = MergeTree ORDER BY x", "default")
    added = {
        k: v for each in rehearse(engine, {probe.name: probe}).definitions.values() for k, v in each.settings.items()
    }
    moved, user = Relocation(project.settings.database, STAND_IN), engine.login.user if engine.login else "default"
    return lambda each: each.without_defaults(added, user).renamed(moved)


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
