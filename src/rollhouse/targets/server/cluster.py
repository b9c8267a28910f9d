"""The cluster target: a server whose tables are replicated and spread over shards."""

from collections.abc import Callable, Iterable, Sequence, Set

from rollhouse.errors import ChangeRefusedError, EngineError, SettingsError
from rollhouse.model.pipeline import Pipeline
from rollhouse.sql.quoting import Name, literal
from rollhouse.sql.secrets import hide_secrets
from rollhouse.sql.statement import Statement
from rollhouse.targets.ddl import Ddl, Dialect
from rollhouse.targets.server.cluster_ddl import ClusterDialect
from rollhouse.targets.server.engine import Server
from rollhouse.targets.server.journal import ServerJournal
from rollhouse.targets.server.sharding import local_name
from rollhouse.targets.server.target import ServerTarget

_UNREACHABLE = ("ALL_CONNECTION_TRIES_FAILED", "NETWORK_ERROR", "SOCKET_TIMEOUT")
_ONLY_ACTIVE = {"distributed_ddl_output_mode": "throw_only_active"}
"""A batch does not wait for a node that is down, which loads its dictionaries anew when it starts."""


class ClusterTarget(ServerTarget):
    mutations_sync = 2

    def __init__(self, engine: Server, journal: ServerJournal, cluster: str, *, fsync: bool) -> None:
        super().__init__(engine, journal, fsync=fsync)
        self._cluster = cluster
        self.shards = _Shards(engine, cluster)
        if not self.shards.numbers:
            raise SettingsError(f"{engine.name} knows no cluster {cluster!r}; see system.clusters")

    def dialect(self, old: Pipeline, new: Pipeline, empty: Set[Name]) -> Dialect:
        return ClusterDialect(self.engine, self._cluster, old, new, empty)

    def spans_nodes(self, tables: Iterable[Name] = ()) -> bool:
        return True

    def on_all_nodes(self) -> str:
        return f"ON CLUSTER {literal(self._cluster)}"

    def system_parts(self) -> str:
        return f"cluster({literal(self._cluster)}, system.parts)"

    def system_mutations(self) -> str:
        return self._of_all_nodes("mutations")

    def refuse_unless_ready(self, wanted: Pipeline, ddl: Sequence[Ddl]) -> None:
        """Also refuse while a node or a replica is down, for the change would hold intake until it is back."""
        super().refuse_unless_ready(wanted, ddl)
        tables = literal([tuple(self.parts_table(each.subject)) for each in ddl])
        query = (
            f"SELECT database, table FROM {self._of_all_nodes('replicas')} "
            f"WHERE has({tables}, (database, table)) AND (is_readonly OR active_replicas < total_replicas)"
        )
        try:
            lame = self.engine.rows(query)
        except EngineError as error:
            if error.kind not in _UNREACHABLE:
                raise
            raise ChangeRefusedError(
                f"a change needs every node of {self._cluster}, and one is down, so nothing was changed: {error}"
            ) from None
        if lame:
            raise ChangeRefusedError(
                f"a replica of {Name(*lame[0])} is not active, so nothing was changed; see system.replicas, and "
                "start it or remove it with SYSTEM DROP REPLICA"
            )

    def _reload(self, name: Name) -> None:
        """Reload on every node, after each has fetched the newest rows of the replicated tables that it loads."""
        pipeline, on = self.pipeline, self.on_all_nodes()
        read = [table for table in pipeline.tables if name in pipeline.dictionaries_over({table})]
        stored = {pipeline.definitions[table].local_table or self.parts_table(table) for table in read}
        try:
            for table in sorted(stored & {*pipeline.replicated, *map(local_name, pipeline.sharded)}):
                self._server.execute(f"SYSTEM SYNC REPLICA {on} {table.sql} LIGHTWEIGHT", settings=_ONLY_ACTIVE)
        finally:
            self._server.execute(f"SYSTEM RELOAD DICTIONARY {on} {name.sql}", settings=_ONLY_ACTIVE)

    def _everywhere(self, statement: Statement) -> Statement:
        return statement.on_cluster(self._cluster)

    def _of_all_nodes(self, system_table: str) -> str:
        return f"clusterAllReplicas({literal(self._cluster)}, system.{system_table})"

    def _took_effect(self, ddl: Ddl, before: dict[str, str]) -> bool:
        """Tell whether a statement ran on every node. Raise if it still waits in Keeper, or ran on only some."""
        queued = "status IN ('Inactive', 'Active') AND settings['log_comment'] = 'rollhouse'"
        if self.engine.value(f"SELECT count() FROM system.distributed_ddl_queue WHERE {queued}"):
            raise EngineError("some nodes have yet to run it; see system.distributed_ddl_queue", "TIMEOUT_EXCEEDED")
        # One replica of each shard runs an ALTER, and the others take it from their own queues.
        behind = f"type = 'ALTER_METADATA' AND (database, table) = {literal(tuple(ddl.subject))}"
        if self.engine.value(f"SELECT count() FROM {self._of_all_nodes('replication_queue')} WHERE {behind}"):
            raise EngineError("some replicas have yet to run it; see system.replication_queue", "TIMEOUT_EXCEEDED")
        now = self._hashes(ddl.subject)
        changed = {node for node in before.keys() | now.keys() if before.get(node) != now.get(node)}
        nodes = f"SELECT count() FROM system.clusters WHERE cluster = {literal(self._cluster)}"
        if not changed or len(changed) == self.engine.value(nodes):
            return bool(changed)
        if Statement.parse(self.engine.parser, ddl.sql, "").is_idempotent:
            return False
        raise EngineError(
            f"it has run on some nodes only, and system.distributed_ddl_queue says why; run it on the others without "
            f"ON CLUSTER: {hide_secrets(ddl.sql)}",
            "UNFINISHED",
        )

    def _tables_on_nodes(self) -> tuple[str, str]:
        return "_shard_num", self._of_all_nodes("tables")


class _Shards:
    def __init__(self, engine: Server, cluster: str) -> None:
        self._engine, self._cluster = engine, cluster

    @property
    def numbers(self) -> list[int]:
        query = f"SELECT DISTINCT shard_num FROM system.clusters WHERE cluster = {literal(self._cluster)} ORDER BY 1"
        return [number for (number,) in self._engine.rows(query)]

    def fill(
        self, new: Name, definition: Statement, columns: str, inputs: Iterable[tuple[Name, Callable[[str], str]]]
    ) -> None:
        """Create a plain view on each node that computes its rows, and have each shard run the INSERT itself."""
        engine, on = self._engine, f"ON CLUSTER {literal(self._cluster)}"
        engine.execute(definition.named(new).on_cluster(self._cluster, replicated=True).sql)
        for n, (table, select) in enumerate(inputs):
            source = table if table.database == engine.places.change else local_name(table)
            view = Name(engine.places.change, f"rows {n} of {definition.name}")
            into, rows = (f"cluster({', '.join(map(literal, (self._cluster, *name)))})" for name in (new, view))
            engine.execute(f"SYSTEM SYNC REPLICA {on} {source.sql}")
            engine.execute(f"CREATE VIEW {view.sql} {on} AS SELECT {columns} FROM ({select(source.sql)})")
            engine.execute(
                f"INSERT INTO FUNCTION {into} ({columns}) SETTINGS parallel_distributed_insert_select = 2, "
                f"insert_allow_materialized_columns = 1 SELECT {columns} FROM {rows}"
            )
        engine.execute(f"SYSTEM SYNC REPLICA {on} {new.sql}")
