"""Migrations leave what ClickHouse would, and each mistake is told once, where it is."""

import random
import re
import shutil
import socket
from pathlib import Path

import pytest
from support import write_files

import rollhouse
from rollhouse.change.plan.differences import is_same
from rollhouse.check.findings import check
from rollhouse.errors import EngineError
from rollhouse.project.catalog import read_definitions
from rollhouse.project.schema import read_schema
from rollhouse.project.settings import Settings
from rollhouse.project.sql_files import SqlFiles
from rollhouse.sql.quoting import Name
from rollhouse.targets.embedded.engine import Embedded

TYPES = ["UInt32", "String", "Nullable(String)", "LowCardinality(String)", "Array(UInt8)", "Nested(p UInt8, q String)"]
TABLE = "(k UInt32, d Date, a UInt32 DEFAULT k + 1 COMMENT 'c', n Nested(p UInt8, q String), INDEX i a TYPE minmax)"
STATEMENTS = [
    *[f"CREATE TABLE IF NOT EXISTS {{t}} {TABLE} ENGINE = MergeTree PARTITION BY d ORDER BY k"] * 2,
    "CREATE OR REPLACE TABLE {t} (k UInt32, d Date, {c} {type}) ENGINE = ReplacingMergeTree ORDER BY k TTL d + 9 COMMENT 'x'",
    "CREATE TABLE {t} AS {u}", "CREATE TABLE {t} AS {u} ENGINE = Null", "CREATE TABLE {t} AS {u} ENGINE = SummingMergeTree",
    "CREATE TABLE {t} ENGINE = MergeTree ORDER BY k EMPTY AS SELECT k, d, k + 1 AS {c} FROM {u}",
    "DROP TABLE {t}", "DROP TABLE IF EXISTS {t}, {u}", "RENAME TABLE {t} TO {u}", "EXCHANGE TABLES {t} AND {u}",
    *["ALTER TABLE {t} {command}"] * 14, *["ALTER TABLE {t} {command}, MODIFY COMMENT '{c}'"] * 2,
    "CREATE INDEX IF NOT EXISTS j ON {t} (k) TYPE set(3) GRANULARITY 2", "DROP INDEX IF EXISTS j ON {t}",
    "SET flatten_nested = {bit}", "SET data_type_default_nullable = 0", "OPTIMIZE TABLE {t}",
]  # fmt: skip
COMMANDS = [
    "ADD COLUMN {c} {type}", "ADD COLUMN IF NOT EXISTS {c} {type} AFTER {e}", "ADD COLUMN {c} UInt8 MATERIALIZED k % 3 FIRST",
    "ADD COLUMN n.r Array(Date) AFTER n.p", "ADD COLUMN {c} UInt8, MODIFY ORDER BY (k, {c})", "ADD COLUMN {c} ALIAS arrayMap(a -> a + k, [1])",
    "DROP COLUMN {c}", "DROP COLUMN IF EXISTS {e}", "DROP COLUMN n.q", "RENAME COLUMN {c} TO {e}", "RENAME COLUMN IF EXISTS a TO {c}",
    "MODIFY COLUMN {c} UInt64", "MODIFY COLUMN {c} CODEC(ZSTD(3)) AFTER k", "MODIFY COLUMN IF EXISTS {c} DEFAULT 7", "MODIFY COLUMN {c} TTL d + 1",
    "MODIFY COLUMN {c} REMOVE DEFAULT", "MODIFY COLUMN {c} REMOVE COMMENT", "ALTER COLUMN {c} TYPE Nullable(String)", "COMMENT COLUMN {c} 'new'",
    "MODIFY COLUMN {c} MODIFY SETTING max_compress_block_size = 999", "CLEAR COLUMN IF EXISTS {c}",
    "ADD INDEX IF NOT EXISTS j {c} TYPE bloom_filter FIRST", "DROP INDEX i", "MATERIALIZE INDEX i", "ADD CONSTRAINT {c} CHECK k > 0", "DROP CONSTRAINT {c}",
    "ADD PROJECTION p (SELECT d ORDER BY k)", "DROP PROJECTION IF EXISTS p", "MODIFY TTL d + INTERVAL 1 YEAR WHERE {c} = 1", "REMOVE TTL",
    "MODIFY SETTING ttl_only_drop_parts = {bit}", "RESET SETTING ttl_only_drop_parts", "MODIFY SAMPLE BY k", "REMOVE SAMPLE BY",
]  # fmt: skip


@pytest.fixture(scope="module")
def engine(tmp_path_factory):
    engine = Embedded(tmp_path_factory.mktemp("engine"), fsync=False)
    yield engine
    engine.close()


@pytest.fixture
def read(engine, tmp_path):
    """Reads one text, or files by name, as `check` does."""

    def read(files, **settings):
        shutil.rmtree(tmp_path / "sql", ignore_errors=True)
        folder = write_files(tmp_path / "sql", {"1.sql": files} if isinstance(files, str) else files)
        return read_schema(engine, SqlFiles(folder, ["."]), Settings(**settings), is_isolated=True)

    return read


@pytest.mark.parametrize("seed", range(6))
def test_a_history_leaves_what_the_engine_does(engine, read, seed):
    chance, history, session = random.Random(seed), [], ""
    with engine.scratch("Atomic") as database:
        for number in range(60):
            (t, u), (c, e) = chance.sample(["x", "y", "z"], 2), chance.sample("abcn", 2)
            values = {"t": t, "u": u, "c": c, "e": e, "type": chance.choice(TYPES), "bit": chance.randrange(2)}
            sql = chance.choice(STATEMENTS[: 3 if number < 3 else None]).format(
                command=chance.choice(COMMANDS).format(**values), **values
            )
            try:
                engine.output_for_user(f"{session} {sql}", "Null", database, {"fsync_metadata": 0})
            except EngineError:
                continue
            session += f"{sql};" * sql.startswith("SET")
            history.append(sql)
        made = read_definitions(engine, [database])
    schema = read(";\n".join(history))
    assert not schema.problems, "\n".join([*history[: schema.problems[0].line], str(schema.problems)])
    expected = {name.table: each.named(Name("default", name.table)) for name, each in made.items()}
    assert {name.table for name in schema.pipeline.tables} == expected.keys()
    for name, each in schema.pipeline.definitions.items():
        assert is_same(each, expected[name.table]), "\n".join([*history, each.sql, expected[name.table].sql])


def table(name, columns="k UInt32"):
    return f"CREATE TABLE {name} ({columns}) ENGINE = MergeTree ORDER BY k"


def columns(schema):
    assert not schema.problems
    return {name.short("default"): " ".join(each.column_names) for name, each in schema.pipeline.definitions.items()}


def add(column):
    return f"ALTER TABLE t ADD COLUMN {column} UInt8"


UP, DOWN = add("a"), "DROP TABLE t"


@pytest.mark.parametrize(
    "files",
    [
        {"2_a.sql": UP, "10_b.sql": add("b"), "1.sql": table("t")},
        {"V1__t.sql": table("t"), "V1_1__a.sql": UP, "U1_1__a.sql": DOWN, "R__b.sql": add("b")},
        {"1.up.sql": table("t"), "1.down.sql": DOWN, "2.UP.SQL": UP, "2.DOWN.SQL": DOWN, "3_drill_down.sql": add("b")},
        {"9_t/up.sql": table("t"), "9_t/down.sql": DOWN, "10_a/up.sql": f"{UP}; {add('b')}", "10_a/down.sql": DOWN, ".venv/x.sql": DOWN},
        {"1.sql": f"-- +goose Up\n-- +goose StatementBegin\n{table('t')}\n-- +goose StatementEnd\n{UP};\n-- +goose Down\n{DOWN};", "2.sql": add("b")},
        {"1.sql": f"-- migrate:up transaction:false\r\n{table('t')}\r\n-- migrate:down\r\n{DOWN}\r\n-- migrate:up\r\n{UP};{add('b')}"},
        {"1.sql": f"{table('t')}\n--bun:split\n{UP}\n--> statement-breakpoint\n{add('b')}"},
        {"t_up.sql": table("t"), "t_down.sql": f"{UP}; {add('b')}"},
        {"a.sql": f"{UP}; {add('b')}", "b.sql": table("t")},
    ],
)  # fmt: skip
def test_files_are_played_as_their_tools_play_them(read, files):
    assert columns(read(files)) == {"t": "k a b"}


def test_views_keep_their_columns_and_follow_names(read):
    schema = read({
        "1.sql": f"""USE shop; {table("t")}; CREATE TABLE shown AS t ENGINE = Merge(currentDatabase(), '^t');
            CREATE MATERIALIZED VIEW old ENGINE = MergeTree ORDER BY k AS SELECT * FROM t; CREATE VIEW star AS SELECT * FROM t;
            {UP}; {table("sums", "k UInt32, a UInt8")}; CREATE MATERIALIZED VIEW v TO sums AS SELECT k FROM t;
            ALTER TABLE v MODIFY QUERY SELECT k, a FROM t; RENAME TABLE v TO w; DETACH TABLE w PERMANENTLY; ATTACH TABLE w""",
        "2.sql": f"{table('t')}; {table('gone.t')}; DROP DATABASE gone; {table('was.t')}; RENAME DATABASE was TO is",
    })  # fmt: skip
    shop = {"t": "k a", "shown": "k", "old": "k", "rollhouse_view_old": "k a", "star": "k", "sums": "k a", "w": "k a"}
    assert columns(schema) == {"t": "k", "is.t": "k"} | {f"shop.{name}": each for name, each in shop.items()}
    assert schema.pipeline.definitions[Name("shop", "shown")].engine_words[0] == "shop"


ROLLUP = f"""{table("t", "k UInt32, g UInt8, x UInt32")};
CREATE TABLE sums (k UInt32, n UInt64) ENGINE = SummingMergeTree ORDER BY k;
CREATE MATERIALIZED VIEW v TO sums AS SELECT k, sum(x) AS n FROM t GROUP BY k"""


@pytest.mark.parametrize(
    ("later", "found"),
    [
        ("ALTER TABLE sums MODIFY COLUMN n UInt64 CODEC(ZSTD)", []),
        ("ALTER TABLE v MODIFY QUERY SELECT k, uniq(x) AS n FROM t GROUP BY k", ["error not-additive"]),
        ("ALTER TABLE sums ADD COLUMN m UInt64", ["warning unfilled-column"]),
        ("ALTER TABLE sums ADD COLUMN m UInt64 -- rollhouse: ignore unfilled-column\n", []),
        ("CREATE OR REPLACE TABLE sums (k UInt32, n UInt64) ENGINE = ReplacingMergeTree ORDER BY k", ["error aggregate-replaced"]),
        ("RENAME TABLE t TO u; CREATE TABLE t AS u", []),
        ("DROP TABLE t", ["warning orphaned-view"]),
        ("RENAME TABLE t TO u", ["error orphaned-view"]),
        ("DROP TABLE tools_own; ALTER TABLE system.query_log MODIFY TTL event_date + 1", ["warning statement-not-run"]),
        ("CREATE VIEW p AS SELECT g FROM t; ALTER TABLE t DROP COLUMN g", ["warning orphaned-view"]),
        ("CREATE VIEW p AS SELECT query FROM system.query_log; CREATE VIEW q AS SELECT name FROM system.tables", ["warning not-checked"]),
        ("DROP TABLE sums", ["error orphaned-view"]),
        ("INSERT INTO sums SELECT k, 1 FROM t; TRUNCATE t; ALTER TABLE t DELETE WHERE 1; INSERT INTO t VALUES (1, 1, 1)", ["warning data-not-moved"]),
        ("CREATE TABLE c ENGINE = Log AS SELECT 1 AS k", ["warning data-not-moved"]),
        ("GRANT SELECT ON t TO reader; CREATE ROW POLICY p ON t USING g TO ALL; SYSTEM STOP MERGES; SELECT 1", ["warning statement-not-run"]),
        ("CREATE VIEW p AS SELECT '${REGION}' AS r, {x:UInt8} AS x -- ${NO}\n", ["warning unfilled-placeholder"]),
    ],
)  # fmt: skip
def test_a_finding_is_at_the_statement_that_caused_it(read, later, found):
    last = f"ALTER TABLE {'t' if later == 'DROP TABLE sums' else 'sums'} MODIFY COMMENT 'last'"
    schema = read({"1.sql": ROLLUP, "2.sql": f"\n{later};", "3.sql": last})
    assert not schema.problems
    assert [(f"{each.severity} {each.rule}", each.file, each.line) for each in check(schema)] == [
        (each, "2.sql", 2) for each in found
    ]


@pytest.mark.parametrize(
    ("later", "words"),
    [
        ("ALTER TABLE t RENAME COLUMN x TO y", "default.v, from 1.sql:3, fails after this statement"),
        ("ALTER TABLE t DROP COLUMN k", "default.t, from 1.sql:1, fails after this statement"),
        ("ALTER TABLE t ADD COLUMN x UInt8", "the column x exists already"),
        ("ALTER TABLE t ADD COLUMN y UInt8 UInt8; ALTER TABLE t DROP COLUMN y", "syntax error"),
        ("ALTER TABLE v ADD COLUMN y UInt8", "no list of columns"),
        ("ALTER TABLE u ADD COLUMN y UInt8; ALTER TABLE u DROP COLUMN y", "no file declares a table default.u"),
        ("DROP VIEW v; DROP VIEW v", "default.v was dropped at 2.sql:2"),
        ("RENAME TABLE t TO sums", "default.sums exists already"),
        ("CREATE TABLE u (k); CREATE VIEW w AS SELECT * FROM u; DROP TABLE u", "syntax error"),
        ("CREATE FUNCTION f AS x -> f(x)", "calls itself"),
        ("CREATE FUNCTION lower AS x -> x", "of its own"),
        ("CREATE FUNCTION f AS x -> x; CREATE VIEW w AS SELECT f(1, 2)", "takes 1 arguments"),
        *((f"{table(f'{text}.a')}; {table(f'{text}.b')}", f'add "{text}" = "..." under [placeholders]') for text in ("${DB}", "$DB", "{{ .DB }}", "?DB", "{db:Identifier}", "{db}", "%(db)s", "<db>")),
    ],
)  # fmt: skip
def test_a_mistake_is_told_once_at_its_statement(read, later, words):
    [problem] = read({"1.sql": ROLLUP, "2.sql": f"\n{later};"}).problems
    assert (problem.file, problem.line) == ("2.sql", 2)
    assert words in problem.message


def test_placeholders_are_filled_once_and_keep_the_lines(read, monkeypatch):
    monkeypatch.setenv("NAME", "t")
    values = {
        "?C": "k UInt8,\n`?CC` UInt8",
        "?CC": 7,
        "{{ t }}": {"env": "NAME"},
        "?ON": {"env": "UNSET", "default": ""},
    }
    schema = read("CREATE TABLE {{ t }} ?ON (?C, c?CC UInt8) ENGINE = Null;\nRENAME TABLE u TO w", placeholders=values)
    assert schema.pipeline.definitions[Name("default", "t")].column_names == ["k", "?CC", "c7"]
    assert [each.line for each in schema.problems] == [2]
    with pytest.raises(rollhouse.SettingsError, match="needs the environment variable UNSET"):
        read("USE ?DB", placeholders={"?DB": {"env": "UNSET"}})


def test_what_older_servers_take_is_taken(read):
    schema = read(f"""{ROLLUP};
        CREATE TABLE a (k UInt8, plain String, n SimpleAggregateFunction(sum, UInt64)) ENGINE = AggregatingMergeTree ORDER BY k;
        CREATE TABLE b (k LowCardinality(UInt8), n UInt8) ENGINE = SummingMergeTree((k, n)) ORDER BY (k, k);
        CREATE TABLE c (d Date, j Object('json'), s Nullable(String), INDEX i s TYPE inverted) ENGINE = MergeTree ORDER BY d
        TTL d + 1 TO VOLUME 'cold', d + 9 SETTINGS storage_policy = 'tiered';
        ALTER TABLE c DROP COLUMN j, DROP INDEX i, MODIFY COLUMN s String;
        CREATE MATERIALIZED VIEW w TO b AS SELECT g AS k, g AS n, x AS spare FROM t;
        CREATE MATERIALIZED VIEW broken TO b (k UInt8) AS SELECT missing AS k FROM t;
        CREATE TABLE own.names (k UInt64, name String) ENGINE = Log;
        CREATE DICTIONARY own.d (k UInt64, name String) PRIMARY KEY k SOURCE(CLICKHOUSE(TABLE 'names')) LAYOUT(FLAT()) LIFETIME(0);
        CREATE DICTIONARY own.e (k UInt64, g UInt8) PRIMARY KEY k SOURCE(CLICKHOUSE(TABLE 't')) LAYOUT(FLAT()) LIFETIME(0)""")
    [problem] = schema.problems
    assert "missing" in problem.message
    assert len(schema.pipeline.tables[Name("default", "c")].ttl_rules) == 1
    assert [[*schema.pipeline.definitions[Name("own", each)].reads] for each in "de"] == [
        [("own", "names")],
        [("default", "t")],
    ]


def test_rarer_statements_leave_what_the_engine_would(read):
    schema = read(f"""{table("t", "k UInt32, x DEFAULT k + 1000")}; ALTER TABLE t MODIFY COLUMN x DEFAULT 5;
        CREATE MATERIALIZED VIEW r REFRESH EVERY 1 DAY APPEND TO t AS SELECT 1 AS k; ALTER TABLE r MODIFY REFRESH EVERY 1 HOUR;
        CREATE DICTIONARY d (k UInt64) PRIMARY KEY k SOURCE(NULL()) LAYOUT(FLAT()) LIFETIME(0); CREATE TABLE shown (k UInt64) ENGINE = Dictionary(d);
        CREATE VIEW m DEFINER = app SQL SECURITY DEFINER AS SELECT k, x FROM merge('default', '^t$'); ALTER TABLE m COMMENT COLUMN k 'key';
        {table("u")}; CREATE MATERIALIZED VIEW v TO u (k UInt32) AS SELECT * FROM t""")
    assert columns(schema) == {"t": "k x", "r": "k", "d": "", "shown": "k", "m": "k x", "u": "k", "v": "k x"}
    assert schema.pipeline.tables[Name("default", "t")].columns["x"].type.sql == "UInt64"
    assert schema.pipeline.definitions[Name("default", "r")].appends


def test_other_systems_are_not_asked(read):
    with socket.create_server(("127.0.0.1", 0)) as other:
        port = other.getsockname()[1]
        login = f"'127.0.0.1:{port}', 'db', 't', 'user', 'password'"
        schema = read(f"""{ROLLUP};
            CREATE DICTIONARY d (k UInt64, n UInt8) PRIMARY KEY k SOURCE(MYSQL(host '127.0.0.1' port {port} user 'u' db 'd' table 't')) LAYOUT(FLAT()) LIFETIME(0);
            CREATE TABLE web (k UInt32) ENGINE = URL('http://127.0.0.1:{port}/x'); CREATE TABLE named (k UInt32) ENGINE = MySQL(a_collection);
            CREATE TABLE queue (k UInt32) ENGINE = RabbitMQ SETTINGS rabbitmq_host_port = '127.0.0.1:{port}';
            CREATE MATERIALIZED VIEW w TO sums AS SELECT k, uniq(_message_id) AS n FROM queue WHERE dictHas(d, k) GROUP BY k;
            CREATE TABLE inferred ENGINE = PostgreSQL({login}); CREATE VIEW above AS SELECT * FROM inferred;
            CREATE VIEW direct AS SELECT * FROM postgresql({login});
            CREATE DATABASE far ENGINE = MySQL('127.0.0.1:{port}', 'db', 'user', 'password'); CREATE VIEW inside AS SELECT * FROM far.t""")
        found = [(each.rule, each.object.partition(".")[2]) for each in check(schema)]
        other.setblocking(False)
        with pytest.raises(BlockingIOError):
            other.accept()
    assert not schema.problems
    assert ("not-additive", "w") in found
    assert [name for rule, name in found if rule == "not-checked"] == ["inferred", "direct", "inside"]


@pytest.mark.parametrize("seed", range(4))
def test_no_mutation_of_our_examples_gives_a_traceback(read, seed):
    chance, source = random.Random(seed), Path(rollhouse.__file__).parent
    examples = [path.read_text() for path in sorted(source.rglob("*.sql"))]
    values = {"t": "t", "u": "sums", "c": "x", "e": "g", "type": "String", "bit": 0}
    others = [
        each.format(command=command.format(**values), **values)
        for each in STATEMENTS
        for command in chance.sample(COMMANDS, 2)
    ]
    others += [
        "CREATE FUNCTION f AS (x, y) -> x + y",
        "INSERT INTO t SELECT * FROM sums",
        "DROP FUNCTION f",
        "USE shop",
        "CREATE TABLE f AS t ENGINE = Distributed(c, default, t)",
    ]
    for _ in range(8):
        texts = [ROLLUP, *chance.sample(others, 12), chance.choice(examples)]
        words = re.findall(r"\w+|\s+|.", re.sub("--.*", "", ";\n".join(texts)))
        for _ in range(chance.randrange(1, 12)):
            at, other = chance.randrange(len(words)), chance.randrange(len(words))
            words[at : at + chance.randrange(4)] = words[other : other + chance.randrange(4)]
        schema = read("".join(words))
        assert all(0 < each.line <= "".join(words).count("\n") + 1 for each in (*schema.problems, *check(schema)))
