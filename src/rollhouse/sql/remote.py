"""The parts of a statement that reach other systems, or need a server's own configuration."""

import re

from rollhouse.sql.parsed import target_of
from rollhouse.sql.tree import Node, items, walk

_REMOTE_ENGINE = re.compile(
    r"(Materialized)?(MySQL|PostgreSQL)|MongoDB|Redis|[JO]DBC|SQLite|URL|File(Log)?|HDFS|Hive|RabbitMQ|NATS|KeeperMap"
    r"|(S3|Azure|Iceberg|DeltaLake|Hudi|Paimon|Remote|Executable|Arrow)\w*|GCS|OSS|COSN|BigQuery|Elasticsearch|YTsaurus"
    r"|ExternalDistributed|Cluster\w*",
    re.IGNORECASE,
)
_LOCAL_FUNCTION = re.compile(
    r"(numbers|zeros)(_mt)?|generate\w+|values|format|null|view|merge|dictionary|loop|primes|mergeTree\w+",
    re.IGNORECASE,
)
VIRTUAL_COLUMNS = (
    *("_path String", "_file String", "_size Nullable(UInt64)", "_time Nullable(DateTime)", "_etag String"),
    *("_exchange_name String", "_channel_id String", "_delivery_tag UInt64", "_redelivered UInt8"),
    *("_message_id String", "_timestamp UInt64", "_subject String", "_error String", "_raw_message String"),
)
"""Those of the tables that read files and queues."""


def is_remote_engine(name: str) -> bool:
    return bool(_REMOTE_ENGINE.fullmatch(name))


def remote_function(tree: Node) -> str | None:
    """Return the name of a table function in `tree` that reads another system."""
    names = (node[key]["name"] for node in walk(tree) for key in ("table_function", "as_table_function") if key in node)
    return next((name for name in names if not _LOCAL_FUNCTION.fullmatch(name)), None)


def has_remote_source(tree: Node) -> bool:
    """Tell whether `tree` is a dictionary whose source is anything but a named table of its own server."""
    source = tree.get("dictionary", {}).get("source")
    keys = {pair["first"].lower() for pair in items(source.get("elements"))} if source else set()
    return bool(source) and (source["name"].lower() != "clickhouse" or bool(keys & {"host", "name", "query"}))


def remove_tiers(tree: Node) -> None:
    """Remove the choice of disks: the storage policy, and the TTL rules that move parts."""
    storage = tree.get("storage") or target_of(tree).get("inner_engine", {})

    def is_tier(change: Node) -> bool:
        return change["name"] in ("storage_policy", "disk") and change["value"].get("value") != "default"

    for key, part, kept in (
        ("settings", "changes", [c for c in storage.get("settings", {}).get("changes", []) if not is_tier(c)]),
        ("ttl_table", "children", [rule for rule in items(storage.get("ttl_table")) if rule["mode"] != "MOVE"]),
    ):
        if kept:
            storage[key][part] = kept
        else:
            storage.pop(key, None)


def has_definer(tree: Node, user: str) -> bool:
    definer = tree.get("sql_security", {}).get("definer")
    return bool(definer) and any(node.get("name", node.get("value", {}).get("value")) == user for node in walk(definer))


def remove_definer(tree: Node) -> None:
    if tree.get("sql_security", {}).get("definer") and not has_definer(tree, "default"):
        del tree["sql_security"]
