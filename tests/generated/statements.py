"""Statements that users send with `sql`, on either side of a view."""

from generated.ledger import literal


def _insert_into(chance, table):
    spellings = ["INSERT INTO {}", "insert into table {}", "INSERT INTO /* fix */ {}", "INSERT\nINTO `default`.`{}`", '-- late\nINSERT INTO "{}"', "INSERT INTO default . {}"]  # fmt: skip
    return chance.choice(spellings).format(table)


def _select(source, row):
    return ", ".join([source.ts(row["moment"]), *(literal(row[name]) for name in source.types)])


def insert_events(chance, source, rows):
    values = ", ".join(f"({_select(source, row)})" for row in rows)
    return f"{_insert_into(chance, 'events')} (ts, {', '.join(source.types)}) VALUES {values}"


def failing_insert(chance, source, row):
    """An INSERT that fails at its first row, or after it has stored `row`."""
    return (
        f"INSERT INTO events (ts, {', '.join(source.types)}) SELECT {_select(source, row)} FROM numbers(3) "
        f"WHERE NOT throwIf(number = {chance.randrange(2)}) SETTINGS max_block_size = 1, max_threads = 1, "
        "min_insert_block_size_rows = 1, min_insert_block_size_bytes = 1"
    )


def _removals(table, condition, partition):
    return [
        [f"DELETE FROM {table} WHERE {condition}"],
        [f"/* tidy */ delete from default.`{table}` where {condition}"],
        [f"ALTER TABLE {table} DELETE WHERE {condition}"],
        [f"ALTER TABLE {table} DROP PARTITION ID '{partition}'"],
        [f"ALTER TABLE {table} DETACH PARTITION ID '{partition}'"],
        [f"TRUNCATE TABLE {table}"],
        [
            f"CREATE TABLE spare AS {table}",
            f"INSERT INTO spare SELECT * FROM {table} WHERE NOT ({condition})",
            f"EXCHANGE TABLES spare AND {table}",
            "DROP TABLE spare",
        ],
    ]


def change_raw_rows(chance, source, partition):
    table, condition = source.raw, chance.choice(["id % 3 = 0", "buyer = 2", "qty > 4", "id < 6", "id = 0"])
    keys = ["ts"] * ("ts" in source.order or "{}" in source.partition) + ["buyer"] * ("buyer" in source.partition)
    keys += [name for name in ("id", "shop", "buyer") if name in source.order and name not in keys]
    return chance.choice(
        [
            *_removals(table, condition, partition),
            [f"ALTER TABLE {table} UPDATE qty = 3 WHERE {condition}"],
            [f"ALTER TABLE {table} UPDATE tip = NULL, fee = 1 WHERE {condition}"],
            [
                f"ALTER TABLE {table} MODIFY SETTING enable_block_number_column = 1, enable_block_offset_column = 1",
                f"UPDATE {table} SET qty = 4 WHERE {condition}",
                f"ALTER TABLE {table} APPLY PATCHES",
                f"ALTER TABLE {table} RESET SETTING enable_block_number_column, enable_block_offset_column",
            ],
            [f"ALTER TABLE {table} CLEAR COLUMN tip"],
            [f"OPTIMIZE TABLE {table} FINAL DEDUPLICATE BY {', '.join(keys)}"],
        ]
    )


def change_rollup_rows(chance, rollup, partition):
    table, condition = rollup.name, f"cityHash64(ifNull(toString({rollup.groups[0]}), '')) % 2 = 0"
    return chance.choice(
        [
            *_removals(table, condition, partition),
            *[[f"{_insert_into(chance, table)} SELECT * FROM {table} WHERE {condition}"]] * 3,
            [f"INSERT INTO {table} SELECT * FROM {table} WHERE throwIf(1, 'on purpose')"],
            [f"ALTER TABLE {table} UPDATE m1 = defaultValueOfArgumentType(m1) WHERE {condition}"],
            [f"ALTER TABLE {table} CLEAR COLUMN m1"],
            [f"OPTIMIZE TABLE {table} FINAL DEDUPLICATE"],
        ]
    )
