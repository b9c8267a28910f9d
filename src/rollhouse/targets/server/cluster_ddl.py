"""Turning the statements that are planned for one node into those for a cluster."""

from collections.abc import Iterator, Set

from rollhouse.errors import ChangeRefusedError
from rollhouse.model.pipeline import Pipeline
from rollhouse.sql.engine import Engine
from rollhouse.sql.parsed import Kind
from rollhouse.sql.quoting import Name, literal
from rollhouse.sql.statement import Statement
from rollhouse.targets.ddl import Ddl, Dialect
from rollhouse.targets.server.sharding import Sharding, local_name


class ClusterDialect(Dialect):
    """Adds ON CLUSTER, points statements at the local tables, and keeps a Distributed table over each.

    Raises ChangeRefusedError, when it is made, if the change cannot be made on a cluster.
    """

    def __init__(self, engine: Engine, cluster: str, old: Pipeline, new: Pipeline, empty: Set[Name]) -> None:
        self._parser, self._shadows, self._cluster = engine.parser, engine.places.change, cluster
        self._old, self._new, self._empty = old, new, empty
        self._sharding = Sharding(cluster, new, old.sharded)
        self._sharded = set() if new.as_written else {*old.sharded, *new.tables}
        if not new.as_written:
            if strays := sorted(new.tables.keys() & old.tables.keys() - old.sharded.keys()):
                raise ChangeRefusedError(f"{strays[0]} exists on this node alone; a cluster starts with new tables")
            for table in new.tables.values():
                self._sharding.shard_by(table)

    def mutation(self, planned: Ddl) -> Ddl:
        return Ddl(local_name(planned.subject), self._statement(planned.sql))

    def statements(self, planned: list[Ddl]) -> list[Ddl]:
        translated = []
        for position, (subject, sql) in enumerate(planned):
            if text := self._statement(sql, subject):
                translated.append(Ddl(self._stored_in(subject), text))
            if subject in self._sharded and all(later.subject != subject for later in planned[position + 1 :]):
                translated.append(Ddl(subject, self._distributed(subject)))
        return translated

    def shown(self, name: str, planned: tuple[str, ...]) -> Iterator[str]:
        full = next((n for n in (*self._new.definitions, *self._old.definitions) if name in (n.table, str(n))), None)
        yield from filter(None, (self._statement(sql, full) for sql in planned))
        if full and full in self._sharded:
            yield self._distributed(full)

    def _distributed(self, name: Name) -> str:
        if name in self._new.tables:
            return self._sharding.distributed(name)
        on = f"ON CLUSTER {literal(self._cluster)}"
        return f"DROP TABLE IF EXISTS {name.sql} {on} SYNC SETTINGS check_table_dependencies = 0"

    def _stored_in(self, name: Name) -> Name:
        return local_name(name) if name in self._sharded else name

    def _statement(self, sql: str, subject: Name | None = None) -> str:
        """Return a planned statement as the cluster needs it, or '' if the cluster skips it."""
        planned = Statement.parse(self._parser, sql, "")
        if planned.kind is Kind.DATABASE:
            return planned.on_cluster(self._cluster).sql
        if planned.is_clone:
            return ""  # Replicated tables have no cheap copy.
        if self._new.as_written:
            return self._as_written(planned, subject)
        if planned.is_create:
            return self._sharding.local(planned, planned.name if planned.name.database == self._shadows else None).sql
        return planned.retargeted(self._stored_in).on_cluster(self._cluster).waiting_for_all_replicas().sql

    def _as_written(self, planned: Statement, subject: Name | None) -> str:
        """Take the statement from the project's files, which have their own ON CLUSTER and replication."""
        written = self._new.as_written.get(subject) if subject else None
        if planned.is_drop:
            return planned.on_cluster(self._cluster).sql
        if planned.kind is Kind.TABLE and planned.name.database == self._shadows:
            return ""
        if written and planned.is_create:
            return (written.or_replace() if planned.is_replace else written).sql
        if written and subject in self._empty:
            return written.sql
        raise ChangeRefusedError(
            f"{subject} is in a project that is written for a cluster, where Rollhouse only creates empty tables and "
            "replaces views; make this change by hand, and then in the files"
        )
