"""The table that holds dead letters, and the view through which they are read."""

from rollhouse.sql.engine import Engine


def create_tables(engine: Engine) -> None:
    """A batch can only add rows, so a retry retires a dead letter by adding a `retried` row with its id."""
    engine.execute(f"""
        CREATE TABLE IF NOT EXISTS {engine.places.dead_letter_log.sql} (
            id UInt64,
            time DateTime64(3, 'UTC') DEFAULT fromUnixTimestamp64Micro(toInt64(id)),
            source LowCardinality(String),
            origin String,
            cause LowCardinality(String),
            reason String,
            payload String,
            layout LowCardinality(String),
            virtual String,
            retried UInt8
        ) ENGINE = ReplacingMergeTree(retried) ORDER BY id;
        CREATE VIEW IF NOT EXISTS {engine.places.dead_letters.sql} AS
        SELECT * EXCEPT (retried) FROM {engine.places.dead_letter_log.sql} FINAL WHERE NOT retried""")
