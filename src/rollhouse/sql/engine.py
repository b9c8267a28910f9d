"""The interface through which SQL is run on ClickHouse. Each kind of target implements it."""

import json
import re
import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from typing import TYPE_CHECKING, Any

from rollhouse.errors import EngineError
from rollhouse.sql.logins import Login
from rollhouse.sql.parser import Parser
from rollhouse.sql.places import Places
from rollhouse.sql.secrets import hide_secrets
from rollhouse.sql.stream import Reading, Stream

if TYPE_CHECKING:
    import pyarrow as pa

SCRATCH_PREFIX = "rollhouse_scratch_"
NARROW_YEARS = (1900, 2299)
"""The first and the last year that Date32 and DateTime64 hold on an older server."""
# The optimiser turns `sum(x / 3)` into `sum(x) / 3`, which rounds once for each batch, and not once for each row.
_AS_WRITTEN = {"optimize_arithmetic_operations_in_aggregate_functions": 0}
_LIFTED_GUARDS = (
    *("suspicious_codecs", "suspicious_fixed_string_types", "suspicious_indices", "suspicious_low_cardinality_types"),
    *("suspicious_primary_key", "suspicious_ttl_expressions", "suspicious_variant_types", "minmax_index_for_json"),
    *("suspicious_types_in_group_by", "suspicious_types_in_order_by", "dynamic_type_in_join_keys"),
    *("deprecated_error_prone_window_functions", "rank_dense_rank_arguments"),
    *("experimental_funnel_functions", "experimental_hash_functions", "experimental_nlp_functions"),
)
LENIENT = {f"allow_{name}": 1 for name in _LIFTED_GUARDS}
"""Settings under which the engine takes the DDL that older servers take, or that a migration switches on with SET."""
LENIENT_TABLES = (
    *("allow_dimensions_outside_sorting_key", "allow_summing_columns_in_partition_or_order_key"),
    *("allow_suspicious_indices", "allow_minmax_index_for_json"),
)
"""The settings of a MergeTree table that do the same."""
SETTINGS = {
    **_AS_WRITTEN,
    **LENIENT,
    # Lets a copy of a table get the values of its MATERIALIZED columns from a view.
    "allow_materialized_view_with_bad_select": 1,
    "async_insert": 0,
    # Compiling a query costs more than a batch gains from it.
    "compile_aggregate_expressions": 0,
    "compile_expressions": 0,
    "compile_regular_expressions": 0,
    "compile_sort_description": 0,
    "database_atomic_wait_for_drop_and_detach_synchronously": 1,
    # A copy of a table keeps its columns as they are, whether or not a Nested one was flattened.
    "flatten_nested": 0,
    # A copy of a view has to get the real arguments, not '[HIDDEN]'.
    "format_display_secrets_in_show_and_select": 1,
    # A KILL that finds nothing would hide the error that it was sent to clean up after.
    "kill_throw_if_noop": 0,
    "max_partitions_per_insert_block": 0,
    "max_query_size": 1 << 28,
    "max_table_size_to_drop": 0,
    "output_format_json_quote_64bit_integers": 0,
    "output_format_json_quote_decimals": 1,
    "output_format_json_quote_denormals": 1,
    "max_bytes_before_external_group_by": 1 << 29,
    "max_bytes_before_external_sort": 1 << 29,
}
USER_SETTINGS = {**_AS_WRITTEN, "async_insert": 0, "output_format_pretty_color": 0}


class Engine(ABC):
    """A connection to ClickHouse. Safe to share between threads."""

    timezone: str
    parser: Parser
    local: "LocalEngine"
    """The engine in this process, which parses SQL and reads events."""
    places = Places()
    """Where the project that this connection is for keeps its state."""
    frugal_settings: Mapping[str, int] = {}
    """Settings for a large query that must leave memory for the intake."""
    login: Login | None = None
    """Who this connection is, unless that is `default` without a password."""
    narrow_times: frozenset[str] = frozenset()
    """The types that hold only NARROW_YEARS here, and more in the local engine."""
    is_configured = True
    """Whether it may have storage policies, and disks and users other than `default`."""
    prunes_before_final = False
    """Whether a filter on the partition key can hide a row's newest version from FINAL, and bring back an old one."""

    @abstractmethod
    def close(self) -> None: ...

    @abstractmethod
    def output(
        self, sql: str, format: str, parameters: Mapping[str, str] = {}, settings: Mapping[str, object] = {}
    ) -> bytes:
        """Return a query's result in `format`. `parameters` fill each `{name:Type}`, escaped as in TSV."""

    @abstractmethod
    def output_for_user(self, sql: str, format: str, database: str, settings: Mapping[str, object] = {}) -> bytes:
        """Run a user's SQL with the engine's usual settings. A SET or USE in it ends with it."""

    @abstractmethod
    def stream(self, reading: Reading) -> Stream:
        """Start a user's query with the engine's usual settings."""

    @abstractmethod
    def execute(self, sql: str) -> None:
        """Run one statement, or several."""

    @abstractmethod
    def insert(self, table: str, columns: str, local_query: str) -> None:
        """Insert the rows of a query on `local`, MATERIALIZED columns too. It names its columns as `columns` does."""

    def settings_for_clients(self, at_once: int) -> Mapping[str, int]:
        """Return settings that keep so many clients' queries from taking what the intake needs."""
        return {}

    def supports(self, table_engine: str) -> bool:
        """Tell whether tables with an engine such as Kafka or Distributed work here."""
        return True

    def hides_secret_in(self, sql: str) -> bool:
        """Tell whether a definition that this engine gave has a placeholder in the place of a secret."""
        return False

    def rows(self, sql: str) -> list[list[Any]]:
        """Return a query's result as JSON values. Decimals and times are strings."""
        lines = self.output(sql, "JSONCompactEachRow").decode(errors="surrogateescape")
        rows: list[list[Any]] = json.loads("[" + lines.rstrip("\n").replace("\n", ",") + "]")
        return rows

    def value(self, sql: str) -> Any:
        return self.rows(sql)[0][0]

    def create_scratch(self, engine: str = "Memory") -> str:
        """Create a temporary database, whose name tells its age. `Memory` keeps no metadata on disk."""
        name = f"{SCRATCH_PREFIX}{int(time.time()):x}{uuid.uuid4().hex[:12]}"
        self.execute(f"CREATE DATABASE {name} ENGINE = {engine}")
        return name

    def drop_scratch(self, name: str) -> None:
        self.execute(f"DROP DATABASE IF EXISTS {name} SYNC SETTINGS check_table_dependencies = 0")

    def scratches(self, *, older_than: float = -1) -> list[str]:
        found = self.rows(f"SELECT name FROM system.databases WHERE match(name, '^{SCRATCH_PREFIX}[0-9a-f]{{20}}$')")
        return [name for (name,) in found if older_than < 0 or int(name[-20:-12], 16) < time.time() - older_than]

    @contextmanager
    def scratch(self, engine: str = "Memory") -> Iterator[str]:
        name = self.create_scratch(engine)
        try:
            yield name
        finally:
            self.drop_scratch(name)


class LocalEngine(Engine):
    """ClickHouse inside this process, which can read bytes that Python holds."""

    @abstractmethod
    def is_read_only(self, sql: str) -> bool: ...

    @abstractmethod
    def file(self, data: bytes | memoryview) -> AbstractContextManager[str]:
        """Yield a path, as an SQL literal, from which the engine can read `data`."""

    @abstractmethod
    def arrow(self, table: "pa.Table") -> AbstractContextManager[str]:
        """Yield a table expression for the rows of `table`."""


def engine_error(text: str) -> EngineError:
    """Turn the text of a ClickHouse exception into an EngineError without codes, versions or secrets."""
    found = re.search(r"\(([A-Z][A-Z_0-9]+)\)\s*(\(version .*\))?\s*$", text)
    message = re.sub(r"Code: \d+\. |DB::\w*Exception: ", "", text[: found.start()] if found else text)
    return EngineError(hide_secrets(message.strip()), found[1] if found else "")
