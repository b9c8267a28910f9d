"""Deciding what a client's statement asks for, and turning a query into one that is safe to run."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

from rollhouse.errors import EngineError
from rollhouse.model.fronts import table_for_inserts
from rollhouse.model.pipeline import Pipeline, is_internal
from rollhouse.project.project import Project
from rollhouse.query.client_sql import inserts, introspection, settings
from rollhouse.query.client_sql.catalog import SETTINGS, Catalog, unknown_table
from rollhouse.query.client_sql.confinement import FILTERS, Confinement, fill_identifiers, name_of
from rollhouse.query.client_sql.trees import Trees
from rollhouse.sql import output_clause
from rollhouse.sql.allowlist import Allowlist, refusal
from rollhouse.sql.insert import Insert
from rollhouse.sql.output_clause import SELECT
from rollhouse.sql.parser import ParseError
from rollhouse.sql.quoting import Name, literal
from rollhouse.sql.secrets import hide_secrets
from rollhouse.sql.stream import Reading
from rollhouse.sql.tree import Node, items, value_of, walk
from rollhouse.targets.target import Target

log = logging.getLogger("rollhouse")

_MOST_TOLD = 100
_FIXED = {
    "allow_introspection_functions": 0,
    "enable_analyzer": 1,  # The older one looks for a table behind more kinds of names.
    "format_display_secrets_in_show_and_select": 0,
    "max_query_size": 1 << 24,  # The list of the project's objects is a part of some queries.
    "readonly": 2,
}
_EXPLAINING = tuple(f"EXPLAIN{kind}" for kind in ("", " AST", " SYNTAX", " QUERY TREE", " PIPELINE", " ESTIMATE"))
_GREETING_FUNCTIONS = {
    *("version", "revision", "timezone", "timeZone", "serverTimezone", "serverTimeZone", "displayName"),
    *("currentUser", "currentDatabase", "getSetting", "toUInt8"),
}
_NEWEST_REVISION = 54479
"""Later versions of Native lay out strings in another way."""


@dataclass(frozen=True)
class Options:
    """What comes with a statement, in the URL and the headers."""

    database: str | None = None
    format: str = "TabSeparated"
    settings: Mapping[str, str] = field(default_factory=dict)
    parameters: Mapping[str, str] = field(default_factory=dict)
    revision: int = 0


@dataclass(frozen=True)
class Query:
    reading: Reading
    content_type: str
    timezone: str
    is_for_writers: bool
    """Whether it is one that a client sends before it inserts: about the server's version, or a table's columns."""
    use_rollups: bool


class _Allowed(NamedTuple):
    sql: str
    clause: output_clause.OutputClause
    is_select: bool = True
    is_for_writers: bool = False


class ClientSql:
    """Safe to share between threads. Its methods raise EngineError for what they refuse."""

    def __init__(self, target: Target, project: Project, allowlist: Allowlist, trees: Trees) -> None:
        self._target, self._project, self._engine = target, project, target.engine
        self._allowlist, self._trees = allowlist, trees
        self._told: set[str] = set()
        self._known: tuple[Pipeline, Catalog] | None = None

    def insert(self, text: inserts.SentText, options: Options) -> Insert:
        """Read an INSERT. Its settings include those of `options`."""
        insert = inserts.read_insert(self._trees, text, self._database(options), options.parameters)
        if insert.table not in self._catalog.objects:
            raise unknown_table(insert.table)
        chosen = {**options.settings, **insert.settings}
        settings.check_for_insert(chosen, self._engine.timezone)
        return replace(insert, table=table_for_inserts(self._target.pipeline, insert.table), settings=chosen)

    def query(self, text: str, options: Options) -> Query | None:
        """Return what to run, or None for a CREATE ... IF NOT EXISTS of something that exists."""
        database, limits = self._database(options), self._limits()
        if not (allowed := self._allowed(text, database, options, limits)):
            return None
        format, content_type = self._format(allowed.clause.format or options.format)
        given = {**_within_time(options.settings, limits), **allowed.clause.settings}
        chosen = settings.for_query(given, limits)
        if options.revision > _NEWEST_REVISION and format == "Native":
            raise EngineError(f"client_protocol_version can be at most {_NEWEST_REVISION}", "NOT_IMPLEMENTED")
        every = limits | chosen | _FIXED
        reading = Reading(allowed.sql, format, database, every, options.parameters, options.revision, allowed.is_select)
        zone = str(chosen.get("session_timezone") or self._engine.timezone)
        use_rollups = settings.is_on(given.get("use_rollups", self._project.settings.queries.use_rollups))
        return Query(reading, content_type, zone, allowed.is_for_writers, use_rollups and not allowed.is_for_writers)

    def error_code(self, kind: str) -> int | None:
        """Return ClickHouse's number for an error's name."""
        return self._error_codes.get(kind)

    @property
    def timezone(self) -> str:
        return self._engine.timezone

    @cached_property
    def version(self) -> str:
        return str(self._engine.local.value("SELECT version()"))

    def _allowed(self, text: str, database: str, options: Options, limits: Mapping[str, object]) -> _Allowed | None:
        catalog = self._catalog
        if (clause := catalog.shapes.clause_of(text, database)) and (sql := output_clause.cut_from(text, clause)):
            return _Allowed(sql, clause)
        tree = self._trees.parse_if_possible(text)
        if question := None if tree else introspection.question_in(self._trees, text):
            tree = self._trees.parse(question.select)
        if tree.get("type") not in (SELECT, "ExplainQuery", "ShowTablesQuery", "ShowColumnsQuery"):
            self._refuse_unless_idle(text, database)
            return None
        sent = output_clause.take_from(tree)
        clause = sent._replace(settings=sent.settings | _last_settings(tree))
        confinement = Confinement(self._trees, self._allowlist, catalog, database, options.parameters, limits)
        if question:
            sql = self._answering(question, tree, confinement, database, options)
            is_for_writers = question.verb == "EXISTS" or sql.startswith("DESCRIBE TABLE")
            return _Allowed(sql, clause, question.verb != "DESCRIBE", is_for_writers)
        if tree["type"] == "ExplainQuery":
            if tree["kind"] not in _EXPLAINING or "out_file" in tree or tree.get("query", {}).get("type") != SELECT:
                raise refusal("that form of EXPLAIN")
            confinement.confine(tree["query"])
            return _Allowed(self._trees.print(tree), clause, is_select=False)
        if tree["type"] != SELECT:
            fill_identifiers(tree, options.parameters)
            confinement.confine(tree := introspection.listing(self._trees, tree, database))
            return _Allowed(self._trees.print(tree), clause)
        confinement.confine(tree)
        # Printing is spared only if the parser that has read the text also runs it.
        is_as_sent = self._engine is self._engine.local and not confinement.is_rewritten
        sql, is_greeting = output_clause.cut_from(text, sent) if is_as_sent else None, _is_greeting(tree, confinement)
        if sql and not is_greeting:
            catalog.shapes.add(text, database, tree, confinement.tables, clause)
        return _Allowed(sql or self._trees.print(tree), clause, is_for_writers=is_greeting)

    def _answering(
        self, question: introspection.Question, tree: Node, confinement: Confinement, database: str, options: Options
    ) -> str:
        fill_identifiers(tree, options.parameters)
        named = introspection.named_table(tree) if tree["type"] == SELECT and "out_file" not in tree else None
        name = named and name_of(named, database)
        if question.verb == "DESCRIBE":
            confinement.confine(tree)
            if name and name in self._catalog.objects:
                return f"DESCRIBE TABLE {name.sql}"
            return f"DESCRIBE ({self._trees.print(tree)})"
        if not name:
            raise refusal(f"{question.verb} with more than a name")
        if question.verb == "SHOW CREATE" and question.kind == "DATABASE":
            self._catalog.check_database(name.table)
        elif question.verb == "SHOW CREATE" and name not in self._catalog.objects:
            raise unknown_table(name)
        confinement.confine(tree := self._trees.parse(introspection.answering(question, name)))
        return self._trees.print(tree)

    def _refuse_unless_idle(self, text: str, database: str) -> None:
        """Let a statement pass only if it would do nothing. It is never run."""
        try:
            tree = self._engine.parser.parse(text)
        except ParseError:
            tree = {}
        if tree.get("type") == "CreateQuery" and tree["if_not_exists"] and not tree["attach"]:
            name = Name(tree.get("database") or database, tree.get("table", ""))
            if name in self._catalog.objects if name.table else name.database in self._catalog.databases | {"default"}:
                return
            self._tell_of(text)
            what = f"the project has no {name if name.table else f'database {name.database}'}"
        elif tree.get("type") in ("SetQuery", "UseQuery"):
            raise refusal("SET or USE, which would need a session,")
        elif self._engine.local.is_read_only(text):
            raise refusal("this statement")
        else:
            what = "this interface only reads and inserts"
        raise EngineError(f"{what}; declare the change in schema/ and run `rollhouse apply`", "READONLY")

    def _tell_of(self, create: str) -> None:
        """Log what a shipper wants to create, once, so that it can be copied into the project."""
        if create not in self._told and len(self._told) < _MOST_TOLD:
            self._told.add(create)
            line = self._engine.local.value(f"SELECT formatQuerySingleLine({literal(create)})")
            log.warning("a client needs what the project lacks; add it to schema/: %s", hide_secrets(line))

    def _database(self, options: Options) -> str:
        """Drivers send `default` when they are told no database, so it stands for the project's."""
        database, own, catalog = options.database or "default", self._project.settings.database, self._catalog
        if database not in catalog.databases and database in ("default", own):
            return own if own in catalog.databases else "default"
        catalog.check_database(database)
        return database

    def _format(self, name: str) -> tuple[str, str]:
        if name.lower() not in self._formats:
            raise EngineError(f"there is no output format {name[:100]}", "UNKNOWN_FORMAT")
        return self._formats[name.lower()]

    def _limits(self) -> dict[str, object]:
        queries = self._project.settings.queries
        spared = self._engine.settings_for_clients(queries.max_concurrent)
        return {**self._engine_limits, **spared, **queries.settings, "max_execution_time": queries.max_seconds}

    @property
    def _catalog(self) -> Catalog:
        pipeline, known = self._target.pipeline, self._known
        if not known or known[0] is not pipeline:
            managed = self._target.journal.managed.all()
            objects = {n: each for n, each in pipeline.definitions.items() if n in managed and not is_internal(n)}
            known = self._known = pipeline, Catalog(objects)
        return known[1]

    @cached_property
    def _engine_limits(self) -> dict[str, str]:
        """The limits of a server's user."""
        query = f"SELECT name, value FROM system.settings WHERE name IN {literal(settings.LIMITS)} AND value != '0'"
        return dict(map(tuple, self._engine.rows(query)))

    @cached_property
    def _formats(self) -> dict[str, tuple[str, str]]:
        """For the name of each output format in lower case, its spelling and its Content-Type."""
        rows = self._engine.local.rows("SELECT name, content_type FROM system.formats WHERE is_output")
        return {name.lower(): (name, type or "text/plain; charset=UTF-8") for name, type in rows}

    @cached_property
    def _error_codes(self) -> dict[str, int]:
        return dict(map(tuple, self._engine.local.rows("SELECT errorCodeToName(number), number FROM numbers(2000)")))


def _within_time(given: Mapping[str, str], limits: Mapping[str, object]) -> dict[str, str]:
    """Leave out a longer time limit, for drivers send their own timeout as one without being asked."""
    name = "max_execution_time"
    return {key: value for key, value in given.items() if key != name or not settings.is_above(value, limits[name])}


def _last_settings(tree: Node) -> dict[str, object]:
    """Return the settings at the end of a SELECT, which apply to all of it. Those that would act twice are left out."""
    last = items(tree.get("list_of_selects"))[-1:]
    changes = (change for select in last for change in select.get("settings", {}).get("changes", []))
    return {
        each["name"]: value_of(each["value"]) for each in changes if each["name"] not in ("limit", "offset", FILTERS)
    }


def _is_greeting(tree: Node, confinement: Confinement) -> bool:
    """Tell whether a query is one of those, cheap by their form, with which drivers learn about the server."""
    [select, *others] = items(tree["list_of_selects"])
    return (
        not others
        and select.keys() <= {"type", "select", "tables", "limit_length"}
        and len(items(select.get("tables"))) == len(confinement.tables)
        and confinement.tables in ([], [SETTINGS], [Name("system", "one")])
        and confinement.functions <= _GREETING_FUNCTIONS
        and sum(node["type"] == "SelectQuery" for node in walk(tree)) == 1 + (confinement.tables == [SETTINGS])
        and not any("func_name" in node for node in walk(tree))
    )
